"""The check of the model: what it finds, what it lets pass, and where it says so."""

import copy
import pickle
import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.checking import evidence, scores
from ppl_bandits.checking.monitor import Monitor
from ppl_bandits.checking.tallies import Tally
from ppl_bandits.extend import Batch, Rows

ROWS = 600
MEANS, RATES = np.array([0.0, 0.3, 0.6]), np.array([2.0, 3.0, 4.0])


def rows(seed=0):
    rng = np.random.default_rng(seed)
    return rng, rng.integers(3, size=ROWS)


def fit(model, arm, reward, **data):
    return pb.fit(model, arm=arm, reward=reward, num_arms=3, **data)


def row_of(report, check):
    return report.table.set_index("check").loc[check]


def serve(agent, world, steps):
    for step in steps:
        decision = agent.choose()
        agent.observe(decision.id, world(decision.arm, step))
    return agent


def agent_for(model, seed=0, **options):
    return pb.Agent(pb.Thompson(model, **options), [0, 1, 2], seed, False, keep_log=False)


def test_scores_have_the_moments_of_a_member_picked_at_random():
    pool = np.random.default_rng(0).poisson(2.0, 64).astype(float)
    each = np.array([np.roll(pool, -first) for first in range(64)])
    terms, _ = scores.score(each, np.ones(64), np.ones(64), 0.0)
    own = terms[..., scores.SCORE]
    np.testing.assert_allclose(own.mean(0), 0, atol=1e-9)
    np.testing.assert_allclose((own**2).mean(0), terms[0, :, scores.VARIANCE], atol=1e-9)
    np.testing.assert_allclose((own**3).mean(0), terms[0, :, scores.THIRD], atol=1e-9)


def test_the_deviate_of_a_rare_count_follows_its_poisson_tail():
    count = np.array([6.0, 9.0, 14.0])
    z = evidence._signed_root(count - 2, np.full(3, 2.0), np.ones(3))
    assert (stats.poisson.sf(count, 2) < stats.norm.sf(z)).all()
    assert (stats.norm.sf(z) < stats.poisson.sf(count - 1, 2)).all()


def test_wealth_is_fair_under_the_model():
    count = np.arange(200.0)
    wealth = np.exp(evidence._log_e(count - 3, np.full(200, 3.0), np.ones(200)))
    assert stats.poisson.pmf(count, 3) @ wealth == pytest.approx(1)


@pytest.mark.parametrize("total", [-900, -290, 290])
def test_the_quick_look_for_gross_misfit_excuses_what_the_findings_do(total):
    tally, sums = Tally.empty(0), [scores.COUNT, scores.SCORE, scores.VARIANCE, scores.SLACK]
    tally.whole[scores.LEVEL, sums] = 1000, total, 1000, 300
    beyond_doubt = abs(evidence.findings(tally, 1.0)["level"].z) > 6
    assert evidence.may_be_gross(tally) == beyond_doubt == (total != -290)


def test_scores_weighed_by_the_lag_compare_an_arm_before_and_after():
    rng, cells = np.random.default_rng(0), np.zeros((6, 1, len(scores.SUMS)))
    counts, sums = rng.integers(5, 60, 6), rng.normal(size=6)
    cells[:, 0, scores.COUNT] = cells[:, 0, scores.VARIANCE] = counts
    cells[:, 0, scores.SCORE] = sums - counts * sums.cumsum() / counts.cumsum()  # after learning
    (tests,) = evidence._latest(cells)
    expected = [sums[k:].sum() - counts[k:].sum() * sums.sum() / counts.sum() for k in range(1, 6)]
    np.testing.assert_allclose(tests.own[:, scores.SCORE], expected)


@pytest.mark.parametrize("block", [2, 50, 5000])
def test_a_long_run_is_sampled_alike_in_blocks_of_any_size(block):
    monitor, arm = Monitor(0, live=True, arrived=10**6), np.arange(20_000) % 2
    for own in arm.reshape(-1, block):
        monitor.add_decisions(Batch(Rows(own), 0.0 * own, np.ones(len(own))), own)
    kept = np.concatenate([seen.rows.arm for seen in monitor.waiting])
    np.testing.assert_allclose(np.bincount(kept), 10_000 / 32, rtol=0.03)
    assert (monitor.held, monitor.occasions) == (len(kept), 20_000)


