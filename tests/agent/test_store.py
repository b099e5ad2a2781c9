"""The same promises on every store. PostgreSQL is tried where PPL_BANDITS_POSTGRES is set."""

import copy
import functools
import itertools
import multiprocessing
import os
import pathlib
import pickle
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpyro
import pandas as pd
import pytest
import serving
import sqlalchemy as sa
import story
from checks import follows, ridge
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from scipy import stats
from stores import ARMS, COINS, by_city, connected, counts, counts_of, down, location

import ppl_bandits as pb
from ppl_bandits.agent.learning import starting_over
from ppl_bandits.agent.serving import chooser
from ppl_bandits.agent.state.settings import stream_of
from ppl_bandits.agent.store.sql import following, queries

HOPEFUL = pb.Thompson(functools.partial(pb.models.bernoulli, alpha=5.0), floor=0.3)
LINEAR = pb.Thompson(pb.models.linear_per_arm)
FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"


@pytest.mark.verify
def test_any_worker_rewards_any_decision_and_follows_the_others(database):
    one = pb.Agent(COINS, ARMS, store=database)
    other = pb.Agent(COINS, store=database)
    made = [agent.choose_many(count=16) for agent in (one, other)]
    assert list(made[0]["arm"]) != list(made[1]["arm"])
    for agent, own in zip((other, one, one), (*made, made[0]), strict=True):
        agent.observe_many(own["id"], own["arm"] == "a")
    with pytest.raises(ValueError, match="already has the reward"):
        other.observe(made[1]["id"][0], made[1]["arm"][0] != "a")
    assert other.summary()["count"].sum() == len(one.log()) == 32
    assert counts(one) == counts(other) == counts_of(one.log())

    one.add_arm("new")
    decision = other.choose(eligible=["new"])
    other.remove_arm("a")
    one.observe(decision.id, 1)
    assert one.arms == ["b", "c", "new"]
    assert other.summary()["mean"]["new"] == pytest.approx(2 / 3, abs=0.01)


def test_experiments_are_apart_and_names_and_ids_are_only_data(database):
    odd = "x'; DROP TABLE ppl_bandits_decisions; -- %s :e \\"
    one, other = (pb.Agent(COINS, [odd, 7, "é"], store=database, name=name) for name in (odd, "b"))
    ids = [odd, "\0", "\ud800", "x" * 10_000, "x" * 10_001, 1, "1", 1.5, 2**70]
    for agent in (one, other):
        for id in ids:
            agent.choose(id=id)
    for id in (*ids, 1.0, np.int64(1)):
        one.observe(id, 1)
    assert [record.id for record in one._worker.store.contents()[1].learnt] == ids
    assert (other.summary()["pending"].sum(), one.summary()["count"].sum()) == (9, 9)


def test_joining_refuses_another_model_or_window_and_inherits_the_rest(database):
    pb.Agent(COINS, ARMS, store=database, window=10).choose(time=0, id="first")
    with pytest.raises(ValueError, match="different model"):
        pb.Agent(HOPEFUL, ARMS, store=database)
    with pytest.raises(ValueError, match=r"has window=10\.0"):
        pb.Agent(COINS, ARMS, store=database, window=5)
    with pb.Agent(COINS, ARMS, store=database) as agent:
        with pytest.raises(ValueError, match="Keep to one clock"):
            agent.update("2026-01-01")
        agent.update(10)
        assert agent.log().to_frame()[["id", "reward"]].values.tolist() == [["first", 0]]
    with pytest.raises(ValueError, match="closed"):
        agent.summary()


def test_a_choice_that_is_refused_for_its_id_closes_no_window(store):
    agent = pb.Agent(COINS, ARMS, store=store, window=10)
    agent.choose(id="u", time=0)
    with pytest.raises(ValueError, match="used before"):
        agent.choose(id="u", time=20)
    assert agent.summary()["pending"].sum() == 1


