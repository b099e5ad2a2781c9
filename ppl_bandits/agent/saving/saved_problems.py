"""Problems, as the plain values that are saved."""

from collections.abc import Iterable

from ppl_bandits.agent.saving.archive import Saved
from ppl_bandits.agent.state.doubts import Doubts
from ppl_bandits.rounds import Problem


def problems_out(problems: Iterable[Problem]) -> list[Saved]:
    """Return each problem's code, sentence and flags."""
    return [
        {"code": p.code, "message": p.message, "failed": p.failed, "lasting": p.lasting}
        for p in problems
    ]


def problems_in(saved: list[Saved]) -> tuple[Problem, ...]:
    """Undo `problems_out`."""
    return tuple(
        Problem(p["message"], failed=p["failed"], code=p["code"], lasting=p["lasting"])
        for p in saved
    )


def doubts_out(doubts: Doubts) -> Saved:
    """Return the warnings that were given, and the problems of recent decisions."""
    return {
        "warned": problems_out(sorted(doubts.warned)),
        "of_decisions": problems_out(doubts.of_decisions),
        "ends": list(doubts.of_decisions.values()),
    }


def doubts_in(saved: Saved) -> Doubts:
    """Undo `doubts_out`."""
    of_decisions = zip(problems_in(saved["of_decisions"]), saved["ends"], strict=True)
    return Doubts(of_decisions=dict(of_decisions), warned=set(problems_in(saved["warned"])))
