"""Public tables as they come, with no declared levels and no preprocessing."""

import functools

import pandas as pd
import pytest

import ppl_bandits as pb


@pytest.mark.verify
@pytest.mark.filterwarnings("ignore::ppl_bandits.InferenceWarning")  # there are only 40 clicks
def test_the_open_bandit_sample_runs_from_its_files_to_a_comparison(real_data):
    users = [f"user_feature_{n}" for n in range(4)]
    past, trial = (
        pb.read_log(real_data / "obd" / name, "item_id", "click", "propensity_score", users)
        for name in ("bts.csv.gz", "random.csv.gz")
    )
    model = functools.partial(pb.models.logistic_per_arm, intercept=True)
    agent = pb.Agent(pb.Thompson(model), trial.arms)
    agent.learn(past)
    table = pb.compare_policies({"uniform": [1 / 80] * 80, "learnt": agent}, trial)

    rows = trial.to_frame()
    clicked = rows[rows["reward"] == 1]
    chances = agent.probabilities(clicked[users])
    expected = sum(chances.loc[row, arm] for row, arm in clicked["arm"].items()) * 80 / len(rows)
    assert table.value["uniform", "ips"] == pytest.approx(len(clicked) / len(rows))
    # Each of 38 chances near 1/160 is tallied from 200 draws, which leaves an error of 15%.
    assert table.value["learnt", "ips"] == pytest.approx(expected, rel=0.5)
    assert agent.posterior.categories == past.categories


@pytest.mark.verify
@pytest.mark.filterwarnings("ignore::ppl_bandits.ModelWarning")  # the rewards are not Normal
def test_an_agent_serves_the_mushroom_table_row_by_row(real_data):
    table = pd.read_csv(real_data / "mushroom.csv.gz", na_values="?")
    edible = table.pop("edibility") == "e"
    model = functools.partial(pb.models.linear_per_arm, noise=0.3)
    agent = pb.Agent(pb.Thompson(model), ["eat", "leave"], propensities=False)
    right = []
    for row, good in zip(table.to_dict("records"), edible, strict=True):
        decision = agent.choose(row)
        right.append((decision.arm == "eat") == good)
        agent.observe(decision.id, right[-1])

    assert sum(right[-2000:]) > 0.95 * 2000
    log = agent.log()
    assert set(log.categories["stalk-root"]) == {"b", "c", "e", "r", None}
    pd.testing.assert_frame_equal(log.to_frame()[table.columns], table)
