"""What an agent knows, and how each call changes it.

Every change first checks its input and computes its result, and only then alters anything.
"""

import dataclasses
import heapq
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_bandits.agent import watching
from ppl_bandits.agent.brain import Brain, bind, fresh, rebound
from ppl_bandits.agent.ledger import HELD, LEARNT, READY, WAITING, Ledger, Reward, unflatten_rewards
from ppl_bandits.agent.roster import Menu, Roster
from ppl_bandits.agent.settings import Settings
from ppl_bandits.checking.monitor import Monitor
from ppl_bandits.inputs import times
from ppl_bandits.inputs.arrays import as_floats
from ppl_bandits.inputs.columns import Categories, check_declared, conform, level_counts
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.rounds import Batch, InferenceWarning, LastingProblem, Problem, Rows

_DOUBT_LASTS = 1000  # decisions after one that was made at random for want of a value
_LATE = (
    "Over a tenth of rewards arrived after their window had closed, so the default reward was "
    "learnt in their place. Lengthen the window."
)


@dataclasses.dataclass
class Counters:
    """How much has happened."""

    decisions: int = 0
    updates: int = 0
    on_time: int = 0
    late: int = 0
    now: float | None = None
    dated: bool | None = None


class Request(NamedTuple):
    """Checked inputs, with the brain and the categories that they call for."""

    brain: Brain
    categories: Categories
    menu: Menu
    context: Any
    requests: int


