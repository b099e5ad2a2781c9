"""An agent's winners and lifts in worlds that its model does not describe, and its history."""

import functools
import pathlib
import shutil

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import story
import worlds
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.agent.state import settings

pytestmark = pytest.mark.filterwarnings("ignore::ppl_bandits.ModelWarning")
FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"
THOMPSON = pb.Thompson(pb.models.bernoulli)
ARMS = ["old", "new"]
LIFT = ["lift", "lift_low", "lift_high"]
NEW_SEED = settings.new_seed  # before conftest.py replaces it
VIEWS = np.array([[9000, 1000], [1000, 9000]])


def seasons(agent, gain=0.0):
    """Teach two periods, in which the base rate doubles as the split turns round."""
    for views, rate in zip(VIEWS, (0.05, 0.1), strict=True):
        agent.learn(ARMS, np.round(views * (rate + np.array([0, gain]))), trials=views)
    return agent


def lift(agent, **inputs):
    return agent.summary(baseline="old", **inputs).loc["new", LIFT].to_numpy(float)


@pytest.mark.parametrize("gain", [0.0, -0.03])
def test_a_season_makes_no_winner_and_hides_none(gain):
    agent = seasons(pb.Agent(THOMPSON, ARMS), gain)
    table = agent.summary(baseline="old")
    assert table["mean"].idxmax() == "new"
    rates = np.array([[0.05, 0.05 + gain], [0.1, 0.1 + gain]])
    error = np.sqrt((rates * (1 - rates) / VIEWS).sum()) / 2
    middle, low, high = lift(agent)
    assert middle == pytest.approx(gain, abs=0.1 * error)
    assert 1 < (high - low) / (3.92 * error) < 1.25
    assert agent.should_stop() is bool(gain)
    assert table["prob_best"]["old"] == pytest.approx(1 if gain else 0.5, abs=0.03)
    if gain:
        assert table["expected_loss"].idxmin() == "old"


@pytest.mark.verify
@pytest.mark.parametrize("strength", [300, 1000, 3000, 10_000, 100_000])
def test_a_season_leaves_no_lift_under_a_prior_of_any_strength(strength):
    model = functools.partial(pb.models.bernoulli, alpha=0.075 * strength, beta=0.925 * strength)
    middle, low, high = lift(seasons(pb.Agent(pb.Thompson(model), ARMS)))
    assert abs(middle) < 0.1 * (high - low) < 0.004


def test_times_make_the_same_periods_in_one_call_or_in_several():
    wanted = lift(seasons(pb.Agent(THOMPSON, ARMS)))
    rows = pd.DataFrame({"arm": ARMS * 2, "views": VIEWS.ravel(), "reward": [450, 50, 100, 900]})
    rows["day"] = ["1 March 2026"] * 2 + ["2 March 2026"] * 2
    together, singly, logged = (pb.Agent(THOMPSON, ARMS) for _ in range(3))
    keyed = rows.rename_axis("key")
    together.learn(keyed.arm, keyed.reward, trials=keyed.views, time=keyed.day[::-1])
    for row in rows.itertuples():
        singly.learn([row.arm], [row.reward], trials=row.views, time=row.day)
    logged.learn(pb.read_log(rows, trials="views", time="day"))
    for agent in (together, singly, logged):
        assert lift(agent) == pytest.approx(wanted, abs=5e-4)
        assert agent.history()["share"].tolist() == [0.9, 0.1, 0.1, 0.9]
        assert agent.history().index[-1] == (pd.Timestamp("2026-03-02", tz="UTC"), "new")
    for time, message in (([1, 2, 3], "3 for 2"), ("soon", "number or a date")):
        with pytest.raises(ValueError, match=message):
            together.learn(ARMS, [0, 1], time=time)
    assert together.summary()["count"].sum() == VIEWS.sum()


