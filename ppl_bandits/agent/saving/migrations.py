"""Brings an older saved agent, or an older part of a stored snapshot, up to the current format.

Format 2 holds a problem as its sentence, and format 3 with its code, under other keys.
"""

from ppl_bandits.agent.saving.archive import Saved
from ppl_bandits.agent.saving.format_1 import from_format_1
from ppl_bandits.agent.saving.saved_problems import doubts_out, problems_out
from ppl_bandits.agent.state.doubts import MISFIT, ONLY_SUCCESSES, Doubts
from ppl_bandits.agent.state.snapshot import Snapshot, Totals
from ppl_bandits.rounds import Problem

_UNKNOWN = "unknown"
_RECOGNISED = {"ModelWarning": MISFIT, "Most decisions have had no reward,": ONLY_SUCCESSES}
"""How format 2 begins the warnings whose codes an agent needs."""


def migrated(saved: Saved) -> Saved:
    """Return a file's content as the current format would hold it."""
    version = saved["version"]
    if version < 2:
        saved = from_format_1(saved)
    if version < 3:
        doubts = Doubts(
            of_decisions={_problem(sentence): end for sentence, end in saved["doubts"]},
            warned={_problem(sentence) for sentence in saved["warned"]},
        )
        saved = saved | {
            "doubts": doubts_out(doubts),
            "totals": migrated_totals(saved["totals"]),
            "progress": migrated_progress(saved["progress"]),
        }
    return saved


def _problem(sentence: str, failed: bool = False, *, lasting: bool = False) -> Problem:
    codes = (code for start, code in _RECOGNISED.items() if sentence.startswith(start))
    return Problem(sentence, failed=failed, code=next(codes, _UNKNOWN), lasting=lasting)


def _found(pairs: list[tuple[str, bool]]) -> list[Saved]:
    return problems_out(_problem(sentence, failed) for sentence, failed, *_ in pairs)


def migrated_totals(saved: Saved) -> Saved:
    """Return totals of either format in the current one."""
    if "lasting_found" in saved:
        return saved
    lasting = [_problem(sentence, lasting=True) for sentence in saved["lasting"]]
    return saved | {"lasting_found": problems_out(lasting)}


def migrated_progress(saved: Saved) -> Saved:
    """Return progress of either format in the current one."""
    if "found" in saved:
        return saved
    ahead = None
    if saved["provisional"]:
        pairs, progress = saved["provisional"]
        ahead = {"found": _found(pairs), "progress": progress}
    return saved | {"found": _found(saved["problems"]), "ahead": ahead}


def totals_in_format_2(totals: Totals) -> Saved:
    """Return the keys of totals that only format 2 has."""
    return {"lasting": [problem.message for problem in totals.lasting]}


def progress_in_format_2(snapshot: Snapshot) -> Saved:
    """Return the keys of progress that only format 2 has."""
    provisional = None
    if (ahead := snapshot.provisional) is not None:
        provisional = [(p.message, p.failed) for p in ahead.problems], ahead.progress
    problems = [(p.message, p.failed) for p in snapshot.problems]
    return {"problems": problems, "provisional": provisional}
