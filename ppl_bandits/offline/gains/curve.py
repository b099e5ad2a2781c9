"""Off-policy estimates of what an agent's model earns at each budget."""

import collections
import dataclasses
import math
import warnings

import jax
import numpy as np

from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.worker import Worker
from ppl_bandits.health.verdict import verdict
from ppl_bandits.inputs.arrays import as_array
from ppl_bandits.inputs.containers import DataLike
from ppl_bandits.logs.log import Log, check_log, of_single_occasions, scored_reward
from ppl_bandits.numerics.batching import take
from ppl_bandits.offline.doubts import doubts_of_log, doubts_of_value, effective_size, weights_of
from ppl_bandits.offline.estimators import Estimators
from ppl_bandits.offline.gains.allocation import Menu
from ppl_bandits.offline.gains.forecasts import FOLDS, Coded, Forecasts, coded, forecasts
from ppl_bandits.offline.judged_reward import check_predicts
from ppl_bandits.policies.budgets.policy import Budgeted
from ppl_bandits.policies.learner import ModelPolicy, takes_slates
from ppl_bandits.rounds import InferenceWarning
from ppl_bandits.system.arguments import check_seed
from ppl_bandits.system.lazy import pd
from ppl_bandits.system.progress import Progress
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.types import Floats

_STEPS = 20
_MOST_BUDGETS = 1000
_SLATES = (
    "A gain curve shares a budget out among decisions of one arm, so it cannot judge slates. Try "
    "each budget with pb.simulate, or with pb.replay on the log."
)
_COLUMNS = ["value", "low", "high", "ess", "lift", "lift_low", "lift_high", "cost", "price"]


@in_float64
def gain_curve(
    agent: Agent,
    log: Log,
    budgets: DataLike | None = None,
    seed: int = 0,
    *,
    progress: bool = True,
) -> pd.DataFrame:
    """Estimate what each budget would have earned on the logged occasions.

    At each budget, the policy spends where the model's posterior means say that it earns most, and
    does not explore. Its value is the doubly robust estimate of `evaluate`, in the units of the
    model's value.

    No row is judged by a posterior that has seen it. An agent that has learnt only other rows is
    taken as it stands. Otherwise, as for its own log or a new agent, its model is cross-fitted on
    the log in five folds.

    Parameters
    ----------
    agent
        An agent whose model has the site `"cost"`, as for `Budgeted`. It is left as it is.
    log
        A log with propensities, and a row for each decision of one arm.
    budgets
        Limits on the mean cost of a decision. By default they run in 20 steps from the cost of the
        cheapest arms to that of the best ones, and include the agent's own.
    seed
        Fixes the folds and their fits.
    progress
        Whether work longer than a few seconds shows a progress bar.

    Returns
    -------
    DataFrame
        A row for each `budget`. The columns are `value`, its 95% interval `low` and `high`, and the
        weights' effective sample size `ess`; `lift` over the cheapest arms, with `lift_low` and
        `lift_high`; the `cost` that would have been spent; and the `price`, which is what the
        model expects one more unit of budget to earn.

    Warns
    -----
    InferenceWarning
        If the log says too little about the arms that some budgets play.

    Examples
    --------
    >>> import jax.numpy as jnp, numpyro, numpyro.distributions as dist, ppl_bandits as pb
    >>> def model(arm, reward=None):
    ...     rate = numpyro.sample("rate", dist.Beta(1, 1).expand([2]))
    ...     numpyro.deterministic("cost", jnp.array([0.0, 1.0])[arm])
    ...     numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)
    >>> agent = pb.Agent(pb.Budgeted(model, per_decision=0.2), ["nothing", "gift"])
    >>> rows = {"arm": ["nothing", "gift"] * 200, "reward": [1, 1, 0, 1] * 100}
    >>> log = pb.read_log(rows, propensity=0.5)
    >>> pb.gain_curve(agent, log, [0, 0.4, 1])["value"].round(1).tolist()
    [0.5, 0.7, 1.0]
    """
    if not isinstance(agent, Agent):
        raise ValueError(f"agent must be a pb.Agent, but got {agent!r}.")
    log = _checked(log)
    given = None if budgets is None else _read_budgets(budgets)
    seed = check_seed(seed)
    data = agent._asked(lambda worker: _taken_from(worker, log))
    with Progress("gain_curve", FOLDS if data.state is None else 1, progress) as bar:
        found = forecasts(data, seed, bar.begin)
    menus = [take(found.menu, found.fold == fold) for fold in range(found.fold.max() + 1)]
    limits = _usual_budgets(menus, data) if given is None else given

    of_value = Estimators(_judged_by(log, _earned(found, data, log)), found.menu.value)
    of_cost = Estimators(_judged_by(log, found.paid), found.menu.cost)
    cheapest = of_value.value(_policy(menus, found, -math.inf)[0])
    rows = []
    doubts = collections.defaultdict[str, list[float]](list)
    for limit in limits:
        chances, price = _policy(menus, found, limit)
        estimate = of_value.value(chances)
        ess = effective_size(weights_of(estimate, of_value))
        lift = of_value.lift(estimate, cheapest).figures["dr"]
        cost = of_cost.value(chances).figures["dr"].value
        rows.append([*estimate.figures["dr"], ess, *lift, cost, price])
        for message in doubts_of_value(estimate, of_value)[:1]:
            doubts[message].append(limit)
    for message in _warnings(found, log, doubts):
        warnings.warn(message, InferenceWarning, stacklevel=3)
    return pd.DataFrame(rows, pd.Index(limits, name="budget"), _COLUMNS)


