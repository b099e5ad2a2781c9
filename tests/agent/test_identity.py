"""Default ids, and visitors who return to a sticky agent."""

import copy
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_bandits as pb
from ppl_bandits.agent.learning import next_snapshot

MEANS, ARMS = pb.Thompson(pb.models.gaussian), ["a", "b", "c"]


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    return tmp_path / "a.db" if request.param == "sqlite" else None


def played(agent):
    return agent.log().to_frame()[["arm", "reward"]].values.tolist()


@pytest.mark.parametrize("sticky", [False, True])
def test_default_ids_leave_a_callers_own_alone(store, sticky):
    with pb.Agent(MEANS, ARMS, store=store, sticky=sticky) as agent:
        agent.choose()
        agent.choose_many(count=15)
        with pytest.raises(ValueError, match="unknown"):
            agent.observe(1, 1)
        agent.choose_many(ids=range(16))
        assert agent.summary()["pending"].sum() == 32


def test_no_two_lives_share_a_default_id(tmp_path):
    agent = pb.Agent(MEANS, ARMS, seed=0)
    kept = agent.choose()
    agent.save(tmp_path / "a.agent")
    frozen = pickle.dumps(agent)
    lives = [agent, pb.Agent(MEANS, ARMS, seed=0)]
    for _ in range(2):
        lives += [pickle.loads(frozen), copy.deepcopy(agent), copy.copy(agent)]
        lives.append(pb.Agent.load(tmp_path / "a.agent", MEANS))
    ids = [life.choose().id for life in lives for _ in range(3)]
    assert len({kept.id, *map(float, ids)}) == 1 + len(ids)
    for life in lives[1:]:
        with pytest.raises(ValueError, match="unknown"):
            life.observe(ids[0], 1)
    lives[2].observe(kept.id, 1)


@pytest.mark.parametrize("learning", ["inline", "off"])
def test_a_visitor_whose_arm_has_gone_gets_a_new_decision(store, learning, tmp_path):
    with pb.Agent(MEANS, ARMS, store=store, sticky=True, learning=learning) as agent:
        agent.choose(id=7, eligible=["a"])
        agent.observe(7, 1)
        assert agent.choose(id=7, eligible=["b", "a"]).arm == "a"
        assert agent.choose(id=7, eligible=["b"]) == (7, "b", 1)
        agent.observe(7, 0)
        agent.remove_arm("a")
        agent.remove_arm("b")
        assert agent.choose_many(ids=[7, 8, 7])["arm"].tolist() == ["c"] * 3
        agent.save(tmp_path / "a.agent")
        for life in (agent, pb.Agent.load(tmp_path / "a.agent", MEANS)):
            assert life.choose(id=7).arm == "c"
            life.observe(7, 1)
            life.update()
            assert played(life) == [["a", 1], ["b", 0], ["c", 1]]
            assert life.log().to_frame()["id"].tolist() == [7, 7, 7]
            assert life.posterior.moments()[0]["mean"] == pytest.approx([0.5, 0, 0.5])


@pytest.mark.parametrize("visitor", ["v", 7])
def test_a_dated_reward_goes_to_the_decision_of_its_time(store, visitor):
    with pb.Agent(MEANS, ARMS, store=store, sticky=True, window=10) as agent:
        for now, arm in enumerate(ARMS):
            agent.choose(id=visitor, eligible=[arm], time=2 * now + 1)
        agent.observe_many([visitor] * 2, [1, 0], time=[2, 6])
        with pytest.raises(ValueError, match=f"{visitor!r} was made at 1"):
            agent.observe(visitor, 1, time=0)
        agent.update(time=14)
        agent.observe(visitor, 1, time=4)
        agent.update(time=20)
        assert played(agent) == [["a", 1], ["b", 1], ["c", 0]]
        assert agent.posterior.moments()[0]["mean"] == pytest.approx([0.5, 0.5, 0])


@pytest.mark.parametrize("visitor", ["v", 7])
@pytest.mark.parametrize("many", [False, True])
def test_a_late_reward_goes_to_the_decision_that_gave_its_id(store, visitor, many):
    with pb.Agent(MEANS, ARMS, store=store, sticky=True) as agent:
        first = agent.choose(id=visitor, eligible=["a"])
        agent.remove_arm("a")
        second = agent.choose(id=first.id, eligible=["b"])
        agent.choose(id=visitor, eligible=["c"])
        assert json.dumps([first.id, second.id]) == json.dumps([visitor] * 2)
        ids = [pickle.loads(pickle.dumps(first)).id, second.id, visitor]
        if many:
            agent.observe_many(ids, [2, 4, 6])
        for id, reward in zip(ids, [2, 4, 6], strict=True):
            agent.observe(id, reward)
        assert played(agent) == [["a", 2], ["b", 4], ["c", 6]]


