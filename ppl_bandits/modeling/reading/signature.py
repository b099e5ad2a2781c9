"""How a reward model is called, and what a caller is told when that fails."""

import contextlib
import copy
import functools
import inspect
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
from jax import Array
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform
from numpyro.primitives import Messenger

from ppl_bandits.inputs.names import check_num_arms
from ppl_bandits.modeling.reading.isolation import isolated
from ppl_bandits.models.design import categories_of
from ppl_bandits.rounds import LevelCounts, Rows
from ppl_bandits.rounds.rows import positions_of
from ppl_bandits.system.threads import WARNING_FILTERS
from ppl_bandits.types import Key, ModelFunction

ARGUMENTS = ("arm", "context", "features", "position", "slate", "num_arms", "categories", "reward")

Message = dict[str, Any]
"""NumPyro's record of one site."""


class ContractError(ValueError):
    """A function is not a reward model that can be read."""


class ModelRaisedError(ContractError):
    """A model has raised an error, which is the cause of this one, on such rows and rewards."""

    rows: Rows
    reward: Any


def shape_text(array: Any) -> str:
    """Return an input's shape as in "[rows, 3]"."""
    return str(["rows", *array.shape[1:]]).replace("'", "")


def parameters(function: object) -> dict[str, inspect.Parameter]:
    """Return the model arguments that `function` is to be given; refuse any that it cannot be."""
    function = _unwrapped(function)
    if not callable(function):
        raise ContractError(
            f"A model must be a NumPyro function, but got {function!r}. Pass the function "
            "itself, without calling it."
        )
    _check_options(function)
    found = inspect.signature(function).parameters
    for name, parameter in found.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        by_keyword = name in ARGUMENTS and parameter.kind != parameter.POSITIONAL_ONLY
        if parameter.default is parameter.empty and not by_keyword:
            raise ContractError(
                f"The model requires the argument {name!r}, but it can only be given "
                f"{', '.join(ARGUMENTS)}, by keyword. Rename the argument, or fix its value "
                "with functools.partial."
            )
    if "reward" not in found:
        raise ContractError(
            "The model has no argument 'reward'. Add reward=None, and observe it as in "
            "numpyro.sample('reward', ..., obs=reward)."
        )
    named = {name: found[name] for name in ARGUMENTS if name in found}
    for name in named.keys() & {"categories", "position", "slate"}:
        if _is_settled(function, named[name]):
            del named[name]
    if "slate" in named and (other := sorted(named.keys() & {"arm", "position"})):
        raise ContractError(
            f"The model takes both 'slate' and {other[0]!r}, but a row is either a whole slate or "
            "one arm. Keep one of them: slate[:, 0] is the arm in the first position."
        )
    return named


def _check_options(function: object) -> None:
    """Refuse an option that was bound to a model which does not have it."""
    if not isinstance(function, functools.partial):
        return
    found = inspect.signature(function.func).parameters
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in found.values()):
        return
    for name in function.keywords.keys() - found.keys():
        options = [option for option in found if option not in ARGUMENTS]
        raise ContractError(
            f"The model has no option {name!r}. Give functools.partial only some of {options}."
        )


def check_not_its_own(function: object, given: Mapping[str, object]) -> None:
    """Refuse an option that could be meant for a model's own argument of the same name."""
    for name in (name for name, value in given.items() if value is not None):
        plain = _unwrapped(function)
        bound = plain.keywords if isinstance(plain, functools.partial) else {}
        if name in inspect.signature(plain).parameters and name not in bound:
            raise ContractError(
                f"{name}= says how many occasions a row stands for, and would not reach the "
                f"model's own argument {name!r}. Bind that with functools.partial, or rename it."
            )


def _unwrapped(function: object) -> Any:
    """Return the function inside any handlers, in a form that shows its signature."""
    while isinstance(function, Messenger):
        function = function.fn
    return _as_python_partial(function)


def _as_python_partial(function: Any) -> Any:
    """Rewrite JAX's and Equinox's partials, whose signatures hide that of their function."""
    if not isinstance(function, jax.tree_util.Partial | eqx.Partial):
        return function
    inner = function.func
    if isinstance(wrapped := getattr(inner, "fun", None), functools.partial):
        inner = wrapped  # JAX puts another partial in a shim
    return functools.partial(_as_python_partial(inner), *function.args, **function.keywords)


def _is_settled(function: object, parameter: inspect.Parameter) -> bool:
    """Tell whether a model's author has made an argument their own, by a default or by binding."""
    if isinstance(function, functools.partial) and parameter.name in function.keywords:
        return True
    default = parameter.default
    empty = type(default) is (int if parameter.name == "position" else dict) and not default
    return not (default is None or default is inspect.Parameter.empty or empty)


def _users_line() -> traceback.FrameSummary:
    """Return the innermost line being run that is neither NumPyro's nor this module's."""
    frame, number = next(
        (frame, number)
        for frame, number in traceback.walk_stack(None)
        if not str(frame.f_globals.get("__name__")).startswith(("numpyro.", __name__))
    )
    return traceback.FrameSummary(frame.f_code.co_filename, number, "", lookup_line=False)


def param_transform(site: Message) -> Transform[Array]:
    """Return the map from unconstrained space to a parameter."""
    transform: Transform[Array] = biject_to(site["kwargs"].get("constraint", constraints.real))
    return transform


@contextlib.contextmanager
def _failing_on_none() -> Iterator[None]:
    """Fail where a model computes with a missing reward, which JAX would only warn of."""
    with WARNING_FILTERS, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*None")
        yield


