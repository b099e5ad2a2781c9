import collections
import contextlib
import copy
import functools
import json
import pathlib
import pickle
import sqlite3
import subprocess
import sys
import zipfile

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import story
from checks import ridge

import ppl_bandits as pb
from ppl_bandits.agent.saving import archive, saved_keys
from ppl_bandits.policies.model_free import Tally
from ppl_bandits.system import files

pytestmark = pytest.mark.both_stacks

TESTS = pathlib.Path(__file__).parents[1]
CONTEXT = {"device": "desk", "size": 1.0}


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        cwd=TESTS / "support",
        capture_output=True,
        check=False,
    )


@pytest.mark.parametrize("name", story.POLICIES)
def test_saves_and_copies_change_nothing_and_old_files_open(name, tmp_path):
    unbroken = story.born(name)
    story.play(unbroken, range(50))
    unbroken.save(tmp_path / "agent")
    loaded = pb.Agent.load(tmp_path / "agent", story.POLICIES[name])
    twins = loaded, copy.deepcopy(unbroken), pickle.loads(pickle.dumps(unbroken))
    later = story.play(unbroken, range(50, 100))
    for twin in twins:
        assert story.play(twin, range(50, 100)) == later
        pd.testing.assert_frame_equal(twin.log().to_frame(), unbroken.log().to_frame())

    # The file of format 1 must hold what its own log teaches, and go on from there.
    old = pb.Agent.load(TESTS / "fixtures" / "format-1" / f"{name}.agent", story.POLICIES[name])
    old.update()
    rows = old.log().to_frame()
    assert len(rows) == 47
    if name != "ucb":  # which has no summary
        assert old.summary(CONTEXT)["count"].to_dict() == rows["arm"].value_counts().to_dict()
    if name in ("laplace", "online", "sparse", "svi"):
        own = rows[(rows["arm"] == "red") & (rows["device"] == "desk")]
        mean = own["size"] @ own["reward"] / (1 + own["size"] @ own["size"])
        assert old.summary(CONTEXT).loc["red", "mean"] == pytest.approx(mean, abs=0.04)
    assert len(story.play(old, range(50, 55))) == 5


def test_a_new_process_makes_the_same_choices(tmp_path):
    names, agents = ["counts", "nuts"], {}
    for name in names:
        agents[name] = story.born(name)
        story.play(agents[name], range(50))
    agents["counts"].save(tmp_path / "counts")
    (tmp_path / "nuts").write_bytes(pickle.dumps(agents["nuts"]))
    code = (
        "import json, pickle, sys, story, ppl_bandits as pb; "
        "agents = pb.Agent.load(sys.argv[1], story.POLICIES['counts']), "
        "pickle.load(open(sys.argv[2], 'rb')); "
        "print(json.dumps([story.play(agent, range(50, 100)) for agent in agents]))"
    )
    assert json.loads(python(code, *(tmp_path / name for name in names)).stdout) == [
        story.play(agents[n], range(50, 100)) for n in names
    ]


@pytest.fixture
def saved(tmp_path):
    agent = pb.Agent(pb.Thompson(pb.models.bernoulli), ["a", "b"])
    agent.learn(["a"] * 3, [1, 1, 0])
    agent.save(tmp_path / "agent")
    return tmp_path / "agent"


def test_a_process_killed_while_saving_leaves_the_old_file(saved):
    before = saved.read_bytes()
    code = (
        "import os, sys, numpy, ppl_bandits as pb; agent = pb.Agent(pb.Uniform(), [1, 2]); "
        "numpy.save = lambda *a, **k: os.kill(os.getpid(), 9); agent.save(sys.argv[1])"
    )
    assert python(code, saved).returncode == -9
    assert saved.read_bytes() == before
    assert len(list(saved.parent.glob("*.partial"))) == 1
    pb.Agent(pb.Uniform(), [1]).save(saved)
    assert list(saved.parent.iterdir()) == [saved]


