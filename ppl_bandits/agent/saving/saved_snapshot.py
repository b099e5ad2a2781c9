"""A snapshot, as the plain values and arrays that files and databases hold."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable

import equinox as eqx
import jax
import numpy as np

from ppl_bandits.agent.saving import saved_evidence, saved_keys, saved_sizes, saved_summaries
from ppl_bandits.agent.saving.archive import Saved, as_pairs, as_table, require
from ppl_bandits.agent.saving.format_1 import can_relearn, is_automatic, relearnt
from ppl_bandits.agent.saving.saved_inputs import batch_in, categories_in, check_names
from ppl_bandits.agent.saving.saved_problems import codes_out, problem_in
from ppl_bandits.agent.saving.unsearched import with_swarms
from ppl_bandits.agent.state import preparing
from ppl_bandits.agent.state.arm_table import ArmTable
from ppl_bandits.agent.state.compiled.form import Leaves, StateForm, to_leaves
from ppl_bandits.agent.state.packed_rows import PackedBatch
from ppl_bandits.agent.state.program import Program
from ppl_bandits.agent.state.records import Record
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Progress, Provisional, Settled, Setup, Snapshot, Totals
from ppl_bandits.checking import saving
from ppl_bandits.evidence.evidence import Sums
from ppl_bandits.families.table import PAIRS
from ppl_bandits.inference.planning import STEPS, plan_of, plan_without
from ppl_bandits.inputs.columns import count_rows
from ppl_bandits.inputs.levels import Categories, Levels
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.modeling.derived import sameness
from ppl_bandits.modeling.proofs.conjugacy import Regression
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.numerics import random
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import Learner
from ppl_bandits.rounds import Batch, Problem, Rows
from ppl_bandits.system.arguments import check_integer
from ppl_bandits.types import HostArray

Prepared = tuple[Policy, Task]


def setup_out(setup: Setup) -> dict[str, object]:
    """Return the arms and the columns."""
    arms = setup.arms
    return {
        "arms": {
            "names": arms.names,
            "active": arms.active,
            "features": as_pairs(arms.features),
            "capacity": arms.capacity,
        },
        "categories": as_pairs(setup.categories),
        "ordered": [column for column, levels in setup.categories.items() if levels.ordered],
        "open": [column for column, levels in setup.categories.items() if levels.open],
        "capacities": list(setup.capacities.items()),
        "slate_size": setup.slate_size,
        "first_arms": setup.first_arms,
        "ordinal_text": setup.ordinal_text,
        "indicators": setup.indicators,
        "columns": setup.columns,
        "pairs": sorted(PAIRS.difference(setup.withheld)),
        "steps": [step for step in STEPS if step not in setup.withheld],
    }


def setup_in(saved: Saved, policy: Policy) -> Setup:
    """Undo `setup_out`, under the checks that a new agent has to pass."""
    categories = categories_in(saved)
    own = saved["arms"]
    names = [plain_name(name, "An arm's name") for name in own["names"]]
    active = own["active"]
    features = as_table(own["features"])
    count_rows(arms=np.zeros(len(names)), active=np.array(active), features=features)
    check_names(list(itertools.compress(names, active)), "The arms")
    require(any(active), "it has no arm to choose")
    require(
        not any(np.isinf(x).any() for x in jax.tree.leaves(features)), "a feature is not finite"
    )
    arms = ArmTable(names, active, features, check_integer("capacity", own["capacity"], 0))
    require(arms.places >= len(names), "it has more arms than places")
    columns = {name: list(order) for name, order in saved["columns"].items()}
    withheld = tuple(sorted(PAIRS.difference(saved.get("pairs", saved_keys.PAIRS_OF_FORMAT_2))))
    withheld += tuple(step for step in STEPS if step not in saved.get("steps", STEPS))
    ordinal_text = bool(saved["ordinal_text"])
    setup = Setup(policy, arms, categories, columns, ordinal_text=ordinal_text, withheld=withheld)
    capacities = {c: check_integer("A capacity", n) for c, n in saved.get("capacities", ())}
    if saved.get("slate_size") is not None:
        setup = setup._replace(slate_size=check_integer("A slate's size", saved["slate_size"]))
    setup = setup._replace(first_arms=check_integer("A counter", saved.get("first_arms", 0), 0))
    return setup._replace(indicators=bool(saved.get("indicators", True)), capacities=capacities)


def levels_in(saved: Saved, setup: Setup) -> Categories:
    """Return the levels that a file holds for the open columns."""
    found: Categories = {}
    for column, levels in saved.get("levels", ()):
        require(setup.categories[column].open, "a closed column has open levels")
        check_names([level for level in levels if level is not None], f"The levels of {column!r}")
        require(levels.count(None) < 2, "a column has two levels for missing cells")
        found[column] = Levels(levels, open=True)
    return found


def totals_out(totals: Totals) -> dict[str, object]:
    """Return the counts, the running scores of the model's check, and what has been found."""
    check = saving.content_of(totals.monitor)
    return {
        "counts": totals.counts,
        "check": check,
        "lasting": [problem.message for problem in totals.lasting],
        "codes": codes_out(totals.lasting),
        "misfit": totals.misfit,
        "evidence": saved_evidence.evidence_out(totals.evidence),
    }


