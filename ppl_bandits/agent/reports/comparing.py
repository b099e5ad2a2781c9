"""Sets an agent's posterior beside its like-for-like evidence."""

import dataclasses
import functools

import jax
import numpy as np

from ppl_bandits.agent.reports.values import compared_slots, drawn_values, population_of, report_key
from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state import played
from ppl_bandits.agent.state.doubts import Doubts
from ppl_bandits.agent.state.packed_rows import WORD
from ppl_bandits.agent.state.program import Narrow
from ppl_bandits.agent.state.records import Record, batch_of
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.evidence.explained import Explained, by_arm
from ppl_bandits.evidence.gaps import Comparison
from ppl_bandits.evidence.lifts import corrected, disagree, follows_a_reward, lifts_of, ranking
from ppl_bandits.evidence.outcomes import Outcome, Predicted, predicted
from ppl_bandits.evidence.plays import Plays
from ppl_bandits.evidence.sample import Sample
from ppl_bandits.modeling.derived.reward_moments import RewardMoments
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.population import Population
from ppl_bandits.rounds import Problem, Rows
from ppl_bandits.rounds.padding import padded_size
from ppl_bandits.types import Floats, Integers

_VISITORS = 32
_MOST_ROWS = 4096
_ENOUGH_TO_MEET = 100  # occasions of each of two arms
_NEVER_MET = Problem(
    "An arm was never played in the same period as another, so a difference between them may be "
    "one between their times. No arm can win, and its lift is very wide. Pass the arms of one "
    "period to one call of learn, or give them the same time=.",
    code="evidence.never_met",
)


def unanswered_plays(snapshot: Snapshot, records: list[Record]) -> Plays:
    """Return the plays of decisions that a snapshot has not learnt, with NaN for each reward."""
    layout = snapshot.bound.layout
    batch = batch_of(records, layout, default=bytes(WORD * layout.reward.width))
    steps = np.frombuffer(batch.steps, np.int64)
    reward = np.full((len(steps), len(snapshot.bound.parts.binary)), np.nan)
    return played.of_decisions(records, batch.rows, steps, reward, layout)


