"""All that an agent has learnt, as a value that never changes."""

import copy
import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from ppl_bandits.agent.state import played
from ppl_bandits.agent.state.arm_table import ArmTable
from ppl_bandits.agent.state.compiled import updating
from ppl_bandits.agent.state.compiled.form import COUNTERS, Leaves, to_leaves
from ppl_bandits.agent.state.compiled.updating import deferred
from ppl_bandits.agent.state.packed_rows import PackedBatch, as_words
from ppl_bandits.agent.state.program import Program
from ppl_bandits.agent.state.records import Record, times_of
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.checking.monitor import Monitor
from ppl_bandits.evidence.evidence import Evidence, Setting, Waiting
from ppl_bandits.health.verdict import distinct
from ppl_bandits.inference.history import History, histories
from ppl_bandits.inputs.levels import Categories
from ppl_bandits.inputs.occasions import tallied
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import InferenceState, Learner, LearnerState
from ppl_bandits.rounds import Problem
from ppl_bandits.tracing.devices import placed
from ppl_bandits.types import HostArray, Name

_SLACK = 64


class Setup(NamedTuple):
    """What an agent was told, before any model is read."""

    policy: Policy
    arms: ArmTable
    categories: Categories
    """An open column is listed with no levels, since the store keeps those."""
    columns: Mapping[str, list[Name]] = {}
    """The order in which the columns of the context and the features first came."""
    ordinal_text: bool = False
    """Whether the model gets no level counts, as in an agent first saved in format 1."""
    indicators: bool = False
    """Whether a column of two levels has one weight, as in an agent first saved in format 2."""
    switches: int = 0
    """How often the policy has been replaced, by which the other workers of a store can tell."""
    withheld: tuple[str, ...] = ()
    """The conjugate pairs that were unknown when it was saved. With them, the plan could change,
    and the state would no longer fit it."""
    capacities: Mapping[Hashable, int] = {}
    """How many levels of each open column the model has places for."""
    slate_size: int | None = None
    """How many arms every decision plays, once it is known that a reward is for a whole slate."""
    first_arms: int = 0
    """How many arms the experiment began with, or 0 where an earlier release did not note it."""


class Totals(NamedTuple):
    """What the rows that have been learnt come to, apart from the posterior."""

    counts: HostArray
    """The occasions of each arm."""
    monitor: Monitor
    evidence: Evidence | None
    """None in what an earlier release stored, until it has been rebuilt."""
    lasting: tuple[Problem, ...] = ()
    """Problems that no later update mends."""
    misfit: str = ""
    """The first gross misfit of the model that was found."""


class Progress(NamedTuple):
    """How far an experiment has come."""

    decisions: int
    pending: int
    answers: int
    amended: int
    time: float
    """NaN until the agent has been told a time."""


class Provisional(NamedTuple):
    """A state that has also learnt the decisions that were open, each as far as its age allowed."""

    leaves: Leaves
    problems: tuple[Problem, ...]
    progress: Progress


class Settled(NamedTuple):
    """Under a budget, how much more the learnt decisions came to than they were charged."""

    since: int = 0
    """How many decisions had been made when the policy took over."""
    carried: float = 0.0
    surprises: float = 0.0
    """The sums for the decisions until then, and for the later ones."""
    repaid_by: float = 0.0
    """The step by which the surprises in the latest batch of rewards are to be made up for."""
    mean_square: float = 0.0
    decisions: float = 0.0
    """The `Noise` of what they came to."""


