"""One method for each independent part of a model."""

from collections.abc import Iterable, Iterator, Sequence

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import block_diag

from ppl_bandits.inference.base import Draws, Inference, Piece
from ppl_bandits.inference.nesting import OTHER_PLAN, NotCarriedError
from ppl_bandits.inference.refits import LazyInference, deferring
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.reading.program import unpack
from ppl_bandits.numerics import random
from ppl_bandits.rounds import Batch, Problems, joined
from ppl_bandits.types import Key

State = tuple[object, ...]
"""The state of each part's method."""


class Composed(LazyInference[State]):
    """The `methods` of a model's `parts`, in order."""

    methods: tuple[Inference, ...]

    @classmethod
    def of(cls, methods: Iterable[Inference]) -> "Composed":
        """Join the prepared methods of the parts, and take over their refits."""
        return cls(tuple(map(deferring, methods)))

    @property
    def name(self) -> str:
        """What results call this method: by the parts that are not exact, if there are any."""
        names = sorted({method.name for method in self.methods if not method._exact})
        return " and ".join(names) or "Conjugate"

    @property
    def _exact(self) -> bool:
        return all(method._exact for method in self.methods)

    def _each(
        self, model: Model, state: State, key: Key
    ) -> Iterator[tuple[Inference, Model, object, Key]]:
        return zip(self.methods, model.parts, state, random.split(key, len(state)), strict=True)

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return each part's first state."""
        return tuple(
            m.init(part, plan, k) for m, part, _, k in self._each(model, self.methods, key)
        )

    def absorb(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Give the batch to every part."""
        return _gathered(
            [
                m.update(part, own, batch, fade, k)
                for m, part, own, k in self._each(model, state, key)
            ]
        )

    def refit_if_due(self, model: Model, state: State, key: Key) -> tuple[State, Problems]:
        """Refit the parts that are due."""
        results = []
        for method, part, own, key_part in self._each(model, state, key):
            if isinstance(method, LazyInference):
                results.append(method.refit_if_due(part, own, key_part))
            else:
                results.append((own, {}))
        return _gathered(results)

    def carried(
        self, model: Model, plan: Plan, old: Model, state: State, key: Key
    ) -> tuple[State, Problems]:
        """Carry each part over."""
        each = zip(self._each(model, state, key), old.parts, strict=True)
        return _gathered(
            [m.grown(part, plan, before, own, k) for (m, part, own, k), before in each]
        )

    def _check_growth(self, model: Model, old: Model, state: State, example: Batch) -> None:
        if [list(part.forms) for part in model.parts] != [list(part.forms) for part in old.parts]:
            raise NotCarriedError(OTHER_PLAN)
        for method, part, before, own in zip(
            self.methods, model.parts, old.parts, state, strict=True
        ):
            method._check_growth(part, before, own, example)

    def forget(self, model: Model, plan: Plan, state: State, arms: Array, key: Key) -> State:
        """Have each part forget the arms."""
        return tuple(
            m.forget(part, plan, own, arms, k) for m, part, own, k in self._each(model, state, key)
        )

    def sample(self, model: Model, state: State, key: Key) -> Latents:
        """Return one draw of every part."""
        draws = (m.sample(part, own, k) for m, part, own, k in self._each(model, state, key))
        return {name: x for draw in draws for name, x in draw.items()}

    def sample_many(self, model: Model, state: State, key: Key, count: int) -> Latents:
        """Return `count` draws of every part."""
        draws = (
            m.sample_many(part, own, k, count) for m, part, own, k in self._each(model, state, key)
        )
        return {name: x for draw in draws for name, x in draw.items()}

    def examine(self, model: Model, state: State, key: Key, count: int) -> Draws:
        """Return every part's draws, laid out as the chains of the last part if it has any."""
        *others, (method, part, own, last_key) = self._each(model, state, key)
        last = method.examine(part, own, last_key, count)
        shape = last.z.shape[:2]
        total = shape[0] * shape[1]
        # A part that keeps chains gives the draws that it has, which may be another number.
        found = [jnp.resize(m.examine(p, s, k, total).z, (*shape, p.dim)) for m, p, s, k in others]
        return Draws(_in_order(model, jnp.concatenate([*found, last.z], -1)), None, last.stats)

    def moments(self, model: Model, state: State) -> tuple[Array, Array] | None:
        """Return the parts' moments side by side, if all have them."""
        each = zip(self.methods, model.parts, state, strict=True)
        found = [x for m, part, own in each if (x := m.moments(part, own)) is not None]
        if len(found) < len(state):
            return None
        means, roots = zip(*found, strict=True)
        return _in_order(model, jnp.concatenate(means)), _in_order(model, block_diag(*roots).T).T

    def _pieces(self, model: Model, state: State) -> list[Piece]:
        each = zip(self.methods, model.parts, state, strict=True)
        return [piece for method, part, own in each for piece in method._pieces(part, own)]


def _gathered(results: Sequence[tuple[object, Problems]]) -> tuple[State, Problems]:
    return tuple(state for state, _ in results), joined(*(report for _, report in results))


def _in_order(model: Model, z: Array) -> Array:
    """Put a last axis that holds one part's latents after another's in the model's order."""
    named = unpack(
        z, {name: shape for part in model.parts for name, shape in part.free_shapes.items()}
    )
    return jnp.concatenate([named[name].reshape(*z.shape[:-1], -1) for name in model.shapes], -1)
