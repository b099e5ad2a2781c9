"""Finds indices that JAX would clamp, drop or count from the end, at any depth of a graph.

Two kinds of mark pass through the graph element by element: from the negative numbers of the inputs
to the indices that copy them, and from what a wrong index looks up to the result. So a lookup that
is masked out, or lies in a branch that is not taken, does not count. Only variables that follow
from the known inputs are ever computed.
"""

import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.tracing.content import equations
from ppl_bandits.tracing.graph import Graph, Node, Traced, Variables, assign
from ppl_bandits.tracing.primitives import marks
from ppl_bandits.tracing.primitives.ranges import outside
from ppl_bandits.tracing.primitives.rules import Branch, Cast, Choice, Loop, Move, Nested, While
from ppl_bandits.tracing.primitives.table import RULES, rule_of
from ppl_bandits.types import Numbers

_INDEXING = frozenset(name for name, rule in RULES.items() if rule.indexes or rule.clamps)


class _Facts(NamedTuple):
    """What is known of one variable. None stands for an unknown value, or for no mark."""

    value: Array | None
    negative: Array | None
    """Marks the copies of an input's negative numbers."""
    spoilt: Array | None
    """Marks what a wrong index has decided."""


def stays_in_bounds(function: Traced, *args: object) -> Array:
    """Tell whether a traced function indexes within bounds on these arguments."""
    graph = function.graph
    return indexes_rightly(graph, graph.outputs, function.arrays | assign(graph.inputs, args))


def indexes_rightly(
    graph: Graph,
    wanted: Variables,
    known: Mapping[int, Numbers],
    *,
    signed: Variables = None,
    even_if_masked: bool = True,
) -> Array:
    """Tell whether no index that follows from the `known` inputs is wrong on the way to `wanted`.

    One is wrong if it is out of range, or a negative number copied from the inputs `signed`. A
    plain lookup must be in range `even_if_masked` out, since rows are grouped by its index.
    """
    walk = _Walk(graph, wanted, {v: jnp.asarray(x) for v, x in known.items()})
    wrong = []
    checked = set()
    for node in walk.nodes if even_if_masked else ():
        limits = rule_of(node).limits
        found = limits(graph, node) if limits else []
        indices = [(walk.index(variable), limit) for variable, limit in found]
        wrong += [outside(index, limit) for index, limit in indices if index is not None]
        if found and all(index is not None for index, _ in indices):
            checked.add(node.outputs[0])
    deeper = [node.inputs for node in walk.nodes if _indexes_inside(node)]
    indexing = graph.needed((walk.wraps, deeper))[1]
    for variable in indexing.intersection(jax.tree.leaves(signed), known):
        walk.negative[variable] = walk.values[variable] < 0
    walk.run(indexing, checked)
    wrong += [walk.spoilt[v] for v in jax.tree.leaves(wanted) if v in walk.spoilt]
    return ~jnp.array([x.any() for x in wrong], bool).any()