def test_any_damage_is_an_error_or_harmless(saved):
    whole, policy = saved.read_bytes(), pb.Thompson(pb.models.bernoulli)
    expected, refusals = pb.Agent.load(saved, policy).summary(), []
    for place in np.random.default_rng(0).integers(len(whole), size=30):
        for broken in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :],
        ):
            saved.write_bytes(broken)
            try:
                pd.testing.assert_frame_equal(pb.Agent.load(saved, policy).summary(), expected)
            except ValueError as error:
                refusals.append(str(error))
    assert len(refusals) > 30
    assert all("is damaged" in refusal for refusal in refusals)


def test_a_newer_format_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "agent", "w") as archive:
        archive.writestr("agent.json", json.dumps({"format": "ppl_bandits.Agent", "version": 99}))
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        pb.Agent.load(tmp_path / "agent", pb.Uniform())


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (
            pb.Thompson(functools.partial(pb.models.bernoulli, alpha=1.01)),
            "a prior or a likelihood",
        ),
        (pb.Thompson(pb.models.gaussian), "its sites were"),
        (pb.Thompson(pb.models.linear), "different model"),
        (pb.UCB(), "different policy"),
    ],
)
def test_another_model_is_refused(saved, policy, message):
    with pytest.raises(ValueError, match=message):
        pb.Agent.load(saved, policy)


def test_a_renamed_function_and_a_new_floor_load(saved):
    def renamed(arm, num_arms, reward=None):
        pb.models.bernoulli(arm, num_arms, reward)

    agent = pb.Agent.load(saved, pb.Thompson(renamed, floor=0.1))
    assert agent.summary().loc["a", "mean"] == pytest.approx(0.6, abs=0.01)


@pytest.mark.verify
def test_swapped_columns_are_another_model(tmp_path):
    def reading(*columns):
        return pb.Thompson(
            lambda context, reward=None: pb.models.linear(
                dict(enumerate(context[column] for column in columns)), reward
            )
        )

    agent = pb.Agent(reading("x", "y"), ["a"])
    agent.choose({"x": 1.0, "y": 1.0})
    agent.save(tmp_path / "agent")
    with pytest.raises(ValueError, match="different model"):
        pb.Agent.load(tmp_path / "agent", reading("y", "x"))


def edited(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members["agent.json"])
    change(document)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"agent.json": json.dumps(document)}).items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("part", "key", "value", "message"),
    [
        ("arms", "names", ["a", "a"], "listed twice"),
        ("arms", "names", ["a", None], "string or a number"),
        ("arms", "names", ["a"], "same length"),
        ("arms", "active", [False, False], "no arm"),
        ("settings", "refit_every", 0, "refit_every must be"),
        ("settings", "window", -1, "window must be"),
        ("settings", "seed", -1, "seed must be"),
        ("settings", "max_pending", "many", "max_pending must be"),
        ("counters", "decisions", -1, "counter must be"),
        ("decisions", "ids", [1], "differ in number"),
        ("policy", "state", None, "damaged"),
    ],
)
def test_a_load_checks_what_the_constructor_checks(saved, part, key, value, message):
    edited(saved, lambda document: document[part].update({key: value}))
    with pytest.raises(ValueError, match=message):
        pb.Agent.load(saved, pb.Thompson(pb.models.bernoulli))


def test_a_save_leaves_the_draft_of_a_live_writer_alone(saved):
    with files.replacing(saved) as draft:
        draft.write(b"the later one")
        pb.Agent(pb.Uniform(), [1]).save(saved)
    assert saved.read_bytes() == b"the later one"


