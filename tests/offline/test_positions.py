"""Off-policy estimates and replays on logs of slates."""

import copy
import itertools
import json

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import ppl_bandits as pb

NAMES = np.array(list("abcd"))
MEANS = np.array([[0.8, 0.6, 0.4, 0.2], [0.7, 0.1, 0.3, 0.2]])
"""By position and arm. Arm a is the best alone, but the best slate of two is b, a."""
PLAN = np.array([[0.1, 0.6, 0.2, 0.1], [0.5, 0.0, 0.25, 0.25]])
SHOWN = 1200


def uniform_slates(count=SHOWN, seed=0, size=2):
    rng = np.random.default_rng(seed)
    arm = rng.random((count, 4)).argsort()[:, :size].ravel()
    position = np.tile(np.arange(size), count)
    reward = rng.random(len(arm)) < MEANS[position % 2, arm]
    columns = {"request": np.arange(count).repeat(size), "slot": position + 1}
    return pd.DataFrame(columns | {"arm": NAMES[arm], "reward": reward * 1.0})


def read(table, **options):
    return pb.read_log(table, **{"propensity": 0.25, "position": "slot"} | options)


def direct(table, chances, expected=0 * MEANS):
    """The doubly robust estimate, which with no predictions is inverse propensity scoring."""
    at = table["slot"].to_numpy() - 1, NAMES.searchsorted(table["arm"])
    corrections = 4 * chances[at] * (table["reward"] - expected[at])
    return ((chances * expected).sum(1)[at[0]] + corrections).mean()


def by_cell(arm, position, num_arms, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1.0, 1.0).expand([2, num_arms]))
    numpyro.sample("reward", dist.Bernoulli(rate[position, arm]), obs=reward)


