"""Runs the command `ppl-bandits` in processes of its own, and talks to a service that it starts."""

import contextlib
import http.client
import json
import os
import pathlib
import signal
import sqlite3
import subprocess
import sys
import time
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "ppl_bandits.service"]
TOKEN = "open-sesame-17"
ROOT = pathlib.Path(__file__).parents[2]


def environment(**more):
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "support")])
    return os.environ | {"PYTHONPATH": path, "PPL_BANDITS_TOKEN": TOKEN} | more


def command(*arguments, cwd=None, **env):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=environment(**env),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It did not come true in time."
        time.sleep(0.02)
    return found


@contextlib.contextmanager
def locked(path):
    """Keep everyone else from writing to an SQLite file."""
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


class Answer(NamedTuple):
    status: int
    body: object
    headers: object


class Service:
    """Serves `source`, which is written to a file in the folder, until the block ends."""

    def __init__(self, folder, source, workers=1, **env):
        (folder / "shop.py").write_text(source, "utf-8")
        self.folder = folder
        self.token = TOKEN
        self._workers = workers
        with open(folder / "output", "w") as output:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", "shop.py", "--port", "0", "--workers", str(workers)],
                env=environment(TMPDIR=str(folder), **env),
                cwd=folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self):
        try:
            eventually(
                lambda: len(self.pids) >= self._workers or self.process.poll() is not None, 300
            )
            assert self.process.poll() is None, self.output
        except BaseException:
            self.__exit__()
            raise
        self.url = self._ready[0][-1]
        self.port = int(self.url.rpartition(":")[2])
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def output(self):
        return (self.folder / "output").read_text("utf-8")

    @property
    def _ready(self):
        return [line.split() for line in self.output.split("\n")[:-1] if " is serving " in line]

    @property
    def pids(self):
        return [int(words[1]) for words in self._ready]

    def send(self, method, path, body=None, headers=None):
        """Send a request on a new connection, and leave it to `receive`. Bytes go as they are."""
        if headers is None:
            headers = {"Authorization": f"Bearer {self.token}"}
        if isinstance(body, dict | list):
            body = json.dumps(body)
        link = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            link.request(method, path, body, headers)
        except BaseException:
            link.close()
            raise
        return link

    @staticmethod
    def receive(link):
        with contextlib.closing(link):
            response = link.getresponse()
            text = response.read().decode()
        is_json = response.headers["content-type"] == "application/json"
        return Answer(response.status, json.loads(text) if is_json else text, response.headers)

    def get(self, path, headers=None):
        return self.receive(self.send("GET", path, headers=headers))

    def post(self, path, body=None, headers=None):
        return self.receive(self.send("POST", path, body, headers))

    def call(self, name, route, body=None):
        """Return the body of a call that has to succeed."""
        path = f"/experiments/{name}/{route}"
        answer = self.get(path) if route.startswith("summary") else self.post(path, body)
        assert answer.status == 200, answer.body
        return answer.body

    def metric(self, name, **labels):
        """Return the sum of a metric's samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").body)
        samples = [x for family in families for x in family.samples if x.name == name]
        return sum(x.value for x in samples if labels.items() <= x.labels.items())
