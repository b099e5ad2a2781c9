"""A service that is stopped, that loses a worker, and that loses its database."""

import contextlib
import http.client
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from served import ROOT, Service, command, eventually, locked
from serving import RATES, reward_of
from stores import COINS, learnt, query

import ppl_bandits as pb

SHOP = """
import os

from stores import ARMS, COINS

import ppl_bandits as pb


def agents():
    return [pb.Agent(COINS, ARMS, store=os.environ["STORE"], name="coins")]
"""
CHOOSE = "/experiments/coins/choose"
OBSERVE = "/experiments/coins/observe"


def test_a_service_makes_a_token_and_on_sigterm_finishes_what_it_has_accepted(tmp_path):
    store = tmp_path / "a.db"
    with Service(tmp_path, SHOP, STORE=str(store), PPL_BANDITS_TOKEN="") as service:
        assert service.post(CHOOSE).status == 401
        (service.token,) = re.findall(r"the token (\w{48})$", service.output, re.M)
        ids = [service.call("coins", "choose", {"eligible": ["b"]})["id"] for _ in range(20)]
        with locked(store):
            links = [service.send("POST", OBSERVE, {"id": id, "reward": 1}) for id in ids]
            service.get("/healthz")  # whose answer shows that those before it have been read
            service.process.terminate()
            eventually(lambda: is_refusing(service))
        assert [service.receive(link).status for link in links] == [200] * 20
        assert service.process.wait(120) == 0
    with pb.Agent(COINS, store=store, name="coins", learning="off") as agent:
        assert learnt(agent) == [[0, 20, 0], [0, 0, 0]]


@pytest.mark.verify
@pytest.mark.parametrize("name", ["banner", "discount"])
def test_the_example_serves_its_experiments(tmp_path, name):
    source = (ROOT / "examples" / "serving" / "shop.py").read_text("utf-8")
    visitor = {"targetingKey": "ann", "device": "tablet", "basket": 25}
    with Service(tmp_path, source) as service:
        flag = service.post(f"/ofrep/v1/evaluate/flags/{name}", {"context": visitor}).body
        service.call(name, "observe", {"id": flag["metadata"]["id"], "reward": 1})
        rows = service.call(name, "summary")["summary"]
    assert [row["arm"] for row in rows if row["pending"]] == [flag["value"]]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_during_the_start_is_not_lost_where_exceptions_are_swallowed(tmp_path, stop):
    source = f"import signal\ntry: signal.raise_signal({stop:d})\nexcept BaseException: pass"
    (tmp_path / "shop.py").write_text(source)
    done = command("serve", "shop.py", "--port", 0, cwd=tmp_path, TMPDIR=str(tmp_path))
    assert (done.returncode, done.stderr) == (0, "")
    assert not list(tmp_path.glob("ppl-bandits-*"))


@pytest.mark.verify
def test_workers_end_with_a_supervisor_that_is_killed(tmp_path):
    with Service(tmp_path, SHOP, workers=2, STORE=str(tmp_path / "a.db")) as service:
        service.process.kill()
        eventually(lambda: is_refusing(service))


def is_refusing(service):
    with contextlib.suppress(OSError, http.client.HTTPException):
        service.get("/healthz")
        return False
    return True


class Traffic:
    """Clients that choose, and send each reward until it has been acknowledged."""

    def __init__(self, service):
        self.service = service
        self.decisions = {}
        self.rewards = {}
        self.refusals = []
        self.ended = threading.Event()

    def _insisting(self, path, body):
        deadline = time.monotonic() + 240
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError, http.client.HTTPException):
                answer = self.service.post(path, body)
                if answer.status == 200:
                    return answer.body
                self.refusals.append(answer)
            time.sleep(0.05)
        raise TimeoutError(path)

    def client(self):
        while not self.ended.wait(0.02):
            id, arm, _ = self._insisting(CHOOSE, {}).values()
            assert id not in self.decisions
            self.decisions[id] = arm
            self._insisting(OBSERVE, {"id": id, "reward": reward_of(id, arm)})
            self.rewards[id] = reward_of(id, arm)

    def go_on(self):
        count = len(self.rewards)
        eventually(lambda: len(self.rewards) > count + 100)


@pytest.mark.both_stacks
def test_nothing_acknowledged_is_lost_with_a_worker_or_the_database(tmp_path, server):
    store = server.new_database()
    with Service(tmp_path, SHOP, workers=2, STORE=store) as service:
        together = [service.send("POST", CHOOSE) for _ in range(60)]
        traffic = Traffic(service)
        traffic.decisions = {x.body["id"]: x.body["arm"] for x in map(service.receive, together)}
        with ThreadPoolExecutor(6) as threads:
            clients = [threads.submit(traffic.client) for _ in range(6)]
            try:
                traffic.go_on()
                os.kill(service.pids[0], signal.SIGKILL)
                traffic.go_on()
                server.crash()
                try:  # The new worker, too, has to find the database down, and to try again.
                    eventually(lambda: service.get("/healthz").status == 503)
                    assert service.metric("ppl_bandits_healthy") == 0
                    eventually(lambda: "will try again" in service.output or service.pids[2:])
                finally:
                    server.start()
                eventually(lambda: len(service.pids) == 3, seconds=240)
                traffic.go_on()
            finally:
                traffic.ended.set()
        for client in clients:
            client.result()
        # The counts of the dead worker stay. It may have counted an answer that it never sent.
        unheard = service.metric("ppl_bandits_decisions_total") - len(traffic.decisions)
        assert 0 <= unheard <= len(clients)
        service.process.terminate()
        assert service.process.wait(120) == 0

    assert {(x.status, x.headers["Retry-After"]) for x in traffic.refusals} == {(503, "1")}
    assert not any(word in str(x.body) for x in traffic.refusals for word in ("postgres", "/tmp"))
    rows = query(store, "SELECT id::bigint, arm, reward FROM ppl_bandits_log")
    logged = {id: arm for id, arm, _ in rows}
    assert len(logged) == len(rows)
    assert traffic.decisions.items() <= logged.items()
    assert {id: reward for id, _, reward in rows if reward is not None} == traffic.rewards
    tally = np.zeros((2, len(RATES)))
    for id, reward in traffic.rewards.items():
        tally[1 - reward, list(RATES).index(logged[id])] += 1
    with pb.Agent(COINS, store=store, name="coins", learning="off") as agent:
        assert learnt(agent) == tally.tolist()
