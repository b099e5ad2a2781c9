"""The interface that every inference method implements."""

import abc
import dataclasses
import enum
from typing import Any, ClassVar, Generic, NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from ppl_bandits.inference.history import History, histories
from ppl_bandits.inference.nesting import check_nested
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.numerics import random
from ppl_bandits.rounds import Batch, Problem, Problems, Rows, Score
from ppl_bandits.types import Key, StateT

SUMMARY_DRAWS = 256
"""Draws behind a posterior mean or quantile that has no formula."""

OVERFLOW = Problem(
    "An update met a number that is not finite, or a negative weight or exposure, and did not "
    "learn that row. Check the model for a division by zero or a logarithm of a non-positive "
    "input, and rescale huge features.",
    failed=True,
    code="update.overflow",
    lasting=True,
)


class Draws(NamedTuple):
    """Posterior draws, with what is needed to judge them.

    Attributes
    ----------
    z
        The draws in unconstrained space, as `[chains, draws, dim]`.
    log_density
        The method's own log density of each draw `[chains, draws]`, up to a constant, or None if it
        has none.
    stats
        A Markov chain's statistics under ArviZ's names, or None for independent draws.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> import numpy as np
    >>> pb.extend.Draws(np.zeros((4, 100, 2))).z.shape
    (4, 100, 2)
    """

    z: Array
    log_density: Array | None = None
    stats: dict[str, Array] | None = None


class Checks(enum.Enum):
    """Which checks a method's draws call for."""

    NONE = enum.auto()
    """A closed form."""
    CHAINS = enum.auto()
    """Markov chains, which are judged by their mixing. Each refit makes the cheaper checks."""
    VALUES = enum.auto()
    """The same, but judged by their predictions, since their latents may rotate."""
    REFITS = enum.auto()
    """An approximation that checks itself at each refit, so that a simulation need not."""
    MOVES = enum.auto()
    """Any other draws, whose error shows only under exact moves."""


class Piece(NamedTuple):
    """An independent approximation within a state, whose health is judged apart."""

    model: Model
    method: "Inference"
    state: Any


