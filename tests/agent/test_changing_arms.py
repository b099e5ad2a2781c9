import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from checks import follows, is_gaussian, ridge
from scipy import stats

import ppl_bandits as pb


def test_a_new_arm_starts_at_the_prior_and_a_late_reward_finds_the_old_one():
    agent = pb.Agent(pb.Thompson(pb.models.bernoulli), ["a", "b"])
    agent.learn(["b"] * 2, [0, 0])
    decision = agent.choose(eligible=["a"])
    agent.remove_arm("a")
    assert agent.choose().arm == "b"
    agent.add_arm("a")
    agent.observe(decision.id, 1)
    rates = agent.posterior.sample(5000)["rate"].T
    for draws, shapes in zip(rates, [(2, 1), (1, 3), (1, 1)], strict=True):
        assert follows(draws, stats.beta(*shapes))
    assert agent.arms == ["b", "a"]


def pooled(arm, num_arms, reward=None):
    level = numpyro.sample("level", dist.Normal(0, 3))
    with numpyro.plate("arm", num_arms):
        mean = numpyro.sample("mean", dist.Normal(level, 1))
    numpyro.sample("reward", dist.Normal(mean[arm]), obs=reward)


@pytest.mark.verify
@pytest.mark.parametrize(
    ("method", "discount"),
    [(pb.Conjugate(), 1), (pb.Conjugate(), 0.9), (pb.Laplace(online=True), 1), (pb.Laplace(), 1)],
    ids=["exact", "forgetting", "online", "refit"],
)
def test_a_new_arm_in_a_hierarchy_starts_from_the_population(method, discount):
    agent = pb.Agent(pb.Thompson(pooled, method, discount=discount), ["a", "b"])
    agent.learn(["a", "b", "b"], [4.0, 5.0, 7.0])
    agent.add_arm("c")
    agent.learn(["a"], [3.0])
    expected = ridge(np.eye(3)[[0, 1, 1, 0]], np.array([4.0, 5, 7, 3]), 1.0, 9 + np.eye(3))
    assert is_gaussian(agent.posterior.sample(20_000)["mean"], *expected)


@pytest.mark.verify(but=["sparse"])
@pytest.mark.parametrize(
    "method", [pb.Conjugate(), pb.Laplace("diagonal", online=True)], ids=["exact", "sparse"]
)
def test_independent_weights_survive_a_new_arm_on_any_axis(method):
    def model(arm, context, num_arms, reward=None):
        with numpyro.plate("arm", num_arms), numpyro.plate("column", 2):
            w = numpyro.sample("w", dist.Normal())
        numpyro.sample("reward", dist.Normal((w.T[arm] * context).sum(-1)), obs=reward)

    agent = pb.Agent(pb.Thompson(model, method), ["a"])
    agent.learn(["a", "a"], [2.0, 4.0], np.eye(2))
    agent.add_arm("b")
    draws = agent.posterior.sample(20_000)["w"].reshape(-1, 4)
    assert is_gaussian(draws, [1, 0, 2, 0], np.diag([0.5, 1, 0.5, 1]))


@pytest.mark.verify
def test_a_model_that_would_shuffle_its_latents_refuses_a_new_arm():
    def model(arm, num_arms, reward=None):
        rate = numpyro.sample("rate", dist.Beta(1, 1).expand([num_arms]))
        numpyro.sample("reward", dist.Bernoulli(jnp.flip(rate)[arm]), obs=reward)

    agent = pb.Agent(pb.Thompson(model), ["a", "b"])
    with pytest.raises(ValueError, match="plate named 'arm'"):
        agent.add_arm("c")
    assert agent.arms == ["a", "b"]


def test_fixed_features_and_policies_without_a_model():
    agent = pb.Agent(pb.Greedy(pb.models.linear), pd.DataFrame({"x": [1, 2]}, ["a", "b"]))
    agent.learn(["a"], [1.0])
    agent.add_arm("c", features={"x": 2.5})
    assert agent.choose().arm == "c"
    agent = pb.Agent(pb.UCB(), ["a"])
    agent.observe(agent.choose().id, 1)
    agent.add_arm("b")
    assert agent.choose().arm == "b"
