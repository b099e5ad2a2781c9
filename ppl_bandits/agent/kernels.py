"""Runs the calls of `compiled` for one policy, with little more cost than the calls' own."""

import operator
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import numpy as np

from ppl_bandits.agent.compiled import StateForm, updates_quickly
from ppl_bandits.numerics.random import is_key
from ppl_bandits.numerics.types import Numbers
from ppl_bandits.policies.base import Policy
from ppl_bandits.rounds import Batch
from ppl_bandits.tracing.boundary import arrays_of
from ppl_bandits.tracing.compiling import Options, Program, program
from ppl_bandits.tracing.devices import live_device, placed
from ppl_bandits.tracing.sharing import Droppable

_R = TypeVar("_R")
_DONATED_ABOVE = 2**18  # numbers in a state; a larger one may be updated in place
_STATE = 2  # the place of the state among the arguments of `learn`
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
        *inputs: object,
        fixed: tuple[Hashable, ...] = (),
        in_place: bool = False,
    ) -> _R:
        """Return `function(form, policy, *fixed, *inputs)`. The inputs hold only arrays."""
        found, arrays = self._program(function, inputs, fixed, in_place)
        return found.run(*self._numbers, *arrays)

    def begin(
        self,
        function: Callable[..., object],
        *inputs: object,
        fixed: tuple[Hashable, ...] = (),
        in_place: bool = False,
    ) -> None:
        """Start to compile, on another thread, what `run` will need for such a call."""
        self._program(function, inputs, fixed, in_place)[0].begin()

    def _program(
        self,
        function: Callable[..., _R],
        inputs: tuple[object, ...],
        fixed: tuple[Hashable, ...],
        in_place: bool,
    ) -> tuple[Program[_R], list[Numbers]]:
        """Return the program for a call, and the arrays of its inputs."""
        arrays, structure = jax.tree_util.tree_flatten(inputs)
        # The policy is left out of the key, since looking through it would show in a round's time.
        key = function, fixed, in_place, structure, *map(_shape_and_type, arrays)
        found: Program[_R] | None = self._programs.get(key)
        if found is None:
            options = Options(donate=_STATE if in_place else None, device=live_device())
            found = program(function, self.form, self._policy, *fixed, *inputs, options=options)
            self._programs[key] = found
        return found, arrays
