"""Keeps the running scores of a model's rewards, and the rows that wait to be scored.

If the latents are drawn from a posterior that has learnt some rows, then under a right model those
rows look like fresh draws given the latents, conditional on all that came before. So each block is
scored once, just after it has been learnt, however its arms were chosen, and then dropped.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jax import Array

from ppl_bandits.checking.replicates import CHUNK, Replicator
from ppl_bandits.checking.seen import Seen, joined_rows
from ppl_bandits.checking.tallies import PERIODS, Tally, columns_of, edges_of
from ppl_bandits.inference.base import Inference
from ppl_bandits.inputs.occasions import Occasions
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.learner import InferenceState
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.tracing.compiling import compiled_quickly
from ppl_bandits.types import HostArray, Integers, Name

ENOUGH = 200
"""Nothing is scored, or compiled, unasked before there are so many rows."""
SMALLEST_BLOCK = 64
FIRST_PERIOD = 64.0

_DRAWS = 8
_MANY_LATENTS = 8192
_UNTHINNED = 4096  # rows; later batches are sampled, so that they stay cheap
_LEAST_SHARE = 1 / 32
_GOLDEN = (5**0.5 - 1) / 2
_FADED = 0.75  # a row that a discount has faded past this is no longer in the posterior


class Source(NamedTuple):
    """A posterior that has learnt the waiting rows, by decision number `now`."""

    model: Model
    inference: Inference
    state: InferenceState
    discount: float = 1.0
    now: int = 0


@compiled_quickly
def _latents(
    model: Model, inference: Inference, state: InferenceState, seed: Integers
) -> tuple[Array | None, Latents]:
    # One draw would do. Several average out its noise, which leaves a check on the safe side.
    count = _DRAWS if model.dim <= _MANY_LATENTS else 1
    key = random.fold_in(random.key_from_seed(0), seed[0])
    latents = inference.sample_many(model, state, key, count)
    own = {n: latents[n].astype(float).reshape(count, *x) for n, x in model.shapes.items()}
    return inference._params(state), own


def _optimism(source: Source, occasions: float) -> float:
    """Return about how many standard deviations of a reward a right model may predict too much by.

    A bandit plays what it overrates. The prior allows for that on average, but not if the arms are
    closer than it expects, and the excess then follows the posterior's width. The factor is fitted
    to Thompson sampling on arms that are all equal.
    """
    memory = min(occasions, 1 / max(1 - source.discount, 1e-300))
    dim = source.model.dim
    return 0.35 * math.sqrt(2 * math.log1p(dim) * min(1.0, dim / memory))


@dataclasses.dataclass
class Monitor:
    """What is known of a model's fit. Its fields are replaced and never written into."""

    seed: int
    live: bool
    """Whether more rows may come, so that it may be looked at again and again."""
    waiting: tuple[Seen, ...] = ()
    held: int = 0
    """The number of waiting rows."""
    arrived: int = 0
    scored: int = 0
    occasions: float = 0.0
    totals: bool = False
    """Whether any row has stood for several trials."""
    period: float = FIRST_PERIOD
    """The occasions in each period of time."""
    columns: list[tuple[str, Name]] = dataclasses.field(default_factory=list)
    edges: HostArray | None = None
    tallies: dict[str, Tally] = dataclasses.field(default_factory=dict)
    singles: tuple[tuple[Batch, HostArray], ...] = ()
    """The latest rows that came one by one, with their steps. They count as `held`."""

    @classmethod
    def of(cls, rows: Rows, occasions: Occasions, seed: int) -> "Monitor":
        """Return the monitor of one data set."""
        if occasions.reward is None or not len(occasions.row):
            return cls(seed, live=False)
        seen = Seen.of_occasions(rows, occasions)
        period = np.nanmax([*seen.place, 1e-9]) / 12 * (1 + 1e-9)  # twelve periods hold every row
        return cls(
            seed,
            live=False,
            waiting=(seen,),
            held=len(seen.weight),
            arrived=len(seen.weight),
            occasions=float(occasions.counts.sum()),
            totals=bool((seen.trials != 1).any()),
            period=float(period),
        )

    def add(self, seen: Seen, occasions: float) -> None:
        """Take rows that have just been learnt, and that stand for so many occasions."""
        self.gather()
        first = self.arrived
        self.arrived += len(seen.weight)
        if self.arrived > _UNTHINNED:
            # Multiples of the golden ratio pick rows evenly, and in step with no cycle of theirs.
            share = max(_UNTHINNED / self.arrived, _LEAST_SHARE)
            seen = take(seen, np.flatnonzero(np.arange(first, self.arrived) * _GOLDEN % 1 < share))
        if len(seen.weight):
            self.waiting += (seen,)
            self.held += len(seen.weight)
        self.occasions += occasions

    def add_decisions(self, batch: Batch, steps: HostArray) -> None:
        """Take the rows of decisions that have just been learnt, which nothing will write into."""
        if len(steps) > 1:
            self.add(Seen.of_batch(batch, steps, self.occasions), len(steps))
            return
        self.singles += ((batch, steps),)  # any array operation would show in a live round's time
        self.held += 1
        self.arrived += 1
        self.occasions += 1
        if len(self.singles) == CHUNK:
            self.gather()

    def gather(self) -> None:
        """Move the `singles` to the waiting rows."""
        if self.singles:
            batch = joined_rows([batch for batch, _ in self.singles])
            steps = np.concatenate([steps for _, steps in self.singles])
            seen = Seen.of_batch(batch, steps, self.occasions - len(steps))
            self.waiting += (seen,)
            self.singles = ()

    def is_due(self, model: Model, discount: float) -> bool:
        """Tell whether enough rows wait to be worth a draw of all the model's latents."""
        # A posterior follows a block that is a large share of its rows, and hides a change.
        remembered = min(self.scored, 4 / (1.0 + 1e-12 - discount))
        block = min(max(remembered // 24, SMALLEST_BLOCK), 512)
        return self.held >= max(block, model.dim // 512, ENOUGH - self.scored)

    def with_scores(self, source: Source) -> "Monitor":
        """Return the monitor after the waiting rows have been scored."""
        self.gather()
        if not self.waiting:
            return self
        seen = joined_rows(self.waiting)
        done = dataclasses.replace(self, waiting=(), held=0, scored=self.scored + self.held)
        seen = take(seen, source.discount ** np.maximum(source.now - seen.step, 0) >= _FADED)
        replicator = Replicator.of(source.model)
        if not (replicator.checked and len(seen.weight)):
            return done
        columns = columns_of(seen.rows)
        if done.edges is None:
            done.columns = list(columns)
            done.edges = edges_of(list(columns.values()))
        bins = np.zeros((len(seen.weight), len(columns)), int)
        for place, column in enumerate(columns.values()):
            bins[:, place] = np.searchsorted(done.edges[place], column)
        tallies = {
            name: self.tallies.get(name) or Tally.empty(len(columns))
            for name, _ in replicator.checked
        }
        while (seen.place >= PERIODS * done.period).any():
            done.period *= 2
            tallies = {name: tally.coarser() for name, tally in tallies.items()}
        rng = np.random.default_rng([self.seed, self.scored])
        seed = rng.integers(2**62, size=1)
        params, latents = _latents(source.model, source.inference, source.state, seed)
        pools = replicator.pools(params, latents, seen, rng)
        slack = _optimism(source, self.occasions) if self.live else 0.0
        done.tallies = {
            name: tally.plus(pools[name], seen, bins, done.period, slack)
            for name, tally in tallies.items()
        }
        return done

    @property
    def looks(self) -> float | None:
        """As `findings` takes it."""
        return (1 + math.log2(self.period / FIRST_PERIOD)) ** -2 if self.live else None
