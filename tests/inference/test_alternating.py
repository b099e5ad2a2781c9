"""Gibbs sweeps, against closed forms and plain NUTS."""

import functools
import pickle
import warnings

import alternating
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from alternating import FACTORISATIONS, HIERARCHIES, gaps, normal, observe, values
from checks import follows, is_gaussian, ridge
from hypothesis import strategies
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.health.checks import check_watched
from ppl_bandits.inference.alternating.conditional import Conditional, Pair
from ppl_bandits.inference.alternating.online import Gaussians
from ppl_bandits.inference.alternating.passes import Sums
from ppl_bandits.inference.alternating.proposals import NewtonMove
from ppl_bandits.inference.alternating.quadratics import Quadratic
from ppl_bandits.inference.alternating.slices import sliced
from ppl_bandits.modeling.alternation.effects import Placement
from ppl_bandits.numerics import random

# With 400 effective draws, a median's error is 0.06 sd and an 80% interval's 5%. Each side has one,
# and the worst of 40 values is some three standard errors out.
SHIFT = 0.25
FACTOR = 1.22


@jax.jit
def arrowhead(sums, around, own, shared, white):
    conditional = Conditional.of(sums, around, own, shared)
    z = jax.vmap(conditional.at)(white)
    return conditional.log_evidence, z, jax.vmap(conditional.whitened)(z)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("size", [2, 13])
@hypothesis.given(seed=strategies.integers(0, 2**32))
def test_the_conditional_is_that_of_a_dense_regression(size, seed):
    rng = np.random.default_rng(seed)
    count = 3
    cut = count * size
    dim = cut + 2
    owner = rng.integers(count, size=12)
    x = rng.normal(size=(12, dim))
    x[:, :cut] *= np.arange(cut) // size == owner[:, None]
    y = rng.normal(size=12)
    around, loc, scale = rng.normal(size=(3, dim))

    def split(v):
        return Pair(v[..., :cut].reshape(*v.shape[:-1], count, size), v[..., cut:])

    gram = x.T @ x
    gradient = split(x.T @ (y - x @ around))
    diagonal = gram[:cut, :cut].reshape(count, size, count, size)[range(count), :, range(count)]
    coupling = gram[:cut, cut:].reshape(count, size, 2)
    sums = Sums(diagonal, coupling, gradient.blocks, gram[cut:, cut:], gradient.shared)
    white = split(np.vstack([np.zeros(dim), np.eye(dim)]))
    priors = map(Placement, split(loc), split(scale))
    evidence, z, back = arrowhead(sums, split(around), *priors, white)

    points = loc + scale * np.hstack([np.reshape(z.blocks, (-1, cut)), z.shared])
    mean, covariance = ridge(x, y, 1.0, np.diag(scale**2), loc)
    np.testing.assert_allclose(points[0], mean, atol=1e-7)
    root = points[1:] - points[0]
    np.testing.assert_allclose(root.T @ root, covariance, atol=1e-7)
    np.testing.assert_allclose(back.blocks, white.blocks, atol=1e-7)
    marginal = stats.multivariate_normal(x @ loc, np.eye(12) + (x * scale**2) @ x.T).logpdf(y)
    assert evidence == pytest.approx(marginal - stats.norm(x @ around).logpdf(y).sum())


@pytest.mark.usefixtures("float64")
def test_a_block_takes_in_a_row_as_a_regression_would():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(3, 3))
    start, block = rng.normal(size=(2, 3))
    x = rng.normal(size=(2, 3))
    y = rng.normal(size=2)
    row = Quadratic(np.full(2, 4.0), 4.0 * y)
    found = jax.jit(Gaussians.given)(Gaussians(start, root), x, x @ block, block, row)
    mean, covariance = ridge(x, y, 0.5, root @ root.T, start)
    np.testing.assert_allclose(found.mean, mean)
    np.testing.assert_allclose(found.root @ found.root.T, covariance)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("kind", ["slice", "newton"])
