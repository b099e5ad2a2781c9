"""An operator's calls, events that count once, and the view of the log, on every store."""

import copy
import json

import coupons
import numpy as np
import pandas as pd
import pytest
from checks import ridge
from hypothesis import given
from hypothesis import strategies as st
from stores import ARMS, COINS, by_city, counts, counts_of, learnt, play, query

import ppl_bandits as pb
from ppl_bandits.agent.feedback import receiving
from ppl_bandits.agent.learning import next_snapshot

MEANS = pb.Thompson(pb.models.gaussian)


def pair(policy, store, arms=ARMS, **options):
    """Return an agent, and another worker of its store if it has one."""
    agent = pb.Agent(policy, arms, store=store, **options)
    return agent, pb.Agent(policy, store=store) if store else agent


def test_a_pause_reaches_every_worker_and_every_kind_of_decision(store, tmp_path):
    operator, worker = pair(COINS, store, holdout={"a": 0.5}, sticky=True)
    before = worker.choose(id="returning", eligible=["c"])
    worker.choose_slate(2, id="browsing", eligible=["a", "c"])
    operator.pause("b")
    assert worker.choose()[1:] == worker.choose(id="returning")[1:] == ("b", 1.0)
    many = worker.choose_many(eligible=[["c", "b"], ["a", "c"], ARMS])
    assert many.iloc[[0, 2], 1:].values.tolist() == [["b", 1.0]] * 2
    assert many["arm"][1] != "b"
    for id in ("browsing", "new"):
        slate = worker.choose_slate(2, id=id)
        assert (slate.arms[0], slate.propensities[0]) == ("b", 1.0)
    assert (worker.paused, worker.probabilities().tolist()) == ("b", [0, 1, 0])
    worker.observe(before.id, 1)
    worker.observe(slate.id, [0, 0])
    assert learnt(operator)[0] == [0, 0, 1]
    assert not operator.log().to_frame()["holdout"].any()

    for refused, message in [
        (lambda: operator.pause("d"), "'d' is unknown"),
        (lambda: operator.remove_arm("b"), "paused on 'b'"),
        (lambda: worker.choose_slate(solve=lambda values: [0]), "solver's answer"),
    ]:
        with pytest.raises(ValueError, match=message):
            refused()
    worker.save(tmp_path / "agent")
    assert pb.Agent.load(tmp_path / "agent", COINS).paused == copy.deepcopy(worker).paused == "b"
    operator.resume()
    assert worker.choose().propensity < 1
    assert worker.paused is None


@pytest.mark.parametrize("propensities", [True, False])
def test_a_season_during_a_pause_makes_no_winner(propensities):
    """The arms are equal. Only the one that is paused on sees the good days."""
    agent = pb.Agent(COINS, ARMS, seed=0, propensities=propensities)
    rng = np.random.default_rng(0)
    for rate in (0.1, 0.1, 0.6, 0.6):
        if rate > 0.5:
            agent.pause("c")
        agent.observe_many(agent.choose_many(count=1000)["id"], rng.random(1000) < rate)
    row = agent.summary(baseline="a").loc["c"]
    assert row["lift_low"] < 0 < row["lift_high"] < 0.1
    assert not agent.should_stop()


