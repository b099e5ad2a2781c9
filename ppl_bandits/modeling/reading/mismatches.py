"""Finds which of a user's arguments a model has failed on, by trying it on others.

JAX's own errors speak of tracers and of the shapes of a probe. If the model runs once a single
argument has another shape or type, that argument is the one to name.
"""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

from ppl_bandits.modeling.reading.discovery import find_unknowns, survey
from ppl_bandits.modeling.reading.program import trace_program
from ppl_bandits.modeling.reading.signature import (
    ARGUMENTS,
    Caller,
    ContractError,
    ModelRaisedError,
    shape_text,
)
from ppl_bandits.rounds import Rows
from ppl_bandits.types import Columns, HostArray

_MAX_TRIES = 60
_LONGEST = 2**16  # of an axis that is tried

Change = tuple[Any, str]
"""Another value for an argument, and what to say if the model runs on it."""


@contextlib.contextmanager
def naming_the_argument(caller: Caller, count: int) -> Iterator[None]:
    """Replace a model's failure on `count` rows by a sentence about its cause, if one is found."""
    try:
        yield
    except ModelRaisedError as failure:
        sentence = _cause(caller, failure, count)
        if sentence is None:
            raise
        raise ContractError(sentence) from failure.__cause__


def _cause(caller: Caller, failure: ModelRaisedError, count: int) -> str | None:
    rows = failure.rows
    error = failure.__cause__
    given: dict[str, Any] = {
        name: getattr(rows, name) for name in ("context", "features") if name in caller.inputs
    }
    if failure.reward is not None:
        given["reward"] = failure.reward
    if isinstance(error, KeyError):
        return _missing_column(given, error)
    if isinstance(error, AttributeError) and (sentence := _dotted_column(given, error)):
        return sentence
    if "truth value of an array" in str(error):
        return (
            "The model uses Python's `if`, `and` or `or` on an array, but gets its inputs for "
            "many rows at once. Use jnp.where, & and |."
        )
    if not isinstance(error, TypeError | ValueError | IndexError | AttributeError):
        return None
    if _runs(caller, rows, failure.reward, count):  # the fault lies elsewhere
        return None
    # The sizes that the model wants are among those that its error names.
    numbers = map(int, re.findall(r"\b\d+\b", str(error)))
    sizes = [size for size in dict.fromkeys(numbers) if 1 < size <= _LONGEST and size != count]

    def trials() -> Iterator[tuple[Caller, Rows, Columns | None, str]]:
        for option, value in _options(caller).items():
            for other, sentence in _other_options(option, value, sizes):
                yield caller.with_option(option, other), rows, failure.reward, sentence
        for kind in (_other_containers, _other_types, _other_shapes):
            for name, data in given.items():
                for other, sentence in kind(name, data, sizes):
                    if name == "reward":
                        yield caller, rows, other, sentence
                    else:
                        yield caller, rows._replace(**{name: other}), failure.reward, sentence
        for size in sizes if "num_arms" in caller.inputs else ():
            sentence = (
                f"num_arms is {caller.num_arms}, but the model has an array for {size} arms. Give "
                "it an entry for each arm, or size it by num_arms."
            )
            yield caller.with_num_arms(size), rows, failure.reward, sentence

    for other_caller, other_rows, reward, sentence in itertools.islice(trials(), _MAX_TRIES):
        if _runs(other_caller, other_rows, reward, count):
            return sentence
    return _wants_columns(given, error) or _several_misfit(given, error)


def _runs(caller: Caller, rows: Rows, reward: Columns | None, count: int) -> bool:
    try:
        survey(caller, rows, reward, count)
        if reward is not None:  # a wrong shape may show only in a density
            trace_program(caller, find_unknowns(caller, rows, reward, count), rows, reward, count)
    except ContractError:
        return False
    return True


def _missing_column(given: dict[str, Any], error: KeyError) -> str | None:
    tables = [f"{name} has {list(x)}" for name, x in given.items() if isinstance(x, dict)]
    if not (tables and error.args):
        return None
    return (
        f"The model reads the column {error.args[0]!r}, but {' and '.join(tables)}. Add that "
        "column, or correct its name."
    )


def _dotted_column(given: dict[str, Any], error: AttributeError) -> str | None:
    """Explain `context.age`, which only a DataFrame allows."""
    for name, data in given.items():
        if isinstance(data, dict) and isinstance(error.obj, dict) and error.name in data:
            return f"The model gets {name} as a dict of columns. Write {name}[{error.name!r}]."
    return None


def _several_misfit(given: dict[str, Any], error: BaseException) -> str | None:
    """Name the inputs whose widths JAX complains of, where no single change mends the model."""
    named = set(map(int, re.findall(r"\b\d+\b", str(error))))
    parts = {label: x for name in given for label, (_, x) in _parts(name, given[name]).items()}
    wide = [f"{label} {shape_text(x)}" for label, x in parts.items() if named & {*x.shape[1:]}]
    if len(wide) < 2:
        return None
    return (
        f"The shapes of {' and '.join(wide)} do not fit the model. Give them the widths of its "
        f"arrays, or size those by the inputs. JAX said: {error}"
    )