class _Walk:
    """The values and the marks of one graph's variables."""

    def __init__(self, graph: Graph, wanted: Variables, values: dict[int, Array]) -> None:
        self._graph = graph
        self._inputs = set(jax.tree.leaves(graph.inputs)) - graph.defaults.keys()
        self.nodes = graph.needed(wanted)[0]
        self.wraps = _wraps(graph, self.nodes)
        self._switches = _switches(graph, self.nodes)
        self.values = values
        self.negative: dict[int, Array] = {}
        self.spoilt: dict[int, Array] = {}

    def evaluate(self, variable: int) -> Array | None:
        """Return a variable's value, or None if it reads an input that is not known."""
        if variable not in self.values:
            nodes, read = self._graph.needed(variable, self.values)
            if not read & self._inputs <= self.values.keys():
                return None
            made = [variable, *(v for node in nodes for v in node.outputs)]
            self.values |= self._graph.run({v: v for v in made}, self.values)
        return self.values[variable]

    def index(self, variable: int) -> Array | None:
        """Do as `evaluate`, but with 0 for an unknown part, as a latent `z` is of `w[z, i]`."""
        value = self.evaluate(variable)
        node = self._graph.made_by.get(variable)
        if value is not None or node is None or not _passes_on(node):
            return value
        parts = [self.index(v) for v in node.inputs]
        if all(part is None for part in parts):
            return None
        filled = [
            jnp.zeros(self._graph.shapes[v], self._graph.dtypes[v]) if part is None else part
            for v, part in zip(node.inputs, parts, strict=True)
        ]
        return node.results(*filled)[variable]

    def facts(self, variable: int) -> _Facts:
        """Return all that is known of a variable."""
        value = self.evaluate(variable)
        return _Facts(value, self.negative.get(variable), self.spoilt.get(variable))

    def learn(self, variables: Iterable[int], facts: Iterable[_Facts]) -> None:
        """Take in the facts about some variables."""
        for variable, found in zip(variables, facts, strict=True):
            for kept, x in zip((self.values, self.negative, self.spoilt), found, strict=True):
                if x is not None:
                    kept[variable] = x

    def run(self, indexing: Collection[int], checked: Collection[int] = ()) -> None:
        """Mark every variable. Negative numbers are followed only through those in `indexing`."""
        graph = self._graph
        for node in self.nodes:
            rule = rule_of(node)
            may_index = any(v in indexing for v in node.outputs)
            negative = may_index and not self.negative.keys().isdisjoint(node.inputs)
            spoilt = not self.spoilt.keys().isdisjoint(node.inputs)
            if isinstance(rule, Nested):
                if negative or spoilt or _indexes_inside(node):
                    operands = [self.facts(v) for v in node.inputs]
                    self.learn(node.outputs, _through(graph, node, rule, operands))
                continue
            if negative:
                self.negative |= marks.copied(graph, self.evaluate, node, self.negative)
            if spoilt:
                self.spoilt |= marks.spread(graph, self.evaluate, node, self.spoilt)
            if rule.strays and node.outputs[0] not in checked:
                self._spoil(node.outputs[0], rule.strays(graph, node, self.index))
            if node.outputs[0] in self._switches:
                self._spoil(node.outputs[0], self._moved_by(node))
            if node.outputs[0] in self.wraps and node.inputs[1] in self.negative:
                below = self.evaluate(node.inputs[0])
                self._spoil(node.outputs[0], _both(below, self.negative[node.inputs[1]]))

    def _moved_by(self, clamp: Node) -> Array | None:
        before = self.evaluate(clamp.inputs[1])
        after = self.evaluate(clamp.outputs[0])
        return None if before is None or after is None else before != after

    def _spoil(self, variable: int, found: Array | None) -> None:
        if found is not None:
            whole = jnp.broadcast_to(found, self._graph.shapes[variable])
            self.spoilt[variable] = whole | self.spoilt.get(variable, False)


def _both(first: Array | None, second: Array) -> Array | None:
    return None if first is None else first & second


def _passes_on(node: Node) -> bool:
    """Tell whether a node only arranges its operands, or changes their type."""
    rule = rule_of(node)
    return isinstance(rule, Move | Cast) and not (rule.indexes or isinstance(rule, Choice))


def _switches(graph: Graph, nodes: list[Node]) -> set[int]:
    """Return the indices that `lax.switch` has clamped to its branches."""
    clamped = {node.outputs[0] for node in nodes if rule_of(node).clamps}
    if not clamped:
        return clamped
    choosing = [node.inputs[0] for node in nodes if isinstance(rule_of(node), Branch | Choice)]
    return clamped & graph.needed(choosing, through=_passes_on)[1]


def _wraps(graph: Graph, nodes: list[Node]) -> list[int]:
    """Return the results of the `where(i < 0, i + size, i)` that JAX puts before a lookup."""
    indices = [rule_of(node).controls(node.inputs) for node in nodes if rule_of(node).indexes]

    def is_wrap(node: Node | None) -> bool:
        if node is None or not isinstance(rule_of(node), Choice):
            return False
        test = graph.made_by.get(node.inputs[0])
        return test is not None and rule_of(test).is_less and test.inputs[0] == node.inputs[1]

    sources = graph.needed(indices, through=_passes_on)[1]
    return [variable for variable in sorted(sources) if is_wrap(graph.made_by.get(variable))]


def _indexes_inside(node: Node) -> bool:
    rule = rule_of(node)
    programs = rule.programs(node) if isinstance(rule, Nested) else []
    return any(eqn.primitive.name in _INDEXING for x in programs for eqn in equations(x.jaxpr))


def _called(graph: Graph, operands: Sequence[_Facts]) -> list[_Facts]:
    """Return the facts about a graph's results, with every mark spelt out."""
    walk = _Walk(graph, graph.outputs, {})
    walk.learn(graph.inputs, operands)
    walk.run(indexing=range(len(graph.shapes)))
    return [_spelt_out(walk.facts(v), graph.shapes[v]) for v in graph.outputs]


