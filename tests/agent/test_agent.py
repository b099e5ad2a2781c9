import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import story
from checks import follows
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ppl_bandits as pb

THOMPSON = pb.Thompson(pb.models.bernoulli)


def coins(**options):
    return pb.Agent(THOMPSON, ["a", "b"], **options)


@pytest.mark.verify
def test_propensities_are_the_chances_that_were_used():
    agent = coins()
    agent.learn(["a"], [1])
    made = agent.choose_many(count=2000)
    shared = made.drop_duplicates(["arm", "propensity"]).sort_values("arm")["propensity"]
    assert shared.sum() == pytest.approx(1)
    assert shared.tolist() == pytest.approx([2 / 3, 1 / 3], abs=4 * (2 / 9 / 2000) ** 0.5)
    assert stats.binomtest((made["arm"] == "a").sum(), 2000, 2 / 3).pvalue > 1e-4
    assert agent.probabilities().tolist() == pytest.approx([2 / 3, 1 / 3], abs=0.02)
    table = agent.summary()
    assert table["prob_best"].tolist() == pytest.approx([2 / 3, 1 / 3], abs=0.02)
    assert table["expected_loss"].tolist() == pytest.approx([1 / 12, 1 / 4], abs=0.01)
    assert table["pending"].sum() == 2000
    assert agent.should_stop(expected_loss=0.1)
    assert not agent.should_stop()


def test_a_batch_makes_the_choices_of_single_calls(monkeypatch):
    # NumPy has random streams of its own, so this holds only where compiled code makes both.
    monkeypatch.setattr("ppl_bandits.agent.state.program.Program.independent_arms", None)
    one, many = (coins(propensities=False, seed=0) for _ in range(2))
    assert [one.choose().arm for _ in range(16)] == many.choose_many(count=16)["arm"].tolist()


@given(st.permutations(range(8)), st.lists(st.integers(0, 1), min_size=8, max_size=8))
def test_rewards_in_any_order_and_twice_give_the_closed_form(order, rewards):
    agent = coins()
    made = [agent.choose() for _ in order]
    for place in order + order[:3]:
        agent.observe(made[place].id, rewards[place])
    own = [r for r, decision in zip(rewards, made, strict=True) if decision.arm == "a"]
    assert follows(
        agent.posterior.sample(5000)["rate"][:, 0],
        stats.beta(1 + sum(own), 1 + len(own) - sum(own)),
    )


def test_a_slate_is_ranked_and_its_propensities_are_by_position():
    agent = pb.Agent(pb.Thompson(pb.models.bernoulli, floor=0.3), list("abcd"))
    agent.learn(
        np.repeat(list("abcd"), 900), np.arange(3600) % 900 < np.repeat([100, 800, 500, 300], 900)
    )
    slates = [agent.choose_slate(2, eligible=["a", "b", "c"]) for _ in range(200)]
    for slate in slates:
        expected = [0.1 + 0.7 * (arm == best) for arm, best in zip(slate.arms, "bc", strict=True)]
        assert slate.propensities == pytest.approx(expected)
    assert stats.binomtest(sum(s.arms == ["b", "c"] for s in slates), 200, 0.75).pvalue > 1e-4
    agent.observe(slates[0].id, [1, 0])
    assert agent.log().to_frame()[["arm", "reward"]].values.tolist() == [
        [slates[0].arms[0], 1],
        [slates[0].arms[1], 0],
    ]


def test_a_window_holds_quick_rewards_back_and_fills_in_the_rest():
    agent, start = pb.Agent(THOMPSON, ["a"], window="1h"), pd.Timestamp("2025-01-01")
    ids = agent.choose_many(count=30, time=start)["id"]
    agent.observe_many(ids[:5], [1] * 5, time=start + pd.Timedelta("10min"))
    assert agent.summary().loc["a", ["count", "pending"]].tolist() == [0, 30]
    agent.update(time="2025-01-01 01:00")
    with pytest.warns(pb.InferenceWarning, match="after their window"):
        agent.observe_many(ids[5:15], [1] * 10)
    assert follows(agent.posterior.sample(5000)["rate"][:, 0], stats.beta(6, 26))


def test_refits_wait_for_enough_rewards():
    agent, means = pb.Agent(THOMPSON, ["a"], refit_every=3), []
    for _ in range(4):
        agent.observe(agent.choose().id, 1)
        means.append(agent.summary().loc["a", "mean"])
    assert means == pytest.approx([0.5, 0.5, 0.8, 0.8], abs=0.012)


def test_history_grows_past_its_first_buffer():
    agent = pb.Agent(pb.Thompson(pb.models.gaussian, pb.Laplace()), ["a"])
    for reward in (1.0, 3.0):
        agent.learn(["a"] * 2000, [reward] * 2000)
    assert follows(agent.posterior.sample(5000)["mean"][:, 0], stats.norm(8000 / 4001, 4001**-0.5))


@pytest.fixture(scope="module")
def busy():
    agent = pb.Agent(
        story.POLICIES["counts"],
        ["red", "blue"],
        categories={"device": ["phone", "desk"]},
        max_pending=3,
    )
    for id in ("done", "open"):
        agent.choose({"device": "desk", "size": 1}, id=id)
    agent.observe("done", 1)
    return agent


