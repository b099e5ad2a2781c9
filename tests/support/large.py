"""Models with hundreds of latents and a sparse precision, each written in several ways."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan

ARMS = 3
DAYS = 90


def normals(name, shape, scale=1.0):
    return numpyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event())


def walk(arms, days, step):
    return numpyro.sample("walk", dist.GaussianRandomWalk(step, days).expand([arms]).to_event())


def cumsum(arms, days, step):
    return jnp.cumsum(step * normals("steps", [arms, days]), -1)


def from_a_start(arms, days, step):
    steps = normals("steps", [days - 1, arms], step)
    start = normals("start", [arms]) + numpyro.sample("mean", dist.Normal(-1.0, 1.0))
    return (start + jnp.concatenate([jnp.zeros((1, arms)), steps]).cumsum(0)).T


def backwards(arms, days, step):
    steps = normals("steps", [arms, days], step).at[:, -1].add(normals("today", [arms]))
    return jax.lax.cumsum(steps, 1, reverse=True)


def smooth_trend(arms, days, step):
    return jnp.cumsum(jnp.cumsum(normals("bends", [arms, days], step / 10), 1), 1)


def autoregression(arms, days, step):
    def one_day(state, shock):
        today = 0.5 * state[0] + 0.4 * state[1] + step * shock
        return (today, state[0]), today

    start = jnp.zeros(arms), jnp.zeros(arms)
    return jax.lax.scan(one_day, start, normals("shocks", [days, arms]))[1].T


def sampled_in_a_scan(arms, days, step):
    def one_day(yesterday, _):
        today = numpyro.sample("level", dist.Normal(0.95 * yesterday, step).to_event(1))
        return today, today

    return scan(one_day, jnp.zeros(arms), None, length=days)[1].T


def with_a_common_drift(arms, days, step):
    common = numpyro.sample("common", dist.GaussianRandomWalk(step, days))
    return common + cumsum(arms, days, step / 2)


WALKS = [
    walk,
    cumsum,
    from_a_start,
    backwards,
    smooth_trend,
    autoregression,
    sampled_in_a_scan,
    with_a_common_drift,
]


def amounts(level, reward):
    numpyro.sample("reward", dist.Normal(level, 0.5), obs=reward)


def clicks(level, reward):
    numpyro.sample("reward", dist.Bernoulli(logits=level), obs=reward)


def visits(level, reward):
    numpyro.sample("reward", dist.Poisson(jnp.exp(level)), obs=reward)


def _drifting(levels, likelihood, days, step, arm, context, num_arms, reward=None):
    if step is None:
        step = numpyro.sample("step", dist.HalfNormal(0.3))
    likelihood(levels(num_arms, days, step)[arm, context["day"]], reward)


def drifting(levels=walk, likelihood=amounts, days=DAYS, step=0.15):
    """Return a model of a level for each arm and day. With no `step`, that is learnt."""
    return functools.partial(_drifting, levels, likelihood, days, step)


def drifting_rows(likelihood=amounts, rows=600, arms=ARMS, days=DAYS, step=0.15, seed=0):
    rng = np.random.default_rng(seed)
    level = np.cumsum(step * rng.normal(size=(arms, days)), 1)
    arm = rng.integers(arms, size=rows)
    day = np.sort(rng.integers(days, size=rows))
    reward = drawn(likelihood, level[arm, day], rng)
    return {"arm": arm, "context": {"day": day}, "reward": reward, "num_arms": arms}


def drawn(likelihood, level, rng):
    if likelihood is amounts:
        return rng.normal(level, 0.5)
    if likelihood is visits:
        return rng.poisson(np.exp(level))
    return rng.binomial(1, 1 / (1 + np.exp(-level)))


def _catalogue(likelihood, arm, context, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        appeal = numpyro.sample("appeal", dist.Normal(0.0, 1.0))
    weights = normals("weights", context.shape[1:])
    likelihood(appeal[arm] + context @ weights, reward)


def catalogue(likelihood=amounts):
    """Return a model of an effect for each arm, beside weights that all arms share."""
    return functools.partial(_catalogue, likelihood)


def catalogue_rows(likelihood=amounts, rows=900, arms=300, shared=3, seed=0):
    rng = np.random.default_rng(seed)
    arm = rng.integers(arms, size=rows)
    context = np.column_stack([np.ones(rows), rng.normal(size=(rows, shared - 1))])
    weights = np.append(-1.5, rng.normal(size=shared - 1) / (shared - 1) ** 0.5)
    reward = drawn(likelihood, rng.normal(size=arms)[arm] + context @ weights, rng)
    return {"arm": arm, "context": context, "reward": reward, "num_arms": arms}


def in_two_lookups(arm, context, num_arms, reward=None):
    own = normals("weights", [num_arms, 260])[arm]
    amounts(own[jnp.arange(len(arm)), context], reward)


def exact_posterior(model, data):
    """Return the mean and covariance of a linear-Gaussian model, from NumPyro's own density."""
    with jax.enable_x64():
        trace = numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace(**data)
        shapes = {
            name: site["value"].shape
            for name, site in trace.items()
            if site["type"] == "sample" and not site["is_observed"]
        }
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])

        def log_density(z):
            parts = zip(shapes.items(), jnp.split(z, ends[:-1]), strict=True)
            latents = {name: part.reshape(shape) for (name, shape), part in parts}
            return numpyro.infer.util.log_density(model, (), data, latents)[0]

        both = jax.jit(lambda z: (jax.grad(log_density)(z), jax.hessian(log_density)(z)))
        slope, bend = map(np.asarray, both(jnp.zeros(ends[-1])))
    covariance = np.linalg.inv(-bend)
    return covariance @ slope, covariance
