"""Finds the part of a target that a log could not have shown.

A target is a table `[rows or 1, candidates]` of chances. So is the difference of two targets, whose
signs carry through, so that what both of them lack cancels.
"""

from typing import NamedTuple

import numpy as np

from ppl_bandits.logs.log import Log
from ppl_bandits.offline.intervals import Moments, Units, upper_limit
from ppl_bandits.types import Floats, HostArray, Integers

MATERIAL = 0.01
"""The share of a target's choices from which missing support is worth a warning."""
_SURE = 1e-4  # the chance that full support is taken for missing, in a value and a warning
_SUSPECT = 0.01  # the same in an interval, which errs on the wide side
_ROUNDING = 1e-3  # of propensities, as 0.333 is


class Logger(NamedTuple):
    """What a log tells of the policy that made it."""

    place: Integers
    """Each row's arm among its candidates."""
    propensity: Floats
    chances: HostArray | None
    """Every candidate's, if they are known."""
    cap: float
    """Where support is missing, a larger weight is too rarely seen to be relied on."""
    units: Units

    @classmethod
    def of(cls, log: Log) -> "Logger":
        """Read a log that has propensities."""
        assert log._propensity is not None
        place = log._offers.places(np.asarray(log._batch.rows.arm))
        chances = log._chances
        if chances is None:
            chances = _fixed_chances(log, place, log._propensity)
        cap = max(np.sqrt(len(log)), 2 * log._offers.arm.shape[1])
        units = Units.of(None if log._slates is None else log._slates.number)
        return cls(place, log._propensity, chances, cap, units)

    def played(self, table: HostArray) -> Floats:
        """Return each row's entry for the arm that it played."""
        if len(table) == 1:
            return np.asarray(table[0].take(self.place))
        return np.asarray(table[np.arange(len(table)), self.place])


def _fixed_chances(log: Log, place: Integers, propensity: Floats) -> HostArray | None:
    """Return the chances of a logger that never changed those of a pool, or of its positions."""
    offers = log._offers
    if np.abs(propensity * offers.sizes - 1).max() <= 10 * _ROUNDING:
        table = offers.eligible / offers.eligible.sum(-1, keepdims=True)
        return np.asarray(table if len(table) == 1 else table[offers.pool])

    def fixed_within(group: Integers) -> HostArray | None:
        table = np.zeros((group.max() + 1, offers.arm.shape[1]))
        table[group, place] = propensity
        varies = (table[group, place] != propensity).any()
        if varies or np.abs(table.sum(-1)[group] - 1).max() > 2 * _ROUNDING:
            return None
        return table if len(table) == 1 else table[group]

    chances = fixed_within(offers.pool)
    if chances is None and log._position is not None:
        pairs = offers.pool * (log._position.max() + 1) + log._position
        return fixed_within(np.unique(pairs, return_inverse=True)[1])
    return chances


class Support(NamedTuple):
    """A target, split into what the weights stand for and what is left unseen."""

    weight: Floats
    unseen: HostArray
    """`[rows or 1, candidates]`."""
    returned: Floats | float = 0.0
    """What comes off `unseen` at each row's arm. Where the logger's chances are not known, the
    unseen part is estimated as the whole target, less the weights."""
    share: float = 0.0
    """The size of the unseen part, as a share of the choices."""
    lacking: bool = False
    """Whether enough is missing that the weights have been capped."""
    inferred: bool = False

    def masses(self) -> tuple[Floats, Floats]:
        """Return the size of each row's positive unseen part, and of its negative one."""
        positive = np.maximum(self.unseen, 0).sum(-1) - np.maximum(self.returned, 0)
        negative = np.maximum(-self.unseen, 0).sum(-1) - np.maximum(-self.returned, 0)
        return positive, negative

    def earned(self, expected: HostArray, logger: Logger) -> Floats:
        """Return what each row's unseen part earns, if the candidates have these rewards."""
        whole = np.einsum("...c,...c", self.unseen, expected)
        if self.inferred:
            whole = whole - self.returned * logger.played(expected)
        return np.asarray(whole)


class Supports(NamedTuple):
    """A target's support as far as the log proves it missing, and as far as it suggests so."""

    proved: Support
    suspected: Support

    @classmethod
    def of(cls, target: HostArray, logger: Logger, *parts: "Supports") -> "Supports":
        """Judge a target. A difference also lacks whatever was inferred of its `parts`."""
        weight = logger.played(target) / logger.propensity
        total = np.abs(target).sum(-1)
        plain = _known_support(target, weight, logger)
        # On average, the weights and the part that is known to be unseen make up the target.
        excess = np.abs(weight) - (total - np.abs(plain.unseen).sum(-1))
        independent = logger.units.sample(excess)
        sample = Moments.of(independent)
        extreme = logger.units.extreme(float(sample.mean), excess, independent)

        def falls_short(tail: float) -> bool:
            return bool(upper_limit(sample, extreme, True, tail) < -_ROUNDING * total.mean())

        # A propensity of 1 leaves no chance for any other arm.
        ruled_out = 0.0
        if logger.chances is None:
            ruled_out = float(np.mean((total - np.abs(weight)) * (logger.propensity == 1)))
        never_met = total.any() and not weight.any()
        proved = never_met or ruled_out > MATERIAL or falls_short(_SURE)
        if proved or any(part.proved.inferred for part in parts):
            inferred = _inferred_support(target, weight, logger, ruled_out)
            return cls(inferred, inferred)
        suspected = logger.chances is None and falls_short(_SUSPECT)
        if suspected or any(part.suspected.inferred for part in parts):
            return cls(plain, _inferred_support(target, weight, logger, ruled_out))
        return cls(plain, plain)


def _known_support(target: HostArray, weight: Floats, logger: Logger) -> Support:
    whole = Support(weight, unseen=np.zeros((1, target.shape[1])))
    if logger.chances is None or logger.chances.all():
        return whole
    unseen = target * (logger.chances == 0)
    if not unseen.any():
        return whole
    if _size(unseen) <= MATERIAL:
        return Support(weight, unseen, share=_size(unseen))
    unseen = np.sign(target) * np.maximum(np.abs(target) - logger.cap * logger.chances, 0)
    capped = weight.clip(-logger.cap, logger.cap)
    return Support(capped, unseen, share=_size(unseen), lacking=True)


def _inferred_support(target: HostArray, weight: Floats, logger: Logger, least: float) -> Support:
    capped = weight.clip(-logger.cap, logger.cap)
    share = max(_size(target) - float(np.abs(capped).mean()), least)
    return Support(capped, target, returned=capped, share=share, lacking=True, inferred=True)


def _size(table: HostArray) -> float:
    return float(np.abs(table).sum(-1).mean())
