"""How a model's latents lie among those of the same function with more arms."""

import numpy as np

from ppl_bandits.modeling.derived.sameness import agree_on_first_arms
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.reading.program import unpack
from ppl_bandits.rounds import Batch
from ppl_bandits.types import Integers

Shapes = dict[str, tuple[int, ...]]

NOT_NESTED = (
    "With one more arm, the model gives the old arms other latents, so what they have learnt "
    "cannot be kept. Put each arm's latents in a plate named 'arm', or use a method that refits, "
    "such as Laplace() or NUTS()."
)
OTHER_PLAN = "At this size Auto would change to another method. Name the method in the policy."


def check_nested(old: Model, new: Model, example: Batch) -> None:
    """Raise unless the old latents are the first corner of the new, and mean the same there."""
    nested = old.shapes.keys() == new.shapes.keys() and all(
        len(shape) == len(new.shapes[name]) and np.less_equal(shape, new.shapes[name]).all()
        for name, shape in old.shapes.items()
    )
    if not (nested and agree_on_first_arms(old, new, example, False)):
        raise ValueError(NOT_NESTED)


def carried(old: Shapes, new: Shapes) -> Integers:
    """Return the new packed position of each old packed element."""
    numbered = unpack(np.arange(sum(np.prod(shape, dtype=int) for shape in new.values())), new)
    return np.concatenate([np.ravel(numbered[n][tuple(map(slice, s))]) for n, s in old.items()])
