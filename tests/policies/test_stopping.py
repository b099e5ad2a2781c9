"""Stopping rules, live and simulated, and the policies that are built for other aims."""

import functools
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import final, paired_z
from scipy import integrate, optimize, stats

import ppl_bandits as pb
from ppl_bandits.evidence.sequential import _SHARES, _WIDTHS

MODEL = pb.models.bernoulli
THOMPSON, TOP_TWO = pb.Thompson(MODEL), pb.TopTwo(MODEL)


@pytest.mark.verify
@pytest.mark.parametrize("prior_mean", [(0.0, 0.0), (1.0, 0.0)])
def test_the_error_rule_is_the_one_sided_mixture_test_whatever_the_prior(prior_mean):
    def evidence(gap):  # by quadrature, for 400 rewards of sd 1 on each arm
        variance = 1 + gap**2 / 4  # of a reward, if the arms are equal

        def growth(bet, width):
            prior = stats.halfnorm(scale=(width * variance) ** -0.5)
            return prior.pdf(bet) * np.exp(200 * (bet * gap - bet**2 * variance / 2))

        each = [integrate.quad(growth, 0, 2, (x,), points=[0.01, 0.1])[0] for x in _WIDTHS]
        return _SHARES @ each

    edge = optimize.brentq(lambda gap: evidence(gap) - 2 / 0.05, 0.1, 0.5)
    model = functools.partial(pb.models.gaussian, prior_mean=np.array(prior_mean))
    for share in (0.99, 1.01):
        agent = pb.Agent(pb.Thompson(model), ["a", "b"])
        agent.learn(["a", "b"], [400 * share * edge, 0.0], trials=400)
        assert agent.should_stop() is (share > 1)
        assert agent.should_stop(prob_best=0.95)
    assert not agent.should_stop(error=0.001)


def test_a_long_tail_towards_a_tie_is_allowed_for():
    agent = pb.Agent(THOMPSON, ["a", "b"])
    agent.learn(["a", "b"], [1500, 0], trials=[100_000, 400])  # five sd apart, but 1 in 400 by luck
    assert not agent.should_stop(error=0.05)
    agent.learn(["a", "b"], [1500, 0], trials=[100_000, 600])
    assert agent.should_stop(error=0.05)


def test_a_prior_alone_settles_nothing():
    agent = pb.Agent(THOMPSON, ["a", "b"])
    assert not agent.should_stop(expected_loss=1)
    agent.learn(["b"], [0], trials=10_000)
    assert agent.summary()["prob_best"]["a"] > 0.99
    for rule in ({}, {"prob_best": 0.95}, {"expected_loss": 0.01}):
        assert not agent.should_stop(**rule)
    agent.learn(["a"], [1])
    assert agent.should_stop(prob_best=0.95)


def simulated(rates, policies, stop, **options):
    env = pb.envs.Bernoulli(rates)
    return pb.simulate(env, policies, 20_000, 200, 500, stop=stop, **options)


@pytest.mark.verify
@pytest.mark.slow
def test_the_error_rate_holds_and_top_two_finds_a_winner_soonest(tmp_path):
    policies = {"Thompson": THOMPSON, "TopTwo": TOP_TWO, "Uniform": pb.Uniform()}
    equal = simulated([0.1] * 3, policies, {"error": 0.05}).stopping
    assert (equal.stopped <= 0.05).all()
    assert equal.wrong.tolist() == equal.stopped.tolist()
    result = simulated([0.1, 0.1, 0.13], policies, {"error": 0.05})
    table = result.stopping
    assert table.stopped["TopTwo"] > 0.8
    assert table.wrong.max() <= 0.05
    assert table.steps.idxmin() == "TopTwo"
    result.save(tmp_path / "result.nc")
    assert pb.Result.load(tmp_path / "result.nc").stopping.equals(table)


@pytest.mark.verify
@pytest.mark.slow
def test_a_simulated_rule_agrees_with_a_plain_loop(tmp_path):
    rng, rates, runs = np.random.default_rng(0), np.array([0.5, 0.48]), 4000
    views = np.arange(1, 5)[:, None, None] * 100
    clicks = rng.binomial(100, rates, (4, runs, 2)).cumsum(0)
    mean = (clicks + 1) / (views + 2)
    z = (mean[..., 0] - mean[..., 1]) / np.sqrt((mean * (1 - mean) / (views + 3)).sum(-1))
    sure = np.abs(z) > stats.norm.ppf(0.7)
    wrong = sure.any(0) & (z[sure.argmax(0), np.arange(runs)] < 0)
    env, policy = pb.envs.Bernoulli(rates), pb.Thompson(MODEL, floor=1.0)
    play = functools.partial(
        pb.simulate, env, policy, 800, 2000, 200, folder=tmp_path, piece_runs=2000
    )
    result = play(stop={"prob_best": 0.7})
    found = result.stopping.iloc[0]
    assert found.stopped == pytest.approx(sure.any(0).mean(), abs=0.04)
    assert found.wrong == pytest.approx(wrong.mean(), abs=0.05)
    assert found.loss == pytest.approx(0.02 * found.wrong / found.stopped)
    assert (result._data["stopped_at"] == 800).any()
    stricter = play(stop={"prob_best": 0.99})
    assert stricter.stopping.iloc[0].stopped < 0.2
    assert stricter.stopping.iloc[0].steps == 800
    assert stricter.regret.equals(result.regret)


