"""More small posteriors with several modes, ridges or funnels, and their marginals by quadrature.

Each truth takes `fine`, which multiplies the number of nodes along every axis.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from hard import Case, on_grid, regression
from scipy import special, stats


def cells(low, high, count):
    """Return the midpoints of equal cells."""
    count = int(count)
    return low + (high - low) * (np.arange(count) + 0.5) / count


def from_logs(found, *names):
    """Turn the marginals of the logarithms of the named latents into their own."""
    for name in names:
        logs, log_weight = found[name, ()]
        below = np.concatenate([[0], np.cumsum(special.softmax(log_weight))])
        half = (logs[1] - logs[0]) / 2
        edges = np.exp(np.append(logs - half, logs[-1] + half))
        top = np.interp(0.9995, below, edges)
        mass = np.diff(np.interp(np.linspace(0, top, 200_001), edges, below))
        found[name, ()] = (cells(0, top, 200_000), np.log(mass + 1e-300))
    return found


def one_weight(gram, pull, sd, prior_mean, prior_sd):
    """Return the log evidence of a regression on one feature, up to a constant."""
    precision = gram / sd**2 + 1 / prior_sd**2
    return (pull / sd**2 + prior_mean / prior_sd**2) ** 2 / (2 * precision) - np.log(precision) / 2


def two_weights(features, y, sd, prior_mean, prior_sd):
    """Return the log evidence of a regression on each pair of features, up to a constant."""
    cross = features @ features.T / sd**2
    own = np.diag(cross) + 1 / prior_sd**2
    pull = features @ y / sd**2 + prior_mean / prior_sd**2
    determinant = np.outer(own, own) - cross**2
    square = np.outer(pull**2, own)
    square = square + square.T - 2 * cross * np.outer(pull, pull)
    return square / (2 * determinant) - np.log(determinant) / 2


def segments(reward=None):
    share = numpyro.sample("share", dist.Beta(2, 3))
    first = numpyro.sample("first", dist.Normal(0, 3))
    second = numpyro.sample("second", dist.Normal(1, 4))
    which = dist.Categorical(jnp.stack([share, 1 - share]))
    parts = dist.Normal(jnp.stack([first, second]), 1.0)
    numpyro.sample("reward", dist.MixtureSameFamily(which, parts), obs=reward)


def segments_data(rng):
    return np.zeros(60, int), None, rng.normal(np.where(rng.random(60) < 0.35, -2.0, 3.0))


def segments_truth(arm, x, y, fine=1):
    def log_joint(share, first, second):
        total = stats.beta.logpdf(share, 2, 3) + stats.norm.logpdf(first, 0, 3)
        total = total + stats.norm.logpdf(second, 1, 4)
        for one in y:
            near = share * np.exp(-((one - first) ** 2) / 2)
            total += np.log(near + (1 - share) * np.exp(-((one - second) ** 2) / 2))
        return total

    means = cells(-4, 5, 130 * fine)
    return on_grid(log_joint, share=cells(0, 1, 40 * fine), first=means, second=means)


def threshold(context, reward=None):
    cut = numpyro.sample("cut", dist.Uniform(0, 10))
    below = numpyro.sample("below", dist.Normal(0, 2))
    above = numpyro.sample("above", dist.Normal(0, 2))
    mean = jnp.where(context["x"] < cut, below, above)
    numpyro.sample("reward", dist.Normal(mean, 0.7), obs=reward)


def threshold_truth(arm, x, y, fine=1):
    def log_joint(cut):
        left = x < cut[:, None]
        return sum(one_weight(side.sum(1), side @ y, 0.7, 0, 2) for side in (left, ~left))

    return on_grid(log_joint, cut=cells(0, 10, 40_000 * fine))


def switch_day(context, reward=None):
    day = numpyro.sample("day", dist.DiscreteUniform(0, 59))
    early = numpyro.sample("early", dist.Gamma(2, 0.5))
    late = numpyro.sample("late", dist.Gamma(2, 0.5))
    numpyro.sample("reward", dist.Poisson(jnp.where(context["x"] < day, early, late)), obs=reward)


def switch_day_data(rng):
    x = np.arange(60.0)
    return np.zeros(60, int), x, rng.poisson(np.where((x >= 18) & (x < 42), 8, 3)).astype(float)


def switch_day_truth(arm, x, y, fine=1):
    def log_joint(day, early):
        left = x < day
        shape = 2 + (~left @ y)[:, None]
        late = special.gammaln(shape) - shape * np.log(0.5 + (~left).sum(1)[:, None])
        events = (left @ y)[:, None]
        return late + (1 + events) * np.log(early) - (0.5 + left.sum(1)[:, None]) * early

    return on_grid(log_joint, day=np.arange(60), early=cells(0, 30, 3000 * fine))


def cauchy(reward=None):
    location = numpyro.sample("location", dist.Normal(0, 20))
    scale = numpyro.sample("scale", dist.LogNormal(-2, 0.15))
    numpyro.deterministic("value", location)
    numpyro.sample("reward", dist.Cauchy(location, scale), obs=reward)


def cauchy_data(rng):
    return np.zeros(30, int), None, np.tile([-6.0, 7.0], 15) + 0.2 * rng.normal(size=30)


def cauchy_truth(arm, x, y, fine=1):
    def log_joint(location, scale):
        rows = sum(scale - np.log(np.exp(2 * scale) + (one - location) ** 2) for one in y)
        return stats.norm.logpdf(location, 0, 20) + stats.norm.logpdf(scale, -2, 0.15) + rows

    grids = {"location": cells(-9, 10, 4000 * fine), "scale": cells(-3, 0, 100 * fine)}
    return from_logs(on_grid(log_joint, **grids), "scale")


def decays(context, reward=None):
    fast = numpyro.sample("fast", dist.LogNormal(0, 1.5))
    slow = numpyro.sample("slow", dist.LogNormal(-0.5, 1.5))
    a = numpyro.sample("a", dist.Normal(1, 2))
    b = numpyro.sample("b", dist.Normal(1, 2))
    mean = a * jnp.exp(-fast * context["x"]) + b * jnp.exp(-slow * context["x"])
    numpyro.sample("reward", dist.Normal(mean, 0.1), obs=reward)


def decays_truth(arm, x, y, fine=1):
    logs = cells(-8, 7, 900 * fine)

    def log_joint(fast, slow):
        prior = stats.norm.logpdf(fast, 0, 1.5) + stats.norm.logpdf(slow, -0.5, 1.5)
        return prior + two_weights(np.exp(-np.exp(logs)[:, None] * x), y, 0.1, 1, 2)

    return from_logs(on_grid(log_joint, fast=logs, slow=logs), "fast", "slow")


def dose(context, reward=None):
    top = numpyro.sample("top", dist.Normal(0, 50))
    half = numpyro.sample("half", dist.LogNormal(1, 2))
    hill = numpyro.sample("hill", dist.LogNormal(0, 0.5))
    mean = top / (1 + (half / context["x"]) ** hill)
    numpyro.sample("reward", dist.Normal(mean, 0.1), obs=reward)


def dose_truth(arm, x, y, fine=1):
    def log_joint(half, hill):
        shape = special.expit(np.exp(hill)[..., None] * (np.log(x) - half[..., None]))
        prior = stats.norm.logpdf(half, 1, 2) + stats.norm.logpdf(hill, 0, 0.5)
        return prior + one_weight((shape**2).sum(-1), shape @ y, 0.1, 0, 50)

    grids = {"half": cells(-2, 9, 400 * fine), "hill": cells(-0.8, 0.9, 250 * fine)}
    return from_logs(on_grid(log_joint, **grids), "half", "hill")


def bump(context, reward=None):
    position = numpyro.sample("position", dist.Normal(0, 100))
    width = numpyro.sample("width", dist.LogNormal(-1, 0.5))
    height = numpyro.sample("height", dist.Normal(0, 2))
    mean = height * jnp.exp(-(((context["x"] - position) / width) ** 2) / 2)
    numpyro.sample("reward", dist.Normal(mean, 0.5), obs=reward)


def bump_truth(arm, x, y, fine=1):
    def log_joint(position, width):
        gram = 0
        pull = 0
        near = np.abs(position[:, 0] - 25) < 25
        for at, one in zip(x, y, strict=True):
            shape = np.exp(-np.minimum(((at - position[near]) / np.exp(width)) ** 2 / 2, 200))
            gram = gram + shape**2
            pull = pull + shape * one
        rows = np.full((position.size, width.size), one_weight(0, 0, 0.5, 0, 2))
        rows[near] = one_weight(gram, pull, 0.5, 0, 2)
        return stats.norm.logpdf(position, 0, 100) + stats.norm.logpdf(width, -1, 0.5) + rows

    grids = {"position": cells(-450, 450, 60_000 * fine), "width": cells(-3.5, 1.5, 70 * fine)}
    return from_logs(on_grid(log_joint, **grids), "width")


def best_hours(arm, context, num_arms, reward=None):
    lift = numpyro.sample("lift", dist.HalfNormal(3))
    with numpyro.plate("arm", num_arms):
        hour = numpyro.sample("hour", dist.Uniform(0, 24))
    logits = -1.5 + lift * jnp.exp(-((context["x"] - hour[arm]) ** 2) / 4)
    numpyro.sample("reward", dist.Bernoulli(logits=logits), obs=reward)


def best_hours_data(rng):
    arm = np.arange(120) % 4
    x = rng.uniform(0, 24, 120)
    peaks = np.exp(-((x - 7 - arm) ** 2) / 4) + np.exp(-((x - 21 + arm) ** 2) / 4)
    return arm, x, (rng.random(120) < special.expit(-1.5 + 4 * peaks)).astype(float)


def best_hours_truth(arm, x, y, fine=1):
    lift = cells(0, 16, 160 * fine)
    hour = cells(0, 24, 600 * fine)
    rows = np.zeros((4, len(lift), len(hour)))
    for a, at, one in zip(arm, x, y, strict=True):
        logits = -1.5 + lift[:, None] * np.exp(-((at - hour) ** 2) / 4)
        rows[a] += one * logits - np.logaddexp(0, logits)
    each = special.logsumexp(rows, -1)
    shared = stats.halfnorm.logpdf(lift, 0, 3) + each.sum(0)
    found = {
        ("hour", (a,)): (hour, special.logsumexp(rows[a] + (shared - each[a])[:, None], 0))
        for a in range(4)
    }
    return {("lift", ()): (lift, shared), **found}


HARMONICS = np.arange(1, 21) * np.pi / 12


def smooth(context, reward=None):
    """A Gaussian process in a basis of sines, whose wiggles may be signal or noise."""
    length = numpyro.sample("length", dist.LogNormal(0, 1))
    noise = numpyro.sample("noise", dist.LogNormal(-1, 1))
    sd = (2.5 * length) ** 0.5 / (1 + (length * HARMONICS) ** 2) ** 2
    weights = numpyro.sample("weights", dist.Normal(0, 1).expand([20]).to_event(1))
    basis = jnp.sin(context["x"][..., None] * HARMONICS) / np.sqrt(6)
    numpyro.sample("reward", dist.Normal(basis @ (sd * weights), noise), obs=reward)


def smooth_truth(arm, x, y, fine=1):
    basis = np.sin(x[:, None] * HARMONICS) / np.sqrt(6)

    def log_joint(length, noise):
        rows = []
        for one in np.exp(length[:, 0]):
            scaled = basis * (2.5 * one) ** 0.5 / (1 + (one * HARMONICS) ** 2) ** 2
            values, vectors = np.linalg.eigh(scaled @ scaled.T)
            variance = np.maximum(values, 0)[:, None] + np.exp(2 * noise)
            rows.append(-(np.log(variance) + (y @ vectors)[:, None] ** 2 / variance).sum(0) / 2)
        return stats.norm.logpdf(length) + stats.norm.logpdf(noise, -1) + np.array(rows)

    grids = {"length": cells(-5, 4, 200 * fine), "noise": cells(-3, 1, 200 * fine)}
    return from_logs(on_grid(log_joint, **grids), "length", "noise")


def hierarchy_truth(log_rows, log_prior, standard, mean, spread, fine):
    """Return the marginals of a hierarchy whose arms are mean + spread * a standard variable."""
    z = standard.ppf(cells(0, 1, 400 * fine))

    def log_joint(mean, spread):
        effects = mean[..., None] + spread[..., None] * z
        return log_prior(mean, spread) + sum(special.logsumexp(f(effects), -1) for f in log_rows)

    return on_grid(log_joint, mean=cells(*mean, 60 * fine), spread=cells(*spread, 150 * fine))


def waits(arm, num_arms, reward=None):
    mean = numpyro.sample("mean", dist.Normal(0, 2))
    spread = numpyro.sample("spread", dist.Exponential(3))
    with numpyro.plate("arm", num_arms):
        rate = numpyro.sample("rate", dist.LogNormal(mean, spread))
    numpyro.sample("reward", dist.Gamma(4, rate[arm]), obs=reward)


def waits_truth(arm, x, y, fine=1):
    rows = [lambda z, own=y[arm == a]: 4 * len(own) * z - own.sum() * np.exp(z) for a in range(6)]

    def log_prior(mean, spread):
        return stats.norm.logpdf(mean, 0, 2) - 3 * spread

    return hierarchy_truth(rows, log_prior, stats.norm, (0.1, 1.3), (0, 0.9), fine)


def clicks(arm, num_arms, reward=None):
    mean = numpyro.sample("mean", dist.Normal(0, 2))
    spread = numpyro.sample("spread", dist.HalfCauchy(0.5))
    with numpyro.plate("arm", num_arms):
        logit = numpyro.sample("logit", dist.StudentT(4, mean, spread))
    numpyro.sample("reward", dist.Binomial(50, logits=logit[arm]), obs=reward)


def clicks_truth(arm, x, y, fine=1):
    rows = [
        lambda z, own=y[arm == a]: own.sum() * z - 50 * len(own) * np.logaddexp(0, z)
        for a in range(6)
    ]

    def log_prior(mean, spread):
        return stats.norm.logpdf(mean, 0, 2) + stats.halfcauchy.logpdf(spread, 0, 0.5)

    return hierarchy_truth(rows, log_prior, stats.t(4), (-1.35, -0.35), (0, 0.75), fine)


def spend(arm, num_arms, reward=None):
    """A centred Gamma hierarchy, which has no location and scale to take out."""
    mean = numpyro.sample("mean", dist.LogNormal(0, 1))
    shape = numpyro.sample("shape", dist.LogNormal(4, 2))
    with numpyro.plate("arm", num_arms):
        level = numpyro.sample("level", dist.Gamma(shape, shape / mean))
    numpyro.sample("reward", dist.LogNormal(jnp.log(level[arm]), 0.5), obs=reward)


def spend_truth(arm, x, y, fine=1):
    def log_joint(mean, shape):
        k = np.exp(shape)[..., None]
        effects = mean[..., None] + np.log(special.gammaincinv(k, cells(0, 1, 400 * fine)) / k)
        total = stats.norm.logpdf(mean) + stats.norm.logpdf(shape, 4, 2)
        for a in range(6):
            own = np.log(y[arm == a])
            total = total + special.logsumexp(-2 * len(own) * (effects - own.mean()) ** 2, -1)
        return total

    grids = {"mean": cells(0.3, 1.7, 80 * fine), "shape": cells(0, 14, 70 * fine)}
    return from_logs(on_grid(log_joint, **grids), "mean", "shape")


def equal_arms(draw):
    return lambda rng: (np.arange(90) % 6, None, draw(rng, 90).astype(float))


def trade(arm, num_arms, reward=None):
    """One reward per arm, so that only the priors tell the noise from the spread."""
    spread = numpyro.sample("spread", dist.LogNormal(-1, 1.5))
    noise = numpyro.sample("noise", dist.LogNormal(-1.5, 1.5))
    with numpyro.plate("arm", num_arms):
        effect = numpyro.sample("effect", dist.Normal(0, spread))
    numpyro.sample("reward", dist.Laplace(effect[arm], noise), obs=reward)


def trade_truth(arm, x, y, fine=1):
    def log_joint(spread, noise):
        total = stats.norm.logpdf(spread, -1, 1.5) + stats.norm.logpdf(noise, -1.5, 1.5)
        ratio = np.exp(spread - noise)
        for one in y:
            sides = [
                special.log_ndtr(v / np.exp(spread) - ratio) - v / np.exp(noise)
                for v in (one, -one)
            ]
            total = total + np.logaddexp(*sides) + ratio**2 / 2 - noise
        return total

    logs = cells(-8, 3, 250 * fine)
    return from_logs(on_grid(log_joint, spread=logs, noise=logs), "spread", "noise")


def heading(context, reward=None):
    """Three modes on a circle, one of them across the cut at pi."""
    angle = numpyro.sample("angle", dist.VonMises(2.5, 0.7))
    gain = numpyro.sample("gain", dist.Normal(1, 0.3))
    mean = gain * jnp.cos(3 * (context["x"] - angle))
    numpyro.sample("reward", dist.Normal(mean, 0.4), obs=reward)


def heading_truth(arm, x, y, fine=1):
    def log_joint(angle):
        shape = np.cos(3 * (x - angle[:, None]))
        return 0.7 * np.cos(angle - 2.5) + one_weight((shape**2).sum(1), shape @ y, 0.4, 1, 0.3)

    return on_grid(log_joint, angle=cells(-np.pi, np.pi, 10_000 * fine))


def network(context, reward=None):
    with numpyro.plate("unit", 2):
        slope = numpyro.sample("slope", dist.Normal(0.3, 1.5))
        bias = numpyro.sample("bias", dist.Normal(0, 1.5))
        out = numpyro.sample("out", dist.Normal(0.3, 1.5))
    mean = jnp.tanh(context["x"][..., None] * slope + bias) @ out
    numpyro.sample("reward", dist.Normal(mean, 0.4), obs=reward)


def network_truth(arm, x, y, fine=1):
    grid = cells(-6, 6, 64 * fine)

    def log_joint(slope, bias):
        prior = stats.norm.logpdf(slope, 0.3, 1.5) + stats.norm.logpdf(bias, 0, 1.5)
        features = np.tanh(slope[..., None] * x + bias[..., None]).reshape(-1, len(x))
        pairs = two_weights(features, y, 0.4, 0.3, 1.5) + prior.ravel()
        return prior + special.logsumexp(pairs, 1).reshape(prior.shape)

    found = on_grid(log_joint, slope=grid, bias=grid)
    return {(name, (unit,)): found[name, ()] for name in ("slope", "bias") for unit in (0, 1)}


def beacon(context, reward=None):
    """Ranges from a path that is straight at first, so that a mirror image leads until it bends."""
    east = numpyro.sample("east", dist.Normal(0, 5))
    north = numpyro.sample("north", dist.Normal(4, 2))
    offset = 0.05 * jnp.maximum(context["x"] - 2, 0) ** 2
    mean = jnp.hypot(context["x"] - east, offset - north)
    numpyro.sample("reward", dist.Normal(mean, 0.2), obs=reward)


def beacon_range(x, east, north):
    return np.hypot(x - east, 0.05 * np.maximum(x - 2, 0) ** 2 - north)


def beacon_data(rng):
    x = np.linspace(-6, 6, 60)
    return np.zeros(60, int), x, rng.normal(beacon_range(x, 1, -5), 0.2)


def beacon_truth(arm, x, y, fine=1):
    def log_joint(east, north):
        errors = sum(
            (one - beacon_range(at, east, north)) ** 2 for at, one in zip(x, y, strict=True)
        )
        return stats.norm.logpdf(east, 0, 5) + stats.norm.logpdf(north, 4, 2) - errors / 0.08

    return on_grid(log_joint, east=cells(0, 2, 200 * fine), north=cells(-6, 6, 1500 * fine))


LEVELS = np.arange(10.0)


def dose_arms(arm, reward=None):
    """The arms are doses, and the true response rises and falls again."""
    middle = numpyro.sample("middle", dist.Normal(4.5, 3))
    base = numpyro.sample("base", dist.Normal(0, 2))
    rise = numpyro.sample("rise", dist.Normal(0, 2))
    mean = base + rise * jax.nn.sigmoid(4 * (jnp.asarray(LEVELS)[arm] - middle))
    numpyro.sample("reward", dist.Normal(mean, 0.5), obs=reward)


def dose_arms_data(rng):
    arm = np.arange(100) % 10
    return arm, None, rng.normal(2.0 * ((arm > 2) & (arm < 7)), 0.5)


def dose_arms_truth(arm, x, y, fine=1):
    def log_joint(middle):
        shape = special.expit(4 * (LEVELS[arm] - middle[:, None]))
        design = np.stack([np.ones_like(shape), shape], 1)
        precision = design @ design.transpose(0, 2, 1) / 0.25 + np.eye(2) / 4
        pull = design @ y / 0.25
        square = (pull * np.linalg.solve(precision, pull[..., None])[..., 0]).sum(-1)
        return stats.norm.logpdf(middle, 4.5, 3) + (square - np.linalg.slogdet(precision)[1]) / 2

    return on_grid(log_joint, middle=cells(-10, 20, 6000 * fine))


def far_peak(context, reward=None):
    """A vague prior that has no variance."""
    peak = numpyro.sample("peak", dist.Cauchy(0, 100))
    mean = 2 * jnp.exp(-((context["x"] - peak) ** 2) / 18)
    numpyro.sample("reward", dist.Normal(mean, 0.5), obs=reward)


def far_peak_data(rng):
    x = rng.uniform(0, 100, 60)
    mean = 1.5 * np.exp(-((x - 8) ** 2) / 18) + 2.5 * np.exp(-((x - 80) ** 2) / 50)
    return np.zeros(60, int), x, rng.normal(mean, 0.5)


def far_peak_truth(arm, x, y, fine=1):
    def log_joint(peak):
        errors = ((y - 2 * np.exp(-((x - peak[:, None]) ** 2) / 18)) ** 2).sum(1)
        return stats.cauchy.logpdf(peak, 0, 100) - errors / 0.5

    return on_grid(log_joint, peak=cells(-50, 150, 20_000 * fine))


def curve(mean_at, sd, low, high):
    return regression(lambda arm, x: mean_at(x), sd, low, high)


CASES = {
    "segments": Case(segments, 1, segments_data, segments_truth),
    "threshold": Case(
        threshold, 1, curve(lambda x: 2.0 * (abs(x - 5) < 2), 0.7, 0, 10), threshold_truth
    ),
    "switch day": Case(switch_day, 1, switch_day_data, switch_day_truth),
    "cauchy": Case(cauchy, 1, cauchy_data, cauchy_truth),
    "decays": Case(
        decays, 1, curve(lambda x: 2 * np.exp(-2 * x) + np.exp(-0.2 * x), 0.1, 0, 6), decays_truth
    ),
    "dose": Case(dose, 1, curve(lambda x: 20 * x / (x + 15), 0.1, 0.05, 3), dose_truth),
    "bump": Case(
        bump, 1, curve(lambda x: 3 * np.exp(-((x - 27) ** 2) / 0.3), 0.5, 20, 30), bump_truth
    ),
    "best hours": Case(best_hours, 4, best_hours_data, best_hours_truth),
    "smooth": Case(
        smooth,
        1,
        curve(lambda x: np.sin(np.pi * x / 12) + 0.45 * np.sin(4.2 * x), 0.3, 0, 12),
        smooth_truth,
    ),
    "waits": Case(waits, 6, equal_arms(lambda rng, n: rng.gamma(4, 0.5, n)), waits_truth),
    "clicks": Case(clicks, 6, equal_arms(lambda rng, n: rng.binomial(50, 0.3, n)), clicks_truth),
    "spend": Case(spend, 6, equal_arms(lambda rng, n: rng.lognormal(1, 0.5, n)), spend_truth),
    "trade": Case(trade, 30, lambda rng: (np.arange(30), None, rng.normal(0, 2, 30)), trade_truth),
    "heading": Case(heading, 1, curve(lambda x: -np.cos(3 * x), 0.4, -3, 3), heading_truth),
    "network": Case(
        network,
        1,
        curve(lambda x: np.tanh(2 * x + 2) - np.tanh(1.5 * x - 1), 0.4, -3, 3),
        network_truth,
    ),
    "beacon": Case(beacon, 1, beacon_data, beacon_truth),
    "dose arms": Case(dose_arms, 10, dose_arms_data, dose_arms_truth),
    "far peak": Case(far_peak, 1, far_peak_data, far_peak_truth),
}
