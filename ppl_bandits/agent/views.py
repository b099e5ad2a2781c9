"""What an agent can tell about itself: its posterior, its summary and its log."""

import copy
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from ppl_bandits.agent.brain import Brain, learner_of
from ppl_bandits.agent.core import Core, Request
from ppl_bandits.agent.deciding import Decided
from ppl_bandits.agent.ledger import HELD, READY, unflatten_rewards
from ppl_bandits.checking.report import ModelCheck, Names, report
from ppl_bandits.fitting.posterior import Fitted, Posterior
from ppl_bandits.inputs.columns import check_categories
from ppl_bandits.inputs.names import as_index, sorted_names
from ppl_bandits.logs.log import Log, Offers, unit_rows
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, take
from ppl_bandits.policies.learner import Learner, ModelPolicy
from ppl_bandits.rounds import Candidates, Rows

_UNREACHED = (
    "At these inputs every arm has the same value under every draw, so no data can tell them "
    "apart. A regression does that where all its inputs are 0, as at the first of two levels. "
    "Pass it intercept=True."
)
_SUBSTITUTED = "bernoulli_trial and predictor show the model something other than the rewards"
_DECISION_COLUMNS = pd.Index(["id", "arm", "propensity"])
_SUMMARY_DRAWS = 10_000
_SUMMARY_NUMBERS = 2**24  # with very many arms, fewer draws are taken


def posterior(core: Core, brain: Brain) -> Posterior:
    """Return the posterior as it stands; later updates leave it as it is."""
    learner, state = learner_of(brain, "A posterior"), brain.state.posterior
    if brain.kernels.in_place:
        state = jax.tree.map(jnp.copy, state)
    rows = learner.inference._rows(state)
    key = random.fold_in(random.key_from_seed(core.settings.seed), -1)
    fitted = Fitted(learner.model, learner.inference, state, rows, core.problems(), key, True)
    names = core.roster.names
    arms = list(names) if len(set(names)) == len(names) else None
    watched = copy.copy(core.monitor), (learner.discount, core.counters.decisions)
    return Posterior(fitted, arms, dict(core.categories), core.roster.features, *watched)


def check(core: Core) -> ModelCheck:
    """Judge the model by the rewards so far. Looking changes no later score."""
    if not isinstance(core.policy, ModelPolicy | Learner):
        raise ValueError("A check needs a policy with a model, such as pb.Thompson(model).")
    if core.brain is None:
        return report(core.monitor, None, Names(None, {}))
    learner = learner_of(core.brain, "A check")
    if learner.substitute is not None:
        return report(core.monitor, learner.model, Names(None, {}), _SUBSTITUTED)
    return posterior(core, core.brain).check()


@eqx.filter_jit
def _values(learner: Learner, state: Any, rows: Rows, key: Array, count: int) -> Array:
    def draw(key: Array) -> Array:
        return learner.inference.scorer(learner.model, state, key, None)(rows)

    size = sum(x.size for x in jax.tree.leaves(rows))
    return in_batches(draw, random.key_array(key, count), size)


