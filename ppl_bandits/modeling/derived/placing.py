"""Finds where a model's latents lie among those that it has with more levels.

A model may lay several columns' weights end to end, so that more levels in one move the others.
The new elements are those that only rows with new levels read, and the old ones keep their order
among the rest. That proposal is then checked on rows that cover every old level and arm.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.derived.sameness import first_corner, paired, stretched, varied
from ppl_bandits.modeling.guards.contract import some_point
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.reading.gaps import without_gaps
from ppl_bandits.modeling.reading.program import pack, unpack
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.rounds.padding import padded_size
from ppl_bandits.tracing.compiling import compiled_quickly
from ppl_bandits.tracing.graph import Variables
from ppl_bandits.tracing.sharing import shared
from ppl_bandits.types import AnyArray, Booleans, HostArray, Integers

_NUMBERS_AT_ONCE = 2**23
_ROWS_FOR_EACH = 16  # element, with which random rows all but surely read every one
_MOST_ROWS = 2**22

Shape = tuple[int, ...]
Runs = tuple[tuple[tuple[int, int], ...], ...]
"""For each axis of an array, the ranges of a larger one that hold its elements."""
_Index = dict[str, tuple[Integers, ...]]


class Placement(NamedTuple):
    """How a model with more levels stands to one with fewer."""

    latents: dict[str, Runs]
    """Where the old elements lie, for each latent that has grown."""
    tables: dict[str, Runs]
    """The same for the sums that summarise each site's rows, if anything has looked."""
    same_rows: bool = False
    """Whether rows of the old levels have the same likelihood."""
    harmless: bool = False
    """Whether they also have the same values and the same prior, whatever the new elements are."""
    independent: bool = False
    """Whether the new elements are also independent of the old, given the latents before them."""

    @property
    def in_corner(self) -> bool:
        """Whether every old element keeps its index."""
        return all(len(axis) == 1 and not axis[0][0] for x in self.latents.values() for axis in x)


def index_of(runs: Runs | None, shape: Shape) -> tuple[Integers, ...]:
    """Return the index of an array of this shape within a larger one; by default its corner.

    Along an axis that `runs` leave whole, the array may be shorter, as it is with fewer arms.
    """
    if runs is None:
        return np.ix_(*map(np.arange, shape))
    axes = (np.concatenate([np.arange(*run) for run in axis]) for axis in runs)
    return np.ix_(*(axis[:size] for axis, size in zip(axes, shape, strict=False)))


def old_part(
    arrays: Mapping[str, AnyArray], shapes: Mapping[str, Shape], runs: Mapping[str, Runs]
) -> dict[str, AnyArray]:
    """Return the part of each array that a model with fewer arms or levels has."""
    moved = {
        name: arrays[name][index_of(runs[name], shapes[name])] for name in runs.keys() & shapes
    }
    return first_corner({**arrays, **moved}, shapes)


def runs_between(old: Shape, new: Shape, spare: list[Booleans]) -> Runs:
    """Place an array among the indices that are not `spare`, or in the corner if too few are."""
    runs = []
    for before, after, marks in zip(old, new, spare, strict=True):
        kept = ~marks if marks.sum() == after - before else np.arange(after) < before
        edges = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2)
        runs.append(tuple((start, stop) for start, stop in edges.tolist()) or ((0, 0),))
    return tuple(runs)


def fits_within(old: Shape, new: Shape) -> bool:
    """Tell whether an array has room in another, axis by axis."""
    return len(old) == len(new) and bool(np.less_equal(old, new).all())


