"""Makes the snapshot that takes inputs or an arm for which the published one has no room."""

import contextlib
import math
from collections.abc import Hashable
from typing import cast

import numpy as np

from ppl_bandits.agent.errors import OutdatedError
from ppl_bandits.agent.learning import starting_over
from ppl_bandits.agent.state import growing
from ppl_bandits.agent.state.experiment import Contents
from ppl_bandits.agent.state.growing import same_types
from ppl_bandits.agent.state.preparing import FEWEST_PLACES, doubled, prepared, started
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.inference.nesting import NotCarriedError
from ppl_bandits.inputs.columns import conform, now_text
from ppl_bandits.inputs.levels import Draft
from ppl_bandits.modeling.guards.missing import blaming_gaps, blank_columns, by_column, rows_by_pool
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.model_free import UCB, Tally
from ppl_bandits.policies.spare_arms import ignores_spare_arms, may_have_spare_arms
from ppl_bandits.policies.spare_levels import ignores_spare_levels
from ppl_bandits.rounds import Rows
from ppl_bandits.rounds.slates import filled, with_next_arms
from ppl_bandits.types import Integers, Numbers

_STEPS_THAT_KEEP_ROWS = ("alternate", "sparse")  # of `Auto`, which a large model may change to


class _SpareLevelsMatterError(Exception):
    """Places that no level has would change a model's results, however few they are."""


def fitted_to(
    store: DecisionStore,
    snapshot: Snapshot,
    rows: Rows,
    categories: Draft,
    lead: int,
    pool: Integers | None = None,
) -> tuple[Snapshot, Rows]:
    """Return a snapshot that takes these inputs, and the inputs in its types.

    The features have `lead` axes before a row's own. Any `pool` says which candidates go with each
    context. Nearly always, the snapshot is the same.
    """
    if snapshot.program is None:
        snapshot, rows = growing.begun(snapshot, store.settings, rows, categories, lead)
    else:
        grower = None
        if len(categories) > len(snapshot.setup.categories):
            # Text in a column that the model has never had is refused for that.
            conform("context", rows.context, snapshot.program.example.rows.context)
            grower = _Grower(store, snapshot)
            snapshot = grower.with_text(snapshot, categories)
        known = snapshot.bound.example.rows
        context = conform("context", rows.context, known.context)
        features = conform("features", rows.features, known.features, lead)
        rows = rows._replace(context=context, features=features)
        if categories.reach and _short_of_places(snapshot, categories):
            grower = grower or _Grower(store, snapshot)
            snapshot = grower.with_levels(snapshot, categories)
        if not (same_types(context, known.context) and same_types(features, known.features)):
            # A column of whole numbers has met its first fraction, or its first gap.
            grower = grower or _Grower(store, snapshot)
            with blaming_gaps(rows):
                wider = prepared(snapshot.setup, store.settings, growing.first_row(rows, lead))
            snapshot = grower.carried(snapshot, *wider)
    if categories.has_gaps or snapshot.setup.arms.has_gaps:
        growing.check_gaps(snapshot, rows if pool is None else rows_by_pool(rows, pool), lead)
    return snapshot, rows


def each_as_the_first(rows: Rows, categories: Draft) -> Rows:
    """Give the new levels of each column of the context one code, which needs only one place.

    That will do where each occasion is asked about alone.
    """
    own = by_column(rows._replace(features=None))
    shared = by_column(rows._replace(context=None))
    for column in categories.new.keys() & own.keys() - shared.keys():
        if own[column].ndim == 1:
            own[column] = np.minimum(own[column], categories.merge_new(column))
    return rows._replace(context=own if isinstance(rows.context, dict) else own.get("context"))


def _short_of_places(snapshot: Snapshot, categories: Draft) -> dict[Hashable, int]:
    """Return the number of levels of each open column whose codes have outrun its places."""
    capacities = snapshot.setup.capacities
    return {c: categories.size(c) for c, reach in categories.reach.items() if reach > capacities[c]}


def with_arm(
    store: DecisionStore, snapshot: Snapshot, name: object, features: object, categories: Draft
) -> Snapshot:
    """Return the snapshot with one more arm."""
    grower = _Grower(store, snapshot)
    old = snapshot.setup.arms
    arms = old.added(name, features, categories)
    for column in categories.keys() - snapshot.setup.categories.keys():
        raise now_text(column)
    if snapshot.program is not None and _short_of_places(snapshot, categories):
        snapshot = grower.with_levels(snapshot, categories)
    totals = snapshot.totals._replace(counts=np.append(snapshot.totals.counts, 0))
    snapshot = snapshot._replace(totals=totals).with_setup(arms=arms)
    if snapshot.program is None:
        return snapshot
    known = snapshot.program.example.rows
    slot = len(old.names)

    def row_of(arm: Numbers) -> Rows:
        own = known.features if arms.features is None else take(arms.features, arm)
        return Rows(arm, known.context, conform("features", own, known.features))

    row = row_of(known.arm)
    if slot >= old.places or not same_types(row.features, known.features):
        snapshot = grower.with_places_for_arms(snapshot, row)
    program = snapshot.bound
    if isinstance(program.policy, UCB):
        state = program.policy._with_newborn(cast(Tally, snapshot.state), slot)
        snapshot = snapshot.with_state(program.policy, program.task, state)
    newest = row_of(np.array([slot]))
    growing.check_gaps(snapshot, newest, lead=1)
    if size := program.layout.slate_size:
        slate = with_next_arms(np.array([slot]), size, len(arms.names))  # no arm meets itself
        newest = filled(newest, size)._replace(slate=slate)
    packed = program.layout.packed(program.example._replace(rows=newest), 0)
    for message in program.input_errors(packed).values():
        raise ValueError(f"The model has no place for the arm {arms.names[-1]!r}. {message}")
    return snapshot


