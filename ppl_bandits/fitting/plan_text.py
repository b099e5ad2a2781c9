"""Puts `Auto`'s plan for a model into a user's words."""

import pathlib
from collections.abc import Iterable, Iterator

from ppl_bandits.inference.auto import recommend
from ppl_bandits.inference.laplace import Laplace, late_indexing
from ppl_bandits.inference.parameters.objective import has_exact_evidence, unfittable
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.conjugacy import Obstacle, Regression
from ppl_bandits.modeling.proofs.decomposition import Reduction
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.modeling.proofs.summaries import Gram


def plan_text(model: Model, unplayable: str) -> str:
    """Return the plan, one sentence or a few to a line."""
    lines = [_sites(model), *_unknowns(model)]
    if model.parts:
        lines.append("It splits into parts that share no latent.")
        for number, part in enumerate(model.parts, 1):
            lines.append(f"Part {number}. {_sites(part)}")
            lines += [f"  {line}" for line in _plan(model, part)]
    else:
        lines += _plan(model, model)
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
    if line := whole.caller.lines.get(obstacle.site):
        place = f"  See line {line.lineno} of {pathlib.Path(line.filename).name}"
        yield f"{place}: {line.line}" if line.line else f"{place}."


def _plan(whole: Model, part: Model) -> Iterator[str]:
    proved = structure(part)
    method = recommend(part)
    online = isinstance(method, Laplace) and method.online
    if proved.obstacle is not None:
        yield from _because(whole, "Not exact", proved.obstacle)
    if proved.conjugate is not None:
        yield f"Exact: proved to be {proved.conjugate.family or 'its own prior'}."
    elif proved.glm:
        yield "Proved to be a log-concave generalised linear model with a Gaussian prior."
    blocks = proved.conjugate.blocks if isinstance(proved.conjugate, Regression) else proved.blocks
    if blocks.count > 1:
        each = "one latent" if blocks.size == 1 else f"{blocks.size:,} latents"
        yield f"The {blocks.count:,} arms are independent, with {each} each."
    elif proved.active.saves_work(1):
        active = proved.active
        yield f"A row touches at most {active.size:,} of the {active.total:,} latents."
    if part.reduction is not None and not online:
        yield from _reduced(whole, part, part.reduction, sampling=method.name == "NUTS")
    options = "covariance='diagonal', online=True" if online else ""
    reduced = part.reduction is not None and not online
    yield f"Auto uses {method.name}" + (" on what is left." if reduced else f"({options}).")
    if reduced and method.name == "Laplace":
        yield "Each refit corrects it for skew, by exact draws where that is strong."
    if reduced:
        between = "reweights its draws" if method.name == "NUTS" else "takes online steps"
        yield f"In a bandit it {between}, and refits when a check fails or the data has grown."
    if online and proved.conjugate is not None:
        yield "The exact posterior's covariance would be too large."
    if online and (obstacle := late_indexing(part)):
        yield f"It will be refused. {obstacle}"


def _reduced(whole: Model, part: Model, reduction: Reduction, sampling: bool) -> Iterator[str]:
    counted = reduction.counted
    gaussian = reduction.gaussian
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
    if not sampling:
        return
    collapsed = [*(counted.shapes if counted else ()), *(gaussian.shapes if gaussian else ())]
    if collapsed:
        yield f"Collapsed, and drawn exactly given the rest: {_named(part, collapsed)}."
    yield f"Sampled: {_named(part, reduction.sampled.shapes)}."
    if discrete := reduction.sampled.discrete:
        yield f"Of those, drawn by Gibbs steps: {_named(part, discrete)}."
    for latent, obstacle in reduction.uncollapsed.items():
        yield from _because(whole, f"{latent!r} is not collapsed", obstacle)
