"""Hashed advertising at 2^24 weights, for ppl_bandits and Vowpal Wabbit."""

import time
from collections.abc import Callable
from typing import Any

import advertising
import jax
import numpy as np
import vowpalwabbit
from timing import Trial

import ppl_bandits as pb

_BATCH = 500


class Ours:
    """An agent that runs Algorithm 3."""

    def __init__(self, seed: int) -> None:
        self.agent = advertising.new_agent(2**24, seed)

    def encode(self, ads: Any, features: Any) -> Any:
        """Return a request as the library takes it."""
        return ads, features

    def choose(self, request: Any) -> tuple[int, Any]:
        """Return the place of the ad to show, and a receipt."""
        decision = self.agent.choose(eligible=request[0], features=request[1])
        return (request[0] == decision.arm).argmax(), decision.id

    def learn(self, receipts: list[Any], clicks: list[int]) -> None:
        """Take a batch of rewards."""
        self.agent.observe_many(receipts, clicks)


class Wabbit:
    """Vowpal Wabbit's contextual bandit with action features, exploring by SquareCB."""

    def __init__(self, seed: int) -> None:
        self.workspace = vowpalwabbit.Workspace("--cb_explore_adf --squarecb -b 24 --quiet")
        self.rng = np.random.default_rng(seed)

    def encode(self, ads: Any, features: Any) -> list[str]:
        """Write each ad's line. Numbers are used as they are, with no hashing."""
        return ["| " + " ".join(map(str, row)) for row in features.tolist()]

    def choose(self, lines: list[str]) -> tuple[int, Any]:
        """Return the place of the ad to show, and a receipt."""
        chances = np.array(self.workspace.predict(lines))
        place = np.searchsorted(chances.cumsum(), self.rng.random() * chances.sum())
        return place, (lines, place, chances[place])

    def learn(self, receipts: list[Any], clicks: list[int]) -> None:
        """Take a batch of rewards."""
        for (lines, place, chance), click in zip(receipts, clicks, strict=True):
            labelled = f"0:{-click}:{chance} {lines[place]}"
            self.workspace.learn([*lines[:place], labelled, *lines[place + 1 :]])


def _regret(player: Ours | Wabbit, seed: int) -> float:
    """Serve 10,000 impressions of the click-rich world, which is small enough to learn from."""
    env, rng, lost = pb.envs.Advertising(num_weights=2**24), np.random.default_rng(seed), 0.0
    with jax.enable_x64(True):
        rates, eligible, _ = jax.device_get(env.init(jax.random.key(seed)))
    pools = [np.flatnonzero(row) for row in eligible]
    requests = [player.encode(ads, env.features[kind, ads]) for kind, ads in enumerate(pools)]
    for _ in range(10_000 // _BATCH):
        receipts, clicks = [], []
        for kind in rng.integers(len(pools), size=_BATCH):
            (place, receipt), offered = player.choose(requests[kind]), rates[kind, pools[kind]]
            receipts.append(receipt)
            clicks.append(int(rng.random() < offered[place]))
            lost += offered.max() - offered[place]
        player.learn(receipts, clicks)
    return lost


def scoring(make: Callable[[int], Ours | Wabbit]) -> Trial:
    """Time a candidate of the paper's traffic. Building the requests is left out."""

    def trial(seed: int) -> tuple[float, Any]:
        traffic, player = list(advertising.traffic(2**24, 200)), make(seed)
        requests = [player.encode(*impression) for impression in traffic]
        player.choose(requests[0])  # sets the weights up
        began = time.perf_counter()
        for request in requests:
            player.choose(request)
        seconds = (time.perf_counter() - began) / sum(len(ads) for ads, _ in traffic)
        return seconds, [_regret(make(seed), seed)]

    return trial
