"""Picks the fastest method that the model's structure justifies."""

from ppl_bandits.inference.base import Inference, Selector
from ppl_bandits.inference.conjugate import Conjugate
from ppl_bandits.inference.gaussian import fits_in_memory
from ppl_bandits.inference.laplace import Laplace
from ppl_bandits.inference.nuts import NUTS
from ppl_bandits.inference.plan import Plan
from ppl_bandits.modeling.conjugacy import Regression
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.structure import structure

MAX_FULL_LAPLACE = 1000


class Auto(Selector):
    """Conjugate where proved, Laplace for a log-concave GLM with a Gaussian prior, else NUTS.

    Past 1,000 latents in one block, Laplace is diagonal and online, provided that the priors
    are independent Normals. `explain` shows the choice.
    """

    def prepare(self, model: Model, plan: Plan) -> Inference:
        """Return the method that suits the model."""
        return recommend(model).prepare(model, plan)


def recommend(model: Model) -> Inference:
    """Return the method that `Auto` uses for `model`."""
    proved = structure(model)
    too_large = isinstance(proved.conjugate, Regression) and not fits_in_memory(
        proved.conjugate.blocks
    )
    if proved.conjugate is not None and not too_large:
        return Conjugate()
    if proved.glm:
        full = fits_in_memory(proved.blocks)
        sparse = proved.independent_normal and proved.predictor is not None
        if sparse and (proved.blocks.size > MAX_FULL_LAPLACE or not full):
            return Laplace(covariance="diagonal", online=True)
        if full:
            return Laplace()
    return NUTS()
