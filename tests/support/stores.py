"""What the tests of stores share."""

import contextlib

import numpy as np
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
    with engine.begin() as connection:
        yield connection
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
