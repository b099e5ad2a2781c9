"""Two-week experiments in worlds that their models do not describe, for tests and a benchmark."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

DAYS = 14
VISITORS = 512
BASKET = np.exp(3.5)  # the mean of a log-normal basket


def flat(day):
    return 0.05


def doubling(day):
    return 0.04 * 2 ** (day / (DAYS - 1))


def weekly(day):
    return 0.08 if day % 7 >= 5 else 0.04


def dropping(day):
    return 0.1 if day < 3 else 0.03


@dataclasses.dataclass(frozen=True)
class World:
    """The chance of a sale by day, and how an experiment meets it."""

    rate: Callable = flat
    gain: float = 0.0
    """What the arm 1 adds to that chance."""
    totals: bool = False
    seen: tuple = (1.0,)
    """How often each position of a slate is looked at."""
    waits: tuple | None = None
    """The longest that each arm's buyers take to pay, in days."""
    zeros_late: bool = False
    added_on: int | None = None
    other_effect: float = 0.0
    """What a second experiment on the same visitors adds, where it plays its arm 1."""
    mobile: float | None = None
    """The factor by which half of the visitors, who are known by their context, buy more."""
    options: tuple = ()
    discount: float = 1.0


EQUAL = {
    "asked daily": World(),
    "doubling, nightly totals": World(doubling, totals=True),
    "doubling, live": World(doubling),
    "slates": World(seen=(1.0, 1 / 3)),
    "one arm's buyers pay sooner": World(waits=(0.5, 4.0)),
    "delay at a rate of 0.85": World(lambda day: 0.85, waits=(4.0, 4.0)),
    "a second experiment": World(other_effect=0.25),
    "weekly cycle": World(weekly),
    "sudden drop": World(dropping),
    "arm added midway": World(doubling, added_on=7),
    "zeros a day late": World(zeros_late=True),
    "doubling, half-life": World(doubling, options=(("half_life", 3),)),
    "doubling, discount": World(doubling, discount=0.9997),
    "doubling, no propensities": World(doubling, options=(("propensities", False),)),
    "doubling, contexts": World(doubling, mobile=3.0),
}
UNEQUAL = {
    "doubling, live": World(doubling, gain=0.05),
    "doubling, nightly totals": World(doubling, gain=0.05, totals=True),
    "sudden drop": World(dropping, gain=0.05),
    "zeros a day late": World(gain=0.05, zeros_late=True),
    "doubling, contexts": World(doubling, gain=0.05, mobile=3.0),
}


def hurdle(arm, num_arms, reward=None):
    """Revenue whose value is no line of any reward's mean."""
    with numpyro.plate("arm", num_arms):
        rate = numpyro.sample("rate", dist.Beta(1, 1))
        size = numpyro.sample("size", dist.Normal(3, 1))
    numpyro.deterministic("value", rate[arm] * jnp.exp(size[arm] + 0.5))
    bought = numpyro.sample("bought", dist.Bernoulli(rate[arm]), obs=reward["bought"])
    with numpyro.handlers.mask(mask=bought == 1):
        numpyro.sample("spend", dist.LogNormal(size[arm], 1), obs=reward["spend"])


def clicks_by_device(arm, context, num_arms, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand([2, num_arms]))
    numpyro.sample("reward", dist.Bernoulli(rate[context, arm]), obs=reward)


def revenue_by_device(arm, context, num_arms, reward=None):
    mean = numpyro.sample("mean", dist.Normal(0, 30).expand([2, num_arms]))
    numpyro.sample("reward", dist.Normal(mean[context, arm], 20), obs=reward)


@functools.cache
def gaussian(noise):
    return functools.partial(pb.models.gaussian, noise=noise, prior_sd=30.0)


def model_for(world, rewards):
    """Revenue is modelled as Gaussian: with about its real noise, or "misjudged" at a tenth."""
    if world.mobile is not None:
        return clicks_by_device if rewards == "clicks" else revenue_by_device
    if rewards in ("clicks", "hurdle"):
        return pb.models.bernoulli if rewards == "clicks" else hurdle
    rate = np.mean([world.rate(day) for day in range(DAYS)])
    noise = round(float(BASKET * np.sqrt(rate * np.e - rate**2)))
    return gaussian(noise / 10 if rewards == "misjudged" else float(noise))


