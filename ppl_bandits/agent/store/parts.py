"""Cuts a snapshot into named parts, so that processes exchange only those that have changed.

A state is cut into pages. So a history, which grows at its end, is not sent again with each row.
"""

import itertools
import math

import numpy as np

from ppl_bandits.agent.saving import archive, saved_evidence, saved_snapshot
from ppl_bandits.agent.state.compiled.form import Leaves
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.evidence.evidence import Sums
from ppl_bandits.policies.base import Policy
from ppl_bandits.tracing.devices import placed
from ppl_bandits.types import HostArray

Parts = dict[str, bytes]
Known = tuple[Snapshot, Parts] | None
"""A snapshot with its parts, which spare the work on whatever has not changed."""

_PAGE = 2**14


def cut(snapshot: Snapshot, known: Known) -> Parts:
    """Return the parts of a snapshot."""
    old, parts = known or (None, {})
    progress = saved_snapshot.progress_out(snapshot)
    new = {"progress": archive.dumps(progress), "switches": b"%d" % snapshot.setup.switches}
    new["pruned"] = snapshot.pruned
    if old and old.setup is snapshot.setup:
        new["setup"] = parts["setup"]
    else:
        new["setup"] = archive.dumps(saved_snapshot.setup_out(snapshot.setup))
    if old and old.totals is snapshot.totals:
        new["totals"] = parts["totals"]
    else:
        new["totals"] = archive.dumps(saved_snapshot.totals_out(snapshot.totals))
    if old and "sums" in parts and _sums(old) is _sums(snapshot):
        new["sums"] = parts["sums"]
    else:
        new["sums"] = archive.dumps(saved_evidence.sums_out(snapshot.totals.evidence))
    if (program := snapshot.program) is None:
        return new
    new |= _descriptions(snapshot)
    if old and old.program and old.program.task is program.task:
        new["policy"] = parts["policy"]  # as first written, since machines round differently
    ahead = snapshot.provisional.leaves if snapshot.provisional else ()
    state = b"".join(np.asarray(x).tobytes() for x in (*snapshot.leaves, *ahead))
    starts = range(0, len(state), _PAGE)
    return new | {f"page {start // _PAGE}": state[start : start + _PAGE] for start in starts}


def _sums(snapshot: Snapshot) -> Sums | None:
    evidence = snapshot.totals.evidence
    return None if evidence is None else evidence.sums


def _descriptions(snapshot: Snapshot) -> Parts:
    """Describe a snapshot's policy, the columns of its summaries, and its arrays."""
    program = snapshot.bound
    if program.memo.stored is None:
        arrays = saved_snapshot.state_out(snapshot).items()
        program.memo.stored = {
            "policy": archive.dumps(saved_snapshot.program_out(program)),
            "summaries": archive.dumps(saved_snapshot.summaries_out(program)),
            "arrays": archive.dumps([(name, x.dtype.str, x.shape) for name, x in arrays]),
        }
    return program.memo.stored


def _states(parts: Parts, provisional: bool) -> tuple[dict[str, HostArray], dict[str, HostArray]]:
    """Return the arrays of the state, and those of any provisional one."""
    pages = itertools.takewhile(bool, (parts.get(f"page {n}", b"") for n in itertools.count()))
    whole = b"".join(pages)
    arrays = archive.loads(parts["arrays"])
    state: dict[str, HostArray] = {}
    ahead: dict[str, HostArray] = {}
    start = 0
    for own in (state, ahead) if provisional else (state,):
        for name, kind, shape in arrays:
            own[name] = np.frombuffer(whole, kind, math.prod(shape), start).reshape(shape)
            start += own[name].nbytes
    return state, ahead


def joined(parts: Parts, policy: Policy, settings: Settings, known: Known) -> Snapshot:
    """Undo `cut`, and raise `ValueError` unless `policy` is the one that the snapshot has."""
    old, before = known or (None, {})
    if old and before["switches"] != parts["switches"]:
        raise ValueError("Until then, this worker neither chooses nor learns.")
    same = {
        name
        for name in ("setup", "totals", "sums", "policy")
        if before.get(name) == parts.get(name)
    }
    if old and "setup" in same:
        setup = old.setup
    else:
        setup = saved_snapshot.setup_in(archive.loads(parts["setup"]), policy)
        setup = setup._replace(switches=int(parts["switches"]))
    snapshot = Snapshot.first(setup, settings)._replace(pruned=parts.get("pruned", b""))
    program = old.program if old and "policy" in same else None
    progress = archive.loads(parts["progress"])
    ahead: Leaves = ()
    if "policy" in parts:
        state, provisional = _states(parts, bool(progress["provisional"]))
        own = _descriptions(old) if old and program else {}
        if all(own.get(name) == parts[name] for name in ("summaries", "arrays")):
            snapshot = snapshot._replace(program=program, leaves=placed(list(state.values())))
            ahead = placed(list(provisional.values()))
        else:
            saved = archive.loads(parts["policy"]) | {"state": state, "provisional": provisional}
            saved["summaries"] = archive.loads(parts["summaries"])
            prepared = (program.policy, program.task) if program else None
            snapshot, ahead = saved_snapshot.with_policy(snapshot, settings, saved, prepared)
    if old and {"totals", "sums"} <= same and old.program is snapshot.program:
        totals = old.totals
    else:
        sums = _sums(old) if old and "sums" in same else None
        if sums is None and "sums" in parts:
            sums = saved_evidence.sums_in(archive.loads(parts["sums"]), len(setup.arms.names))
        totals = saved_snapshot.totals_in(archive.loads(parts["totals"]), sums, snapshot, settings)
    return saved_snapshot.with_progress(snapshot._replace(totals=totals), progress, ahead)
