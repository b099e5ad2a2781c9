"""Reads a model together with the keyword data of `fit` and its relatives."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeGuard

import jax
import numpy as np

from ppl_bandits.fitting.arm_numbers import arm_numbers, checked_arms, checked_slates
from ppl_bandits.inputs.columns import (
    check_declared,
    encode,
    now_text,
    one_row,
    read_arms,
)
from ppl_bandits.inputs.containers import Table, is_list_like, unwrapped
from ppl_bandits.inputs.labels import aligned, check_not_by_arm
from ppl_bandits.inputs.levels import Categories, Draft, Settled, check_categories, level_counts
from ppl_bandits.inputs.names import Places, check_num_arms
from ppl_bandits.inputs.occasions import COUNTING, Occasions, read_occasions
from ppl_bandits.inputs.positions import read_positions, slate_members
from ppl_bandits.logs.log import Log, as_numbered, check_log, check_positions_read, in_log_order
from ppl_bandits.modeling.derived.learnt_prior import check_inputs, inherited_levels
from ppl_bandits.modeling.derived.totals import prove_totals
from ppl_bandits.modeling.derived.weighting import weighted
from ppl_bandits.modeling.guards.batches import check_batch
from ppl_bandits.modeling.guards.missing import blaming_gaps
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.read import probe_size, read_model
from ppl_bandits.modeling.reading.rewards import find_reward
from ppl_bandits.modeling.reading.signature import (
    ARGUMENTS,
    Caller,
    ContractError,
    check_not_its_own,
    parameters,
)
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch, LevelCounts, Rows
from ppl_bandits.rounds.slates import logged_slates
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Columns, Integers, ModelFunction, Name

_FEWEST_PLACES = 16
_USUAL_SLATE = 2  # the size at which a slate model is explained, if no slate shows another
_ANY_MODEL = ("arm", "position", "num_arms", "arms", "categories", "log", *COUNTING)


def is_listed(given: object) -> TypeGuard[Iterable[object]]:
    """Tell whether a user gave several things, and not a single number or text."""
    return is_list_like(given)


class Data(NamedTuple):
    """A model with its rows. The batch has at least one row, maybe padding."""

    model: Model
    batch: Batch
    arms: list[Name] | None
    """The arms' names, if the call gave them."""
    categories: Categories
    fixed: Columns | None
    """The features that `arms` gave them, if any."""
    given: tuple[Rows, Occasions]
    """The rows before their trials were spread out."""


class _Encoded(NamedTuple):
    arrays: dict[str, Any]
    counting: dict[str, object]
    """The weight and the trials, in the order of the arrays."""
    arms: list[Name] | None
    categories: Categories
    fixed: Columns | None = None


def read_data(
    function: ModelFunction,
    data: Mapping[str, object],
    *,
    complete: bool = True,
    shapes_only: bool = False,
    candidates: object = None,
) -> Data:
    """Read and check a model and its data.

    Unless `complete`, the arms and the rewards may be missing. With `shapes_only`, the inputs may
    also be those of a single decision. The model gets places for the levels of any `candidates`,
    which are more features.
    """
    named = parameters(function)
    data = {name: value for name, value in data.items() if value is not None}
    for name in data.keys() - {*named, *_ANY_MODEL}:
        own = name in ARGUMENTS
        fix = "Add it to the model" if own else "Bind other values with functools.partial"
        raise ValueError(
            f"The model's data is {', '.join(named)}, but got {name!r}. {fix}, or leave it out."
        )
    for name in data.keys() & {"arm", "position"} if "slate" in named else ():
        raise ValueError(f"The model takes whole slates. Pass slate=[rows, size], and not {name}.")
    counting = {name: unwrapped(name, data.get(name)) for name in COUNTING}
    check_not_its_own(function, counting)
    of_rows = data.keys() & {"arm", "slate", "reward"} or any(map(np.iterable, counting.values()))
    decision = shapes_only and not of_rows
    given, counting, arms, categories, fixed = (
        _from_log(function, data) if "log" in data else _from_keywords(function, data, decision)
    )
    if candidates is not None:
        offered = Settled(categories)
        encode("features", candidates, offered)
        for column in offered.keys() - categories.keys():
            raise now_text(column)
        categories = offered.whole()
    num_arms = _num_arms(data.get("num_arms"), arms, named)
    position = given.pop("position")
    present = given | {"num_arms": num_arms}
    for name in ("arm", "slate", "reward", "num_arms") if complete else ("num_arms",):
        if name in named and present[name] is None:
            raise ValueError(f"The model needs {name!r}, which the call lacks. Pass {name}=...")
    occasions = read_occasions(counting["weight"], counting["trials"], **given)
    count = len(occasions.row)
    given["arm"] = (
        np.zeros(count, int) if given["arm"] is None else checked_arms(given["arm"], num_arms)
    )
    given["position"] = read_positions(position, count)
    if "slate" in named:
        unknown_size = np.zeros((count, _USUAL_SLATE), int)
        given["slate"] = checked_slates(
            unknown_size if given["slate"] is None else given["slate"], num_arms
        )
        given["arm"] = given["slate"][:, 0]
    occasions = occasions.counted()
    if len(occasions.row) < count:
        given = take(given, occasions.row)
    given["reward"] = occasions.mean_reward
    if not len(occasions.row):  # NumPyro cannot run a plate over no rows
        # An empty list has no type, and whole numbers can serve as indices too.
        given = jax.tree.map(lambda x: np.ones((1, *x.shape[1:]), int), given)
        given |= jax.tree.map(np.zeros_like, {n: given[n] for n in ("arm", "position", "slate")})
    reward = given.pop("reward")
    for leaf in jax.tree.leaves(reward):
        if leaf.shape[1:] == (1,):
            raise ValueError(
                f"reward is a column of shape {leaf.shape}, which would broadcast against the "
                "rows. Pass shape [rows], for example with reward.ravel()."
            )
    rows = Rows(**given)
    check_inputs(function, rows, categories)
    # An agent starts with spare places, and a call with no rows has no levels to count.
    unknown = decision or not len(occasions.row)
    capacities = {c: max(len(x), _FEWEST_PLACES) for c, x in categories.items() if unknown}
    with blaming_gaps(rows):
        model = _read_model(function, rows, reward, num_arms, level_counts(categories, capacities))
    if occasions.trials is not None:
        prove_totals(model)  # even with no rows
    batch = Batch(model.taken(rows), reward, np.zeros(1))
    behind = None
    if len(occasions.row):
        batch, behind = weighted(model, batch.rows, occasions)
    if reward is not None:
        check_batch(model, batch, "", behind)
    return Data(model, batch, arms, categories, fixed, (rows, occasions))