def test_retracted_rows_leave_the_posterior_the_reports_and_the_log(store, tmp_path):
    operator, worker = pair(COINS, store)
    kept = play(worker, "a", [1, 0], time=1)
    bots = play(worker, "b", [1, 1, 1], time=2)
    waiting = worker.choose(eligible=["b"], time=2.5).id
    play(worker, "c", [0], time=3)
    worker.learn(["a", "b", "c"], [5, 6, 7], trials=10, time=[1, 2, 3], id="feed")
    worker.learn(["c"], [9], trials=10, id="wrong")

    assert operator.retract(between=(2, 3)) == 5
    assert learnt(worker) == [[6, 0, 16], [6, 0, 5]]
    for id in (waiting, bots[0]):
        worker.observe(id, 0)
    worker.learn(["a", "b", "c"], [5, 6, 7], trials=10, time=[1, 2, 3], id="feed")
    assert operator.retract(batch="wrong") == 1
    worker.learn(["c"], [1], trials=10, id="wrong")
    assert (operator.retract(ids=[kept[0], str(kept[0])]), operator.retract(ids=bots)) == (1, 0)

    worker.save(tmp_path / "agent")
    for agent in (worker, operator, pb.Agent.load(tmp_path / "agent", COINS)):
        agent.observe(waiting, 1)
        assert counts(agent) == [[5, 0, 8], [6, 0, 13]]
        assert agent.summary()[["count", "pending"]].values.tolist() == [[11, 0], [0, 0], [21, 0]]
        assert agent.history()["decisions"].sum() == 32
        assert agent.log().to_frame()["arm"].tolist() == ["a", "c"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "one of ids=, batch= and between="),
        ({"ids": ["x"], "batch": "feed"}, "one of ids="),
        ({"ids": ["x", "y"]}, "'y' is unknown"),
        ({"ids": "x"}, "must be a list"),
        ({"batch": "food"}, r"'food' is unknown.*\['feed'\]"),
        ({"between": 3}, "pair of times"),
        ({"between": (3, 3)}, "end must be later"),
        ({"between": (0, 3)}, "None of the agent's rows has such a time"),
    ],
)
def test_a_bad_retraction_changes_nothing(arguments, message):
    agent = pb.Agent(COINS, ARMS)
    play(agent, "a", [1], id="x")
    agent.learn(["b"], [1], id="feed")
    with pytest.raises(ValueError, match=message):
        agent.retract(**arguments)
    assert counts(agent) == [[1, 1, 0], [0, 0, 0]]


def test_without_a_log_only_what_is_not_learnt_yet_can_be_retracted(store):
    agent = pb.Agent(COINS, ARMS, store=store, keep_log=False)
    ids = play(agent, "a", [1])
    with pytest.raises(ValueError, match="keep_log=False"):
        agent.retract(ids=ids)
    assert agent.retract(ids=[agent.choose().id]) == 1
    assert agent.summary()[["count", "pending"]].sum().tolist() == [1, 0]


def test_after_pruning_a_late_delivery_is_learnt_and_a_retraction_is_exact(store, tmp_path):
    operator, worker = pair(COINS, store, window=5)
    for now in range(12):
        worker.choose(eligible=["ab"[now % 2]], id=now, time=now)
        if now % 3 == 0:
            worker.observe(now, 1)
    worker.update(20)
    assert operator.prune(before=4) == 4
    operator.add_arm("d")
    assert operator.prune(keep=6) == 2
    worker.observe(7, 1, time=8)
    assert (counts(worker), worker.dropped) == ([[2, 3, 0, 0], [4, 3, 0, 0]], 0)
    with pytest.raises(ValueError, match="have been pruned"):
        operator.retract(between=(5, 8))
    worker.save(tmp_path / "agent")
    for agent in (operator, pb.Agent.load(tmp_path / "agent", COINS)):
        agent.retract(between=(6, 8))
        assert counts(agent) == [[1, 2, 0, 0], [4, 3, 0, 0]]
        assert agent.history()["decisions"].sum() == agent.summary()["count"].sum() == 10
        assert agent.health.ok


def test_a_visitor_whose_decision_was_retracted_gets_a_new_one(store):
    agent = pb.Agent(COINS, ARMS, store=store, sticky=True)
    agent.choose(id=2.0, eligible=["a"])
    agent.retract(ids=["2"])
    agent.choose(id=2, eligible=["a"])
    agent.observe(2, 1)
    assert counts(agent) == [[1, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("keep_log", [True, False])
def test_a_floor_can_change_without_the_rows(store, keep_log):
    operator, worker = pair(COINS, store, keep_log=keep_log)
    ids = play(worker, "a", [1, 1, 0])
    operator.prune(keep=1)
    even = pb.Thompson(COINS.model, floor=1)
    operator.switch(even)
    worker.switch(even)
    assert worker.choose().propensity == pytest.approx(1 / 3)
    assert counts(worker) == [[2, 0, 0], [1, 0, 0]]
    if keep_log:
        operator.retract(ids=ids[2:])
        assert counts(worker) == [[2, 0, 0], [0, 0, 0]]


def test_a_late_delivery_may_say_that_a_position_was_not_seen():
    agent = pb.Agent(COINS, ARMS, window=5)
    slate = agent.choose_slate(2, time=0)
    agent.update(10)
    agent.observe(slate.id, [1, None], time=1)
    assert np.sum(counts(agent), 1).tolist() == [1, 0]


@pytest.mark.verify(but=["fading"])
@pytest.mark.parametrize("case", ["fading", "sampled", "wider"])
def test_a_pruned_regression_unlearns_as_the_closed_form_says(case):
    rng = np.random.default_rng(0)
    method = pb.Laplace() if case == "sampled" else pb.Auto()
    half_life = 8 if case == "fading" else None
    agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm, method), ["a"], half_life=half_life)
    x = rng.integers(-3, 4, (20, 2)).astype(float)
    x[10:] += 0.5
    y = x @ [1, -1] + rng.normal(size=20)
    for now in range(20):
        context = x[now].astype(int) if case == "wider" and now < 10 else x[now]
        agent.observe(agent.choose(context, id=now, time=now).id, y[now])
        if now == 9:
            agent.prune(keep=3)
    agent.retract(ids=[8, 15])
    left = np.setdiff1d(range(20), [8, 15])
    root = 0.5 ** ((19 - left) / (half_life or np.inf) / 2)
    expected, _ = ridge(x[left] * root[:, None], y[left] * root, 1, np.eye(2))
    np.testing.assert_allclose(agent.posterior.moments()[0]["weights"][0], expected, 1e-6)


