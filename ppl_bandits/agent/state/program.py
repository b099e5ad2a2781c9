"""Runs the calls of `compiled` for one policy, with little more cost than the calls' own."""

import operator
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import numpy as np

from ppl_bandits.agent.state.compiled.choosing import Leaves, StateForm, updates_quickly
from ppl_bandits.policies.base import Policy
from ppl_bandits.rounds import Batch
from ppl_bandits.tracing.arrays import is_key
from ppl_bandits.tracing.boundary import arrays_of
from ppl_bandits.tracing.compiling import Options, Program, program
from ppl_bandits.tracing.devices import live_device, placed
from ppl_bandits.tracing.sharing import Droppable

_R = TypeVar("_R")
_DONATED_ABOVE = 2**18  # numbers in a state; a larger one may be updated in place
_STATE = 2  # the place of the state among the arguments of `learn`
_flatten = jax.tree_util.default_registry.flatten
_shape_and_type = operator.attrgetter("shape", "dtype")


class Kernels:
    """A policy, with the programs that it has needed so far."""

    def __init__(self, policy: Policy, example: Batch, state: object) -> None:
        self.form = StateForm.of(example, state)
        size = sum(map(np.size, jax.tree.leaves(state)))
        self.large = size > _DONATED_ABOVE and updates_quickly(policy, state)
        """Whether the state is better updated in place."""
        self._policy = policy
        self._numbers = [x if is_key(x) else placed(x) for x in arrays_of(policy)]
        self._programs = Droppable()

    def run(
        self,
        function: Callable[..., _R],
        leaves: Leaves,
        *inputs: object,
        fixed: tuple[Hashable, ...] = (),
        in_place: bool = False,
    ) -> _R:
        """Return `function(form, policy, *fixed, leaves, *inputs)`. The inputs hold only arrays."""
        # Looking through the policy or the state would show in a round's time.
        arrays, structure = _flatten(inputs)
        key = function, fixed, in_place, structure, *map(_shape_and_type, arrays)
        found: Program[_R] | None = self._programs.get(key)
        if found is not None:
            try:
                return found.run(*self._numbers, *leaves, *arrays)
            except TypeError:  # a user's state has changed its types, as from int to float
                pass
        found = self.program(function, leaves, *inputs, fixed=fixed, in_place=in_place)
        return found.run(*self._numbers, *leaves, *arrays)

    def program(
        self,
        function: Callable[..., _R],
        leaves: Leaves,
        *inputs: object,
        fixed: tuple[Hashable, ...] = (),
        in_place: bool = False,
    ) -> Program[_R]:
        """Trace the same call or find its program, and keep that for `run`."""
        options = Options(donate=_STATE if in_place else None, device=live_device())
        found = program(function, self.form, self._policy, *fixed, leaves, *inputs, options=options)
        arrays, structure = _flatten(inputs)
        self._programs[function, fixed, in_place, structure, *map(_shape_and_type, arrays)] = found
        return found
