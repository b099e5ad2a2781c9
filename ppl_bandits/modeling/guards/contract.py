"""Refuses a traced model that breaks the contract."""

from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from ppl_bandits.modeling.guards.statistics import links_between
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.reading.discovery import Latent, joint_over_rows
from ppl_bandits.modeling.reading.program import VALUE
from ppl_bandits.modeling.reading.signature import ContractError
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.compiling import compiled_quickly
from ppl_bandits.tracing.graph import assign
from ppl_bandits.tracing.primitives.table import rule_of
from ppl_bandits.types import Columns, HostArray, Numbers


def check_dependence(model: Model) -> None:
    """Refuse priors that read the rows, an ignored reward, and any statistic over rows."""
    graph = model.graph
    inputs = model.inputs
    outputs = model.outputs
    for name in model.shapes:
        site = outputs.sites[name]
        of_rows = inputs.row, inputs.reward, inputs.per_row
        if graph.depends((site.log_prob, outputs.constrained[name]), of_rows):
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
    links = links_between(graph, inputs.probe)
    for name, (together, _) in outputs.probe.items():
        if together in links.certain and (name != VALUE or not model.unscorable):
            raise _coupling(model, name)
        model.may_link_rows |= together in links.possible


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


def check_rows(model: Model, rows: Rows, reward: Columns, count: int) -> None:
    """Refuse a model that couples `count` of these rows, or has no density at all."""
    probe = _probe((rows, reward), count)
    _check_numbers(model, probe, _varied(probe))


def _probe(data: tuple[Rows, Columns], count: int) -> tuple[Rows, Columns]:
    """Pick rows that differ as much as the data allows."""
    leaves = [x.reshape(len(x), -1).sum(1) for x in jax.tree.leaves(data) if x.size]
    extremes = [int(pick(x)) for x in leaves for pick in (np.argmin, np.argmax)]
    spread = np.linspace(0, len(leaves[0]) - 1, count).astype(int).tolist()
    return take(data, np.resize(list(dict.fromkeys(extremes + spread)), count))


def _varied(probe: tuple[Rows, Columns]) -> tuple[Rows, Columns]:
    """Change every other row a little, in case the rows at hand are all alike."""

    def vary(x: HostArray) -> HostArray:
        changed = x.copy()
        if x.dtype.kind == "f":
            changed[::2] = np.where(x[::2] == 0, 0.01, 0.99 * x[::2])
        else:
            changed[::2] = np.abs(x[::2].astype(int) - 1)
        return changed

    varied: tuple[Rows, Columns] = jax.tree.map(vary, probe)
    return varied


def _stretched(probe: tuple[Rows, Columns]) -> tuple[Rows, Columns]:
    """Give the inputs both signs and larger sizes, which a link between rows may wait for."""

    def stretch(x: HostArray) -> HostArray:
        if x.dtype.kind != "f":
            return x
        factors = np.resize([1.0, -1.0, 100.0, -100.0], len(x)).reshape(-1, *[1] * (x.ndim - 1))
        return np.asarray(np.where(x == 0, 1, x) * factors, x.dtype)

    rows, reward = probe
    return jax.tree.map(stretch, rows), reward


def some_point(model: Model, shift: Numbers | float = 0.0) -> Array:
    """Return latents with no symmetry, about `shift` of the prior's spreads from its centre."""
    centre, spread = model.typical()
    noise = random.normal(random.key_from_seed(0), (model.dim,))
    return centre + spread.clip(max=1.0) * (shift + 0.3 * noise)


