"""Proves that a model can be sampled group by group, and tells whether it should be.

A *group* is a set of Normal latents in which the predictors are affine, given all the others. It
falls into *blocks*, of which a row reads one, so its blocks are independent given the rest. A group
that no row indexes is one block. The few latents that are left, such as scales, are the *hypers*.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpyro.distributions as dist

from ppl_bandits.modeling.alternation.predictors import predictors_of, read_otherwise
from ppl_bandits.modeling.alternation.routes import (
    Route,
    is_partition,
    may_pin_a_hyper,
    route_of,
    shared_root,
)
from ppl_bandits.modeling.labels import label_graph
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.decomposition import reduction_of
from ppl_bandits.modeling.proofs.keys import Keys
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.tracing.primitives.rules import Sum
from ppl_bandits.tracing.primitives.table import rule_of
from ppl_bandits.tracing.sharing import shared
from ppl_bandits.tracing.user_code import TRACING

MANY = 256
"""The sampled latents past which a hierarchy is alternated."""
_MAX_DENSE = 1000  # latents with fixed priors, up to which one dense Gaussian does better
_MAX_FIXED = 2**22  # and past which only a diagonal one fits in memory
_MAX_BLOCK = 256
_MAX_HYPERS = 64
_MAX_DIRECT = 24  # hypers that the rows read, each of which takes several passes over them
_FEW = 32  # latents in an indexed group, up to which it is better drawn as one block
_MAX_COUPLING = 2**25  # numbers that tie a group's blocks to its companion


class Group(NamedTuple):
    """Latents that are drawn together, as `[count, size]` effects."""

    routes: tuple[Route, ...]
    size: int
    hypers: tuple[str, ...]
    """Those that the prior of its effects reads."""
    ranks: bool
    """Whether it can change which of a decision's candidates is best."""

    @property
    def keys(self) -> Keys:
        """The indices by which a row picks its block."""
        return self.routes[0].keys

    @property
    def count(self) -> int:  # type: ignore[override]
        """The number of blocks."""
        return self.keys.total

    @property
    def sites(self) -> tuple[str, ...]:
        """The names of its latents."""
        return tuple(route.site for route in self.routes)

    @property
    def reads(self) -> tuple[int, ...]:
        """The variables of a block's effects, in order."""
        return tuple(v for route in self.routes for v in route.reads)


class Step(NamedTuple):
    """The number of a group, and of any group of one block that is drawn jointly with it."""

    group: int
    companion: int | None


class Alternation(NamedTuple):
    """What is proved of a model, in plain values, so that a method can hold it."""

    groups: tuple[Group, ...]
    steps: tuple[Step, ...]
    predictors: tuple[int, ...]
    hypers: tuple[str, ...]
    direct: tuple[str, ...]
    """The hypers that reach the likelihood other than through the effects, as a noise does."""
    gaussian: bool
    """Whether each group is exactly Gaussian given the others. If not, it is log-concave."""
    multiplies: bool
    """Whether groups with different indices multiply each other, as in a factorisation."""


def alternation_of(part: Model) -> Alternation | None:
    """Return how to alternate a factorisation or a large model; not under a trace."""
    with TRACING:
        return shared(lambda: _if_worthwhile(part), alternation_of, part)


def _if_worthwhile(part: Model) -> Alternation | None:
    large = _is_large(part)
    proved = structure(part)
    if not large and (proved.glm or proved.conjugate is not None):
        return None
    found = _proposed(part)
    if found is None or not (large or found.multiplies):
        return None
    indexed = [group for group in found.groups if group.keys.variables]
    if proved.glm and len(indexed) < 2:
        return None  # its precision is sparse, which is better used than sampled
    routes = [route for group in found.groups for route in group.routes]
    if not indexed or any(may_pin_a_hyper(part, route) for route in routes):
        return None
    return found if all(is_partition(part, route) for route in routes) else None


def _is_large(part: Model) -> bool:
    proved = structure(part)
    if proved.glm:
        return _MAX_DENSE < proved.blocks.size <= _MAX_FIXED
    if part.reduction is None:
        return False
    reduction = reduction_of(part)
    together = reduction.gaussian.size if reduction.gaussian else 0
    return max(reduction.sampled.dim, together) > MANY


def _proposed(model: Model) -> Alternation | None:
    """Prove all that takes no computation, as it does that the blocks share no element."""
    if model.discrete or model.integrals or model.param_shapes or _has_tied_supports(model):
        return None
    by_site = predictors_of(model)
    predictors = tuple(dict.fromkeys(by_site.values()))
    routes = _routes(model, _candidates(model, by_site), predictors)
    hypers = tuple(name for name in model.shapes if name not in {x.site for x in routes})
    groups = _groups(model, routes, predictors)
    if not groups or max(group.size for group in groups) > _MAX_BLOCK:
        return None
    likelihood = [model.outputs.sites[name].log_prob for name in model.observed]
    reached = model.graph.needed(likelihood, [v for group in groups for v in group.reads])[1]
    direct = tuple(name for name in hypers if model.inputs.latents[name] in reached)
    if _size(model, hypers) > _MAX_HYPERS or _size(model, direct) > _MAX_DIRECT:
        return None
    indexed = [group for group in groups if group.keys.variables]
    return Alternation(
        groups=groups,
        steps=_steps(model, groups, predictors),
        predictors=predictors,
        hypers=hypers,
        direct=direct,
        gaussian=all(model.outputs.sites[name].residual is not None for name in by_site),
        multiplies=any(
            a.keys != b.keys and not _affine(model, predictors, a.sites + b.sites)
            for a, b in itertools.combinations(indexed, 2)
        ),
    )


