"""Turns a site's tally into the strongest evidence of each kind of misfit."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, xlog1py

from ppl_bandits.checking import positions, scores
from ppl_bandits.checking.checks import CHECKS, By, Check
from ppl_bandits.checking.scores import COUNT, LEVEL, SCORE, SLACK, SPREAD, SQUARE, THIRD, VARIANCE
from ppl_bandits.checking.tallies import GROUPS, Tally
from ppl_bandits.types import HostArray

ARM_FOR_ARM = -2
"""In place of a finding's arm, where each arm was compared with itself in other positions."""

_BETS = np.outer([-1, 1], np.geomspace(0.1, 3.2, 11)).ravel()
_STAKES = np.tile([1, 1, 2, 4, 6, 6, 3, 2, 1, 1, 1], 2) / 56
_BEYOND_DOUBT = 6.0  # standard errors
_FEWEST = 30  # rows
_NEGLIGIBLE = 0.05  # a mean score, over its variance, that no number of rows makes a problem
_LUCK_OF_THE_REST = 0.15  # fitted to Thompson sampling on 5 to 500 arms that are all equal


class Finding(NamedTuple):
    """The rows in which one check found most."""

    check: Check
    log_p: float
    """Allows for every group that the check tried, and for repeated looks."""
    z: float
    sums: HostArray
    rest: HostArray
    """The sums of the rows that they were compared with, if any."""
    largest: float
    """The largest mean score of any group that is beyond doubt, less two standard errors."""
    arm: int = -1
    column: int = -1
    first: int = -1
    last: int = -1
    """The first and the last of the ranges of a column or of positions, or of the periods."""


class _Tests(NamedTuple):
    """Groups of rows. Each array starts `[tests]`."""

    own: HostArray
    rest: HostArray
    """The sums of the rows that a group is compared with; zeros compare it with the model alone."""
    where: HostArray
    weight: HostArray


def findings(tally: Tally, looks: float | None, *, of_slates: bool = False) -> dict[str, Finding]:
    """Run every check that the rows allow.

    `looks` is None for a single look. Otherwise it is the weight of the present set of periods
    among all those that a long run goes through. If the rows are whole slates, its arms share them.
    """
    found: dict[str, Finding] = {}
    for check in (check for check in CHECKS if check.by is None):
        sums = tally.whole[check.score][None]
        every = _Tests(own=sums, rest=0 * sums, where=np.full((1, 4), -1), weight=np.ones(1))
        if finding := _strongest(check, [every], looks, scatter=1.0):
            found[check.name] = finding
    # Rewards of the wrong shape bias every level, and scatter the groups by more than they should.
    misshapen = any(x.log_p < np.log(1e-3) for x in found.values() if x.check.score != LEVEL)
    for check in (check for check in CHECKS if check.by):
        whole = tally.whole[check.score]
        scatter = max(1.0, whole[SQUARE] / (whole[VARIANCE] + 1e-12)) if misshapen else 1.0
        lags = looks is not None and check.score == LEVEL and not misshapen
        groups = _groups(tally, check, lags)
        separate = check.by is By.ARM and not of_slates
        if finding := _strongest(check, groups, looks, scatter, separate=separate):
            found[check.name] = finding
    return found


def _groups(tally: Tally, check: Check, lags: bool) -> list[_Tests]:
    """Return the groups that a check compares. With `lags`, also the rows since each period."""
    if check.by is By.ARM:
        return [_arms(tally.by_arm[:, check.score], tally.whole[check.score])]
    if check.by is By.POSITION:
        return _by_position(tally, check.score)
    if check.by is By.INPUT:
        columns = enumerate(tally.by_column[..., check.score, :])
        return [t for c, cells in columns if cells.any() for t in _ranges(cells, c, of_splits=0.5)]
    cells = tally.by_time[..., check.score, :]
    ranges = list(_ranges(cells, column=-1, of_splits=0.8))
    if lags:
        return [t._replace(weight=t.weight / 4) for t in ranges] + list(_latest(cells))
    return ranges


