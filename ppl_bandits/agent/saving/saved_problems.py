"""Problems, as they are saved: by their sentences, beside a table of each sentence's code."""

from collections.abc import Iterable

from ppl_bandits.agent.saving.archive import Saved
from ppl_bandits.agent.state.doubts import MISFIT, ONLY_SUCCESSES, Doubts
from ppl_bandits.fitting.stream import Stream
from ppl_bandits.rounds import Problem
from ppl_bandits.system.arguments import check_integer

_RECOGNISED = {"ModelWarning": MISFIT, "Most decisions have had no reward,": ONLY_SUCCESSES}
"""How formats 1 and 2, which have no codes, begin the warnings that an agent must recognise."""


def codes_out(*groups: Iterable[Problem]) -> dict[str, str]:
    """Return the table for these problems."""
    return {problem.message: problem.code for group in groups for problem in sorted(group)}


def problem_in(saved: Saved, sentence: str, failed: bool = False) -> Problem:
    """Return a problem of the part of a file that holds its table under "codes"."""
    recognised = (code for start, code in _RECOGNISED.items() if sentence.startswith(start))
    code = saved.get("codes", {}).get(sentence) or next(recognised, "unknown")
    return Problem(sentence, failed=failed, code=code)


def doubts_out(doubts: Doubts) -> Saved:
    """Return the warnings that were given, and the problems of recent decisions."""
    return {
        "warned": sorted({problem.message for problem in doubts.warned}),
        "doubts": [(problem.message, end) for problem, end in doubts.of_decisions.items()],
        "codes": codes_out(doubts.warned, doubts.of_decisions),
        "draws": doubts.stream.used,
    }


def doubts_in(saved: Saved) -> Doubts:
    """Undo `doubts_out`."""
    return Doubts(
        of_decisions={problem_in(saved, sentence): end for sentence, end in saved["doubts"]},
        warned={problem_in(saved, sentence) for sentence in saved["warned"]},
        stream=Stream(check_integer("A counter", saved.get("draws", 0), 0)),
    )
