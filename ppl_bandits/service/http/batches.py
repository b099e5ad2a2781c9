"""Answers a batch of requests with as few calls of the agent as their kinds allow."""

import collections
import datetime as dt
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import ppl_bandits as pb
from ppl_bandits.service.arms import Name
from ppl_bandits.service.http import clock
from ppl_bandits.service.http.bodies import Observe
from ppl_bandits.service.http.metrics import Counts
from ppl_bandits.service.http.refusals import STORE_IS_DOWN, refusal_of


class Choice(NamedTuple):
    """A request for a decision."""

    arrived: dt.datetime
    context: Any = None
    eligible: list[Any] | None = None
    id: str | int | None = None
    size: int | None = None
    is_flag: bool = False
    """Whether it is OpenFeature's, whose context holds attributes that the model may not read."""

    @property
    def kind(self) -> Hashable:
        """What the requests in one call of `choose_many` must have in common."""
        return self.context is None, self.eligible is None, self.id is None, self.size, self.is_flag


class Decided(NamedTuple):
    """A decision. A slate has lists of its arms and of their propensities, which may be NaN."""

    id: Name
    arm: Any
    propensity: Any
    is_paused: bool = False
    """Known only for a flag."""


class Rewards(NamedTuple):
    """The rewards of one request, which are stored together or not at all, and their times."""

    arrived: dt.datetime
    reports: list[Observe]
    times: list[dt.datetime]


class Tick(NamedTuple):
    """The service's own request to close the windows that have ended."""

    arrived: dt.datetime


Question = Choice | Rewards | Tick


class Batches:
    """Makes the calls, on one thread at a time."""

    def __init__(
        self,
        agent: "pb.Agent",
        own_clock: clock.Clock,
        counts: Counts,
        note_failure: Callable[[Exception | None], None],
    ) -> None:
        self._agent = agent
        self._clock = own_clock
        self._counts = counts
        self._note_failure = note_failure

    def answer(self, questions: list[Question]) -> list[object]:
        """Return a `Decided`, a number of rewards, None or a `Refusal` for each question.

        Rewards come first, and the clock moves only to the last arrival. So no window closes on a
        reward that came in time, however long it has had to wait.
        """
        now = self._clock.told(questions[-1].arrived)
        by_kind: dict[object, list[int]] = collections.defaultdict(list, {Rewards: []})
        for place, question in enumerate(questions):
            kind = question.kind if isinstance(question, Choice) else type(question)
            by_kind[kind].append(place)
        answers: list[object] = [STORE_IS_DOWN] * len(questions)
        for places in filter(None, by_kind.values()):
            own = self._sifted([questions[place] for place in places], now)
            for place, answer in zip(places, own, strict=True):
                answers[place] = answer
            if own[-1] is STORE_IS_DOWN:
                break
        return answers

    def _sifted(self, questions: list[Any], now: clock.Told) -> list[object]:
        """Answer questions of one kind. If that fails, answer each half by itself.

        A call that fails has changed nothing. So the good requests are all answered, once.
        """
        try:
            return list(self._call(questions, now))
        except pb.StoreError as error:
            self._note_failure(error)
            return [STORE_IS_DOWN] * len(questions)
        except Exception as error:
            if len(questions) == 1:
                if isinstance(error, pb.UnavailableError):
                    self._note_failure(error)
                return [refusal_of(error)]
        half = len(questions) // 2
        first = self._sifted(questions[:half], now)
        if first[-1] is STORE_IS_DOWN:
            return first + [STORE_IS_DOWN] * (len(questions) - half)
        return first + self._sifted(questions[half:], now)

    def _call(self, questions: list[Any], now: clock.Told) -> Sequence[object]:
        if isinstance(questions[0], Tick):
            self._agent.update(now, wait=False)
            return [None] * len(questions)
        is_choice = isinstance(questions[0], Choice)
        answers = self._choose(questions, now) if is_choice else self._observe(questions)
        self._note_failure(None)
        return answers

    def _choose(self, choices: list[Choice], now: clock.Told) -> list[Decided]:
        agent = self._agent
        like = choices[0]
        contexts = [choice.context for choice in choices]
        paused = None
        if like.is_flag:
            contexts = list(map(agent.context_in, contexts))
            paused = agent.paused
        given = [choice.id for choice in choices if choice.id is not None]
        table = agent.choose_many(
            contexts if any(context is not None for context in contexts) else None,
            eligible=None if like.eligible is None else [choice.eligible for choice in choices],
            count=len(choices),
            ids=given or None,
            time=now,
            size=like.size,
        )
        arms = table["arm"].tolist()
        propensities = table["propensity"].tolist()
        ids = given or table["id"].tolist()[:: like.size]
        self._counts.add_decisions(arms)
        if like.size is not None:
            starts = range(0, len(arms), like.size)
            arms = [arms[start : start + like.size] for start in starts]
            propensities = [propensities[start : start + like.size] for start in starts]
        decisions = zip(ids, arms, propensities, strict=True)
        return [Decided(id, arm, propensity, arm == paused) for id, arm, propensity in decisions]

    def _observe(self, requests: list[Rewards]) -> list[int]:
        reports = [report for request in requests for report in request.reports]
        times = [self._clock.told(time) for request in requests for time in request.times]
        events = [report.event for report in reports]
        self._agent.observe_many(
            [report.id for report in reports],
            [report.reward for report in reports],
            time=None if self._clock.is_foreign else times,
            add=[report.add for report in reports],
            events=events if any(event is not None for event in events) else None,
        )
        self._counts.add_rewards(len(reports))
        return [len(request.reports) for request in requests]
