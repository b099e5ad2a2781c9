"""A store with several experiments in mid-flight, for the fixture of a released schema.

With a release on the path, `python tests/support/shop.py FOLDER` writes the store, and beside it
what that release made of the store when it went on.
"""

import json
import pathlib
import shutil
import sys
import tempfile

import numpy as np
import story

import ppl_bandits as pb

COINS = pb.Thompson(pb.models.bernoulli, floor=0.3)
POLICIES = {"banner": COINS, "shelf": COINS, "devices": story.POLICIES["counts"], "idle": COINS}
ARMS = ["a", "b", "c"]


def write(store):
    rng = np.random.default_rng(0)
    options = {"window": 10, "sticky": True, "store": store, "name": "banner"}
    with pb.Agent(COINS, ARMS, **options) as one, pb.Agent(COINS, ARMS, **options) as other:
        for now in range(30):
            decision = (one, other)[now % 2].choose(id=f"visitor é{now}", time=now)
            if rng.random() < 0.4:
                one.observe(decision.id, 1, time=now)
        one.observe("visitor é25", 0, time=29, add=True)
    with pb.Agent(COINS, ARMS, learning="off", **options) as idle:
        idle.choose(id="last", time=33)  # which closes windows that nobody has learnt
        idle.learn(["a", "b"], [3, 1], trials=10, id="march")
    with pb.Agent(COINS, ARMS, store=store, name="shelf") as agent:
        for number in range(12):
            agent.choose_slate(2, id=number)
            if number % 4:
                agent.observe(number, rng.integers(0, 2, 2))
        agent.prune(keep=7)
    categories = {"device": ["phone", "desk"]}
    with pb.Agent(
        POLICIES["devices"], ARMS, store=store, name="devices", categories=categories
    ) as agent:
        for number in range(8):
            agent.choose({"device": categories["device"][number % 2], "size": number}, id=number)
        agent.choose({"device": "desk", "size": 0.5}, id=8)
        agent.observe_many(range(6), [1, 0, 0, 1, 1, 1])
    pb.Agent(COINS, ARMS, store=store, name="idle").close()


def finished(store):
    """Answer what is open, and return each experiment's log and exact posterior."""
    found = {}
    for name, policy in POLICIES.items():
        with pb.Agent(policy, ARMS, store=store, name=name) as agent:
            pending = agent.summary({"device": "desk", "size": 1.0} if name == "devices" else None)
            if name == "banner":
                agent.observe("last", 1, time=34)
                agent.update(100)
            elif name == "shelf":
                for number in (0, 4, 8):
                    agent.observe(number, [1, 0])
            elif name == "devices":
                agent.observe_many([6, 7, 8], [0, 1, 1])
            frame = agent.log().to_frame()
            found[name] = {
                "pending": pending["pending"].tolist(),
                "log": frame.filter(["id", "arm", "reward", "propensity"]).values.tolist(),
                "means": agent.posterior.moments()[0]["rate"].round(10).tolist(),
            }
    return found


if __name__ == "__main__":
    path = pathlib.Path(sys.argv[1]) / "shop.db"
    write(path)
    with tempfile.TemporaryDirectory() as folder:
        outcome = finished(shutil.copy(path, folder))
    path.with_suffix(".json").write_text(json.dumps(outcome) + "\n")
