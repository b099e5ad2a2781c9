"""An agent's options, checked alike for a new agent and a loaded one."""

import datetime as dt
import hashlib
import reprlib
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits.agent.state.delays import read_delays
from ppl_bandits.inputs import spans
from ppl_bandits.inputs.arrays import as_array
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.system.arguments import check_choice, check_integer, check_number, check_seed
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Floats

DEFAULT_NAME = "default"
WAYS_TO_LEARN = ("inline", "background", "off")
_PROPENSITY_DRAWS = 1000
_MOST_DRAWS = 10**6
SHARED = (
    "refit_every",
    "window",
    "default_reward",
    "keep_log",
    "max_remembered",
    "sticky",
    "holdout",
    "delay",
    "half_life",
)
"""The options that belong to an experiment. The others are each process's own."""
_SHOWN = ("sticky", "learning", "window", "half_life")

Shares = list[list[Any]]
"""Pairs of an arm's name and its share, as JSON gives them back."""


class Settings(NamedTuple):
    """An agent's options, as plain values."""

    seed: int = 0
    draws: int = _PROPENSITY_DRAWS
    refit_every: int = 1
    window: float | None = None
    default_reward: object = 0
    keep_log: bool = True
    max_pending: int = 1_000_000
    max_remembered: int = 100_000
    sticky: bool = False
    learning: str = "inline"
    holdout: Shares | None = None
    delay: list[float] | None = None
    """Quantiles of the delays inside the window."""
    half_life: float | None = None
    units: Mapping[str, bool] = {}
    """Whether each length of time was given with a unit. Earlier releases did not note it."""
    solver_draws: int = 0
    """Those of a solver's propensities, which each cost a call, and so have to be asked for."""

    @property
    def span(self) -> float | None:
        """The length of time that matters to the agent, if any does."""
        return self.window or self.half_life

    def fading(self, age: float | Floats) -> float | Floats:
        """Return the share of its weight that a row keeps at this age."""
        return 1.0 if self.half_life is None else 0.5 ** (np.maximum(age, 0) / self.half_life)

    @classmethod
    def checked(cls, **given: Any) -> "Settings":
        """Turn options as a user or a file gave them into plain values, or raise."""
        raw = cls(**given)
        check_choice("keep_log", raw.keep_log, (False, True))
        check_choice("sticky", raw.sticky, (False, True))
        check_choice("learning", raw.learning, WAYS_TO_LEARN)
        switch = isinstance(raw.draws, bool | np.bool_)
        draws = _PROPENSITY_DRAWS * int(raw.draws) if switch else raw.draws
        lengths = {"window": raw.window, "half_life": raw.half_life}
        units = {name: not spans.is_plain(x) for name, x in lengths.items() if x is not None}
        delay = None
        if raw.delay is not None:
            delay, has_unit = read_delays(raw.delay, raw.window)
            if has_unit is not None:
                units["delay"] = has_unit
        half_life = None
        if raw.half_life is not None:
            half_life = spans.span("half_life", raw.half_life, long=True)
        draws = check_integer("propensities", draws, 0, _MOST_DRAWS)
        solver_draws = given.get("solver_draws", 0 if switch else draws)  # as a file holds it
        return cls(
            seed=new_seed() if raw.seed is None else check_seed(raw.seed),
            draws=draws,
            solver_draws=check_integer("propensities", solver_draws, 0, _MOST_DRAWS),
            refit_every=check_integer("refit_every", raw.refit_every),
            window=None if raw.window is None else spans.span("window", raw.window),
            default_reward=_plain_reward(raw.default_reward),
            keep_log=bool(raw.keep_log),
            max_pending=check_integer("max_pending", raw.max_pending),
            max_remembered=check_integer("max_remembered", raw.max_remembered),
            sticky=bool(raw.sticky),
            learning=raw.learning,
            holdout=_shares(raw.holdout),
            delay=delay,
            half_life=half_life,
            units=dict(given.get("units", units)),  # a file holds the lengths as plain numbers
        )

    def as_given(self) -> dict[str, Any]:
        """Return the options that say how time passes and who learns, under their public names."""
        options = {name: getattr(self, name) for name in _SHOWN}
        for name in ("window", "half_life"):
            if self.units.get(name):
                options[name] = dt.timedelta(seconds=options[name])
        return options

    def joining(self, shared: Mapping[str, Any], number: int) -> "Settings":
        """Return the options of process `number` to join an experiment that has these `shared`."""
        for name in SHARED:
            own = getattr(self, name)
            if own not in (shared[name], self._field_defaults[name]) and name != "sticky":
                raise ValueError(
                    f"The experiment has {name}={reprlib.repr(shared[name])}, but got "
                    f"{reprlib.repr(own)}. Leave {name} out, or start another with name=."
                )
        stream = np.random.SeedSequence(self.seed, spawn_key=(number,)).generate_state(1, np.uint64)
        joined = self._replace(seed=int(stream[0] >> 1), units={})._replace(**shared)
        return joined._replace(sticky=self.sticky or joined.sticky)


def new_seed() -> int:
    """Return a seed that no other experiment has."""
    return secrets.randbits(63)


def stream_of(seed: int, name: str) -> int:
    """Mix a seed with an experiment's name, so that two experiments never assign alike."""
    if name == DEFAULT_NAME:
        return seed
    digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def read_holdout(holdout: object) -> Shares | None:
    """Return the arms and shares of a user's dict or Series as pairs."""
    if not isinstance(holdout, Mapping | pd.Series | None):
        raise ValueError(
            f"holdout must give arms their shares, as in {{'control': 0.1}}, but got {holdout!r}."
        )
    return None if holdout is None else [list(pair) for pair in holdout.items()]


def _shares(pairs: Shares | None) -> Shares | None:
    shares: Shares = [
        [plain_name(arm, "An arm's name"), check_number(f"holdout[{arm!r}]", share, 0, 1)]
        for arm, share in pairs or ()
    ]
    if (total := sum(share for _, share in shares)) > 1 + 1e-9:
        raise ValueError(f"The holdout's shares add up to {total:g}. Keep them to 1 or less.")
    return sorted(shares, key=repr) or None


def _plain_reward(reward: object) -> object:
    if isinstance(reward, Mapping):
        return {site: _plain_reward(value) for site, value in reward.items()}
    return as_array("default_reward", [reward])[0].tolist()
