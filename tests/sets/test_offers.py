"""The offers that assign positions or value whole slates, against independent optimisers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from ppl_bandits.numerics import random
from ppl_bandits.rounds import Candidates
from ppl_bandits.sets.solvers import solved, values_to_solve
from ppl_bandits.sets.whole import WholeSlates

pytestmark = pytest.mark.both_stacks


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True):
        yield


@jax.jit
def assigned(table, eligible, seed):
    offer = Candidates(jnp.arange(table.shape[1]), eligible=eligible, pick=len(table))
    choice = offer.maximise(
        lambda rows: table[rows.position, rows.arm], random.fold_in(random.key_from_seed(0), seed)
    )
    return choice, offer.worth(lambda rows: table[rows.position, rows.arm], choice)


TABLES = {
    "any": lambda rng: rng.normal(size=(4, 7)),
    "product": lambda rng: np.outer(rng.random(4), rng.random(7)),
    "signed product": lambda rng: np.outer(rng.normal(size=4), rng.normal(size=7)),
    "nearly a product": lambda rng: (
        np.outer(rng.random(4), rng.random(7)) + rng.random((4, 7)) / 50
    ),
    "ties": lambda rng: rng.integers(3, size=(4, 7)) * 1.0,
    "ruled out": lambda rng: np.where(np.eye(4, 7), -np.inf, rng.normal(size=(4, 7))),
    "penalised": lambda rng: np.where(
        np.eye(4, 7), -(10.0 ** rng.integers(9, 290)), rng.normal(size=(4, 7))
    ),
}


@pytest.mark.parametrize("kind", TABLES)
@given(seed=st.integers(0, 10**6), scale=st.sampled_from([1e-9, 1.0, 1e9]))
def test_an_assignment_is_as_good_as_scipys(kind, seed, scale):
    rng = np.random.default_rng(seed)
    table = scale * TABLES[kind](rng)
    eligible = rng.permutation(7) < rng.integers(4, 8)
    choice, (played, best) = assigned(table, eligible, seed)
    positions, arms = optimize.linear_sum_assignment(table[:, eligible], maximize=True)
    expected = table[:, eligible][positions, arms].sum()
    assert len(set(choice.rows.arm.tolist())) == 4
    assert eligible[choice.position].all()
    assert choice.rows.position.tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose([played, best], expected, rtol=0, atol=1e-8 * scale)


@pytest.mark.parametrize("table", [np.zeros((4, 7)), np.arange(4.0)[:, None].repeat(7, 1)])
def test_arms_that_tie_take_turns_in_each_position(table):
    arms = np.array([assigned(table, np.ones(7, bool), seed)[0].position for seed in range(700)])
    for position in arms.T:
        assert stats.chisquare(np.bincount(position, minlength=7)).pvalue > 1e-3


def test_a_position_that_changes_nothing_leaves_the_best_first():
    table = np.tile([0.3, 0.9, 0.1, 0.5, 0.7, 0.2, 0.0], (4, 1))
    assert assigned(table, np.ones(7, bool), 0)[0].position.tolist() == [1, 4, 3, 0]


def revenue(weight, price, slate):
    return (weight * price)[slate].sum(-1) / (1 + weight[slate].sum(-1))


@jax.jit
def best_slate(weight, price, first, eligible, seed):
    """`first` is a bonus for the arm in the first place, so that the order matters."""
    offer = WholeSlates(Candidates(jnp.arange(len(weight)), eligible=eligible, pick=3))
    return offer.maximise(
        lambda rows: revenue(weight, price, rows.slate) + first[rows.slate[:, 0]],
        random.fold_in(random.key_from_seed(0), seed),
    )


@pytest.mark.parametrize(("count", "ordered"), [(8, True), (8, False), (20, False)])
@given(seed=st.integers(0, 10**6))
def test_the_best_whole_slate_is_found_by_listing_or_by_search(count, ordered, seed):
    """For a multinomial logit, a slate that no swap improves is the best of all."""
    rng = np.random.default_rng(seed)
    weight, price, first = rng.lognormal(size=(3, count))
    first *= ordered
    eligible = rng.permutation(count) < count - 2
    slates = np.array(list(itertools.permutations(np.flatnonzero(eligible), 3)))
    found = np.asarray(best_slate(weight, price, first, eligible, seed).rows.slate)
    assert found.tolist()[0] in slates.tolist()
    values = [revenue(weight, price, x) + first[x[:, 0]] for x in (found, slates)]
    assert values[0][0] == pytest.approx(values[1].max(), rel=1e-10)


def test_rounding_favours_no_order_of_a_slate():
    weight, price = np.random.default_rng(0).lognormal(size=(2, 8))
    inputs = weight, price, np.zeros(8), np.ones(8, bool)
    slates = np.array([best_slate(*inputs, seed).position for seed in range(600)])
    orders, counts = np.unique(slates, axis=0, return_counts=True)
    assert len(orders) == 6
    assert stats.chisquare(counts).pvalue > 1e-3


def test_exploring_shuffles_only_the_values_of_arms_that_can_be_played():
    scores = np.array([-1.0, -np.inf, -2.0, 5.0, -3.0])
    eligible = np.array([True, True, True, False, True])
    keys = random.key_array(random.key_from_seed(0), 600)
    explored = jax.vmap(lambda key: values_to_solve(key, scores, eligible, True)[0])
    orders, counts = np.unique(jax.jit(explored)(keys), axis=0, return_counts=True)
    assert (orders[:, [1, 3]] == scores[[1, 3]]).all()
    assert set(map(tuple, orders[:, [0, 2, 4]])) == set(itertools.permutations([-1.0, -2.0, -3.0]))
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize(
    "answer",
    [[2, 0], (2, 0), np.array([2, 0], np.uint8), [2.0, 0.0], iter([2, 0]), range(2, -1, -2)],
)
def test_a_solver_may_answer_in_any_sequence(answer):
    assert solved(lambda values: answer, np.zeros(3)).tolist() == [2, 0]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ([3], "the index 3, but there are 3 eligible"),
        ([-1], "the index -1"),
        ([0.5], "the index 0.5"),
        ([np.nan], "the index nan"),
        ([10**30], "not indices"),
        ([1, 1], "an index twice"),
        ([True, False, True], "flatnonzero"),
        (None, "not indices"),
        ("ab", "not indices"),
        ([[0, 1]], "not indices"),
        ({0: 1, 2: 0}, "not indices"),
        ([0], "needs 2"),
    ],
)
def test_a_bad_answer_is_named(answer, cause):
    with pytest.raises(ValueError, match=cause):
        solved(lambda values: answer, np.zeros(3), size=2)
