import functools
import json
import pathlib
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
import story

import ppl_bandits as pb

HERE = pathlib.Path(__file__).parent
CONTEXT = {"device": "desk", "size": 1.0}


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        cwd=HERE,
        capture_output=True,
        check=False,
    )


@pytest.mark.parametrize("name", story.POLICIES)
def test_a_save_and_a_load_change_nothing_and_old_files_open(name, tmp_path):
    unbroken = story.born(name)
    story.play(unbroken, range(50))
    unbroken.save(tmp_path / "agent")
    loaded = pb.Agent.load(tmp_path / "agent", story.POLICIES[name])
    assert story.play(loaded, range(50, 100)) == story.play(unbroken, range(50, 100))
    pd.testing.assert_frame_equal(loaded.log().to_frame(), unbroken.log().to_frame())

    # The file of format 1 must hold what its own log teaches, and go on from there.
    old = pb.Agent.load(HERE / "fixtures" / "format-1" / f"{name}.agent", story.POLICIES[name])
    old.update()
    rows = old.log().to_frame()
    assert len(rows) == 47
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
        agents[name].save(tmp_path / name)
    code = (
        "import json, sys, story, ppl_bandits as pb; print(json.dumps([story.play(pb.Agent.load("
        "f'{sys.argv[1]}/{n}', story.POLICIES[n]), range(50, 100)) for n in sys.argv[2:]]))"
    )
    assert json.loads(python(code, tmp_path, *names).stdout) == [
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
