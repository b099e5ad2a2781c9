"""What `Auto` tries next, when a single fit is not healthy."""

import dataclasses
import math
from typing import Any

import numpy as np

from ppl_bandits.health.checks import DISAGREE, FEW_EFFECTIVE, OFF, VALUES_DISAGREE
from ppl_bandits.health.fitted import Fitted
from ppl_bandits.inference.alternating.method import Alternating
from ppl_bandits.inference.alternating.refitting import APART
from ppl_bandits.inference.base import Inference
from ppl_bandits.inference.composed import Composed
from ppl_bandits.inference.lazy.laplace import UNCORRECTED, LazyLaplace
from ppl_bandits.inference.lazy.nuts import LazyNUTS, State
from ppl_bandits.inference.lazy.searching import UNREACHED, Search
from ppl_bandits.inference.nuts.engine import DIVERGENT, STUCK, Effort, more_careful
from ppl_bandits.inference.parameters.method import WithParameters
from ppl_bandits.inference.planning import MAX_SEARCHED
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.decomposition import reduction_of
from ppl_bandits.modeling.proofs.geometry import Modes

ATTEMPTS = 4
_MOST_CAREFUL = 0.99
_NEEDED_SIZE = 400  # effective draws
_WANTED_SIZE = 1200  # with few more than are needed, R-hat is noisy
_APART = 1.05  # an R-hat
_MORE_PARTICLES = 4
_MAX_THINNING = 16
_MAX_RESAMPLED = 1000  # latents, past which NUTS would take too long to replace an approximation
_MAX_GRADIENTS = 1024  # for each draw that is kept


def retried(fitted: Fitted, plan: Plan) -> Inference | None:
    """Return a method that may mend a fit's problems at a bounded cost, if there is one."""

    def mended(model: Model, method: Inference, state: Any) -> Inference:
        if isinstance(method, WithParameters):
            inner = mended(model, method.method, state.given)
            return method if inner is method.method else dataclasses.replace(method, method=inner)
        if isinstance(method, Composed):
            parts = tuple(map(mended, model.parts, method.methods, state))
            same = all(new is old for new, old in zip(parts, method.methods, strict=True))
            return method if same else dataclasses.replace(method, methods=parts)
        if isinstance(method, LazyNUTS):
            return _wider_search(fitted, model, plan, _more_effort(fitted, method, state))
        if isinstance(method, Alternating) and fitted.health._first(VALUES_DISAGREE, APART):
            return _after_sweeps(model, plan, method)
        small = model.dim <= _MAX_RESAMPLED
        if isinstance(method, LazyLaplace) and small and fitted.health._first(OFF, UNCORRECTED):
            return dataclasses.replace(LazyNUTS.of(model, plan), defers=method.defers)
        return method

    found = mended(fitted.model, fitted.inference, fitted.state)
    return None if found is fitted.inference else found


def _after_sweeps(model: Model, plan: Plan, method: Alternating) -> Inference:
    """Lengthen the chains. If they still disagree on a small model, search it under NUTS."""
    if method.effort > 1 and model.reduction and reduction_of(model).sampled.dim <= MAX_SEARCHED:
        return dataclasses.replace(LazyNUTS.of(model, plan, searched=True), defers=method.defers)
    return method.longer(plan)


def _wider_search(fitted: Fitted, model: Model, plan: Plan, method: LazyNUTS) -> LazyNUTS:
    """Where chains lie far apart, search a hierarchy after all, or search with more particles."""
    reduction = reduction_of(model)
    if reduction.modes is Modes.ONE or reduction.sampled.dim > MAX_SEARCHED:
        return method
    disagree = fitted.health._first(DISAGREE)
    apart = disagree is not None and not dict(disagree.figures)["r_hat"] < _APART
    if not (apart or fitted.health._first(UNREACHED, STUCK)):
        return method
    search = Search.of(plan)
    if method.search is not None:
        search = Search(_MORE_PARTICLES * search.particles, search.sequential)
    return method if search == method.search else dataclasses.replace(method, search=search)


def _more_effort(fitted: Fitted, method: LazyNUTS, state: State) -> LazyNUTS:
    """Shorten steps that diverge, and lengthen chains that mix slowly but do mix."""
    assert method.effort is not None
    before = tuple(np.asarray(x).item() for x in method.effort)
    target, warmup, thinning = before
    if fitted.health._first(DIVERGENT) and target < _MOST_CAREFUL:
        target = more_careful(target)
    if slow := fitted.health._first(DISAGREE, FEW_EFFECTIVE):
        assert state.stats is not None
        figures = dict(slow.figures)
        each = np.min([figures["ess_bulk"], figures["ess_tail"]]) / thinning
        most = min(
            _MAX_THINNING, int(_MAX_GRADIENTS / max(np.asarray(state.stats.n_steps).mean(), 1))
        )
        if most > thinning and each * most >= _NEEDED_SIZE:
            # Divergences hold a chain back, so shorter steps may be most of the cure.
            wanted = 0 if target > before[0] else min(math.ceil(_WANTED_SIZE / each), 4 * thinning)
            thinning = min(max(wanted, 2 * thinning), most)
            warmup = max(warmup, 1000)
    if (target, warmup, thinning) == before:
        return method
    return dataclasses.replace(method, effort=Effort(*map(np.array, (target, warmup, thinning))))
