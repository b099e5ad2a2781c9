"""One fit of a model to a data set."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppl_bandits.inference.auto import Auto
from ppl_bandits.inference.base import Inference, Plan, check_inference
from ppl_bandits.modeling.data import padded, read_data
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.arguments import check_integer, check_seed
from ppl_bandits.numerics.batching import take
from ppl_bandits.numerics.precision import in_float64
from ppl_bandits.rounds import Batch, InferenceWarning, Problems


@dataclasses.dataclass(frozen=True)
class Health:
    """Whether a fit can be trusted, by its own checks.

    Attributes
    ----------
    problems
        A sentence for each cause of doubt, with its remedy.
    """

    problems: list[str]

    @property
    def ok(self) -> bool:
        """True if no check found a problem."""
        return not self.problems


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Posterior:
    """A fitted posterior, as returned by `fit`.

    Attributes
    ----------
    health
        `.ok`, and the `.problems` if it is not.
    """

    _model: Model
    _inference: Inference
    _state: Any
    health: Health

    @property
    def method(self) -> str:
        """The name of the method that was used, such as "Conjugate"."""
        return self._inference.name

    @in_float64
    def sample(self, num_samples: int = 1000, seed: int = 0) -> dict[str, NDArray[np.float64]]:
        """Return draws `[num_samples, ...]` of each latent, in its constrained space.

        NUTS draws from its pool, and repeats no member until it has used them all.
        """
        count, key = (
            check_integer("num_samples", num_samples),
            random.key_from_seed(check_seed(seed)),
        )
        draws = _sample(self._model, self._inference, self._state, key, count)
        order = np.random.default_rng(seed).permutation(count)  # a pool comes in chain order
        return {name: np.asarray(draws[name])[order] for name in self._model.shapes}

    def __repr__(self) -> str:
        latents = ", ".join(f"{name}{list(shape)}" for name, shape in self._model.shapes.items())
        verdict = "healthy" if self.health.ok else "not healthy: " + " ".join(self.health.problems)
        return f"<Posterior over {latents} by {self.method}, {verdict}>"


@eqx.filter_jit
def _sample(model: Model, inference: Inference, state: Any, key: Array, count: int) -> Latents:
    return inference.sample_many(model, state, key, count)


@eqx.filter_jit
def _fit(
    model: Model, inference: Inference, plan: Plan, batch: Batch, key: Array
) -> tuple[Any, Problems]:
    key_init, key_update = random.split(key)
    return inference.update(model, inference.init(model, plan, key_init), batch, None, key_update)


@in_float64
def fit(
    model: Callable[..., Any], inference: Inference = Auto(), seed: int = 0, **data: Any
) -> Posterior:
    """Fit a reward model to data.

    Parameters
    ----------
    model
        A NumPyro reward model.
    inference
        The method to use.
    seed
        A non-negative integer.
    **data
        The model's own arguments: `arm`, `context`, `features`, `reward` and `num_arms`, as
        lists, arrays or pandas objects. With no rows, the result is the prior.

    Warns
    -----
    InferenceWarning
        Once for each problem in the posterior's `health`.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> posterior = pb.fit(pb.models.bernoulli, arm=[0, 0, 1], reward=[1, 1, 0], num_arms=2)
    >>> posterior.sample(1000)["rate"].shape
    (1000, 2)
    """
    check_inference(inference)
    key = random.key_from_seed(check_seed(seed))
    read, batch = read_data(model, data)
    batch = padded(batch)
    example = take(batch, slice(1))._replace(weight=np.zeros(1))
    plan = Plan(example, len(batch.weight), draws=1, sequential=False)
    prepared = inference.prepare(read, plan)
    state, problems = _fit(read, prepared, plan, batch, key)
    health = Health(
        [problem.message for problem, found in jax.device_get(problems).items() if found]
    )
    for message in health.problems:
        warnings.warn(message, InferenceWarning, stacklevel=3)
    return Posterior(read, prepared, state, health)