@pytest.mark.verify
def test_a_simulated_rule_averages_over_the_worlds_contexts():
    model = functools.partial(pb.models.linear_per_arm, intercept=True)
    weights = np.array([[0.0, 2.0], [1.0, -2.0]])
    env = pb.envs.FromModel(
        model, 2, context=lambda key: jax.random.normal(key, (1,)), truth={"weights": weights}
    )
    found = pb.simulate(env, pb.TopTwo(model), 1000, 2, 100, stop={"error": 0.05}).stopping.iloc[0]
    assert (found.stopped, found.wrong) == (1, 0)


@pytest.mark.parametrize(
    ("policy", "stop", "message"),
    [
        (THOMPSON, {"alpha": 0.05}, "keys among"),
        (THOMPSON, 0.05, "must be a dict"),
        (THOMPSON, {"error": 0}, "above 0"),
        (THOMPSON, {"eligible": [2]}, "from 0 to 1"),
        (pb.Uniform(), {"error": 0.05}, "needs a policy with a model"),
    ],
)
def test_a_bad_rule_is_refused(policy, stop, message):
    with pytest.raises(ValueError, match=message):
        pb.simulate(pb.envs.Bernoulli([0.5, 0.48]), policy, stop=stop)


def priced(arm, num_arms, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand([num_arms]))
    numpyro.deterministic("value", jnp.array([1.0, 4.0])[arm] * rate[arm])
    numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)


class Season(pb.Environment):
    """Two arms whose rate rises from 0.1 to 0.6."""

    gain: float = 0.0
    num_arms: int = 2

    def init(self, key):
        return jnp.zeros(())

    def offer(self, world, step, key):
        return 0.1 + step / 4000, pb.extend.Candidates(jnp.arange(2))

    def value(self, world, rows):
        return world + self.gain * rows.arm

    def reward(self, world, rows, key):
        return jax.random.bernoulli(key, self.value(world, rows)) * 1.0


@pytest.mark.verify(but=["batches"])
@pytest.mark.parametrize(
    "options",
    [{"update_every": 100}, {"update_every": 1, "delay": 30}],
    ids=["batches", "each step, with delays"],
)
def test_a_simulated_rule_holds_in_a_season(options):
    def stopping(gain):
        policy = pb.TopTwo(MODEL, beta=0.8)
        return pb.simulate(Season(gain), policy, 2000, 64, stop={}, **options).stopping.iloc[0]

    with warnings.catch_warnings(action="ignore", category=pb.ModelWarning):
        assert stopping(0.0).stopped <= 0.1
        found = stopping(0.2)
    assert found.stopped > 0.9
    assert found.wrong == 0


@pytest.mark.verify
def test_a_simulated_rule_compares_values_and_not_rewards():
    def stopping(rates):
        env = pb.envs.FromModel(priced, 2, truth={"rate": np.array(rates)})
        return pb.simulate(env, pb.TopTwo(priced), 4000, 100, 100, stop={}).stopping.iloc[0]

    assert stopping([0.4, 0.1]).stopped <= 0.08
    found = stopping([0.4, 0.2])
    assert (found.stopped, found.wrong) == (1, 0)


def test_top_two_plays_the_published_mixture():
    agent = pb.Agent(pb.TopTwo(MODEL, beta=0.3), list("abc"))
    agent.learn(list("abc"), [10, 12, 15], trials=100)
    best = agent.summary()["prob_best"].values
    wanted = best * (0.3 + 0.7 * ((best / (1 - best)).sum() - best / (1 - best)))
    assert agent.probabilities().values == pytest.approx(wanted, abs=0.06)
    agent.learn(list("abc"), [900, 100, 3000], trials=10_000)  # no draw shows a rival winning
    assert agent.probabilities().values == pytest.approx([0.7, 0, 0.3], abs=0.02)


