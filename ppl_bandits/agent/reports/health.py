"""Gathers an agent's problems, and turns them into its health and its warnings."""

import contextlib
import math
import time
import warnings

from ppl_bandits.agent.errors import StoreError
from ppl_bandits.agent.learning.scheduling import Updater
from ppl_bandits.agent.reports import successes
from ppl_bandits.agent.reports.posterior import whole_posterior, without_spare_places
from ppl_bandits.agent.serving.prices import Balance
from ppl_bandits.agent.state.doubts import MISFIT, ONLY_SUCCESSES, Doubts
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.checking.report import ModelWarning
from ppl_bandits.fitting.posterior import Posterior
from ppl_bandits.health.verdict import Health, distinct, verdict
from ppl_bandits.policies.budgets.pacing import EXCEEDED
from ppl_bandits.policies.learner import ModelPolicy
from ppl_bandits.rounds import InferenceWarning, Problem

_LATE = Problem(
    "Over a tenth of rewards arrived after their window had closed, so the default reward was "
    "learnt in their place. Lengthen the window.",
    code="rewards.late",
)
_ONLY_SUCCESSES = Problem(successes.SENTENCE, code=ONLY_SUCCESSES)
_FAILED = "learning.failed"
_NOTE_AGAIN = 30.0  # seconds, well within those for which a store believes a verdict


def _not_learning(cause: str) -> Problem:
    message = (
        f"Learning has failed, so choices may come from an old posterior: {cause}. The "
        "rewards are kept. Call update() for the whole error."
    )
    return Problem(message, code=_FAILED)


