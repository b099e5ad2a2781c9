"""All that an agent keeps for comparing its arms, as a value that never changes."""

from typing import NamedTuple

import numpy as np

from ppl_bandits.evidence.pairs import Pairs, anchors_of
from ppl_bandits.evidence.plays import SHARED, Plays
from ppl_bandits.evidence.sample import Sample, sampled
from ppl_bandits.evidence.timeline import Timeline
from ppl_bandits.types import Floats, HostArray, Integers

_FEWEST_WAITING = 2048
_MOST_WAITING = 2**16  # numbers in their inputs
_SIDES_FOR_EACH_ROW = 32  # the most that a fold may rewrite, so that many arms cost little
_LONGER = 32
_MOST_PIECES = 40
_AT_ONCE = 2**14  # rows


class Setting(NamedTuple):
    """What a fold has to know of an agent."""

    num_arms: int
    favoured: Integers
    """The arms that are likeliest to be a baseline."""
    step: float
    time: float
    """The present, to which rows have faded. The time may be NaN."""
    by_step: float
    by_time: float
    """The rates at which the log of a row's weight falls."""

    @property
    def forgets(self) -> bool:
        """Whether old rows lose weight."""
        return bool(self.by_step or self.by_time)

    def kept(self, step: Floats | float, time: Floats | float) -> Floats:
        """Return the share of their weight that rows from then have now."""
        steps = np.maximum(self.step - step, 0)
        span = np.nan_to_num(np.maximum(self.time - time, 0))
        return np.asarray(np.exp(-self.by_step * steps - self.by_time * span))


class Sums(NamedTuple):
    """What rows come to."""

    origin: Floats
    """The first reward. Measured from there, large rewards keep their digits."""
    powers: Floats
    """`[6, parts]`: the rewards' shape, as the sums of their first five powers and their zeros."""
    pairs: Pairs
    faded: Pairs | None
    """For an agent that forgets, the same with the rows weighed as its posterior weighs them."""
    step: float
    time: float
    """When they were so weighed."""
    timed: Timeline
    untimed: Timeline
    """Rows without a time stand by the number of occasions before them."""
    sample: Sample | None
    """Its rows are weighed as those of `faded` are."""

    @classmethod
    def empty(cls, origin: Floats) -> "Sums":
        """Return the sums of no rows."""
        parts = len(origin)
        timeline = Timeline.empty(parts)
        return cls(
            origin=origin,
            powers=np.zeros((6, parts)),
            pairs=Pairs.empty(parts),
            faded=None,
            step=0.0,
            time=np.nan,
            timed=timeline,
            untimed=timeline,
            sample=None,
        )

    @property
    def timeline(self) -> Timeline:
        """The timeline that goes by the clock, if any row had a time."""
        return self.timed if len(self.timed.arm) else self.untimed

    def present(self, setting: Setting) -> Pairs:
        """Return the pairs with the rows weighed as the posterior weighs them now."""
        if self.faded is None:
            return self.pairs
        return self.faded.scaled(float(setting.kept(self.step, self.time)))

    def with_history(self, plays: Plays, place: Floats, num_arms: int) -> "Sums":
        """Count rows in the timelines. Those without a time stand at their `place`."""
        untimed = np.isnan(plays.time)
        if untimed.all():
            return self._replace(untimed=self.untimed.with_rows(place, plays, num_arms))
        if not untimed.any():
            return self._replace(timed=self.timed.with_rows(plays.time, plays, num_arms))
        some = self.with_history(plays.taken(untimed), place[untimed], num_arms)
        return some.with_history(plays.taken(~untimed), place[~untimed], num_arms)

    def with_rows(self, waiting: "Waiting", setting: Setting) -> "Sums":
        """Add rows."""
        plays = waiting.plays.resolved()
        origin = self.origin
        counts, totals = self.pairs.totals(plays, origin, setting.num_arms)
        anchors = anchors_of(counts, totals, setting.favoured)

        pairs = _added(self.pairs, plays, origin, anchors)
        faded = None
        weighed = plays
        sample = self.sample
        if setting.forgets:
            weighed = plays._replace(weight=plays.weight * setting.kept(plays.step, plays.time))
            faded = _added(self.present(setting), weighed, origin, anchors)
            sample = sample and sample.faded(float(setting.kept(self.step, self.time)))
        if waiting.inputs:
            sample = sampled(sample, weighed, waiting.inputs, counts, int(counts.sum()))
        return self.with_history(plays, waiting.place, setting.num_arms)._replace(
            powers=self.powers + _powers(plays, origin),
            pairs=pairs,
            faded=faded,
            step=setting.step,
            time=setting.time,
            sample=sample,
        )


