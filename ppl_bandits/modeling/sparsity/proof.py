"""Proves that most of a part's latents are Gaussian given a few others, with a sparse precision."""

import dataclasses
import math
from typing import cast

from scipy import sparse

from ppl_bandits.modeling.labels import Label, label_graph
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs import conjugacy
from ppl_bandits.modeling.proofs.collapse import readers
from ppl_bandits.modeling.proofs.conjugacy import NoProofError, Obstacle, Regression
from ppl_bandits.modeling.proofs.structure import is_concave, structure
from ppl_bandits.modeling.reading.program import unpack
from ppl_bandits.modeling.sparsity.cliques import keys_of_reads, row_cliques
from ppl_bandits.modeling.sparsity.coordinates import Coordinates
from ppl_bandits.modeling.sparsity.fields import Fields
from ppl_bandits.modeling.sparsity.predictors import Predictors, affine_fields
from ppl_bandits.numerics.dissection import Tree, dissect
from ppl_bandits.tracing.user_code import TRACING
from ppl_bandits.types import Integers

MAX_TIED = 256
"""Up to so many latents in a block, a full covariance is quicker."""
MAX_TIED_WITH_SCALES = 128
"""The same where other latents are learnt, each draw of which would need its own."""
MAX_SCALES = 32
"""The most numbers in the latents that are not Gaussian."""
MAX_LATENTS = 2**22
MAX_BORDER = 512
MAX_HEIGHT = 512
_MAX_WORK = 2**30  # multiplications in one factorisation
_MAX_WORK_WITH_SCALES = 2**25  # since a refit makes hundreds


@dataclasses.dataclass(frozen=True, eq=False)
class Sparsity:
    """How a part is Gaussian, or close to it, given its `scales`."""

    gaussian: list[str]
    scales: Model | None
    """The other latents, such as a step size or a noise, with their priors."""
    coordinates: Coordinates
    """Their groups are the cells, and the standardised steps of the Gaussians' priors."""
    fields: Fields
    tree: Tree
    cell_leaves: Integers
    step_leaves: Integers
    """The end of a path that holds all that each cell, or each step of a prior, reads."""
    border_reads: set[int]
    """Those of a row's reads whose field lies wholly in the border."""
    observed: dict[str, Predictors]
    """The one predictor of each observed site."""
    value: Predictors | None
    exact: bool
    """Whether the observed sites are Gaussian too."""


def prove_sparse(model: Model) -> Sparsity | Obstacle | None:
    """Return the proof, or what stood in its way; None for a part that is too small to need it.

    The first call must not be under a trace.
    """
    with TRACING:
        if "sparsity" not in model.on_demand:
            model.on_demand["sparsity"] = _if_large(model)
        return cast(Sparsity | Obstacle | None, model.on_demand["sparsity"])


def _if_large(model: Model) -> Sparsity | Obstacle | None:
    proved = structure(model)
    linear = isinstance(proved.conjugate, Regression) and proved.conjugate.noise is None
    if proved.conjugate is not None and not linear:
        return None
    blocks = proved.conjugate.blocks if isinstance(proved.conjugate, Regression) else proved.blocks
    if blocks.size <= (MAX_TIED if linear or proved.glm else MAX_TIED_WITH_SCALES):
        return None
    try:
        return _prove(model, blocks.size)
    except NoProofError as error:
        return error.obstacle


