"""Shared compilations and per-arm draws give what the general code gives."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import ppl_bandits as pb

ONLINE = pb.Thompson(pb.models.logistic_per_arm, pb.Laplace(online=True))


def test_a_second_agent_compiles_nothing(compilations):
    for seed in range(2):
        compilations.clear()
        agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm), ["a", "b", "c", "d"], seed)
        for _ in range(3):
            agent.observe(agent.choose([1.0, 2.0]).id, 0.5)
    assert not compilations


@pytest.mark.verify
@pytest.mark.parametrize("scale", [1, 3])
def test_a_draw_for_each_arm_has_the_chances_of_whole_weights(scale):
    rng, context = np.random.default_rng(0), np.array([1.0, -2.0, 0.5])
    x, y = rng.normal(size=(8, 3)) + 1, rng.normal(size=8)
    agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm, scale=scale), ["taught", "new"])
    agent.learn(["taught"] * 8, y + x @ context, x)
    covariance = np.linalg.inv(np.eye(3) + x.T @ x)
    mean = context @ covariance @ x.T @ (y + x @ context)
    chance = stats.norm.cdf(mean / scale / np.sqrt(context @ (covariance + np.eye(3)) @ context))
    assert agent.probabilities(context)["taught"] == pytest.approx(chance, abs=0.02)


def test_a_draw_for_each_arm_passes_through_the_link():
    table = pb.Agent(ONLINE, ["a", "b"]).summary([0.6, 0.8])
    assert table["high"].tolist() == pytest.approx([expit(1.96)] * 2, abs=0.012)
