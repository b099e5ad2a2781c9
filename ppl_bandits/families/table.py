"""One record for each distribution."""

import numpyro.distributions as dist

from ppl_bandits.families import gaussians, means, placements, priors, samplers, statistics, tails
from ppl_bandits.families.priors import BETA, DIRICHLET, GAMMA
from ppl_bandits.families.record import Concave, Family, Pair, Totals


def _as_beta(fn: dist.BetaProportion) -> dist.Beta:
    return dist.Beta(fn.concentration1, fn.concentration0)


_TRUNCATED = Family(truncated=True, mean=tails.mean_of_truncated, steady=tails.steady_truncated)

FAMILIES: dict[type, Family] = {
    # Outcomes of trials.
    dist.BernoulliProbs: Family(
        pair=Pair("Beta-Bernoulli", "probs", BETA, adds=statistics.TRIALS.of_row),
        statistics=statistics.TRIALS,
        concave=Concave("probs", "logistic"),
        totals=Totals(samplers.binomial),
    ),
    dist.BernoulliLogits: Family(
        statistics=statistics.TRIALS, concave=Concave("logits"), totals=Totals(samplers.binomial)
    ),
    dist.BinomialProbs: Family(
        pair=Pair("Beta-Binomial", "probs", BETA, adds=statistics.TRIALS.of_row),
        statistics=statistics.TRIALS,
        concave=Concave("probs", "logistic"),
        totals=Totals(samplers.binomial, known=("total_count",)),
    ),
    dist.BinomialLogits: Family(
        statistics=statistics.TRIALS,
        concave=Concave("logits"),
        totals=Totals(samplers.binomial, known=("total_count",)),
    ),
    dist.CategoricalProbs: Family(
        pair=Pair("Dirichlet-Categorical", "probs", DIRICHLET, adds=lambda y, known: [1, 1]),
        statistics=statistics.CLASSES,
        categorical=True,
    ),
    dist.CategoricalLogits: Family(
        statistics=statistics.CLASSES, concave=Concave("logits"), categorical=True
    ),
    dist.MultinomialProbs: Family(
        pair=Pair("Dirichlet-Multinomial", "probs", DIRICHLET, adds=None),
        statistics=statistics.CLASSES,
        totals=Totals(samplers.binomial, known=("total_count",)),
    ),
    dist.MultinomialLogits: Family(
        statistics=statistics.CLASSES,
        concave=Concave("logits"),
        totals=Totals(samplers.binomial, known=("total_count",)),
    ),
    # Counts with no upper bound.
    dist.Poisson: Family(
        pair=Pair("Gamma-Poisson", "rate", GAMMA, adds=statistics.EVENTS.of_row),
        statistics=statistics.EVENTS,
        concave=Concave("rate", "exp"),
        totals=Totals(samplers.poisson),
    ),
    dist.GeometricProbs: Family(
        pair=Pair("Beta-Geometric", "probs", BETA, adds=statistics.FAILURES.of_row),
        statistics=statistics.FAILURES,
        totals=Totals(samplers.negative_binomial),
    ),
    dist.GeometricLogits: Family(
        statistics=statistics.FAILURES,
        concave=Concave("logits"),
        totals=Totals(samplers.negative_binomial),
    ),
    dist.GammaPoisson: Family(totals=Totals(samplers.negative_binomial, known=("concentration",))),
    dist.NegativeBinomial2: Family(
        totals=Totals(samplers.negative_binomial, known=("concentration",))
    ),
    dist.NegativeBinomialProbs: Family(
        totals=Totals(samplers.negative_binomial, known=("total_count",))
    ),
    dist.NegativeBinomialLogits: Family(
        concave=Concave("logits"), totals=Totals(samplers.negative_binomial, known=("total_count",))
    ),
    # Amounts and shares.
    dist.Exponential: Family(
        pair=Pair("Gamma-Exponential", "rate", GAMMA, adds=statistics.WAITS.of_row),
        statistics=statistics.WAITS,
        concave=Concave("rate", "exp"),
        totals=Totals(samplers.gamma),
        as_prior=lambda fn: dist.Gamma(1.0, fn.rate),
    ),
    dist.Gamma: Family(
        statistics=statistics.AMOUNTS,
        concave=Concave("rate", "exp"),
        totals=Totals(samplers.gamma, known=("concentration",)),
        counts=GAMMA,
        noise_power=-0.5,
        redrawn=True,
        matched=priors.matched_gamma,
        log_concave=True,
    ),
    dist.InverseGamma: Family(
        noise_power=0.5, redrawn=True, matched=lambda draws: priors.matched_gamma(1 / draws)
    ),
    dist.Beta: Family(
        statistics=statistics.SHARES,
        counts=BETA,
        redrawn=True,
        matched=priors.matched_beta,
        log_concave=True,
    ),
    dist.BetaProportion: Family(as_prior=_as_beta, as_likelihood=_as_beta),
    dist.Dirichlet: Family(counts=DIRICHLET, matched=priors.matched_dirichlet, log_concave=True),
    dist.HurdleLogNormal: Family(statistics=statistics.HURDLE),
    dist.Gompertz: Family(mean=tails.mean_of_gompertz),
    # Gaussians.
    dist.Normal: Family(
        concave=Concave("loc"),
        totals=Totals(samplers.normal, known=("scale",)),
        redrawn=True,
        residual=gaussians.of_normal,
        scale="scale",
        gram=True,
        log_concave=True,
        placement=placements.of_element,
    ),
    dist.LogNormal: Family(
        concave=Concave("loc"),
        redrawn=True,
        transforms=True,
        scale="scale",
        gram=True,
        placement=placements.of_element,
    ),
    dist.MultivariateNormal: Family(
        totals=Totals(samplers.normal, known=("scale_tril",)),
        residual=gaussians.of_vector,
        scale="scale_tril",
        correlated=True,
        log_concave=True,
        placement=placements.of_vector,
    ),
    dist.LowRankMultivariateNormal: Family(residual=gaussians.of_vector, correlated=True),
    dist.MatrixNormal: Family(residual=gaussians.of_matrix, correlated=True),
    dist.GaussianRandomWalk: Family(residual=gaussians.of_walk, correlated=True, log_concave=True),
    # Other priors.
    dist.Cauchy: Family(redrawn=True, placement=placements.of_element),
    dist.HalfCauchy: Family(redrawn=True),
    dist.HalfNormal: Family(redrawn=True, log_concave=True),
    dist.Laplace: Family(redrawn=True, log_concave=True, placement=placements.of_element),
    dist.Logistic: Family(redrawn=True, log_concave=True, placement=placements.of_element),
    dist.StudentT: Family(redrawn=True, placement=placements.of_element),
    dist.Uniform: Family(redrawn=True, log_concave=True),
    dist.MultivariateStudentT: Family(correlated=True),
    # Distributions that are made of others.
    dist.ExpandedDistribution: Family(wraps=True, transforms=True),
    dist.Independent: Family(wraps=True, transforms=True),
    dist.MaskedDistribution: Family(wraps=True),
    dist.TransformedDistribution: Family(transforms=True, mean=means.of_affine),
    dist.LeftTruncatedDistribution: _TRUNCATED,
    dist.RightTruncatedDistribution: _TRUNCATED,
    dist.TwoSidedTruncatedDistribution: _TRUNCATED,
    dist.LeftTruncatedGamma: Family(mean=tails.mean_of_truncated_gamma),
    dist.RightTruncatedGamma: Family(mean=tails.mean_of_truncated_gamma),
    dist.TwoSidedTruncatedGamma: Family(mean=tails.mean_of_truncated_gamma),
    dist.LowerTruncatedPowerLaw: Family(mean=tails.mean_of_power_law),
    dist.LeftCensoredDistribution: Family(mean=means.of_censored),
    dist.RightCensoredDistribution: Family(mean=means.of_censored),
    dist.IntervalCensoredDistribution: Family(mean=means.of_censored),
    dist.HurdleProbs: Family(mean=means.of_hurdle),
    dist.HurdleLogits: Family(mean=means.of_hurdle),
    dist.MixtureSameFamily: Family(mean=means.of_mixture, mixture=True),
    dist.MixtureGeneral: Family(mean=means.of_mixture, mixture=True),
}


PAIRS = frozenset(family.pair.name for family in FAMILIES.values() if family.pair)
"""The names of the conjugate pairs. Saved agents hold them, so they cannot change."""


def facts_of(family: type) -> Family:
    """Return the record of exactly this class, since a subclass may have another density."""
    if family in FAMILIES:
        return FAMILIES[family]
    parent = next((FAMILIES[base] for base in family.__mro__ if base in FAMILIES), Family())
    return Family(categorical=parent.categorical, correlated=parent.correlated)