class Probes:
    """Rows in which every level and every arm of a model occur, in batches of one size."""

    def __init__(self, small: Model, large: Model, example: Batch) -> None:
        self._example = example._replace(rows=without_gaps(example.rows))
        self._small = small
        self._large = large
        self._count = max(large.num_arms or 1, *dict(large.caller.level_counts).values())
        graph = large.graph
        nodes = graph.needed([large.outputs.sites[name].log_prob for name in large.observed])[0]
        of_rows = graph.reached(large.inputs.row)
        width = sum(graph.size(n.outputs[0]) for n in nodes if n.outputs[0] in of_rows)
        most = max(_NUMBERS_AT_ONCE // max(width, 1), 1)
        self._size = min(padded_size(self._count, least=256, growth=2), most)

    def of_old(self, count: int = 0) -> Iterator[Batch]:
        """Yield at least so many rows of the old levels."""
        return self._batches(self._small, count)

    def of_all(self, count: int = 0) -> Iterator[Batch]:
        """Yield at least so many rows of the old levels and the new."""
        return self._batches(self._large, count)

    def to_compare(self) -> Iterator[Batch]:
        """Yield rows of the old levels. In the last batch, numbers vary in size, sign and gaps."""
        yield from self.of_old()
        rng = np.random.default_rng(0)

        def with_gaps(x: HostArray) -> HostArray:
            gaps = (np.arange(len(x)) % 2 / 2 > rng.random(x.shape).T).T
            return np.where(gaps, np.nan, x) if x.dtype == float else x

        numbers = jax.tree.map(with_gaps, stretched(varied(self._example.rows, self._size)))
        yield next(self._batches(self._small, 0, numbers))

    def _batches(self, model: Model, count: int, numbers: Rows | None = None) -> Iterator[Batch]:
        rng = np.random.default_rng(0)
        size = self._size
        count = -(-max(count, self._count) // size) * size
        counts: Mapping[Hashable, int] = dict(model.caller.level_counts)

        def codes(levels: int, like: HostArray) -> HostArray:
            each = np.broadcast_to(np.arange(count) % levels, (*like.shape[1:], count))
            return np.moveaxis(rng.permuted(each, axis=-1), -1, 0).astype(like.dtype)

        def column(path: tuple[Any, ...], x: HostArray) -> HostArray:
            key = path[1].key if len(path) > 1 else path[0].name
            if len(path) == 1 and key in ("arm", "slate"):
                return codes(model.num_arms or 1, x)
            if key in counts:
                return codes(counts[key], x)
            if numbers is not None:
                return x
            # Large inputs could saturate a link, and so hide which latents a row reads.
            tame = np.array(0.5 if x.dtype == float else 1, x.dtype)
            return np.broadcast_to(tame, (count, *x.shape[1:]))

        rows = jax.tree.map_with_path(column, numbers or self._example.rows)
        reward = take(self._example.reward, np.zeros(size, int))
        for start in range(0, count, size):
            yield Batch(take(rows, slice(start, start + size)), reward, rng.uniform(1, 2, size))


def placement_of(small: Model, large: Model, example: Batch) -> Placement:
    """Compare two readings of one function, of which the second has more levels."""
    return shared(lambda: _placed(small, large, example), placement_of, small, large)


def _placed(small: Model, large: Model, example: Batch) -> Placement:
    if list(small.forms) != list(large.forms) or small.shapes.keys() != large.shapes.keys():
        return Placement({}, {})
    grown = [name for name, shape in small.shapes.items() if shape != large.shapes[name]]
    if not all(_grows_freely(small, large, name) for name in grown):
        return Placement({}, {})
    probes = Probes(small, large, example)
    runs = _proposed(small, large, probes, grown) if grown else {}
    index = {name: index_of(own, small.free_shapes[name]) for name, own in runs.items()}
    verdicts = [np.asarray(_compared(small, large, index, x)) for x in probes.to_compare()]
    same_rows, harmless, independent = np.cumprod(np.all(verdicts, 0)).astype(bool).tolist()
    # A constraint may lengthen another axis, as it does a simplex's.
    for name in grown:
        sizes = zip(small.shapes[name], large.shapes[name], strict=True)
        runs[name] = tuple(runs[name][a] if n != m else ((0, n),) for a, (n, m) in enumerate(sizes))
    return Placement(runs, {}, same_rows, harmless, independent)


def _grows_freely(small: Model, large: Model, name: str) -> bool:
    """Tell whether a latent grows only along axes that no constraint ties, as a sum would."""
    before = small.shapes[name]
    after = large.shapes[name]
    free = large.free_shapes[name]
    if not fits_within(before, after):
        return False
    return all(free[a : a + 1] == (size,) for a, size in enumerate(after) if size != before[a])


def _proposed(small: Model, large: Model, probes: Probes, grown: list[str]) -> dict[str, Runs]:
    def read_by(batches: Iterator[Batch]) -> dict[str, HostArray]:
        read = np.zeros(large.dim, bool)
        for batch in batches:
            read |= np.asarray(_read(large, batch))
        return unpack(read, large.free_shapes)

    def along_each_axis(read: HostArray) -> list[Booleans]:
        axes = set(range(read.ndim))
        return [np.asarray(read.any(tuple(axes - {axis}))) for axis in range(read.ndim)]

    runs = {}
    # Covering each column will do, unless one axis runs over the pairs of two.
    for count in (0, min(_ROWS_FOR_EACH * large.dim, _MOST_ROWS)):
        by_old = read_by(probes.of_old(count))
        by_all = read_by(probes.of_all(count))
        partial = False
        for name in grown:
            before = small.free_shapes[name]
            after = large.free_shapes[name]
            each = zip(along_each_axis(by_old[name]), along_each_axis(by_all[name]), strict=True)
            spare = [every & ~old for old, every in each]
            runs[name] = runs_between(before, after, spare)
            growth = np.subtract(after, before)
            partial |= any(n and x.sum() not in (0, n) for x, n in zip(spare, growth, strict=True))
        if not partial:
            break
    return runs


@compiled_quickly
def _read(model: Model, batch: Batch) -> Array:
    """Mark the elements of `z` on which the rows' likelihood depends."""
    read: Array = jax.grad(model.log_likelihood)(some_point(model), batch) != 0
    return read


def _close(few: object, many: object) -> Array:
    same = jax.tree.map(
        lambda a, b: a.shape == b.shape and jnp.isclose(a, b, 1e-8, 1e-11, equal_nan=True).all(),
        few,
        many,
    )
    return jnp.array(jax.tree.leaves(same), bool).all()


@compiled_quickly
def _compared(small: Model, large: Model, index: _Index, batch: Batch) -> list[Array]:
    """Return the three verdicts of a `Placement`, each apart from those before it."""

    def kept(name: str, array: Array) -> Array:
        return array[index[name][: array.ndim]] if name in index else array

    z = some_point(large)
    free = {n: kept(n, x) for n, x in unpack(z, large.free_shapes).items()}
    few = small.constrain(pack(free, small.free_shapes))
    many = large.constrain(z)

    def of_rows(function: Callable[..., Array], model: Model, latents: Latents) -> Array:
        return jax.vmap(lambda *row: function(model, model.given(latents), *row))(*batch[:2])

    def agree(function: Callable[..., Array]) -> Array:
        return _close(of_rows(function, small, few), of_rows(function, large, many))

    same_rows = agree(Model.row_log_likelihood)
    harmless = _agree_inside(small, large, few, many, take(batch, 0))
    if not (small.unscorable or large.unscorable):
        harmless &= agree(lambda model, known, row, _: model.row_value(known, row))
    independent = jnp.array(True)
    for name in [name for name in large.forms if name not in large.observed]:
        if name not in index:
            harmless &= _close(small.log_density([name], few), large.log_density([name], many))
            continue
        apart = _close(_own_term(small, name, few), kept(name, _own_term(large, name, many)))
        independent &= apart
        residuals = [m.outputs.sites[name].residual for m in (small, large)]
        if None in residuals or large.graph.shapes[residuals[1]] != large.shapes[name]:
            harmless &= apart
            continue
        # The first steps of a Gaussian walk have their own prior, though later ones read them.
        whitened = large.graph.run(residuals[1], large.given(many))
        harmless &= _close(small.graph.run(residuals[0], small.given(few)), kept(name, whitened))
    for name in index:
        if not large.forms[name].real:  # its bounds may have moved
            own = many[name][index[name]] if small.shapes[name] == free[name].shape else few[name]
            harmless &= _close(few[name], own)
    # Stacked here, the last has come out False in code that XLA did not optimise.
    return [same_rows, harmless, independent]


def _own_term(model: Model, name: str, latents: Latents) -> Array:
    """Return how a latent's own density answers to each of its unconstrained elements."""
    z = model.unconstrain(latents)
    if name in model.discrete:  # which has no slope, so a mix of its arguments stands in
        arguments = model.graph.run(model.outputs.sites[name].params, model.given(latents))
        size = math.prod(model.shapes[name])
        sums = [x.reshape(size, -1) for x in arguments.values() if x.size % size == 0]
        mixed = sum((x * jnp.cos(jnp.arange(x.shape[1]))).sum(1) for x in sums)
        return jnp.broadcast_to(mixed, size).reshape(model.shapes[name])
    slope = jax.grad(lambda z: model.log_prior_of(name, z))(z)
    own: Array = unpack(slope, model.free_shapes)[name]
    return own


def _agree_inside(small: Model, large: Model, few: Latents, many: Latents, row: Batch) -> Array:
    """Compare the numbers whose effect some rows could hide, as that of a clip's bound."""

    def compared(model: Model) -> Variables:
        return [model.outputs.sites[name].log_prob for name in model.observed], model.outputs.value

    pairs = paired(small, large, compared) or []
    of_small = small.on_row([v for v, _ in pairs], small.given(few), row.rows)
    return _close(of_small, large.on_row([v for _, v in pairs], large.given(many), row.rows))
