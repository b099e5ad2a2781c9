"""The public face of a live agent."""

import copy
import functools
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax
import numpy as np
import pandas as pd

from ppl_bandits.agent import copies, deciding, express, observing, past, storage, views
from ppl_bandits.agent.brain import learner_of
from ppl_bandits.agent.core import Core
from ppl_bandits.agent.decisions import Decision, Point, Slate
from ppl_bandits.agent.roster import Roster
from ppl_bandits.agent.settings import Settings
from ppl_bandits.checking.report import ModelCheck
from ppl_bandits.fitting.health import Health
from ppl_bandits.fitting.posterior import Posterior
from ppl_bandits.inputs.columns import check_categories
from ppl_bandits.inputs.containers import listed
from ppl_bandits.inputs.names import as_index, plain_names
from ppl_bandits.logs.log import Log
from ppl_bandits.modeling.signature import parameters
from ppl_bandits.numerics.arguments import check_integer, check_number
from ppl_bandits.numerics.precision import in_float64
from ppl_bandits.policies.base import Policy, check_policy
from ppl_bandits.policies.learner import ModelPolicy
from ppl_bandits.sets.convex import ConvexSet
from ppl_bandits.sets.region import check_set
from ppl_bandits.sets.slates import Worth, trace_worth

_P = ParamSpec("_P")
_R = TypeVar("_R")
_PROBABILITY_DRAWS = 10_000