def _size(model: Model, names: Iterable[str]) -> int:
    return sum(math.prod(model.shapes[name]) for name in names)


def _has_tied_supports(model: Model) -> bool:
    """Tell whether moving one unconstrained latent could move another latent."""
    free = model.inputs.free
    return any(
        model.graph.depends(variable, [v for other, v in free.items() if other != name])
        for name, variable in model.outputs.constrained.items()
    )


def _affine(model: Model, predictors: Sequence[int], sites: Iterable[str]) -> bool:
    labels = label_graph(model.graph, {name: model.inputs.latents[name] for name in sites})
    return all(labels[variable].affine for variable in predictors)


def _candidates(model: Model, by_site: dict[str, int]) -> list[str]:
    """Return the Normal latents that are read by the predictors alone, and affinely."""
    predictors = list(by_site.values())
    elsewhere = read_otherwise(model, by_site)
    for name in model.forms.keys() - model.observed:
        elsewhere |= model.reads(name) - {name}
    return [
        name
        for name in model.shapes
        if (model.forms[name].family is dist.Normal or shared_root(model, name) is not None)
        and not model.forms[name].altered
        and name not in elsewhere
        and any(name in model.labels[variable].sites for variable in predictors)
        and _affine(model, predictors, [name])
    ]


def _routes(model: Model, candidates: list[str], predictors: Sequence[int]) -> list[Route]:
    """Return the route of each candidate, apart from those that shift a larger one."""
    found: dict[str, Route] = {}
    shifters = set[str]()
    for name in sorted(candidates, key=lambda name: -_size(model, [name])):
        if name in shifters:
            continue
        route = route_of(model, name, predictors, candidates, indexed=True)
        if route is None or not found.keys().isdisjoint(route.shifters):
            route = route_of(model, name, predictors, candidates, indexed=False)
        assert route is not None
        found[name] = route
        shifters.update(route.shifters)
    return [found[name] for name in candidates if name in found]


def _groups(model: Model, routes: list[Route], predictors: Sequence[int]) -> tuple[Group, ...]:
    indexed = _joined(model, [route for route in routes if route.keys.variables], predictors)
    whole = [route for route in routes if not route.keys.variables]
    kept = []
    for own in indexed:
        sites = [route.site for route in own]
        adds = all(_affine(model, predictors, sites + [x.site for x in own]) for own in indexed)
        if not adds or _size(model, sites) > _FEW:
            kept.append(own)
            continue
        # A few effects, such as those of three arms, trade off against all the others at once.
        for site in sites:
            route = route_of(model, site, predictors, [x.site for x in routes], indexed=False)
            assert route is not None
            whole.append(route)
    return tuple(_group(model, own, predictors) for own in kept + _joined(model, whole, predictors))


def _joined(model: Model, routes: list[Route], predictors: Sequence[int]) -> list[list[Route]]:
    """Put together the routes that have the same keys, as far as they stay affine."""
    found: list[list[Route]] = []
    for route in routes:
        for own in found:
            sites = [x.site for x in (*own, route)]
            if own[0].keys == route.keys and _affine(model, predictors, sites):
                own.append(route)
                break
        else:
            found.append([route])
    return found


def _group(model: Model, routes: list[Route], predictors: Sequence[int]) -> Group:
    graph = model.graph
    reads = [v for route in routes for v in route.reads]
    hypers = {name for x in routes for name in (*x.shifters, *model.reads(x.site) - {x.site})}
    own = graph.reached([model.inputs.latents[route.site] for route in routes])
    of_candidate = graph.reached(model.inputs.row._replace(context=None))
    # A term that is only added, and is the same for every candidate, changes no ranking.
    of_both = [
        node
        for node in graph.needed(predictors)[0]
        if any(v in own and v not in of_candidate for v in node.inputs)
        and node.outputs[0] in of_candidate
    ]
    ranks = any(not isinstance(rule_of(node), Sum) for node in of_both)
    return Group(tuple(routes), sum(map(graph.size, reads)), tuple(sorted(hypers)), ranks)


def _steps(model: Model, groups: Sequence[Group], predictors: Sequence[int]) -> tuple[Step, ...]:
    """Give each indexed group a companion, such as a global mean, which would else barely move."""
    whole = [number for number, group in enumerate(groups) if not group.keys.variables]
    steps = []
    for number, group in enumerate(groups):
        if number in whole:
            continue
        fitting = (
            other
            for other in whole
            if group.count * group.size * groups[other].size <= _MAX_COUPLING
            and _affine(model, predictors, group.sites + groups[other].sites)
        )
        steps.append(Step(number, next(fitting, None)))
    taken = {step.companion for step in steps}
    return (*steps, *(Step(number, None) for number in whole if number not in taken))
