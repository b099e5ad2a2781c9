"""Small posteriors with several modes, ridges or funnels, and their marginals by quadrature.

`python tests/support/hard.py [--seeds 20] [NAME ...]` compares `Auto` with them, in a fit and live.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

import ppl_bandits as pb

CLOSE = 0.1
"""The largest gap between two distribution functions that counts as a match.

An agent's pool is worth a few hundred independent draws, and 300 of those stay below it 99% of
the time.
"""


class Case(NamedTuple):
    model: Callable
    arms: int
    data: Callable
    """From a generator to the arms, any x and the rewards."""
    truth: Callable
    """From those to a grid and its log weights, for the name and the index of some latents."""


def on_grid(log_joint, **grids):
    """Return each marginal of a joint density over evenly spaced grids."""
    joint = log_joint(*np.meshgrid(*grids.values(), indexing="ij", sparse=True))
    axes = range(len(grids))
    return {
        (name, ()): (grid, special.logsumexp(joint, tuple(a for a in axes if a != axis)))
        for axis, (name, grid) in enumerate(grids.items())
    }


def gaussian_rows(mean_at, x, y, sd):
    return sum(-((one - mean_at(at)) ** 2) / (2 * sd**2) for at, one in zip(x, y, strict=True))


def regression(mean_at, sd, low, high, count=60, arms=1):
    def data(rng):
        arm = np.arange(count) % arms
        x = rng.uniform(low, high, count)
        return arm, x, mean_at(arm, x) + sd * rng.normal(size=count)

    return data


def wave(context, reward=None):
    frequency = numpyro.sample("frequency", dist.Uniform(1, 20))
    numpyro.sample("reward", dist.Normal(jnp.sin(frequency * context["x"]), 0.3), obs=reward)


def wave_truth(arm, x, y):
    return on_grid(
        lambda f: gaussian_rows(lambda at: np.sin(f * at), x, y, 0.3),
        frequency=np.linspace(1, 20, 100_000),
    )


def waves(arm, context, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        frequency = numpyro.sample("frequency", dist.Uniform(1, 20))
    numpyro.sample("reward", dist.Normal(jnp.sin(frequency[arm] * context["x"]), 0.3), obs=reward)


def waves_truth(arm, x, y):
    each = {a: wave_truth(None, x[arm == a], y[arm == a]) for a in np.unique(arm)}
    return {("frequency", (a,)): own["frequency", ()] for a, own in each.items()}


def phase(context, reward=None):
    frequency = numpyro.sample("frequency", dist.Uniform(1, 20))
    shift = numpyro.sample("shift", dist.Uniform(0, 2 * np.pi))
    amplitude = numpyro.sample("amplitude", dist.Normal(0, 2))
    mean = amplitude * jnp.sin(frequency * context["x"] + shift)
    numpyro.sample("reward", dist.Normal(mean, 0.5), obs=reward)


def phase_truth(arm, x, y):
    def log_joint(f, shift):
        precision = 1 / 4 + sum(np.sin(f * at + shift) ** 2 for at in x) / 0.25
        pull = sum(np.sin(f * at + shift) * one for at, one in zip(x, y, strict=True)) / 0.25
        return pull**2 / (2 * precision) - np.log(precision) / 2

    return on_grid(
        log_joint, frequency=np.linspace(1, 20, 3000), shift=np.linspace(0, 2 * np.pi, 200)
    )


def robust(sd):
    def model(arm, num_arms, reward=None):
        with numpyro.plate("arm", num_arms):
            mean = numpyro.sample("mean", dist.Normal(0, sd))
        numpyro.sample("reward", dist.StudentT(3, mean[arm], 1), obs=reward)

    def truth(arm, x, y):
        grid = np.linspace(-10, 25, 7000)
        return {
            ("mean", (a,)): (
                grid,
                stats.norm.logpdf(grid, 0, sd) + stats.t.logpdf(y[arm == a, None] - grid, 3).sum(0),
            )
            for a in np.unique(arm)
        }

    return model, truth


def change(before, after):
    def data(rng):
        arm = np.concatenate([np.arange(2 * before) % 2, np.zeros(after, int)])
        return arm, None, rng.normal(size=len(arm)) + 12 * (np.arange(len(arm)) >= 2 * before)

    return data


def squared(context, reward=None):
    root = numpyro.sample("root", dist.Normal(0.3, 1))
    numpyro.sample("reward", dist.Normal(root**2 * context["x"], 0.3), obs=reward)


def squared_truth(arm, x, y):
    return on_grid(
        lambda a: stats.norm.logpdf(a, 0.3) + gaussian_rows(lambda at: a**2 * at, x, y, 0.3),
        root=np.linspace(-4, 4, 20_000),
    )


def signs(arm, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        effect = numpyro.sample("effect", dist.Normal(0.2, 1.5))
    numpyro.sample("reward", dist.Normal(jnp.abs(effect[arm]), 0.5), obs=reward)


def signs_truth(arm, x, y):
    grid = np.linspace(-6, 6, 6000)
    return {
        ("effect", (a,)): (
            grid,
            stats.norm.logpdf(grid, 0.2, 1.5)
            + stats.norm.logpdf(y[arm == a, None], np.abs(grid), 0.5).sum(0),
        )
        for a in np.unique(arm)
    }


def product(context, reward=None):
    a = numpyro.sample("a", dist.Normal(0.2, 1))
    b = numpyro.sample("b", dist.Normal(0, 1))
    numpyro.sample("reward", dist.Normal(a * b * context["x"], 0.3), obs=reward)


def product_truth(arm, x, y):
    def log_joint(a, b):
        rows = (a * b * (x @ y) - (a * b) ** 2 * (x @ x) / 2) / 0.3**2
        return stats.norm.logpdf(a, 0.2) + stats.norm.logpdf(b) + rows

    return on_grid(log_joint, a=np.linspace(-5, 5, 2000), b=np.linspace(-5, 5, 2000))


def ring(reward=None):
    a = numpyro.sample("a", dist.Normal(0.5, 1))
    b = numpyro.sample("b", dist.Normal(0, 2))
    numpyro.sample("reward", dist.Normal(a**2 + b**2, 0.5), obs=reward)


def ring_truth(arm, x, y):
    def log_joint(a, b):
        rows = stats.norm.logpdf(a**2 + b**2, y.mean(), 0.5 / np.sqrt(len(y)))
        return stats.norm.logpdf(a, 0.5) + stats.norm.logpdf(b, 0, 2) + rows

    return on_grid(log_joint, a=np.linspace(-3, 3, 1500), b=np.linspace(-3, 3, 1500))


def spike(reward=None):
    parts = dist.Normal(jnp.array([0.0, 3.0]), jnp.array([0.01, 1.0]))
    mean = numpyro.sample("mean", dist.MixtureSameFamily(dist.Categorical(jnp.ones(2) / 2), parts))
    numpyro.sample("reward", dist.Normal(mean, 8.0), obs=reward)


def spike_truth(arm, x, y):
    def log_joint(mean):
        prior = np.logaddexp(stats.norm.logpdf(mean, 0, 0.01), stats.norm.logpdf(mean, 3))
        return prior + stats.norm.logpdf(y.mean(), mean, 8 / np.sqrt(len(y)))

    return on_grid(log_joint, mean=np.linspace(-4, 10, 50_000))


def switch(context, reward=None):
    wide = numpyro.sample("wide", dist.Bernoulli(0.3))
    slope = numpyro.sample("slope", dist.Normal(0, 3))
    mean = slope * jnp.where(wide == 1, -2.0, 1.0) * context["x"]
    numpyro.sample("reward", dist.Normal(mean, 0.3), obs=reward)


def switch_truth(arm, x, y):
    def log_joint(wide, slope):
        rows = gaussian_rows(lambda at: slope * (1 - 3 * wide) * at, x, y, 0.3)
        return stats.bernoulli.logpmf(wide, 0.3) + stats.norm.logpdf(slope, 0, 3) + rows

    found = on_grid(log_joint, wide=np.arange(2), slope=np.linspace(-5, 5, 10_000))
    return {("slope", ()): found["slope", ()]}


def centred(arm, num_arms, reward=None):
    mean = numpyro.sample("mean", dist.Normal(0, 2))
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    with numpyro.plate("arm", num_arms):
        log_rate = numpyro.sample("log_rate", dist.Normal(mean, spread))
    numpyro.sample("reward", dist.Poisson(jnp.exp(log_rate[arm])), obs=reward)


def counts(spread, rows):
    def data(rng):
        arm = np.arange(rows) % 8
        return arm, None, rng.poisson(5 * np.exp(spread * rng.normal(size=8))[arm]).astype(float)

    return data


def centred_truth(arm, x, y):
    nodes, weights = special.roots_hermitenorm(30)

    def log_joint(mean, spread):
        total = stats.norm.logpdf(mean, 0, 2) + stats.halfnorm.logpdf(spread)
        for a in np.unique(arm):
            events = y[arm == a].sum()
            rows = np.sum(arm == a)
            # The nodes follow each arm's own posterior, which may be far narrower than its prior.
            precision = 1 / spread**2 + events + 1
            centre = (mean / spread**2 + (events + 1) * np.log((events + 1) / rows)) / precision
            z = centre[..., None] + nodes / np.sqrt(precision)[..., None]
            prior = stats.norm.logpdf(z, mean[..., None], spread[..., None])
            each = prior + events * z - rows * np.exp(z) + nodes**2 / 2
            total = total + special.logsumexp(each, -1, weights) - np.log(precision) / 2
        return total

    return on_grid(log_joint, mean=np.linspace(-1, 4, 300), spread=(np.arange(800) + 0.5) / 250)


def far(arm, num_arms, reward=None):
    sd = numpyro.sample("sd", dist.HalfCauchy(5))
    with numpyro.plate("arm", num_arms):
        mean = numpyro.sample("mean", dist.Normal(0, 1))
    numpyro.sample("reward", dist.Normal(mean[arm], sd), obs=reward)


def far_truth(arm, x, y):
    def log_joint(sd):
        within = -(len(y) - 1) * np.log(sd) - len(y) * y.var() / (2 * sd**2)
        between = stats.norm.logpdf(y.mean(), 0, np.sqrt(1 + sd**2 / len(y)))
        return stats.halfcauchy.logpdf(sd, 0, 5) + within + between

    return on_grid(log_joint, sd=np.linspace(0.01, 80, 80_000))


def noise(mean, sd, count=60):
    return lambda rng: (np.zeros(count, int), None, rng.normal(mean, sd, count))


FREQUENCIES = np.array([13.0, 4.0, 17.0])
CASES = {
    "wave": Case(wave, 1, regression(lambda a, x: np.sin(13 * x), 0.3, 0, 6), wave_truth),
    "waves": Case(
        waves,
        3,
        regression(lambda a, x: np.sin(FREQUENCIES[a] * x), 0.3, 0, 6, arms=3),
        waves_truth,
    ),
    "phase": Case(phase, 1, regression(lambda a, x: np.sin(9 * x + 1), 0.5, 0, 3), phase_truth),
    "change": Case(robust(10)[0], 2, change(30, 60), robust(10)[1]),
    "tie": Case(robust(10)[0], 2, change(30, 31), robust(10)[1]),
    "tail": Case(robust(1.5)[0], 2, change(30, 60), robust(1.5)[1]),
    "squared": Case(squared, 1, regression(lambda a, x: 2 * x, 0.3, -2, 2), squared_truth),
    "signs": Case(
        signs, 8, lambda rng: (np.arange(160) % 8, None, rng.normal(2, 0.5, 160)), signs_truth
    ),
    "product": Case(product, 1, regression(lambda a, x: 2 * x, 0.3, -2, 2), product_truth),
    "ring": Case(ring, 1, noise(4, 0.5), ring_truth),
    "spike": Case(spike, 1, noise(1.3, 8), spike_truth),
    "switch": Case(switch, 1, regression(lambda a, x: 2 * x, 0.3, -2, 2), switch_truth),
    "far": Case(far, 1, noise(30, 1, 200), far_truth),
    "equal arms": Case(centred, 8, counts(0.0, 200), centred_truth),
    "unequal arms": Case(centred, 8, counts(0.7, 200), centred_truth),
}


def fitted(case, arm, x, y, seed):
    context = {} if x is None else {"context": {"x": x}}
    return pb.fit(case.model, arm=arm, num_arms=case.arms, reward=y, seed=seed, **context)


def learnt(case, arm, x, y, seed):
    """Return the posterior of an agent that is shown the rows one by one."""
    agent = pb.Agent(pb.Thompson(case.model), arms=list(range(case.arms)), seed=seed)
    for row in np.arange(len(y))[:, None]:
        agent.learn(arm[row], y[row], context=None if x is None else {"x": x[row]})
    return agent.posterior


def gap(posterior, truth):
    """Return the largest gap between a marginal's distribution function and the true one."""
    draws = posterior.sample(4000, seed=0)
    gaps = []
    for (name, index), (grid, log_weight) in truth.items():
        own = np.sort(draws[name][(slice(None), *index)])
        below = np.searchsorted(own, grid + (grid[1] - grid[0]) / 2) / len(own)
        gaps.append(np.abs(below - np.cumsum(special.softmax(log_weight))).max())
    return max(gaps)


def trial(case, use, seed):
    """Return the gap, and the warnings about inference that were given on the way."""
    data = case.data(np.random.default_rng(seed))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        posterior = use(case, *data, seed)
    given = [str(x.message) for x in caught if x.category is pb.InferenceWarning]
    return gap(posterior, case.truth(*data)), given


if __name__ == "__main__":
    import more_hard

    CASES |= more_hard.CASES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--uses", nargs="+", default=["fitted", "learnt"])
    options = parser.parse_args()
    for name in options.names:
        for use in (x for x in (fitted, learnt) if x.__name__ in options.uses):
            began = time.process_time()
            gaps, given = zip(
                *(trial(CASES[name], use, seed) for seed in range(options.seeds)), strict=True
            )
            silent = sum(x >= CLOSE and not told for x, told in zip(gaps, given, strict=True))
            print(
                f"{name:13} {use.__name__}: {np.sum(np.less(gaps, CLOSE))} of {len(gaps)} match, "
                f"{sum(map(bool, given))} warn, {silent} are wrong in silence; gaps: median "
                f"{np.median(gaps):.3f}, worst {max(gaps):.3f};",
                f"{time.process_time() - began:.0f} s",
                *{message[:50] for told in given for message in told},
                flush=True,
            )
