"""Picks a model's context out of attributes that were gathered with no model in mind."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ppl_bandits.agent.state.growing import first_row
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.inputs.columns import encode
from ppl_bandits.modeling.read import probe_size
from ppl_bandits.modeling.reading.rewards import find_reward
from ppl_bandits.modeling.reading.signature import Caller, parameters
from ppl_bandits.policies.learner import ModelPolicy
from ppl_bandits.rounds import Rows


def context_in(store: DecisionStore, attributes: Mapping[str, object]) -> object:
    """Return the agent's context, or raise if one of its columns is not among the attributes."""
    program = store.snapshot.program
    if program is None:
        return {name: attributes[name] for name in _read_by_the_model(store, attributes)} or None
    known = program.example.rows.context
    if known is None:
        return None
    columns = list(known) if isinstance(known, dict) else ["context"]
    for column in columns:
        if column not in attributes:
            raise ValueError(f"The attribute {column!r} is missing. The model needs {columns}.")
    if not isinstance(known, dict):
        return attributes["context"]
    return {column: attributes[column] for column in columns}


class _Watched(dict[Hashable, Any]):
    """A context that notes the columns which a model asks for, or all if it goes through them."""

    def __init__(self, columns: Mapping[Hashable, Any], read: set[Hashable]) -> None:
        super().__init__(columns)
        self._columns = columns
        self._read = read

    def __getitem__(self, column: Hashable) -> Any:
        self._read.add(column)
        return self._columns[column]

    def __contains__(self, column: object) -> bool:
        self._read.add(column)
        return column in self._columns

    def get(self, column: Hashable, default: Any = None) -> Any:
        return self[column] if column in self else default  # noqa: SIM401

    def _whole(self) -> Mapping[Hashable, Any]:
        self._read.update(self._columns)
        return self._columns

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._whole())

    def keys(self) -> Any:
        return self._whole().keys()

    def values(self) -> Any:
        return self._whole().values()

    def items(self) -> Any:
        return self._whole().items()


def _read_by_the_model(store: DecisionStore, attributes: Mapping[str, object]) -> list[str]:
    """Trace the model on all the attributes that could be columns, and see which it takes."""
    snapshot = store.snapshot
    policy, arms, *_ = snapshot.setup
    if not isinstance(policy, ModelPolicy) or "context" not in parameters(policy.model):
        return []
    categories = store.vocabulary.draft(snapshot)
    columns: dict[str, Any] = {}
    for name, value in attributes.items():
        with contextlib.suppress(ValueError):  # as for an object within the attributes
            if not isinstance(value, Mapping):
                columns |= encode("context", {name: [value]}, categories)
    offer = Rows(arms.everything.arm, columns, arms.everything.features)
    row = jax.tree.map(np.array, first_row(offer, lead=2))
    # With a single level a model may be degenerate.
    levels = tuple((column, max(categories.size(column), 2)) for column in categories)
    read: set[Hashable] = set()
    try:
        caller = Caller(policy.model, row, arms.places, "the call", levels)
        model = caller.function
        caller.function = lambda context, **others: model(context=_Watched(context, read), **others)
        find_reward(caller, row, probe_size(row, arms.places))
    except ValueError:  # The choice says why, unless the model just needs a plain dict.
        return list(columns)
    return [name for name in attributes if name in read]
