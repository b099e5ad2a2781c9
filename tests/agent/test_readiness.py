"""What a server needs of an agent: code in advance, its context among attributes, its visitors."""

import datetime as dt
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats
from stores import ARMS, COINS, by_city, counts, play

import ppl_bandits as pb


def test_a_prepared_agent_compiles_nothing_for_small_batches(compilations):
    agent = pb.Agent(COINS, ARMS)
    assert agent.prepare()
    assert agent.status.decisions == 0
    compilations.clear()
    rng = np.random.default_rng(0)
    for count in (1, 2, 5, 17, 63, 65, 128):
        pools = [ARMS[: rng.integers(1, 4)] for _ in range(count)]
        for eligible in (None, pools):
            made = agent.choose_many(count=count, eligible=eligible)
            agent.observe_many(made["id"], [0] * count)
        assert all(arm in pool for arm, pool in zip(made["arm"], pools, strict=True))
    agent.pause("b")
    assert set(agent.choose_many(count=9)["arm"]) == {"b"}
    assert len(compilations) == 0


@pytest.mark.verify
@pytest.mark.parametrize("budget", [False, True])
def test_nor_for_slates_pauses_and_budgets_after_a_change_of_learning(compilations, budget):
    def model(arm, num_arms, reward=None):
        rate = numpyro.sample("rate", dist.Beta(2, 3).expand([num_arms]))
        numpyro.deterministic("cost", 1.0 * arm)
        numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)

    agent = pb.Agent(pb.Budgeted(model, per_decision=2.0) if budget else pb.Thompson(model), ARMS)
    agent.prepare(size=2)
    agent.prepare(learning="off")
    compilations.clear()
    for _ in range(2):
        for count, size in itertools.product((1, 5, 100), (None, 2)):
            for eligible in (None, [ARMS[n % 2 :] for n in range(count)]):
                made = agent.choose_many(count=count, eligible=eligible, size=size)
                agent.observe_many(made["id"], [0] * len(made))
        agent.pause("b")
    assert len(compilations) == 0


def test_a_wrong_example_leaves_the_way_of_learning():
    agent = pb.Agent(COINS, ARMS)
    with pytest.raises(ValueError, match="context must be nothing"):
        agent.prepare({"city": "Lima"}, learning="background")
    assert agent.options["learning"] == "inline"


def test_windows_close_while_the_thread_is_learning():
    with pb.Agent(COINS, ARMS, window=10, learning="background") as agent:
        agent.choose(time=0)
        with ThreadPoolExecutor(1) as other, agent._worker.learning:
            other.submit(agent.update, 11, wait=False).result(60)
        assert agent.status.pending == 0


@pytest.mark.parametrize("count", [3, 70])
def test_its_batches_are_independent_draws_with_the_exact_chances(count):
    agent = pb.Agent(COINS, ARMS)
    agent.prepare()
    play(agent, "a", [1, 1])
    play(agent, "b", [1])
    a, b = stats.beta(3, 1), stats.beta(2, 1)
    chance = 0.15 + 0.7 * integrate.quad(lambda x: a.pdf(x) * b.cdf(x), 0, 1)[0]
    batches = [agent.choose_many(count=count, eligible=["a", "b"]) for _ in range(300)]
    wins = np.array([(batch["arm"] == "a").sum() for batch in batches])
    variance = count * chance * (1 - chance)
    # Decisions that share a tally of 1,000 draws share its error too.
    assert abs(wins.mean() - count * chance) < 4 * np.sqrt(variance * 1.1 / len(wins))
    assert 0.65 < wins.var() / variance < 1.4  # 4 sd; one draw for all would give `count`
    stated = np.concatenate([x["propensity"][x["arm"] == "a"] for x in batches])
    assert stated.mean() == pytest.approx(chance, abs=0.02)


def test_learning_moves_to_the_background_with_all_that_was_learnt(store):
    with pb.Agent(COINS, ARMS, store=store, sticky=True) as agent:
        play(agent, "a", [1, 0])
        first = agent.choose(id="ann", eligible=["c"])
        agent.prepare(learning="background")
        assert (agent.options["learning"], agent.options["sticky"]) == ("background", True)
        assert agent.choose(id="ann") == first
        agent.observe("ann", 1)
        assert counts(agent) == [[1, 0, 1], [1, 0, 0]]


