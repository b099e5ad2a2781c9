"""A fitted posterior, as users see it."""

import copy
import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppl_bandits.fitting import export
from ppl_bandits.fitting.health import Health, assess, check_draws, check_values
from ppl_bandits.inference.base import Draws, Inference
from ppl_bandits.inference.gaussian import GaussianInference
from ppl_bandits.modeling import pickling
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.program import unpack
from ppl_bandits.modeling.reading import for_methods
from ppl_bandits.numerics import random
from ppl_bandits.numerics.arguments import check_integer, check_seed
from ppl_bandits.numerics.precision import in_float64
from ppl_bandits.numerics.sharing import unknown_code
from ppl_bandits.rounds import Batch, Problem

_MAX_SAMPLED = 2**29
EXAMINED_DRAWS = 4000
MAX_EXAMINED = 1000
"""The most latents whose joint distribution is examined."""


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    """An inference method's state with its rows, and what is worked out from them on demand."""

    model: Model
    inference: Inference
    state: Any
    batch: Batch | None
    found: list[Problem]
    """What the last update reported."""
    key: Array
    sequential: bool = False
    seconds: float = 0.0

    @functools.cached_property
    def draws(self) -> Draws:
        """Draws for diagnostics, as NumPy arrays."""
        return self.examine(self.key)

    def examine(self, key: Array) -> Draws:
        """Return draws for diagnostics, which are new ones unless the state is a pool."""
        draws: Draws = jax.device_get(_examine(self.model, self.inference, self.state, key))
        return draws

    @property
    def chained(self) -> bool:
        """Whether any of the draws come from Markov chains."""
        pieces = self.inference._pieces(self.model, self.state)
        return any(hasattr(state, "stats") for *_, state in pieces)

    @functools.cached_property
    def health(self) -> Health:
        """The result of every check that applies."""
        checks = []
        for model, inference, state in self.inference._pieces(self.model, self.state):
            data, draws = getattr(state, "evidence", self.batch), None
            small = model.dim <= MAX_EXAMINED and data is not None
            if hasattr(state, "stats") or (small and inference.name != "Conjugate"):
                whole = inference is self.inference
                draws = (
                    self.draws
                    if whole
                    else jax.device_get(_examine(model, inference, state, self.key))
                )
                checks.append(check_draws(model, draws, data, strict=not self.sequential))
        if checks and self.batch is not None:
            draw = functools.partial(_sample, self.model, self.inference, self.state, self.key)
            checks.append(check_values(self.model, draw, self.batch))
        return assess(self.found, checks)

    @functools.cached_property
    def trial(self) -> list[NDArray[Any]]:
        """One draw by a user's own method, which a copy must repeat; none by any other."""
        if not list(unknown_code(self.inference)):
            return []
        draw = _sample(self.model, self.inference, self.state, self.key, 1)
        return [np.asarray(x) for x in jax.tree.leaves(draw)]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fitted":
        twin = dataclasses.replace(self)  # its fields never change
        vars(twin).update(copy.deepcopy(self._worked_out(), memo))
        return twin

    @in_float64
    def __reduce__(self) -> tuple[Any, ...]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        sent = fields, self._worked_out(), self.trial
        sites = [list(part.forms) for part in (self.model, *self.model.parts)]

        def gap(part: Any) -> int | None:
            return sites.index(list(part.forms)) if isinstance(part, Model) else None

        return _unpickled, (self.model, pickling.dumps(sent, gap))

    def _worked_out(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in vars(self).keys() & {"health", "trial"}}


@in_float64
def _unpickled(model: Model, pickled: bytes) -> Fitted:
    fields, worked_out, trial = pickling.loads(pickled, (model, *model.parts))
    fitted = Fitted(**fields | {"model": for_methods(model, fields["inference"])})
    pairs = zip(fitted.trial, trial, strict=False)
    pickling.check_unchanged(all(np.allclose(a, b, 1e-5, 0, equal_nan=True) for a, b in pairs))
    vars(fitted).update(worked_out)
    return fitted


