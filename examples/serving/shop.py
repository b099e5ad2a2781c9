"""Two experiments that a site in any language can call.

    ppl-bandits serve examples/serving/shop.py

The banner is sticky, and a visitor who has not clicked within ten minutes counts as a 0. The
discount's reward is whether a basket was bought. Set SHOP_STORE to a PostgreSQL URL to serve
them from several machines.
"""

import os

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.nn import sigmoid

import ppl_bandits as pb

STORE = os.environ.get("SHOP_STORE", "shop.db")
DISCOUNTS = np.array([0.0, 0.05, 0.1])


def sales(arm, context, num_arms, categories, reward=None):
    """Let a sale depend on the device and the discount, which costs part of the basket."""
    device = numpyro.sample("device", dist.Normal(-2, 1).expand([categories["device"]]))
    appeal = numpyro.sample("appeal", dist.Normal(0, 0.5).expand([num_arms]))
    log_odds = device[context["device"]] + appeal[arm]
    numpyro.sample("reward", dist.Bernoulli(logits=log_odds), obs=reward)
    numpyro.deterministic("value", sigmoid(log_odds) * context["basket"] * (1 - DISCOUNTS[arm]))


def agents() -> list[pb.Agent]:
    """Create the experiments or join them. Each worker calls this once."""
    banner = pb.Agent(
        pb.Thompson(pb.models.bernoulli, floor=0.02),
        ["red", "green", "blue"],
        store=STORE,
        name="banner",
        sticky=True,
        window="10min",
    )
    discount = pb.Agent(
        pb.Thompson(sales, floor=0.02),
        ["none", "5%", "10%"],
        categories={"device": ["phone", "tablet", "desktop"]},
        store=STORE,
        name="discount",
        window="1h",
    )
    discount.prepare({"device": "phone", "basket": 40.0})  # so that no visitor waits for a compiler
    return [banner, discount]
