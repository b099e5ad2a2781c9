"""Proofs that some latents are conjugate given the rest, and so need not be sampled."""

import itertools
import math
from collections.abc import Collection

import numpy as np

from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs import conjugacy
from ppl_bandits.modeling.proofs.blocks import Blocks, single_block, unless_in_order
from ppl_bandits.modeling.proofs.conjugacy import NoProofError, Obstacle
from ppl_bandits.modeling.proofs.ownership import own_axes, owners_along
from ppl_bandits.modeling.reading.program import packed_size

MAX_COLLAPSED = 256
"""The most Gaussian latents that are collapsed together: in all, or for each arm."""
_CHEAP_TOGETHER = 32  # weights, which are collapsed whole, as that leaves no funnel to sample
_FEW_SHARED = 16  # past that, sampling so many costs less than tying the arms together
_MAX_NUMBERS = 2**22


def readers(model: Model, latents: Collection[str]) -> list[str]:
    """Return the other sites that depend on any of `latents`."""
    return [n for n in model.forms if n not in latents and not model.reads(n).isdisjoint(latents)]


def counted_sites(model: Model, obstacles: dict[str, Obstacle]) -> list[str]:
    """Return the latents to which rows only add counts, and the sites of those rows."""
    latents = {n for n in model.shapes if model.forms[n].facts.counts and readers(model, [n])}
    while True:
        before = len(latents)
        for latent in sorted(latents):
            try:
                for site in readers(model, [latent]):
                    if site not in model.observed or not model.reads(site) <= latents:
                        raise NoProofError(f"{site!r} also reads a latent that is sampled", site)
                    conjugacy.prove_pair(model, site)
            except NoProofError as error:
                latents.remove(latent)
                if error.obstacle.site in model.observed and model.forms[site].facts.counted:
                    obstacles[latent] = error.obstacle
        if len(latents) == before:
            return [*latents, *readers(model, latents)]


def gaussian_blocks(
    model: Model, grams: Collection[str], obstacles: dict[str, Obstacle]
) -> Blocks | None:
    """Return as many latents as can be found that are jointly Gaussian given the others.

    Only each other and the sites `grams`, whose rows are summarised, may read them.
    """
    candidates = [
        name
        for name, form in model.forms.items()
        if name in model.shapes
        and form.real
        and not form.altered
        and model.outputs.sites[name].residual is not None
    ]
    candidates = sorted(candidates, key=lambda name: math.prod(model.shapes[name]))[::-1]
    every = _largest_set(model, candidates, grams, obstacles) if grams else []
    if not every:
        return None
    shared = single_block(model, {n: shape for n, shape in model.shapes.items() if n in every})
    own = _arm_blocks(model, every, grams)
    common = shared.size - own.count * own.size if own else 0
    cheaper = not common or (common <= _FEW_SHARED and shared.size > _CHEAP_TOGETHER)
    if own and (cheaper or shared.size > MAX_COLLAPSED):
        for name in (name for name in every if name not in own.shapes):
            obstacles[name] = Obstacle("it would tie the arms together, which costs more", None)
        return own
    if shared.size <= MAX_COLLAPSED:
        return shared
    reason = f"{shared.size:,} weights are tied together, and at most {MAX_COLLAPSED} are collapsed"
    obstacles[every[0]] = Obstacle(reason, every[0])
    return None


def _largest_set(
    model: Model, candidates: list[str], grams: Collection[str], obstacles: dict[str, Obstacle]
) -> list[str]:
    chosen: list[str] = []
    for _, latent in itertools.product(range(2), candidates):  # a prior can wait for its readers
        if latent not in chosen:
            others = readers(model, [*chosen, latent])
            try:
                if unfit := [site for site in others if site not in grams]:
                    raise NoProofError(
                        f"{unfit[0]!r}, which reads {latent!r}, is not a Gaussian that is "
                        "collapsed or summarised",
                        unfit[0],
                    )
                conjugacy.prove_gaussian(model, [*chosen, latent, *others])
            except NoProofError as error:
                obstacles[latent] = error.obstacle
            else:
                chosen.append(latent)
                obstacles.pop(latent, None)
    return chosen


def _arm_blocks(model: Model, gaussian: list[str], grams: Collection[str]) -> Blocks | None:
    """Return those of the Gaussian latents that fall into one independent block for each arm."""
    axes = own_axes(model, gaussian)
    count = model.num_arms or 1
    if not axes or not set(readers(model, axes)) <= set(grams):
        return None
    shapes = {name: shape for name, shape in model.shapes.items() if name in axes}
    total = packed_size(shapes)
    if total // count > MAX_COLLAPSED or total**2 // count > _MAX_NUMBERS:
        return None
    owner = np.concatenate([owners_along(shapes[name], axes[name]).ravel() for name in shapes])
    table = np.argsort(owner, kind="stable").reshape(count, -1)
    return Blocks(model, shapes, count=count, size=total // count, table=unless_in_order(table))
