"""Puts `Auto`'s plan for a model into a user's words."""

import pathlib
from collections.abc import Iterable, Iterator

from ppl_bandits.inference.laplace import late_indexing
from ppl_bandits.inference.parameters.objective import has_exact_evidence, unfittable
from ppl_bandits.inference.planning import MAX_SEARCHED, Method, PartPlan, plan_of
from ppl_bandits.modeling.alternation.proof import alternation_of
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.conjugacy import Obstacle, Regression
from ppl_bandits.modeling.proofs.decomposition import reduction_of
from ppl_bandits.modeling.proofs.geometry import Modes
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.modeling.proofs.summaries import Gram
from ppl_bandits.modeling.sparsity.proof import prove_sparse, sparsity_of

_REFITS = "and refits when a check fails or the data has grown."
# For each method, and whether it is reduced.
_SENTENCES = {
    (Method.EXACT, False): ["Auto uses Conjugate()."],
    (Method.LAPLACE, False): ["Auto uses Laplace()."],
    (Method.ONLINE_LAPLACE, False): ["Auto uses Laplace(covariance='diagonal', online=True)."],
    (Method.NUTS, False): ["Auto uses NUTS()."],
    (Method.GIBBS, False): [
        "Auto uses Gibbs sweeps by block, and judges them by their predictions.",
        "In a bandit a row redraws only the blocks that it touches, until the data has grown.",
    ],
    (Method.LAPLACE, True): [
        "Auto uses Laplace on what is left.",
        "Each refit corrects it for skew, by exact draws where that is strong.",
        f"In a bandit it takes online steps, {_REFITS}",
    ],
    (Method.NUTS, True): [
        "Auto uses NUTS on what is left.",
        f"In a bandit it reweights its draws, {_REFITS}",
    ],
}


def plan_text(model: Model, unplayable: str) -> str:
    """Return the plan, one sentence or a few to a line."""
    lines = [_sites(model), *_unknowns(model)]
    steps = plan_of(model).parts
    if model.parts:
        lines.append("It splits into parts that share no latent.")
        for number, (part, step) in enumerate(zip(model.parts, steps, strict=True), 1):
            lines.append(f"Part {number}. {_sites(part)}")
            lines += [f"  {line}" for line in _plan(model, part, step)]
    else:
        lines += _plan(model, model, steps[0])
    if model.param_shapes and (reason := unfittable(model)):
        lines.append(f"It will be refused. {reason}")
    elif unplayable:
        lines.append(f"It can be fitted but not played. {unplayable}")
    return "\n".join(lines)


def _unknowns(model: Model) -> Iterator[str]:
    for name, way in model.integrals.items():
        how = "summed out" if way == "summed" else f"integrated out by {way}"
        yield f"Each row has its own {name!r}, which is {how}."
    if model.param_shapes:
        names = [
            n for n, x in model.inputs.params.items() if not model.param_shapes.keys().isdisjoint(x)
        ]
        how = "evidence" if has_exact_evidence(model) else "evidence's variational lower bound"
        yield f"Parameters, fitted by maximising the {how}: {', '.join(names)}. Given those:"


def _named(model: Model, latents: Iterable[str]) -> str:
    return ", ".join(f"{name}{list(model.shapes[name]) or ''}" for name in latents)


def _sites(model: Model) -> str:
    observed = ", ".join(model.observed) or "nothing"
    return f"Latents: {_named(model, model.shapes)}. Observed: {observed}."


def _because(whole: Model, claim: str, obstacle: Obstacle) -> Iterator[str]:
    yield f"{claim}: {obstacle.reason}."
    if obstacle.site and (line := whole.caller.lines.get(obstacle.site)):
        place = f"  See line {line.lineno} of {pathlib.Path(line.filename).name}"
        yield f"{place}: {line.line}" if line.line else f"{place}."


