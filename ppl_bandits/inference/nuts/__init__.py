"""The No-U-Turn Sampler."""

import equinox as eqx

from ppl_bandits.inference.base import Inference, Selector
from ppl_bandits.inference.nuts.engine import Engine
from ppl_bandits.inference.nuts.plain import WarmNUTS
from ppl_bandits.inference.pool import check_pool_size, needed_effective_size
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.system.arguments import check_choice, integer_field, number_field
from ppl_bandits.tracing.footprint import largest_latent

MAX_DENSE = 64


class NUTS(Selector):
    """Markov chain Monte Carlo by the No-U-Turn Sampler (Hoffman and Gelman, 2014).

    In a bandit, each update continues the chain on all the rows and replaces the pool of draws
    from which decisions sample. The step size and metric are tuned again whenever the data has
    doubled or acceptance collapses. Discrete latents take a Gibbs step after each transition.

    Parameters
    ----------
    num_warmup
        Transitions in each tuning. The default is 150 in a bandit and 1,000 in `fit`.
    num_samples
        Draws kept from each chain. In `fit` the default is 1,000. In a bandit it is twice the
        draws that the policy needs between updates, from 4 to 1,000 over all chains.
    num_chains
        The default is 1 in a bandit and 4 in `fit`.
    target_accept_prob
        The acceptance rate that tuning aims for. Raise it if transitions diverge.
    max_tree_depth
        A transition takes at most `2 ** max_tree_depth` gradients.
    dense_mass
        Whether the metric learns correlations. By default it does for up to 64 latents.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.Thompson(pb.models.logistic, pb.NUTS(target_accept_prob=0.95))
    """

    num_warmup: int | None = integer_field("num_warmup", None, low=0)
    num_samples: int | None = integer_field("num_samples", None)
    num_chains: int | None = integer_field("num_chains", None)
    target_accept_prob: float = number_field("target_accept_prob", 0.9, 0.999, above=True)
    max_tree_depth: int = integer_field("max_tree_depth", 10, high=20)
    dense_mass: bool | None = eqx.field(default=None, static=True)

    def __check_init__(self) -> None:
        check_choice("dense_mass", self.dense_mass, (None, False, True))

    def prepare(self, model: Model, plan: Plan) -> Inference:
        """Fill in the defaults that depend on the model and on its use."""
        return WarmNUTS(self._engine(model, plan))

    def _engine(self, model: Model, plan: Plan) -> Engine:
        chains = self.num_chains or (1 if plan.sequential else 4)
        pool = min(max(2 * plan.draws, 4), 1000)
        samples = self.num_samples or (-(-pool // chains) if plan.sequential else 1000)
        dense = model.dim <= MAX_DENSE if self.dense_mass is None else self.dense_mass
        vectors = chains * (samples + dense * 3 * model.dim)
        remedy = f"{largest_latent(model.shapes)} Lower num_samples, leave dense_mass off"
        check_pool_size("NUTS", vectors, model.dim, remedy)
        warmup = 150 if plan.sequential else 1000
        return Engine(
            num_warmup=warmup if self.num_warmup is None else self.num_warmup,
            num_samples=samples,
            num_chains=chains,
            target_accept=self.target_accept_prob,
            max_tree_depth=self.max_tree_depth,
            dense=dense,
            sequential=plan.sequential,
            needed_size=needed_effective_size(plan),
        )
