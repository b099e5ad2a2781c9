"""What is saved of an agent, and how it is put back. docs/agent.md describes the format."""

import dataclasses
import heapq
import itertools
import os
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ppl_bandits.agent import archive, fingerprint
from ppl_bandits.agent.brain import Brain, bind
from ppl_bandits.agent.core import Core, Counters, Settings
from ppl_bandits.agent.kernels import kernels_for, to_leaves
from ppl_bandits.agent.ledger import HELD, LEARNT, Ledger
from ppl_bandits.agent.roster import Roster
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.base import Policy
from ppl_bandits.policies.learner import Learner
from ppl_bandits.rounds import Batch, Problem, Rows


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


def _names(state: Any) -> list[str]:
    return [
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, _ in jax.tree.leaves_with_path(state)
    ]


def _method(policy: Policy) -> str:
    return policy.inference.name if isinstance(policy, Learner) else type(policy).__name__


def save(core: Core, path: str | os.PathLike[str]) -> None:
    """Write everything that an agent knows."""
    roster, ledger, brain = core.roster, core.ledger, core.brain
    kept = np.flatnonzero(ledger.keep_log | (ledger.rows["status"] != LEARNT))
    arms, features = (
        zip(*ledger.offers, strict=True) if ledger.offers else ([np.zeros(0, int)], [None])
    )
    content = {
        "settings": core.settings._asdict(),
        "counters": dataclasses.asdict(core.counters),
        "arms": {
            "names": roster.names,
            "active": roster.active,
            "features": _pairs(roster.features),
            "counts": core.counts,
        },
        "categories": _pairs(core.categories),
        "warned": sorted(core.warned),
        "ledger": {
            "rows": ledger.rows[kept],
            "ids": [ledger.ids[row] for row in kept],
            "ready": np.searchsorted(kept, ledger.ready),
            "settled": list(ledger.settled.items()),
            "offer_sizes": np.array([len(offer[0]) for offer in ledger.offers], int),
            "offer_arms": np.concatenate(arms),
            "offer_features": _pairs(jax.tree.map(lambda *parts: np.concatenate(parts), *features)),
        },
        "policy": brain and _brain_out(brain),
    }
    archive.write(path, content)


def _brain_out(brain: Brain) -> dict[str, Any]:
    content = {
        "method": _method(brain.policy),
        "example": _batch_out(brain.example),
        "state": dict(zip(_names(brain.state), brain.leaves, strict=True)),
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
    return content


def load(path: str | os.PathLike[str], policy: Policy) -> Core:
    """Read an agent back, and check that `policy` is the one that it learnt with."""
    saved = archive.read(path)
    try:
        arms = saved["arms"]
        roster = Roster(arms["names"], arms["active"], _table(arms["features"]))
        core = Core(policy, roster, _table(saved["categories"]), Settings(**saved["settings"]))
        core.counters, core.counts, core.warned = (
            Counters(**saved["counters"]),
            arms["counts"],
            set(saved["warned"]),
        )
        _ledger_in(core.ledger, saved["ledger"], core.settings.window is not None)
        content = saved["policy"]
    except (KeyError, TypeError, IndexError) as error:
        raise archive.damaged(path, error) from error
    core.brain = content and _brain_in(core, content)
    return core


def _ledger_in(ledger: Ledger, saved: dict[str, Any], timed: bool) -> None:
    ledger.table, ledger.ids, ledger.ready = saved["rows"], saved["ids"], saved["ready"].tolist()
    ledger.settled.update((id, reward and tuple(reward)) for id, reward in saved["settled"])
    firsts = np.flatnonzero(
        (ledger.rows["status"] <= HELD) & (ledger.rows["position"] == 0)
    ).tolist()
    ledger.open = {ledger.ids[row]: row for row in firsts}
    ledger.deadlines = [(float(ledger.rows["time"][row]), row) for row in firsts if timed]
    heapq.heapify(ledger.deadlines)
    offers = saved["offer_arms"], _table(saved["offer_features"])
    for start, stop in itertools.pairwise([0, *saved["offer_sizes"].cumsum()]):
        ledger.offer(*take(offers, slice(start, stop)))


def _brain_in(core: Core, saved: dict[str, Any]) -> Brain:
    try:
        policy, task = bind(
            core.policy,
            _batch_in(saved["example"]).rows,
            len(core.roster.names),
            core.settings.refit_every,
        )
    except ValueError as error:
        raise ValueError(
            f"The agent was saved with a different model or policy. {error}"
        ) from error
    if isinstance(policy, Learner) and (model := saved["model"]):
        fingerprint.check_same(
            policy.model, model["sites"], _batch_in(model["probes"]), model["log_densities"]
        )
    state = saved["state"]
    capacity = next(
        (x.size for name, x in state.items() if name.endswith("history.chunks.weight")),
        task.capacity,
    )
    roomy = dataclasses.replace(task, capacity=capacity)
    template = eqx.filter_eval_shape(policy.init, roomy, random.key_from_seed(0))
    wanted = dict(zip(_names(template), jax.eval_shape(to_leaves, template), strict=True))
    shapes = [{name: x.shape for name, x in arrays.items()} for arrays in (state, wanted)]
    if saved["method"] != _method(policy) or shapes[0] != shapes[1]:
        raise ValueError(
            f"The agent was saved with a different policy: its state, from {saved['method']}, "
            "does not fit this one. Load it with the method and options that it had, and with a "
            "discount only if it had one."
        )
    leaves = [jax.numpy.asarray(state[name], x.dtype) for name, x in wanted.items()]
    brain = Brain.of(policy, task, kernels_for(policy, template)[0].state(leaves))
    return brain._replace(problems=tuple(Problem(*p) for p in saved["problems"]))
