"""Refuses a worker whose arms or policy contradict the experiment that it joins."""

import dataclasses
import json
import numbers
import reprlib

import jax
import numpy as np

from ppl_bandits.agent.state.arm_table import ArmTable
from ppl_bandits.agent.state.snapshot import Setup
from ppl_bandits.inputs.columns import conform
from ppl_bandits.inputs.levels import Draft, check_categories
from ppl_bandits.inputs.names import normal_form
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.base import Policy

_FIX = "Leave arms out to join it as it is, or start another experiment with name=."


def options_of(policy: Policy) -> str:
    """Return, as JSON, a policy's kind and plain options. Its model is compared in other ways."""
    # A user's own class may be renamed, so the kind is the library's nearest one.
    own = (kind for kind in type(policy).__mro__ if kind.__module__.startswith("ppl_bandits."))
    options: dict[str, object] = {"policy": next(own).__name__}
    for field in dataclasses.fields(policy):
        option = getattr(policy, field.name)
        if option is None or isinstance(option, str | bool):
            options[field.name] = option
        elif isinstance(option, numbers.Real):
            options[field.name] = float(option)
        else:
            options[field.name] = "an object of its own"
    return json.dumps(options)


def check_options(policy: Policy, stored: str) -> None:
    """Raise unless a policy has the options that were `stored`, as far as both have any."""
    known = json.loads(stored)
    for name, own in json.loads(options_of(policy)).items():
        if known.get(name, own) != own:
            raise ValueError(
                f"The experiment has {name}={known[name]!r}, but this worker's policy has {own!r}. "
                "Join with the experiment's policy. To change it, then call switch() on one worker."
            )


def check_categories_agree(setup: Setup, categories: object) -> None:
    """Raise if a worker declares other levels than a column has."""
    for column, levels in check_categories(categories).items():
        known = setup.categories.get(column)
        if known is None or known.open != levels.open or not (known.open or known == levels):
            has = "no levels" if known is None else "open levels" if known.open else known
            raise ValueError(
                f"The experiment has {reprlib.repr(has)} for the column {column!r}, which "
                "categories contradicts. Leave categories out, or start another experiment with "
                "name=."
            )


def check_arms(setup: Setup, arms: object, levels: Draft) -> None:
    """Raise unless the experiment has had these arms. Later changes need not be listed."""
    given = ArmTable.of(arms, levels)
    table = setup.arms
    # A name that was removed and added again has several slots, and the given order picks one.
    rest = iter(enumerate(map(normal_form, table.names)))
    slots = [next((n for n, x in rest if x == normal_form(name)), -1) for name in given.names]
    listed = set(map(normal_form, given.names))
    first = range(setup.first_arms)
    missing = [n for n in first if table.active[n] and normal_form(table.names[n]) not in listed]
    if -1 in slots or missing:
        reordered = not missing and -1 not in table.latest_slot_of.find(given.names)
        raise ValueError(
            f"The experiment has the arms {list(table.slot_of)[:20]}, but got {given.names[:20]}"
            f"{', in another order' if reordered else ''}. {_FIX} To change its arms, call "
            "add_arm or remove_arm."
        )
    if given.features is not None:
        _check_features(table, given, slots)


def _check_features(table: ArmTable, given: ArmTable, slots: list[int]) -> None:
    if table.features is None:
        raise ValueError(f"The experiment's arms have no fixed features, but these do. {_FIX}")
    try:
        own = conform("features", given.features, table.features)
    except ValueError as error:
        raise ValueError(f"The experiment's arms have other features. {error} {_FIX}") from error
    returned = table.latest_slot_of.find(given.names)
    agrees = np.zeros(len(slots), bool)
    for candidates in (slots, returned):
        known = take(table.features, np.array(candidates))
        # A table that has been through a CSV file may differ in its last digits.
        same = jax.tree.map(lambda x, y: np.isclose(x, y, 1e-12, 0, equal_nan=True), own, known)
        agrees |= np.hstack([x.reshape(len(x), -1) for x in jax.tree.leaves(same)]).all(-1)
    if not agrees.all():
        raise ValueError(
            f"The experiment's arm {given.names[agrees.argmin()]!r} has other features than those "
            f"given. {_FIX}"
        )
