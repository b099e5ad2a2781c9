"""Proofs that a model's posterior has a closed form."""

import math
from typing import NamedTuple

import numpy as np

from ppl_bandits.modeling.labels import label_graph
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.blocks import Blocks, arm_blocks, single_block
from ppl_bandits.modeling.proofs.taint import keeps_arms_apart
from ppl_bandits.modeling.reading.program import unpack
from ppl_bandits.modeling.reading.sites import Altered
from ppl_bandits.tracing.graph import Node
from ppl_bandits.tracing.primitives.rules import Cast, Choice, Move, Product, Sum
from ppl_bandits.tracing.primitives.table import rule_of
from ppl_bandits.types import Integers


class Obstacle(NamedTuple):
    """Why something could not be proved, and the site to look at."""

    reason: str
    site: str | None


class NoProofError(Exception):
    """Says what stood in the way of a proof, and at which site."""

    def __init__(self, reason: str, site: str | None = None) -> None:
        super().__init__(reason)
        self.obstacle = Obstacle(reason, site)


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
    for name in model.discrete:
        raise NoProofError(f"the latent {name!r} is discrete", name)
    for name, form in model.forms.items():
        if form.altered and not (name in model.observed and plainly_weighted(model, name)):
            raise NoProofError(
                f"the site {name!r} has {form.altered}, which changes the density", name
            )
        if name not in model.shapes and name not in model.observed:
            raise NoProofError(f"the site {name!r} observes data that is not among the rows", name)
    for name in model.observed:
        if model.labels[model.outputs.sites[name].value].sites:
            raise NoProofError(f"the value observed at {name!r} depends on a latent", name)
    if all(model.outputs.sites[n].residual is not None for n in model.observed or model.shapes):
        return _prove_regression(model)
    return _prove_counts(model)


def plainly_weighted(model: Model, name: str) -> bool:
    """Tell whether any mask or scale of a site is only a weight, which no latent reaches."""
    form = model.forms[name]
    site = model.outputs.sites[name]
    if site.weight is None or form.altered == Altered.FACTOR:
        return not form.altered
    shapes = model.graph.shapes
    events = len(shapes[site.weight])
    fits = all(shapes[v][:events] == shapes[site.weight] for v in site.params.values())
    return (fits or form.event_dim > 0) and not model.labels[site.weight].sites


def fixed_prior(model: Model, name: str) -> bool:
    """Tell whether a latent's prior depends on no other latent."""
    return bool(model.labels[model.outputs.sites[name].log_prob].sites <= {name})


def prove_gaussian(model: Model, sites: list[str]) -> None:
    """Prove that `sites` are jointly Gaussian given the other latents."""
    weights = {name: model.inputs.latents[name] for name in sites if name in model.shapes}
    labels = label_graph(model.graph, weights)
    for name in sites:
        site = model.outputs.sites[name]
        reason = ""
        spreads = (labels[v].sites for param, v in site.params.items() if param != "loc")
        if site.residual is None or (name in weights and not model.forms[name].real):
            reason = f"{name!r} needs a Gaussian prior but has {model.forms[name].written}"
        elif not labels[site.residual].affine and (spread := frozenset[str]().union(*spreads)):
            reason = f"the scale of {name!r} depends on the latent {min(spread)!r}"
        elif not labels[site.residual].affine:
            reason = (
                f"the mean of {name!r} is not linear in the latents: they pass through "
                f"{labels[site.residual].cause!r}"
            )
        elif stretching := {latent for term in site.log_det for latent in labels[term].sites}:
            reason = (
                f"the Jacobian of {name!r}'s transform depends on the latent {min(stretching)!r}"
            )
        elif name not in weights and (bounding := labels[site.supported].sites):
            reason = f"the support of {name!r} depends on the latent {min(bounding)!r}"
        if reason:
            raise NoProofError(reason, name)


def touched_by_rows(model: Model) -> list[int]:
    """Return the variables that scoring or observing a row computes."""
    value = [] if model.unscorable else [model.outputs.value]
    sites = [model.outputs.sites[name] for name in model.observed]
    return [v for site in sites for v in (site.log_prob, site.residual) if v is not None] + value


def may_hide_nan(model: Model) -> bool:
    """Tell whether a branch that is not taken can be NaN, as in `where(x > 0, w * log(x), 0)`.

    Such a branch spoils derivatives in reverse mode, but not in forward mode.
    """
    graph = model.graph
    nodes = graph.needed([model.outputs.sites[name].residual for name in model.observed])[0]
    branches = [
        rule.operands(node.inputs)
        for node in nodes
        if isinstance(rule := rule_of(node), Choice) and model.labels[node.outputs[0]].sites
    ]

    def is_defined(node: Node) -> bool:
        rule = rule_of(node)
        multiplies = isinstance(rule, Product) and rule.divisor is None
        whole = graph.dtypes[node.outputs[0]] != np.float64
        return whole or multiplies or isinstance(rule, Move | Sum | Cast)

    return not all(map(is_defined, graph.needed(branches)[0]))