def totals_in(saved: Saved, sums: Sums | None, snapshot: Snapshot, settings: Settings) -> Totals:
    """Undo `totals_out`, for a snapshot that has its policy."""
    counts = saved["counts"]
    monitor = snapshot.totals.monitor
    require(counts.shape == snapshot.totals.counts.shape, "it lacks an arm's count")
    require((np.isfinite(counts) & (counts >= 0)).all(), "an arm's count is negative or infinite")
    if snapshot.program is not None and saved["check"] is not None:
        monitor = saving.restored(saved["check"], settings.seed, snapshot.program.task.examples)
    lasting = tuple(problem_in(saved, x)._replace(lasting=True) for x in saved["lasting"])
    lasting += tuple(x for x in snapshot.totals.lasting if x not in lasting)  # found in loading
    evidence = saved_evidence.evidence_in(saved.get("evidence"), sums, len(counts))
    return Totals(counts, monitor, evidence, lasting, saved["misfit"])


def progress_out(snapshot: Snapshot) -> dict[str, object]:
    """Return what changes with each update, apart from the state."""
    ahead = snapshot.provisional
    return {
        "updates": snapshot.updates,
        "now": snapshot.now,
        "problems": _pairs(snapshot.problems),
        "codes": codes_out(snapshot.problems, ahead.problems if ahead else ()),
        "due": snapshot.due,
        "time": snapshot.time,
        "held": snapshot.held,
        "amended": snapshot.amended,
        "lost": snapshot.lost,
        "provisional": ahead and (_pairs(ahead.problems), ahead.progress),
        "room": None if snapshot.room == np.inf else snapshot.room,
        "recent": [part.hex() for part in PackedBatch.joined(snapshot.recent)],
        "recent_records": [
            (r.time, r.size, r.tally.hex(), _unseen_out(r)) for r in snapshot.recent_records
        ],
        "settled": dict(zip(saved_keys.SETTLED, snapshot.settled, strict=True)),
    }


def _unseen_out(record: Record) -> str:
    """Return a recent decision's reward, if that is needed to tell which of its rows count."""
    return record.reward.hex() if record.reward and len(record.counted()) < record.size else ""


def _pairs(problems: Iterable[Problem]) -> list[tuple[str, bool]]:
    return [(problem.message, problem.failed) for problem in problems]


