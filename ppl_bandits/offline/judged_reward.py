"""Matches a model's value with the reward that it predicts, as a hurdle's does the amount."""

import dataclasses
from collections.abc import Hashable

import jax
import numpy as np
from jax import Array

from ppl_bandits.fitting.data import read_data
from ppl_bandits.logs.log import Log, scored_reward
from ppl_bandits.modeling.derived.generation import observers_of
from ppl_bandits.modeling.derived.reward_moments import RewardMoments
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.read import as_read, probe_size
from ppl_bandits.modeling.reading.discovery import survey
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.tracing.compiling import compiled_quickly
from ppl_bandits.types import HostArray, ModelFunction, Numbers

_ROWS = 16
_ROUNDING = 1e-3  # relative, as of a constant that a model's author has worked out by hand


def judged_as(predictions: ModelFunction, log: Log) -> Log:
    """Return a log of several rewards with the one to judge by, if the model leaves no doubt.

    A model's value must be the mean of the judged reward, which rules out any with another mean.
    """
    parts = log._batch.reward
    if not isinstance(parts, dict) or len(parts) == 1 or "reward" in parts:
        return log
    model, batch = read_data(predictions, {"log": log})[:2]
    if model.unscorable:
        return log
    names = jax.tree.leaves({name: name for name in parts})  # in the order of the means
    is_mean = dict(zip(names, _is_mean_of_each(model, batch), strict=True))
    possible = [name for name in names if is_mean[name]]
    if not possible:
        possible = [x for x in names if is_mean[x] is None and _is_zero_under_a_flag(x, parts)]
    if len(possible) != 1:
        return log
    judged = log._batch._replace(reward=parts[possible[0]])
    return dataclasses.replace(log, _batch=judged, _parts=parts)


def check_predicts(model: Model, batch: Batch, log: Log) -> None:
    """Refuse a model whose value is plainly not the mean of the log's judged reward."""
    judged = scored_reward(log)
    caller, rows, reward = as_read(model)
    if "value" in survey(caller, rows, reward, probe_size(rows, model.num_arms)).deterministic:
        each = zip(jax.tree.leaves(batch.reward), _is_mean_of_each(model, batch), strict=True)
        answers = {is_mean for part, is_mean in each if np.array_equal(part, judged)}
        right = answers != {False}
    else:
        right = _observes(model, batch, judged)
    if not right:
        raise ValueError(
            "The value of the model in predictions is not the mean of the reward that the log is "
            "judged by, so its estimates would be on another scale. Let its site 'value' be that "
            "mean, or give read_log or agent.log the reward= that it predicts."
        )


def _observes(model: Model, batch: Batch, judged: HostArray) -> bool:
    """Tell whether the site "reward", whose mean is the value, sees the judged reward itself."""
    if "reward" not in model.observed:
        return True
    observers = observers_of(model)
    parts = zip(jax.tree.leaves(model.inputs.reward), jax.tree.leaves(batch.reward), strict=True)
    for variable, part in parts:
        if observers.get(variable) == "reward":
            return np.array_equal(part, judged)
    some = np.append(_spread(len(judged)), [judged.argmin(), judged.argmax()])
    seen = np.asarray(_observed(model, take(batch, some))).reshape(len(some), -1)
    return np.allclose(seen, judged[some, None], _ROUNDING)


def _is_mean_of_each(model: Model, batch: Batch) -> list[bool | None]:
    """Tell for each array of the reward whether the value is its mean; None if that is unknown."""
    rows = take(batch.rows, _spread(len(batch.weight)))
    value, means = map(np.asarray, _value_and_means(RewardMoments.of(model), rows))
    return [
        None if np.isnan(mean).all() else np.allclose(mean, value, _ROUNDING, 0, equal_nan=True)
        for mean in means.T[: len(jax.tree.leaves(batch.reward))]
    ]


def _spread(count: int) -> HostArray:
    return np.linspace(0, count - 1, _ROWS).astype(int)


def _is_zero_under_a_flag(name: Hashable, parts: dict[Hashable, Numbers]) -> bool:
    """Tell an amount that is 0 where nothing happened from one that holds a placeholder there."""
    amount = np.asarray(parts[name])
    flags = (np.asarray(x) for other, x in parts.items() if other != name)
    hidden = (flag == value for flag in flags for value in (0, 1))
    return any(rows.any() and not amount[rows].any() for rows in hidden)


def _some_latents(model: Model) -> dict[str, Array]:
    """Return latents with no symmetry, at which two quantities are not equal by chance."""
    centre, spread = model.typical()
    noise = random.normal(random.key_from_seed(0), centre.shape)
    return model.constrain(centre + 0.3 * spread.clip(max=1.0) * noise)


@compiled_quickly
def _observed(model: Model, batch: Batch) -> Array:
    known = model.given(_some_latents(model))
    variable = model.outputs.sites["reward"].value
    seen: Array = jax.vmap(lambda *row: model.on_row(variable, known, *row))(
        batch.rows, batch.reward
    )
    return seen


@compiled_quickly
def _value_and_means(known: RewardMoments, rows: Rows) -> tuple[Array, Array]:
    """Return the value `[rows]` and the means `[rows, parts]`."""
    latents = _some_latents(known.model)
    means, _ = jax.vmap(lambda row: known.of_row(latents, row))(rows)
    return known.model.value(latents, rows), means
