"""Proofs that a model's posterior has a closed form."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from ppl_bandits.modeling.blocks import Blocks, arm_blocks, for_each_arm, single_block
from ppl_bandits.modeling.labels import label_graph
from ppl_bandits.modeling.model import Model
from ppl_bandits.rounds import Rows

# Likelihood: the argument that must be a latent, that latent's prior, and the pair's name.
PAIRS: dict[type, tuple[str, type, str]] = {
    dist.BernoulliProbs: ("probs", dist.Beta, "Beta-Bernoulli"),
    dist.BinomialProbs: ("probs", dist.Beta, "Beta-Binomial"),
    dist.Poisson: ("rate", dist.Gamma, "Gamma-Poisson"),
    dist.Exponential: ("rate", dist.Gamma, "Gamma-Exponential"),
    dist.CategoricalProbs: ("probs", dist.Dirichlet, "Dirichlet-Categorical"),
}
# Prior of a noise latent: the power of it that is a standard deviation.
NOISE_POWERS: dict[type, float] = {dist.InverseGamma: 0.5, dist.Gamma: -0.5}


class NoProofError(Exception):
    """Says what stood in the way of a proof."""


class Counts(NamedTuple):
    """Every observed site takes one element of a Beta, Gamma or Dirichlet latent."""

    family: str


class Regression(NamedTuple):
    """Gaussian weights and Gaussian rewards, whose variances may share an unknown factor."""

    family: str
    blocks: Blocks
    noise: str | None = None
    """The latent of that factor. It has one element, or one for each block in order."""


def prove_conjugate(model: Model) -> Counts | Regression:
    """Return the model's conjugate family, or raise `NoProofError`."""
    for name, form in model.forms.items():
        if form.altered:
            raise NoProofError(f"the site {name!r} has {form.altered}, which changes the density")
        if name not in model.shapes and name not in model.observed:
            raise NoProofError(f"the site {name!r} observes data that is not among the rows")
    for name in model.observed:
        if model.labels[model.outputs.sites[name].value].sites:
            raise NoProofError(f"the value observed at {name!r} depends on a latent")
    if all(model.outputs.sites[name].residual is not None for name in model.observed):
        return _prove_regression(model)
    return _prove_counts(model)


def family_name(model: Model, site: str) -> str:
    """Name a site's distribution as a user wrote it."""
    return model.forms[site].family.__name__.removesuffix("Probs")


def fixed_prior(model: Model, name: str) -> bool:
    """Tell whether a latent's prior depends on no other latent."""
    return bool(model.labels[model.outputs.sites[name].log_prob].sites <= {name})


def gaussian_obstacle(model: Model, sites: list[str]) -> str:
    """Say why `sites` are not jointly Gaussian given the other latents; empty if they are."""
    weights = {name: model.inputs.latents[name] for name in sites if name in model.shapes}
    labels = label_graph(model.graph, weights)
    for name in sites:
        site = model.outputs.sites[name]
        residual = site.residual
        if residual is None or (name in weights and not model.forms[name].real):
            return f"{name!r} needs a Gaussian prior but has {family_name(model, name)}"
        if not labels[residual].affine:
            spread = {
                latent
                for param, variable in site.params.items()
                for latent in labels[variable].sites
                if param != "loc"
            }
            if spread:
                return f"the scale of {name!r} depends on the latent {min(spread)!r}"
            return (
                f"the mean of {name!r} is not linear in the latents: they pass through "
                f"{labels[residual].cause!r}"
            )
        if stretching := {latent for term in site.log_det for latent in labels[term].sites}:
            return f"the Jacobian of {name!r}'s transform depends on the latent {min(stretching)!r}"
        if name not in weights and (bounding := labels[site.supported].sites):
            return f"the support of {name!r} depends on the latent {min(bounding)!r}"
    return ""


def touched_by_rows(model: Model) -> list[int]:
    """Return the variables that scoring or observing a row computes."""
    value = [] if model.unscorable else [model.outputs.value]
    sites = [model.outputs.sites[name] for name in model.observed]
    return [v for site in sites for v in (site.log_prob, site.residual) if v is not None] + value