@pytest.mark.parametrize(
    ("model", "world", "words"),
    [
        ("gaussian", lambda r, a: r.normal(MEANS[a], 1.4), "noise is too small"),
        ("gaussian", lambda r, a: r.normal(MEANS[a], 0.6), "noise is too large"),
        ("gaussian", lambda r, a: r.standard_t(3, ROWS) / 3**0.5, "heavier tails"),
        ("gaussian", lambda r, a: r.exponential(1, ROWS), "skewed"),
        ("gaussian", lambda r, a: r.normal(0, np.where(a == 1, 1.5, 0.7)), "differs by arm"),
        ("gaussian", lambda r, a: r.normal(np.linspace(0, 1.2, ROWS)), "drift over time"),
        ("poisson", lambda r, a: r.negative_binomial(RATES[a], 0.5), "overdispersed"),
        ("poisson", lambda r, a: r.poisson(RATES[a]) * (r.random(ROWS) > 0.2), "too many zeros"),
    ],
)
def test_a_misfit_is_named_and_leaves_health_alone(model, world, words):
    rng, arm = rows()
    posterior = fit(getattr(pb.models, model), arm, world(rng, arm))
    report = posterior.check()
    assert words in " ".join(report.problems)
    assert not report.ok
    assert not report.table["ok"].all()
    assert posterior.health.ok


def test_right_models_are_rarely_accused():
    accused = 0
    for seed in range(20):
        rng, arm = rows(seed)
        accused += not fit(pb.models.gaussian, arm, rng.normal(MEANS[arm]), seed=seed).check().ok
        accused += not fit(pb.models.poisson, arm, rng.poisson(RATES[arm]), seed=seed).check().ok
    assert accused <= stats.binom.ppf(0.99, 40, 0.025)


def test_the_table_holds_what_can_be_counted():
    rng, arm = rows()
    reward = rng.poisson(RATES[arm]) * (rng.random(ROWS) > 0.2)
    zeros = row_of(fit(pb.models.poisson, arm, reward).check(), "zeros")
    shape, rate = 1 + np.bincount(arm, reward), 1 + np.bincount(arm)
    assert (zeros["rows"], zeros["observed"]) == (ROWS, pytest.approx((reward == 0).mean()))
    # Eight draws of three rates, each of sd 0.11, move this share by about 0.003.
    expected = stats.nbinom.pmf(0, shape, rate / (rate + 1))[arm].mean()
    assert zeros["predicted"] == pytest.approx(expected, abs=0.012)


def one_mean(context, reward=None):
    mean = numpyro.sample("mean", dist.Normal(0.0, 3.0))
    numpyro.sample("reward", dist.Normal(mean + 0 * context["age"], 1.0), obs=reward)


def test_an_arm_a_level_and_a_range_are_named_as_the_user_does():
    (rng, arm), names = rows(), np.array(["a", "$b_{$", "c"])
    context = pd.DataFrame({"age": rng.normal(size=ROWS), "$os^$": rng.choice(names, ROWS)})
    context = context.astype({"$os^$": "category"})

    def check(shift):
        data = {"arm": names[arm], "arms": list(names), "context": context}
        return pb.fit(one_mean, reward=rng.normal(0.8 * shift), **data).check()

    assert "arm '$b_{$'" in check(arm == 1).problems[0]
    assert "context['age'] above" in check(context["age"] > 0.7).problems[0]
    assert "context['age']" in check(context["age"] * (arm - 1) / 2).problems[0]
    report = check(context["$os^$"] == "$b_{$")
    assert "context['$os^$'] '$b_{$'" in report.problems[0]
    figure = pb.plots.predictive(report)
    figure.canvas.draw()
    dots = figure.axes[2].lines[1].get_ydata()
    assert (len(figure.axes), len(dots)) == (5, 3)
    with pytest.raises(ValueError, match=r"posterior\.check"):
        pb.plots.predictive(report.table)


