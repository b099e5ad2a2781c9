"""Reads a user's function into a `Model`."""

import contextlib
import contextvars
import copy
import functools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from numpyro.primitives import _PYRO_STACK

from ppl_bandits.modeling.guards.contract import check_dependence, check_rows
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.decomposition import decompose
from ppl_bandits.modeling.reading.discovery import Unknowns, find_unknowns
from ppl_bandits.modeling.reading.gaps import guard_derivatives, without_gaps
from ppl_bandits.modeling.reading.integration import integrated
from ppl_bandits.modeling.reading.isolation import snapshot
from ppl_bandits.modeling.reading.mismatches import naming_the_argument
from ppl_bandits.modeling.reading.program import Program, trace_program
from ppl_bandits.modeling.reading.rewards import find_reward, workable
from ppl_bandits.modeling.reading.signature import Caller, ContractError
from ppl_bandits.modeling.sparsity.proof import prove_sparse
from ppl_bandits.rounds import Batch, LevelCounts, Rows
from ppl_bandits.rounds.rows import only
from ppl_bandits.tracing import pickling
from ppl_bandits.tracing.content import digest
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.tracing.sharing import known_by_name, shared, unknown_code
from ppl_bandits.tracing.user_code import TRACING
from ppl_bandits.types import Columns, ModelFunction

_Readings = dict[Hashable, tuple[ModelFunction, Model]]
_readings = contextvars.ContextVar[_Readings | None]("readings", default=None)


class _Recipe(NamedTuple):
    """A function as it was when it was read, and blank inputs of the shapes that it was given."""

    function: ModelFunction
    rows: Rows
    reward: Columns
    num_arms: int | None
    level_counts: LevelCounts
    withheld: tuple[str, ...]

    def caller(self) -> Caller:
        """Return what runs the function."""
        return Caller(self.function, self.rows, self.num_arms, "the call", self.level_counts)


class _SharedModel(Model):
    """A model that compiled code knows by `identity`, so that each reading can have its own."""

    recipe: _Recipe

    def __init__(self, program: Program, num_arms: int | None, withheld: tuple[str, ...]) -> None:
        guard_derivatives(program.graph)
        program, integrals = integrated(program)
        super().__init__(program, num_arms, integrals)
        self.withheld = withheld
        self.identity: Hashable = object()
        check_dependence(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SharedModel) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __copy__(self) -> "_SharedModel":
        twin = object.__new__(_SharedModel)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: object) -> "_SharedModel":
        return self

    @in_float64
    def __reduce__(self) -> tuple[object, ...]:
        return _read_again, (pickling.dumps(self.recipe), self.graph.fingerprint(), self.unscorable)


def read_model(
    function: ModelFunction,
    rows: Rows,
    reward: Columns | None,
    num_arms: int | None,
    source: str,
    level_counts: LevelCounts = (),
    withheld: tuple[str, ...] = (),
) -> Model:
    """Read `function` as it behaves on inputs like `rows`, which are NumPy arrays.

    `reward` may be None when none is known yet. `source` names where the inputs come from, for
    error messages. Functions that compute the same thing give equal models, which share their
    proofs and compiled code. Its plan does without the pairs and steps that are `withheld`.
    """
    arguments = function, rows, reward, num_arms, source, level_counts, withheld
    readings = _readings.get()
    if readings is None:
        return _read(*arguments)
    arrays, structure = jax.tree.flatten((rows, reward))
    inputs = structure, tuple((x.shape, x.dtype) for x in arrays), digest(arrays)
    key = id(function), inputs, num_arms, source, level_counts, withheld
    if key not in readings:
        readings[key] = function, _read(*arguments)  # which keeps the function's id taken
    return copy.copy(readings[key][1])


@contextlib.contextmanager
def reading_once() -> Iterator[None]:
    """Within this block, in which no function changes, do not trace one twice on equal inputs."""
    token = _readings.set({})
    try:
        yield
    finally:
        _readings.reset(token)


def _read(
    function: ModelFunction,
    rows: Rows,
    reward: Columns | None,
    num_arms: int | None,
    source: str,
    level_counts: LevelCounts,
    withheld: tuple[str, ...],
) -> Model:
    caller = Caller(function, rows, num_arms, source, level_counts)
    rows = only(rows, caller.inputs)
    if {"arm", "slate", "num_arms"}.isdisjoint(caller.inputs):
        num_arms = None  # so that a new arm compiles nothing anew
    count = probe_size((rows, reward), num_arms)
    if reward is None:
        reward = find_reward(caller, rows, count)
    try:
        unknowns = find_unknowns(caller, rows, reward, count)
    except ContractError:
        reward = workable(caller, rows, reward, count)
        unknowns = find_unknowns(caller, rows, reward, count)
    blank_rows, blank_reward = jax.tree.map(
        lambda x: np.zeros((1, *x.shape[1:]), x.dtype), (rows, reward)
    )
    recipe = _Recipe(snapshot(function), blank_rows, blank_reward, num_arms, level_counts, withheld)
    with naming_the_argument(caller, count):
        common = _common_model(caller, recipe, unknowns)
    tried = copy.copy(common)
    # Coupling shows only on rows that differ, so every call's rows are tried.
    with TRACING:
        check_rows(tried, without_gaps(rows), reward, count)
    return _own_model(common, caller, recipe, tried.unscorable)


