import contextlib
import http.client
import json
import pathlib
import socket
import subprocess
import sys
import time

import pytest

import ppl_bandits as pb

SCRIPT = pathlib.Path(__file__).parents[2] / "examples" / "serving" / "web_service.py"


@pytest.fixture
def ask(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(method, path):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as link:
            link.request(method, path)
            response = link.getresponse()
            return response.status, json.loads(response.read() or "null")

    options = ["--store", tmp_path / "a.db", "--workers", "2", "--port", str(port)]
    with subprocess.Popen(
        [sys.executable, SCRIPT, *options], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL
    ) as server:
        try:
            started = 0
            while started < 2:
                line = server.stderr.readline()
                assert line, "The service ended before it had started."
                started += b"startup complete" in line
            yield ask
        finally:
            server.terminate()
            server.communicate(timeout=120)


def test_two_workers_serve_one_experiment_over_http(ask, tmp_path):
    shown, workers, deadline = {}, set(), time.monotonic() + 120
    while (len(shown) < 20 or len(workers) < 2) and time.monotonic() < deadline:
        visitor = f"v{len(shown)}"
        answers = [ask("POST", f"/visitors/{visitor}/banner")[1] for _ in range(2)]
        assert answers[0]["banner"] == answers[1]["banner"]
        shown[visitor] = answers[0]["banner"]
        workers |= {answer["worker"] for answer in answers}
    assert len(workers) == 2
    for visitor in ("v0", "v1", "v0"):
        assert ask("POST", f"/visitors/{visitor}/click") == (204, None)
    status, refusal = ask("POST", "/visitors/stranger/click")
    assert (status, "is unknown" in refusal["error"]) == (422, True)
    banners = ask("GET", "/summary")[1]["banners"]
    assert sum(banner["pending"] for banner in banners.values()) == len(shown)

    policy = pb.Thompson(pb.models.bernoulli, floor=0.02)
    with pb.Agent(policy, store=tmp_path / "a.db", name="banner") as analyst:
        analyst.update(time.time() + 600)
        rows = analyst.log().to_frame().set_index("id")
    assert rows["arm"].to_dict() == shown
    assert list(rows.index[rows["reward"] == 1]) == ["v0", "v1"]