def _prove_counts(model: Model) -> Counts:
    families = []
    for name in model.observed:
        if model.forms[name].family not in PAIRS:
            raise NoProofError(
                f"no conjugate prior is known here for {name!r} ~ {family_name(model, name)}"
            )
        argument, prior, family = PAIRS[model.forms[name].family]
        labels = {key: model.labels[v] for key, v in model.outputs.sites[name].params.items()}
        label = labels.pop(argument)
        if not label.copy or (prior is dist.Dirichlet and not label.whole):
            how = f"it passes through {label.cause!r}" if label.cause else "it is not"
            raise NoProofError(f"the {argument} of {name!r} must be a latent itself, but {how}")
        if any(other.sites for other in labels.values()):
            raise NoProofError(f"only the {argument} of {name!r} may depend on a latent")
        for latent in sorted(label.sites):
            if model.forms[latent].family is not prior:
                raise NoProofError(
                    f"{latent!r} needs a {prior.__name__} prior but has "
                    + family_name(model, latent)
                )
        families.append(family)
    for name in model.shapes:
        if not fixed_prior(model, name):
            raise NoProofError(f"the prior of {name!r} depends on another latent")
        if model.forms[name].family not in (dist.Beta, dist.Gamma, dist.Dirichlet):
            raise NoProofError(f"{name!r} has a {family_name(model, name)} prior and no reward")
    return Counts(" and ".join(dict.fromkeys(families)))


def _prove_regression(model: Model) -> Regression:
    noise = next((n for n in model.shapes if model.forms[n].family in NOISE_POWERS), None)
    weights = [name for name in model.shapes if name != noise]
    for name in weights:
        if not model.forms[name].real and _sets_a_scale(model, name):
            raise NoProofError(
                f"the unknown scale {name!r} has a {family_name(model, name)} prior; the only "
                "conjugate one is an InverseGamma variance that scales the weights' prior too"
            )
    if not weights:
        raise NoProofError("no latent has a Gaussian prior")
    if obstacle := gaussian_obstacle(model, weights + model.observed):
        raise NoProofError(obstacle)
    apart = all(
        model.labels[model.outputs.sites[name].log_prob].sites <= {name, noise} for name in weights
    )
    blocks = arm_blocks(model, touched_by_rows(model), weights) if apart else None
    blocks = blocks or single_block(model, {name: model.shapes[name] for name in weights})
    if noise is None:
        return Regression("linear-Gaussian", blocks)
    _prove_noise(model, noise, blocks)
    return Regression("normal-inverse-gamma", blocks, noise)


def _sets_a_scale(model: Model, latent: str) -> bool:
    return any(
        latent in model.labels[variable].sites
        for site in model.outputs.sites.values()
        for param, variable in site.params.items()
        if param.startswith("scale")
    )


def _prove_noise(model: Model, noise: str, blocks: Blocks) -> None:
    """Prove that `noise` multiplies the variance of every weight and reward of its block."""
    if not fixed_prior(model, noise):
        raise NoProofError(f"the prior of {noise!r} depends on another latent")
    power, scales = NOISE_POWERS[model.forms[noise].family], {}
    for name in [*blocks.shapes, *model.observed]:
        params = model.outputs.sites[name].params
        plain = model.forms[name].family in (dist.Normal, dist.LogNormal, dist.MultivariateNormal)
        if not plain or noise in model.labels[params["loc"]].sites:
            raise NoProofError(f"{noise!r} may only set the scale of a Normal, unlike in {name!r}")
        scales[name] = params.get("scale", params.get("scale_tril", -1))
        label = model.labels[scales[name]]
        if label.sites != {noise} or label.power != power:
            form = f"sqrt({noise})" if power > 0 else f"1 / sqrt({noise})"
            several = math.prod(model.shapes[noise]) > 1 and "scale" not in params
            hint = ", in a Normal and not a MultivariateNormal" if several else ""
            raise NoProofError(f"the scale of {name!r} must be a constant times {form}{hint}")
    if math.prod(model.shapes[noise]) > 1 and not _one_for_each_arm(model, noise, blocks, scales):
        raise NoProofError(f"{noise!r} must have one element, or one for each arm's own weights")


def _one_for_each_arm(model: Model, noise: str, blocks: Blocks, scales: dict[str, int]) -> bool:
    shape, row = model.shapes[noise], model.inputs.row
    if math.prod(shape) != blocks.count or any(model.forms[name].event_dim for name in scales):
        return False
    # Each scale is proved to be a constant times a power of one element. With element k set
    # to k + 1, its ratio to the scale at all ones therefore names that element.
    numbered = jnp.arange(1.0, blocks.count + 1).reshape(shape)
    if model.graph.depends(list(scales.values()), (row.context, row.features, model.inputs.reward)):
        return False

    def owners(row: Rows, names: list[str]) -> Array:
        wanted = [scales[name] for name in names]
        above = model.on_row(wanted, model.given({noise: numbered}), row)
        below = model.on_row(wanted, model.given({noise: jnp.ones(shape)}), row)
        ratio = jnp.concatenate([(a / b).ravel() for a, b in zip(above, below, strict=True)])
        return jnp.rint(ratio ** (1 / NOISE_POWERS[model.forms[noise].family])) - 1

    of_weights = blocks.split(owners(Rows(None), list(blocks.shapes)))
    of_rewards = for_each_arm(model, lambda row: owners(row, model.observed))
    arms = np.arange(blocks.count)[:, None]
    return bool((of_weights == arms).all() and (of_rewards == arms).all())
