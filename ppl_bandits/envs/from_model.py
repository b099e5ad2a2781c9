"""A world in which a NumPyro model is the truth."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Mapping

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import numpyro.distributions as dist
from jax import Array

from ppl_bandits.envs.base import Environment
from ppl_bandits.envs.slates import NEEDS_SIZE
from ppl_bandits.inputs.arrays import as_array
from ppl_bandits.inputs.columns import Categories, encode, level_counts
from ppl_bandits.inputs.labels import aligned, in_numbered_order
from ppl_bandits.inputs.names import check_num_arms
from ppl_bandits.modeling.derived.generation import Generator
from ppl_bandits.modeling.model import Latents
from ppl_bandits.modeling.reading.isolation import isolated
from ppl_bandits.modeling.reading.signature import parameters
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Candidates, LevelCounts, Offer, Rows
from ppl_bandits.rounds.slates import with_next_arms
from ppl_bandits.sets.convex import ConvexSet
from ppl_bandits.sets.region import Region, check_set
from ppl_bandits.tracing.compiling import once
from ppl_bandits.tracing.graph import Traced
from ppl_bandits.tracing.precision import in_float64, widened
from ppl_bandits.types import Columns, HostArray, Key, ModelFunction


class FromModel(Environment[Latents]):
    """Rewards and values come from a reward model, at latents that stay fixed for a run.

    Parameters
    ----------
    model
        A NumPyro reward model. The policies may use the same one or another. If it names `slate`,
        wrap the world in `Slates`.
    num_arms
        The number of arms.
    truth
        Values for some or all of the latents, by name. Each run draws the rest from the prior.
    context
        Rows to draw from with replacement (an array, a dict or a table), or a function of a
        JAX key or a NumPyro distribution that gives one round's context, or a dict of those.
    features
        The arms' fixed features, `[num_arms, ...]`, or a function of a JAX key or a NumPyro
        distribution that gives them afresh in each round, or a set from `pb.sets` from which
        any point can be played with any arm.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> env = pb.envs.FromModel(pb.models.poisson, num_arms=3, truth={"rate": [1.0, 2.0, 2.5]})
    """

    num_arms: int
    _generator: Generator | None
    _read: Callable[[int | None], Generator] = eqx.field(static=True, repr=False)
    """Reads the model, for slates of a size. One that names `slate` has to wait for that."""
    inputs: Traced
    _levels: LevelCounts = eqx.field(static=True)
    arguments: bytes = eqx.field(static=True, repr=False)
    """A trace cannot be pickled, so another process builds the world again from these."""

    @in_float64
    def __init__(
        self,
        model: ModelFunction,
        num_arms: int,
        truth: Mapping[str, npt.ArrayLike] | None = None,
        context: object = None,
        features: object = None,
    ) -> None:
        count = check_num_arms(num_arms)
        self.num_arms = count
        if truth is not None and not hasattr(truth, "items"):
            raise ValueError(
                f"truth must be a dict such as {{'rate': [0.1, 0.2]}}, but got {truth!r}."
            )
        points = None
        if isinstance(features, ConvexSet):
            check_set(features)
            points = jax.tree.map(np.array, features)
        categories: Categories = {}
        draw_context = _source("context", context, categories)
        draw_features = _source("features", features if points is None else None, categories)
        self._levels = level_counts(categories)

        def candidates(key: Key) -> Candidates:
            key_context, key_features = random.split(key)
            if points is not None:
                return widened(Region(points, jnp.arange(count), draw_context(key_context)))
            offered = Candidates(
                jnp.arange(count), draw_context(key_context), draw_features(key_features)
            )
            return widened(offered)

        key = random.key_from_seed(0)
        inputs = Traced(candidates, key)
        self.inputs = inputs
        # The model is read on the rows of a few rounds.
        rounds = once(jax.vmap(lambda key: inputs(key).rows), random.key_array(key, 8))
        rows = jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[2:]), rounds)
        fixed = {
            name: _true_value(f"truth[{name!r}]", value) for name, value in (truth or {}).items()
        }
        levels = self._levels

        def read(size: int | None) -> Generator:
            own = rows if size is None else _as_slates(rows, count, size)
            return Generator(model, own, count, fixed, "FromModel", levels)

        self._read = read
        self._generator = None if "slate" in parameters(model) else read(None)
        # Pickled now, since a closure may change before the world is sent anywhere.
        self.arguments = b""
        with contextlib.suppress(pickle.PicklingError, TypeError):
            self.arguments = cloudpickle.dumps((model, num_arms, truth, context, features))

    def __reduce__(self) -> tuple[object, ...]:
        if not self.arguments:
            raise pickle.PicklingError("an argument of FromModel cannot be pickled")
        size = None if self._generator is None else self._generator.model.slate_size
        return _rebuilt, (type(self), self.arguments, size)

    @property
    def generator(self) -> Generator:
        """The model, as it runs forwards."""
        if self._generator is None:
            raise ValueError(
                "The model names `slate`, so its world needs to know how many arms a slate holds. "
                "Wrap it as pb.envs.Slates(pb.envs.FromModel(model, num_arms), size)."
            )
        return self._generator

    @in_float64
    def _in_slates(self, size: int | None) -> "FromModel":
        if self._generator is not None:
            return self
        if size is None:
            raise ValueError(NEEDS_SIZE)
        sized = object.__new__(type(self))
        vars(sized).update(vars(self), _generator=self._read(size))
        return sized

    def _level_counts(self) -> LevelCounts:
        return self._levels

    def _values_slates(self) -> bool:
        return self.generator.model.slate_size is not None

    def init(self, key: Key) -> Latents:
        """Draw the latents that `truth` leaves open."""
        latents: Latents = self.generator.latents(key)
        return latents

    def offer(self, world: Latents, step: Array, key: Key) -> tuple[Latents, Offer]:
        """Offer every arm."""
        return world, self.inputs(key)

    def value(self, world: Latents, rows: Rows) -> Array:
        """Return the model's value."""
        if self.generator.model.unscorable:
            raise ValueError(self.generator.model.unscorable)
        return self.generator.model.value(world, rows)

    def reward(self, world: Latents, rows: Rows, key: Key) -> Columns:
        """Draw from the model's observed sites."""
        return self.generator.rewards(world, rows, key)


