"""What a live round costs under `Auto`, over that of the matching conjugate model.

Each agent learns some rows at once, and then plays rounds of `choose` and `observe` with no
propensities, in turns with its base. Refits are part of the cost, and compiling is shown apart.
With --accuracy, the last posterior is also compared with quadrature or a long run of plain NUTS.
That is done only where the rows are fewer than 10,000.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import quadrature
import structured_models as models
import user_models
from numpy.typing import NDArray
from scipy.special import expit

import ppl_bandits as pb

TURN = 200
_compiling = [0.0]


def _count_compiling(event: str, seconds: float, **_: Any) -> None:
    # Tracing is left out, since nested traces would count twice. It stays in the rounds' cost.
    if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
        _compiling[0] += seconds


class World:
    """Rewards of each kind, for 50 arms without a context or 5 arms with three numbers."""

    def __init__(self, kind: str, seed: int) -> None:
        self.kind, self.rng = kind, np.random.default_rng(seed)
        self.contextual = kind in ("linear", "logistic", "heavy")
        self.arms = 5 if self.contextual else 50
        self.rate, self.mean = self.rng.beta(4, 16, 50), self.rng.normal(1, 0.5, 50)
        self.slopes = self.rng.normal(0, 0.7, 3) + self.rng.normal(0, 0.4, (5, 3))

    def context(self, count: int) -> NDArray[Any] | None:
        """Draw the contexts of some occasions."""
        return self.rng.normal(size=(count, 3)) if self.contextual else None

    def reward(self, arm: NDArray[Any], context: Any) -> Any:
        """Draw their rewards."""
        rng, count = self.rng, len(arm)
        if self.contextual:
            mean = (self.slopes[arm] * context).sum(-1)
            if self.kind == "logistic":
                return rng.binomial(1, expit(mean))
            return mean + (
                rng.standard_t(4, count) if self.kind == "heavy" else rng.normal(size=count)
            )
        if self.kind == "normal":
            return rng.normal(self.mean[arm], 1.3)
        bought = rng.binomial(1, self.rate[arm])
        if self.kind == "clicks":
            return bought
        return {"bought": bought, "amount": bought * rng.lognormal(self.mean[arm], 0.5)}


class Case(NamedTuple):
    """A model, the kind of its world, and whether that has contexts."""

    model: Callable[..., None]
    kind: str


CASES = {
    "pooled rates": Case(models.pooled_rates, "clicks"),
    "unknown noise": Case(models.unknown_noise, "normal"),
    "hurdle": Case(models.hurdle, "hurdle"),
    "pooled slopes": Case(models.pooled_slopes, "linear"),
    "logistic": Case(user_models.logistic, "logistic"),
    "Student-t": Case(models.robust, "heavy"),
}


class Player:
    """An agent in its world, with the rows that it has met and the time that it has taken."""

    def __init__(self, case: Case, rows: int, seed: int) -> None:
        self.world = world = World(case.kind, seed)
        self.agent = pb.Agent(pb.Thompson(case.model), range(world.arms), seed, propensities=False)
        arm, context = world.rng.integers(world.arms, size=rows), world.context(rows)
        self.rows = [(arm, context, world.reward(arm, context))]
        self.agent.learn(arm, self.rows[0][2], context)
        self.seconds = 0.0
        self.play(1)
        self.seconds = 0.0

    def play(self, rounds: int) -> None:
        """Play on, and time the agent's calls alone."""
        agent, world, compiled = self.agent, self.world, _compiling[0]
        for _ in range(rounds):
            context = world.context(1)
            began = time.perf_counter()
            decision = agent.choose(None if context is None else context[0])
            self.seconds += time.perf_counter() - began
            arm = np.array([decision.arm])
            self.rows.append((arm, context, world.reward(arm, context)))
            reward = jax.tree.map(lambda x: x.item(), self.rows[-1][2])
            began = time.perf_counter()
            agent.observe(decision.id, reward)
            self.seconds += time.perf_counter() - began
        self.seconds -= _compiling[0] - compiled


def accuracy(case: Case, player: Player) -> dict[str, float]:
    """Return the worst error of a mean in reference sd, and the worst factor in an sd."""
    arm, context, reward = jax.tree.map(lambda *parts: np.concatenate(parts), *player.rows)
    arms = player.world.arms
    if case.kind == "clicks":
        grid = np.linspace(0.05, 0.5, 200), np.geomspace(1, 2000, 200)
        counts = np.bincount(arm, reward, arms), np.bincount(arm, None, arms)
        truth = quadrature.pooled_rates(*counts, *grid)
    elif case.kind == "normal":
        truth = quadrature.unknown_noise(arm, reward, arms)
    else:
        reference = pb.NUTS(num_warmup=500, num_samples=2000)
        fitted = pb.fit(
            case.model, reference, arm=arm, context=context, reward=reward, num_arms=arms
        )
        truth = {name: (x.mean(0), x.std(0)) for name, x in fitted.sample(8000).items()}
    return quadrature.worst_errors(player.agent.posterior.sample(10_000), truth)


def measure(case: Case, rows: int, options: argparse.Namespace) -> dict[str, float]:
    """Play a model and its base in turns."""
    contextual = World(case.kind, 0).contextual
    plain = (
        Case(user_models.linear, "linear") if contextual else Case(user_models.bernoulli, "clicks")
    )
    base, compiled = Player(plain, rows, options.seed), _compiling[0]
    own = Player(case, rows, options.seed)
    for _ in range(options.rounds // TURN):
        base.play(TURN)
        own.play(TURN)
    found = {
        "µs": 1e6 * own.seconds / options.rounds,
        "base µs": 1e6 * base.seconds / options.rounds,
        "ratio": own.seconds / base.seconds,
        "compiling, s": _compiling[0] - compiled,
    }
    return found | (accuracy(case, own) if options.accuracy and rows < 10_000 else {})


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 50_000])
    parser.add_argument("--rounds", type=int, default=4000)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--accuracy", action="store_true")
    options, table = parser.parse_args(), {}
    jax.monitoring.register_event_duration_secs_listener(_count_compiling)
    for name in options.models:
        for rows in options.rows:
            table[name, rows] = measure(CASES[name], rows, options)
            print(
                name,
                rows,
                {k: round(float(x), 2) for k, x in table[name, rows].items()},
                flush=True,
            )
    print(pd.DataFrame(table).T.round(2).to_string())


if __name__ == "__main__":
    main()
