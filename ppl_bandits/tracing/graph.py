"""A traced function as a flat list of operations that can be cut anywhere.

User code runs only while it is traced here. Everything later runs the graph, which owns its
constants and is recognised by its content: an equal function compiles nothing anew, and one
whose closure or globals changed is never mistaken for its former self. A graph that leaves some
Python to run later, such as a callback, equals only itself.
"""

import collections
import contextlib
import contextvars
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from ppl_bandits.tracing.arrays import is_key
from ppl_bandits.tracing.cache.calls import UnknownError
from ppl_bandits.tracing.content import Content, built_in, callback_results, digest, is_betaln
from ppl_bandits.tracing.pickling import check_unchanged
from ppl_bandits.tracing.rewrites.special import log_beta
from ppl_bandits.tracing.user_code import TRACING, trace, trace_once
from ppl_bandits.types import Numbers

CONTROL_FLOW = ("scan", "cond")
_BOUND = contextvars.ContextVar[dict[int, Mapping[int, Numbers]]]("bound")
_Fact = TypeVar("_Fact")

Variables = int | Iterable[object] | None
"""A variable of a graph, or any pytree of them."""

Known = dict[int, Array]
"""The values of some variables."""


class Node(NamedTuple):
    """One primitive applied to numbered variables."""

    primitive: core.Primitive
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        """The primitive's name, for a message. `rule_of` tells what it does."""
        return str(self.primitive.name)

    def results(self, *values: Numbers) -> Known:
        """Run the primitive, and return the value of each output."""
        result = self.apply(*values)
        results = result if self.primitive.multiple_results else [result]
        return dict(zip(self.outputs, results, strict=True))

    def apply(self, *values: Numbers) -> Any:
        """Run the primitive."""
        return self.primitive.bind(*values, **self.primitive.get_bind_params(self.params))


