"""What is saved of an agent, and how it is put back. docs/agent.md describes the format."""

import contextlib
import dataclasses
import heapq
import itertools
import os
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from numpy.typing import NDArray

from ppl_bandits.agent import archive, fingerprint, saved_keys, saved_summaries
from ppl_bandits.agent.brain import Brain
from ppl_bandits.agent.core import Core, Counters
from ppl_bandits.agent.kernels import kernels_for, to_leaves
from ppl_bandits.agent.ledger import HELD, Ledger, field_names
from ppl_bandits.agent.migrations import can_relearn, migrated, relearnt
from ppl_bandits.agent.roster import Roster
from ppl_bandits.agent.settings import Settings
from ppl_bandits.checking import saving
from ppl_bandits.inputs.columns import Levels, count_rows
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.numerics import random
from ppl_bandits.numerics.arguments import check_choice, check_integer
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import Learner
from ppl_bandits.rounds import Batch, Problem, Rows

Prepared = tuple[Policy, Task]

_MALFORMED = (AttributeError, IndexError, KeyError, TypeError)


def _pairs(inputs: Any) -> Any:
    """Write a table as pairs, since JSON would turn a column's name into text."""
    return list(inputs.items()) if isinstance(inputs, dict) else inputs


def _table(pairs: Any) -> Any:
    return dict(pairs) if isinstance(pairs, list) else pairs


def _batch_out(batch: Batch) -> list[Any]:
    return [_pairs(part) for part in (*batch.rows, batch.reward)]


def _batch_in(parts: list[Any]) -> Batch:
    *inputs, reward = map(_table, parts)
    return Batch(Rows(*inputs), reward, np.ones(len(inputs[0])))


def _renamed(records: NDArray[Any], names: Callable[[int], list[str]]) -> NDArray[Any]:
    kinds = [records.dtype[name] for name in records.dtype.names or ()]
    return records.view(list(zip(names(len(kinds)), kinds, strict=True)))


def _method(policy: Policy) -> str:
    return policy.inference.name if isinstance(policy, Learner) else type(policy).__name__


def save(core: Core, path: str | os.PathLike[str]) -> None:
    """Write everything that an agent knows."""
    archive.write(path, content_of(core))


def content_of(core: Core) -> dict[str, Any]:
    """Return everything that an agent knows, as plain values and arrays."""
    roster, ledger, brain = core.roster, core.ledger, core.brain
    kept = np.flatnonzero(ledger.needed())
    arms, features = (
        zip(*ledger.offers, strict=True) if ledger.offers else ([np.zeros(0, int)], [None])
    )
    return {
        "settings": dict(zip(saved_keys.SETTINGS, core.settings, strict=True)),
        "counters": dict(zip(saved_keys.COUNTERS, dataclasses.astuple(core.counters), strict=True)),
        "arms": {
            "names": roster.names,
            "active": roster.active,
            "features": _pairs(roster.features),
            "counts": core.counts,
        },
        "categories": _pairs(core.categories),
        "ordered": [column for column, levels in core.categories.items() if levels.ordered],
        "ordinal_text": core.ordinal_text,
        "columns": core.columns,
        "warned": sorted(core.warned),
        "doubts": list(core.doubts.items()),
        "check": saving.content_of(core.monitor),
        "batches": list(core.batches.items()),
        "ledger": {
            "rows": _renamed(ledger.rows[kept], saved_keys.record_keys),
            "ids": [ledger.ids[row] for row in kept],
            "ready": np.searchsorted(kept, ledger.ready),
            "settled": list(ledger.settled.items()),
            "offer_sizes": np.array([len(offer[0]) for offer in ledger.offers], int),
            "offer_arms": np.concatenate(arms),
            "offer_features": _pairs(jax.tree.map(lambda *parts: np.concatenate(parts), *features)),
        },
        "policy": brain and _brain_out(brain),
    }