@compiled_quickly
def _both_ways(
    model: Model, rows: Rows, reward: Columns, shift: Numbers
) -> tuple[dict[str, Array], dict[str, Array], Array | None]:
    """Evaluate each site's log density, and the value, on all rows at once and one by one.

    The latents lie about `shift` of the prior's spreads from its centre.
    """
    outputs = model.outputs
    known = model.given(model.constrain(some_point(model, shift)))
    # XLA could fold a float32 constant's terms on one side only, and round them differently there.
    narrow = {v: x for v, x in model.graph.constants.items() if x.dtype == np.float32}
    known |= jax.lax.optimization_barrier(narrow)
    own = {
        name: _some_values(latent, len(rows.arm)) for name, latent in model.unknowns.per_row.items()
    }
    probed = {n: x for n, x in outputs.probe.items() if n != VALUE or not model.unscorable}
    several = {name: variable for name, (variable, _) in probed.items()}
    single = {name: variable for name, (_, variable) in probed.items()}
    together = model.graph.run(several, known | assign(model.inputs.probe, (rows, reward, own)))

    def alone(
        row: Rows, reward: Columns, own: Mapping[str, Numbers]
    ) -> tuple[dict[str, Array], Array | None]:
        given = known | assign(model.inputs.per_row, own)
        found = model.on_row(single, given, row, reward)
        return found, model.on_row(None if model.unscorable else outputs.value, known, row)

    each, values = jax.vmap(alone)(rows, reward, own)
    data = model.inputs.row, model.inputs.reward, model.inputs.per_row
    apart = {
        name: x.sum() if model.graph.depends(single[name], data) else x[0].sum()
        for name, x in each.items()
    }
    return together, apart | {name: x.ravel() for name, x in each.items() if name == VALUE}, values


def _some_values(latent: Latent, count: int) -> HostArray:
    """Return unconstrained values that differ from row to row."""
    rng = np.random.default_rng(0)
    shape = (count, *latent.free_shape)
    if latent.bounds is None:
        return 0.5 * rng.normal(size=shape)
    low, high = np.nan_to_num(latent.bounds, posinf=1, neginf=0)
    values: HostArray = low + rng.integers(0, max(high - low, 0) + 1, shape).astype(float)
    return values


def _coupling(model: Model, name: str) -> ContractError:
    """Name the likely cause from the operations that span the rows."""
    nodes = model.graph.needed(model.outputs.probe[name][0])[0]
    of_rows = model.graph.reached(model.inputs.probe)
    rules = [rule_of(node) for node in nodes if node.outputs[0] in of_rows]
    if any(rule.carries for rule in rules):
        fix = (
            "no state may pass from one to the next. Sample the series as a latent over a fixed "
            "number of days and index it, as in level[context['day']]"
        )
    elif any(rule.factorises for rule in rules):
        return joint_over_rows(name)
    else:
        fix = (
            "replace any statistic over them, such as x.mean(0) or len(x), by a constant, and pass "
            "anything that a row needs of an earlier one in its context"
        )
    return ContractError(
        f"The model couples its rows: {name if name == VALUE else repr(name)} can differ when "
        "they are evaluated together and one by one. Rows must be independent given the latents, "
        f"so {fix}."
    )


def _check_stretched(model: Model, probe: tuple[Rows, Columns]) -> None:
    """Try inputs that may be outside the model's domain, where only finite results say anything."""
    together, apart, _ = jax.device_get(_both_ways(model, *_stretched(probe), np.zeros(())))
    for name in sorted(together, key=lambda name: name == VALUE):
        finite = np.isfinite(together[name]) & np.isfinite(apart[name])
        if (finite & ~np.isclose(together[name], apart[name], 1e-3, 1e-6)).any():
            raise _coupling(model, name)


def _check_numbers(model: Model, *probes: tuple[Rows, Columns]) -> None:
    results = [jax.device_get(_both_ways(model, *probe, np.zeros(()))) for probe in probes]
    _, densities, values = results[0]
    for name in model.shapes:
        if np.isnan(densities[name]) or densities[name] == -np.inf:
            raise ContractError(
                f"The prior of {name!r} has no density at a typical value. Check that its "
                "scales and concentrations are positive, and any covariance positive definite."
            )
    for together, apart, _ in results:
        for name in sorted(together, key=lambda name: name == VALUE):
            if not np.allclose(together[name], apart[name], 1e-5, 1e-9, equal_nan=True):
                raise _coupling(model, name)
    if model.may_link_rows:
        _check_stretched(model, probes[0])
    if values is None or any(np.isfinite(values).any() for *_, values in results):
        return
    # A mean may exist on only one side of the prior's centre, as a StudentT's does.
    shifted = (_both_ways(model, *probes[0], np.array(shift))[2] for shift in (-3.0, 3.0))
    if not any(np.isfinite(np.asarray(values)).any() for values in shifted):
        model.unscorable = (
            "The model's expected reward is not finite. Rescale any input that is outside its "
            "domain, such as hilbert_gp's boundary. For a reward with no mean, such as a Cauchy, "
            "add numpyro.deterministic('value', ...) with what an arm should be scored by."
        )
