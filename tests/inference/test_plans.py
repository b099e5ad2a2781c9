"""Auto's lazy plans, played live, against quadrature."""

import copy
import pathlib
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import story
from checks import follows
from numpyro import sample
from scipy import special, stats

import ppl_bandits as pb
from ppl_bandits.agent.state.compiled import updating

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"
ARMS = 8


def pooled_rates(arm, num_arms, reward=None):
    mean, tight = sample("mean", dist.Beta(1, 1)), sample("tight", dist.LogNormal(2, 1))
    with numpyro.plate("arm", num_arms):
        rate = sample("rate", dist.Beta(mean * tight, (1 - mean) * tight))
    sample("reward", dist.Bernoulli(rate[arm]), obs=reward)


def unknown_noise(arm, num_arms, reward=None):
    noise = sample("noise", dist.HalfNormal(2))
    with numpyro.plate("arm", num_arms):
        mean = sample("mean", dist.Normal())
    sample("reward", dist.Normal(mean[arm], noise), obs=reward)


def heavy_tails(arm, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        mean = sample("mean", dist.Normal())
    sample("reward", dist.StudentT(4, mean[arm]), obs=reward)


def slopes(arm, context, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        slope = sample("slope", dist.Normal())
    sample("reward", dist.Bernoulli(logits=slope[arm] * context), obs=reward)


def moments(log_weight, mean, variance=0.0):
    """Average over a grid, which is the first axis."""
    weight = special.softmax(log_weight)
    centre = weight @ mean
    return centre, np.sqrt(weight @ ((mean - centre) ** 2 + variance))


def pooled_rates_by_quadrature(clicks, views):
    mean, tight = (
        x.ravel() for x in np.meshgrid(np.linspace(0.002, 0.998, 300), np.geomspace(0.1, 2000, 120))
    )
    a, b = (mean * tight)[:, None], ((1 - mean) * tight)[:, None]
    log_weight = stats.betabinom.logpmf(clicks, views, a, b).sum(1) + stats.norm.logpdf(
        np.log(tight), 2
    )
    rate = stats.beta(a + clicks, b + views - clicks)
    found = (
        moments(log_weight, mean),
        moments(log_weight, tight),
        moments(log_weight, rate.mean(), rate.var()),
    )
    return dict(zip(("mean", "tight", "rate"), found, strict=True))


def unknown_noise_by_quadrature(arm, y, weight, arms):
    noise = np.geomspace(0.05, 30, 4000)[:, None]
    count, total, squares = (np.bincount(arm, weight * y**k, arms) for k in range(3))
    precision = 1 + count / noise**2
    mean = total / noise**2 / precision
    each = (
        -count * np.log(noise) - (np.log(precision) + squares / noise**2 - precision * mean**2) / 2
    )
    log_weight = each.sum(1) + np.log(noise[:, 0]) - noise[:, 0] ** 2 / 8
    return {
        "noise": moments(log_weight, noise[:, 0]),
        "mean": moments(log_weight, mean, 1 / precision),
    }


def by_arm_by_quadrature(log_likelihood, arm, arms):
    grid = np.linspace(-6, 6, 2401)
    each = log_likelihood(grid[:, None])
    return np.array([moments(each[:, arm == a].sum(1) - grid**2 / 2, grid) for a in range(arms)]).T


def assert_close(posterior, truth):
    draws = posterior.sample(4000)
    for name, (mean, sd) in truth.items():
        assert np.all(np.abs(draws[name].mean(0) - mean) < 0.25 * sd), name
        assert np.all(np.abs(np.log(draws[name].std(0) / sd)) < np.log(1.25)), name


def new_agent(model, arms=ARMS, **options):
    return pb.Agent(pb.Thompson(model, **options), range(arms), propensities=False)


def play(agent, rounds, respond, context=lambda: None):
    rows = []
    for _ in range(rounds):
        x = context()
        decision = agent.choose(x)
        rows.append((decision.arm, 0.0 if x is None else x, respond(decision.arm, x)))
        agent.observe(decision.id, rows[-1][2])
    arm, x, reward = zip(*rows, strict=True)
    return np.array(arm), np.array(x), np.array(reward)


def state_bytes(agent):
    return sum(x.nbytes for x in agent._worker.store.snapshot.leaves)


@pytest.mark.verify
def test_collapsed_counts_follow_quadrature_and_a_new_arm_gets_the_learnt_prior():
    rng, agent = np.random.default_rng(0), new_agent(pooled_rates)
    rates, size = rng.beta(4, 8, ARMS), state_bytes(agent)
    views = np.full(ARMS, 25)
    clicks = rng.binomial(views, rates)
    agent.learn(range(ARMS), clicks, trials=views)
    for rounds in (30, 800):
        arm, _, y = play(agent, rounds, lambda arm, _: rng.binomial(1, rates[arm]))
        clicks, views = clicks + np.bincount(arm, y, ARMS), views + np.bincount(arm, None, ARMS)
        assert_close(agent.posterior, pooled_rates_by_quadrature(clicks, views))
    assert state_bytes(agent) == size
    assert agent.health.ok
    agent.add_arm("new")
    assert_close(
        agent.posterior, pooled_rates_by_quadrature(np.append(clicks, 0), np.append(views, 0))
    )
    assert len(np.unique(agent.posterior.sample(4000)["rate"][:, -1])) > 3990


@pytest.mark.both_stacks
@pytest.mark.verify
def test_collapsed_weights_follow_an_outlier_and_a_sudden_change():
    rng, agent = np.random.default_rng(1), new_agent(unknown_noise)
    arm = rng.integers(0, ARMS - 1, 2000)
    y, size = rng.normal(arm / 10, 0.5), state_bytes(agent)
    agent.learn(arm, y)
    for rounds, respond in (
        (300, lambda arm, _: rng.normal(arm / 10, 0.5)),
        (1, lambda arm, _: 60.0),
        (40, lambda arm, _: rng.normal(-8, 0.5)),
    ):
        new = play(agent, rounds, respond)
        arm, y = np.append(arm, new[0]), np.append(y, new[2])
        assert_close(agent.posterior, unknown_noise_by_quadrature(arm, y, 1.0, ARMS))
    assert state_bytes(agent) == size
    exported = agent.posterior.to_arviz()
    assert exported.posterior["mean"].shape == (4, 1000, ARMS)
    assert "diverging" in exported.sample_stats


@pytest.mark.verify
def test_equal_rewards_leave_no_posterior_for_the_noise_until_they_differ():
    rng, agent = np.random.default_rng(10), new_agent(unknown_noise)
    with pytest.warns(pb.InferenceWarning):
        agent.learn([0] * 30, [3.0] * 30)
    assert not agent.health.ok
    with warnings.catch_warnings(action="ignore"):
        arm, _, y = play(agent, 30, lambda arm, _: rng.integers(1, 6))
    arm, y = np.append(arm, [0] * 30), np.append(y, [3.0] * 30)
    assert_close(agent.posterior, unknown_noise_by_quadrature(arm, y, 1.0, ARMS))
    assert agent.health.ok


@pytest.mark.verify
def test_a_discount_fades_the_summaries():
    rng, agent = np.random.default_rng(2), new_agent(unknown_noise, 3, discount=0.98)
    spreads = iter(np.repeat([2.0, 0.3], 200))
    arm, _, y = play(agent, 400, lambda arm, _: rng.normal(0, next(spreads)))
    weight = 0.98 ** np.arange(400)[::-1]
    assert_close(agent.posterior, unknown_noise_by_quadrature(arm, y, weight, 3))


@pytest.mark.verify(but=["0.99"])
@pytest.mark.parametrize("discount", [1.0, 0.99])
def test_reweighted_draws_follow_quadrature_and_an_unplayed_arm_keeps_its_whole_prior(discount):
    rng, agent = np.random.default_rng(3), new_agent(heavy_tails, 3, discount=discount)
    agent.remove_arm(2)
    means = iter(np.repeat([0.5, -1.5], [250, 30]))
    arm, _, y = play(agent, 280, lambda arm, _: next(means) + rng.standard_t(4))
    weight = discount ** np.arange(280)[::-1]
    truth = by_arm_by_quadrature(lambda mean: weight * stats.t.logpdf(y - mean, 4), arm, 3)
    assert_close(agent.posterior, {"mean": truth})
    unplayed = agent.posterior.sample(4000)["mean"][:, 2]
    assert follows(unplayed, stats.norm())
    assert len(np.unique(unplayed)) == 4000


@pytest.mark.both_stacks
@pytest.mark.verify
def test_online_steps_stay_with_quadrature_and_equal_rows_merge():
    rng, agent = np.random.default_rng(4), new_agent(slopes, 3)
    arm, x = rng.integers(0, 3, 1500), rng.choice([-1.0, 0.5, 2.0], 1500)
    y = rng.binomial(1, special.expit(x * (arm - 0.5)))
    agent.learn(arm, y, x)
    size = state_bytes(agent)
    for rounds, context, respond in (
        (
            900,
            lambda: rng.choice([-1.0, 0.5, 2.0]),
            lambda a, x: rng.binomial(1, special.expit(x * (a - 0.5))),
        ),
        (1, lambda: 200.0, lambda a, x: 0),
        (150, lambda: 2.0, lambda a, x: 0),
    ):
        new = play(agent, rounds, respond, context)
        arm, x, y = (np.append(old, more) for old, more in zip((arm, x, y), new, strict=True))
        grid = np.linspace(-3, 3, 3001)
        each = special.log_expit((2 * y - 1) * x * grid[:, None])
        truth = [moments(each[:, arm == a].sum(1) - grid**2 / 2, grid) for a in range(3)]
        assert_close(agent.posterior, {"slope": np.transpose(truth)})
    assert state_bytes(agent) == size
    assert agent.posterior.to_arviz().constant_data["weight"].sum() == len(arm)


def before_each_refit(monkeypatch, agent, act):
    program = agent._worker.store.snapshot.program
    run = program.run

    def watched(function, *args, **named):
        if function is updating.refit:
            act()
        return run(function, *args, **named)

    monkeypatch.setattr(program, "run", watched)


@pytest.mark.verify
def test_refits_are_rare(monkeypatch):
    rng, agent, refits = np.random.default_rng(5), new_agent(unknown_noise), []
    agent.learn(np.arange(2000) % ARMS, rng.normal(size=2000))
    before_each_refit(monkeypatch, agent, lambda: refits.append(1))
    play(agent, 1500, lambda arm, _: rng.normal())
    assert 1 <= len(refits) <= 6


def test_a_refit_that_is_interrupted_loses_no_row_and_is_done_later(monkeypatch):
    rng, agent = np.random.default_rng(6), new_agent(unknown_noise)
    arm, y = np.arange(2000) % ARMS, rng.normal(size=2000)

    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        before_each_refit(patch, agent, interrupt)
        with pytest.raises(KeyboardInterrupt):
            agent.learn(arm, y)
    assert agent.summary()["count"].sum() == 2000
    assert_close(agent.posterior, unknown_noise_by_quadrature(arm, y, 1.0, ARMS))


@pytest.mark.verify
def test_a_fit_of_many_arms_matches_quadrature():
    rng = np.random.default_rng(7)
    views = rng.integers(0, 60, 40)
    clicks = rng.binomial(views, rng.beta(4, 8, 40))
    posterior = pb.fit(pooled_rates, arm=range(40), reward=clicks, trials=views, num_arms=40)
    assert posterior.health.ok
    assert posterior.health.statistics["ess_bulk"] > 1000
    assert_close(posterior, pooled_rates_by_quadrature(clicks, views))


def three_parts(arm, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        rate, odds = sample("rate", dist.Beta(1, 1)), sample("odds", dist.Normal())
        mean = sample("mean", dist.Normal())
    noise = sample("noise", dist.HalfNormal(2))
    numpyro.deterministic("value", rate[arm] * jax.nn.sigmoid(odds[arm]) * jnp.exp(mean[arm]))
    sample("seen", dist.Bernoulli(rate[arm]), obs=reward["seen"])
    sample("kept", dist.Bernoulli(logits=odds[arm]), obs=reward["kept"])
    sample("size", dist.Normal(mean[arm], noise), obs=reward["size"])


@pytest.mark.both_stacks
@pytest.mark.verify
def test_parts_of_three_kinds_are_learnt_copied_and_exported_together():
    rng, agent = np.random.default_rng(8), new_agent(three_parts, 2)
    arm = np.arange(200) % 2
    y = {
        "seen": rng.binomial(1, 0.3 + arm / 2),
        "kept": rng.binomial(1, 0.6, 200),
        "size": rng.normal(arm),
    }
    agent.learn(arm, y)
    truth = unknown_noise_by_quadrature(arm, y["size"], 1.0, 2)
    seen = np.bincount(arm, y["seen"])
    truth["rate"] = stats.beta.mean(1 + seen, 101 - seen), stats.beta.std(1 + seen, 101 - seen)
    truth["odds"] = by_arm_by_quadrature(
        lambda w: special.log_expit((2 * y["kept"] - 1) * w), arm, 2
    )
    posterior = pickle.loads(pickle.dumps(agent.posterior))
    assert posterior.method == "Laplace and NUTS"
    assert posterior.health.ok
    assert posterior.health.statistics.keys() >= {"r_hat", "mean_error"}
    assert_close(posterior, truth)
    exported = posterior.to_arviz().posterior.mean(("chain", "draw"))
    for name, (mean, sd) in truth.items():
        assert np.all(np.abs(exported[name].values - mean) < 0.25 * sd)


@pytest.mark.both_stacks
@pytest.mark.parametrize("name", story.PLANNED)
@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_saved_auto_agents_load_whole_and_save_again(version, name, tmp_path):
    policy = story.PLANNED[name]
    agent = pb.Agent.load(FIXTURES / version / f"{name}.agent", policy)
    assert agent.summary({"device": "desk", "size": 1.0})["pending"].sum() == 3
    agent.update()
    rows = agent.log().to_frame()
    assert len(rows) == 47
    arm = np.array([agent.arms.index(x) for x in rows["arm"]])
    context = {"device": (rows["device"] == "desk").to_numpy(int), "size": rows["size"].to_numpy()}
    age = 50 - np.array([int(x.split()[1]) + 1 for x in rows["id"]])
    data = {"arm": arm, "context": context, "reward": rows["reward"].to_numpy(), "num_arms": 3}
    mean, sd = pb.fit(policy.model, weight=policy.discount**age, **data).moments()
    assert_close(agent.posterior, {latent: (mean[latent], sd[latent]) for latent in mean})

    agent.save(tmp_path / "agent")
    twins = pb.Agent.load(tmp_path / "agent", policy), copy.deepcopy(agent)
    later = story.play(agent, range(50, 90))
    assert all(story.play(twin, range(50, 90)) == later for twin in twins)


@pytest.mark.verify
@pytest.mark.parametrize("model", [pooled_rates, unknown_noise])
def test_collapsed_fits_are_calibrated(model):
    assert pb.calibrate(model, simulations=60, arm=[0, 0, 0, 1, 1, 2], num_arms=4).ok


def test_an_equal_model_that_is_written_differently_loads_the_summaries(tmp_path):
    def written(mean):
        def model(context, reward=None):
            w, noise = sample("w", dist.Normal().expand([3])), sample("noise", dist.HalfNormal())
            sample("reward", dist.Normal(mean(context, w), noise), obs=reward)

        return pb.Thompson(model)

    rng = np.random.default_rng(9)
    x = rng.normal(size=(200, 2))
    agent = pb.Agent(written(lambda x, w: w[0] + 2 * x @ w[1:]), ["a"], propensities=False)
    agent.learn(["a"] * 200, rng.normal(x @ [1, -2]), x)
    agent.save(tmp_path / "agent")
    other = written(lambda x, w: (x[:, 1] * w[2] + x[:, 0] * w[1]) * 2 + w[0])
    loaded = pb.Agent.load(tmp_path / "agent", other)
    np.testing.assert_allclose(*(a.posterior.sample(5)["w"] for a in (agent, loaded)), 1e-6)


class Swapped(pb.Environment):
    """The arm that is best at first is replaced by a bad one, and the other by a good one."""

    coins: bool
    num_arms: int = 2

    def init(self, key):
        return 0

    def renew(self, world, key):
        return world + 1, jnp.full(2, world == 150)

    def value(self, world, rows):
        return jnp.where(rows.arm == (world > 150), 0.9, 0.1)

    def reward(self, world, rows, key):
        mean = self.value(world, rows)
        return (dist.Bernoulli(mean) if self.coins else dist.Normal(mean, 0.3)).sample(key)


@pytest.mark.verify
@pytest.mark.parametrize("model", [pooled_rates, unknown_noise])
def test_a_simulation_with_delays_forgets_replaced_arms(model):
    result = pb.simulate(
        Swapped(model is pooled_rates), pb.Thompson(model), horizon=300, runs=4, delay=5
    )
    assert result.regret.values[..., -1].mean() < 25  # never forgetting would lose about 100