def _call(method: Callable[Concatenate["Agent", _P], _R]) -> Callable[Concatenate["Agent", _P], _R]:
    """Run a method in float64, one thread at a time."""

    @functools.wraps(method)
    def wrapper(self: "Agent", /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        with self._lock, jax.enable_x64(True):
            self._core.refit()  # one that an earlier call left, when it was interrupted
            return method(self, *args, **kwargs)

    return wrapper


class Agent:
    """Serves a policy's decisions, and learns from rewards that arrive late and in any order.

    Every call is all or nothing, and safe from several threads. A pickle or a deep copy goes on
    with the same choices, on its own.

    Parameters
    ----------
    policy
        Any policy that `simulate` takes.
    arms
        Names, or a table of fixed features, with the names as its index or, if it has none, in a
        column "arm".
    seed
        A non-negative integer.
    propensities
        Whether decisions carry their probability, from a tally of 1,000 draws; or how many.
    categories
        The levels of each text column, in the order of the codes that the model gets.
    window, default_reward
        A decision is learnt when this much time has passed, with the default if no reward came.
        The window is a number on the caller's clock, or a span such as "2h" (in seconds).
    refit_every
        How many rewards to gather for each update.
    keep_log
        Whether to keep closed decisions for `log`. Memory then grows with them.
    max_pending, max_remembered
        The most decisions that may be open, and the most closed ones whose ids are recognised.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
    >>> decision = agent.choose()
    >>> agent.observe(decision.id, 1)
    >>> int(agent.summary()["count"].sum())
    1
    """

    def __init__(
        self,
        policy: Policy,
        arms: Any,
        seed: int = 0,
        propensities: bool | int = True,
        *,
        categories: Mapping[str, Sequence[Any]] | None = None,
        window: Any = None,
        default_reward: Any = 0,
        refit_every: int = 1,
        keep_log: bool = True,
        max_pending: int = 1_000_000,
        max_remembered: int = 100_000,
    ) -> None:
        check_policy(policy)
        settings = Settings(
            seed,
            propensities,
            refit_every,
            window,
            default_reward,
            keep_log,
            max_pending,
            max_remembered,
        ).checked()
        levels = check_categories(categories)
        self._start(Core(policy, Roster.of(arms, levels), levels, settings))
        self._core.note_columns(features=self._core.roster.features)
        known = {"arm", "num_arms", "categories", "reward"} | (
            {"features"} if self._core.roster.features else set()
        )
        if isinstance(policy, ModelPolicy) and parameters(policy.model).keys() <= known:
            self._bind()

    def _start(self, core: Core) -> None:
        self._core, self._lock = core, threading.RLock()
        self._posterior: tuple[Any, Any, Posterior] | None = None

    @_call
    def _bind(self) -> None:
        self._core.adopt(deciding.read_request(self._core, None, None, None, many=False).brain)

    @property
    def arms(self) -> list[Any]:
        """The names of the arms that can be chosen, in the order of their arrival."""
        return list(self._core.roster.slot_of)

    @_call
    def choose(
        self,
        context: Any = None,
        features: Any = None,
        eligible: Any = None,
        *,
        id: Any = None,
        time: Any = None,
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
            A string or number of your own; by default the decision's number.
        time
            A number or a date, for the window and the log.
        """
        core = self._core
        request = deciding.read_request(core, context, features, eligible, many=False)
        if time is None and (decision := express.decide(core, request, id)):
            return decision
        id, arms, propensities = deciding.slate(core, request, 1, id, time)
        return Decision(id, arms[0], None if propensities is None else propensities[0])

    @_call
    def choose_slate(
        self,
        size: int,
        context: Any = None,
        features: Any = None,
        eligible: Any = None,
        *,
        id: Any = None,
        time: Any = None,
        worth: Worth | None = None,
    ) -> Slate:
        """Choose the best `size` arms under one draw.

        `worth` is as for `envs.Slates`, and sees arms as numbers in the order of their arrival.
        The other arguments are as for `choose`.
        """
        core, size, way = self._core, check_integer("size", size), None
        request = deciding.read_request(core, context, features, eligible, many=False)
        if worth is not None:
            way = trace_worth(worth, request.brain.example.rows, size, len(core.roster.names))
        return deciding.slate(core, request, size, id, time, way)

    @_call
    def choose_point(
        self,
        points: ConvexSet,
        context: Any = None,
        eligible: Any = None,
        *,
        id: Any = None,
        time: Any = None,
    ) -> Point:
        """Choose an arm, and its `features` from a set of `pb.sets`, under one draw.

        The decision has no propensity. The other arguments are as for `choose`.
        """
        check_set(points)
        core = self._core
        count = len(self.arms if eligible is None else plain_names(eligible, "eligible"))
        centres = np.tile(points.center, (count, 1))
        request = deciding.read_request(core, context, centres, eligible, many=False)
        made = deciding.decide(core, request, 1, None if id is None else [id], time, points)
        return Point(made.ids[0], core.roster.names[made.arm[0, 0]], made.point[0].copy())

    @_call
    def choose_many(
        self,
        context: Any = None,
        features: Any = None,
        eligible: Any = None,
        *,
        count: int | None = None,
        ids: Iterable[Any] | None = None,
        time: Any = None,
    ) -> pd.DataFrame:
        """Make a decision for each request, each under its own draw; return id, arm, propensity.

        `context` and array `features` have a first axis of requests. `eligible` is one list, or
        one for each request. Where nothing else shows their number, give `count`. The result has
        the index of any pandas input with an entry for each request.
        """
        context, features, eligible, ids, index = deciding.aligned_requests(
            context, features, eligible, ids
        )
        core, given = self._core, None if ids is None else listed("ids", ids, None)
        if count is not None or given is not None:
            count = check_integer("count", len(given or ()) if count is None else count)
        request = deciding.read_request(core, context, features, eligible, many=True, count=count)
        if given is not None and len(given) != request.requests:
            raise ValueError(
                f"Give one id for each of the {request.requests} requests, but got {len(given)}."
            )
        made = deciding.decide(core, request, 1, given, time)
        return views.decisions(core, made, index)

    @_call
    def observe(self, id: Any, reward: Any, *, time: Any = None) -> None:
        """Take a decision's reward; for a slate, a list in the order of its arms.

        The same reward twice counts once, and a different one is an error.
        """
        if time is not None or not express.observe(self._core, id, reward):
            observing.observe_one(self._core, id, reward, time)

    @_call
    def observe_many(self, ids: Iterable[Any], rewards: Any, *, time: Any = None) -> None:
        """Take one reward for each id, in a single update."""
        observing.observe_many(self._core, ids, rewards, time)

    @_call
    def learn(
        self,
        arm: Any,
        reward: Any = None,
        context: Any = None,
        features: Any = None,
        *,
        weight: Any = None,
        trials: Any = None,
        id: Any = None,
    ) -> None:
        """Learn from past rows, which do not enter the agent's own log.

        Parameters
        ----------
        arm
            The name of each row's arm; or a `Log`, in place of the next three too.
        reward, context, features
            An entry for each row.
        weight, trials
            As for `fit`: how many times a row counts, and the number of occasions whose total
            its reward is.
        id
            A string or number that names the batch. The same rows under it again count once, and
            different ones are an error.
        """
        inputs = {"context": context, "features": features}
        past.learn(self._core, arm, reward, inputs, {"weight": weight, "trials": trials}, id)

    @_call
    def update(self, time: Any = None) -> None:
        """Close the windows that have ended by `time`, and learn all that `refit_every` holds."""
        core = self._core
        core.receive(core.brain, {}, core.time(time), flush=True)
        core.report()

    @_call
    def add_arm(self, name: Any, features: Any = None) -> None:
        """Add an arm that starts from the prior, given what the others have taught."""
        core, categories = self._core, dict(self._core.categories)
        core.change_arms(core.roster.added(name, features, categories), categories)
        core.report()

    @_call
    def remove_arm(self, name: Any) -> None:
        """Stop choosing an arm. Its pending rewards are still accepted."""
        self._core.roster = self._core.roster.removed(name)

    @_call
    def probabilities(
        self, context: Any = None, features: Any = None, eligible: Any = None
    ) -> pd.Series:
        """Return each arm's chance of being chosen now, from 10,000 draws."""
        core = self._core
        request = deciding.read_request(core, context, features, eligible, many=False)
        chances = deciding.chances(core, request, _PROBABILITY_DRAWS)[0]
        by_slot = np.bincount(request.menu.arm[0], chances, len(core.counts))
        return pd.Series(
            by_slot[core.roster.active], as_index(self.arms, "arm"), name="probability"
        )

    @_call
    def summary(
        self, context: Any = None, features: Any = None, eligible: Any = None
    ) -> pd.DataFrame:
        """Return a row for each arm.

        `count` is its closed decisions and the occasions given to `learn`, and `pending` its open
        decisions. `mean`, `low` and `high` are its value with a 95% interval. `prob_best` is its
        chance of being the best, and `expected_loss` the value that committing to it would forgo.
        """
        request = deciding.read_request(self._core, context, features, eligible, many=False)
        return views.summary(self._core, request)

    @_call
    def should_stop(
        self,
        expected_loss: float | None = None,
        prob_best: float | None = None,
        *,
        context: Any = None,
        features: Any = None,
        eligible: Any = None,
    ) -> bool:
        """Tell whether some arm has at most this expected loss and at least this `prob_best`.

        With neither given, `prob_best` is 0.95. An unhealthy posterior never says stop. The inputs
        are as for `summary`, whose row of least expected loss is the arm to keep.
        """
        loss = np.inf if expected_loss is None else check_number("expected_loss", expected_loss)
        chance = check_number(
            "prob_best", 0.95 * (expected_loss is None) if prob_best is None else prob_best, 0, 1
        )
        request = deciding.read_request(self._core, context, features, eligible, many=False)
        learner_of(request.brain, "A stopping rule")
        table = views.summary(self._core, request)
        settled = ((table["expected_loss"] <= loss) & (table["prob_best"] >= chance)).any()
        return bool(settled) and self.health.ok

    @property
    @_call
    def posterior(self) -> Posterior:
        """The posterior, as from `fit`. Its arm axis has every arm there has been, in order."""
        brain = self._core.brain
        if brain is None:
            raise ValueError(
                "The agent does not know its inputs' shapes yet. Choose or learn once first."
            )
        kept, problems = self._posterior, self._core.problems()
        if kept is None or kept[0] is not brain or kept[1] != problems:
            kept = self._posterior = brain, problems, views.posterior(self._core, brain)
        return kept[2]

    @property
    @_call
    def health(self) -> Health:
        """Whether the posterior can be trusted, as for any fit."""
        core = self._core
        if core.brain is not None and isinstance(core.policy, ModelPolicy):
            return self.posterior.health
        return Health([problem.message for problem in core.problems()])

    @_call
    def check(self) -> ModelCheck:
        """Tell whether the model fits the rewards, as `Posterior.check` does, from running scores.

        It needs no log, and allows for being asked again and again.
        """
        return views.check(self._core)

    @_call
    def log(self, reward: str | None = None) -> Log:
        """Return the closed decisions, for `evaluate` and `replay`; a slate has a row a position.

        If the model has several rewards, `reward` names the one to report. By default it is the
        one called "reward", or else all of them.
        """
        return views.log(self._core, reward)

    @_call
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the agent to one file, which is replaced whole or not at all."""
        storage.save(self._core, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], policy: Policy) -> "Agent":
        """Read a saved agent. The file holds no code, so give the policy that it was made with."""
        check_policy(policy)
        agent = cls.__new__(cls)
        with jax.enable_x64(True):
            agent._start(storage.load(path, policy))
        return agent

    @_call
    def __getstate__(self) -> tuple[bytes, dict[str, Any]]:
        return copies.pickled(self._core), self._added()

    def _added(self) -> dict[str, Any]:
        """Return the attributes that a user or a subclass has set."""
        return {k: x for k, x in vars(self).items() if k not in ("_core", "_lock", "_posterior")}

    @in_float64
    def __setstate__(self, state: tuple[bytes, dict[str, Any]]) -> None:
        self._start(copies.unpickled(state[0]))
        vars(self).update(state[1])

    @_call
    def __deepcopy__(self, memo: dict[int, Any]) -> "Agent":
        twin = type(self).__new__(type(self))
        twin._start(copies.copied(self._core))
        vars(twin).update(copy.deepcopy(self._added(), memo))
        return twin

    def __repr__(self) -> str:
        core = self._core
        made, pending = core.counters.decisions, len(core.ledger.open)
        return f"<Agent with {len(self.arms):,} arms: {made:,} decisions, {pending:,} pending>"
