"""Picks a model's context out of attributes that were gathered with no model in mind."""

import contextlib
from collections.abc import Mapping

from ppl_bandits.agent.serving.requests import read_request
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.inputs.columns import encode
from ppl_bandits.modeling.reading.signature import parameters
from ppl_bandits.policies.learner import ModelPolicy

_WHOLE = "context"
"""The attribute that holds a context which is no table."""


def context_in(store: DecisionStore, attributes: Mapping[str, object]) -> object:
    """Return the agent's context, or raise if one of its columns is not among the attributes."""
    program = store.snapshot.program
    if program is None:
        return _first_context(store, attributes)
    known = program.example.rows.context
    if known is None:
        return None
    columns = list(known) if isinstance(known, dict) else [_WHOLE]
    for column in columns:
        if column not in attributes:
            raise ValueError(f"The attribute {column!r} is missing. The model needs {columns}.")
    if not isinstance(known, dict):
        return attributes[_WHOLE]
    return {column: attributes[column] for column in columns}


def _first_context(store: DecisionStore, attributes: Mapping[str, object]) -> object:
    """Read the model on all the attributes that could be columns, and keep those that it uses."""
    policy = store.snapshot.setup.policy
    if not isinstance(policy, ModelPolicy) or "context" not in parameters(policy.model):
        return None
    if _WHOLE in attributes:
        with contextlib.suppress(ValueError):  # then it is one column, if anything
            read_request(store, attributes[_WHOLE], None, None)
            return attributes[_WHOLE]
    columns = {name: x for name, x in attributes.items() if _could_be_a_cell(x)}
    if not columns:
        return None
    used = _used_columns(read_request(store, columns, None, None).snapshot)
    return {name: x for name, x in columns.items() if name in used} or None


def _could_be_a_cell(value: object) -> bool:
    with contextlib.suppress(ValueError):
        encode("context", {"column": [value]}, {})
        return not isinstance(value, Mapping)
    return False


def _used_columns(snapshot: Snapshot) -> set[str]:
    """Return the columns on which any density, value or other site of the model depends."""
    model = snapshot.bound.learner("Picking attributes").model
    variables = model.inputs.row.context
    assert isinstance(variables, dict)
    _, needed = model.graph.needed(model.outputs)
    return {name for name, variable in variables.items() if variable in needed}
