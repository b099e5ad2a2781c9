"""What `Auto` tries next, when a single fit is not healthy."""

import dataclasses
import math
from typing import Any

import numpy as np

from ppl_bandits.health.checks import DISAGREE, FEW_EFFECTIVE, OFF
from ppl_bandits.health.fitted import Fitted
from ppl_bandits.inference.base import Inference
from ppl_bandits.inference.composed import Composed
from ppl_bandits.inference.lazy.laplace import UNCORRECTED, LazyLaplace
from ppl_bandits.inference.lazy.nuts import LazyNUTS, State
from ppl_bandits.inference.nuts.engine import DIVERGENT, Effort
from ppl_bandits.inference.parameters.method import WithParameters
from ppl_bandits.inference.planning import MAX_FULL_LAPLACE
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model

ATTEMPTS = 4
_CAREFUL = 0.2  # shorter steps are rejected this share as often
_MOST_CAREFUL = 0.99
_NEEDED_SIZE = 400  # effective draws
_WANTED_SIZE = 1200  # with few more than are needed, R-hat is noisy
_MAX_THINNING = 16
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
            return _more_effort(fitted, method, state)
        small = model.dim <= MAX_FULL_LAPLACE
        if isinstance(method, LazyLaplace) and small and fitted.health._first(OFF, UNCORRECTED):
            return dataclasses.replace(LazyNUTS.of(model, plan), defers=method.defers)
        return method

    found = mended(fitted.model, fitted.inference, fitted.state)
    return None if found is fitted.inference else found


def _more_effort(fitted: Fitted, method: LazyNUTS, state: State) -> LazyNUTS:
    """Shorten steps that diverge, and lengthen chains that mix slowly but do mix."""
    assert method.effort is not None
    before = tuple(np.asarray(x).item() for x in method.effort)
    target, warmup, thinning = before
    if fitted.health._first(DIVERGENT) and target < _MOST_CAREFUL:
        target = 1 - (1 - target) * _CAREFUL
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
