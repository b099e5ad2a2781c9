"""The types that a custom `Environment`, `Policy` or `Inference` works with."""

import ppl_bandits.system.frameworks  # noqa: F401
from ppl_bandits.inference.base import Draws
from ppl_bandits.inference.history import History
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Model
from ppl_bandits.policies.base import Feedback, Task
from ppl_bandits.policies.posterior_policy import Values
from ppl_bandits.rounds import Batch, Candidates, Choice, Offer, Problem, Rows
from ppl_bandits.sets.convex import ConvexSet
from ppl_bandits.sets.region import Region

__all__ = [
    "Batch",
    "Candidates",
    "Choice",
    "ConvexSet",
    "Draws",
    "Feedback",
    "History",
    "Model",
    "Offer",
    "Plan",
    "Problem",
    "Region",
    "Rows",
    "Task",
    "Values",
]
