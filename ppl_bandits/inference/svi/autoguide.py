"""Any NumPyro autoguide, trained by Adam."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import optax
from jax import Array
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import autoguide
from numpyro.infer.util import log_density

from ppl_bandits.inference.base import Draws, Inference
from ppl_bandits.inference.history import History
from ppl_bandits.inference.plan import Plan
from ppl_bandits.inference.svi import problems
from ppl_bandits.modeling.graph import TRACING
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, select
from ppl_bandits.rounds import Batch, Problems

_CHECK_DRAWS = 256
_FINAL_RATE = 0.01  # the share of the learning rate left at the end of a window


def check_autoguide(guide: object) -> None:
    """Raise unless `guide` makes an autoguide with a spread."""
    kind = guide.func if isinstance(guide, functools.partial) else guide
    if not (isinstance(kind, type) and issubclass(kind, autoguide.AutoGuide)):
        raise ValueError(
            "guide must be 'fullrank', 'meanfield', 'lowrank' or a NumPyro autoguide class such "
            f"as AutoNormal (not an instance), but got {guide!r}."
        )
    if issubclass(kind, autoguide.AutoDelta | autoguide.AutoLaplaceApproximation):
        raise ValueError(
            f"{kind.__name__} trains a single point, so Thompson sampling would play greedily. "
            "Use Laplace(), or a guide with a spread."
        )


class State(NamedTuple):
    """The guide's unconstrained parameters, and the rows."""

    params: dict[str, Any]
    history: History


class _Guide:
    """An autoguide over the model's standardised vector.

    NumPyro's guides keep hidden state, so each trace builds its own.
    """

    def __init__(self, make: Callable[..., Any], model: Model, key: Array) -> None:
        def stand_in() -> None:
            numpyro.sample("u", dist.Normal().expand((model.dim,)).to_event(1))

        self.guide, self.model = make(stand_in), model
        with TRACING:
            sites = handlers.trace(handlers.seed(self.guide, key)).get_trace()
        params = {name: site for name, site in sites.items() if site["type"] == "param"}
        self.transforms = {
            name: biject_to(site["kwargs"].get("constraint", dist.constraints.real))
            for name, site in params.items()
        }
        self.start = {name: self.transforms[name].inv(s["value"]) for name, s in params.items()}

    def draw(self, params: dict[str, Any], key: Array) -> tuple[Array, Array]:
        """Return an unconstrained vector and its log density, up to a constant."""
        values = {name: self.transforms[name](value) for name, value in params.items()}
        with TRACING:
            log_q, sites = log_density(handlers.seed(self.guide, key), (), {}, values)
        centre, spread = self.model.typical()
        return centre + spread * sites["u"]["value"], log_q

    def draws(self, params: dict[str, Any], key: Array, count: int) -> tuple[Array, Array]:
        """Return `count` results of `draw`."""
        return jax.vmap(self.draw, (None, 0))(params, random.key_array(key, count))


class AutoguideSVI(Inference):
    """Adam in windows of decaying step size, until the guide is stationary."""

    make: Callable[..., Any] = eqx.field(static=True)
    num_steps: int = eqx.field(static=True)
    window: int = eqx.field(static=True)
    num_particles: int = eqx.field(static=True)
    learning_rate: float = eqx.field(static=True)

    @property
    def name(self) -> str:
        """What results call this method."""
        return "SVI"

    def init(self, model: Model, plan: Plan, key: Array) -> State:
        """Return the guide's own starting parameters."""
        return State(_Guide(self.make, model, key).start, History.empty(plan))

    def sample(self, model: Model, state: State, key: Array) -> Latents:
        """Return one draw from the guide."""
        return model.constrain(_Guide(self.make, model, key).draw(state.params, key)[0])

    def examine(self, model: Model, state: State, key: Array, count: int) -> Draws:
        """Return draws with their log density."""
        z, log_density = _Guide(self.make, model, key).draws(state.params, key, count)
        return Draws(z[None], log_density[None])

    def update(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Array
    ) -> tuple[State, Problems]:
        """Train on all the rows, from the previous parameters."""
        history, guide = state.history.extend(batch, fade), _Guide(self.make, model, key)
        log_posterior = functools.partial(history.log_posterior, model)
        rate = optax.exponential_decay(self.learning_rate, self.window, _FINAL_RATE)
        optimiser = optax.adam(rate, b2=0.99)

        def loss(params: Any, key: Array) -> Array:
            z, log_q = guide.draws(params, key, self.num_particles)
            return (log_q - jax.vmap(log_posterior)(z)).mean()

        def step(carry: Any, key: Array) -> tuple[Any, None]:
            params, moments = carry
            change, moments = optimiser.update(jax.grad(loss)(params, key), moments)
            moved = optax.apply_updates(params, change), moments
            return select(all_finite(moved), moved, carry), None

        def window(carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            params, steps, _ = carry
            key_train, key_check = random.split(random.fold_in(key, steps))
            keys = random.key_array(key_train, self.window)
            (params, _), _ = jax.lax.scan(step, (params, optimiser.init(params)), keys)
            z, _ = guide.draws(params, key_check, _CHECK_DRAWS)
            return params, steps + self.window, _stationary(z, jax.vmap(jax.grad(log_posterior))(z))

        params, _, converged = jax.lax.while_loop(
            lambda carry: ~carry[2] & (carry[1] + self.window <= self.num_steps),
            window,
            (state.params, jnp.array(0), jnp.array(False)),
        )
        return State(params, history), {problems.UNCONVERGED: ~converged}


def _stationary(z: Array, gradient: Array) -> Array:
    """Test that neither shifting nor stretching any coordinate would raise the ELBO.

    At an optimum E[gradient] = 0 and E[gradient * (z - mean)] = -1. A flat ELBO trace does not
    show this: it also occurs far from the optimum when the step size is too small.
    """
    terms = jnp.stack([gradient * z.std(0), gradient * (z - z.mean(0)) + 1])
    noise = jnp.minimum(terms.std(1) / len(z) ** 0.5, 0.2)
    return (jnp.abs(terms.mean(1)) < 0.1 + 3 * noise).all()
