"""The default reward, and the checks that a policy can learn from it and from those reported."""

from collections.abc import Sequence

import jax
import numpy as np

from ppl_bandits.agent.state.packed_rows import WORD, PackedBatch, as_numbers
from ppl_bandits.agent.state.program import Program
from ppl_bandits.agent.state.records import Record, owners
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.sticky_ids import given_id
from ppl_bandits.inputs.columns import conform


def default_reward(program: Program, settings: Settings) -> bytes:
    """Return the words of one row's default reward; none if there is no window."""
    if settings.window is None:
        return b""
    if program.memo.default_reward is None:
        given = settings.default_reward
        form = program.example.reward
        if isinstance(form, dict) and not isinstance(given, dict):
            given = dict.fromkeys(form, given)
        rows = jax.tree.map(
            lambda x: np.array([x], float), given, is_leaf=lambda x: isinstance(x, list)
        )
        words = program.layout.reward.pack(conform("default_reward", rows, form))
        program.memo.default_reward = bytes(words.tobytes())
    return program.memo.default_reward


def check_default(program: Program, settings: Settings) -> None:
    """Raise unless the policy can learn from the default reward."""
    if default := default_reward(program, settings):
        batch = program.layout.packed(program.task.examples, 0)
        batch = batch._replace(rewards=default * batch.size)
        for message in program.input_errors(batch).values():
            raise ValueError(f"default_reward is {settings.default_reward}. {message}")


def check_rewards(program: Program, records: Sequence[Record], batch: PackedBatch) -> None:
    """Raise unless the policy can learn from the `batch` that some decisions make."""
    for row, message in program.input_errors(batch).items():
        size = WORD * program.layout.reward.width
        reward = as_numbers(batch.rewards[row * size : (row + 1) * size])
        id = given_id(records[owners(records)[row]])
        raise ValueError(f"The decision {id!r} got the reward {reward}. {message}")
