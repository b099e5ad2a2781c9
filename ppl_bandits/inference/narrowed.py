"""Shows the posterior of a model with spare places as that of the arms and levels there are."""

from collections.abc import Mapping

import equinox as eqx
import jax
from jax import Array

from ppl_bandits.inference.base import Draws, Inference, Piece, Selector
from ppl_bandits.inference.nesting import carried
from ppl_bandits.modeling.derived.placing import Runs, old_part
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.numerics.square_root import compress
from ppl_bandits.rounds import Batch
from ppl_bandits.types import AnyArray, Integers, Key


class Narrowed(Selector):
    """Reads the state of `method`, which was fitted to `wide`. It learns nothing itself."""

    method: Inference
    wide: Model = eqx.field(static=True)
    runs: tuple[tuple[str, Runs], ...] = eqx.field(static=True, default=())
    """Where the real levels' latents lie among those of `wide`."""

    @property
    def name(self) -> str:
        """What results call this method."""
        return self.method.name

    def sample(self, model: Model, state: object, key: Key) -> Latents:  # type: ignore[override]
        """Return one posterior draw."""
        return real_part(self, self.method.sample(self.wide, state, key), model)

    def sample_many(self, model: Model, state: object, key: Key, count: int) -> Latents:
        """Return `count` draws, stacked along a first axis."""
        draws = self.method.sample_many(self.wide, state, key, count)
        return jax.vmap(lambda draw: real_part(self, draw, model))(draws)

    def examine(self, model: Model, state: object, key: Key, count: int) -> Draws:
        """Return the method's draws, whose density would be that of the spare arms too."""
        z, _, stats = self.method.examine(self.wide, state, key, count)
        return Draws(z[..., self._kept(model)], None, stats)

    def moments(self, model: Model, state: object) -> tuple[Array, Array] | None:
        """Return the unconstrained mean and a `root` of the covariance, if they have a formula."""
        if (found := self.method.moments(self.wide, state)) is None:
            return None
        kept = self._kept(model)
        return found[0][kept], compress(found[1][kept].T).T

    def _kept(self, model: Model) -> Integers:
        return carried(model.free_shapes, self.wide.free_shapes, dict(self.runs))

    def _rows(self, state: object) -> Batch | None:
        return self.method._rows(state)

    def _pieces(self, model: Model, state: object) -> list[Piece]:
        return self.method._pieces(self.wide, state)


def real_part(
    inference: Inference, arrays: Mapping[str, AnyArray], model: Model
) -> dict[str, AnyArray]:
    """Return the part that `model` has of arrays like the latents that `inference` has fitted."""
    runs = dict(inference.runs) if isinstance(inference, Narrowed) else {}
    return old_part(arrays, model.shapes, runs)