def knowing_agent():
    agent = pb.Agent(pb.Thompson(by_cell), list(NAMES), propensities=False)
    agent.learn(np.tile(NAMES, 2), MEANS.ravel() * 1e5, trials=1e5, position=np.arange(8) // 4)
    return agent


@pytest.mark.filterwarnings("ignore:Overlap is poor")  # as it is under Thompson sampling
def test_a_position_aware_estimate_on_the_open_bandit_sample_equals_a_direct_one(real_data):
    folder = real_data / "obd"
    for name in ("random", "bts"):
        table = pd.read_csv(folder / f"{name}.csv.gz")
        path = folder / f"{name}.csv.gz"
        log = pb.read_log(path, "item_id", "click", "propensity_score", position="position")
        rng = np.random.default_rng(0)
        action_dist = rng.dirichlet(np.ones(80), (len(table), 3)).swapaxes(1, 2)
        rates = table.groupby(["item_id", "position"])["click"].mean().unstack().fillna(0)
        row = np.arange(len(table))
        position = table["position"].to_numpy() - 1
        chances = action_dist[row, :, position]
        expected = rates.to_numpy().T[position]
        weight = chances[row, table["item_id"]] / table["propensity_score"]
        dm = (chances * expected).sum(1).mean()
        residual = table["click"] - expected[row, table["item_id"]]
        ips = (weight * table["click"]).mean()
        found = pb.evaluate(action_dist, log, rates)
        wanted = [ips, ips / weight.mean(), dm, dm + (weight * residual).mean()]
        np.testing.assert_allclose(found["value"], wanted, 1e-12)


def test_a_fixed_slate_on_the_open_bandit_sample_equals_the_reference(real_data):
    folder = real_data / "obd"
    cases = json.loads((folder / "reference.json").read_text())["replay"]
    (case,) = (x for x in cases if x["target"] == "by_position")
    log = pb.read_log(folder / "random.csv.gz", "item_id", "click", 1 / 80, position="position")
    with pytest.warns(pb.InferenceWarning, match="effective sample size of 131"):
        found = pb.evaluate([49, 50, 51], log)
    np.testing.assert_allclose(found["value"], [case["ipw"], case["replay"]], 1e-12)


FRAME = pd.DataFrame(PLAN, columns=NAMES)
FORMS = {
    "array": lambda x: x.to_numpy(),
    "lists by arm": lambda x: x.to_dict("list"),
    "dicts by position": lambda x: x.to_dict("index"),
    "from 1, upside down": lambda x: x.set_axis([1, 2]).iloc[::-1, ::-1],
    "a column a position": lambda x: x.T,
    "stacked": lambda x: x.stack(),
    "action_dist": lambda x: np.tile(x.to_numpy().T, (2 * SHOWN, 1, 1)),
    "one action_dist": lambda x: x.to_numpy().T[None],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_tables_by_position_are_read_in_every_form(form):
    table = uniform_slates()
    found = pb.evaluate(form(FRAME), read(table), form(pd.DataFrame(MEANS, columns=NAMES)))
    wanted = direct(table, PLAN), (PLAN * MEANS).sum(1).mean(), direct(table, PLAN, MEANS)
    np.testing.assert_allclose(found["value"].drop("snips"), wanted, 1e-12)


@pytest.mark.parametrize(
    ("target", "arms"),
    [(["b", "a"], [1, 0]), (("c", "b"), [2, 1]), ({2: "a", 1: "d"}, [3, 0]), ("b", [1, 1])],
)
def test_a_target_may_name_the_arm_of_each_position(target, arms):
    table = uniform_slates()
    found = pb.evaluate(target, read(table), MEANS)["value"]
    assert found["ips"] == pytest.approx(direct(table, np.eye(4)[arms]))
    assert found["dm"] == pytest.approx(MEANS[[0, 1], arms].mean())


def test_an_agent_is_judged_by_the_slate_of_each_size_that_it_would_choose():
    table = uniform_slates()
    alone = table["request"] % 3 == 0
    table = table[~alone | (table["slot"] == 1)]
    alone = alone[table.index]
    played = np.where(alone | (table["slot"] == 2), "a", "b")
    found = pb.evaluate(knowing_agent(), read(table), by_cell)["value"]
    assert found["ips"] == pytest.approx((4 * table["reward"] * (table["arm"] == played)).mean())
    truth = MEANS[table["slot"] - 1, NAMES.searchsorted(played)].mean()
    # The three rates behind it have 200 to 300 rows each.
    assert found["dm"] == pytest.approx(truth, abs=4 * (0.25 / 500) ** 0.5)
    assert found["dm"] > (MEANS.mean(0)[NAMES.searchsorted(played)].mean() + truth) / 2


def test_an_agent_is_refused_on_slates_that_it_has_learnt():
    agent = pb.Agent(pb.Thompson(by_cell), list(NAMES), propensities=False)
    table = uniform_slates(2 * SHOWN)
    early = table["request"] < SHOWN
    agent.learn(read(table[early]))
    with pytest.raises(ValueError, match=r"through learn\(\)"):
        pb.evaluate(agent, read(table[early].sample(frac=1, random_state=0), slate="request"))
    assert pb.evaluate(agent, read(table[~early]))["value"]["snips"] > MEANS.mean()


def moody_slates(seed):
    """Slates of four, which most visitors do not look at."""
    table = uniform_slates(300, seed, size=4)
    looks = np.random.default_rng([seed, 1]).random(300) < 0.3
    return table.assign(reward=(table["reward"] + table["arm"].ne("d")) * looks.repeat(4))


def test_intervals_allow_for_the_rows_of_a_slate_varying_together():
    truth = 0.3 * (MEANS.mean() + 0.75)
    covered = []
    for seed in range(100):
        table = moody_slates(seed)
        found = (pb.evaluate([0.25] * 4, read(table, position=x)) for x in ("slot", None))
        covered.append([x["low"]["ips"] < truth < x["high"]["ips"] for x in found])
    together, apart = np.sum(covered, 0)
    assert apart < stats.binom.ppf(0.001, 100, 0.95) <= together


@pytest.mark.parametrize("order", ["by slate", "melted", "shuffled", "by time"])
def test_an_interval_is_that_of_the_slates_means_in_any_order_of_rows(order):
    table = moody_slates(0)
    error = table.groupby("request")["reward"].mean().sem()
    shuffled = table.sample(frac=1, random_state=0)
    log = {
        "by slate": lambda: read(table),
        "melted": lambda: read(table.sort_values("slot", kind="stable")),
        "shuffled": lambda: read(shuffled, slate="request"),
        "by time": lambda: read(shuffled, time="request"),
    }[order]()
    found = pb.evaluate([0.25] * 4, log).loc["ips"]
    assert found["high"] - found["low"] == pytest.approx(2 * 1.96 * error, rel=0.06)


def cascade(table):
    return table[(table["slot"] == 1) | (table["reward"].shift() == 0)]


def one_reward(table):
    return table.assign(reward=table.groupby("request")["reward"].transform("max"))


def duel(slate, num_arms, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1.0, 1.0).expand([num_arms, num_arms]))
    numpyro.sample("reward", dist.Bernoulli(rate[slate[:, 0], slate[:, 1]]), obs=reward)


def rotated(table):
    arm = (table["request"] + table["slot"]) % 4
    return table.assign(arm=NAMES[arm])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: pb.evaluate("a", read(cascade(t))), "as in a cascade"),
        (lambda t: pb.replay(pb.UCB(), read(cascade(t))), "as in a cascade"),
        (lambda t: pb.evaluate("a", read(one_reward(t))), "one reward for each whole slate"),
        (lambda t: pb.replay(pb.Thompson(by_cell), read(one_reward(t))), "argument `slate`"),
        (lambda t: pb.replay(pb.Thompson(duel), read(t)), "one reward for a whole slate"),
        (lambda t: pb.replay(pb.Uniform(), read(rotated(one_reward(t)))), "not drawn uniformly"),
        (lambda t: pb.evaluate("a", read(t), duel), "values whole slates"),
        (lambda t: pb.evaluate(PLAN.T / PLAN.sum(0)[:, None], read(t)), r"by position \(2, 4\)"),
        (lambda t: pb.evaluate(PLAN * [[1], [2]], read(t)), "position 1 adds up to 2"),
        (lambda t: pb.evaluate(FRAME.set_axis([3, 4]), read(t)), "from 0 or from 1"),
        (lambda t: pb.replay(pb.UCB(), read(t.assign(slot=t["slot"] * 3))), "cannot fill"),
        (
            lambda t: pb.replay(pb.UCB(), read(t.assign(arm=NAMES[t.index % 4]))),
            "not uniformly randomised.*positions",
        ),
    ],
)
def test_what_would_be_biased_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(uniform_slates())