class Inference(eqx.Module, Generic[StateT]):
    """An inference method: an immutable description with pure functions over its state.

    A subclass implements `init`, `update` and `sample`. The rest have general defaults, which
    a method overrides where it can do better. All but `prepare` run under `jit` and `vmap`,
    in float64.

    For a type checker, name the type of the state in the base class, as in `pb.Inference[MyState]`.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> import jax, jax.numpy as jnp
    >>> class Grid(pb.Inference):
    ...     "For a model with a single latent."
    ...     def points(self):
    ...         return jnp.linspace(-6, 6, 601)[:, None]
    ...     def init(self, model, plan, key):
    ...         return jnp.zeros(601)
    ...     def update(self, model, state, batch, fade, key):
    ...         new = jax.vmap(model.log_likelihood, (0, None))(self.points(), batch)
    ...         return (state if fade is None else fade * state) + new, {}
    ...     def sample(self, model, state, key):
    ...         log_posterior = state + jax.vmap(model.log_prior)(self.points())
    ...         return model.constrain(self.points()[jax.random.categorical(key, log_posterior)])
    >>> Grid().name
    'Grid'
    """

    _name: ClassVar[str] = ""
    _checks: ClassVar[Checks] = Checks.MOVES

    @property
    def name(self) -> str:
        """What results call this method."""
        return self._name or type(self).__name__

    @property
    def _exact(self) -> bool:
        """Whether it is made of our own closed forms, whose draws need no check."""
        return self._checks is Checks.NONE

    @property
    def _diagonal(self) -> bool:
        """Whether it leaves out correlations that another of its settings would keep."""
        return False

    def _unchecked(self, model: Model) -> list[str]:
        """Return a sentence for each thing that it would check in a smaller model."""
        return []

    def prepare(self, model: Model, plan: Plan) -> "Inference":
        """Return the method to run on `model`, or raise `ValueError` to refuse it.

        Parameters
        ----------
        model
            The reward model.
        plan
            How the posterior will be used, so that the state can be sized.

        Returns
        -------
        Inference
            The method that does the work. By default it is this one.
        """
        return self

    @abc.abstractmethod
    def init(self, model: Model, plan: Plan, key: Key) -> StateT:
        """Return the state before any update.

        Parameters
        ----------
        model
            The reward model.
        plan
            How the posterior will be used, so that the state can be sized.
        key
            A JAX random key.

        Returns
        -------
        StateT
            A pytree of arrays of fixed shapes.
        """

    @abc.abstractmethod
    def update(
        self, model: Model, state: StateT, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[StateT, Problems]:
        """Learn from `batch`, after multiplying the weight of all earlier rows by `fade`.

        An update always comes before the first draw, though its batch may be all padding.

        Parameters
        ----------
        model
            The reward model.
        state
            The state that `init` or the last update returned.
        batch
            The new rows, with their rewards and weights. Those of weight 0 are padding.
        fade
            The factor by which all earlier rows lose weight, or None if nothing is forgotten.
        key
            A JAX random key.

        Returns
        -------
        state : StateT
            The new state.
        problems : dict
            For each `Problem` that was checked, a boolean that is true if it occurred.
        """

    @abc.abstractmethod
    def sample(self, model: Model, state: StateT, key: Key) -> Latents:
        """Return one posterior draw.

        Parameters
        ----------
        model
            The reward model.
        state
            The state that the last update returned.
        key
            A JAX random key.

        Returns
        -------
        dict
            The value of each latent, by name, as the model samples it.
        """

    def sample_many(self, model: Model, state: StateT, key: Key, count: int) -> Latents:
        """Return `count` draws, stacked along a first axis.

        Parameters
        ----------
        model
            The reward model.
        state
            The state that the last update returned.
        key
            A JAX random key.
        count
            The number of draws.

        Returns
        -------
        dict
            An array `[count, ...]` for each latent, by name.
        """
        return jax.vmap(lambda k: self.sample(model, state, k))(random.key_array(key, count))

    def examine(self, model: Model, state: StateT, key: Key, count: int) -> Draws:
        """Return about `count` draws for diagnostics, which may be more than the state holds.

        Parameters
        ----------
        model
            The reward model.
        state
            The state that the last update returned.
        key
            A JAX random key.
        count
            The number of draws.

        Returns
        -------
        Draws
            Unconstrained draws, with any density or chain statistics that the method has.
        """
        return Draws(jax.vmap(model.unconstrain)(self.sample_many(model, state, key, count))[None])

    def moments(self, model: Model, state: StateT) -> tuple[Array, Array] | None:
        """Return the unconstrained mean and a `root` of the covariance, if they have a formula.

        Parameters
        ----------
        model
            The reward model.
        state
            The state that the last update returned.

        Returns
        -------
        tuple of jax.Array or None
            The mean `[dim]`, and a matrix `root` such that the covariance is `root @ root.T`. The
            default is None, which says that there is no formula.
        """
        return None

    def grown(
        self, model: Model, plan: Plan, old: Model, state: StateT, key: Key
    ) -> tuple[StateT, Problems]:
        """Carry a state of `old` over to `model`, the same function with more arms.

        Parameters
        ----------
        model
            The reward model.
        plan
            How the posterior will be used, so that the state can be sized.
        old
            The model that `state` was learnt under.
        state
            The state that the last update returned.
        key
            A JAX random key.

        Returns
        -------
        state : StateT
            The new state.
        problems : dict
            For each `Problem` that was checked, a boolean that is true if it occurred.
        """
        for history in histories(state):
            rows = history.rows()
            key_init, key_update = random.split(key)
            fresh = self.init(model, dataclasses.replace(plan, capacity=len(rows.weight)), key_init)
            return self.update(
                model, fresh, rows, jnp.ones(()) if plan.forgets else None, key_update
            )
        raise ValueError(f"{self.name} cannot take a new arm. Give it a method `grown`.")

    def _check_growth(self, model: Model, old: Model, state: StateT, example: Batch) -> None:
        """Raise unless what has been learnt under `old` means the same under `model`."""
        if not histories(state):
            check_nested(old, model, example)

    def _params(self, state: StateT) -> Array | None:
        """Return the fitted parameters, which `model.at` needs beside the draws."""
        return None

    def _rows(self, state: StateT) -> Batch | None:
        """Return the rows that a state keeps, under their present weights, if it keeps any."""
        return next((history.rows() for history in histories(state)), None)

    def _watched(self, model: Model, state: StateT, key: Key) -> Array:
        """Return the quantities `[chains, draws, quantities]` that `Checks.VALUES` judges."""
        raise NotImplementedError

    def _pieces(self, model: Model, state: StateT) -> list[Piece]:
        """Return the independent approximations within a state, each with its own method."""
        return [Piece(model, self, state)]

    def forget(self, model: Model, plan: Plan, state: StateT, arms: Array, key: Key) -> StateT:
        """Return the latents of replaced arms to their prior, before an update.

        Parameters
        ----------
        model
            The reward model.
        plan
            How the posterior will be used, so that the state can be sized.
        state
            The state that the last update returned.
        arms
            Booleans `[num_arms]`, which are true for the arms that were replaced.
        key
            A JAX random key.

        Returns
        -------
        StateT
            The state without what was learnt of those arms.
        """
        if not histories(state):
            raise ValueError(
                f"{self.name} cannot restart a replaced arm. Give it a method `forget`."
            )
        kept: StateT = jax.tree.map(
            lambda old, new: old.without(arms) if isinstance(old, History) else new,
            state,
            self.init(model, plan, key),
            is_leaf=lambda part: isinstance(part, History),
        )
        return kept

    def scorer(self, model: Model, state: StateT, key: Key, scale: Array | None) -> Score:
        """Draw once, and return the function that values any rows under that draw.

        Parameters
        ----------
        model
            The reward model.
        state
            The state that the last update returned.
        key
            A JAX random key.
        scale
            A factor that widens the posterior by about that much in standard deviation, or None.

        Returns
        -------
        callable
            A function from `Rows` to their values `[rows]`.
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

    def mean_value(self, model: Model, state: StateT, rows: Rows, key: Key) -> Array:
        """Return the posterior mean of each row's value.

        Parameters
        ----------
        model
            The reward model.
        state
            The state that the last update returned.
        rows
            The rows to value.
        key
            A JAX random key.

        Returns
        -------
        jax.Array
            One number for each row.
        """
        return self._values(model, state, rows, key).mean(0)

    def value_quantile(
        self, model: Model, state: StateT, rows: Rows, level: Array, key: Key
    ) -> Array:
        """Return a posterior quantile of each row's value.

        Parameters
        ----------
        model
            The reward model.
        state
            The state that the last update returned.
        rows
            The rows to value.
        level
            The level of the quantile, which is 1/2 or more.
        key
            A JAX random key.

        Returns
        -------
        jax.Array
            One number for each row.
        """
        values = self._values(model, state, rows, key)
        # Past what the draws resolve, the tail is continued as a Gaussian's would be.
        resolved = jnp.minimum(level, 1 - 8 / SUMMARY_DRAWS)
        beyond: Array = values.std(0) * (ndtri(level) - ndtri(resolved))
        return jnp.quantile(values, resolved, axis=0) + beyond

    def _related_values(
        self, model: Model, state: StateT, rows: Rows, key: Key, count: int
    ) -> list[Array] | None:
        """Return the values of a decision's rows under at least `count` draws that share work.

        Each is a draw as `scorer` makes it, but they need not be independent. They come in arrays
        `[kinds, draws, rows]` of one shape. None says that there is no such shortcut.
        """
        return None

    def _values(self, model: Model, state: StateT, rows: Rows, key: Key) -> Array:
        draws = self.sample_many(model, state, key, SUMMARY_DRAWS)
        return jax.vmap(model.value, (0, None))(draws, rows)


class Selector(Inference):
    """A method that only picks, in `prepare`, the one that does the work."""

    def init(self, *args: object, **named: object) -> NoReturn:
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
    if not model.has_curvature:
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
