"""Brings the content of an older saved agent up to the current format."""

from typing import Any


def migrated(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the content as the current format would hold it."""
    if saved["version"] == 1:
        # Its model got text as codes alone, and its weights mean nothing under another coding.
        saved = saved | {"ordered": [], "ordinal_text": True, "doubts": []}
    return saved
