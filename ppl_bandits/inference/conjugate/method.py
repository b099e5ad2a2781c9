"""Exact posteriors, where the model's structure proves one."""

from ppl_bandits.inference.base import Inference, Selector
from ppl_bandits.inference.composed import Composed
from ppl_bandits.inference.conjugate.counts import ExactCounts
from ppl_bandits.inference.conjugate.regression import LinearGaussian, NormalInverseGamma
from ppl_bandits.inference.gaussian import check_size
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.conjugacy import Regression
from ppl_bandits.modeling.proofs.decomposition import inexact
from ppl_bandits.modeling.proofs.structure import structure


class Conjugate(Selector):
    """The exact posterior, at a cost per update that does not grow with history.

    It covers Beta, Gamma and Dirichlet priors with their own likelihoods, such as Beta-Bernoulli
    and Gamma-Poisson, linear-Gaussian and normal-inverse-gamma models, and any that splits into
    such parts. It refuses the rest; `explain` gives the reason.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.Thompson(pb.models.bernoulli, pb.Conjugate())
    """

    def prepare(self, model: Model, plan: Plan) -> Inference:
        """Return the exact method for the model's family."""
        if obstacle := inexact(model):
            raise ValueError(
                f"Conjugate has no proof for this model: {obstacle.reason}. "
                "Use Auto(), Laplace() or NUTS()."
            )
        if model.parts:
            return Composed.of(self.prepare(part, plan) for part in model.parts)
        proved = structure(model).conjugate
        if not isinstance(proved, Regression):
            return ExactCounts()
        check_size(proved.blocks, "Conjugate")
        return LinearGaussian() if proved.noise is None else NormalInverseGamma()
