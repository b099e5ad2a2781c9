"""For models composed at random, the density of whatever plan is proved is NumPyro's own."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import conditional_log_density
from numpyro.infer.util import log_density
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.fitting.data import read_data
from ppl_bandits.fitting.fit import plan_for
from ppl_bandits.inference.conjugate import counts
from ppl_bandits.inference.conjugate.method import Conjugate
from ppl_bandits.inference.lazy.collapsed import Collapsed
from ppl_bandits.inference.lazy.evidence import Evidence
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.modeling.reading.program import unpack
from ppl_bandits.numerics.batching import take

ARMS, ROWS, POINTS = 3, 40, 5

# A model is written as Python. In a rule, each word in braces is replaced by one of its own rules.
# x and y have both signs and zeros, p is positive, and g is 0 or 1.
GRAMMAR = {
    "input": ["x", "x", "x", "y", "p", "g", "abs(x)", "(x * y)", "(x > 0)"],
    "weight": ["real('{name}')", "real('{name}', 3)[arm]", "real('{name}', 3, 2)[arm, g]"],
    "name": list("abc"),
    "size": ["positive('{scale}')", "positive('{scale}', 3)[arm]", "exp({weight} / 3)", "0.7"],
    "scale": list("st"),
    "loss": ["negative('n')", "negative('n', 3)[arm]", "log({beta})", "(tanh({weight}) - 2)"],
    "test": ["x > 0", "y <= 0", "g == 1", "arm == 1", "x * y > 0", "{weight} > 0"],
    "simple": ["{weight} * {input}"] * 4 + ["{weight}", "{input}", "{input} * {weight} / p"],
    "term": [
        *["{simple}"] * 8,
        "abs({simple})",
        "abs({term})",
        "sqrt(abs({simple}))",
        "sqrt(({simple}) ** 2 * {size})",
        "({simple}) ** 2",
        "({simple}) ** 3",
        "abs({simple}) ** 1.5",
        "({term}) * ({simple})",
        "-({term})",
        "({term}) / ({size} * p)",
        "{size} * ({term} - {term})",
        "where({test}, {term}, {term})",
        "where(x > 0, {weight} * log(x), {simple})",
        "where(arm == 0, {weight} * log(x + 5 * (arm == 0)), {simple})",
        "maximum({simple}, {simple})",
        "sign({simple}) * {weight}",
        "{weight} * clip(x, 0, 2.5)",
        "exp(({simple}) / 9)",
        "(stack([x, y], -1) * real('v', 3, 2)[arm]).sum(-1)",
        "abs(stack([x, y], -1) * real('u', 2)) @ real('w', 2)",
        "stack([x, abs(x), x], -1)[:, ::-1] @ real('z', 3)",
        "(one_hot(arm, 3) * {input}[:, None]) @ real('z', 3)",
        "cumsum(real('z', 3))[arm] * {input}",
    ],
    "sum": ["{term}", "{term} + {term}", "{term} + {term}", "{term} - {term} + {simple}"],
    "amount": [
        *["{size}"] * 4,
        "{size} * p",
        "{size} / sqrt(p)",
        "sqrt({size} * p)",
        "{size} * p + {size} * p",
        "{size} * p + abs({weight} * x)",
        "abs({size} * (x - 9))",
        "({size} * (x - 9)) ** 2 / 50",
        "-({size} * (x - 9)) / 5",
        "-{size} * (x - 9)",
        "sqrt(-{size} * (x - 9))",
        "{loss} * (x - 9) / 5",
        "sqrt((x - 9) / {loss})",
        "where({test}, {size}, {size} * p)",
    ],
    "gamma": ["gamma('r', 3)[arm]", "gamma('r', 3, 2)[arm, g]", "gamma('r')"],
    "rate": [
        "{gamma}",
        "{gamma} * p",
        "-{gamma} * (x - 9)",
        "where({test}, {gamma}, {gamma} / p)",
        "{amount}",
        "exp(tanh({sum}))",
    ],
    "beta": ["beta('q', 3)[arm]", "beta('q', 3, 2)[arm, g]", "beta('q', 2)[g]"],
    "chance": ["{beta}", "{beta}", "where({test}, {beta}, {beta})", "1 - {beta}", "{beta} / 2"],
    "site": [
        *["'any', Normal({sum}, {amount})"] * 6,
        *["'any', Normal({sum}, 0.7 * p)"] * 2,
        "'size', LogNormal({sum}, {amount})",
        "'any', StudentT(4, {sum}, {amount})",
        "'count', Poisson({rate})",
        "'size', Exponential({rate})",
        "'size', Gamma({size}, {rate})",
        "'coin', Bernoulli({chance})",
        "'coin', Binomial(2 + g, {chance})",
        "'count', Geometric({chance})",
        "'coin', Bernoulli(logits={sum})",
    ],
    "weighted": [*["{site}"] * 3, "{site}, mask={test}", "{site}, scale=p"],
    "model": [*["observe({weighted})"] * 2, "observe({weighted}), observe({weighted})"],
}
PRIORS = {
    "real": [
        *[lambda positive: dist.Normal(0.3, 1.0)] * 4,
        lambda positive: dist.Normal(0.0, positive("spread")),
        lambda positive: dist.Laplace(),
    ],
    "positive": [lambda positive: dist.HalfNormal(), lambda positive: dist.LogNormal(0.0, 0.5)],
    "negative": [
        lambda positive: dist.Uniform(-2.0, -1.0),
        lambda positive: dist.TruncatedNormal(-1.0, 1.0, high=0.0),
    ],
    "gamma": [lambda positive: dist.Gamma(2.0, 1.0), lambda positive: dist.Gamma(2, positive("k"))],
    "beta": [lambda positive: dist.Beta(2.0, 1.0), lambda positive: dist.Beta(2, positive("k"))],
}


def composed(rng, word):
    class Rules(dict):
        def __missing__(self, word):
            return composed(rng, word)

    return str(rng.choice(GRAMMAR[word])).format_map(Rules())


def model_of(code, seed):
    def model(arm, context, num_arms, reward):
        drawn = {}
        observed = []

        def latent(kind):
            def draw(name, *shape):
                name += "".join(map(str, shape))
                if name not in drawn:
                    which = np.random.default_rng([seed, *name.encode()]).choice(PRIORS[kind])
                    drawn[name] = numpyro.sample(name, which(latent("positive")).expand(shape))
                return drawn[name]

            return draw

        def observe(kind, fn, mask=None, scale=None):
            observed.append(kind)
            with contextlib.nullcontext() if scale is None else numpyro.handlers.scale(scale=scale):
                masked = fn if mask is None else fn.mask(mask)
                numpyro.sample(f"site {len(observed)}", masked, obs=reward[kind])

        names = vars(dist) | vars(jnp) | context | {kind: latent(kind) for kind in PRIORS}
        numpyro.deterministic("value", jnp.zeros(len(arm)))
        latent("real")("a")  # so that there is one
        eval(code, names | {"arm": arm, "observe": observe, "one_hot": jax.nn.one_hot})

    return model


def data_for(code, rng):
    def signed():
        return np.where(rng.random(ROWS) < 0.15, 0.0, rng.uniform(-3, 3, ROWS))

    rewards = {
        "any": rng.normal(0, 2, ROWS),
        "size": rng.uniform(0.2, 3, ROWS),
        "count": rng.poisson(1.5, ROWS),
        "coin": rng.integers(0, 2, ROWS),
    }
    context = {"x": signed(), "y": signed(), "p": rng.uniform(0.5, 2, ROWS)}
    return {
        "arm": rng.integers(0, ARMS, ROWS),
        "context": context | {"g": rng.integers(0, 2, ROWS)},
        "reward": {kind: x for kind, x in rewards.items() if f"'{kind}'" in code},
        "num_arms": ARMS,
    }


def claims(part, batch, latents):
    """Return what a part's plan says of the latents, and whether it left out any row."""
    plan = plan_for(batch)
    own = {name: latents[name] for name in part.shapes}
    if structure(part).conjugate:
        method = Conjugate().prepare(part, plan)
        state = method.init(part, plan, jax.random.key(0))
        state, problems = method.update(part, state, batch, None, jax.random.key(0))
        if isinstance(method, counts.ExactCounts):
            return {"counts": counts.parameters(part, state)}, list(problems.values())
        mean, root = state.gaussian.dense()
        weights = jnp.concatenate([own[name].ravel() for name in state.gaussian.blocks.shapes])
        standard = jnp.linalg.solve(root, weights - mean)
        return {"density": -standard @ standard / 2}, list(problems.values())
    reduction = part.reduction
    evidence, problems = Evidence.empty(part, plan).added(part, batch, None)
    target = Collapsed(part, evidence)
    sampled = reduction.sampled
    z = sampled.unconstrain({name: own[name] for name in sampled.shapes})
    found = {"density": sampled.log_density(sampled.shapes, own) + target.summarised(z)}
    if evidence.history:  # whose own sum needs a gradient, which NumPyro lacks at sqrt(0)
        found["density"] += sampled.log_likelihood(z, evidence.history.rows())
    if reduction.counted:
        found["counts"] = counts.parameters(reduction.counted, evidence.counts, own)
    if reduction.gaussian:
        found["gaussian"] = target.conditional(sampled.constrain(z))
    return found, list(problems.values())


