"""The best point of a convex set under any score, against dense grids and closed forms."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import final, ridge
from hypothesis import given
from hypothesis import strategies as st
from matrix import METHODS
from scipy import optimize, stats

import ppl_bandits as pb
from ppl_bandits.extend import Batch, ConvexSet, Feedback, Region, Rows, Task
from ppl_bandits.numerics.batching import take
from ppl_bandits.tracing.precision import in_float64

SEEDS = st.integers(0, 2**32)
SQUARE = pb.sets.Box([-1, -1], [1, 1])
GRID = np.stack(np.meshgrid(*[np.linspace(-1, 1, 121)] * 2), -1).reshape(-1, 2)
ANGLES = np.linspace(0, 2 * np.pi, 1000)
DISC = np.vstack([GRID[(GRID**2).sum(1) < 1], np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])])
TRIANGLE = (GRID[GRID.sum(1) < 1e-9] + 1) / 2
ROOT = np.array([[1.0, 0.0], [0.6, 0.3]])


class Diamond(ConvexSet):
    center: np.ndarray

    def furthest(self, direction):
        return jnp.sign(direction) * (jnp.arange(2) == jnp.abs(direction).argmax())

    def sample(self, key):
        return jnp.array([[0.5, 0.5], [0.5, -0.5]]) @ jax.random.uniform(key, (2,), float, -1, 1)


# Each set comes with a dense grid, and with how far a point lies outside it.
SETS = {
    "box": (SQUARE, GRID, lambda x: abs(x).max() - 1),
    "ball": (pb.sets.Ball(2), DISC, lambda x: x @ x - 1),
    "ellipsoid": (
        pb.sets.Ellipsoid([1, 2], ROOT @ ROOT.T),
        DISC @ ROOT.T + [1, 2],
        lambda x: np.linalg.norm(np.linalg.solve(ROOT, x - [1, 2])) - 1,
    ),
    "shares": (
        pb.sets.Polytope(-np.eye(3), np.zeros(3), [[1, 1, 1]], [1]),
        np.column_stack([TRIANGLE, 1 - TRIANGLE.sum(1)]),
        lambda x: max(-x.min(), abs(x.sum() - 1)),
    ),
    "own": (Diamond(np.zeros(2)), GRID[abs(GRID).sum(1) < 1 + 1e-9], lambda x: abs(x).sum() - 1),
}


@eqx.filter_jit
def _choice(points, height, *numbers):
    def score(rows):
        return jax.vmap(lambda x: height(x, *numbers))(rows.features)

    return Region(points).maximise(score, jax.random.key(0))


@in_float64
def best_point(points, height, *numbers):
    choice = jax.device_get(_choice(points, height, *map(np.asarray, numbers)))
    assert not choice.blind
    return choice.rows.features[0]


def waves(x, frequencies, phases, origin=0.0, unit=1.0, size=1.0, lib=jnp):
    return size * lib.cos((x - origin) / unit @ frequencies + phases).sum(-1)


def random_waves(seed, dim):
    """A draw from a Gaussian process with about a dozen peaks in a square."""
    rng = np.random.default_rng(seed)
    return rng.normal(0, 4, (dim, 20)), rng.uniform(0, 2 * np.pi, 20)


@pytest.mark.verify(but=["box", "shares"])
@pytest.mark.parametrize("name", SETS)
@given(seed=SEEDS, scale=st.sampled_from([1e-150, 1.0, 1e150]))
def test_no_point_of_a_dense_grid_is_higher(name, seed, scale):
    points, grid, outside = SETS[name]
    draw = random_waves(seed, grid.shape[1])
    zero = np.zeros(grid.shape[1])
    found = best_point(points, waves, *draw, zero, zero + 1, scale)
    assert outside(found) < 1e-12
    assert waves(found, *draw, lib=np) > waves(grid, *draw, lib=np).max() - 1e-9


@given(SEEDS)
def test_the_units_of_a_box_do_not_matter(seed):
    draw = random_waves(seed, 2)
    origin = np.array([5e9, 0.0])
    unit = np.array([1e7, 1e-9])
    found = best_point(pb.sets.Box(origin - unit, origin + unit), waves, *draw, origin, unit, 1.0)
    plain = best_point(SQUARE, waves, *draw, np.zeros(2), np.ones(2), 1.0)
    assert (found - origin) / unit == pytest.approx(plain, abs=1e-6)


def bowl(x, top, root):
    return -(((x - top) @ root) ** 2).sum()


@pytest.mark.verify
@pytest.mark.parametrize("as_polytope", [False, True])
@given(seed=SEEDS)
def test_a_narrow_ridge_is_followed_onto_a_face(as_polytope, seed):
    rng = np.random.default_rng(seed)
    top = rng.normal(size=6)
    root = stats.ortho_group.rvs(6, random_state=rng) * np.geomspace(1, 100, 6)
    points = pb.sets.Box(-np.ones(6), np.ones(6))
    if as_polytope:
        points = pb.sets.Polytope(np.vstack([np.eye(6), -np.eye(6)]), np.ones(12))
    exact = optimize.lsq_linear(root.T, root.T @ top, (-1, 1), method="bvls").x
    assert best_point(points, bowl, top, root) == pytest.approx(exact, abs=1e-4)


def diminishing(x, weights):
    return jnp.sqrt(x) @ weights


@pytest.mark.verify
@given(SEEDS)
def test_a_budget_with_diminishing_returns_is_split_by_the_closed_form(seed):
    weights = np.append(1.0, np.random.default_rng(seed).normal(size=5))
    budget = pb.sets.Polytope(-np.eye(6), np.zeros(6), [np.ones(6)], [1])
    squares = weights.clip(0) ** 2
    assert best_point(budget, diminishing, weights) == pytest.approx(
        squares / squares.sum(), abs=1e-4
    )


def halved_by_a_loop(x):
    return jax.lax.while_loop(lambda y: y.sum() > 2, lambda y: y / 2, x + 1) - 1


AWKWARD = {
    "masked": (
        lambda x: jnp.where(x > 0.8, -jnp.sqrt(x - 0.8), 1 - (x - 0.3) ** 2).sum(),
        [0.3] * 2,
    ),
    "steep": (lambda x: jnp.sqrt(x[0]) - 50 * x[0] - jnp.sqrt(x[1]), [1e-4, 0]),
    "entropy": (lambda x: -(x * jnp.log(x)).sum(), [1 / np.e] * 2),
    "cone": (lambda x: -jnp.linalg.norm(x - 0.5), [0.5, 0.5]),
    "loop": (lambda x: -((halved_by_a_loop(x) + 0.3) ** 2).sum(), [0.4, 0.4]),
    "ruled_out": (lambda x: jnp.where(x[0] < 0.5, -jnp.inf, -((x - 0.7) ** 2).sum()), [0.7] * 2),
}


@pytest.mark.verify(but=["masked"])
@pytest.mark.parametrize("name", AWKWARD)
def test_a_score_without_a_finite_gradient_is_climbed(name):
    height, top = AWKWARD[name]
    assert best_point(pb.sets.Box([0, 0], [1, 1]), height) == pytest.approx(top, abs=1e-5)


@pytest.mark.verify
def test_a_part_without_a_value_is_avoided_and_reported():
    agent = pb.Agent(pb.Thompson(functools.partial(pb.models.hilbert_gp, basis=4)), ["a"])
    with pytest.warns(pb.InferenceWarning, match="hilbert_gp's boundary"):
        points = [agent.choose_point(pb.sets.Box([-1], [4])).features for _ in range(20)]
    assert np.max(points) <= 2


def bent(arm, context, features, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        w = numpyro.sample("w", dist.Normal(0, 3).expand([2]).to_event(1))
    x = features[:, 0] - context
    numpyro.sample("reward", dist.Normal(w[arm, 0] * x + w[arm, 1] * x**2, 1e-4), obs=reward)


def test_each_arm_gets_its_own_best_point_for_the_context():
    agent = pb.Agent(pb.Thompson(bent), ["low", "high"])
    x = np.array([[1.0], [2.0]] * 2)
    slopes = np.array([1, 1, -2, -2])
    rewards = slopes * x[:, 0] - x[:, 0] ** 2
    agent.learn(["low", "low", "high", "high"], rewards, np.zeros(4), x)
    box = pb.sets.Box([-2], [2])
    for context, eligible, arm, top in [
        (0.0, None, "high", -1),
        (0.25, ["low"], "low", 0.75),
        (-2.0, None, "low", -1.5),
    ]:
        point = agent.choose_point(box, context, eligible)
        assert point.arm == arm
        assert point.features == pytest.approx([top], abs=1e-2)


@pytest.mark.verify
@pytest.mark.parametrize("kind", [pb.Thompson, pb.TopTwo, pb.IDS])
def test_a_linear_model_serves_two_arms(kind):
    agent = pb.Agent(kind(pb.models.linear), ["a", "b"])
    agent.learn(["a", "b"], [100.0, -100.0], features=10 * np.eye(2))
    assert agent.choose_point(SQUARE).features.tolist() == [1, -1]


def test_a_model_without_features_is_refused_with_the_fix():
    agent = pb.Agent(pb.Thompson(pb.models.bernoulli), ["a", "b"])
    with pytest.raises(ValueError, match=r"does not take them.*hilbert_gp"):
        agent.choose_point(pb.sets.Box([0], [1]))


@pytest.mark.verify
def test_a_confidence_bound_is_maximised():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5, 2)) * [3, 0.2]
    y = rng.normal(size=5)
    mean, covariance = ridge(x, y, 1.0, np.eye(2))
    agent = pb.Agent(pb.LinUCB(pb.models.linear, alpha=2.0), ["a"])
    agent.learn(["a"] * 5, y, features=x)
    bounds = DISC @ mean + 2 * np.sqrt((DISC @ covariance * DISC).sum(1))
    found = agent.choose_point(pb.sets.Ball(2)).features
    assert found == pytest.approx(DISC[bounds.argmax()], abs=0.01)


def revenue(features, reward=None):
    level = numpyro.sample("level", dist.Normal(2.0, 0.5))
    fall = numpyro.sample("fall", dist.LogNormal(-1.0, 0.5))
    demand = jnp.exp(level - fall * features[:, 0])
    numpyro.deterministic("value", features[:, 0] * demand)
    numpyro.sample("reward", dist.Poisson(demand), obs=reward)


PRICING = {"level": 2.0, "fall": 0.25}


def test_regret_is_against_the_true_best_point():
    env = pb.envs.FromModel(revenue, 1, PRICING, features=pb.sets.Box([0], [10]))
    result = pb.simulate(env, pb.Uniform(), 50, 2)
    best = 4 * np.exp(2 - 1)
    np.testing.assert_allclose((result.regret + result.reward)[0, :, -1], 50 * best)


@pytest.mark.verify
@pytest.mark.slow
def test_a_price_and_a_gaussian_process_are_learnt():
    process = functools.partial(pb.models.hilbert_gp, noise=0.2, length=0.3, basis=16)
    for model, truth, box in [(revenue, PRICING, ([0], [10])), (process, None, ([-1], [1]))]:
        env = pb.envs.FromModel(model, 1, truth, features=pb.sets.Box(*box))
        result = pb.simulate(env, {"ts": pb.Thompson(model), "random": pb.Uniform()}, 200, 6)
        assert final(result, "ts").mean() < final(result, "random").mean() / 4


def of_each_arm(arm, features, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        w = numpyro.sample("w", dist.Normal().expand([20]).to_event(1))
    basis = jnp.cos(features * jnp.arange(20))
    numpyro.sample("reward", dist.Normal((w[arm] * basis).sum(-1)), obs=reward)


def exposed(arm, features, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        rate = numpyro.sample("rate", dist.Gamma(1.0, 1.0))
    numpyro.sample("reward", dist.Poisson(rate[arm] * features[:, 0] ** 2), obs=reward)


def counted(features, reward=None):
    w = numpyro.sample("w", dist.Normal().expand([3]).to_event(1))
    numpyro.sample(
        "reward", dist.Poisson(jnp.exp(jnp.cos(features * jnp.arange(3)) @ w)), obs=reward
    )


def crossed(arm, context, features, num_arms, reward=None):
    user = numpyro.sample("user", dist.Normal().expand([2000]).to_event(1))
    item = numpyro.sample("item", dist.Normal().expand([num_arms]).to_event(1))
    mean = user[context] + item[arm] * jnp.sin(3 * features[:, 0])
    numpyro.sample("reward", dist.Normal(mean), obs=reward)


def product(arm, context, features, num_arms, reward=None):
    user = numpyro.sample("user", dist.Normal().expand([200, 2]).to_event(2))
    item = numpyro.sample("item", dist.Normal().expand([num_arms, 2]).to_event(2))
    mean = (user[context] * item[arm]).sum(-1) + features[:, 0] ** 2
    numpyro.sample("reward", dist.Normal(mean), obs=reward)


def bending(features, reward=None):
    power = numpyro.param("power", 1.0)
    w = numpyro.sample("w", dist.Normal())
    numpyro.sample("reward", dist.Normal(w * features[:, 0] ** power), obs=reward)


DRAWN = {name: (of_each_arm, method, 4) for name, method in METHODS.items()}
# These are named by the class that Auto must pick, since each has a scorer of its own.
PLANNED = {
    "ExactCounts": (exposed, pb.Auto(), 6),
    "LazyLaplace": (counted, pb.Auto(), 4),
    "Sparse": (crossed, pb.Auto(), 4),
    "Alternating": (product, pb.Auto(), 200),
    "WithParameters": (bending, pb.Auto(), 4),
}


@pytest.mark.verify
@pytest.mark.parametrize("name", DRAWN | PLANNED)
@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_every_method_gives_one_draw_whose_top_is_found(name, scale, float64):
    model, method, num_arms = (DRAWN | PLANNED)[name]
    rng = np.random.default_rng(0)
    rows = Rows(rng.integers(num_arms, size=16), np.zeros(16, int), rng.uniform(0.5, 2, (16, 1)))
    task = Task(Batch(rows, rng.integers(3, size=16), np.ones(16)), num_arms, 16, 1)
    learner = pb.Thompson(model, method, scale=scale).prepare(task)
    assert name in DRAWN or type(learner.inference).__name__ == name

    @eqx.filter_jit
    def scores(learner, batch, key):
        feedback = Feedback(batch, jnp.ones(16, int), jnp.array(16))
        state, _ = learner.update(learner.init(task, key), feedback, key)
        score = learner.rule.score(learner, state, jnp.array(2), key, None)
        offer = Region(pb.sets.Box([0.5], [2]), [0, 1], context=0)
        alone = jax.vmap(lambda row: score(take(row, None))[0])(offer.rows)
        grid = Rows(jnp.arange(1000) % 2, jnp.zeros(1000, int), jnp.linspace(0.5, 2, 1000)[:, None])
        return score(offer.rows), alone, score(offer.maximise(score, key).rows), score(grid)

    together, alone, found, grid = scores(learner, task.examples, jax.random.key(0))
    np.testing.assert_allclose(together, alone, rtol=1e-6)
    # A grid with gaps of 0.003 comes within a hundredth of the top of these draws.
    assert grid.max() - 1e-6 < found[0] < grid.max() + 0.01 * np.ptp(grid)
