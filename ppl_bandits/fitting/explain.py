"""Tells a user what was proved about their model."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ppl_bandits.fitting.data import read_data
from ppl_bandits.fitting.plan_text import plan_text
from ppl_bandits.modeling.structure import structure
from ppl_bandits.numerics.precision import in_float64


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` proved. Print it for the details.

    Attributes
    ----------
    family
        The conjugate family, such as "Beta-Bernoulli", or those of all the parts; else None.
    """

    family: str | None
    _text: str

    @property
    def exact(self) -> bool:
        """Whether the posterior has a closed form."""
        return self.family is not None

    def __repr__(self) -> str:
        return self._text


@in_float64
def explain(model: Callable[..., Any], **data: Any) -> Explanation:
    """Say what can be proved about a model's structure, and what `Auto` does with it.

    `data` is as for `fit`, but only its shapes matter, and `arm` and `reward` may be left out.
    It may also be what an `Agent` takes: `arms`, `categories`, and one decision's `context` and
    `features`.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> pb.explain(pb.models.bernoulli, num_arms=3).family
    'Beta-Bernoulli'
    """
    read = read_data(model, data, complete=False, shapes_only=True).model
    proofs = [structure(part).conjugate for part in read.parts or (read,)]
    families = dict.fromkeys(proof.family for proof in proofs if proof and proof.family)
    return Explanation(" and ".join(families) if all(proofs) else None, plan_text(read))