def test_rows_that_are_missing_by_chance_or_below_the_first_do_no_harm():
    table = uniform_slates().assign(slate_size=2)
    scrolled = table[(table["slot"] == 1) | (table["request"] % 2 == 0)]
    first = cascade(table).query("slot == 1")
    for part in (scrolled, first):
        assert pb.evaluate(PLAN, read(part))["value"]["ips"] == pytest.approx(direct(part, PLAN))


def served(policy, answer, count=150, **options):
    agent = pb.Agent(policy, list(NAMES), **options.pop("settings", {}))
    rng = np.random.default_rng(0)
    for _ in range(count):
        slate = agent.choose_slate(**options)
        agent.observe(slate.id, answer((rng.random(len(slate.arms)) < 0.4).tolist()))
    return agent


def test_an_agents_log_remembers_its_cascades_through_a_file(tmp_path):
    agent = served(pb.Uniform(), lambda x: [x[0], None if x[0] else x[1]], size=2)
    agent.log().to_frame().sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv")
    for log in (agent.log(), pb.read_log(tmp_path / "log.csv", propensity="propensity")):
        with pytest.raises(ValueError, match="as in a cascade"):
            pb.evaluate("a", log)


@pytest.mark.verify
def test_a_solvers_log_is_refused_without_propensities_or_with_sizes_of_its_own():
    policy = pb.Thompson(pb.models.bernoulli)
    for settings, message in [({}, "is a number"), ({"propensities": 20}, "chose the size")]:
        agent = served(policy, list, 40, solve=lambda x: np.flatnonzero(x > 0.4), settings=settings)
        with pytest.raises(ValueError, match=message):
            pb.evaluate("a", agent.log())


