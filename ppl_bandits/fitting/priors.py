"""Fits a prior to a posterior's shared latents, in forms that keep the model's plan."""

import math
import warnings

import jax
import numpy as np
from numpy.typing import ArrayLike

from ppl_bandits.health.fitted import Fitted, sampled
from ppl_bandits.inference.gaussian import FactorGaussian, Gaussian, GaussianInference
from ppl_bandits.inference.narrowed import real_part
from ppl_bandits.modeling.derived.learnt_prior import GAUSSIAN, WARPED, LearntGroup, LearntSite
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.conjugacy import Counts, Regression
from ppl_bandits.modeling.proofs.decomposition import reduction_of
from ppl_bandits.modeling.proofs.ownership import arm_latents
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.modeling.reading.program import unpack
from ppl_bandits.numerics import random
from ppl_bandits.rounds import InferenceWarning
from ppl_bandits.tracing.compiling import once
from ppl_bandits.types import Floats, HostArray

Draws = dict[str, Floats]

_DRAWS = 2**15
_NUMBERS = 2**25
_MAX_CORRELATED = 1000  # with more latents, none are correlated
_DRAWS_FOR_EACH = 8  # nor with fewer draws for each than this
_POWERS = (0.2, 1.8)  # past these, a warp's long tail would be longer than any draw suggests
_MISSHAPEN = 0.1  # the largest gap between a marginal's distribution function and the fitted one


