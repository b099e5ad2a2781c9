"""Splits a model into parts that share no latent, and reduces each part that is not exact."""

from typing import NamedTuple

from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs import collapse
from ppl_bandits.modeling.proofs.blocks import Blocks
from ppl_bandits.modeling.proofs.conjugacy import NoProofError, Obstacle
from ppl_bandits.modeling.proofs.geometry import Modes, centred_latents, modes_of
from ppl_bandits.modeling.proofs.ownership import own_axes
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.modeling.proofs.summaries import Gram, Summary, summarise
from ppl_bandits.modeling.reading.sites import linked
from ppl_bandits.tracing.user_code import TRACING


class Reduction(NamedTuple):
    """What is left to sample of a part, and what its rows come down to."""

    sampled: Model
    """The latents that are not collapsed, with the observed sites whose rows have to be kept."""
    summaries: dict[str, Summary]
    counted: Model | None
    """The collapsed Beta, Gamma and Dirichlet latents, with the sites that add to their counts."""
    gaussian: Blocks | None
    """The collapsed Gaussian latents."""
    untouched: dict[str, int]
    """Sampled latents that keep their prior for an arm with no rows, with their axis of arms."""
    modes: Modes
    centred: tuple[str, ...]
    """Sampled latents whose prior's scale depends on other latents, in the order of sampling."""
    owned: dict[str, int]
    """Where the modes are unknown, the axis of arms of each sampled latent that has one."""
    unsummarised: dict[str, Obstacle]
    """Why each site's rows have to be kept."""
    uncollapsed: dict[str, Obstacle]
    """Why each latent with a promising prior is sampled."""


def decompose(model: Model) -> None:
    """Finish every proof about a model, and fill in its `parts` or its `reduction`."""
    with TRACING:
        if structure(model).conjugate is None and not model.parts and model.reduction is None:
            # One linear predictor is all of a likelihood, and is best scored as a whole.
            parts = _split(model) if structure(model).predictor is None else ()
            for part in parts or (model,):
                if structure(part).conjugate is None:
                    part.reduction = _reduce(part)
            model.parts = parts


def reduction_of(model: Model) -> Reduction:
    """Return the reduction of a model, or of a part, that neither splits nor is exact."""
    assert isinstance(model.reduction, Reduction)
    return model.reduction


def inexact(model: Model) -> Obstacle | None:
    """Return what keeps a model, or the first of its parts, from having an exact posterior."""
    for part in model.parts or (model,):
        if obstacle := structure(part).obstacle:
            return obstacle
    return None


def _split(model: Model) -> tuple[Model, ...]:
    """Return the independent parts, or none for a model that is all one.

    Those that have to be sampled stay together, so that one sampler is compiled.
    """
    latents = {site: model.reads(site) | ({site} & model.shapes.keys()) for site in model.forms}
    groups = linked(latents)
    if groups == [set(model.forms)]:
        return ()
    parts = []
    rest = set[str]()
    # The order of the latents is checked when an agent is loaded, so the parts follow it.
    for group in sorted(groups, key=lambda sites: [name not in sites for name in model.shapes]):
        part = model.restricted(group)
        proved = structure(part)
        if proved.conjugate is None and not proved.glm:
            rest |= group
        else:
            parts.append(part)
    if rest == set(model.forms):
        return ()
    return (*parts, model.restricted(rest)) if rest else tuple(parts)


def _reduce(model: Model) -> Reduction:
    unsummarised: dict[str, Obstacle] = {}
    uncollapsed: dict[str, Obstacle] = {}
    glm = structure(model).glm
    summaries = {}
    counted = collapse.counted_sites(model, uncollapsed)
    if model.shapes.keys() <= set(counted):
        counted = []
    for site in (name for name in model.observed if name not in counted):
        try:
            summaries[site] = summarise(model, site)
        except NoProofError as error:
            unsummarised[site] = error.obstacle
    grams = [site for site, summary in summaries.items() if isinstance(summary, Gram)]
    gaussian = None if glm else collapse.gaussian_blocks(model, grams, uncollapsed)
    if gaussian and model.shapes.keys() <= {*counted, *gaussian.shapes}:
        gaussian = None
    gone = {*counted, *summaries}
    if gaussian:
        gone.update(gaussian.shapes)
    sampled = model.restricted(model.forms.keys() - gone)
    leaves = [
        name
        for name in sampled.shapes
        if model.forms[name].facts.redrawn
        and not model.forms[name].altered
        and set(collapse.readers(model, [name])) <= set(model.observed)
    ]
    modes = modes_of(model, sampled)
    return Reduction(
        sampled=sampled,
        summaries=summaries,
        counted=model.restricted(counted) if counted else None,
        gaussian=gaussian,
        untouched={} if glm else own_axes(model, leaves),
        modes=modes,
        centred=centred_latents(sampled),
        owned=own_axes(model, sampled.shapes) if modes is Modes.UNKNOWN else {},
        unsummarised=unsummarised,
        uncollapsed=uncollapsed,
    )