@pytest.mark.verify
def test_a_thompson_agents_log_of_slates_recovers_a_known_value():
    agent = pb.Agent(pb.Thompson(by_cell, floor=0.5), list(NAMES))
    rng = np.random.default_rng(0)
    for _ in range(20):
        made = agent.choose_many(count=128, size=2)
        mean = MEANS[made["position"], NAMES.searchsorted(made["arm"])]
        agent.observe_many(made["id"], rng.random(256) < mean)
    for target, value in [(PLAN, (PLAN * MEANS).sum(1).mean()), (knowing_agent(), 0.65)]:
        found = pb.evaluate(target, agent.log(), by_cell)
        error = (found["high"] - found["value"])["ips"] / 1.96
        assert (found["value"] - value).abs().max() < 4 * error
    with pytest.raises(ValueError, match="its own decisions"):
        pb.evaluate(copy.deepcopy(agent), agent.log())


class Fixed(pb.Policy):
    """Plays the slate that is best under the true means."""

    def choose(self, state, offer, step, key):
        def value(rows):
            if rows.slate is not None:
                return jnp.asarray(MEANS)[np.arange(2), rows.slate].sum(1)
            return jnp.asarray(MEANS)[0 if rows.position is None else rows.position, rows.arm]

        return offer.maximise(value, key)


def test_a_replayed_row_matches_if_the_slate_has_its_arm_in_its_position():
    table = uniform_slates()
    table = table[(table["request"] % 3 > 0) | (table["slot"] == 1)]
    alone = table["request"] % 3 == 0
    matched = table[table["arm"] == np.where(alone | (table["slot"] == 2), "a", "b")]
    log = read(table.sample(frac=1, random_state=0), slate="request")
    (run,) = pb.replay(Fixed(), log, update_every=7).runs.itertuples()
    assert (run.events, run.reward) == (len(matched), pytest.approx(matched["reward"].mean()))
    residuals = (matched["reward"] - run.reward).groupby(matched["request"]).sum()
    assert run.error == pytest.approx(residuals.sem() * len(residuals) / len(matched))


def test_a_replayed_model_is_told_the_position():
    row = pb.replay(pb.Thompson(by_cell), read(uniform_slates(6000))).summary().iloc[0]
    without_positions = MEANS[[0, 1], [0, 1]].mean(), MEANS[[0, 1], [0, 2]].mean()
    assert max(without_positions) + 0.03 < row["low"]
    assert row["low"] < 0.65


def test_a_whole_slate_matches_only_as_a_whole():
    table = one_reward(uniform_slates(2 * SHOWN))
    slates = table.groupby("request").agg({"arm": "sum", "reward": "first"})
    matched = slates["reward"][slates["arm"] == "ba"]
    (run,) = pb.replay(Fixed(), read(table)).runs.itertuples()
    assert (run.events, run.reward) == (len(matched), pytest.approx(matched.mean()))


@pytest.mark.verify
def test_a_replayed_model_of_whole_slates_learns_the_best():
    found = pb.replay(pb.Thompson(duel), read(one_reward(uniform_slates(24_000)))).summary()
    pairs = np.array(list(itertools.permutations(range(4), 2)))
    values = 1 - (1 - MEANS[[0, 1], pairs]).prod(1)
    assert found["events"].item() == pytest.approx(2000, abs=4 * 2000**0.5)
    assert (values.mean() + values.max()) / 2 < found["low"].item() < values.max()