def may_be_gross(tally: Tally) -> bool:
    """Tell cheaply whether any group of rows stands out enough to be worth the `findings`."""
    wanted = [COUNT, SCORE, VARIANCE, SLACK]
    arms = tally.by_arm[:, LEVEL, wanted]
    groups = [tally.whole[:, wanted], arms, tally.whole[LEVEL, wanted] - arms]
    groups.append(tally.matched[..., wanted] * [1, 1, 1, 0])  # it has a slack of its own
    for grids in (tally.by_time[None], tally.by_column, tally.by_position[None]):
        cells = grids[..., LEVEL, :][..., wanted]
        cells = cells[:, cells[..., 0].any((0, 2))][:, :, cells[..., 0].any((0, 1))]
        ends = np.concatenate([cells, cells.sum(2, keepdims=True)], 2).cumsum(1)
        first, last = np.triu_indices(ends.shape[1], 1)
        runs = ends[:, last] - ends[:, first]
        groups += [ends, runs, ends[:, -1:] - runs]
    count, total, variance, slack = np.concatenate([x.reshape(-1, 4) for x in groups]).T
    total = total - total.clip(-slack, 0)
    enough = (count >= _FEWEST) | (np.arange(len(count)) < len(tally.whole))
    # Where two groups differ beyond doubt, one of them has half of the squared deviate.
    return bool((enough & (total**2 > 0.45 * _BEYOND_DOUBT**2 * variance + 1e-9)).any())


def _arms(cells: HostArray, whole: HostArray) -> _Tests:
    where = np.full((len(cells), 4), -1)
    where[:, 0] = np.arange(len(cells))
    return _Tests(cells, whole - cells, where, np.ones(len(cells)))


def _by_position(tally: Tally, score: int) -> list[_Tests]:
    """Compare runs of positions with the others: in all the rows, in each arm, and arm for arm."""
    cells = tally.by_position[..., score, :]
    parts = list(_ranges(cells, column=0, of_splits=0.8))
    if score != LEVEL or not parts:
        return parts
    pooled, *of_one_arm = parts
    _, _, first, last = pooled.where.T
    runs = positions.contrast_of(first, last)
    luck = positions.luck(tally.shown)
    favoured = _predicted(pooled.own) > _predicted(pooled.rest)
    apart = pooled.own[:, VARIANCE] / (pooled.own + pooled.rest)[:, VARIANCE]
    # `_strongest` weighs each side's slack by the other side's share.
    pooled = _with_luck(pooled, luck[runs] / (1 - apart), luck[runs] / apart, favoured)

    contrasts = np.append(runs, positions.TREND)
    where = np.vstack([pooled.where, np.full(4, positions.TREND)])
    where[:, 0] = ARM_FOR_ARM
    weight = np.append(pooled.weight, 2 * pooled.weight.sum())
    matched = _Tests(tally.matched[contrasts, 0], tally.matched[contrasts, 1], where, weight)
    by_range = cells.sum(1)
    top, *lower = by_range[by_range[:, VARIANCE] > 0]
    favoured = np.append(favoured, _predicted(top) > _predicted(np.sum(lower, 0)))
    # An arm that has just been demoted is not overrated, as one that a bandit plays otherwise is.
    matched.own[~favoured, SLACK] = 0
    matched.rest[favoured, SLACK] = 0
    matched = _with_luck(matched, luck[contrasts], luck[contrasts], favoured)
    moved = np.minimum(matched.own, matched.rest)[:, COUNT] > 1e-9
    return [pooled, _Tests._make(x[moved] for x in matched), *of_one_arm]


def _predicted(sums: HostArray) -> HostArray:
    return np.asarray(sums[..., scores.PREDICTED] / sums[..., COUNT])


def _with_luck(tests: _Tests, own: HostArray, rest: HostArray, favoured: HostArray) -> _Tests:
    """Let the side with the better arms fall short by its luck, and the other by a part of it."""
    tests = tests._replace(own=tests.own.copy(), rest=tests.rest.copy())
    tests.own[:, SLACK] += own * np.where(favoured, 1, _LUCK_OF_THE_REST)
    tests.rest[:, SLACK] += rest * np.where(favoured, _LUCK_OF_THE_REST, 1)
    return tests


