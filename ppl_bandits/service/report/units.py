"""Writes numbers with the scale and the digits that a reader needs."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

_SCALES = (1, 100, 1000, 10_000, 100_000, 1_000_000)
_MOST_DECIMALS = 6
_LONGEST = 1e13
_MINUS = "\N{MINUS SIGN}"


class Unit(NamedTuple):
    """Values for `per` decisions, rounded to `decimals`, which are negative for tens and above.

    An agent does not tell whether its values are rates. "5.2 per 100 decisions" reads as well as
    a percentage if they are, and is still true if they are money.
    """

    per: int
    decimals: int

    @classmethod
    def of(cls, values: Iterable[float], margins: Iterable[float]) -> Self:
        """Scale the largest value to 1 or more, and give the least margin two digits."""
        size = max(_sizes(values), default=1)
        per = next((scale for scale in _SCALES if size * scale >= 1), _SCALES[-1])
        margin = min(_sizes(margins), default=size / 10)
        return cls(per, decimals=1 - math.floor(math.log10(margin * per)))

    @property
    def words(self) -> str:
        """The unit as it follows "reward"."""
        return "per decision" if self.per == 1 else f"per {self.per:,} decisions"

    def text(self, value: float, *, signed: bool = False) -> str:
        """Write a value for one decision in this unit."""
        if not math.isfinite(value):
            return "n/a"
        rounded = round(float(value) * self.per, self.decimals)
        if rounded == 0:
            return "0"
        if self.decimals > _MOST_DECIMALS or abs(rounded) >= _LONGEST:
            digits = f"{abs(rounded):.4g}"
        else:
            digits = f"{abs(rounded):,.{max(self.decimals, 0)}f}"
        if rounded < 0:
            return _MINUS + digits
        return "+" + digits if signed else digits


def _sizes(numbers: Iterable[float]) -> list[float]:
    return [abs(x) for x in numbers if math.isfinite(x) and x]


def counted(number: float) -> str:
    """Write a count, which weights may have made a fraction."""
    return f"{number:,.0f}"


def percent(share: float) -> str:
    """Write a chance, and never as a certainty, which draws cannot show."""
    if math.isnan(share):
        return "n/a"
    if share > 0.99:
        return ">99%"
    if share < 0.01:
        return "<1%"
    return f"{share:.0%}"