class Graph:
    """The operations of `function(*args)`, with calls inlined and repeated work merged.

    Variables are integers. `inputs` and `outputs` mirror the function's arguments and result.
    An `open_ended` graph may close over tracers. It runs only under the trace that made it.
    """

    def __init__(
        self, function: Callable[..., object], *args: object, open_ended: bool = False
    ) -> None:
        self.nodes: list[Node] = []
        self.made_by: dict[int, Node] = {}
        self.shapes: list[tuple[int, ...]] = []
        self.dtypes: list[Any] = []
        self.constants: dict[int, Numbers] = {}
        self.defaults: dict[int, Numbers] = {}
        """The values of inputs that a run may leave out."""
        self._closed_over: dict[int, Numbers] = {}
        self._known: dict[Hashable, tuple[int, ...]] = {}
        self._open_ended = open_ended
        self._source = (function, args)
        tracer = trace_once if open_ended else trace
        traced, self.result = tracer(function, *args)
        inputs = [self._variable(var) for var in traced.jaxpr.invars]
        self.inputs: Any = jax.tree.unflatten(jax.tree.structure(args), inputs)
        outputs = self._inline(traced, inputs)
        self.outputs: Any = jax.tree.unflatten(jax.tree.structure(self.result), outputs)
        # Equal numbers are merged among the constants, which no longer say where each was used.
        single = [x for x in traced.consts if not np.ndim(x)]
        self._own_constants = [*self.constants.values(), *single]
        self._form: Hashable = object()  # what is not wholly known equals only itself
        if not open_ended:
            with TRACING:
                content = Content(traced.jaxpr)
            self._content = content
            self._jaxpr = traced.jaxpr
            scalars = digest(x for x in self._own_constants if not np.ndim(x))
            structure = jax.tree.structure((args, self.result))
            if content.complete:
                self._form = (content.digest, structure, scalars, frozenset(content.primitives))

    @property
    def arrays(self) -> dict[int, Numbers]:
        """The constants that are not single numbers."""
        return {v: x for v, x in self.constants.items() if np.ndim(x) > 0}

    def __eq__(self, other: object) -> bool:
        """Compare everything but the contents of `arrays`."""
        return isinstance(other, Graph) and self._form == other._form

    def __hash__(self) -> int:
        return hash(self._form)

    def _description(self) -> object:
        """Return what `__eq__` compares, in terms that hold in every process."""
        if not (isinstance(self._form, tuple) and built_in(self._content.primitives)):
            raise UnknownError
        if not self._content.lasting:
            with TRACING:
                if Content(self._jaxpr).digest != self._content.digest:
                    raise UnknownError
        return self._form[:3]

    def __deepcopy__(self, memo: object) -> "Graph":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return _traced_again, (*self._source, self.fingerprint())

    def fingerprint(self) -> str:
        """Hash all that can be seen of what the graph computes, alike in every process."""
        text = f"{self._content.digest} {jax.tree.flatten(self.outputs)}".encode()
        return digest(
            [text, *self._own_constants, *self.defaults.values(), *callback_results(self._jaxpr)]
        )

    def extend(self, function: Callable[[Known], object], variables: Iterable[int]) -> Any:
        """Append a function of some variables' values, and return the variables of its result.

        The graph keeps its identity, so the function must follow from the graph alone.
        """
        like = {v: jax.ShapeDtypeStruct(self.shapes[v], self.dtypes[v]) for v in sorted(variables)}
        traced, result = trace_once(function, like)
        return jax.tree.unflatten(jax.tree.structure(result), self._inline(traced, list(like)))

    @contextlib.contextmanager
    def binding(self, values: Mapping[int, Numbers]) -> Iterator[None]:
        """Have every run within the block take `values` in place of the `defaults`."""
        token = _BOUND.set({**_BOUND.get({}), id(self): values})
        try:
            yield
        finally:
            _BOUND.reset(token)

    def _variable(self, atom: core.Var | core.Literal) -> int:
        self.shapes.append(getattr(atom.aval, "shape", ()))
        self.dtypes.append(getattr(atom.aval, "dtype", None))
        return len(self.shapes) - 1

    def _constant(self, atom: Any, value: Any) -> int:
        if self._open_ended:
            variable = self._variable(atom)
            self._closed_over[variable] = value
            return variable
        if not is_key(atom.aval):
            value = np.array(value, dtype=atom.aval.dtype)
        key = (value.dtype, digest([value])) if value.ndim == 0 else object()
        if key not in self._known:
            self._known[key] = (self._variable(atom),)
            self.constants[self._known[key][0]] = value
        return self._known[key][0]

    def _inline(
        self, closed: core.ClosedJaxpr, arguments: list[int], whole: bool = False
    ) -> list[int]:
        jaxpr = closed.jaxpr
        names = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            names[var] = self._constant(var, value)

        def read(atom: core.Var | core.Literal) -> int:
            return self._constant(atom, atom.val) if isinstance(atom, core.Literal) else names[atom]

        for eqn in jaxpr.eqns:
            inputs = [read(atom) for atom in eqn.invars]
            if eqn.primitive.name == "jit":
                outputs = tuple(self._inline(_body(eqn), inputs))
            elif eqn.primitive.name == "device_put":
                outputs = tuple(inputs)
            elif eqn.primitive.name in CONTROL_FLOW and not (whole or eqn.effects):
                outputs = self._by_dependence(eqn, inputs)
            else:
                outputs = self._node(eqn, tuple(inputs))
            names.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _by_dependence(self, eqn: core.JaxprEqn, inputs: list[int]) -> tuple[int, ...]:
        """Split a loop or a branch, so that no result seems to read more than it does."""
        bind = Node(eqn.primitive, eqn.params, (), ()).apply
        jaxpr = jax.make_jaxpr(bind)(*(atom.aval for atom in eqn.invars)).jaxpr
        places = range(len(eqn.outvars))
        groups = collections.defaultdict[tuple[bool, ...], list[int]](list)
        for place in places:
            _, read = dce_jaxpr(jaxpr, [p == place for p in places])
            groups[tuple(read)].append(place)
        found: dict[int, int] = {}
        for group in groups.values():
            part, used = dce_jaxpr(jaxpr, [place in group for place in places])
            arguments = list(itertools.compress(inputs, used))
            outputs = self._inline(core.ClosedJaxpr(part, ()), arguments, whole=True)
            found |= zip(group, outputs, strict=True)
        return tuple(found[place] for place in places)

    def _node(self, eqn: core.JaxprEqn, inputs: tuple[int, ...]) -> tuple[int, ...]:
        # A write has no result that anything reads, so a graph would leave it out.
        if any(isinstance(var.aval, jax.ref.AbstractRef) for var in eqn.outvars):
            raise ValueError(
                "The function makes a jax.new_ref, whose writes cannot be followed. Use an array "
                "and x.at[index].set(value)."
            )
        opaque = any(map(callable, eqn.params.values())) or any(core.jaxprs_in_params(eqn.params))
        key = object() if opaque else (eqn.primitive, inputs, repr(eqn.params))
        if key not in self._known:
            self._known[key] = tuple(self._variable(var) for var in eqn.outvars)
            self.nodes.append(Node(eqn.primitive, eqn.params, inputs, self._known[key]))
            self.made_by |= dict.fromkeys(self._known[key], self.nodes[-1])
        return self._known[key]

    def literal(self, variable: int) -> float | None:
        """Return the value of a variable that is one number written in the code."""
        value = self.constants.get(variable, self._closed_over.get(variable))
        if value is None or isinstance(value, jax.Array) or np.ndim(value):
            return None
        return float(np.asarray(value))

    def size(self, variable: int) -> int:
        """Return the number of elements in a variable."""
        return math.prod(self.shapes[variable])

    def needed(
        self,
        wanted: Variables,
        known: Iterable[int] = (),
        *,
        through: Callable[[Node], object] | None = None,
    ) -> tuple[list[Node], set[int]]:
        """Return the nodes and the variables that lead from `known` to the pytree `wanted`.

        This is the walk backwards. It stops at any node that `through` rejects.
        """
        known = set(known)
        variables = set(jax.tree.leaves(wanted))
        nodes = []
        for node in reversed(self.nodes):
            is_read = any(v in variables and v not in known for v in node.outputs)
            if is_read and (through is None or through(node)):
                nodes.append(node)
                variables.update(node.inputs)
        return nodes[::-1], variables

    def depends(self, wanted: Variables, on: Variables) -> bool:
        """Tell whether any variable in `wanted` is computed from any in `on`."""
        return not self.needed(wanted)[1].isdisjoint(jax.tree.leaves(on))

    def reached(self, starts: Variables, stops: Iterable[int] = ()) -> set[int]:
        """Return the variables that are computed from `starts`, but not through `stops` alone."""
        stops = set(stops)
        found = set(jax.tree.leaves(starts)) - stops
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.update(set(node.outputs) - stops)
        return found

    def run(self, wanted: Variables, known: Mapping[int, Numbers]) -> Any:
        """Compute the pytree of variables `wanted` from the values of any `known` ones."""
        bound = _BOUND.get({}).get(id(self), self.defaults)
        values = {**self.constants, **self._closed_over, **self.defaults, **bound, **known}
        for node in self.needed(wanted, known)[0]:
            operands = [values[v] for v in node.inputs]
            if node.primitive.name.startswith("custom_"):  # its rule may index them by a tracer
                operands = [jax.numpy.asarray(x) for x in operands]
            for variable, value in node.results(*operands).items():
                values.setdefault(variable, value)
        return jax.tree.map(lambda variable: jax.numpy.asarray(values[variable]), wanted)


