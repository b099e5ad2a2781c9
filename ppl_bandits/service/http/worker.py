"""Starts and ends one process of the service."""

import asyncio
import contextlib
import gc
import logging
import multiprocessing
import os
import pathlib
import signal
import sys
import threading
import time
import warnings
from collections.abc import AsyncIterator

from starlette.applications import Starlette

import ppl_bandits as pb
from ppl_bandits.service import agents_file
from ppl_bandits.service.http.app import application
from ppl_bandits.service.http.desk import Desk
from ppl_bandits.service.http.refusals import log
from ppl_bandits.service.http.run import TOKEN, Run

_LISTENS_WITHIN = 0.05  # seconds after the application's start-up
_RETRY_AFTER = 1
# A commit lets go of the interpreter for each row. By default, it would wait 5 ms each time to get
# it back from a thread that learns.
_SWITCH_EVERY = 0.0005
_COLLECT_EVERY = 20_000  # new objects; by default, the requests of one batch would set it off


def start() -> Starlette:
    """Create the agents and compile for them, and return the application."""
    run = Run.shared()
    agents = agents_file.load(pathlib.Path(run.file))
    # After the user's file, so that any set-up of logging there prevails.
    logging.basicConfig(format="%(asctime)s %(levelname)s [%(process)d] %(message)s")
    # A warning comes after its call has taken effect. As an error, it would have the call repeated.
    for category in (pb.InferenceWarning, pb.ModelWarning):
        warnings.simplefilter("default", category)
    for name, agent in agents.items():
        if run.workers > 1 and agent.options["store"] is None:
            raise ValueError(
                f"The agent {name!r} has no store, so each of {run.workers} workers would run an "
                "experiment of its own. Give it store=, or serve with --workers 1."
            )
    desks = {name: Desk(name, agent) for name, agent in agents.items()}
    sys.setswitchinterval(_SWITCH_EVERY)
    gc.set_threshold(_COLLECT_EVERY)
    gc.collect()
    gc.freeze()  # or else each full collection holds requests up to walk through JAX's objects

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        for desk in desks.values():
            desk.open()
        run.ready.touch()
        ready = f"Worker {os.getpid()} is serving {', '.join(desks)} at {run.url}"
        asyncio.get_running_loop().call_later(_LISTENS_WITHIN, lambda: print(ready, flush=True))
        yield
        for desk in desks.values():
            desk.close()

    return application(desks, os.environ[TOKEN].strip(), lifespan)


def start_one_of_several() -> Starlette:
    """Do the same under uvicorn's supervisor, which replaces a worker that ends."""
    run = Run.shared()
    threading.Thread(target=_end_with_the_supervisor, daemon=True).start()
    try:
        return start()
    except Exception as error:
        if run.ready.exists():  # the others are serving, and the cause may pass
            log.error("A worker could not start, and will try again: %s", error)
        else:
            draft = run.failure.with_suffix(f".{os.getpid()}")
            draft.write_text(str(error), "utf-8")
            draft.replace(run.failure)
            os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(_RETRY_AFTER)  # in which the supervisor also takes its signal, and asks no more
    sys.exit(1)


def _end_with_the_supervisor() -> None:
    """Stop if that is killed, or else its workers would keep the port from its successor."""
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    supervisor.join()
    signal.raise_signal(signal.SIGTERM)
