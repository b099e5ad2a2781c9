"""Whenever a model is called exact, its claimed posterior is NumPyro's own joint density."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from numpyro.distributions import transforms as tf
from numpyro.infer.util import log_density
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.inference.conjugate import counts, regression
from ppl_bandits.modeling.reading.program import unpack

ARMS, ROWS = 3, 12
LOWER = np.array([[1.0, 0, 0], [0.5, 0.8, 0], [-0.3, 0.2, 1.5]])


def through(base, *transforms):
    return dist.TransformedDistribution(base, list(transforms))


def divided_by_a_latent(reward=None):
    w = numpyro.sample("w", dist.Normal(2.0, 0.3))
    numpyro.sample("reward", through(dist.Normal(), tf.AffineTransform(0.0, w).inv), obs=reward)


def test_a_latent_in_a_jacobian_is_learnt():
    reward, grid = np.random.default_rng(0).normal(0, 0.5, 200), np.linspace(1, 3, 2001)
    log_posterior = stats.norm(2, 0.3).logpdf(grid)
    log_posterior += stats.norm.logpdf(reward[:, None], 0, 1 / grid).sum(0)
    expected = np.average(grid, weights=np.exp(log_posterior - log_posterior.max()))
    assert "Jacobian of 'reward'" in str(pb.explain(divided_by_a_latent, reward=reward))
    mean, _ = pb.fit(divided_by_a_latent, pb.NUTS(), reward=reward).moments()
    # The posterior sd is 0.1, and a healthy fit has over 400 effective draws.
    assert mean["w"] == pytest.approx(expected, abs=4 * 0.1 / 400**0.5)


class Tilted(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + jnp.sin(value - self.loc)


class TiltedShift(tf.AffineTransform):
    def log_abs_det_jacobian(self, x, y, intermediates=None):
        return jnp.sin(x)


class TiltedBeta(dist.Beta):
    def log_prob(self, value):
        return super().log_prob(value) + value


# Each part of a model has forms that keep it conjugate, and then near misses.
GAUSSIAN = {
    "prior": (
        {
            "normal": lambda m, s: dist.Normal(m, 2 * s).expand([ARMS]),
            "correlated": lambda m, s: dist.MultivariateNormal(m, scale_tril=s * LOWER),
            "walk": lambda m, s: dist.GaussianRandomWalk(s, ARMS),
            "low rank": lambda m, s: dist.LowRankMultivariateNormal(
                m * jnp.ones(ARMS), LOWER[:, :1], s * jnp.ones(ARMS)
            ),
            "shrunk": lambda m, s: through(
                dist.Normal(m, s).expand([ARMS]), tf.AffineTransform(1.0, 3.0).inv
            ),
            "mixed": lambda m, s: through(
                dist.Normal(m, s).expand([ARMS]), tf.LowerCholeskyAffine(jnp.ones(ARMS), LOWER)
            ),
            "reshaped": lambda m, s: through(
                dist.Normal(m, s).expand([ARMS, 1]), tf.ReshapeTransform((ARMS,), (ARMS, 1))
            ),
        },
        {
            "subclass": lambda m, s: Tilted(m, s).expand([ARMS]),
            "own jacobian": lambda m, s: through(dist.Normal().expand([ARMS]), TiltedShift(m, s)),
            "latent jacobian": lambda m, s: through(
                dist.Normal().expand([ARMS]), tf.AffineTransform(0.0, m + 3).inv
            ),
            "masked": lambda m, s: dist.Normal(m, s).expand([ARMS]).mask(np.arange(ARMS) > 0),
            "bent mean": lambda m, s: dist.Normal(jnp.tanh(m), s).expand([ARMS]),
        },
    ),
    "mean": (
        {
            "own": lambda w, arm, x: w[arm],
            "slope": lambda w, arm, x: 1 - w[arm] * x[:, 0] / 2,
            "shared": lambda w, arm, x: jnp.sin(x) @ w,
            "summed": lambda w, arm, x: jnp.cumsum(w)[arm],
            "switched": lambda w, arm, x: jnp.where(x[:, 0] > 1, w[arm], -w[0]),
        },
        {
            "product": lambda w, arm, x: w[arm] * w[0],
            "clipped": lambda w, arm, x: jnp.maximum(w[arm], 0),
            "sorted": lambda w, arm, x: jnp.sort(w)[arm],
        },
    ),
    "likelihood": (
        {
            "normal": lambda m, s, x: dist.Normal(m, s / 2),
            "uneven": lambda m, s, x: dist.Normal(m, s * x),
            "lognormal": lambda m, s, x: dist.LogNormal(m, s),
            "shifted": lambda m, s, x: through(dist.Normal(0, s), tf.AffineTransform(m, x)),
            "power": lambda m, s, x: through(
                dist.Normal(m, s), tf.ExpTransform(), tf.PowerTransform(2.0)
            ),
        },
        {
            "latent jacobian": lambda m, s, x: through(
                dist.Normal(0, s), tf.AffineTransform(0.0, m + 9).inv
            ),
            "latent jacobian under exp": lambda m, s, x: through(
                dist.Normal(0, s), tf.AffineTransform(0.0, m + 9).inv, tf.ExpTransform()
            ),
            "own jacobian": lambda m, s, x: through(dist.Normal(0, s), TiltedShift(m, 1.0)),
            "subclass": lambda m, s, x: Tilted(m, s),
            "folded": lambda m, s, x: dist.FoldedDistribution(dist.Normal(m, s)),
            "truncated": lambda m, s, x: dist.TruncatedNormal(m, s, low=0.0),
            "latent scale": lambda m, s, x: dist.Normal(0.0, s * (m + 9)),
        },
    ),
    "centre": (
        {"fixed": lambda: 0.5, "learnt": lambda: numpyro.sample("centre", dist.Normal())},
        {"heavy": lambda: numpyro.sample("centre", dist.Laplace())},
    ),
}
UNKNOWN_NOISE = {
    "prior": ({k: GAUSSIAN["prior"][0][k] for k in ("normal", "correlated")}, GAUSSIAN["prior"][1]),
    "mean": GAUSSIAN["mean"],
    "likelihood": (
        {k: GAUSSIAN["likelihood"][0][k] for k in ("normal", "uneven", "lognormal")},
        {
            "latent jacobian": GAUSSIAN["likelihood"][1]["latent jacobian"],
            "noise in a jacobian": lambda m, s, x: through(
                dist.Normal(m, s), tf.AffineTransform(0.0, s).inv
            ),
            "noise in the mean": lambda m, s, x: dist.Normal(m + s, s),
            "noise with a floor": lambda m, s, x: dist.Normal(m, s + 0.1),
        },
    ),
    "noise": (
        {
            "variance": lambda: jnp.sqrt(numpyro.sample("noise", dist.InverseGamma(3.0, 2.0))),
            "precision": lambda: numpyro.sample("noise", dist.Gamma(3.0, 2.0)) ** -0.5,
        },
        {
            "sd": lambda: numpyro.sample("noise", dist.InverseGamma(3.0, 2.0)),
            "gamma variance": lambda: jnp.sqrt(numpyro.sample("noise", dist.Gamma(3.0, 2.0))),
        },
    ),
}
COUNTS = {
    "pair": (
        {
            "bernoulli": lambda: (dist.Beta(2.0, 3.0), dist.Bernoulli),
            "binomial": lambda: (dist.Beta(0.5, jnp.arange(1.0, 4)), lambda p: dist.Binomial(4, p)),
            "poisson": lambda: (dist.Gamma(2.0, 3.0), dist.Poisson),
            "exponential": lambda: (dist.Gamma(2.0, 3.0), dist.Exponential),
            "categorical": lambda: (dist.Dirichlet(jnp.arange(1.0, 4)), dist.Categorical),
        },
        {
            "subclass": lambda: (TiltedBeta(2.0, 3.0), dist.Bernoulli),
            "beta rate": lambda: (dist.Beta(2.0, 3.0), dist.Poisson),
            "inverse": lambda: (dist.InverseGamma(2.0, 3.0), dist.Poisson),
            "reversed": lambda: (
                dist.Dirichlet(jnp.arange(1.0, 4)),
                lambda p: dist.Categorical(jnp.sort(p)),
            ),
        },
    ),
    "pick": (
        {
            "own": lambda w, arm, x: w[arm],
            "mirrored": lambda w, arm, x: w[::-1][arm],
            "by context": lambda w, arm, x: w[jnp.where(x[:, 0] > 1, arm, 0)],
        },
        {
            "averaged": lambda w, arm, x: (w[arm] + w[0]) / 2,
            "largest": lambda w, arm, x: w[jnp.argsort(w.reshape(ARMS, -1)[:, 0])[arm]],
        },
    ),
}


def generated(parts, seed):
    """Yield each form of each part in turn, among random conjugate forms of the other parts."""
    rng = np.random.default_rng(seed)
    for part, kinds in parts.items():
        for near_miss, forms in enumerate(kinds):
            for name, form in forms.items():
                names = {other: str(rng.choice(list(parts[other][0]))) for other in parts}
                chosen = {other: parts[other][0][names[other]] for other in parts} | {part: form}
                if part == "prior" and near_miss and "centre" in parts:
                    names["centre"], chosen["centre"] = "learnt", parts["centre"][0]["learnt"]
                yield pytest.param(chosen, near_miss, id=", ".join((names | {part: name}).values()))


def assemble(prior=None, mean=None, likelihood=None, centre=None, noise=None, pair=None, pick=None):
    def gaussian(arm, context, num_arms, reward=None):
        sd = noise() if noise else 0.8
        w = numpyro.sample("w", prior(centre() if centre else 0.5, sd))
        numpyro.sample("reward", likelihood(mean(w, arm, context), sd, context[:, 1]), obs=reward)

    def counting(arm, context, num_arms, reward=None):
        own, family = pair()
        w = numpyro.sample("w", own.expand([num_arms]))
        numpyro.sample("reward", family(pick(w, arm, context)), obs=reward)

    return counting if pair else gaussian


def claimed_log_density(fitted, latents):
    """Evaluate, with SciPy, the distribution that an exact method's state stands for."""
    model, state = fitted.model, fitted.state
    if isinstance(fitted.inference, counts.ExactCounts):
        a, b = (unpack(np.array(x), model.shapes)["w"] for x in counts.parameters(model, state))
        return {
            dist.Beta: lambda w: stats.beta(a, b).logpdf(w).sum(),
            dist.Gamma: lambda w: stats.gamma(a, scale=1 / b).logpdf(w).sum(),
            dist.Dirichlet: lambda w: sum(map(stats.dirichlet.logpdf, w, a)),
        }[model.forms["w"].family](latents["w"])
    mean, root = map(np.array, state.gaussian.dense())
    weights = np.concatenate([latents[name].ravel() for name in state.gaussian.blocks.shapes])
    variance, total = 1.0, 0.0
    if "noise" in latents:
        shape, rate = (float(x[0]) for x in regression.noise_posterior(model, state))
        if model.forms["noise"].family is dist.Gamma:
            variance, noise = 1 / latents["noise"], stats.gamma(shape, scale=1 / rate)
        else:
            variance, noise = latents["noise"], stats.invgamma(shape, scale=rate)
        total = noise.logpdf(latents["noise"])
    return total + stats.multivariate_normal(mean, variance * root @ root.T).logpdf(weights)