def claimed_log_density(part, found, latents):
    if part.reduction:
        return found["density"] + conditional_log_density(part.reduction, found, latents)
    if "density" in found:
        return found["density"]
    total = 0.0
    for name in part.shapes:
        a, b = (unpack(x, part.shapes)[name] for x in found["counts"])
        is_beta = part.forms[name].family is dist.Beta
        posterior = stats.beta(a, b) if is_beta else stats.gamma(a, scale=1 / b)
        total += posterior.logpdf(latents[name]).sum()
    return total


def check(code, seed):
    rng = np.random.default_rng(seed)
    function = model_of(code, seed)
    data = data_for(code, rng)
    model, batch, *_ = read_data(function, data)
    parts = model.parts or (model,)

    def point(z):
        latents = model.constrain(z)
        given = jax.tree.map(jnp.asarray, data) | {"num_arms": ARMS}
        joint = log_density(function, (), given, latents)[0]
        return latents, joint, [claims(part, batch, latents) for part in parts]

    points = jax.device_get(jax.jit(jax.vmap(point))(rng.normal(0, 0.7, (POINTS, model.dim))))
    joints = points[1]
    gaps = []
    for latents, joint, of_parts in (take(points, number) for number in range(POINTS)):
        pairs = list(zip(parts, of_parts, strict=True))
        assert not any(any(lost) for _, (_, lost) in pairs), code
        gaps.append(joint - sum(claimed_log_density(x, found, latents) for x, (found, _) in pairs))
    assert np.isfinite(joints).all(), code
    assert np.ptp(gaps) < 1e-7 * np.abs(joints).max(), code
    return model


