"""Tells a user what was proved about their model."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ppl_bandits.fitting.data import read_data
from ppl_bandits.inference.auto import recommend
from ppl_bandits.inference.laplace import Laplace, late_indexing
from ppl_bandits.modeling.conjugacy import Regression
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.structure import structure
from ppl_bandits.numerics.precision import in_float64


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` proved. Print it for the details.

    Attributes
    ----------
    family
        The conjugate family, such as "Beta-Bernoulli", or None.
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
    conjugate = structure(read).conjugate
    return Explanation(conjugate and conjugate.family, "\n".join(_lines(read)))


def _lines(model: Model) -> list[str]:
    proved = structure(model)
    latents = ", ".join(f"{name}{list(shape) or ''}" for name, shape in model.shapes.items())
    lines = [f"Latents: {latents}. Observed: {', '.join(model.observed)}."]
    if proved.conjugate is not None:
        lines.append(f"Exact: proved to be {proved.conjugate.family}.")
    else:
        lines.append(f"Not exact: {proved.obstacle}.")
        if proved.glm:
            lines.append(
                "Proved to be a log-concave generalised linear model with a Gaussian prior."
            )
    blocks = proved.conjugate.blocks if isinstance(proved.conjugate, Regression) else proved.blocks
    if blocks.count > 1:
        lines.append(
            f"The {blocks.count:,} arms are independent, with {blocks.size:,} latent(s) each."
        )
    elif proved.cut.saves_work(1):
        lines.append(f"A row touches {proved.cut.size:,} of the {proved.cut.total:,} latents.")
    method = recommend(model)
    online = isinstance(method, Laplace) and method.online
    options = "covariance='diagonal', online=True" if online else ""
    lines.append(f"Auto uses {method.name}({options}).")
    if online and proved.conjugate is not None:
        lines.append("The exact posterior's covariance would be too large.")
    if online and (obstacle := late_indexing(model)):
        lines.append(f"It will be refused. {obstacle}")
    return lines + (
        [f"It can be fitted but not played. {model.unscorable}"] if model.unscorable else []
    )
