"""Proofs that a site reads its rows only through a table of fixed size, and that table's use."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from typing_extensions import TypeVar

from ppl_bandits.families.statistics import Statistics
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.proofs.conjugacy import NoProofError, plainly_weighted
from ppl_bandits.modeling.proofs.keys import Keys, find_keys
from ppl_bandits.modeling.proofs.separation import Separation
from ppl_bandits.numerics.square_root import compress_by_key
from ppl_bandits.rounds import Batch
from ppl_bandits.tracing.graph import Variables

MAX_KEYS = 2**15
_MAX_FOR_AN_ARM = 512
"""The most keys, unless they are just the arms, or the model has half as many latents."""
MAX_RANK = 512
MAX_TABLE = 2**24

_Factors = TypeVar("_Factors", default=Any)
"""What the latents give for each key."""


class Table(NamedTuple):
    """What is kept of a site's rows. Both arrays have the axes of the keys first."""

    weight: Array
    """The total weight of each element of the site."""
    sums: Array


class Summary(abc.ABC, Generic[_Factors]):
    """How one site's rows are added to a `Table`, and its likelihood read from that."""

    def __init__(self, model: Model, site: str, keys: Keys, shape: tuple[int, ...]) -> None:
        self.model = model
        self.site = site
        self.keys = keys
        self.shape = shape
        self._terms = model.outputs.sites[site]
        self.numbers = keys.total * math.prod(shape)
        if self.numbers > MAX_TABLE:
            raise NoProofError(f"a summary of {site!r} would take {self.numbers:,} numbers", site)

    def empty(self) -> Table:
        """Return the table of no rows."""
        sizes = self.keys.sizes
        return Table(jnp.zeros((*sizes, self.shape[0])), jnp.zeros((*sizes, *self.shape)))

    def of_row(self, row: Batch) -> tuple[Array, Array, Array]:
        """Return a row's key, and the weight and statistics of each element."""
        own = self.model.on_row(self._terms.weight, {}, row.rows, row.reward)
        key = self.keys.of(self.model, row)
        weight, statistics = self._statistics(row, 1.0 if own is None else own)
        return key, weight, statistics

    def added(self, table: Table, batch: Batch, fade: Array | None) -> tuple[Table, Array]:
        """Return the table with more rows, and whether one was left out as not finite."""
        key, weight, statistics = jax.vmap(self.of_row)(batch)
        weight = jnp.where(batch.weight[:, None] > 0, batch.weight[:, None] * weight, 0.0)
        usable = jnp.isfinite((statistics**2).sum(-1) + weight) & (weight >= 0)
        lost = ((weight != 0) & ~usable).any()
        weight = jnp.where(usable, weight, 0.0)
        statistics = jnp.where(weight[..., None] > 0, statistics, 0.0)
        old = self._flat(table)
        total = (old.weight if fade is None else fade * old.weight).at[key].add(weight)
        sums = self._summed(old.sums, fade, key, weight, statistics)
        return Table(total.reshape(table.weight.shape), sums.reshape(table.sums.shape)), lost

    def likelihood(self, table: Table) -> Callable[[Latents], Array]:
        """Return the log likelihood of the rows in `table`, up to a constant."""
        weight, sums = self._flat(table)
        # Like padding, a key with no rows stands in for one that has some, where all is finite.
        met = (weight > 0).any(-1)
        numbers = jnp.where(met, jnp.arange(len(met)), jnp.argmax(met))

        def log_likelihood(latents: Latents) -> Array:
            held = jax.tree.map(
                lambda x: jnp.where(met.any(), x, jax.lax.stop_gradient(x)), latents
            )
            known = self.model.given(held)
            factors = self.keys.each(self.model, lambda key: self._factors(known | key), numbers)
            return jnp.where(weight > 0, self._log_likelihood(weight, sums, factors), 0.0).sum()

        return log_likelihood

    @property
    def summed(self) -> Variables:
        """The variables from which a row's key, weight and statistics are made."""
        return self.keys.variables, self._terms.weight, self._of_rows()

    def _flat(self, table: Table) -> Table:
        return Table(*(x.reshape(-1, *x.shape[len(self.keys.sizes) :]) for x in table))

    @abc.abstractmethod
    def _of_rows(self) -> Variables: ...

    @abc.abstractmethod
    def _statistics(self, row: Batch, weight: Array | float) -> tuple[Array, Array]: ...

    @abc.abstractmethod
    def _summed(
        self, sums: Array, fade: Array | None, key: Array, weight: Array, statistics: Array
    ) -> Array: ...

    @abc.abstractmethod
    def _factors(self, known: Mapping[int, Array]) -> _Factors: ...

    @abc.abstractmethod
    def _log_likelihood(self, weight: Array, sums: Array, factors: _Factors) -> Array: ...


