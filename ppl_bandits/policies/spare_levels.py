"""Tells when a model may have places for more levels than there are, so that it grows seldom."""

from ppl_bandits.inference.composed import Composed
from ppl_bandits.inference.laplace.dense import DenseLaplace
from ppl_bandits.inference.svi.autoguide import AutoguideSVI
from ppl_bandits.inference.svi.gaussian import GaussianSVI
from ppl_bandits.modeling.derived.placing import placement_of
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import Learner


def ignores_spare_levels(wide: Policy, narrow: Policy, task: Task) -> bool:
    """Tell whether `wide`, which is prepared for `task`, treats the levels as `narrow` does."""
    if not (isinstance(wide, Learner) and isinstance(narrow, Learner)):
        return True
    return treats_levels_as(narrow.model, wide, task)


def treats_levels_as(narrow: Model, wide: Learner, task: Task) -> bool:
    """Tell whether `wide` treats the levels as it would with a model that has fewer places."""
    large = wide.model
    if large == narrow:
        return True
    placement = placement_of(narrow, large, wide.plan(task).example)
    if not placement.harmless:
        return False
    # Latents that no row reads and that have a learnt scale make a funnel. A sampler's answer
    # stays the same, but a mode or a fitted Gaussian would move.
    grown = placement.latents.keys()
    methods = wide.inference.methods if isinstance(wide.inference, Composed) else [wide.inference]
    parts = large.parts if isinstance(wide.inference, Composed) else [large]
    for method, part in zip(methods, parts, strict=True):
        tied = any(part.reads(name) - {name} for name in grown & part.shapes.keys())
        approximates = isinstance(method, DenseLaplace | GaussianSVI | AutoguideSVI)
        if tied and approximates and not structure(part).glm:
            return False
    return True
