"""Finds in NumPy the mean and sd of each arm's linear predictor, where the arms are independent."""

import math
import sys

import numpy as np

from ppl_bandits.agent.state.compiled.form import Leaves, StateForm
from ppl_bandits.agent.state.host.designs import Design
from ppl_bandits.agent.state.host.learners import gaussian_places
from ppl_bandits.agent.state.packed_rows import Words
from ppl_bandits.inference.gaussian import BlockGaussian, GaussianInference
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.policies.learner import Learner
from ppl_bandits.types import Floats, Integers

Moments = tuple[Floats, Floats]
"""Means and standard deviations."""

_SDS = 10  # which no draw exceeds
_LARGEST = 1e300
_LARGEST_EXPONENT = 700
_TO_ZERO = math.log(sys.float_info.min)
_TO_ONE = -math.log(sys.float_info.epsilon / 2)
_DISTINCT = {"exp": (_TO_ZERO, math.inf), "logistic": (_TO_ZERO, _TO_ONE)}
"""Beyond these, a link rounds every predictor to one value."""


class Predictors:
    """The Gaussian posterior of a number that rises with each arm's value."""

    def __init__(
        self, places: BlockGaussian, design: Design, form: StateForm, link: str | None
    ) -> None:
        self._mean = int(places.mean)
        self._root = int(places.root)
        self._design = design
        self._is_float = form.layout.context.kind_of_words() == "f"
        self.size = places.blocks.size
        """The number of latents that an arm has."""
        self.limit = _LARGEST_EXPONENT if link == "exp" else _LARGEST
        """Up to here, a predictor gives a finite value."""
        self.distinct = _DISTINCT.get(link or "")
        """Any range outside which predictors tie, as their values do in compiled code."""

    @classmethod
    def of(cls, learner: Learner, form: StateForm) -> "Predictors | None":
        """Return a learner's predictors, if they are proved to rank its arms."""
        model = learner.model
        if type(learner.inference).scorer is not GaussianInference.scorer:
            return None
        places = gaussian_places(form)
        if places is None or (variable := structure(model).value_predictor) is None:
            return None
        design = Design.of(model, places.blocks, variable, form.layout, with_reward=False)
        if design is None:
            return None
        return cls(places, design, form, model.labels[model.outputs.value].link)

    def of_one(self, leaves: Leaves, arms: Integers | None, context: bytes) -> Moments | None:
        """Return the moments `[arms]` in one context, unless that has a gap or a huge number.

        With no `arms`, they are those of all the model's.
        """
        row = self._design.row(context)
        if row is None:
            return None
        mean, root = self._blocks(leaves, arms)
        if (shared := self._design.shared) is not None:
            terms = row.dot(shared)
            slope = terms[:-1]
            centre = mean.dot(slope) + terms[-1]
            direction = slope @ root
        else:
            terms = row @ self._matrices(arms)
            centre = np.vecdot(terms[:, :-1], mean) + terms[:, -1]
            direction = (terms[:, None, :-1] @ root)[:, 0]
        return centre, np.sqrt(np.vecdot(direction, direction))

    @np.errstate(all="ignore")  # `stay_finite` tells
    def of_many(self, leaves: Leaves, arms: Integers | None, contexts: Words) -> Moments:
        """Return the moments `[arms, requests]` in many contexts."""
        mean, root = self._blocks(leaves, arms)
        matrices = self._matrices(arms)
        slopes = matrices[..., :-1]
        numbers = contexts.view(np.float64)
        if not self._is_float.all():
            numbers = np.where(self._is_float, numbers, contexts.view(np.int64))
        rows = np.ones((matrices.shape[1], len(contexts)))
        rows[:-1] = numbers.T
        centre = (np.vecdot(slopes, mean[:, None]) + matrices[..., -1]) @ rows
        variance = np.empty_like(centre)
        # One arm at a time, so that its directions stay in the processor's cache.
        for own, matrix in zip(variance, (slopes @ root).mT, strict=True):
            directions = matrix @ rows
            np.einsum("sr,sr->r", directions, directions, out=own)
        return centre, np.sqrt(variance)

    def tied(self, scores: Floats) -> Floats:
        """Return draws of the predictors, equal wherever their values are."""
        return scores if self.distinct is None else scores.clip(*self.distinct)

    def stay_finite(self, mean: Floats, sd: Floats) -> bool:
        """Tell whether every draw from these moments gives a finite value."""
        return bool((np.abs(mean) + _SDS * sd).max() < self.limit)

    def _blocks(self, leaves: Leaves, arms: Integers | None) -> tuple[Floats, Floats]:
        mean = np.asarray(leaves[self._mean])
        root = np.asarray(leaves[self._root])
        return (mean, root) if arms is None else (mean[arms], root[arms])

    def _matrices(self, arms: Integers | None) -> Floats:
        return self._design.matrices if arms is None else self._design.matrices[arms]
