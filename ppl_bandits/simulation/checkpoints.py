"""Measures, at chosen steps, how far a policy's posterior is from the reference."""

import numbers
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ppl_bandits.comparison.distance import (
    OCCASIONS,
    choose_reference,
    distance,
    noise_floor,
    summarise,
)
from ppl_bandits.fitting.fit import fit_batch, plan_for
from ppl_bandits.health.fitted import EXAMINED_DRAWS, Fitted
from ppl_bandits.health.spot_checks import spot_check
from ppl_bandits.inference.base import Inference
from ppl_bandits.inference.history import History
from ppl_bandits.inference.parameters import prepare
from ppl_bandits.modeling.read import for_methods
from ppl_bandits.numerics import random
from ppl_bandits.policies.base import Task
from ppl_bandits.policies.learner import Learner, LearnerState
from ppl_bandits.rounds import Candidates, Offer, Problem
from ppl_bandits.simulation.loop import Run
from ppl_bandits.simulation.traced_env import TracedEnvironment, World
from ppl_bandits.system.arguments import check_integer
from ppl_bandits.system.lazy import xr
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.types import HostArray, Key

FLOORS = ("floor_mean_error", "floor_sd_ratio_min", "floor_sd_ratio_max", "floor_choice_tv")
MEASURES = (
    "mean_error",
    "sd_ratio_min",
    "sd_ratio_max",
    "choice_tv",
    "pareto_k",
    "healthy",
    "reference_healthy",
    *FLOORS,
)


def checkpoint_steps(checkpoints: object, horizon: int) -> list[int]:
    """Return the steps given, or so many on a logarithmic grid that ends at the horizon."""
    if isinstance(checkpoints, Iterable) and not isinstance(checkpoints, str):
        return sorted({check_integer("A checkpoint", step, 1, horizon) for step in checkpoints})
    if checkpoints is None:
        return []
    if not isinstance(checkpoints, numbers.Number):
        raise ValueError(
            f"checkpoints must be a count or a list of steps, but got {checkpoints!r}."
        )
    count = check_integer("checkpoints", checkpoints, 0, 1000)
    return sorted({round(x) for x in np.geomspace(horizon, min(10, horizon), count).tolist()})


class CheckpointResult(NamedTuple):
    """What one checkpoint of one run showed."""

    measures: dict[str, float]
    problems: list[Problem]


class CheckpointEvaluator:
    """Compares the runs of one policy with the reference, each on its own history."""

    def __init__(
        self,
        traced_env: TracedEnvironment,
        learner: Learner,
        task: Task,
        reference: Inference | None,
    ) -> None:
        self._traced_env = traced_env
        self._learner = learner
        rows = jax.device_get(History.empty(learner.plan(task)).rows())
        method = choose_reference(learner.model, reference)
        self.reference = prepare(method, learner.model, plan_for(rows))
        self._model = for_methods(learner.model, self.reference)

    def computations(self, reference: Inference, run: Run[LearnerState], key: Key) -> object:
        """Run, under a trace, all the code of the model and the methods that `read` depends on."""
        history = run.state.history
        assert history is not None
        model = self._model
        batch = history.rows()
        first = reference.init(model, plan_for(batch), key)
        state, problems = reference.update(model, first, batch, None, key)
        posteriors = (self._learner.inference, run.state.posterior), (reference, state)
        found = [
            (method.examine(model, own, key, EXAMINED_DRAWS), method.moments(model, own))
            for method, own in posteriors
        ]
        slope = jax.grad(lambda z: history.log_posterior(model, z))(model.typical()[0])
        return found, list(problems.values()), slope

    def read(self, run: Run[LearnerState], step: int, key: Key) -> CheckpointResult:
        """Measure the posterior that made decision number `step`."""
        assert run.state.history is not None
        model = self._model
        batch = run.state.history.rows()
        key_own, key_reference, key_offers = random.split(random.fold_in(key, -1 - step), 3)
        offered = _offers(self._traced_env, run.world, np.int64(step), key_offers)
        offers = offered if type(offered) is Candidates else None
        own = Fitted(
            model, self._learner.inference, run.state.posterior, batch, [], key_own, sequential=True
        )
        truth = fit_batch(model, self.reference, batch, key_reference)
        found = summarise(own, offers)
        measures = distance(found, summarise(truth, offers))
        floor = noise_floor(truth, offers, len(np.unique(found.z, axis=0)), key_reference)
        measures |= {f"floor_{name}": x for name, x in floor.items()}
        measures["pareto_k"] = own.health.statistics.get("pareto_k", np.nan)
        measures["healthy"] = own.health.ok and not run.state.failed
        measures["reference_healthy"] = truth.health.ok
        doubts = [
            x._replace(message=f"A checkpoint's reference cannot be trusted. {x.message}")
            for x in truth.health.found
        ]
        return CheckpointResult(measures, own.health.found + doubts)


class SpotChecker(NamedTuple):
    """Reads a run in place of a `CheckpointEvaluator`, by the posterior's own checks alone."""

    learner: Learner

    def read(self, run: Run[LearnerState], step: int, key: Key) -> CheckpointResult:
        """Check the posterior that made decision number `step`."""
        return CheckpointResult({}, spot_check(self.learner, run.state, step, key))


@compiled
def _offers(traced_env: TracedEnvironment, world: World, step: np.int64, key: Key) -> Offer:
    def offer(key: Key) -> Offer:
        offered: Offer = traced_env.offer(world, step, key)[1]
        return offered

    return jax.vmap(offer)(random.key_array(key, OCCASIONS))


def as_dataset(
    policy: str,
    runs: Sequence[int],
    checkpoint_results: list[list[CheckpointResult]],
    steps: list[int],
) -> xr.Dataset:
    """Lay out a policy's readings of the first of `runs`, given by run and checkpoint."""

    def measure(name: str) -> tuple[tuple[str, ...], HostArray]:
        values = [[checkpoint.measures[name] for checkpoint in run] for run in checkpoint_results]
        return ("policy", "run", "step"), np.array([values])

    data = xr.Dataset({name: measure(name) for name in MEASURES})
    return data.assign_coords(
        policy=[policy], run=list(runs[: len(checkpoint_results)]), step=steps
    )
