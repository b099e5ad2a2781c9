"""Measures any method's error by how far exact moves carry its draws.

Hamiltonian moves leave the true posterior as it is, so right draws keep their moments, and wrong
ones drift towards the truth (Wang, Kasprzak and Huggins, 2023). That needs only the draws and the
model's gradient. Stein's identities would pass a variational optimum, which satisfies them.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ppl_bandits.health.walkers import GROUP, Frame, Target, moved
from ppl_bandits.types import HostArray

CLOSE_MEAN = 0.25
CLOSE_FACTOR = 1.25
"""A close posterior has each mean within so many sd, and each sd within this factor."""
FEW_WALKERS = 128
MANY_WALKERS = 512
_ROW_WALKERS = 2**21
_NUMBERS = 2**21
MAX_DIM = _NUMBERS * 4 // FEW_WALKERS
_LAG = 0.85  # the moves may not have covered the whole error, so the limits are met sooner
_SURE = 0.4  # the share of a limit that an error must exceed beyond its noise
_FALSE_ALARM = 0.1
_FEW_BY_CHANCE = 128  # draws for each latent, with which chance stretches no sd by over a tenth
_STRETCH = 0.12  # a change of log sd
_CURVED = 0.15  # the mean square of what is not linear
# Standard errors, at which no more walkers are moved.
_CLEARLY_CLOSE = 1.5
_CLEARLY_OFF = 3.0


class Drift(NamedTuple):
    """The largest error of a mean in sd, the worst factor in an sd, and if either is too much."""

    mean_error: float
    sd_factor: float
    off: bool


def affordable(target: Target) -> int:
    """Return the most draws that a check moves."""
    fitting = min(_ROW_WALKERS // max(target.rows, 1), _NUMBERS // target.model.dim)
    return MANY_WALKERS if fitting >= MANY_WALKERS else FEW_WALKERS


def drift(target: Target, z: HostArray, rng: np.random.Generator, *, brief: bool) -> Drift:
    """Move some of the shuffled draws `[draws, dim]`, and compare where they end with all.

    Their number doubles while the verdict is in doubt. A `brief` check moves fewer, and takes
    as many as a full one only before it accuses.
    """
    mean = z.mean(0)
    sd = z.std(0)
    dim = z.shape[1]
    if not (np.isfinite(z).all() and np.ptp(z, 0).all()):
        return Drift(np.inf, np.inf, True)
    white = (z - mean) / sd
    frame = Frame(mean, sd)
    # Among many latents, chance alone stretches some direction of the draws that make the frame.
    # So directions are then measured on draws that had no part in it.
    spared = len(z) // 4 if _FEW_BY_CHANCE * dim > len(z) else 0
    if 4 * dim <= len(z):
        # The ridge keeps a root of draws that lie in a plane, and lets the moves leave it.
        stacked = np.vstack([white[spared:] / (len(z) - spared) ** 0.5, 1e-7 * np.eye(dim)])
        upper = np.asarray(np.linalg.qr(stacked, mode="r"))
        white = np.linalg.solve(upper.T, white.T).T
        frame = Frame(mean, upper * sd)
    # It takes several walkers for each latent to find the one direction that is wrong.
    wanted = GROUP * (-(-dim // 8) if frame.root.ndim == 2 else 1) * (1 if brief else 4)
    most = min(affordable(target), len(z))
    done = 0
    usual = min(FEW_WALKERS, most) if brief else most
    count = min(wanted, usual)
    if (
        brief
        and frame.root.ndim == 2
        and (found := _if_gaussian(target, frame, white[: 2 * wanted]))
    ):
        return found
    walks: list[HostArray] = []
    while True:
        points, acceptance = moved(target, frame, white[done:count], rng)
        walks = [np.concatenate([*walks, points], 1)]
        shifts, factors = _errors(frame, white, white[: spared or None], walks[0])
        off = acceptance < 0.2
        close = True
        far = acceptance < 0.2
        for (error, noise), limit in ((shifts, CLOSE_MEAN), (factors, np.log(CLOSE_FACTOR))):
            allowance = -ndtri(_FALSE_ALARM / 2 / len(error)) * noise
            off |= not (error < np.maximum(_LAG * limit, _SURE * limit + allowance)).all()
            close &= bool((error + _CLEARLY_CLOSE * noise < _LAG * limit).all())
            far |= bool((error - np.maximum(_CLEARLY_OFF * noise, allowance) > limit).any())
        if close or far or count >= (most if off else usual):
            return Drift(float(shifts[0].max()), float(np.exp(factors[0].max())), off)
        done = count
        count = min(2 * count, most)


def _if_gaussian(target: Target, frame: Frame, white: HostArray) -> Drift | None:
    """Return the errors if one gradient at each draw shows that they are slight.

    A gradient that is linear is a Gaussian's, whose moments the line then gives. That is usual on
    many rows, where moves cost most.
    """
    excess = white + target.at(frame.mean + frame.offset(white))[1] @ frame.root.T
    if not np.abs(excess).max() < 10:
        return None
    design = np.column_stack([np.ones(len(white)), white])
    line = np.linalg.lstsq(design, excess, rcond=None)[0]
    curved = ((excess - design @ line) ** 2).sum() / (len(white) - len(line))
    shift = float(np.linalg.norm(line[0]))
    stretch = np.linalg.norm(line[1:], 2) / 2
    slight = shift < _LAG * CLOSE_MEAN and stretch < _STRETCH and curved < _CURVED
    return Drift(shift, float(np.exp(stretch)), False) if slight else None


def _errors(
    frame: Frame, white: HostArray, spared: HostArray, points: HostArray
) -> tuple[HostArray, HostArray]:
    """Return the `_changes` of each latent, with those of the spread in the worst directions."""
    shifts, factors = _changes(frame.offset(white), frame.offset(points))
    if frame.root.ndim == 2 and len(frame.root) > 1:
        # Each half of the walkers finds the most changed directions, and the other measures them.
        halves = points[:, ::2], points[:, 1::2]
        for own, other in (halves, halves[::-1]):
            ends = np.linalg.eigh(np.cov(own.reshape(-1, len(frame.root)).T))[1][:, [0, -1]]
            factors = np.hstack([factors, _changes(spared @ ends, other @ ends)[1]])
    return shifts, factors


def _changes(before: HostArray, after: HostArray) -> tuple[HostArray, HostArray]:
    """Return each column's change of mean in sd and of log sd, each above its standard error."""
    mean = after.mean((0, 1))
    # Move by move, since a copy of all the walks can take a hundred megabytes.
    squares = sum((points - mean) ** 2 for points in after) / len(after)
    variance = np.mean(squares, 0).clip(1e-300)
    own = (before - before.mean(0)) ** 2 / before.var(0)

    def error(walked: HostArray, drawn: HostArray) -> HostArray:
        square: HostArray = walked.var(0) / len(walked) + drawn.var(0) / len(drawn)
        return np.sqrt(square)

    shift = np.stack([np.abs(mean - before.mean(0)), error(after.mean(0), before)]) / variance**0.5
    stretch = np.abs(np.log(variance / before.var(0)))
    return shift, np.stack([stretch, error(squares / variance, own)]) / 2
