"""How many numbers it takes to evaluate a model, by which work is cut into pieces that fit."""

from typing import NamedTuple

from ppl_bandits.modeling.model import Model
from ppl_bandits.tracing.graph import Variables


class Work(NamedTuple):
    """The numbers that follow from one draw of the latents."""

    row: int
    """Those that each row computes."""
    shared: int
    """The latents, and those that are computed once for all the rows."""
    shared_reads: int
    """Those that the shared ones are computed from, fixed matrices included."""

    @classmethod
    def of(cls, model: Model, wanted: Variables) -> "Work":
        """Count the numbers behind some variables of the graph."""
        graph = model.graph
        inputs = model.inputs
        of_rows = graph.reached((inputs.row, inputs.reward, inputs.unseen, inputs.per_row))
        row = 1
        shared = model.dim
        shared_reads = 0
        for node in graph.needed(wanted)[0]:
            if not model.labels[node.outputs[0]].sites:
                continue
            size = sum(map(graph.size, node.outputs))
            if node.outputs[0] in of_rows:
                row += size
            else:
                shared += size
                shared_reads += sum(map(graph.size, node.inputs))
        return cls(row, shared, shared_reads)

    @classmethod
    def of_density(cls, model: Model) -> "Work":
        """Count the numbers behind the log density of all the sites."""
        return cls.of(model, [site.log_prob for site in model.outputs.sites.values()])

    def on(self, rows: int) -> int:
        """Return the numbers for so many rows."""
        return self.shared + rows * self.row
