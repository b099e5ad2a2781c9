"""Runs a model in terms of its effects, so that a row's work is only that of its own blocks."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag, solve_triangular

from ppl_bandits.modeling.alternation.proof import Alternation, Group
from ppl_bandits.modeling.alternation.routes import positions, shared_root
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.reading.program import pack, unpack
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.tracing.graph import Known
from ppl_bandits.tracing.primitives.rules import Choice
from ppl_bandits.tracing.primitives.table import rule_of


class Placement(NamedTuple):
    """The prior of a group's effects: a block is `loc + scale * (mixing @ z)`, for normals z."""

    loc: Array
    scale: Array
    mixing: Array | None = None
    """A lower triangle that all the blocks share, or None for independent effects."""

    def at(self, z: Array) -> Array:
        """Return the effects."""
        return self.loc + self.scale * (z if self.mixing is None else z @ self.mixing.T)

    def standardised(self, effects: Array) -> Array:
        """Undo `at`. An effect that the model multiplies by 0 says nothing of its z."""
        fixed = self.scale == 0
        z = jnp.where(fixed, 0.0, (effects - self.loc) / jnp.where(fixed, 1.0, self.scale))
        if self.mixing is None:
            return z
        return z @ solve_triangular(self.mixing, jnp.eye(len(self.mixing)), lower=True).T

    def log_density(self, effects: Array) -> Array:
        """Return each block's log density, up to a constant."""
        spread = jnp.where(self.scale == 0, 1.0, jnp.abs(self.scale))
        if self.mixing is not None:
            spread *= jnp.diagonal(self.mixing)
        return -(self.standardised(effects) ** 2 / 2 + jnp.log(spread)).sum(-1)

    def pulled(self, columns: Array) -> Array:
        """Turn columns `[..., size, n]` of derivatives in the effects into those in z."""
        scaled = self.scale[..., None] * columns
        return scaled if self.mixing is None else self.mixing.T @ scaled

    def pushed(self, columns: Array) -> Array:
        """Turn columns `[..., size, n]` of changes in z into those in the effects."""
        return self.scale[..., None] * (columns if self.mixing is None else self.mixing @ columns)