class HealthWatch:
    """The one place where an agent's problems meet, whichever stage found them."""

    def __init__(self, updater: Updater, doubts: Doubts) -> None:
        self._updater = updater
        self._store = updater.store
        self._doubts = doubts
        self._next_look = successes.FEWEST_ANSWERS
        self._last: tuple[Snapshot, list[Problem], Posterior] | None = None
        self._noted: set[str] = set()
        self._noted_at = -math.inf
        """The codes of the problems that the store was last told of, and when."""
        self._left_a_note = False

    def health(self) -> Health:
        """Return the verdict on the problems, with the checks of a fit if there is a posterior."""
        snapshot = self._store.snapshot
        if snapshot.program is not None and isinstance(snapshot.setup.policy, ModelPolicy):
            health = self._whole_posterior(snapshot).health
        else:
            health = verdict(self._problems(snapshot))
        self._note(health.found, snapshot.serving)
        return health

    def _note(self, found: list[Problem], snapshot: Snapshot) -> None:
        """Tell the store what only a worker can find, for whoever asks it for a status."""
        # A status finds these for itself, and so sees at once when they are over.
        evident = {x.message for x in (*snapshot.problems, *snapshot.totals.lasting)}
        evident.add(successes.SENTENCE)
        own = [problem for problem in found if problem.message not in evident]
        if not (own or self._left_a_note):
            return
        codes = {problem.code for problem in own}
        if codes == self._noted and time.monotonic() < self._noted_at + _NOTE_AGAIN:
            return
        self._noted = codes
        self._noted_at = time.monotonic()
        self._left_a_note = True
        with contextlib.suppress(StoreError):  # the verdict holds all the same
            self._store.note_verdict(list(map(self._for_anyone, own)))
            self._left_a_note = bool(own)

    def _for_anyone(self, problem: Problem) -> str:
        """Return a problem's sentence without the store's address, as a service passes it on."""
        if problem.code != _FAILED or self._store.address is None:
            return problem.message
        failure = self._updater.failure
        location, _ = self._store.address
        if failure is None:  # the thread that learns has just got over it
            return _not_learning("an error that has passed").message
        # A driver's words, which a `StoreError` quotes, may also name the host or the user.
        if isinstance(failure, OSError) or repr(str(location))[1:-1] in repr(failure):
            return _not_learning(type(failure).__name__).message
        return _not_learning(repr(failure)).message

    def posterior(self) -> Posterior:
        """Return the posterior, which carries the problems."""
        self._updater.settle()
        snapshot = self._store.snapshot
        if snapshot.program is None:
            raise ValueError(
                "The agent does not know its inputs' shapes yet. Choose or learn once first."
            )
        return without_spare_places(self._whole_posterior(snapshot), snapshot, self._store)

    def _whole_posterior(self, snapshot: Snapshot) -> Posterior:
        """Keep the last one, since its checks are costly."""
        problems = self._problems(snapshot)
        last_snapshot, last_problems, posterior = self._last or (None, None, None)
        if posterior is None or last_snapshot is not snapshot or last_problems != problems:
            posterior = whole_posterior(self._store, snapshot, problems, self._doubts.stream)
            self._last = snapshot, problems, posterior
        return posterior

    def _problems(self, snapshot: Snapshot) -> list[Problem]:
        """Return what the last update found, and the earlier doubts that still hold."""
        snapshot = snapshot.serving
        now = self._store.counters.decisions
        others = list(snapshot.totals.lasting)
        others += [problem for problem, end in self._doubts.of_decisions.items() if now < end]
        if self._hears_only_of_successes():
            others.append(_ONLY_SUCCESSES)
        if (
            snapshot.program
            and snapshot.program.budget
            and Balance.of(self._store, snapshot).exceeded
        ):
            others.append(EXCEEDED)
        if (failure := self._updater.failure) is not None:
            others.append(_not_learning(repr(failure)))
        # None of these is a failure of the present fit, which would spare it its costly checks.
        others = [problem._replace(failed=False) for problem in others]
        return distinct([*snapshot.problems, *others])

    def warn_of_news(self) -> None:
        """Warn of whatever has newly gone wrong."""
        doubts = self._doubts
        snapshot = self._store.snapshot.serving
        totals = snapshot.totals
        counters = self._store.counters
        if doubts.of_decisions or snapshot.problems or totals.lasting or doubts.noticed:
            noticed = doubts.noticed
            doubts.noticed = []
            self._warn([*doubts.of_decisions, *snapshot.problems, *totals.lasting, *noticed])
        if counters.late >= 10 and 10 * counters.late > counters.late + counters.on_time:
            self._warn([_LATE])
        if counters.pending > counters.on_time >= self._next_look:
            self._next_look = counters.on_time * 5 // 4
            with contextlib.suppress(StoreError):  # the call has taken effect all the same
                self._warn([_ONLY_SUCCESSES] if self._hears_only_of_successes() else [])
        if (failure := self._updater.failure) is not None and self._updater.is_stuck:
            self._warn([_not_learning(repr(failure))])
        if totals.misfit and not doubts.has_warned(MISFIT):
            message = f"{totals.misfit} See agent.check() for the figures."
            self._warn([Problem(message, code=MISFIT)], ModelWarning)

    def _warn(self, problems: list[Problem], category: type[Warning] = InferenceWarning) -> None:
        """Warn once in an agent's life for each cause."""
        warned = self._doubts.warned
        for problem in problems:
            if problem not in warned:
                # A saved file knows a problem only by its sentence.
                is_news = problem in distinct([*warned, problem])
                warned.add(problem)
                if is_news:
                    warning = category(problem.message)
                    vars(warning)["code"] = problem.code
                    warnings.warn(warning, stacklevel=5)

    def forget(self) -> None:
        """Start afresh, for another policy."""
        self._doubts.warned = set()
        self._doubts.of_decisions = {}
        self._updater.failure = None

    def _hears_only_of_successes(self) -> bool:
        """Tell whether the latest rewards skip most decisions, and nearly all have one value."""
        counters = self._store.counters
        found = successes.are_all_that_come(
            self._store.latest,
            window=self._store.settings.window,
            pending=counters.pending,
            on_time=counters.on_time,
        )
        if found is None:  # the rows that showed it may have been pruned
            return self._doubts.has_warned(ONLY_SUCCESSES)
        return found
