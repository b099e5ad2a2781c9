"""Finds an arm that a command line or a URL names, where everything is text."""

from collections.abc import Sequence

Name = str | int | float


def arm_named(text: str, arms: Sequence[Name]) -> Name:
    """Return the arm of this name, or else the number that is written so."""
    if text in arms:
        return text
    for arm in arms:
        if str(arm) == text:
            return arm
    raise ValueError(f"There is no arm {text!r}. Give one of {list(arms[:20])}.")
