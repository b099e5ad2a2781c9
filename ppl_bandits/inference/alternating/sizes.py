"""How many chains run, how long for and how much of them is kept, within a limit on memory."""

import math
from typing import NamedTuple

from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.alternation.proof import Alternation
from ppl_bandits.modeling.model import Model

_SMALL = 512  # rows and effects together, up to which sweeps cost little more than their overhead
_MAX_NUMBERS = 2**29
_FEW_EFFECTS = 256
_FIT_NUMBERS = 2**25  # in the draws that a fit keeps
_LIVE_NUMBERS = 2**19  # in a bandit's pool, if it has more than the usual members
_USUAL_MEMBERS = 16
_MOST_MEMBERS = 256
_FEWEST_SLOTS = 8
_FEWEST_DRAWS = 120
_FIT_WORK = 10**7  # rows and effects that a chain visits for its draws, unless those are too few
_TEMPORARIES = 6  # arrays of the size of a step's matrices that are alive at once


class Sizes(NamedTuple):
    """What a method is compiled for. Counts of sweeps and draws are for each chain."""

    chains: int
    warm_up: int
    draws: int
    """Those that a check of health sees."""
    slots: int
    """Those of them that are kept whole."""
    members: int = 0
    """The draws of all chains in a bandit's pool, or 0 for a single fit."""
    thinning: int = 1
    """The sweeps for each draw of a fit."""

    @classmethod
    def of(cls, proved: Alternation, plan: Plan) -> "Sizes":
        """Choose the sizes. A bandit's do not depend on the capacity, which changes."""
        effects = sum(group.count * group.size for group in proved.groups)
        work = work_of(proved, plan)
        if plan.sequential and effects <= _FEW_EFFECTS:
            sizes = cls(chains=8, warm_up=300, draws=500, slots=0)
        elif plan.sequential:
            sizes = cls(chains=4, warm_up=60, draws=_FEWEST_DRAWS, slots=0)
        elif work <= _SMALL:
            sizes = cls(chains=16, warm_up=600, draws=250, slots=0, thinning=2)
        else:
            draws = min(max(_FIT_WORK // work, _FEWEST_DRAWS), 1000)
            sizes = cls(chains=4, warm_up=min(draws // 2, 300), draws=draws, slots=0)
        fitting = max(_FIT_NUMBERS // (sizes.chains * effects), _FEWEST_SLOTS)
        members = _members(proved, plan, sizes.chains) if plan.sequential else 0
        return sizes._replace(slots=min(sizes.draws, fitting), members=members)


def work_of(proved: Alternation, plan: Plan) -> int:
    """Return the rows and effects that one sweep of a fit visits."""
    return plan.capacity + sum(group.count * group.size for group in proved.groups)


def _members(proved: Alternation, plan: Plan, chains: int) -> int:
    """Give a bandit a member for each draw that it wants between updates, if they are small."""
    size = _member_size(proved)
    if _USUAL_MEMBERS * size > _FIT_NUMBERS:
        return 2 * chains
    wanted = min(plan.draws + chains - 1, _LIVE_NUMBERS // size, _MOST_MEMBERS)
    return max(wanted - wanted % chains, _USUAL_MEMBERS)


def _member_size(proved: Alternation) -> int:
    """Return the numbers in a bandit's draw with its conditionals, whose roots take half each."""
    return sum(x.count * (2 * x.size + (x.size**2 + 1) // 2) for x in proved.groups)


def numbers_needed(proved: Alternation, sizes: Sizes) -> int:
    """Return about the most numbers that are held at once, beside the rows."""
    groups = proved.groups
    effects = sum(group.count * group.size for group in groups)
    kept = 2 * sizes.members * _member_size(proved) or sizes.slots * sizes.chains * effects
    matrices = []
    for number, companion in proved.steps:
        own = groups[number]
        shared = 0 if companion is None else groups[companion].size
        matrices.append(own.count * own.size * (2 * own.size + shared + 1))
    return kept + _TEMPORARIES * max(matrices)


def check_memory(model: Model, proved: Alternation, sizes: Sizes) -> None:
    """Refuse at once a model that is past the limit, by the name of its largest latent."""
    needed = numbers_needed(proved, sizes)
    if needed <= _MAX_NUMBERS:
        return
    name = max(model.shapes, key=lambda name: math.prod(model.shapes[name]))
    raise ValueError(
        f"The latent {name!r} of shape {list(model.shapes[name])} is too large: Gibbs sweeps would "
        f"hold {needed * 8 / 2**30:,.1f} GB, past the limit of {_MAX_NUMBERS * 8 / 2**30:g} GB. "
        "Give it fewer levels or a lower rank, or use SVI(guide='meanfield')."
    )
