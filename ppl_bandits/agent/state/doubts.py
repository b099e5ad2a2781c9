"""The problems that one process has met outside any update, and those that it has warned of."""

import dataclasses

from ppl_bandits.fitting.stream import Stream
from ppl_bandits.rounds import Problem

MISFIT = "model.misfit"
ONLY_SUCCESSES = "rewards.only_successes"
"""The codes of the warnings that an agent has to recognise after a load."""


@dataclasses.dataclass
class Doubts:
    """Any stage of a call adds to these, and `reports.health` reads them when the call is done."""

    noticed: list[Problem] = dataclasses.field(default_factory=list)
    """Problems of a call, which deserve a warning but leave the health as it is."""
    of_decisions: dict[Problem, int] = dataclasses.field(default_factory=dict)
    """Problems of decisions, with the count of decisions at which each ends."""
    warned: set[Problem] = dataclasses.field(default_factory=set)
    stream: Stream = dataclasses.field(default_factory=Stream)
    """Like `warned`, it records what this process has told its user: the posterior's draws."""

    def has_warned(self, code: str) -> bool:
        """Tell whether there has been a warning of a problem with this code."""
        return code in {problem.code for problem in self.warned}
