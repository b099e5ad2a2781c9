"""Puts an agent's problems into plain words."""

from typing import NamedTuple

from ppl_bandits.service.report.findings import Findings
from ppl_bandits.service.report.units import counted

_MANY_OPEN = 0.2  # of all decisions
_FEWEST_OPEN = 20

_UNRELIABLE = "The calculation behind the estimates did not pass its own checks."
# By a problem's code, or else by the part before its dot.
_PLAIN = {
    "store": "The experiment's records could not be read.",
    "learning.failed": "The experiment has stopped learning, so the figures may be out of date.",
    "rewards.only_successes": (
        "It seems that only successes are being reported, which makes every option look far "
        "better than it is."
    ),
    "rewards": "Some rewards could not be counted.",
    "budget": "The experiment has spent more than its budget.",
    "clock": "Some records have a date that looks wrong.",
    "value": "The worth of some options could not be worked out.",
}
# By a warning's code. No others are shown, since one might quote the store's address.
_WARNED = {
    "evidence.never_met": "Some options never ran at the same time, so no comparison is fair.",
    "evidence.afresh": "Some older results cannot count towards proving a winner.",
    "value.unreached": "As the experiment is set up, it cannot tell the options apart.",
}


class Notice(NamedTuple):
    """A plain sentence, with the sentences for programmers that lie behind it."""

    plain: str
    details: list[str]


def problems_of(found: Findings) -> list[Notice]:
    """Return what casts doubt on the figures, the gravest first."""
    details: dict[str, list[str]] = {}
    for code, message in found.unhealthy:
        family = code.partition(".")[0]
        plain = _PLAIN.get(code) or _PLAIN.get(family, _UNRELIABLE)
        details.setdefault(plain, [])
        # These two can quote the store's URL or path.
        if family != "store" and code != "learning.failed":
            details[plain].append(message)
    if found.misfits:
        plain = (
            "The rewards do not behave as the experiment's statistical model assumes, so the "
            "estimates and their ranges may be off."
        )
        details[plain] = found.misfits
    for code, message in found.warned:
        if code in _WARNED:
            details[_WARNED[code]] = [message]
    if found.refusal and found.decisions and found.has_model:
        plain = "The estimates need details of the visitors or options that this report lacks."
        details[plain] = [found.refusal]
    return [Notice(plain, behind) for plain, behind in details.items()]


def caveats_of(found: Findings) -> list[str]:
    """Return a sentence for each kind of reward that the figures lack."""
    sentences = []
    pending = found.total("pending")
    if pending >= max(_FEWEST_OPEN, _MANY_OPEN * found.decisions):
        sentences.append(
            f"{counted(pending)} of the {counted(found.decisions)} decisions are still waiting "
            "for their reward, so the figures may change."
        )
    if found.dropped:
        rewards = "reward" if found.dropped == 1 else "rewards"
        sentences.append(f"{counted(found.dropped)} {rewards} came too late to be counted.")
    return sentences