def _wants_columns(given: dict[str, Any], error: BaseException) -> str | None:
    """Explain JAX's complaint about `x["name"]`, where `x` is an array."""
    asked = re.search(r"string indexing; got idx=(.+)", str(error))
    arrays = [name for name, x in given.items() if not isinstance(x, dict)]
    if not (asked and arrays):
        return None
    return (
        f"The model reads the column {asked[1]} by name, but got a plain array as "
        f"{' and as '.join(arrays)}. Pass a table or a dict that has that column."
    )


def _options(caller: Caller) -> dict[str, object]:
    """Return what the user has bound with `functools.partial`."""
    function = caller.function
    bound = function.keywords if type(function) is functools.partial else {}
    return {name: value for name, value in bound.items() if name not in ARGUMENTS}


def _other_options(name: str, value: object, sizes: list[int]) -> Iterator[Change]:
    if isinstance(value, bool | int) or (callable(value) and not hasattr(value, "log_prob")):
        return
    option = f"The model's option {name}"
    if not isinstance(value, float | np.ndarray | np.generic | jax.Array):
        kind = "None" if value is None else f"a {type(value).__name__}"
        yield 1.0, f"{option} is {kind}, but must be a number or a NumPy array. Pass one of those."
        if isinstance(value, list | tuple):
            with contextlib.suppress(TypeError, ValueError):
                yield np.asarray(value), f"{option} is {kind}. Pass it as a NumPy array."
        return
    if isinstance(value, float) and value.is_integer() and value > 0:
        yield int(value), f"{option} is {value}, but must be an integer. Pass {int(value)}."
    shape = np.shape(value)
    for size in sizes if shape else ():
        fix = f"the model needs {size} numbers for these arms and inputs. Pass that many"
        yield np.ones(size), f"{option} has shape {shape}, but {fix}."
    if shape:
        yield 1.0, f"{option} has shape {shape}, which the model cannot use. Pass one number."
    elif not np.asarray(value) > 0:
        yield 1.0, f"{option} is {value}, which the model cannot use. Pass a positive number."


def _parts(name: str, data: Columns) -> dict[str, tuple[Hashable, HostArray]]:
    """Return each array of an input with its key, under the name that a user would give it."""
    if isinstance(data, dict):
        return {f"{name}[{key!r}]": (key, np.asarray(x)) for key, x in data.items()}
    return {name: (None, np.asarray(data))}


def _with(data: Columns, changed: dict[Hashable, HostArray]) -> Columns:
    return data | changed if isinstance(data, dict) else changed[None]


def _other_containers(name: str, data: Columns, sizes: list[int]) -> Iterator[Change]:
    if not isinstance(data, dict):
        return
    table = f"{name} is a table with the columns {list(data)[:20]}, but the model takes"
    if not data:
        yield np.ones((1, 2)), f"{name} has no columns. Give it one."
        return
    first = next(iter(data.values()))
    if len(data) == 1 or name == "reward":
        yield first, f"{table} one array. Pass one column by itself."
    fix = "Pass its .to_numpy(), or let the model read each column by name."
    # A width of 1 comes last, since it broadcasts against any other.
    for width in dict.fromkeys([max(len(data), 2), *range(2, 13), 1]):
        yield np.ones((1, width), first.dtype), f"{table} an array [rows, {width}]. {fix}"


def _other_types(name: str, data: Columns, sizes: list[int]) -> Iterator[Change]:
    parts = {label: x for label, x in _parts(name, data).items() if x[1].dtype.kind in "bf"}
    groups = [[label] for label in parts]
    groups += map(list, itertools.combinations(parts, 2))
    for labels in [*groups[:20], list(parts)] if parts else ():
        arrays = map(parts.__getitem__, labels)
        whole = {key: np.nan_to_num(array).astype(int) for key, array in arrays}
        named = " and ".join(labels)
        sentence = (
            f"The model needs whole numbers in {named}, as for an index, but got "
            f"{parts[labels[0]][1].dtype}. Pass integers, or declare the levels in categories=."
        )
        if all(parts[label][1].dtype == bool for label in labels):
            sentence = f"The model needs numbers in {named}. Pass 1 and 0 for True and False."
        yield _with(data, whole), sentence


def _other_shapes(name: str, data: Columns, sizes: list[int]) -> Iterator[Change]:
    for label, (key, array) in _parts(name, data).items():
        own = array.shape[1:]
        shapes = [(size,) for size in sizes]
        if len(own) > 1:
            shapes = [(math.prod(own),), own[::-1], *((*own[:-1], size) for size in sizes)]
        for shape in dict.fromkeys([*shapes, (), (1,)]):
            other = np.ones((1, *shape), array.dtype)
            if shape != own:
                yield (
                    _with(data, {key: other}),
                    f"{label} has shape {shape_text(array)}, but the model takes "
                    f"{shape_text(other)}. Give each row {_in_words(shape)}, or change the model.",
                )


def _in_words(shape: tuple[int, ...]) -> str:
    if len(shape) == 1:
        return f"a list of length {shape[0]}"
    return f"an array of shape {shape}" if shape else "one number"
