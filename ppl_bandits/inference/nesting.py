"""How a model's latents lie among those of the same function with more arms or more levels."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping

import numpy as np

from ppl_bandits.modeling.derived.placing import Placement, Runs, fits_within, old_part
from ppl_bandits.modeling.derived.sameness import agree_on_first_arms
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.reading.program import packed_size, unpack
from ppl_bandits.rounds import Batch
from ppl_bandits.types import Integers

Shapes = dict[str, tuple[int, ...]]

NOT_NESTED = (
    "With one more arm, the model gives the old arms other latents, so what they have learnt "
    "cannot be kept. Put each arm's latents in a plate named 'arm', or use a method that refits, "
    "such as Laplace() or NUTS()."
)
OTHER_PLAN = "At this size Auto would change to another method. Name the method in the policy."
_PLACEMENT = contextvars.ContextVar[Placement | None]("placement", default=None)


class NotCarriedError(ValueError):
    """A state cannot be carried over to a larger model, which has to learn all the rows again."""


@contextlib.contextmanager
def placed(placement: Placement | None) -> Iterator[None]:
    """Have growth within a block follow a placement of levels. More arms need none."""
    token = _PLACEMENT.set(placement)
    try:
        yield
    finally:
        _PLACEMENT.reset(token)


def placement_in_force() -> Placement | None:
    """Return that of the block, if it is the levels that grow."""
    return _PLACEMENT.get()


def check_nested(old: Model, new: Model, example: Batch) -> None:
    """Raise unless the old latents lie among the new, and mean the same there."""
    if (placement := placement_in_force()) is not None:
        nested = placement.same_rows
    else:
        nested = (
            old.shapes.keys() == new.shapes.keys()
            and all(fits_within(shape, new.shapes[name]) for name, shape in old.shapes.items())
            and bool(agree_on_first_arms(old, new, example, False))
        )
    if not nested:
        raise ValueError(NOT_NESTED)


def carried(old: Shapes, new: Shapes, runs: Mapping[str, Runs] | None = None) -> Integers:
    """Return the new packed position of each old packed element."""
    if runs is None:
        placement = placement_in_force()
        runs = {} if placement is None else placement.latents
    numbered = unpack(np.arange(packed_size(new)), new)
    return np.concatenate([np.ravel(x) for x in old_part(numbered, old, runs).values()])
