"""Checks the rows of a batch against a model."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ppl_bandits.inputs.occasions import Occasions
from ppl_bandits.modeling.guards.contract import check_reward_keys
from ppl_bandits.modeling.guards.missing import check_missing
from ppl_bandits.modeling.guards.rows import in_bounds, lossless, scaled_positively, supported
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch
from ppl_bandits.rounds.padding import padded
from ppl_bandits.tracing.compiling import compiled


class _Verdicts(NamedTuple):
    """Which rows pass each guard."""

    in_bounds: Array
    supported: dict[str, Array]
    scaled_positively: Array
    lossless: dict[str, Array]


@compiled
def _checked(model: Model, batch: Batch) -> _Verdicts:
    return _Verdicts(
        in_bounds=in_bounds(model, batch.rows, batch.reward),
        supported=supported(model, batch.rows, batch.reward),
        scaled_positively=scaled_positively(model, batch.rows, batch.reward),
        lossless=lossless(model, batch.reward),
    )


OUT_OF_RANGE = (
    "is out of range for an array in the model. Size the model's arrays by num_arms, and by the "
    "largest position, or index in context or features. A negative one is allowed only as padding "
    "that the model masks out, as in jnp.where(features >= 0, w[features], 0). "
    "To clamp an index on purpose, use jnp.clip."
)


def check_batch(model: Model, batch: Batch, origin: str, behind: Occasions | None = None) -> None:
    """Raise if a row indexes out of bounds, or has a gap or a reward that the model cannot take.

    `origin` is empty for data that a user gave to this one model. Other rows, such as an
    environment's, may serve several models, and so may hold rewards that this one does not read.
    `behind` holds the user's row behind each of the batch, for the messages.
    """
    given = behind or Occasions(
        np.arange(len(batch.weight)), batch.reward, np.asarray(batch.weight), None
    )

    def where(row: int | np.integer) -> str:
        return origin or f"in row {given.row[row]}"

    if not origin:
        check_reward_keys(model)
    batch = padded(batch)
    passed = jax.device_get(_checked(model, batch))
    real = batch.weight > 0
    for message, good in passed.lossless.items():
        if (bad := real & ~good).any():
            raise ValueError(f"A reward {where(bad.argmax())} does not fit. {message}")
    for name, good in passed.supported.items():
        if (bad := real & ~good).any():
            row = int(bad.argmax())
            form = model.forms[name]
            held = jax.tree.map(lambda x: x.tolist(), take(given.reward, row))
            each = "" if given.trials is None else " in each trial"
            raise ValueError(
                f"The reward {held}{given.of_trials(row)} {where(row)} is outside the support of "
                f"the site {name!r}: {form.family.__name__} needs {form.support}{each}. Correct "
                "the reward, or choose a distribution that can produce it."
            )
    check_missing(model, batch.rows, batch.reward, lambda row: where(row if real[row] else 0))
    if (bad := real & ~passed.scaled_positively).any():
        raise ValueError(
            f"The scale of a reward {where(bad.argmax())} is not positive. Correct the input that "
            "sets it."
        )
    if (bad := real & ~passed.in_bounds).any():
        row = int(bad.argmax())
        own = take(batch.rows, row)
        arm = f"arm {own.arm}" if own.slate is None else f"slate {own.slate.tolist()}"
        arm += "" if own.position is None else f" in position {own.position}"
        arm = f" ({arm})" if model.num_arms else ""
        raise ValueError(f"An index {where(row)}{arm} {OUT_OF_RANGE}")
