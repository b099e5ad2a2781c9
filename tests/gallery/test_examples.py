import importlib
import pathlib

import numpy as np
import pandas as pd
import pytest
from checks import final, matches_reference, paired_z
from coupons import best_value

import ppl_bandits as pb
from examples import running
from examples.logs import labelled_csv
from examples.serving import coupon_budget


def run(name, folder, *arguments):
    (script,) = pathlib.Path(running.__file__).parent.rglob(f"{name}.py")
    module = ".".join(script.with_suffix("").parts[script.parts.index("examples", -3) :])
    return importlib.import_module(module).main(["--output", str(folder), *arguments])


def test_demo(tmp_path, capsys):
    run("demo", tmp_path, "--quick")
    assert {"exact", "Laplace", "SVI", "NUTS"} <= set(capsys.readouterr().out.split())
    assert (tmp_path / "demo.png").stat().st_size > 10_000


@pytest.mark.verify
@pytest.mark.parametrize("name", ["hurdle_revenue", "hierarchical_pricing"])
def test_custom_models_learn_under_auto(name, tmp_path):
    result = run(name, tmp_path, "--quick")
    thompson, uniform = running.last_tenth(result)
    assert thompson < uniform / 4
    assert result.problems["Thompson"] == []


@pytest.mark.verify
@pytest.mark.slow
def test_latent_classes_are_told_apart(tmp_path):
    table = run("latent_classes", tmp_path, "--quick").summary()
    assert table["count"].idxmax() == "list"
    assert table.low["list"] < 0.5 + 0.35 * 3.5 < table.high["list"]


@pytest.mark.verify
@pytest.mark.slow
def test_a_model_of_drift_loses_fewer_clicks_than_one_of_fixed_rates(tmp_path):
    with pytest.warns(pb.ModelWarning, match="drift over time"):
        lost = run("drifting_rates", tmp_path)
    assert lost["drifting"] < lost["fixed"] / 2


@pytest.mark.verify
def test_censored_waits_beat_random_play(tmp_path):
    means = np.array([9, 7, 12]) * np.exp(np.array([0.4, 1.5, 0.4]) ** 2 / 2)
    regret = final(run("censored_waits", tmp_path, "--quick"), "censored")
    assert regret.mean() < 400 * (means.mean() - means.min()) / 2


@pytest.mark.verify
@pytest.mark.slow
def test_neural_linear_beats_linear_on_digits(tmp_path):
    result = run("neural_linear", tmp_path, "--quick")
    assert final(result, "neural-linear").mean() < 0.75 * final(result, "linear").mean()


@pytest.mark.verify
def test_auto_weighs_the_modes_that_nuts_does_not(tmp_path):
    errors = run("several_modes", tmp_path)
    assert errors["Auto"] < 0.05 < errors["NUTS"]


@pytest.mark.verify
def test_fidelity_in_the_loop(tmp_path):
    found = run("fidelity_exact", tmp_path, "--quick", "--bandit", "linear")["linear"].fidelity
    assert set(found["policy"].values) == {"exact", "Laplace"}  # which is exact here too
    assert found["mean_error"].max() < 0.01
    assert 0.99 < found["sd_ratio_min"].min() <= found["sd_ratio_max"].max() < 1.01


@pytest.mark.verify
@pytest.mark.parametrize("name", ["fidelity_logistic", "fidelity_hierarchy"])
@pytest.mark.slow
def test_the_method_that_should_fail_fails_and_says_so(name, tmp_path):
    table = run(name, tmp_path, "--quick").table
    assert table["close"].tolist() == table["healthy"].tolist() == [False, True]


@pytest.mark.verify
def test_a_retraction_undoes_a_bots_day(tmp_path):
    with pytest.warns(pb.ModelWarning, match="drift"):
        misled, mended = run("incident", tmp_path)
    assert (misled["mean"].idxmax(), mended["mean"].idxmax()) == ("blinking", "bold")
    assert mended.low["blinking"] < 0.03 < mended.high["blinking"]


