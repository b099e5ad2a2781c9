"""What the table says of a distribution is true of NumPyro's."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from ppl_bandits.families.record import Family
from ppl_bandits.families.samplers import from_moments
from ppl_bandits.families.table import FAMILIES, facts_of


@pytest.mark.parametrize(
    ("family", "reference"),
    [
        (dist.Normal, stats.norm(-2, 3)),
        (dist.BinomialLogits, stats.binom(40, 0.2)),
        (dist.Poisson, stats.poisson(7)),
        (dist.NegativeBinomial2, stats.nbinom(2.5, 0.3)),
        (dist.Gamma, stats.gamma(0.7, scale=2)),
    ],
)
def test_two_moments_give_the_family(family, reference):
    sampler = facts_of(family).totals.sampler
    drawn = from_moments(sampler, np.array([reference.stats()]), 40_000, np.random.default_rng(0))
    points = reference.ppf([0.02, 0.2, 0.5, 0.8, 0.98])
    shares = (drawn <= points[:, None]).mean(1)
    np.testing.assert_allclose(shares, reference.cdf(points), atol=4 * 0.5 / 200)


def test_a_record_names_only_arguments_that_its_family_has():
    for family, facts in FAMILIES.items():
        named = [part.argument for part in (facts.pair, facts.concave) if part]
        named += facts.totals.known if facts.totals else ()
        named += facts.counts.arguments if facts.counts else ()
        named += [facts.scale] if facts.scale else ()
        assert all(name in family.arg_constraints for name in named), family
        if facts.pair:
            assert facts_of(facts.pair.prior.family).counts is facts.pair.prior


def test_a_subclass_inherits_no_shortcut():
    class Tilted(dist.MultivariateNormal):
        pass

    assert facts_of(Tilted) == Family(correlated=True)
    assert facts_of(dist.OrderedLogistic) == Family(categorical=True)