def test_arms_that_never_met_have_no_known_lift():
    agent = pb.Agent(THOMPSON, ARMS)
    agent.learn(["old"], [500], trials=10_000)
    agent.learn(["new"], [1000], trials=10_000)
    with pytest.warns(pb.InferenceWarning, match="never played in the same period"):
        _, low, high = lift(agent)
    assert low < -0.1 < 0.1 < high
    assert not agent.should_stop()


def test_arms_that_never_met_are_compared_by_way_of_a_third():
    agent = pb.Agent(THOMPSON, [*ARMS, "always"])
    agent.learn(["old", "always"], [500, 600], trials=10_000)
    agent.learn(["new", "always"], [1200, 1100], trials=10_000)
    middle, low, high = lift(agent)
    assert middle == pytest.approx(0.02, abs=0.001)
    assert 0 < low < high < 0.04
    assert lift(agent, eligible=ARMS)[0] == pytest.approx(0.02, abs=0.001)


def test_large_calls_of_one_time_share_its_period():
    agent = pb.Agent(THOMPSON, ARMS)
    for day in range(2):
        for arm, every in zip(ARMS, (20, 10), strict=True):
            agent.learn([arm] * 3072, np.arange(3072) % every == 0, time=day)
    assert agent.should_stop()
    with pytest.raises(ValueError, match="Keep to one clock"):
        agent.learn(ARMS, [0, 0], time="2026-03-01")


@pytest.mark.verify
@pytest.mark.parametrize("clicks", [500, 1000])
def test_an_arm_that_the_model_pins_is_judged_by_its_rewards(clicks):
    agent = pb.Agent(pb.Thompson(pb.models.logistic), pd.DataFrame({"new": [0.0, 1.0]}, ARMS))
    agent.learn(ARMS, [500, clicks], trials=10_000)
    _, low, high = lift(agent)
    assert low < (clicks - 500) / 10_000 < high < low + 0.02
    assert agent.should_stop() is (clicks > 500)
    assert agent.summary()["prob_best"]["new"] == pytest.approx(clicks / 1000, abs=0.03)


@pytest.mark.verify
def test_arms_that_share_a_weight_share_no_season():
    arms = pd.DataFrame({"one": 1.0, "new": np.arange(20) % 2 * 1.0}).rename_axis("arm")
    agent = pb.Agent(pb.Thompson(pb.models.logistic), arms)
    for views, rate in zip(VIEWS // 10, (0.05, 0.1), strict=True):
        agent.learn(range(20), np.tile(views * rate, 10).round(), trials=np.tile(views, 10))
    row = agent.summary(baseline=0).loc[1]
    assert row.lift_low < 0 < row.lift_high


@pytest.mark.verify
def test_a_model_that_the_rewards_refute_does_not_choose_the_arm():
    """The rate is no logistic function of the price, and the split is even."""
    rates = np.array([0.1, 0.2, 0.1, 0.15])
    prices = pd.DataFrame({"one": 1.0, "price": [-1.5, -0.5, 0.5, 1.5]}).rename_axis("arm")
    agent = pb.Agent(pb.Thompson(pb.models.logistic), prices)
    agent.learn(range(4), 10_000 * rates, trials=10_000)
    table = agent.summary(baseline=0)
    assert table["mean"].idxmax() == 3
    assert table["expected_loss"].idxmin() == 1
    assert table["lift"].tolist() == pytest.approx(rates - rates[0], abs=1e-9)
    assert table.loc[0, LIFT].tolist() == [0, 0, 0]
    assert agent.should_stop()


@pytest.mark.verify
@pytest.mark.slow
def test_no_lucky_rare_arm_is_kept_in_a_season():
    kept = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        agent = pb.Agent(pb.TopTwo(pb.models.bernoulli), range(120), seed)
        for day in range(15):
            made = agent.choose_many(count=3072, time=day)
            rate = 0.1 + 0.2 * day / 14 + 0.2 * (made["arm"] == 7)
            agent.observe_many(made["id"], rng.random(3072) < rate)
            if day >= 5:
                kept.append(agent.summary()["expected_loss"].idxmin())
    assert kept == [7] * 30


@pytest.mark.verify
def test_a_winner_among_many_may_have_the_lowest_rewards():
    def churn(arm, num_arms, reward=None):
        rate = numpyro.sample("rate", dist.Beta(1, 1).expand([num_arms]))
        numpyro.deterministic("value", -rate[arm])
        numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)

    agent = pb.Agent(pb.Thompson(churn), range(300))
    agent.learn(range(300), np.where(np.arange(300) == 200, 500, 2000), trials=10_000)
    assert agent.should_stop()