def _prove(model: Model, tied: int) -> Sparsity:
    if model.discrete or model.param_shapes or model.integrals or not model.observed:
        raise NoProofError("it has discrete latents, parameters or a latent for each row")
    if model.dim > MAX_LATENTS:
        raise NoProofError(f"it has over {MAX_LATENTS:,} latents")
    gaussian = _gaussian_latents(model)
    others = [name for name in model.forms if name not in gaussian + model.observed]
    scales = model.restricted(others) if others else None
    if scales and not 0 < scales.dim <= MAX_SCALES:
        raise NoProofError(
            f"{scales.dim:,} latents are not Gaussian, and the limit is {MAX_SCALES}"
        )
    labels = _labels(model, gaussian)
    value = [] if model.unscorable else [model.outputs.value]
    densities = [model.outputs.sites[name].log_prob for name in model.observed]
    fields = Fields(model, densities + value, gaussian)
    keys = keys_of_reads(model, fields)
    cells = affine_fields(model, fields, labels)
    observed = {name: _predictor(model, fields, labels, name) for name in model.observed}
    steps = [model.outputs.sites[name].residual for name in gaussian]
    coordinates = Coordinates(model, gaussian, [cells, steps])
    of_cells, of_steps = coordinates.patterns
    of_rows = row_cliques(model, fields, keys, of_cells)
    cliques = sparse.vstack([of_rows.pattern, of_steps], format="csr")
    tree = dissect(cliques, of_rows.shared, MAX_BORDER, MAX_HEIGHT)
    most = _MAX_WORK_WITH_SCALES if scales else _MAX_WORK
    if tree is None or 2 * tree.width > tied or tree.size * tree.height * tree.width > most:
        raise NoProofError("too many latents are tied to each other")
    if scales and not tree.banded:
        raise NoProofError("it learns a spread or a noise, and has no random walk or the like")
    cell_leaves = tree.deepest(of_cells)
    in_border = unpack(cell_leaves == tree.size, fields.shapes)
    return Sparsity(
        gaussian=gaussian,
        scales=scales,
        coordinates=coordinates,
        fields=fields,
        tree=tree,
        cell_leaves=cell_leaves,
        step_leaves=tree.deepest(of_steps),
        border_reads={read for read, field in fields.field_of.items() if in_border[field].all()},
        observed=observed,
        value=Predictors(model, fields, labels, value) if value else None,
        exact=all(model.forms[name].facts.gram for name in model.observed),
    )


def _labels(model: Model, latents: list[str]) -> list[Label]:
    return label_graph(model.graph, {name: model.inputs.latents[name] for name in latents})


def _gaussian_latents(model: Model) -> list[str]:
    """Return as many latents as can be found that are Gaussian under log-concave rows."""
    chosen: list[str] = []
    by_size = sorted(model.shapes, key=lambda name: -math.prod(model.shapes[name]))
    first_error = None
    for name in by_size * 2:  # a latent can wait for those whose priors read it
        if name in chosen:
            continue
        try:
            _check_gaussian(model, [*chosen, name])
            chosen.append(name)
        except NoProofError as error:
            first_error = first_error or error
    if first_error and by_size[0] not in chosen:
        raise first_error
    return [name for name in model.shapes if name in chosen]


def _check_gaussian(model: Model, latents: list[str]) -> None:
    name = latents[-1]
    if model.forms[name].altered:
        raise NoProofError(f"the site {name!r} has {model.forms[name].altered}", name)
    conjugacy.prove_gaussian(model, latents)
    labels = _labels(model, latents)
    for site in readers(model, latents):
        if site not in model.observed or not is_concave(model, site, labels):
            raise NoProofError(f"{site!r} is not log-concave in a linear term of {name!r}", site)


def _predictor(model: Model, fields: Fields, labels: list[Label], name: str) -> Predictors:
    site = model.outputs.sites[name]
    concave = model.forms[name].facts.concave
    if concave is not None and labels[site.log_prob].sites:
        found = Predictors(model, fields, labels, site.params[concave[0]])
        around = model.graph.needed(site.log_prob, found.shapes)[1]
        if found.size == 1 and around.isdisjoint(fields.shapes.keys() - found.shapes.keys()):
            return found
    raise NoProofError(f"{name!r} does not read the latents through one number", name)


def sparsity_of(model: Model) -> Sparsity:
    """Return the proof of a part that is known to have one."""
    proof = prove_sparse(model)
    assert isinstance(proof, Sparsity)
    return proof
