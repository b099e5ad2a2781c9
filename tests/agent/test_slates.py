"""Live slates: by position, with rewards that were not seen, as a whole, and by a solver."""

import copy
import functools
import itertools

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import optimize, stats
from slates import PRICES, assortment, by_cell, duel

import ppl_bandits as pb

ARMS = list("abcd")
COINS = pb.Thompson(pb.models.bernoulli, floor=0.2)
CELLS = pb.Thompson(by_cell, floor=0.2)
DUELS = pb.Thompson(duel)
# A greedy fill would put "a" first, which gains 0.1 there and loses 0.6 in the second position.
RATES = np.array([[0.9, 0.8, 0.1], [0.8, 0.2, 0.1], [0.1, 0.1, 0.1], [0.1, 0.2, 0.6]])


def counts_of(agent):
    """Return the wins and the losses that an agent on Beta priors has learnt."""
    agent.update()
    return np.stack(agent._worker.store.snapshot.posterior)


def counted(shape, *rows):
    """Return the same for some rows of an index and a reward."""
    counts = np.zeros((2, *shape))
    for *index, reward in rows:
        counts[(1 - reward, *index)] += 1
    return counts.reshape(2, -1)


def cells_of(slate, rewards):
    each = enumerate(zip(slate.arms, rewards, strict=True))
    return [(ARMS.index(arm), at, reward) for at, (arm, reward) in each if reward is not None]


def taught(agent, trials):
    arm, position = np.indices(RATES.shape).reshape(2, -1)
    wins = np.round(trials * RATES.ravel())
    agent.learn(np.take(ARMS, arm), wins, trials=trials, position=position)
    return agent


def assert_true_propensities(table, draws=1000):
    """Compare how often each arm was in each position with what its rows say."""
    slates = table["id"].nunique()
    cells = table.groupby(["position", "arm"])["propensity"].agg(["size", "mean"])
    chance = cells["mean"]
    error = np.sqrt(chance * (1 - chance) * (1 / slates + 1 / draws))
    assert (abs(cells["size"] / slates - chance) < 4.5 * error + 1 / draws).all()


def test_a_slate_is_the_best_assignment_and_not_a_greedy_fill():
    agent = taught(pb.Agent(pb.Thompson(by_cell), ARMS), 10_000)
    slate = agent.choose_slate(3)
    assert (slate.arms, slate.propensities) == (["b", "a", "d"], [1.0, 1.0, 1.0])


def test_each_positions_propensity_is_that_of_scipy_on_numpys_draws():
    agent = taught(pb.Agent(CELLS, ARMS), 5)
    wins = np.round(5 * RATES)
    draws = np.random.default_rng(0).beta(1 + wins, 6 - wins, (4000, 4, 3))
    best = np.array([optimize.linear_sum_assignment(x.T, maximize=True)[1] for x in draws])
    expected = 0.8 * (best[..., None] == np.arange(4)).mean(0) + 0.2 / 4
    table = agent.choose_many(count=4000, size=3)
    assert list(table) == ["id", "position", "arm", "propensity"]
    assert table["position"].tolist() == [0, 1, 2] * 4000
    own = expected[table["position"], table["arm"].map(ARMS.index)]
    assert abs(table["propensity"] - own).max() < 4 * 0.8 * np.sqrt(0.25 * 2 / 4000)
    assert_true_propensities(table, 4000)


def test_an_arms_weights_are_drawn_once_for_all_its_positions():
    def sloped(arm, position, num_arms, reward=None):
        weights = numpyro.sample("weights", dist.Normal(0.0, 1.0).expand([num_arms, 2]))
        mean = weights[arm, 0] + weights[arm, 1] * (position - 1.0)
        numpyro.sample("reward", dist.Normal(mean, 1.0), obs=reward)

    agent = pb.Agent(pb.Thompson(sloped), ARMS, propensities=False)
    agent.learn(["a"], [1.0], weight=4.0, position=0)
    row = np.array([1.0, -1.0])
    covariance = np.linalg.inv(np.eye(2) + 4 * np.outer(row, row))
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(8000, 4, 2))
    draws[:, 0] = rng.multivariate_normal(4 * covariance @ row, covariance, 8000)
    values = draws @ [[1, 1, 1], [-1, 0, 1]]
    best = np.array([optimize.linear_sum_assignment(x.T, maximize=True)[1] for x in values])
    played = agent.choose_many(count=8000, size=3)["arm"].map(ARMS.index).to_numpy().reshape(-1, 3)
    counts = [(x[..., None] == np.arange(4)).sum(0) for x in (best, played)]
    for position in np.swapaxes(counts, 0, 1):
        assert stats.chi2_contingency(position).pvalue > 1e-3