class Judge:
    """Compares the eligible arms of one request. It works out only what it is asked for."""

    def __init__(
        self, store: DecisionStore, doubts: Doubts, request: Request, measure: Narrow | None = None
    ) -> None:
        self._store = store
        self._doubts = doubts
        self._published = request.published
        self._measure = measure
        self._snapshot = snapshot = request.snapshot.totalled()
        self._learner = snapshot.bound.learner("A summary")
        self._seed = store.settings.seed
        self.slots = compared_slots(request)
        self.counts = snapshot.totals.counts[self.slots]
        self._population = population_of(self._learner, request)
        assert snapshot.totals.evidence is not None
        self._evidence = snapshot.totals.evidence.folded(snapshot.setting)
        # The reward of a whole slate does not compare its members.
        self.sums = None if snapshot.setup.slate_size else self._evidence.sums

    def _values(self, snapshot: Snapshot) -> Floats:
        drawn = drawn_values(snapshot, self._population, self._seed, self._measure)
        return np.asarray(drawn)[:, self._population.eligible]

    @functools.cached_property
    def values(self) -> Floats:
        """Posterior draws `[draws, arms]` of the values."""
        return self._values(self._snapshot)

    @functools.cached_property
    def _settled_values(self) -> Floats:
        """The same without the open decisions, which count only if all arms share one delay."""
        if self._snapshot.provisional is None:
            return self.values
        return self._values(self._snapshot._replace(provisional=None))

    @functools.cached_property
    def ranked_values(self) -> Floats:
        """The draws that rank the arms: the posterior's, unless the evidence contradicts it."""
        if self.sums is None or len(self.slots) < 2:
            return self.values
        settled = self._settled_values
        # The rewards alone compile nothing, and mostly show that there is nothing to correct.
        blank = Outcome.blank(len(self.slots), self._snapshot.bound.parts.binary)
        unmodelled = self._compared(blank, signed=False)
        # With contexts, how large a gap should be depends on what they explain.
        errors = unmodelled.by_chance() if self.sums.sample is None else 0
        if unmodelled.has_gap(errors) or not follows_a_reward(unmodelled, settled):
            ranked = ranking(self.comparison, settled, self._seed)
            if ranked is not None:
                return ranked
        if settled is not self.values and disagree(unmodelled, settled, self.values):
            return settled
        return self.values

    def lifts(self, base: int) -> Floats:
        """Return draws of each arm's lift over the one at this place."""
        self.note_doubts()
        values = self._settled_values
        if self.sums is None:
            return lifts_of(values, base)
        comparison = self.comparison
        if self.unanswered is not None:
            comparison = dataclasses.replace(comparison, unanswered=self.unanswered)
        return corrected(comparison, values, base, self._seed)

    def note_doubts(self) -> None:
        """Warn if the evidence began later than the posterior, or can compare nothing."""
        if self.sums is not None and self._evidence.given:
            arm, rival = self.sums.pairs.arms
            met = np.append(arm[arm != rival], rival[arm != rival])
            enough = self.slots[self.counts >= _ENOUGH_TO_MEET]
            if len(enough) > 1 and not np.isin(enough, met).all():
                self._doubts.noticed.append(_NEVER_MET)
        if missed := self._evidence.missed:
            message = (
                f"The like-for-like evidence starts afresh, without {missed:,.0f} occasions that "
                "an earlier release learnt and did not keep in its log. error= does not count "
                "them, and a lift takes them as the model does. To leave them out altogether, call "
                "switch(policy, drop_missing=True)."
            )
            self._doubts.noticed.append(Problem(message, code="evidence.afresh"))

    def _compared(self, outcomes: Outcome, *, signed: bool = True) -> Comparison:
        assert self.sums is not None
        pairs = self.sums.present(self._snapshot.setting)
        return Comparison(self.sums, pairs, self.slots, outcomes, signed=signed)

    @functools.cached_property
    def _asked(self) -> Predicted:
        return self._of_arms(self._population)

    def _of_arms(self, population: Population) -> Predicted:
        return take(self._predicted(population), (slice(None), population.eligible))

    @functools.cached_property
    def outcomes(self) -> Outcome:
        """What each arm's rewards are worth on its usual visitors, once it has learnt some."""
        assert self.sums is not None
        if self.sums.sample is None or self._population.rows.context is None:
            return self._asked_outcomes
        return self._fitted(self._of_arms(self._visitors(self.sums.sample)))

    @functools.cached_property
    def _asked_outcomes(self) -> Outcome:
        """The same for the population that was asked about, where a sale may be worth more."""
        return self._fitted(self._asked)

    def _fitted(self, draws: Predicted) -> Outcome:
        assert self.sums is not None
        with np.errstate(invalid="ignore", over="ignore"):
            found = Outcome.fitted(draws, self.sums.origin, self._snapshot.bound.parts.binary)
        return found._replace(excluded=(self._asked.value == -np.inf).all(0))

    def _visitors(self, sample: Sample) -> Population:
        """Return the arms in some contexts that were met, where a reward has its usual worth."""
        width = self._population.weight.shape[1]
        count = int(np.clip(_MOST_ROWS // width, 1, _VISITORS))
        met = self._rows(
            sample, np.linspace(0, len(sample.lot) - 1, count).astype(int).repeat(width)
        )
        rows = take(self._population.rows, np.tile(np.arange(width), count))
        weight = np.tile(self._population.eligible / count, (count, 1))
        return Population(rows._replace(context=met.context), weight)

    def _rows(self, sample: Sample, index: Integers) -> Rows:
        arm = sample.plays.arm[index]
        _, context, features, *_ = self._snapshot.bound.example.rows
        fixed = self._snapshot.setup.arms.features
        position = self._snapshot.bound.task.examples.rows.position
        examples, structure = jax.tree.flatten((context, position, features))
        arrays = [x[index] for x in sample.inputs] + jax.tree.leaves(take(fixed, arm))
        typed = [x.astype(like.dtype) for x, like in zip(arrays, examples, strict=True)]
        context, position, features = jax.tree.unflatten(structure, typed)
        return Rows(arm, context, features, position)

    @functools.cached_property
    def comparison(self) -> Comparison:
        """The evidence, in the units of the values that were asked for."""
        sums = self.sums
        assert sums is not None
        asked = self._asked_outcomes
        usable = (asked.nearly | asked.excluded).all()
        comparison = self._compared(asked if usable else self.outcomes)
        place_of = np.full(len(self._snapshot.setup.arms.names), -1)
        place_of[self.slots] = range(len(self.slots))
        if sums.sample is None or place_of[sums.sample.plays.arm].max() < 0:
            return comparison.with_stand_ins(np.median(self._asked.value, 0))

        # The model is asked about the sampled rows of the compared arms.
        sample = sums.sample.taken(place_of[sums.sample.plays.arm] >= 0)
        place = place_of[sample.plays.arm]
        index = np.resize(np.arange(len(place)), padded_size(len(place), least=256, growth=4))
        draws = self._predicted(Population(self._rows(sample, index), np.ones((1, len(index)))))
        draws = take(draws, (slice(None), slice(len(place))))
        weight = sample.plays.weight / sample.chance
        with np.errstate(invalid="ignore", over="ignore"):
            levels = by_arm(np.median(draws.value, 0), place, weight, len(self.slots))
            comparison = comparison.with_stand_ins(levels)
            outcomes = comparison.outcomes
            explained = Explained.of(sums, sample, draws, outcomes, place, self._asked.value)
        return dataclasses.replace(comparison, explained=explained)

    def _predicted(self, population: Population) -> Predicted:
        model = self._learner.model
        found = predicted(
            RewardMoments.of(model),
            self._learner.inference,
            self._snapshot.posterior,
            population,
            report_key(self._seed),
            *(self._measure or Narrow(model, {})),
        )
        return Predicted._make(map(np.asarray, found))

    @functools.cached_property
    def unanswered(self) -> Plays | None:
        """The decisions that await a reward. With a window, time alone says which those are."""
        if self._store.settings.window is not None:
            return None
        records = [x for x in self._store.ahead_of(self._published) if x.counted()]
        return unanswered_plays(self._snapshot, records) if records else None
