"""The bookkeeping of the commonest calls, one decision or one reward, done with plain numbers.

Array operations on a single row would cost several times the policy's own work. Whatever is
unusual or wrong is left to `deciding` and `observing`, which give the same results.
"""

import math
from typing import Any

import jax
import numpy as np

from ppl_bandits.agent import watching
from ppl_bandits.agent.core import Core, Request
from ppl_bandits.agent.decisions import Decision
from ppl_bandits.agent.ledger import LEARNT, WAITING
from ppl_bandits.rounds import Batch

_NUMBERS = (int, float, bool, np.int64, np.float64, np.bool_)
_IDS = (int, str, np.int64)
_WEIGHT = np.ones(1)


def decide(core: Core, request: Request, id: Any) -> Decision | None:
    """Choose one arm, with no clock. Return None, and change nothing, if there is more to do."""
    brain, _, menu, context, _ = request
    ledger, settings, step = core.ledger, core.settings, core.counters.decisions + 1
    id = step if id is None else id
    if (
        brain is not core.brain
        or settings.window is not None
        or type(id) not in (int, str)
        or id in ledger.open
        or id in ledger.settled
        or len(ledger.open) >= settings.max_pending
    ):
        return None
    arguments = brain.numbers, brain.leaves, core.clock, core.roster.on_device(menu), context, None
    position, propensity, bits = np.asarray(
        brain.kernels.decide(1, settings.draws, 1, *arguments)
    ).tolist()[0]
    if bits:
        return None
    arm = int(menu.arm[0, int(position)])
    inputs = [x[0] for x in jax.tree.leaves(context)]
    if menu.features is not None:
        inputs += [x[0, int(position)] for x in jax.tree.leaves(menu.features)]
    offer = core.offers(menu)[0] if settings.keep_log else 0
    ledger.add_one(id, (step, 0, 1, arm, propensity, math.nan, offer, WAITING, 0, *inputs))
    core.categories, core.counters.decisions = request.categories, step
    core.report()
    return Decision(id, core.roster.names[arm], propensity if settings.draws else None)


def observe(core: Core, id: Any, reward: Any) -> bool:
    """Learn one number at once. Return False, and change nothing, if there is more to do."""
    brain, ledger, settings = core.brain, core.ledger, core.settings
    if (
        brain is None
        or not brain.checks_as_it_learns
        or settings.window is not None
        or settings.refit_every > 1
        or type(reward) not in _NUMBERS
        or not abs(reward) < 2**53
        or type(id) not in _IDS
        or id not in ledger.open
        or getattr(brain.example.reward, "ndim", None) != 1
    ):
        return False
    first, reward = ledger.open[id], float(reward)
    rows = ledger.table[first : first + 1]
    if rows["size"][0] > 1:
        return False
    kept = rows.copy()  # the monitor holds on to it
    batch = Batch(ledger.inputs(kept, brain.example), np.array([reward]), _WEIGHT)
    brain = brain.taught(batch, rows["step"], core.clock)
    if brain.objected:
        return False
    core.brain, rows["reward"], rows["status"] = brain, reward, LEARNT
    watching.note_decisions(core, batch, kept["step"])
    core.counts[batch.rows.arm[0]] += 1
    core.counters.updates += 1
    core.counters.on_time += 1
    ledger.settle(ledger.ids[first], (reward,))
    core.report()
    return True
