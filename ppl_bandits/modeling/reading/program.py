"""Traces everything that the engine needs of a model, for one row, into one graph."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ppl_bandits.families.table import facts_of
from ppl_bandits.modeling.reading import sites
from ppl_bandits.modeling.reading.discovery import Latent, Unknowns, joint_over_rows, shaped
from ppl_bandits.modeling.reading.means import Mean, expectation
from ppl_bandits.modeling.reading.signature import Caller, ContractError, Message
from ppl_bandits.modeling.reading.sites import Altered, Plates, SiteArrays, SiteInfo, Slot
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.graph import Graph
from ppl_bandits.types import AnyArray, Columns

_Label = TypeVar("_Label", bound=Hashable)
Records = dict[str, Message]

VALUE = "the value"


class Inputs(NamedTuple, Generic[Slot]):
    """The graph's inputs. Each output needs only some of them."""

    latents: dict[str, Slot]
    """A discrete one comes as a float."""
    free: dict[str, Slot]
    """The latents in unconstrained space."""
    row: Rows
    reward: Any
    unseen: Slot
    """Flows into every observed site while scoring, to reveal a value that depends on one."""
    per_row: dict[str, Slot]
    """The row's own latents, unconstrained."""
    params: dict[str, list[Slot]]
    """The leaves of each parameter, unconstrained."""
    probe: tuple[Rows, Any, dict[str, Slot]]
    """Several rows at once, with their own latents, to compare with the same rows one by one."""

    @property
    def arm(self) -> Slot:
        """The row's arm. `Rows` is typed for arrays, though here it may hold variables."""
        return cast(Slot, self.row.arm)


class RowLatent(NamedTuple, Generic[Slot]):
    """The arrays of a row's own latent, or their variables in a graph."""

    terms: SiteArrays[Slot]
    log_density: Slot
    """That of its unconstrained value."""
    typical: tuple[Slot, Slot]
    mean: Slot | None
    """Only while scoring, and for a continuous one."""


class Outputs(NamedTuple, Generic[Slot]):
    """The graph's outputs."""

    sites: dict[str, SiteArrays[Slot]]
    value: Any
    """A `Slot`, which is None only for a model that is unscorable."""
    constrained: dict[str, Slot]
    log_jacobian: dict[str, Slot]
    unconstrained: dict[str, Slot]
    typical: dict[str, tuple[Slot, Slot]]
    deterministic: dict[str, Slot]
    """Those sites that do not grow with the rows."""
    params: dict[str, list[Slot]]
    probe: dict[str, tuple[Slot, Slot]]
    """Each site's log density, and under `VALUE` the value, for several rows and for one.

    A Monte Carlo mean is left out, since it draws other numbers for several rows than for one.
    """
    per_row: tuple[dict[str, RowLatent[Slot]], dict[str, RowLatent[Slot]]]
    """As met with a reward, and while scoring."""
    finer: dict[str, tuple[Slot, Slot]]
    """Each log density that takes quadrature, by the usual rule and by one with more nodes."""


class Program(NamedTuple):
    """A traced model."""

    graph: Graph
    outputs: Outputs
    unknowns: Unknowns
    forms: dict[str, SiteInfo]
    plates: dict[str, Plates]
    """Those around each deterministic site."""
    unscorable: str
    """Why the model cannot score an arm, if it cannot. It can still be fitted."""


def trace_program(
    caller: Caller, unknowns: Unknowns, rows: Rows, reward: Columns, probe_size: int
) -> Program:
    """Trace the model's passes. `rows` and `reward` give shapes and types only."""

    def floats(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, float)

    passes = _Passes(caller, unknowns)
    shared = unknowns.shared
    per_row = unknowns.per_row
    params = unknowns.params
    inputs = Inputs(
        latents={name: floats(site.shape) for name, site in shared.items()},
        free={name: floats(site.free_shape) for name, site in shared.items()},
        row=shaped(rows, 1),
        reward=shaped(reward, 1),
        unseen=jax.ShapeDtypeStruct((), int),
        per_row={name: floats(site.free_shape) for name, site in per_row.items()},
        params={name: [floats(x.shape) for x in param.first] for name, param in params.items()},
        probe=(
            shaped(rows, probe_size),
            shaped(reward, probe_size),
            {name: floats((probe_size, *site.free_shape)) for name, site in per_row.items()},
        ),
    )
    with caller.reporting(rows, reward):
        graph = Graph(passes.run, inputs)
    for name, variables in graph.inputs[0].params.items():
        graph.defaults |= zip(variables, params[name].first, strict=True)
    return Program(graph, graph.outputs, unknowns, passes.forms, passes.plates, passes.unscorable)