def _checked(log: Log) -> Log:
    check_log(log)
    log = of_single_occasions(log, "A gain curve")
    if log._propensity is None:
        raise ValueError(
            "A gain curve needs the log's propensities. Pass propensity= to read_log, or run the "
            "agent with propensities=True."
        )
    if log._position is not None and log._position.any():
        raise ValueError(_SLATES)
    return log


def _read_budgets(budgets: DataLike) -> Floats:
    limits = np.atleast_1d(as_array("budgets", budgets)).astype(float)
    if limits.ndim > 1 or not 0 < len(limits) <= _MOST_BUDGETS or not np.isfinite(limits).all():
        raise ValueError(
            f"budgets must list 1 to {_MOST_BUDGETS:,} finite numbers, such as [0.1, 0.2], but got "
            f"{budgets!r}."
        )
    return limits


def _taken_from(worker: Worker, log: Log) -> Coded:
    if not isinstance(worker.store.snapshot.setup.policy, ModelPolicy):
        raise ValueError(
            "A gain curve needs an agent whose model has the site 'cost', such as one with "
            "pb.Budgeted(model, per_decision=0.2)."
        )
    if takes_slates(worker.store.snapshot.setup.policy):
        raise ValueError(_SLATES)
    data = coded(worker.store, log)
    if data.snapshot.bound.checked is None:
        raise ValueError(
            "A gain curve needs a model of the rewards themselves. Leave bernoulli_trial and "
            "predictor out."
        )
    return data


def _usual_budgets(menus: list[Menu], data: Coded) -> Floats:
    least = np.mean([menu.cheapest().cost for menu in menus])
    most = max(menu.best().cost for menu in menus)
    limits = np.linspace(least, most, _STEPS + 1)
    policy = data.snapshot.setup.policy
    if isinstance(policy, Budgeted):
        others = ~np.isclose(limits, policy.per_decision, rtol=1e-9, atol=0)
        limits = np.append(limits[others], policy.per_decision)
    return np.unique(limits)


def _policy(menus: list[Menu], found: Forecasts, limit: float) -> tuple[Floats, float]:
    """Return the chances at a budget, and their price.

    Each fold gets its own share. One price for all would move it by what the others have learnt
    from this fold's rewards.
    """
    chances = np.zeros(found.menu.value.shape)
    prices = []
    for fold, menu in enumerate(menus):
        chances[found.fold == fold], price = menu.within(limit)
        prices.append(price)
    return chances, float(np.mean(prices))


def _earned(found: Forecasts, data: Coded, log: Log) -> Floats:
    """Return what each row earned, in the units of the model's value."""
    if found.earned is None:
        check_predicts(data.snapshot.bound.learner("A gain curve").model, data.played, log)
        return scored_reward(log)
    # A rate's intervals are exact only for rewards that are exactly 0 and 1.
    for part in jax.tree.leaves(data.played.reward):
        if part.ndim == 1 and np.allclose(found.earned, part, 0, 1e-6 * np.abs(part).max()):
            return np.asarray(part, float)
    return found.earned


def _judged_by(log: Log, outcome: Floats) -> Log:
    return dataclasses.replace(log, _batch=log._batch._replace(reward=outcome), _parts=None)


def _warnings(found: Forecasts, log: Log, doubts: dict[str, list[float]]) -> list[str]:
    """Return the doubts of the fits and of the log, and one for all the budgets that have any."""
    messages = [f"In the fit behind the curve: {x}" for x in verdict(found.problems).problems]
    messages += doubts_of_log(log._unanswered)
    if doubts:
        affected = sorted(limit for limits in doubts.values() for limit in limits)
        first, (limit, *_) = next(iter(doubts.items()))
        listed = ", ".join(f"{x:.3g}" for x in affected[: _STEPS + 2])
        messages.append(f"At the budget {limit:.3g}: {first} Budgets in doubt: {listed}.")
    return messages