def test_the_saved_keys_do_not_follow_a_rename(monkeypatch):
    renamed = collections.namedtuple("Renamed", "a b c d e")
    monkeypatch.setitem(saved_keys.STATES, renamed, saved_keys.STATES[Tally])
    state = renamed(0, {"own": 1}, None, (2,), 3)
    assert saved_keys.state_keys(state) == ["total", "plays.own", "now.0", "key"]


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_keeps_its_coding_of_text(version, tmp_path):
    agent = pb.Agent.load(TESTS / "fixtures" / f"format-{version}" / "text.agent", story.ON_TEXT)
    agent.add_arm("new")
    agent.save(tmp_path / "again")
    rows = agent.log().to_frame().query("arm == 'a'")
    city, size = (rows[c].map(story.LEVELS[c].index).to_numpy() for c in ("city", "size"))
    x = np.column_stack([city if version == 1 else np.eye(3)[city], size])
    expected, _ = ridge(x, rows["reward"].to_numpy(), 1, np.eye(x.shape[1]))
    for one in (agent, pb.Agent.load(tmp_path / "again", story.ON_TEXT)):
        np.testing.assert_allclose(one.posterior.moments()[0]["weights"][0], expected)


def test_a_copy_keeps_the_model_as_it_was_read():
    prior = {"alpha": 9.0}
    policy = pb.Thompson(
        lambda arm, num_arms, reward=None: pb.models.bernoulli(arm, num_arms, reward, **prior),
        scale=lambda step: 1 + 1 / step,
    )
    agent = pb.Agent(policy, ["a"])
    agent.team = ["growth"]
    prior["alpha"] = 1.0
    for twin in (copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))):
        twin.observe(twin.choose().id, 0)
        twin.team.append("copy")
        assert twin.summary()["mean"]["a"] == pytest.approx(9 / 11, abs=0.005)
    assert (agent.summary()["count"]["a"], agent.team) == (0, ["growth"])


def test_a_format_1_agent_whose_first_index_was_negative_opens():
    path = TESTS / "fixtures" / "format-1" / "negative.agent"
    agent = pb.Agent.load(path, story.POLICIES["counts"])  # it learnt one click at device -1
    assert agent.summary({"device": 1})["mean"]["a"] == pytest.approx(2 / 3, abs=0.01)


def test_a_row_that_was_left_out_stays_in_the_health(tmp_path):
    policy = pb.Thompson(pb.models.linear_per_arm)
    agent = pb.Agent(policy, ["a", "b"])
    with pytest.warns(pb.InferenceWarning, match="did not learn that row"):
        agent.learn(["a"], [1.0], [1e200])
    agent.learn(["a"], [1.0], [1.0])
    agent.save(tmp_path / "agent")
    for one in (agent, pb.Agent.load(tmp_path / "agent", policy)):
        assert "did not learn that row" in one.health.problems[0]
        assert not one.should_stop(expected_loss=1e9, context=1.0)


def test_a_decision_made_at_random_stays_in_the_health_for_a_while():
    agent = pb.Agent(pb.Thompson(pb.models.hilbert_gp_per_arm), ["a", "b"], propensities=False)
    agent.observe(agent.choose(0.5).id, 1.0)
    assert agent.health.ok
    with pytest.warns(pb.InferenceWarning, match="made at random"):
        agent.choose(5.0)
    agent.observe(agent.choose(0.5).id, 1.0)
    assert "made at random" in agent.health.problems[0]
    agent.choose_many(np.zeros(1000))
    assert agent.health.ok


COINS = pb.Thompson(pb.models.bernoulli)


def codes(agent):
    return [problem.code for problem in agent.health.found]


@pytest.mark.parametrize(("version", "code"), [(2, "unknown"), (3, "rewards.not_amended")])
def test_a_saved_problem_is_neither_lost_nor_doubled(version, code, tmp_path):
    """Each file closed the decisions 1 to 3, pruned the first, and got a reward for the second."""
    agent = pb.Agent.load(TESTS / "fixtures" / f"format-{version}" / "doubts.agent", COINS)
    assert codes(agent) == [code]
    agent.observe(3, 1, time=5)  # the same problem again, which must bring no second warning
    agent.update(time=30)
    agent.observe(agent.choose(time=30).id, 1)
    agent.update(time=50)
    agent.save(tmp_path / "again")
    for one in (agent, pb.Agent.load(tmp_path / "again", COINS)):
        assert (codes(one), one.dropped) == ([code], 2)