@pytest.mark.parametrize(
    ("parts", "near_miss"),
    [*generated(GAUSSIAN, 0), *generated(UNKNOWN_NOISE, 1), *generated(COUNTS, 2)],
)
def test_an_exact_posterior_is_numpyros_joint_density(parts, near_miss):
    rng, model = np.random.default_rng(0), assemble(**parts)
    data = {
        "arm": rng.integers(0, ARMS, ROWS),
        "context": rng.uniform(0.5, 1.5, (ROWS, ARMS)),
        "reward": rng.integers(0, 2, ROWS) if "pair" in parts else rng.uniform(0.2, 3, ROWS),
        "num_arms": ARMS,
    }
    if "pair" in parts and parts["pair"] is COUNTS["pair"][0]["exponential"]:
        data["reward"] = rng.exponential(size=ROWS)
    # The reward is left out, which spares the compilation of its checks.
    if near_miss and not pb.explain(model, context=data["context"], num_arms=ARMS).exact:
        return
    fitted = pb.fit(model, pb.Conjugate(), **data)._fitted  # so every conjugate form must be exact
    with jax.enable_x64(True):

        def point(z):
            latents = fitted.model.constrain(z)
            return latents, log_density(
                model, (), jax.tree.map(jnp.asarray, data) | sizes, latents
            )[0]

        sizes = {"num_arms": ARMS}
        points, joint = jax.device_get(
            jax.jit(jax.vmap(point))(rng.normal(size=(8, fitted.model.dim)))
        )
        claimed = [
            claimed_log_density(fitted, {name: x[i] for name, x in points.items()})
            for i in range(8)
        ]
    assert np.ptp(joint) > 1
    assert np.ptp(joint - claimed) < 1e-8