class Snapshot(NamedTuple):
    """The arms, and a policy's state after some rows. Each change makes a new one."""

    setup: Setup
    totals: Totals
    half_life: float | None
    held_out: tuple[Name, ...]
    """The two settings that the evidence depends on."""
    program: Program | None = None
    """None until the shapes of the model's inputs are known."""
    leaves: Leaves = ()
    room: float = np.inf
    """How many more rows the state's history can take."""
    due: bool = False
    """Whether it is waiting for `refitted`."""
    problems: tuple[Problem, ...] = ()
    updates: int = 0
    now: int = 0
    """How many decisions had been made by the last update."""
    time: float | None = None
    held: float = 0.0
    """With a half-life, the time to which the rows have faded, and the weight that they have."""
    amended: int = 0
    lost: int = 0
    """How many changes to closed decisions it has dealt with, and how many it could not learn."""
    provisional: Provisional | None = None
    recent: tuple[PackedBatch, ...] = ()
    """The latest decisions' rows, which join the `totals` together, as that is much cheaper.

    It is the agent's one buffer of rows.
    """
    recent_records: tuple[Record, ...] = ()
    """Those decisions, for their times, sizes and tallies."""
    settled: Settled = Settled()
    pruned: bytes = b""
    """The saved snapshot of the pruned decisions alone, from which it can learn the rest again."""

    @classmethod
    def first(cls, setup: Setup, settings: Settings) -> "Snapshot":
        """Return the snapshot of an agent that has not met its inputs."""
        counts = np.zeros(len(setup.arms.names), np.int64)
        totals = Totals(counts, Monitor(settings.seed, live=True), Evidence())
        held_out = tuple(arm for arm, _ in settings.holdout or ())
        return cls(setup, totals, settings.half_life, held_out)

    @property
    def bound(self) -> Program:
        """The program of a snapshot that is known to have one."""
        assert self.program is not None
        return self.program

    @property
    def serving(self) -> "Snapshot":
        """The snapshot with the state that decisions and reports come from."""
        if (ahead := self.provisional) is None:
            return self
        problems = tuple(dict.fromkeys([*self.problems, *ahead.problems]))
        return self._replace(leaves=ahead.leaves, problems=problems, provisional=None)

    @property
    def discount(self) -> float:
        """About the share of its weight that a row keeps from one decision to the next."""
        by_clock = 1.0 if self.time is None else 1 - 1 / max(self.held, 2)
        return self.bound.learner("A discount").discount * by_clock

    @property
    def state(self) -> object:
        """A copy of the policy's state, as it knows it."""
        return self.bound.form.state(jax.device_put([np.array(x) for x in self.leaves]))

    @property
    def posterior(self) -> InferenceState:
        """A copy of the inference method's state, for a policy that has a model."""
        return cast(LearnerState, self.state).posterior

    def with_setup(self, **changes: Any) -> "Snapshot":
        """Return the snapshot with other fields in its `setup`."""
        return self._replace(setup=self.setup._replace(**changes))

    def with_capacity(self, capacity: int) -> "Snapshot":
        """Return the snapshot with so many places for arms, or with 0 no spare ones."""
        return self.with_setup(arms=dataclasses.replace(self.setup.arms, capacity=capacity))

    def with_state(self, policy: Policy, task: Task, state: object) -> "Snapshot":
        """Return the snapshot with a prepared policy and its state."""
        return self._replace(
            program=Program(policy, task, state),
            leaves=placed(to_leaves(state)),
            room=min(
                (h.chunks.weight.size - int(h.used) for h in histories(state)), default=np.inf
            ),
            due=bool(deferred(policy, state)),
            provisional=None,
        )

    def latest_learnt(self) -> float:
        """Return about the latest time of any row that it has learnt, and never a later one."""
        times = [times_of(self.recent_records)]
        if (evidence := self.totals.evidence) is not None:
            times += [rows.plays.time for rows in evidence.waiting]
            times += [] if evidence.sums is None else [evidence.sums.timed.start]
        return float(np.fmax.reduce(np.concatenate(times), initial=-np.inf))

    def share_kept(self, time: float, settings: Settings) -> float:
        """Return the share of their weight that its rows keep by this time."""
        return 1.0 if self.time is None else float(settings.fading(time - self.time))

    def updated(
        self,
        batch: PackedBatch,
        seed: int,
        now: int,
        *,
        in_place: bool = False,
        faded: float = 1.0,
        of: Sequence[Record] = (),
    ) -> "Snapshot | None":
        """Return the snapshot after one update, or None if a row is one that it cannot learn.

        A refit may be left due. `in_place` lets it use up this snapshot's arrays, if large.
        `faded` is the share of their weight that the earlier rows keep. Given the decisions that
        they are `of`, the rows join the `recent` ones.
        """
        count = batch.size // (self.setup.slate_size or 1)
        old = self if count <= self.room else self.with_room(count)
        now = max(now, old.now)
        update = old.bound.updated(old.leaves, batch, (seed, now, old.updates, faded), in_place)
        if update.refused:
            return None
        fields = list(old)  # `_replace` would take a twentieth of a round
        fields[_LEAVES] = update.leaves
        fields[_ROOM] = old.room - count
        fields[_DUE] = update.due
        fields[_PROBLEMS] = ()
        fields[_UPDATES] = old.updates + 1
        fields[_NOW] = now
        if of and count:
            fields[_RECENT] = (*old.recent, batch)
            fields[_RECENT_RECORDS] = (*old.recent_records, *of)
        new = tuple.__new__(Snapshot, fields)
        return new.with_problems(update.problems) if update.problems else new

    def with_room(self, count: int) -> "Snapshot":
        """Return the snapshot with a history that can take so many more rows."""
        if count <= self.room:
            return self
        # Equal rows may have merged. Some slack keeps a nearly full buffer from asking often.
        state = self.state
        needed = max(int(history.used) for history in histories(state)) + count + _SLACK
        state = jax.tree.map(
            lambda part: part.with_room(needed) if isinstance(part, History) else part,
            state,
            is_leaf=lambda part: isinstance(part, History),
        )
        return self.with_state(self.bound.policy, self.bound.task, state)

    def with_problems(self, found: Sequence[str | Problem]) -> "Snapshot":
        """Return the snapshot with more problems. An update's flags hold nothing else."""
        problems = cast(Sequence[Problem], found)
        totals = self.totals
        lasting = distinct([*totals.lasting, *(problem for problem in problems if problem.lasting)])
        if len(lasting) > len(totals.lasting):  # a database rewrites totals that are a new object
            totals = totals._replace(lasting=tuple(lasting))
        latest = tuple(dict.fromkeys([*self.problems, *problems]))
        return self._replace(problems=latest, totals=totals)

    def refitted(self, seed: int) -> "Snapshot":
        """Return the snapshot after any refit that is due."""
        if not self.due:
            return self
        program = self.bound
        words = as_words(COUNTERS.pack(seed, self.now, self.updates))
        leaves, bits, flags = program.run(updating.refit, self.leaves, words)
        found = flags.decode(np.asarray(bits))
        return self._replace(leaves=leaves, due=False).with_problems(found)

    def totalled(self) -> "Snapshot":
        """Return the snapshot with its `recent` rows in its totals."""
        if not self.recent:
            return self
        packed = PackedBatch.joined(self.recent)
        layout = self.bound.layout
        batch, steps = layout.unpacked(as_words(*packed))
        monitor = copy.copy(self.totals.monitor)
        if self.bound.checked:
            # The check is told of positions even if the model is not, to find what they explain.
            in_slates = not layout.slate_size and np.any(batch.rows.position)
            monitor.add_decisions(
                *((batch, steps) if in_slates else layout.as_taught(batch, steps))
            )
        counts = tallied(self.totals.counts, np.asarray(batch.rows.arm), np.asarray(batch.weight))
        evidence = self.totals.evidence
        if evidence is not None:
            evidence = self.with_decisions(evidence, self.recent_records, packed)
        totals = self.totals._replace(counts=counts, monitor=monitor, evidence=evidence)
        return self._replace(totals=totals, recent=(), recent_records=())

    def with_decisions(
        self, evidence: Evidence, records: Sequence[Record], packed: PackedBatch
    ) -> Evidence:
        """Return the evidence with decisions whose rows are `packed`."""
        if not packed.size:
            return evidence
        layout = self.bound.layout
        batch, steps = layout.unpacked(as_words(*packed))
        plays = played.of_decisions(
            records, packed.rows, steps, self.bound.parts.flat(batch.reward), layout
        )
        inputs = played.varying_inputs(batch.rows, layout, self.setup.arms.features is not None)
        place = plays.step - 1 + evidence.given
        return evidence.with_rows(Waiting(plays, place, inputs), self.setting)

    @property
    def setting(self) -> Setting:
        """What the evidence has to know of the agent."""
        arms = self.setup.arms
        policy = self.bound.policy
        return Setting(
            num_arms=len(arms.names),
            favoured=np.append(arms.slots(self.held_out, retired=True), 0),
            step=self.now,
            time=np.nan if self.time is None else self.time,
            by_step=-math.log(policy.discount) if isinstance(policy, Learner) else 0.0,
            by_time=0.0 if self.half_life is None else math.log(2) / self.half_life,
        )


_LEAVES, _ROOM, _DUE, _PROBLEMS, _UPDATES, _NOW, _RECENT, _RECENT_RECORDS = map(
    Snapshot._fields.index,
    ("leaves", "room", "due", "problems", "updates", "now", "recent", "recent_records"),
)
