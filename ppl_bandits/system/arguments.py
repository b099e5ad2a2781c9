"""Checks on the scalar arguments of public functions."""

import dataclasses
import math
import numbers
from typing import Any

from ppl_bandits.system.lazy import eqx


def check_integer(name: str, value: object, low: int = 1, high: int = 2**62) -> int:
    """Return `value` as an int, or raise unless it is a whole number from `low` to `high`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if isinstance(value, numbers.Integral):
            if low <= int(value) <= high:
                return int(value)
        elif float(value).is_integer() and low <= float(value) <= high:
            return int(float(value))
    too_large = isinstance(value, numbers.Real) and not value <= high
    unbounded = high >= 2**62 and not too_large
    limit = f"of at least {low}" if unbounded else f"from {low} to {high:,}"
    raise ValueError(f"{name} must be a whole number {limit}, but got {value!r}.")


def check_number(
    name: str, value: object, low: float = 0.0, high: float = math.inf, *, above: bool = False
) -> float:
    """Return `value` as a float, or raise unless it is finite and from `low` to `high`.

    With `above`, `low` itself is refused.
    """
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and low <= number <= high and not (above and number == low):
            return number
    limit = f"above {low:g}" if above else f"of at least {low:g}"
    if high < math.inf:
        limit += f" and at most {high:g}"
    raise ValueError(f"{name} must be a number {limit}, but got {value!r}.")


def check_seed(seed: object) -> int:
    """Return `seed` as an int, or raise unless it is a non-negative integer."""
    return check_integer("seed", seed, 0, 2**64 - 1)


def check_choice(name: str, value: object, options: tuple[object, ...]) -> None:
    """Raise unless `value` is one of `options`."""
    if value not in options:
        listed = ", ".join(map(repr, options))
        raise ValueError(f"{name} must be one of {listed}, but got {value!r}.")


def integer_field(name: str, default: int | None, low: int = 1, high: int = 2**62) -> Any:
    """Declare a module's whole-number option. None is allowed only where it is the default."""

    def convert(value: object) -> int | None:
        if value is None and default is None:
            return None
        return check_integer(name, value, low, high)

    return eqx.field(default=default, converter=convert, static=True)


def number_field(
    name: str, default: float, high: float = math.inf, *, above: bool = False, kw_only: bool = False
) -> Any:
    """Declare a module's option that is a number from 0 to `high`."""

    def convert(value: object) -> float:
        return check_number(name, value, 0.0, high, above=above)

    # An explicit False would undo a KW_ONLY marker above the field.
    return eqx.field(
        default=default, converter=convert, static=True, kw_only=kw_only or dataclasses.MISSING
    )
