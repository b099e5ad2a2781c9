"""Says what a site's findings mean, and what to try."""

from scipy.special import ndtr, ndtri

from ppl_bandits.checking.checks import By
from ppl_bandits.checking.evidence import Finding
from ppl_bandits.checking.replicates import POOL
from ppl_bandits.checking.scores import COUNT, LEVEL, OBSERVED, OUTER, PREDICTED, ZEROS
from ppl_bandits.modeling.reading.sites import SiteInfo

_NOISE = (
    "Give the noise a prior in place of a fixed value, or raise it. If only a few rewards are "
    "extreme, use heavy tails, such as a StudentT."
)
_COUNTS = (
    "Use a distribution with a dispersion of its own, such as NegativeBinomial2 in place of "
    "Poisson or BetaBinomial in place of Binomial."
)
ADVICE = {
    "wide": ("vary more than the model allows, so its noise is too small", _NOISE),
    "overdispersed": ("are overdispersed: they vary more than the model allows", _COUNTS),
    "narrow": (
        "vary less than the model expects, so its noise is too large",
        "Give the noise a prior, or lower it. For counts, try a Binomial.",
    ),
    "heavy": (
        "have heavier tails than the model allows",
        "Use a StudentT, or for counts a NegativeBinomial2, or a mixture for the outliers.",
    ),
    "light": (
        "have lighter tails or more peaks than the model expects",
        "Use a bounded distribution or a mixture, or add an input that separates the groups.",
    ),
    "skew": (
        "are skewed in a way that the model misses",
        "Use a distribution of another shape, such as a LogNormal or a Gamma for amounts.",
    ),
    "zeros": (
        "have too many zeros",
        "Use a hurdle or a zero-inflated distribution, such as HurdleLogNormal or "
        "ZeroInflatedPoisson.",
    ),
    "few zeros": ("have too few zeros", "Use a hurdle, which gives zero a chance of its own."),
    "level": (
        "are off the level that the model predicts",
        "Widen or recentre the prior, or add an intercept. If the world changes, pass discount=.",
    ),
    "level by arm": (
        "depend on the arm in a way that the model misses",
        "Give each arm its own term, or widen the prior on how arms differ.",
    ),
    "level by input": (
        "depend on the context or the features in a way that the model misses",
        "Add that input to the model, or a nonlinear term in it, or its interaction with the arm.",
    ),
    "level by position": (
        "depend on the position in a way that the model misses",
        "Give the model the argument `position`, which counts from 0, and a term for each "
        "position, as pb.models.position_based has. If it has one, let that differ by arm.",
    ),
    "level over time": (
        "drift over time",
        "Forget old rows with discount= or weight=, or give the model the time as context. If "
        "rewards of one kind just arrive sooner, give the agent a window.",
    ),
    "spread by arm": ("have noise that differs by arm", "Give each arm its own noise."),
    "spread by input": (
        "have noise that depends on the context or the features",
        "Let the scale depend on that input, or add a term in it that the mean lacks.",
    ),
    "spread by position": (
        "have noise that depends on the position",
        "Give the model the argument `position`, and each position its own noise.",
    ),
    "spread over time": (
        "have noise that drifts over time",
        "Give the noise a prior, and forget old rows with discount= or weight=.",
    ),
}
"""For each diagnosis, what the rewards do and the remedy."""
_OF_SLATES = {
    "level by arm": (
        "depend on the slate's arms in a way that the model misses",
        "Give each arm its own term, or one for each of its positions, or add terms for arms that "
        "are shown together.",
    ),
    "spread by arm": ("have noise that depends on the slate's arms", "Let the scale read them."),
}


def is_rounding(finding: Finding, form: SiteInfo) -> bool:
    """Tell whether a finding is of the few zeros that rounding a continuous reward gives."""
    excess = (finding.sums[OBSERVED] - finding.sums[PREDICTED]) / finding.sums[COUNT]
    return finding.check.score == ZEROS and form.real and excess < 0.1


def _has_extremes(found: dict[str, Finding], form: SiteInfo) -> bool:
    """Tell whether more rewards lie far out than would under a scale that suits the middle ones."""
    if "outliers" in found and found["outliers"].z > 2:
        return True
    if form.discrete or "tails" not in found:
        return False
    count = found["spread"].sums[COUNT]
    middle, outside = (found[check].sums[OBSERVED] / count for check in ("tails", "spread"))
    shrunk = ndtri((1 + min(middle, 1 - 1e-9)) / 2) / ndtri(0.75)
    expected = 2 * ndtr(shrunk * ndtri(OUTER / POOL))
    return bool(outside > expected + 3 * ((expected + 1 / count) / count) ** 0.5)


def diagnoses(found: dict[str, Finding], failed: set[str], form: SiteInfo) -> dict[str, Finding]:
    """Name the causes of the failed checks, and leave out those that another cause explains."""

    def high(check: str) -> bool:
        return check in failed and found[check].z > 0

    causes: dict[str, Finding] = {}
    if high("zeros"):
        causes["zeros"] = found["zeros"]
    if high("spread"):
        causes["overdispersed" if form.discrete else "wide"] = found["spread"]
    elif high("outliers"):
        causes["heavy"] = found["outliers"]
    elif "spread" in failed:  # a scale that is fitted to a few extremes is too wide for the rest
        causes["heavy" if _has_extremes(found, form) else "narrow"] = found["spread"]
    elif "tails" in failed and not causes:
        causes["heavy" if high("tails") else "light"] = found["tails"]
    causes = dict(sorted(causes.items(), key=lambda cause: -cause[1].z))
    if "skew" in failed and not (form.discrete and causes):
        causes = {"skew": found["skew"]} | causes
    if causes.keys() & {"skew", "zeros"}:
        causes.pop("narrow", None)
    if "zeros" in failed and not causes:
        causes["few zeros"] = found["zeros"]
    groups = {name: x for name, x in found.items() if name in failed and x.check.by}
    levels = {name: x for name, x in groups.items() if x.check.score == LEVEL}
    levels = dict(sorted(levels.items(), key=lambda cause: -abs(cause[1].z)))
    if next(iter(levels), None) == "level by position":
        # An arm's rewards seem to drift as it moves, and to be its own while it stays.
        levels = {n: x for n, x in levels.items() if x.check.by is By.POSITION or x.arm < 0}
    shape = max((abs(x.z) for name, x in causes.items() if name in ("skew", "zeros")), default=0)
    if any(abs(x.z) > shape for x in levels.values()):  # a missed mean looks like noise
        causes = levels | causes
    else:
        causes |= levels or groups
    if "level" in failed and not causes:
        causes["level"] = found["level"]
    return causes


def sentence(site: str, diagnosis: str, detail: str = "", *, of_slates: bool) -> str:
    """Return a problem with its remedy."""
    fault, remedy = (ADVICE | _OF_SLATES if of_slates else ADVICE)[diagnosis]
    if detail:
        fault += f" ({detail})"
    return f"The rewards of the site {site!r} {fault}. {remedy}"