@pytest.mark.verify
def test_the_checkout_experiment_survives_its_restarts(tmp_path):
    table = run("checkout", tmp_path, "--quick").summary()
    assert table["count"].sum() + table["pending"].sum() == 480
    assert table["prob_best"].idxmax() == "wallet first"


@pytest.mark.verify
def test_a_gaussian_model_of_skewed_revenue_is_caught_and_mended(tmp_path):
    reports, ranking = run("skewed_revenue", tmp_path, "--quick")
    assert "skewed" in reports["gaussian"].problems[0]
    assert reports["log_normal"].ok
    assert ranking.index[0] == "log_normal"


@pytest.mark.verify
@pytest.mark.slow
def test_evaluation_from_a_csv(tmp_path):
    estimates = run("evaluate_csv", tmp_path, "--quick")
    assert estimates.low["dr"] < (0.12 + 0.11) / 2 < estimates.high["dr"]


@pytest.mark.verify
def test_the_default_labelled_data(tmp_path):
    result = run("labelled_csv", tmp_path, "--quick")
    assert final(result, "greedy").mean() < 0.8 * final(result, "random").mean()


@pytest.mark.verify
@pytest.mark.slow
def test_mushroom_regret_matches_the_reference(real_data, tmp_path):
    result = run(
        "labelled_csv", tmp_path, str(real_data / "mushroom.csv.gz"), "--label", "Edibility"
    )
    # The mean, its standard error and one run's sd are from benchmarks/regret_references.py.
    assert matches_reference(final(result, "Thompson"), 92.5, 0.7, 5.6)


@pytest.mark.parametrize(
    "text",
    [
        "size;colour;kind\n1,5;red;a\n2;blue;b\n4;red;a\n",
        "\ufeffMy export,,\n\nsize, colour ,kind\r\n1.5,Red,a\r\n,,\r\n2,blue,b\r\n4,red,a\r\n",
        "A title\nsize\tcolour\tkind\n1.5\tred\ta\n2\tblue\tb\n4\tred\ta\n",
    ],
)
def test_a_table_as_people_save_it(text, tmp_path):
    (tmp_path / "table.csv").write_text(text, "utf-8")
    clean = pd.DataFrame(
        {"size": [1.5, 2, 4], "colour": ["red", "blue", "red"], "kind": list("aba")}
    )
    found = labelled_csv.encode(labelled_csv.read_table(str(tmp_path / "table.csv")))
    pd.testing.assert_frame_equal(found, labelled_csv.encode(clean))


@pytest.mark.verify
def test_figure_1(tmp_path):
    regret = run("chapelle_li_figure1", tmp_path, "--quick")["at 10,000", "mean"]
    # The mean, its standard error and one run's sd are from benchmarks/regret_references.py.
    assert abs(regret["K = 10, gap 0.1", "Thompson"] - 167.3) < 4 * np.hypot(2.5, 50.2 / 20**0.5)
    assert abs(regret["K = 10, gap 0.1", "UCB"] - 376.2) < 4 * np.hypot(2.3, 45.7 / 20**0.5)


@pytest.mark.verify
@pytest.mark.slow
def test_figures_2_and_3(tmp_path):
    regret = run("chapelle_li_figures2_3", tmp_path, "--quick")["mean"]
    # The mean, its standard error and one run's sd are from benchmarks/regret_references.py.
    assert abs(regret["optimistic"] - 150.8) < 4 * np.hypot(1.6, 32.2 / 20**0.5)


@pytest.mark.verify
@pytest.mark.slow
def test_table_1(tmp_path):
    assert (run("chapelle_li_table1", tmp_path, "--quick")["percent_off"].abs() < 12).all()


@pytest.mark.verify
def test_advertising(tmp_path):
    lost = run("chapelle_li_advertising", tmp_path, "--quick")["click-rich", "mean"]
    assert lost["Thompson 0.5"] < lost["random"] / 2


@pytest.mark.verify
def test_news(tmp_path):
    table = run("chapelle_li_news", tmp_path, "--quick")
    assert (table["relative"] > 1).all()


