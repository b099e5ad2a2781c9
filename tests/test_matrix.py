"""The cells of matrix.py: a few that must learn, and for `make verify` all of them."""

import itertools
import subprocess
import sys

import jax
import matrix
import pytest
from matrix import ENTRY_POINTS, METHODS, MODELS, REFUSED

import ppl_bandits as pb

# Each method meets two entry points or more. Cells that have a model in common share its checks.
STRICT = {
    "auto": "hierarchical_bernoulli:fit horseshoe:agent hashed_logistic:simulate logistic:replay "
    "factorised:replay",
    "conjugate": "poisson:fit gaussian_process:agent hilbert_gp:simulate bernoulli:replay "
    "hilbert_gp_per_arm:fit linear_per_arm:agent linear:simulate gaussian:replay",
    "laplace": "logistic:fit logistic_per_arm:agent",
    "laplace_online": "logistic_per_arm:agent logistic:simulate",
    "diagonal": "logistic:fit bernoulli:simulate",
    "diagonal_online": "hashed_logistic:fit hashed_logistic:agent",
    "fullrank": "logistic:fit gaussian:agent",
    "meanfield": "bernoulli:agent gaussian:simulate",
    "lowrank": "linear:fit logistic:replay",
    "autoguide": "gaussian:fit gaussian:agent",
    "nuts": "hierarchical_logistic:fit gaussian:agent position_based:simulate",
    "smc": "bernoulli:fit gaussian:agent",
    "langevin": "logistic:fit gaussian:simulate",
}
CELLS = [(method, *cell.split(":")) for method, cells in STRICT.items() for cell in cells.split()]


def test_the_strict_cells_have_every_method_model_and_entry_point():
    assert set(MODELS) == set(pb.models.__all__)
    for place, axis in enumerate((METHODS, MODELS, ENTRY_POINTS)):
        assert {cell[place] for cell in CELLS} == set(axis)
    assert REFUSED.keys().isdisjoint(cell[:2] for cell in CELLS)


def on_both_stacks_once(cells):
    """Mark the first cell of each method."""
    first = {cell[0]: cell for cell in reversed(cells)}.values()
    return [pytest.param(*x, marks=[pytest.mark.both_stacks] * (x in first)) for x in cells]


@pytest.mark.parametrize(("method", "model", "entry_point"), on_both_stacks_once(CELLS))
def test_a_cell_learns(method, model, entry_point):
    matrix.run_cell(method, model, entry_point)


@pytest.mark.verify
@pytest.mark.parametrize(
    ("method", "model", "entry_point"), list(itertools.product(METHODS, MODELS, ENTRY_POINTS))
)
def test_any_cell_learns_or_warns(method, model, entry_point):
    matrix.run_cell(method, model, entry_point, may_warn=True)


class Deaf(pb.Inference):
    """Stays at the prior of `pb.models.gaussian`, and reports no problem."""

    def init(self, model, plan, key):
        return ()

    def update(self, model, state, batch, fade, key):
        return state, {}

    def sample(self, model, state, key):
        return {"mean": jax.random.normal(key, (3,))}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_a_method_that_learns_nothing_fails_its_cell(entry_point, monkeypatch):
    monkeypatch.setitem(METHODS, "auto", Deaf())
    with pytest.raises(AssertionError, match="share is only"):
        matrix.run_cell("auto", "gaussian", entry_point)


def test_a_mean_field_agent_is_the_first_thing_that_a_process_runs():
    policy = "pb.Thompson(pb.models.bernoulli, pb.SVI('meanfield'))"
    code = f"import ppl_bandits as pb; print(pb.Agent({policy}, ['a', 'b']).choose().propensity)"
    printed = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert float(printed.stdout) == pytest.approx(0.5, abs=0.1)