class Experiment:
    """One run. Its `day` serves a day's visitors and reports the rewards that have come."""

    def __init__(self, world, policy, rewards, seed):
        self.world = world
        self.rewards = rewards
        self.rng = np.random.default_rng(seed)
        options = dict(world.options)
        if world.waits:
            options |= {"window": 4, "delay": np.linspace(0, np.mean(world.waits), 200)}
        policy = policy(model_for(world, rewards), discount=world.discount)
        arms = [0] if world.added_on else range(len(world.seen) + 1)
        self.other = None
        if world.other_effect:  # both take the default seed
            seed = None
            self.other = pb.Agent(policy, arms)
        self.agent = pb.Agent(policy, arms, seed, **options)
        self.due = []

    def earned(self, chance):
        bought = self.rng.random(len(chance)) < chance
        return bought * (1.0 if self.rewards == "clicks" else self.rng.lognormal(3, 1, len(chance)))

    def reported(self, amount):
        return {"bought": amount > 0, "spend": amount} if self.rewards == "hurdle" else amount

    def day(self, day):
        world = self.world
        if day == world.added_on:
            self.agent.add_arm(1)
        if world.totals:
            self.nightly_totals(day)
        elif len(world.seen) > 1:
            self.slates(day)
        else:
            self.live(day)

    def nightly_totals(self, day):
        arm = self.rng.choice(2, VISITORS, p=self.agent.probabilities())
        amount = self.earned(self.world.rate(day) + self.world.gain * arm)
        self.agent.learn([0, 1], np.bincount(arm, amount, 2), trials=np.bincount(arm, minlength=2))

    def slates(self, day):
        seen = np.array(self.world.seen)
        for _ in range(VISITORS // 20):
            slate = self.agent.choose_slate(len(seen))
            self.agent.observe(slate.id, self.reported(self.earned(0.3 * seen)))

    def live(self, day):
        world = self.world
        device = None if world.mobile is None else self.rng.integers(2, size=VISITORS)
        made = self.agent.choose_many(device, count=VISITORS, time=day)
        ids = made["id"].to_numpy()
        arm = made["arm"].to_numpy()
        chance = (
            world.rate(day) * (1 if device is None else world.mobile**device) + world.gain * arm
        )
        if self.other:
            others = self.other.choose_many(count=VISITORS)
            chance = chance + world.other_effect * others["arm"].to_numpy()
        amount = self.earned(chance)
        if self.other:
            self.other.observe_many(others["id"], self.reported(amount))
        when = np.full(VISITORS, float(day))
        if world.zeros_late:
            when += amount == 0
        if world.waits:
            when += np.where(
                amount > 0, self.rng.random(VISITORS) * np.take(world.waits, arm), np.inf
            )
        self.due.append((ids, amount, when))
        ids, amount, when = map(np.concatenate, zip(*self.due, strict=True))
        today = (day <= when) & (when < day + 1)
        time = when[today] if world.waits else None
        self.agent.observe_many(ids[today], self.reported(amount[today]), time=time)
        if world.waits:
            self.agent.update(time=day + 1)


def play(world, policy, rewards, seed):
    """Return the day of a stop or None, the arm kept then, and whether the last lift covered."""
    run = Experiment(world, policy, rewards, seed)
    population = {} if world.mobile is None else {"context": np.array([0, 1])}
    stopped = kept = None
    for day in range(DAYS):
        run.day(day)
        if stopped is None and len(run.agent.arms) > 1 and run.agent.should_stop(**population):
            stopped = day
            kept = run.agent.summary(**population)["expected_loss"].idxmin()
    row = run.agent.summary(baseline=0, **population).loc[1]
    truth = world.gain * (1 if rewards == "clicks" else BASKET)
    for agent in filter(None, (run.agent, run.other)):
        agent.close()
    return stopped, kept, row.lift_low <= truth <= row.lift_high
