"""Thompson sampling."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.base import SUMMARY_DRAWS
from ppl_bandits.modeling.reading.isolation import isolated
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.posterior_policy import PosteriorPolicy, Scored, Values
from ppl_bandits.policies.predictors import Predictor
from ppl_bandits.policies.reward_transforms import BernoulliTrial, Forecast, RewardTransform
from ppl_bandits.system.arguments import check_choice, check_number
from ppl_bandits.tracing.compiling import once
from ppl_bandits.tracing.graph import Traced
from ppl_bandits.types import HostArray, Key

Schedule = Callable[[Array], Array | float]
"""Gives the `scale` at each step, from 1."""


def _check_scale(scale: float | Schedule) -> float | Schedule:
    return scale if callable(scale) else check_number("scale", scale, above=True)


class Thompson(PosteriorPolicy):
    """Play the arm that is best under a fresh posterior draw (Thompson, 1933).

    Every decision gets its own draw, shared by all of its arms. Ties are broken at random.

    Parameters
    ----------
    model
        A NumPyro reward model.
    inference
        How to get posterior draws.
    scale
        Widens or sharpens the posterior by about this factor in standard deviation. A
        Gaussian's sd is multiplied; a Beta's, Gamma's or Dirichlet's parameters are divided by
        `scale**2`; otherwise a drawn value v becomes m + scale * (v - m), with m its posterior
        mean. It may be a function of the step (from 1), written with `jax.numpy`.
    optimistic
        Never score an arm below the posterior mean of its value.
    floor
        The share of decisions spread evenly over the eligible arms.
    discount
        A row weighs `discount ** (decisions made since its own)`. The prior never fades.
    bernoulli_trial
        Take any rewards in [0, 1] with a model of 0 and 1: each is learnt as a coin that shows 1
        with that probability (Agrawal and Goyal, 2012).
    predictor
        An online regressor from `pb.predictors`. The model, usually `models.linear`, then learns
        its forecast of each reward in place of the reward.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.Thompson(pb.models.bernoulli, floor=0.01)
    """

    scale: float | Schedule = eqx.field(default=1.0, converter=_check_scale)
    optimistic: bool = eqx.field(default=False, static=True)
    bernoulli_trial: bool = eqx.field(default=False, static=True, kw_only=True)
    predictor: Predictor | None = eqx.field(default=None, kw_only=True)

    def __check_init__(self) -> None:
        check_choice("optimistic", self.optimistic, (False, True))
        check_choice("bernoulli_trial", self.bernoulli_trial, (False, True))
        if not isinstance(self.predictor, Predictor | None):
            raise ValueError(
                f"predictor must be one such as pb.predictors.Ridge(), but got {self.predictor!r}."
            )
        if self.bernoulli_trial and self.predictor is not None:
            raise ValueError("bernoulli_trial and predictor both replace the reward. Choose one.")
        if self.discount < 1 and self.predictor is not None:
            raise ValueError(
                "discount does not reach a predictor, which would keep forecasting the past. "
                "Leave it at 1, and let the predictor's own update forget."
            )

    def prepare(self, task: Task) -> Policy:
        """Read the model and settle the inference method."""
        scale: HostArray | Traced | None = None if self.scale == 1 else np.asarray(self.scale)
        if callable(self.scale):
            scale = _schedule(self.scale, task.capacity)
        needs_mean = self.optimistic or scale is not None
        draws = max(task.update_every, SUMMARY_DRAWS // 4 if needs_mean else 1)
        transform: RewardTransform | None = BernoulliTrial() if self.bernoulli_trial else None
        if self.predictor is not None:
            if task._fades:
                raise ValueError(
                    "half_life does not reach a predictor, which would keep forecasting the past. "
                    "Leave one of them out."
                )
            transform = Forecast(self.predictor._for_levels(task._level_counts))
        count = 0 if type(self).score is Thompson.score else self.draws
        rule = Scored.of(self, count, scale=scale, predictor=None, floor=0.0, discount=1.0)
        return self._learner(
            task,
            rule,
            max(draws, count),
            explore=self.floor,
            discount=self.discount,
            transform=transform,
        )

    @property
    def _plays_one_draw(self) -> bool:
        return type(self).score is Thompson.score and self.scale is None and not self.optimistic

    def score(self, values: Values, key: Key) -> Array:
        """Return the values under one fresh draw."""
        scale: Array | float | None = (
            self.scale(values.step) if callable(self.scale) else self.scale
        )
        # A schedule may touch 0, as sqrt(log(step)) does at first.
        width = None if scale is None else jnp.where(scale < 0, jnp.nan, jnp.maximum(scale, 1e-8))
        drawn = values.draw(key, width)
        return jnp.maximum(drawn, values.mean) if self.optimistic else drawn


def _schedule(function: Schedule, last: int) -> Traced:
    """Trace a scale schedule, and check it at steps spread over the run."""
    copy = isolated(function)
    schedule = Traced(lambda step: jnp.asarray(copy(step), float), jax.ShapeDtypeStruct((), int))
    steps = np.unique(np.geomspace(1, max(last // 2, 1), 64).astype(int))
    scales = np.asarray(once(jax.vmap(schedule), steps))
    for step, scale in zip(steps, scales, strict=True):
        check_number(f"scale({step})", scale.tolist())
    return schedule
