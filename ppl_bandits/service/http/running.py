"""Starts the service's workers under uvicorn, and waits for them to end."""

import os
import pathlib
import secrets
import shutil
import signal
import socket
import sys
import tempfile

import uvicorn

from ppl_bandits.service import agents_file
from ppl_bandits.service.http.run import TOKEN, Run

# A worker that is silent for so many seconds is replaced. One that dies just as it is asked is
# missed for as long.
_SILENT_FOR = 20
_IDLE_FOR = 75  # a load balancer reuses a connection for up to 60, and must be the one to close it


def serve(file: pathlib.Path, host: str, port: int, workers: int) -> None:
    """Serve until a signal comes, or raise if no worker can start."""
    agents_file.check_exists(file)
    port = _free(host, port)
    if not os.environ.get(TOKEN, "").strip():
        os.environ[TOKEN] = secrets.token_hex(24)
        print(f"{TOKEN} is not set, so this run has the token {os.environ[TOKEN]}", flush=True)
    with tempfile.TemporaryDirectory(prefix="ppl-bandits-") as folder:
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, lambda *_: _leave(folder))
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        run = Run(str(file), url, workers, folder)
        run.share()
        from ppl_bandits.service.http import worker

        uvicorn.run(
            worker.start() if workers == 1 else f"{worker.__name__}:start_one_of_several",
            factory=workers > 1,
            host=host,
            port=port,
            workers=workers,
            lifespan="on",
            ws="none",
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_FOR,
            timeout_worker_healthcheck=_SILENT_FOR,
        )
        if run.failure.exists():
            raise ValueError(run.failure.read_text("utf-8"))


def _leave(folder: str) -> None:
    """End the process before uvicorn has started, or once it has shut down and passed a signal on.

    An exception would not do, since JAX's callbacks swallow them.
    """
    shutil.rmtree(folder, ignore_errors=True)
    sys.stdout.flush()
    os._exit(0)


def _free(host: str, port: int) -> int:
    """Return the port to serve on. One that is taken is refused now, and not after compiling."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as trial:
            return int(trial.getsockname()[1])
    except OSError as error:
        raise ValueError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port."
        ) from None
