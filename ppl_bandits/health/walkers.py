"""Moves many draws by Hamiltonian Monte Carlo, so that a check compiles only the model's gradient.

The loop runs in NumPy. One compiled gradient serves every method and most amounts of data.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ppl_bandits.inference.history import History, histories
from ppl_bandits.inference.laplace.predictor import at_many_points
from ppl_bandits.inference.lazy.collapsed import Collapsed
from ppl_bandits.inference.lazy.evidence import Evidence
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics.batching import size_of, take
from ppl_bandits.numerics.hamiltonian import (
    ACCEPTANCE,
    MAX_LEAPFROGS,
    MAX_STEP,
    PATH,
    Point,
    proposal,
)
from ppl_bandits.rounds import Batch
from ppl_bandits.rounds.padding import padded_size
from ppl_bandits.tracing.compiling import remembered
from ppl_bandits.types import HostArray

GROUP = 32
"""Walkers in one compiled call."""
_BURN_IN = 8
_MOVES = 12
# The size of a buffer that small data sets share.
_USUAL_ROWS = 4096
_USUAL_NUMBERS = 2**18


class Target:
    """The posterior that a method was to find."""

    def __init__(self, model: Model, params: Array | None, data: Batch | Evidence) -> None:
        self.model = model
        self._params = params
        self._data = jax.device_put(_buffer(data, model.dim) if isinstance(data, Batch) else data)
        self.rows = sum(int(history.used) for history in histories(self._data))

    def at(self, z: HostArray) -> tuple[HostArray, HostArray]:
        """Return the log density and its gradient at each of `[count, dim]`."""
        filled = np.resize(z, (-(-len(z) // GROUP), GROUP, z.shape[1]))
        known = self.model, self._params, self._data
        slopes = remembered(_slopes, *known, filled[0])
        # Every group starts before any is waited for, so they run side by side.
        found = [slopes(*known, group) for group in filled]
        density, gradient = (np.concatenate(x)[: len(z)] for x in zip(*found, strict=True))
        return density, gradient


def _buffer(batch: Batch, dim: int) -> History:
    batch = jax.device_get(batch)
    real = np.flatnonzero(batch.weight)
    width = size_of(take(batch, 0))
    usual = min(_USUAL_NUMBERS // width, _USUAL_ROWS)
    capacity = padded_size(max(len(real), usual), growth=2)
    # Each chunk makes a whole gradient, so many latents call for long chunks.
    size = 1024 if capacity > _USUAL_ROWS or dim > 256 else 64
    size = min(size, capacity)
    return History._holding(batch, real, (capacity // size, size))


def _slopes(
    model: Model, params: Array | None, data: History | Evidence, z: Array
) -> tuple[Array, Array]:
    def density(z: Array) -> Array:
        if isinstance(data, History):
            return model.log_prior(z) + data.differentiable_total(at_many_points(model, model), z)
        return Collapsed(model, data).at_many_points(z)

    with model.at(params):
        found: tuple[Array, Array] = jax.vmap(jax.value_and_grad(density))(z)
    return found


class Frame(NamedTuple):
    """Coordinates in which some draws are white. A `root` that is a vector only scales them."""

    mean: HostArray
    root: HostArray

    def offset(self, white: HostArray) -> HostArray:
        """Return how far points lie from the mean."""
        found: HostArray = white @ self.root if self.root.ndim == 2 else white * self.root
        return found


def moved(
    target: Target, frame: Frame, start: HostArray, rng: np.random.Generator
) -> tuple[HostArray, float]:
    """Return where white walkers are after each move `[moves, walkers, dim]`, and the acceptance.

    One step size is tuned for all of them, during moves that are left out.
    """
    transposed = frame._replace(root=frame.root.T)

    def at(white: HostArray) -> Point[HostArray]:
        density, gradient = target.at(frame.mean + frame.offset(white))
        return Point(white, density, transposed.offset(gradient))

    count, dim = start.shape
    step_size = MAX_STEP * dim**-0.25
    points = np.empty((_MOVES, count, dim))
    chances = []
    with np.errstate(all="ignore"):
        here = at(start.copy())
        for number in range(-_BURN_IN, _MOVES):
            # Sizes vary, so that a walker in a steep region still gets away.
            size = step_size * (0.2 + 1.2 * rng.random((count, 1)) ** 0.5)
            momentum = rng.standard_normal(start.shape)
            steps = min(int(np.ceil(PATH / step_size)), MAX_LEAPFROGS)
            there, gain = proposal(at, here, momentum, size, steps)
            chance = np.nan_to_num(np.exp(np.minimum(gain, 0.0)))
            accepted = rng.random(count) < chance
            for old, new in zip(here, there, strict=True):
                old[accepted] = new[accepted]
            if number < 0:
                step_size = min(step_size * np.exp(2 * (chance.mean() - ACCEPTANCE)), MAX_STEP)
            else:
                points[number] = here.position
                chances.append(chance.mean())
    return points, float(np.mean(chances))
