"""How a model's latents lie among those of the same function with more arms."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.reading.program import unpack
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch
from ppl_bandits.tracing.compiling import compiled_quickly
from ppl_bandits.types import AnyArray, Integers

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
    if not (nested and _agree(old, new, example)):
        raise ValueError(NOT_NESTED)


@compiled_quickly
def _agree(old: Model, new: Model, example: Batch) -> Array:
    centre, spread = new.typical()
    noise = random.normal(random.key_from_seed(0), centre.shape)
    large = new.constrain(centre + 0.3 * spread.clip(max=1.0) * noise)
    small = first_corner(large, old.shapes)
    rows, reward, _ = telling_row(example)

    def both(arm: Array) -> Array:
        pair = (old, small), (new, large)
        a, b = (m.row_log_likelihood(m.given(x), rows._replace(arm=arm), reward) for m, x in pair)
        return jnp.isclose(a, b, equal_nan=True)

    return jax.vmap(both)(jnp.arange(old.num_arms or 1)).all()


def first_corner(arrays: dict[str, AnyArray], shapes: Shapes) -> dict[str, AnyArray]:
    """Return the part of each array that a model with fewer arms has."""
    return {name: arrays[name][tuple(map(slice, shape))] for name, shape in shapes.items()}


def telling_row(example: Batch) -> Batch:
    """Return the example's row with 1 for each 0, which would hide what it multiplies."""
    rows: Batch = jax.tree.map(lambda x: jnp.where(x == 0, 1, x).astype(x.dtype), example)
    return take(rows, 0)


def carried(old: Shapes, new: Shapes) -> Integers:
    """Return the new packed position of each old packed element."""
    numbered = unpack(np.arange(sum(np.prod(shape, dtype=int) for shape in new.values())), new)
    return np.concatenate([np.ravel(numbered[n][tuple(map(slice, s))]) for n, s in old.items()])
