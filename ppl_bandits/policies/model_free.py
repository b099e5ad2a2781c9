"""Policies that need no model."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ppl_bandits.numerics.batching import add_at
from ppl_bandits.policies.base import Feedback, Policy, Task
from ppl_bandits.policies.reward_transforms import any_outside_unit_interval, single_reward
from ppl_bandits.rounds import Batch, Choice, Offer, Problems
from ppl_bandits.tracing.compiling import once
from ppl_bandits.types import Key


class Uniform(Policy[None]):
    """Play a uniformly random eligible arm.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policies = {"ts": pb.Thompson(pb.models.bernoulli), "random": pb.Uniform()}
    """

    def choose(self, state: None, offer: Offer, step: Array, key: Key) -> Choice:
        """Choose at random."""
        return offer.maximise(lambda rows: jnp.zeros(len(rows.arm)), key, explore=True)

    def random_share(self, state: None) -> float:
        """Return 1."""
        return 1.0


class Tally(NamedTuple):
    """Each arm's total reward and plays; its birth; and the last update's clock and tie-break."""

    total: Array
    plays: Array
    born: Array
    now: Array
    key: Key


def ucb_index(total: Array, plays: Array, age: Array) -> Array:
    """Return Chapelle and Li's index, which is infinite for an arm not yet played."""
    mean = total / plays
    bonus = jnp.log(jnp.maximum(age, 1)) / plays
    return jnp.where(plays > 0, mean + jnp.sqrt(mean * bonus) + bonus, jnp.inf)


class UCB(Policy[Tally]):
    """The upper confidence bound of Chapelle and Li (2011), for rewards in [0, 1].

    An arm with total reward k in m plays scores k/m + sqrt((k/m) ln t / m) + ln t / m, where t
    is the arm's age in decisions. The choice holds from one update to the next, ties included.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policies = {"ts": pb.Thompson(pb.models.bernoulli), "ucb": pb.UCB()}
    """

    def prepare(self, task: Task) -> Policy:
        """Refuse rewards that are not single numbers from 0 to 1."""
        reward = task.examples.reward
        if isinstance(reward, dict) or reward.ndim != 1:
            raise ValueError("UCB needs one number as each reward. Use BayesUCB with a model.")
        if task.examples.rows.slate is not None:
            raise ValueError(
                "UCB needs a reward for each arm, but gets one for a whole slate. Use BayesUCB "
                "with a model that names `slate`."
            )
        for message, applies in once(self.input_errors, task.examples).items():
            if applies:
                raise ValueError(message)
        return self

    def init(self, task: Task, key: Key) -> Tally:
        """Return empty counts."""
        return Tally(
            jnp.zeros(task.num_arms),
            jnp.zeros(task.num_arms),
            jnp.zeros(task.num_arms, int),
            jnp.zeros((), int),
            key,
        )

    def update(self, state: Tally, feedback: Feedback, key: Key) -> tuple[Tally, Problems]:
        """Count the rewards, and fix the clock and the tie-break until the next update."""
        arm = jnp.asarray(feedback.batch.rows.arm)
        weight = jnp.asarray(feedback.batch.weight)
        reward = single_reward(feedback.batch)
        total, plays, born = state[:3]
        if (replaced := feedback.replaced) is not None:
            total = total * ~replaced
            plays = plays * ~replaced
            born = jnp.where(replaced, feedback.now, born)
        total = add_at(total, arm, weight * reward)
        plays = add_at(plays, arm, weight)
        return Tally(total, plays, born, feedback.now, key), {}

    def grown(self, task: Task, old: Policy, state: Tally, key: Key) -> tuple[Tally, Problems]:
        """Add arms whose age starts now."""
        wider = super().grown(task, old, state, key)[0]
        return self._with_newborn(wider, len(state.born)), {}

    def _with_newborn(self, state: Tally, first: int) -> Tally:
        """Start the age of the arms from `first` on."""
        new = jnp.arange(len(state.born)) >= first
        return state._replace(born=jnp.where(new, state.now, state.born))

    def choose(self, state: Tally, offer: Offer, step: Array, key: Key) -> Choice:
        """Choose the highest index."""
        return offer.maximise(
            lambda rows: ucb_index(
                state.total[rows.arm], state.plays[rows.arm], state.now - state.born[rows.arm]
            ),
            state.key,
        )

    def input_errors(self, data: Offer | Batch) -> dict[str, Array]:
        """Object to a reward outside [0, 1]."""
        if isinstance(data, Offer):
            return {}
        message = "UCB needs rewards in [0, 1]. Rescale them, or use BayesUCB with a model."
        return {message: any_outside_unit_interval(data)}