def test_a_support_that_moves_with_a_latent_is_not_gaussian():
    def model(reward=None):
        w = numpyro.sample("w", dist.Normal())
        shift = tf.AffineTransform(w, 1.0, domain=constraints.positive)
        numpyro.sample("reward", through(dist.Normal(), shift), obs=reward)

    assert "support of 'reward' depends" in str(pb.explain(model))


def test_a_prior_with_a_latent_in_its_jacobian_makes_no_glm():
    def model(arm, num_arms, reward=None):
        w = numpyro.sample("w", through(dist.Normal().expand([num_arms]), TiltedShift(0.0, 1.0)))
        numpyro.sample("reward", dist.Bernoulli(logits=w[arm]), obs=reward)

    assert "Auto uses NUTS" in str(pb.explain(model, num_arms=2))


def test_a_negative_multiple_of_the_unknown_noise_is_refused():
    def model(context, reward=None):
        sd = jnp.sqrt(numpyro.sample("variance", dist.InverseGamma(3.0, 2.0)))
        w = numpyro.sample("w", dist.Normal(0.0, sd))
        numpyro.sample("reward", dist.Normal(w, sd * context), obs=reward)

    with pytest.raises(ValueError, match="in row 1 is not positive"):
        pb.fit(model, context=[1.0, -1.0], reward=[0.0, 1.0])
