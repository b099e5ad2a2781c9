"""The public face of a live agent."""

import copy
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

import numpyro.distributions as dist

from ppl_bandits.agent import opening, readiness
from ppl_bandits.agent.attributes import context_in
from ppl_bandits.agent.errors import StoreError, SwitchedError
from ppl_bandits.agent.feedback import past_data, receiving
from ppl_bandits.agent.learning import revising, withdrawing
from ppl_bandits.agent.reports.history import history_of
from ppl_bandits.agent.reports.log import log_of, read_decisions
from ppl_bandits.agent.reports.population import contexts_of
from ppl_bandits.agent.reports.posterior import check_model
from ppl_bandits.agent.reports.status import Status, as_status
from ppl_bandits.agent.reports.stopping import is_settled
from ppl_bandits.agent.reports.summary import probabilities, summary
from ppl_bandits.agent.saving import archive, savefile
from ppl_bandits.agent.serving.decisions import (
    Decision,
    Point,
    Slate,
    as_decision,
    as_frame,
    as_point,
    as_slate,
    as_slates_frame,
)
from ppl_bandits.agent.serving.requests import (
    Request,
    read_many,
    read_point_request,
    read_population,
    read_request,
    read_worth,
)
from ppl_bandits.agent.serving.solving import OwnSolver, read_solver_request
from ppl_bandits.agent.state.clock import Span, Time
from ppl_bandits.agent.state.settings import DEFAULT_NAME, WAYS_TO_LEARN, Settings, read_holdout
from ppl_bandits.agent.worker import Worker
from ppl_bandits.checking.report import ModelCheck
from ppl_bandits.fitting.posterior import Posterior
from ppl_bandits.health.verdict import Health, verdict
from ppl_bandits.inputs.containers import DataLike, NameLike
from ppl_bandits.logs.log import Log
from ppl_bandits.policies.base import Policy, check_policy
from ppl_bandits.policies.stopping import StoppingRule
from ppl_bandits.rounds import Problem
from ppl_bandits.sets.convex import ConvexSet
from ppl_bandits.sets.region import as_arrays
from ppl_bandits.sets.slates import Worth
from ppl_bandits.sets.solvers import Solver
from ppl_bandits.system import forking
from ppl_bandits.system.arguments import check_choice, check_integer
from ppl_bandits.system.lazy import pd
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.types import Name

if TYPE_CHECKING:
    from ppl_bandits.agent.store.base import Location

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Method = Callable[Concatenate["Agent", _P], _R]


def _call(kind: str) -> Callable[[_Method[_P, _R]], _Method[_P, _R]]:
    """Run a method through `Worker.call`, as a call of this kind."""

    def decorator(method: _Method[_P, _R]) -> _Method[_P, _R]:
        @functools.wraps(method)
        def wrapper(self: "Agent", /, *args: _P.args, **named: _P.kwargs) -> _R:
            forking.check()
            return self._worker.call(kind, method, (self, *args), named)

        return wrapper

    return decorator


