"""A synthetic world of display advertising."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.envs.bernoulli import Clicks
from ppl_bandits.inputs.hashing import hash_features
from ppl_bandits.numerics import random
from ppl_bandits.rounds import Candidates, Offer, Rows
from ppl_bandits.system.arguments import check_integer, check_number
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Key, Numbers

_COLUMNS = ("segment", "publisher", "advertiser", "campaign", "ad")
_TERMS = (
    (),
    *_COLUMNS,
    ("segment", "advertiser"),
    ("publisher", "advertiser"),
    ("segment", "campaign"),
)
_MAX_PAIRS = 2**20


class World(NamedTuple):
    """The click rate and eligibility of each ad in each type of context, and the current type."""

    rates: Array
    eligible: Array
    context: Array


class Advertising(Clicks[World]):
    """Ads in campaigns of advertisers, shown to user segments on publishers' pages.

    An arm is an ad. Its `features` are nine hashed indices: a bias; the segment, publisher,
    advertiser, campaign and ad; and segment by advertiser, publisher by advertiser and segment
    by campaign. Each run draws a true weight for each of them, before hashing. For hourly
    batches, set `update_every` to an hour's impressions.

    Parameters
    ----------
    advertisers, campaigns, ads
        The advertisers, the campaigns of each, and the ads of each campaign.
    segments, publishers
        Each impression draws one of each. With the ads, they may make up to 2^20 combinations.
    targeting
        The chance that a campaign is eligible for a segment on a publisher. At least one
        campaign is always eligible.
    base_logit, weight_sd
        A click's log odds are `base_logit` plus nine weights from N(0, `weight_sd`^2).
    num_weights
        The size of the hashed space.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> pb.envs.Advertising(advertisers=2, campaigns=2, ads=3, segments=2, publishers=1).num_arms
    12
    """

    num_arms: int
    features: Numbers
    identities: Numbers
    campaign: Numbers
    targeting: float
    base_logit: float
    weight_sd: float

    def __init__(
        self,
        advertisers: int = 10,
        campaigns: int = 2,
        ads: int = 3,
        *,
        segments: int = 4,
        publishers: int = 4,
        targeting: float = 0.4,
        base_logit: float = -2.5,
        weight_sd: float = 0.2,
        num_weights: int = 2**24,
    ) -> None:
        counts = (segments, publishers, advertisers, campaigns, ads)
        sizes = [check_integer(f"{name}s", n) for name, n in zip(_COLUMNS, counts, strict=True)]
        check_integer("The product of the five counts", math.prod(sizes), 1, _MAX_PAIRS)
        self.targeting = check_number("targeting", targeting, 0, 1, above=True)
        self.base_logit = check_number("base_logit", base_logit, -30, 30)
        self.weight_sd = check_number("weight_sd", weight_sd)
        _, _, advertisers, campaigns, ads = sizes
        self.num_arms = advertisers * campaigns * ads
        table = pd.DataFrame(np.indices(sizes).reshape(len(sizes), -1).T, columns=list(_COLUMNS))
        # Number the campaigns and the ads across all advertisers.
        table["campaign"] += table["advertiser"] * campaigns
        table["ad"] += table["campaign"] * ads
        shape = (-1, self.num_arms, len(_TERMS))
        self.features = hash_features(table, _TERMS, num_weights).reshape(shape)
        self.identities = hash_features(table, _TERMS, 2**47).reshape(shape)
        self.campaign = table["campaign"].to_numpy()[: self.num_arms]

    def init(self, key: Key) -> World:
        """Draw the weights and the targeting."""
        key_weights, key_targeting = random.split(key)
        weights = random.normal_at(key_weights, self.identities)
        logits = self.base_logit + self.weight_sd * weights.sum(-1)
        lots = random.uniform(key_targeting, logits.shape)[:, self.campaign]
        eligible = (lots < self.targeting) | (lots == lots.min(-1, keepdims=True))
        return World(rates=jax.nn.sigmoid(logits), eligible=eligible, context=jnp.zeros((), int))

    def offer(self, world: World, step: Array, key: Key) -> tuple[World, Offer]:
        """Draw an impression, and offer the ads that target it."""
        context = random.integer(key, len(self.features))
        offer = Candidates(
            jnp.arange(self.num_arms),
            features=self.features[context],
            eligible=world.eligible[context],
        )
        return world._replace(context=context), offer

    def value(self, world: World, rows: Rows) -> Array:
        """Return each ad's click rate on the current impression."""
        return world.rates[world.context][rows.arm]