def test_ids_plays_the_mixture_of_least_ratio(float64):
    rng = np.random.default_rng(0)
    slope, own = rng.uniform(-1, 1, (2, 4000))
    # The third arm is never the best, but its value tells which of the others is.
    sample = np.column_stack([slope / 10 + own, -slope / 10 + own, slope - 1.01 + own, own + 0.01])
    best = sample.argmax(1)
    regret = sample.max(1).mean() - sample.mean(0)
    given = np.array([sample[best == arm].mean(0) for arm in np.unique(best)])
    information = np.bincount(best)[np.unique(best)] @ (given - sample.mean(0)) ** 2 / 4000
    values = types.SimpleNamespace(
        sample=jnp.array(sample), eligible=jnp.ones(4, bool), draw=lambda key: jnp.zeros(4)
    )
    keys = jax.random.split(jax.random.key(0), 20_000)
    scores = jax.jit(jax.vmap(lambda key: pb.IDS(MODEL).score(values, key)))(keys)
    played = np.bincount(scores.argmax(1), minlength=4) / len(keys)
    tried = rng.dirichlet(np.full(4, 0.2), 100_000)
    least = ((tried @ regret) ** 2 / (tried @ information)).min()
    assert (played @ regret) ** 2 / (played @ information) == pytest.approx(least, rel=0.02)
    assert 2 not in best
    assert played[2] > 0


@pytest.mark.verify
@pytest.mark.slow
def test_ids_has_less_regret_than_thompson():
    policies = {"Thompson": THOMPSON, "IDS": pb.IDS(MODEL)}
    # A rare run stays on a wrong arm, so many short runs tell more than a few long ones.
    result = pb.simulate(pb.envs.FromModel(MODEL, 10), policies, 250, 128)
    assert final(result, "IDS").mean() < 0.85 * final(result, "Thompson").mean()
    assert paired_z(result, "Thompson", "IDS") > 3


class Pessimist(pb.PosteriorPolicy):
    level: float = 0.1

    def score(self, values, key):
        return jnp.quantile(values.sample, self.level, axis=0)


@pytest.mark.verify
def test_a_users_policy_inherits_all_but_the_choice(tmp_path):
    policy = Pessimist(MODEL, floor=0.1)
    agent = pb.Agent(policy, ["steady", "unknown"])
    agent.learn(["steady", "unknown"], [400, 1], trials=[1000, 1])
    assert agent.probabilities().tolist() == pytest.approx([0.95, 0.05])
    assert agent.summary()["mean"].tolist() == pytest.approx([0.4, 2 / 3], abs=0.01)
    assert agent.health.ok
    with pytest.raises(ValueError, match="support"):
        agent.observe(agent.choose().id, 2)
    agent.save(tmp_path / "a.agent")
    assert pb.Agent.load(tmp_path / "a.agent", policy).summary().equals(agent.summary())
    assert all(issubclass(kind, pb.PosteriorPolicy) for kind in (pb.Thompson, pb.TopTwo, pb.IDS))


def test_a_score_of_the_wrong_shape_is_refused():
    class Wrong(pb.PosteriorPolicy):
        def score(self, values, key):
            return values.sample

    with pytest.raises(ValueError, match="one number for each of the 2 candidates"):
        pb.Agent(Wrong(MODEL), ["a", "b"]).choose()


@pytest.mark.verify
def test_a_wide_prior_on_a_log_scale_costs_little_power():
    def spend(arm, num_arms, reward=None):
        size = numpyro.sample("size", dist.Normal(0, 100).expand([num_arms]))
        numpyro.sample("reward", dist.LogNormal(size[arm], 1), obs=reward)

    agent = pb.Agent(pb.Thompson(spend), ["a", "b"])
    for count, stops in ((800, False), (8000, True)):  # 1.5 standard errors apart, and then 5
        amounts = stats.lognorm(1).ppf((np.arange(count) + 0.5) / count)
        agent.learn(np.repeat(["a", "b"], count), np.append(np.exp(0.1) * amounts, amounts))
        assert agent.should_stop() is stops


def test_the_error_is_shared_among_all_the_arms_there_have_been():
    agent = pb.Agent(pb.Thompson(pb.models.gaussian), range(40))
    agent.learn(range(40), [400 * 0.27, 0.0] + [-400.0] * 38, trials=400)  # z = 3.8 over the next
    assert agent.should_stop(error=0.05, eligible=[0, 1])  # which needs 3.5, and all 40 need 4.2
    assert not agent.should_stop(error=0.05)
    for arm in range(2, 40):
        agent.remove_arm(arm)
    assert not agent.should_stop(error=0.05)
