"""The shortcuts of a live agent and of per-arm draws give what the general code gives."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit

import ppl_bandits as pb
from ppl_bandits.agent import express

ONLINE = pb.Thompson(pb.models.logistic_per_arm, pb.Laplace(online=True))


def life(calls):
    """Return all that an agent answers, errors included, and what it knows at the end."""
    agent, answers = pb.Agent(ONLINE, list("abc"), propensities=20, max_pending=6), []
    for step, (call, number, value) in enumerate([("choose", 0, 1), *calls]):
        try:
            if call == "observe":
                answers.append(agent.observe(number, value))
            else:
                eligible, id = ["c", "a"] if number % 2 else None, number if value == 2 else None
                answers.append(agent.choose({"x": step / 3, "one": 1}, None, eligible, id=id))
        except ValueError as error:
            answers.append(str(error))
    return answers, agent.log().to_frame(), agent.summary({"x": 1.0, "one": 1})


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["choose", "observe"]),
            st.integers(1, 6),
            st.sampled_from([0, 1, True, 1.0, 2, 0.5, np.nan]),
        ),
        min_size=10,
        max_size=30,
    )
)
def test_single_calls_do_what_the_general_path_does(calls):
    quick = life(calls)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(express, "decide", lambda *_: None)
        patch.setattr(express, "observe", lambda *_: False)
        general = life(calls)
    assert quick[0] == general[0]
    for ours, theirs in zip(quick[1:], general[1:], strict=True):
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)


def test_a_second_agent_compiles_nothing(compilations):
    for seed in range(2):
        compilations.clear()
        agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm), ["a", "b", "c", "d"], seed)
        for _ in range(3):
            agent.observe(agent.choose([1.0, 2.0]).id, 0.5)
    assert not compilations


@pytest.mark.parametrize("scale", [1, 3])
def test_a_draw_for_each_arm_has_the_chances_of_whole_weights(scale):
    rng, context = np.random.default_rng(0), np.array([1.0, -2.0, 0.5])
    x, y = rng.normal(size=(8, 3)) + 1, rng.normal(size=8)
    agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm, scale=scale), ["taught", "new"])
    agent.learn(["taught"] * 8, y + x @ context, x)
    covariance = np.linalg.inv(np.eye(3) + x.T @ x)
    mean = context @ covariance @ x.T @ (y + x @ context)
    chance = stats.norm.cdf(mean / scale / np.sqrt(context @ (covariance + np.eye(3)) @ context))
    assert agent.probabilities(context)["taught"] == pytest.approx(chance, abs=0.02)


def test_a_draw_for_each_arm_passes_through_the_link():
    table = pb.Agent(ONLINE, ["a", "b"]).summary([0.6, 0.8])
    assert table["high"].tolist() == pytest.approx([expit(1.96)] * 2, abs=0.012)
