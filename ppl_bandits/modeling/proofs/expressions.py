"""Numbers expressions, so that two get one number only if they are equal for every input."""

import collections
from collections.abc import Callable, Hashable

import numpy as np

from ppl_bandits.types import Integers

ZERO = 0
ONE = 1

_Powers = dict[int, float]
"""The exponent of each symbol in a product."""


class Expressions:
    """Products, quotients and powers of symbols. Each method works element by element."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {"zero": ZERO, "one": ONE}
        self._powers: list[_Powers] = [{ZERO: 1}, {}]

    def symbols(self, name: Hashable, shape: tuple[int, ...]) -> Integers:
        """Return an array of unknown numbers, which is the same for the same name."""
        found = [self._number((name, at), {len(self._powers): 1}) for at in np.ndindex(shape)]
        return np.array(found, int).reshape(shape)

    def product(self, left: Integers, right: Integers) -> Integers:
        """Multiply."""
        return _for_each_pair(self._product, left, right)

    def quotient(self, left: Integers, right: Integers) -> Integers:
        """Divide."""
        return _for_each_pair(self._quotient, left, right)

    def power(self, base: Integers, exponent: float | None) -> Integers:
        """Raise to a power, or without one take the absolute value."""
        return _for_each_pair(lambda x, _: self._power(x, exponent), base, np.array(ONE))

    def if_positive(self, numbers: Integers) -> Hashable:
        """Return what some expressions come down to where every symbol is positive."""
        return tuple(frozenset(x for x in self._powers[n].items() if x[1]) for n in numbers)

    def _number(self, expression: Hashable, powers: _Powers) -> int:
        if expression not in self._numbers:
            self._numbers[expression] = len(self._powers)
            self._powers.append(powers)
        return self._numbers[expression]

    def _joined(self, left: int, right: int, exponent: float) -> _Powers:
        powers = collections.defaultdict(float, self._powers[left])
        for symbol, power in self._powers[right].items():
            powers[symbol] += exponent * power
        return powers

    def _product(self, left: int, right: int) -> int:
        first, last = sorted((left, right))
        if first == ZERO:
            return ZERO
        if first == ONE:
            return last
        return self._number(("times", first, last), self._joined(first, last, 1))

    def _quotient(self, left: int, right: int) -> int:
        if left == ZERO or right == ONE:
            return left
        return self._number(("over", left, right), self._joined(left, right, -1))

    def _power(self, base: int, exponent: float | None) -> int:
        if base == ONE or exponent == 0:
            return ONE
        if exponent is None:
            return self._number(("absolute", base), self._powers[base])
        if exponent == 1:
            return base
        if exponent == 2:
            return self._product(base, base)
        if exponent == -1:
            return self._quotient(ONE, base)
        return self._number(("power", base, exponent), self._joined(ONE, base, exponent))


def _for_each_pair(
    function: Callable[[int, int], int], left: Integers, right: Integers
) -> Integers:
    """Call `function` once for each distinct pair, of which a large array has few."""
    size = int(right.max(initial=0)) + 1
    pairs = left * size + right
    distinct, places = np.unique(pairs, return_inverse=True)
    found = np.array([function(*divmod(pair, size)) for pair in distinct.tolist()], int)
    return found[places].reshape(pairs.shape)