class _Grower:
    """Makes larger snapshots, which have learnt what the `published` one has."""

    def __init__(self, store: DecisionStore, published: Snapshot) -> None:
        self._store = store
        self._settings = store.settings
        self._published = published

    def with_levels(self, snapshot: Snapshot, categories: Draft) -> Snapshot:
        """Double the places of some columns if empty ones provably change nothing, or add few."""
        old = snapshot.bound
        sizes = _short_of_places(snapshot, categories)

        def sized(capacities: dict[Hashable, int]) -> tuple[Snapshot, Policy, Task]:
            resized = snapshot.with_setup(capacities={**snapshot.setup.capacities, **capacities})
            return resized, *prepared(resized.setup, self._settings, old.example.rows)

        def roomy(capacities: dict[Hashable, int]) -> Snapshot | None:
            try:
                resized, policy, task = sized(capacities)
            except Exception:  # as for a model that reads a table of a fixed length
                return None
            if not ignores_spare_levels(policy, old.policy, task):
                raise _SpareLevelsMatterError
            with contextlib.suppress(NotCarriedError):
                return self.carried(resized, policy, task)
            return None

        twice = {column: doubled(size) for column, size in sizes.items()}
        # Columns that never had spare places get theirs now, which saves a compilation for each.
        others = {c: n for c, n in snapshot.setup.capacities.items() if n < FEWEST_PLACES}
        if others.keys() - sizes.keys():
            with contextlib.suppress(_SpareLevelsMatterError):
                if found := roomy(dict.fromkeys(others, FEWEST_PLACES) | twice):
                    return found
        # Near a limit of the model or its method, there may still be room for an eighth more.
        fewer = {column: min(size + size // 8, twice[column]) for column, size in sizes.items()}
        with contextlib.suppress(_SpareLevelsMatterError):
            if found := roomy(twice) or roomy(fewer):
                return found
        try:
            return self.carried(*sized(sizes))
        except ValueError as error:
            column, size = next(iter(sizes.items()))
            raise ValueError(
                f"The model has no place for {size:,} levels of {column!r}. {error}"
            ) from error

    def with_places_for_arms(self, snapshot: Snapshot, row: Rows) -> Snapshot:
        """Double the places for arms if empty ones provably change nothing, and else add one."""
        old = snapshot.bound
        arms = snapshot.setup.arms
        places = arms.capacity if len(arms.names) <= arms.capacity else 2 * old.task.num_arms

        def sized(capacity: int) -> tuple[Snapshot, Policy, Task]:
            resized = snapshot.with_capacity(capacity)
            return resized, *prepared(resized.setup, self._settings, row)

        found = None
        if may_have_spare_arms(old.policy):
            # A model may fail at the larger size alone, as when it reads a table of a fixed length.
            with contextlib.suppress(Exception):
                roomy, policy, task = sized(max(places, FEWEST_PLACES))
                if ignores_spare_arms(policy, old.policy, task):
                    found = roomy, policy, task
        if found is not None:
            with contextlib.suppress(ValueError):
                return self.carried(*found)
        return self.carried(*sized(0))

    def carried(self, snapshot: Snapshot, policy: Policy, task: Task) -> Snapshot:
        """Carry the state over, or else learn the store's rows again, or else keep the old plan."""
        try:
            return growing.carried(snapshot, self._settings, policy, task)
        except NotCarriedError as error:
            refusal = error
        contents = self._all_rows()
        if contents is not None:
            prior = starting_over.at_its_prior(snapshot, self._settings, policy, task)
            return self._taught(prior, contents)
        withheld = tuple(sorted({*snapshot.setup.withheld, *_STEPS_THAT_KEEP_ROWS}))
        plainer = snapshot.with_setup(withheld=withheld)
        try:
            older = prepared(plainer.setup, self._settings, task.examples.rows)
            return growing.carried(plainer, self._settings, *older)
        except NotCarriedError:
            raise NotCarriedError(
                f"{refusal} It would have to learn all the rows again, which an agent can do only "
                "with keep_log=True and no pruning."
            ) from refusal

    def with_text(self, snapshot: Snapshot, categories: Draft) -> Snapshot:
        """Open the columns in which text has come, provided that they have had only gaps so far."""
        program = snapshot.bound
        columns = categories.keys() - snapshot.setup.categories.keys()
        for column in columns:
            if not (categories[column].open and column in program.blank_columns):
                raise now_text(column)
        contents = self._all_rows()
        if contents is None:
            raise now_text(columns.pop())
        for rows in starting_over.inputs_kept(snapshot, contents):
            for column in columns.difference(blank_columns(rows)):
                raise now_text(column)
        setup = snapshot.setup._replace(categories=growing.for_setup(categories))
        sizes = {column: categories.size(column) for column, x in categories.items() if x.open}
        row = growing.as_level(program.example.rows, columns)
        blank = starting_over.forgetting(snapshot, setup, self._settings)
        return self._taught(started(blank, self._settings, row, sizes, spare=True), contents)

    def _all_rows(self) -> Contents | None:
        """Return the store's contents, if they hold every row that has been learnt."""
        published, contents = self._store.contents()
        if published is not self._published:
            raise OutdatedError
        return contents if starting_over.has_all_rows(published, contents) else None

    def _taught(self, prior: Snapshot, contents: Contents) -> Snapshot:
        old = self._published
        now = self._store.progress(math.nan if old.time is None else old.time)
        now = now._replace(amended=old.amended)  # later ones may have come after the contents
        return starting_over.taught(prior, old, contents, now, self._settings)