def test_a_returning_id_gets_its_decision_again(store):
    agent = pb.Agent(COINS, ARMS, store=store, sticky=True, max_remembered=2)
    other = pb.Agent(COINS, ARMS, store=store) if store else agent
    first = agent.choose_many(ids=[*range(15), 3])
    agent.observe_many(range(8), np.ones(8))
    again = other.choose_many(ids=[20, *range(15)])
    assert again[1:].values.tolist() == first[:15].values.tolist()
    assert tuple(other.choose(id=3)) == tuple(first.iloc[15]) == tuple(first.iloc[3])
    assert agent.summary()[["count", "pending"]].sum().tolist() == [8, 8]
    with pytest.raises(ValueError, match="cannot be given again"):
        other.choose_slate(2, id=3)


def test_two_workers_that_race_for_a_sticky_id_give_one_decision(database, monkeypatch):
    one, other = (pb.Agent(COINS, ARMS, store=database, sticky=True) for _ in range(2))
    won, add = [], one._worker.store.add
    monkeypatch.setattr(
        one._worker.store, "add", lambda *x: (won.append(other.choose(id="u")), add(*x))
    )
    assert [one.choose(id="u")] == won
    assert one.summary()["pending"].sum() == 1


def test_decisions_that_workers_replace_in_a_race_keep_their_rewards(database, monkeypatch):
    one, other = (pb.Agent(COINS, ARMS, store=database, sticky=True) for _ in range(2))
    store = one._worker.store
    made = []

    def overtaken(ids):
        monkeypatch.undo()
        made.append(other.choose(id=7, eligible=["a"]))
        return store.find(ids)

    monkeypatch.setattr(store, "find", overtaken)
    made.append(one.choose(id=7, eligible=["b"]))
    other.observe_many([decision.id for decision in made], [1, 0])
    assert one.log().to_frame()[["arm", "reward"]].values.tolist() == [["a", 1], ["b", 0]]


def test_a_decision_counts_once_though_a_thread_refreshes_as_it_is_stored(tmp_path, monkeypatch):
    one, other = (pb.Agent(COINS, ARMS, store=tmp_path / "a.db") for _ in range(2))
    store = one._worker.store
    commit = store.commits.commit
    monkeypatch.setattr(
        store.commits, "commit", lambda write: (store.refresh(), commit(write), store.refresh())
    )
    one.choose()
    one.choose()
    other.save(tmp_path / "a.agent")
    assert pb.Agent.load(tmp_path / "a.agent", COINS).summary()["pending"].sum() == 2


@pytest.mark.verify
def test_a_switch_keeps_all_data_and_pending_decisions(store):
    agent = pb.Agent(COINS, ARMS, store=store)
    agent.learn(["a", "b"], [30, 10], trials=[100, 40], id="march")
    made = agent.choose_many(count=64)
    agent.observe_many(made["id"][:60], np.arange(60) % 2)
    expected = np.add(counts_of(agent.log()), [[30, 10, 0], [70, 30, 0]])
    with pytest.raises(ValueError, match="outside the support"):
        agent.switch(pb.Thompson(lognormal))
    agent.switch(HOPEFUL)
    agent.learn(["a", "b"], [30, 10], trials=[100, 40], id="march")
    assert agent.summary()[["count", "pending"]].sum().tolist() == [200, 4]
    agent.observe(made["id"][63], 1)
    expected[0, ARMS.index(made["arm"][63])] += 1
    assert counts(agent) == expected.tolist()
    assert follows(agent.posterior.sample(5000)["rate"][:, 2], stats.beta(*expected[:, 2] + [5, 1]))


