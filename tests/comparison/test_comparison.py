import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import ridge
from matplotlib.text import Text
from scipy import special, stats

import ppl_bandits as pb

RNG = np.random.default_rng(2)
X = 0.95**0.5 * RNG.normal(size=(60, 1)) + 0.05**0.5 * RNG.normal(size=(60, 3))
Y = X @ [0.5, 0.0, 0.2] + RNG.normal(size=60)
ARMS = np.array([[1.0, 0, 0], [0, 1, 0]])
ODD_NAME = "_mean $field^$"


@pytest.fixture(scope="module")
def report():
    methods = {
        "laplace": pb.Laplace(),
        "svi": pb.SVI(),
        ODD_NAME: pb.SVI("meanfield"),
        "nuts": pb.NUTS(),
        "smc": pb.SMC(),
    }
    return pb.compare_posteriors(pb.models.linear, methods, features=X, reward=Y, candidates=ARMS)


@pytest.mark.verify
def test_exact_approximations_are_found_exact(report):
    distances = ["mean_error", "sd_ratio_min", "sd_ratio_max"]
    np.testing.assert_allclose(
        report.table.loc["laplace", distances].astype(float), [0, 1, 1], atol=1e-6
    )
    np.testing.assert_allclose(
        report.table.loc["svi", distances].astype(float), [0, 1, 1], atol=0.01
    )
    good = report.table.drop(ODD_NAME)
    assert good["close"].all()
    assert good["healthy"].all()
    assert 0 < report.table.loc["reference", "mean_error"] < 4 / 4000**0.5


def test_mean_field_is_too_narrow_and_too_wide_by_the_closed_form(report):
    mean, covariance = ridge(X, Y, 1.0, np.eye(3))
    precision = np.linalg.inv(covariance)
    variance = 1 / np.diag(precision)
    ratios = np.sqrt(np.linalg.eigvalsh(precision * np.sqrt(np.outer(variance, variance))))
    row, gap = report.table.loc[ODD_NAME], ARMS[0] - ARMS[1]
    assert (row.sd_ratio_min, row.sd_ratio_max) == pytest.approx(ratios[[0, -1]], rel=1e-3)
    assert row.sd_ratio_min < 0.5 < 1.5 < row.sd_ratio_max
    chances = stats.norm.cdf(gap @ mean / np.sqrt([gap @ covariance @ gap, gap**2 @ variance]))
    assert row.choice_tv == pytest.approx(abs(chances[0] - chances[1]), abs=4 * (0.5 / 4000) ** 0.5)
    assert row.pareto_k > 0.7
    assert not row.close
    assert not row.healthy


@pytest.mark.parametrize("plot", [pb.plots.marginals, pb.plots.contours, pb.plots.choices])
def test_plots_show_names_as_typed(report, plot):
    figure = plot(report)
    figure.canvas.draw()
    assert ODD_NAME in [text.get_text() for text in figure.findobj(Text)]


@pytest.mark.verify
def test_laplace_on_a_beta_is_off_by_the_closed_form():
    data = {"arm": [0] * 10, "reward": [0] * 10, "num_arms": 1}
    row = pb.compare_posteriors(pb.models.bernoulli, {"a": pb.Laplace()}, **data).table.loc["a"]
    sd = np.sqrt(special.polygamma(1, [1, 11]).sum())
    shift = np.log(1 / 11) - special.digamma(1) + special.digamma(11)
    assert (row.mean_error, row.sd_ratio_min) == pytest.approx(
        (shift / sd, (1 + 1 / 11) ** 0.5 / sd), rel=1e-3
    )


def test_nothing_is_close_to_a_reference_that_is_not_healthy():
    meanfield = pb.SVI("meanfield")
    with pytest.warns(pb.InferenceWarning, match="reference cannot be trusted"):
        table = pb.compare_posteriors(
            pb.models.linear, {"a": meanfield}, meanfield, features=X, reward=Y
        ).table
    assert not table["close"].any()
    assert table["choice_tv"].isna().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"methods": {"reference": pb.SVI()}}, "no name 'reference'"),
        ({"candidates": np.eye(2)}, r"of shape \(3,\)"),
        ({"features": np.ones((60, 1001))}, "up to 1,000 latents"),
    ],
)
def test_bad_comparisons_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        pb.compare_posteriors(
            pb.models.linear, **{"methods": {"a": pb.SVI()}, "features": X, "reward": Y} | change
        )


@pytest.mark.verify
def test_checkpoints_compare_each_policy_on_its_own_history():
    model = pb.models.linear
    policies = {
        "laplace": pb.Thompson(model, pb.Laplace(), discount=0.99),
        "diagonal": pb.Thompson(model, pb.Laplace("diagonal", online=True)),
        "nuts": pb.Thompson(model, pb.NUTS()),
        "uniform": pb.Uniform(),
    }
    # With one arm of features (2, 2), the precision after n rows is I + 4 n.
    env = pb.envs.LinearGaussian(1, 2, 1.0, shared=True, features=[[2.0, 2.0]])
    with pytest.warns(pb.InferenceWarning, match=r"'diagonal' \(\d of 4 checkpoints\)"):
        result = pb.simulate(env, policies, 40, 3, 5, checkpoints=[11, 40], checkpoint_runs=2)
    found, rows = result.fidelity, np.array([10, 35])
    assert dict(found.sizes) == {"policy": 3, "run": 2, "step": 2}
    assert found["mean_error"].sel(policy="laplace").max() < 1e-6
    np.testing.assert_allclose(
        found["sd_ratio_min"].sel(policy="diagonal")[1], (1 + 4 * rows) ** -0.5
    )
    assert found["mean_error"].sel(policy="nuts").max() < 0.15
    assert found["healthy"].all(("run", "step")).values.tolist() == [True, False, True]
    for plot in (pb.plots.fidelity, pb.plots.final_regret, pb.plots.regret_against_compute):
        plot(result).canvas.draw()


@pytest.mark.verify
def test_exact_dirichlet_moments_match_smc():
    def model(reward=None):
        shares = numpyro.sample("shares", dist.Dirichlet(np.array([0.5, 1, 2, 0.7])))
        numpyro.sample("reward", dist.Categorical(shares), obs=reward)

    assert pb.compare_posteriors(model, {"smc": pb.SMC()}, reward=[0, 3, 3]).table["close"].all()
