"""Any NumPyro autoguide, trained by Adam."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import autoguide
from numpyro.infer.util import log_density

from ppl_bandits.inference.base import Draws, Inference
from ppl_bandits.inference.history import History
from ppl_bandits.inference.svi import problems
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.reading.isolation import isolated
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, select
from ppl_bandits.rounds import Batch, Problems
from ppl_bandits.system.lazy import optax
from ppl_bandits.tracing.graph import Traced
from ppl_bandits.types import Key

_Params = dict[str, Array]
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

    params: _Params
    history: History


class Guide(eqx.Module):
    """An autoguide over a model's standardised vector, as pure functions."""

    start: Traced
    """Gives the unconstrained starting parameters from a key."""
    standardised: Traced
    """Gives a draw and its log density from the parameters and a key."""

    def draw(self, model: Model, params: _Params, key: Key) -> tuple[Array, Array]:
        """Return an unconstrained vector and its log density, up to a constant."""
        centre, spread = model.typical()
        u, log_q = self.standardised(params, key)
        return centre + spread * u, log_q

    def draws(self, model: Model, params: _Params, key: Key, count: int) -> tuple[Array, Array]:
        """Return `count` results of `draw`."""
        return jax.vmap(lambda key: self.draw(model, params, key))(random.key_array(key, count))


def trace_guide(make: Callable[..., autoguide.AutoGuide], dim: int) -> Guide:
    """Trace an autoguide, which is then known by what it computes, whatever globals it read."""
    make = isolated(make)
    first_key = random.key_from_seed(0)

    def stand_in() -> None:
        numpyro.sample("u", dist.Normal().expand((dim,)).to_event(1))

    def build(key: Key) -> tuple[autoguide.AutoGuide, dict[str, tuple[Any, Array]]]:
        """Return a new guide, since they keep hidden state, and its transforms and parameters."""
        guide = make(stand_in)
        sites = handlers.trace(handlers.seed(guide, key)).get_trace()
        return guide, {
            name: (biject_to(s["kwargs"].get("constraint", dist.constraints.real)), s["value"])
            for name, s in sites.items()
            if s["type"] == "param"
        }

    def start(key: Key) -> _Params:
        return {name: transform.inv(x) for name, (transform, x) in build(key)[1].items()}

    def standardised(params: _Params, key: Key) -> tuple[Array, Array]:
        guide, found = build(random.key_from_seed(0))
        values = {name: found[name][0](value) for name, value in params.items()}
        log_q, sites = log_density(handlers.seed(guide, key), (), {}, values)
        return sites["u"]["value"], log_q

    traced = Traced(start, first_key)
    return Guide(traced, Traced(standardised, traced.graph.result, first_key))


class AutoguideSVI(Inference[State]):
    """Adam in windows of decaying step size, until the guide is stationary."""

    guide: Guide
    num_steps: int = eqx.field(static=True)
    window: int = eqx.field(static=True)
    num_particles: int = eqx.field(static=True)
    learning_rate: float = eqx.field(static=True)
    _name: ClassVar[str] = "SVI"

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return the guide's own starting parameters."""
        return State(self.guide.start(key), History.empty(plan))

    def sample(self, model: Model, state: State, key: Key) -> Latents:
        """Return one draw from the guide."""
        return model.constrain(self.guide.draw(model, state.params, key)[0])

    def examine(self, model: Model, state: State, key: Key, count: int) -> Draws:
        """Return draws with their log density."""
        z, log_density = self.guide.draws(model, state.params, key, count)
        return Draws(z[None], log_density[None])

    def update(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Train on all the rows, from the previous parameters."""
        history = state.history.extend(batch, fade)
        log_posterior = functools.partial(history.log_posterior, model)
        rate = optax.exponential_decay(self.learning_rate, self.window, _FINAL_RATE)
        optimiser = optax.adam(rate, b2=0.99)

        def loss(params: _Params, key: Key) -> Array:
            z, log_q = self.guide.draws(model, params, key, self.num_particles)
            return (log_q - jax.vmap(log_posterior)(z)).mean()

        def step(
            carry: tuple[_Params, optax.OptState], key: Key
        ) -> tuple[tuple[_Params, optax.OptState], None]:
            params, moments = carry
            change, moments = optimiser.update(jax.grad(loss)(params, key), moments)
            moved: tuple[Any, optax.OptState] = optax.apply_updates(params, change), moments
            return select(all_finite(moved), moved, carry), None

        def window(carry: tuple[_Params, Array, Array]) -> tuple[_Params, Array, Array]:
            params, steps, _ = carry
            key_train, key_check = random.split(random.fold_in(key, steps))
            keys = random.key_array(key_train, self.window)
            (params, _), _ = jax.lax.scan(step, (params, optimiser.init(params)), keys)
            z, _ = self.guide.draws(model, params, key_check, _CHECK_DRAWS)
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