def _brain_out(brain: Brain) -> dict[str, Any]:
    content = {
        "method": _method(brain.policy),
        "example": _batch_out(brain.example),
        "state": dict(zip(saved_keys.state_keys(brain.state), brain.leaves, strict=True)),
        "problems": brain.problems,
        "model": None,
    }
    if isinstance(brain.policy, Learner):
        model, probes = brain.policy.model, fingerprint.probes(brain.example, brain.task.num_arms)
        densities = fingerprint.log_densities(model, probes)
        content["model"] = {
            "sites": fingerprint.sites(model),
            "probes": _batch_out(probes),
            "log_densities": densities,
        }
        if rows := saved_summaries.probes(model, brain.example, brain.task.num_arms):
            content["summaries"] = [_batch_out(rows), saved_summaries.statistics(model, rows)]
    return content


def load(path: str | os.PathLike[str], policy: Policy) -> Core:
    """Read an agent back, and check that `policy` is the one that it learnt with."""
    return restored(migrated(archive.read(path)), policy, None, path)


def restored(
    saved: dict[str, Any], policy: Policy, prepared: Prepared | None, path: object
) -> Core:
    """Undo `content_of`. The policy is prepared anew unless the original's is at hand."""
    try:
        core = _core_in(saved, policy)
    except (*_MALFORMED, ValueError) as error:
        raise archive.damaged(path, error) from error
    try:
        core.brain = saved["policy"] and _brain_in(core, saved["policy"], prepared)
        if core.brain is not None and "check" in saved:
            core.monitor = saving.restored(saved["check"], core.settings.seed, core.brain.example)
    except _MALFORMED as error:
        raise archive.damaged(path, error) from error
    if core.brain is not None and core.settings.window is not None:
        core.check_default(core.brain)
    return core


def _core_in(saved: dict[str, Any], policy: Policy) -> Core:
    """Rebuild all but the policy's state, under the checks that a new agent has to pass."""
    settings = Settings(*(saved["settings"][key] for key in saved_keys.SETTINGS)).checked()
    categories = {}
    for column, levels in saved["categories"]:
        _check_names(levels, f"The levels of {column!r}")
        categories[column] = Levels(levels, column in saved["ordered"])
    core = Core(policy, _roster_in(saved["arms"]), categories, settings)
    *counts, now, dated = (saved["counters"][key] for key in saved_keys.COUNTERS)
    check_choice("dated", dated, (None, False, True))
    _require(now is None or np.isfinite(now), "its clock is not finite")
    decisions, updates, on_time, late = (check_integer("A counter", x, 0) for x in counts)
    core.counters = Counters(decisions, updates, on_time, late, now, dated)
    core.counts, core.ordinal_text = saved["arms"]["counts"], bool(saved["ordinal_text"])
    core.warned, core.doubts = set(saved["warned"]), dict(saved["doubts"])
    core.batches = dict(saved.get("batches", ()))
    core.columns = {name: list(order) for name, order in saved.get("columns", {}).items()}
    _ledger_in(core.ledger, saved["ledger"], settings.window is not None)
    rows, played = core.ledger.rows, (core.ledger.rows["arm"], saved["ledger"]["offer_arms"])
    _require(all(((x >= 0) & (x < len(core.counts))).all() for x in played), "an arm is unknown")
    _require((rows["step"] <= decisions).all(), "it has more decisions than it counts")
    return core


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _check_names(names: list[Any], what: str) -> None:
    """Names are compared as saved, since format 1 kept two normal forms of one apart."""
    distinct = {plain_name(name, what) for name in names}
    _require(len(distinct) == len(names), f"{what} must be distinct, but one is listed twice")


def _roster_in(saved: dict[str, Any]) -> Roster:
    names = [plain_name(name, "An arm's name") for name in saved["names"]]
    active, features, counts = saved["active"], _table(saved["features"]), saved["counts"]
    count_rows(arms=np.zeros(len(names)), active=np.array(active), features=features, counts=counts)
    _check_names(list(itertools.compress(names, active)), "The arms")
    _require(any(active), "it has no arm to choose")
    _require((np.isfinite(counts) & (counts >= 0)).all(), "an arm's count is negative or infinite")
    _require(
        all(np.isfinite(x).all() for x in jax.tree.leaves(features)), "a feature is not finite"
    )
    return Roster(names, active, features)


