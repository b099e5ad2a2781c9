"""One contract for the rounds that NumPy plays and those that compiled code does."""

import copy
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import FALSE_ALARM
from scipy import optimize, special, stats

import ppl_bandits as pb
from ppl_bandits.agent.serving import drawn_ahead, requests
from ppl_bandits.agent.state.program import Program
from ppl_bandits.evidence.plays import ENTRY
from ppl_bandits.modeling.proofs.inputs import is_affine_in
from ppl_bandits.modeling.read import read_model
from ppl_bandits.rounds import Rows

ARMS = 3
FLOOR = 0.1
HELD = 0.15
DRAWS = 8  # so few that a draw which is used twice shows
LIMIT = stats.norm.isf(FALSE_ALARM / 40)  # standard errors, for about 20 tests of two sides
NOISE = np.array([1.0, 2.0, 0.5])


ALPHA = np.array([0.5, 1.0, 2.0])


@pytest.fixture(params=["numpy", "compiled"])
def path(request, monkeypatch):
    if request.param == "compiled":
        monkeypatch.setattr(Program, "independent_arms", None)
        monkeypatch.setattr(Program, "_host_update", None)
    monkeypatch.setattr("ppl_bandits.checking.monitor.ENOUGH", 10**9)  # spares its programs
    return request.param


def predictor(arm, context, num_arms):
    with numpyro.plate("arm", num_arms):
        w = numpyro.sample("w", dist.Normal(jnp.zeros(2), 1).to_event(1))
    return w[arm, 0] * (context["x"] - 1) + w[arm, 1] * context["count"] + 0.1 * arm


def linear(arm, context, num_arms, reward=None):
    mean = predictor(arm, context, num_arms)
    numpyro.sample("reward", dist.Normal(mean, jnp.asarray(NOISE)[arm]), obs=reward)


def logistic(arm, context, num_arms, reward=None):
    numpyro.sample("reward", dist.Bernoulli(logits=predictor(arm, context, num_arms)), obs=reward)


class Beta:
    """Each of these worlds has a policy, and that policy's posterior in closed form."""

    policy = pb.Thompson(functools.partial(pb.models.bernoulli, alpha=ALPHA), floor=FLOOR)
    bad_reward = 0.5

    def __init__(self):
        self.first = ALPHA.copy()
        self.second = np.ones(ARMS)

    def context(self, rng):
        return None

    def reward(self, rng):
        return int(rng.random() < 0.5)

    def learn(self, arm, context, reward):
        self.first[arm] += reward
        self.second[arm] += 1 - reward

    def below(self, arm, x, context):
        return special.betainc(self.first[arm], self.second[arm], x)

    def quantile(self, arm, level, context):
        return special.betaincinv(self.first[arm], self.second[arm], level)

    def matches(self, state):
        return np.array_equal(state, [self.first - ALPHA, self.second - 1])


class Gamma(Beta):
    policy = pb.Thompson(functools.partial(pb.models.poisson, prior_shape=ALPHA), floor=FLOOR)
    bad_reward = -1

    def reward(self, rng):
        return int(rng.poisson(2))

    def learn(self, arm, context, reward):
        self.first[arm] += reward
        self.second[arm] += 1

    def below(self, arm, x, context):
        return special.gammainc(self.first[arm], self.second[arm] * x)

    def quantile(self, arm, level, context):
        return special.gammaincinv(self.first[arm], level) / self.second[arm]


class Linear:
    policy = pb.Thompson(linear, floor=FLOOR)

    def __init__(self):
        self.mean = np.zeros((ARMS, 2))
        self.precision = np.tile(np.eye(2), (ARMS, 1, 1))

    def context(self, rng):
        return {"x": float(rng.normal()), "count": int(rng.integers(3))}

    def reward(self, rng):
        return float(rng.normal())

    def moments(self, arm, context):
        x = np.array([context["x"] - 1, context["count"]])
        return x, x @ self.mean[arm] + 0.1 * arm, x @ np.linalg.solve(self.precision[arm], x)

    def learn(self, arm, context, reward):
        x, mean, _ = self.moments(arm, context)
        self.precision[arm] += np.outer(x, x) / NOISE[arm] ** 2
        self.mean[arm] += (
            np.linalg.solve(self.precision[arm], x) * (reward - mean) / NOISE[arm] ** 2
        )

    def below(self, arm, x, context):
        _, mean, variance = self.moments(arm, context)
        return special.ndtr((x - mean) / variance**0.5)

    def quantile(self, arm, level, context):
        _, mean, variance = self.moments(arm, context)
        return mean + variance**0.5 * special.ndtri(level)

    def matches(self, state):
        mean, root = np.asarray(state.gaussian.mean), np.asarray(state.gaussian.root)
        whitened = root.mT @ self.precision @ root
        # Laplace seeks a mode to a thousandth of a standard deviation at each of its steps.
        return np.allclose(mean, self.mean, 0, 1e-3) and np.allclose(whitened, np.eye(2), 0, 1e-3)


