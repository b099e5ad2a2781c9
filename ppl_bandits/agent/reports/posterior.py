"""What an agent can tell about itself: its posterior, its check and its log."""

import copy
import dataclasses
import functools

import jax
import numpy as np

from ppl_bandits.agent.state.packed_rows import Layout, as_words
from ppl_bandits.agent.state.preparing import default_reward, model_of_real_arms
from ppl_bandits.agent.state.records import Offered, Record, batch_of, by_step, owners, times_of
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.worker import Worker
from ppl_bandits.checking.report import ModelCheck, Names, report
from ppl_bandits.fitting.posterior import Posterior
from ppl_bandits.health.fitted import Fitted
from ppl_bandits.inference.narrowed import Narrowed
from ppl_bandits.inputs.columns import check_categories
from ppl_bandits.inputs.names import sorted_names
from ppl_bandits.logs.log import Log, Offers, unit_rows
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.learner import Learner, ModelPolicy
from ppl_bandits.rounds import Problem, Rows
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Columns, Integers

_TRANSFORMED = "bernoulli_trial and predictor show the model something other than the rewards"


def posterior(worker: Worker, snapshot: Snapshot, problems: list[Problem]) -> Posterior:
    """Return the posterior, with any spare places for arms; later updates leave it as it is."""
    learner = snapshot.bound.learner("A posterior")
    state = snapshot.serving.posterior
    rows = learner.inference._rows(state)
    setup = snapshot.setup
    key = random.fold_in(random.key_from_seed(worker.settings.seed), -1)
    fitted = Fitted(learner.model, learner.inference, state, rows, problems, key, True)
    names = setup.arms.names
    arms = list(names) if len(set(names)) == len(names) else None
    monitor = copy.copy(snapshot.totalled().totals.monitor)
    discounting = snapshot.discount, worker.store.counters.decisions
    return Posterior(
        fitted, arms, dict(setup.categories), setup.arms.features, monitor, discounting
    )


def of_real_arms(whole: Posterior, snapshot: Snapshot) -> Posterior:
    """Return a snapshot's posterior without the spare places."""
    fitted = whole._fitted
    if fitted.model.num_arms in (None, len(snapshot.setup.arms.names)):
        return whole
    method = Narrowed(fitted.inference, fitted.model)
    narrow = copy.copy(whole)
    narrow._fitted = dataclasses.replace(
        fitted, model=model_of_real_arms(snapshot), inference=method
    )
    return narrow


def check(worker: Worker) -> ModelCheck:
    """Judge the model by the rewards so far. Looking changes no later score."""
    snapshot = worker.store.snapshot
    if not isinstance(snapshot.setup.policy, ModelPolicy | Learner):
        raise ValueError("A check needs a policy with a model, such as pb.Thompson(model).")
    if snapshot.program is None:
        return report(snapshot.totals.monitor, None, Names(None, {}))
    learner = snapshot.program.learner("A check")
    if learner.transform is not None:
        return report(snapshot.totals.monitor, learner.model, Names(None, {}), _TRANSFORMED)
    return posterior(worker, snapshot, []).check()


def decisions(
    snapshot: Snapshot, records: list[Record], numbered: bool, index: pd.Index | None
) -> pd.DataFrame:
    """Return single decisions as a table. `numbered` ones have ids that count up by one."""
    words = snapshot.bound.layout.words(b"".join([record[4] for record in records]))
    ids = np.arange(len(records)) + int(records[0].id) if numbered else [r.id for r in records]
    arms = snapshot.setup.arms.by_slot.take(words[:, 0].view(np.int64))
    table = pd.DataFrame({0: ids, 1: arms, 2: words[:, 1].view(float).copy()}, index, copy=False)
    table.columns = _decision_columns().view()  # building text labels costs more than the rest
    return table


def _offered_features(offered: Offered, kinds: str, layout: Layout) -> Columns:
    words = as_words(offered.features).reshape(-1, layout.features.width)
    features: Columns = layout.features.unpack(words, kinds[-len(layout.features.kinds) :])
    return features


def _offers(snapshot: Snapshot, records: list[Record], code: Integers) -> Offers:
    """Return what was on offer to each row, with arms by their `code` in the log."""
    pools: dict[tuple[Offered, str], int] = {}
    pool = []
    for record in records:
        assert record.offered is not None
        pool.append(pools.setdefault((record.offered, record.kinds), len(pools)))
    slots = [np.frombuffer(offered.arms, np.int64) for offered, _ in pools]
    fixed = snapshot.setup.arms.features
    layout = snapshot.bound.layout
    features = None
    if fixed is not None:
        features = [take(fixed, own) for own in slots]
    elif layout.features.width:
        features = [_offered_features(offered, kinds, layout) for offered, kinds in pools]
    return Offers.of(np.array(pool)[owners(records)], [code[own] for own in slots], features)


def log(worker: Worker, site: str | None) -> Log:
    """Return the closed decisions, in the order in which they were made."""
    if not worker.settings.keep_log:
        raise ValueError("This agent keeps no log. Create it with keep_log=True.")
    snapshot, contents = worker.store.contents()
    setup = snapshot.setup
    records = sorted(contents.closed(), key=by_step)
    arms = sorted_names(set(setup.arms.names))
    if not records:
        nothing = np.zeros(0, int)
        rows = unit_rows(nothing, None, None, np.zeros(0))
        return Log(
            arms, {}, rows, Offers.of(nothing, [np.arange(len(arms))]), np.zeros(0), None, False
        )
    layout = snapshot.bound.layout
    owner = owners(records)
    packed = batch_of(records, layout, default_reward(snapshot.bound, worker.settings))
    inputs, reward, _ = layout.unpacked(as_words(*packed))[0]
    if isinstance(reward, dict) and (site or "reward") in reward:
        reward = reward[site or "reward"]
    elif isinstance(reward, dict) and site is not None:
        raise ValueError(f"The model has no reward {site!r}. Pass reward= one of {list(reward)}.")
    if any(x.ndim > 1 for x in jax.tree.leaves(reward)):
        raise ValueError("A log has one number as each reward, but this model has several.")
    number = {name: place for place, name in enumerate(arms)}
    code = np.array([number[name] for name in setup.arms.names])
    extra: dict[str, object] = {"id": [records[place].id for place in owner.tolist()]}
    if len(owner) > len(records):
        extra["position"] = np.arange(len(owner)) - owner.searchsorted(owner)
    tables = {name: x for name, x in inputs._asdict().items() if isinstance(x, dict)}
    for name, table in tables.items():
        first = {column: table[column] for column in setup.columns.get(name, ()) if column in table}
        tables[name] = first | table
    inputs = Rows(
        inputs.arm, tables.get("context", inputs.context), tables.get("features", inputs.features)
    )
    propensity = layout.words(packed.rows)[:, 1].view(float).copy()
    time = times_of(records)
    return Log(
        arms,
        check_categories(setup.categories),
        unit_rows(code[inputs.arm], inputs.context, inputs.features, reward),
        _offers(snapshot, records, code),
        None if np.isnan(propensity).any() else propensity,
        None if np.isnan(time).any() else time,
        bool(worker.store.clock.dated),
        None,
        extra,
        not tables.keys() <= setup.columns.keys(),
    )


@functools.cache
def _decision_columns() -> pd.Index:
    return pd.Index(["id", "arm", "propensity"])