@pytest.mark.verify
@pytest.mark.parametrize(
    ("name", "setting", "winner", "loser"),
    [
        pytest.param("linear", "fixed-arms", "Thompson", "greedy", marks=pytest.mark.slow),
        ("decisions", "coverage", "Thompson", "greedy"),
        ("priors", "kernel", "kernel", "independent arms"),
        pytest.param("priors", "hierarchy", "hierarchy", "no pooling", marks=pytest.mark.slow),
    ],
)
def test_agrawals_settings(name, setting, winner, loser, tmp_path):
    result = run(f"agrawal_{name}", tmp_path, "--quick", "--only", setting)[setting]
    assert paired_z(result, loser, winner) > 2


@pytest.mark.verify
def test_pooled_rates_beat_raw_ones(tmp_path):
    errors = run("pooled_clicks", tmp_path, "--quick")
    assert errors["pooled"] < errors["raw"] / 2


@pytest.mark.verify
def test_side_observations_beat_none(tmp_path):
    mean, half = run("agrawal_side_observations", tmp_path, "--quick").loc[6, "difference"]
    assert mean < -2 * half


@pytest.mark.verify
def test_regret_on_the_ball_grows_as_the_root_of_time(tmp_path):
    assert 0.4 < run("agrawal_scaling", tmp_path, "--quick").loc["T", "exponent"] < 0.6


@pytest.mark.verify
def test_news_on_a_users_log_with_raw_numbers_and_text(tmp_path):
    rng, rows = np.random.default_rng(0), 6000
    log = pd.DataFrame({"arm": rng.integers(3, size=rows), "age": rng.integers(18, 80, rows)})
    region = rng.integers(3, size=rows)
    log["region"], log["time"] = np.array(["north", "south", "west"])[region], 5 * log.index
    log["reward"] = rng.random(rows) < np.where(log["arm"] == region % 2, 0.4, 0.05)
    log.to_csv(tmp_path / "log.csv", index=False)
    arguments = str(tmp_path / "log.csv"), "--quick", "--context", "age", "region"
    # The best fixed article scores 1.7 times a random one, and the best policy 2.4.
    assert run("chapelle_li_news", tmp_path, *arguments)["relative"].item() > 2


@pytest.mark.verify
def test_an_experiment_runs_from_plan_to_report(tmp_path, capsys):
    table = run("plan_to_report", tmp_path, "--quick").summary(baseline="control")
    assert "The rule is met" in capsys.readouterr().out
    assert 0 < table.lift_low["discount"] < 0.04 < table.lift_high["discount"]
    assert table["pending"].sum() > 0


@pytest.mark.verify
def test_a_season_misleads_the_totals_but_not_the_agent(tmp_path):
    agent = run("season", tmp_path)
    table = agent.summary(baseline="autumn")
    assert table.low["winter"] > table.high["autumn"]
    assert abs(table.lift["winter"]) < 0.01
    assert not agent.should_stop()


@pytest.mark.verify
@pytest.mark.slow
def test_recommendations_beat_the_same_film_for_all(tmp_path):
    last = run("recommendations", tmp_path, "--quick").iloc[-1]
    assert last["factorised"] > last["same for all"] + 0.2


@pytest.mark.verify
@pytest.mark.slow
def test_coupons_keep_their_budget(tmp_path):
    paid, curve = run("coupon_budget", tmp_path)
    assert abs(paid - 0.4) < 0.008
    rates = coupon_budget.RATES
    best = best_value(rates, coupon_budget.COUPONS * rates, 0.4)
    assert curve["low"].iloc[4] < best < curve["high"].iloc[4]


@pytest.mark.verify
def test_thompson_finds_the_shortest_path_and_logs_it(tmp_path):
    result, agent = run("russo_shortest_path", tmp_path, "--quick")
    assert final(result, "Thompson").mean() < final(result, "greedy").mean() / 3
    assert agent.log().to_frame()["position"].tolist() == list(range(20)) * 300


@pytest.mark.verify
@pytest.mark.slow
def test_a_cascade_is_learnt_from_what_was_seen(tmp_path):
    result, agent = run("russo_cascade", tmp_path, "--quick")
    assert final(result, "Thompson").mean() < final(result, "UCB").mean() / 2
    assert 200 <= agent.summary()["count"].sum() < 200 * 100 / 2
