"""What NumPy has to know of a learner, whatever its posterior."""

import numpy as np

from ppl_bandits.agent.state.compiled.form import Leaves, StateForm
from ppl_bandits.inference.gaussian import BlockGaussian
from ppl_bandits.policies.base import Policy
from ppl_bandits.policies.learner import EXPLORE_AFTER_FAILURE, Learner, LearnerState
from ppl_bandits.types import Numbers

_NOT_FAILED = np.array(False)


def plain_learner(policy: Policy, form: StateForm) -> Learner | None:
    """Return a policy that learns only a posterior, and only from arms, contexts and rewards."""
    layout = form.layout
    if layout.features.width or layout.slate_size or layout.by_position:
        return None
    if type(policy) is not Learner or policy.transform is not None or policy.records:
        return None
    return None if policy.model.param_shapes else policy


def places_in(form: StateForm) -> LearnerState:
    """Return a learner's state with each array replaced by its place among the leaves."""
    places: LearnerState = form.places
    return places


def gaussian_places(form: StateForm) -> BlockGaussian | None:
    """Do the same for the posterior's Gaussian, if it has one with a full covariance in blocks."""
    gaussian = getattr(places_in(form).posterior, "gaussian", None)
    return gaussian if type(gaussian) is BlockGaussian else None


class Bookkeeping:
    """Does what `Learner.update` does besides having the posterior learn."""

    def __init__(self, form: StateForm) -> None:
        places = places_in(form)
        self._failed = int(places.failed)
        self._updated_at = int(places.updated_at)

    def after_update(self, leaves: Leaves, now: int) -> list[Numbers]:
        """Return the state after an update at decision number `now` that met no problem."""
        new = list(leaves)
        new[self._failed] = _NOT_FAILED
        new[self._updated_at] = np.array(now)
        return new


class RandomShare:
    """Does the work of `Learner.random_share`."""

    def __init__(self, learner: Learner, form: StateForm) -> None:
        self._floor = learner.explore
        self._failed = int(places_in(form).failed)

    def __call__(self, leaves: Leaves) -> float:
        """Return the floor, or more after a failed fit."""
        flag = leaves[self._failed]
        failed = flag is not _NOT_FAILED and np.asarray(flag)
        return max(self._floor, EXPLORE_AFTER_FAILURE) if failed else self._floor
