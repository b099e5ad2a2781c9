"""Reads a user's function into a `Model`."""

import collections
from typing import Any

import jax

from ppl_bandits.modeling.contract import check_dependence, check_rows
from ppl_bandits.modeling.discovery import find_latents, find_reward
from ppl_bandits.modeling.graph import TRACING, digest
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.program import trace_program
from ppl_bandits.modeling.signature import Caller
from ppl_bandits.modeling.structure import structure
from ppl_bandits.rounds import LevelCounts, Rows

_REMEMBERED = 64
_models: collections.OrderedDict[Any, Model] = collections.OrderedDict()


def read_model(
    function: Any,
    rows: Rows,
    reward: Any,
    num_arms: int | None,
    source: str,
    level_counts: LevelCounts = (),
) -> Model:
    """Read `function` as it behaves on inputs like `rows`, which are NumPy arrays.

    `reward` may be None when none is known yet. `source` names where the inputs come from, for
    error messages. Functions that compute the same thing give the very same `Model`, so they
    share compiled code.
    """
    caller = Caller(function, rows, num_arms, source, level_counts)
    rows = Rows(
        *(x if name in (*caller.inputs, "arm") else None for name, x in rows._asdict().items())
    )
    if {"arm", "num_arms"}.isdisjoint(caller.inputs):
        num_arms = None  # so that a new arm compiles nothing anew
    count = probe_size((rows, reward), num_arms)
    if reward is None:
        reward = find_reward(caller, rows, count)
    latents = find_latents(caller, rows, reward, count)
    program = trace_program(caller, latents, rows, reward, count)
    graph = program.graph
    identity = (graph, digest(graph.arrays.values()), tuple(program.forms.items()), num_arms)
    with TRACING:
        model = _models.get(identity)
        if model is None:
            model = Model(program, num_arms)
            check_dependence(model)
        # Coupling shows only on rows that differ, so every call's rows are tried.
        check_rows(model, rows, reward, count)
        structure(model)  # proofs compute on the host, so none may be left for a trace to start
        model.caller, _models[identity] = caller, model
        _models.move_to_end(identity)
        if len(_models) > _REMEMBERED:
            _models.popitem(last=False)
        return model


def probe_size(data: Any, num_arms: int | None) -> int:
    """Return a number of rows that no other axis has, so that nothing broadcasts by accident."""
    sizes = {num_arms, *(size for x in jax.tree.leaves(data) for size in x.shape[1:])}
    return next(n for n in range(13, 1000, 2) if n not in sizes)
