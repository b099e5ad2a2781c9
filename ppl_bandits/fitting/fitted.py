"""An inference method's state, and what is worked out from it on demand."""

import copy
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.health.checks import (
    assess,
    check_chains,
    check_draws,
    check_values,
    rough_quadrature,
    why_unchecked,
)
from ppl_bandits.health.drift import FEW_WALKERS, MANY_WALKERS
from ppl_bandits.health.verdict import Health
from ppl_bandits.health.walkers import Target
from ppl_bandits.inference.base import Draws, Inference
from ppl_bandits.inference.gaussian import FactorGaussian
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.read import for_methods
from ppl_bandits.policies.learner import InferenceState
from ppl_bandits.rounds import Batch, Problem
from ppl_bandits.tracing import pickling
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.tracing.sharing import unknown_code
from ppl_bandits.types import HostArray, Key, Numbers

EXAMINED_DRAWS = 4000
MAX_EXAMINED = 1000
"""The most latents whose joint distribution is examined."""


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    """An inference method's state with its rows, and what is worked out from them on demand."""

    model: Model
    inference: Inference
    state: InferenceState
    batch: Batch | None
    found: list[Problem]
    """What the last update reported."""
    key: Key
    sequential: bool = False
    seconds: float = 0.0
    brief: bool = False
    """Whether its checks are to cost as little as can be."""

    @property
    def params(self) -> Array | None:
        """The model's fitted parameters, for `model.at`."""
        return self.inference._params(self.state)

    @functools.cached_property
    def draws(self) -> Draws:
        """Draws for diagnostics, as NumPy arrays."""
        return self.examine(self.key)

    def examine(self, key: Key) -> Draws:
        """Return draws for diagnostics, which are new ones unless the state is a pool."""
        draws: Draws = jax.device_get(_examine(self.model, None, self.inference, self.state, key))
        return draws

    @property
    def chained(self) -> bool:
        """Whether any of the draws come from Markov chains."""
        pieces = self.inference._pieces(self.model, self.state)
        return any(hasattr(state, "stats") for *_, state in pieces)

    @functools.cached_property
    def health(self) -> Health:
        """The result of every check that applies."""
        checks = []
        unchecked = []
        for model, inference, state in self.inference._pieces(self.model, self.state):
            if inference._exact:
                continue
            data: Any = getattr(state, "evidence", self.batch)
            reason = why_unchecked(model, has_rows=data is not None)
            if reason and not hasattr(state, "stats"):
                unchecked.append(reason)
                continue
            if model.dim > MAX_EXAMINED and not hasattr(state, "stats"):
                draws = jax.device_get(_few_draws(model, self.params, inference, state, self.key))
            elif inference is self.inference:
                draws = self.draws
            else:
                draws = jax.device_get(_examine(model, self.params, inference, state, self.key))
            if draws.stats is not None:
                checks.append(check_chains(draws, strict=not self.sequential))
                continue
            target = Target(model, self.params, data)
            diagonal = isinstance(getattr(state, "gaussian", None), FactorGaussian)
            diagonal |= getattr(inference, "diagonal", False)
            checks.append(check_draws(target, draws, self.key, brief=self.brief, diagonal=diagonal))
        found = self.found
        if checks and self.batch is not None:
            draw = functools.partial(sampled, self.model, self.inference, self.state, self.key)
            checks.append(check_values(self.model, self.params, draw, self.batch))
            found = rough_quadrature(self.model, self.params, draw, self.batch) + found
        return assess(found, checks, unchecked)

    @functools.cached_property
    def trial(self) -> list[HostArray]:
        """One draw by a user's own method, which a copy must repeat; none by any other."""
        if not list(unknown_code(self.inference)):
            return []
        draw = sampled(self.model, self.inference, self.state, self.key, 1)
        return [np.asarray(x) for x in jax.tree.leaves(draw)]

    def __deepcopy__(self, memo: dict[int, object]) -> "Fitted":
        twin = dataclasses.replace(self)  # its fields never change
        vars(twin).update(copy.deepcopy(self._worked_out(), memo))
        return twin

    @in_float64
    def __reduce__(self) -> tuple[object, ...]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        sent = fields, self._worked_out(), self.trial
        sites = [list(part.forms) for part in (self.model, *self.model.parts)]

        def gap(part: object) -> int | None:
            if isinstance(part, Model) and part.num_arms == self.model.num_arms:
                return sites.index(list(part.forms))
            return None

        return _unpickled, (self.model, pickling.dumps(sent, gap))

    def _worked_out(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in vars(self).keys() & {"health", "trial"}}


@in_float64
def _unpickled(model: Model, pickled: bytes) -> Fitted:
    fields, worked_out, trial = pickling.loads(pickled, (model, *model.parts))
    fitted = Fitted(**fields | {"model": for_methods(model, fields["inference"])})
    pairs = zip(fitted.trial, trial, strict=False)
    pickling.check_unchanged(all(np.allclose(a, b, 1e-5, 0, equal_nan=True) for a, b in pairs))
    vars(fitted).update(worked_out)
    return fitted


@compiled
def _examine(
    model: Model, params: Array | None, inference: Inference, state: InferenceState, key: Key
) -> Draws:
    with model.at(params):
        return inference.examine(model, state, key, EXAMINED_DRAWS)


@compiled
def _few_draws(
    model: Model, params: Array | None, inference: Inference, state: InferenceState, key: Key
) -> Draws:
    """Return draws of a model that is too large to `examine`."""
    count = MANY_WALKERS if model.dim <= 4 * MAX_EXAMINED else FEW_WALKERS
    with model.at(params):
        return Inference.examine(inference, model, state, key, count)


@compiled
def sampled(
    model: Model, inference: Inference, state: InferenceState, key: Key, count: int
) -> Latents:
    """Return `count` draws of the latents."""
    return inference.sample_many(model, state, key, count)


@compiled
def constrained(model: Model, params: Array | None, z: Numbers) -> Latents:
    """Map unconstrained draws `[draws, dim]` to the latents."""
    with model.at(params):
        return jax.vmap(model.constrain)(jnp.asarray(z))
