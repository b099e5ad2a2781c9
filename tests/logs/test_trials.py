"""A log's trials, positions and chances, from a file and back."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ppl_bandits as pb

TOTALS = pd.DataFrame(
    {
        "arm": list("abac"),
        "reward": [30, 5, 10, 0],
        "Views": [1000, 50, 200, 0],
        "slot": [1, 2, 1, 3],
    }
)
CHOICES = pd.DataFrame(
    {
        "arm": [1, 2, 3],
        "reward": [1, 0, 1],
        "pool": ["1|2", "2|3", "1|2|3"],
        "odds": [{1: 0.75, 2: 0.25}, {2: 1.0}, {1: 0.5, 3: 0.5}],
    }
)


def totals(table=TOTALS, **options):
    return pb.read_log(table, **{"trials": "views", "position": "slot"} | options)


def test_trials_and_positions_survive_a_file(tmp_path):
    (tmp_path / "log.csv").write_text("arm;reward;views;slot\na;0,5;1.200;2\nb;3;40;1\n")
    frame = totals(tmp_path / "log.csv").to_frame()
    wanted = {"position": [1, 0], "arm": ["a", "b"], "reward": [0.5, 3], "trials": [1200, 40]}
    assert frame.to_dict("list") == wanted
    frame.to_csv(tmp_path / "again.csv")
    again = pb.read_log(tmp_path / "again.csv", trials="trials", position="position")
    assert again.to_frame().to_dict("list") == wanted


def test_a_fit_counts_a_logs_trials():
    rate = pb.fit(pb.models.bernoulli, log=totals()).sample(4000)["rate"]
    exact = stats.beta([41, 6, 1], [1161, 46, 1])
    assert (np.abs(rate.mean(0) - exact.mean()) < 4 * exact.std() / 4000**0.5).all()
    with pytest.raises(ValueError, match="has its own trials"):
        pb.fit(pb.models.bernoulli, log=totals(), trials=TOTALS["Views"])


def test_totals_are_not_taken_for_single_rewards():
    log = totals(propensity=1 / 3)
    for call in (lambda: pb.evaluate("a", log), lambda: pb.replay(pb.UCB(), log)):
        with pytest.raises(ValueError, match=r"a row for each occasion.*1,000 trials"):
            call()
    ones = pd.DataFrame({"arm": ["a", "b"] * 200, "reward": [1, 0] * 200, "views": 1})
    assert pb.evaluate("a", totals(ones, position=None, propensity=0.5))["value"]["ips"] == 1


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("Views", -1, "'views', row 1.*whole number"),
        ("Views", 2.5, "'views', row 1.*whole number"),
        ("Views", None, "'views', row 1.*must be a number"),
        ("Views", 0, "'views', row 1.*'reward' must be 0"),
        ("slot", -1, "'slot', row 1.*whole number"),
        ("slot", "top", "'slot', row 1.*must be a number"),
    ],
)
def test_a_bad_count_is_named(column, cell, message):
    table = TOTALS.astype({column: object})
    table.loc[1, column] = cell
    with pytest.raises(ValueError, match=message):
        totals(table)


@pytest.mark.parametrize(
    "given", [100, [1, 2, 3, 4], TOTALS["Views"]], ids=["one", "list", "column"]
)
def test_trials_are_named_and_not_given(given):
    with pytest.raises(ValueError, match="trials must be the name of a column"):
        totals(trials=given)


def test_chances_survive_a_file(tmp_path):
    log = pb.read_log(CHOICES, eligible="pool", chances="odds")
    frame = log.to_frame(chances=True)
    assert frame["propensity"].tolist() == [0.75, 1, 0.5]
    frame.to_csv(tmp_path / "log.csv", sep=";", decimal=",")
    frame.to_parquet(tmp_path / "log.parquet")
    options = {"propensity": "propensity", "eligible": "eligible", "chances": "chances"}
    for name in ("log.csv", "log.parquet"):
        found = pb.read_log(tmp_path / name, **options)._chances
        np.testing.assert_array_equal(found, [[0.75, 0.25, 0], [1, 0, 0], [0.5, 0, 0.5]])
    assert pb.read_log(frame[:1], chances="chances")._chances.tolist() == [[0.75]]
    with pytest.raises(ValueError, match="does not know the chances"):
        totals().to_frame(chances=True)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("0.5", "add up to 1"),
        ("{2: 1", "add up to 1"),
        ({2: 0.5}, "add up to 1"),
        ({2: 1.5, 3: -0.5}, "add up to 1"),
        ({3: 1.0}, "no chance to the row's arm"),
        ({1: 0.5, 2: 0.5}, "not eligible"),
        ({2: 0.5, 3: 0.5}, "does not agree with the row's propensity"),
    ],
)
def test_bad_chances_are_named(cell, message):
    odds = [CHOICES["odds"][0], cell, CHOICES["odds"][2]]
    table = CHOICES.assign(odds=odds, p=[0.75, 1, 0.5])
    with pytest.raises(ValueError, match=f"'odds', row 1.*{message}"):
        pb.read_log(table, propensity="p", eligible="pool", chances="odds")


def test_an_agents_holdout_flag_does_not_displace_a_context():
    log = pb.read_log(TOTALS.assign(holdout=[5, 6, 7, 8]), context="holdout")
    flagged = dataclasses.replace(log, _extra={"holdout": np.ones(4, bool)}).to_frame()
    assert flagged["decision_holdout"].all()
    assert pb.read_log(flagged, context="holdout").to_frame().equals(log.to_frame())
