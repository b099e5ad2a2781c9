"""An agent's options, checked alike for a new agent and a loaded one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits.inputs import times
from ppl_bandits.inputs.arrays import as_array
from ppl_bandits.numerics.arguments import check_choice, check_integer, check_seed

_PROPENSITY_DRAWS = 1000
SHARED = ("refit_every", "window", "default_reward", "keep_log", "max_remembered", "sticky")
"""The options that belong to an experiment. The others are each process's own."""


class Settings(NamedTuple):
    """An agent's options, as plain values."""

    seed: int = 0
    draws: int = _PROPENSITY_DRAWS
    refit_every: int = 1
    window: float | None = None
    default_reward: Any = 0
    keep_log: bool = True
    max_pending: int = 1_000_000
    max_remembered: int = 100_000
    sticky: bool = False
    learning: str = "inline"

    def checked(self) -> "Settings":
        """Turn options as a user gave them into plain values, or raise."""
        check_choice("keep_log", self.keep_log, (False, True))
        check_choice("sticky", self.sticky, (False, True))
        check_choice("learning", self.learning, ("inline", "background", "off"))
        switch = isinstance(self.draws, bool | np.bool_)
        draws = _PROPENSITY_DRAWS * int(self.draws) if switch else self.draws
        return Settings(
            check_seed(self.seed),
            check_integer("propensities", draws, 0, 10**6),
            check_integer("refit_every", self.refit_every),
            None if self.window is None else times.span("window", self.window),
            _plain_reward(self.default_reward),
            bool(self.keep_log),
            check_integer("max_pending", self.max_pending),
            check_integer("max_remembered", self.max_remembered),
            bool(self.sticky),
            self.learning,
        )

    def joining(self, shared: Mapping[str, Any], number: int) -> "Settings":
        """Return the options of process `number` to join an experiment that has these `shared`."""
        for name in SHARED:
            own = getattr(self, name)
            if own not in (shared[name], self._field_defaults[name]) and name != "sticky":
                raise ValueError(
                    f"The experiment has {name}={shared[name]!r}, but got {own!r}. Leave {name} "
                    "out, or start another experiment with name=."
                )
        stream = np.random.SeedSequence(self.seed, spawn_key=(number,)).generate_state(1, np.uint64)
        joined = self._replace(seed=int(stream[0] >> 1), **shared)
        return joined._replace(sticky=self.sticky or joined.sticky)


def _plain_reward(reward: Any) -> Any:
    if isinstance(reward, Mapping):
        return {site: _plain_reward(value) for site, value in reward.items()}
    return as_array("default_reward", [reward])[0].tolist()
