"""Runs a model's plan."""

from ppl_bandits.inference.alternating.method import Alternating
from ppl_bandits.inference.base import Inference, Selector
from ppl_bandits.inference.composed import Composed
from ppl_bandits.inference.conjugate.method import Conjugate
from ppl_bandits.inference.laplace import Laplace
from ppl_bandits.inference.laplace.dense import DenseLaplace
from ppl_bandits.inference.lazy.laplace import LazyLaplace
from ppl_bandits.inference.lazy.nuts import LazyNUTS
from ppl_bandits.inference.nuts import NUTS
from ppl_bandits.inference.planning import Method, PartPlan, plan_of
from ppl_bandits.inference.sparse.method import Sparse
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.alternation.proof import alternation_of
from ppl_bandits.modeling.model import Model

_NAMED: dict[Method, Inference] = {
    Method.EXACT: Conjugate(),
    Method.LAPLACE: Laplace(),
    Method.ONLINE_LAPLACE: Laplace(covariance="diagonal", online=True),
    Method.NUTS: NUTS(),
}


class Auto(Selector):
    """A plan that follows the model's structure, which `explain` prints.

    Parts that share no latent are treated apart. A part is exact where that is proved, takes
    Laplace if it is a log-concave GLM with a Gaussian prior, and else NUTS on the latents that
    cannot be integrated out. Up to 32 of those are searched for other modes, and a centred
    hierarchy is sampled without its funnel. Rows are summarised where they can be. In a bandit,
    Laplace and NUTS follow new rows cheaply, and refit only when a check or the data's growth
    calls for it.

    A random walk, or a catalogue with shared weights, gets a sparse factor. A factorisation or a
    large hierarchy gets Gibbs sweeps by block. Past 4,096 tied latents with no such structure,
    Laplace is diagonal and online, provided that the priors are independent Normals.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.Thompson(pb.models.logistic, pb.Auto())  # the default method
    """

    def prepare(self, model: Model, plan: Plan) -> Inference:
        """Return the method that suits the model."""
        steps = plan_of(model).parts
        if not model.parts:
            return _method_for(steps[0], model, plan)
        each = zip(steps, model.parts, strict=True)
        return Composed.of(_method_for(step, part, plan) for step, part in each)


def _method_for(step: PartPlan, part: Model, plan: Plan) -> Inference:
    if step.method is Method.SPARSE:
        return Sparse.of(part, plan)
    if step.method is Method.GIBBS:
        proved = alternation_of(part)
        assert proved is not None
        return Alternating.of(part, plan, proved)
    if step.reduced and step.method is Method.NUTS:
        return LazyNUTS.of(part, plan, searched=step.searched)
    method = _NAMED[step.method].prepare(part, plan)
    if not step.reduced:
        return method
    assert isinstance(method, DenseLaplace)
    return LazyLaplace(method, plan.sequential)