def _spelt_out(facts: _Facts, shape: tuple[int, ...]) -> _Facts:
    value, *found = facts
    return _Facts(value, *(jnp.zeros(shape, bool) if x is None else x for x in found))


def _decided_by(control: _Facts, facts: _Facts) -> _Facts:
    """Spoil a result if a wrong index has decided which branch or how many steps it took."""
    if control.spoilt is None or facts.spoilt is None:
        return facts
    return facts._replace(spoilt=facts.spoilt | _leading(control.spoilt, facts.spoilt))


def _leading(flags: Array, like: Array) -> Array:
    """Broadcast flags along the later axes. Under `vmap`, a loop has one for each element."""
    return jnp.broadcast_to(
        flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim)), like.shape
    )


def _through(graph: Graph, node: Node, rule: Nested, operands: list[_Facts]) -> list[_Facts]:
    """Return the facts about the results of a call, a branch or a loop."""
    graphs = rule.graphs(node)
    if isinstance(rule, Branch):
        which, *rest = operands
        cases = zip(*(_called(branch, rest) for branch in graphs), strict=True)
        return [_decided_by(which, _picked(which.value, each)) for each in cases]
    if isinstance(rule, Loop):
        return _scanned(graphs[0], operands, rule.carry(graph, node, graphs[0]), *rule.steps(node))
    if isinstance(rule, While):
        return _repeated(graphs[0], graphs[1], *rule.parts(node, operands))
    return _called(graphs[0], operands)


def _picked(which: Array | None, cases: Sequence[_Facts]) -> _Facts:
    values, *found = zip(*cases, strict=True)
    if which is None:
        return _Facts(None, *(functools.reduce(operator.or_, each) for each in found))
    value = None if any(x is None for x in values) else jax.lax.select_n(which, *values)
    return _Facts(value, *(jax.lax.select_n(which, *each) for each in found))


def _settled(body: Graph, operands: list[_Facts], carry: slice) -> list[_Facts]:
    """Return a loop's first carry, without the values that any step makes unknown."""
    carried = body.inputs[carry]
    unknown = {v for v, x in zip(body.inputs, operands, strict=True) if x.value is None}
    while True:
        reached = body.reached(list(unknown))
        lost = {v for v, result in zip(carried, body.outputs, strict=False) if result in reached}
        if lost <= unknown:
            break
        unknown |= lost
    return [
        _spelt_out(x._replace(value=None) if v in unknown else x, body.shapes[v])
        for v, x in zip(carried, operands[carry], strict=True)
    ]


def _like(carry: list[_Facts], results: list[_Facts]) -> list[_Facts]:
    """Return a step's next carry, which knows no more values than its last."""
    pairs = zip(carry, results, strict=False)
    return [new._replace(value=None) if old.value is None else new for old, new in pairs]


def _scanned(
    body: Graph, operands: list[_Facts], carry: slice, length: int, reverse: bool
) -> list[_Facts]:
    def step(state: list[_Facts], own: list[_Facts]) -> tuple[list[_Facts], list[_Facts]]:
        results = _called(body, [*operands[: carry.start], *state, *own])
        return _like(state, results), results[len(state) :]

    first = _settled(body, operands, carry)
    last, stacked = jax.lax.scan(step, first, operands[carry.stop :], length, reverse=reverse)
    return [*last, *stacked]


def _repeated(
    test: Graph, body: Graph, of_test: list[_Facts], of_body: list[_Facts], carry: list[_Facts]
) -> list[_Facts]:
    def tested(state: list[_Facts]) -> tuple[Array | None, list[_Facts]]:
        (going,) = _called(test, [*of_test, *state])
        return going.value, [_decided_by(going, x) for x in state]

    def step(state: list[_Facts]) -> list[_Facts]:
        return _like(state, _called(body, [*of_body, *state]))

    going, first = tested(_settled(body, [*of_body, *carry], slice(len(of_body), None)))
    if going is None:  # the number of steps is unknown, so only the first is followed
        return [_picked(None, each) for each in zip(first, step(first), strict=True)]

    def advance(last: tuple[Array, list[_Facts]]) -> tuple[Array, list[_Facts]]:
        going, state = last
        kept = jax.tree.map(
            lambda new, old: jax.lax.select(_leading(going, old), new, old), step(state), state
        )
        still, marked = tested(kept)
        assert still is not None
        return still, marked

    return jax.lax.while_loop(lambda last: last[0].any(), advance, (going, first))[1]