class Logistic(Linear):
    policy = pb.Thompson(logistic, pb.Laplace(online=True), floor=FLOOR)
    bad_reward = 2
    reward = Beta.reward

    def learn(self, arm, context, reward):
        x, mean, variance = self.moments(arm, context)
        pull = optimize.brentq(lambda u: u + special.expit(mean + variance * u) - reward, -1, 1)
        chance = special.expit(mean + variance * pull)
        self.mean[arm] += pull * np.linalg.solve(self.precision[arm], x)
        self.precision[arm] += chance * (1 - chance) * np.outer(x, x)


def true_chances(world, eligible, context):
    """Integrate the chance that each arm is best, and allow for the floor and the holdout."""
    levels = (np.arange(64) + 0.5) / 64
    best = np.zeros(ARMS)
    for arm in eligible:
        values = world.quantile(arm, levels, context)
        others = [world.below(other, values, context) for other in eligible if other != arm]
        best[arm] = np.prod(others, 0).mean()
    chances = (1 - FLOOR) * best / best.sum() + FLOOR * np.isin(range(ARMS), eligible) / len(
        eligible
    )
    held = HELD * (0 in eligible)
    return (1 - held) * chances + held * (np.arange(ARMS) == 0)


def is_fair(played, chances, weights=1.0):
    """Each arm came as often as its chances said, in sums whose weights were known beforehand."""
    gap = (weights * (played - chances)).sum(0)
    return (np.abs(gap) <= LIMIT * np.sqrt((weights**2 * chances * (1 - chances)).sum(0))).all()


def agent_for(world, propensities, seed=0):
    return pb.Agent(world.policy, range(ARMS), seed, propensities, holdout={0: HELD})


def logged_chances(agent):
    each = map(json.loads, agent.log().to_frame(chances=True)["chances"])
    return np.array([[chances.get(str(arm), 0.0) for arm in range(ARMS)] for chances in each])


@pytest.mark.verify(
    but=[
        *("numpy-Beta-8", "numpy-Gamma-False", "numpy-Linear-False", "numpy-Logistic-8"),
        *("compiled-Beta-8", "compiled-Linear-False"),
    ]
)
@pytest.mark.parametrize("propensities", [False, DRAWS])
@pytest.mark.parametrize("kind", [Beta, Gamma, Linear, Logistic])
def test_decisions_follow_the_posterior_of_all_rewards_so_far(path, kind, propensities):
    rng = np.random.default_rng(0)
    played, truth, at_first, propensity, logged = [], [], [], [], []
    for seed in range(8):  # short lives, since a young posterior moves most with each reward
        world = kind()
        agent = agent_for(kind, propensities, seed)
        for turn in range(100):
            context = world.context(rng)
            eligible = [None, None, [2, 0], None, [1, 2]][turn % 5]
            truth.append(true_chances(world, eligible or range(ARMS), context))
            at_first.append(true_chances(kind(), eligible or range(ARMS), context))
            decision = agent.choose(context, eligible=eligible)
            reward = world.reward(rng)
            agent.observe(decision.id, reward)
            world.learn(decision.arm, context, reward)
            played.append(np.arange(ARMS) == decision.arm)
            propensity.append(decision.propensity)
        snapshot = agent._worker.store.snapshot
        assert world.matches(snapshot.posterior)
        logged += list(logged_chances(agent)) if propensities else []
    in_numpy = snapshot.bound.independent_arms and type(snapshot.leaves[0]) is np.ndarray
    assert bool(in_numpy) == (path == "numpy")

    played, truth, logged = map(np.array, (played, truth, logged))
    assert is_fair(played, truth)
    assert is_fair(played, truth, weights=truth - at_first)  # which old draws would fail
    assert is_fair(played[1:], truth[1:], weights=(played - truth)[:-1])  # and ones used twice
    assert not is_fair(played, np.array(at_first), weights=truth - at_first)
    if propensities:
        assert logged.sum(1) == pytest.approx(1, abs=1e-5)
        assert logged[played] == pytest.approx(propensity, abs=1e-5)
        # A tally that did not hold the draw that was played would not foretell it.
        assert is_fair(played, logged, weights=logged - truth)
        assert not is_fair(played, truth, weights=logged - truth)


