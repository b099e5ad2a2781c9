"""Cuts a snapshot into named parts, so that processes exchange only those that have changed.

A state is cut into pages. So a history, which grows at its end, is not sent again with each row.
"""

import itertools
import math

import numpy as np

from ppl_bandits.agent.saving import archive, saved_snapshot
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.policies.base import Policy
from ppl_bandits.tracing.devices import placed
from ppl_bandits.types import HostArray, Numbers

Parts = dict[str, bytes]
Known = tuple[Snapshot, Parts] | None
"""A snapshot with its parts, which spare the work on whatever has not changed."""

_PAGE = 2**14


def cut(snapshot: Snapshot, known: Known) -> Parts:
    """Return the parts of a snapshot."""
    old, parts = known or (None, {})
    new = {"progress": archive.dumps(saved_snapshot.progress_out(snapshot))}
    new["switches"] = b"%d" % snapshot.setup.switches
    for name, write in (("setup", saved_snapshot.setup_out), ("totals", saved_snapshot.totals_out)):
        own = getattr(snapshot, name)
        new[name] = parts[name] if getattr(old, name, None) is own else archive.dumps(write(own))
    if (program := snapshot.program) is None:
        return new
    new["policy"], new["summaries"], new["arrays"] = _descriptions(snapshot)
    if old and old.program and old.program.task is program.task:
        new["policy"] = parts["policy"]  # as first written, since machines round differently
    ahead = snapshot.provisional.leaves if snapshot.provisional else ()
    state = b"".join(np.asarray(x).tobytes() for x in (*snapshot.leaves, *ahead))
    starts = range(0, len(state), _PAGE)
    return new | {f"page {start // _PAGE}": state[start : start + _PAGE] for start in starts}


def _descriptions(snapshot: Snapshot) -> tuple[bytes, bytes, bytes]:
    """Describe a snapshot's policy, the columns of its summaries, and its arrays."""
    program = snapshot.bound
    if "parts" not in program.notes:
        arrays = saved_snapshot.state_out(snapshot).items()
        program.notes["parts"] = (
            archive.dumps(saved_snapshot.program_out(program)),
            archive.dumps(saved_snapshot.summaries_out(program)),
            archive.dumps([(name, x.dtype.str, x.shape) for name, x in arrays]),
        )
    found: tuple[bytes, bytes, bytes] = program.notes["parts"]
    return found


def _states(parts: Parts, count: int) -> list[dict[str, HostArray]]:
    """Return the state, and with a `count` of 2 the provisional one."""
    pages = itertools.takewhile(bool, (parts.get(f"page {n}", b"") for n in itertools.count()))
    whole = b"".join(pages)
    start = 0
    states = [dict[str, HostArray]() for _ in range(count)]
    for state, (name, kind, shape) in itertools.product(states, archive.loads(parts["arrays"])):
        state[name] = np.frombuffer(whole, kind, math.prod(shape), start).reshape(shape)
        start += state[name].nbytes
    return states


def joined(parts: Parts, policy: Policy, settings: Settings, known: Known) -> Snapshot:
    """Undo `cut`, and raise `ValueError` unless `policy` is the one that the snapshot has."""
    old, before = known or (None, {})
    if old and before["switches"] != parts["switches"]:
        raise ValueError("Until then, this worker neither chooses nor learns.")
    same = {name for name in ("setup", "totals", "policy") if before.get(name) == parts.get(name)}
    if old and "setup" in same:
        setup = old.setup
    else:
        setup = saved_snapshot.setup_in(archive.loads(parts["setup"]), policy)
        setup = setup._replace(switches=int(parts["switches"]))
    snapshot = saved_snapshot.first(setup, settings)
    program = old.program if old and "policy" in same else None
    progress = archive.loads(parts["progress"])
    ahead = list[Numbers]()
    if "policy" in parts:
        state, *others = _states(parts, 1 + bool(progress["provisional"]))
        if old and program and _descriptions(old)[1:] == (parts["summaries"], parts["arrays"]):
            snapshot = snapshot._replace(program=program, leaves=placed(list(state.values())))
            ahead = placed([x for other in others for x in other.values()])
        else:
            saved = archive.loads(parts["policy"]) | {"state": state}
            saved["summaries"] = archive.loads(parts["summaries"])
            prepared = (program.policy, program.task) if program else None
            snapshot = saved_snapshot.with_policy(snapshot, settings, saved, prepared)
            ahead = [
                x for y in others for x in saved_snapshot.of_state(snapshot, settings, saved, y)
            ]
    if old and "totals" in same and old.program is snapshot.program:
        totals = old.totals
    else:
        totals = saved_snapshot.totals_in(archive.loads(parts["totals"]), snapshot, settings)
    return saved_snapshot.with_progress(snapshot._replace(totals=totals), progress, ahead)