@pytest.mark.verify
def test_a_lift_is_in_the_units_of_the_context_that_is_asked_about():
    def sale(arm, context, num_arms, reward=None):
        rate = numpyro.sample("rate", dist.Beta(1, 1).expand([num_arms]))
        numpyro.deterministic("value", rate[arm] * context["basket"])
        numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)

    agent = pb.Agent(pb.Thompson(sale), ARMS)
    for views, rate in zip(VIEWS, (0.05, 0.1), strict=True):
        agent.learn(
            ARMS, np.round(views * [rate, rate + 0.02]), {"basket": [20.0] * 2}, trials=views
        )
    plain = lift(seasons(pb.Agent(THOMPSON, ARMS), 0.02))
    for basket in (1.0, 500.0):
        assert lift(agent, context={"basket": basket}) / basket == pytest.approx(plain, abs=0.002)


def test_the_arm_to_keep_does_not_rest_on_one_delay():
    """The new arm sells more, but only just before the window closes."""
    policy = pb.Thompson(pb.models.bernoulli, floor=1.0)
    agent = pb.Agent(policy, ARMS, window=5, delay=[0.5, 4.5])
    rng = np.random.default_rng(0)
    for day, count in ((0, 1), (6, 4)):
        made = pd.concat([agent.choose_many(count=4096, time=day) for _ in range(count)])
        new = (made["arm"] == "new").to_numpy()
        paid = day + 0.5 + 4 * new
        told = (rng.random(len(new)) < 0.1 + 0.06 * new) & (paid < 7)
        agent.observe_many(made["id"][told], np.ones(told.sum()), time=paid[told])
    agent.update(time=7)
    table = agent.summary()
    assert table["mean"].idxmax() == "old"
    assert table["expected_loss"].idxmin() == "new"
    assert agent.should_stop()


def test_each_arm_may_bring_its_times_in_a_call_of_its_own():
    agent = pb.Agent(THOMPSON, [*ARMS, "late"])
    for arm, clicks in zip(agent.arms, (5, 5, 6), strict=True):
        agent.learn([arm] * 3072, np.full(3072, clicks), trials=100, time=np.arange(3072))
    assert agent.should_stop()
    agent.add_arm("apart")
    agent.learn(["apart"], [500], trials=10_000, time=5000)
    with pytest.warns(pb.InferenceWarning, match="never played in the same period"):
        assert not agent.should_stop()


def graded(arm, num_arms, reward=None):
    chances = numpyro.sample("chances", dist.Dirichlet(jnp.ones(3)).expand([num_arms]))
    numpyro.deterministic("value", chances[arm] @ jnp.array([0.0, 10.0, 1.0]))
    numpyro.sample("reward", dist.Categorical(chances[arm]), obs=reward)


def test_a_class_is_worth_what_the_model_says_and_not_its_code():
    agent = pb.Agent(pb.Thompson(graded), ARMS)
    arm = np.repeat(ARMS, 3)
    for views, shares in zip(VIEWS, ([0.8, 0.1, 0.1], [0.5, 0.4, 0.1]), strict=True):
        agent.learn(arm, [0, 1, 2] * 2, weight=np.outer(views, shares).ravel())
    assert lift(agent)[0] == pytest.approx(0, abs=0.02)
    assert not agent.should_stop()
    agent.learn(arm, [0, 1, 2] * 2, weight=[4000, 0, 1000, 3000, 2000, 0])  # equal mean codes
    assert agent.should_stop()
    assert list(agent.history()) == ["decisions", "share", "mean_reward"]