def _read_model(
    function: ModelFunction,
    rows: Rows,
    reward: Columns | None,
    num_arms: int | None,
    levels: LevelCounts,
) -> Model:
    """Read a model, and name the cause if it fails because it takes one reward and got a dict."""
    try:
        return read_model(function, rows, reward, num_arms, "the call", levels)
    except ContractError as error:
        form = _reward_form(function, rows, num_arms, levels)
        if reward is None or form is None or isinstance(reward, dict) == isinstance(form, dict):
            raise
        if isinstance(form, dict):
            raise ContractError(
                f"The model takes a reward in the parts {list(form)}, but got one array. Pass "
                f"reward as a dict of those, or give read_log reward={list(form)}."
            ) from error
        raise ContractError(
            f"The model takes one reward, but got a dict of {list(reward)}. Pass that column by "
            "itself, or give read_log one name as reward= in place of a list."
        ) from error


def _reward_form(
    function: ModelFunction, rows: Rows, num_arms: int | None, levels: LevelCounts
) -> Columns | None:
    """Return a reward of the form that the model takes, if that can be found."""
    try:
        caller = Caller(function, rows, num_arms, "the call", levels)
        return find_reward(caller, rows, probe_size(rows, num_arms))
    except ContractError:
        return None


def _from_log(function: ModelFunction, data: Mapping[str, object]) -> _Encoded:
    named = parameters(function)
    log = data["log"]
    check_log(log)
    assert isinstance(log, Log)
    if others := sorted(data.keys() - {"log", "arms", "num_arms", *COUNTING}):
        raise ValueError(f"log takes the place of all the data, so leave {others[0]} out.")
    check_positions_read(log, named)
    log = as_numbered(log)
    rows = log._batch.rows
    categories = check_categories(log.categories)
    arms = log.arms
    fixed = None
    if "arms" in data:
        arms, fixed = read_arms(data["arms"], categories)
        rows = rows._replace(arm=_renumbered(log, arms))
    else:
        _check_numbered_alike(log, data.get("num_arms"))
    if fixed is not None:
        if rows.features is not None:
            raise ValueError("The log has features of its own. Pass arms as a list of names.")
        rows = rows._replace(features=take(fixed, rows.arm))
    rows = rows._replace(position=log._position)
    arrays: dict[str, Any] = {
        n: x if n in (*named, "arm", "position") else None for n, x in rows._asdict().items()
    }
    counting = in_log_order(log, **{name: data.get(name) for name in COUNTING})
    if log._trials is not None:
        if counting["trials"] is not None:
            raise ValueError("The log has its own trials, from read_log, so leave trials out.")
        counting["trials"] = log._trials
    count = _num_arms(data.get("num_arms"), arms, named)
    rows = Rows(**arrays)
    if "slate" not in named:
        reward = logged_reward(function, log, rows, count, level_counts(categories))
        return _Encoded(arrays | {"reward": reward}, counting, arms, categories, fixed)
    slates, first = logged_slates(log._batch._replace(rows=rows))
    reward = take(logged_reward(function, log, slates.rows, count, level_counts(categories)), first)
    counting = {n: np.asarray(x)[first] if is_listed(x) else x for n, x in counting.items()}
    return _Encoded(slates.rows._asdict() | {"reward": reward}, counting, arms, categories, fixed)


