"""Runs the user's file, and checks what its `agents()` returns."""

import collections
import contextlib
import pathlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ppl_bandits as pb


def check_exists(file: pathlib.Path) -> None:
    """Raise unless there is such a file."""
    if not file.is_file():
        raise ValueError(f"There is no file {file}. Name the Python file that defines agents().")


def load(file: pathlib.Path) -> "dict[str, pb.Agent]":
    """Return the file's agents by the names of their experiments."""
    check_exists(file)
    folder = str(file.resolve().parent)
    if folder not in sys.path:  # as for a script, which may import the files beside it
        sys.path.insert(0, folder)
    with _blaming(file), _learning_once():
        make = runpy.run_path(str(file)).get("agents")
        agents = make() if callable(make) else None
    if not callable(make):
        raise ValueError(f"{file} has no function agents(). Add one that returns a list of agents.")
    if not (isinstance(agents, list | tuple) and agents):
        raise ValueError(
            f"agents() in {file} must return a list of agents, such as [pb.Agent(...)], but it "
            f"returned {'an empty one' if agents in ([], ()) else type(agents).__name__}."
        )
    by_name: dict[str, pb.Agent] = {}
    for agent in agents:
        if not isinstance(agent, pb.Agent):
            raise ValueError(f"agents() in {file} lists a {type(agent).__name__}, not a pb.Agent.")
        name = agent.options["name"]
        if name in by_name:
            raise ValueError(
                f"agents() in {file} lists two experiments called {name!r}. Give each a store= "
                "and a name= of its own."
            )
        by_name[name] = agent
    return by_name


@contextlib.contextmanager
def _learning_once() -> Iterator[None]:
    """Give an id to any past rows that the file has an agent learn without one.

    Every worker, restart and report runs the file, and a store would count the rows each time.
    """
    learn = pb.Agent.learn
    calls = collections.Counter[str]()

    def once(agent: "pb.Agent", *rows: Any, id: Any = None, **named: Any) -> None:
        if id is None and agent.options["store"] is not None:
            name = agent.options["name"]
            calls[name] += 1
            id = f"call {calls[name]} of learn in agents()"
        learn(agent, *rows, id=id, **named)

    with mock.patch.object(pb.Agent, "learn", once):
        yield


@contextlib.contextmanager
def _blaming(file: pathlib.Path) -> Iterator[None]:
    """Turn an error in the user's code into one that names its line."""
    try:
        yield
    except pb.StoreError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(file)]
        where = lines[-1] if lines else ""  # a syntax error names its own
        raise ValueError(f"{file}{where}: {type(error).__name__}: {error}") from error
