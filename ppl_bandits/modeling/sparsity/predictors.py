"""The few affine numbers through which a row's likelihood or value reads the Gaussian latents."""

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.modeling.labels import Label
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.conjugacy import NoProofError
from ppl_bandits.modeling.reading.program import pack, packed_size, unpack
from ppl_bandits.modeling.sparsity.fields import Fields
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.graph import Known, Variables
from ppl_bandits.tracing.primitives.table import rule_of
from ppl_bandits.types import Columns

_LINKS = {"exp": jnp.exp, "logistic": jax.nn.sigmoid}


def affine_fields(model: Model, fields: Fields, labels: list[Label]) -> list[int]:
    """Return each field's variable, or that of its argument if it is such as `sigmoid(walk)`.

    A row then picks its cell first, and applies the link to that.
    """
    found = []
    for field in fields.shapes:
        if labels[field].affine:
            found.append(field)
            continue
        node = model.graph.made_by[field]
        if not (rule_of(node).link and labels[node.inputs[0]].affine):
            raise NoProofError(f"the latents pass through {labels[field].cause!r}")
        found.append(node.inputs[0])
    return found


class Predictors:
    """The last variables on the way to `wanted` that are affine in the cells that a row reads."""

    def __init__(
        self, model: Model, fields: Fields, labels: list[Label], wanted: Variables
    ) -> None:
        self._model = model
        affine = {v for v, label in enumerate(labels) if label.sites and label.affine}
        stops = affine | fields.reads.keys()
        last = sorted(model.graph.needed(wanted, stops)[1] & stops)
        self.shapes = {v: model.graph.shapes[v] for v in last}
        self.size = packed_size(self.shapes)
        self._links = {v: _LINKS[link] for v in last if (link := labels[v].link)}

    def of(self, known: Known, row: Rows, reward: Columns | None) -> Array:
        """Return the predictors `[size]`, from the cells that a row reads and the other latents."""
        return pack(
            self._model.on_row({v: v for v in self.shapes}, known, row, reward), self.shapes
        )

    def given(self, predictors: Array) -> Known:
        """Name the predictors by their variables in the graph."""
        known = unpack(predictors, self.shapes)
        return known | {v: link(known[v]) for v, link in self._links.items()}