def test_an_id_from_another_agent_names_the_visitor():
    one = pb.Agent(MEANS, ARMS, sticky=True)
    other = pb.Agent(MEANS, ARMS, sticky=True)
    other.choose()
    id = one.choose(id="v").id
    other.choose(id=id, eligible=["b"])
    other.observe(id, 1)
    assert played(other) == [["b", 1]]


def test_a_decision_may_close_in_the_call_that_replaces_it(store):
    with pb.Agent(MEANS, ARMS, store=store, sticky=True, window=10) as agent:
        agent.choose(id="v", eligible=["a"], time=0)
        agent.observe("v", 1)
        assert agent.choose_many(ids=iter(["v"]), eligible=["b"], time=20)["arm"].item() == "b"
        agent.update(time=40)
        assert played(agent) == [["a", 1], ["b", 0]]


def test_a_slate_stands_only_while_all_its_arms_do():
    agent = pb.Agent(MEANS, ARMS, sticky=True)
    first = agent.choose_slate(2, id="v")
    assert agent.choose_slate(2, id="v") == first
    agent.remove_arm(first.arms[1])
    assert set(agent.choose_slate(2, id="v").arms) == set(agent.arms)


def test_each_request_of_a_batch_is_held_to_its_own_arms():
    agent = pb.Agent(MEANS, ARMS, sticky=True)
    agent.choose_many(ids=["u", "v"], eligible=["a"])
    again = agent.choose_many(ids=["u", "v"], eligible=[["a", "b"], ["c"]])
    assert (again["arm"].tolist(), agent.summary()["pending"].sum()) == (["a", "c"], 3)
    with pytest.raises(ValueError, match="twice with different eligible"):
        agent.choose_many(ids=["w", "w"], eligible=[["a"], ["b"]])


def test_a_decision_that_is_replaced_while_it_is_learnt_counts_once(store, monkeypatch):
    with pb.Agent(MEANS, ARMS, store=store, sticky=True, learning="off") as agent:
        monkeypatch.setattr(agent._worker.updater.publisher, "_in_place", False)  # as on a thread
        agent.choose(id="v", eligible=["a"])
        agent.observe("v", 1)
        learnt = next_snapshot.learnt

        def overtaken(*args, **named):
            agent.choose(id="v", eligible=["b"])
            return learnt(*args, **named)

        monkeypatch.setattr(next_snapshot, "learnt", overtaken)
        agent.update()
        agent.observe("v", 3)
        agent.update()
        assert agent.posterior.moments()[0]["mean"] == pytest.approx([0.5, 1.5, 0])


@given(
    st.lists(st.tuples(st.sampled_from("uvw"), st.sampled_from(ARMS), st.booleans()), max_size=12),
    st.sampled_from([1, 3]),
    st.booleans(),
)
def test_each_arm_is_credited_with_its_own_visits(visits, refit_every, keep_log):
    options = {"refit_every": refit_every, "keep_log": keep_log, "max_remembered": 12}
    agent = pb.Agent(MEANS, ARMS, sticky=True, **options)
    latest = {}
    made = []
    for visitor, arm, rewarded in visits:
        assert agent.choose(id=visitor, eligible=[arm]).arm == arm
        if visitor not in latest or latest[visitor]["arm"] != arm:
            latest[visitor] = {"arm": arm, "rewarded": False}
            made.append(latest[visitor])
        if rewarded:
            agent.observe(visitor, 1)
            latest[visitor]["rewarded"] = True
    wins = [sum(x["rewarded"] for x in made if x["arm"] == arm) for arm in ARMS]
    twin = copy.deepcopy(agent)
    twin.update()
    assert twin.posterior.moments()[0]["mean"] == pytest.approx([x / (1 + x) for x in wins])
    assert twin.summary()["pending"].sum() == len(made) - sum(wins)


def test_replaced_decisions_are_forgotten_in_their_turn():
    agent = pb.Agent(MEANS, ARMS, sticky=True, keep_log=False, max_remembered=2)
    for arm in ARMS * 2:
        agent.observe(agent.choose(id="v", eligible=[arm]).id, 1)
    assert agent.choose(id="v").arm == "c"
    assert agent.prune(keep=0) == 2
