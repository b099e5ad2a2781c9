"""A policy that is prepared for an agent's inputs, and runs its compiled calls at little cost."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from ppl_bandits.agent.state.arm_table import CandidateBatch
from ppl_bandits.agent.state.compiled import updating
from ppl_bandits.agent.state.compiled.form import UPDATE, Inputs, Leaves, StateForm
from ppl_bandits.agent.state.compiled.updating import updates_quickly
from ppl_bandits.agent.state.host.additions import Additions
from ppl_bandits.agent.state.host.arms import IndependentArms
from ppl_bandits.agent.state.host.learners import plain_learner
from ppl_bandits.agent.state.host.steps import Steps
from ppl_bandits.agent.state.packed_rows import WORD, PackedBatch, Words, as_words
from ppl_bandits.agent.state.records import Offered
from ppl_bandits.evidence.outcomes import Parts
from ppl_bandits.modeling.derived.placing import Runs
from ppl_bandits.modeling.guards.missing import blank_columns
from ppl_bandits.modeling.model import Model
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.budgets.policy import BudgetedLearner
from ppl_bandits.policies.learner import Learner
from ppl_bandits.rounds import Problem
from ppl_bandits.rounds.padding import example_of, padded_size
from ppl_bandits.rounds.slates import first_members
from ppl_bandits.tracing import compiling
from ppl_bandits.tracing.arrays import is_key
from ppl_bandits.tracing.boundary import arrays_of
from ppl_bandits.tracing.compiling import Options
from ppl_bandits.tracing.devices import live_device, placed
from ppl_bandits.tracing.sharing import Droppable

_R = TypeVar("_R")
_DONATED_ABOVE = 2**18  # numbers in a state; a larger one may be updated in place
_STATE = 3  # the place of the state among the arguments of `learn`
_NO_INPUTS = Inputs.of()
_MOST_SOUND = 2**13  # rows that are remembered to have passed the check
_Counters = tuple[int, int, int, float]  # as `UPDATE` packs them


class UsualOffer(NamedTuple):
    """An offer that comes again and again, with any fixed features, in each form that is needed."""

    everything: CandidateBatch
    """That of the arms for which it was made."""
    pool: int
    """0 for all the arms, and else the number of its set of eligible ones."""
    candidates: CandidateBatch
    on_device: CandidateBatch
    inputs: Inputs
    """Those of a plain decision."""
    offered: list[Offered | None]


class Narrow(NamedTuple):
    """A model without spare places, and where its levels' latents lie among those fitted."""

    model: Model
    runs: dict[str, Runs]


class Update(NamedTuple):
    """What the compiled update makes of a state."""

    leaves: Leaves
    refused: bool
    """Whether a row is one that the policy cannot learn."""
    problems: Sequence[str | Problem]
    due: bool
    """Whether it has left a refit to be made."""


@dataclasses.dataclass
class Memo:
    """What has been worked out from a program, to be used again."""

    all_arms: UsualOffer | None = None
    some_arms: dict[tuple[object, ...], UsualOffer] = dataclasses.field(default_factory=dict)
    """The offers of the latest lists of eligible arms."""
    default_reward: bytes | None = None
    narrow: tuple[object, Narrow] | None = None
    """The latest numbers of arms and levels, and the model for those."""
    metrics: dict[str, tuple[Model, Model]] = dataclasses.field(default_factory=dict)
    """For each metric, the model that it was last asked of, and the one that measures it."""
    parts: Parts | None = None
    stored: dict[str, bytes] | None = None
    """The parts that describe it in a database."""


