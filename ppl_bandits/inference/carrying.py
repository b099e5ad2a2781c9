"""Carries a method's state over to a model with more arms, more levels or wider types."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp

from ppl_bandits.inference import nesting
from ppl_bandits.inference.base import Inference
from ppl_bandits.inference.composed import Composed
from ppl_bandits.inference.history import histories
from ppl_bandits.inference.lazy.evidence import Evidence
from ppl_bandits.inference.nesting import OTHER_PLAN, NotCarriedError
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.derived.placing import Placement, placement_of
from ppl_bandits.modeling.derived.placing_tables import placed_tables
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import parts_of_type
from ppl_bandits.rounds import Batch, Problems
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.tracing.sharing import unknown_code
from ppl_bandits.types import Key

_T = TypeVar("_T")
Fit = tuple[Inference, Model]
"""A prepared method, and the model that it runs on."""


def retyped(state: _T, template: _T) -> _T:
    """Return a state in the types of a template, which must have the same shapes."""
    old = jax.tree.leaves(state)
    like, structure = jax.tree.flatten(template)
    if list(map(jnp.shape, old)) != list(map(jnp.shape, like)):
        raise NotCarriedError(OTHER_PLAN)
    leaves = [
        x if getattr(x, "dtype", None) == getattr(y, "dtype", None) else jnp.asarray(x, y.dtype)
        for x, y in zip(old, like, strict=True)
    ]
    found: _T = jax.tree.unflatten(structure, leaves)
    return found


def kinds_of(inference: Inference) -> list[type]:
    """Return the class of each part's method."""
    methods = inference.methods if isinstance(inference, Composed) else [inference]
    inner = [getattr(method, "method", None) for method in methods]  # as under fitted parameters
    nested = [kind for x in inner if isinstance(x, Inference) for kind in kinds_of(x)]
    return [*map(type, methods), *nested]


def carried_over(
    new: Fit, old: Fit, plan: Plan, state: object, key: Key
) -> tuple[object, Problems]:
    """Return the state for a larger model, from any rows that it keeps if there is no other way."""
    try:
        if kinds_of(new[0]) != kinds_of(old[0]):
            raise NotCarriedError(OTHER_PLAN)
        if new[1].caller.level_counts != old[1].caller.level_counts:
            return _with_more_levels(new, old[1], plan, state, key)
        new[0]._check_growth(new[1], old[1], state, plan.example)
        return _grown(*new, plan, old[1], state, None, key)
    except NotCarriedError:
        rows = old[0]._rows(state)
        if rows is None:
            raise
        return _relearnt(*new, dataclasses.replace(plan, capacity=len(rows.weight)), rows, key)


def _with_more_levels(
    new: Fit, old: Model, plan: Plan, state: object, key: Key
) -> tuple[object, Problems]:
    inference, model = new
    placement = placement_of(old, model, plan.example)
    if any(evidence.tables for evidence in parts_of_type(state, Evidence)):
        placement = placement._replace(tables=placed_tables(old, model, plan.example))
    # A user's own `grown` knows only of arms, whose latents stay in the corner.
    if list(unknown_code(inference)) and not (placement.in_corner or histories(state)):
        raise NotCarriedError(f"{inference.name} cannot move what it has learnt.")
    try:
        with nesting.placed(placement):
            inference._check_growth(model, old, state, plan.example)
        return _grown(inference, model, plan, old, state, placement, key)
    except NotCarriedError:
        raise
    except ValueError as error:
        raise NotCarriedError(
            f"With more levels, {inference.name} cannot keep what it has learnt of this model."
        ) from error


@compiled
def _grown(
    inference: Inference,
    model: Model,
    plan: Plan,
    old: Model,
    state: object,
    placement: Placement | None,
    key: Key,
) -> tuple[object, Problems]:
    with nesting.placed(placement):
        return inference.grown(model, plan, old, state, key)


@compiled
def _relearnt(
    inference: Inference, model: Model, plan: Plan, rows: Batch, key: Key
) -> tuple[object, Problems]:
    key_init, key_update = random.split(key)
    fade = jnp.ones(()) if plan.forgets else None
    return inference.update(model, inference.init(model, plan, key_init), rows, fade, key_update)
