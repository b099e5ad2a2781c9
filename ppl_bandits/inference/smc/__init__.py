"""Sequential Monte Carlo."""

from ppl_bandits.inference.base import Inference, Selector, check_continuous
from ppl_bandits.inference.pool import check_pool_size, needed_effective_size
from ppl_bandits.inference.smc.engine import TemperedSMC
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.derived.generation import prior_sampler
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.geometry import is_log_concave
from ppl_bandits.system.arguments import integer_field
from ppl_bandits.tracing.footprint import largest_latent


class SMC(Selector):
    """Weighted particles that start from the prior and follow the data (Chopin, 2002).

    Most updates only reweight the particles by the new rows. When that would halve their
    effective number, the rows are taken in gradually, and at each stage the particles are
    resampled and moved by Hamiltonian Monte Carlo on all the rows. The priors must be proper.

    It follows the modes that draws of the prior reach. In a bandit, long steps in one latent can
    regain a mode that has died out. `Auto` searches further.

    Parameters
    ----------
    num_particles
        The default is 500 in a bandit and 4,000 in `fit`, and at least 20 for each latent.
    max_moves
        The most moves after one resampling. They end sooner once the particles have forgotten
        where they started.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.Thompson(pb.models.logistic, pb.SMC(num_particles=1000))
    """

    num_particles: int | None = integer_field("num_particles", None, low=8)
    max_moves: int = integer_field("max_moves", 10)

    def prepare(self, model: Model, plan: Plan) -> Inference:
        """Refuse a prior that cannot be drawn from."""
        check_continuous(model, "SMC")
        for name in model.shapes:
            form = model.forms[name]
            if form.altered or form.improper:
                fault = f"has {form.altered}" if form.altered else "is improper"
                raise ValueError(
                    f"SMC starts from draws of the prior, but the prior of {name!r} {fault}. "
                    "Give it a plain proper prior, or use NUTS()."
                )
        count = self.num_particles or max(500 if plan.sequential else 4000, 20 * model.dim)
        remedy = f"{largest_latent(model.shapes)} Lower num_particles"
        check_pool_size("SMC", count, model.dim, remedy)
        return TemperedSMC(
            prior=prior_sampler(model, plan.example),
            num_particles=count,
            max_moves=self.max_moves,
            sequential=plan.sequential,
            needed_size=max(needed_effective_size(plan), 25),
            leaps=plan.sequential and not is_log_concave(model),
        )
