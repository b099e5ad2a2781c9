"""Decides among independent arms in NumPy, as the compiled `decide` would."""

import math
import struct
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from ppl_bandits.agent.serving.drawing import Drawn
from ppl_bandits.agent.serving.drawn_ahead import LOTS, RUN, SCORES, Streams, Table, winners
from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state.compiled.choosing import number_alike
from ppl_bandits.agent.state.compiled.form import Leaves
from ppl_bandits.agent.state.host.arms import IndependentArms
from ppl_bandits.agent.state.host.predictors import Predictors
from ppl_bandits.agent.state.host.rates import Rates
from ppl_bandits.agent.state.packed_rows import ARM_AND_PROPENSITY, split_rows
from ppl_bandits.agent.state.program import UsualOffer
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.evidence.plays import ENTRY, MOST_LISTED
from ppl_bandits.types import Integers

_MOST_OFFERS = 256
_MOST_DRAWS = 2**14
_MOST_IN_TABLE = 2**19
_FEWEST_IN_BATCH = 8  # requests for each arm, since each arm takes a few calls
_MOST_IN_BATCH = 2**22  # numbers
_ENTRY = struct.Struct("<if")


class _Offer(NamedTuple):
    """A request's eligible arms, in the forms that a decision needs. A *place* is among these."""

    arms: list[int]
    rows: Integers | None
    """The same, or None if they are all of the model's, in order."""
    reserved: dict[int, float]
    """The holdout's share of each place that has one."""
    width: int
    """The number of candidates, with their padding."""

    @classmethod
    def of(cls, request: Request, settings: Settings, places: int) -> "_Offer":
        candidates = request.candidates
        rows = candidates.arm[candidates.eligible]
        arms = rows.tolist()
        reserved = {}
        if (holdout := request.reserved(settings)) is not None:
            shares = zip(holdout[0].tolist(), holdout[1].tolist(), strict=True)
            reserved = {arms.index(arm): share for arm, share in shares if arm in arms}
        is_whole = arms == list(range(places))
        return cls(arms, None if is_whole else rows, reserved, candidates.arm.shape[1])

    def overruled(self, place: int, share: float, rng: Generator) -> tuple[int, bool]:
        """Return what is played after the holdout and the floor, and if the holdout chose it."""
        lot = rng.random()
        for reserved, its_share in self.reserved.items():
            if lot < its_share:
                return reserved, True
            lot -= its_share
        if rng.random() < share:
            return int(rng.random() * len(self.arms)), False
        return place, False

    def chances(self, wins: list[int], draws: int, share: float) -> list[float]:
        """Return the chance of each place once `overruled` has had its say."""
        if not (share or self.reserved):
            return [count / draws for count in wins]
        unheld = max(1 - sum(self.reserved.values()), 0.0)  # shares that fill it may round above 1
        at_random = share / len(wins)
        chances = [unheld * ((1 - share) * (count / draws) + at_random) for count in wins]
        for place, its_share in self.reserved.items():
            chances[place] += its_share
        return chances


