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
from ppl_bandits.inputs import spans
from ppl_bandits.inputs.levels import level_counts
from ppl_bandits.logs.log import Log, as_numbered, check_log, of_single_occasions, scored_reward
from ppl_bandits.modeling.guards.missing import check_offers, gaps_in, rows_by_pool
from ppl_bandits.modeling.reading.signature import parameters
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import on_host, take
from ppl_bandits.offline import replay_loop
from ppl_bandits.offline.doubts import doubts_of_log
from ppl_bandits.offline.intervals import Moments, Scale, Unanswered, lower_limit, upper_limit
from ppl_bandits.offline.per_arm import check_features
from ppl_bandits.offline.randomisation import keep_chances
from ppl_bandits.offline.replay_loop import ReplayData, ReplayState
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
from ppl_bandits.types import Columns, HostArray, Key, Numbers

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

    Parameters
    ----------
    policy
        A policy, or several by name.
    log
        As from `read_log` or `Agent.log`, with a row for each occasion.
    update_every
        Logged rows between updates, or a span of the log's time such as "10min". Times that are
        plain numbers count as seconds, and are refused if they are plainly in another unit.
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
    data = _replay_data(log, update_every)
    matches = int(np.ceil(data.longest / log._offers.sizes.mean()))
    prepared = {name: _prepare(one, log, data, matches) for name, one in named.items()}
    tables = {}
    curves = {}
    problems = {}
    unchecked = {}
    unanswered = Unanswered.of(log._unanswered, np.asarray(data.score))
    for name, (one, task, own) in prepared.items():
        steps, unchecked[name] = plan_spots(one, task, len(log))
        table, curve, found = _play(one, task, own, keys, steps)
        tables[name] = _widened(table, unanswered)
        curves[name] = _widened(curve, unanswered)
        found += [Problem(x, code="replay.unanswered") for x in doubts_of_log(log._unanswered)]
        if (events := tables[name]["events"].mean()) < _FEW_EVENTS:
            message = (
                f"Only {events:.0f} of the {len(log):,} rows matched, which is too few to judge "
                "by. Use a longer log, or one with a higher floor."
            )
            found.append(Problem(message, code="replay.few_events", figures=(("events", events),)))
        problems[name] = verdict(found).problems
        warn(found, f"{{}} Affected: {name!r}.", stacklevel=3)
    baseline = np.average(data.score, weights=data.keep / log._offers.sizes[_order(log)])
    by_run = pd.concat(tables, names=["policy", "run"])
    curve = pd.concat(curves, names=["policy", "point"])
    return Replay(by_run, problems, unchecked, float(baseline), curve)


def _order(log: Log) -> HostArray:
    return np.arange(len(log)) if log._time is None else np.argsort(log._time, kind="stable")


def _replay_data(log: Log, update_every: Span) -> ReplayData:
    order = _order(log)
    offers = log._offers
    if spans.is_plain(update_every):
        inner = np.arange(0, len(log), check_integer("update_every", update_every))
    elif log._time is None:
        raise ValueError(
            f"To update every {update_every!r}, the log needs times. Pass time= to read_log."
        )
    else:
        length = spans.span("update_every", update_every)
        plain = not (log._dated or log._in_spans)
        if plain:
            spans.check_are_seconds(log._time.tolist(), f"update_every={update_every!r}")
        stretch = (log._time[order] - log._time.min()) // length
        inner = np.unique(stretch, return_index=True)[1]
        if len(inner) == 1 and plain:
            raise ValueError(
                f"The log's times are plain numbers, which count as seconds, and span less than "
                f"{update_every!r}. If they count days or hours, save them as dates."
            )
    edges = np.concatenate([[0], inner, [len(log)]])
    longest = int(np.diff(edges).max())
    keep = keep_chances(log, order)[order]
    pool = offers.pool[order]
    sizes = offers.sizes[order]
    chance = keep * (1 / sizes if log._propensity is None else log._propensity[order])
    expected = longest * chance.mean()
    ample = int(expected + 6 * np.sqrt(expected) + 5)
    at_once = min(longest, padded_size(ample, least=1, growth=2))
    pools = offers.arm, offers.features, offers.eligible
    return ReplayData(
        rows=take(log._batch, order),
        score=scored_reward(log)[order],
        pool=pool,
        pools=pools,
        keep=keep,
        edges=edges,
        longest=longest,
        at_once=at_once,
    )


def _prepare(
    policy: Policy, log: Log, data: ReplayData, matches: int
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
        reward = data.rows.reward if logged is log._batch.reward else take(logged, _order(log))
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
    with np.errstate(all="ignore"):
        sample = Moments.of_powers(np.asarray(events), np.asarray(sums))
        error = np.sqrt(sample.squares / events / (events - 1))
        low = lower_limit(sample, scale.least, scale.is_rate)
        high = upper_limit(sample, scale.most, scale.is_rate)
    if scale.is_rate:
        low = low.clip(0, 1)
        high = high.clip(0, 1)
    columns = {"events": events, "reward": sample.mean, "error": error, "low": low, "high": high}
    return pd.DataFrame(columns)


def _widened(means: pd.DataFrame, unanswered: Unanswered) -> pd.DataFrame:
    low, high = unanswered.widened(means["low"].to_numpy(), means["high"].to_numpy())
    return means.assign(low=low, high=high)


def _play(
    policy: Policy, task: Task, data: ReplayData, keys: list[Key], spot_steps: list[int]
) -> tuple[pd.DataFrame, pd.DataFrame, list[Problem]]:
    with TRACING:
        starting = program(replay_loop.start, policy, task, keys[0])
    start = functools.partial(starting, policy, task)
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