def _plan(whole: Model, part: Model, step: PartPlan) -> Iterator[str]:
    proved = structure(part)
    if proved.obstacle is not None:
        yield from _because(whole, "Not exact", proved.obstacle)
    if step.family is not None:
        yield f"Exact: proved to be {step.family or 'its own prior'}."
    elif proved.glm:
        yield "Proved to be a log-concave generalised linear model with a Gaussian prior."
    blocks = proved.conjugate.blocks if isinstance(proved.conjugate, Regression) else proved.blocks
    if blocks.count > 1:
        each = "one latent" if blocks.size == 1 else f"{blocks.size:,} latents"
        yield f"The {blocks.count:,} arms are independent, with {each} each."
    elif proved.active.saves_work(1):
        active = proved.active
        yield f"A row touches at most {active.size:,} of the {active.total:,} latents."
    if step.method is Method.SPARSE:
        yield from _sparse(part)
        return
    if step.method is not Method.GIBBS and isinstance(why := prove_sparse(part), Obstacle):
        yield from _because(whole, "Not sparse", why)
    if step.reduced:
        yield from _reduced(whole, part, step)
    if step.method is Method.GIBBS:
        yield from _alternated(part)
    yield from _SENTENCES[step.method, step.reduced]
    if step.method is Method.ONLINE_LAPLACE:
        if step.family is not None:
            yield "The exact posterior's covariance would be too large."
        if obstacle := late_indexing(part):
            yield f"It will be refused. {obstacle}"


def _sparse(part: Model) -> Iterator[str]:
    proof = sparsity_of(part)
    tree = proof.tree
    shape = "banded" if tree.banded else f"blocks of up to {tree.height:,}"
    joined = f", joined by {len(tree.border):,} shared latents" if len(tree.border) else ""
    yield f"Sparse: the precision of {_named(part, proof.gaussian)} is {shape}{joined}."
    if proof.scales:
        yield f"Sampled by slices, with those integrated out: {_named(part, proof.scales.shapes)}."
    if not proof.exact:
        yield "Each row's likelihood is replaced by the Gaussian that best fits the posterior."
    yield "Auto uses a sparse Cholesky factor."
    yield f"In a bandit a row updates {tree.width - 1:,} of its {tree.size:,} equations, {_REFITS}"


def _alternated(part: Model) -> Iterator[str]:
    proved = alternation_of(part)
    assert proved is not None
    kind = "Gaussian" if proved.gaussian else "log-concave"
    yield f"Alternated: each group is {kind} given the rest."
    for group in proved.groups:
        blocks = "one block" if group.count == 1 else f"{group.count:,} blocks"
        yield f"  {_named(part, group.sites)}: {blocks} of {group.size:,}."
    if proved.hypers:
        yield f"Sampled by slices: {_named(part, proved.hypers)}."


def _reduced(whole: Model, part: Model, step: PartPlan) -> Iterator[str]:
    reduction = reduction_of(part)
    counted = reduction.counted
    for site in counted.observed if counted else ():
        yield f"Summarised: the rows of {site!r}, as counts."
    for site, summary in reduction.summaries.items():
        kind = "sums of squares and products" if isinstance(summary, Gram) else "sums"
        keys = summary.keys
        group = "arms" if len(keys.sizes) == 1 and keys.by_arm(part) else "groups"
        each = f" for each of {keys.total:,} {group}" if keys.sizes else ""
        yield f"Summarised: the rows of {site!r}, as {kind}{each}."
    for obstacle in reduction.unsummarised.values():
        yield from _because(whole, "Rows are kept, with equal ones merged", obstacle)
    if step.method is not Method.NUTS:
        return
    if step.collapsed:
        yield f"Collapsed, and drawn exactly given the rest: {_named(part, step.collapsed)}."
    yield f"Sampled: {_named(part, reduction.sampled.shapes)}."
    if discrete := reduction.sampled.discrete:
        yield f"Of those, drawn by Gibbs steps: {_named(part, discrete)}."
    if reduction.centred:
        yield f"Non-centred, as far as their data is weak: {_named(part, reduction.centred)}."
    if step.searched:
        yield "Searched: tempered SMC finds any other modes, and NUTS jumps between them."
    elif step.too_large:
        yield f"Not searched for other modes: over {MAX_SEARCHED} latents are sampled."
    elif reduction.modes is Modes.ONE:
        yield "Proved to have one mode."
    for latent, obstacle in reduction.uncollapsed.items():
        yield from _because(whole, f"{latent!r} is not collapsed", obstacle)
