"""Langevin dynamics on minibatches."""

from ppl_bandits.inference.base import Inference, Selector, check_continuous, check_curvature
from ppl_bandits.inference.langevin.engine import WarmLangevin
from ppl_bandits.inference.pool import check_pool_size
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.system.arguments import integer_field
from ppl_bandits.tracing.footprint import largest_latent

MAX_COUPLED = 2000
"""The most latents whose curvature is kept as one matrix."""


class Langevin(Selector):
    """Preconditioned Langevin steps on minibatches, at a cost that does not grow with history.

    Each step reads a minibatch, drawn by how much each row bends the posterior, and corrects its
    gradient by that of all the rows at an anchor. The step size shrinks until the noise that is
    left adds little spread. In a bandit, an update reweights the pool of draws by the new rows and
    continues the chain to replace the oldest. The anchor and the preconditioner are fitted again,
    on all the rows, when those have changed by half or have reshaped the posterior.

    Parameters
    ----------
    batch_size
        Rows in a minibatch. The default is the number of latents, from 128 to 1,024. While there
        are no more rows than this, every step reads them all and the chain is exact.
    num_samples
        Draws kept from each chain. `fit` runs four chains of 1,000. A bandit runs one of 512.
    max_steps
        The most steps between two draws. Fewer are taken while they are long. The default is 8 in
        a bandit and 32 in `fit`.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.Thompson(pb.models.logistic, pb.Langevin(batch_size=256))
    """

    batch_size: int | None = integer_field("batch_size", None, high=2**24)
    num_samples: int | None = integer_field("num_samples", None, low=16)
    max_steps: int | None = integer_field("max_steps", None, high=2**20)

    def prepare(self, model: Model, plan: Plan) -> Inference:
        """Fill in the defaults that depend on the model and on its use."""
        check_continuous(model, "Langevin")
        check_curvature(model, "Langevin")
        chains = 1 if plan.sequential else 4
        samples = self.num_samples or (512 if plan.sequential else 1000)
        steps = 8 if plan.sequential else 32
        remedy = f"{largest_latent(model.shapes)} Lower num_samples"
        check_pool_size("Langevin", 2 * chains * samples, model.dim, remedy)
        if (coupled := structure(model).blocks.size) > MAX_COUPLED:
            raise ValueError(
                f"Langevin would keep the curvature of {coupled:,} latents together, past the "
                f"limit of {MAX_COUPLED:,}. {largest_latent(model.shapes)} Use a smaller model, "
                "or SVI(guide='meanfield')."
            )
        return WarmLangevin(
            batch_size=self.batch_size or min(max(model.dim, 128), 1024),
            num_samples=samples,
            num_chains=chains,
            max_steps=self.max_steps or steps,
            sequential=plan.sequential,
            forgets=plan.forgets,
        )
