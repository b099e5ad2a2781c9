"""Copies an agent, within this process or for another."""

import copy
import dataclasses

from ppl_bandits.agent import storage
from ppl_bandits.agent.core import Core
from ppl_bandits.modeling import pickling
from ppl_bandits.modeling.reading import for_methods
from ppl_bandits.policies.learner import Learner

_SOURCE = "The copy of an agent"


def _prepared(core: Core) -> storage.Prepared | None:
    """Return the policy as it was read, which later changes to its globals do not reach."""
    return None if core.brain is None else (core.brain.policy, core.brain.task)


def copied(core: Core) -> Core:
    """Return an independent copy. Policies never change, so it shares them."""
    content = copy.deepcopy(storage.content_of(core))
    return storage.restored(content, core.policy, _prepared(core), _SOURCE)


def pickled(core: Core) -> bytes:
    """Return an agent with its code."""
    return pickling.dumps((storage.content_of(core), core.policy, _prepared(core)))


def unpickled(data: bytes) -> Core:
    """Undo `pickled`."""
    content, policy, prepared = pickling.loads(data)
    if prepared and isinstance(learner := prepared[0], Learner):
        model = for_methods(learner.model, (learner.inference, learner.rule, learner.substitute))
        prepared = dataclasses.replace(learner, model=model), prepared[1]
    return storage.restored(content, policy, prepared, _SOURCE)
