"""Checks a policy's model against the last rewards of a few runs, for gross misfit."""

from collections.abc import Sequence

import jax
import numpy as np

from ppl_bandits.checking.monitor import ENOUGH, Monitor, Source
from ppl_bandits.checking.replicates import CHUNK
from ppl_bandits.checking.report import gross_misfit
from ppl_bandits.checking.seen import Seen
from ppl_bandits.numerics.batching import on_host, take, unchunked
from ppl_bandits.policies.base import Task
from ppl_bandits.policies.learner import InferenceState, Learner, LearnerState
from ppl_bandits.simulation.loop import Run, SimulationSpec
from ppl_bandits.simulation.pending import Pending

_CHECKED_RUNS = 3


class LastRewards:
    """Collects the rows that the last updates learn, from the ring that they wait in.

    The runs pause before each of those updates, so the compiled loop does no more work.
    """

    def __init__(self, spec: SimulationSpec, task: Task, runs: Sequence[int], seed: int) -> None:
        self._policy = spec.policy
        self._seed = seed
        self._every = spec.schedule.update_every
        self._batches = -(-int(spec.horizon) // self._every)
        # Most of a decision's rows may be padding, as those below a click in a cascade are.
        rows = -(-len(task.examples.weight) // spec.traced_env.example_rounds)
        checkable = (
            isinstance(spec.policy, Learner)
            and spec.policy.transform is None
            and not spec.traced_env.replaces_arms  # a replaced arm's rows are forgotten
            and int(spec.horizon) * rows >= ENOUGH
        )
        self._runs = [run for run in runs if checkable and run < _CHECKED_RUNS]
        self._first = max(self._batches + CHUNK // -(self._every * rows), 1)
        self._rings: dict[int, list[Pending]] = {}
        self._ends: dict[int, tuple[Pending, InferenceState]] = {}

    def next_pause(self, first: int, done: int) -> int:
        """Return after how many batches the group that starts with run `first` has to pause."""
        return max(self._first, done + 1) if first < len(self._runs) else self._batches

    def note(self, group: Run[LearnerState], first: int, real: int, done: int) -> None:
        """Keep what is needed of a group of runs that has paused."""
        count = min(real, len(self._runs) - first)
        if count < 1 or done < self._first:
            return
        if done < self._batches:
            self._rings.setdefault(first, []).append(on_host(group.pending, slice(count)))
        elif paused := self._rings.pop(first, None):
            whole = jax.tree.map(lambda *x: np.stack(x, 1), *paused), group.state.posterior
            self._ends |= {first + place: on_host(whole, place) for place in range(count)}

    def problems(self, place: int) -> list[str]:
        """Return the gross misfit in one run."""
        learner = self._policy
        if place not in self._ends or not isinstance(learner, Learner):
            return []
        ring, state = self._ends[place]
        now = np.arange(self._first, self._batches)[:, None] * self._every
        arrived = take(ring, (ring.due <= now) & (ring.due > now - self._every))
        batch = unchunked(arrived.batch)
        steps = np.repeat(arrived.decided, arrived.batch.weight.shape[1])
        if not batch.weight.any():
            return []
        seen = take(Seen.of_batch(batch, steps, 0.0), np.flatnonzero(batch.weight > 0)[-CHUNK:])
        monitor = Monitor(self._seed + self._runs[place], True, (seen,), len(seen.weight))
        model = learner.model
        monitor.occasions = float(now.max() * (arrived.batch.weight > 0).sum(-1).mean())
        source = Source(model, learner.inference, state, learner.discount, int(now.max()))
        return gross_misfit(monitor.with_scores(source), model)
