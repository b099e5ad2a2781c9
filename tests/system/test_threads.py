"""Threads may be the first to use the library, and leave the user's warnings switched on."""

import gc
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arviz_stats.base import array_stats

from ppl_bandits.health import checks as health
from ppl_bandits.system.threads import thread_pool
from ppl_bandits.tracing import content


def hushed():
    with warnings.catch_warnings(action="ignore"):
        time.sleep(0.1)  # so that the other thread, if it can, enters now and leaves last


def overlap(pool, work):
    with pool(2) as threads:
        list(threads.map(lambda wait: (time.sleep(wait), work()), [0, 0.05]))


def test_our_threads_put_the_filters_back():
    before = list(warnings.filters)
    overlap(thread_pool, hushed)
    assert warnings.filters == before


def test_checks_in_a_users_threads_take_turns(monkeypatch):
    monkeypatch.setattr(array_stats, "ess", lambda *_, **__: hushed() or 1.0)
    chains, before = np.random.default_rng(0).normal(size=(2, 100, 1)), list(warnings.filters)
    overlap(ThreadPoolExecutor, lambda: health._chain_statistics(chains, {"diverging": chains > 9}))
    assert warnings.filters == before


FIRST_USES = """
import threading, time
from concurrent.futures import ThreadPoolExecutor
from jaxlib import xla_client
import ppl_bandits as pb
from ppl_bandits.tracing.devices import live_device

clients = []

def slowly(make=xla_client.make_cpu_client, **options):
    time.sleep(0.2)  # so that every thread finds that there is no client yet
    clients.append(options.get("asynchronous"))
    return make(**options)

xla_client.make_cpu_client = slowly
policy = pb.Thompson(pb.models.bernoulli)

def serve():
    live_device()
    agent = pb.Agent(policy, iter(["a", "b"]))
    agent.observe(agent.choose().id, 1)
    assert agent.summary()["count"].sum() == 1

def fit():
    assert pb.fit(policy.model, arm=[0, 1], reward=[0, 1], num_arms=2).health.ok

def simulate():
    pb.simulate(pb.envs.Bernoulli([0.5, 0.4]), pb.Uniform(), 10, 2).summary()

jobs = [serve] * 4 + [fit, simulate] * 2
together = threading.Barrier(len(jobs))
with ThreadPoolExecutor(len(jobs)) as threads:
    list(threads.map(lambda job: (together.wait(), job()), jobs))
assert clients.count(False) <= 1  # two could not read each other's arrays
"""


@pytest.mark.both_stacks
def test_threads_make_the_first_calls_of_a_process_together():
    done = subprocess.run([sys.executable, "-c", FIRST_USES], capture_output=True, check=False)
    assert not done.returncode, done.stderr.decode()


@pytest.mark.both_stacks
def test_a_program_is_described_while_modules_are_imported(monkeypatch):
    def importing(phase, _):  # a collection lets another thread run, in the midst of a copy
        monkeypatch.setitem(sys.modules, f"another {len(sys.modules)}", sys)

    threshold = gc.get_threshold()
    gc.callbacks.append(importing)
    gc.set_threshold(50)
    try:
        assert content._library_primitives.__wrapped__(0)
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.remove(importing)