@pytest.mark.parametrize("weight", [0.02, 7])
def test_weights_do_not_mislead(weight):
    rng, arm = rows()
    assert fit(pb.models.gaussian, arm, rng.normal(MEANS[arm]), weight=weight).check().ok


def test_a_table_of_frequencies_is_checked_as_its_rows():
    rng, arm = rows()

    def check(reward):
        (arms, values), counts = np.unique([arm, reward], axis=1, return_counts=True)
        return fit(pb.models.poisson, arms, values, weight=counts).check()

    assert check(rng.poisson(RATES[arm])).ok
    assert "overdispersed" in check(rng.negative_binomial(RATES[arm], 0.5)).problems[0]


@pytest.mark.parametrize("sort", [True, False])
@pytest.mark.parametrize("columns", [["arm", "y"], ["day", "arm", "y"]])
def test_value_counts_draws_an_alarm_only_for_a_wrong_model(columns, sort):
    rng = np.random.default_rng(0)
    arm = rng.integers(3, size=3000)

    def check(model, reward, share=1):
        table = pd.DataFrame({"arm": arm, "y": reward, "day": np.arange(3000) // 500})
        table = table.value_counts(columns, sort=sort).reset_index()
        return fit(model, table["arm"], table["y"], weight=share * table["count"]).check()

    assert check(pb.models.poisson, rng.poisson(RATES[arm])).ok
    assert check(pb.models.poisson, rng.poisson(RATES[arm]), share=0.5).ok
    assert check(pb.models.gaussian, rng.normal(MEANS[arm]).round(1) + 0.01).ok
    assert not check(pb.models.gaussian, rng.normal(MEANS[arm], 1.2).round(1) + 0.01).ok


def test_rows_in_the_order_of_their_values_or_counts_are_no_drift():
    rng = np.random.default_rng(0)
    arm = rng.integers(3, size=3000)
    reward = rng.normal(MEANS[arm]).round(4)
    table = pd.DataFrame({"day": np.arange(3000) // 1500, "arm": arm, "y": reward})
    by_count = table.groupby(["arm", "y"]).size().sort_values(ascending=False, kind="stable")
    for counts in (table.value_counts(sort=False), by_count):
        table = counts.reset_index(name="n")
        assert fit(pb.models.gaussian, table["arm"], table["y"], weight=table["n"]).check().ok


def test_shares_times_their_total_are_frequencies():
    rng, arm = rows()
    table = pd.DataFrame({"arm": arm, "y": rng.negative_binomial(RATES[arm], 0.5)})
    table = table.value_counts().reset_index(name="n")
    exact, rounded = (
        fit(pb.models.poisson, table["arm"], table["y"], weight=weight).check()
        for weight in (table["n"], table["n"] * (1 + 1e-15))
    )
    assert rounded.problems == exact.problems != []


def test_whole_weights_of_independent_rows_are_no_frequencies():
    rng, arm = rows()
    weight = rng.integers(1, 50, ROWS)
    assert fit(pb.models.poisson, arm, rng.poisson(RATES[arm]), weight=weight).check().ok
    drifting = rng.normal(MEANS[arm] + np.linspace(-0.7, 0.7, ROWS))
    assert "drift" in fit(pb.models.gaussian, arm, drifting, weight=weight).check().problems[0]


@pytest.mark.both_stacks
def test_totals_are_checked_as_totals():
    rng, arm = rows()
    assert fit(pb.models.poisson, arm, rng.poisson(50 * RATES[arm]), trials=50).check().ok
    posterior = fit(pb.models.gaussian, arm, rng.normal(50 * MEANS[arm], 50**0.5), trials=50)
    assert posterior.check().ok
    with pytest.raises(ValueError, match="single occasions are unknown"):
        posterior.to_arviz(log_likelihood=True)
    varying = rng.negative_binomial(50 * RATES[arm], 0.5)
    assert "overdispersed" in fit(pb.models.poisson, arm, varying, trials=50).check().problems[0]


def test_rows_sorted_by_reward_are_not_drift():
    rng, arm = rows()
    assert fit(pb.models.gaussian, arm, np.sort(rng.normal(size=ROWS))).check().ok


def hurdle(arm, num_arms, reward=None):
    chance = numpyro.sample("chance", dist.Beta(1.0, 1.0).expand([num_arms]))
    basket = numpyro.sample("basket", dist.Normal(0.0, 3.0).expand([num_arms]))
    bought = numpyro.sample("bought", dist.Bernoulli(chance[arm]), obs=reward["bought"])
    numpyro.sample("spend", dist.LogNormal(basket[arm], 0.5).mask(bought > 0), obs=reward["spend"])


@pytest.mark.verify
def test_a_masked_site_is_checked_where_it_shows():
    rng, arm = rows()
    bought = rng.integers(2, size=ROWS)

    def fitted(sd):
        spend = np.where(bought, rng.lognormal(2, sd, ROWS), 1.0)
        return fit(hurdle, arm, {"bought": bought, "spend": spend})

    report = fitted(0.5).check()
    assert report.ok
    assert report.table.groupby("site")["rows"].max().tolist() == [ROWS, bought.sum()]
    assert "'spend' vary more" in fitted(0.8).check().problems[0]


def censored(arm, num_arms, reward=None):
    rate = numpyro.sample("rate", dist.Gamma(2.0, 2.0).expand([num_arms]))[arm]
    numpyro.sample("time", dist.Exponential(rate).mask(reward < 1), obs=reward)
    numpyro.factor("survived", jnp.where(reward < 1, 0.0, -rate))


def test_censored_rewards_are_reported_as_not_checked():
    rng, arm = rows()
    reward = rng.exponential(1, ROWS).clip(max=1)
    report = fit(censored, arm, reward, inference=pb.Laplace()).check()
    assert report.ok
    assert report.unchecked.keys() == {"time", "survived"}
    assert "Nothing was checked" in repr(report)


def own_latent(arm, num_arms, reward=None):
    mean = numpyro.param("mean", jnp.zeros(num_arms))
    shift = numpyro.sample("shift", dist.Normal(0.0, 0.1))
    own = numpyro.sample("own", dist.Normal(mean[arm] + shift, 2.0))
    numpyro.sample("reward", dist.Normal(own, 1.0), obs=reward)


@pytest.mark.verify
def test_parameters_and_a_latent_for_each_row_are_used():
    rng, arm = rows()
    report = fit(own_latent, arm, rng.normal(2.0 * arm, 5**0.5)).check()
    assert report.ok
    assert not report.unchecked


def test_only_gross_misfit_warns_and_only_with_enough_rows():
    rng, arm = rows()
    reward = rng.normal(0, 5, ROWS)
    with pytest.warns(pb.ModelWarning, match="noise is too small") as caught:
        posterior = fit(pb.models.gaussian, arm, reward)
    assert [w.filename for w in caught] == [__file__]
    assert pickle.loads(pickle.dumps(posterior)).check().problems == posterior.check().problems
    assert not fit(pb.models.gaussian, arm[:100], reward[:100]).check().ok


def test_an_agent_finds_a_click_rate_that_triples_and_not_before():
    rng, agent = np.random.default_rng(0), agent_for(pb.models.bernoulli)
    assert "Nothing was checked" in repr(agent.check())

    def world(arm, step):
        return rng.binomial(1, (0.1, 0.08, 0.06)[arm] * (1 if step < 750 else 3))

    assert serve(agent, world, range(750)).check().ok
    assert "drift over time" in serve(agent, world, range(750, 1500)).check().problems[0]
    assert agent.health.ok


@pytest.mark.verify
@pytest.mark.parametrize("discount", [1.0, 0.98])
def test_a_right_agent_passes_every_look(discount):
    rng, agent = np.random.default_rng(0), agent_for(pb.models.gaussian, discount=discount)
    for _ in range(10):
        assert serve(agent, lambda *_: rng.normal(), range(150)).check().ok


def test_an_agent_warns_once_and_its_scores_survive_saving(tmp_path):
    reward, agent = np.random.default_rng(0).normal(0, 5, 900), agent_for(pb.models.gaussian)
    with pytest.warns(pb.ModelWarning, match="noise is too small") as caught:
        serve(agent, lambda _, step: reward[step], range(450))
    assert [w.filename for w in caught] == [__file__]
    agent.save(tmp_path / "agent")
    twins = pb.Agent.load(tmp_path / "agent", pb.Thompson(pb.models.gaussian)), copy.deepcopy(agent)
    before = agent.posterior
    table = agent.check().table  # looking must change nothing
    for each in (agent, *twins):
        serve(each, lambda _, step: reward[step], range(450, 900))
    for twin in twins:
        pd.testing.assert_frame_equal(twin.check().table, agent.check().table)
    pd.testing.assert_frame_equal(before.check().table, table)
    assert row_of(agent.check(), "level")["observed"] == pytest.approx(reward.mean())


def test_an_agents_memory_stays_flat():
    (rng, arm), agent, sizes = rows(), agent_for(pb.models.gaussian), []
    for _ in range(40):
        agent.learn(arm, rng.normal(MEANS[arm]))
        sizes.append(len(pickle.dumps(agent._worker.store.snapshot.totals.monitor)))
    assert max(sizes[20:]) < 1.2 * max(sizes[:20])
    assert agent.check().ok


def test_a_policy_without_a_model_cannot_be_checked():
    with pytest.raises(ValueError, match="needs a policy with a model"):
        pb.Agent(pb.UCB(), [0, 1]).check()


@pytest.mark.verify
def test_simulate_reports_gross_misfit_for_each_policy(tmp_path):
    def loud(arm, num_arms, reward=None):
        pb.models.gaussian(arm, num_arms, reward, noise=6.0)

    env = pb.envs.FromModel(loud, num_arms=3)
    policies = {"wrong": pb.Thompson(pb.models.gaussian), "right": pb.Thompson(loud)}
    with pytest.warns(pb.ModelWarning, match="noise is too small.*Affected: 'wrong'.$"):
        result = pb.simulate(env, policies, 300, 4, update_every=5, delay=3, workers=2)
    assert [len(found) for found in result.problems.values()] == [1, 0]
    assert not result.summary()["unhealthy"].any()
    result.save(tmp_path / "result.nc")
    assert pb.Result.load(tmp_path / "result.nc").problems == result.problems


@pytest.mark.both_stacks
@pytest.mark.filterwarnings("ignore::matplotlib.MatplotlibDeprecationWarning")  # within ArviZ
def test_arviz_gets_the_exact_leave_one_out_density():
    rng, arm = rows()
    reward = rng.normal(MEANS[arm])
    data = fit(pb.models.gaussian, arm, reward).to_arviz(log_likelihood=True, predictive=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        import arviz as az
    precision = np.bincount(arm)[arm]  # the prior's 1, and the other rows
    mean = (np.bincount(arm, reward)[arm] - reward) / precision
    exact = stats.norm.logpdf(reward, mean, np.sqrt(1 + 1 / precision)).sum()
    loo = az.loo(data)
    assert (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(exact, abs=0.3)
    drawn = data.posterior_predictive["reward"] - data.posterior["mean"].values[..., arm]
    assert float(drawn.std()) == pytest.approx(1, abs=0.002)
    plot = az.plot_ppc if az.__version__.startswith("0.") else az.plot_ppc_dist
    assert plot(data, **{"num_pp_samples" if plot.__name__ == "plot_ppc" else "num_samples": 5})


@pytest.mark.both_stacks
def test_exported_rows_are_repeated_by_their_weights():
    posterior = fit(pb.models.poisson, [0, 1], [4, 2], weight=[3, 1])
    assert not hasattr(posterior.to_arviz(), "log_likelihood")
    data = posterior.to_arviz(log_likelihood=True)
    expected = stats.poisson.logpmf([4, 4, 4, 2], data.posterior["rate"].values[..., [0, 0, 0, 1]])
    np.testing.assert_allclose(data.log_likelihood["reward"], expected)
