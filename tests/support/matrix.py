"""Every inference method on every ready-made model, through every entry point.

In each cell the library starts with nothing in memory, and must learn that the middle arm of three
is best. test_matrix.py runs the cells.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import without_default_checks
from numpyro import handlers
from numpyro.infer.autoguide import AutoNormal

import ppl_bandits as pb
from ppl_bandits.envs.bernoulli import coin_flips
from ppl_bandits.tracing import sharing

ARMS, BEST = np.arange(3), 1
ENOUGH = 0.6  # of the draws or decisions must go to the best arm, where chance gives a third
POINTS = np.array([[-1.0, 0.5], [1.0, 0.0], [-0.5, -1.0]])
CONTEXTS = np.array([[1.0, 0.3], [0.8, -0.4], [0.9, 0.0], [1.0, -0.2]])
CLICKS, COUNTS, REALS = (0, 1), (0, 4), (-1.5, 1.5)
MISTAKES = 0.1  # how often the best arm pays the lower reward, and another arm the higher


class Case(NamedTuple):
    """A ready-made model's two rewards, its settings, and the arms' features."""

    rewards: tuple
    options: Mapping[str, Any] = {}
    features: np.ndarray = POINTS


MODELS = {
    "bernoulli": Case(CLICKS),
    "factorised": Case(REALS, {"rank": 1}),
    "gaussian": Case(REALS),
    "gaussian_process": Case(REALS, {"kernel": 0.3 ** abs(ARMS - ARMS[:, None])}),
    "hashed_logistic": Case(CLICKS, {"num_weights": 8}, np.array([[0, 5], [2, 5], [6, -1]])),
    "hierarchical_bernoulli": Case(CLICKS),
    "hierarchical_logistic": Case(CLICKS),
    "hilbert_gp": Case(REALS, {"basis": 3, "length": 1.0}),
    "hilbert_gp_per_arm": Case(REALS, {"basis": 2, "length": 1.0}),
    "horseshoe": Case(REALS),
    "linear": Case(REALS),
    "linear_per_arm": Case(REALS),
    "logistic": Case(CLICKS),
    "logistic_per_arm": Case(CLICKS),
    "poisson": Case(COUNTS),
    "position_based": Case(CLICKS, {"positions": 1}),
}
METHODS = {
    "auto": pb.Auto(),
    "conjugate": pb.Conjugate(),
    "laplace": pb.Laplace(),
    "laplace_online": pb.Laplace(online=True),
    "diagonal": pb.Laplace("diagonal"),
    "diagonal_online": pb.Laplace("diagonal", online=True),
    "fullrank": pb.SVI(),
    "meanfield": pb.SVI("meanfield"),
    "lowrank": pb.SVI("lowrank"),
    "autoguide": pb.SVI(AutoNormal),
    "nuts": pb.NUTS(),
    "smc": pb.SMC(),
    "langevin": pb.Langevin(),
}
REFUSED = {
    ("conjugate", model): r"Conjugate has no proof for this model: .+\. Use Auto"
    for model in (
        "factorised",
        "hashed_logistic",
        "hierarchical_bernoulli",
        "hierarchical_logistic",
        "horseshoe",
        "logistic",
        "logistic_per_arm",
        "position_based",
    )
}
"""The pairs that cannot work through any entry point, and the reason that each must give."""


def with_two_users(arm, context, num_arms, reward=None, *, rank):
    """Give `factorised` the user that a sign in the context stands for."""
    users = {"user": jnp.asarray(context)[:, 1] > 0}
    pb.models.factorised(arm, users, num_arms, reward, rank=rank, categories={"user": 2})


class World(pb.Environment):
    """The world of the model called `name`. Any arm but the best has a regret of 1."""

    name: str = eqx.field(static=True)
    num_arms: int = len(ARMS)

    @property
    def model(self):
        model = with_two_users if self.name == "factorised" else getattr(pb.models, self.name)
        return functools.partial(model, **MODELS[self.name].options)

    def taken(self, **inputs):
        """Keep the inputs that the model takes."""
        return {n: x for n, x in inputs.items() if n in inspect.signature(self.model).parameters}

    def arguments(self, arm, context):
        features = MODELS[self.name].features[arm]
        return self.taken(arm=arm, num_arms=self.num_arms, context=context, features=features)

    def request(self, context):
        return self.taken(context=context, features=MODELS[self.name].features)

    def pay(self, arm, mistake):
        low, high = MODELS[self.name].rewards
        return low + (high - low) * ((arm == BEST) ^ mistake)

    def offer(self, world, step, key):
        context = jnp.asarray(CONTEXTS)[step % len(CONTEXTS)]
        return world, pb.extend.Candidates(ARMS, **self.request(context))

    def value(self, world, rows):
        return 1.0 * (rows.arm == BEST)

    def reward(self, world, rows, key):
        return self.pay(rows.arm, coin_flips(key, jnp.full(rows.arm.shape, MISTAKES)) == 1)


def _play(world, policy, steps):
    agent, rng, arms = pb.Agent(policy, ARMS.tolist()), np.random.default_rng(0), []
    for _ in range(steps):
        decision = agent.choose(**world.request(rng.choice(CONTEXTS)))
        assert 0 < decision.propensity <= 1
        agent.observe(decision.id, world.pay(decision.arm, rng.random() < MISTAKES))
        arms.append(decision.arm)
    return agent, np.array(arms)


def _share_of_draws(world, posterior):
    """Check the draws' shapes, and find the best arm under each, by NumPyro alone."""
    draws = posterior.sample(200)
    shapes = {}
    derived = set()

    def values(draw):
        arguments = world.arguments(ARMS, CONTEXTS[: len(ARMS)]) | {"reward": 0 * ARMS}
        arguments |= world.taken(position=0 * ARMS)
        sites = handlers.trace(handlers.substitute(world.model, draw)).get_trace(**arguments)
        reward = sites.pop("reward")
        shapes.update({n: s["fn"].shape() for n, s in sites.items() if s["type"] == "sample"})
        derived.update(n for n, s in sites.items() if s["type"] == "deterministic")
        return reward["fn"].mean

    with jax.enable_x64(True):
        best = np.argmax(np.asarray(jax.jit(jax.vmap(values))(draws)), 1)
    draws = {name: x for name, x in draws.items() if name not in derived}
    assert {name: x.shape for name, x in draws.items()} == {n: (200, *s) for n, s in shapes.items()}
    assert all(np.isfinite(x).all() and x.std(0).all() for x in draws.values())
    return np.mean(best == BEST)


