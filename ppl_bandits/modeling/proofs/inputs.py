"""Proves how a variable depends on a row's inputs, whatever the latents and the arm."""

import jax
import numpy as np

from ppl_bandits.modeling.labels import label_graph
from ppl_bandits.modeling.model import Model
from ppl_bandits.tracing.graph import Variables
from ppl_bandits.tracing.primitives.rules import Cast, Move
from ppl_bandits.tracing.primitives.table import rule_of


def is_affine_in(model: Model, variable: int, inputs: Variables) -> bool:
    """Tell whether it is a constant plus a constant multiple of each number in some inputs."""
    graph = model.graph
    labels = label_graph(graph, {str(v): v for v in jax.tree.leaves(inputs)})
    # The labels' rules are those of real numbers. Whole ones round when divided, and overflow.
    for node in graph.needed(variable)[0]:
        whole = any(labels[v].sites and graph.dtypes[v] != np.float64 for v in node.outputs)
        if whole and not isinstance(rule_of(node), Move):
            return False
    return labels[variable].affine


def is_the_reward(model: Model, variable: int) -> bool:
    """Tell whether it is the model's one reward, a float, but for any change of shape or type."""
    reward, *others = jax.tree.leaves(model.inputs.reward)
    graph = model.graph
    if others or graph.size(reward) != 1 or graph.size(variable) != 1:
        return False
    nodes = graph.needed(variable)[0]
    only_moved = all(len(n.inputs) == 1 and isinstance(rule_of(n), Move | Cast) for n in nodes)
    return only_moved and graph.depends(variable, reward) and graph.dtypes[reward] == np.float64
