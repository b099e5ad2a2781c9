"""The result of a check of the model, and the warning about gross misfit."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ppl_bandits.checking import advice, positions, scores
from ppl_bandits.checking.checks import By
from ppl_bandits.checking.evidence import ARM_FOR_ARM, Finding, findings, is_gross, may_be_gross
from ppl_bandits.checking.monitor import Monitor
from ppl_bandits.checking.replicates import Replicator
from ppl_bandits.checking.scores import COUNT, OBSERVED, PREDICTED
from ppl_bandits.inputs.columns import Categories
from ppl_bandits.modeling.model import Model
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Name

_RISK = 0.025
_LIVE_RISK = 0.05
"""Bounds on the chance of accusing a right model: in one look, and in a whole run."""
_QUANTITIES = {
    scores.LEVEL: "mean",
    scores.SPREAD: "share outside the central range",
    scores.SKEW: "share below the median",
    scores.TAILS: "share in the central half",
    scores.OUTLIERS: "share of outliers",
    scores.ZEROS: "share of zeros",
}
_COLUMNS = "site check where rows quantity observed predicted z p_value ok".split()


class ModelWarning(UserWarning):
    """A model is grossly wrong about its rewards. The message says how, and what to try.

    Examples
    --------
    >>> import warnings, ppl_bandits as pb
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", pb.ModelWarning)  # a gross misfit raises in this block
    """


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ModelCheck:
    """Whether a model fits its rewards, as `posterior.check()` and `agent.check()` tell.

    Attributes
    ----------
    problems
        A sentence for each kind of misfit, with what to try.
    table
        A row for each site and check, about the rows `where` it found most: a `quantity` as
        `observed` and `predicted`, `z`, a `p_value` that allows for all the checks, and `ok`.
    unchecked
        Why each observed site that was not checked could not be.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> reward = [0, 0, 9, 0, 7, 0] * 20
    >>> check = pb.fit(pb.models.poisson, arm=[0] * 120, reward=reward, num_arms=1).check()
    >>> check.ok, check.unchecked
    (False, {})
    """

    problems: list[str]
    table: pd.DataFrame
    unchecked: dict[str, str]
    _monitor: Monitor
    _names: "Names"
    _findings: dict[str, dict[str, Finding]]

    @property
    def ok(self) -> bool:
        """True if no check found a problem."""
        return not self.problems

    def __repr__(self) -> str:
        verdict = "No misfit was found." if self._findings else "Nothing was checked."
        others = [f"The site {name!r} was not checked: {x}." for name, x in self.unchecked.items()]
        return "\n".join([*(self.problems or [verdict]), *others])


class Names(NamedTuple):
    """What a user calls the arms and the levels of text columns."""

    arms: list[Name] | None
    categories: Categories
    slate_size: int | None = None
    """That of a model of whole slates."""

    def arm(self, number: int) -> Name:
        """Return an arm's name."""
        return self.arms[number] if self.arms and number < len(self.arms) else number

    def member(self, cell: int) -> tuple[Name, int | None]:
        """Return the arm of one of the cells by arm, and its position if that is a single one."""
        if self.slate_size is None:
            return self.arm(cell), None
        number, position = divmod(cell, self.slate_size + 1)
        return self.arm(number), None if position == self.slate_size else position

    def _rows_of(self, cell: int) -> str:
        name, position = self.member(cell)
        if self.slate_size is None:
            return f"arm {name!r}"
        return f"slates with arm {name!r}" + (
            "" if position is None else f" in position {position}"
        )

    def range(self, monitor: Monitor, column: int, first: int, last: int) -> str:
        """Describe a run of a column's ranges."""
        assert monitor.edges is not None
        edges = [-np.inf, *monitor.edges[column], np.inf]
        low = edges[first]
        high = edges[last + 1]
        if levels := self.categories.get(monitor.columns[column][1]):
            inside = [repr(x) for code, x in enumerate(levels) if low < code <= high]
            if len(inside) > 4:
                inside[4:] = ["others"]
            return " or ".join(inside)
        if low == np.inf:
            return "missing"
        ends = (("above", low), ("up to", high))
        return " and ".join(f"{words} {x:.3g}" for words, x in ends if np.isfinite(x))

    def where(self, monitor: Monitor, finding: Finding) -> str:
        """Describe the rows of a finding."""
        column = finding.column
        first = finding.first
        last = finding.last
        parts = [] if finding.arm < 0 else [self._rows_of(finding.arm)]
        if finding.check.by is By.POSITION:
            parts.append(positions.described(first, last))
            if finding.arm == ARM_FOR_ARM:
                parts.append("arm for arm")
        elif column >= 0:
            parts.append(f"{monitor.columns[column][0]} {self.range(monitor, column, first, last)}")
        elif first >= 0:
            end = min((last + 1) * monitor.period, monitor.occasions or np.inf)
            parts.append(f"occasions {math.ceil(first * monitor.period) + 1:,} to {end:,.0f}")
        return ", ".join(parts) or "all rows"