def prove_pair(model: Model, name: str) -> str:
    """Prove that an observed site only adds counts to the latents it reads; name the pair."""
    pair = model.forms[name].facts.counted
    if pair is None:
        raise NoProofError(
            f"no conjugate prior is known here for {name!r} ~ "
            + model.forms[name].family.__name__.removesuffix("Probs"),
            name,
        )
    argument = pair.argument
    prior = pair.prior
    site = model.outputs.sites[name]
    if argument not in site.params:
        raise NoProofError(f"the site {name!r} has {model.forms[name].altered}", name)
    labels = {key: model.labels[v] for key, v in site.params.items()}
    label = labels.pop(argument)
    if not label.is_conjugate(prior):
        how = f"it passes through {label.cause!r}" if label.cause else "it is not"
        if prior.takes_exposure and label.affine:
            how = "it is not, nor one latent times a known number"
        raise NoProofError(f"the {argument} of {name!r} must be a latent itself, but {how}", name)
    others = [*labels.values(), model.labels[site.value]]
    if any(other.sites for other in others) or not plainly_weighted(model, name):
        raise NoProofError(f"only the {argument} of {name!r} may depend on a latent", name)
    for latent in sorted(label.sites):
        if model.forms[latent].family is not prior.family or model.forms[latent].altered:
            raise NoProofError(
                f"{latent!r} needs a {prior.family.__name__} prior "
                f"but has {model.forms[latent].written}",
                latent,
            )
    return pair.name


def _prove_counts(model: Model) -> Counts:
    families = [prove_pair(model, name) for name in model.observed]
    for name in model.shapes:
        if not fixed_prior(model, name):
            raise NoProofError(f"the prior of {name!r} depends on another latent", name)
    for name in model.shapes:
        if model.forms[name].facts.counts is None:
            raise NoProofError(
                f"{name!r} has a {model.forms[name].written} prior and no reward", name
            )
    return Counts(" and ".join(dict.fromkeys(families)))


def _prove_regression(model: Model) -> Regression:
    noise = next((n for n in model.shapes if model.forms[n].facts.noise_power), None)
    weights = [name for name in model.shapes if name != noise]
    for name in weights:
        if not model.forms[name].real and _sets_a_scale(model, name):
            if model.forms[name].event_dim == 2:
                raise NoProofError(
                    f"a covariance is learnt through the matrix {name!r} ~ "
                    f"{model.forms[name].written}, and only a known one is conjugate here",
                    name,
                )
            raise NoProofError(
                f"the unknown scale {name!r} has a {model.forms[name].written} prior; the only "
                "conjugate one is an InverseGamma variance that scales the weights' prior too",
                name,
            )
    if not weights:
        raise NoProofError("no latent has a Gaussian prior", noise)
    prove_gaussian(model, weights + model.observed)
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
        raise NoProofError(f"the prior of {noise!r} depends on another latent", noise)
    # Where each scale reads one element alone, which is proved last, that element is a scalar.
    labels = label_graph(model.graph, model.inputs.latents, scalars={noise})
    power = model.forms[noise].facts.noise_power
    scales = {}
    for name in [*blocks.shapes, *model.observed]:
        params = model.outputs.sites[name].params
        scale = model.forms[name].facts.scale
        if scale is None or noise in labels[params["loc"]].sites:
            raise NoProofError(
                f"{noise!r} may only set the scale of a Normal, unlike in {name!r}", name
            )
        scales[name] = params[scale]
        if labels[scales[name]].sites != {noise} or labels[scales[name]].power != power:
            form = f"sqrt({noise})" if power == 0.5 else f"1 / sqrt({noise})"
            raise NoProofError(f"the scale of {name!r} must be a constant times {form}", name)
    if math.prod(model.shapes[noise]) > 1 and not _one_for_each_arm(model, noise, blocks, scales):
        raise NoProofError(
            f"{noise!r} must have one element, or each arm must pick its own and its own weights "
            "by an index, as in w[arm]",
            noise,
        )


def _one_for_each_arm(model: Model, noise: str, blocks: Blocks, scales: dict[str, int]) -> bool:
    shape = model.shapes[noise]
    if math.prod(shape) != blocks.count:
        return False
    arms = np.arange(blocks.count)
    of_blocks: Integers = np.repeat(arms, blocks.size)
    owners = unpack(blocks.join(of_blocks), blocks.shapes)
    of_priors = {model.outputs.sites[name].residual: owners[name] for name in blocks.shapes}
    of_rewards = [scales[name] for name in model.observed]
    return keeps_arms_apart(model, {noise: arms.reshape(shape)}, of_priors, of_rewards)