@pytest.mark.verify
def test_a_masked_metric_is_not_moved_by_a_season_in_its_mask():
    rng = np.random.default_rng(0)
    agent = pb.Agent(pb.Thompson(worlds.hurdle), ARMS)
    for views, rate in zip(VIEWS, (0.1, 0.2), strict=True):
        spend = (rng.random(10_000) < rate) * rng.lognormal(3, 1, 10_000)
        agent.learn(np.repeat(ARMS, views), {"bought": spend > 0, "spend": spend})
    middle, low, high = lift(agent, metric="spend")
    assert abs(middle) < 4 < min(-low, high)
    _, low, high = lift(agent)
    assert -2.6 < low < 0 < high < 2.6  # which is the pooled lift


def shared_hurdle(arm, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand([2]))[arm % 2]
    size = numpyro.sample("size", dist.Normal(3, 1).expand([2]))[arm % 2]
    numpyro.deterministic("value", rate * jnp.exp(size + 0.125))
    bought = numpyro.sample("bought", dist.Bernoulli(rate), obs=reward["bought"])
    with numpyro.handlers.mask(mask=bought == 1):
        numpyro.sample("spend", dist.LogNormal(size, 0.5), obs=reward["spend"])


@pytest.mark.verify
def test_a_pooled_value_that_no_reward_shows_is_widened_by_a_season():
    rng = np.random.default_rng(0)
    agent = pb.Agent(pb.Thompson(shared_hurdle), range(20))
    for views, rate in zip(VIEWS // 2, (0.1, 0.2), strict=True):
        arm = np.arange(20).repeat(np.tile(views, 10))
        spend = (rng.random(len(arm)) < rate) * rng.lognormal(3, 0.5, len(arm))
        agent.learn(arm, {"bought": spend > 0, "spend": spend})
    row = agent.summary(baseline=0).loc[1]
    assert row.lift_low < 0 < row.lift_high


@pytest.mark.verify
def test_a_season_that_biases_contexts_both_ways_widens_their_lifts():
    agent = pb.Agent(pb.Thompson(worlds.clicks_by_device), ARMS)
    for views, factor in zip(VIEWS, (1, 2), strict=True):
        for device, trials, rate in ((0, views, 0.1), (1, views[::-1], 0.1)):
            agent.learn(
                ARMS, trials * rate * factor, [device] * 2, trials=trials, time=factor + device / 9
            )
    for device in (0, 1):
        _, low, high = lift(agent, context=device)
        assert low < 0 < high
    middle, low, high = lift(agent, context=np.array([0, 1]))
    assert abs(middle) < high - low < 0.06


def priced(arm, num_arms, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand([num_arms]))
    numpyro.deterministic("value", jnp.array([1.0, 2.0])[arm] * rate[arm])
    numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)


def test_values_are_compared_and_not_rewards():
    agent = pb.Agent(pb.Thompson(priced), ARMS)
    for views, rate in zip(VIEWS, (0.1, 0.2), strict=True):
        agent.learn(ARMS, np.round(views * [rate, rate / 2]), trials=views)
    assert lift(agent)[0] == pytest.approx(0, abs=0.001)
    assert lift(agent, metric="reward")[0] == pytest.approx(-0.075, abs=0.001)
    assert not agent.should_stop()
    agent.learn(ARMS, [2000, 1500], trials=20_000)
    assert agent.should_stop()
    assert agent.summary()["expected_loss"].idxmin() == "new"


@pytest.mark.verify
def test_a_model_that_misjudges_the_noise_gets_a_true_interval():
    reward = np.random.default_rng(0).exponential(10, (2, 2000))
    agent = pb.Agent(pb.Thompson(functools.partial(pb.models.gaussian, prior_sd=30.0)), ARMS)
    agent.learn(np.repeat(ARMS, 2000), reward.ravel())
    wanted = stats.ttest_ind(reward[1], reward[0], equal_var=False).confidence_interval()
    assert lift(agent)[1:] == pytest.approx(wanted, abs=0.04)
    assert not agent.should_stop()


