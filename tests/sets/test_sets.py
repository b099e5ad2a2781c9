"""Convex sets and sets of arms, against SciPy and brute force."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import final, follows, paired_z, ridge
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import ppl_bandits as pb
from ppl_bandits.extend import Candidates, Region
from ppl_bandits.sets.slates import Slate, trace_worth
from ppl_bandits.tracing.precision import in_float64

SEEDS = st.integers(0, 2**32)
SIMPLEX = pb.sets.Polytope(-np.eye(3), np.zeros(3), [[1, 1, 1]], [1])


@in_float64
def best_point(points, weights):
    return np.asarray(_best_point(points, np.asarray(weights, float)))


@jax.jit
def _best_point(points, weights):
    choice = Region(points).maximise(lambda rows: rows.features @ weights, jax.random.key(0))
    return choice.rows.features[0]


@pytest.mark.verify
@given(SEEDS, st.booleans())
@settings(max_examples=60)
def test_a_polytope_matches_linprog(seed, degenerate):
    rng = np.random.default_rng(seed)
    cuts = rng.integers(-1, 2, (8, 4)) if degenerate else rng.normal(size=(8, 4))
    cuts[:, 0] += ~cuts.any(1)
    a, b = np.vstack([np.eye(4), -np.eye(4), cuts]), np.ones(16)
    b = b + a @ (np.zeros(4) if degenerate else rng.normal(0, 100, 4))
    weights = rng.integers(-2, 3, 4) if degenerate else rng.normal(size=4)
    found = best_point(pb.sets.Polytope(a, b), weights)
    assert (a @ found <= b + 1e-9).all()
    assert found @ weights == pytest.approx(
        -optimize.linprog(-weights, a, b, bounds=(None,) * 2).fun
    )


def test_equalities_hold():
    assert best_point(SIMPLEX, [1, 3, 2]) == pytest.approx([0, 1, 0])


@given(SEEDS)
def test_round_sets_and_boxes_match_scipy(seed):
    rng = np.random.default_rng(seed)
    center, weights, root = rng.normal(size=3), rng.normal(size=3), rng.normal(size=(3, 3))
    shape = root @ root.T + 0.1 * np.eye(3)
    for points, matrix in [
        (pb.sets.Ellipsoid(center, shape), shape),
        (pb.sets.Ball(3, 2.0, center), 4 * np.eye(3)),
    ]:

        def slack(x, matrix=matrix):
            return 1 - (x - center) @ np.linalg.solve(matrix, x - center)

        solved = optimize.minimize(
            lambda x: -weights @ x, center, constraints={"type": "ineq", "fun": slack}, tol=1e-12
        )
        assert best_point(points, weights) == pytest.approx(solved.x, abs=1e-4)
    corners = np.array(list(itertools.product(*zip(center - 1, center + 2, strict=True))))
    found = best_point(pb.sets.Box(center - 1, center + 2), weights)
    assert found == pytest.approx(corners[(corners @ weights).argmax()])


def test_random_points_are_uniform(float64):
    def draws(points):
        points = jax.tree.map(jnp.asarray, points)
        return np.asarray(
            jax.jit(jax.vmap(points.sample))(jax.random.split(jax.random.key(0), 2000))
        )

    assert follows(np.linalg.norm(draws(pb.sets.Ball(3)), axis=1) ** 3, stats.uniform())
    assert follows(draws(pb.sets.Box([0, 1], [1, 3]))[:, 1], stats.uniform(1, 2))
    assert follows(draws(SIMPLEX)[:, 0], stats.beta(1, 2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pb.sets.Ball(2, radius=0), "radius"),
        (lambda: pb.sets.Ellipsoid([0, 0], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: pb.sets.Box([0, 2], [1, 1]), "empty"),
        (lambda: pb.sets.Box([0, 0], [1, np.inf]), "unbounded"),
        (lambda: pb.sets.Polytope([[1], [-1]], [0, -1]), "empty"),
        (lambda: pb.sets.Polytope(-np.eye(2), [0, 0]), "unbounded"),
        (lambda: pb.sets.Polytope([[1, 0], [-1, 0], [0, 1]], [1, 1, 1]), "unbounded"),
        (lambda: pb.sets.Polytope([[1], [-1]], [1, -1]), "a_equal"),
        (lambda: pb.sets.Coverage([[2.0]]), "probabilities"),
        (lambda: pb.envs.Slates(pb.envs.Bernoulli([0.1, 0.2]), 3), "size"),
        (lambda: pb.envs.SideObservations(pb.envs.Bernoulli([0.1, 0.2]), np.eye(3)), "2 arms"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.verify
def test_thompson_on_the_ball_matches_a_plain_loop():
    def plain(rng):
        truth, x, y = np.eye(3)[0], np.zeros((0, 3)), np.zeros(0)
        for _ in range(200):
            point = rng.multivariate_normal(*ridge(x, y, 1.0, np.eye(3)))
            x = np.vstack([x, point / np.linalg.norm(point)])
            y = np.append(y, rng.normal(x[-1] @ truth))
        return (1 - x @ truth).sum()

    env = pb.envs.LinearGaussian(dim=3, noise=1.0, shared=True, features=pb.sets.Ball(3))
    ours = final(pb.simulate(env, pb.Thompson(pb.models.linear), 200, 400), "Thompson")
    theirs = list(map(plain, np.random.default_rng(0).spawn(50)))
    assert abs(stats.ttest_ind(ours, theirs, equal_var=False).statistic) < 4


@pytest.mark.verify
def test_a_logistic_value_is_learnt_over_a_polytope():
    env = pb.envs.FromModel(pb.models.logistic, 1, {"weights": [-1, 2, 0]}, features=SIMPLEX)
    policy = pb.Thompson(pb.models.logistic, pb.Laplace(online=True))
    result = pb.simulate(env, {"ts": policy, "random": pb.Uniform()}, 500, 10)
    assert final(result, "ts").mean() < final(result, "random").mean() / 5


def test_an_agent_learns_from_the_points_that_it_played(tmp_path):
    policy, box = pb.Thompson(pb.models.linear), pb.sets.Box([-1, 0], [1, 2])
    agent = pb.Agent(policy, ["dose"])
    made = [agent.choose_point(box) for _ in range(6)]
    agent.save(tmp_path / "agent")
    agent = pb.Agent.load(tmp_path / "agent", policy)
    x, y = np.array([point.features for point in made]), np.arange(6.0)
    agent.observe_many([point.id for point in made], y)
    assert set(x[:, 0]) <= {-1, 1}
    assert set(x[:, 1]) <= {0, 2}
    assert agent.posterior.moments()[0]["weights"] == pytest.approx(ridge(x, y, 1, np.eye(2))[0])


@jax.jit
def _greedy(offer, values):
    choice = offer.maximise(lambda rows: values[rows.arm], jax.random.key(0))
    return choice.position, offer.worth(lambda rows: values[rows.arm], choice)


@given(SEEDS)
@in_float64
def test_the_greedy_set_is_near_the_best(seed):
    rng = np.random.default_rng(seed)
    covers, values, weights = rng.random((8, 5)) < 0.4, rng.random(8), rng.random(5)

    def worth(members):
        return weights @ (1 - np.prod([1 - values[i] * covers[i] for i in members], 0))

    offer = Candidates(np.arange(8))
    slate = Slate(offer, trace_worth(pb.sets.Coverage(covers, weights), offer.rows, 3, 8))
    members, worths = jax.device_get(_greedy(slate, values))
    best = max(map(worth, itertools.combinations(range(8), 3)))
    assert worths == pytest.approx((worth(members), best))
    assert worth(members) >= (1 - 1 / math.e) * best
    for size in range(3):
        options = [[*members[:size], i] for i in range(8) if i not in members[:size]]
        assert worth(members[: size + 1]) == pytest.approx(max(map(worth, options)))


def test_top_k_has_the_regret_of_its_closed_form():
    env = pb.envs.Slates(pb.envs.Bernoulli([0.9, 0.7, 0.3, 0.1]), 2)
    result = pb.simulate(env, {"ts": pb.Thompson(pb.models.bernoulli), "u": pb.Uniform()}, 500, 40)
    assert abs(stats.ttest_1samp(final(result, "u"), 500 * (1.6 - 1.0)).statistic) < 4
    assert paired_z(result, "u", "ts") > 20


@pytest.mark.verify
def test_an_agent_fills_a_slate_by_a_users_worth():
    def best_of_each_kind(values, rows):
        return sum(jnp.where(rows.arm // 2 == kind, values, 0).max() for kind in (0, 1))

    model = functools.partial(pb.models.gaussian, noise=0.01)
    agent = pb.Agent(pb.Thompson(model), list("abcd"))
    agent.learn(list("abcd"), [4.0, 3.0, 1.0, 2.0])
    assert agent.choose_slate(2).arms == ["a", "b"]
    slate = agent.choose_slate(2, worth=best_of_each_kind)
    assert (slate.arms, slate.propensities) == (["a", "d"], [1, 1])
    with pytest.raises(ValueError, match="as many eligible"):
        agent.choose_slate(3, eligible=["a", "b"], worth=best_of_each_kind)


@pytest.mark.parametrize(
    ("link", "corner"),
    [
        (jax.nn.sigmoid, [0, 1000]),
        (jnp.tanh, [0, 1000]),
        (lambda x: 1 - jax.nn.sigmoid(-x), [0, 1000]),
        (lambda x: jnp.exp(x) * -2.0, [2000, 0]),
        (lambda x: jax.scipy.special.erfc(x) / -2.0, [0, 1000]),
    ],
)
def test_a_saturated_link_does_not_hide_the_best_corner(link, corner, float64):
    offer = pb.extend.Region(pb.sets.Box([0, 0], [2000, 1000]))
    best = functools.partial(offer.maximise, lambda rows: link(rows.features @ np.array([-2.0, 1])))
    choices = jax.jit(jax.vmap(best))(jax.random.split(jax.random.key(0), 4))
    assert choices.rows.features.tolist() == [[corner]] * 4


def test_a_large_budget_is_not_taken_for_empty(float64):
    budget = pb.sets.Polytope(-np.eye(3), np.zeros(3), [[1, 1, 1], [1, -2, 0]], [3e9, 0])
    best = jax.tree.map(jnp.asarray, budget).furthest(jnp.array([1.0, 0, 0]))
    np.testing.assert_allclose(best, [2e9, 1e9, 0], atol=1e-3)
