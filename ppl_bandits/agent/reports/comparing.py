"""Sets an agent's posterior beside its like-for-like evidence."""

import functools

import jax
import numpy as np

from ppl_bandits.agent.reports.values import compared_slots, drawn_values, population_of, report_key
from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state import played
from ppl_bandits.agent.state.doubts import Doubts
from ppl_bandits.agent.state.records import Record, rows_of
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.evidence.explained import Explained
from ppl_bandits.evidence.lifts import Comparison
from ppl_bandits.evidence.moments import MOST_PARTS
from ppl_bandits.evidence.outcomes import Outcome, Predicted, predicted
from ppl_bandits.evidence.plays import Plays
from ppl_bandits.evidence.sample import Sample
from ppl_bandits.modeling.derived.reward_moments import RewardMoments, binary_parts
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.population import Population
from ppl_bandits.rounds import Problem, Rows
from ppl_bandits.rounds.padding import padded_size
from ppl_bandits.types import Floats


def unanswered_plays(snapshot: Snapshot, records: list[Record]) -> Plays:
    """Return the plays of decisions that a snapshot has not learnt, with NaN for each reward."""
    layout = snapshot.bound.layout
    steps = np.repeat([r.step for r in records], [r.size for r in records])
    reward = np.full((len(steps), min(layout.reward.width, MOST_PARTS)), np.nan)
    return played.of_decisions(records, rows_of(records, layout), steps, reward, layout)


class Judge:
    """Compares the eligible arms of one request. It works out only what it is asked for."""

    def __init__(
        self, store: DecisionStore, doubts: Doubts, request: Request, measure: Model | None = None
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
        self.sums = self._evidence.sums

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
        if not (self._may_contradict() and self.comparison.contradicts_pooling()):
            return self.values
        reference = self.comparison.reference
        level = self._settled_values[:, [reference]]
        if not np.isfinite(level).all():
            return self.values
        return level + self.comparison.corrected(self._settled_values, reference, self._seed)

    def lifts(self, base: int) -> Floats:
        """Return draws of each arm's lift over the one at this place."""
        self.note_missing_rows()
        values = self._settled_values
        if self.sums is None:
            with np.errstate(invalid="ignore"):
                return values - values[:, [base]]
        comparison = self.comparison._replace(unanswered=self.unanswered)
        return comparison.corrected(values, base, self._seed)

    def note_missing_rows(self) -> None:
        """Warn if the evidence began later than the posterior."""
        if missed := self._evidence.missed:
            message = (
                f"The like-for-like evidence starts afresh, without {missed:,.0f} occasions that "
                "an earlier release learnt and did not keep in its log. error= does not count "
                "them, and a lift takes them as the model does. To leave them out altogether, call "
                "switch(policy, drop_missing=True)."
            )
            self._doubts.noticed.append(Problem(message, code="evidence.afresh"))

    def _may_contradict(self) -> bool:
        """Look for a gap in the rewards themselves, which compiles nothing."""
        if self.sums is None or len(self.slots) < 2:
            return False
        blank = Outcome.blank(len(self.slots), binary_parts(self._learner.model)[:MOST_PARTS])
        contextual = self.sums.sample is not None
        return any(
            self._compared(blank.of_part(part)).contradicts_pooling(at_all=contextual)
            for part in range(len(self.sums.origin))
        )

    def _compared(self, outcomes: Outcome) -> Comparison:
        assert self.sums is not None
        pairs = self.sums.present(self._snapshot.setting)
        return Comparison(self.sums, pairs, self.slots, outcomes, None, None)

    @functools.cached_property
    def outcomes(self) -> Outcome:
        """What each arm's rewards are worth, for an agent that has learnt some."""
        assert self.sums is not None
        draws = take(self._predicted(self._population), (slice(None), self._population.eligible))
        binary = binary_parts(self._learner.model)[:MOST_PARTS]
        with np.errstate(invalid="ignore", over="ignore"):
            return Outcome.fitted(draws, self.sums.origin, binary)

    @functools.cached_property
    def comparison(self) -> Comparison:
        """The evidence in those units."""
        assert self.sums is not None
        comparison = self._compared(self.outcomes).with_stand_ins(self._settled_values)
        if self.sums.sample is None:
            return comparison
        return comparison._replace(explained=self._explained(self.sums.sample, comparison))

    def _predicted(self, population: Population) -> Predicted:
        model = self._learner.model
        found = predicted(
            RewardMoments.of(model),
            self._learner.inference,
            self._snapshot.posterior,
            population,
            report_key(self._seed),
            self._measure or model,
        )
        return Predicted._make(map(np.asarray, found))

    def _explained(self, sample: Sample, comparison: Comparison) -> Explained | None:
        """Ask the model about the sampled rows of the compared arms."""
        place_of = np.full(len(self._snapshot.setup.arms.names), -1)
        place_of[self.slots] = range(len(self.slots))
        own = np.flatnonzero(place_of[sample.plays.arm] >= 0)
        if not len(own):
            return None
        index = np.resize(own, padded_size(len(own), least=256, growth=4))
        arm = sample.plays.arm[index]
        _, context, features = self._snapshot.bound.example.rows
        fixed = self._snapshot.setup.arms.features
        examples, structure = jax.tree.flatten((context, features))
        arrays = [x[index] for x in sample.inputs] + jax.tree.leaves(take(fixed, arm))
        typed = [x.astype(like.dtype) for x, like in zip(arrays, examples, strict=True)]
        rows = Rows(arm, *jax.tree.unflatten(structure, typed))
        draws = self._predicted(Population(rows, np.ones((1, len(arm)))))
        plays = sample.plays.taken(own)
        with np.errstate(invalid="ignore", over="ignore"):
            means = Predicted._make(x.mean(0)[: len(own)] for x in draws)
            return Explained.of(
                plays,
                sample.chance[own],
                means,
                comparison.outcomes,
                place_of[plays.arm],
                comparison.sums.origin,
            )

    @functools.cached_property
    def unanswered(self) -> Plays | None:
        """The decisions that await a reward. With a window, time alone says which those are."""
        if self._store.settings.window is not None:
            return None
        records = self._store.ahead_of(self._published)
        return unanswered_plays(self._snapshot, records) if records else None