@pytest.mark.verify
def test_what_was_pruned_follows_its_levels_into_more_places():
    agent = pb.Agent(pb.Thompson(by_city), ["a"])
    ids = [play(agent, "a", [number % 2], context={"city": f"c{number}"})[0] for number in range(4)]
    agent.prune(keep=1)
    ids += [play(agent, "a", [1], context={"city": f"c{number}"})[0] for number in range(4, 20)]
    agent.retract(ids=ids[3:5])
    wins, losses = np.array(agent._worker.store.snapshot.state.posterior)[:, :6].tolist()
    assert (wins, losses) == ([0, 1, 0, 0, 0, 1], [1, 0, 1, 0, 0, 0])


@pytest.mark.verify
def test_pruning_and_retracting_keep_a_budgets_books():
    agent = pb.Agent(pb.Budgeted(coupons.coupon, per_decision=0.5), coupons.ARMS, seed=0)
    made = agent.choose_many(count=256)
    agent.observe_many(made["id"], np.ones(256))
    agent.learn([0], [1], id="wrong")
    before = agent._worker.store.snapshot.settled.surprises
    agent.prune(keep=100)
    agent.retract(batch="wrong")
    assert agent._worker.store.snapshot.settled.surprises == pytest.approx(before, rel=0.05)
    assert before > 10


def total(agent):
    agent.update(100)
    return agent.log().to_frame()["reward"].tolist()


def test_an_event_counts_once_from_any_worker_and_after_a_save(store, tmp_path):
    one, other = pair(MEANS, store, window=10, sticky=True)
    one.choose_many(ids=["u", "v"], eligible=["a"], time=0)
    one.observe("u", 20, add=True, event="order 17")
    other.observe("u", 20, add=True, event="order 17")
    orders = pd.DataFrame(
        {"id": list("uuvuu"), "sum": [20, 5, 1, 5, 2], "order": ["order 17", 18, 18, "18", None]}
    )
    other.observe_many(orders["id"], orders["sum"], add=True, events=orders["order"])
    with pytest.raises(ValueError, match=r"'order 17' .* already has the reward \[20\.0\]"):
        one.observe_many(["v", "u"], [100, 21], add=True, events=["new", "order 17"])
    with pytest.raises(ValueError, match="one event for each id"):
        one.observe_many(["v", "u"], [1, 1], add=True, events=["new"])
    one.choose(id="u", eligible=["b"], time=1)  # the visitor's repeat belongs to the old decision
    one.save(tmp_path / "agent")
    for agent in (other, pb.Agent.load(tmp_path / "agent", MEANS)):
        agent.observe("u", 20, add=True, event="order 17")
        assert total(agent) == [27, 1, 0]
        agent.observe("v", 1, add=True, event=18, time=3)
        assert (total(agent), agent.dropped) == ([27, 1, 0], 0)


@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), max_size=12))
def test_events_in_any_order_and_any_number_of_times_add_up_once(reports):
    """Event n pays 2^n at the time 3n, so the last two are late."""
    agent = pb.Agent(MEANS, ARMS, window=10)
    agent.choose(id="u", time=0)
    for number, closed_first in reports:
        if closed_first:
            agent.update(11)
        agent.observe("u", 2**number, add=True, event=number, time=3 * number)
    numbers = {number for number, _ in reports}
    assert total(agent) == [sum(2**number for number in numbers if number < 4)]
    assert agent.dropped == sum(number >= 4 for number in numbers)