class Sums(Summary[Array]):
    """The sufficient statistics of an exponential family, summed by key."""

    def __init__(self, model: Model, site: str, keys: Keys, family: Statistics) -> None:
        terms = model.outputs.sites[site]
        self._family = family
        self._learnt = {n: v for n, v in terms.params.items() if n in self._family.learnt}
        self._known = {n: v for n, v in terms.params.items() if n not in self._learnt}
        varying = keys.varying(model)
        self._rate = None
        for name, variable in terms.params.items():
            if name == "rate":
                self._rate = _one_product(model, keys, site, name)
                continue
            # A learnt argument must be the same within a key, and a known one free of latents.
            unfit = variable in varying if name in self._learnt else model.labels[variable].sites
            if unfit:
                raise NoProofError(f"{site!r} has its own {name} in each row", site)
        self._shape_of_param = model.graph.shapes[next(iter(self._learnt.values()))]
        self._events = self._shape_of_param[:-1] if self._family.by_class else self._shape_of_param
        if len({model.graph.shapes[v] for v in self._learnt.values()}) > 1:
            raise NoProofError(f"the arguments of {site!r} differ in shape", site)
        self._learnt.pop("rate", None)
        ones = {n: jax.ShapeDtypeStruct(self._shape_of_param, float) for n in terms.params}
        shape = jax.eval_shape(lambda x: self._laid_out(self._family.natural(x)), ones).shape
        super().__init__(model, site, keys, shape)

    def _of_rows(self) -> Variables:
        exposure = self._rate.row_leaves if self._rate else []
        return self._terms.value, [v for n, v in self._known.items() if n != "rate"], exposure

    def _laid_out(self, columns: Sequence[ArrayLike]) -> Array:
        whole = [jnp.broadcast_to(jnp.asarray(x, float), self._shape_of_param) for x in columns]
        return jnp.stack(whole, -1).reshape(math.prod(self._events), -1)

    def _statistics(self, row: Batch, weight: Array | float) -> tuple[Array, Array]:
        y, known = self.model.on_row((self._terms.value, self._known), {}, row.rows, row.reward)
        if self._rate is not None:
            exposure = _unless_negative(self._rate.of_row(row.rows, row.reward))
            known["rate"] = exposure.reshape(self._shape_of_param)
        if self._family.by_class and not self.model.forms[self.site].event_dim:
            y = jax.nn.one_hot(y, self._shape_of_param[-1])
        statistics = self._laid_out(self._family.of_row(y.astype(float), known))
        return jnp.broadcast_to(weight, self._events).ravel(), statistics

    def _summed(
        self, sums: Array, fade: Array | None, key: Array, weight: Array, statistics: Array
    ) -> Array:
        return (sums if fade is None else fade * sums).at[key].add(weight[..., None] * statistics)

    def _factors(self, known: Mapping[int, Array]) -> Array:
        params = self.model.graph.run(self._learnt, known)
        if self._rate is not None:
            rate = _unless_negative(self._rate.of_key(known))
            params["rate"] = rate.reshape(self._shape_of_param)
        return self._laid_out(self._family.natural(params))

    def _log_likelihood(self, weight: Array, sums: Array, factors: Array) -> Array:
        return jnp.where(sums != 0, sums * factors, 0.0).sum(-1)


