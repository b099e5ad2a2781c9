"""Changes requests while an experiment is paused, so that they get the operator's arm."""

import numpy as np

from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state.arm_table import CandidateBatch
from ppl_bandits.types import Name


def while_paused(request: Request, paused: Name | None, pick: int) -> Request:
    """Return requests that play the `paused` arm, or a slate that it leads, if they offer it.

    A single arm becomes the only candidate. So the log and the evidence see that no other could
    have been shown, and no policy, floor or failed fit can choose another.
    """
    if paused is None:
        return request
    (slot,) = request.snapshot.setup.arms.slot_of.find([paused])
    if pick > 1:
        return request._replace(usual=None, leader=slot)
    arm, eligible, features = request.candidates
    own = (arm == slot) & eligible
    offered = own.any(-1, keepdims=True)
    places = np.arange(arm.shape[1])
    source = np.where(offered, own.argmax(-1, keepdims=True), places)
    if isinstance(features, np.ndarray):
        features = np.take_along_axis(features, source[..., None], 1)
    alone = CandidateBatch(
        arm=np.take_along_axis(arm, source, 1),
        eligible=np.where(offered, places == 0, eligible),
        features=features,
    )
    return request._replace(usual=None, candidates=alone)
