"""Decisions a second over HTTP, beside an empty route of the same server. It needs wrk."""

import argparse
import contextlib
import json
import os
import pathlib
import secrets
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import user_models

import ppl_bandits as pb

CLIENTS = 64
TOKEN = secrets.token_hex(8)
# Each case is a path, and a Lua expression for the body of request number n.
CASES = {
    "empty route": ("/healthz", None),
    "choose": ("/experiments/plain{run}/choose", "'{}'"),
    "choose, sticky, with a window": (
        "/experiments/sticky{run}/choose",
        """'{"id": "' .. n .. '"}'""",
    ),
    "choose, logistic, 3 columns": (
        "/experiments/contextual{run}/choose",
        """'{"context": {"a": 1.0, "b": ' .. math.random() .. ', "c": ' .. n % 7 .. '}}'""",
    ),
    "OpenFeature": ("/ofrep/v1/evaluate/flags/plain{run}", """'{"context": {"plan": "free"}}'"""),
}
_SCRIPT = """
wrk.headers["Authorization"] = "Bearer {token}"
local n = {first}
local unanswered = {{}}
function request()
    n = n + 1
    local id = table.remove(unanswered)
    if id then
        local report = '{{"id": ' .. id .. ', "reward": ' .. math.random(0, 1) .. '}}'
        return wrk.format("POST", "{observe}", nil, report)
    end
    return wrk.format("{method}", nil, nil, {body})
end
if {rewarded} then
    function response(status, headers, body)
        table.insert(unanswered, body:match('"id":([^,]+)'))
    end
end
function done(summary, latency)
    local errors = summary.errors
    io.stderr:write(string.format(
        "[%f, %f, %f, %d]", summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3,
        latency:percentile(99) / 1e3, errors.status + errors.timeout + errors.read))
end
"""


def agents() -> list[pb.Agent]:
    """Return the experiments of the server under test."""
    store = os.environ["BENCHMARK_STORE"]
    run = os.environ["PPL_BANDITS_TOKEN"]
    coins = pb.Thompson(user_models.bernoulli)
    arms = list(range(10))
    plain = pb.Agent(coins, arms, store=store, name=f"plain{run}")
    sticky = pb.Agent(coins, arms, store=store, name=f"sticky{run}", sticky=True, window="2s")
    logistic = pb.Thompson(pb.models.logistic_per_arm, pb.Laplace(online=True))
    contextual = pb.Agent(logistic, arms, store=store, name=f"contextual{run}")
    contextual.prepare({"a": 1.0, "b": 0.5, "c": 0.5})
    return [plain, sticky, contextual]


@contextlib.contextmanager
def _served(store: str, workers: int) -> Iterator[str]:
    command = [sys.executable, "-m", "ppl_bandits.service", "serve", __file__, "--port", "0"]
    env = os.environ | {"PPL_BANDITS_TOKEN": TOKEN, "BENCHMARK_STORE": store}
    command += ["--workers", str(workers)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            ready = [server.stdout.readline() for _ in range(workers)]
            yield ready[-1].split()[-1]
        finally:
            server.terminate()


def _load(url: str, case: str, rewarded: bool, seconds: int) -> list[float]:
    """Return the requests a second, and the median and 99th percentile of their milliseconds."""
    path, body = CASES[case]
    path = path.format(run=TOKEN)
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        fields = {
            "token": TOKEN,
            "first": secrets.randbelow(10**13),
            "method": "GET" if body is None else "POST",
            "body": body or "nil",
            "rewarded": json.dumps(rewarded),
            "observe": path.replace("/choose", "/observe"),
        }
        print(_SCRIPT.format(**fields), file=script, flush=True)
        command = ["wrk", "-t1", f"-c{CLIENTS}", f"-d{seconds}", "--timeout=30", "-s", script.name]
        done = subprocess.run([*command, url + path], capture_output=True, check=True)
    *figures, errors = json.loads(done.stderr)
    if errors:
        raise RuntimeError(f"{errors} requests of {case!r} failed.")
    return figures


def main() -> None:
    """Print the figures of docs/performance.md."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", nargs="*", default=[], help="the URL of a scratch database")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    loads = [(case, False) for case in CASES]
    loads += [("choose", True), ("choose, logistic, 3 columns", True)]
    print("| store | requests | a second | of the empty route's | median, ms | 99% |")
    print("| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for store in [str(pathlib.Path(folder, "bandits.db")), *options.postgres]:
            with _served(store, options.workers) as url:
                turns = [
                    [_load(url, *load, options.seconds) for load in loads]
                    for _ in range(options.turns)
                ]
            for place, (case, rewarded) in enumerate(loads):
                rate, median, _ = map(
                    statistics.median, zip(*(x[place] for x in turns), strict=True)
                )
                slowest = max(turn[place][2] for turn in turns)
                ratio = statistics.median(turn[place][0] / turn[0][0] for turn in turns)
                kind = "PostgreSQL" if "://" in store else "SQLite"
                name = f"{case}, and each one's reward" if rewarded else case
                figures = f"{rate:,.0f} | {ratio:.2f} | {median:.0f} | {slowest:.0f}"
                print(f"| {kind} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
