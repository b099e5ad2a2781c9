"""An inference method's state, and the one route from it to its health."""

import copy
import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.health.checks import (
    Check,
    assess,
    check_chains,
    check_draws,
    check_values,
    check_watched,
    rough_quadrature,
    why_unchecked,
)
from ppl_bandits.health.drift import FEW_WALKERS, MANY_WALKERS
from ppl_bandits.health.verdict import Health
from ppl_bandits.health.walkers import Target
from ppl_bandits.inference.base import Checks, Draws, Inference, Piece
from ppl_bandits.inference.lazy.base import Refitting
from ppl_bandits.inference.narrowed import Narrowed
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.read import for_methods
from ppl_bandits.policies.learner import InferenceState
from ppl_bandits.rounds import Batch, Problem
from ppl_bandits.tracing import pickling
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.tracing.sharing import in_library, unknown_code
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
        return any(self._makes_chains(piece) for piece in self.pieces)

    @property
    def pieces(self) -> list[Piece]:
        """The independent approximations within the state."""
        return self.inference._pieces(self.model, self.state)

    @functools.cached_property
    def health(self) -> Health:
        """The result of every check that applies."""
        results = [self._checked(piece) for piece in self.pieces if not piece.method._exact]
        checks = [result for result in results if isinstance(result, Check)]
        unchecked = [result for result in results if isinstance(result, str)]
        unchecked += [note for model, method, _ in self.pieces for note in method._unchecked(model)]
        found = self.found
        if checks and self.batch is not None:
            draw = functools.partial(sampled, self.model, self.inference, self.state, self.key)
            checks.append(check_values(self.model, self.params, draw, self.batch))
            found = rough_quadrature(self.model, self.params, draw, self.batch) + found
        return assess(found, checks, unchecked)

    def _makes_chains(self, piece: Piece) -> bool:
        model, method, state = piece
        if in_library(type(method).examine):
            return method._checks in (Checks.CHAINS, Checks.VALUES)
        # A user's own method says so by giving its draws statistics.
        draws: Draws = eqx.filter_eval_shape(_examine, model, self.params, method, state, self.key)
        return draws.stats is not None

    def _checked(self, piece: Piece) -> Check | str:
        """Check one approximation, or return why that cannot be done."""
        model, method, state = piece
        if method._checks is Checks.VALUES:
            watched = np.asarray(_watched(model, method, state, self.key))
            return check_watched(watched, strict=not self.sequential)
        chained = self._makes_chains(piece)
        data = state.evidence if isinstance(method, Refitting) else self.batch
        if not chained and (reason := why_unchecked(model, has_rows=data is not None)):
            return reason
        if not chained and model.dim > MAX_EXAMINED:
            draws = jax.device_get(_few_draws(model, self.params, method, state, self.key))
        elif method is self.inference:
            draws = self.draws
        else:
            draws = jax.device_get(_examine(model, self.params, method, state, self.key))
        if draws.stats is not None:
            return check_chains(draws, strict=not self.sequential)
        assert data is not None
        target = Target(model, self.params, data)
        return check_draws(target, draws, self.key, brief=self.brief, diagonal=method._diagonal)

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
        # The state of an agent with spare places holds parts of the model that has those.
        wide = [self.inference.wide] if isinstance(self.inference, Narrowed) else []

        def mark(part: Model) -> object:
            return list(part.forms), part.num_arms, part.graph.shapes

        marks = [mark(part) for whole in (self.model, *wide) for part in (whole, *whole.parts)]

        def gap(part: object) -> int | None:
            if isinstance(part, Model) and mark(part) in marks:
                return marks.index(mark(part))
            return None

        return _unpickled, (self.model, pickling.dumps(sent, gap), *wide)

    def _worked_out(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in vars(self).keys() & {"health", "trial"}}


@in_float64
def _unpickled(model: Model, pickled: bytes, *wide: Model) -> Fitted:
    parts = [part for whole in (model, *wide) for part in (whole, *whole.parts)]
    fields, worked_out, trial = pickling.loads(pickled, parts)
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
def _watched(model: Model, inference: Inference, state: InferenceState, key: Key) -> Array:
    return inference._watched(model, state, key)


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