@in_float64
def _read_again(pickled: bytes, fingerprint: str, unscorable: str) -> Model:
    recipe: _Recipe = pickling.loads(pickled)
    caller = recipe.caller()
    count = probe_size((recipe.rows, recipe.reward), recipe.num_arms)
    unknowns = find_unknowns(caller, recipe.rows, recipe.reward, count)
    common = _common_model(caller, recipe, unknowns)
    pickling.check_unchanged(common.graph.fingerprint() == fingerprint)
    model = _own_model(common, caller, recipe, unscorable)
    for part in model.parts or (model,):  # its method was prepared elsewhere
        prove_sparse(part)
    return model


def _common_model(caller: Caller, recipe: _Recipe, unknowns: Unknowns) -> _SharedModel:
    """Return the model that holds the proofs for all functions that equal this one."""
    trace = functools.partial(_traced_model, caller, recipe, unknowns)
    known = _known_untraced(recipe.function)
    return trace() if known is None else shared(trace, _common_model, known, recipe[1:])


def _known_untraced(function: ModelFunction) -> object:
    """Return all that a ready-made model reads besides its inputs, or None for any other code.

    NumPyro's handlers around the call could change even a ready-made model.
    """
    plain = function
    args: tuple[object, ...] = ()
    named: dict[str, object] = {}
    if type(function) is functools.partial:
        plain = function.func
        args = function.args
        named = function.keywords
    settings = [*args, *(named[name] for name in sorted(named))]
    if _PYRO_STACK or not known_by_name(plain) or not all(map(_is_numeric, settings)):
        return None
    return plain, args, named, digest(settings)


def _is_numeric(setting: object) -> bool:
    if type(setting) is np.ndarray:
        return setting.dtype.kind in "biuf"
    return type(setting) in (bool, int, float)


def _traced_model(caller: Caller, recipe: _Recipe, unknowns: Unknowns) -> _SharedModel:
    num_arms = recipe.num_arms
    count = probe_size((recipe.rows, recipe.reward), num_arms)
    program = trace_program(caller, unknowns, recipe.rows, recipe.reward, count)
    forms = {name: form.without(recipe.withheld) for name, form in program.forms.items()}
    program = program._replace(forms=forms)
    graph = program.graph
    facts = (
        program.forms,
        program.plates,
        unknowns[:2],
        [x.structure for x in unknowns.params.values()],
    )
    numbers = digest([*graph.arrays.values(), *graph.defaults.values()])
    inputs = graph, numbers, repr(facts), program.unscorable, num_arms, recipe.withheld
    return shared(lambda: _SharedModel(program, num_arms, recipe.withheld), read_model, *inputs)


def _own_model(common: _SharedModel, caller: Caller, recipe: _Recipe, unscorable: str) -> Model:
    decompose(common)  # proofs compute on the host, so none may be left for a trace to start
    model = copy.copy(common)
    model.caller = caller
    model.recipe = recipe
    model.unscorable = unscorable
    return model


def _recipe_of(model: Model) -> _Recipe:
    assert isinstance(model, _SharedModel)
    return model.recipe


def as_read(model: Model) -> tuple[Caller, Rows, Columns]:
    """Return a model's function as it was when it was read, with a blank row and reward."""
    recipe = _recipe_of(model)
    return recipe.caller(), recipe.rows, recipe.reward


def for_inputs(model: Model, rows: Rows) -> Model:
    """Return the model, read again if a column of whole numbers now holds fractions."""
    recipe = _recipe_of(model)
    rows = model.taken(rows)
    if [x.dtype for x in jax.tree.leaves(rows)] == [x.dtype for x in jax.tree.leaves(recipe.rows)]:
        return model
    count = len(rows.arm)
    reward = jax.tree.map(lambda x: np.ones((count, *x.shape[1:]), x.dtype), recipe.reward)
    return read_like(model, recipe.function, Batch(rows, reward, np.ones(count)))


def function_of(model: Model) -> ModelFunction:
    """Return a model's function as it was when it was read."""
    return _recipe_of(model).function


def read_like(
    model: Model,
    function: ModelFunction,
    example: Batch,
    num_arms: int | None = None,
    level_counts: LevelCounts | None = None,
) -> Model:
    """Read a function as a model was read, by default with as many arms and levels."""
    recipe = _recipe_of(model)
    return read_model(
        function,
        example.rows,
        example.reward,
        num_arms or recipe.num_arms,
        source="the call",
        level_counts=level_counts or recipe.level_counts,
        withheld=recipe.withheld,
    )


def for_methods(model: Model, methods: object) -> Model:
    """Return the model to run prepared `methods` on.

    All their compiled code is looked up by the model, so its identity has to cover theirs.
    """
    assert isinstance(model, _SharedModel)
    own = copy.copy(model)
    own.identity = shared(object, for_methods, model, list(unknown_code(methods)))
    return own


def probe_size(data: object, num_arms: int | None) -> int:
    """Return a number of rows that no other axis has, so that nothing broadcasts by accident."""
    sizes = {num_arms, *(size for x in jax.tree.leaves(data) for size in x.shape[1:])}
    return next(n for n in range(13, 1000, 2) if n not in sizes)
