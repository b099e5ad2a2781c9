"""Traces everything that the engine needs of a model, for one row, into one graph."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions.transforms import biject_to

from ppl_bandits.modeling import sites
from ppl_bandits.modeling.discovery import Latent, shaped
from ppl_bandits.modeling.graph import Graph
from ppl_bandits.modeling.means import Mean, expectation
from ppl_bandits.modeling.signature import Caller, ContractError, Message
from ppl_bandits.modeling.sites import Form, Terms
from ppl_bandits.rounds import Rows


class Inputs(NamedTuple):
    """The graph's inputs. Each output needs only some of them."""

    latents: dict[str, Any]
    free: dict[str, Any]
    """The latents in unconstrained space."""
    row: Rows
    reward: Any
    unseen: Any
    """Flows into every observed site while scoring, to reveal a value that depends on one."""
    probe: tuple[Rows, Any]
    """Several rows at once, to compare with the same rows one by one."""


class Outputs(NamedTuple):
    """The graph's outputs."""

    sites: dict[str, Terms]
    value: Any
    constrained: dict[str, Any]
    log_jacobian: dict[str, Any]
    unconstrained: dict[str, Any]
    typical: dict[str, tuple[Any, Any]]
    probe_log_prob: dict[str, Any]
    probe_value: Any
    """None for a Monte Carlo mean, which draws other numbers for several rows than for one."""


class Program(NamedTuple):
    """A traced model."""

    graph: Graph
    latents: dict[str, Latent]
    forms: dict[str, Form]
    unscorable: str
    """Why the model cannot score an arm, if it cannot. It can still be fitted."""


def trace_program(
    caller: Caller, latents: dict[str, Latent], rows: Rows, reward: Any, probe_size: int
) -> Program:
    """Trace the model's passes. `rows` and `reward` give shapes and types only."""
    passes = _Passes(caller)
    inputs = Inputs(
        {name: jax.ShapeDtypeStruct(site.shape, float) for name, site in latents.items()},
        {name: jax.ShapeDtypeStruct(site.free_shape, float) for name, site in latents.items()},
        shaped(rows, 1),
        shaped(reward, 1),
        jax.ShapeDtypeStruct((), int),
        shaped((rows, reward), probe_size),
    )
    with caller.reporting(rows, reward):
        graph = Graph(passes.run, inputs)
    return Program(graph, latents, passes.forms, passes.unscorable)


class _Passes:
    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.forms: dict[str, Form] = {}
        self.unscorable = ""

    def run(self, inputs: Inputs) -> Outputs:
        records, terms = self.observe(inputs.latents, inputs.row, inputs.reward)
        self.forms = {name: sites.describe(site) for name, site in records.items()}
        _, probe = self.observe(inputs.latents, *inputs.probe)
        for name, site in probe.items():
            self.check_shape(name, terms[name].log_prob, site.log_prob, len(inputs.probe[0].arm))
        value = probe_value = None
        try:
            together = self.score(inputs, inputs.probe[0])
            value = self.score(inputs, inputs.row).value
            probe_value = None if together.drawn else together.value
        except ContractError as error:
            self.unscorable = str(error)
        return Outputs(
            terms,
            value,
            *self.constrain(inputs),
            {n: biject_to(records[n]["fn"].support).inv(x) for n, x in inputs.latents.items()},
            self.typical(inputs),
            {name: site.log_prob.sum() for name, site in probe.items()},
            probe_value,
        )

    def observe(
        self, latents: dict[str, Array], rows: Rows, reward: Any
    ) -> tuple[dict[str, Message], dict[str, Terms]]:
        given = dict(latents)

        def supply(site: Message) -> Array:
            if site["name"] in latents:
                return latents[site["name"]]
            given[site["name"]] = site["value"]
            return sites.as_observed(site)

        records = self.caller(rows, reward, supply)
        records = {name: site for name, site in records.items() if site["type"] == "sample"}
        return records, {name: sites.terms(site, given[name]) for name, site in records.items()}

    @staticmethod
    def check_shape(name: str, one: Array, many: Array, count: int) -> None:
        if many.size not in (one.size, count * one.size):
            raise ContractError(
                f"With {count} rows, the site {name!r} has {many.size} terms of shape "
                f"{many.shape}: a column met a flat array and was broadcast. Give its "
                "distribution and its reward the same shape, [rows]."
            )

    def score(self, inputs: Inputs, rows: Rows) -> Mean:
        def supply(site: Message) -> Any:
            if site["name"] in inputs.latents:
                return inputs.latents[site["name"]]
            return None if site["is_observed"] else sites.placeholder(site) + inputs.unseen

        blank = dict.fromkeys(inputs.reward) if isinstance(inputs.reward, dict) else None
        try:
            records = self.caller(rows, blank, supply)
        except Exception as error:
            raise ContractError(
                f"The model failed when scoring arms with reward={blank}. Use the reward only "
                f"in obs=, or guard it against None. {type(error).__name__}: {error}"
            ) from error
        if records.get("value", {}).get("type") == "deterministic":
            value, drawn = records["value"]["value"], False
        elif records.get("reward", {}).get("type") == "sample":
            value, drawn = expectation(records["reward"]["fn"])
        else:
            raise ContractError(
                "The model gives no way to score an arm. Name its observed site 'reward', or "
                "add numpyro.deterministic('value', ...) with each row's expected reward."
            )
        count, value = len(rows.arm), jnp.asarray(value, float)
        if value.shape not in ((count,), (), (1,)):
            raise ContractError(
                f"With {count} rows, the model's value has shape {value.shape}. Give one number "
                "for each row with numpyro.deterministic('value', ...), as in value[arm]."
            )
        return Mean(jnp.broadcast_to(value, (count,)), drawn)

    def constrain(self, inputs: Inputs) -> tuple[dict[str, Array], dict[str, Array]]:
        latents, jacobians = {}, {}

        def supply(site: Message) -> Array:
            name = site["name"]
            if name not in inputs.free:
                return sites.as_observed(site)
            transform = biject_to(site["fn"].support)
            latents[name] = jnp.asarray(transform(inputs.free[name]), float)
            jacobians[name] = jnp.sum(
                transform.log_abs_det_jacobian(inputs.free[name], latents[name])
            )
            return latents[name]

        self.caller(inputs.row, inputs.reward, supply)
        return latents, jacobians

    def typical(self, inputs: Inputs) -> dict[str, tuple[Array, Array]]:
        found = {}

        def supply(site: Message) -> Array:
            if site["name"] not in inputs.free:
                return sites.as_observed(site)
            found[site["name"]] = centre, _ = sites.typical(site)
            return jnp.asarray(biject_to(site["fn"].support)(centre), float)

        self.caller(inputs.row, inputs.reward, supply)
        return found


def pack(arrays: dict[str, Array], shapes: dict[str, tuple[int, ...]]) -> Array:
    """Join named arrays into one vector, in the order of `shapes`."""
    return jnp.concatenate([jnp.broadcast_to(arrays[n], s).ravel() for n, s in shapes.items()])


def unpack(vector: Any, shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    """Undo `pack` along the last axis."""
    arrays, start = {}, 0
    for name, shape in shapes.items():
        stop = start + math.prod(shape)
        arrays[name] = vector[..., start:stop].reshape(vector.shape[:-1] + shape)
        start = stop
    return arrays