def lognormal(arm, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        level = numpyro.sample("level", numpyro.distributions.Normal())
    numpyro.sample("reward", numpyro.distributions.LogNormal(level[arm]), obs=reward)


def test_a_switch_beside_busy_workers_loses_nothing_and_stops_those_left_behind(
    database, monkeypatch
):
    one, other = (pb.Agent(COINS, ARMS, store=database) for _ in range(2))
    one.observe(one.choose(eligible=["a"]).id, 1)
    check = starting_over._check_same_rewards

    def meanwhile(*programs):
        other.observe(other.choose(eligible=["b"]).id, 0)
        other.learn(["c"], [1])
        check(*programs)

    monkeypatch.setattr(starting_over, "_check_same_rewards", meanwhile)
    one.switch(HOPEFUL)
    with pytest.raises(ValueError, match="Pass that policy to switch"):
        other.choose()
    other.switch(HOPEFUL)
    assert counts(other) == counts(one) == [[1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize("learning", ["inline", "background"])
def test_a_switch_that_keeps_the_model_stops_the_other_workers_too(learning, tmp_path):
    one, floored = pb.Agent(COINS, ARMS, store=tmp_path / "a.db"), pb.Thompson(COINS.model, floor=1)
    with pb.Agent(COINS, ARMS, store=tmp_path / "a.db", learning=learning) as other:
        one.switch(floored)
        assert "Pass that policy to switch" in other.health.problems[0]
        assert other.health.found[0].code == "store.switched"
        other.switch(floored)
        assert other.health.ok
        assert other.choose().propensity == one.choose().propensity == pytest.approx(1 / 3)


def test_an_agent_is_not_saved_over_its_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent = pb.Agent(COINS, ARMS, store=tmp_path / "a.db")
    with agent, pytest.raises(ValueError, match="Save elsewhere"):
        agent.save("a.db")
    assert pb.Agent(COINS, store="a.db").arms == ARMS


def test_a_reward_that_two_workers_learn_at_once_counts_once(database, monkeypatch):
    one, other = (pb.Agent(COINS, ARMS, store=database, learning="off") for _ in range(2))
    ids = [one.choose(eligible=["a"]).id for _ in range(2)]
    one.observe(ids[0], 1)
    assert other.summary()["mean"]["a"] == pytest.approx(0.5, abs=0.01)
    publish = one._worker.store.publish

    def overtaken(*arguments, **named):
        other.update()
        other.observe(ids[1], 0)
        publish(*arguments, **named)

    monkeypatch.setattr(one._worker.store, "publish", overtaken)
    one.update()
    assert counts(other) == [[1, 0, 0], [1, 0, 0]]


def test_pruning_keeps_the_posterior_and_what_is_pending(store):
    agent = pb.Agent(COINS, ARMS, store=store)
    ids = [agent.choose(time=time).id for time in range(10)]
    agent.observe_many(ids[1:], np.ones(9))
    before = agent.summary()
    assert (agent.prune(before=4), agent.prune(keep=2), agent.prune(keep=2)) == (3, 4, 0)
    pd.testing.assert_frame_equal(agent.summary(), before)
    assert agent.log().to_frame()["id"].tolist() == ids[8:]
    with pytest.raises(ValueError, match="unknown"):
        agent.observe(ids[1], 1)
    agent.observe(ids[0], 0)
    with pytest.raises(ValueError, match=r"learnt 10 occasions.*only 3"):
        agent.switch(HOPEFUL)
    agent.switch(HOPEFUL, drop_missing=True)
    assert np.sum(counts(agent), 1).tolist() == [2, 1]


def test_without_a_log_a_database_stays_small(database):
    agent = pb.Agent(COINS, ARMS, 0, False, store=database, keep_log=False, max_remembered=100)
    for _ in range(3):
        agent.observe_many(agent.choose_many(count=1000)["id"], np.ones(1000))
    with connected(database) as connection:
        assert connection.scalar(sa.text("SELECT count(*) FROM ppl_bandits_decisions")) == 100
    assert agent.summary()["count"].sum() == 3000


@pytest.mark.verify
def test_a_first_fraction_reaches_the_other_workers(database):
    one, other = (pb.Agent(LINEAR, ["a"], store=database) for _ in range(2))
    ids = one.choose([1, 2]).id, other.choose([0.5, 1]).id
    other.observe(ids[0], 3.0)
    one.observe(ids[1], 1.0)
    expected, _ = ridge(np.array([[1, 2], [0.5, 1]]), np.array([3.0, 1]), 1, np.eye(2))
    np.testing.assert_allclose(other.posterior.moments()[0]["weights"][0], expected)


def test_a_history_is_shared_but_not_sent_again_with_each_row(database):
    policy, rng = pb.Thompson(pb.models.gaussian, pb.Laplace()), np.random.default_rng(0)
    one, other = (pb.Agent(policy, ["a"], store=database) for _ in range(2))
    rewards = rng.normal(size=4000)
    one.learn(["a"] * 3999, rewards[1:])
    other.observe(one.choose().id, rewards[0])
    assert one.posterior.moments()[0]["mean"][0] == pytest.approx(rewards.sum() / 4001)
    with connected(database) as connection:
        sizes = "SELECT sum(length(content)) FROM ppl_bandits_snapshots"
        newest = f"{sizes} WHERE version = (SELECT version FROM ppl_bandits_experiments)"
        assert connection.scalar(sa.text(newest)) < connection.scalar(sa.text(sizes)) / 2


@pytest.mark.both_stacks
def test_a_file_of_format_1_moves_into_a_store_and_out_again(database, tmp_path):
    path, policy = FIXTURES / "format-1" / "counts.agent", story.POLICIES["counts"]
    alone, moved = pb.Agent.load(path, policy), pb.Agent.load(path, policy, store=database)
    with pytest.raises(ValueError, match="already has an experiment"):
        pb.Agent.load(path, policy, store=database)
    assert story.play(moved, range(50, 60)) == story.play(alone, range(50, 60))
    for twin in (copy.deepcopy(moved), pickle.loads(pickle.dumps(moved))):
        assert twin._worker.store.address == moved._worker.store.address
    moved.save(tmp_path / "agent")
    again = pb.Agent.load(tmp_path / "agent", policy)
    assert story.play(again, range(60, 70)) == story.play(alone, range(60, 70))
    pd.testing.assert_frame_equal(again.log().to_frame(), alone.log().to_frame())


def test_a_stored_reward_whose_snapshot_is_not_is_learnt_by_the_next_call(database, monkeypatch):
    agent = pb.Agent(COINS, ARMS, store=database)
    id = agent.choose(eligible=["a"]).id
    with monkeypatch.context() as patch:
        patch.setattr(following.Follower, "_can_wait", lambda *_: False)
        patch.setattr(queries, "STANDING", sa.text("SELECT * FROM a_table_that_is_not_there"))
        agent.observe(id, 1)
        assert "Learning has failed" in agent.health.problems[0]
    assert agent.summary()["mean"]["a"] == pytest.approx(2 / 3, abs=0.01)
    assert agent.health.ok


@pytest.mark.verify
def test_four_workers_lose_nothing_while_one_is_killed_and_the_server_restarts(
    database, tmp_path, request
):
    context, rng = multiprocessing.get_context("forkserver"), np.random.default_rng(0)
    context.set_forkserver_preload(["ppl_bandits", "ppl_bandits.agent.store.sql.opening"])
    numbers = itertools.count()

    def started(learning):
        number = next(numbers)
        process = context.Process(target=serving.serve, args=(database, tmp_path, number, learning))
        process.start()
        return process, tmp_path / f"{number}.notes"

    def wait_for_more_work():
        sizes = [notes.stat().st_size if notes.exists() else 0 for _, notes in workers]
        deadline = time.monotonic() + 240
        for size, (process, notes) in zip(sizes, workers, strict=True):
            while not notes.exists() or notes.stat().st_size < size + 1000:
                assert process.is_alive()
                assert time.monotonic() < deadline
                time.sleep(0.02)

    workers = [started(learning) for learning in ("inline", "inline", "background", "off")]
    try:
        for kill in range(3):
            wait_for_more_work()
            time.sleep(rng.uniform(0, 0.2))
            workers[0][0].kill()
            workers[0][0].join()
            workers[0] = started("inline")
            if kill == 1 and database.startswith("postgresql"):
                with down(database, request):
                    time.sleep(0.2)
        wait_for_more_work()
    finally:
        for process, _ in workers:
            process.kill()
            process.join()

    chosen, observed = serving.acknowledged(tmp_path)
    agent = pb.Agent(COINS, ARMS, store=database)
    assert counts(agent) == counts_of(agent.log())
    rows = agent.log().to_frame().set_index("id")
    assert rows.index.is_unique
    assert rows["reward"][list(observed)].to_dict() == observed
    agent.observe_many(list(chosen), [serving.reward_of(*pair) for pair in chosen.items()])
    assert agent.log().to_frame().set_index("id")["arm"][list(chosen)].to_dict() == chosen
    fitted = pb.fit(COINS.model, log=agent.log()).moments()
    np.testing.assert_allclose(agent.posterior.moments()[0]["rate"], fitted[0]["rate"], 1e-9)


IDS = st.one_of(st.integers(1, 8), st.sampled_from(["u", "v"]))
REWARDS = st.sampled_from([0, 1, 1, 0, 2])


class SameCalls(RuleBasedStateMachine):
    """Gives each call to an agent on every store, and keeps its own count of the rewards."""

    stores, names = (), itertools.count()

    @initialize(
        window=st.sampled_from([None, 3]),
        refit_every=st.sampled_from([1, 3]),
        sticky=st.booleans(),
        learning=st.sampled_from(["inline", "off"]),
    )
    def start(self, **options):
        self.now, self.window, name = 0, options["window"], str(next(self.names))
        places = [{"seed": stream_of(0, name)}]  # an agent in memory has no name to mix in
        places += [{"store": store, "name": name, "seed": 0} for store in self.stores]
        self.agents = [pb.Agent(COINS, ARMS, **options, **place) for place in places]
        self.pruned, self.past = False, {}

    def same(self, call):
        def outcome(agent):
            try:
                found = call(agent)
            except ValueError as error:
                return None, str(error)
            return found.to_dict() if isinstance(found, pd.DataFrame) else found, None

        first, *others = map(outcome, self.agents)
        assert all(other == first for other in others)
        return first[1] is None

    @rule(own=st.sampled_from([None, None, "u", "v"]), wait=st.sampled_from([0, 1, 2, 500]))
    def choose(self, own, wait):
        self.now += wait % 500
        self.same(lambda agent: agent.choose(id=own, time=self.now + wait // 500 * 500))

    @rule(own=st.sampled_from(["u", "v"]), arm=st.sampled_from(ARMS))
    def offer_one(self, own, arm):
        self.same(lambda agent: agent.choose(id=own, eligible=[arm], time=self.now))

    @rule()
    def choose_slate(self):
        self.same(lambda agent: agent.choose_slate(2, time=self.now))

    @rule(id=IDS, reward=st.one_of(REWARDS, st.lists(REWARDS, min_size=2, max_size=2)))
    def observe(self, id, reward):
        self.same(lambda agent: agent.observe(id, reward))

    @rule(pairs=st.lists(st.tuples(st.integers(1, 4), REWARDS), max_size=3), wait=st.integers(0, 4))
    def observe_many(self, pairs, wait):
        self.now += wait
        ids, rewards = [id for id, _ in pairs], [reward for _, reward in pairs]
        self.same(lambda agent: agent.observe_many(ids, rewards, time=self.now))

    @rule(id=st.integers(1, 2), reward=REWARDS)
    def learn(self, id, reward):
        if self.same(lambda agent: agent.learn(["a"], [reward], id=id)):
            self.past[id] = reward

    @rule(wait=st.integers(0, 4))
    def update(self, wait):
        self.now += wait
        self.same(lambda agent: agent.update(self.now))

    @rule(keep=st.integers(0, 3))
    def prune(self, keep):
        self.pruned = self.same(lambda agent: agent.prune(keep=keep))

    @rule(id=IDS, event=st.integers(1, 2), reward=st.sampled_from([0, 1]))
    def add(self, id, event, reward):
        self.same(lambda agent: agent.observe(id, reward, add=True, event=event))

    @rule(id=IDS)
    def retract(self, id):
        self.same(lambda agent: agent.retract(ids=[id]))

    @rule(id=st.integers(1, 2))
    def retract_batch(self, id):
        if self.same(lambda agent: agent.retract(batch=id)):
            del self.past[id]

    @rule(arm=st.sampled_from([None, None, "b"]))
    def pause(self, arm):
        self.same(lambda agent: agent.pause(arm) if arm else agent.resume())

    @rule()
    def look(self):
        self.same(lambda agent: (repr(agent), agent.summary().to_dict()))
        self.same(lambda agent: agent.log().to_frame())

    def teardown(self):
        if hasattr(self, "agents"):
            self.look()
            self.same(counts)
            if not self.pruned:
                expected, rewards = np.array(counts_of(self.agents[0].log())), [*self.past.values()]
                expected[:, 0] += rewards.count(1), rewards.count(0)
                assert counts(self.agents[0]) == expected.tolist()
            for agent in self.agents:
                agent.close()


@pytest.mark.verify
def test_the_stores_agree_on_any_calls(request, monkeypatch):
    monkeypatch.setattr(chooser, "_unused_id", lambda: 1)  # so that the agents' ids agree
    kinds = ["sqlite", *["postgresql"] * ("PPL_BANDITS_POSTGRES" in os.environ)]
    monkeypatch.setattr(SameCalls, "stores", [location(kind, request) for kind in kinds])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pb.InferenceWarning)
        run_state_machine_as_test(
            SameCalls, settings=settings(max_examples=15, stateful_step_count=40)
        )


def test_workers_that_meet_different_levels_at_once_agree_on_their_codes(database, monkeypatch):
    policy = pb.Thompson(by_city)
    one, two = (pb.Agent(policy, ["a"], store=database) for _ in range(2))
    one.observe(one.choose({"city": "Lima"}).id, 1)
    with pytest.raises(ValueError, match="used before"):
        two.choose({"city": "Bern"}, id=two.choose({"city": "Lima"}).id)
    one.summary({"city": "Lima"})  # it is not alone, so it will not mind that others write
    draw_rows = chooser.draw_rows

    def overtaken(*args):
        monkeypatch.setattr(chooser, "draw_rows", draw_rows)
        two.observe(two.choose({"city": "Oslo"}).id, 1)
        return draw_rows(*args)

    monkeypatch.setattr(chooser, "draw_rows", overtaken)
    two.observe(one.choose({"city": "Pune"}).id, 0)
    two.summary({"city": "Atlantis"})
    with pb.Agent(policy, ["a"], store=database) as later:
        for agent in (one, two, later):
            log = agent.log()
            assert log.categories == {"city": ["Lima", "Oslo", "Pune"]}
            assert log.to_frame()[["city", "reward"]].to_numpy().tolist() == [
                ["Lima", 1],
                ["Oslo", 1],
                ["Pune", 0],
            ]
            assert agent.summary({"city": "Pune"})["mean"]["a"] == pytest.approx(1 / 3, abs=0.01)
    one.close()
    two.close()


@pytest.mark.verify
@pytest.mark.parametrize("learning", ["inline", "background"])
def test_racing_workers_credit_each_level_with_its_own_rewards(store, learning):
    policy = pb.Thompson(by_city)
    first = pb.Agent(policy, ["a"], store=store, learning=learning)
    others = (pb.Agent(policy, ["a"], store=store, learning=learning) for _ in range(3))
    agents = [first, *others] if store else [first] * 4

    def serve(worker):
        # Each worker has cities of its own and shares others. The even ones always pay.
        for number in range(20):
            for city in (1000 * (worker + 1) + number, number):
                context = {"city": f"city {city}"}
                if worker == 3:
                    agents[worker].learn(["a"], [1 - city % 2], [context])
                else:
                    agents[worker].observe(agents[worker].choose(context).id, 1 - city % 2)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(serve, range(4)))
    for agent in agents:
        agent.update()
        cities = np.array([int(x.split()[1]) for x in agent.posterior.categories["city"]])
        rows = np.where(cities < 1000, 4, 1)
        wins, losses = agent._worker.store.snapshot.state.posterior
        assert len(set(cities)) == len(cities) == 100
        assert wins[:100].tolist() == (rows * (1 - cities % 2)).tolist()
        assert losses[:100].tolist() == (rows * (cities % 2)).tolist()
    for agent in agents:
        agent.close()