def test_a_holdouts_arm_comes_first_and_propensities_count_it():
    agent = taught(pb.Agent(CELLS, ARMS, holdout={"c": 0.3, "d": 0.1}), 5)
    table = agent.choose_many(count=4000, size=3)
    assert (table.groupby("id")["arm"].nunique() == 3).all()
    assert_true_propensities(table, 4000)
    agent.observe_many(table["id"], np.zeros(len(table)))
    log = agent.log().to_frame()
    pd.testing.assert_frame_equal(log[list(table)], table)
    first = log.query("holdout and position == 0")["arm"].value_counts()
    assert set(first.index) == {"c", "d"}
    assert stats.chisquare([*first, 4000 - first.sum()], [1200, 400, 2400]).pvalue > 1e-3


@pytest.mark.parametrize("kept", ["memory", "file", "store"])
def test_a_position_that_was_not_seen_teaches_nothing_and_is_not_counted(kept, tmp_path):
    store = tmp_path / "agent.db" if kept == "store" else None
    agent = pb.Agent(CELLS, ARMS, store=store)
    seen = []
    for rewards in ([0, 1, None], [None, None, None], [None, 0, 1], [1, None, None]):
        slate = agent.choose_slate(3)
        agent.observe(slate.id, rewards)
        agent.observe(slate.id, rewards)
        seen += cells_of(slate, rewards)
    with pytest.raises(ValueError, match=r"already has the reward \[1.0, None, None\]"):
        agent.observe(slate.id, [1, 0, None])
    if kept == "file":
        agent.save(tmp_path / "agent.zip")
        agent = pb.Agent.load(tmp_path / "agent.zip", CELLS)
    if kept == "store":
        agent = pb.Agent(CELLS, ARMS, store=store)
    assert (counts_of(agent) == counted((4, 3), *seen)).all()
    log = agent.log().to_frame()
    assert (
        list(zip(log["arm"].map(ARMS.index), log["position"], log["reward"], strict=True)) == seen
    )
    summary = agent.summary()
    assert summary["count"].tolist() == np.bincount([x[0] for x in seen], minlength=4).tolist()
    assert not summary["pending"].any()
    assert agent.history()["decisions"].sum() == len(seen)


@pytest.mark.parametrize("stored", [False, True])
def test_unseen_rows_are_not_counted_while_they_wait_to_be_learnt(stored, tmp_path):
    agent = pb.Agent(CELLS, ARMS, refit_every=100, store=tmp_path / "a.db" if stored else None)
    agent.observe(agent.choose_slate(3).id, [1, None, None])
    assert agent.summary()["count"].sum() == agent.history()["decisions"].sum() == 1


@pytest.mark.parametrize(
    "form",
    [
        lambda arms: (0, None, 1),
        lambda arms: np.array([0, None, 1]),
        lambda arms: {arms[2]: 1, arms[1]: None, arms[0]: 0},
        lambda arms: pd.Series([1, None, 0], arms[::-1], dtype="Int64"),
    ],
)
def test_none_may_come_in_any_container(form):
    agent = pb.Agent(CELLS, ARMS)
    slate = agent.choose_slate(3)
    agent.observe(slate.id, form(slate.arms))
    assert (counts_of(agent) == counted((4, 3), *cells_of(slate, [0, None, 1]))).all()


@pytest.mark.parametrize(
    "rewards", [[0, 1, np.nan], [0, 1, -np.inf], [0, None], [2, 1, None], None]
)
def test_a_wrong_reward_of_a_slate_changes_nothing(rewards):
    agent = pb.Agent(CELLS, ARMS)
    slate = agent.choose_slate(3)
    with pytest.raises(ValueError, match="reward"):
        agent.observe(slate.id, rewards)
    assert agent.summary()["pending"].sum() == 3


