"""Everything that is proved about a model, gathered once."""

from typing import NamedTuple

import numpyro.distributions as dist

from ppl_bandits.modeling.labels import Label
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs import conjugacy
from ppl_bandits.modeling.proofs.blocks import ActiveLatents, Blocks, arm_blocks, single_block
from ppl_bandits.modeling.proofs.conjugacy import Counts, NoProofError, Obstacle, Regression
from ppl_bandits.tracing.user_code import TRACING


class Structure(NamedTuple):
    """What a model's graph proves."""

    conjugate: Counts | Regression | None
    obstacle: Obstacle | None
    """Why there is no conjugate shortcut."""
    glm: bool
    """The prior is Gaussian and the likelihood log-concave in affine terms."""
    predictor: int | None
    """In such a model, the variable of the one affine number that a row's likelihood reads."""
    independent_normal: bool
    """Every latent has a fixed Normal prior of its own."""
    value_predictor: int | None
    """The variable of an affine term, if the value is an increasing function of it alone."""
    blocks: Blocks
    """The blocks of the unconstrained latents."""
    active: ActiveLatents


def structure(model: Model) -> Structure:
    """Return what can be proved about `model`. The first call must not be under a trace."""
    with TRACING:
        if not isinstance(model.proved, Structure):
            model.proved = _prove(model)
        return model.proved


def _prove(model: Model) -> Structure:
    conjugate = None
    obstacle = None
    try:
        conjugate = conjugacy.prove_conjugate(model)
    except NoProofError as error:
        obstacle = error.obstacle
    latents = list(model.shapes)
    wanted = conjugacy.touched_by_rows(model)
    plain_prior = model.forms.keys() == {*latents, *model.observed} and not any(
        model.forms[name].altered for name in latents
    )
    independent = plain_prior and all(conjugacy.fixed_prior(model, name) for name in latents)
    gaussian = plain_prior and _jointly_gaussian(model)
    found = [log_concave_link(model, name) for name in model.observed]
    glm = gaussian and all(concave for concave, _ in found)
    sources = {x for _, x in found}
    blocks = None
    if independent and model.shapes == model.free_shapes:
        blocks = arm_blocks(model, wanted, latents)
    all_normal = all(model.forms[name].family is dist.Normal for name in latents)
    return Structure(
        conjugate=conjugate,
        obstacle=obstacle,
        glm=glm,
        predictor=sources.pop() if glm and len(sources) == 1 else None,
        independent_normal=independent and all_normal,
        value_predictor=_value_predictor(model),
        blocks=blocks or single_block(model, model.free_shapes),
        active=ActiveLatents(model, wanted, latents),
    )


def _jointly_gaussian(model: Model) -> bool:
    try:
        conjugacy.prove_gaussian(model, list(model.shapes))
    except NoProofError:
        return False
    return True


def is_concave(model: Model, name: str, labels: list[Label]) -> bool:
    """Tell whether a site is log-concave in the latents of `labels`, given any others."""
    concave = model.forms[name].facts.concave
    site = model.outputs.sites[name]
    if concave is None or not conjugacy.plainly_weighted(model, name):
        return False
    argument, link = concave
    others = [site.value, *(v for param, v in site.params.items() if param != argument)]
    label = labels[site.params[argument]]
    linked = label.link == link if link else label.affine
    return linked and not any(labels[v].sites for v in others)


def log_concave_link(model: Model, name: str) -> tuple[bool, int | None]:
    """Tell whether a site is log-concave in the latents, and through which single number."""
    concave = model.forms[name].facts.concave
    if concave is None or not is_concave(model, name, model.labels):
        return False, None
    site = model.outputs.sites[name]
    argument, link = concave
    source = model.labels[site.params[argument]].source if link else site.params[argument]
    if source is None or model.graph.size(source) != 1:
        return True, None
    reached = model.graph.needed(site.log_prob, [source])[1]
    return True, source if reached.isdisjoint(model.inputs.latents.values()) else None


def _value_predictor(model: Model) -> int | None:
    if model.unscorable or not model.real:
        return None
    value: int = model.outputs.value
    label = model.labels[value]
    return value if label.affine and label.sites else label.source
