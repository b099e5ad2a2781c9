"""The interface that every inference method implements."""

import abc
import dataclasses
from typing import Any, NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from ppl_bandits.inference.history import History, histories
from ppl_bandits.inference.nesting import check_nested
from ppl_bandits.inference.plan import Plan
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.sharing import in_library
from ppl_bandits.numerics.types import Key
from ppl_bandits.rounds import Batch, LastingProblem, Problems, Rows, Score

SUMMARY_DRAWS = 256
"""Draws behind a posterior mean or quantile that has no formula."""

OVERFLOW = LastingProblem(
    "An update met a number that is not finite, or a negative weight or exposure, and did not "
    "learn that row. Check the model for a division by zero or a logarithm of a non-positive "
    "input, and rescale huge features.",
    failed=True,
)


class Draws(NamedTuple):
    """Unconstrained draws `[chains, draws, dim]`, with what is needed to judge them.

    `log_density` `[chains, draws]` is the method's own, up to a constant, if it has one. `stats`
    holds a Markov chain's statistics under ArviZ's names, and is None for independent draws.
    """

    z: Any
    log_density: Any = None
    stats: dict[str, Any] | None = None


class Inference(eqx.Module):
    """An inference method: an immutable description with pure functions over its state.

    A subclass implements `init`, `update` and `sample`. The rest have general defaults, which
    a method overrides where it can do better. All but `prepare` run under `jit` and `vmap`,
    in float64.
    """

    @property
    def name(self) -> str:
        """What results call this method."""
        return type(self).__name__

    @property
    def _exact(self) -> bool:
        """Whether it is one of our own closed forms, whose draws need no check."""
        return self.name == "Conjugate" and in_library(type(self))

    def prepare(self, model: Model, plan: Plan) -> "Inference":
        """Return the method to run on `model`, or raise `ValueError` to refuse it."""
        return self

    @abc.abstractmethod
    def init(self, model: Model, plan: Plan, key: Key) -> Any:
        """Return the state before any update, a pytree of arrays."""

    @abc.abstractmethod
    def update(
        self, model: Model, state: Any, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[Any, Problems]:
        """Learn from `batch`, after multiplying the weight of all earlier rows by `fade`.

        An update always comes before the first draw, though its batch may be all padding.
        """

    @abc.abstractmethod
    def sample(self, model: Model, state: Any, key: Key) -> Latents:
        """Return one posterior draw."""

    def sample_many(self, model: Model, state: Any, key: Key, count: int) -> Latents:
        """Return `count` draws, stacked along a first axis."""
        return jax.vmap(lambda k: self.sample(model, state, k))(random.key_array(key, count))

    def examine(self, model: Model, state: Any, key: Key, count: int) -> Draws:
        """Return about `count` draws for diagnostics, which may be more than the state holds."""
        return Draws(jax.vmap(model.unconstrain)(self.sample_many(model, state, key, count))[None])

    def moments(self, model: Model, state: Any) -> tuple[Array, Array] | None:
        """Return the unconstrained mean and a `root` of the covariance, if they have a formula."""
        return None

    def grown(
        self, model: Model, plan: Plan, old: Model, state: Any, key: Key
    ) -> tuple[Any, Problems]:
        """Carry a state of `old` over to `model`, the same function with more arms."""
        for history in histories(state):
            rows, (key_init, key_update) = history.rows(), random.split(key)
            fresh = self.init(model, dataclasses.replace(plan, capacity=len(rows.weight)), key_init)
            return self.update(
                model, fresh, rows, jnp.ones(()) if plan.forgets else None, key_update
            )
        raise ValueError(f"{self.name} cannot take a new arm. Give it a method `grown`.")

    def _check_growth(self, model: Model, old: Model, state: Any, example: Batch) -> None:
        """Raise unless what has been learnt under `old` means the same under `model`."""
        if not histories(state):
            check_nested(old, model, example)

    def _params(self, state: Any) -> Array | None:
        """Return the fitted parameters, which `model.at` needs beside the draws."""
        return None

    def _rows(self, state: Any) -> Batch | None:
        """Return the rows that a state keeps, under their present weights, if it keeps any."""
        return next((history.rows() for history in histories(state)), None)

    def _pieces(self, model: Model, state: Any) -> list[tuple[Model, "Inference", Any]]:
        """Return the independent approximations within a state, whose health is judged apart."""
        return [(model, self, state)]

    def forget(self, model: Model, plan: Plan, state: Any, arms: Array, key: Key) -> Any:
        """Return the latents of the arms marked `[num_arms]` to their prior, before an update."""
        if not histories(state):
            raise ValueError(
                f"{self.name} cannot restart a replaced arm. Give it a method `forget`."
            )
        return jax.tree.map(
            lambda old, new: old.without(arms) if isinstance(old, History) else new,
            state,
            self.init(model, plan, key),
            is_leaf=lambda part: isinstance(part, History),
        )

    def scorer(self, model: Model, state: Any, key: Key, scale: Array | None) -> Score:
        """Draw once, and return the function that values any rows under that draw.

        `scale`, unless None, widens the posterior by about that factor in standard deviation.
        """
        key_draw, key_mean = random.split(key)
        latents = self.sample(model, state, key_draw)

        def score(rows: Rows) -> Array:
            value = model.value(latents, rows)
            if scale is None:
                return value
            mean = self.mean_value(model, state, rows, key_mean)
            return mean + scale * (value - mean)

        return score

    def mean_value(self, model: Model, state: Any, rows: Rows, key: Key) -> Array:
        """Return the posterior mean of each row's value."""
        return self._values(model, state, rows, key).mean(0)

    def value_quantile(self, model: Model, state: Any, rows: Rows, level: Array, key: Key) -> Array:
        """Return the posterior quantile of each row's value, at a `level` of 1/2 or more."""
        values = self._values(model, state, rows, key)
        # Past what the draws resolve, the tail is continued as a Gaussian's would be.
        resolved = jnp.minimum(level, 1 - 8 / SUMMARY_DRAWS)
        beyond: Array = values.std(0) * (ndtri(level) - ndtri(resolved))
        return jnp.quantile(values, resolved, axis=0) + beyond

    def _values(self, model: Model, state: Any, rows: Rows, key: Key) -> Array:
        draws = self.sample_many(model, state, key, SUMMARY_DRAWS)
        return jax.vmap(model.value, (0, None))(draws, rows)


class Selector(Inference):
    """A method that only picks, in `prepare`, the one that does the work."""

    def init(self, *args: Any, **named: Any) -> NoReturn:
        """Refuse to run: call `prepare`, and use the method that it returns."""
        raise TypeError(f"Call {self.name}.prepare(model, plan), and use the method it returns.")

    update = sample = init


def check_continuous(model: Model, method: str) -> None:
    """Refuse a discrete latent, for a method that moves along gradients alone."""
    for name in model.discrete:
        raise ValueError(
            f"{method} needs continuous latents, but {name!r} is discrete and shared by the rows. "
            "Use Auto() or NUTS(), which draw it by Gibbs steps."
        )


def check_curvature(model: Model, method: str) -> None:
    """Refuse a model without second derivatives, for a method that needs them."""
    nodes = model.graph.needed([site.log_prob for site in model.outputs.sites.values()])[0]
    if any(
        n.primitive.name.startswith("custom_vjp") and model.labels[n.outputs[0]].sites
        for n in nodes
    ):
        raise ValueError(
            f"{method} needs second derivatives, which a custom_vjp function such as odeint does "
            "not give. Use Auto(), NUTS() or SVI()."
        )


def check_inference(inference: object) -> None:
    """Raise unless `inference` is an inference method."""
    if not isinstance(inference, Inference):
        raise ValueError(
            f"inference must be a method such as pb.Laplace() or pb.NUTS(), with the "
            f"parentheses, but got {inference!r}."
        )