def learnt_groups(fitted: Fitted) -> list[LearntGroup]:
    """Return a group for each independent part of the model that has shared latents."""
    model = fitted.model
    shared = [name for name in model.shapes if "arm" not in dict(model.forms[name].plates)]
    if not (shared or model.param_shapes):
        raise ValueError(
            "Every latent of the model belongs to an arm, so new arms have nothing to inherit. "
            "Fit a model whose arms share a population, such as pb.models.hierarchical_bernoulli."
        )
    if own := sorted(arm_latents(model).intersection(shared)):
        warnings.warn(
            f"The latents {own} belong to single arms, but are outside the plate 'arm', so each "
            "new arm starts from the old one in its place. If the arms are new, sample them inside "
            'numpyro.plate("arm", num_arms).',
            InferenceWarning,
            stacklevel=4,
        )
    _, inference, state = fitted.pieces[0]
    diagonal = isinstance(inference, GaussianInference) and isinstance(
        state.gaussian, FactorGaussian
    )
    if diagonal and structure(model).glm:
        return [_independent(model, shared, state.gaussian, fitted)]
    count = int(np.clip(_NUMBERS // model.dim, 256, _DRAWS))
    drawn = sampled(model, fitted.inference, fitted.state, random.key_from_seed(0), count)
    draws = {name: np.asarray(x, float) for name, x in drawn.items()}
    free = _unconstrained(fitted, draws, shared)
    parts = ((part, [n for n in shared if n in part.shapes]) for part in model.parts or (model,))
    return [_group(part, names, draws, free, fitted) for part, names in parts if names]


def _site(model: Model, name: str, family: str, *arguments: ArrayLike) -> LearntSite:
    arrays = [np.asarray(x, float) for x in arguments]
    return LearntSite(name, list(model.shapes[name]), model.forms[name].support, family, arrays)


def _independent(model: Model, names: list[str], gaussian: Gaussian, fitted: Fitted) -> LearntGroup:
    """Copy a diagonal Gaussian, which may be far too large to draw from."""
    wide = fitted.pieces[0].model
    mean, sd = (
        real_part(fitted.inference, unpack(np.array(x), wide.shapes), model)
        for x in gaussian.marginals()
    )
    flat = [np.concatenate([x[name].ravel() for name in names]) for x in (mean, sd)]
    return LearntGroup([_site(model, n, GAUSSIAN) for n in names], flat[0], flat[1] ** 2, None)


def _unconstrained(fitted: Fitted, draws: Draws, shared: list[str]) -> Draws:
    model = fitted.model
    for name in shared:
        if model.labels[model.outputs.unconstrained[name]].sites - {name}:
            raise ValueError(
                f"The support of {name!r} depends on another latent, so it cannot have a prior of "
                "its own. Write it as a function of latents with fixed supports."
            )
    with model.at(fitted.params):
        z = once(jax.vmap(model.unconstrain), draws)
    # A draw that has rounded onto the edge of its support has no finite logarithm.
    return unpack(np.asarray(z).clip(-1e300, 1e300), model.free_shapes)


def _group(part: Model, names: list[str], draws: Draws, free: Draws, fitted: Fitted) -> LearntGroup:
    """Fit a part's shared latents. Those that the plan samples come before those it does not."""
    proved = structure(part)
    reduction = reduction_of(part) if part.reduction else None
    counted = [
        *(reduction.counted.shapes if reduction and reduction.counted else ()),
        *part.discrete,
    ]
    gaussian = [*(reduction.gaussian.shapes if reduction and reduction.gaussian else ())]
    noise = proved.conjugate.noise if isinstance(proved.conjugate, Regression) else None
    if isinstance(proved.conjugate, Counts):
        counted = names
    elif proved.conjugate is not None or proved.glm:
        counted = [noise]
        gaussian = names
    sites = [_in_family(part, name, draws[name]) for name in names if name in counted]
    columns = []
    rest = [name for name in names if name not in counted]
    for name in sorted(rest, key=gaussian.__contains__):
        flat = free[name].reshape(len(free[name]), -1)
        if name in gaussian:
            sites.append(_site(part, name, GAUSSIAN))
        else:
            arguments, flat = _warped(flat)
            sites.append(_site(part, name, WARPED, *arguments))
        if name not in gaussian or proved.conjugate is None:
            _check_shape(name, flat)
        columns.append(flat)
    if not columns:
        return LearntGroup(sites, np.zeros(0), np.zeros(0), None)
    joint = np.hstack(columns)
    scaled = None
    mean = joint.mean(0)
    if noise is not None:
        power = part.forms[noise].facts.noise_power
        assert power is not None
        scaled = noise, power
        joint = (joint - mean) / draws[noise].reshape(len(joint), -1) ** scaled[1]
    elif part is fitted.model and part.real and proved.conjugate is not None:
        mean, covariance = _exact_moments(fitted, rest)
        return LearntGroup(sites, mean, covariance, None)
    distinct = len(np.unique(joint[:, 0]))
    if len(mean) > min(_MAX_CORRELATED, distinct // _DRAWS_FOR_EACH):
        warnings.warn(
            f"The learnt prior treats its {len(mean):,} latents as independent, since there are "
            "too many for the draws to show their correlations.",
            InferenceWarning,
            stacklevel=6,
        )
        return LearntGroup(sites, mean, joint.var(0), scaled)
    return LearntGroup(sites, mean, np.atleast_2d(np.cov(joint.T)), scaled)


def _exact_moments(fitted: Fitted, names: list[str]) -> tuple[HostArray, HostArray]:
    wide, inference, state = fitted.inference._pieces(fitted.model, fitted.state)[0]
    found = once(lambda state: inference.moments(wide, state), state)
    assert found is not None
    places = real_part(fitted.inference, unpack(np.arange(wide.dim), wide.shapes), fitted.model)
    mean, root = (np.asarray(x)[np.concatenate([places[n].ravel() for n in names])] for x in found)
    return mean, root @ root.T


def _in_family(model: Model, name: str, x: Floats) -> LearntSite:
    """Match the moments of a conjugate latent, or count the values of a discrete one."""
    if name in model.discrete:
        low, high = model.discrete[name]
        if low != 0 or not math.isfinite(high):
            raise ValueError(
                f"The discrete latent {name!r} can have a learnt prior only if it counts from 0 to "
                "a bound. Write it as a Categorical."
            )
        counts = (x[..., None] == np.arange(high + 1)).sum(0) + 1 / (high + 1)
        return _site(model, name, "CategoricalProbs", counts / (len(x) + 1))
    form = model.forms[name]
    assert form.facts.matched is not None
    return _site(model, name, form.family.__name__, *form.facts.matched(x))


def _warped(z: Floats) -> tuple[list[Floats], Floats]:
    """Return the `Warp` under which each column is most like a Gaussian, and those Gaussians."""
    from scipy import optimize, stats  # slow to import

    centre = np.median(z, axis=0)
    spread = z.std(0)
    plain = (z - centre) / spread

    def best_power(column: Floats) -> float:
        def cost(power: float) -> float:
            return -float(stats.yeojohnson_llf(power, column[:: max(len(column) // 4096, 1)]))

        return float(optimize.minimize_scalar(cost, bounds=_POWERS, method="bounded").x)

    power = np.array([best_power(column) for column in plain.T])
    unwarped = [stats.yeojohnson(x, p) for x, p in zip(plain.T, power, strict=True)]
    return [centre, spread, power], np.column_stack(unwarped)


def _check_shape(name: str, gaussian: Floats) -> None:
    from scipy import stats  # slow to import

    share = stats.norm.cdf(np.sort(stats.zscore(gaussian), 0))
    if not np.abs(share.T - np.linspace(0, 1, len(share))).max() < _MISSHAPEN:
        warnings.warn(
            f"The posterior of {name!r} is far from one smooth peak, so the learnt prior is only "
            "roughly like it. Compare their draws, or fit the old and new data together.",
            InferenceWarning,
            stacklevel=7,
        )