def _slices(cells: HostArray) -> Iterator[tuple[int, float, HostArray, HostArray]]:
    """Yield all arms together and then each alone, with a weight, its ranges in use and sums."""
    arms = np.flatnonzero(cells[..., VARIANCE].sum(0) > 0)
    slices = [(-1, 0.7, cells.sum(1))]
    if len(arms) > 1:
        slices += [(int(arm), 0.3 / len(arms), cells[:, arm]) for arm in arms if arm < GROUPS]
    for arm, weight, own in slices:
        used = np.flatnonzero(own[:, VARIANCE] > 0)
        if len(used) > 1:
            yield arm, weight, used, np.concatenate([0 * own[:1], own[used].cumsum(0)])


def _ranges(cells: HostArray, column: int, of_splits: float) -> Iterator[_Tests]:
    """Compare each run of ranges with the others. Splits in two get a share of the weight."""
    for arm, weight, used, sums in _slices(cells):
        count = len(used)
        first, end = np.nonzero(np.arange(count + 1) > np.arange(1, count)[:, None])
        own = sums[end] - sums[first + 1]
        split = end == count
        share = np.where(split, of_splits / split.sum(), (1 - of_splits) / max((~split).sum(), 1))
        # A split of an input is named by its smaller side.
        smaller = split & (column >= 0) & (2 * own[:, COUNT] > sums[-1, COUNT])
        end = np.where(smaller, first + 1, end)
        first = np.where(smaller, 0, first + 1)
        own = sums[end] - sums[first]
        where = np.column_stack([0 * end + arm, 0 * end + column, used[first], used[end - 1]])
        yield _Tests(own, sums[-1] - own, where, weight * share)


def _latest(cells: HostArray) -> Iterator[_Tests]:
    """Compare the rows since each period with the posteriors, which lag behind a change.

    An arm's posterior lags by the share of its rows that came before the change, so a later score
    is weighed by that share. It is known before the score is, which keeps the bets fair.
    """
    before = cells[..., COUNT].cumsum(0) - cells[..., COUNT]
    later = np.triu(np.ones((len(cells),) * 2))[..., None]
    lag = before[:, None] / np.maximum(before, 1e-9) * later
    powers = np.zeros(cells.shape[-1], int)
    powers[[SCORE, SLACK, VARIANCE, THIRD]] = 1, 1, 2, 3
    weights = np.stack([np.broadcast_to(later, lag.shape), lag, lag**2, lag**3], -1)[..., powers]
    sums = np.einsum("fpas,pas->fas", weights, cells)
    for arm, weight, used, _ in _slices(cells):
        since = used[1:]
        own = sums[since].sum(1) if arm < 0 else sums[since, arm]
        where = np.column_stack([0 * since + arm, 0 * since - 1, since, 0 * since + used[-1]])
        yield _Tests(own, 0 * own, where, np.full(len(own), weight / len(own)))


