"""Draws the values of the arms, averaged over the occasions of a request."""

import jax
import numpy as np
from jax import Array

from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state.program import Narrow
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.inference.narrowed import Narrowed
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.learner import Learner
from ppl_bandits.policies.population import Population, posterior_values
from ppl_bandits.rounds import Batch, Candidates, Rows
from ppl_bandits.rounds.slates import joined
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.types import HostArray, Integers, Key

MOST_DRAWS = 10_000
_FEWEST_DRAWS = 1000
_FEWEST_OF_MANY_ARMS = 200
_MOST_TURNS = 32
_MOST_PADDED = 1024  # occasions
# Past either of these, fewer draws are taken.
_KEPT_NUMBERS = 2**24
_COMPUTED_NUMBERS = 2**27


def draws_for(rows: int) -> int:
    """Return how many draws can be afforded for so many rows."""
    return int(np.clip(_COMPUTED_NUMBERS // rows, _FEWEST_DRAWS, MOST_DRAWS))


def report_key(seed: int) -> Key:
    """Return the key of every summary, which draws nothing from the stream of the decisions."""
    key: Key = random.fold_in(random.key_from_seed(seed), -2)
    return key


def compared_slots(request: Request) -> Integers:
    """Return the eligible arms, or raise unless they are the same on all occasions."""
    arm, eligible, _ = request.candidates
    if (arm != arm[0]).any() or (eligible != eligible[0]).any():
        raise ValueError(
            "Arms are compared over the same rows, so eligible must be one list for them all."
        )
    return np.asarray(arm[0, eligible[0]])


def check_single_arms(request: Request, purpose: str) -> None:
    """Raise if the agent's rewards are those of whole slates."""
    if request.snapshot.setup.slate_size:
        raise ValueError(
            f"{purpose} compares the rewards of single arms, but these belong to whole slates. "
            "Compare slates by agent.posterior.predict(slate=...)."
        )


def population_of(learner: Learner, request: Request) -> Population:
    """Return a row for each candidate on each distinct occasion, or raise if one is wrong."""
    request, _, weight = request.unique()
    if request.size <= _MOST_PADDED:  # so that a report on the latest contexts seldom compiles
        request = request.padded(least=1)
        weight = np.pad(weight, (0, request.size - len(weight)))
    arm, eligible, features = request.candidates
    layout = request.snapshot.bound.layout
    shape = request.size, arm.shape[1]

    def for_each(x: HostArray) -> HostArray:
        return np.broadcast_to(x, shape + x.shape[2:]).reshape(-1, *x.shape[2:])

    assert not isinstance(features, dict)  # a request holds them as words
    features = layout.features.unpack(features)
    context = take(layout.context.unpack(request.context), (slice(None), None))
    rows: Rows = jax.tree.map(for_each, Rows(arm[:1], context, features))
    population = Population(rows, weight[:, None] / weight.sum() * eligible[0])
    if layout.slate_size:
        population = _in_company(population, layout.slate_size)
    for message, applies in _input_errors(learner, population.rows).items():
        if applies:
            raise ValueError(message)
    return population


def _in_company(population: Population, size: int) -> Population:
    """Put each candidate first in some slates, in which all the others take turns to follow it."""
    occasions, width = population.weight.shape
    real = np.flatnonzero(population.eligible)
    count = len(real)
    if count < size:
        raise ValueError(f"A slate of {size} needs as many eligible arms, but got {count}.")
    others = max(count - 1, 1)
    turns = min(others, _MOST_TURNS)
    # In each turn, the distances from a candidate to its followers, round the list.
    steps = 1 + (np.arange(turns)[:, None] * others // turns + np.arange(size - 1)) % others
    steps = np.hstack([np.zeros((turns, 1), int), steps])
    members = np.tile(real[:size], (turns, width, 1))  # padding repeats a slate that is eligible
    members[:, real] = real[(np.arange(count)[:, None] + steps[:, None]) % count]
    index = (np.arange(occasions)[:, None] * width + members.ravel()).ravel()
    rows = joined(Batch(take(population.rows, index), {}, index), size).rows
    return Population(rows, population.weight.repeat(turns, 0) / turns)


class _AllRows(Candidates):
    """Candidates that each have their own context."""

    given: Rows

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows.arm)
        self.given = rows

    @property
    def rows(self) -> Rows:
        return self.given


@compiled
def _input_errors(learner: Learner, rows: Rows) -> dict[str, Array]:
    return learner.input_errors(_AllRows(rows))


def drawn_values(
    snapshot: Snapshot, population: Population, seed: int, measure: Narrow | None = None
) -> Array:
    """Return posterior draws `[draws, candidates]` of the average values, or of a `measure`."""
    occasions, width = population.weight.shape
    count = min(draws_for(occasions * width), max(_KEPT_NUMBERS // width, _FEWEST_OF_MANY_ARMS))
    learner = snapshot.bound.learner("A summary")
    model = learner.model
    inference = learner.inference
    valued = None if measure is None else measure.model
    if measure is not None and (measure.runs or measure.model.num_arms != model.num_arms):
        inference = Narrowed(inference, model, tuple(measure.runs.items()))
        model = measure.model
    state = snapshot.serving.posterior
    return posterior_values(model, inference, state, population, report_key(seed), count, valued)