def test_a_window_gives_no_default_to_what_was_not_seen_and_an_addition_may_see_it():
    agent = pb.Agent(CELLS, ARMS, window=10)
    added, silent = (agent.choose_slate(3, time=0) for _ in range(2))
    agent.observe(added.id, [1, None, None], time=1, add=True)
    agent.observe(added.id, [None, 0, None], time=2, add=True)
    agent.update(time=20)
    expected = counted((4, 3), *cells_of(added, [1, 0, None]), *cells_of(silent, [0, 0, 0]))
    assert (counts_of(agent) == expected).all()


def test_late_rewards_may_hold_none_and_leave_the_defaults():
    agent = pb.Agent(CELLS, ARMS, window=10)
    slate = agent.choose_slate(3, time=0)
    with pytest.raises(ValueError, match=r"got the reward \[2.0\]"):
        agent.observe(slate.id, [None, 2, None], time=20)
    agent.observe(slate.id, [None, 1, None], time=20)
    assert (counts_of(agent) == counted((4, 3), *cells_of(slate, [0, 0, 0]))).all()


def test_positions_that_are_never_seen_do_not_look_like_successes():
    agent = pb.Agent(CELLS, ARMS)
    ids = agent.choose_many(count=4000, size=3)["id"].unique()[::4]
    agent.observe_many(ids, [[number % 2, None, None] for number in range(len(ids))])
    assert agent.health.ok


@pytest.mark.parametrize("by_id", [False, True])
def test_a_solvers_slates_take_lists_even_if_each_has_one_arm(by_id):
    agent = pb.Agent(COINS, ARMS)
    ids = [agent.choose_slate(solve=lambda values, arm=arm: [arm]).id for arm in range(3)]
    rewards = [[1], [None], [0]]
    agent.observe_many(ids, dict(zip(ids, rewards, strict=True)) if by_id else rewards)
    assert (counts_of(agent) == counted((4,), (0, 1), (2, 0))).all()


@pytest.mark.parametrize("form", ["rows", "column", "slates", "by id"])
def test_the_rewards_of_a_batch_come_by_position_or_by_slate(form):
    agent = pb.Agent(CELLS, ARMS)
    table = agent.choose_many(ids=pd.Series(["x", "y"], [7, 5]), size=3)
    assert table.index.tolist() == [7, 7, 7, 5, 5, 5]
    table["click"] = pd.array([0, 1, None, None, 0, 0], "Int64")
    with pytest.raises(ValueError, match="Sort them by id and position"):
        agent.observe_many(["x", "y"] * 3, [0] * 6)
    agent.observe_many(
        *{
            "rows": (table["id"], [0, 1, None, None, 0, 0]),
            "column": (table["id"], table["click"]),
            "slates": (["x", "y"], [[0, 1, None], [None, 0, 0]]),
            "by id": (["x", "y"], {"y": [None, 0, 0], "x": [0, 1, None]}),
        }[form]
    )
    seen = table.dropna()
    rows = zip(seen["arm"].map(ARMS.index), seen["position"], seen["click"], strict=True)
    assert (counts_of(agent) == counted((4, 3), *rows)).all()


def test_rows_that_were_sorted_within_their_slates_are_refused():
    agent = pb.Agent(CELLS, ARMS)
    table = agent.choose_many(count=2, size=3).assign(click=[1, 0, 0, 0, 1, 0])
    wrong = table.sort_values(["id", "click"])
    with pytest.raises(ValueError, match="labels out of order"):
        agent.observe_many(wrong["id"], wrong["click"])
    right = table.sort_values(["id", "position"], ascending=[False, True])
    agent.observe_many(right["id"], right["click"])
    assert agent.log().to_frame()["reward"].tolist() == table["click"].tolist()