def summary(core: Core, request: Request) -> pd.DataFrame:
    """Return a row for each eligible arm."""
    rows, menu = core.ledger.rows, take(request.menu, 0)
    arm = menu.arm[menu.eligible]
    pending = np.bincount(rows["arm"][rows["status"] <= HELD], minlength=len(core.counts))
    columns: dict[str, Any] = {"count": core.counts[arm], "pending": pending[arm]}
    values = np.full((1, len(arm)), np.nan)
    if isinstance(learner := request.brain.policy, Learner):
        offer = Candidates(menu.arm, take(request.context, 0), menu.features, menu.eligible)
        for message, applies in eqx.filter_jit(learner.objections)(offer).items():
            if applies:
                raise ValueError(message)
        count = int(np.clip(_SUMMARY_NUMBERS // len(menu.arm), 200, _SUMMARY_DRAWS))
        key = random.fold_in(random.key_from_seed(core.settings.seed), -2)
        drawn = _values(learner, request.brain.state.posterior, offer.rows, key, count)
        values = np.asarray(drawn)[:, menu.eligible]
        if len(arm) > 1 and (values == values[0, 0]).all():
            core.warn([_UNREACHED])
    loss = values.max(-1, keepdims=True) - values
    best = np.where(np.isnan(loss), np.nan, loss == 0)
    low, high = np.quantile(values, [0.025, 0.975], axis=0)
    columns |= {"mean": values.mean(0), "low": low, "high": high}
    columns |= {
        "prob_best": (best / best.sum(-1, keepdims=True)).mean(0),
        "expected_loss": loss.mean(0),
    }
    return pd.DataFrame(columns, as_index([core.roster.names[slot] for slot in arm], "arm"))


def decisions(core: Core, made: Decided, index: pd.Index | None) -> pd.DataFrame:
    """Return single decisions as a table."""
    numbered = isinstance(made.ids, range)
    ids = np.arange(made.ids[0], made.ids[-1] + 1) if numbered else made.ids
    columns = ids, core.roster.by_slot.take(made.arm[:, 0]), made.propensity[:, 0].copy()
    table = pd.DataFrame(dict(enumerate(columns)), index, copy=False)
    table.columns = _DECISION_COLUMNS.view()  # building text labels costs more than the rest
    return table


def log(core: Core, site: str | None) -> Log:
    """Return the closed decisions, in the order in which they were made."""
    ledger, roster = core.ledger, core.roster
    if not ledger.keep_log:
        raise ValueError("This agent keeps no log. Create it with keep_log=True.")
    arms, closed = sorted_names(set(roster.names)), np.flatnonzero(ledger.rows["status"] >= READY)
    if core.brain is None or not len(closed):
        nothing = np.zeros(0, int)
        everything = Offers.of(nothing, [np.arange(len(arms))])
        return Log(
            arms,
            {},
            unit_rows(nothing, None, None, np.zeros(0)),
            everything,
            np.zeros(0),
            None,
            False,
        )
    rows, example = ledger.rows[closed], core.brain.example
    reward = unflatten_rewards(rows["reward"], example)
    if isinstance(reward, dict) and (site or "reward") in reward:
        reward = reward[site or "reward"]
    elif isinstance(reward, dict) and site is not None:
        raise ValueError(f"The model has no reward {site!r}. Pass reward= one of {list(reward)}.")
    if any(x.ndim > 1 for x in jax.tree.leaves(reward)):
        raise ValueError("A log has one number as each reward, but this model has several.")
    number = {name: place for place, name in enumerate(arms)}
    code = np.array([number[name] for name in roster.names])
    used, pool = np.unique(rows["offer"], return_inverse=True)
    slots, features = map(list, zip(*(ledger.offers[offer] for offer in used), strict=True))
    if roster.features is not None:
        features = [take(roster.features, pool) for pool in slots]
    offers = Offers.of(
        pool, [code[pool] for pool in slots], None if features[0] is None else features
    )
    extra: dict[str, Any] = {"id": [ledger.ids[row] for row in closed]}
    if (rows["size"] > 1).any():
        extra["position"] = rows["position"]
    inputs = jax.tree.map(np.array, ledger.inputs(rows, example))
    tables = {name: x for name, x in inputs._asdict().items() if isinstance(x, dict)}
    for name, table in tables.items():
        first = {column: table[column] for column in core.columns.get(name, ()) if column in table}
        inputs = inputs._replace(**{name: first | table})
    return Log(
        arms,
        check_categories(core.categories),
        unit_rows(
            code[inputs.arm], inputs.context, inputs.features, jax.tree.map(np.array, reward)
        ),
        offers,
        None if np.isnan(rows["propensity"]).any() else np.array(rows["propensity"]),
        None if np.isnan(rows["time"]).any() else np.array(rows["time"]),
        bool(core.counters.dated),
        None,
        extra,
        not tables.keys() <= core.columns.keys(),
    )