def _judged(
    monitor: Monitor, model: Model
) -> Iterator[tuple[str, dict[str, Finding], dict[str, float], set[str]]]:
    """Yield each site with its findings, their p-values among all checks, and the failed ones."""
    looks = monitor.looks
    for site, tally in monitor.tallies.items():
        found = findings(tally, looks, of_slates=model.slate_size is not None)
        scale = len(monitor.tallies) * sum(x.check.share for x in found.values())
        chances = {c: min(1.0, math.exp(x.log_p) * scale / x.check.share) for c, x in found.items()}
        failed = {
            check
            for check, chance in chances.items()
            if chance < (_RISK if looks is None else _LIVE_RISK)
            and not advice.is_rounding(found[check], model.forms[site])
        }
        if found:
            yield site, found, chances, failed


def report(monitor: Monitor, model: Model | None, names: Names, reason: str = "") -> ModelCheck:
    """Judge the scored rows. `reason` says why none could be scored, if that is known."""
    problems = []
    every = {}
    unchecked = {}
    rows: list[tuple[object, ...]] = []
    if model is None:
        return ModelCheck([], pd.DataFrame(rows, columns=_COLUMNS), {}, monitor, names, {})
    names = names._replace(slate_size=model.slate_size)
    of_slates = model.slate_size is not None
    for site, found, chances, failed in _judged(monitor, model):
        every[site] = found
        details = {}
        for check, finding in found.items():
            where = names.where(monitor, finding)
            quantity = _QUANTITIES[finding.check.score]
            count = finding.sums[COUNT]
            seen, expected = finding.sums[[OBSERVED, PREDICTED]] / count
            details[check] = (
                f"{where}: the {quantity} is {seen:.3g}, against {expected:.3g} predicted"
            )
            if finding.rest[COUNT] > 1e-9:
                others = finding.rest[[OBSERVED, PREDICTED]] / finding.rest[COUNT]
                details[check] += "; elsewhere {:.3g} against {:.3g}".format(*others)
            numbers = seen, expected, finding.z, chances[check], check not in failed
            rows.append((site, check, where, round(count), quantity, *numbers))
        for diagnosis, finding in advice.diagnoses(found, failed, model.forms[site]).items():
            detail = details[finding.check.name]
            problems.append(advice.sentence(site, diagnosis, detail, of_slates=of_slates))
    reasons = dict(Replicator.of(model).unchecked)
    for site in (site for site in model.observed if site not in every):
        unchecked[site] = reason or reasons.get(site, "it has shown too few rewards")
        rows.append((site, "not checked", unchecked[site], 0, "", *[np.nan] * 4, True))
    return ModelCheck(
        problems, pd.DataFrame(rows, columns=_COLUMNS), unchecked, monitor, names, every
    )


def gross_misfit(monitor: Monitor, model: Model, timed: bool = True) -> list[str]:
    """Return the main problem of each site that is grossly wrong, in words that hold no figures.

    Unless `timed`, the order of the rows is not known to be that of time.
    """
    if not any(map(may_be_gross, monitor.tallies.values())):
        return []
    problems = []
    for site, found, _, failed in _judged(monitor, model):
        form = model.forms[site]
        counted = {check for check in failed if timed or found[check].check.by is not By.TIME}
        gross = {check for check in counted if is_gross(found[check], form.discrete)}
        if main := next(iter(advice.diagnoses(found, gross, form)), None):
            problems.append(advice.sentence(site, main, of_slates=model.slate_size is not None))
    return problems