def test_positions_survive_a_switch_a_log_and_a_file(tmp_path):
    blind = pb.Agent(COINS, ARMS)
    slate = blind.choose_slate(3)
    blind.observe(slate.id, [0, None, 1])
    pupil = pb.Agent(CELLS, ARMS)
    pupil.learn(blind.log())
    blind.learn(["a", "b"], [1, 0], position=2, id="past")
    with pytest.raises(ValueError, match="different data"):
        blind.learn(["a", "b"], [1, 0], position=1, id="past")
    blind.save(tmp_path / "agent.zip")
    switched = pb.Agent.load(tmp_path / "agent.zip", COINS)
    switched.switch(CELLS)
    rows = cells_of(slate, [0, None, 1])
    assert (counts_of(pupil) == counted((4, 3), *rows)).all()
    assert (counts_of(switched) == counted((4, 3), *rows, (0, 2, 1), (1, 2, 0))).all()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda agent: agent.choose_slate(4), "largest position"),
        (lambda agent: agent.choose_slate(solve=lambda values: range(4)), "uses position 3"),
        (lambda agent: agent.learn(["a"], [1], position=3), "largest position"),
        (lambda agent: agent.learn(["a"], [1], position=-1), "from 0"),
        (lambda agent: agent.learn(["a"], [1], position=[0, 1]), "each of the 1 rows"),
        (lambda agent: agent.choose_slate(2, worth=lambda values, rows: values.sum()), "worth"),
        (lambda agent: agent.choose_slate(), "size"),
    ],
)
def test_a_position_that_the_model_lacks_is_refused(call, cause):
    agent = pb.Agent(CELLS, ARMS)
    with pytest.raises(ValueError, match=cause):
        call(agent)
    assert not agent.summary()[["count", "pending"]].any(axis=None)


def test_a_models_own_option_called_position_stays_its_own():
    def model(arm, num_arms, reward=None, position=5):
        pb.models.bernoulli(arm, num_arms, reward, alpha=position)

    for function, mean in ((model, 5 / 6), (functools.partial(model, position=9), 0.9)):
        assert pb.Agent(pb.Thompson(function), ARMS).summary()["mean"].mean() == pytest.approx(
            mean, abs=0.005
        )


def exact_skills(pairs, margins):
    design = np.eye(4)[pairs[:, 0]] - np.eye(4)[pairs[:, 1]]
    return np.linalg.solve(np.eye(4) + design.T @ design, design.T @ margins)


def test_one_reward_for_a_whole_slate_is_learnt_once_by_every_route(tmp_path):
    agent = pb.Agent(DUELS, ARMS, store=tmp_path / "duels.db")
    margins = np.random.default_rng(0).normal(size=8)
    for margin in margins[:4]:
        agent.observe(agent.choose_slate(2).id, margin)
    table = agent.choose_many(count=4, size=2)
    agent.observe_many(table["id"][:4], margins[4:6].repeat(2))
    agent.observe_many(table["id"][4::2], margins[6:])
    log = agent.log().to_frame()
    assert log["reward"].tolist() == margins.repeat(2).tolist()
    names = log["arm"].to_numpy().reshape(-1, 2)
    expected = exact_skills(log["arm"].map(ARMS.index).to_numpy().reshape(-1, 2), margins)

    from_log, from_lists = (pb.Agent(DUELS, ARMS) for _ in range(2))
    from_log.learn(agent.log())
    from_lists.learn(names.tolist(), margins)
    agent.save(tmp_path / "duels.zip")
    loaded = pb.Agent.load(tmp_path / "duels.zip", DUELS)
    loaded.switch(pb.Thompson(duel))
    joined = pb.Agent(DUELS, ARMS, store=tmp_path / "duels.db")
    posteriors = [x.posterior for x in (agent, from_log, from_lists, loaded, joined)]
    posteriors.append(pb.fit(duel, log=agent.log()))
    posteriors.append(pb.fit(duel, slate=pd.DataFrame(names), reward=margins, arms=ARMS))
    for posterior in posteriors:
        np.testing.assert_allclose(posterior.moments()[0]["skill"], expected, atol=1e-9)

    # An arm's value is the mean of its slates with each of the others.
    summary = agent.summary()
    mean = expected + (expected.sum() - expected) / 3
    np.testing.assert_allclose(summary["mean"], mean, atol=4 * np.sqrt(2 / 10_000))
    assert summary["count"].sum() == 16
    assert agent.probabilities().sum() == pytest.approx(2)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda agent, id: agent.choose(), "whole slates of 2"),
        (lambda agent, id: agent.choose_slate(3), "whole slates of 2"),
        (lambda agent, id: agent.choose_slate(solve=lambda values: [0]), "needs 2"),
        (lambda agent, id: agent.observe(id, [0.0, 1.0]), "one reward for a whole slate"),
        (lambda agent, id: agent.learn(["a", "b"], [0.0, 1.0]), "each row's arms"),
        (lambda agent, id: agent.learn(["a", "b"], [0.0, 1.0], position=[0, 1]), "one reward"),
        (lambda agent, id: agent.posterior.predict(slate=[["a", "b"]], arm=["c"]), "leave arm out"),
        (lambda agent, id: agent.should_stop(), "belong to whole slates"),
        (lambda agent, id: agent.switch(COINS), "takes single arms"),
    ],
)
def test_a_slate_model_refuses_what_is_not_one_of_its_slates(call, cause):
    agent = pb.Agent(DUELS, ARMS)
    with pytest.raises(ValueError, match="Use choose_slate"):
        agent.choose()
    slate = agent.choose_slate(2)
    with pytest.raises(ValueError, match=cause):
        call(agent, slate.id)
    assert "1 decisions, 1 pending" in repr(agent)