@pytest.mark.verify(but=["numpy"])
def test_a_batch_has_a_draw_for_each_request(path):
    world = Linear()
    agent = agent_for(world, False)
    rng = np.random.default_rng(0)
    for _ in range(10):
        context, reward = world.context(rng), world.reward(rng)
        decision = agent.choose(context)
        agent.observe(decision.id, reward)
        world.learn(decision.arm, context, reward)
    contexts = [world.context(rng) for _ in range(4)]
    made = agent.choose_many(contexts * 500, eligible=[2, 0])
    played = made["arm"].to_numpy()[:, None] == range(ARMS)
    truth = np.array([true_chances(world, [2, 0], context) for context in contexts])
    for own, chances in zip(played.reshape(500, 4, ARMS).swapaxes(0, 1), truth, strict=True):
        assert is_fair(own, np.broadcast_to(chances, own.shape))
    held = sum(record.held_out for record in agent._worker.store.find(made["id"].tolist()))
    assert stats.binomtest(held, len(made), HELD).pvalue > FALSE_ALARM


def test_a_propensity_is_the_share_of_fresh_draws_that_hold_the_one_played():
    played = drawn_ahead._columns_played(np.random.default_rng(0), DRAWS)
    tallied = drawn_ahead._columns_tallied(played, DRAWS)
    assert len(set(played)) == drawn_ahead.RUN
    assert (tallied.sum(1) == DRAWS).all()
    for turn, column in enumerate(played):
        assert tallied[turn, column]
        assert not tallied[turn + 1 :, column].any()


def test_among_many_arms_a_tally_is_a_few_decisions_that_hold_the_one_played():
    agent = pb.Agent(pb.Thompson(pb.models.bernoulli, floor=0.5), range(80), 0)
    agent.learn(range(80), [0] * 79 + [900], trials=[1000] * 80)
    made = [agent.choose() for _ in range(50)]
    records = agent._worker.store.find([decision.id for decision in made])
    tallies = np.array([np.frombuffer(record.tally, ENTRY)["arm"] for record in records])
    for decision, tally in zip(made, tallies, strict=True):
        assert decision.propensity == pytest.approx(0.5 * (decision.arm == 79) + 0.5 / 80)
        assert decision.arm in tally
    assert stats.binomtest((tallies == 79).sum(), tallies.size, 0.5 + 0.5 / 80).pvalue > FALSE_ALARM


@pytest.mark.parametrize("propensities", [False, DRAWS])
def test_ties_are_broken_evenly(propensities):
    flat = functools.partial(pb.models.bernoulli, alpha=0.001, beta=0.001)
    for model, context in ((flat, None), (pb.models.linear_per_arm, np.zeros(2))):
        agent = pb.Agent(pb.Thompson(model), range(ARMS), 0, propensities)
        played = np.array([agent.choose(context).arm == np.arange(ARMS) for _ in range(900)])
        assert agent._worker.store.snapshot.bound.independent_arms
        assert is_fair(played, np.full(played.shape, 1 / ARMS))


@pytest.mark.parametrize("propensities", [False, DRAWS])
@pytest.mark.parametrize("kind", [Beta, Linear])
def test_a_copy_needs_none_of_the_draws_that_were_made_ahead(kind, propensities):
    def arms_played(agent, rounds):
        rng = np.random.default_rng(rounds)
        world = kind()
        for _ in range(rounds):
            decision = agent.choose(world.context(rng))
            agent.observe(decision.id, world.reward(rng))
            yield decision[1:]

    agent = agent_for(kind, propensities)
    list(arms_played(agent, 40))
    before = agent._worker.store.snapshot
    numbers = copy.deepcopy(before.leaves)
    twin = copy.deepcopy(agent)
    assert list(arms_played(agent, 50)) == list(arms_played(twin, 50))
    assert all(map(np.array_equal, before.leaves, numbers))


