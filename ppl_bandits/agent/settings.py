"""An agent's options, checked alike for a new agent and a loaded one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits.inputs import times
from ppl_bandits.inputs.arrays import as_array
from ppl_bandits.numerics.arguments import check_choice, check_integer, check_seed

_PROPENSITY_DRAWS = 1000


class Settings(NamedTuple):
    """An agent's options, as plain values."""

    seed: int
    draws: int
    refit_every: int
    window: float | None
    default_reward: Any
    keep_log: bool
    max_pending: int
    max_remembered: int

    def checked(self) -> "Settings":
        """Turn options as a user gave them into plain values, or raise."""
        check_choice("keep_log", self.keep_log, (False, True))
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
        )


def _plain_reward(reward: Any) -> Any:
    if isinstance(reward, Mapping):
        return {site: _plain_reward(value) for site, value in reward.items()}
    return as_array("default_reward", [reward])[0].tolist()