class Agent:
    """Serves a policy's decisions, and learns from rewards that arrive late and in any order.

    Every call is all or nothing, and safe from several threads. A pickle or a deep copy goes on
    with the same choices and new ids, on its own; with a store, it joins the experiment.

    Parameters
    ----------
    policy
        Any policy that `simulate` takes.
    arms
        Names, or a table of fixed features, with the names as its index or, if it has none, in a
        column "arm". Without arms, the agent only joins an experiment that its `store` has.
    seed
        A non-negative integer, which is mixed with any `name`. By default the agent gets a random
        stream of its own, so that two experiments never assign their visitors alike.
    propensities
        Whether decisions carry their probability, which takes 1,000 draws. An integer sets the
        number of draws, and gives a solver's slates propensities too.
    categories
        The levels of some columns, in the order of the codes that the model gets; or "open", for a
        column of numbers that are names. Text with no declared levels is open: a new level starts
        from the prior.
    window, default_reward
        A decision is learnt when this much time has passed, with the default if no reward came.
        The window is a span such as "2h", beside which times are dates or numbers of seconds; or a
        number, beside which they are numbers in the same unit.
    refit_every
        How many rewards to gather for each update.
    keep_log
        Whether to keep closed decisions for `log`. Memory then grows with them.
    max_pending, max_remembered
        The most decisions that may be open, and the most closed ones whose ids are recognised.
    store, name
        The path of an SQLite file, or an SQLAlchemy URL of PostgreSQL; and an experiment in it.
        The agent creates that experiment, or joins it unless its arms or options contradict it.
        Without a store, the agent lives in memory.
    learning
        "inline" learns within the call that brings a reward, "background" on a thread of its own,
        and "off" only in `update`.
    sticky
        Whether choosing with a known id returns its decision again, in place of an error. If its
        arm has been removed or is not eligible, the id gets a new decision.
    holdout
        The share of decisions that is reserved for each of some arms, as in `{"control": 0.1}`.
        In a slate, that arm comes first. The policy makes the rest, and propensities count both.
    delay
        How long past rewards took to come, as numbers or spans. With it, a decision whose window
        is open already counts, for as much as its age justifies.
    half_life
        The time in which a row loses half its weight: a span such as "30D", or a number, as for
        `window`.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
    >>> decision = agent.choose()
    >>> agent.observe(decision.id, 1)
    >>> int(agent.summary()["count"].sum())
    1

    The closed decisions make a log, until they are pruned:

    >>> agent.update()
    >>> len(agent.log())
    1
    >>> agent.prune(keep=0)
    1

    Arms may come and go, and the policy may change:

    >>> agent.add_arm("blue")
    >>> agent.remove_arm("red")
    >>> agent.switch(pb.Uniform(), drop_missing=True)
    >>> agent.close()
    """

    @in_float64
    def __init__(
        self,
        policy: Policy,
        arms: DataLike | None = None,
        seed: int | None = None,
        propensities: bool | int = True,
        *,
        categories: Mapping[str, Iterable[NameLike]] | None = None,
        window: Span | None = None,
        default_reward: DataLike = 0,
        refit_every: int = 1,
        keep_log: bool = True,
        max_pending: int = 1_000_000,
        max_remembered: int = 100_000,
        store: "Location | None" = None,
        name: str | None = None,
        learning: str = "inline",
        sticky: bool = False,
        holdout: Mapping[Any, float] | None = None,
        delay: DataLike | dist.Distribution | None = None,
        half_life: Span | None = None,
    ) -> None:
        check_policy(policy)
        settings = Settings.checked(
            seed=seed,
            draws=propensities,
            refit_every=refit_every,
            window=window,
            default_reward=default_reward,
            keep_log=keep_log,
            max_pending=max_pending,
            max_remembered=max_remembered,
            sticky=sticky,
            learning=learning,
            holdout=read_holdout(holdout),
            delay=delay,
            half_life=half_life,
        )
        self._start(opening.opened(policy, arms, categories, settings, store, name))

    def _start(self, worker: Worker) -> None:
        self._worker = worker
        weakref.finalize(self, worker.abandon)

    @property
    @_call("reporting")
    def arms(self) -> list[Name]:
        """The names of the arms that can be chosen, in the order of their arrival."""
        table = self._worker.store.snapshot.setup.arms
        return list(itertools.compress(table.names, table.active))

    @property
    @_call("reporting")
    def dropped(self) -> int:
        """How many rewards were not learnt because they came, or were delivered, too late."""
        return self._worker.store.counters.late + self._worker.store.snapshot.lost

    @property
    @_call("glancing")
    def paused(self) -> Name | None:
        """The arm on which the experiment is paused, or None while it runs."""
        return self._worker.store.paused

    @property
    def status(self) -> Status:
        """The counts and the known problems, as from `Store.status`. It waits for no other call."""
        forking.check()
        self._worker.check_open()
        return as_status(self._worker.store.overview())

    @property
    def options(self) -> dict[str, Any]:
        """Its `store`, `name`, `sticky`, `learning`, `window` and `half_life`, as they apply.

        An agent that has joined shows those of its experiment. The store has no password in it.
        """
        store = self._worker.store
        location, name = store.address or (None, DEFAULT_NAME)
        return {"store": location and str(location), "name": name, **store.settings.as_given()}

    @_call("reporting")
    def _asked(self, question: Callable[[Worker], _R]) -> _R:
        return question(self._worker)

    @in_float64
    def prepare(
        self,
        context: DataLike | None = None,
        *,
        size: int | None = None,
        learning: str | None = None,
    ) -> bool:
        """Compile now what choices and rewards will need. Call it before there is traffic.

        It makes no decision. Afterwards, batches of up to 128 requests share the code of two sizes.

        Parameters
        ----------
        context
            One occasion's context. Like a first request, it fixes the columns and their types, so
            write an amount as a float, and real levels. It is not needed once the experiment has
            had a request.
        size
            That of the slates which will be asked for.
        learning
            A new way to learn, as for `Agent`. No other thread may use the agent meanwhile.

        Returns
        -------
        bool
            False if there was nothing to compile for, since the model needs a context, features or
            a size that the agent has not met.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> agent = pb.Agent(pb.Thompson(pb.models.logistic_per_arm), arms=["red", "green"])
        >>> agent.prepare()
        False
        """
        size = None if size is None else check_integer("size", size)
        check_choice("learning", learning, (None, *WAYS_TO_LEARN))
        forking.check()
        self._worker.check_open()
        if learning not in (None, self._worker.store.settings.learning):
            if context is not None or size is not None:
                self.prepare(context, size=size)  # so that a wrong one changes nothing
            self._start(opening.learning_otherwise(self._worker, learning))
        return self._worker.call("learning", readiness.prepare, (self._worker, context, size), {})

    @in_float64
    def context_in(self, attributes: Mapping[str, object]) -> Any:
        """Pick the model's context out of attributes of which it may read only some.

        Parameters
        ----------
        attributes
            Anything that is known of an occasion, by name. A context that is no table is the one
            named "context".

        Returns
        -------
        dict, array or None
            The `context` for `choose`. It has the columns that the experiment has had, or before
            its first request, those that the model asks for.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
        >>> print(agent.context_in({"city": "Lima"}))
        None
        """
        forking.check()
        if not isinstance(attributes, Mapping):
            raise ValueError(f"attributes must be a dict, but got {type(attributes).__name__}.")
        return context_in(self._worker.store, attributes)

    @_call("choosing")
    def choose(
        self,
        context: DataLike | None = None,
        features: DataLike | None = None,
        eligible: DataLike | None = None,
        *,
        id: NameLike | None = None,
        time: Time | None = None,
    ) -> Decision:
        """Choose one arm.

        Parameters
        ----------
        context
            This occasion's context: a number, an array, a dict, a Series or a one-row DataFrame.
        features
            `[candidates, ...]` in the order of `eligible` (or of `arms`), or a DataFrame indexed
            by arm.
        eligible
            The names of the arms that may be chosen; by default all.
        id
            A string or number of your own; by default an integer of 15 digits.
        time
            A number or a date, for the window and the log.

        Returns
        -------
        Decision
            The decision's `id`, the name of its `arm`, and its `propensity`.
        """
        request = read_request(self._worker.store, context, features, eligible)
        (record,) = self._worker.chooser.decide(request, None if id is None else [id], time)
        return as_decision(record, request.snapshot, self._worker.store.settings.sticky)

    @_call("choosing")
    def choose_slate(
        self,
        size: int | None = None,
        context: DataLike | None = None,
        features: DataLike | None = None,
        eligible: DataLike | None = None,
        *,
        id: NameLike | None = None,
        time: Time | None = None,
        worth: Worth | None = None,
        solve: Solver | None = None,
    ) -> Slate:
        """Choose the best slate of `size` arms under one draw.

        That is the best arms, best first. If the model names `position`, it is the best assignment
        of arms to positions, and if it names `slate`, the slate of the highest value.

        Parameters
        ----------
        size
            How many arms to choose. With `solve` it may be left out.
        context, features, eligible, id, time
            As for `choose`.
        worth
            What a set of arms is worth, as for `envs.Slates`. It sees arms as numbers, in the order
            of their arrival.
        solve
            Your own optimiser. It gets a draw of the values as a NumPy array, in the order of
            `eligible` (or of `arms`), and returns any number of indices into that. The slate has
            propensities only if the agent's `propensities` is a number of calls to make for them.

        Returns
        -------
        Slate
            The decision's `id`, the names of its `arms` in order, and their `propensities`.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
        >>> slate = agent.choose_slate(2)
        >>> agent.observe(slate.id, [1, None])
        >>> len(agent.choose_slate(solve=lambda values: [values.argmax()]).arms)
        1
        """
        worker = self._worker
        ids = None if id is None else [id]
        if solve is None:
            size = check_integer("size", size)
            request = read_request(worker.store, context, features, eligible, pick=size)
            space = read_worth(request, worth, size)
            (record,) = worker.chooser.decide(request, ids, time, pick=size, space=space)
        else:
            own = OwnSolver.checked(solve, size, worth)
            request = read_solver_request(worker.updater, own, context, features, eligible)
            (record,) = worker.chooser.decide(request, ids, time, space=own)
        return as_slate(record, request.snapshot, self._worker.store.settings.sticky)

    @_call("choosing")
    def choose_point(
        self,
        points: ConvexSet,
        context: DataLike | None = None,
        eligible: DataLike | None = None,
        *,
        id: NameLike | None = None,
        time: Time | None = None,
    ) -> Point:
        """Choose an arm, and its `features` from a convex set, under one draw.

        Parameters
        ----------
        points
            A set from `pb.sets`, of which any point may be played.
        context, eligible, id, time
            As for `choose`.

        Returns
        -------
        Point
            The decision's `id`, the name of its `arm`, and its `features`. It has no propensity.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> agent = pb.Agent(pb.Thompson(pb.models.linear), arms=["mix"])
        >>> agent.choose_point(pb.sets.Box([-1, 0], [1, 2])).features.shape
        (2,)
        """
        points = as_arrays(points)
        request = read_point_request(self._worker.store, points, context, eligible)
        ids = None if id is None else [id]
        (record,) = self._worker.chooser.decide(request, ids, time, space=points)
        return as_point(record, request.snapshot, self._worker.store.settings.sticky)

    @_call("choosing")
    def choose_many(
        self,
        context: DataLike | None = None,
        features: DataLike | None = None,
        eligible: DataLike | None = None,
        *,
        count: int | None = None,
        ids: Iterable[NameLike] | None = None,
        time: Time | None = None,
        size: int | None = None,
    ) -> pd.DataFrame:
        """Make a decision for each of many requests, each under its own draw.

        Parameters
        ----------
        context
            The contexts, with a first axis of requests.
        features
            An array with a first axis of requests, or one table for all, as for `choose`.
        eligible
            One list of arms for all the requests, or one for each.
        count
            The number of requests. Give it where nothing else shows their number.
        ids
            An id of your own for each request. By default they are integers.
        time
            One time for all the requests, as for `choose`.
        size
            Makes each decision a slate of so many arms, as for `choose_slate`.

        Returns
        -------
        DataFrame
            The columns `id`, `arm` and `propensity`. It has the index of any pandas input with an
            entry for each request. With a `size`, it has a row for each `position` of each slate.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
        >>> decisions = agent.choose_many(count=3)
        >>> agent.observe_many(decisions["id"], [1, 0, 0])
        """
        size = None if size is None else check_integer("size", size)
        request, ids, labels = read_many(
            self._worker.store, context, features, eligible, count, ids, pick=size
        )
        records = self._worker.chooser.decide(request, ids, time, pick=size or 1)
        if size is not None:
            return as_slates_frame(records, request.snapshot, labels)
        return as_frame(records, request.snapshot, labels, numbered=ids is None)

    @_call("observing")
    def observe(
        self,
        id: NameLike,
        reward: DataLike,
        *,
        time: Time | None = None,
        add: bool = False,
        event: NameLike | None = None,
    ) -> None:
        """Take a decision's reward.

        The same reward twice counts once, and a different one is an error. An error means that
        nothing was stored, unless it is a `StoreError` which says that this is not known.

        Parameters
        ----------
        id
            That of the decision. A sticky visitor's own id names their latest decision, or the one
            that stood at `time`.
        reward
            A number, or a dict for a model with several rewards. For a slate, a list in the order
            of its arms, where None says that an arm was not seen, so that it teaches nothing. A
            model that names `slate` takes one reward for them all.
        time
            When the reward happened. It counts if that is inside the decision's window, and is
            refused if that is before the decision.
        add
            Whether to add it to what the decision has so far, key by key. This needs a window,
            and no `delay`.
        event
            A string or number that names this report, such as an order's. For one id, an event
            counts once however often it is sent, which makes it safe to repeat an addition.
        """
        receiving.observe(self._worker.updater, self._worker.doubts, id, reward, time, add, event)

    @_call("observing")
    def observe_many(
        self,
        ids: Iterable[NameLike],
        rewards: DataLike,
        *,
        time: Time | DataLike | None = None,
        add: bool | DataLike = False,
        events: DataLike | None = None,
    ) -> None:
        """Take one reward for each id, in a single update.

        Parameters
        ----------
        ids
            The ids of the decisions. A slate's may stand once, or once for each of its positions in
            turn, as from `choose_many`.
        rewards
            A reward for each id, as for `observe`.
        time
            When the rewards happened: one time for all, or one for each.
        add
            As for `observe`: one for all, or a list. With a list, each entry stands for a call of
            `observe`, so `rewards` is a list too, and a slate's id stands once.
        events
            An `event` for each id, as for `observe`. None stands for a report that has none.
        """
        worker = self._worker
        receiving.observe_many(worker.updater, worker.doubts, ids, rewards, time, add, events)

    @_call("reporting")
    def learn(
        self,
        arm: DataLike | Log,
        reward: DataLike | None = None,
        context: DataLike | None = None,
        features: DataLike | None = None,
        *,
        weight: DataLike | None = None,
        trials: DataLike | None = None,
        id: NameLike | None = None,
        time: Time | DataLike | None = None,
        position: DataLike | None = None,
    ) -> None:
        """Learn from past rows, which do not enter the agent's own log.

        Parameters
        ----------
        arm
            The name of each row's arm, or for a model that names `slate`, a list of them. Or a
            `Log`, in place of the next three and `position` too.
        reward, context, features
            An entry for each row.
        weight, trials
            As for `fit`: how many times a row counts, and the number of occasions whose total
            its reward is.
        id
            A string or number that names the batch. The same rows under it again count once, and
            different ones are an error.
        time
            When the rows were played: one time for all, or one for each. Arms are compared within
            periods of time. Without times, each call is one period.
        position
            Where the rows were shown in their slates, from 0: one position for all, or one each.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
        >>> agent.learn(["red", "green"], [90, 10], trials=100)
        """
        past_data.learn(
            self._worker.updater,
            arm,
            reward,
            inputs={"context": context, "features": features, "position": position},
            counting={"weight": weight, "trials": trials},
            id=id,
            time=time,
        )

    def update(self, time: Time | None = None, *, wait: bool = True) -> None:
        """Learn all that has arrived, from any process, and take the newest snapshot.

        A failure of learning in the background is raised here.

        Parameters
        ----------
        time
            The present time. Windows that have ended by then close first, however far ahead it
            lies.
        wait
            If False, it only closes those windows, and they are learnt as any reward would be.
        """
        check_choice("wait", wait, (False, True))
        forking.check()
        worker = self._worker
        kind = "learning" if wait else "steering"
        worker.call(kind, receiving.update, (worker.updater, worker.doubts, time, wait), {})

    @_call("learning")
    def add_arm(self, name: NameLike, features: DataLike | None = None) -> None:
        """Add an arm that starts from the prior, given what the others have taught.

        Parameters
        ----------
        name
            A string or number that names none of the present arms.
        features
            The new arm's row of features, if `arms` was a table of fixed features.
        """
        revising.add_arm(self._worker.updater, name, features)

    @_call("learning")
    def remove_arm(self, name: NameLike) -> None:
        """Stop choosing an arm. Its pending rewards are still accepted.

        Parameters
        ----------
        name
            The name of the arm. The last arm cannot be removed.
        """
        revising.remove_arm(self._worker.updater, name)

    @in_float64
    def switch(self, policy: Policy, *, drop_missing: bool = False) -> None:
        """Relearn all the rows under another policy. Pending decisions stay open.

        The agent has the rows if it keeps a log and has not been pruned. Where another process has
        already switched the experiment to this policy, the agent just follows.

        Parameters
        ----------
        policy
            The policy to use from now on.
        drop_missing
            Whether to go ahead if some rows are missing. Otherwise the agent refuses.
        """
        check_policy(policy)
        check_choice("drop_missing", drop_missing, (False, True))
        self._worker.switch(policy, drop_missing)

    @_call("learning")
    def prune(self, *, keep: int | None = None, before: Time | None = None) -> int:
        """Drop old decisions that have been learnt.

        The posterior and the counts do not change, but the log and `switch` lose those rows, and
        their ids become unknown. Give `keep`, `before` or both.

        Parameters
        ----------
        keep
            How many of the last decisions stay.
        before
            A time. Any decision that was not made before it stays.

        Returns
        -------
        int
            The number of decisions that were dropped.
        """
        return withdrawing.prune(self._worker.updater, keep, before)

    @_call("learning")
    def retract(
        self,
        *,
        ids: Iterable[NameLike] | None = None,
        batch: NameLike | None = None,
        between: tuple[Time, Time] | None = None,
    ) -> int:
        """Unlearn some rows, as if they had never been. Give one of the three arguments.

        They leave the posterior, the counts, the history, the evidence for a winner and the log.
        A reward that comes later for a retracted decision is ignored.

        Parameters
        ----------
        ids
            The ids of decisions, open or closed. A sticky visitor's names all of theirs.
        batch
            The `id` that `learn` was given. It is then free for the corrected rows.
        between
            A start and an end. It names the decisions, and the rows given to `learn` with times,
            from the start up to but not including the end.

        Returns
        -------
        int
            The number of decisions and past rows that were retracted.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
        >>> agent.learn(["red", "green"], [900, 10], trials=1000, id="March")
        >>> agent.retract(batch="March")
        2
        >>> int(agent.summary()["count"].sum())
        0
        """
        return withdrawing.retract(self._worker.updater, ids, batch, between)

    @_call("steering")
    def pause(self, arm: NameLike) -> None:
        """Have every worker serve one arm, with propensity 1, until `resume`.

        In a slate it comes first. A request for which it is not eligible is decided as usual.
        Rewards are still taken and learnt.

        Parameters
        ----------
        arm
            The name of the arm.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
        >>> agent.pause("green")
        >>> agent.choose()[1:]
        ('green', 1.0)
        >>> agent.resume()
        """
        store = self._worker.store
        arms = store.snapshot.setup.arms
        (slot,) = arms.slots([arm])
        store.pause(arms.names[slot])

    @_call("steering")
    def resume(self) -> None:
        """End any pause, so that the policy decides again on every worker."""
        self._worker.store.pause(None)

    @_call("reporting")
    def probabilities(
        self,
        context: DataLike | None = None,
        features: DataLike | None = None,
        eligible: DataLike | None = None,
    ) -> pd.Series | pd.DataFrame:
        """Return each arm's chance of being chosen now, from up to 10,000 draws.

        Parameters
        ----------
        context, features, eligible
            As for `choose`, or with many rows as for `choose_many`.

        Returns
        -------
        Series or DataFrame
            The chances by arm. For a `context` of many rows, it is a DataFrame of rows by arms.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
        >>> agent.probabilities().round(1).tolist()
        [0.5, 0.5]
        """
        request, labels = self._population(context, features, eligible, alone=True)
        return probabilities(self._worker.store, request, labels)

    @_call("reporting")
    def contexts(self) -> Any:
        """Return a sample of the contexts that it has learnt from, for `summary` to average over.

        It needs no log. Rows count as they do in the posterior, so old ones may count less.

        Returns
        -------
        dict, array or None
            A thousand contexts, or None for an agent that has had none. Until there is a reward,
            they repeat the first.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
        >>> len(agent.summary(agent.contexts()))
        2
        """
        self._worker.updater.settle()
        return contexts_of(self._worker.store)

    def _population(
        self, context: object, features: object, eligible: object, *, alone: bool = False
    ) -> tuple[Request, pd.Index | None]:
        self._worker.updater.settle()
        return read_population(self._worker.store, context, features, eligible, alone=alone)

    @_call("reporting")
    def summary(
        self,
        context: DataLike | None = None,
        features: DataLike | None = None,
        eligible: DataLike | None = None,
        *,
        baseline: NameLike | None = None,
        metric: str | None = None,
    ) -> pd.DataFrame:
        """Return a row for each arm.

        Parameters
        ----------
        context, features, eligible
            As for `choose`. Given many rows, each arm's value is averaged over them.
        baseline
            The name of an arm to compare the others with.
        metric
            The name of a deterministic or observed site to report in place of the value.

        Returns
        -------
        DataFrame
            `count` is an arm's closed decisions and the occasions given to `learn`, and `pending`
            its open decisions. `mean`, `low` and `high` are its value with a 95% interval.
            `prob_best` is its chance of being the best, and `expected_loss` the value that
            committing to it would forgo. A baseline adds `lift`, `lift_low` and `lift_high`, for
            the value less the baseline's, and `prob_beats`, the chance that this is above 0. The
            lift compares like with like, so it holds when all the arms' rewards move together.
        """
        request, _ = self._population(context, features, eligible)
        return summary(self._worker.store, self._worker.doubts, request, baseline, metric)

    @_call("reporting")
    def should_stop(
        self,
        expected_loss: float | None = None,
        prob_best: float | None = None,
        *,
        error: float | None = None,
        context: DataLike | None = None,
        features: DataLike | None = None,
        eligible: DataLike | None = None,
    ) -> bool:
        """Tell whether one arm meets all the limits given. With none, the limit is `error=0.05`.

        The arm to keep is the one of least `expected_loss` in `summary`. An arm that has had no
        reward never meets a limit, and an unhealthy posterior never says so.

        Parameters
        ----------
        expected_loss
            The most value that committing to the arm may be expected to forgo.
        prob_best
            The least chance of being the best. This is no error rate: asked again and again, it
            often names one of several equal arms.
        error
            The most often that an experiment may name an arm that is not strictly the best,
            however often it asks, and whatever drift the arms share.
        context, features, eligible
            As for `summary`.

        Returns
        -------
        bool
            True if the experiment can stop.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
        >>> agent.should_stop()
        False
        """
        rule = StoppingRule.of(expected_loss, prob_best, error)
        request, _ = self._population(context, features, eligible)
        return is_settled(self._worker.store, self._worker.doubts, request, rule) and self.health.ok

    @_call("reporting")
    def history(self) -> pd.DataFrame:
        """Return the split and the rewards over time. It needs no log.

        Returns
        -------
        DataFrame
            A row for each `period` and `arm` that was played in it, with its `decisions`, their
            `share` of the period's, and the `mean_reward` of those that are closed. Several rewards
            have a column each. A period is named by its start: a time, or for an agent that has had
            no times, the number of occasions before it. There are at most 100.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
        >>> agent.learn(["red", "green"], [30, 20], trials=[300, 100], time=1)
        >>> agent.history().loc[1, "green"].to_dict()
        {'decisions': 100.0, 'share': 0.25, 'mean_reward': 0.2}
        """
        self._worker.updater.settle()
        return history_of(self._worker.store)

    @property
    @_call("reporting")
    def posterior(self) -> Posterior:
        """The posterior, as from `fit`. It has every arm and level there has been, in order."""
        return self._worker.watch.posterior()

    @property
    def health(self) -> Health:
        """Whether the posterior can be trusted, as for any fit, and the store can be used."""
        try:
            return self._asked(lambda worker: worker.watch.health())
        except SwitchedError as error:
            return verdict([Problem(str(error), code="store.switched")])
        except StoreError as error:
            return verdict([Problem(str(error), code="store.unreachable")])

    @_call("reporting")
    def check(self) -> ModelCheck:
        """Tell whether the model fits the rewards, as `Posterior.check` does, from running scores.

        It needs no log, and allows for being asked again and again.

        Returns
        -------
        ModelCheck
            The verdict, a sentence for each kind of misfit, and the figures behind them.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
        >>> agent.check().ok
        True
        """
        return check_model(self._worker.store)

    @in_float64
    def log(self, reward: str | None = None) -> Log:
        """Return the closed decisions, for `evaluate` and `replay`.

        They are those of one moment during the call. Other threads choose and observe meanwhile.

        Parameters
        ----------
        reward
            The name of the reward to report, if the model has several. By default it is the one
            called "reward", or else all of them.

        Returns
        -------
        Log
            A row for each closed decision. A slate has a row for each of its positions.
        """
        store = self._asked(lambda worker: worker.store)
        reading = read_decisions(store)
        self._asked(lambda _: None)  # which brings any arms and levels that have come meanwhile
        return log_of(reading, store, reward)

    @_call("learning")
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the agent to one file, which is replaced whole or not at all.

        Parameters
        ----------
        path
            The file to write.

        Examples
        --------
        >>> import tempfile
        >>> import ppl_bandits as pb
        >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     agent.save(f"{folder}/agent.zip")
        ...     agent = pb.Agent.load(f"{folder}/agent.zip", pb.Thompson(pb.models.bernoulli))
        """
        self._worker.store.check_not_at(path)
        archive.write(
            path, savefile.content_of(self._worker.store.experiment(), self._worker.doubts)
        )

    @classmethod
    @in_float64
    def load(
        cls,
        path: str | os.PathLike[str],
        policy: Policy,
        seed: int | None = None,
        *,
        store: "Location | None" = None,
        name: str | None = None,
        learning: str | None = None,
        saved_prior: bool = False,
    ) -> "Agent":
        """Read a saved agent.

        Its default ids are new, so that it refuses the reward of a decision that was made after the
        save.

        Parameters
        ----------
        path
            A file that `save` wrote.
        policy
            The policy that the agent was made with, since the file holds no code.
        seed
            A new seed, which leads to other choices. By default the agent goes on with the same
            ones, unless it gets a `name`.
        store, name
            As for `Agent`. With a store, the agent becomes the new experiment `name` there.
        learning
            As for `Agent`. By default it is as it was saved.
        saved_prior
            Whether to take the learnt prior from the file, if the model came from
            `Posterior.as_prior`. The plain model will then do in `policy`.

        Returns
        -------
        Agent
            The agent as it was saved.
        """
        check_policy(policy)
        check_choice("saved_prior", saved_prior, (False, True))
        agent = cls.__new__(cls)
        agent._start(
            opening.loaded(
                path,
                policy,
                seed=seed,
                store=store,
                name=name,
                learning=learning,
                saved_prior=saved_prior,
            )
        )
        return agent

    @in_float64
    def close(self) -> None:
        """Finish any background learning, and let go of the store. Later calls are refused."""
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @_call("learning")
    def __getstate__(self) -> tuple[bytes, dict[str, object]]:
        return opening.pickled(self._worker), self._added()

    def _added(self) -> dict[str, object]:
        """Return the attributes that a user or a subclass has set."""
        return {name: x for name, x in vars(self).items() if name != "_worker"}

    def __setstate__(self, state: tuple[bytes, dict[str, object]]) -> None:
        # An error here would hang a pool of forked processes, so their first call raises it.
        if not forking.is_forked():
            self._start(in_float64(opening.unpickled)(state[0]))
        vars(self).update(state[1])

    @_call("learning")
    def __deepcopy__(self, memo: dict[int, object]) -> "Agent":
        twin = type(self).__new__(type(self))
        twin._start(opening.copied(self._worker))
        vars(twin).update(copy.deepcopy(self._added(), memo))
        return twin

    def __repr__(self) -> str:
        store = self._worker.store
        count = len(store.snapshot.setup.arms.slot_of)
        made = store.counters.decisions
        return (
            f"<Agent with {count:,} arms: {made:,} decisions, {store.counters.pending:,} pending>"
        )