@pytest.mark.parametrize("kind", [Beta, Gamma, Logistic])
def test_a_bad_reward_is_refused_however_many_good_ones_came(kind):
    world = kind()
    agent = agent_for(world, False)
    rng = np.random.default_rng(0)
    for _ in range(20):
        agent.observe(agent.choose(world.context(rng)).id, world.reward(rng))
    decision = agent.choose(world.context(rng))
    before = agent._worker.store.snapshot
    for _ in range(2):
        with pytest.raises(ValueError, match="outside the support of the site 'reward'"):
            agent.observe(decision.id, world.bad_reward)
    assert agent._worker.store.snapshot is before
    agent.observe(decision.id, 1)


@pytest.mark.parametrize("propensities", [False, DRAWS])
def test_rates_that_round_to_one_tie_as_they_do_in_compiled_code(propensities):
    """One arm has the largest weight, but at this count every rate is 1."""
    agent = agent_for(Logistic, propensities)
    for arm in agent.arms:
        for _ in range(30):
            agent.observe(agent.choose({"x": 1.0, "count": 1}, eligible=[arm]).id, 1)
    far = {"x": 1.0, "count": 10_000}
    for _ in range(200):  # so that one arm's weight is clearly the largest
        agent.observe(agent.choose({"x": 1.0, "count": 1}, eligible=agent.arms[:1]).id, 1)
    chosen = [agent.choose(far).arm for _ in range(600)]
    counts = [chosen.count(arm) for arm in agent.arms]
    expected = (1 - HELD) / ARMS + HELD * (np.arange(ARMS) == 0)
    assert stats.chisquare(counts, 600 * expected).pvalue > FALSE_ALARM


def test_a_row_that_overflows_is_left_to_compiled_code_which_reports_it():
    agent = agent_for(Linear, False)
    with pytest.warns(pb.InferenceWarning, match="made at random"):
        decision = agent.choose({"x": 1e200, "count": 1})
    with pytest.warns(pb.InferenceWarning, match="not finite"):
        agent.observe(decision.id, 1.0)


@pytest.mark.parametrize(
    ("term", "is_affine"),
    [
        (lambda x, count: (x - 3) / 2 + count, True),
        (lambda x, count: x * count, False),
        (lambda x, count: jnp.where(x > 1e6, 0.0, x), False),
        (lambda x, count: jax.lax.div(count, jnp.full_like(count, 2)), False),
        (lambda x, count: x.astype(jnp.float32), False),
        (lambda x, count: jnp.arange(5.0)[count], False),
    ],
)
def test_only_a_proved_line_in_the_context_is_read_off_its_corners(float64, term, is_affine):
    def model(context, reward=None):
        w = numpyro.sample("w", dist.Normal(0, 1))
        numpyro.sample("reward", dist.Normal(w * term(**context), 1), obs=reward)

    rows = Rows(np.zeros(1, int), {"x": np.ones(1), "count": np.ones(1, int)})
    read = read_model(model, rows, np.ones(1), None, "the test")
    assert is_affine_in(read, read.outputs.value, read.inputs.row.context) == is_affine


def test_a_rate_that_is_not_its_arms_value_is_left_to_compiled_code():
    def priced(arm, num_arms, reward=None):
        with numpyro.plate("arm", num_arms):
            rate = numpyro.sample("rate", dist.Beta(1, 1))
        numpyro.deterministic("value", rate[arm] * (arm - 0.5))
        numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)

    agent = pb.Agent(pb.Thompson(priced), range(2), 0, False)
    assert {agent.choose().arm for _ in range(30)} == {1}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"x": 2, "count": True, "flag": np.False_},
        {"x": np.float64(-0.0), "count": np.int64(-7), "text": "b", "vector": [0.5, 1.5]},
        {"x": 2**60 + 1},
        {"x": float("inf")},
        {"x": "1.5"},
        {"count": 2.0, "flag": 1},
        {"text": "new"},
        {"vector": np.array([1, 2])},
        {"vector": np.ones(3)},
        {"vector": np.array([np.inf, 0.0])},
        {"other": 1},
    ],
    ids=str,
)
def test_a_plain_context_is_read_as_any_other(monkeypatch, changes):
    usual = {"x": 0.5, "count": 3, "flag": True, "text": "a", "vector": np.ones(2)}
    agent = pb.Agent(pb.Uniform(), range(ARMS), propensities=False)
    for text in "ab":
        agent.choose(usual | {"text": text})

    def read():
        try:
            request = requests.read_request(agent._worker.store, usual | changes, None, None)
        except ValueError as error:
            return str(error)
        return request.context.tolist(), request.levels

    quickly = read()
    monkeypatch.setattr(requests, "packed_context", lambda *_: None)
    assert quickly == read()
