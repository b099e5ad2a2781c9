"""Priors that share strength: kernels, hierarchies and sparsity."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from sklearn.gaussian_process.kernels import RBF

import ppl_bandits as pb
from examples.papers import duels
from examples.papers.duels import Duel


def kernel() -> Duel:
    """Play 50 arms along a smooth function."""
    matrix = RBF(0.15)(np.linspace(0, 1, 50)[:, None])
    smooth = functools.partial(pb.models.gaussian_process, kernel=matrix, noise=0.5)
    apart = functools.partial(pb.models.gaussian, noise=0.5)
    policies = {"kernel": pb.Thompson(smooth), "independent arms": pb.Thompson(apart)}
    return Duel(pb.envs.FromModel(smooth, 50), policies, 1000)


def basis() -> Duel:
    """Play 3 arms, each a smooth function of a continuous context."""
    smooth = functools.partial(pb.models.hilbert_gp_per_arm, noise=0.5, length=0.4)
    learnt = functools.partial(smooth, length=dist.LogNormal(-0.5, 0.5))
    policies = {
        "true length": pb.Thompson(smooth),
        "learnt length": pb.Thompson(learnt, pb.NUTS()),
        "no context": pb.Thompson(pb.models.gaussian),
    }
    return Duel(pb.envs.FromModel(smooth, 3, context=dist.Uniform(-1, 1)), policies, 400, 20, 20)


def hierarchy() -> Duel:
    """Play 100 arms whose rates are all near 12%."""
    model = pb.models.hierarchical_bernoulli
    policies = {"hierarchy": pb.Thompson(model), "no pooling": pb.Thompson(pb.models.bernoulli)}
    return Duel(
        pb.envs.FromModel(model, 100, {"mean": -2.0, "spread": 0.5}), policies, 3000, 200, 100
    )


def contextual_hierarchy() -> Duel:
    """Play 30 arms whose logistic weights are all near the same three."""
    model = pb.models.hierarchical_logistic
    env = pb.envs.FromModel(model, 30, {"spread": [0.3] * 3}, dist.Normal().expand([3]))
    apart = functools.partial(pb.models.logistic_per_arm, prior_sd=(1 + 0.3**2) ** 0.5)
    policies = {"hierarchy": pb.Thompson(model), "no pooling": pb.Thompson(apart)}
    return Duel(env, policies, 1000, 20, 50)


def signs(key: Array) -> Array:
    """Draw 20 arms with 100 features of plus or minus 1."""
    return jax.random.rademacher(key, (20, 100), float)


def sparse() -> Duel:
    """Play in 100 dimensions, of which 5 matter. The dense prior has the true mean square."""
    truth = {"weights": jnp.zeros(100).at[::20].set(0.5)}
    dense = functools.partial(pb.models.linear, prior_sd=0.5 * 0.05**0.5)
    policies = {
        "horseshoe": pb.Thompson(pb.models.horseshoe, pb.NUTS()),
        "dense prior": pb.Thompson(dense),
        "conversion, ridge": pb.Thompson(dense, predictor=pb.predictors.Ridge(80)),
        "conversion, lasso": pb.Thompson(dense, predictor=pb.predictors.Lasso(noise=1)),
    }
    return Duel(pb.envs.FromModel(dense, 20, truth, features=signs), policies, 400, 20, 20)


SETTINGS = {
    "kernel": kernel,
    "basis": basis,
    "hierarchy": hierarchy,
    "contextual-hierarchy": contextual_hierarchy,
    "sparse": sparse,
}


def main(arguments: list[str] | None = None) -> dict[str, pb.Result]:
    """Print and plot each setting's regret."""
    return duels.play("agrawal_priors", __doc__, SETTINGS, arguments)


if __name__ == "__main__":
    main()
