"""A policy bound to the shapes of an agent's inputs, with its state."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppl_bandits.agent.kernels import Kernels, deferred, kernels_for, to_leaves, updates_quickly
from ppl_bandits.inference.history import History, histories
from ppl_bandits.inference.lazy.base import deferring
from ppl_bandits.modeling.batches import check_batch, padded
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.reading import probe_size, read_model
from ppl_bandits.modeling.rewards import find_reward
from ppl_bandits.modeling.signature import Caller, parameters
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, take
from ppl_bandits.numerics.sharing import compiled
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.learner import Learner, ModelPolicy
from ppl_bandits.rounds import Batch, LevelCounts, Problem, Rows

_FIRST_CAPACITY, _SLACK = 2048, 64
_POOL_SERVES = 250  # decisions; a pool must also carry propensities and summaries


class Brain(NamedTuple):
    """Everything about an agent that depends on its policy. Each change makes a new one."""

    policy: Policy
    task: Task
    example: Batch
    """One valid row, which fixes the form of all others."""
    kernels: Kernels
    numbers: list[Any]
    leaves: list[Any]
    room: float
    """How many more rows the state's history can take."""
    quick: bool
    """Whether its updates take a short time, however many rows it has learnt."""
    due: bool
    """Whether it is waiting for `refitted`."""
    problems: tuple[Problem, ...] = ()
    objected: bool = False
    """Whether its latest rows were ones that the policy cannot learn from."""

    @classmethod
    def of(cls, policy: Policy, task: Task, state: Any) -> "Brain":
        """Wrap a prepared policy and its state."""
        room = min((h.chunks.weight.size - int(h.used) for h in histories(state)), default=np.inf)
        pace = updates_quickly(policy, state), bool(deferred(policy, state))
        return cls(
            policy, task, task.examples, *kernels_for(policy, state), to_leaves(state), room, *pace
        )

    @property
    def state(self) -> Any:
        """The policy's state, as it knows it."""
        return self.kernels.state(self.leaves)

    @property
    def checks_as_it_learns(self) -> bool:
        """Whether an update on unchecked rows is cheap, and can be thrown away."""
        return self.quick and not self.kernels.in_place

    def pad(self, batch: Batch) -> Batch:
        """Pad a batch to one of a few lengths. One row stays so, unless the method refits."""
        return batch if len(batch.weight) == 1 and self.quick else padded(batch)

    def objection(self, batch: Batch) -> tuple[int, str] | None:
        """Return the first row that the policy cannot learn from, and why."""
        bits = np.asarray(self.kernels.check(self.numbers, self.pad(batch)))
        row = int(bits.argmax())
        return (row, str(self.kernels.findings.decode(bits[row])[0])) if bits[row] else None

    def taught(self, batch: Batch, decided: NDArray[Any], clock: NDArray[Any]) -> "Brain":
        """Return the brain after one update, which may leave a refit due."""
        brain, count = self, int(np.count_nonzero(batch.weight))
        if count > self.room:
            # Equal rows may have merged. Some slack keeps a nearly full buffer from asking often.
            needed = max(int(history.used) for history in histories(self.state)) + count + _SLACK
            state = jax.tree.map(
                lambda part: part.with_room(needed) if isinstance(part, History) else part,
                self.state,
                is_leaf=lambda part: isinstance(part, History),
            )
            brain = Brain.of(self.policy, self.task, state)
        batch = brain.pad(batch)
        if len(decided) < len(batch.weight):
            decided = np.resize(decided, len(batch.weight))
        leaves, bits = brain.kernels.learn(brain.numbers, brain.leaves, clock, batch, decided)
        errors, problems, due = np.asarray(bits).tolist()
        found: Any = tuple(brain.kernels.findings.decode(problems)) if problems else ()
        return Brain(
            *brain[:5], leaves, brain.room - count, self.quick, bool(due), found, bool(errors)
        )

    def refitted(self, clock: NDArray[Any]) -> "Brain":
        """Return the brain after any refit that is due."""
        if not self.due:
            return self
        leaves, bits = self.kernels.refit(self.numbers, self.leaves, clock)
        found: Any = tuple(dict.fromkeys([*self.problems, *self.kernels.findings.decode(bits)]))
        return self._replace(leaves=leaves, due=False, problems=found)


