"""Makes a decision by a user's solver, and tallies its propensities."""

import functools
from typing import NamedTuple

import numpy as np

from ppl_bandits.agent.learning.scheduling import Updater
from ppl_bandits.agent.serving.drawing import Drawn
from ppl_bandits.agent.serving.requests import Request, read_request
from ppl_bandits.agent.state.compiled.form import COUNTERS, Inputs
from ppl_bandits.agent.state.compiled.values import draw_values
from ppl_bandits.agent.state.records import Record, batch_of
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.evidence.plays import ENTRY, MOST_LISTED
from ppl_bandits.modeling.reading.signature import ContractError
from ppl_bandits.policies.learner import takes_slates
from ppl_bandits.rounds import Problem
from ppl_bandits.sets.solvers import Solver, check_solver, solved
from ppl_bandits.system.arguments import check_integer
from ppl_bandits.types import Floats, HostArray, Integers

_NONE = -1  # in a position that a shorter slate does not have
_TRIAL_SIZE = 2


class OwnSolver(NamedTuple):
    """A user's solver, and the size that its answers must have, if any."""

    solve: Solver
    size: int | None

    @classmethod
    def checked(cls, solve: Solver, size: object, worth: object) -> "OwnSolver":
        """Read the arguments of `choose_slate`."""
        check_solver(solve)
        if worth is not None:
            raise ValueError("worth and solve both say which slate is best. Pass only one of them.")
        return cls(solve, None if size is None else check_integer("size", size))


def solve_rows(updater: Updater, snapshot: Snapshot, request: Request, own: OwnSolver) -> Drawn:
    """Decide one request. With propensities, the slate played is the first of their tally."""
    draws = updater.settings.solver_draws
    values, problems = _values(updater, snapshot, request, max(draws, 1))
    answers = [solved(own.solve, draw, own.size or snapshot.setup.slate_size) for draw in values]
    played = answers[0]
    size = len(played)
    arm, eligible, features = (x if x is None else x[0] for x in request.candidates)
    assert isinstance(arm, np.ndarray)
    places = np.flatnonzero(np.asarray(eligible))

    propensity = np.full(size, np.nan)
    tallies = None
    if draws:
        alike = np.full((draws, size), _NONE)
        for row, answer in zip(alike, answers, strict=True):
            row[: len(answer)] = answer[:size]
        propensity = (alike == played).mean(0)
        tallies = [_tallies(alike, arm[places]).tobytes()]

    words = [arm[places[played], None].view(np.uint64), propensity[:, None].view(np.uint64)]
    if request.context is not None:
        words.append(request.context.repeat(size, 0))
    if features is not None:
        words.append(np.asarray(features)[places[played]])
    rows = np.hstack(words).tobytes()
    _check_positions(snapshot, rows, size)
    return Drawn([rows], tallies, [False], problems, size)


def read_solver_request(
    updater: Updater, own: OwnSolver, context: object, features: object, eligible: object
) -> Request:
    """Check a request for a solver. Its first answer shows the size of a slate model's slates."""
    store = updater.store
    read = functools.partial(read_request, store, context, features, eligible)
    if own.size or store.snapshot.program or not takes_slates(store.snapshot.setup.policy):
        return read(pick=own.size)
    try:
        trial = read(pick=_TRIAL_SIZE)
    except ContractError as error:
        raise ValueError(
            f"The size of the model's slates is not known yet, and with {_TRIAL_SIZE} it failed. "
            f"Pass size beside solve.\n{error}"
        ) from error
    (values,), _ = _values(updater, trial.snapshot, trial, 1)
    return read(pick=max(len(solved(own.solve, values)), 1))


def _values(
    updater: Updater, snapshot: Snapshot, request: Request, count: int
) -> tuple[Floats, list[Problem]]:
    """Return so many draws of the eligible arms' values."""
    settings = updater.settings
    counters = COUNTERS.pack(settings.seed, updater.store.counters.decisions, snapshot.updates)
    drawn, bits, flags = snapshot.bound.run(
        draw_values,
        snapshot.serving.leaves,
        request.words(counters),
        Inputs.of(request.on_device),
        fixed=(count,),
    )
    problems = flags.problems(np.asarray(bits))  # which raises any error
    return np.asarray(drawn)[:, request.candidates.eligible[0]], problems


def _tallies(alike: Integers, slots: Integers) -> HostArray:
    """Return the entries of each position: every arm's chance, or else the first few draws."""
    size = alike.shape[1]
    if len(slots) <= MOST_LISTED:
        entries: HostArray = np.empty((size, len(slots)), ENTRY)
        entries["arm"] = slots
        entries["chance"] = (alike[..., None] == np.arange(len(slots))).mean(0)
        return entries
    first = alike[:MOST_LISTED].T
    entries = np.empty(first.shape, ENTRY)
    entries["arm"] = slots[first]
    entries["chance"] = first != _NONE
    return entries


def _check_positions(snapshot: Snapshot, rows: bytes, size: int) -> None:
    """Refuse a slate that is longer than the model's positions, whose rewards it would refuse."""
    program = snapshot.bound
    if not (program.layout.by_position and size):
        return
    record = Record(0, 0, None, size, rows, program.layout.kinds, None)
    batch = batch_of([record], program.layout, program.padding.rewards)
    known = program.input_errors(batch._replace(positions=bytes(len(batch.positions))))
    for position, message in program.input_errors(batch).items():
        if position not in known:
            raise ValueError(
                f"solve returned {size} arms, so it uses position {position}. {message}"
            )