@pytest.mark.filterwarnings("ignore:Most decisions have had no reward")
def test_unanswered_decisions_count_against_a_winner():
    """Both arms convert at 20%, but only the new one's buyers have paid."""
    agent = pb.Agent(pb.Thompson(pb.models.bernoulli, floor=1.0), ARMS)
    made = agent.choose_many(count=4096)
    bought = np.random.default_rng(0).random(4096) < 0.2
    told = ~bought | (made["arm"] == "new")
    agent.observe_many(made["id"][told], bought[told])
    _, low, high = lift(agent)
    assert low < 0 < high
    assert not agent.should_stop()
    agent.observe_many(made["id"][~told], np.zeros((~told).sum()))
    assert agent.should_stop()


def test_unanswered_decisions_count_in_an_estimate_from_the_log():
    """The first day's rewards are all in, and of the second day's only the clicks."""
    agent = pb.Agent(pb.Thompson(pb.models.bernoulli, floor=1.0), ARMS)
    made = agent.choose_many(count=4096)
    clicked = np.random.default_rng(0).random(4096) < 0.2
    told = clicked | (np.arange(4096) < 2048)
    agent.observe_many(made["id"][told], clicked[told])
    with pytest.warns(pb.InferenceWarning, match="lacks 40% of the agent's decisions"):
        table = pb.evaluate("new", agent.log())
    assert ((table.low < 0.2) & (table.value > 0.3)).all()
    agent.observe_many(made["id"][~told], clicked[~told])
    table = pb.evaluate("new", agent.log())
    assert ((table.low < 0.2) & (table.high > 0.2) & (table.high - table.low < 0.05)).all()


def test_a_contextual_split_is_not_taken_for_a_lift():
    """The model misses the season. The split follows the device, which matters a lot."""
    rng = np.random.default_rng(0)
    agent = pb.Agent(pb.Thompson(worlds.clicks_by_device), ARMS)
    device = rng.integers(2, size=40_000)
    late = np.arange(40_000) >= 20_000
    chance = 0.1 + 0.4 * device + 0.4 * late
    new = rng.random(40_000) < chance
    rows = pd.DataFrame({"arm": np.take(ARMS, new), "device": device})
    rows["propensity"] = np.where(new, chance, 1 - chance)
    rows["reward"] = rng.random(40_000) < 0.1 + 0.4 * device + 0.1 * late + 0.04 * new
    both = np.array([0, 1])
    agent.learn(["old"], [0], [0])  # which tells it that a context is one number
    agent.learn(pb.read_log(rows, context=["device"], propensity="propensity"))
    assert np.diff(agent.summary(both)["mean"]) > 0.07
    middle, low, high = lift(agent, context=both)
    assert low < 0.04 < high < low + 0.035
    assert middle == pytest.approx(0.04, abs=0.015)
    assert agent.should_stop(context=both)


def test_a_lift_forgets_as_the_posterior_does():
    agent = pb.Agent(THOMPSON, ARMS, half_life=1)
    agent.learn(ARMS, [9000, 100], trials=[90_000, 10_000], time=0)
    for day, views, rate in zip((30, 30.01), VIEWS, (0.05, 0.1), strict=True):
        agent.learn(ARMS, np.round(views * [rate, rate + 0.02]), trials=views, time=day)
    agent.update(time=30.01)
    assert lift(agent)[0] == pytest.approx(0.02, abs=0.001)
    assert not agent.should_stop()  # the arm that was proved better no longer leads


