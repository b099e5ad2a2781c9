"""Turns problems into a verdict, and into the sentences that a user reads."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping

from ppl_bandits.rounds import InferenceWarning, Problem


@dataclasses.dataclass(frozen=True)
class Health:
    """Whether a fit can be trusted, by its own checks.

    Attributes
    ----------
    problems
        A sentence for each cause of doubt, with its remedy.
    statistics
        The worst `r_hat`, `ess_bulk` and `ess_tail` and the count of `divergences` for NUTS.
        For Gibbs sweeps the first three, of predictions in place of latents.
        For other methods, the estimated `mean_error` in sd and `sd_factor`, and `pareto_k` where
        the method has a density.
    unchecked
        A sentence for each check that could not be made. They leave `ok` as it is.
    found
        The `Problem` behind each sentence, whose `code` a program can rely on.
    """

    problems: list[str]
    statistics: dict[str, float]
    unchecked: list[str]
    found: list[Problem] = dataclasses.field(repr=False)

    @property
    def ok(self) -> bool:
        """True if no check found a problem."""
        return not self.found

    def _first(self, *kinds: Problem) -> Problem | None:
        """Return the first problem that was found with the code of any of these."""
        codes = {kind.code for kind in kinds}
        return next((problem for problem in self.found if problem.code in codes), None)


def distinct(problems: Iterable[Problem]) -> list[Problem]:
    """Keep the first of the problems that a user would read as the same."""
    by_message: dict[str, Problem] = {}
    for problem in problems:
        by_message.setdefault(problem.message, problem)
    return list(by_message.values())


def verdict(
    found: Iterable[Problem],
    statistics: Mapping[str, float] | None = None,
    unchecked: Iterable[str] = (),
) -> Health:
    """Return the health that these findings amount to."""
    problems = distinct(found)
    return Health(
        problems=[problem.message for problem in problems],
        statistics=dict(statistics or {}),
        unchecked=list(dict.fromkeys(unchecked)),
        found=problems,
    )


def warn(problems: Iterable[Problem], frame: str = "{}", *, stacklevel: int) -> None:
    """Warn once of each problem, with its sentence in the `frame`. Levels count from the caller."""
    before, _, after = frame.partition("{}")
    for problem in distinct(problems):
        warnings.warn(before + problem.message + after, InferenceWarning, stacklevel=stacklevel + 1)
