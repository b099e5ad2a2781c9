"""Trees are walked without JAX as JAX walks them, since both lay out the same rows."""

import jax
import numpy as np

from ppl_bandits.rounds import Rows
from ppl_bandits.system import trees


def test_the_order_and_the_structure_are_those_of_jax():
    rows = Rows(np.array(1), context={"b": 2, "a": 3, "B": 4}, features={10: 5, 9: 6})
    tree = [rows, (None, 7), {}]
    assert trees.leaves(tree) == jax.tree.leaves(tree)
    leaves, structure = jax.tree.flatten(tree)
    assert repr(trees.unflattened(tree, leaves[::-1])) == repr(structure.unflatten(leaves[::-1]))
    assert repr(trees.mapped(np.add, tree, tree)) == repr(jax.tree.map(np.add, tree, tree))