@pytest.mark.parametrize("later", [30, 1e6])
def test_a_contextual_lift_forgets_the_split_with_the_rewards(later):
    """Each arm is the better on one device. An even split gives way to one that follows that."""
    rng = np.random.default_rng(0)
    rates = np.array([[0.15, 0.05], [0.45, 0.55]])
    agent = pb.Agent(pb.Thompson(worlds.clicks_by_device), ARMS, half_life=1)
    agent.learn(["old"], [0], [0], time=0)
    for time, keenness in ((0, 0.5), (later, 0.9)):
        device = rng.integers(2, size=40_000)
        suits = rng.random(40_000) < keenness
        new = np.where(suits, device, 1 - device)
        rows = pd.DataFrame({"arm": np.take(ARMS, new), "device": device, "time": time})
        rows["chance"] = np.where(suits, keenness, 1 - keenness)
        rows["reward"] = rng.random(40_000) < rates[device, new]
        agent.learn(pb.read_log(rows, context=["device"], propensity="chance", time="time"))
    _, low, high = lift(agent, context=np.array([0, 1]))
    assert -0.04 < low < 0 < high < 0.04


def stubborn(arm, context, num_arms, reward=None):
    prior = dist.Beta(jnp.array([2000.0, 4000.0]), 16_000.0)
    rate = numpyro.sample("rate", prior.expand([2, num_arms]))
    numpyro.sample("reward", dist.Bernoulli(rate[context, arm]), obs=reward)


@pytest.mark.verify
def test_a_contextual_prior_that_the_rewards_refute_gives_way():
    agent = pb.Agent(pb.Thompson(stubborn), ARMS)
    for device, clicks in enumerate((250, 500)):
        agent.learn(ARMS, [clicks] * 2, [device] * 2, trials=2500)
    both = np.array([0, 1])
    assert np.diff(agent.summary(both)["mean"]) > 0.07
    half = 1.96 * np.sqrt((0.1 * 0.9 + 0.2 * 0.8) / 5000)
    assert lift(agent, context=both) == pytest.approx([0, -half, half], abs=0.002)


@pytest.mark.verify(but=["True-3"])
@pytest.mark.parametrize(("propensities", "num_arms"), [(True, 3), (False, 3), (True, 200)])
def test_live_decisions_follow_a_season_through_files_and_stores(propensities, num_arms, tmp_path):
    policy = pb.Thompson(pb.models.bernoulli, floor=0.3)
    options = {"propensities": propensities, "seed": 0}
    alone = pb.Agent(policy, range(num_arms), **options)
    stored = pb.Agent(policy, range(num_arms), store=tmp_path / "a.db", **options)
    for agent in (alone, stored):
        rng = np.random.default_rng(0)
        for day in range(6):
            made = agent.choose_many(count=1024, eligible=None if day else [0, 1], time=day)
            agent.observe_many(
                made["id"], rng.random(1024) < 0.1 * (1 + day) + 0.2 * (made.arm == 1)
            )
        for _ in range(70):
            agent.observe(agent.choose(time=6).id, 1)
    table = alone.summary(baseline=0)
    width = table.lift_high[1] - table.lift_low[1]
    assert abs(table.lift[1] - 0.2) < width < 0.15  # which is about four standard errors
    assert (table.lift_low[2:] < 0).mean() > 0.9
    alone.save(tmp_path / "a.agent")
    with stored, pb.Agent(policy, [], store=tmp_path / "a.db") as joined:
        for other in (stored, joined, pb.Agent.load(tmp_path / "a.agent", policy)):
            assert other.summary(baseline=0).lift[1] == pytest.approx(table.lift[1], abs=0.002)
            pd.testing.assert_frame_equal(other.history(), alone.history())


@pytest.mark.parametrize("source", ["file", "store"])
def test_what_the_release_stored_gets_its_evidence_from_its_log(source, tmp_path):
    if source == "file":
        agent = pb.Agent.load(FIXTURES / "format-2" / "masked.agent", story.PLANNED["masked"])
    else:
        shutil.copy(FIXTURES / "schema-1.db", tmp_path / "a.db")
        agent = pb.Agent(story.POLICIES["counts"], [], store=tmp_path / "a.db", name="story")
    with agent:
        agent.update()
        history = agent.history()
        table = agent.summary({"device": "desk", "size": 1.0}, baseline="red")
        by_arm = history["decisions"].groupby("arm", sort=False).sum()[table.index]
        assert by_arm.tolist() == (table["count"] + table["pending"]).tolist()
        assert np.isfinite(table[LIFT]).all(axis=None)


