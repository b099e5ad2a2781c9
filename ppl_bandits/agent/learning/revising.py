"""Publishes a snapshot with other arms, other inputs or another policy."""

from ppl_bandits.agent.learning import starting_over
from ppl_bandits.agent.learning.outgrowing import with_arm
from ppl_bandits.agent.learning.past_rows import widened
from ppl_bandits.agent.learning.scheduling import Updater
from ppl_bandits.agent.state.records import rows_of
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.inputs.levels import Settled
from ppl_bandits.modeling.derived.learnt_prior import check_inputs
from ppl_bandits.policies.base import Policy
from ppl_bandits.policies.learner import ModelPolicy
from ppl_bandits.rounds import Rows


def revise(updater: Updater, old: Snapshot, new: Snapshot) -> None:
    """Publish `new` in place of `old`, unless it is `old` itself."""
    if new is old:
        return
    store = updater.store
    with updater.publisher.lock:
        if old.program and old.program.layout.kinds != new.bound.layout.kinds:
            # This refuses a first fraction in a column whose long whole numbers it would round.
            _, kept = store.contents()
            rows_of([record for record in kept.decisions() if record.rows], new.bound.layout)
            for past in kept.learnt_past + kept.unlearnt_past:
                if past.data:
                    widened(new.bound, past)
        store.revise(old, new)
    # What others had learnt meanwhile is to be learnt again, and so are the open decisions.
    if store.shared or store.settings.delay:
        updater.remind()


def add_arm(updater: Updater, name: object, features: object) -> None:
    """Publish a snapshot with one more arm."""
    store = updater.store
    old = store.snapshot
    categories = Settled(store.vocabulary.draft(old))
    new = with_arm(store, old, name, features, categories)
    if categories.new:
        store.add_levels(categories.additions())
    revise(updater, old, new)


def remove_arm(updater: Updater, name: object) -> None:
    """Publish a snapshot in which an arm is retired."""
    old = updater.store.snapshot
    arms = old.setup.arms.removed(name)
    if (paused := updater.store.paused) is not None and paused not in arms.slot_of:
        raise ValueError(
            f"The experiment is paused on {paused!r}, so that arm cannot be removed. Call "
            "resume(), or pause on another arm, first."
        )
    revise(updater, old, old.with_setup(arms=arms))


def switch(updater: Updater, policy: Policy, drop_missing: bool) -> None:
    """Publish a snapshot that has learnt, under `policy`, the rows that the present one has."""
    now = updater.publisher.progress(updater.store.snapshot)
    old, contents = updater.store.contents()
    vocabulary = updater.store.vocabulary
    if old.program is not None and isinstance(policy, ModelPolicy):
        opened = {c: x for c, x in vocabulary.with_closed(old.setup).items() if x.open}
        check_inputs(policy.model, Rows(old.program.example.rows.arm), opened)
    sizes = vocabulary.sizes(old.setup)
    new = starting_over.switched(old, contents, now, updater.settings, policy, drop_missing, sizes)
    revise(updater, old, new)