@pytest.mark.filterwarnings("ignore:Some rewards came inside their windows")
def test_a_stores_problems_open_with_or_without_their_codes(tmp_path):
    store = tmp_path / "a.db"
    pb.Agent.load(TESTS / "fixtures" / "format-3" / "doubts.agent", COINS, store=store).close()
    with pb.Agent(COINS, [], store=store) as agent:
        assert codes(agent) == ["rewards.not_amended"]
        (sentence,) = agent.health.problems

    parts = {}
    with contextlib.closing(sqlite3.connect(store)) as database, database:
        for name in ("totals", "progress"):
            query = "SELECT content FROM ppl_bandits_snapshots WHERE part = ?"
            part = archive.loads(database.execute(query, [name]).fetchone()[0])
            parts[name] = {key: x for key, x in part.items() if key != "codes"}
            change = "UPDATE ppl_bandits_snapshots SET content = ? WHERE part = ?"
            database.execute(change, [archive.dumps(parts[name]), name])
    assert parts["totals"]["lasting"] == [sentence]
    assert parts["progress"]["problems"] == [[sentence, False]]
    with pb.Agent(COINS, [], store=store) as agent:
        assert (codes(agent), agent.health.problems) == (["unknown"], [sentence])


def test_the_warnings_that_an_agent_must_recognise_get_their_codes_from_format_2(tmp_path):
    path = tmp_path / "agent"
    path.write_bytes((TESTS / "fixtures" / "format-2" / "doubts.agent").read_bytes())
    warned = ["ModelWarning", "Most decisions have had no reward, and nearly all..."]
    doubts = [["Some decisions were made at random.", 1000]]
    edited(path, lambda saved: saved.update(warned=saved["warned"] + warned, doubts=doubts))
    agent = pb.Agent.load(path, COINS)
    assert agent._worker.doubts.has_warned("model.misfit")
    assert agent._worker.doubts.has_warned("rewards.only_successes")
    with pytest.warns(pb.InferenceWarning, match="made at random"):
        assert codes(agent) == ["unknown", "unknown"]


@pytest.mark.verify(but=["waits"])
@pytest.mark.parametrize("name", story.UNPAIRED)
def test_an_agent_keeps_its_plan_when_a_pair_is_added(name, tmp_path):
    policy = story.UNPAIRED[name]
    old = pb.Agent.load(TESTS / "fixtures" / "format-2" / f"{name}.agent", policy)
    old.save(tmp_path / "again")
    agent = pb.Agent.load(tmp_path / "again", policy)
    assert agent.posterior.method == "NUTS"
    assert list(agent.choose_many(count=20)["arm"]) == list(old.choose_many(count=20)["arm"])
    sampled = agent.posterior.moments()

    agent.switch(policy)  # which learns the rows again under today's plan
    means, sds = agent.posterior.moments()
    for latent, mean in means.items():
        # A pool holds 1,024 correlated draws.
        assert (np.abs(sampled[0][latent] - mean) < 0.25 * sds[latent]).all()
    if name == "waits":
        assert agent.posterior.method == "Conjugate"
        assert means["chance"] == pytest.approx([22 / 34, 22 / 104], abs=0.005)


def test_a_file_names_its_plan(tmp_path):
    def hidden(arm, num_arms, reward=None):
        with numpyro.plate("arm", num_arms):
            chance = numpyro.sample("chance", dist.Beta(2, 2))
        numpyro.sample("reward", dist.Geometric(jnp.abs(chance[arm])), obs=reward)

    story.taught_waits("waits").save(tmp_path / "agent")
    with pytest.raises(ValueError, match=r"saved under the plan \(exact\).* gets \(nuts, "):
        pb.Agent.load(tmp_path / "agent", pb.Thompson(hidden))
