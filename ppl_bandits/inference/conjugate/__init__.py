"""Exact posteriors, where the model's structure proves one."""

from ppl_bandits.inference.base import Inference, Selector
from ppl_bandits.inference.conjugate.counts import ExactCounts
from ppl_bandits.inference.conjugate.regression import LinearGaussian, NormalInverseGamma
from ppl_bandits.inference.gaussian import check_size
from ppl_bandits.inference.plan import Plan
from ppl_bandits.modeling.conjugacy import Counts
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.structure import structure


class Conjugate(Selector):
    """The exact posterior, at a cost per update that does not grow with history.

    It covers Beta-Bernoulli, Beta-Binomial, Gamma-Poisson, Gamma-Exponential,
    Dirichlet-Categorical, linear-Gaussian and normal-inverse-gamma models. It refuses any
    model that is not proved to be one of them; `explain` gives the reason.
    """

    def prepare(self, model: Model, plan: Plan) -> Inference:
        """Return the exact method for the model's family."""
        proved = structure(model)
        if proved.conjugate is None:
            raise ValueError(
                f"Conjugate has no proof for this model: {proved.obstacle}. "
                "Use Auto(), Laplace() or NUTS()."
            )
        if isinstance(proved.conjugate, Counts):
            return ExactCounts()
        check_size(proved.conjugate.blocks, "Conjugate")
        return LinearGaussian() if proved.conjugate.noise is None else NormalInverseGamma()