class Effects:
    """A model under its alternation. `free` is the unconstrained vector of the hypers."""

    def __init__(self, model: Model, proved: Alternation) -> None:
        self.model = model
        self.proved = proved
        self.groups = proved.groups
        grouped = {site for group in proved.groups for site in group.sites}
        self._top = model.restricted(model.forms.keys() - grouped - set(model.observed))
        self.num_hypers = self._top.dim
        graph = model.graph
        self._predictors = {v: graph.shapes[v] for v in proved.predictors}
        self._reads = [{v: graph.shapes[v] for v in group.reads} for group in proved.groups]
        self.num_predictors = sum(map(graph.size, proved.predictors))

    def coordinates(self, hypers: Collection[str]) -> list[int]:
        """Return the places of some hypers in `free`."""
        numbered = unpack(np.arange(self.num_hypers), self._top.free_shapes)
        return [int(i) for name, own in numbered.items() if name in hypers for i in own.ravel()]

    def typical(self) -> tuple[Array, Array]:
        """Return a rough centre and spread of the prior over `free`."""
        return self._top.typical() if self.num_hypers else (jnp.zeros(0), jnp.zeros(0))

    def log_prior(self, free: Array) -> Array:
        """Return the log prior density of the hypers."""
        return self._top.log_prior(free)

    def hypers(self, free: Array) -> Known:
        """Return the hypers, by their variables in the graph."""
        return self.model.given(self._top.constrain(free))

    def _priors(self, sites: Sequence[str], hypers: Known) -> tuple[Latents, Latents]:
        """Return the `loc` and the `scale` of each latent. A multivariate one has a scale of 1."""
        model = self.model
        loc = {}
        scale = {}
        for site in sites:
            params = model.outputs.sites[site].params
            found = model.graph.run({n: params[n] for n in ("loc", "scale") if n in params}, hypers)
            loc[site] = jnp.broadcast_to(found["loc"], model.shapes[site])
            scale[site] = jnp.broadcast_to(found.get("scale", 1.0), model.shapes[site])
        return loc, scale

    def _mixing(self, group: Group, hypers: Known) -> Array | None:
        """Return the roots of a block's multivariate priors, along one diagonal."""
        graph = self.model.graph
        roots = [shared_root(self.model, site) for site in group.sites]
        if all(root is None for root in roots):
            return None
        parts = []
        for route, root in zip(group.routes, roots, strict=True):
            size = sum(map(graph.size, route.reads))
            parts.append(
                jnp.eye(size) if root is None else graph.run(root, hypers).reshape(size, -1)
            )
        found: Array = block_diag(*parts)
        return found

    def placement(self, number: int, hypers: Known) -> Placement:
        """Return the prior of a group's effects `[count, size]`."""
        model = self.model
        group = self.groups[number]
        reads = self._reads[number]

        def effects(latents: Latents) -> Array:
            def of_block(key: Known) -> Array:
                known = hypers | model.given(latents) | key
                return pack(model.graph.run({v: v for v in reads}, known), reads)

            return group.keys.each(model, of_block, jnp.arange(group.count))

        loc, scale = self._priors(group.sites, hypers)
        # Each effect is affine in one element, so one derivative carries all the scales over.
        centre, spread = jax.jvp(effects, (loc,), (scale,))
        return Placement(centre, spread, self._mixing(group, hypers))

    def latents(self, standardised: Sequence[Array], free: Array) -> Latents:
        """Return the model's latents, given each group's z."""
        model = self.model
        found = self._top.constrain(free)
        hypers = model.given(found)
        for group, z in zip(self.groups, standardised, strict=True):
            loc, scale = self._priors(group.sites, hypers)
            mixing = self._mixing(group, hypers)
            mixed = z if mixing is None else z @ mixing.T
            start = 0
            for route in group.routes:
                places = positions(model, route)
                own = mixed[:, start : start + places.shape[1]]
                start += places.shape[1]
                # The order is inverted once for all the draws, which then only have to gather.
                order = jnp.zeros(places.size, int).at[places.ravel()].set(jnp.arange(places.size))
                laid_out = own.ravel()[order].reshape(model.shapes[route.site])
                found[route.site] = loc[route.site] + scale[route.site] * laid_out
        return {name: found[name] for name in model.shapes}

    def blocks_of(self, row: Rows) -> list[Array]:
        """Return the block that a row reads of each group."""
        found = []
        for group in self.groups:
            number = jnp.zeros((), int)
            digits = self.model.on_row(group.keys.variables, {}, row)
            for digit, size in zip(digits, group.keys.sizes, strict=True):
                number = number * size + digit.reshape(()).clip(0, size - 1)  # as a lookup clamps
            found.append(number)
        return found

    def follows_candidate(self, number: int) -> bool:
        """Tell whether the block of a group can differ between the candidates of a decision."""
        keys = self.groups[number].keys.variables
        return self.model.graph.depends(keys, self.model.inputs.row._replace(context=None))

    def is_by_arm(self, number: int) -> bool:
        """Tell whether a group has one block for each arm, which the arm itself picks."""
        model = self.model
        group = self.groups[number]
        nodes, reached = model.graph.needed(group.keys.variables)
        inputs = reached.intersection(jax.tree.leaves(model.inputs.row))
        # JAX only counts a negative index from the end, and reshapes it.
        plain = all(
            isinstance(rule, Choice) or rule.reshapes or rule.is_less or node.name == "add"
            for node, rule in zip(nodes, map(rule_of, nodes), strict=True)
        )
        return plain and inputs == {model.inputs.arm} and group.count == model.num_arms

    def given(self, blocks: Sequence[Array], hypers: Known) -> Known:
        """Name one block of each group, and the hypers, by their variables in the graph."""
        known = dict(hypers)
        for reads, block in zip(self._reads, blocks, strict=True):
            known |= unpack(block, reads)
        return known

    @functools.cached_property
    def give_value(self) -> bool:
        """Whether a row's value reads nothing of the groups but its blocks."""
        model = self.model
        if model.unscorable:
            return False
        reached = model.graph.needed(model.outputs.value, [v for x in self._reads for v in x])[1]
        reached -= {v for reads in self._reads for v in reads}
        return not any(model.inputs.latents[s] in reached for x in self.groups for s in x.sites)

    @functools.cached_property
    def value_follows_predictor(self) -> bool:
        """Whether a row has one predictor, through which alone its value reads the groups."""
        model = self.model
        if model.unscorable or self.num_predictors > 1:
            return False
        (predictor,) = self.proved.predictors
        reached = model.graph.needed(model.outputs.value, [predictor])[1] - {predictor}
        read = any(model.inputs.latents[s] in reached for x in self.groups for s in x.sites)
        return not (read or model.graph.depends(predictor, model.inputs.reward))

    def value_at(self, predictor: Array, hypers: Known, row: Rows) -> Array:
        """Return a row's value, where that follows its predictor."""
        known: Known = hypers | unpack(jnp.reshape(predictor, 1), self._predictors)
        return self.model.row_value(known, row)

    @functools.cached_property
    def predictors_read_hypers(self) -> bool:
        """Whether the predictors depend on any hyper once the effects are given."""
        model = self.model
        reached = model.graph.needed(self.proved.predictors, [v for x in self._reads for v in x])[1]
        return any(model.inputs.latents[name] in reached for name in self.proved.hypers)

    def predictors(self, blocks: Sequence[Array], hypers: Known, row: Batch) -> Array:
        """Return a row's predictors, as one vector."""
        wanted = {v: v for v in self._predictors}
        found = self.model.on_row(wanted, self.given(blocks, hypers), row.rows, row.reward)
        return pack(found, self._predictors)

    def slopes(self, number: int, blocks: Sequence[Array], hypers: Known, row: Batch) -> Array:
        """Return the derivatives `[predictors, size]` in a row's block of one group."""

        def predictors(own: Array) -> Array:
            return self.predictors([*blocks[:number], own, *blocks[number + 1 :]], hypers, row)

        backwards = self.groups[number].keys.variables and not self._may_hide_nan
        found: Array = (jax.jacrev if backwards else jax.jacfwd)(predictors)(blocks[number])
        return found

    @functools.cached_property
    def _may_hide_nan(self) -> bool:
        """Whether a branch that is not taken could spoil derivatives in reverse mode."""
        nodes = self.model.graph.needed(self.proved.predictors)[0]
        labels = self.model.labels
        return any(isinstance(rule_of(n), Choice) and labels[n.outputs[0]].sites for n in nodes)

    def log_likelihood(self, predictors: Array, hypers: Known, row: Batch) -> Array:
        """Return a row's log likelihood, without its weight."""
        known = hypers | unpack(predictors, self._predictors)
        return self.model.row_log_likelihood(known, row.rows, row.reward)