def test_the_options_are_those_of_the_experiment(tmp_path):
    path = str(tmp_path / "a.db")
    with (
        pb.Agent(COINS, ARMS, store=path, name="x", sticky=True, window="2h"),
        pb.Agent(COINS, store=path, name="x") as joined,
    ):
        assert joined.options == {
            "store": path,
            "name": "x",
            "sticky": True,
            "learning": "inline",
            "window": dt.timedelta(hours=2),
            "half_life": None,
        }


def test_an_update_that_does_not_wait_closes_windows_and_leaves_the_learning():
    agent = pb.Agent(COINS, ARMS, window=10, learning="off")
    agent.choose(eligible=["a"], time=0)
    agent.update(11, wait=False)
    assert (agent.status.pending, agent.status.unlearnt) == (0, 1)


def test_each_reward_of_a_batch_may_add_or_not():
    agent = pb.Agent(COINS, ARMS, window=10)
    ids = [agent.choose(eligible=["a"], time=0).id for _ in range(2)]
    agent.observe(ids[0], 0)
    with pytest.raises(ValueError, match="already has the reward"):
        agent.observe_many(ids, [1, 1], add=[False, True])
    with pytest.raises(ValueError, match="one add for each of the 2"):
        agent.observe_many(ids, [1, 1], add=[True])
    agent.observe_many([*ids, ids[1]], [1, 1, 1], add=[True, False, False])
    agent.update(20)
    assert agent.log().to_frame()["reward"].tolist() == [1, 1]


def with_default(arm, context, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1, 1))
    seen = jax.tree.map(lambda x: x / 2, {**context}).get("age", 0)
    numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)
    numpyro.deterministic("value", rate * seen)


ATTRIBUTES = {"city": "Lima", "age": 30, "email": "a@example.com", "cart": {"items": [1]}}


@pytest.mark.parametrize(
    ("policy", "read"),
    [
        (pb.Thompson(by_city), ["city"]),
        pytest.param(pb.Thompson(with_default), ["age"], marks=pytest.mark.verify),
        pytest.param(
            pb.Thompson(pb.models.logistic_per_arm),
            ["city", "age", "email"],
            marks=pytest.mark.verify,
        ),
        (pb.Thompson(pb.models.linear), []),
        (pb.Uniform(), []),
    ],
)
def test_a_new_agent_picks_the_attributes_that_its_model_reads(policy, read):
    context = pb.Agent(policy, ARMS).context_in(ATTRIBUTES)
    assert context == ({name: ATTRIBUTES[name] for name in read} or None)


@pytest.mark.verify
def test_a_first_context_may_be_an_array_or_have_a_gap():
    def of_array(context, reward=None):
        weights = numpyro.sample("weights", dist.Normal(0, 1).expand([2]))
        numpyro.sample("reward", dist.Normal(context @ weights, 1), obs=reward)

    agent = pb.Agent(pb.Thompson(of_array), ARMS)
    assert agent.context_in(ATTRIBUTES | {"context": [1.0, 2.0]}) == [1, 2]
    agent = pb.Agent(pb.Thompson(by_city), ARMS)
    assert agent.context_in(ATTRIBUTES | {"city": None}) == {"city": None}


def test_an_example_fixes_the_columns_and_the_sample_follows_the_visitors():
    agent = pb.Agent(pb.Thompson(by_city), ["a"])
    assert not agent.prepare()
    assert agent.contexts() is None
    assert agent.prepare({"city": "Oslo"})
    assert set(agent.contexts()["city"]) == {"Oslo"}
    assert agent.context_in(ATTRIBUTES) == {"city": "Lima"}
    with pytest.raises(ValueError, match="'city' is missing"):
        agent.context_in({"age": 30})
    agent.learn(["a", "a"], [90, 0], {"city": ["Oslo", "Lima"]}, trials=[300, 100])
    assert np.mean(agent.contexts()["city"] == "Oslo") == 0.75
