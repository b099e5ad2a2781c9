"""Replays learning policies on a randomised log."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from ppl_bandits.agent.state.clock import Span
from ppl_bandits.fitting.data import logged_reward
from ppl_bandits.health.spot_checks import FIRST_STEP, plan_spots, recording, spot_check
from ppl_bandits.health.verdict import verdict, warn
from ppl_bandits.inputs.levels import level_counts
from ppl_bandits.logs.log import (
    Log,
    as_numbered,
    check_log,
    check_positions_read,
    of_single_occasions,
)
from ppl_bandits.modeling.guards.missing import check_offers, gaps_in, rows_by_pool
from ppl_bandits.modeling.reading.signature import parameters
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import on_host, take
from ppl_bandits.offline import replay_loop
from ppl_bandits.offline.doubts import doubts_of_log
from ppl_bandits.offline.intervals import Moments, Scale, Unanswered, lower_limit, upper_limit
from ppl_bandits.offline.per_arm import check_features
from ppl_bandits.offline.randomisation import choices_of
from ppl_bandits.offline.replay_data import Ordered, replay_data, with_whole_slates
from ppl_bandits.offline.replay_loop import ReplayData, ReplayState
from ppl_bandits.offline.slates import check_weights_hold, shares_rewards
from ppl_bandits.policies.base import Policy, Task, named_policies
from ppl_bandits.policies.learner import Learner, ModelPolicy
from ppl_bandits.rounds import CheckFlags, Problem, Rows
from ppl_bandits.rounds.padding import padded_size
from ppl_bandits.simulation.runner import available_cores, next_length
from ppl_bandits.simulation.simulate import check_runs
from ppl_bandits.system.arguments import check_integer, check_seed
from ppl_bandits.system.lazy import pd
from ppl_bandits.system.threads import thread_pool
from ppl_bandits.tracing.boundary import arrays_of
from ppl_bandits.tracing.compiling import Options, program
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.tracing.user_code import TRACING
from ppl_bandits.types import Columns, HostArray, Integers, Key, Numbers

_FEW_EVENTS = 100


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Replay:
    """The outcome of `replay`.

    Attributes
    ----------
    runs
        A row for each policy and run: the matched `events`, their mean `reward` with its standard
        `error` and 95% interval `low` and `high`, and the share of updates that were `unhealthy`.
    problems
        For each policy, the problems that its inference reported.
    unchecked
        For each policy, why its posterior could not be checked, if so.
    curve
        For each policy, at up to 100 places in the log: the `events` so far, their mean `reward`
        with its `error`, `low` and `high`, averaged over the runs.

    Examples
    --------
    >>> import pandas as pd, ppl_bandits as pb
    >>> log = pb.read_log(pd.DataFrame({"arm": ["a", "b"] * 200, "reward": [1, 0] * 200}))
    >>> pb.replay(pb.UCB(), log).summary().columns.tolist()
    ['mean', 'low', 'high', 'relative', 'events', 'unhealthy']
    """

    runs: pd.DataFrame
    problems: dict[str, list[str]]
    unchecked: dict[str, list[str]]
    _random_reward: float
    curve: pd.DataFrame

    def summary(self) -> pd.DataFrame:
        """Return a row for each policy.

        Returns
        -------
        DataFrame
            `mean` is the reward per matched event, `low` and `high` its 95% interval, and
            `relative` its ratio to a uniformly random policy's. `events` is the horizon that the
            log afforded, and `unhealthy` the share of updates that had a problem. Runs share one
            log, so the interval is never narrower than a single run's.
        """
        runs = self.runs.groupby("policy", sort=False)
        mean = runs["reward"].mean()
        between = 1.96 * runs["reward"].sem().fillna(0)
        below = np.hypot(mean - runs["low"].mean(), between)
        above = np.hypot(runs["high"].mean() - mean, between)
        columns = {"mean": mean, "low": mean - below, "high": mean + above}
        columns["relative"] = mean / (self._random_reward or np.nan)
        return pd.DataFrame(columns).join(runs[["events", "unhealthy"]].mean())

    def __repr__(self) -> str:
        notes = "".join(f"\n{name}: {x}" for name, found in self.unchecked.items() for x in found)
        return f"Reward per matched event\n{self.summary().round(4)}{notes}"


@in_float64
def replay(
    policy: Policy | Mapping[str, Policy],
    log: Log,
    update_every: Span = 1,
    runs: int = 1,
    seed: int = 0,
) -> Replay:
    """Estimate what a learning policy would earn, by the method of Li, Chu, Langford and Wang.

    The policy chooses at each logged row in time order. A row counts, and is learnt, only if the
    choice matches the logged arm. With K arms, a log of n rows so affords a horizon of n / K.
    Where the propensities differ, a row is first kept with probability (the least of them) /
    (its own). A log that is not uniform and has no propensities is refused.

    In a log with positions the policy chooses a slate, and a row counts if that has the logged arm
    in the logged position. With one reward for a whole slate, all of its arms must match.

    Parameters
    ----------
    policy
        A policy, or several by name.
    log
        As from `read_log` or `Agent.log`, with a row for each occasion.
    update_every
        Logged rows between updates, or a span of the log's time such as "10min". Times that are
        plain numbers count as seconds, and are refused if they are plainly in another unit. No
        update splits a slate, and a slate with one reward counts as one row.
    runs
        Passes over the same log, with different random numbers.
    seed
        A non-negative integer.

    Returns
    -------
    Replay
        Each policy's reward per matched event, by run and along the log.

    Warns
    -----
    InferenceWarning
        Once for each problem of a policy's inference, if under 100 rows matched, and if the log
        lacks over 1% of an agent's decisions.

    Examples
    --------
    >>> import pandas as pd, ppl_bandits as pb
    >>> log = pb.read_log(pd.DataFrame({"arm": ["a", "b"] * 200, "reward": [1, 0] * 200}))
    >>> bool(pb.replay(pb.UCB(), log).summary().loc["UCB", "mean"] > 0.9)
    True
    """
    named = named_policies(policy)
    runs = check_integer("runs", runs)
    check_runs(runs, len(named))
    check_log(log)
    log = as_numbered(of_single_occasions(log, "A replay"))
    keys = list(random.key_array(random.key_from_seed(check_seed(seed)), runs))
    log = _as_matched(log, named)
    ordered = Ordered.of(log)
    data = replay_data(log, ordered, update_every)
    matches = int(np.ceil(data.longest / choices_of(log).mean()))
    prepared = {name: _prepare(x, log, ordered.rows, data, matches) for name, x in named.items()}
    tables = {}
    curves = {}
    problems = {}
    unchecked = {}
    matched = "rows" if log._batch.rows.slate is None else "slates"
    unanswered = Unanswered.of(log._unanswered, np.asarray(data.score))
    for name, (one, task, own) in prepared.items():
        steps, unchecked[name] = plan_spots(one, task, len(ordered.starts) - 1)
        table, curve, found = _play(one, task, own, keys, steps)
        tables[name] = _widened(table, unanswered)
        curves[name] = _widened(curve, unanswered)
        found += [Problem(x, code="replay.unanswered") for x in doubts_of_log(log._unanswered)]
        if (events := tables[name]["events"].mean()) < _FEW_EVENTS:
            message = (
                f"Only {events:.0f} of the {len(log):,} {matched} matched, which is too few to "
                "judge by. Use a longer log, or one with a higher floor."
            )
            found.append(Problem(message, code="replay.few_events", figures=(("events", events),)))
        problems[name] = verdict(found).problems
        warn(found, f"{{}} Affected: {name!r}.", stacklevel=3)
    baseline = np.average(data.score, weights=data.keep / choices_of(log)[ordered.rows])
    by_run = pd.concat(tables, names=["policy", "run"])
    curve = pd.concat(curves, names=["policy", "point"])
    return Replay(by_run, problems, unchecked, float(baseline), curve)


def _as_matched(log: Log, policies: Mapping[str, Policy]) -> Log:
    """Return the log with a row for each thing that is matched: a position, or a whole slate."""
    takes = {n: parameters(x.model) for n, x in policies.items() if isinstance(x, ModelPolicy)}
    for arguments in takes.values():
        check_positions_read(log, arguments)
    of_arms = [name for name, arguments in takes.items() if "slate" not in arguments]
    if len(of_arms) == len(takes) and not shares_rewards(log):
        check_weights_hold(log)
        return log
    whole = with_whole_slates(log)
    if of_arms:
        raise ValueError(
            f"The log has one reward for each whole slate, but the model of {of_arms[0]!r} needs "
            "one for each arm. Give it the argument `slate` in place of `arm`."
        )
    return whole


def _prepare(
    policy: Policy, log: Log, order: Integers, data: ReplayData, matches: int
) -> tuple[Policy, Task, ReplayData]:
    if isinstance(policy, ModelPolicy) and "features" in parameters(policy.model):
        check_features(log._offers)
    elif log._offers.features is None:
        rows = data.rows._replace(rows=data.rows.rows._replace(features=None))
        data = dataclasses.replace(data, rows=rows)
    reward: Columns = data.score
    levels = level_counts(log.categories)
    if isinstance(policy, ModelPolicy):
        logged = logged_reward(policy.model, log, data.rows.rows, len(log.arms), levels)
        reward = data.rows.reward if logged is log._batch.reward else take(logged, order)
    data = dataclasses.replace(data, rows=data.rows._replace(reward=reward))
    capacity = padded_size(len(log), least=1, growth=2)
    task = Task(data.rows, len(log.arms), capacity, matches, "the log", levels)
    prepared = recording(policy.prepare(task), task)
    if isinstance(prepared, Learner):
        _check_gaps(prepared, task, log)
    return prepared, dataclasses.replace(task, examples=take(data.rows, slice(1))), data


def _check_gaps(learner: Learner, task: Task, log: Log) -> None:
    """Try any missing numbers on the arms that were not played, too."""
    offers = Rows(log._offers.arm, log._batch.rows.context, log._offers.features)
    if any(gaps_in(inputs).any() for inputs in offers):
        reward = learner.plan(task).example.reward
        check_offers(learner.model, rows_by_pool(offers, log._offers.pool), reward)


def _advance(
    policy: Policy, data: ReplayData, now: ReplayState, key: Key, *span: Array
) -> tuple[ReplayState, CheckFlags]:
    flags = CheckFlags()
    return replay_loop.advance(flags, policy, data, now, key, *span), flags


def _means(events: Numbers, sums: Numbers, scale: Scale) -> pd.DataFrame:
    events = np.asarray(events)
    sums = np.asarray(sums)
    with np.errstate(all="ignore"):
        in_slates = sums.shape[1] > 3
        sample = _of_slates(events, sums) if in_slates else Moments.of_powers(events, sums)
        error = np.sqrt(sample.squares / sample.size / (sample.size - 1))
        is_rate = scale.is_rate and not in_slates  # a slate's mean may take any value
        low = lower_limit(sample, scale.least, is_rate)
        high = upper_limit(sample, scale.most, is_rate)
    if scale.is_rate:
        low = low.clip(0, 1)
        high = high.clip(0, 1)
    columns = {"events": events, "reward": sample.mean, "error": error, "low": low, "high": high}
    return pd.DataFrame(columns)


def _of_slates(events: HostArray, sums: HostArray) -> Moments:
    """Return the moments of `Units.sample`, from the sums of `replay_loop.powers`."""
    s, ss, sss, slates, mm, sm, mmm, smm, ssm = sums.T  # s is a slate's reward, m its matches
    mean = s / events
    rows = events / slates
    squares = np.maximum(ss - 2 * mean * sm + mean**2 * mm, 0)
    cubes = sss - 3 * mean * ssm + 3 * mean**2 * smm - mean**3 * mmm
    possible = squares**1.5  # rounding can leave more
    return Moments(slates, mean, squares / rows**2, np.clip(cubes, -possible, possible) / rows**3)


def _widened(means: pd.DataFrame, unanswered: Unanswered) -> pd.DataFrame:
    low, high = unanswered.widened(means["low"].to_numpy(), means["high"].to_numpy())
    return means.assign(low=low, high=high)


def _play(
    policy: Policy, task: Task, data: ReplayData, keys: list[Key], spot_steps: list[int]
) -> tuple[pd.DataFrame, pd.DataFrame, list[Problem]]:
    in_slates = data.slates is not None
    with TRACING:
        starting = program(replay_loop.start, policy, task, in_slates, keys[0])
    start = functools.partial(starting, policy, task, in_slates)
    like = start(keys[0]), keys[0], np.int64(0), np.int64(0)
    with TRACING:
        advance = program(_advance, policy, data, *like, options=Options(donate=2))
    del like
    fixed = jax.device_put(arrays_of((policy, data)))
    flags = advance.ready().outline()[1]

    spots = np.searchsorted(data.edges, spot_steps).tolist()
    doubts: list[list[Problem]] = [[] for _ in spots]

    @in_float64
    def one(number: int, key: Key) -> ReplayState:
        now = start(key)
        done = 0
        length = 1
        total = len(data.edges) - 1
        pauses = spots[number :: len(keys)]
        while done < total:  # in pieces, so that it can be interrupted
            began = time.perf_counter()
            end = min(done + length, total, *(x for x in pauses if x > done))
            span = np.int64(done), np.int64(end)
            now, _ = jax.block_until_ready(advance.run(*fixed, *arrays_of(now), key, *span))
            done = end
            length = next_length(length, began)
            if done in pauses and isinstance(policy, Learner) and now.events >= FIRST_STEP:
                state = on_host(now.state, ...)
                doubts[number] += spot_check(policy, state, done, key)
        result: ReplayState = jax.device_get(now._replace(state=None))
        return result

    with thread_pool(available_cores()) as threads:
        passes = list(threads.map(one, range(len(keys)), keys))
    ends: ReplayState = jax.tree.map(lambda *x: np.stack(x), *passes)
    found = flags.problems(ends.flags)
    scale = Scale.of(np.asarray(data.score))
    table = _means(ends.events, ends.sums, scale).assign(
        unhealthy=np.divide(ends.unhealthy_updates, ends.updates)
    )
    curves = [_means(points[:, 0], points[:, 1:], scale) for points in ends.curve]
    curve = pd.concat(curves).groupby(level=0).mean().dropna()
    return table, curve, [*found, *itertools.chain(*doubts)]