def test_few_eligible_arms_have_all_their_slates_valued():
    def needle(slate, num_arms, reward=None):
        """No single change leads from most slates towards the best."""
        level = numpyro.sample("level", dist.Normal(0.0, 1.0))
        mean = level + (slate == np.arange(3)).all(-1)
        numpyro.sample("reward", dist.Normal(mean, 1.0), obs=reward)

    agent = pb.Agent(pb.Thompson(needle), range(20), propensities=False)
    with pytest.raises(ValueError, match="as many eligible arms"):
        agent.choose_slate(10**12)  # which no memory could hold
    assert all(agent.choose_slate(3, eligible=range(10)).arms == [0, 1, 2] for _ in range(5))


def test_a_slate_model_needs_no_place_for_an_arm_that_meets_itself():
    def pairs(slate, num_arms, reward=None):
        count = num_arms * (num_arms - 1) // 2
        rate = numpyro.sample("rate", dist.Beta(1.0, 1.0).expand([count]))
        pair = slate.max(-1) * (slate.max(-1) - 1) // 2 + slate.min(-1)
        numpyro.sample("reward", dist.Bernoulli(rate[pair]), obs=reward)

    agent = pb.Agent(pb.Thompson(pairs), ARMS, propensities=False)
    agent.learn([["d", "c"]], [10**6], trials=10**6)
    agent.add_arm("e")
    assert set(agent.choose_slate(2).arms) == {"c", "d"}


def test_an_arm_is_refused_if_it_would_give_the_members_of_slates_other_latents():
    def mirrored(slate, num_arms, reward=None):
        duel(num_arms - 1 - slate, num_arms, reward)

    agent = pb.Agent(pb.Thompson(mirrored), ARMS)
    agent.learn([["a", "b"]], [3.0])
    with pytest.raises(ValueError, match="gives the old arms other latents"):
        agent.add_arm("e")


def test_a_solver_gets_one_draw_in_the_order_of_the_eligible_arms():
    agent = pb.Agent(pb.Thompson(pb.models.bernoulli), ARMS)
    agent.learn(ARMS, [1e7, 2e7, 3e7, 4e7], trials=1e8)
    given = []
    slate = agent.choose_slate(eligible=["d", "a", "c"], solve=lambda x: given.append(x) or [2, 0])
    assert (slate.arms, slate.propensities) == (["c", "d"], None)
    (values,) = given
    assert type(values) is np.ndarray
    np.testing.assert_allclose(values, [0.4, 0.1, 0.3], atol=3e-4)


def above_a_half(values):
    return np.flatnonzero(values > 0.5)