def _added(pairs: Pairs, plays: Plays, origin: Floats, anchors: Integers) -> Pairs:
    """Add rows a bounded number at a time, since each takes memory for all its rivals."""
    for start in range(0, len(plays.arm), _AT_ONCE):
        some = plays.taken(slice(start, start + _AT_ONCE))
        pairs = pairs.plus(Pairs.of(some, origin, anchors))
    return pairs.among(anchors)


def _powers(plays: Plays, origin: Floats) -> Floats:
    """Sum the powers of the rewards that came one by one, since a total has another shape."""
    weight = plays.weight * (plays.hidden == 0)
    reward = plays.reward - origin
    square = reward * reward
    with np.errstate(over="ignore", invalid="ignore"):
        each = (
            np.ones_like(reward),
            reward,
            square,
            square * reward,
            square * square,
            plays.reward == 0,
        )
        return np.stack([np.einsum("r,rp->p", weight, x) for x in each])


class Waiting(NamedTuple):
    """Rows that are not yet in the sums."""

    plays: Plays
    place: Floats
    """How many occasions came before each."""
    inputs: list[HostArray]
    """The arrays of their contexts and features, if those vary."""

    @classmethod
    def joined(cls, parts: "tuple[Waiting, ...]") -> "Waiting":
        """Put rows end to end."""
        if len(parts) == 1:
            return parts[0]
        plays, place, inputs = zip(*parts, strict=True)
        arrays = [np.concatenate(x) for x in zip(*inputs, strict=True)]
        return cls(Plays.joined(plays), np.concatenate(place), arrays)


class Evidence(NamedTuple):
    """The sums, and the rows that wait to join them together, as that is much cheaper."""

    sums: Sums | None = None
    waiting: tuple[Waiting, ...] = ()
    given: float = 0.0
    """The occasions that `learn` has brought."""
    batches: int = 0
    """The calls that brought them."""
    dated: bool | None = None
    """Whether their times were dates, if they had any."""
    missed: float = 0.0
    """The occasions that an earlier release had learnt, and that were no longer in the log."""

    def with_rows(self, rows: Waiting, setting: Setting) -> "Evidence":
        """Take rows, and fold those that wait if there are enough."""
        new = self
        last = rows.plays
        # The next call may bring the other arms of the same times, so these rows have to wait.
        timed = (last.group == SHARED).all()
        one_time = timed and (last.moment == last.moment[0]).all()
        may_go_on = one_time or (timed and (last.arm == last.arm[0]).all())
        if one_time and self._is_full(1) and self.waiting[-1].plays.moment[-1] != last.moment[0]:
            new = self.folded(setting)
        parts = *new.waiting, rows
        new = new._replace(waiting=parts if len(parts) < _MOST_PIECES else (Waiting.joined(parts),))
        return new.folded(setting) if new._is_full(_LONGER if may_go_on else 1) else new

    def _is_full(self, factor: int) -> bool:
        held = sum(len(part.place) for part in self.waiting) / factor
        sides = 0 if self.sums is None else len(self.sums.pairs.keys)
        width = sum(x[0].size for part in self.waiting[:1] for x in part.inputs)
        enough = max(_FEWEST_WAITING, sides / _SIDES_FOR_EACH_ROW)
        return held >= enough or held * width >= _MOST_WAITING

    def folded(self, setting: Setting) -> "Evidence":
        """Return the evidence with all its rows in its sums."""
        if not self.waiting:
            return self
        rows = Waiting.joined(self.waiting)
        sums = self.sums or Sums.empty(rows.plays.reward[0].copy())
        return self._replace(sums=sums.with_rows(rows, setting), waiting=())
