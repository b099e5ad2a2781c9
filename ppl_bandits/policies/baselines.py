"""Policies that use a model's posterior without sampling from it."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.auto import Auto
from ppl_bandits.inference.base import SUMMARY_DRAWS, Inference
from ppl_bandits.inference.conjugate.method import Conjugate
from ppl_bandits.inference.conjugate.regression import LinearGaussian, State
from ppl_bandits.inference.gaussian import GaussianInference
from ppl_bandits.numerics.random import key_from_seed
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import Learner, LearnerState, ModelPolicy, Rule
from ppl_bandits.rounds import Rows, Score
from ppl_bandits.system.arguments import number_field
from ppl_bandits.tracing.compiling import once
from ppl_bandits.types import Key, ModelFunction, Numbers


class Greedy(ModelPolicy):
    """Play the arm whose value has the highest posterior mean.

    Parameters
    ----------
    model
        A NumPyro reward model.
    inference
        How to get the posterior.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.Greedy(pb.models.bernoulli)
    """

    model: ModelFunction = eqx.field(static=True)
    inference: Inference = eqx.field(default_factory=Auto)

    def prepare(self, task: Task) -> Policy:
        """Read the model and settle the inference method."""
        return self._learner(task, _Mean(), SUMMARY_DRAWS // 4)


class EpsilonGreedy(ModelPolicy):
    """Play a uniformly random eligible arm with probability `epsilon`, and else greedily.

    Parameters
    ----------
    model
        A NumPyro reward model.
    epsilon
        The share of decisions that are made at random, from 0 to 1.
    inference
        How to get the posterior.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.EpsilonGreedy(pb.models.bernoulli, epsilon=0.1)
    """

    model: ModelFunction = eqx.field(static=True)
    epsilon: float = number_field("epsilon", 0.01, 1.0)
    inference: Inference = eqx.field(default_factory=Auto)

    def prepare(self, task: Task) -> Policy:
        """Read the model and settle the inference method."""
        return self._learner(task, _Mean(), SUMMARY_DRAWS // 4, explore=self.epsilon)


class LinUCB(ModelPolicy):
    """Play the arm with the highest mean + `alpha` * sd of its linear predictor.

    For a logistic model that is the logit. Where the value is not proved to rise with an affine
    term, the value itself is linearised at the posterior mean. The posterior must be Gaussian:
    an exact linear-Gaussian one, `Laplace`, or `SVI` with a named guide.

    Parameters
    ----------
    model
        A NumPyro reward model with no `numpyro.param`.
    alpha
        How many posterior standard deviations are added to the mean.
    inference
        How to get the posterior, which must be Gaussian.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.LinUCB(pb.models.linear, alpha=2.0)
    """

    model: ModelFunction = eqx.field(static=True)
    alpha: float = number_field("alpha", 1.0)
    inference: Inference = eqx.field(default_factory=Auto)

    def prepare(self, task: Task) -> Policy:
        """Read the model, and refuse a posterior that is not Gaussian."""
        learner = self._learner(task, _Bound(np.asarray(self.alpha)), 1)
        _check_no_params(learner, "LinUCB")
        if not isinstance(learner.inference, GaussianInference):
            raise ValueError(
                f"LinUCB needs a Gaussian posterior, which {learner.inference.name} does not "
                "give for this model. Pass inference=Laplace(), or use BayesUCB."
            )
        return learner


class OFUL(ModelPolicy):
    """Optimism over a confidence ellipsoid (Abbasi-Yadkori, Pál and Szepesvári, 2011).

    It is `LinUCB` on an exact linear-Gaussian posterior, at a width that holds for the whole run.
    With noise R and prior `N(0, R^2 I)`, the bonus is `(R sqrt(ln det B + 2 ln(1 / delta)) + norm)
    * sqrt(x' inv(B) x)`, where `B = I + sum(x x')`.

    Parameters
    ----------
    model
        A linear model with known noise, such as `pb.models.linear`.
    delta
        The width holds with probability 1 - `delta`.
    norm
        A bound on the distance of the true weights from their prior mean.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.OFUL(pb.models.linear, delta=0.01)
    """

    model: ModelFunction = eqx.field(static=True)
    delta: float = number_field("delta", 0.05, 1.0, above=True)
    norm: float = number_field("norm", 1.0)

    @property  # type: ignore[misc]
    def inference(self) -> Inference:  # type: ignore[override]
        """Always `Conjugate`."""
        return Conjugate()

    def prepare(self, task: Task) -> Policy:
        """Read the model, and refuse one that is not linear-Gaussian with known noise."""
        learner = self._learner(task, _Mean(), 1)
        _check_no_params(learner, "OFUL")
        if not isinstance(learner.inference, LinearGaussian):
            raise ValueError(
                "OFUL needs a linear model with known noise, such as pb.models.linear."
            )
        prior: object = once(Learner.init, learner, task, key_from_seed(0)).posterior
        assert isinstance(prior, State)
        spreads = np.linalg.svd(prior.gaussian.root, compute_uv=False)
        start = 2 * (np.log(spreads).sum() - np.log(self.delta))
        rule = _Ellipsoid(np.asarray(start), np.asarray(self.norm / spreads.min()))
        return dataclasses.replace(learner, rule=rule)


class BayesUCB(ModelPolicy):
    """Play the arm with the highest posterior quantile of its value.

    The level at step t is 1 - 1/t, and at least 1/2 (Kaufmann, Cappé and Garivier, 2012).

    Parameters
    ----------
    model
        A NumPyro reward model.
    inference
        How to get the posterior.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.BayesUCB(pb.models.bernoulli)
    """

    model: ModelFunction = eqx.field(static=True)
    inference: Inference = eqx.field(default_factory=Auto)

    def prepare(self, task: Task) -> Policy:
        """Read the model and settle the inference method."""
        return self._learner(task, _Quantile(), SUMMARY_DRAWS // 2)


def _check_no_params(learner: Learner, policy: str) -> None:
    if learner.model.param_shapes:
        raise ValueError(
            f"{policy} needs fixed features, but the model has a numpyro.param. Make it a "
            "constant, or use Thompson or BayesUCB."
        )


class _Mean(Rule):
    def score(
        self, learner: Learner, state: LearnerState, step: Array, key: Key, eligible: Array | None
    ) -> Score:
        inference = learner.inference
        model = learner.model
        return lambda rows: inference.mean_value(model, state.posterior, rows, state.key)


class _Bound(Rule):
    alpha: Numbers

    def score(
        self, learner: Learner, state: LearnerState, step: Array, key: Key, eligible: Array | None
    ) -> Score:
        def bound(rows: Rows) -> Array:
            assert isinstance(learner.inference, GaussianInference)
            mean, sd = learner.inference.predictor(learner.model, state.posterior, rows)
            upper: Array = mean + self.alpha * sd
            return upper

        return bound


class _Ellipsoid(Rule):
    start: Numbers
    """The prior's log determinant, plus 2 ln(1 / delta)."""
    bias: Numbers

    def score(
        self, learner: Learner, state: LearnerState, step: Array, key: Key, eligible: Array | None
    ) -> Score:
        posterior: object = state.posterior
        assert isinstance(posterior, State)
        now = 2 * jnp.linalg.slogdet(posterior.gaussian.root)[1].sum()
        width = jnp.sqrt(jnp.maximum(self.start - now, 0)) + self.bias
        return _Bound(width).score(learner, state, step, key, eligible)


class _Quantile(Rule):
    def score(
        self, learner: Learner, state: LearnerState, step: Array, key: Key, eligible: Array | None
    ) -> Score:
        inference = learner.inference
        model = learner.model
        level = 1 - 1 / jnp.maximum(step, 2)
        return lambda rows: inference.value_quantile(model, state.posterior, rows, level, key)