@pytest.mark.parametrize("stored", [False, True])
def test_a_solvers_slates_of_any_length_are_learnt_and_logged(stored, tmp_path):
    agent = pb.Agent(COINS, ARMS, propensities=400, store=tmp_path / "a.db" if stored else None)
    slates = [agent.choose_slate(solve=above_a_half) for _ in range(60)]
    assert {len(slate.arms) for slate in slates} >= {0, 1, 2, 3}
    # Each arm is in with the chance 1/2, so its position is binomial in the arms before it.
    for slate in slates:
        places = [ARMS.index(arm) for arm in slate.arms]
        expected = stats.binom.pmf(range(len(places)), places, 0.5) / 2
        np.testing.assert_allclose(slate.propensities, expected, atol=4.5 * np.sqrt(0.25 / 400))
    with pytest.raises(ValueError, match=r"played 0 arm"):
        agent.observe(next(slate.id for slate in slates if not slate.arms), [1])
    agent.observe_many([slate.id for slate in slates], [[1] * len(x.arms) for x in slates])
    played = [arm for slate in slates for arm in slate.arms]
    agent.save(tmp_path / "agent.zip")
    loaded = pb.Agent.load(tmp_path / "agent.zip", COINS)
    loaded.switch(COINS)
    assert loaded.log().to_frame()["arm"].tolist() == played
    assert (counts_of(loaded) == counted((4,), *[(ARMS.index(arm), 1) for arm in played])).all()
    assert loaded.choose_slate(solve=lambda values: [0]).propensities == [1.0]


@pytest.mark.parametrize("solve", [lambda values: 1 / 0, lambda values: [4], "dijkstra"])
def test_a_solver_that_fails_changes_nothing(solve):
    agent = pb.Agent(COINS, ARMS)
    twin = copy.deepcopy(agent)
    with pytest.raises(ValueError, match="solve"):
        agent.choose_slate(solve=solve, id="visit")
    both = [x.choose_slate(solve=np.argsort, id="visit") for x in (agent, twin)]
    assert both[0] == both[1]


def test_a_solvers_first_answer_sizes_a_slate_model():
    agent = pb.Agent(DUELS, ARMS)
    slate = agent.choose_slate(solve=lambda values: np.argsort(-values)[:2])
    agent.observe(slate.id, 3.0)
    expected = exact_skills(np.array([[ARMS.index(arm) for arm in slate.arms]]), [3.0])
    np.testing.assert_allclose(agent.posterior.moments()[0]["skill"], expected, atol=1e-9)


@pytest.mark.verify
@pytest.mark.slow
def test_position_based_finds_the_true_order_where_the_pooled_rates_mislead():
    """The best arm is mostly shown where it is seen a third as often."""
    rates = np.array([0.3, 0.24, 0.18])
    seen = np.array([1, 1 / 3])
    views = np.array([[300, 2700], [1500, 1500], [2700, 300]])
    arm, position = np.indices(views.shape).reshape(2, -1)
    found = 0
    for seed in range(100):
        clicks = np.random.default_rng(seed).binomial(views, np.outer(rates, seen))
        assert (clicks.sum(1) / views.sum(1)).argmax() != 0
        agent = pb.Agent(pb.Thompson(pb.models.position_based), range(3), seed)
        agent.learn(arm, clicks.ravel(), trials=views.ravel(), position=position)
        found += (np.diff(agent.posterior.sample(1000)["rate"].mean(0)) < 0).all()
    assert found >= 95


@pytest.mark.verify
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_an_assortment_of_3_from_10_is_learnt(seed):
    rng = np.random.default_rng(seed)
    weight = np.exp(rng.normal(np.linspace(-2, 1, 10), 0.7))

    def revenue(slates):
        return (weight * PRICES)[slates].sum(-1) / (1 + weight[slates].sum(-1))

    every = revenue(np.array(list(itertools.combinations(range(10), 3))))
    agent = pb.Agent(pb.Thompson(assortment), range(10), propensities=False)
    slates = []
    for _ in range(3000):
        slate = agent.choose_slate(3)
        chances = np.append(1, weight[slate.arms])
        agent.observe(slate.id, rng.choice(4, p=chances / chances.sum()))
        slates.append(slate.arms)
    regret = (every.max() - revenue(np.array(slates[-500:]))).mean()
    assert regret < 0.1 * (every.max() - every.mean())
