"""A Gaussian at the posterior mode."""

import equinox as eqx

from ppl_bandits.inference.base import Inference, Selector, check_continuous, check_curvature
from ppl_bandits.inference.gaussian import MAX_BLOCK, check_size, fits_in_memory
from ppl_bandits.inference.laplace.dense import DenseLaplace
from ppl_bandits.inference.laplace.diagonal import DiagonalLaplace
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.system.arguments import check_choice, integer_field, number_field
from ppl_bandits.tracing.footprint import largest_latent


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

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.Thompson(pb.models.logistic, pb.Laplace(covariance="diagonal", online=True))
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
        check_continuous(model, "Laplace")
        check_curvature(model, "Laplace")
        proved = structure(model)
        diagonal = self.covariance == "diagonal"
        if diagonal and self.online:
            if obstacle := late_indexing(model):
                raise ValueError(obstacle)
            if proved.independent_normal and proved.predictor is not None:
                return DiagonalLaplace(self.max_steps, self.tolerance, plan.sequential)
            if not fits_in_memory(proved.blocks):
                raise ValueError(
                    f"With {model.dim:,} latents, diagonal Laplace needs fixed, independent Normal "
                    "priors and a log-concave likelihood of one affine number, such as "
                    "Bernoulli(logits=w[features].sum(-1)), which was not proved. Write the model "
                    f"in that form, or use SVI(guide='meanfield'). {largest_latent(model.shapes)}"
                )
        check_size(proved.blocks, "Laplace")
        return DenseLaplace(diagonal, self.online, self.max_steps, self.tolerance)


def late_indexing(model: Model) -> str:
    """Return why each row would cost as much as all the weights, or "" if it would not."""
    size = structure(model).active.indexed_late
    if size <= MAX_BLOCK:
        return ""
    return (
        f"The model computes on an array of {size:,} weights before it indexes them, or fills in "
        f"missing ones, so every row would touch them all; the limit for that is {MAX_BLOCK:,}. "
        "Index the latent first: write 0.2 * w[features] for (0.2 * w)[features], and pad with "
        "jnp.where(features >= 0, w[features], 0)."
    )
