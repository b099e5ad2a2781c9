"""Fits a model's `numpyro.param` sites by maximising the evidence, around any method."""

from ppl_bandits.inference.base import Inference
from ppl_bandits.inference.parameters.method import WithParameters
from ppl_bandits.inference.parameters.objective import unfittable
from ppl_bandits.inference.refits import deferring
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model


def prepare(inference: Inference, model: Model, plan: Plan) -> Inference:
    """Return the method to run on a whole model, or raise `ValueError` to refuse it."""
    method = inference.prepare(model, plan)
    if not model.param_shapes:
        return method
    if reason := unfittable(model):
        raise ValueError(reason)
    return WithParameters(deferring(method), plan.draws, plan.sequential, plan.forgets)