@pytest.mark.verify(but=["0", "1"])
@pytest.mark.parametrize("seed", range(200))
def test_the_plan_of_a_random_model_has_numpyros_density(seed, float64):
    check(composed(np.random.default_rng(seed), "model"), seed)


@pytest.mark.verify(but=["absolute"])
@pytest.mark.parametrize(
    ("mean", "rank"),
    [
        pytest.param("real('a') * x + abs(real('b') * x)", 3, id="absolute"),
        ("real('a') * x + sqrt((real('b') * x) ** 2)", 3),
        ("abs(real('a') * x) + abs(real('b') * x) + real('c') * x - real('d', 3)[arm] * x", 3),
        ("real('a') * x * y + y * real('b') * x", 2),
        ("(real('a') * x) ** 2 + real('b') * x * x", 2),
        ("where(arm == 0, real('a') * log(x + 5 * (arm == 0)), real('b') * x)", 3),
    ],
)
def test_a_summary_has_a_column_for_each_term_that_can_differ(mean, rank, float64):
    model = check(f"observe('any', Normal({mean}, positive('s')))", 0)
    (part,) = (x for x in model.parts or (model,) if x.observed)
    assert part.reduction.summaries["site 1"].rank == rank


@pytest.mark.verify(but=["logarithm"])
@pytest.mark.parametrize(
    "site",
    [
        pytest.param("'count', Poisson(log(beta('q')) * (x - 9))", id="logarithm"),
        "'count', Poisson(log1p(-beta('q')) * log(p / 3))",
        "'any', Normal(real('a') * x, (tanh(real('b')) - 2) * (x - 9))",
        "'any', Normal(sqrt((x - 9) / negative('n', 3)[arm]), positive('s'))",
    ],
)
def test_two_negative_factors_make_a_rate_a_scale_or_a_root(site, float64):
    model = check(f"observe({site})", 0)
    (part,) = (x for x in model.parts or (model,) if x.observed)
    assert "site 1" in part.reduction.summaries


def test_an_exact_regression_keeps_a_row_whose_other_branch_is_undefined():
    def model(context, reward=None):
        w = numpyro.sample("w", dist.Normal())
        mean = jnp.where(context > 0, w * jnp.log(context), w * context)
        numpyro.sample("reward", dist.Normal(mean), obs=reward)

    posterior = pb.fit(model, pb.Conjugate(), context=[np.e, -2.0], reward=[1.0, -4.0])
    assert posterior.moments()[0]["w"] == pytest.approx((1 + 8) / (1 + 1 + 4))
