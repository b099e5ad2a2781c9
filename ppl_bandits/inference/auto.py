"""Composes the fastest plan that the model's structure justifies."""

from ppl_bandits.inference.base import Inference, Selector
from ppl_bandits.inference.composed import Composed
from ppl_bandits.inference.conjugate.method import Conjugate
from ppl_bandits.inference.gaussian import fits_in_memory
from ppl_bandits.inference.laplace import Laplace
from ppl_bandits.inference.laplace.dense import DenseLaplace
from ppl_bandits.inference.lazy.laplace import LazyLaplace
from ppl_bandits.inference.lazy.nuts import LazyNUTS
from ppl_bandits.inference.nuts import NUTS
from ppl_bandits.inference.plan import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.conjugacy import Regression
from ppl_bandits.modeling.proofs.structure import structure

MAX_FULL_LAPLACE = 1000


class Auto(Selector):
    """A plan that follows the model's structure, which `explain` prints.

    Parts that share no latent are treated apart. A part is exact where that is proved, takes
    Laplace if it is a log-concave GLM with a Gaussian prior, and else NUTS on the latents that
    cannot be integrated out. Rows are summarised where they can be. In a bandit, Laplace and
    NUTS follow new rows cheaply, and refit only when a check or the data's growth calls for it.

    Past 1,000 latents in one block, Laplace is diagonal and online, provided that the priors
    are independent Normals.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.Thompson(pb.models.logistic, pb.Auto())  # the default method
    """

    def prepare(self, model: Model, plan: Plan) -> Inference:
        """Return the method that suits the model."""
        if model.parts:
            return Composed.of(model, plan, self)
        named = recommend(model)
        if model.reduction is None:
            return named.prepare(model, plan)
        if isinstance(named, NUTS):
            return LazyNUTS.of(model, plan)
        method = named.prepare(model, plan)
        return LazyLaplace(method, plan.sequential) if isinstance(method, DenseLaplace) else method


def recommend(model: Model) -> Inference:
    """Return the method that `Auto` builds on, for a model or a part that does not split."""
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