def test_evidence_that_cannot_be_rebuilt_starts_afresh_and_says_so():
    agent = pb.Agent.load(FIXTURES / "format-2" / "doubts.agent", THOMPSON)
    with pytest.warns(pb.InferenceWarning, match="starts afresh, without 1 occasion"):
        assert not agent.should_stop()


def test_two_experiments_never_assign_alike(monkeypatch, tmp_path):
    def arms(**options):
        with pb.Agent(THOMPSON, [0, 1], **options) as agent:
            return agent.choose_many(count=1024)["arm"]

    named = [arms(seed=1, store=tmp_path / "a.db", name=name) for name in "ab"]
    assert (named[0] == named[1]).mean() == pytest.approx(0.5, abs=0.07)
    assert named[0].equals(arms(seed=1, store=tmp_path / "b.db", name="a"))
    monkeypatch.setattr(settings, "new_seed", NEW_SEED)
    assert (arms() == arms()).mean() == pytest.approx(0.5, abs=0.12)


def test_the_log_knows_the_holdout_and_what_could_have_been_played():
    agent = pb.Agent(THOMPSON, ["weak", "control", "strong"], holdout={"control": 0.25})
    agent.learn(agent.arms, [0, 500, 500], trials=1000)
    made = agent.choose_many(count=4096)
    agent.observe_many(made["id"], np.zeros(4096))
    log = agent.log()
    rows = log.to_frame()
    assert rows["holdout"].mean() == pytest.approx(0.25, abs=0.03)
    assert set(rows["arm"][rows["holdout"]]) == {"control"}
    assert (rows["arm"][~rows["holdout"]] == "control").mean() == pytest.approx(0.5, abs=0.05)
    wanted = [made["propensity"][made["arm"] == arm].max() for arm in ("control", "strong")]
    assert log._chances[0] == pytest.approx([0, *wanted])


def test_the_history_needs_no_log_and_shows_open_decisions():
    agent = pb.Agent(THOMPSON, ARMS, keep_log=False)
    assert agent.history().empty
    rows = []
    for day in pd.date_range("2026-03-01", periods=3, tz="UTC"):
        made = agent.choose_many(count=1024, time=day).assign(period=day, reward=np.nan)
        if day.day < 3:
            made["reward"] = np.arange(1024) % (5 - day.day) == 0
            agent.observe_many(made["id"], made["reward"])
        rows.append(made.astype({"reward": float}))
    wanted = pd.concat(rows).groupby(["period", "arm"])["reward"].agg(["size", "mean"])
    found = agent.history().sort_index()
    assert found["decisions"].tolist() == wanted["size"].tolist()
    assert found["share"].tolist() == (wanted["size"] / 1024).tolist()
    assert found["mean_reward"].tolist() == pytest.approx(wanted["mean"].tolist(), nan_ok=True)
    split, _ = pb.plots.history(agent).axes
    assert (
        split.lines[0].get_ydata().tolist() == found["share"].unstack(fill_value=0)["old"].tolist()
    )


@pytest.mark.verify
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Most decisions have had no reward")
@pytest.mark.parametrize("rewards", ["clicks", "revenue"])
def test_equal_arms_stay_equal_in_every_world(rewards):
    policies = pb.Thompson, pb.TopTwo
    runs = [
        worlds.play(world, policies[seed % 2], rewards, 10 * number + seed)
        for number, world in enumerate(worlds.EQUAL.values())
        for seed in range(8)
    ]
    assert np.mean([stopped is not None for stopped, _, _ in runs]) <= 0.05
    assert np.mean([covered for _, _, covered in runs]) >= 0.9