def _strongest(
    check: Check,
    parts: list[_Tests],
    looks: float | None,
    scatter: float,
    *,
    separate: bool = False,
) -> Finding | None:
    """Return the test that found most. The evidence of `separate` groups may also be joined."""
    if not parts:
        return None
    own, rest, where, weight = (np.concatenate(x) for x in zip(*parts, strict=True))
    compared = rest[:, COUNT] > 1e-9
    apart = np.where(compared, own[:, VARIANCE] / (own + rest + 1e-300)[:, VARIANCE], 0)
    apart[where[:, 0] == ARM_FOR_ARM] = 0.5  # their rows are weighed so that the sides balance
    total, variance, third = (
        ((1 - apart) ** power * own[:, sum] + (-apart) ** power * rest[:, sum]) / scatter
        for power, sum in ((1, SCORE), (2, VARIANCE), (3, THIRD))
    )
    lowest = -(1 - apart) * own[:, SLACK] / scatter
    highest = apart * rest[:, SLACK] / scatter
    total = total - total.clip(lowest, highest)
    usable = (variance > 1e-6) & (compared | (check.by is not By.ARM))
    if not usable.any():
        return None
    own, rest, where, weight, compared, total, variance, third = (
        x[usable] for x in (own, rest, where, weight, compared, total, variance, third)
    )
    jump = third / variance
    z = _signed_root(total, variance, jump)
    weight = weight / weight.sum()
    if looks is None:
        log_ps = np.log(2 / weight) + log_ndtr(-np.abs(z))
        log_ps[np.abs(total) < _NEGLIGIBLE * variance] = 0
        log_p = log_ps.min()
    else:
        log_ps = np.zeros(len(z))
        worthwhile = np.abs(z) >= min(2.0, np.abs(z).max())
        log_e = _log_e(total[worthwhile], variance[worthwhile], jump[worthwhile])
        log_ps[worthwhile] = -log_e - np.log(weight[worthwhile])
        log_p = -np.logaddexp.reduce(-log_ps[worthwhile])
        if check.by is By.TIME:
            log_p -= np.log(looks)
    if separate and len(z) > 4:  # many arms may each be missed by a little
        log_p = min(log_p, -_log_e(total, variance, jump).sum()) + np.log(2)
    best = np.lexsort((-np.abs(z), np.minimum(log_ps, 0)))[0]
    # A group that is compared with the others has half of the difference in their means.
    others = np.maximum(rest[:, COUNT], 1e-9)
    per_row = np.where(compared, (1 / own[:, COUNT] + 1 / others) / 2, 1 / own[:, COUNT])
    gap = total * scatter * per_row
    enough = (own[:, COUNT] >= _FEWEST) & (~compared | (rest[:, COUNT] >= _FEWEST))
    sure = enough & (np.abs(z) > _BEYOND_DOUBT)
    largest = (np.abs(gap[sure]) * (1 - 2 / np.abs(z[sure]))).max(initial=0)
    arm, column, first, last = where[best].tolist()
    return Finding(
        check=check,
        log_p=min(log_p, 0.0),
        z=z[best],
        sums=own[best],
        rest=rest[best],
        largest=largest,
        arm=arm,
        column=column,
        first=first,
        last=last,
    )


# A sum is treated as a scaled Poisson count with its first three moments. That is exact for rare
# events, and Gaussian as the `jump` of one event goes to 0.


def _signed_root(total: HostArray, variance: HostArray, jump: HostArray) -> HostArray:
    """Return the standard normal deviate that is about as surprising as each total."""
    excess = jump * total / variance
    curved = (np.abs(excess) > 1e-4) * np.maximum(excess, -1)
    ratio = 2 * (xlog1py(1 + curved, curved) - curved) / np.where(curved, curved, 1) ** 2
    z: HostArray = total * np.sqrt(np.where(curved, ratio, 1) / variance)
    return z


def _log_e(total: HostArray, variance: HostArray, jump: HostArray) -> HostArray:
    """Return the log of the mean wealth of bets on the score.

    Under the model that is a martingale, so it ever passes 1 / p with chance at most p.
    """
    step = (np.where(np.abs(jump) < 1e-3, 1e-3, jump)[:, None] * _BETS).clip(max=50)
    cost = variance[:, None] * _BETS**2 * (np.expm1(step) - step) / step**2
    wealth = total[:, None] * _BETS - cost
    top = wealth.max(1)
    log_e: HostArray = top + np.log(np.exp(wealth - top[:, None]) @ _STAKES)
    return log_e


def is_gross(finding: Finding, discrete: bool) -> bool:
    """Tell whether a misfit is both beyond doubt and large enough to derail a bandit."""
    count = finding.sums[COUNT]
    observed, predicted = finding.sums[[scores.OBSERVED, scores.PREDICTED]] / count
    check = finding.check
    if check.score == SPREAD and check.by is None:
        return bool(finding.z > _BEYOND_DOUBT and observed > 0.45)
    if check.score == scores.ZEROS:
        return bool(discrete and finding.z > _BEYOND_DOUBT and observed - predicted > 0.25)
    return check.score == LEVEL and finding.largest > 0.5
