"""Writes a `cumsum` or a `scan` without its loop, as a function of all its states at once."""

import functools
from collections.abc import Container

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.tracing.graph import Graph, Node
from ppl_bandits.tracing.primitives.rules import Loop, Sum
from ppl_bandits.tracing.primitives.table import rule_of


def is_recurrence(node: Node) -> bool:
    """Tell whether a node passes a state along an axis, in a way that can be affine."""
    rule = rule_of(node)
    return rule.carries and isinstance(rule, Sum | Loop)


class Recurrence:
    """A node whose *states*, one for each step, follow from its `varying` operands."""

    def __init__(self, graph: Graph, node: Node, varying: Container[int]) -> None:
        self.node = node
        self._graph = graph
        self.shapes = [graph.shapes[node.outputs[0]]]
        """The shapes of the states."""
        rule = rule_of(node)
        if isinstance(rule, Loop):
            body, carried = rule.body(graph, node)
            moving = {
                inner for inner, v in zip(body.inputs, node.inputs, strict=True) if v in varying
            }
            for _ in carried:  # a state may come to vary through another
                reached = body.reached(list(moving))
                moving |= {
                    v for v, new in zip(carried, body.outputs, strict=False) if new in reached
                }
            self._varies = [v in moving for v in carried]
            steps, _ = rule.steps(node)
            self.shapes = [(steps, *body.shapes[v]) for v in carried if v in moving]

    def unrolled(
        self, states: list[Array], operands: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """Return the node's results at these states, and what each step would make its state."""
        rule = rule_of(self.node)
        if isinstance(rule, Loop):
            return self._unrolled_loop(rule, states, operands)
        axis = rule.running_axis(self.node)
        assert axis is not None
        totals = jnp.moveaxis(states[0], axis, 0)
        before = _before(totals, jnp.zeros_like(totals[0]), rule.runs_backwards(self.node))
        return states, [jnp.moveaxis(before, 0, axis) + operands[0]]

    def _unrolled_loop(
        self, rule: Loop, states: list[Array], operands: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        body, carried = rule.body(self._graph, self.node)
        carry = rule.carry(self._graph, self.node, body)
        steps, reverse = rule.steps(self.node)
        constants = dict(zip(body.inputs[: carry.start], operands, strict=False))
        sliced = dict(zip(body.inputs[carry.stop :], operands[carry.stop :], strict=True))
        first = dict(zip(carried, operands[carry], strict=True))
        following = dict(zip(carried, body.outputs, strict=False))
        varying = [v for v, varies in zip(carried, self._varies, strict=True) if varies]
        known = {v: new for v, new in following.items() if v not in varying}

        # What reads no latent, such as the number of the step, is simply run.
        needed = body.needed(known)[1]
        constants_read = {v: x for v, x in constants.items() if v in needed}
        sliced_read = {v: x for v, x in sliced.items() if v in needed}
        after = dict(zip(varying, states, strict=True))
        if known:
            start = {v: first[v] for v in known}
            step = functools.partial(_counted, body, known, constants_read)
            after |= jax.lax.scan(step, start, sliced_read, steps, reverse)[1]
        before = {v: _before(after[v], first[v], reverse) for v in carried}
        results = jax.vmap(lambda own: body.run(list(body.outputs), constants | own))(
            before | sliced
        )
        last = [after[v][0 if reverse else -1] for v in carried]
        return last + results[len(carried) :], [results[carried.index(v)] for v in varying]


def _counted(
    body: Graph,
    wanted: dict[int, int],
    constants: dict[int, Array],
    state: dict[int, Array],
    sliced: dict[int, Array],
) -> tuple[dict[int, Array], dict[int, Array]]:
    new = body.run(wanted, constants | state | sliced)
    return new, new


def _before(states: Array, first: Array, reverse: bool) -> Array:
    """Return the state that each step starts from."""
    if reverse:
        return jnp.concatenate([states[1:], first[None]])
    return jnp.concatenate([first[None], states[:-1]])
