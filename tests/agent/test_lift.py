"""Summaries over baselines, metrics and populations; holdouts; and comparing policies offline."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from checks import ridge
from scipy import integrate, stats

import ppl_bandits as pb

THOMPSON = pb.Thompson(pb.models.bernoulli)
ARMS = ["control", "$new$", "bold"]


def clicked(clicks=(100, 125, 90), views=1000, **options):
    agent = pb.Agent(THOMPSON, ARMS, **options)
    agent.learn(ARMS, clicks, trials=views)
    return agent


def test_a_lift_matches_quadrature():
    agent = clicked()
    table = agent.summary(baseline="control")
    control, new = stats.beta(101, 901), stats.beta(126, 876)

    def below(lift):
        return integrate.quad(lambda x: control.pdf(x) * new.cdf(x + lift), 0.03, 0.2)[0]

    row = table.loc["$new$"]
    assert row.lift == pytest.approx(new.mean() - control.mean(), abs=6e-4)
    assert [below(row.lift_low), below(row.lift_high)] == pytest.approx([0.025, 0.975], abs=0.007)
    assert row.prob_beats == pytest.approx(1 - below(0), abs=0.008)
    assert table.loc["control", ["lift", "lift_low", "lift_high", "prob_beats"]].tolist() == [0] * 4
    axes = pb.plots.lift(agent, "control").axes[0]
    assert axes.lines[1].get_xdata().tolist() == table.lift[["$new$", "bold"]].tolist()


@pytest.mark.verify
@pytest.mark.slow
def test_lift_intervals_cover_when_the_world_is_drawn_from_the_prior():
    rng, agent, covered = np.random.default_rng(0), pb.Agent(THOMPSON, range(800)), []
    rates = rng.random(800)
    agent.learn(range(800), rng.binomial(12, rates), trials=12)
    for old in range(0, 800, 2):
        row = agent.summary(eligible=[old, old + 1], baseline=old).loc[old + 1]
        covered.append(row.lift_low < rates[old + 1] - rates[old] < row.lift_high)
    assert abs(np.mean(covered) - 0.95) < 0.035


@pytest.fixture(scope="module")
def contextual():
    rng = np.random.default_rng(1)
    rows = pd.DataFrame(rng.normal(size=(60, 2)), columns=["age", "spend"])
    arm, reward = np.arange(60) % 2, rng.normal(size=60) + rows.age * (np.arange(60) % 2)
    agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm), ["a", "b"])
    agent.learn(np.array(["a", "b"])[arm], reward, rows)
    exact = [ridge(rows[arm == a].values, reward[arm == a].values, 1, np.eye(2)) for a in (0, 1)]
    crowd = pd.DataFrame({"age": [2.0, -1, -1, 0.5], "spend": [0, 1.0, 1, -3]}, list("wxyz"))
    return agent, exact, crowd


def test_values_are_averaged_over_a_population_draw_by_draw(contextual):
    agent, exact, crowd = contextual
    table, centre = agent.summary(crowd, baseline="a"), crowd.mean().values
    mean, variance = np.array([(centre @ m, centre @ c @ centre) for m, c in exact]).T
    lift = stats.norm(mean[1] - mean[0], variance.sum() ** 0.5)
    assert table["mean"].values == pytest.approx(mean, abs=0.05 * variance.max() ** 0.5)
    found = table.loc["b", ["lift_low", "lift_high"]].tolist()
    assert lift.cdf(found) == pytest.approx([0.025, 0.975], abs=0.007)
    for same in (pl.DataFrame(crowd.to_dict("list")), crowd.to_dict("list")):
        pd.testing.assert_frame_equal(agent.summary(same, baseline="a"), table)
    older = crowd.assign(age=crowd.age + 3)
    assert agent.should_stop(prob_best=0.99, context=older)
    assert not agent.should_stop(
        prob_best=0.99, context=crowd.assign(age=0.0, spend=[1, 1, -1, -1.0])
    )


def test_probabilities_of_many_rows_are_a_table(contextual):
    agent, ((m0, c0), (m1, c1)), crowd = contextual
    x, table = crowd.values, agent.probabilities(crowd)
    wanted = stats.norm.cdf(x @ (m1 - m0) / np.einsum("ni,ij,nj->n", x, c0 + c1, x) ** 0.5)
    assert table.index.tolist() == list("wxyz")
    assert table["b"].values == pytest.approx(wanted, abs=0.02)
    assert table.sum(axis=1).values == pytest.approx(1)
    assert isinstance(agent.probabilities(crowd[:1]), pd.Series)


def mail(arm, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        click = numpyro.sample("click", dist.Beta(1, 1))
        leave = numpyro.sample("leave", dist.Beta(1, 1))
        numpyro.deterministic("kept", 1 - leave)
    numpyro.deterministic("edge", click - click.mean())
    numpyro.deterministic("pair", jnp.arange(2.0))
    numpyro.sample("clicked", dist.Bernoulli(click[arm]), obs=reward["clicked"])
    numpyro.sample("unsubscribe", dist.Bernoulli(leave[arm]), obs=reward["unsubscribe"])
    numpyro.deterministic("value", click[arm] - 5 * leave[arm])
    numpyro.deterministic("both", jnp.stack([click[arm], leave[arm]], -1))


@pytest.mark.verify
def test_a_metric_takes_the_place_of_the_value():
    agent = pb.Agent(pb.Thompson(mail), ["a", "b"])
    agent.learn(["a", "b"], {"clicked": [30, 50], "unsubscribe": [2, 9]}, trials=98)
    table = agent.summary(metric="unsubscribe")
    assert table["mean"].tolist() == pytest.approx([0.03, 0.1], abs=0.002)
    assert table.high["b"] == pytest.approx(stats.beta(10, 90).ppf(0.975), abs=0.004)
    assert agent.summary(metric="kept")["mean"].values == pytest.approx(1 - table["mean"].values)
    for metric, message in (
        ("left", "no site 'left'.*unsubscribe"),
        ("both", "one number"),
        ("pair", "one number"),
        (1, "name"),
    ):
        with pytest.raises(ValueError, match=message):
            agent.summary(metric=metric)
    agent.add_arm("c")  # which makes spare places that the metric must not see
    means = np.array([0.31, 0.51, 0.5])
    assert agent.summary(metric="edge")["mean"].values == pytest.approx(
        means - means.mean(), abs=0.01
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: clicked().summary(baseline="old"), "'old' is unknown"),
        (lambda: clicked().summary(eligible=["bold"], baseline="control"), "not eligible"),
        (lambda: clicked(holdout={"old": 0.1}), "'old' is unknown"),
        (lambda: clicked(holdout={"control": 0.6, "bold": 0.6}), "add up to 1.2"),
        (lambda: clicked(holdout={"control": -0.1}), "at least 0"),
        (lambda: clicked(holdout=0.1), "give arms their shares"),
        (lambda: clicked(holdout={"control": 0.1}).choose_slate(solve=np.argsort), "solver"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("propensities", [True, False])
def test_a_holdout_is_served_and_counted_in_the_propensity(propensities, tmp_path):
    options = {"holdout": {"control": 0.1, "bold": 0.2}, "propensities": propensities}
    clicked((10, 500, 10), store=tmp_path / "a.db", **options).close()
    with pb.Agent(THOMPSON, ARMS, propensities=propensities, store=tmp_path / "a.db") as agent:
        assert agent.probabilities().tolist() == pytest.approx([0.1, 0.7, 0.2])
        assert agent.probabilities(eligible=ARMS[:2]).tolist() == pytest.approx([0.1, 0.9, 0])
        made = agent.choose_many(count=4096)
    shares = made["arm"].value_counts(normalize=True)
    assert shares[ARMS].tolist() == pytest.approx([0.1, 0.7, 0.2], abs=0.028)
    if propensities:
        wanted = made["arm"].map(dict(zip(ARMS, [0.1, 0.7, 0.2], strict=True)))
        assert made["propensity"].values == pytest.approx(wanted.values)


def logged(rng, rows=1500):
    arm, mood = rng.choice(3, rows, p=[0.5, 0.3, 0.2]), rng.normal(size=rows)
    table = {
        "arm": np.array(ARMS)[arm],
        "reward": rng.normal(3 * mood + np.array([0, 0.3, 0.1])[arm]),
    }
    table |= {"p": np.array([0.5, 0.3, 0.2])[arm], "mood": mood}
    return pb.read_log(pd.DataFrame(table), propensity="p", context=["mood"]), mood


def test_paired_intervals_cover_and_are_narrower_than_separate_ones():
    rng, covered = np.random.default_rng(0), []
    targets = {"mixed": {"control": 0.8, "$new$": 0.2}, "old": "control"}
    for _ in range(200):
        log, mood = logged(rng)
        table = pb.compare_policies(targets, log, "old", np.tile(2 * mood[:, None], 3))
        own = table.loc["mixed"].drop("dm")
        covered.append((own.lift_low < 0.06) & (own.lift_high > 0.06))
    assert np.abs(np.mean(covered, 0) - 0.95).max() < 0.05
    assert (own.lift_high - own.lift_low < 0.5 * (own.high - own.low)).all()
    alone = pb.evaluate("control", log, np.tile(2 * mood[:, None], 3))
    pd.testing.assert_frame_equal(table.loc["old", alone.columns], alone)
    assert (table.loc["old"].lift == 0).all()
    assert [x.get_text() for x in pb.plots.policies(table).axes[0].get_yticklabels()] == [*targets]


def test_comparisons_name_what_is_wrong():
    log = logged(np.random.default_rng(0))[0]
    with pytest.raises(ValueError, match=r"target 'x'.*no arm 'old'"):
        pb.compare_policies({"x": "old"}, log)
    with pytest.raises(ValueError, match="baseline must be one of"):
        pb.compare_policies({"x": "bold"}, log, baseline="control")
    with pytest.raises(ValueError, match="inference fits a reward model"):
        pb.evaluate("bold", log, inference=pb.Laplace())
    with pytest.raises(ValueError, match="Conjugate"):
        pb.evaluate("bold", log, skewed, inference=pb.Conjugate())


def skewed(arm, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        mean = numpyro.sample("mean", dist.Normal())
    numpyro.sample("reward", dist.StudentT(4, mean[arm]), obs=reward)


def test_a_replay_has_a_learning_curve():
    rows = pd.DataFrame({"arm": ["a", "b"] * 500, "reward": [1, 0] * 500})
    found = pb.replay(pb.UCB(), pb.read_log(rows))
    curve = found.curve.loc["UCB"]
    assert curve.iloc[-1].tolist() == found.runs.iloc[0][curve.columns].tolist()
    assert curve["events"].is_monotonic_increasing
    assert curve["reward"].iloc[0] < curve["reward"].iloc[-1]
    assert (
        pb.plots.learning_curve(found).axes[0].lines[0].get_ydata()[-1] == curve["reward"].iloc[-1]
    )


def test_no_row_is_predicted_from_its_own_reward():
    rows = pd.DataFrame({"arm": range(300), "reward": np.arange(300) % 2 * 10.0})
    with pytest.warns(pb.InferenceWarning, match="Overlap"):
        table = pb.evaluate(1, pb.read_log(rows, propensity=1 / 300), pb.models.gaussian)
    assert table.value["dm"] == pytest.approx(5 * 2 / 3, abs=0.5)  # the prior's 0 in its own fold


def test_a_target_may_name_an_arm_for_each_row():
    log, mood = logged(np.random.default_rng(0))
    rule = np.where(mood > 0, "bold", "control")
    wanted = pb.evaluate((rule[:, None] == np.array(log.arms)) * 1.0, log)
    for same in (rule, rule.tolist(), pd.Series(rule, dtype="category"), pl.Series(rule)):
        pd.testing.assert_frame_equal(pb.evaluate(same, log), wanted)
