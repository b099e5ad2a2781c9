"""Causes for doubt, and how they leave compiled code."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, SupportsInt, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike


class Problem(NamedTuple):
    """A cause for doubt that a policy or an inference method can report from an update.

    Attributes
    ----------
    message
        A sentence that names the cause and its remedy.
    failed
        Whether the fit cannot be trusted to explore. After such a fit, a policy plays a share of
        its decisions at random.
    code
        A short name, such as "nuts.divergent", which stays when the sentence is reworded.
    lasting
        Whether later updates do not mend it, so that an agent's health keeps reporting it.
    figures
        What the check that found it measured, as pairs of a name and a number.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> pb.extend.Problem("The grid is too coarse. Add more points.").failed
    False
    """

    message: str
    failed: bool = False
    code: str = "custom"
    lasting: bool = False
    figures: tuple[tuple[str, float], ...] = ()


Problems = dict[Problem, Array]
"""For each problem that was checked, a boolean that is true if it occurred."""


BLIND = Problem(
    "The model or a set's worth gave a value of NaN, or the model an infinite one, so some "
    "decisions were made at random, or from only a part of a convex set. Check for a reward with "
    "no mean (a StudentT needs df above 1), a division by zero, an overflow, the logarithm or root "
    "of a negative number, an input past hilbert_gp's boundary, or an index out of range in the "
    "worth.",
    failed=True,
    code="value.blind",
)


def joined(*reports: Problems) -> Problems:
    """Return the problems of several reports as one."""
    found: Problems = {}
    for report in reports:
        found |= {problem: flag | found.get(problem, False) for problem, flag in report.items()}
    return found


def has_failed(problems: Problems) -> Array:
    """Tell whether a report holds a failure."""
    return jnp.array([flag for problem, flag in problems.items() if problem.failed]).any()


def occurred(problems: Problems) -> list[Problem]:
    """Return the problems whose flags are set; not under a trace."""
    return [problem for problem, flag in jax.device_get(problems).items() if flag]


_Finding = TypeVar("_Finding", bound=str | Problem)


@dataclasses.dataclass
class CheckFlags:
    """Gives a bit to each error message and `Problem` that is met while tracing.

    A program returns it beside the bits, since one that is loaded from disk is never traced.
    """

    known: list[str | Problem] = dataclasses.field(default_factory=list)

    def bits(self, flags: Mapping[_Finding, Array | bool]) -> Array:
        """Pack flags into one integer."""
        self.known += [finding for finding in flags if finding not in self.known]
        bits = jnp.zeros((), int)
        for finding, flag in flags.items():
            bits |= jnp.asarray(flag).astype(int) << self.known.index(finding)
        return bits

    def flags(self, bits: Array) -> dict[Any, Array]:
        """Undo `bits` under a trace."""
        return {finding: bits >> place & 1 == 1 for place, finding in enumerate(self.known)}

    def decode(self, bits: SupportsInt) -> list[str | Problem]:
        """Undo `bits`."""
        return [finding for place, finding in enumerate(self.known) if int(bits) >> place & 1]

    def problems(self, bits: ArrayLike) -> list[Problem]:
        """Return the problems in any of some integers, or raise the first error among them."""
        problems = []
        for finding in self.decode(np.bitwise_or.reduce(bits, axis=None)):
            if isinstance(finding, str):
                raise ValueError(finding)
            problems.append(finding)
        return problems


class InferenceWarning(UserWarning):
    """A posterior may be wrong. The message names the cause and the remedy.

    One that comes from an agent also has its problem's `code`.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", pb.InferenceWarning)  # raise in place of warning
    """
