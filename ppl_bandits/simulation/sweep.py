"""A simulation's settings, and how any of its runs are played in this process."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppl_bandits.envs.base import Environment
from ppl_bandits.health.spot_checks import Spots, plan_spots, recording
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
        rows = horizon * len(traced_env.respond.graph.result[1].weight)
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
            stop_evaluator = (
                None
                if self.stop is None
                else self._stop_evaluator(self.stop, ready, traced_env, task)
            )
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
        learner = (
            policy if isinstance(policy, Learner) else self.observer and self.observer.prepare(task)
        )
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
        batches = -(-self.horizon // self.update_every)
        results = []
        with thread_pool(workers) as threads:
            compile_one = in_float64(lambda m: compile_spec(m.spec, m.task, keys, workers))
            programs = list(threads.map(compile_one, jobs))
        checkpoint_runs = int(np.searchsorted(runs, self.checkpoint_runs))
        for (name, spec, task, evaluator), program in zip(jobs, programs, strict=True):
            watched = None
            spots = Spots([], [])
            if evaluator and checkpoint_runs:
                watched = Checkpoints(
                    evaluator, [self.checkpoint_steps] * checkpoint_runs, self.update_every
                )
            elif not evaluator and isinstance(spec.policy, Learner):
                spots = plan_spots(spec.policy, task, self.horizon)
                if steps := [[spots.steps[run]] for run in runs if run < len(spots.steps)]:
                    watched = Checkpoints(SpotChecker(spec.policy), steps, self.update_every)
            last_rewards = LastRewards(spec, runs, self.seed)
            title = name if progress else None
            last_look = self.horizon % self.update_every == 0
            outcome = play(program, keys, batches, title, watched, last_rewards, last_look)
            off = {
                i
                for i, run in enumerate(outcome.checkpoint_results)
                if any(x.problems for x in run)
            }
            misfit = [
                [] if doubted or i in off else last_rewards.problems(i)
                for i, doubted in enumerate(outcome.problems)
            ]
            fidelity = None
            if evaluator and checkpoint_runs:
                fidelity = as_dataset(name, runs, outcome.checkpoint_results, self.checkpoint_steps)
            data = self._dataset(name, runs, outcome, program, misfit, spots.unchecked)
            results.append(Result(data, fidelity))
        return results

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