class HostChooser:
    """Decides for one process. All that it keeps between calls is a cache."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._streams = Streams(settings.seed)
        self._latest: Table | None = None
        self._usual: dict[int, tuple[UsualOffer, _Offer]] = {}

    def takes(self, request: Request) -> bool:
        """Tell whether it is one request, or a batch of contexts for one offer with no tallies."""
        if request.size == 1:
            return True
        has_contexts = request.context is not None and len(request.context) > 1
        return has_contexts and len(request.candidates.arm) == 1 and not self._settings.draws

    def draw(
        self, arms: IndependentArms, leaves: Leaves, request: Request, made: int
    ) -> Drawn | None:
        """Decide what it `takes`, after `made` decisions; or leave that to compiled code."""
        if request.size > 1:
            return self._many(arms, leaves, request, made)
        offer = self._offer(request, arms)
        draws = self._settings.draws
        context = b"" if request.context is None else request.context.tobytes()
        wins = None
        if draws:
            found = self._tallied(arms, leaves, offer, context, made)
            if found is None:
                return None
            place, wins = found
        else:
            best = self._best(arms, leaves, offer, context, made)
            if best is None:
                return None
            place = best
        share = arms.random_share(leaves)
        held = False
        if share or offer.reserved:
            place, held = offer.overruled(place, share, self._streams.at(LOTS, made))
        propensity = math.nan
        tallies = None
        if wins is not None:
            chances = offer.chances(wins, draws, share)
            propensity = min(chances[place], 1.0)
            tallies = [self._tally(offer, place, chances, made)]
        row = ARM_AND_PROPENSITY.pack(offer.arms[place], propensity) + context
        return Drawn([row], tallies, [held], [], 1)

    def _offer(self, request: Request, arms: IndependentArms) -> _Offer:
        if request.usual is None:
            return _Offer.of(request, self._settings, arms.places)
        known = self._usual.get(request.usual.pool)
        if known is None or known[0] is not request.usual:
            if len(self._usual) >= _MOST_OFFERS:
                self._usual.clear()
            known = request.usual, _Offer.of(request, self._settings, arms.places)
            self._usual[request.usual.pool] = known
        return known[1]

    def _table(self, arms: IndependentArms, made: int) -> Table:
        table = self._latest
        if table is None or table.run != made // RUN or table.arms is not arms:
            table = self._latest = Table(arms, self._streams, self._settings.draws, made // RUN)
        return table

    def _best(
        self, arms: IndependentArms, leaves: Leaves, offer: _Offer, context: bytes, made: int
    ) -> int | None:
        """Return the place that wins one draw, or None if a value may not be finite."""
        posterior = arms.posterior
        limit = math.inf
        if isinstance(posterior, Rates):
            scores = posterior.scores(self._streams.at(SCORES, made), leaves, offer.rows)
        elif moments := posterior.of_one(leaves, offer.rows, context):
            mean, sd = moments
            noise = self._table(arms, made).noise[:, made % RUN]
            scores = (mean + sd * (noise if offer.rows is None else noise[offer.rows])).tolist()
            limit = posterior.limit
            if (
                posterior.distinct
                and not posterior.distinct[0] < max(scores) < posterior.distinct[1]
            ):
                scores = posterior.tied(np.array(scores)).tolist()
        else:
            return None
        best = max(scores)
        if not (best < limit and math.isfinite(sum(scores))):
            return None
        if scores.count(best) > 1:
            return int(winners(np.array(scores)[:, None], self._streams, made).argmax())
        return scores.index(best)

    def _tallied(
        self, arms: IndependentArms, leaves: Leaves, offer: _Offer, context: bytes, made: int
    ) -> tuple[int, list[int]] | None:
        """Return the place that wins one of many draws, and how many of them each place wins."""
        draws = self._settings.draws
        if draws > _MOST_DRAWS or draws * arms.places > _MOST_IN_TABLE:
            return None
        table = self._table(arms, made)
        posterior = arms.posterior
        if isinstance(posterior, Rates):
            scores = table.of_rates(posterior, leaves, offer.rows)
            return None if scores is None else table.decided(scores, made)
        moments = posterior.of_one(leaves, offer.rows, context)
        if moments is None or not posterior.stay_finite(*moments):
            return None
        mean, sd = moments
        scores = (table.noise if offer.rows is None else table.noise[offer.rows]) * sd[:, None]
        scores += mean[:, None]
        return table.decided(posterior.tied(scores), made)

    def _tally(self, offer: _Offer, place: int, chances: list[float], made: int) -> bytes:
        """Return all the chances as a tally, or among many arms a few decisions made alike."""
        if offer.width <= MOST_LISTED:
            return b"".join(map(_ENTRY.pack, offer.arms, chances))
        # Given the table, these have the same distribution as the one that was played.
        entries = np.ones(number_alike(self._settings.draws), ENTRY)
        ends = np.cumsum(chances)
        lots = ends[-1] * self._streams.at(SCORES, made).random(len(entries))
        entries["arm"] = np.take(offer.arms, ends.searchsorted(lots, "right"))
        entries["arm"][0] = offer.arms[place]
        return entries.tobytes()

    def _many(
        self, arms: IndependentArms, leaves: Leaves, request: Request, made: int
    ) -> Drawn | None:
        posterior = arms.posterior
        contexts = request.context
        assert contexts is not None
        assert isinstance(posterior, Predictors)  # since rates have no context
        offer = self._offer(request, arms)
        count = len(offer.arms)
        too_large = request.size * max(count, posterior.size) > _MOST_IN_BATCH
        if too_large or request.size < _FEWEST_IN_BATCH * count:
            return None
        mean, sd = posterior.of_many(leaves, offer.rows, contexts)
        if not posterior.stay_finite(mean, sd):
            return None
        scores = mean + sd * self._streams.at(SCORES, made).standard_normal(sd.shape)
        places = winners(posterior.tied(scores), self._streams, made).argmax(0)
        held = [False] * request.size
        share = arms.random_share(leaves)
        if share or offer.reserved:
            places, held = _all_overruled(offer, places, share, self._streams.at(LOTS, made))
        words = np.empty((request.size, 2 + contexts.shape[1]), np.uint64)
        words[:, 0] = np.take(offer.arms, places)
        words.view(np.float64)[:, 1] = np.nan
        words[:, 2:] = contexts
        return Drawn(split_rows(words), None, held, [], 1)


def _all_overruled(
    offer: _Offer, places: Integers, share: float, rng: Generator
) -> tuple[Integers, list[bool]]:
    """Do as `_Offer.overruled` for many decisions."""
    of_holdout, of_floor, of_arm = rng.random((3, len(places)))
    places = np.where(of_floor < share, (of_arm * len(offer.arms)).astype(int), places)
    which = np.cumsum(list(offer.reserved.values())).searchsorted(of_holdout, "right")
    held = which < len(offer.reserved)
    places[held] = np.array(list(offer.reserved), int)[which[held]]
    return places, held.tolist()
