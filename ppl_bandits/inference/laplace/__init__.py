"""A Gaussian at the posterior mode."""

import equinox as eqx

from ppl_bandits.inference.base import Inference, Selector
from ppl_bandits.inference.gaussian import check_size
from ppl_bandits.inference.laplace.dense import DenseLaplace
from ppl_bandits.inference.laplace.sparse import SparseLaplace
from ppl_bandits.inference.plan import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.structure import structure
from ppl_bandits.numerics.arguments import check_choice, integer_field, number_field


class Laplace(Selector):
    """A Gaussian at the posterior mode in unconstrained space, found by damped Newton steps.

    Parameters
    ----------
    covariance
        "full", or "diagonal" to keep only the diagonal of the precision.
    online
        If false, every update refits on all the data. If true, the last posterior is the next
        prior: the cost does not grow with history, but the result depends on the order of the
        rows.
    max_steps
        The most Newton steps in one update.
    tolerance
        The search ends when its step is shorter than this many posterior standard deviations.
    """

    covariance: str = eqx.field(default="full", static=True)
    online: bool = eqx.field(default=False, static=True)
    max_steps: int = integer_field("max_steps", 100)
    tolerance: float = number_field("tolerance", 1e-3, above=True)

    def __check_init__(self) -> None:
        check_choice("covariance", self.covariance, ("full", "diagonal"))
        check_choice("online", self.online, (False, True))

    def prepare(self, model: Model, plan: Plan) -> Inference:
        """Return the cheapest implementation that the model's structure allows."""
        proved, diagonal = structure(model), self.covariance == "diagonal"
        if diagonal and self.online and proved.independent_normal and proved.predictor is not None:
            return SparseLaplace(self.max_steps, self.tolerance)
        check_size(proved.blocks, "Laplace")
        return DenseLaplace(diagonal, self.online, self.max_steps, self.tolerance)