@eqx.filter_jit
def _examine(model: Model, inference: Inference, state: Any, key: Array) -> Draws:
    return inference.examine(model, state, key, EXAMINED_DRAWS)


@eqx.filter_jit
def _sample(model: Model, inference: Inference, state: Any, key: Array, count: int) -> Latents:
    return inference.sample_many(model, state, key, count)


@eqx.filter_jit
def constrained(model: Model, z: Any) -> Latents:
    """Map unconstrained draws `[chains, draws, dim]` to the latents."""
    return jax.vmap(jax.vmap(model.constrain))(z)


class Posterior:
    """A fitted posterior, as returned by `fit`. It can be pickled and copied."""

    @in_float64
    def __init__(self, fitted: Fitted, arms: list[Any] | None = None) -> None:
        self._fitted, self._arms = fitted, arms
        _ = fitted.trial  # before any global can change

    @property
    def method(self) -> str:
        """The name of the method that was used, such as "Conjugate"."""
        return self._fitted.inference.name

    @property
    @in_float64
    def health(self) -> Health:
        """`.ok`, the `.problems` if it is not, and the `.statistics` behind them."""
        return self._fitted.health

    @in_float64
    def sample(self, num_samples: int = 1000, seed: int = 0) -> dict[str, NDArray[np.float64]]:
        """Return draws `[num_samples, ...]` of each latent, in its constrained space.

        NUTS and SMC draw from their pool, and repeat as few of its members as they can.
        """
        count, seed = check_integer("num_samples", num_samples), check_seed(seed)
        fitted, key = self._fitted, random.key_from_seed(seed)
        if count * fitted.model.dim > _MAX_SAMPLED:
            raise ValueError(
                f"{count:,} draws of {fitted.model.dim:,} latents are past the limit of "
                f"{_MAX_SAMPLED:,} numbers. Take fewer at a time, or use moments()."
            )
        draws = _sample(fitted.model, fitted.inference, fitted.state, key, count)
        order = np.random.default_rng(seed).permutation(count)  # a pool comes in chain order
        return {name: np.asarray(draws[name])[order] for name in fitted.model.shapes}

    @in_float64
    def moments(self) -> tuple[dict[str, NDArray[np.float64]], dict[str, NDArray[np.float64]]]:
        """Return each latent's posterior mean, and its standard deviation.

        They are exact for a Gaussian posterior over unconstrained latents, and else come from
        4,000 draws.
        """
        fitted = self._fitted
        if isinstance(fitted.inference, GaussianInference) and fitted.model.real:
            mean, sd = (
                unpack(np.array(x), fitted.model.shapes) for x in fitted.state.gaussian.marginals()
            )
            return mean, sd
        draws = self.sample(EXAMINED_DRAWS)
        return {n: x.mean(0) for n, x in draws.items()}, {n: x.std(0) for n, x in draws.items()}

    @in_float64
    def to_arviz(self) -> Any:
        """Return an `InferenceData` under ArviZ 0.23, and a `DataTree` under ArviZ 1.

        Axes are named by their plates. NUTS gives its chains and `sample_stats`. Other methods
        give 4,000 draws, laid out as four chains. The rewards are in `observed_data` and the
        inputs in `constant_data`.
        """
        fitted = self._fitted
        if fitted.chained:
            latents, stats = constrained(fitted.model, fitted.draws.z), fitted.draws.stats
        else:
            draws, stats = self.sample(EXAMINED_DRAWS), None
            latents = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), draws)
        latents = jax.tree.map(np.array, latents)
        return export.to_arviz(fitted.model, latents, stats, fitted.batch, self._arms)

    def __repr__(self) -> str:
        shapes = self._fitted.model.shapes
        latents = ", ".join(f"{name}{list(shape) or ''}" for name, shape in shapes.items())
        verdict = "healthy" if self.health.ok else "not healthy: " + " ".join(self.health.problems)
        return f"<Posterior over {latents} by {self.method}, {verdict}>"