class Program:
    """A prepared policy, with the compiled calls that it has needed so far."""

    def __init__(self, policy: Policy, task: Task, state: object) -> None:
        self.policy = policy
        self.task = task
        self.example = task.examples._replace(rows=first_members(task.examples.rows))
        """One valid row of a single arm, which fixes the form of all others."""
        self.blank_columns = dict.fromkeys(blank_columns(self.example.rows), (None,))
        """Those that were missing in that row, with the level that they have if text follows."""
        self.form = StateForm.of(task.examples, state)
        self.layout = self.form.layout
        self.quick = updates_quickly(policy, state)
        """Whether its updates take a short time, however many rows it has learnt."""
        self.large = self.quick and sum(map(np.size, jax.tree.leaves(state))) > _DONATED_ABOVE
        """Whether the state is better updated in place."""
        self.budget = policy if isinstance(policy, BudgetedLearner) else None
        """The policy, if it has a budget."""
        self.memo = Memo()
        self._numbers = [x if is_key(x) else placed(x) for x in arrays_of(policy)]
        self._compiled = Droppable()
        self._sound: set[bytes] = set()

    def run(
        self,
        function: Callable[..., _R],
        leaves: Leaves,
        words: Words,
        inputs: Inputs = _NO_INPUTS,
        *,
        fixed: tuple[Hashable, ...] = (),
        in_place: bool = False,
    ) -> _R:
        """Return `function(form, policy, *fixed, leaves, words, *inputs.trees)`."""
        # Looking through the policy or the state would show in a round's time.
        key = function, fixed, in_place, len(words), inputs.shapes
        found: compiling.Program[_R] | None = self._compiled.get(key)
        if found is not None:
            try:
                return found.run(*self._numbers, *leaves, words, *inputs.arrays)
            except TypeError:  # a user's state has changed its types, as from int to float
                pass
        found = self.traced(function, leaves, words, inputs, fixed=fixed, in_place=in_place)
        return found.run(*self._numbers, *leaves, words, *inputs.arrays)

    def traced(
        self,
        function: Callable[..., _R],
        leaves: Leaves,
        words: Words,
        inputs: Inputs = _NO_INPUTS,
        *,
        fixed: tuple[Hashable, ...] = (),
        in_place: bool = False,
    ) -> compiling.Program[_R]:
        """Trace the same call or find its code, and keep that for `run`."""
        options = Options(
            donate=_STATE if in_place else None,
            device=live_device(),
            brief=function is updating.learn and self.quick,
        )
        found = compiling.program(
            function, self.form, self.policy, *fixed, leaves, words, *inputs.trees, options=options
        )
        self._compiled[function, fixed, in_place, len(words), inputs.shapes] = found
        return found

    @functools.cached_property
    def independent_arms(self) -> IndependentArms | None:
        """Its arms, if NumPy can choose among them."""
        return None if self.large else IndependentArms.of(self.policy, self.form)

    @functools.cached_property
    def _host_update(self) -> Additions | Steps | None:
        learner = plain_learner(self.policy, self.form)
        if learner is None or self.large:
            return None
        return Additions.of(learner, self.form) or Steps.of(learner, self.form)

    def updated(
        self, leaves: Leaves, batch: PackedBatch, counters: _Counters, in_place: bool
    ) -> Update:
        """Return a state after it has learnt a batch. `in_place` lets it use up a large one."""
        if batch.is_few_whole_rows and (on_host := self._host_update) is not None:
            _, now, _, _ = counters
            if isinstance(on_host, Additions):
                new = on_host.updated(leaves, batch, now, self._soundly_updated)
            else:
                new = on_host.updated(leaves, batch, now)
            if new is not None:
                return Update(new, False, (), False)
        return self._compiled_update(leaves, batch, counters, in_place)

    def _compiled_update(
        self, leaves: Leaves, batch: PackedBatch, counters: _Counters, in_place: bool
    ) -> Update:
        words = as_words(UPDATE.pack(*counters), *self.pad(batch))
        # An update in place uses up all the arrays of a large state, so those are never shared.
        fixed = (not self.large,)
        changed, bits, flags = self.run(
            updating.learn, leaves, words, fixed=fixed, in_place=in_place and self.large
        )
        errors, problems, due = np.asarray(bits).tolist()
        new = [old if x is None else x for old, x in zip(leaves, changed, strict=True)]
        return Update(new, bool(errors), flags.decode(problems) if problems else (), bool(due))

    def _soundly_updated(self, leaves: Leaves, batch: PackedBatch) -> Leaves | None:
        update = self._compiled_update(leaves, batch, (0, 0, 0, 1.0), in_place=False)
        return None if update.refused or update.problems else update.leaves

    def pad(self, batch: PackedBatch) -> PackedBatch:
        """Pad a batch to one of a few lengths. Beside a full refit, much padding costs little."""
        together = self.layout.slate_size or 1
        if self.quick and len(batch.weights) == WORD * together:
            return batch
        if not batch.size:  # as of a slate that was not seen
            return self.pad(self.padding)
        size = padded_size(batch.size // together, growth="half" if self.quick else 4)
        return batch.padded(size, together)

    @property
    def padding(self) -> PackedBatch:
        """A batch that teaches nothing."""
        return self.layout.packed(example_of(self.task.examples), 0)

    def input_errors(self, batch: PackedBatch) -> dict[int, str]:
        """Return why the policy cannot learn from each row that it cannot."""
        # The check reads no state, and a row of only an arm and a reward tends to come again.
        bare = batch.size == 1 and self.layout.is_bare and batch.is_few_whole_rows
        key = batch.rows[:WORD] + batch.rewards if bare else None
        if key in self._sound:
            return {}
        found, flags = self.run(updating.check, (), as_words(*self.pad(batch)))
        bits = np.asarray(found)[: batch.size]
        errors = {row: str(flags.decode(bits[row])[0]) for row in bits.nonzero()[0].tolist()}
        if key is not None and not errors and len(self._sound) < _MOST_SOUND:
            self._sound.add(key)
        return errors

    @property
    def parts(self) -> Parts:
        """The numbers that the evidence keeps of a reward."""
        if self.memo.parts is None:
            learner = self.checked
            self.memo.parts = Parts.of(self.example.reward, learner.model if learner else None)
        return self.memo.parts

    def learner(self, purpose: str) -> Learner:
        """Return the policy, if it has a posterior."""
        if not isinstance(self.policy, Learner):
            raise ValueError(f"{purpose} needs a policy with a model, such as pb.Thompson(model).")
        return self.policy

    @property
    def checked(self) -> Learner | None:
        """The policy, if it has a model of the rewards themselves."""
        policy = self.policy
        return policy if isinstance(policy, Learner) and policy.transform is None else None
