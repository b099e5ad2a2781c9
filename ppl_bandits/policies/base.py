"""The interface that every policy implements."""

import abc
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics.types import Key
from ppl_bandits.rounds import Batch, Choice, LevelCounts, Offer, Problems


class Task(eqx.Module):
    """What a policy may know in advance about where it will play.

    Attributes
    ----------
    examples
        Rows with rewards, like those that will be met. They come from an unrelated world, and
        serve to fix shapes and to check the policy's assumptions.
    num_arms
        Arms are numbered from 0 to `num_arms - 1`.
    capacity
        The most rows that will ever be learnt.
    update_every
        Decisions between two updates.
    source
        Where the examples came from, for error messages.
    """

    examples: Batch
    num_arms: int = eqx.field(static=True)
    capacity: int = eqx.field(static=True)
    update_every: int = eqx.field(static=True)
    source: str = eqx.field(static=True, default="the environment")
    _level_counts: LevelCounts = eqx.field(static=True, default=())
    _fades: bool = eqx.field(static=True, default=False)
    """Whether rows lose weight by a clock that the caller keeps."""


class Feedback(NamedTuple):
    """The rewards that arrived since the last update.

    `decided` holds, for each row, the step (from 1) of the decision that it came from, and
    `now` the number of decisions made so far. In a world that replaces arms, `replaced` marks
    those `[num_arms]` to forget; the batch holds none of their rows.
    """

    batch: Batch
    decided: Array
    now: Array
    replaced: Array | None = None


class Policy(eqx.Module):
    """A way to choose arms: an immutable description with pure functions over its state.

    All but `prepare` run under `jit` and `vmap`, in float64.
    """

    def prepare(self, task: Task) -> "Policy":
        """Return the policy to run on `task`, or raise `ValueError` to refuse it."""
        return self

    def init(self, task: Task, key: Key) -> Any:
        """Return the state before any update, a pytree of arrays."""
        return None

    def update(self, state: Any, feedback: Feedback, key: Key) -> tuple[Any, Problems]:
        """Learn from `feedback`. An update with only padding comes before the first choice."""
        return state, {}

    @abc.abstractmethod
    def choose(self, state: Any, offer: Offer, step: Array, key: Key) -> Choice:
        """Make decision number `step` (from 1), usually by `offer.maximise(score, key)`."""

    def random_share(self, state: Any) -> Array | float:
        """Return the share of decisions made uniformly at random; `exploit` makes the rest.

        A propensity counts this share exactly, and tallies the rest.
        """
        return 0.0

    def exploit(self, state: Any, offer: Offer, step: Array, key: Key) -> Choice:
        """Make a decision that is not among the `random_share`."""
        return self.choose(state, offer, step, key)

    def grown(self, task: Task, old: "Policy", state: Any, key: Key) -> tuple[Any, Problems]:
        """Carry the state of `old`, prepared for fewer arms, over to `task`; not under a trace.

        By default each old array becomes the first corner of the new one.
        """

        def embed(new: Any, known: Any) -> Any:
            return (
                known
                if jnp.shape(new) == jnp.shape(known)
                else new.at[tuple(map(slice, known.shape))].set(known)
            )

        return jax.tree.map(embed, self.init(task, key), state), {}

    @property
    def _decision_loop(self) -> Callable[..., Any]:
        """The loop to make the decisions between two updates in."""
        return jax.lax.fori_loop

    def input_errors(self, data: Offer | Batch) -> dict[str, Array]:
        """Check an offer or a batch: each error message maps to whether it applies."""
        return {}

    objections = input_errors  # its released name

    def __init_subclass__(cls, **options: object) -> None:
        """Let a subclass define `input_errors` under either name."""
        super().__init_subclass__(**options)
        for name, other in itertools.permutations(("input_errors", "objections")):
            if name in vars(cls) and other not in vars(cls):
                setattr(cls, other, vars(cls)[name])


def check_policy(policy: object) -> None:
    """Raise unless `policy` is a policy."""
    if not isinstance(policy, Policy):
        raise ValueError(
            f"policy must be one such as pb.Thompson(model) or pb.UCB(), but got {policy!r}."
        )


def named_policies(policies: object) -> dict[str, Policy]:
    """Return policies by name, given so or as a single one."""
    named = {type(policies).__name__: policies} if isinstance(policies, Policy) else policies
    if not isinstance(named, Mapping) or not named:
        raise ValueError(
            f"policies must be a dict such as {{'ts': pb.Thompson(model)}}, but got {policies!r}."
        )
    for name, policy in named.items():
        if not isinstance(name, str) or not isinstance(policy, Policy):
            raise ValueError(
                f"policies must map names to policies, but maps {name!r} to {policy!r}. Use a "
                "string, and a policy such as pb.Thompson(model) or pb.UCB()."
            )
    return dict(named)
