"""What is measured of one posterior, and the distance between two."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.health.fitted import MAX_EXAMINED, Fitted
from ppl_bandits.inference.base import Inference, check_inference
from ppl_bandits.inference.conjugate.method import Conjugate
from ppl_bandits.inference.nuts import NUTS
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.decomposition import inexact
from ppl_bandits.numerics import random
from ppl_bandits.policies.learner import InferenceState
from ppl_bandits.rounds import Candidates
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.types import HostArray, Key, Numbers

OCCASIONS = 32
"""How many contexts or rounds the chances of choosing each arm are compared at."""


class Summary(NamedTuple):
    """A posterior in unconstrained space."""

    z: HostArray
    """Draws `[count, dim]`."""
    mean: HostArray
    root: HostArray
    sampled: bool
    """Whether the mean and the root come from the draws, and so are noisy."""
    choices: HostArray | None
    """The chance of choosing each candidate `[occasions, candidates]`."""
    params: Array | None = None
    """The fitted parameters that the draws were made at."""


def choose_reference(model: Model, reference: Inference | None) -> Inference:
    """Return the user's reference, else the exact method, else a long NUTS run."""
    if model.dim > MAX_EXAMINED:
        raise ValueError(
            f"Posteriors are compared over all directions, for up to {MAX_EXAMINED:,} latents, "
            f"but the model has {model.dim:,}. Compare them on a smaller version of it."
        )
    if reference is None:
        return NUTS(num_samples=2500, target_accept_prob=0.95) if inexact(model) else Conjugate()
    check_inference(reference)
    return reference


def summarise(fitted: Fitted, offers: Candidates | None, key: Key | None = None) -> Summary:
    """Measure a posterior. With a `key`, take fresh draws and measure by them alone."""
    model = fitted.model
    draws = fitted.draws if key is None else fitted.examine(key)
    z = np.asarray(draws.z).reshape(-1, model.dim)
    moments = None
    if key is None:
        moments = jax.device_get(_moments(model, fitted.inference, fitted.state))
    with np.errstate(all="ignore"):
        mean, root = moments or _sample_moments(z)
    choices = None if offers is None else np.asarray(_choices(model, fitted.params, z, offers))
    return Summary(z, mean, root, moments is None, choices, jax.device_get(fitted.params))


def noise_floor(
    reference: Fitted, offers: Candidates | None, count: int, key: Key
) -> dict[str, float]:
    """Return the distance between two samples of `count` draws from the reference.

    A reference that is a pool gives its two halves, if it has too few draws for more.
    """
    model = reference.model
    z = np.asarray(reference.draws.z).reshape(-1, reference.model.dim)
    other = np.asarray(reference.examine(random.fold_in(key, -1)).z).reshape(z.shape)
    if np.array_equal(np.sort(z, 0), np.sort(other, 0)):
        half = len(z) // 2
        other = z[half : 2 * half]
        z = z[:half]

    def measured(draws: HostArray) -> Summary:
        few = draws[np.linspace(0, len(draws) - 1, np.clip(count, 2, len(draws))).astype(int)]
        # Repeating the draws keeps the shape for which the choices are compiled.
        repeated = np.resize(few, (reference.draws.z[..., 0].size, model.dim))
        choices = None if offers is None else _choices(model, reference.params, repeated, offers)
        return Summary(few, *_sample_moments(few), True, jax.device_get(choices))

    return distance(measured(z), measured(other))


def _sample_moments(z: HostArray) -> tuple[HostArray, HostArray]:
    deviations = np.vstack([z - z.mean(0), np.zeros((z.shape[1],) * 2)]) / np.sqrt(len(z) - 1)
    return z.mean(0), np.asarray(np.linalg.qr(deviations, mode="r")).T


@compiled
def _moments(
    model: Model, inference: Inference, state: InferenceState
) -> tuple[Array, Array] | None:
    return inference.moments(model, state)


@compiled
def _choices(model: Model, params: Array | None, z: Numbers, offers: Candidates) -> Array:
    def chances(offer: Candidates) -> Array:
        def winners(z: Array) -> Array:
            values = jnp.where(
                offer.eligible, model.value(model.constrain(z), offer.rows), -jnp.inf
            )
            best = offer.eligible & ~(values < values.max())  # a NaN makes the choice random
            return best / best.sum()

        return jnp.mean(jax.lax.map(winners, z, batch_size=500), 0)

    with model.at(params):
        found: Array = jax.lax.map(chances, offers)
    return found


def relative_root(summary: Summary, reference: Summary) -> HostArray:
    """Return a posterior's root in coordinates where the reference has unit covariance."""
    return np.linalg.solve(reference.root, summary.root)


def distance(summary: Summary, reference: Summary) -> dict[str, float]:
    """Return the four measures of distance; NaN where one cannot be taken."""
    measures = dict.fromkeys(("mean_error", "sd_ratio_min", "sd_ratio_max", "choice_tv"), np.nan)
    usable = all(np.isfinite(x.root).all() for x in (summary, reference))
    if usable and np.linalg.slogdet(reference.root).sign:
        ratios = np.linalg.svd(relative_root(summary, reference), compute_uv=False)
        errors = np.abs(summary.mean - reference.mean) / np.linalg.norm(reference.root, axis=1)
        measures |= {
            "mean_error": errors.max(),
            "sd_ratio_min": ratios[-1],
            "sd_ratio_max": ratios[0],
        }
    if summary.choices is not None and reference.choices is not None:
        measures["choice_tv"] = np.abs(summary.choices - reference.choices).sum(-1).mean() / 2
    return measures
