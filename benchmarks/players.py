"""Each library's live agent as a pair of functions, used as its own docs advise."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import bayesianbandits as bb
import numpy as np
import river.bandit
import river.proba
import user_models
from mabwiser.mab import MAB, LearningPolicy

import ppl_bandits as pb

ARMS, DIM = 10, 20
POLICIES = {
    "bernoulli": pb.Thompson(user_models.bernoulli),
    "linear": pb.Thompson(user_models.linear),
    "logistic": pb.Thompson(user_models.logistic, pb.Laplace(online=True)),
}


class Player(NamedTuple):
    """`choose(context)` gives an arm and a receipt, for `observe(receipt, context, reward)`."""

    choose: Callable[[Any], tuple[int, Any]]
    observe: Callable[[Any, Any, float], Any]
    choose_many: Callable[[Any], Any] | None = None


def ours(model: str, seed: int, propensities: bool = False) -> Player:
    """Return a `pb.Agent`."""
    agent = pb.Agent(POLICIES[model], range(ARMS), seed, propensities)

    def choose(context: Any) -> tuple[int, Any]:
        decision = agent.choose(context)
        return decision.arm, decision.id

    return Player(
        choose,
        lambda id, _, reward: agent.observe(id, reward),
        lambda x: agent.choose_many(x)["arm"],
    )


def bayesianbandits(model: str, seed: int) -> Player:
    """Return an agent with the same priors, and for the logistic model one Newton step."""
    if model == "bernoulli":
        arms = [
            bb.Arm(k, lambda p: p[..., 1], bb.DirichletClassifier({0: 1, 1: 1}))
            for k in range(ARMS)
        ]
        plain = bb.Agent(arms, bb.ThompsonSampling(), random_seed=seed)
        return Player(
            lambda _: (plain.pull()[0], None), lambda _, __, y: plain.update(np.array([y], int))
        )
    learner = {
        "linear": functools.partial(bb.NormalRegressor, 1.0, 1.0),
        "logistic": lambda: bb.BayesianGLM(1.0, approximator=bb.LaplaceApproximator(n_iter=1)),
    }[model]
    arms = [bb.Arm(k, learner=learner()) for k in range(ARMS)]
    agent = bb.ContextualAgent(arms, bb.ThompsonSampling(), random_seed=seed)
    return Player(
        lambda x: (agent.pull(x[None])[0], None),
        lambda _, x, y: agent.update(x[None], np.array([y])),
        agent.pull,
    )


def mabwiser(model: str, seed: int) -> Player:
    """Return MABWiser's Beta-Bernoulli Thompson sampling."""
    mab = MAB(list(range(ARMS)), LearningPolicy.ThompsonSampling(), seed=seed)
    mab.fit([], [])
    return Player(lambda _: (mab.predict(),) * 2, lambda arm, _, y: mab.partial_fit([arm], [y]))


def rivers(model: str, seed: int) -> Player:
    """Return River's Beta-Bernoulli Thompson sampling."""
    policy = river.bandit.ThompsonSampling(reward_obj=river.proba.Beta(), seed=seed)
    arms = list(range(ARMS))
    return Player(lambda _: (policy.pull(arms),) * 2, lambda arm, _, y: policy.update(arm, bool(y)))