def with_progress(snapshot: Snapshot, saved: Saved, ahead: Leaves) -> Snapshot:
    """Undo `progress_out`, given the arrays of any provisional state.

    Where "due" or "room" is None, the snapshot keeps what its state shows.
    """
    provisional = None
    if ahead:
        pairs, progress = saved["provisional"]
        problems = tuple(problem_in(saved, *pair) for pair in pairs)
        provisional = Provisional(ahead, problems, Progress(*progress))
    rows, rewards, weights, steps, *positions = map(bytes.fromhex, saved["recent"])
    recent = PackedBatch(rows, rewards, weights, steps, *positions or [bytes(len(steps))]).each()
    described = saved.get("recent_records", [(None, 1, "", "")] * len(recent))
    snapshot = snapshot._replace(
        updates=check_integer("A counter", saved["updates"], 0),
        now=check_integer("A counter", saved["now"], 0),
        due=snapshot.due if saved["due"] is None else saved["due"],
        time=saved["time"],
        held=saved["held"],
        amended=saved["amended"],
        lost=saved["lost"],
        provisional=provisional,
        room=snapshot.room if saved["room"] is None else saved["room"],
        settled=_settled_in(saved.get("settled")),
        recent=recent,
        recent_records=tuple(
            Record(0, 0, time, size, b"", "", None, bytes.fromhex(tally), reward=bytes.fromhex(own))
            for time, size, tally, own in described
        ),
    )
    return snapshot.with_problems([problem_in(saved, *pair) for pair in saved["problems"]])


def _settled_in(saved: Saved | None) -> Settled:
    if saved is None:
        return Settled()
    settled = Settled._make(saved[key] for key in saved_keys.SETTLED)
    require(all(map(math.isfinite, settled)), "its budget's balance is not finite")
    return settled


def _batch_out(batch: Batch) -> list[object]:
    """Return the arms, contexts and features, any positions and slates, and the rewards."""
    rows = batch.rows
    inputs = rows[:3] if rows.position is rows.slate is None else rows
    return [as_pairs(part) for part in (*inputs, batch.reward)]


def _method(policy: Policy) -> str:
    return policy.inference.name if isinstance(policy, Learner) else type(policy).__name__


def program_out(program: Program) -> dict[str, object]:
    """Return what a policy and its model are recognised by."""
    content: dict[str, object] = {
        "method": _method(program.policy),
        "example": _batch_out(program.example),
        "places": program.task.num_arms,
        "model": None,
    }
    if isinstance(program.policy, Learner):
        model = program.policy.model
        probes = sameness.probes(program.task.examples, program.task.num_arms)
        content["plan"] = plan_of(model).name
        content["model"] = {
            "sites": sameness.sites(model),
            "probes": _batch_out(probes),
            "log_densities": sameness.log_densities(model, probes),
            "rough": False,
        }
    return content


def summaries_out(program: Program) -> list[object] | None:
    """Return probe rows with their statistics, if the model has summaries."""
    if not isinstance(program.policy, Learner):
        return None
    model = program.policy.model
    rows = saved_summaries.probes(model, program.task.examples, program.task.num_arms)
    return rows and [_batch_out(rows), saved_summaries.statistics(model, rows)]


def state_out(snapshot: Snapshot) -> dict[str, HostArray]:
    """Return the arrays of the policy's state, by name."""
    state = jax.eval_shape(snapshot.bound.form.state, snapshot.leaves)
    return dict(zip(saved_keys.state_keys(state), map(np.asarray, snapshot.leaves), strict=True))


def policy_out(snapshot: Snapshot) -> Saved:
    """Return all that `with_policy` takes."""
    program = snapshot.bound
    return program_out(program) | {
        "summaries": summaries_out(program),
        "state": state_out(snapshot),
        "provisional": snapshot.provisional and state_out(snapshot.serving),
    }


def _prepared(setup: Setup, settings: Settings, example: Rows) -> Prepared:
    """Prepare the policy for the saved row, which serves only to show the inputs' form."""
    try:
        return preparing.prepared(setup, settings, example)
    except ValueError as error:
        if setup.ordinal_text:  # format 1 let an index count from the end
            first = jax.tree.map(lambda x: x.clip(0) if x.dtype.kind == "i" else x, example)
            with contextlib.suppress(ValueError):
                return preparing.prepared(setup, settings, first)
        raise ValueError(
            f"The agent was saved with a different model or policy. {error}"
        ) from error


