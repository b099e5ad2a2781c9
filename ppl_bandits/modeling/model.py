"""A reward model as pure functions of arrays."""

import contextlib
import functools
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.labels import Label, label_graph
from ppl_bandits.modeling.reading.program import (
    Inputs,
    Outputs,
    Program,
    pack,
    pack_typical,
    packed_size,
    unpack,
)
from ppl_bandits.modeling.reading.signature import Caller
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.rounds.rows import names_of, only
from ppl_bandits.tracing.graph import Known, Node, Variables, assign, carry
from ppl_bandits.tracing.primitives.rules import (
    Choice,
)
from ppl_bandits.tracing.primitives.table import rule_of
from ppl_bandits.types import Columns, Numbers

_T = TypeVar("_T")
Latents = dict[str, Array]


class Model:
    """A NumPyro function after it has been read.

    `latents` are dicts of constrained arrays, as the function samples them. `z` is the same
    point as one unconstrained vector `[dim]`. The methods are pure and can be traced.

    The library builds it, and hands it to the methods of an `Inference`.

    Attributes
    ----------
    dim
        The length of `z`.
    shapes
        Each latent's shape, in the order of sampling.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> def log_posterior(model: pb.extend.Model, z, batch):
    ...     return model.log_prior(z) + model.log_likelihood(z, batch)
    """

    caller: Caller
    """The function that it was read from."""

    def __init__(
        self, program: Program, num_arms: int | None, integrals: dict[str, str] | None = None
    ) -> None:
        self.graph = graph = program.graph
        self.inputs: Inputs = graph.inputs[0]
        self.outputs = program.outputs
        self.forms = program.forms
        self.num_arms = num_arms
        self.unknowns = program.unknowns
        self.plates = program.plates
        self.integrals = integrals or {}
        """How each latent that a row has of its own is integrated out."""
        self.shapes = {name: site.shape for name, site in self.unknowns.shared.items()}
        self.free_shapes = {name: site.free_shape for name, site in self.unknowns.shared.items()}
        self.dim = packed_size(self.free_shapes)
        self.unscorable = program.unscorable
        self.may_link_rows = False
        """Whether its graph leaves open that one row reads another."""
        self.withheld: tuple[str, ...] = ()
        """The conjugate pairs and the steps of a plan that it is to do without."""
        data = (self.inputs.row, self.inputs.reward)
        # A term that no row reaches, such as a constant `factor`, counts once, with the prior.
        self.observed = [
            name
            for name, site in self.outputs.sites.items()
            if name not in self.shapes and graph.depends(site.log_prob, data)
        ]
        self.deterministic = {
            name: variable
            for name, variable in self.outputs.deterministic.items()
            if not graph.depends(variable, (data, self.inputs.per_row))
        }
        read = graph.needed((self.outputs.sites, self.outputs.value))[1]
        self.param_shapes = {v: graph.shapes[v] for v in graph.defaults if v in read}
        """The graph's variable of each parameter array that the model reads, with its shape."""
        # The proofs hold models, so their types lie above this one. `structure` and `reduction_of`
        # return these two under those types.
        self.proved: object = None
        self.reduction: object = None
        self.on_demand: dict[str, object] = {}
        """Proofs that only `Auto` needs, and so makes. The model's copies share them."""
        self.parts: tuple[Model, ...] = ()
        """Its independent parts, which `decompose` fills in."""
        self.real = all(self.forms[name].real for name in self.shapes)
        self.proper = not any(form.improper for form in self.forms.values())

    def _description(self) -> object:
        """Return all that programs read of the model, by which other processes know them."""
        graph = self.graph
        # Their arrays are compiled in. A user's distribution has done its work in the graph.
        numbers = list(graph.arrays.values()), list(graph.defaults.values())
        params = [x.structure for x in self.unknowns.params.values()]
        facts = repr((self.forms, self.plates, self.unknowns[:2], params, self.withheld))
        # The rest follows from these. A state may hold the blocks of the proofs, so they are named.
        return graph, numbers, facts, self.unscorable, self.num_arms, self.proved, self.parts

    @functools.cached_property
    def labels(self) -> list[Label]:
        """What is proved about each variable of the graph."""
        return label_graph(self.graph, self.inputs.latents)

    def restricted(self, sites: Collection[str]) -> "Model":
        """Return the model of some sites alone, which scores no arm.

        Whatever else their densities read has to be given.
        """

        def own(by_site: dict[str, _T]) -> dict[str, _T]:
            return {name: x for name, x in by_site.items() if name in sites}

        part = object.__new__(Model)
        vars(part).update(vars(self), labels=self.labels)
        part.inputs = self.inputs._replace(free=own(self.inputs.free))
        fields: list[Any] = [own(x) if isinstance(x, dict) else None for x in self.outputs]
        part.outputs = Outputs(*fields)
        part.deterministic = {}
        part.plates = {}
        part.forms = own(self.forms)
        part.shapes = own(self.shapes)
        part.free_shapes = own(self.free_shapes)
        part.dim = packed_size(part.free_shapes)
        part.observed = [name for name in self.observed if name in sites]
        part.unscorable = "It is only a part of a model."
        part.proved = None
        part.parts = ()
        part.reduction = None
        part.on_demand = {}
        part.real = all(part.forms[name].real for name in part.shapes)
        return part

    @property
    def slate_size(self) -> int | None:
        """How many arms a row plays, if the model values whole slates."""
        slate: Any = self.inputs.row.slate
        return None if slate is None else self.graph.shapes[slate][1]

    @property
    def discrete(self) -> dict[str, tuple[float, float]]:
        """The bounds of each discrete latent. In `z`, such a latent is its own number."""
        bounds = {name: self.unknowns.shared[name].bounds for name in self.shapes}
        return {name: pair for name, pair in bounds.items() if pair is not None}

    def first_params(self) -> Array:
        """Return the parameters' starting values, as one unconstrained vector."""
        return pack(self.graph.defaults, self.param_shapes)

    def at(self, params: Array | None) -> contextlib.AbstractContextManager[None]:
        """Have the model and its parts use these parameters within a block of traced code.

        Outside any such block, the parameters keep their starting values.
        """
        if params is None:
            return contextlib.nullcontext()
        return self.graph.binding(unpack(params, self.param_shapes))

    @property
    def unplayable(self) -> str:
        """Why no policy can play the model, or "" if one can."""
        if self.proper or self.unscorable:
            return self.unscorable
        return (
            "The model has an improper prior, from which no arm can be drawn before data "
            "arrives. Replace ImproperUniform by a wide proper prior."
        )

    @property
    def has_curvature(self) -> bool:
        """Whether JAX can take the second derivatives of the density in the latents."""
        nodes = self.graph.needed([site.log_prob for site in self.outputs.sites.values()])[0]
        return all(rule_of(n).has_curvature or not self.labels[n.outputs[0]].sites for n in nodes)

    def reads(self, site: str) -> frozenset[str]:
        """Return the latents that a site's density or support depends on."""
        terms = self.outputs.sites[site]
        return self.labels[terms.log_prob].sites | self.labels[terms.supported].sites

    def constrain(self, z: Array) -> Latents:
        """Map an unconstrained vector to the latents.

        Parameters
        ----------
        z
            The latents as one unconstrained vector `[dim]`.

        Returns
        -------
        dict
            The value of each latent, by name, as the function samples it.
        """
        latents: Latents = self.graph.run(self.outputs.constrained, self._free(z))
        return latents

    def unconstrain(self, latents: Latents) -> Array:
        """Map the latents to an unconstrained vector.

        Parameters
        ----------
        latents
            The value of each latent, by name, as the function samples it.

        Returns
        -------
        jax.Array
            The vector `z`, of length `dim`.
        """
        free = self.graph.run(self.outputs.unconstrained, self.given(latents))
        return pack(free, self.free_shapes)

    def typical(self) -> tuple[Array, Array]:
        """Return a rough centre and spread of the prior over `z`, to start a search from.

        Returns
        -------
        tuple of jax.Array
            The centre and the spread, each `[dim]`.
        """
        return pack_typical(self.graph.run(self.outputs.typical, {}), self.free_shapes)

    def log_prior(self, z: Array) -> Array:
        """Return the log prior density of `z`, the Jacobian of the constraints included.

        Parameters
        ----------
        z
            The latents as one unconstrained vector `[dim]`.

        Returns
        -------
        jax.Array
            One number.
        """
        latents, jacobians = self.graph.run(
            (self.outputs.constrained, self.outputs.log_jacobian), self._free(z)
        )
        total = jnp.stack([jacobians[name] for name in self.shapes]).sum()
        return total + self.log_density([n for n in self.forms if n not in self.observed], latents)

    def log_prior_of(self, name: str, z: Array) -> Array:
        """Return one latent's term of `log_prior`."""
        jacobian: Array = self.graph.run(self.outputs.log_jacobian[name], self._free(z))
        return jacobian + self.log_density([name], self.constrain(z))

    def log_density(self, sites: Collection[str], latents: Latents) -> Array:
        """Return the summed log density of sites that read no row."""
        wanted = [self.outputs.sites[name].log_prob for name in sorted(sites)]
        densities: list[Array] = self.graph.run(wanted, self.given(latents))
        return sum((density.sum() for density in densities), jnp.zeros(()))

    def log_likelihood(self, z: Array, batch: Batch) -> Array:
        """Return the weighted sum of the rows' log likelihoods.

        Parameters
        ----------
        z
            The latents as one unconstrained vector `[dim]`.
        batch
            The rows, with their rewards and weights. Those of weight 0 add nothing.

        Returns
        -------
        jax.Array
            One number.
        """
        given = self.given(self.constrain(z))
        each = jax.vmap(self.row_log_likelihood, (None, 0, 0))(given, batch.rows, batch.reward)
        return jnp.where(batch.weight > 0, batch.weight * each, 0.0).sum()

    def value(self, latents: Latents, rows: Rows) -> Array:
        """Return each row's expected reward.

        Parameters
        ----------
        latents
            The value of each latent, by name, as the function samples it.
        rows
            The rows to value.

        Returns
        -------
        jax.Array
            One number for each row.
        """
        return jax.vmap(self.row_value, (None, 0))(self.given(latents), rows)

    def taken(self, rows: Rows) -> Rows:
        """Return the rows with just the inputs that the model takes."""
        return only(rows, names_of(self.inputs.row))

    def given(self, latents: Latents) -> dict[int, Array]:
        """Name the latents by their variables in the graph."""
        return {self.inputs.latents[name]: value for name, value in latents.items()}

    def derived(self, latents: Latents, names: Collection[str]) -> Latents:
        """Return the latents, with discrete ones as integers, and some deterministic sites."""
        found: Latents = self.graph.run(
            {n: self.deterministic[n] for n in names}, self.given(latents)
        )
        return {n: x.astype(int) if n in self.discrete else x for n, x in latents.items()} | found

    def on_row(
        self,
        wanted: Variables,
        known: Mapping[int, Numbers],
        row: Rows,
        reward: Columns | None = None,
    ) -> Any:
        """Compute graph variables for one row, which has no leading axis."""
        row, reward = jax.tree.map(lambda x: x[None], (self.taken(row), reward))
        values = dict(known)
        if reward is not None:
            reward = self.cast(reward)
        inputs = [*self.inputs.row, self.inputs.reward]
        for variables, given in zip(inputs, [*row, reward], strict=True):
            if variables is not None and given is not None:
                values |= assign(variables, given)
        return self.graph.run(wanted, values)

    def cast(self, reward: Columns) -> Columns:
        """Return a reward in the types that the model was read with."""
        typed: Columns = jax.tree.map(
            lambda v, x: x.astype(self.graph.dtypes[v]), self.inputs.reward, reward
        )
        return typed

    def row_value(self, known: Mapping[int, Numbers], row: Rows) -> Array:
        """Return one row's expected reward from any variables that determine it."""
        return self.finite_or_nan(self.on_row(self.outputs.value, known, row)[0], row)

    def finite_or_nan(self, value: Array, row: Rows) -> Array:
        """Turn a row's infinite value into NaN, which decisions report: it ranks no arms.

        A minus infinity that the model sets from the row alone stays, and rules the arm out.
        """
        excluded = (value < 0) & self._set_infinite(row)
        return jnp.where(jnp.isfinite(value) | excluded, value, jnp.nan)

    def _set_infinite(self, row: Rows) -> Array:
        """Tell whether the value is infinite whatever the latents, by a choice or in a sum."""
        labels = self.labels

        def passes(node: Node) -> bool:
            rule = rule_of(node)
            result = node.outputs[0]
            chosen = isinstance(rule, Choice) and not labels[node.inputs[0]].sites
            single = self.graph.shapes[result] in ((), (1,))
            return (chosen or rule.keeps_infinity) and single and bool(labels[result].sites)

        steps, reached = self.graph.needed(self.outputs.value, through=passes)
        fixed = self.on_row({v: v for v in reached if not labels[v].sites}, {}, row)

        def step(node: Node, infinite: Mapping[int, Array]) -> Known:
            parts = jnp.stack([infinite[v] for v in node.inputs])
            if isinstance(rule_of(node), Choice):
                parts = jax.lax.select_n(fixed[node.inputs[0]].reshape(()), *parts[1:])
            return {node.outputs[0]: parts.any()}

        infinite = {v: jnp.isinf(fixed.get(v, 0.0)).any() for v in reached}
        return carry(infinite, steps, step)[self.outputs.value]

    def row_log_likelihood(self, known: Mapping[int, Numbers], row: Rows, reward: Columns) -> Array:
        """Return one row's log likelihood from any variables that determine it."""
        wanted = [self.outputs.sites[name].log_prob for name in self.observed]
        return jnp.stack([x.sum() for x in self.on_row(wanted, known, row, reward)]).sum()

    def _free(self, z: Array) -> dict[int, Array]:
        return assign(self.inputs.free, unpack(z, self.free_shapes))


def element_names(shapes: dict[str, tuple[int, ...]]) -> list[str]:
    """Name each element of packed latents, as in "weights[2, 0]"."""
    return [f"{name}{list(at) or ''}" for name, shape in shapes.items() for at in np.ndindex(shape)]