DESK = {"device": "desk", "size": 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.observe("nobody", 1), "'nobody' is unknown"),
        (lambda a: a.observe("done", 0), "already has the reward"),
        (lambda a: a.observe("open", 2), "outside the support"),
        (lambda a: a.observe("open", np.nan), "NaN"),
        (lambda a: a.observe("open", [1, 0]), r"played 1 arm\(s\)"),
        (lambda a: a.observe_many(["open", "open"], [1, 0]), "already has"),
        (lambda a: a.observe_many(["open", "nobody"], [1, 0]), "unknown"),
        (lambda a: a.choose(DESK, id="open"), "used before"),
        (lambda a: a.choose({"device": "desk"}), "lacks the column 'size'"),
        (lambda a: a.choose(DESK | {"age": 3}), "unknown column 'age'"),
        (lambda a: a.choose(DESK | {"device": "watch"}), "'watch'.*categories"),
        (lambda a: a.choose(DESK | {"size": "big"}), "holds text"),
        (lambda a: a.choose(), "context must be a table"),
        (lambda a: a.choose(DESK, features=[1.0, 2.0]), "features must be nothing"),
        (lambda a: a.choose(DESK, eligible=["pink"]), "'pink' is unknown"),
        (lambda a: a.choose(DESK, eligible=[]), "no eligible arm"),
        (lambda a: a.choose_slate(3, DESK), "slate of 3"),
        (lambda a: a.choose_many([DESK] * 3), "limit is 3"),
        (lambda a: a.learn(["red", "red"], [1, 3], [DESK] * 2), "Row 1"),
        (lambda a: a.observe_many(5, [1]), "ids must be a list"),
        (lambda a: a.choose(DESK, eligible=np.array([True, False])), "names of arms"),
        (lambda a: a.choose(DESK, [1.0, 2.0], {"red", "blue"}), "a set has none"),
        (lambda a: pb.Agent(THOMPSON, ["a"], window="3600"), "window must be"),
        (lambda a: a.add_arm("red"), "already exists"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(busy, call, message):
    def everything():
        return repr(busy), busy.summary(DESK).to_dict(), busy.log().to_frame().to_dict()

    before = everything()
    with pytest.raises(ValueError, match=message):
        call(busy)
    assert everything() == before


def test_columns_match_by_name_and_categories_by_label():
    table = pd.DataFrame({"device": pd.Categorical(["phone", "desk"]), "size": [1, 2]})
    agent = pb.Agent(pb.Thompson(story.spend), ["red"])
    agent.learn(["red"] * 2, [3.0, 10.0], table)
    other = pd.DataFrame({"size": [0.5], "device": pd.Categorical(["desk"], ["phone", "desk"])})
    assert agent.summary(other).loc["red", "mean"] == pytest.approx(0.5 * 20 / 5, abs=0.01)
    agent.observe(agent.choose(other).id, 2.0)
    assert agent.log().to_frame()[["device", "size"]].values.tolist() == [["desk", 0.5]]


@pytest.mark.verify
def test_features_follow_eligible_or_their_index():
    agent = pb.Agent(pb.Greedy(pb.models.linear), ["a", "b", "c"])
    agent.learn(["a"], [5.0], features={"x": [1.0]})
    assert agent.choose(features={"x": [1.0, 2.0]}, eligible=["c", "a"]).arm == "a"
    assert agent.choose(features=pd.DataFrame({"x": [9.0, 1, 2]}, ["b", "c", "a"])).arm == "b"
    assert agent.choose_many(features={"x": [[1.0, 2, 3], [3, 2, 1]]})["arm"].tolist() == ["c", "a"]


def test_a_labelled_series_is_matched_by_label():
    agent = pb.Agent(pb.Greedy(pb.models.linear), ["a", "b", "c"])
    agent.learn(["a"], [5.0], features=[1.0])
    prices = pd.Series({"c": 9.0, "a": 1.0, "b": 2.0})
    slate = agent.choose_slate(2, features=prices)
    agent.observe(slate.id, pd.Series({"b": 2.0, "c": 3.0}))
    ids = [agent.choose(features=prices, eligible=[arm]).id for arm in "ab"]
    agent.observe_many(ids, pd.Series([2.0, 1.0], ids[::-1]))
    log = agent.log().to_frame()
    assert (log["arm"].tolist(), log["reward"].tolist()) == (list("cbab"), [3, 2, 1, 2])


def test_an_array_of_numbered_arms_is_checked_like_a_list():
    agent = pb.Agent(pb.Uniform(), [30, 10, 20])
    agent.remove_arm(30)
    assert agent.probabilities(eligible=np.array([20])).to_dict() == {10: 0, 20: 1}
    for eligible, message in [([10, 30], "removed"), ([10, 10], "twice")]:
        with pytest.raises(ValueError, match=message):
            agent.choose(eligible=np.array(eligible))


def test_threads_lose_nothing():
    agent = coins(propensities=False)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: agent.observe(agent.choose().id, 1), range(400)))
    assert agent.summary()["count"].sum() == agent.log().to_frame()["id"].nunique() == 400


def test_memory_is_flat_without_a_log():
    agent, held = coins(propensities=False, keep_log=False, max_remembered=1000), []
    for number in range(40):
        if number == 10:
            tracemalloc.start()
        agent.observe_many(agent.choose_many(count=1000)["id"], np.ones(1000))
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[-1] - held[15] < 24_000 * 8  # less than one number a decision


def test_the_plot_shows_names_as_typed():
    figure = pb.plots.arms(pb.Agent(THOMPSON, ["$a^$", "b"]))
    figure.canvas.draw()
    assert "$a^$ (n = 0)" in [label.get_text() for label in figure.axes[0].get_yticklabels()]
