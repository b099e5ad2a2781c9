"""Workers that follow each other, and a backup that is restored under them."""

import os

import numpy as np
import pytest
from stores import (
    ARMS,
    COINS,
    back_up,
    by_city,
    copy_database,
    counts,
    counts_of,
    learnt,
    play,
    together,
)

import ppl_bandits as pb
from ppl_bandits.agent.store.database import schema
from ppl_bandits.agent.store.sql import following, link


@pytest.mark.parametrize("most_queued", [2000, 2])
def test_each_decision_knows_every_reward_that_any_worker_has_taken(
    database, most_queued, monkeypatch
):
    monkeypatch.setattr(following, "_UNSHARED", 5)
    monkeypatch.setattr(link, "_MOST_QUEUED", most_queued)
    agents = [
        pb.Agent(COINS, ARMS, store=database, learning=x) for x in ("inline", "inline", "off")
    ]
    rng = np.random.default_rng(0)
    expected = np.zeros((2, 3))
    for chooser, observer in rng.integers(0, (3, 2), (25, 2)).repeat(rng.integers(1, 6, 25), 0):
        decision = agents[chooser].choose()
        drawn_from = agents[chooser]._worker.store.snapshot.state.posterior
        assert np.array(drawn_from).tolist() == expected.tolist()
        reward = int(rng.integers(2))
        agents[observer].observe(decision.id, reward)
        expected[1 - reward, ARMS.index(decision.arm)] += 1
    assert learnt(pb.Agent(COINS, store=database)) == expected.tolist()


def test_a_checkpoint_from_an_old_snapshot_is_refused(database, monkeypatch):
    one, other = (pb.Agent(COINS, ARMS, store=database, learning="off") for _ in range(2))
    play(one, "a", [1])
    cut = following.parts.cut

    def overtaken(*arguments):
        monkeypatch.undo()
        other.add_arm("d")
        return cut(*arguments)

    monkeypatch.setattr(following.parts, "cut", overtaken)
    one.update()
    assert learnt(one) == learnt(pb.Agent(COINS, store=database)) == [[1, 0, 0, 0], [0] * 4]


def test_calls_from_threads_share_a_commit_and_a_bad_one_fails_alone(database, monkeypatch):
    agent = pb.Agent(COINS, ARMS, store=database)
    first, second = (agent.choose(eligible=["a"]).id for _ in range(2))
    commits = agent._worker.store.commits
    sizes = []
    send = commits._send
    monkeypatch.setattr(commits, "_send", lambda writes: (sizes.append(len(writes)), send(writes)))

    found = together(
        agent, *[[agent.choose]] * 4, [agent.observe, first, 1], [agent.observe, second, 2]
    )
    assert sizes == [5]
    assert len({decision.id for decision in found[:4]}) == 4
    assert "outside the support" in str(found[-1])
    found = together(agent, [agent.observe, second, 0], [agent.observe, second, 1], [agent.choose])
    assert sum("already has the reward" in str(outcome) for outcome in found) == 1
    assert agent.summary()[["count", "pending"]].sum().tolist() == [2, 5]
    assert counts(agent) == counts_of(agent.log())


@pytest.mark.parametrize("shared", [False, True], ids=["unshared", "checkpoints"])
@pytest.mark.parametrize("since", [0, 6, 9], ids=["behind", "level", "ahead"])
def test_workers_follow_a_restored_backup(database, shared, since, request, monkeypatch):
    """By the time a worker looks, others may have written as much again as it had seen."""
    if shared:
        monkeypatch.setattr(following.Follower, "_can_wait", lambda *_: False)
    idle, busy = (pb.Agent(COINS, ARMS, store=database) for _ in range(2))
    play(busy, "a", [0, 0])
    restore = back_up(database, request)
    lost = play(idle, "b", [1] * 6)
    open_and_lost = idle.choose().id
    restore()
    play(busy, "c", [0] * since)
    for id in (lost[0], open_and_lost):
        with pytest.raises(ValueError, match="unknown"):
            idle.observe(id, 1)
    play(idle, "a", [1])
    expected = [[1, 0, 0], [2, 0, since]]
    assert learnt(idle) == learnt(busy) == counts(idle) == counts_of(busy.log()) == expected
    assert learnt(pb.Agent(COINS, store=database)) == expected


def test_parts_that_a_restored_backup_has_changed_are_read_again(tmp_path, request, monkeypatch):
    """The new history has the higher version, and has never written the part with the counts."""
    database = f"sqlite:///{tmp_path}/a.db"
    idle, busy = (pb.Agent(COINS, ARMS, store=database, learning="off") for _ in range(2))
    restore = back_up(database, request)
    monkeypatch.setattr(schema, "random_step", lambda: 1)
    idle.learn(["b"], [1])
    idle.update()
    restore()
    monkeypatch.setattr(schema, "random_step", lambda: 1000)
    play(busy, "a", [1])
    busy.update()
    assert learnt(idle) == [[1, 0, 0], [0, 0, 0]]
    assert idle.summary()["count"].tolist() == [1, 0, 0]


def test_a_restored_backup_takes_back_arms_levels_and_a_pause(database, request):
    policy = pb.Thompson(by_city)
    idle, busy = (pb.Agent(policy, ["a"], store=database) for _ in range(2))
    play(idle, "a", [1], context={"city": "Lima"})
    restore = back_up(database, request)
    play(idle, "a", [1], context={"city": "Oslo"})
    idle.add_arm("lost")
    idle.pause("lost")
    restore()
    play(busy, "a", [0], context={"city": "Pune"})
    idle.observe(idle.choose({"city": "Oslo"}).id, 1)
    for agent in (idle, busy):
        rows = agent.log().to_frame()[["arm", "city", "reward"]].values.tolist()
        assert rows == [["a", "Lima", 1], ["a", "Pune", 0], ["a", "Oslo", 1]]
        assert agent.summary({"city": "Oslo"})["mean"]["a"] == pytest.approx(2 / 3, abs=0.01)


def test_a_file_that_takes_the_stores_place_is_followed_once_the_old_journal_has_gone(tmp_path):
    path = tmp_path / "a.db"
    agent = pb.Agent(COINS, ARMS, store=path)
    play(agent, "a", [0])
    copy_database(path, tmp_path / "backup")
    play(agent, "b", [1, 1])
    os.remove(path)
    with pytest.raises(pb.StoreError, match="does not exist"):
        agent.choose()
    os.replace(tmp_path / "backup", path)
    with pytest.raises(pb.StoreError, match="journal of the old file"):
        agent.choose()
    for ending in ("-wal", "-shm"):
        os.remove(f"{path}{ending}")
    play(agent, "c", [1])
    agent.close()
    assert learnt(pb.Agent(COINS, store=path)) == [[0, 0, 1], [1, 0, 0]]
