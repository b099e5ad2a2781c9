"""Another worker acts in the middle of a slow call."""

import pytest
from stores import ARMS, COINS, back_up, by_city, counts, counts_of, learnt, play

import ppl_bandits as pb
from ppl_bandits.agent.learning import revising, starting_over
from ppl_bandits.agent.serving import chooser
from ppl_bandits.agent.store.sql import contents, following


def after(monkeypatch, owner, name, meanwhile):
    """Have something happen once, as the next call of a function returns."""
    function = getattr(owner, name)

    def overtaken(*args, **named):
        monkeypatch.setattr(owner, name, function)
        result = function(*args, **named)
        meanwhile()
        return result

    monkeypatch.setattr(owner, name, overtaken)


def test_a_late_delivery_during_a_retraction_is_learnt(database, monkeypatch):
    operator = pb.Agent(COINS, ARMS, store=database, window=5)
    worker = pb.Agent(COINS, store=database, learning="off")
    worker.choose_many(ids=["bot", "buyer"], eligible=["a"], time=0)
    operator.update(10)
    after(monkeypatch, contents, "read", lambda: worker.observe("buyer", 1, time=1))
    operator.retract(ids=["bot"])
    assert counts(operator) == counts_of(operator.log()) == [[1, 0, 0], [0, 0, 0]]


def test_what_others_learn_during_a_retraction_is_not_undone(database, monkeypatch):
    operator, worker = (pb.Agent(COINS, ARMS, store=database) for _ in range(2))
    ids = play(worker, "a", [1])
    after(monkeypatch, starting_over, "without", lambda: worker.learn(["b"], [9], trials=10))
    operator.retract(ids=ids)
    assert learnt(worker) == [[0, 9, 0], [0, 1, 0]]


def test_without_a_log_what_others_learn_and_drop_during_a_revision_stays(database, monkeypatch):
    monkeypatch.setattr(following, "_FORGETS_EVERY", 1)
    options = {"store": database, "keep_log": False, "max_remembered": 1}
    operator, worker = (pb.Agent(COINS, ARMS, **options) for _ in range(2))
    worker.learn(["a"], [1], id="first")

    def meanwhile():
        worker.learn(["b"], [9], trials=10, id="second")
        play(worker, "c", [0, 0])
        worker.update()

    after(monkeypatch, revising, "with_arm", meanwhile)
    operator.add_arm("d")
    assert counts(operator) == counts(worker) == [[1, 9, 0, 0], [0, 1, 2, 0]]


def test_a_restore_in_the_middle_of_a_choice_stores_no_undone_level(database, request, monkeypatch):
    one, other = (pb.Agent(pb.Thompson(by_city), ["a"], store=database) for _ in range(2))
    play(one, "a", [1], context={"city": "Lima"})
    restore = back_up(database, request)
    play(other, "a", [1], context={"city": "Oslo"})
    one.summary({"city": "Lima"})  # it is not alone, so it will not mind that others write
    after(monkeypatch, chooser, "draw_rows", restore)
    play(one, "a", [0], context={"city": "Oslo"})
    rows = other.log().to_frame()[["city", "reward"]].values.tolist()
    assert rows == [["Lima", 1], ["Oslo", 0]]


@pytest.mark.parametrize("first", ["pause", "remove_arm"])
def test_an_arm_is_not_both_paused_on_and_removed(database, first, monkeypatch):
    one, other = (pb.Agent(COINS, ARMS, store=database) for _ in range(2))
    after(monkeypatch, one._worker.store, "begin", lambda: getattr(other, first)("c"))
    with pytest.raises(ValueError, match=r"paused on 'c'|'c' was removed"):
        (one.remove_arm if first == "pause" else one.pause)("c")


def test_a_repeat_learns_what_its_first_call_did_not_live_to(database):
    dying, living = (pb.Agent(COINS, ARMS, store=database, learning=x) for x in ("off", "inline"))
    (id,) = play(dying, "a", [1])
    living.observe(id, 1)
    assert learnt(living)[0] == [1, 0, 0]
    dying.learn(["b"], [1], id="march")
    living.learn(["b"], [1], id="march")
    assert learnt(living)[0] == [1, 1, 0]


def test_decisions_that_wait_for_a_commit_are_in_no_save(tmp_path, monkeypatch):
    agent = pb.Agent(COINS, ARMS, store=tmp_path / "a.db")
    commits = agent._worker.store.commits
    commit = commits.commit
    monkeypatch.setattr(commits, "commit", lambda x: (agent.save(tmp_path / "agent"), commit(x)))
    agent.choose()
    assert "0 decisions" in repr(pb.Agent.load(tmp_path / "agent", COINS))
    assert agent.summary()["pending"].sum() == 1
