"""What is saved of an agent, and how it is put back. docs/agent.md describes the format."""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np

from ppl_bandits.agent.saving import (
    archive,
    saved_evidence,
    saved_keys,
    saved_pruned,
    saved_records,
    saved_sizes,
    saved_snapshot,
    saved_values,
)
from ppl_bandits.agent.saving.archive import FilePath, Saved
from ppl_bandits.agent.saving.format_1 import from_format_1
from ppl_bandits.agent.saving.saved_problems import doubts_in, doubts_out
from ppl_bandits.agent.state.clock import Clock
from ppl_bandits.agent.state.compiled.form import Leaves
from ppl_bandits.agent.state.doubts import Doubts
from ppl_bandits.agent.state.experiment import Books, Contents, Counters, Experiment, LatestSurvey
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.state.valid_rewards import check_default
from ppl_bandits.modeling.derived.learnt_prior import Learnt, LearntPrior
from ppl_bandits.policies.base import Policy
from ppl_bandits.policies.budgets.pacing import Demand
from ppl_bandits.policies.learner import ModelPolicy
from ppl_bandits.system.arguments import check_choice, check_integer

_MALFORMED = (AssertionError, AttributeError, IndexError, KeyError, OverflowError, TypeError)
_SAVED_APART = ("units", "solver_draws")  # which format 2 lacks
_OPTIONS = dict(
    zip([x for x in Settings._fields if x not in _SAVED_APART], saved_keys.SETTINGS, strict=True)
)


def content_of(experiment: Experiment, doubts: Doubts) -> Saved:
    """Return everything that an agent knows, as plain values and arrays."""
    settings, snapshot, counters, clock, contents, levels, books, paused = experiment
    described = snapshot.setup.policy
    model = described.model if isinstance(described, ModelPolicy) else None
    counted = counters.decisions, counters.on_time, counters.late, counters.amended, *clock
    policy = None if snapshot.program is None else saved_snapshot.policy_out(snapshot)
    return {
        "settings": {key: getattr(settings, name) for name, key in _OPTIONS.items()},
        "units": dict(settings.units),
        "solver_draws": settings.solver_draws,
        "counters": dict(zip(saved_keys.COUNTERS, counted, strict=True)),
        **doubts_out(doubts),
        **saved_snapshot.setup_out(snapshot.setup),
        "levels": archive.as_pairs(levels),
        "totals": saved_snapshot.totals_out(snapshot.totals),
        "sums": saved_evidence.sums_out(snapshot.totals.evidence),
        "progress": saved_snapshot.progress_out(snapshot),
        "policy": policy,
        "prior": model.learnt if isinstance(model, LearntPrior) else None,
        "books": [books.period, books.overspent, books.survey and books.survey.packed()],
        "paused": paused,
        "pruned": archive.loads(snapshot.pruned) if snapshot.pruned else None,
        **saved_records.contents_out(contents),
    }


def _books_in(saved: Saved) -> Books:
    period, overspent, survey = saved.get("books", Books())
    archive.require(np.isfinite(overspent), "its budget's balance is not finite")
    if survey is not None:
        survey = LatestSurvey.unpacked(survey)
        whole = survey.demand.shape == Demand.empty().packed().shape
        archive.require(
            whole and np.isfinite(survey.demand).all(), "its budget's prices are damaged"
        )
    return Books(check_integer("A counter", period, 0), overspent, survey)


@contextlib.contextmanager
def _as_damage(path: object, *also: type[Exception]) -> Iterator[None]:
    faults = _MALFORMED + also
    try:
        yield
    except faults as error:
        raise archive.damaged(path, error) from error


def read(path: FilePath) -> Saved:
    """Return a file's content, in the current format. The policy's state is still unread."""
    stored, size = archive.read(path)
    with _as_damage(path, RecursionError, ValueError):
        saved = saved_sizes.unpacked(stored, size)
        # Format 3 only adds keys to format 2, and their readers do without them.
        return from_format_1(saved) if saved["version"] < 2 else saved


def with_saved_prior(policy: Policy, saved: Saved, path: object) -> Policy:
    """Return the policy with the learnt prior that a file holds."""
    if not (saved.get("prior") and isinstance(policy, ModelPolicy)):
        raise ValueError(
            "saved_prior needs a policy with a model, and the file of an agent whose model came "
            "from as_prior. Leave it out."
        )
    with _as_damage(path, ValueError):
        model = LearntPrior(policy.model, Learnt.from_lists(saved["prior"]))
    return dataclasses.replace(policy, model=model)


def restored(
    saved: Saved, policy: Policy, prepared: saved_snapshot.Prepared | None, path: object
) -> tuple[Experiment, Doubts]:
    """Undo `content_of`, under the checks that a new agent has to pass.

    The policy is prepared anew unless the original's is at hand.
    """
    with _as_damage(path, ValueError):
        options = {name: saved["settings"][key] for name, key in _OPTIONS.items()}
        settings = Settings.checked(
            **options, units=saved.get("units", {}), solver_draws=saved.get("solver_draws", 0)
        )
        *counts, now, dated, leap = (saved["counters"][key] for key in saved_keys.COUNTERS)
        check_choice("dated", dated, (None, False, True))
        archive.require(np.isfinite([now or 0, leap or 0]).all(), "its clock is not finite")
        decisions, on_time, late, amended = (check_integer("A counter", x, 0) for x in counts)
        snapshot = Snapshot.first(saved_snapshot.setup_in(saved, policy), settings)
        levels = saved_snapshot.levels_in(saved, snapshot.setup)
        contents = saved_records.contents_in(saved)
        doubts = doubts_in(saved)
        books = _books_in(saved)
        paused = saved.get("paused")
        archive.require(
            paused is None or paused in snapshot.setup.arms.slot_of, "an arm is unknown"
        )
    with _as_damage(path):
        ahead: Leaves = ()
        if saved["policy"] is not None:
            snapshot, ahead = saved_snapshot.with_policy(
                snapshot, settings, saved["policy"], prepared
            )
            check_default(snapshot.bound, settings)
    with _as_damage(path, ValueError):
        sums = saved_evidence.sums_in(saved.get("sums"), len(snapshot.setup.arms.names))
        totals = saved_snapshot.totals_in(saved["totals"], sums, snapshot, settings)
        snapshot = saved_snapshot.with_progress(
            snapshot._replace(totals=totals), saved["progress"], ahead
        )
        saved_records.check_contents(contents, snapshot, decisions)
        if prepared is None:  # a copy is spared, since it cannot have been damaged
            saved_values.check(snapshot, settings, contents, doubts, books)
        if pruned := saved.get("pruned"):
            before = saved_pruned.snapshot_in(pruned, snapshot, settings)
            extent = saved_pruned.Extent(**pruned["extent"])
            archive.require(np.isfinite([x or 0 for x in extent]).all(), "a counter is not finite")
            if prepared is None:
                saved_values.check(before, settings, Contents.empty(), doubts, Books())
            snapshot = snapshot._replace(pruned=saved_pruned.dumps(before, extent))
    pending = sum(not record.closed for record in contents.unlearnt)
    counters = Counters(decisions, pending, on_time, late, amended)
    snapshot = snapshot.refitted(settings.seed)
    clock = Clock(now, dated, leap)
    return Experiment(settings, snapshot, counters, clock, contents, levels, books, paused), doubts
