"""Tells when a model may have places for more arms than there are, so that it grows seldom."""

from ppl_bandits.inference.alternating.method import Alternating
from ppl_bandits.inference.base import Inference
from ppl_bandits.inference.composed import Composed
from ppl_bandits.inference.lazy.nuts import LazyNUTS
from ppl_bandits.inference.sparse.method import Sparse
from ppl_bandits.modeling.derived.sameness import agree_on_first_arms
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.decomposition import reduction_of
from ppl_bandits.modeling.proofs.ownership import own_axes
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.budgets.policy import BudgetedLearner
from ppl_bandits.policies.learner import Learner
from ppl_bandits.tracing.sharing import unknown_code


def may_have_spare_arms(policy: Policy) -> bool:
    """Tell whether a prepared policy is all our own code, and so is known to heed `eligible`."""
    fits_parameters = isinstance(policy, Learner) and policy.model.param_shapes
    return not (fits_parameters or list(unknown_code(policy)))


def ignores_spare_arms(wide: Policy, narrow: Policy, task: Task) -> bool:
    """Tell whether `wide`, which is prepared for `task`, treats the arms as `narrow` does."""
    if not (isinstance(wide, Learner) and isinstance(narrow, Learner)):
        return True
    large = wide.model
    small = narrow.model
    families = [{name: form.family for name, form in m.forms.items()} for m in (large, small)]
    if families[0] != families[1]:
        return False
    if isinstance(wide, BudgetedLearner) and isinstance(narrow, BudgetedLearner):
        costs = narrow.cost.measure, wide.cost.measure
        if not agree_on_first_arms(*costs, wide.plan(task).example, True):
            return False
    if isinstance(wide.inference, Alternating) and wide.inference.keeps_arms_apart(large, small):
        return bool(agree_on_first_arms(small, large, wide.plan(task).example, True))
    grown = {name for name, shape in large.shapes.items() if shape != small.shapes[name]}
    in_blocks = structure(large).blocks.count == large.num_arms
    if own_axes(large, grown).keys() != grown and not in_blocks:
        return False
    for name in large.shapes:  # `own_axes` has followed only the rows and the Gaussian priors
        followed = name in grown and large.outputs.sites[name].residual is not None
        if not followed and large.reads(name) & grown - {name}:
            return False
    methods = wide.inference.methods if isinstance(wide.inference, Composed) else [wide.inference]
    parts = large.parts if isinstance(wide.inference, Composed) else [large]
    if not all(_unmoved(method, part, grown) for method, part in zip(methods, parts, strict=True)):
        return False
    return bool(agree_on_first_arms(small, large, wide.plan(task).example, True))


def _unmoved(method: Inference, model: Model, grown: set[str]) -> bool:
    """Tell whether latents that no row reads leave a method's answer for the others as it is.

    Those whose prior has a learnt scale make a funnel, which would move a mode or slow a chain.
    """
    tied = {name for name in grown & model.shapes.keys() if model.reads(name) - grown}
    if not tied or structure(model).conjugate is not None or structure(model).glm:
        return True
    if isinstance(method, Sparse):  # it integrates them out
        return True
    if not isinstance(method, LazyNUTS):
        return isinstance(method, Alternating)  # which integrates them out
    sampled = reduction_of(model).sampled.shapes.keys() - reduction_of(model).untouched.keys()
    return tied.isdisjoint(sampled)
