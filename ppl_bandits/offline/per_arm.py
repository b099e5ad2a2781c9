"""A target's chances and the predicted rewards, as `[rows or 1, candidates]` of a log's offers."""

import warnings
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import NDArray

from ppl_bandits.agent import deciding
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.core import Core, Request
from ppl_bandits.agent.roster import Menu
from ppl_bandits.fitting.fit import fit_batch, plan_for
from ppl_bandits.inference.auto import Auto
from ppl_bandits.inference.base import Inference
from ppl_bandits.logs.inputs import decode, encode
from ppl_bandits.logs.log import Log, Offers, sorted_names
from ppl_bandits.modeling.batches import padded
from ppl_bandits.modeling.data import as_array, read_data
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.signature import parameters
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, take
from ppl_bandits.policies.base import Policy
from ppl_bandits.policies.learner import ModelPolicy
from ppl_bandits.rounds import Candidates, InferenceWarning

_FOLDS = 3
_TARGET_DRAWS = 2_000_000  # over all occasions; the noise of a small tally averages out


def _by_arm(name: str, given: Any, log: Log, fill: float) -> NDArray[Any]:
    """Return `[rows or 1, arms]`, matching by name where there are names."""
    given = pd.Series(given) if isinstance(given, Mapping) else given
    if isinstance(given, pd.Series | pd.DataFrame):
        table_like: Any = given
        names = given.axes[-1]
        known = names.isin(log.arms)
        if not (isinstance(names, pd.RangeIndex) and len(names) == len(log.arms)) or known.all():
            stray = ~known & np.atleast_2d(given.to_numpy() != 0).any(0) & (fill == 0)
            absent = [arm for arm in log.arms if arm not in names and fill != 0]
            if stray.any() or absent:
                fault = (
                    f"lacks the arm {absent[0]!r}"
                    if absent
                    else f"plays {names[stray][0]!r}, which the log lacks"
                )
                raise ValueError(f"{name} {fault}. The log's arms are {log.arms[:20]}.")
            given = table_like.reindex(log.arms, axis=given.ndim - 1, fill_value=fill)
    table = as_array(name, given).astype(float, copy=False)
    if table.shape not in ((len(log.arms),), (len(log), len(log.arms))):
        raise ValueError(
            f"{name} must have shape ({len(log.arms)},) or ({len(log)}, {len(log.arms)}), in the "
            f"order of log.arms, but has {table.shape}."
        )
    return np.atleast_2d(table)


def _by_candidate(table: NDArray[Any], offers: Offers) -> NDArray[Any]:
    pool = offers.pool if len(offers.arm) > 1 else slice(None)
    return np.asarray(np.take_along_axis(table, offers.arm[pool], -1) * offers.eligible[pool])


def target_chances(target: Any, log: Log) -> NDArray[Any]:
    """Return the target's chance of choosing each candidate."""
    if isinstance(target, Policy):
        raise ValueError(
            "target must be an Agent or probabilities. Use pb.replay for a policy that learns."
        )
    if isinstance(target, Agent):
        with target._lock:
            return _agent_chances(target._core, log)
    table = _by_arm("target", target, log, 0.0)
    if (bad := (table < 0).any(-1) | (np.abs(table.sum(-1) - 1) > 1e-4)).any():
        raise ValueError(
            f"target must be probabilities that add up to 1, but row {bad.argmax()} adds up to "
            f"{table[bad.argmax()].sum():g} or has a negative entry."
        )
    chances = _by_candidate(table, log._offers)
    total = chances.sum(-1, keepdims=True)
    if (bad := total[:, 0] <= (0 if len(table) == 1 else 1 - 2e-4)).any():
        raise ValueError(
            f"In row {bad.argmax()}, target plays arms that were not eligible. Give them "
            "probability 0."
        )
    return np.asarray(chances / total)


def check_features(offers: Offers) -> None:
    """Raise unless every candidate's features are known."""
    if offers.features is None:
        raise ValueError(
            "The model needs the features of every eligible arm, which the log lacks. Pass "
            "read_log a DataFrame indexed by arm as features=."
        )


