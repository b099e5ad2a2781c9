"""Draws the values of the arms, averaged over the occasions of a request."""

import jax
import jax.numpy as jnp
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
from ppl_bandits.rounds import Candidates, Rows
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.types import HostArray, Integers, Key

MOST_DRAWS = 10_000
_FEWEST_DRAWS = 1000
_FEWEST_OF_MANY_ARMS = 200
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


def population_of(learner: Learner, request: Request) -> Population:
    """Return a row for each candidate on each distinct occasion, or raise if one is wrong."""
    request, _, weight = request.unique()
    arm, eligible, features = request.candidates
    layout = request.snapshot.bound.layout
    shape = request.size, arm.shape[1]

    def for_each(x: HostArray) -> HostArray:
        return np.broadcast_to(x, shape + x.shape[2:]).reshape(-1, *x.shape[2:])

    assert not isinstance(features, dict)  # a request holds them as words
    features = layout.features.unpack(features)
    context = take(layout.context.unpack(request.context), (slice(None), None))
    rows: Rows = jax.tree.map(for_each, Rows(arm[:1], context, features))
    for message, applies in _input_errors(learner, rows).items():
        if applies:
            raise ValueError(message)
    return Population(rows, weight[:, None] / weight.sum() * eligible[0])


class _AllRows(Candidates):
    """Candidates that each have their own context."""

    @property
    def rows(self) -> Rows:
        return Rows(self.arm, self.context, self.features)


@compiled
def _input_errors(learner: Learner, rows: Rows) -> dict[str, Array]:
    eligible = jnp.ones(len(rows.arm), bool)
    offer = _AllRows(jnp.asarray(rows.arm), rows.context, rows.features, eligible, pick=1)
    return learner.input_errors(offer)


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
