"""Takes one row into an arm's Gaussian in NumPy: exactly, or by the step of online Laplace.

It does only the usual step. A row that could be refused, or could give a problem, is left to the
compiled update, which tells why.
"""

import math

import numpy as np
import numpyro.distributions as dist

from ppl_bandits.agent.state.compiled.form import Leaves, StateForm
from ppl_bandits.agent.state.host.designs import LARGEST, Design
from ppl_bandits.agent.state.host.learners import Bookkeeping, gaussian_places, places_in
from ppl_bandits.agent.state.packed_rows import ARM_AND_PROPENSITY, PackedBatch, as_numbers
from ppl_bandits.inference.conjugate import regression
from ppl_bandits.inference.laplace.dense import DenseLaplace
from ppl_bandits.modeling.proofs.inputs import is_the_reward
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.numerics.square_root import surely_precise
from ppl_bandits.policies.learner import Learner

_MOST_ROWS = 2  # of an exact regression, since the compiled update takes more as quickly
_STEEP = 1e12  # the most by which a variance may fall
_SATURATED = 30  # log odds, near which NumPyro starts to clamp a probability
_MOST_STEPS = 60
_PRECISION = 1e-9  # of a mode, in standard deviations


class Steps:
    """The steps of a model that reads one affine number of an arm's latents in each row."""

    def __init__(self, design: Design, form: StateForm) -> None:
        gaussian = gaussian_places(form)
        assert gaussian is not None
        self._design = design
        self._mean = int(gaussian.mean)
        self._root = int(gaussian.root)
        self._bookkeeping = Bookkeeping(form)
        state = places_in(form).posterior
        self._sums = None
        """In an exact regression, the places of the sums that a learnt noise would need."""
        if isinstance(state, regression.State):
            self._sums = int(state.observations), int(state.squared_error)

    @classmethod
    def of(cls, learner: Learner, form: StateForm) -> "Steps | None":
        """Return a learner's steps, if its likelihood is proved to be Normal or logistic."""
        model = learner.model
        method = learner.inference
        gaussian = gaussian_places(form)
        if gaussian is None or learner.forgets or len(model.observed) != 1:
            return None
        (name,) = model.observed
        site = model.outputs.sites[name]
        family = model.forms[name].family
        if site.weight is not None or model.forms[name].altered:
            return None
        if model.graph.size(site.log_prob) != 1 or not is_the_reward(model, site.value):
            return None
        variable = None
        if type(method) is regression.LinearGaussian and family is dist.Normal:
            variable = site.residual
        elif type(method) is DenseLaplace and method.online and not method.diagonal:
            is_logistic = family in (dist.BernoulliLogits, dist.BernoulliProbs)
            variable = structure(model).predictor if is_logistic else None
        if variable is None:
            return None
        design = Design.of(model, gaussian.blocks, variable, form.layout, with_reward=True)
        return None if design is None else cls(design, form)

    def updated(self, leaves: Leaves, batch: PackedBatch, now: int) -> Leaves | None:
        """Return the state after a batch whose weights are 1, or None to leave that undone."""
        if batch.size == 1:
            return self._after_row(leaves, batch, now)
        if self._sums is None or batch.size > _MOST_ROWS:  # Laplace takes several rows jointly
            return None
        for row in batch.each():
            after = self._after_row(leaves, row, now)
            if after is None:
                return None
            leaves = after
        return leaves

    def _after_row(self, leaves: Leaves, batch: PackedBatch, now: int) -> Leaves | None:
        arm, _ = ARM_AND_PROPENSITY.unpack_from(batch.rows)
        row = self._design.row(batch.rows[ARM_AND_PROPENSITY.size :] + batch.rewards)
        if row is None:
            return None
        means = np.array(leaves[self._mean])
        roots = np.array(leaves[self._root])
        mean = means[arm]
        root = roots[arm]
        terms = row.dot(self._design.matrices[arm])
        slope = terms[:-1]
        projection = slope.dot(root)
        variance = float(projection.dot(projection))
        centre = float(slope.dot(mean) + terms[-1])
        if not (variance < _STEEP and abs(centre) < LARGEST):
            return None

        new = self._bookkeeping.after_update(leaves, now)
        if self._sums is None:
            found = _logistic_step(centre, variance, *as_numbers(batch.rewards))
            if found is None:
                return None
            pull, curvature = found
            precise = surely_precise(mean, root, slope, variance, curvature)
        else:  # the number is the standardised residual
            pull = -centre / (1 + variance)
            curvature = 1.0
            of_count, of_error = self._sums
            count = new[of_count] = np.array(leaves[of_count])
            error = new[of_error] = np.array(leaves[of_error])
            precise = surely_precise(mean, root, slope, variance, curvature, count.item(arm))
            count[arm] += 1
            error[arm] -= centre * pull
        if not precise:
            return None

        # Potter's update, as in `shrink_root`.
        narrowing = 1 + curvature * variance
        along = root.dot(projection)
        mean += pull * along
        root -= (curvature / (narrowing + math.sqrt(narrowing)) * along)[:, None] * projection
        new[self._mean] = means
        new[self._root] = roots
        return new


def _logistic_step(centre: float, variance: float, reward: float) -> tuple[float, float] | None:
    """Return how many variances a reward moves the mode of the log odds, and the curvature."""
    if reward not in (0, 1) or abs(centre) > _SATURATED:
        return None
    low, high = sorted((0.0, reward - _chance(centre)))
    pull = 0.0
    for _ in range(_MOST_STEPS):
        chance = _chance(centre + variance * pull)
        curvature = chance * (1 - chance)
        excess = pull + chance - reward
        if abs(excess) * math.sqrt(variance + 1) < _PRECISION:
            return pull, curvature
        if excess > 0:
            high = pull
        else:
            low = pull
        newton = pull - excess / (1 + variance * curvature)
        # A step that leaps across the bend of the curve can leap back again for ever.
        is_short = low <= newton <= high and abs(newton - pull) * variance < 2
        pull = newton if is_short else (low + high) / 2
    return None


def _chance(log_odds: float) -> float:
    return 0.5 + 0.5 * math.tanh(log_odds / 2)
