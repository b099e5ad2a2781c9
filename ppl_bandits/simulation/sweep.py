"""A simulation's settings, and how any of its runs are played in this process."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppl_bandits.envs.base import Environment
from ppl_bandits.health.spot_checks import plan_spots, recording
from ppl_bandits.inference.base import Inference
from ppl_bandits.numerics import random
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import Learner
from ppl_bandits.rounds.padding import padded_size
from ppl_bandits.simulation.checkpoints import CheckpointEvaluator, SpotChecker, as_dataset
from ppl_bandits.simulation.compiling import Compiled, check_world, compile_spec, runs_at_once
from ppl_bandits.simulation.loop import RECORDS, SimulationSpec
from ppl_bandits.simulation.misfit import LastRewards
from ppl_bandits.simulation.pending import Delay, Schedule, random_schedule
from ppl_bandits.simulation.result import Result
from ppl_bandits.simulation.runner import Checkpoints, Outcome, play
from ppl_bandits.simulation.stopping import StopEvaluator
from ppl_bandits.simulation.traced_env import TracedEnvironment
from ppl_bandits.system.lazy import xr
from ppl_bandits.system.threads import thread_pool
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.types import Integers, Key


class PolicyJob(NamedTuple):
    """One policy, traced and checked against the environment."""

    name: str
    spec: SimulationSpec
    task: Task
    evaluator: CheckpointEvaluator | None


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The arguments of `simulate` that fix its result. It can be sent to another process."""

    env: Environment
    policies: dict[str, Policy]
    horizon: int
    update_every: int
    seed: int
    delay: Delay
    checkpoint_steps: list[int]
    checkpoint_runs: int
    reference: Inference | None
    stop: dict[str, object] | None = None
    observer: Policy | None = None
    """The policy by whose model the rule judges those that have none."""

    def keys(self, runs: Sequence[int]) -> Key:
        """Return the key of each run."""
        keys: Key = random.fold_in(random.key_from_seed(self.seed), np.asarray(runs))
        return keys

    def prepare(self, runs: Sequence[int]) -> list[PolicyJob]:
        """Check everything, for any of these runs."""
        horizon = self.horizon
        every = self.update_every
        delay = self.delay
        schedule = Schedule(every, min(delay, horizon) if isinstance(delay, int) else 0, None)
        traced_env = TracedEnvironment(self.env)
        check_world(traced_env)
        rows = horizon * traced_env.rows_per_decision
        # A capacity rounded up to a power of two lets nearby horizons share compiled code.
        capacity = padded_size(rows, least=1, growth=2)
        levels = self.env._level_counts()
        task = Task(
            traced_env.examples(), traced_env.num_arms, capacity, every, _level_counts=levels
        )
        steps = recorded_steps(horizon, every)
        recorded = np.pad(steps, (0, RECORDS - len(steps)), constant_values=horizon + 1)
        jobs = []
        for name, policy in self.policies.items():
            ready = recording(policy.prepare(task), task)
            evaluator = None
            if self.checkpoint_steps and isinstance(ready, Learner):
                evaluator = CheckpointEvaluator(traced_env, ready, task, self.reference)
                ready = dataclasses.replace(ready, records=True)
            stop_evaluator = None
            if self.stop is not None:
                stop_evaluator = self._stop_evaluator(self.stop, ready, traced_env, task)
            spec = SimulationSpec(
                traced_env, ready, schedule, np.asarray(horizon), recorded, stop_evaluator
            )
            jobs.append(PolicyJob(name, spec, task, evaluator))
        if isinstance(delay, int):
            return jobs
        for job in jobs:  # before the search for the longest delay, which follows the horizon
            runs_at_once(job.spec, job.task)
        schedule = random_schedule(delay, every, horizon, self.keys(runs))
        return [m._replace(spec=dataclasses.replace(m.spec, schedule=schedule)) for m in jobs]

    def _stop_evaluator(
        self, stop: dict[str, object], policy: Policy, traced_env: TracedEnvironment, task: Task
    ) -> StopEvaluator:
        learner = policy
        if not isinstance(policy, Learner) and self.observer is not None:
            learner = self.observer.prepare(task)
        if not isinstance(learner, Learner):
            raise ValueError(
                "A stopping rule needs a policy with a model, such as pb.Thompson(model). Add one "
                "to the policies, and its model will judge the others too."
            )
        return StopEvaluator.of(stop, learner, learner is not policy, traced_env, task)

    def play(
        self, jobs: list[PolicyJob], runs: Sequence[int], workers: int, progress: bool
    ) -> list[Result]:
        """Compile the policies side by side, and play them one after another."""
        keys = self.keys(runs)
        with thread_pool(workers) as threads:
            compile_one = in_float64(lambda job: compile_spec(job.spec, job.task, keys, workers))
            programs = list(threads.map(compile_one, jobs))
        each = zip(jobs, programs, strict=True)
        return [self._result(job, program, runs, progress) for job, program in each]

    def _watching(
        self, job: PolicyJob, runs: Sequence[int]
    ) -> tuple[Checkpoints | None, list[str]]:
        """Return where a policy's posteriors are checked, and why any cannot be."""
        if job.evaluator is not None:
            count = int(np.searchsorted(runs, self.checkpoint_runs))
            steps = [self.checkpoint_steps] * count
            return Checkpoints(job.evaluator, steps, self.update_every) if steps else None, []
        policy = job.spec.policy
        if not isinstance(policy, Learner):
            return None, []
        spots = plan_spots(policy, job.task, self.horizon)
        steps = [[spots.steps[run]] for run in runs if run < len(spots.steps)]
        watched = Checkpoints(SpotChecker(policy), steps, self.update_every) if steps else None
        return watched, spots.unchecked

    def _result(
        self, job: PolicyJob, program: Compiled, runs: Sequence[int], progress: bool
    ) -> Result:
        """Play one policy's runs, and check them."""
        watched, unchecked = self._watching(job, runs)
        last_rewards = LastRewards(job.spec, job.task, runs, self.seed)
        outcome = play(
            program,
            self.keys(runs),
            batches=-(-self.horizon // self.update_every),
            title=job.name if progress else None,
            checkpoints=watched,
            last_rewards=last_rewards,
            last_look=self.horizon % self.update_every == 0,
        )
        # The model is not to blame for a misfit where the inference is in doubt.
        doubted = {place for place, found in enumerate(outcome.problems) if found}
        for place, readings in enumerate(outcome.checkpoint_results):
            if any(reading.problems for reading in readings):
                doubted.add(place)
        misfit = [[] if i in doubted else last_rewards.problems(i) for i in range(len(runs))]
        fidelity = None
        if job.evaluator and watched:
            fidelity = as_dataset(job.name, runs, outcome.checkpoint_results, self.checkpoint_steps)
        return Result(self._dataset(job.name, runs, outcome, program, misfit, unchecked), fidelity)

    def _dataset(
        self,
        name: str,
        runs: Sequence[int],
        outcome: Outcome,
        program: Compiled,
        misfit: list[list[str]],
        unchecked: list[str],
    ) -> xr.Dataset:
        steps = recorded_steps(self.horizon, self.update_every)
        # A result holds sentences, so this is where problems lose their codes.
        reported = [[problem.message for problem in run] for run in outcome.problems]
        doubts = [
            [problem.message for checkpoint in run for problem in checkpoint.problems]
            for run in outcome.checkpoint_results
        ]
        messages = sorted({p for run in (*reported, *doubts, *misfit, unchecked) for p in run})

        def counts(found: list[list[str]]) -> NDArray[np.int32]:
            table = np.zeros((len(runs), len(messages)), np.int32)
            for row, problems in enumerate(found if messages else ()):
                table[row] = [problems.count(message) for message in messages]
            return table

        variables = {
            "regret": (("step",), outcome.record[:, : len(steps), 0]),
            "reward": (("step",), outcome.record[:, : len(steps), 1]),
            "unhealthy": ((), outcome.unhealthy_updates / -(-self.horizon // self.update_every)),
            "seconds": ((), np.full(len(runs), outcome.seconds / len(runs))),
            "compile_seconds": ((), np.full(len(runs), program.seconds / len(runs))),
            "reported": (("problem",), counts(reported)),
            "doubted": (("problem",), counts(doubts)),
            "misfit": (("problem",), counts(misfit)),
            "unchecked": (("problem",), counts([unchecked] * len(runs))),
        }
        if outcome.verdicts:
            step, loss, wrong = outcome.verdicts
            verdict = {"stopped_at": np.where(step < 0, np.nan, step), "loss": loss, "wrong": wrong}
            variables |= {name: ((), x.astype(float)) for name, x in verdict.items()}
        return xr.Dataset(
            {key: (("policy", "run", *dims), x[None]) for key, (dims, x) in variables.items()},
            {
                "policy": [name],
                "run": np.asarray(runs),
                "step": steps,
                "problem": np.array(messages, str),
            },
        )


def recorded_steps(horizon: int, update_every: int) -> Integers:
    """Return 100 even steps, and a logarithmic grid of round numbers, up to the horizon.

    Where there are 10 to 120 batches, the even steps are their ends.
    """
    even = [-(-horizon * part // 100) for part in range(1, 101)]
    if 10 * update_every <= horizon <= 120 * update_every:
        even = [*range(update_every, horizon, update_every), horizon]
    round_ = (m * 10**e for e in range(len(str(horizon))) for m in (1, 2, 3, 4, 5, 6, 8))
    return np.array(sorted({*even, *(step for step in round_ if step <= horizon)}), np.int64)