def bind(
    policy: Policy, row: Rows, num_arms: int, refit_every: int, level_counts: LevelCounts = ()
) -> tuple[Policy, Task]:
    """Prepare `policy` for inputs like `row`, which has a first axis of one."""
    row, reward = jax.tree.map(np.array, row), np.zeros(1)
    if isinstance(policy, ModelPolicy):
        for name in {"context", "features"} - parameters(policy.model).keys():
            if getattr(row, name) is not None:
                raise ValueError(
                    f"The model does not take {name!r}. Add that argument to it, or leave {name} "
                    "out."
                )
        caller = Caller(policy.model, row, num_arms, "the call", level_counts)
        form = find_reward(caller, row, probe_size(row, num_arms))
        reward = _possible_reward(
            read_model(policy.model, row, form, num_arms, "the call", level_counts), row, form
        )
    task = Task(
        Batch(row, reward, np.ones(1)),
        num_arms,
        _FIRST_CAPACITY,
        max(refit_every, _POOL_SERVES),
        "the call",
        level_counts,
    )
    prepared = policy.prepare(task)
    if isinstance(prepared, Learner):
        prepared = dataclasses.replace(prepared, inference=deferring(prepared.inference))
    return prepared, task


def _possible_reward(model: Model, row: Rows, form: Any) -> Any:
    """Find a reward that the model could produce, to pad with until a real one arrives."""
    leaves, structure = jax.tree.flatten(form)
    for numbers in itertools.islice(
        itertools.product((1, 0.5, 0, -1, 1e3), repeat=len(leaves)), 500
    ):
        reward = jax.tree.unflatten(
            structure, [x * n for x, n in zip(leaves, numbers, strict=True)]
        )
        if _is_possible(model, Batch(row, reward, np.ones(1))):
            return reward
    check_batch(model, Batch(row, form, np.ones(1)), "of 1, tried on the first inputs,")
    return form


@eqx.filter_jit
def _is_possible(model: Model, batch: Batch) -> Array:
    finite = all_finite(jax.value_and_grad(model.log_likelihood)(model.typical()[0], batch))
    checks = model.supported(batch.rows, batch.reward) | model.lossless(batch.reward)
    return finite & jnp.array([x.all() for x in checks.values()]).all()


def _first_state(policy: Policy, task: Task, key: Array) -> Any:
    return policy.init(task, key)


def fresh(policy: Policy, task: Task, clock: NDArray[Any]) -> Brain:
    """Return a prepared policy's brain after the empty update that precedes any choice."""
    state = compiled(_first_state, policy)(policy, task, random.key_from_seed(int(clock[0])))
    brain = Brain.of(policy, task, state)
    return brain.taught(
        take(task.examples, slice(1))._replace(weight=np.zeros(1)), np.zeros(1, int), clock
    ).refitted(clock)


def rebound(brain: Brain, policy: Policy, task: Task, clock: NDArray[Any]) -> Brain:
    """Carry what `brain` has learnt over to a task with more arms or wider types."""
    key = random.fold_in(random.key_from_seed(int(clock[0])), clock[2] + 1)
    state, problems = policy.grown(task, brain.policy, brain.state, key)
    found = tuple(problem for problem, flag in problems.items() if flag)
    return Brain.of(policy, task, state)._replace(problems=found).refitted(clock)


def learner_of(brain: Brain, purpose: str) -> Learner:
    """Return the brain's policy, if it has a posterior."""
    if not isinstance(brain.policy, Learner):
        raise ValueError(f"{purpose} needs a policy with a model, such as pb.Thompson(model).")
    return brain.policy
