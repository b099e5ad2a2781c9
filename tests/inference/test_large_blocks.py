"""Gaussian posteriors over many tied latents, against quadrature and closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from checks import ridge
from numpyro import sample
from scipy import special

import ppl_bandits as pb
from ppl_bandits.fitting.data import read_data
from ppl_bandits.inference.gaussian import BlockGaussian
from ppl_bandits.inference.laplace.predictor import at_many_points
from ppl_bandits.inference.lazy.skew import Shape
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.numerics import random
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing import footprint

PRIOR_SD = 3.0
GRID = np.linspace(-20, 20, 4001)
DIAGONAL = pb.Laplace(covariance="diagonal", online=True)


def density(clicks, views):
    """The posterior of one log odds, on the grid."""
    log_likelihood = clicks * GRID - views * np.logaddexp(0, GRID)
    return special.softmax(log_likelihood - (GRID / PRIOR_SD) ** 2 / 2)


def moments(clicks, views):
    mass = np.array([density(*counts) for counts in zip(clicks, views, strict=True)])
    mean = mass @ GRID
    return mean, np.sqrt(mass @ GRID**2 - mean**2)


def cities(context, reward=None):
    weights = sample("weights", dist.Normal(0, PRIOR_SD).expand((288,)))
    sample("reward", dist.Bernoulli(logits=jax.nn.one_hot(context, 288) @ weights), obs=reward)


@pytest.mark.verify
def walks(arm, context, num_arms, reward=None, *, days=300):
    start = sample("start", dist.Normal())
    steps = sample("steps", dist.Normal(0, 0.1).expand((num_arms, days)))
    level = start + (steps[arm] * (jnp.arange(days) <= context[:, None])).sum(-1)
    sample("reward", dist.Normal(level, 0.5), obs=reward)


def test_propensities_follow_the_skew_of_rare_levels():
    # Arm 0 has had no click at level 0, which leaves a steep edge above and a long tail below.
    arm = np.repeat([0, 1], 400)
    reward = (np.arange(800) >= 788).astype(int)
    model = functools.partial(pb.models.logistic_per_arm, prior_sd=PRIOR_SD)
    agent = pb.Agent(pb.Thompson(model), range(2))
    level = np.eye(40)[0]
    agent.learn(arm, reward, np.tile(level, (800, 1)))
    exact = density(0, 400) @ np.cumsum(density(12, 400))
    chosen = agent.choose_many(context=np.tile(level, (4096, 1)))
    # The pool has 512 members. Gaussians with the right moments would give 0.005.
    assert abs(np.mean(np.array(chosen.arm) == 0) - exact) < 1 / 512


@pytest.mark.parametrize("shared", [False, True])
@jax.enable_x64(True)
def test_a_score_through_the_predictor_has_the_draws_of_the_whole_posterior(shared):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 40))
    # Two rows of one arm with different inputs, which one product for each block cannot serve.
    arm = np.array([0, 1, 1])
    rows = Rows(arm, features=x) if shared else Rows(arm, context=x)
    function = pb.models.linear if shared else pb.models.linear_per_arm
    inputs = {"features": x} if shared else {"arm": arm, "context": x, "num_arms": 2}
    model = read_data(function, inputs | {"reward": np.zeros(3)}).model
    blocks = structure(model).blocks
    size = (blocks.count, blocks.size)
    mean = jnp.asarray(rng.normal(size=size))
    gaussian = BlockGaussian(mean, jnp.asarray(rng.normal(size=(*size, 40))), blocks)
    pool = jnp.asarray(rng.exponential(size=(128, *size)))
    posterior = Shape(pool, jnp.arange(blocks.count) == blocks.count - 1).on(gaussian)
    keys = random.key_array(random.key_from_seed(0), 4000)

    def scored(key):
        return posterior.scorer(model, key, 1.0)(rows)

    together = jax.jit(jax.vmap(scored))(keys)
    np.testing.assert_allclose(jax.lax.map(scored, keys[:20]), together[:20], atol=1e-9)
    whole = jax.jit(jax.vmap(lambda k: model.value(model.constrain(posterior.draw(k)), rows)))(keys)
    error = 4.5 * whole.std(0) * (2 / 4000) ** 0.5
    assert (np.abs(together.mean(0) - whole.mean(0)) < error).all()
    assert (np.abs(together.std(0) - whole.std(0)) < error).all()
    # The members of the pool are the same, so only the fresh noise differs.
    assert np.corrcoef(together[:, 2], whole[:, 2])[0, 1] > 0.9


@jax.enable_x64(True)
def test_rows_laid_out_as_a_matrix_give_the_same_density():
    rng = np.random.default_rng(0)
    data = {"arm": rng.integers(3, size=50), "num_arms": 3, "weight": rng.integers(3, size=50)}
    for function, own in [
        (functools.partial(walks, days=20), {"context": rng.integers(20, size=50)}),
        (pb.models.logistic_per_arm, {"context": rng.normal(size=(50, 4))}),
    ]:
        model, batch = read_data(function, data | own | {"reward": rng.integers(2, size=50)})[:2]
        laid_out = at_many_points(model, model)
        assert laid_out != model.log_likelihood
        z = rng.normal(size=model.dim)
        found, expected = (
            jax.jit(jax.value_and_grad(f))(z, batch) for f in (laid_out, model.log_likelihood)
        )
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-9), found, expected)


@pytest.mark.verify
def test_a_large_block_follows_single_rows_without_refits():
    agent = pb.Agent(pb.Thompson(cities), range(2), propensities=False)
    clicks = np.arange(12) % 2
    for city, click in enumerate(clicks):
        agent.observe(agent.choose(city).id, click)
    mean, sd = (x["weights"][:12] for x in agent.posterior.moments())
    # One row for each city, so the matched moments are exact. The mode is 0.5 away.
    np.testing.assert_allclose([mean, sd], moments(clicks, np.ones(12)), atol=1e-3)


def test_a_large_block_is_refitted_and_forgets():
    agent = pb.Agent(pb.Thompson(cities, discount=0.9), range(2), propensities=False)
    clicks = np.zeros(2)
    views = np.zeros(2)
    for step in range(40):
        city = int(step >= 10)  # the first city is then left to fade
        agent.observe(agent.choose(city).id, step % 2)
        clicks = 0.9 * clicks + (np.arange(2) == city) * (step % 2)
        views = 0.9 * views + (np.arange(2) == city)
    mean, sd = (x["weights"][:2] for x in agent.posterior.moments())
    exact_mean, exact_sd = moments(clicks, views)
    assert (np.abs(mean - exact_mean) < 0.25 * exact_sd).all()
    assert (np.abs(np.log(sd / exact_sd)) < np.log(1.25)).all()


def test_laplace_is_exact_on_a_long_walk_in_bounded_memory(monkeypatch):
    rng = np.random.default_rng(0)
    arm = rng.integers(2, size=1000)
    day = rng.integers(300, size=1000)
    reward = rng.normal(rng.normal(0, 0.1, (2, 300)).cumsum(1)[arm, day], 0.5)
    # A Hessian of all the rows at once would take 1,024 x 601 x 300 numbers, or 1.5 GB.
    monkeypatch.setattr(footprint.memory, "room", lambda: 2**28)
    agent = pb.Agent(pb.Thompson(walks, pb.Laplace(online=True)), range(2))
    agent.learn(arm, reward, day)
    past = np.arange(300) <= day[:, None]
    own = np.eye(2)[arm][:, :, None] * past[:, None]
    design = np.column_stack([np.ones(1000), own.reshape(1000, -1)])
    mean, covariance = ridge(design, reward, 0.5, np.diag([1.0] + [0.01] * 600))
    found_mean, found_sd = agent.posterior.moments()
    np.testing.assert_allclose(found_mean["steps"].ravel(), mean[1:], atol=1e-5)
    np.testing.assert_allclose(found_sd["steps"].ravel() ** 2, np.diag(covariance)[1:], rtol=1e-6)


def test_diagonal_laplace_is_not_healthy_on_a_walk():
    def walk(context, reward=None):
        level = sample("steps", dist.Normal(0, 0.1).expand((40,))).cumsum()
        sample("reward", dist.Bernoulli(logits=level[context]), obs=reward)

    with pytest.warns(pb.InferenceWarning):
        posterior = pb.fit(walk, DIAGONAL, context=np.arange(400) // 10, reward=np.arange(400) % 2)
    assert "laplace.correlated" in [problem.code for problem in posterior.health.found]


def test_diagonal_laplace_says_what_it_is():
    model = functools.partial(pb.models.hashed_logistic, num_weights=2**17)
    features = np.tile(np.arange(40)[:, None] % 10, 2)  # one weight twice: none is correlated
    reward = np.arange(40) // 10 % 2
    agent = pb.Agent(pb.Thompson(model), range(2))
    agent.learn(np.zeros(40, int), reward, features=features)
    for health in (pb.fit(model, features=features, reward=reward).health, agent.health):
        assert health.ok
        assert any("diagonal" in note and "correlations" in note for note in health.unchecked)


def test_a_regression_that_forgets_takes_many_rows_at_once():
    rng = np.random.default_rng(0)
    arm = rng.integers(3, size=400)
    x = rng.normal(size=(400, 2))
    y = rng.normal(size=400)
    agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm, discount=0.99), range(3))
    agent.learn(arm, y, x)
    exact = [ridge(x[arm == own], y[arm == own], 1.0, np.eye(2))[0] for own in range(3)]
    np.testing.assert_allclose(agent.posterior.moments()[0]["weights"], exact)


def test_many_requests_that_share_draws_keep_their_own_chances():
    agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm), range(2))
    agent.learn([0, 1], [0.0, 1.0], {"x": [1.0, 1.0]})
    sign = np.where(np.random.default_rng(0).random(8192) < 0.5, -1.0, 1.0)
    table = pd.DataFrame({"arm": np.arange(8192) % 2, "reward": sign > 0, "x": sign})
    log = pb.read_log(table, context=["x"], propensity=0.5)
    # Only arm 1 at a positive context earns. The gap between the weights is Normal(0.5, 1).
    earned = np.column_stack([np.zeros(8192), sign > 0])
    found = pb.evaluate(agent, log, earned).value["dm"]
    assert found == pytest.approx((sign > 0).mean() * special.ndtr(0.5), abs=0.003)