def _rebuilt(kind: type[FromModel], arguments: bytes, size: int | None) -> FromModel:
    env = kind(*pickle.loads(arguments))
    return env if size is None else env._in_slates(size)


def _as_slates(rows: Rows, num_arms: int, size: int) -> Rows:
    """Given a row for each arm of some rounds, put the next arms of its round behind each."""
    slate = with_next_arms(np.asarray(rows.arm), size, num_arms)
    first_of_round = np.arange(len(rows.arm)) - rows.arm
    features = take(rows.features, first_of_round[:, None] + slate)
    return Rows(rows.arm, rows.context, features, slate=slate)


def _true_value(name: str, value: object) -> HostArray:
    value = in_numbered_order(name, value)
    if np.iterable(value):
        return as_array(name, value)
    number: HostArray = as_array(name, [value])[0]
    return number


def _drawn(name: str, draw: Callable[[Key], object], key: Key) -> object:
    """Call a user's function of a key, and name it if it is no such thing."""
    wanted = f"{name} must be a function that takes a JAX key and returns numbers"
    try:
        drawn = draw(key)
    except TypeError as error:
        raise ValueError(f"{wanted}, but it raised TypeError: {error}") from error
    if any(isinstance(leaf, str) for leaf in jax.tree.leaves(drawn)):
        raise ValueError(f"{wanted}, but it returned text. Return a level's code.")
    return drawn


def _source(name: str, given: object, categories: Categories) -> Callable[[Key], object]:
    """Return a function of a key that gives one round's context or features."""
    if isinstance(given, dist.Distribution):
        return given.sample
    if isinstance(given, Mapping) and given and all(map(callable, given.values())):
        parts = {column: _source(name, part, categories) for column, part in given.items()}

        def draw_columns(key: Key) -> dict[object, object]:
            columns = {}
            for number, (column, draw) in enumerate(parts.items()):
                columns[column] = draw(random.fold_in(key, number))
            return columns

        return draw_columns
    if callable(given):
        return functools.partial(_drawn, name, isolated(given))
    if name == "features":
        given = in_numbered_order(name, given)
    else:
        given = aligned(context=given)["context"]
    table = jax.tree.map(np.array, encode(name, given, categories))
    lengths = {len(column) for column in jax.tree.leaves(table)}
    if table is None or name == "features":
        return lambda key: table
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"context needs one or more rows of equal length, but has {sorted(lengths)}."
        )
    (count,) = lengths
    return lambda key: take(jax.tree.map(jnp.asarray, table), random.integer(key, count))
