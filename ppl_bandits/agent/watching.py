"""Shows a live agent's monitor the rows that it learns, and warns of gross misfit."""

import dataclasses
import warnings
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from ppl_bandits.checking.monitor import SMALLEST_BLOCK, Source
from ppl_bandits.checking.report import ModelWarning, gross_misfit
from ppl_bandits.checking.seen import Seen
from ppl_bandits.inputs.occasions import Occasions
from ppl_bandits.policies.learner import Learner
from ppl_bandits.rounds import Batch, Rows

if TYPE_CHECKING:
    from ppl_bandits.agent.core import Core

_WARNED = "ModelWarning"
_LOOKS_PER_DOUBLING = 3


def _learner(core: "Core") -> Learner | None:
    """Return the policy, if it has a model of the rewards themselves."""
    policy = core.brain and core.brain.policy
    return policy if isinstance(policy, Learner) and policy.substitute is None else None


def note_decisions(core: "Core", batch: Batch, steps: NDArray[Any]) -> None:
    """Note the rows of decisions that have just been learnt."""
    if _learner(core):
        core.monitor.add_decisions(batch, steps)


def note_past(core: "Core", rows: Rows, occasions: Occasions) -> None:
    """Note the rows that `learn` was given."""
    if _learner(core):
        monitor = core.monitor
        seen = Seen.of_occasions(rows, occasions, core.counters.decisions, monitor.occasions)
        monitor.add(seen, float(occasions.counts.sum()))
        monitor.totals |= bool((seen.trials != 1).any())


def watch(core: "Core") -> None:
    """Score the waiting rows if there are enough, and warn once in the agent's life."""
    before = core.monitor
    learner = _learner(core) if before.held >= SMALLEST_BLOCK else None
    if not (learner and core.brain and before.is_due(learner.model, learner.discount)):
        return
    if any(problem.failed for problem in core.brain.problems):  # the model is not to blame
        core.monitor = dataclasses.replace(before, waiting=(), singles=(), held=0)
        return
    state, now = core.brain.state.posterior, core.counters.decisions
    source = Source(learner.model, learner.inference, state, learner.discount, now)
    core.monitor = after = before.with_scores(source)
    grown = [(m.scored**_LOOKS_PER_DOUBLING).bit_length() for m in (before, after)]
    looks = grown[0] < grown[1] and _WARNED not in core.warned
    if looks and (problems := gross_misfit(after, learner.model)):
        core.warned.add(_WARNED)
        message = f"{' '.join(problems)} See agent.check() for the figures."
        warnings.warn(message, ModelWarning, stacklevel=6)
