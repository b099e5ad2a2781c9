"""The plan for a model: which method each part gets, decided once from what is proved.

`Auto` runs it, `explain` prints it, and a saved agent names it. The `Plan` that a method's
`prepare` is given is another thing: how the posterior will be used.
"""

import enum
from collections.abc import Collection
from typing import NamedTuple

from ppl_bandits.inference.gaussian import MAX_BLOCK, fits_in_memory
from ppl_bandits.modeling.alternation.proof import alternation_of
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.conjugacy import Regression
from ppl_bandits.modeling.proofs.decomposition import reduction_of
from ppl_bandits.modeling.proofs.geometry import Modes
from ppl_bandits.modeling.proofs.structure import Structure, structure
from ppl_bandits.modeling.sparsity.proof import Sparsity, prove_sparse
from ppl_bandits.tracing.sharing import shared

MAX_SEARCHED = 32
"""The most sampled latents among which modes are looked for."""
STEPS = ("alternate", "lookups", "sparse")
"""The steps that an agent goes without if it learnt before they existed. Saved agents list them.

"lookups" is the proof that arms are apart although a row looks a few up among its arm's latents.
"""
_MAX_FULL_BEFORE_SPARSE = 1000  # latents in a block, past which such an agent's Laplace is diagonal


class Method(enum.Enum):
    """A way to a part's posterior. Saved agents hold the values."""

    EXACT = "exact"
    LAPLACE = "laplace"
    ONLINE_LAPLACE = "online-laplace"
    NUTS = "nuts"
    SPARSE = "sparse"
    GIBBS = "gibbs"


class PartPlan(NamedTuple):
    """What is done with one independent part of a model."""

    method: Method
    family: str | None
    """The conjugate family, if one is proved: "" for latents that keep their prior."""
    reduced: bool = False
    """Whether the method works on summaries of the rows, and refits only when that is due."""
    summarised: tuple[str, ...] = ()
    """The observed sites whose rows are not kept."""
    collapsed: tuple[str, ...] = ()
    """The latents that are drawn exactly, given those that are sampled."""
    searched: bool = False
    """Whether its modes are looked for."""
    too_large: bool = False
    """Whether they would be, with fewer sampled latents."""

    @property
    def name(self) -> str:
        """All that decides what the part's state holds."""
        words = [self.method.value]
        if self.reduced:
            words.append(f"summarising {list(self.summarised)}, collapsing {list(self.collapsed)}")
        if self.searched:
            words.append("searching")
        return ", ".join(words)


class ModelPlan(NamedTuple):
    """The plan of each of a model's `parts`, or of the whole if it does not split."""

    parts: tuple[PartPlan, ...]

    @property
    def family(self) -> str | None:
        """The conjugate families of the parts, or None unless all have one."""
        families = [part.family for part in self.parts]
        if None in families:
            return None
        return " and ".join(dict.fromkeys(filter(None, families)))

    @property
    def name(self) -> str:
        """What a saved agent calls it."""
        return "; ".join(part.name for part in self.parts)


def plan_of(model: Model) -> ModelPlan:
    """Return a model's plan."""
    return shared(lambda: plan_without(model, model.withheld), plan_of, model)


def plan_without(model: Model, steps: Collection[str]) -> ModelPlan:
    """Return the plan that does without some of the `STEPS`."""
    return ModelPlan(tuple(_planned(part, steps) for part in model.parts or (model,)))


def _planned(part: Model, withheld: Collection[str]) -> PartPlan:
    proved = structure(part)
    method = _fastest(proved, _MAX_FULL_BEFORE_SPARSE if "sparse" in withheld else MAX_BLOCK)
    family = None if proved.conjugate is None else proved.conjugate.family
    if "sparse" not in withheld and isinstance(prove_sparse(part), Sparsity):
        return PartPlan(Method.SPARSE, family)
    if (
        method is not Method.EXACT
        and "alternate" not in withheld
        and alternation_of(part) is not None
    ):
        return PartPlan(Method.GIBBS, family)
    if part.reduction is None or method is Method.ONLINE_LAPLACE:
        return PartPlan(method, family)
    reduction = reduction_of(part)
    summarised = list(reduction.summaries)
    collapsed: list[str] = []
    if reduction.counted:
        summarised += reduction.counted.observed
        collapsed += reduction.counted.shapes
    if reduction.gaussian:
        collapsed += reduction.gaussian.shapes
    unknown = reduction.modes is Modes.UNKNOWN
    small = reduction.sampled.dim <= MAX_SEARCHED
    return PartPlan(
        method,
        family,
        reduced=True,
        summarised=tuple(summarised),
        collapsed=tuple(collapsed),
        searched=unknown and small,
        too_large=unknown and not small,
    )


def _fastest(proved: Structure, max_full: int) -> Method:
    conjugate = proved.conjugate
    too_large = isinstance(conjugate, Regression) and not fits_in_memory(conjugate.blocks)
    if conjugate is not None and not too_large:
        return Method.EXACT
    if not proved.glm:
        return Method.NUTS
    full = fits_in_memory(proved.blocks)
    sparse = proved.independent_normal and proved.predictor is not None
    if sparse and (proved.blocks.size > max_full or not full):
        return Method.ONLINE_LAPLACE
    return Method.LAPLACE if full else Method.NUTS
