"""What the tests of stores share."""

import contextlib
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpyro
import serving
import sqlalchemy as sa

COINS, ARMS = serving.POLICY, list(serving.RATES)


def location(kind, request):
    if kind == "postgresql":
        return request.getfixturevalue("server").new_database()
    return None if kind == "memory" else f"sqlite:///{request.getfixturevalue('tmp_path')}/a.db"


@contextlib.contextmanager
def connected(url):
    engine = sa.create_engine(url)
    try:
        with engine.begin() as connection:
            yield connection
    finally:
        engine.dispose()


def counts(agent):
    """Return the exact successes and failures that a Beta-Bernoulli agent has learnt."""
    agent.update()
    return learnt(agent)


def learnt(agent):
    """Do the same for the posterior that its next decision would come from."""
    arms = agent.arms  # which catches up
    return np.array(agent._worker.store.snapshot.state.posterior)[:, : len(arms)].tolist()


def counts_of(log):
    rows = log.to_frame()
    return [[((rows["arm"] == arm) & (rows["reward"] == y)).sum() for arm in ARMS] for y in (1, 0)]


def query(url, statement, **values):
    with connected(url) as connection:
        result = connection.execute(sa.text(statement), values)
        return [tuple(row) for row in result] if result.returns_rows else None


def back_up(url, request):
    """Return a function that restores the database as it is now, under whoever is using it."""
    if url.startswith("postgresql"):
        server = request.getfixturevalue("server")
        dump = server.dump(url)
        return lambda: server.restore(url, dump)
    path = sa.make_url(url).database
    copy_database(path, f"{path}.backup")
    return lambda: copy_database(f"{path}.backup", path)


def copy_database(source, target):
    with (
        contextlib.closing(sqlite3.connect(source)) as a,
        contextlib.closing(sqlite3.connect(target)) as b,
    ):
        a.backup(b)


def play(agent, arm, rewards, **inputs):
    """Have an arm get these rewards, one round at a time, and return the decisions' ids."""
    ids = []
    for reward in rewards:
        ids.append(agent.choose(eligible=[arm], **inputs).id)
        agent.observe(ids[-1], reward)
    return ids


def by_city(context, categories, reward=None):
    rate = numpyro.sample("rate", numpyro.distributions.Beta(1, 1).expand((categories["city"],)))
    numpyro.sample("reward", numpyro.distributions.Bernoulli(rate[context["city"]]), obs=reward)


@contextlib.contextmanager
def down(url, request):
    request.getfixturevalue("server").crash()
    try:
        yield
    finally:
        request.getfixturevalue("server").start()


def together(agent, *calls):
    """Have threads wait for an agent with these calls, let them in, and return each outcome."""
    commits = agent._worker.store.commits
    with ThreadPoolExecutor(len(calls)) as threads, commits.lock:
        started = [threads.submit(*call) for call in calls]
        while len(commits._arriving) < len(calls):
            time.sleep(0.001)
    return [call.exception() or call.result() for call in started]
