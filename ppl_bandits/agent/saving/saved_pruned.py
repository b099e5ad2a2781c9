"""What pruned decisions have taught, as the bytes that a snapshot carries for them."""

from typing import NamedTuple

from ppl_bandits.agent.saving import archive, saved_evidence, saved_snapshot
from ppl_bandits.agent.saving.archive import Saved
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Snapshot


class Extent(NamedTuple):
    """How much has been pruned."""

    occasions: float = 0.0
    earliest: float | None = None
    latest: float | None = None
    """The times between which those decisions were made, if any had one."""


def dumps(snapshot: Snapshot, extent: Extent) -> bytes:
    """Save a snapshot that has learnt only pruned decisions."""
    return archive.dumps(
        {
            "extent": extent._asdict(),
            "kinds": snapshot.bound.layout.kinds,
            **saved_snapshot.setup_out(snapshot.setup),
            "totals": saved_snapshot.totals_out(snapshot.totals),
            "sums": saved_evidence.sums_out(snapshot.totals.evidence),
            "progress": saved_snapshot.progress_out(snapshot),
            "policy": saved_snapshot.policy_out(snapshot),
        }
    )


def extent_of(present: Snapshot) -> Extent:
    """Return how much a snapshot knows to have been pruned."""
    return Extent(**archive.loads(present.pruned)["extent"]) if present.pruned else Extent()


def loads(present: Snapshot, settings: Settings) -> Snapshot:
    """Return the snapshot of the pruned decisions, with the arms and levels of their time."""
    return snapshot_in(archive.loads(present.pruned), present, settings)


def snapshot_in(saved: Saved, present: Snapshot, settings: Settings) -> Snapshot:
    """Do the same from the plain values and arrays that a file holds in place of the bytes."""
    setup = saved_snapshot.setup_in(saved, present.setup.policy)
    program = present.bound
    then = setup.arms.places, setup.capacities, setup.withheld, saved["kinds"]
    now = present.setup.arms.places, present.setup.capacities, present.setup.withheld
    prepared = (program.policy, program.task) if then == (*now, program.layout.kinds) else None
    first = Snapshot.first(setup, settings)
    snapshot, _ = saved_snapshot.with_policy(first, settings, saved["policy"], prepared)
    sums = saved_evidence.sums_in(saved["sums"], len(setup.arms.names))
    totals = saved_snapshot.totals_in(saved["totals"], sums, snapshot, settings)
    return saved_snapshot.with_progress(snapshot._replace(totals=totals), saved["progress"], ())