def through_fit(world, method):
    rng = np.random.default_rng(0)
    arm, context = rng.choice(ARMS, 60), rng.choice(CONTEXTS, 60)
    reward = world.pay(arm, rng.random(60) < MISTAKES)
    posterior = pb.fit(world.model, method, reward=reward, **world.arguments(arm, context))
    return _share_of_draws(world, posterior)


def through_agent(world, method):
    _, arms = _play(world, pb.Thompson(world.model, method), 60)
    return np.mean(arms[20:] == BEST)


def through_simulate(world, method):
    result = pb.simulate(world, pb.Thompson(world.model, method), 150, 1, 5, progress=False)
    return 1 - result.regret.values[0, 0, -1] / 150


@functools.cache
def _uniform_log(name):
    return _play(World(name), pb.Uniform(), 450)[0].log()


def through_replay(world, method):
    result = pb.replay(pb.Thompson(world.model, method), _uniform_log(world.name), 15)
    assert result.runs["events"].item() > 100
    low, high = MODELS[world.name].rewards
    return ((result.runs["reward"].item() - low) / (high - low) - MISTAKES) / (1 - 2 * MISTAKES)


ENTRY_POINTS = {
    "fit": through_fit,
    "agent": through_agent,
    "simulate": through_simulate,
    "replay": through_replay,
}
"""Each returns the share of its draws or decisions that went to the best arm."""


def _watched(attempt):
    """Return the best arm's share, and the problems that were warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pb.InferenceWarning)
        share = attempt()
    assert np.isfinite(share)
    return share, [str(one.message) for one in caught if one.category is pb.InferenceWarning]


def run_cell(method, model, entry_point, may_warn=False):
    """Raise unless the cell learns. With `may_warn`, a named approximation may warn instead."""
    sharing.clear()
    attempt = functools.partial(ENTRY_POINTS[entry_point], World(model), METHODS[method])
    if reason := REFUSED.get((method, model)):
        with pytest.raises(ValueError, match=reason):
            attempt()
        return
    # The default checks cost as much as the rest, and `fit` shows that they run with each method.
    with contextlib.nullcontext() if may_warn or entry_point == "fit" else without_default_checks():
        share, problems = _watched(attempt)
    excused = may_warn and problems and method not in ("auto", "conjugate")
    assert share > ENOUGH or excused, f"The best arm's share is only {share:.2f}. {problems}"