def test_a_move_keeps_a_skewed_distribution(kind):
    def log_density(x):
        return (2 * x - jnp.exp(x)).sum()

    def move(x, key):
        if kind == "slice":
            return sliced(log_density, x, jnp.array([0]), jnp.array([3.0]), key)
        step = NewtonMove.proposed(x, jax.grad(log_density)(x), key)
        gain = log_density(step.end) - log_density(x)
        return jnp.where(step.accepted(gain, jax.grad(log_density)(step.end)), step.end, x)

    def chain(key):
        return jax.lax.fori_loop(0, 100, lambda n, x: move(x, random.fold_in(key, n)), jnp.ones(1))

    found = jax.jit(jax.vmap(chain))(random.key_array(random.key_from_seed(0), 4000))
    assert follows(np.asarray(found[:, 0]), stats.loggamma(2))


@functools.cache
def reference(model):
    data = alternating.data(model, 30 if model in FACTORISATIONS else 900)
    with warnings.catch_warnings():
        # Latents that rotate give NUTS a poor R-hat, and a few divergences, at the right values.
        warnings.simplefilter("ignore", pb.InferenceWarning)
        return data, values(pb.fit(model, pb.NUTS(), **data), model)


@pytest.mark.both_stacks
@pytest.mark.verify
@pytest.mark.parametrize("model", FACTORISATIONS + HIERARCHIES)
def test_a_fit_agrees_with_nuts(model):
    data, expected = reference(model)
    posterior = pb.fit(model, **data)
    assert posterior.method == "Gibbs"
    assert "Gibbs" in str(pb.explain(model, **data))
    assert posterior.health.ok
    shift, factor = gaps(values(posterior, model), expected)
    assert shift < SHIFT
    assert factor < FACTOR


@pytest.mark.verify
@pytest.mark.slow
@pytest.mark.parametrize("model", [alternating.centred, alternating.clicks])
def test_agents_that_learn_row_by_row_agree_with_nuts(model):
    data, expected = reference(model)
    found = []
    # One pool holds some 50 effective draws. The last two rows come after the last refit.
    for _ in range(8):
        agent = pb.Agent(pb.Thompson(model), range(alternating.ITEMS))
        for row, reward in enumerate(data["reward"]):
            context = {name: x[row : row + 1] for name, x in data["context"].items()}
            agent.learn([data["arm"][row]], [reward], context=context)
        found.append(values(agent.posterior, model))
    assert agent.health.ok
    shift, factor = gaps(np.vstack(found), expected)
    assert shift < SHIFT
    assert factor < FACTOR


def fixed_crossed(context, reward=None):
    first = normal("first", 3000)[context["a"]]
    second = normal("second", 3000, scale=0.5)[context["b"]]
    observe(normal("mean", scale=3.0) + first + second, reward)


@pytest.mark.verify
@pytest.mark.slow
def test_crossed_effects_have_their_closed_form():
    rng = np.random.default_rng(0)
    a, b = rng.integers(3, size=(2, 20))
    reward = rng.normal(2 + a - b)
    posterior = pb.fit(fixed_crossed, context={"a": a, "b": b}, reward=reward)
    draws = posterior.sample(300, seed=0)
    found = np.column_stack([draws["first"][:, :4], draws["second"][:, :4], draws["mean"]])
    x = np.column_stack([np.eye(4)[a], np.eye(4)[b], np.ones(20)])
    assert is_gaussian(found, *ridge(x, reward, 0.6, np.diag([1.0] * 4 + [0.25] * 4 + [9.0])))


@pytest.mark.verify
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "count"),
    [(alternating.centred, 12), (alternating.clicks, 30)],
)
def test_it_is_calibrated(model, count):
    found = pb.calibrate(model, simulations=100, **alternating.inputs(model, count))
    assert found.ok, found
    assert found.unhealthy < 0.02