def with_policy(
    snapshot: Snapshot, settings: Settings, saved: Saved, prepared: Prepared | None
) -> tuple[Snapshot, Leaves]:
    """Return the snapshot with a saved state, or raise unless its policy is the one that was saved.

    `saved` is from `program_out`, with the "state" and any "summaries" and "provisional" state,
    whose arrays come second. The policy is prepared anew unless that has been done.
    """
    policy, task = prepared or _prepared(snapshot.setup, settings, batch_in(saved["example"]).rows)
    if "plan" not in saved and _takes_new_steps(snapshot.setup.policy, policy):
        withheld = tuple(dict.fromkeys(snapshot.setup.withheld + STEPS))
        snapshot = snapshot.with_setup(withheld=withheld)
        policy, task = _prepared(snapshot.setup, settings, batch_in(saved["example"]).rows)
    if isinstance(policy, Learner) and (model := saved["model"]):
        sameness.check_same(
            policy.model,
            model["sites"],
            batch_in(model["probes"]),
            model["log_densities"],
            rough=model.get("rough", True),
        )
    new = _with_state(snapshot, policy, task, saved, saved["state"], settings.seed)
    if not saved.get("provisional"):
        return new, ()
    return new, _with_state(new, policy, task, saved, saved["provisional"], settings.seed).leaves


def _takes_new_steps(described: Policy, prepared: Policy) -> bool:
    """Tell whether a model's state was laid out otherwise when formats 1 and 2 were written."""
    if not isinstance(prepared, Learner):
        return False
    model = prepared.model
    if set(STEPS) <= set(model.withheld):  # a store's worker has found that out before
        return True
    for part in (model, *model.parts):
        proved = structure(part)
        exact = [proved.conjugate.blocks] if isinstance(proved.conjugate, Regression) else []
        if any(blocks.active and blocks.active.early for blocks in (proved.blocks, *exact)):
            return True
    return is_automatic(described) and plan_without(model, ()) != plan_without(model, STEPS)


def _with_state(
    snapshot: Snapshot,
    policy: Policy,
    task: Task,
    saved: Saved,
    state: dict[str, HostArray],
    seed: int,
) -> Snapshot:
    capacity = next(
        (x.size for name, x in state.items() if name.endswith(saved_keys.HISTORY_WEIGHT)),
        task.capacity,
    )
    roomy = dataclasses.replace(task, capacity=capacity)
    template = eqx.filter_eval_shape(policy.init, roomy, random.key_from_seed(0))
    wanted = dict(
        zip(saved_keys.state_keys(template), jax.eval_shape(to_leaves, template), strict=True)
    )
    state = saved_sizes.state_in(state, wanted, roomy)
    if isinstance(policy, Learner) and saved.get("summaries"):
        rows, statistics = saved["summaries"]
        state, doubts = saved_summaries.translated(policy.model, batch_in(rows), statistics, state)
        snapshot = snapshot.with_problems(doubts)
    state = with_swarms(state, wanted)
    shapes = [{name: x.shape for name, x in arrays.items()} for arrays in (state, wanted)]
    if saved["method"] != _method(policy) or shapes[0] != shapes[1]:
        if isinstance(policy, Learner) and can_relearn(snapshot.setup.policy, saved):
            learnt, problems = relearnt(policy, roomy, state, seed)
            return snapshot.with_state(policy, task, learnt).with_problems(problems)
        _check_plan(snapshot.setup.policy, policy, saved)
        raise ValueError(
            f"The agent was saved with a different policy: its state, from {saved['method']}, "
            "does not fit this one. Load it with the method and options that it had, and with a "
            "discount only if it had one."
        )
    leaves = [np.asarray(state[name], x.dtype) for name, x in wanted.items()]
    typed = StateForm.of(task.examples, template).state(leaves)
    return snapshot.with_state(policy, task, typed)


def _check_plan(described: Policy, prepared: Policy, saved: Saved) -> None:
    """Name the cause, if a state does not fit since an equal model is now proved otherwise."""
    if not (isinstance(prepared, Learner) and is_automatic(described) and "plan" in saved):
        return
    plan = plan_of(prepared.model).name
    if plan != saved["plan"]:
        raise ValueError(
            f"The agent was saved under the plan ({saved['plan']}), but the model as it is now "
            f"written gets ({plan}). Load it with the model as it was written, and then switch."
        )
