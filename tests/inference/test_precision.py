"""A regression agrees with exact rational arithmetic, or says that it has lost precision."""

import dataclasses
import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import ppl_bandits as pb
from ppl_bandits.fitting.fit import plan_for
from ppl_bandits.inference.gaussian import IMPRECISE
from ppl_bandits.modeling.read import read_model
from ppl_bandits.rounds import Batch, Rows

ROWS = 128
RNG = np.random.default_rng(0)
ONE, NOISE, Z = np.ones(ROWS), RNG.normal(size=ROWS), RNG.normal(size=ROWS)
T, U = 1 + 1e-3 * RNG.random((2, ROWS))
SOUND = {
    "seconds twice": ([ONE, 1.7e9 * T, 1.7e9 * T], NOISE),
    "milliseconds twice": ([ONE, 1.7e12 * T, 1.7e12 * T], NOISE),
    "nanoseconds once": ([ONE, 1.7e18 * T, Z], NOISE),
    "two times": ([ONE, 1.7e13 * T, 1.7e13 * U], NOISE),
    "dummies and an intercept": ([ONE, Z > 0, Z <= 0], 1e9 + NOISE),
    "nothing": ([0 * ONE] * 3, NOISE),
}
HARD = {f"{t:g} twice": ([ONE, t * T, t * T], NOISE) for t in (1.7e14, 1.7e15, 1.7e16, 1.7e18)} | {
    f"rewards of {y:g}": ([ONE, Z, Z**2], y + NOISE) for y in (1e13, 1e14, 1e15, 1e18)
}
rational = np.vectorize(Fraction, otypes=[object])


def error_in_sds(mean, root, x, y, unit=1.0):
    """Compare each weight and three predictions with the exact posterior under a N(0, I) prior."""
    x, identity = rational(x), rational(np.eye(3))
    both = np.hstack([x.T @ x + identity, identity])
    for i in range(3):
        pivot = both[i] / both[i, i]
        both -= np.outer(both[:, i], pivot)
        both[i] = pivot
    covariance, directions = both[:, 3:], np.vstack([identity, x[:3]])
    directions = directions[directions.astype(bool).any(1)]
    variance = (directions @ covariance * directions).sum(1).astype(float)
    shift = (directions @ (rational(mean) - covariance @ x.T @ rational(y))).astype(float)
    claimed = ((directions @ rational(root)) ** 2).sum(1).astype(float)
    return max(
        np.abs(shift / unit / variance**0.5).max(), np.abs((claimed / variance) ** 0.5 - 1).max()
    )


def unknown_noise(features, reward=None):
    sd = jnp.sqrt(numpyro.sample("variance", dist.InverseGamma(3.0, 2.0)))
    w = numpyro.sample("w", dist.Normal(0.0, sd).expand([3]))
    numpyro.sample("reward", dist.Normal(features @ w, sd), obs=reward)


def learner(function, method, size, fade):
    """Return a function that learns all rows as arm 0's, `size` at a time."""
    rows = Rows(np.zeros(ROWS, int), np.ones((ROWS, 3)), np.ones((ROWS, 3)))
    model, key = read_model(function, rows, ONE, 2, "the test"), jax.random.key(0)
    plan = dataclasses.replace(plan_for(Batch(rows, ONE, ONE)), forgets=fade is not None)
    inference = method.prepare(model, plan)

    def learn(x, y):
        batches = jax.tree.map(
            lambda a: a.reshape(-1, size, *a.shape[1:]), Batch(Rows(rows.arm, x, x), y, ONE)
        )
        step = functools.partial(inference.update, model, fade=fade, key=key)
        return jax.lax.scan(step, inference.init(model, plan, key), batches)

    return jax.jit(learn)


@pytest.mark.verify(but=["noise, row by row"])
@pytest.mark.parametrize(
    "how",
    [
        pytest.param((pb.models.linear, pb.Conjugate(), ROWS, None), id="one fit"),
        pytest.param((pb.models.linear, pb.Conjugate(), 1, None), id="row by row"),
        pytest.param((pb.models.linear_per_arm, pb.Conjugate(), ROWS, None), id="per arm"),
        pytest.param((pb.models.linear_per_arm, pb.Conjugate(), 1, 1.0), id="discount"),
        pytest.param((unknown_noise, pb.Conjugate(), ROWS, None), id="noise, one fit"),
        pytest.param((unknown_noise, pb.Conjugate(), 1, None), id="noise, row by row"),
        pytest.param((pb.models.linear, pb.Laplace(online=True), 1, None), id="online"),
        pytest.param((pb.models.linear, pb.Laplace(online=True), 8, None), id="online batches"),
    ],
)
def test_a_regression_is_right_or_says_that_it_is_not(float64, how):
    learn, wrong = learner(*how), 0
    for name, (columns, y) in (SOUND | HARD).items():
        x = np.column_stack(columns).astype(float)
        state, problems = jax.device_get(learn(x, y))
        unit = np.sqrt(1 + state.squared_error[0] / ROWS) if how[0] is unknown_noise else 1.0
        error = error_in_sds(state.gaussian.mean[0], state.gaussian.root[0], x, y, unit)
        found = [problem for problem, flags in problems.items() if flags.any()]
        # Newton's method squares the condition number, and may give up on a batch of these.
        if name in SOUND and (name, how[2]) != ("milliseconds twice", 8):
            assert error < 0.01, name
            assert not found, name
        elif error > 0.4:
            wrong += 1
            # A discount judges the whole posterior in every update, so its latest report holds.
            lasting = [p for p in found if p.lasting]
            assert problems[IMPRECISE._replace(lasting=False)][-1] if how[3] else lasting, name
    assert wrong >= 2


def test_repeated_nanosecond_times_are_reported_by_fit_and_by_an_agent():
    data = {"arm": np.arange(ROWS) % 2, "context": np.column_stack(HARD["1.7e+18 twice"][0])}
    with pytest.warns(pb.InferenceWarning, match="lost precision"):
        assert not pb.fit(pb.models.linear_per_arm, reward=NOISE, num_arms=2, **data).health.ok
    agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm), range(2))
    with pytest.warns(pb.InferenceWarning, match="lost precision"):
        agent.learn(reward=NOISE, **data)
    agent.learn([0], [0.0], [[1.0, 0.0, 0.0]])
    assert any("lost precision" in problem for problem in agent.health.problems)


@pytest.mark.parametrize(
    ("method", "size"),
    [(pb.Conjugate(), 1), (pb.Laplace(online=True), 8), (pb.Laplace("diagonal", online=True), 1)],
    ids=["exact", "online", "diagonal"],
)
def test_a_row_that_is_left_out_is_a_lasting_problem(float64, method, size):
    x = np.column_stack([ONE, Z, np.where(np.arange(ROWS) == 8, 1e200, T)])
    _, problems = learner(pb.models.linear, method, size, None)(x, NOISE)
    flags = [flags for problem, flags in problems.items() if problem.lasting]
    assert np.flatnonzero(np.any(flags, 0)).tolist() == [8 // size]


@pytest.mark.both_stacks
@pytest.mark.parametrize("size", [1.0, 1000.0])
def test_a_model_may_close_over_float32_arrays(size):
    shape = jnp.full(2, size, jnp.float32)

    def model(arm, reward=None):
        rate = numpyro.sample("rate", dist.Beta(shape, 1.0))
        numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)

    mean, _ = pb.fit(model, arm=[0], reward=[0]).moments()
    assert mean["rate"][0] == pytest.approx(size / (size + 2), abs=0.02)