class Gram(Summary[tuple[Array, Array]]):
    """For a Gaussian site, a square root of the Gram matrix of its rows, by key."""

    def __init__(self, model: Model, site: str, keys: Keys) -> None:
        self._scale = _one_product(model, keys, site, "scale")
        residual = model.outputs.sites[site].residual
        self.residual = Separation(model, keys, residual, site)
        self.rank = self.residual.rank
        self._events = model.graph.shapes[residual]
        if self.rank > MAX_RANK:
            raise NoProofError(f"the mean of {site!r} has over {MAX_RANK} terms", site)
        super().__init__(model, site, keys, (math.prod(self._events), self.rank, self.rank))

    def _of_rows(self) -> Variables:
        return self._scale.row_leaves, self.residual.row_leaves

    def _statistics(self, row: Batch, weight: Array | float) -> tuple[Array, Array]:
        positive = self._scale.of_row(row.rows, row.reward) > 0
        factors = jnp.where(positive, self.residual.of_row(row.rows, row.reward), jnp.nan)
        return jnp.broadcast_to(weight, self._events).ravel(), factors

    def _summed(
        self, sums: Array, fade: Array | None, key: Array, weight: Array, statistics: Array
    ) -> Array:
        rows = jnp.sqrt(weight)[..., None] * statistics
        return compress_by_key(sums if fade is None else jnp.sqrt(fade) * sums, key, rows)

    def _factors(self, known: Mapping[int, Array]) -> tuple[Array, Array]:
        return self.residual.of_key(known), _unless_negative(self._scale.of_key(known))[:, 0]

    def _log_likelihood(self, weight: Array, sums: Array, factors: tuple[Array, Array]) -> Array:
        factor, scale = factors
        # A product that fuses is quicker for a few columns, and a library's for many.
        if self.rank <= 8:
            errors = (sums * factor[..., None, :]).sum(-1)
        else:
            errors = jnp.matvec(sums, factor)
        return -(errors**2).sum(-1) / 2 - weight * jnp.log(scale)


def _unless_negative(factor: Array) -> Array:
    """Spoil a negative factor of a rate or a scale, which no check would see once it is summed."""
    return jnp.where(factor < 0, jnp.nan, factor)


def _one_product(model: Model, keys: Keys, site: str, param: str) -> Separation:
    found = Separation(model, keys, model.outputs.sites[site].params[param], site, positive=True)
    if found.rank > 1:
        raise NoProofError(f"{site!r} has its own {param} in each row", site)
    return found


def summarise(model: Model, site: str) -> Summary:
    """Return the summary of an observed site, or raise `NoProofError`."""
    terms = model.outputs.sites[site]
    facts = model.forms[site].facts
    if (altered := model.forms[site].altered) and terms.weight is None:
        raise NoProofError(f"the site {site!r} has {altered}", site)
    gaussian = facts.gram and terms.residual is not None
    if not gaussian and facts.statistics is None:
        raise NoProofError(
            f"no sums are known that stand for {model.forms[site].written} rows", site
        )
    if model.labels[terms.value].sites or not plainly_weighted(model, site):
        raise NoProofError(f"a latent decides what {site!r} observes, or how much it weighs", site)
    keys = find_keys(model, [terms.params, terms.residual])
    arms = keys.sizes[0] if keys.by_arm(model) else 1
    if keys.total > max(min(MAX_KEYS, arms * _MAX_FOR_AN_ARM), arms, 2 * model.dim):
        raise NoProofError(f"the indices of {site!r} have {keys.total:,} combinations", site)
    if facts.statistics is None:
        return Gram(model, site, keys)
    return Sums(model, site, keys, facts.statistics)