@pytest.mark.verify
@pytest.mark.slow
def test_a_large_hierarchy_is_calibrated():
    arm = (300 * np.random.default_rng(0).random(600) ** 3).astype(int)
    found = pb.calibrate(pb.models.hierarchical_bernoulli, simulations=40, arm=arm, num_arms=300)
    assert found.ok, found


def test_the_check_of_values_notices_one_chain_apart_and_chains_that_crawl():
    rng = np.random.default_rng(0)
    watched = rng.normal(size=(4, 120, 49))
    watched[..., 0] = 1.5  # a row that no latent reaches
    assert not check_watched(watched, strict=True).found
    assert check_watched(watched.cumsum(1), strict=True).found
    watched[0, :, 7] += 2
    assert check_watched(watched, strict=True).found


def nearly_noiseless(arm, context, num_arms, reward=None):
    users = normal("users", 100, 2)[context["user"]]
    observe((users * normal("items", num_arms, 2)[arm]).sum(-1), reward, 1e-4)


@pytest.mark.verify
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl_bandits.ModelWarning")
def test_chains_that_cannot_move_are_not_healthy():
    rng = np.random.default_rng(0)
    user, arm = rng.integers(100, size=(2, 150))
    data = {"arm": arm, "context": {"user": user}, "reward": rng.normal(size=150)}
    with pytest.warns(pb.InferenceWarning, match="Gibbs chains"):
        posterior = pb.fit(nearly_noiseless, num_arms=100, **data)
    assert "gibbs.disagree" in [problem.code for problem in posterior.health.found]
    agent = pb.Agent(pb.Thompson(nearly_noiseless), range(100))
    agent.learn(**data)
    assert "gibbs.disagree" in [problem.code for problem in agent.health.found]

    # More rows than it can fit leave the chains creeping, which a refit notices unasked.
    user, arm = rng.integers(100, size=(2, 600))
    with pytest.warns(pb.InferenceWarning, match="Gibbs chains have not settled"):
        agent.learn(arm, rng.normal(size=600), context={"user": user})


def with_returns(arm, context, num_arms, reward=None):
    users = normal("users", alternating.USERS, 2)[context["user"]]
    rating = (users * normal("items", num_arms, 2)[arm]).sum(-1)
    kept = numpyro.sample("keeps", dist.Beta(2.0, 1.0).expand([num_arms]).to_event(1))[arm]
    numpyro.sample("rating", dist.Normal(rating, 0.6), obs=reward["rating"])
    numpyro.sample("kept", dist.Bernoulli(kept), obs=reward["kept"])
    numpyro.deterministic("value", rating * kept)


@pytest.mark.verify
def test_a_factorisation_can_be_one_part_and_its_posterior_can_be_exported():
    data = alternating.data(alternating.plain, 30)
    data["reward"] = {"rating": data["reward"], "kept": np.ones(30)}
    posterior = pickle.loads(pickle.dumps(pb.fit(with_returns, **data)))
    assert posterior.method == "Gibbs"
    exported = posterior.to_arviz(log_likelihood=True).posterior
    assert exported["users"].shape == (16, 250, alternating.USERS, 2)
    first = np.sum(data["arm"] == 0)
    assert follows(np.ravel(exported["keeps"][..., 0]), stats.beta(2 + first, 1))
    # The last user has no rows.
    assert follows(np.ravel(exported["users"][:, :, -1, 0]), stats.norm())


@pytest.mark.verify
def test_what_cannot_fit_is_refused_by_name():
    def huge(arm, context, num_arms, reward=None):
        users = normal("tastes", 200_000, 40)[context["user"]]
        observe((users * normal("items", num_arms, 40)[arm]).sum(-1), reward)

    with pytest.raises(ValueError, match=r"'tastes' of shape \[200000, 40\] is too large"):
        pb.fit(huge, arm=[0], context={"user": [0]}, reward=[1.0], num_arms=3)