class Core:
    """The mutable state of an agent."""

    def __init__(
        self, policy: Policy, roster: Roster, categories: Categories, settings: Settings
    ) -> None:
        self.policy, self.roster, self.categories, self.settings = (
            policy,
            roster,
            categories,
            settings,
        )
        self.brain: Brain | None = None
        """None until the shapes of the model's inputs are known."""
        self.ledger = Ledger(settings.keep_log, settings.max_remembered)
        self.counters = Counters()
        self.counts = np.zeros(len(roster.names), np.int64)
        self.batches: dict[Any, str] = {}
        """A hash of the rows that were learnt under each id."""
        self.monitor = Monitor(settings.seed, live=True)
        self.warned: set[str] = set()
        self.doubts: dict[str, int | None] = {}
        """Problems that outlive an update, with the count of decisions at which each ends."""
        self.ordinal_text = False
        """Whether the model gets no level counts, as in an agent first saved in format 1."""
        self.columns: dict[str, list[Any]] = {}
        """The order in which the columns of the context and the features first came."""

    def note_columns(self, **inputs: Any) -> None:
        """Keep the order of the first tables' columns for the log, since JAX sorts them."""
        if self.brain is None:
            tables = {n: x for n, x in inputs.items() if isinstance(x, dict | pd.DataFrame)}
            self.columns |= {n: [plain_name(c, "A column") for c in x] for n, x in tables.items()}

    @property
    def clock(self) -> NDArray[np.uint64]:
        """The numbers that fix every random draw."""
        return np.array(
            [self.settings.seed, self.counters.decisions, self.counters.updates], np.uint64
        )

    def warn(self, messages: Any) -> None:
        """Warn once in an agent's life for each cause."""
        for message in messages:
            if message not in self.warned:
                self.warned.add(message)
                warnings.warn(message, InferenceWarning, stacklevel=5)

    def prepared(self, row: Rows, num_arms: int, categories: Categories) -> tuple[Policy, Task]:
        """Prepare the policy for inputs like `row`."""
        levels = () if self.ordinal_text else level_counts(categories)
        return bind(self.policy, row, num_arms, self.settings.refit_every, levels)

    def fitted_to(
        self, arm: Any, context: Any, features: Any, categories: Categories, lead: int
    ) -> tuple[Brain, Any, Any]:
        """Return a brain that takes these inputs, and the inputs in its types.

        `features` has `lead` axes before a row's own.
        """
        brain = self.brain
        if brain is not None:
            self._check_no_new_levels(categories)
            known = brain.example.rows
            context = conform("context", context, known.context)
            features = conform("features", features, known.features, lead)
            if _same_types(context, known.context) and _same_types(features, known.features):
                return brain, context, features
            self._check_widening(context, features)
        else:
            check_declared(categories, context=context, features=features)
        first = Rows(
            arm.ravel()[:1], take(context, slice(1)), take(features, (slice(1), *(0,) * (lead - 1)))
        )
        prepared, task = self.prepared(first, len(self.roster.names), categories)
        if brain is not None:  # a column of whole numbers has met its first fraction
            return rebound(brain, prepared, task, self.clock), context, features
        brain = fresh(prepared, task, self.clock)
        if self.settings.window is not None:
            self.check_default(brain)
        return brain, context, features

    def _check_no_new_levels(self, categories: Categories) -> None:
        """Refuse text in a column that has held numbers, from which its codes would not differ."""
        for column in categories.keys() - self.categories.keys():
            raise ValueError(
                f"The column {column!r} holds text, but the agent has not had it as text. Give "
                "each input the columns and the types that it first had."
            )

    def _check_widening(self, context: Any, features: Any) -> None:
        """Refuse a first fraction in a column whose long whole numbers it would round."""
        for number, new in enumerate(jax.tree.leaves((context, features))):
            if new.dtype == float:
                as_floats(
                    "A column that meets its first fraction", self.ledger.rows[f"input{number}"]
                )

    def _default(self, brain: Brain) -> NDArray[Any]:
        given, form = self.settings.default_reward, brain.example.reward
        if isinstance(form, dict) and not isinstance(given, dict):
            given = dict.fromkeys(form, given)
        rows = jax.tree.map(
            lambda x: np.array([x], float), given, is_leaf=lambda x: isinstance(x, list)
        )
        return flatten_rewards(conform("default_reward", rows, form))

    def check_default(self, brain: Brain) -> None:
        """Raise unless the policy can learn from the default reward."""
        reward = unflatten_rewards(self._default(brain), brain.example)
        if found := brain.objection(brain.example._replace(reward=reward)):
            raise ValueError(f"default_reward is {self.settings.default_reward}. {found[1]}")

    def adopt(self, brain: Brain, categories: Categories | None = None) -> None:
        """Make `brain` the agent's own."""
        if self.brain is None or brain.task is not self.brain.task:
            self.ledger.retype(brain.example)
        self.brain, self.categories = brain, self.categories if categories is None else categories

    def offers(self, menu: Menu) -> list[int]:
        """Record for the log what was on offer to each request, or to all; return the numbers."""
        if self.roster.is_everything(menu):
            return [self.ledger.offer(menu.arm[0], None)]
        menu = menu._replace(features=None) if self.roster.features is not None else menu

        def record(request: int) -> int:
            own = jax.tree.map(lambda x: x[request % len(x)], menu)
            return self.ledger.offer(*take((own.arm, own.features), own.eligible))

        return [record(request) for request in range(max(map(len, jax.tree.leaves(menu))))]

    def time(self, time: Any) -> tuple[float, bool | None]:
        """Return a caller's time as a number, NaN for None, and whether the clock is of dates."""
        if time is None:
            return math.nan, self.counters.dated
        number, dated = times.seconds(time)
        if self.counters.dated not in (None, dated):
            kind = "dates" if self.counters.dated else "numbers"
            raise ValueError(
                f"This agent's times have been {kind}, but got {time!r}. Keep to one clock."
            )
        return number, dated

    def receive(
        self,
        brain: Brain | None,
        arrived: dict[Any, Reward],
        time: tuple[float, bool | None],
        flush: bool = False,
    ) -> None:
        """Take checked new rewards, close the windows that are due, and refit if it is time."""
        ledger, counters, window = self.ledger, self.counters, self.settings.window
        now = max((t for t in (counters.now, time[0]) if t is not None and t == t), default=None)
        late: list[Any] = []
        closing = [ledger.open[id] for id in arrived if window is None]
        if window is not None and now is not None:
            made = ledger.table["time"]
            late = [
                id
                for id in arrived
                if id not in ledger.open or made[ledger.open[id]] + window < now
            ]
            closing = ledger.due(now, window)
        timely = {id: arrived[id] for id in arrived.keys() - late} if late else arrived
        if brain is not None:
            self._absorb(brain, timely, closing, flush)
        for id in late:
            ledger.settle(id, arrived[id])
        counters.now, counters.dated = now, time[1]
        counters.on_time, counters.late = counters.on_time + len(timely), counters.late + len(late)
        self.refit()

    def refit(self) -> None:
        """Run any refit that is due. It comes after the rows are kept, since it can take long."""
        if self.brain is not None and self.brain.due:
            self.brain = self.brain.refitted(self.clock)

    def _absorb(
        self, brain: Brain, timely: dict[Any, Reward], closing: list[int], flush: bool
    ) -> None:
        ledger = self.ledger
        table, new = ledger.table, {ledger.open[id]: reward for id, reward in timely.items()}
        closed = [row for first in closing for row in ledger.span(first)]
        rewarded = [row for first in new for row in ledger.span(first)]
        # Until its status changes, a waiting row's reward field means nothing.
        if new:
            table["reward"][rewarded] = np.array([x for r in new.values() for x in r]).reshape(
                len(rewarded), -1
            )
        silent = [
            first for first in closing if first not in new and table["status"][first] == WAITING
        ]
        if silent:
            table["reward"][[row for first in silent for row in ledger.span(first)]] = (
                self._default(brain)
            )
        waiting = len(ledger.ready) + len(closed)
        refit = waiting >= (1 if flush else self.settings.refit_every)
        if refit:
            rows = table[ledger.ready + closed]
            inputs = ledger.inputs(rows, brain.example)
            batch = Batch(
                inputs, unflatten_rewards(rows["reward"], brain.example), np.ones(waiting)
            )
            self.brain = brain.taught(batch, rows["step"], self.clock)
            self.counters.updates += 1
            watching.note_decisions(self, batch, rows["step"])
        table["status"][rewarded] = HELD
        ledger.ready += closed
        table["status"][ledger.ready if refit else closed] = LEARNT if refit else READY
        if refit:
            ledger.ready = []
        np.add.at(self.counts, table["arm"][closed], 1)
        defaulted = set(silent)
        for first in closing:
            ledger.settle(
                ledger.ids[first],
                None if first in defaulted else new.get(first) or ledger.reward(first),
            )
            if self.settings.window is not None:
                heapq.heappop(ledger.deadlines)

    def problems(self) -> list[Problem]:
        """Return what the last update found, and the earlier doubts that still hold."""
        latest, now = self.brain.problems if self.brain else (), self.counters.decisions
        messages = {problem.message for problem in latest}
        held = (m for m, end in self.doubts.items() if end is None or now < end)
        return [*latest, *(Problem(message) for message in held if message not in messages)]

    def report(self, of_decisions: Sequence[Problem] = ()) -> None:
        """Finish the latest changes, and keep and warn about what they found."""
        self.refit()
        counters, latest = self.counters, self.brain.problems if self.brain else ()
        if latest or of_decisions:
            self.doubts |= {p.message: counters.decisions + _DOUBT_LASTS for p in of_decisions}
            self.doubts |= {p.message: None for p in latest if isinstance(p, LastingProblem)}
            self.warn(problem.message for problem in (*of_decisions, *latest))
        if counters.late >= 10 and 10 * counters.late > counters.late + counters.on_time:
            self.warn([_LATE])
        watching.watch(self)

    def change_arms(self, roster: Roster, categories: Categories) -> None:
        """Take on a roster with one more slot."""
        if self.brain is not None:
            known, count = self.brain.example.rows, len(roster.names)
            wider = known._replace(
                features=known.features
                if roster.features is None
                else take(roster.features, known.arm)
            )
            prepared, task = self.prepared(wider, count, categories)
            brain = rebound(self.brain, prepared, task, self.clock)
            newest = wider._replace(arm=np.array([count - 1]))
            if roster.features is not None:
                newest = newest._replace(features=take(roster.features, newest.arm))
            if found := brain.objection(brain.example._replace(rows=newest)):
                raise ValueError(
                    f"The model has no place for the arm {roster.names[-1]!r}. {found[1]}"
                )
            self.adopt(brain)
        self.roster, self.categories, self.counts = roster, categories, np.append(self.counts, 0)


def _same_types(arrays: Any, example: Any) -> bool:
    if isinstance(arrays, dict):
        return all(x.dtype == example[name].dtype for name, x in arrays.items())
    return arrays is None or bool(arrays.dtype == example.dtype)


def flatten_rewards(rewards: Any) -> NDArray[np.float64]:
    """Lay rewards out as `[rows, numbers]`."""
    if isinstance(rewards, np.ndarray):
        return rewards.reshape(len(rewards), -1)
    return np.hstack([x.reshape(len(x), -1) for x in jax.tree.leaves(rewards)])
