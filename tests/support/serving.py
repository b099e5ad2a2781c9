"""The work of one process among several that serve an experiment until they are killed."""

import json
import os
import pathlib
import time

import numpy as np

import ppl_bandits as pb

POLICY = pb.Thompson(pb.models.bernoulli, floor=0.3)
RATES = {"a": 0.3, "b": 0.4, "c": 0.5}


def reward_of(id, arm):
    return int(np.random.default_rng(id).random() < RATES[arm])


def acknowledged(folder):
    """Return the decisions and the rewards that calls have returned with, in any process."""
    texts = [path.read_text() for path in pathlib.Path(folder).glob("*.notes")]
    notes = [json.loads(line) for text in texts for line in text.split("\n")[:-1]]
    return ({id: x for kind, id, x in notes if kind == one} for one in ("chose", "observed"))


def serve(store, folder, number, learning):
    rng, agent, others = np.random.default_rng(number), None, []
    with open(f"{folder}/{number}.notes", "w", buffering=1) as notes:
        while True:
            try:
                agent = agent or pb.Agent(POLICY, list(RATES), store=store, learning=learning)
                id, arm, _ = agent.choose()
                notes.write(json.dumps(["chose", id, arm]) + "\n")
                os.nice(max(10 - os.nice(0), 0))  # leave the cores to those that still start
                # Most rewards are for other processes' decisions, and many are sent twice.
                others = others or list(next(acknowledged(folder)).items())[::7][-20:]
                for own, played in [others.pop(), (id, arm)][: rng.integers(1, 3)]:
                    agent.observe(own, reward_of(own, played))
                    notes.write(json.dumps(["observed", own, reward_of(own, played)]) + "\n")
            except pb.StoreError:
                time.sleep(0.05)