def logged_reward(
    function: ModelFunction, log: Log, rows: Rows, num_arms: int | None, levels: LevelCounts
) -> Columns:
    """Return a log's reward for a model, which may need more or less than what is judged."""
    reward: Columns = log._batch.reward
    parts = reward if isinstance(reward, dict) and "reward" in reward else log._parts
    if parts is None:
        return reward
    form = _reward_form(function, rows, num_arms, levels)
    if not isinstance(form, dict):
        return reward
    # A part called "reward" may be there only to judge policies by.
    return {name: x for name, x in parts.items() if name in form or name != "reward"}


def _renumbered(log: Log, arms: list[Name]) -> Integers:
    """Return the place in `arms` of each row's arm."""
    names = list(dict.fromkeys(log.arms))
    place = dict(zip(names, Places.of(arms).find_written(names), strict=True))
    played = log._batch.rows.arm
    numbers: Integers = np.array([place[name] for name in log.arms])[played]
    if numbers.min() < 0:
        raise ValueError(
            f"The log plays {log.arms[played[numbers.argmin()]]!r}, which is not among the arms "
            f"{arms[:20]}. Add it to arms, or leave its rows out."
        )
    return numbers


def _check_numbered_alike(log: Log, num_arms: object) -> None:
    """Refuse arms that look like a model's own numbers, if a gap among them would shift those."""
    if num_arms is None or log._roster is not None or log.arms == list(range(len(log.arms))):
        return
    count = check_num_arms(num_arms)
    if all(type(name) is int and 0 <= name < count for name in log.arms):
        raise ValueError(
            f"The log has the arms {log.arms[:20]}, which would be numbered 0, 1, 2, ... If they "
            f"are the model's own numbers, pass arms=range({count}) in place of num_arms."
        )


def _from_keywords(function: ModelFunction, data: Mapping[str, object], decision: bool) -> _Encoded:
    named = parameters(function)
    categories = Draft(check_categories(data.get("categories")), inherited_levels(function))
    arms, fixed = read_arms(data["arms"], categories) if "arms" in data else (None, None)
    if fixed is not None and "features" in data:
        raise ValueError("The arms have fixed features, from `arms`. Leave features out.")
    names = "arm", "slate", "reward", "context", "features", "position", *COUNTING
    given = {name: data.get(name) for name in names}
    if decision:
        given = {name: unwrapped(name, x) for name, x in given.items()}
        if _is_one_occasion(given["context"], arms is not None):
            given["context"] = one_row("context", given["context"])
    else:
        given = aligned(**given)
    arm = given.pop("arm")
    slate = given.pop("slate")
    position = given.pop("position")
    reward = given.pop("reward")
    counting = {name: given.pop(name) for name in COUNTING}
    if isinstance(reward, Table | pd.DataFrame) and len(list(reward)) == 1:
        raise ValueError("reward is a table of one column. Pass the column itself, or a dict.")
    arrays = {name: encode(name, x, categories) for name, x in given.items()}
    arrays["reward"] = encode("reward", reward, None)
    arrays["arm"] = None if arm is None else arm_numbers(arm, arms)
    if arm is not None:
        check_not_by_arm(arm, given | counting | {"reward": reward})
    arrays["slate"] = None
    if slate is not None:
        played, size = slate_members("slate", slate)
        arrays["slate"] = arm_numbers(played, arms).reshape(-1, size or _USUAL_SLATE)
    played_arms = arrays["arm"] if slate is None else arrays["slate"]
    if fixed is not None and "features" in named:
        arrays["features"] = fixed if played_arms is None else take(fixed, played_arms)
    if "slate" in named and slate is None:  # the features are those of a decision's candidates
        arrays["features"] = jax.tree.map(
            lambda x: x[:, None].repeat(_USUAL_SLATE, 1), arrays["features"]
        )
    check_declared(categories, context=arrays["context"], features=fixed or arrays["features"])
    if decision:  # one context goes with several candidates
        count = max(map(len, jax.tree.leaves(arrays)), default=0)
        arrays = jax.tree.map(lambda x: np.resize(x, (count, *x.shape[1:])), arrays)
    return _Encoded(arrays | {"position": position}, counting, arms, categories.whole(), fixed)


def _is_one_occasion(context: object, like_an_agent: bool) -> bool:
    """Tell a single context from rows of them. A vector is one only beside an agent's `arms`."""
    if isinstance(context, Table | pd.DataFrame | None):
        return False
    if isinstance(context, Mapping):
        return not all(map(is_list_like, context.values()))
    if not is_listed(context):
        return True
    if isinstance(context, pd.Series) and any(isinstance(x, str) for x in context.index):
        return True
    return like_an_agent and not any(map(is_list_like, context))


def _num_arms(
    given: object, arms: list[Name] | None, named: Mapping[str, inspect.Parameter]
) -> int | None:
    if given is None and arms is not None:
        return len(arms)
    if given is None and "num_arms" in named:
        given = named["num_arms"].default
    return None if given is None or given is inspect.Parameter.empty else check_num_arms(given)