@pytest.mark.parametrize("fault", [pb.StoreError, ZeroDivisionError])
@pytest.mark.parametrize("stage", ["closing", "learning"])
@pytest.mark.filterwarnings("ignore:Learning has failed")
def test_observe_never_raises_once_it_has_stored_the_reward(store, stage, fault, monkeypatch):
    agent = pb.Agent(MEANS, ARMS, store=store, window=10)
    agent.choose(id="early", time=0)
    agent.choose(id="u", time=5)

    def failing(*_, **__):
        raise fault

    with monkeypatch.context() as patch:
        patch.setattr(
            *((receiving, "pass_time") if stage == "closing" else (next_snapshot, "learnt")),
            failing,
        )
        agent.observe("u", 20, add=True, time=12)
    assert agent.choose(time=12).arm in ARMS
    assert total(agent) == [0, 20, 0]
    assert agent.health.ok


def test_a_failure_to_learn_is_a_warning_and_choices_go_on(store, monkeypatch):
    agent = pb.Agent(COINS, ARMS, store=store)
    with monkeypatch.context() as patch:
        patch.setattr(next_snapshot, "learnt", lambda *_, **__: 1 / 0)
        with pytest.warns(pb.InferenceWarning, match="Learning has failed.*ZeroDivisionError"):
            agent.learn(["a"], [1])
        agent.choose()
        assert not agent.health.ok
        with pytest.raises(ZeroDivisionError):
            agent.update()
    assert counts(agent) == [[1, 0, 0], [0, 0, 0]]


def view(database):
    columns = "id, time, arm, position, propensity, holdout, reward, CAST(context AS TEXT)"
    rows = query(database, f"SELECT {columns} FROM ppl_bandits_log ORDER BY time, position")
    return [(*row[:-1], json.loads(row[-1])) for row in rows]


def test_the_view_has_each_arm_played_in_plain_columns(database, tmp_path):
    odd = "é'\"\\ :e %s"
    agent = pb.Agent(
        pb.Uniform(), [odd, 7], store=database, window=10, holdout={7: 1.0}, sticky=True
    )
    lima = {"city": "Lima", "new": True, "age": 30, "taste": [0.1, 2.0]}
    other = {"city": odd, "new": False, "age": None, "taste": [1e-300, 1e15]}
    agent.choose(lima, id="u", time=0)
    agent.choose(other, id="u", eligible=[odd], time=1)
    agent.choose_slate(2, lima | {"city": "\0"}, id=5, time=2)
    agent.choose(lima, id="bot", time=3)
    agent.choose(lima, id="late", time=4)
    agent.choose(lima, id="open", time=9)
    agent.observe("u", 0.25, time=1)
    agent.observe(5, [1, None], time=2)
    agent.observe("late", 1, time=15)
    agent.retract(ids=["bot"])
    expected = [
        ("u", 0, "7", 0, 1, True, 0, lima),
        ("u", 1, odd, 0, 1, False, 0.25, other),
        ("5", 2, "7", 0, 1, True, 1, lima | {"city": "\ufffd"}),
        ("5", 2, odd, 1, 1, True, None, lima | {"city": "\ufffd"}),
        ("late", 4, "7", 0, 1, True, 0, lima),
        ("open", 9, "7", 0, 1, True, None, lima),
    ]
    assert view(database) == expected
    agent.save(tmp_path / "agent")
    moved = f"sqlite:///{tmp_path}/moved.db"
    pb.Agent.load(tmp_path / "agent", pb.Uniform(), store=moved).close()
    assert view(moved) == expected


def test_an_analyst_joins_the_view_to_orders(database):
    agent = pb.Agent(COINS, ARMS, store=database, name="banner")
    made = agent.choose_many(count=16)
    agent.observe_many(made["id"], np.arange(16) < 4)
    query(database, "CREATE TABLE orders (decision TEXT, amount INTEGER)")
    for id in made["id"][:4].tolist():
        query(database, "INSERT INTO orders VALUES (:id, 20)", id=str(id))
    joined = (
        "SELECT arm, sum(amount), sum(reward) FROM ppl_bandits_log JOIN orders ON decision = id"
    )
    found = query(database, f"{joined} WHERE experiment = 'banner' GROUP BY arm ORDER BY arm")
    wins = counts_of(agent.log())[0]
    assert found == [(arm, 20 * n, n) for arm, n in zip(ARMS, wins, strict=True) if n]