def carry(
    facts: Mapping[int, _Fact],
    nodes: Iterable[Node],
    step: Callable[[Node, Mapping[int, _Fact]], Mapping[int, _Fact]],
) -> dict[int, _Fact]:
    """Return some facts about variables, with all that follows from them.

    This is the walk forwards. `step` is given each node that reads a variable with a fact, and the
    facts so far. It returns those about the node's outputs.
    """
    found = dict(facts)
    for node in nodes:
        if not found.keys().isdisjoint(node.inputs):
            found |= step(node, found)
    return found


def _body(call: core.JaxprEqn) -> core.ClosedJaxpr:
    """Return the jaxpr of a jitted call, with a short one in place of JAX's `betaln`.

    The second derivative of that takes 10 s to compile.
    """
    if is_betaln(call):
        return jax.make_jaxpr(log_beta)(*(atom.aval for atom in call.invars))
    body: core.ClosedJaxpr = call.params["jaxpr"]
    return body


def _traced_again(
    function: Callable[..., object], args: tuple[object, ...], fingerprint: str
) -> Graph:
    graph = Graph(function, *args)
    check_unchanged(graph.fingerprint() == fingerprint)
    return graph


def assign(variables: object, values: object) -> Known:
    """Pair a pytree of variables with a pytree of values of the same structure."""
    leaves = jax.tree.leaves(variables)
    structure: Any = jax.tree.structure(variables)
    return dict(zip(leaves, structure.flatten_up_to(values), strict=True))


class Traced(eqx.Module):
    """A traced function whose array constants are passed as data, not compiled in."""

    graph: Graph = eqx.field(static=True)
    arrays: dict[int, Numbers]

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self.graph = Graph(function, *args)
        self.arrays = self.graph.arrays

    def __call__(self, *args: object) -> Any:
        """Run the function on arguments of the shapes that it was traced with."""
        return self.graph.run(self.graph.outputs, self.arrays | assign(self.graph.inputs, args))
