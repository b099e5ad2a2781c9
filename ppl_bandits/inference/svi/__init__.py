"""Variational inference."""

from collections.abc import Callable

import equinox as eqx
from numpyro.infer.autoguide import AutoGuide

from ppl_bandits.inference.base import Inference, Selector, check_continuous
from ppl_bandits.inference.gaussian import check_size
from ppl_bandits.inference.svi.autoguide import AutoguideSVI, check_autoguide, trace_guide
from ppl_bandits.inference.svi.gaussian import GaussianSVI
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.system.arguments import integer_field, number_field


class SVI(Selector):
    """Maximises the evidence lower bound (ELBO), starting each update from the last.

    The three named guides are Gaussians in unconstrained space. Their ELBO is averaged over a
    fixed set of draws, which makes it deterministic, so L-BFGS can maximise it and the gradient
    tells when it has converged. An autoguide is trained by Adam on fresh draws.

    Parameters
    ----------
    guide
        "fullrank", "meanfield", "lowrank", or a NumPyro autoguide class (or a `partial` of one).
    num_steps
        The most ELBO gradients in one update. The search ends sooner once it has converged.
    num_particles
        Draws behind each ELBO. Named guides use at least twice a block's size, up to 512 for
        "meanfield" and "lowrank". The default is 16 in a bandit and 256 in `fit`; for an
        autoguide, 8 and 16.
    rank
        The rank of a "lowrank" guide; by default the square root of the number of latents.
    learning_rate
        Adam's first step size, for an autoguide.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.Thompson(pb.models.logistic, pb.SVI(guide="lowrank", rank=5))
    """

    guide: str | Callable[..., AutoGuide] = eqx.field(default="fullrank", static=True)
    num_steps: int = integer_field("num_steps", 5000)
    num_particles: int | None = integer_field("num_particles", None)
    rank: int | None = integer_field("rank", None)
    learning_rate: float = number_field("learning_rate", 0.05, above=True)

    def __check_init__(self) -> None:
        if self.guide not in ("fullrank", "meanfield", "lowrank"):
            check_autoguide(self.guide)
        if self.rank is not None and self.guide != "lowrank":
            raise ValueError(f"rank applies to guide='lowrank' only, but guide is {self.guide!r}.")

    def prepare(self, model: Model, plan: Plan) -> Inference:
        """Return the optimiser that suits the guide."""
        check_continuous(model, "SVI")
        if not isinstance(self.guide, str):
            particles = self.num_particles or (8 if plan.sequential else 16)
            window = min(self.num_steps, 100 if plan.sequential else 1000)
            guide = trace_guide(self.guide, model.dim)
            return AutoguideSVI(guide, self.num_steps, window, particles, self.learning_rate)
        rank = None
        if self.guide == "fullrank":
            check_size(structure(model).blocks, "A full-rank guide")
        elif self.guide == "lowrank":
            rank = min(self.rank or round(model.dim**0.5), model.dim)
        else:
            rank = 0
        particles = self.num_particles or (16 if plan.sequential else 256)
        return GaussianSVI(
            rank=rank,
            num_steps=self.num_steps,
            num_particles=particles,
            tolerance=1e-2 if plan.sequential else 1e-4,
        )