def _ledger_in(ledger: Ledger, saved: dict[str, Any], timed: bool) -> None:
    ledger.table, ledger.ids = _renamed(saved["rows"], field_names), saved["ids"]
    ledger.ready = saved["ready"].tolist()
    _require(len(ledger.ids) == len(ledger.table), "its decisions and their ids differ in number")
    _require(all(0 <= row < len(ledger.ids) for row in ledger.ready), "a decision is missing")
    ledger.settled.update((id, reward and tuple(reward)) for id, reward in saved["settled"])
    starts, is_open = ledger.rows["position"] == 0, ledger.rows["status"] <= HELD
    firsts = np.flatnonzero(starts & is_open).tolist()
    _check_names([ledger.ids[row] for row in firsts], "The ids")
    ledger.open = {ledger.ids[row]: row for row in firsts}
    closed = ((ledger.ids[row], row) for row in np.flatnonzero(starts & ~is_open).tolist())
    ledger.unanswered = {id: row for id, row in closed if ledger.settled.get(id, ()) is None}
    ledger.deadlines = [(float(ledger.rows["time"][row]), row) for row in firsts if timed]
    heapq.heapify(ledger.deadlines)
    offers = saved["offer_arms"], _table(saved["offer_features"])
    for start, stop in itertools.pairwise([0, *saved["offer_sizes"].cumsum()]):
        ledger.offer(*take(offers, slice(start, stop)))


def _prepared(core: Core, example: Rows) -> Prepared:
    """Prepare the policy for the saved row, which serves only to show the inputs' form."""
    count = len(core.roster.names)
    try:
        return core.prepared(example, count, core.categories)
    except ValueError as error:
        if core.ordinal_text:  # format 1 let an index count from the end
            first = jax.tree.map(lambda x: x.clip(0) if x.dtype.kind == "i" else x, example)
            with contextlib.suppress(ValueError):
                return core.prepared(first, count, core.categories)
        raise ValueError(
            f"The agent was saved with a different model or policy. {error}"
        ) from error


def _brain_in(core: Core, saved: dict[str, Any], prepared: Prepared | None) -> Brain:
    policy, task = prepared or _prepared(core, _batch_in(saved["example"]).rows)
    if isinstance(policy, Learner) and (model := saved["model"]):
        fingerprint.check_same(
            policy.model, model["sites"], _batch_in(model["probes"]), model["log_densities"]
        )
    state = saved["state"]
    if isinstance(policy, Learner) and "summaries" in saved:
        rows, statistics = saved["summaries"]
        state = saved_summaries.translated(policy.model, _batch_in(rows), statistics, state)
    capacity = next(
        (x.size for name, x in state.items() if name.endswith(saved_keys.HISTORY_WEIGHT)),
        task.capacity,
    )
    roomy = dataclasses.replace(task, capacity=capacity)
    template = eqx.filter_eval_shape(policy.init, roomy, random.key_from_seed(0))
    wanted = dict(
        zip(saved_keys.state_keys(template), jax.eval_shape(to_leaves, template), strict=True)
    )
    shapes = [{name: x.shape for name, x in arrays.items()} for arrays in (state, wanted)]
    if saved["method"] != _method(policy) or shapes[0] != shapes[1]:
        if isinstance(policy, Learner) and can_relearn(core.policy, saved):
            return relearnt(policy, roomy, state, core.clock)._replace(task=task)
        raise ValueError(
            f"The agent was saved with a different policy: its state, from {saved['method']}, "
            "does not fit this one. Load it with the method and options that it had, and with a "
            "discount only if it had one."
        )
    leaves = [jax.numpy.asarray(state[name], x.dtype) for name, x in wanted.items()]
    brain = Brain.of(policy, task, kernels_for(policy, template)[0].state(leaves))
    return brain._replace(problems=tuple(Problem(*p) for p in saved["problems"]))
