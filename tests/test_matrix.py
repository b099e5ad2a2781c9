"""The cells of matrix.py that cover every pair of a method, a model and an entry point."""

import itertools
import subprocess
import sys

import jax
import matrix
import pytest
from matrix import ENTRY_POINTS, METHODS, MODELS, REFUSED

import ppl_bandits as pb

CELLS = matrix.covering_cells()


def test_the_cells_cover_every_pair():
    assert set(MODELS) == set(pb.models.__all__)
    assert {cell[:2] for cell in CELLS} == set(itertools.product(METHODS, MODELS))
    working = [cell for cell in CELLS if cell[:2] not in REFUSED]
    assert {cell[::2] for cell in working} == set(itertools.product(METHODS, ENTRY_POINTS))
    assert {cell[1:] for cell in working} == set(itertools.product(MODELS, ENTRY_POINTS))


@pytest.mark.parametrize(("method", "model", "entry_point"), CELLS)
def test_a_cell(method, model, entry_point):
    """`fit` and `simulate` each meet every method and model, so `replay` can spare its checks."""
    matrix.run_cell(method, model, entry_point, checked=entry_point != "replay")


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
    monkeypatch.setitem(METHODS, "auto", Deaf())  # under this name, no warning excuses it
    with pytest.raises(AssertionError, match="share is only"):
        matrix.run_cell("auto", "gaussian", entry_point)


def test_a_mean_field_agent_is_the_first_thing_that_a_process_runs():
    policy = "pb.Thompson(pb.models.bernoulli, pb.SVI('meanfield'))"
    code = f"import ppl_bandits as pb; print(pb.Agent({policy}, ['a', 'b']).choose().propensity)"
    printed = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert float(printed.stdout) == pytest.approx(0.5, abs=0.1)
