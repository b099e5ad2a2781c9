"""A negative index and a misspelt reward are refused, and what only resembles them is not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import ppl_bandits as pb
from ppl_bandits.extend import Candidates

GROUP = np.array([0, 1, 1, -1])


def looking_up(mean):
    def model(arm, context, num_arms, reward=None):
        w = jnp.asarray(numpyro.sample("w", dist.Normal().expand([4])))
        numpyro.sample("reward", dist.Normal(mean(w, arm, context)), obs=reward)

    return model


DATA = {"arm": [1, 0], "context": [[2, 1], [0, -1]], "reward": [1.0, 2.0], "num_arms": 2}
FROM_THE_END = {
    "column": lambda w, arm, c: w[c[:, 1]],
    "all columns": lambda w, arm, c: jnp.tanh(w[c]).sum(-1),
    "second axis": lambda w, arm, c: w.reshape(2, 2)[arm, c[:, 1]],
    "cast": lambda w, arm, c: w[c.astype(float)[:, 1].astype(int)],
    "take": lambda w, arm, c: jnp.take(w, c[:, 1], mode="fill", fill_value=0),
    "mapped": lambda w, arm, c: jax.vmap(lambda i: w[i[1]])(c),
    "constant table": lambda w, arm, c: w[arm] * jnp.arange(4.0)[::-1][c[:, 1]],
    "scatter": lambda w, arm, c: jax.vmap(lambda i: jnp.zeros(4).at[i].add(1.0))(c) @ w,
    "wrong mask": lambda w, arm, c: (w[c] * (c != 0)).sum(-1),
    "masked once of twice": lambda w, arm, c: jnp.where(c >= 0, w[c], 0).sum(-1) + w[c][:, 1],
}
HARMLESS = {
    "constant": (lambda w, arm, c: w[-1] + 0 * arm, [3]),
    "computed": (lambda w, arm, c: w[arm - 1], [3]),
    "other column": (lambda w, arm, c: w[c[:, 0]] * c[:, 1] ** 2, [0]),
    "own wrap": (lambda w, arm, c: w[jnp.where(c < 0, c + 4, c)].sum(-1), [0, 3]),
    "constant table": (lambda w, arm, c: w[jnp.asarray(GROUP)[c[:, 0] + 3 - 3 * arm]], [3]),
    "where": (lambda w, arm, c: jnp.where(c >= 0, w[c], 0).sum(-1), [0]),
    "safe index": (lambda w, arm, c: w[jnp.where(c == -1, 1, c)].sum(-1), [0, 1]),
    "times a mask": (lambda w, arm, c: ((c >= 0) * (2 * w[c] / 2)).sum(-1), [0]),
    "dot with a mask": (lambda w, arm, c: jnp.einsum("ij,ij->i", w[c], 1.0 * (c >= 0)), [0]),
    "two levels": (lambda w, arm, c: (w[jnp.arange(4)[c]] * (c >= 0)).sum(-1), [0]),
    "embedding": (
        lambda w, arm, c: (jnp.stack([w, 0 * w], 1)[c] * (c >= 0)[..., None]).sum((1, 2)),
        [0],
    ),
}


@pytest.mark.verify
@pytest.mark.parametrize("name", FROM_THE_END)
def test_a_negative_index_is_out_of_range(name):
    with pytest.raises(ValueError, match=r"index in row 1 .*out of range.*negative"):
        pb.explain(looking_up(FROM_THE_END[name]), **DATA)


@pytest.mark.verify(but=["two levels"])
@pytest.mark.parametrize("name", HARMLESS)
def test_computed_and_masked_indices_keep_their_meaning(name):
    mean, touched = HARMLESS[name]
    learnt = pb.fit(looking_up(mean), arm=[0], context=[[0, -1]], reward=[6.0], num_arms=2)
    expected = np.isin(np.arange(4), touched) * 6 / (1 + len(touched))
    np.testing.assert_allclose(learnt.moments()[0]["w"], expected, atol=1e-12)


def test_hashed_logistic_pads_with_minus_one_alone():
    model = functools.partial(pb.models.hashed_logistic, num_weights=8)
    assert not pb.explain(model, features=[[3, -1]], reward=[1]).exact
    with pytest.raises(ValueError, match="out of range"):
        pb.explain(model, features=[[3, -2]], reward=[1])


class Shop(pb.Environment):
    """Arm 1 always sells. From step 20 on, the context is `late`."""

    late: int = 0
    num_arms: int = 2

    def offer(self, world, step, key):
        return world, Candidates(jnp.arange(2), jnp.where(step < 20, 0, self.late))

    def value(self, world, rows):
        return 1.0 * rows.arm

    def reward(self, world, rows, key):
        return {"bought": rows.arm, "spend": 9.0 * rows.arm}


def buying(arm, context, num_arms, reward=None):
    rate = jnp.asarray(numpyro.sample("rate", dist.Beta(1, 1).expand([num_arms, 3])))
    numpyro.deterministic("value", rate[arm, context])
    numpyro.sample("bought", dist.Bernoulli(rate[arm, context]), obs=reward["bought"])


@pytest.mark.verify
def test_a_negative_index_is_refused_in_play():
    agent = pb.Agent(pb.Thompson(buying), ["a", "b"])
    agent.choose(context=1)
    with pytest.raises(ValueError, match="out of range"):
        agent.choose(context=-1)
    with pytest.raises(ValueError, match="out of range"):
        pb.simulate(Shop(late=-1), pb.Thompson(buying), horizon=30, runs=2)


@pytest.mark.parametrize("entry", [pb.fit, pb.explain])
def test_a_reward_that_the_model_never_reads_is_refused(entry):
    with pytest.raises(ValueError, match=r"\['spnd'\], which the model never reads"):
        entry(buying, arm=[0], context=[0], reward={"bought": [1], "spnd": [2.0]}, num_arms=2)


def test_an_environment_may_give_more_rewards_than_a_model_reads():
    result = pb.simulate(Shop(), pb.Thompson(buying), horizon=30, runs=2)
    assert result.summary()["mean"].iloc[0] < 7  # random play loses 15
