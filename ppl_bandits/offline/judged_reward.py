"""Finds which part of a reward a model's value predicts, as a hurdle's does the amount."""

import dataclasses
from collections.abc import Hashable

import jax
import numpy as np
from jax import Array

from ppl_bandits.fitting.data import read_data
from ppl_bandits.logs.log import Log, scored_reward
from ppl_bandits.modeling.derived.reward_moments import RewardMoments
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.compiling import compiled_quickly
from ppl_bandits.types import ModelFunction, Numbers

_ROWS = 16


def judged_as(predictions: ModelFunction, log: Log) -> Log:
    """Return a log of several rewards with the one to judge by, if the model leaves no doubt.

    A model's value must be the mean of the judged reward, which rules out any with another mean.
    """
    parts = log._batch.reward if isinstance(log._batch.reward, dict) else log._parts
    if parts is None or len(parts) == 1 or any(x.ndim > 1 for x in parts.values()):
        return log
    if "reward" in parts and log._parts is None:  # the user has said which
        return log
    model, batch = read_data(predictions, {"log": log})[:2]
    if model.unscorable or not isinstance(batch.reward, dict):
        return log
    rows = take(batch.rows, np.linspace(0, len(log) - 1, _ROWS).astype(int))
    value, means = map(np.asarray, _value_and_means(RewardMoments.of(model), rows))
    names = jax.tree.leaves({name: name for name in batch.reward})  # in the order of the means
    mean_of = dict(zip(names, means.T, strict=False))
    equal = [name for name, mean in mean_of.items() if np.allclose(mean, value, 1e-6, 0)]
    unknown = [name for name, mean in mean_of.items() if np.isnan(mean).all()]
    if log._parts is not None:
        if not any(np.array_equal(parts[name], scored_reward(log)) for name in (*equal, *unknown)):
            raise ValueError(
                "The value of the model in predictions is not the mean of the reward that the log "
                "is judged by. Pass agent.log another reward=, or use a model of that one."
            )
        return log
    possible = equal or [name for name in unknown if _is_zero_under_a_flag(name, parts)]
    if len(possible) != 1:
        return log
    judged = log._batch._replace(reward=parts[possible[0]])
    return dataclasses.replace(log, _batch=judged, _parts=parts)


def _is_zero_under_a_flag(name: Hashable, parts: dict[Hashable, Numbers]) -> bool:
    """Tell an amount that is 0 where nothing happened from one that holds a placeholder there."""
    amount = np.asarray(parts[name])
    flags = (np.asarray(x) for other, x in parts.items() if other != name)
    hidden = (flag == value for flag in flags for value in (0, 1))
    return any(rows.any() and not amount[rows].any() for rows in hidden)


@compiled_quickly
def _value_and_means(known: RewardMoments, rows: Rows) -> tuple[Array, Array]:
    """Return the value `[rows]` and the means `[rows, parts]`, at latents with no symmetry."""
    model = known.model
    centre, spread = model.typical()
    noise = random.normal(random.key_from_seed(0), centre.shape)
    latents = model.constrain(centre + 0.3 * spread.clip(max=1.0) * noise)
    means, _ = jax.vmap(lambda row: known.of_row(latents, row))(rows)
    return model.value(latents, rows), means
