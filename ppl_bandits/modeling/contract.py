"""Refuses a traced model that breaks the contract."""

import functools
from typing import Any

import jax
import numpy as np

from ppl_bandits.modeling.graph import assign
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.signature import ContractError
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Rows


def check_dependence(model: Model) -> None:
    """Refuse a model whose priors read the rows, or whose likelihood ignores the reward."""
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


def check_reward_keys(model: Model) -> None:
    """Refuse a dict of rewards with a key that no observed site reads."""
    reward = model.inputs.reward
    densities = [model.outputs.sites[name].log_prob for name in model.observed]
    if isinstance(reward, dict):
        read = [key for key in reward if model.graph.depends(densities, reward[key])]
        if unused := [key for key in reward if key not in read]:
            raise ContractError(
                f"reward has {unused}, which the model never reads: it observes only {read}. "
                "Correct the spelling, observe it with obs=, or leave it out."
            )


def check_rows(model: Model, rows: Rows, reward: Any, count: int) -> None:
    """Refuse a model that couples `count` of these rows, or has no density at all."""
    probe = _probe((rows, reward), count)
    _check_numbers(model, probe, _varied(probe))


def _probe(data: tuple[Rows, Any], count: int) -> tuple[Rows, Any]:
    """Pick rows that differ as much as the data allows."""
    leaves = [x.reshape(len(x), -1).sum(1) for x in jax.tree.leaves(data) if x.size]
    extremes = [int(pick(x)) for x in leaves for pick in (np.argmin, np.argmax)]
    spread = np.linspace(0, len(leaves[0]) - 1, count).astype(int).tolist()
    return take(data, np.resize(list(dict.fromkeys(extremes + spread)), count))


def _varied(probe: tuple[Rows, Any]) -> tuple[Rows, Any]:
    """Change every other row a little, in case the rows at hand are all alike."""

    def vary(x: Any) -> Any:
        changed = x.copy()
        if x.dtype.kind == "f":
            changed[::2] = np.where(x[::2] == 0, 0.01, 0.99 * x[::2])
        else:
            changed[::2] = np.abs(x[::2].astype(int) - 1)
        return changed

    varied: tuple[Rows, Any] = jax.tree.map(vary, probe)
    return varied


@functools.partial(jax.jit, static_argnums=0)
def _both_ways(model: Model, rows: Rows, reward: Any, shift: float = 0.0) -> Any:
    """Evaluate each site's log density, and the value, on all rows at once and one by one.

    The latents lie about `shift` of the prior's spreads from its centre.
    """
    outputs, (centre, spread) = model.outputs, model.typical()
    noise = random.normal(random.key_from_seed(0), (model.dim,))
    known = model.given(model.constrain(centre + spread.clip(max=1.0) * (shift + 0.3 * noise)))
    # XLA could fold a float32 constant's terms on one side only, and round them differently there.
    narrow = {v: x for v, x in model.graph.constants.items() if x.dtype == np.float32}
    known |= jax.lax.optimization_barrier(narrow)
    scored = not model.unscorable
    wanted = (outputs.probe_log_prob, outputs.probe_value if scored else None)
    together = model.graph.run(wanted, known | assign(model.inputs.probe, (rows, reward)))
    wanted = ({n: s.log_prob for n, s in outputs.sites.items()}, outputs.value if scored else None)
    each = jax.vmap(lambda *row: model.on_row(wanted, known, *row))(rows, reward)
    sums = {n: x.sum() if n in model.observed else x[0].sum() for n, x in each[0].items()}
    return [(terms, None if v is None else v.ravel()) for terms, v in (together, (sums, each[1]))]


def _check_numbers(model: Model, *probes: tuple[Rows, Any]) -> None:
    results = [jax.device_get(_both_ways(model, *probe)) for probe in probes]
    densities, values = results[0][1]
    for name in model.shapes:
        if np.isnan(densities[name]) or densities[name] == -np.inf:
            raise ContractError(
                f"The prior of {name!r} has no density at a typical value. Check that its "
                "scales and concentrations are positive, and any covariance positive definite."
            )
    for together, apart in results:
        pairs = {name: (together[0][name], apart[0][name]) for name in densities}
        for name, (a, b) in (pairs | {"value": (together[1], apart[1])}).items():
            if a is not None and not np.allclose(a, b, rtol=1e-5, atol=1e-9, equal_nan=True):
                raise ContractError(
                    f"The model couples its rows: {name!r} differs when they are evaluated "
                    "together and one by one. Rows must be independent given the latents, so "
                    "replace any statistic over them, such as x.mean(0) or len(x), by a constant."
                )
    if values is None or any(np.isfinite(apart[1]).any() for _, apart in results):
        return
    # A mean may exist on only one side of the prior's centre, as a StudentT's does.
    if not any(np.isfinite(_both_ways(model, *probes[0], x)[1][1]).any() for x in (-3.0, 3.0)):
        model.unscorable = (
            "The model's expected reward is not finite. Rescale any input that is outside its "
            "domain, such as hilbert_gp's boundary. For a reward with no mean, such as a Cauchy, "
            "add numpyro.deterministic('value', ...) with what an arm should be scored by."
        )
