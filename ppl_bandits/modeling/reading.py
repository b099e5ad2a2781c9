"""Reads a user's function into a `Model`, and refuses one that breaks the contract."""

import collections
from typing import Any

import jax
import numpy as np
from jax import Array

from ppl_bandits.modeling.discovery import find_latents, find_reward
from ppl_bandits.modeling.graph import TRACING, assign, digest
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.program import trace_program
from ppl_bandits.modeling.signature import Caller, ContractError
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Rows

_REMEMBERED = 64
_models: collections.OrderedDict[Any, Model] = collections.OrderedDict()


def read_model(function: Any, rows: Rows, reward: Any, num_arms: int | None, source: str) -> Model:
    """Read `function` as it behaves on inputs like `rows`, which are NumPy arrays.

    `reward` may be None when none is known yet. `source` names where the inputs come from, for
    error messages. Functions that compute the same thing give the very same `Model`, so they
    share compiled code.
    """
    caller = Caller(function, rows, num_arms, source)
    rows = Rows(
        *(x if name in (*caller.inputs, "arm") else None for name, x in rows._asdict().items())
    )
    sizes = {num_arms, *(size for x in jax.tree.leaves((rows, reward)) for size in x.shape[1:])}
    # No other axis has this length, so a missing `[arm]` cannot broadcast by accident.
    count = next(n for n in range(13, 1000, 2) if n not in sizes)
    if reward is None:
        reward = find_reward(caller, rows, count)
    latents = find_latents(caller, rows, reward, count)
    program = trace_program(caller, latents, rows, reward, count)
    graph = program.graph
    identity = (graph, digest(graph.arrays.values()), tuple(program.forms.items()), num_arms)
    with TRACING:
        if identity not in _models:
            model = Model(program, num_arms)
            _check_dependence(model)
            _check_numbers(model, *_probe((rows, reward), count))
            _models[identity] = model
            if len(_models) > _REMEMBERED:
                _models.popitem(last=False)
        _models.move_to_end(identity)
        return _models[identity]


def _check_dependence(model: Model) -> None:
    graph, inputs, outputs = model.graph, model.inputs, model.outputs
    for name in model.shapes:
        site = outputs.sites[name]
        if graph.depends((site.log_prob, outputs.constrained[name]), (inputs.row, inputs.reward)):
            raise ContractError(
                f"The prior of {name!r} depends on the rows, so it would change as data "
                "arrives. Build it from constants and other latents only."
            )
    if not graph.depends([outputs.sites[n].log_prob for n in model.observed], inputs.reward):
        raise ContractError(
            "The model never observes its reward. Pass it to a site, as in "
            "numpyro.sample('reward', ..., obs=reward)."
        )
    if graph.depends(outputs.value, inputs.unseen):
        model.unscorable = (
            "The model's value depends on an observed site, but it must be an expected value. "
            "Compute numpyro.deterministic('value', ...) from latents and inputs alone, for "
            "example with a probability in place of the outcome."
        )


def _probe(data: tuple[Rows, Any], count: int) -> tuple[Rows, Any]:
    """Pick rows that differ as much as the data allows, and make their inputs differ further."""
    leaves = [x.reshape(len(x), -1).sum(1) for x in jax.tree.leaves(data) if x.size]
    extremes = [int(pick(x)) for x in leaves for pick in (np.argmin, np.argmax)]
    spread = np.linspace(0, len(leaves[0]) - 1, count).astype(int).tolist()
    rows, reward = take(data, np.resize(list(dict.fromkeys(extremes + spread)), count))

    def shifted(x: Any) -> Any:
        shift = np.linspace(0, 0.01, count).reshape(-1, *(1,) * (x.ndim - 1))
        return x + shift if x.dtype.kind == "f" else x

    return jax.tree.map(shifted, rows), reward


def _check_numbers(model: Model, rows: Rows, reward: Any) -> None:
    """Evaluate the model on several rows at once and one by one; the two must agree."""
    outputs = model.outputs
    value = None if model.unscorable else outputs.value
    log_probs = {name: site.log_prob for name, site in outputs.sites.items()}

    @jax.jit
    def evaluate(rows: Rows, reward: Any, key: Array) -> Any:
        centre, spread = model.typical()
        z = centre + 0.3 * spread.clip(max=1.0) * random.normal(key, (model.dim,))
        known = model.given(model.constrain(z))
        wanted = (outputs.probe_log_prob, None if value is None else outputs.probe_value)
        together = model.graph.run(wanted, known | assign(model.inputs.probe, (rows, reward)))
        each = jax.vmap(lambda *row: model.on_row((log_probs, value), known, *row))(rows, reward)
        sums = {n: x.sum() if n in model.observed else x[0].sum() for n, x in each[0].items()}
        return together, (sums, each[1])

    together, apart = jax.device_get(evaluate(rows, reward, random.key_from_seed(0)))
    pairs = {name: (together[0][name], apart[0][name]) for name in log_probs}
    for name in model.shapes:
        if np.isnan(apart[0][name]) or apart[0][name] == -np.inf:
            raise ContractError(
                f"The prior of {name!r} has no density at a typical value. Check that its "
                "scales and concentrations are positive, and any covariance positive definite."
            )
    if value is not None:
        pairs["value"] = (together[1], apart[1][:, 0])
        if not np.isfinite(apart[1]).any():
            model.unscorable = (
                "The model's expected reward is not finite, as for a Cauchy reward. Add "
                "numpyro.deterministic('value', ...) with what an arm should be scored by."
            )
    for name, (a, b) in pairs.items():
        if not np.allclose(a, b, rtol=1e-5, atol=1e-9, equal_nan=True):
            raise ContractError(
                f"The model couples its rows: {name!r} differs when they are evaluated together "
                "and one by one. Rows must be independent given the latents, so replace any "
                "statistic over them, such as x.mean(0) or len(x), by a constant."
            )
