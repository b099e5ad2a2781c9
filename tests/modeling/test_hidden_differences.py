"""What one example row or one draw would not show of a model is still found."""

import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import ppl_bandits as pb
from ppl_bandits.agent.saving import saved_summaries
from ppl_bandits.fitting.data import read_data
from ppl_bandits.modeling.derived.sameness import summarise_alike
from ppl_bandits.numerics.batching import take


def with_mean(mean, arm, context, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        w = numpyro.sample("w", dist.Normal())
    numpyro.sample("reward", dist.Normal(mean(w, arm, context)), obs=reward)


@pytest.mark.verify(but=["mask"])
@pytest.mark.parametrize(
    "mean",
    [
        pytest.param(lambda w, arm, x: w[arm] + (x > 5) * w.mean(), id="mask"),
        pytest.param(lambda w, arm, x: w[arm] + jnp.log(x) * w[-1], id="zero at 1"),
        pytest.param(lambda w, arm, x: w[arm] * jnp.maximum(x - len(w), 1), id="threshold"),
    ],
)
def test_a_new_arm_is_refused_if_it_changes_the_old_ones_for_other_rows(mean):
    agent = pb.Agent(pb.Thompson(functools.partial(with_mean, mean)), ["a", "b"])
    agent.choose(1.0)
    with pytest.raises(ValueError, match="gives the old arms other latents"):
        agent.add_arm("c")


@pytest.mark.parametrize(
    ("mean", "alike"),
    [
        (lambda w, arm, x: w[arm] * jnp.maximum(x - len(w), 1), False),
        (lambda w, arm, x: w[arm] + jnp.log(x) * (arm / len(w)), False),
        (lambda w, arm, x: w[arm] * x + (x > 5) * w.mean(), True),  # which no summary holds
    ],
)
def test_a_summary_is_not_carried_to_more_arms_if_other_rows_would_differ(mean, alike, float64):
    def model(arm, context, num_arms, reward=None):
        w = numpyro.sample("w", dist.Normal().expand([num_arms]))
        noise = numpyro.sample("noise", dist.HalfNormal())
        numpyro.sample("reward", dist.Normal(mean(w, arm, context), noise), obs=reward)

    data = {"arm": [0], "context": [1.0], "reward": [1.0]}
    small, batch, *_ = read_data(model, data | {"num_arms": 2})
    large, *_ = read_data(model, data | {"num_arms": 3})
    assert jax.jit(functools.partial(summarise_alike, small, large))(batch) == alike


@pytest.mark.parametrize(
    "term",
    [
        pytest.param(lambda x: x - jnp.minimum(x.min(), 0), id="negative"),
        pytest.param(lambda x: x / jnp.maximum(x.max(), 1e6), id="large"),
        pytest.param(lambda x: x + (x == 7).any(), id="one value"),
        pytest.param(lambda x: x + (x @ x > 1e9), id="norm"),
        pytest.param(lambda x: x + (jnp.cumsum(x) > 1e6), id="running total"),
        pytest.param(lambda x: x + jnp.minimum(jnp.roll(x, 1), 0), id="lag"),
    ],
)
def test_rows_that_are_coupled_only_by_other_inputs_are_refused(term):
    model = functools.partial(with_mean, lambda w, arm, x: w[arm] * term(x))
    with pytest.raises(ValueError, match="couples its rows"):
        pb.explain(model, context=np.ones(1), num_arms=2)


@pytest.mark.parametrize("knots", [2, 13])  # it is tried on 13 rows
def test_a_model_that_only_seems_to_couple_its_rows_is_read(knots):
    def term(x):
        near = jnp.abs(x[:, None] - np.arange(knots))
        odds = jnp.exp(near - near.max())
        return jnp.diag(x) @ (odds[:, 0] / odds.sum(-1))

    model = functools.partial(with_mean, lambda w, arm, x: w[arm] * term(x))
    assert pb.explain(model, context=np.ones(1), num_arms=2).exact


@pytest.mark.verify
def test_a_model_that_differs_only_for_negative_inputs_does_not_load(tmp_path):
    plain = pb.Thompson(functools.partial(with_mean, lambda w, arm, x: w[arm] * x))
    absolute = pb.Thompson(functools.partial(with_mean, lambda w, arm, x: w[arm] * jnp.abs(x)))
    agent = pb.Agent(plain, ["a", "b"])
    agent.choose(1.0)
    agent.save(tmp_path / "agent")
    with pytest.raises(ValueError, match="different model"):
        pb.Agent.load(tmp_path / "agent", absolute)


def kinked(context, reward=None):
    a = numpyro.sample("a", dist.Normal())
    b = numpyro.sample("b", dist.HalfNormal())
    noise = numpyro.sample("noise", dist.HalfNormal())
    numpyro.sample("reward", dist.Normal(a * context + jnp.abs(b * context), noise), obs=reward)


def reordered(context, reward=None):
    a = numpyro.sample("a", dist.Normal())
    b = numpyro.sample("b", dist.HalfNormal())
    noise = numpyro.sample("noise", dist.HalfNormal())
    numpyro.sample("reward", dist.Normal(jnp.abs(b * context) + a * context, noise), obs=reward)


def test_saved_columns_that_differ_only_in_sign_follow_a_reordered_model(float64):
    x = np.linspace(1, -2, 9)
    data = {"context": x, "reward": np.cos(x)}
    old, batch, *_ = read_data(kinked, data)
    new, *_ = read_data(reordered, data)

    def columns(model):
        return np.asarray(jax.vmap(model.reduction.summaries["reward"].of_row)(batch)[2])[:, 0]

    rows = saved_summaries.probes(old, take(batch, slice(1)), 1)
    saved = jax.device_get(saved_summaries.statistics(old, rows))
    key = "evidence.tables.reward.sums"
    state, _ = saved_summaries.translated(new, rows, saved, {key: columns(old)})
    expected = columns(new).T @ columns(new)
    assert not np.allclose(columns(old).T @ columns(old), expected)
    np.testing.assert_allclose(state[key].T @ state[key], expected, atol=1e-9)


def test_a_released_summary_that_ignored_signs_loads_and_says_so():
    """The file has 60 rows with positive inputs, a slope of 1.5 and a noise of 0.3."""
    path = pathlib.Path(__file__).parents[1] / "fixtures" / "format-2" / "absolute.agent"
    agent = pb.Agent.load(path, pb.Thompson(kinked))
    with pytest.warns(pb.InferenceWarning, match="absolute value"):
        agent.choose(1.0)
    x = np.linspace(-2, -0.5, 60)
    agent.learn(["only"] * 60, -0.5 * x + np.resize([0.3, -0.3], 60), x)
    draws = agent.posterior.sample(1000)
    # Each posterior sd is about 0.02.
    means = [draws[name].mean() for name in ("a", "b", "noise")]
    np.testing.assert_allclose(means, [0.5, 1.0, 0.3], atol=0.06)
    assert any("absolute value" in problem for problem in agent.health.problems)


def bounded(noise, context, reward=None):
    loc = numpyro.sample("w", dist.Normal()) * context
    numpyro.sample("reward", dist.TruncatedNormal(loc, noise, low=0.0, high=1.0), obs=reward)


def squared(noise, context, reward=None):
    u = numpyro.sample("u", dist.Normal(numpyro.sample("w", dist.Normal()) * context))
    numpyro.sample("reward", dist.Normal(u**2, noise), obs=reward)


@pytest.mark.verify(but=["bounded"])
@pytest.mark.parametrize("model", [bounded, squared], ids=lambda model: model.__name__)
def test_a_released_file_whose_densities_were_rough_loads(model):
    """Each file has a noise of 0.1, and 20 rewards of 0.5 at a context of 1."""
    path = pathlib.Path(__file__).parents[1] / "fixtures" / "format-2" / f"{model.__name__}.agent"
    agent = pb.Agent.load(path, pb.Thompson(functools.partial(model, 0.1), pb.Laplace()))
    assert agent.choose(1.0).arm == "only"
    if model is bounded:
        with pytest.raises(ValueError, match="different model"):
            pb.Agent.load(path, pb.Thompson(functools.partial(model, 0.101), pb.Laplace()))