def _agent_chances(core: Core, log: Log) -> NDArray[Any]:
    roster, offers, categories = core.roster, log._offers, dict(core.categories)
    # A file cannot tell the name "1" from the number 1.
    logged = {str(name): name for name in log.arms} | {name: name for name in log.arms}
    slot_of = {logged.get(name, name): slot for name, slot in roster.slot_of.items()}
    if strangers := sorted_names(slot_of.keys() - log.arms):
        raise ValueError(
            f"The agent plays {strangers[0]!r}, which the log lacks. Remove that arm from it."
        )
    slot = np.array([slot_of.get(name, -1) for name in log.arms])[offers.arm]
    eligible, slot = offers.eligible & (slot >= 0), np.maximum(slot, 0)
    if (bad := eligible.sum(-1)[offers.pool] == 0).any():
        raise ValueError(
            f"In row {bad.argmax()}, none of the agent's arms was eligible. Leave that row out."
        )
    takes = parameters(core.policy.model) if isinstance(core.policy, ModelPolicy) else {}
    known = core.brain and core.brain.example.rows

    def recoded(name: str, inputs: Any) -> Any:
        """Give the agent the columns that it knows, with text in its own codes."""
        wanted = getattr(known, name, None)
        if isinstance(wanted, dict) and isinstance(inputs, dict):
            inputs = {column: x for column, x in inputs.items() if column in wanted}
        elif isinstance(wanted, np.ndarray) and isinstance(inputs, dict):
            columns = [
                x.astype(float) for x in map(inputs.__getitem__, getattr(log._batch.rows, name))
            ]
            inputs = columns[0] if wanted.ndim == 1 and len(columns) == 1 else np.stack(columns, -1)
        return encode(name, decode(name, inputs, log.categories), categories)

    context = recoded("context", log._batch.rows.context) if "context" in takes else None
    features = take(roster.features, slot)
    if "features" in takes and features is None:
        check_features(offers)
        features = recoded("features", offers.features)
    if known and not takes:  # a policy without a model ignores the inputs that it logs
        context, features = None, None
        brain = core.brain
    else:
        brain, context, features = core.fitted_to(slot, context, features, lead=2)
    assert brain is not None
    menu, several = Menu(slot, eligible, features), len(slot) > 1
    if context is not None and several:
        menu = take(menu, offers.pool)
    count = len(slot) if context is None else len(log)
    draws = int(np.clip(_TARGET_DRAWS // count, 16, 100_000))
    chances = deciding.chances(core, Request(brain, categories, menu, context, count), draws)
    return chances[offers.pool] if context is None and several else chances


def predicted_rewards(predictions: Any, log: Log, seed: int) -> NDArray[Any]:
    """Return each candidate's expected reward."""
    if not callable(predictions):
        return _by_candidate(_by_arm("predictions", predictions, log, np.nan), log._offers)
    takes, offers = parameters(predictions), log._offers
    data = {name: x for name, x in log._batch.rows._asdict().items() if name in (*takes, "arm")}
    if "features" in takes:
        check_features(offers)
    model, batch = read_data(
        predictions, data | {"reward": log._batch.reward, "num_arms": len(log.arms)}
    )
    if model.unscorable:
        raise ValueError(model.unscorable)
    batch = padded(batch)
    method = Auto().prepare(model, plan_for(batch))
    fold = np.random.default_rng(seed).permutation(len(batch.weight)) % _FOLDS
    pools = offers.arm, offers.features if "features" in takes else None
    expected = np.zeros((len(log), offers.arm.shape[1]))
    problems: dict[str, None] = {}
    for number, key in enumerate(random.split(random.key_from_seed(seed), _FOLDS)):
        fitted = fit_batch(
            model, method, batch._replace(weight=batch.weight * (fold != number)), key
        )
        problems |= dict.fromkeys(fitted.health.problems)
        own = np.flatnonzero(fold[: len(log)] == number)
        index = np.resize(own, -(-len(fold) // _FOLDS))  # the same length in every fold
        found = _means(
            model,
            method,
            fitted.state,
            pools,
            offers.pool[index],
            take(batch.rows.context, index),
            key,
        )
        expected[own] = np.asarray(found)[: len(own)]
    for message in problems:
        warnings.warn(
            f"In the fit behind the predictions: {message}", InferenceWarning, stacklevel=4
        )
    return expected


@eqx.filter_jit
def _means(
    model: Model, method: Inference, state: Any, pools: Any, pool: Any, context: Any, key: Array
) -> Array:
    def mean(occasion: Any) -> Array:
        arm, features = take(pools, occasion[0])
        return method.mean_value(model, state, Candidates(arm, occasion[1], features).rows, key)

    size = sum(x[0].size for x in jax.tree.leaves(pools))
    return in_batches(mean, (pool, context), 256 * size)
