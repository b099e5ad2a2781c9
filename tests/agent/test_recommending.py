"""A factorisation, served live and simulated."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from alternating import ITEMS, USERS, plain
from checks import final, paired_z

import ppl_bandits as pb
from ppl_bandits.agent.state.compiled.related import _best
from ppl_bandits.numerics import random

ARMS = 20
PEOPLE = 12
MODEL = functools.partial(pb.models.factorised, rank=2)
TASTES = np.random.default_rng(0).normal(size=(PEOPLE + ARMS, 2))
RATINGS = 3 + TASTES[:PEOPLE] @ TASTES[PEOPLE:].T
KEEN = int(np.argmax(RATINGS[:-1].std(1)))
"""The user whose ratings differ most between arms."""
NEWCOMER = {"user": PEOPLE - 1}
LEVELS = {"user": range(PEOPLE)}


def history(count=600):
    """Return ratings by all but the last user, of all but the last arm."""
    rng = np.random.default_rng(1)
    user = rng.integers(PEOPLE - 1, size=count)
    arm = rng.integers(ARMS - 1, size=count)
    return {"arm": arm, "reward": rng.normal(RATINGS[user, arm], 0.3), "context": {"user": user}}


def taught(policy=None, **options):
    agent = pb.Agent(policy or pb.Thompson(MODEL), range(ARMS), categories=LEVELS, **options)
    agent.learn(**history())
    return agent


def draws(agent, user, count=2000):
    context = {"user": [user] * ARMS}
    return agent.posterior.predict(count, seed=0, arm=range(ARMS), context=context)["value"]


def test_an_agent_explores_what_is_new_and_learns_from_each_row(tmp_path):
    agent = taught()
    known = draws(agent, KEEN)
    assert np.abs(known.mean(0) - RATINGS[KEEN])[:-1].max() < 0.5
    assert known[:, -1].std() > 3 * known[:, :-1].std(0).max()
    before = draws(agent, PEOPLE - 1)
    assert len(np.unique(before[:, 0])) == len(before)

    wins = np.bincount(before.argmax(1), minlength=ARMS) / len(before)
    assert np.abs(agent.probabilities(NEWCOMER).to_numpy() - wins).max() < 0.06

    # Six rows bring no refit, so only the blocks that they touch can have learnt.
    rated = np.argsort(-np.abs(TASTES[PEOPLE:-1]).sum(1))[:6]
    for arm in rated:
        agent.learn([arm], [RATINGS[-1, arm]], context={"user": [PEOPLE - 1]})
    after = draws(agent, PEOPLE - 1)
    assert (np.abs(after.mean(0) - RATINGS[-1]) < 3 * after.std(0)).all()
    assert after[:, :-1].std(0).max() < 0.4 < before[:, rated].std(0).min()

    agent.save(tmp_path / "agent.zip")
    loaded = pb.Agent.load(tmp_path / "agent.zip", pb.Thompson(MODEL))
    np.testing.assert_array_equal(draws(loaded, PEOPLE - 1), after)


@pytest.mark.usefixtures("float64")
def test_tied_candidates_take_turns_within_one_tally():
    values = np.broadcast_to([1.0, 3.0, -2.0, 3.0, 9.0], (4, 250, 5))
    eligible = np.arange(5) < 4
    best = jax.jit(_best, static_argnums=3)(random.key_from_seed(0), values, eligible, 3)
    assert (np.sort(best[..., :2]) == [1, 3]).all()
    assert (best[..., 2] == 0).all()
    assert abs(np.mean(best[..., 0] == 1) - 0.5) < 4 * 0.5 / 1000**0.5


@pytest.mark.verify
@pytest.mark.slow
def test_a_propensity_is_the_share_of_decisions_and_a_slate_is_in_order():
    agent = taught()
    offered = [*range(1, ARMS)]
    decisions = [agent.choose(NEWCOMER, eligible=offered) for _ in range(1500)]
    arms = np.array([decision.arm for decision in decisions])
    stated = np.array([decision.propensity for decision in decisions])
    assert 0 not in arms
    for arm in np.flatnonzero(np.bincount(arms) > 100):
        share = np.mean(arms == arm)
        assert abs(stated[arms == arm].mean() - share) < 4 * np.sqrt(share / len(arms))
    slate = agent.choose_slate(3, {"user": KEEN})
    assert len(set(slate.arms)) == 3
    assert RATINGS[KEEN, list(slate.arms)].mean() > np.median(RATINGS[KEEN])


@pytest.mark.verify
@pytest.mark.slow
def test_inverse_propensities_do_not_overweight_arms_without_ratings():
    agent = pb.Agent(pb.Thompson(MODEL), range(200), seed=0, categories=LEVELS)
    agent.learn(**history())
    weights = np.array([1 / agent.choose({"user": KEEN}).propensity for _ in range(2000)])
    # Each arm that could be played adds 1 to their mean.
    assert weights.mean() < 200 + 4 * weights.std() / len(weights) ** 0.5


@pytest.mark.verify
@pytest.mark.slow
def test_new_arms_start_from_the_population_and_seldom_compile(compilations):
    agent = taught()
    before = draws(agent, KEEN)
    agent.add_arm(ARMS)
    compilations.clear()
    agent.add_arm(ARMS + 1)
    assert len(compilations) == 0
    found = agent.posterior.predict(
        2000, arm=range(ARMS + 2), context={"user": [KEEN] * (ARMS + 2)}
    )
    after = found["value"]
    assert (np.abs(after[:, :ARMS].mean(0) - before.mean(0)) < before.std(0)).all()
    assert after[:, -1].std() == pytest.approx(before[:, -1].std(), rel=0.25)
    assert agent.health.ok


@pytest.mark.verify
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl_bandits.ModelWarning")
def test_old_ratings_fade():
    agent = pb.Agent(pb.Thompson(MODEL), range(ARMS), categories=LEVELS, half_life=1)
    rows = history()
    agent.learn(**rows, time=np.zeros(600))
    agent.learn(**rows | {"reward": 6 - rows["reward"]}, time=np.full(600, 30.0))
    assert np.abs(draws(agent, KEEN).mean(0) - (6 - RATINGS[KEEN]))[:-1].max() < 0.5


@pytest.mark.verify
@pytest.mark.slow
def test_a_weight_counts_as_so_many_rows():
    rows = history()
    weighed, repeated = (pb.Agent(pb.Thompson(MODEL), range(ARMS), categories=LEVELS) for _ in "ab")
    weighed.learn(**rows, weight=4)
    repeated.learn(**jax.tree.map(lambda x: np.tile(x, 4), rows))
    ours, theirs = (draws(agent, KEEN)[:, :-1] for agent in (weighed, repeated))
    assert (np.abs(ours.mean(0) - theirs.mean(0)) < 0.6 * theirs.std(0)).all()
    assert np.mean(ours.std(0) / theirs.std(0)) == pytest.approx(1, abs=0.2)


@pytest.mark.verify
@pytest.mark.slow
def test_workers_share_it_through_a_store_and_count_open_decisions(tmp_path):
    options = {
        "store": f"sqlite:///{tmp_path}/a.db",
        "window": 10,
        "delay": [1, 2],
        "default_reward": 3,
    }
    first = taught(**options)
    second = pb.Agent(pb.Thompson(MODEL), range(ARMS), categories=LEVELS, **options)
    for step in range(30):
        decision = first.choose(NEWCOMER, time=step)
        second.observe(decision.id, RATINGS[-1, decision.arm], time=step + 0.5)
    first.update()
    best = draws(first, PEOPLE - 1).mean(0).argmax()
    assert RATINGS[-1, best] > RATINGS[-1].max() - 0.3


class Tastes(pb.Environment):
    """The world of `plain`, in which the first arm may be replaced halfway."""

    num_arms: int = ITEMS
    replaced_at: int = eqx.field(static=True, default=-1)

    def init(self, key):
        return jax.random.normal(key, (USERS + ITEMS, 2)), jnp.array(0)

    def offer(self, world, step, key):
        context = {"user": jax.random.randint(key, (), 0, USERS)}
        return (world[0], world[1] + 1), pb.extend.Candidates(jnp.arange(ITEMS), context)

    def value(self, world, rows):
        return (world[0][rows.context["user"]] * world[0][USERS + rows.arm]).sum(-1)

    def reward(self, world, rows, key):
        return self.value(world, rows) + 0.6 * jax.random.normal(key, rows.arm.shape)


class Turning(Tastes):
    def renew(self, world, key):
        arms = jnp.full(ITEMS, world[1] == self.replaced_at)
        return (world[0].at[USERS:].multiply(jnp.where(arms, -1, 1)[:, None]), world[1]), arms


@pytest.mark.verify
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*NUTS:ppl_bandits.InferenceWarning")
def test_the_regret_is_no_worse_than_under_nuts():
    policies = {"gibbs": pb.Thompson(plain), "nuts": pb.Thompson(plain, pb.NUTS())}
    result = pb.simulate(Tastes(), policies, horizon=200, runs=48)
    print(result.summary())
    assert paired_z(result, "gibbs", "nuts") < 2.5
    assert result.problems["gibbs"] == []


@pytest.mark.verify
@pytest.mark.slow
def test_replaced_arms_are_learnt_anew():
    result = pb.simulate(Turning(replaced_at=200), pb.Thompson(plain), horizon=400, runs=16)
    regret = result.regret.mean("run").values[0]
    steps = result.regret["step"].values
    first = regret[np.searchsorted(steps, 200)]
    assert regret[-1] - first < 2 * first


@pytest.mark.verify
@pytest.mark.slow
@pytest.mark.parametrize(
    "policy",
    [
        pb.Thompson(plain, scale=0.5, optimistic=True),
        pb.Thompson(plain, discount=0.99),
        pb.EpsilonGreedy(plain),
        pb.BayesUCB(plain),
        pb.IDS(plain),
        pb.TopTwo(plain),
    ],
    ids=["optimistic", "discount", "greedy", "ucb", "ids", "top_two"],
)
def test_any_policy_with_a_model_learns(policy):
    policies = {"ours": policy, "uniform": pb.Uniform()}
    result = pb.simulate(Tastes(), policies, horizon=200, runs=8)
    assert final(result, "ours").mean() < 0.6 * final(result, "uniform").mean()
