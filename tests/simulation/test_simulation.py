"""The simulator's mechanics, its environments and the three extension points."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from checks import final
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.extend import Candidates

COINS = pb.envs.Bernoulli([0.5, 0.4, 0.3])
THOMPSON = pb.Thompson(pb.models.bernoulli)


class Fixed(pb.Environment):
    """Arm k is worth -k, so a round's regret is the arm played."""

    num_arms: int = 64

    def value(self, world, rows):
        return -rows.arm

    def reward(self, world, rows, key):
        return jnp.zeros(len(rows.arm))


class Counter(pb.Policy):
    """Plays the arm whose number is the count of rewards seen."""

    def init(self, task, key):
        return jnp.zeros(())

    def update(self, state, feedback, key):
        return state + feedback.batch.weight.sum(), {}

    def choose(self, state, offer, step, key):
        return offer.maximise(lambda rows: -jnp.abs(rows.arm - state), key)


def rewards_seen(runs=1, **options):
    regret = pb.simulate(Fixed(), Counter(), 23, runs, **options).regret.values[0]
    return np.diff(regret, prepend=0)


@pytest.mark.verify
@pytest.mark.parametrize(
    ("update_every", "delay"),
    [(1, 0), (5, 0), (1, 3), (4, 6), (4, dist.Delta(6.0)), (50, 0), (1, 99)],
)
def test_rewards_are_learnt_at_the_first_update_after_they_arrive(update_every, delay):
    lag = delay if isinstance(delay, int) else 6
    expected = np.maximum(np.arange(23) // update_every * update_every - lag, 0)
    np.testing.assert_array_equal(rewards_seen(update_every=update_every, delay=delay)[0], expected)


def test_random_delays_follow_their_distribution():
    seen = rewards_seen(400, delay=dist.Poisson(8.0))[:, -1]
    assert abs(seen.mean() - stats.poisson(8).cdf(np.arange(22)).sum()) < 4 * stats.sem(seen)


def test_runs_are_paired_and_do_not_depend_on_workers_or_company(compilations):
    both = pb.simulate(COINS, {"a": THOMPSON, "b": THOMPSON}, 300, 6, workers=2)
    alone = pb.simulate(COINS, {"b": THOMPSON}, 300, 3, workers=1)
    np.testing.assert_array_equal(final(both, "a"), final(both, "b"))
    np.testing.assert_allclose(final(both, "b")[:3], final(alone, "b"))
    compilations.clear()
    other = pb.simulate(
        pb.envs.Bernoulli([0.1, 0.2, 0.9]), {"b": THOMPSON}, 500, 6, seed=1, workers=2
    )
    assert not compilations
    assert len(set(final(other, "b"))) > 1


@pytest.mark.verify
def test_a_growing_history_compiles_no_more_than_a_short_one(compilations, monkeypatch):
    monkeypatch.setattr("ppl_bandits.health.spot_checks._MOST", 0)
    counts = []
    for horizon in (8, 16, 512):
        compilations.clear()
        pb.simulate(COINS, pb.Thompson(pb.models.bernoulli, pb.Laplace()), horizon, 1)
        counts.append(len(compilations))
    assert counts[2] - 2 <= counts[1] <= 3  # only the longest has rows enough to check its model


def test_summary_and_plot():
    names = ["_hidden $x^$", "uniform"]
    result = pb.simulate(COINS, dict(zip(names, [THOMPSON, pb.Uniform()], strict=True)), 300, 6)
    assert result.regret.dims == ("policy", "run", "step")
    assert result.regret["step"][-1] == 300
    row, regrets = result.summary().loc["uniform"], final(result, "uniform")
    assert (row.low, row.high) == pytest.approx(stats.ttest_1samp(regrets, 0).confidence_interval())
    paired = stats.ttest_rel(regrets, final(result, names[0])).confidence_interval()
    assert (row.difference_low, row.difference_high) == pytest.approx(paired)
    figure = pb.plots.regret(result)
    figure.canvas.draw()
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == names
    assert figure.axes[0].lines[1].get_ydata()[-1] == pytest.approx(regrets.mean())
    band = figure.axes[0].collections[1].get_paths()[0].vertices
    at_the_end = band[band[:, 0] == 300, 1]
    assert (at_the_end.min(), at_the_end.max()) == pytest.approx((row.low, row.high))


@pytest.mark.verify(but=["logistic", "payoff"])
@pytest.mark.parametrize(
    ("env", "gap"),
    [
        (COINS, 0.1),
        # The best of two standard normals is 1 / sqrt(pi) above their mean.
        (pb.envs.FromModel(pb.models.gaussian, 2), np.pi**-0.5),
        (pb.envs.LinearGaussian(2, 1, shared=False, weights=[[1.0], [-1.0]]), (2 / np.pi) ** 0.5),
        # In three dimensions, a coordinate of a unit vector is uniform on [-1, 1].
        (pb.envs.LinearGaussian(4, 3, shared=True), 3 / 5),
        (pb.envs.Logistic(2, 1, shared=True, weights=[np.log(3)], features=[[1], [-1]]), 0.25),
        (pb.envs.Classification(np.eye(4), ["b", "a", "c", "a"]), 2 / 3),
        (
            pb.envs.Classification(
                np.eye(2), ["b", "a"], pd.DataFrame({"b": [0, 0], "a": [-8, 2]}, ["b", "a"])
            ),
            2.5,
        ),
    ],
    ids=["bernoulli", "from model", "per arm", "shared", "logistic", "labels", "payoff"],
)
def test_uniform_play_has_the_regret_that_the_world_implies(env, gap):
    regrets = final(pb.simulate(env, {"u": pb.Uniform()}, 50, 400), "u") / 50
    assert abs(regrets.mean() - gap) < 4 * stats.sem(regrets)


class Grid(pb.Inference):
    """A user's own method, for a model with one latent."""

    def init(self, model, plan, key):
        return jax.vmap(model.log_prior)(self.points)

    @property
    def points(self):
        return jnp.linspace(-6, 6, 601)[:, None]

    def update(self, model, state, batch, fade, key):
        return state + jax.vmap(model.log_likelihood, (0, None))(self.points, batch), {}

    def sample(self, model, state, key):
        return model.constrain(self.points[jax.random.categorical(key, state)])


def test_a_users_own_inference_fits_and_plays():
    draws = pb.fit(pb.models.linear, Grid(), features=[1.0], reward=[2.0]).sample(4000)["weights"]
    assert abs(draws.mean() - 1) < 4 * (0.5 / 4000) ** 0.5
    env = pb.envs.LinearGaussian(2, 1, 1.0, shared=True, features=[[1], [-1]])
    assert pb.simulate(env, pb.Thompson(pb.models.linear, Grid()), 200, 4).regret.max() < 50


class Closing(Fixed):
    def offer(self, world, step, key):
        return world, Candidates(jnp.arange(2), eligible=jnp.full(2, step < 30))


class Spoiling(Fixed):
    def offer(self, world, step, key):
        return step, Candidates(jnp.arange(2))

    def init(self, key):
        return 0

    def reward(self, world, rows, key):
        return jnp.full(1, jnp.where(world < 30, 1.0, 2.0))


class Short(Fixed):
    def value(self, world, rows):
        return jnp.ones(63)[rows.arm]


class Column(Fixed):
    def reward(self, world, rows, key):
        return jnp.zeros((1, 1))


@pytest.mark.parametrize(
    ("env", "policy", "options", "message"),
    [
        (COINS, pb.Thompson(pb.models.linear), {}, "needs 'features'"),
        (COINS, pb.LinUCB(pb.models.bernoulli), {}, "Gaussian posterior"),
        (pb.envs.FromModel(pb.models.gaussian, 2), THOMPSON, {}, "outside the support"),
        (pb.envs.FromModel(pb.models.gaussian, 2), pb.UCB(), {}, r"rewards in \[0, 1\]"),
        (Closing(), pb.Uniform(), {}, "no eligible arm"),
        (Spoiling(), THOMPSON, {}, "outside the support"),
        (Column(), pb.Uniform(), {}, "column"),
        (Short(), pb.Uniform(), {}, "out of range"),
        (COINS, {}, {}, "policies must be"),
        (COINS, THOMPSON, {"runs": 0}, "runs must be"),
        (COINS, THOMPSON, {"delay": dist.Normal()}, "before its decision"),
    ],
)
def test_bad_simulations_are_refused(env, policy, options, message):
    with pytest.raises(ValueError, match=message):
        pb.simulate(env, policy, **{"horizon": 50, "runs": 2} | options)


def test_a_fractional_delay_is_rounded_up():
    seen = rewards_seen(delay=dist.Uniform(2.1, 2.9))[0]
    np.testing.assert_array_equal(seen, np.maximum(np.arange(23) - 3, 0))