class _Passes:
    def __init__(self, caller: Caller, unknowns: Unknowns) -> None:
        self.caller = caller
        self.unknowns = unknowns
        self.forms: dict[str, SiteInfo] = {}
        self.plates: dict[str, Plates] = {}
        self.unscorable = ""

    def run(self, inputs: Inputs[Array]) -> Outputs[Array]:
        rows, reward, own = inputs.probe
        records, terms = self.observe(inputs, inputs.row, inputs.reward, inputs.per_row)
        self.forms = {name: sites.describe(records[name]) for name in terms}
        probe_records, probe = self.observe(inputs, rows, reward, own)
        for name in probe:
            self.check_shape(name, records[name], probe_records[name], len(rows.arm))
        probed = {name: (site.log_prob.sum(), terms[name].log_prob) for name, site in probe.items()}
        value = None
        scored = {}
        try:
            _, together = self.score(inputs, rows, own)
            scoring, (value, _) = self.score(inputs, inputs.row, inputs.per_row)
            scored = self.row_latents(inputs, scoring, scoring=True)
            if not together.drawn:
                probed[VALUE] = together.value, value
        except ContractError as error:
            value = None
            self.unscorable = str(error)
        deterministic = {
            name: jnp.asarray(site["value"])
            for name, site in records.items()
            if site["type"] == "deterministic"
            and isinstance(site["value"], sites.NUMERIC)
            and jnp.shape(site["value"]) == jnp.shape(probe_records[name]["value"])
        }
        self.plates = {name: sites.plates_of(records[name]) for name in deterministic}
        constrained, log_jacobian = self.constrain(inputs)
        return Outputs(
            sites={name: site for name, site in terms.items() if name not in inputs.per_row},
            value=value,
            constrained=constrained,
            log_jacobian=log_jacobian,
            unconstrained={
                n: sites.transform(records[n]).inv(x) for n, x in inputs.latents.items()
            },
            typical=self.typical(inputs),
            deterministic=deterministic,
            params={name: jax.tree.leaves(records[name]["value"]) for name in inputs.params},
            probe=probed,
            per_row=(self.row_latents(inputs, records, scoring=False), scored),
            finer={},
        )

    def call(
        self,
        inputs: Inputs[Array],
        rows: Rows,
        reward: object,
        own: dict[str, Array],
        shared: Callable[[Message], Array],
        other: Callable[[Message], Array] = sites.as_observed,
    ) -> Records:
        """Run the model. `shared` gives the value of a shared latent, and `other` of a reward."""

        def supply(site: Message) -> Array:
            name = site["name"]
            if name in own:
                free = _side_by_side(own[name], self.unknowns.per_row[name])
                return sites.typed(site, sites.transform(site)(free))
            return sites.typed(site, shared(site)) if name in inputs.latents else other(site)

        params = self.unknowns.param_trees(inputs.params)
        return self.caller(rows, reward, supply, params=params)

    def observe(
        self, inputs: Inputs[Array], rows: Rows, reward: object, own: dict[str, Array]
    ) -> tuple[Records, dict[str, SiteArrays[Array]]]:
        given: dict[str, ArrayLike] = {}

        def observed(site: Message) -> Array:
            given[site["name"]] = site["value"]
            return sites.as_observed(site)

        records = self.call(inputs, rows, reward, own, _by_name(inputs.latents), observed)
        latents = self.unknowns.shared | self.unknowns.per_row
        switched = any(latent.bounds is not None for latent in latents.values())
        return records, {
            name: sites.terms(site, given[name] if name in given else site["value"], switched)
            for name, site in records.items()
            if site["type"] == "sample"
        }

    @staticmethod
    def row_latents(
        inputs: Inputs[Array], records: Records, scoring: bool
    ) -> dict[str, RowLatent[Array]]:
        found = {}
        for name in (name for name in records if name in inputs.per_row):
            if records[name]["scale"] is not None:
                raise ContractError(
                    f"The latent {name!r} of each row is under handlers.scale, so it has no "
                    "distribution to integrate over. Drop the scale, and pass weight= instead."
                )
            # A mask says that the latent plays no part, so its prior has to integrate to 1.
            site: Message = records[name] | {"fn": sites.unmasked(records[name]["fn"])}
            terms = sites.terms(site, site["value"])
            jacobian = sites.transform(site).log_abs_det_jacobian(inputs.per_row[name], terms.value)
            averaged = scoring and not site["fn"].support.is_discrete
            mean = expectation(site["fn"]).value if averaged else None
            density = terms.log_prob.sum() + jnp.sum(jacobian)
            found[name] = RowLatent(terms, density, sites.typical(site), mean)
        return found

    @staticmethod
    def check_shape(name: str, one: Message, many: Message, count: int) -> None:
        events = [sites.unwrapped(site["fn"]).event_shape for site in (one, many)]
        correlated = facts_of(type(sites.unwrapped(one["fn"]))).correlated
        if correlated and math.prod(events[0]) != math.prod(events[1]):
            raise joint_over_rows(name)
        few, more = (sites.terms_shape(site) for site in (one, many))
        if math.prod(more) not in (math.prod(few), count * math.prod(few)):
            raise ContractError(
                f"With {count} rows, the site {name!r} has {math.prod(more)} terms of shape "
                f"{more}: a column met a flat array and was broadcast. Give its "
                "distribution and its reward the same shape, [rows]. If context or features "
                "is [rows, 1], pass it flat."
            )

    def score(
        self, inputs: Inputs[Array], rows: Rows, own: dict[str, Array]
    ) -> tuple[Records, Mean]:
        records = self.without_reward(inputs, rows, own)
        count = len(rows.arm)
        reward = records.get("reward_observed", records.get("reward", {}))  # as obs_mask names it
        if records.get("value", {}).get("type") == "deterministic":
            value = records["value"]["value"]
            drawn = False
        elif reward.get("type") == "sample" and sites.describe(reward).altered != Altered.FACTOR:
            value, drawn = expectation(reward["fn"])
        else:
            raise ContractError(
                "The model gives no way to score an arm. Name its observed site 'reward', or "
                "add numpyro.deterministic('value', ...) with each row's expected reward."
            )
        value = jnp.asarray(value, float)
        if value.shape not in ((count,), (), (1,)):
            raise ContractError(
                f"With {count} rows, the model's value has shape {value.shape}. Give one number "
                "for each row with numpyro.deterministic('value', ...), as in value[arm]."
            )
        return records, Mean(jnp.broadcast_to(value, (count,)), drawn)

    def without_reward(self, inputs: Inputs[Array], rows: Rows, own: dict[str, Array]) -> Records:
        """Run the model with None for each reward, or failing that with marked stand-ins."""

        def other(site: Message) -> Array:
            if site["is_observed"]:
                return sites.as_observed(site)
            return sites.placeholder(site) + inputs.unseen

        def marked(like: Array) -> Array:
            return jnp.full((len(rows.arm), *like.shape[1:]), inputs.unseen).astype(like.dtype)

        run = functools.partial(self.call, inputs, rows, own=own, other=other)
        blank = dict.fromkeys(inputs.reward) if isinstance(inputs.reward, dict) else None
        try:
            return run(blank, shared=_by_name(inputs.latents))
        except Exception:
            return run(jax.tree.map(marked, inputs.reward), shared=_by_name(inputs.latents))

    def constrain(self, inputs: Inputs[Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        latents = {}
        jacobians = {}

        def constrained(site: Message) -> Array:
            name = site["name"]
            transform = sites.transform(site)
            free = inputs.free[name]
            bounds = self.unknowns.shared[name].bounds
            value = transform(free) if bounds is None else jnp.rint(free).clip(*bounds)
            latents[name] = jnp.asarray(value, float)
            jacobians[name] = jnp.sum(transform.log_abs_det_jacobian(free, latents[name]))
            return latents[name]

        self.call(inputs, inputs.row, inputs.reward, inputs.per_row, constrained)
        return latents, jacobians

    def typical(self, inputs: Inputs[Array]) -> dict[str, tuple[Array, Array]]:
        found = {}

        def centre(site: Message) -> Array:
            free, spread = sites.typical(site)
            found[site["name"]] = (free, spread)
            return jnp.asarray(sites.transform(site)(free), float)

        self.call(inputs, inputs.row, inputs.reward, inputs.per_row, centre)
        return found


def _by_name(latents: dict[str, Array]) -> Callable[[Message], Array]:
    return lambda site: latents[site["name"]]


def _side_by_side(free: Array, latent: Latent) -> Array:
    """Lay the latents of several rows, stacked on a first axis, along the site's axis of rows."""
    if free.shape == latent.free_shape:
        return free
    return jnp.moveaxis(free.squeeze(latent.row_axis + 1), 0, latent.row_axis)


def packed_size(shapes: Mapping[_Label, tuple[int, ...]]) -> int:
    """Return the length of the vector that holds arrays of these shapes."""
    return sum(map(math.prod, shapes.values()))


def pack(arrays: Mapping[_Label, ArrayLike], shapes: Mapping[_Label, tuple[int, ...]]) -> Array:
    """Join named arrays into one vector, in the order of `shapes`."""
    return jnp.concatenate([jnp.broadcast_to(arrays[n], s).ravel() for n, s in shapes.items()])


def pack_typical(
    typical: Mapping[str, tuple[Array, Array]], shapes: Mapping[str, tuple[int, ...]]
) -> tuple[Array, Array]:
    """Join each latent's centre and spread into one vector of centres and one of spreads."""
    centres = {name: centre for name, (centre, _) in typical.items()}
    spreads = {name: spread for name, (_, spread) in typical.items()}
    return pack(centres, shapes), pack(spreads, shapes)


def unpack(vector: AnyArray, shapes: Mapping[_Label, tuple[int, ...]]) -> dict[_Label, AnyArray]:
    """Undo `pack` along the last axis."""
    arrays = {}
    start = 0
    for name, shape in shapes.items():
        stop = start + math.prod(shape)
        arrays[name] = vector[..., start:stop].reshape(vector.shape[:-1] + shape)
        start = stop
    return arrays