class _Supplied(Messenger):
    """Gives sites their values, and a network's initialiser the same keys on every run.

    A site within `scan` or `cond` is met inside first, and then once more as a whole. So
    whatever `supply` notes of it last holds no tracer of the inner trace.
    """

    def __init__(
        self,
        function: ModelFunction,
        supply: Callable[[Message], Array | None],
        params: Mapping[str, object],
        lines: dict[str, traceback.FrameSummary],
    ) -> None:
        super().__init__(function)
        self._supply = supply
        self._params = params
        self._lines = lines
        self._keys = 0

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            msg["kwargs"]["substitute_stack"].append(("substitute", self._inside))
        elif msg["type"] == "prng_key" and msg["value"] is None:
            self._keys += 1
            msg["value"] = jax.random.key(self._keys, impl="threefry2x32")
        elif msg["type"] == "param" and msg["name"] in self._params:
            msg["value"] = jax.tree.map(param_transform(msg), self._params[msg["name"]])
        elif msg["type"] == "sample" and (value := self._value(msg)) is not None:
            msg["value"] = value

    def _inside(self, site: Message) -> Array | None:
        return self._value(site) if site["type"] == "sample" and not site["is_observed"] else None

    def _value(self, site: Message) -> Array | None:
        if site["name"] not in self._lines:
            self._lines[site["name"]] = _users_line()
        return self._supply(site)


def _given(rows: Rows, num_arms: int | None) -> dict[str, Any]:
    return {**rows._asdict(), "position": positions_of(rows), "num_arms": num_arms}


class Caller:
    """Runs a user's model, under tracing, on the inputs that it names."""

    def __init__(
        self,
        function: ModelFunction,
        rows: Rows,
        num_arms: int | None,
        source: str,
        level_counts: LevelCounts = (),
    ) -> None:
        named = parameters(function)
        given = _given(rows, num_arms)
        if "slate" in named and rows.slate is None:
            raise ContractError(
                f"The model values whole slates, but {source} gives single arms. Use choose_slate "
                "in an agent, pb.envs.Slates(pb.envs.FromModel(model, ...), size) in a simulation, "
                "and slate= in a fit."
            )
        if "slate" not in named and rows.slate is not None:
            raise ContractError(
                f"A reward from {source} is for a whole slate, but the model takes single arms. "
                "Give it the argument 'slate', which holds the arms [rows, size]."
            )
        if "num_arms" in named and num_arms is not None:
            check_num_arms(num_arms)
        self._absent = [name for name in given if name in named and given[name] is None]
        for name in self._absent:
            if named[name].default is inspect.Parameter.empty:
                offered = ", ".join(key for key, value in given.items() if value is not None)
                raise ContractError(
                    f"The model needs {name!r}, but {source} gives only {offered}. "
                    f"Supply {name}, or use a model that does not take it."
                )
        self.inputs = tuple(name for name in given if name in named and given[name] is not None)
        self.function: ModelFunction = isolated(function)
        taken = {name: given[name] for name in ("context", "features") if name in self.inputs}
        columns = {c for name, x in taken.items() for c in (x if isinstance(x, dict) else [name])}
        categories = categories_of(level_counts, columns)
        self._options = {"categories": categories} if "categories" in named else {}
        self.level_counts = level_counts
        self.num_arms = num_arms
        self._source = source
        self.lines: dict[str, traceback.FrameSummary] = {}
        """Where in the user's code each site was met."""

    def with_option(self, name: str, value: object) -> "Caller":
        """Return what runs the model with another value for one of its own arguments."""
        other = copy.copy(self)
        other.function = functools.partial(self.function, **{name: value})
        other.lines = {}
        return other

    def with_num_arms(self, num_arms: int) -> "Caller":
        """Return what runs the model with another number of arms."""
        other = copy.copy(self)
        other.num_arms = num_arms
        other.lines = {}
        return other

    def __call__(
        self,
        rows: Rows,
        reward: object,
        supply: Callable[[Message], Array | None],
        key: Key | None = None,
        params: Mapping[str, object] | None = None,
    ) -> dict[str, Message]:
        """Run the model; `supply(site)` gives a sample site its value, or None to leave it.

        `params` are unconstrained. A parameter that is not among them keeps its initial value.
        """
        given = _given(rows, self.num_arms)
        model = _Supplied(self.function, supply, params or {}, self.lines)
        seeded = model if key is None else handlers.seed(model, key)
        arguments = {name: given[name] for name in self.inputs}
        arguments |= {name: copy.copy(option) for name, option in self._options.items()}
        with contextlib.nullcontext() if jax.tree.leaves(reward) else _failing_on_none():
            return dict(handlers.trace(seeded).get_trace(reward=reward, **arguments))

    @contextlib.contextmanager
    def reporting(self, rows: Rows, reward: object, count: int = 0) -> Iterator[None]:
        """Report any failure of the model together with the shapes of its inputs.

        `count` is a number of rows that the user has not chosen, and so would not recognise.
        """
        try:
            yield
        except ContractError:
            raise
        except Exception as error:
            given = {name: _given(rows, None)[name] for name in self.inputs if name != "num_arms"}
            if reward is not None:
                given["reward"] = reward
            listed = ", ".join(
                f"{path[0].key}{jax.tree_util.keystr(path[1:])} {shape_text(x)}"
                for path, x in jax.tree.leaves_with_path(given)
            )
            absent = "".join(f" It takes {n!r}, which {self._source} lacks." for n in self._absent)
            text = (
                re.sub(rf"(?<=[(\[]){count}(?=[,\]])", "rows", str(error)) if count > 1 else error
            )
            failure = ModelRaisedError(
                f"The model raised {type(error).__name__}: {text}\nIts inputs were {listed}, for "
                f"any number of rows.{absent}"
            )
            failure.rows = rows
            failure.reward = reward
            raise failure from error
