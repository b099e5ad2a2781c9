"""Open columns: levels that arrive as they do, and what has been learnt when their places move."""

import copy
import functools
import os
import pickle
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import ppl_bandits as pb
from ppl_bandits.inference import planning
from ppl_bandits.inputs import levels
from ppl_bandits.tracing import sharing

ARMS = ["a", "b"]
PER_ARM = functools.partial(
    pb.models.linear_per_arm, intercept=True, prior_sd=np.array([2.0, 0.5, 1.5, 1.0])
)


def visits(count=120, cities=20, seed=0):
    """Return rows whose cities arrive one by one, so that their column outgrows 16 places."""
    rng = np.random.default_rng(seed)
    city = (rng.random(count) * np.linspace(1, cities, count)).astype(int)
    city[-cities:] = np.arange(cities)
    device = rng.integers(3, size=count)
    table = pd.DataFrame(
        {
            "city": [f"city {n}" for n in city],
            "device": np.array(["desk", "phone", None])[device],
            "x": rng.normal(size=count),
            "arm": rng.choice(ARMS, count),
        }
    )
    noise = rng.normal(size=count)
    return table.assign(reward=np.sin(city) + 2.0 * device + table["x"] + noise)


def teach(agent, table, columns=("city", "device", "x"), parts=3):
    for part in np.array_split(np.arange(len(table)), parts):
        rows = table.iloc[part]
        agent.learn(rows["arm"], rows["reward"], rows[list(columns)])
    return agent


def places(agent):
    return agent._worker.store.snapshot.setup.capacities


def closed_form(table, asked, weight=1.0):
    """Return the mean and sd of `PER_ARM`'s value for some rows, whose levels may be new."""
    both = pd.concat([table, asked], ignore_index=True)
    city, device = (pd.get_dummies(both[name].fillna("?")) for name in ("city", "device"))
    x = np.column_stack([np.full(len(both), 2.0), 0.5 * city, 1.5 * device, both["x"]])
    x = np.hstack([x * (both["arm"] == arm).to_numpy()[:, None] for arm in ARMS])
    old = x[: len(table)]
    new = x[len(table) :]
    covariance = np.linalg.inv(np.eye(x.shape[1]) + old.T * weight @ old)
    mean = new @ covariance @ (old.T * weight) @ table["reward"]
    return mean, np.sqrt(np.diag(new @ covariance @ new.T))


ASKED = pd.DataFrame(
    {
        "city": ["city 0", "city 3", "city 19", "Atlantis"],
        "device": ["desk", None, "phone", "phone"],
        "x": [0.0, 1.0, -1.0, 0.5],
        "arm": ["a", "b", "a", "b"],
    }
)


def assert_predicts(posterior, expected, asked=ASKED, draws=4000, errors=4.5):
    mean, sd = expected
    context = asked.drop(columns="arm")
    values = posterior.predict(draws, 0, arm=asked["arm"], context=context)["value"]
    np.testing.assert_array_less(np.abs(values.mean(0) - mean), errors * sd / draws**0.5)
    np.testing.assert_allclose(values.std(0), sd, errors / (2 * draws) ** 0.5)


@pytest.mark.verify(but=["Auto"])
@pytest.mark.parametrize(
    "method",
    [pb.Auto(), pb.Laplace(), pb.Laplace(online=True)],
    ids=["Auto", "Laplace", "online"],
)
def test_what_was_learnt_follows_its_weights_when_an_earlier_column_grows(method):
    table = visits()
    agent = teach(pb.Agent(pb.Thompson(PER_ARM, method), ARMS, keep_log=False), table)
    assert places(agent) == {"city": 32, "device": 16}
    assert agent.posterior.moments()[0]["weights"].shape == (2, 1 + 20 + 3 + 1)
    assert_predicts(pickle.loads(pickle.dumps(agent.posterior)), closed_form(table, ASKED))


def test_a_fit_draws_each_unseen_level_apart_and_keeps_its_other_draws():
    table = visits()
    context = table[["city", "device", "x"]]
    posterior = pb.fit(
        PER_ARM, arm=table["arm"], arms=ARMS, reward=table["reward"], context=context
    )
    assert posterior.categories["device"] == ["desk", "phone", None]
    assert_predicts(posterior, closed_form(table, ASKED))
    asked = {"city": ["Atlantis", "Mu", "Atlantis", "city 1"], "device": ["desk"] * 4, "x": [0] * 4}
    values = posterior.predict(4000, 0, arm=["a"] * 4, context=asked)["value"]
    np.testing.assert_array_equal(values[:, 0], values[:, 2])
    assert np.std(values[:, 0] - values[:, 1]) == pytest.approx(0.5 * 2**0.5, rel=0.05)
    known = {name: cells[3:] for name, cells in asked.items()}
    alone = posterior.predict(4000, 0, arm=["a"], context=known)["value"]
    np.testing.assert_allclose(values[:, 3:], alone)
    assert len(posterior.categories["city"]) == 20


def test_queries_and_refused_calls_add_no_level():
    agent = teach(pb.Agent(pb.Thompson(PER_ARM), ARMS, seed=0), visits(60, cities=16))
    twin = copy.deepcopy(agent)
    before = agent.posterior.categories
    new = {"city": "Atlantis", "device": "watch", "x": 0.0}
    summary = agent.summary(new)
    _, sd = closed_form(visits(60, cities=16), pd.DataFrame([new | {"arm": x} for x in ARMS]))
    np.testing.assert_allclose(summary["high"] - summary["low"], 3.92 * sd, rtol=0.05)
    agent.probabilities(pd.DataFrame([new | {"city": f"new {n}"} for n in range(1000)]))
    for call, message in [
        (lambda: agent.choose(new | {"x": np.nan}), r"context\['x'\] is missing"),
        (lambda: agent.choose(new | {"x": np.inf}), "must be finite"),
        (lambda: agent.choose(new | {"x": "big"}), "holds text"),
        (lambda: agent.choose({"city": "Atlantis", "x": 0.0}), "lacks the column 'device'"),
        (lambda: agent.learn(["a"], [np.nan], [new]), "must be finite"),
        (lambda: agent.choose_slate(3, new), "slate of 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert agent.posterior.categories == before
    assert places(agent) == {"city": 16, "device": 16}
    assert agent.choose(new)[1:] == twin.choose(new)[1:]
    assert agent.posterior.categories["city"][-1] == "Atlantis"


def by_user(arm, context, num_arms, categories, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1.0, 1.0).expand((categories["user"], num_arms)))
    numpyro.sample("reward", dist.Bernoulli(rate[context["user"], arm]), obs=reward)


def test_numbers_can_be_open_and_only_a_doubling_compiles(compilations):
    agent = pb.Agent(pb.Thompson(by_user), ARMS, categories={"user": "open"}, keep_log=False)
    wins = {}
    compiling = []
    for user in [10**18 + n for n in range(40)]:
        compilations.clear()
        decision = agent.choose({"user": user})
        agent.observe(decision.id, 1)
        wins[user] = ARMS.index(decision.arm)
        compiling.append(len(compilations) > 0)
    assert set(np.flatnonzero(compiling)) <= {0, 16, 32}
    assert agent.posterior.categories == {"user": list(wins)}
    expected = np.full((40, 2), 1 / 2)
    expected[np.arange(40), list(wins.values())] = 2 / 3
    np.testing.assert_allclose(agent.posterior.moments()[0]["rate"], expected, atol=0.02)


def test_equal_levels_are_one_and_missing_ones_are_another():
    agent = pb.Agent(pb.Uniform(), ARMS, categories={"user": "open"})
    users = [7, 7.0, np.int32(7), "7", None, np.nan, pd.NA, "", "e\u0301", "\u00e9"]
    for user in users:
        agent.observe(agent.choose({"user": user}).id, 0)
    assert agent.log().categories == {"user": [7, "7", None, "\u00e9"]}
    with pytest.raises(ValueError, match="must be a list, or 'open'"):
        pb.Agent(pb.Uniform(), ARMS, categories={"user": "any"})


def test_a_column_of_unique_ids_is_refused(monkeypatch):
    monkeypatch.setattr(levels, "MAX_LEVELS", 20)
    ids = {"user": [f"id {n}" for n in range(21)]}
    agent = pb.Agent(pb.Uniform(), ARMS)
    agent.choose_many({"user": ids["user"][:20]})
    for call in (
        lambda: agent.choose({"user": "one more"}),
        lambda: pb.fit(by_user, arm=[0] * 21, reward=[0] * 21, num_arms=1, context=ids),
        lambda: pb.read_log(ids | {"arm": [0] * 21, "reward": [0] * 21}, context=["user"]),
    ):
        with pytest.raises(ValueError, match="21 levels, past the limit of 20"):
            call()
    agent.choose({"user": "id 3"})


def centred(context, categories, reward=None):
    effect = numpyro.sample("effect", dist.Normal().expand((categories["city"],)))
    mean = (effect - effect.mean())[context["city"]]
    numpyro.sample("reward", dist.Normal(mean), obs=reward)


def summing_to_zero(context, categories, reward=None):
    effect = numpyro.sample("effect", dist.ZeroSumNormal(1.0, (categories["city"],)))
    numpyro.sample("reward", dist.Normal(effect[context["city"]]), obs=reward)


@pytest.mark.verify(but=["centred"])
@pytest.mark.parametrize("model", [centred, summing_to_zero], ids=lambda model: model.__name__)
def test_a_model_that_would_notice_spare_places_gets_none(model):
    agent = pb.Agent(pb.Thompson(model), ["a"])
    agent.learn(["a"] * 2, [3.0, -3.0], {"city": ["x", "y"]})
    posterior = pb.fit(model, reward=[3.0, -3.0], context={"city": ["x", "y"]})
    agent.learn(["a"], [0.0], {"city": ["z"]})
    assert places(agent) == {"city": 3}
    # With three levels, each is seen once and has a prior variance of 2/3 about a sum of 0.
    for each in (agent.posterior, posterior):
        values = each.predict(4000, 0, context={"city": ["x", "y", "z"]})["value"]
        np.testing.assert_allclose(values.mean(0), [1.5, -1.5, 0], atol=0.1)
        np.testing.assert_allclose(values.sum(1), 0, atol=1e-9)


def reporting(arm, context, num_arms, categories, reward=None):
    """Only its report would notice spare places."""
    effect = numpyro.sample("effect", dist.Normal().expand((categories["city"],)))
    numpyro.deterministic("average", effect.mean())
    numpyro.sample("reward", dist.Normal(effect[context["city"]] + arm), obs=reward)


@pytest.mark.verify
def test_reports_leave_the_spare_places_out():
    agent = pb.Agent(pb.Thompson(reporting), ARMS)
    agent.choose({"city": "x"})
    agent.learn(["a", "b"], [4.0, 9.0], {"city": ["x", "y"]}, weight=99)
    assert places(agent) == {"city": 16}
    assert agent.posterior.sample(4000, 0)["average"].mean() == pytest.approx(5.94, abs=0.01)
    summary = agent.summary({"city": "x"}, metric="average", baseline="a")
    assert summary["mean"]["a"] == pytest.approx(5.94, abs=0.01)


@pytest.mark.verify
def test_a_learnt_prior_keeps_its_levels_codes():
    posterior = pb.fit(pb.models.linear, features={"city": ["x", "y"]}, reward=[2.0, -2.0])
    agent = pb.Agent(pb.Thompson(posterior.as_prior()), ["a"])
    assert agent.summary(features={"city": ["y"]})["mean"]["a"] == pytest.approx(-1, abs=0.03)


def hierarchy(context, categories, reward=None):
    mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    effect = numpyro.sample("effect", dist.Normal(mean, spread).expand((categories["city"],)))
    numpyro.sample("reward", dist.Normal(effect[context["city"]], 0.3), obs=reward)


@pytest.mark.verify
def test_a_new_level_starts_from_the_learnt_population():
    rng = np.random.default_rng(0)
    effects = rng.normal(4.0, 0.5, 24)
    cities = {"city": np.repeat([f"city {n}" for n in range(24)], 4)}
    reward = rng.normal(effects.repeat(4), 0.3)
    agent = pb.Agent(pb.Thompson(hierarchy), ["a"], keep_log=False)
    for part in (slice(40), slice(40, None)):
        agent.learn(["a"] * len(reward[part]), reward[part], {"city": cities["city"][part]})
    assert places(agent) == {"city": 32}
    means = reward.reshape(24, 4).mean(1)
    new = {"city": [f"new {n}" for n in range(40)]}
    for posterior in (agent.posterior, pb.fit(hierarchy, reward=reward, context=cities)):
        values = posterior.predict(1000, 0, context=new)["value"]
        assert values.mean() == pytest.approx(means.mean(), abs=0.1)
        assert values.std() == pytest.approx(means.std(), rel=0.25)


def with_unknown_noise(context, categories, reward=None):
    """Lays two columns end to end by hand, and is summarised, so its state keeps no rows."""
    cities = categories["city"]
    width = cities + categories["device"]
    weights = numpyro.sample("weights", dist.Normal(0.0, 2.0).expand((width,)))
    x = jnp.eye(width)[context["city"]] + jnp.eye(width)[cities + context["device"]]
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))
    numpyro.sample("reward", dist.Normal(x @ weights, noise), obs=reward)


def looked_up(context, categories, reward=None):
    cities = categories["city"]
    prior = dist.Normal(0.0, 2.0).expand((cities + categories["device"],))
    weights = numpyro.sample("weights", prior)
    mean = weights[context["city"]] + weights[cities + context["device"]]
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))
    numpyro.sample("reward", dist.Normal(mean, noise), obs=reward)


def crossed(context, categories, reward=None):
    cities = categories["city"]
    cells = numpyro.sample("cells", dist.Normal(0.0, 2.0).expand((categories["device"] * cities,)))
    mean = cells[context["device"] * cities + context["city"]]
    numpyro.sample("reward", dist.Normal(mean), obs=reward)


@pytest.mark.verify
@pytest.mark.parametrize(
    ("model", "method"),
    [
        (with_unknown_noise, pb.Auto()),
        (looked_up, pb.Auto()),
        (looked_up, pb.NUTS()),
        (crossed, pb.Auto()),
        (crossed, pb.Laplace(covariance="diagonal", online=True)),
    ],
)
def test_a_model_of_ones_own_agrees_with_declared_levels(model, method):
    table = visits(300).fillna("unknown")
    columns = ["city", "device"]
    agent = teach(pb.Agent(pb.Thompson(model, method), ARMS, keep_log=False), table, columns)
    assert places(agent) == {"city": 32, "device": 16}
    declared = table[columns].astype("category")
    posterior = pb.fit(model, reward=table["reward"], context=declared)
    found, expected = (
        each.predict(2000, 0, context=table[columns].drop_duplicates())["value"]
        for each in (agent.posterior, posterior)
    )
    np.testing.assert_array_less(np.abs(found.mean(0) - expected.mean(0)), 0.5 * expected.std(0))
    np.testing.assert_allclose(found.std(0), expected.std(0), rtol=0.3)


def clicks(context, categories, reward=None):
    """It has a summary while it is small, so a new plan finds no rows in its state."""
    logit = numpyro.sample("logit", dist.Normal().expand((categories["city"],)))
    numpyro.sample("reward", dist.Bernoulli(logits=logit[context["city"]]), obs=reward)


def sloped(context, categories, reward=None):
    slope = numpyro.sample("slope", dist.Normal().expand((categories["city"],)))
    logits = slope[context["city"]] * context["x"]
    numpyro.sample("reward", dist.Bernoulli(logits=logits), obs=reward)


@pytest.fixture
def early_change_of_plan(monkeypatch):
    monkeypatch.setattr(planning, "fits_in_memory", lambda blocks: blocks.size <= 16)
    sharing.clear()
    yield
    sharing.clear()


@pytest.mark.verify
@pytest.mark.usefixtures("early_change_of_plan")
@pytest.mark.parametrize(("model", "keep_log"), [(sloped, False), (clicks, True), (clicks, False)])
def test_a_new_plan_learns_all_the_rows_again(model, keep_log):
    agent = pb.Agent(pb.Thompson(model), ["a"], keep_log=keep_log)
    old = {"city": [f"city {n:02}" for n in range(16)], "x": [1.0] * 16}
    agent.learn(["a"] * 16, [90] * 16, old, trials=100)
    new = {"city": "Atlantis", "x": 1.0}
    if model is clicks and not keep_log:
        with pytest.raises(ValueError, match=r"17 levels of 'city'.*keep_log=True"):
            agent.choose(new)
        assert len(agent.posterior.categories["city"]) == 16
        return
    agent.choose(new)
    (mean,) = agent.posterior.moments()[0].values()
    # The mode solves 90 - 100 sigmoid(w) = w.
    np.testing.assert_allclose(mean, [1.992] * 16 + [0], atol=0.01)
    assert agent.summary(new)["count"].tolist() == [1600]


@pytest.mark.verify
def test_levels_survive_files_copies_and_logs(tmp_path):
    table = visits(40)
    policy = pb.Thompson(PER_ARM)
    agent = pb.Agent(policy, ARMS, seed=0, categories={"device": "open"})  # it starts with a gap
    for row in table.to_dict("records"):
        context = {name: row[name] for name in ("city", "device", "x")}
        agent.observe(agent.choose(context).id, row["reward"])
    agent.save(tmp_path / "agent")
    agent.log().to_frame().to_csv(tmp_path / "log.csv", index=False)
    log = pb.read_log(tmp_path / "log.csv", context=["city", "device", "x"])
    assert log.categories == agent.posterior.categories
    taught = pb.Agent(policy, ARMS)
    taught.learn(log)
    expected = closed_form(table.assign(arm=log.to_frame()["arm"]), ASKED)
    others = [
        pb.Agent.load(tmp_path / "agent", policy),
        pb.Agent.load(tmp_path / "agent", policy, store=tmp_path / "store.db"),
        pickle.loads(pickle.dumps(agent)),
        taught,
    ]
    agent.switch(policy)
    for other in (agent, *others):
        other.choose({"city": "Mu", "device": "watch", "x": 0.0})
        assert_predicts(other.posterior, expected)
        other.close()


@pytest.mark.verify
def test_an_agent_is_judged_on_unseen_levels_without_changing():
    agent = pb.Agent(pb.Thompson(by_user), ARMS, seed=0)
    agent.learn(["a", "b"], [1000, 0], {"user": ["Ann", "Ann"]}, trials=1000)
    users = ["Ann"] * 200 + [f"new {n}" for n in range(200)]
    table = pd.DataFrame({"user": users, "arm": ARMS * 200, "reward": [1, 0] * 200})
    log = pb.read_log(table, propensity=0.5, context=["user"])
    # Ann always gets the arm that earns 1, and a stranger gets it half of the time.
    assert pb.evaluate(agent, log).value["ips"] == pytest.approx(0.75, abs=0.005)
    assert agent.posterior.categories == {"user": ["Ann"]}


@pytest.mark.verify
def test_an_arm_may_bring_a_new_level():
    arms = pd.DataFrame({"brand": [f"brand {n:02}" for n in range(16)]})
    agent = pb.Agent(pb.Thompson(pb.models.linear), arms)
    agent.learn([3], [4.0], weight=3)
    agent.add_arm("same", {"brand": "brand 03"})
    agent.add_arm("other", {"brand": "new"})
    agent.add_arm("unbranded", {"brand": None})
    means = agent.summary()["mean"][[3, "same", "other", "unbranded"]]
    np.testing.assert_allclose(means, [3, 3, 0, 0], atol=0.05)


STRANGER = """
import numpy as np
import ppl_bandits as pb

users = {"user": [f"user {n // 2}" for n in range(40)]}
data = {"arm": [0, 1] * 20, "reward": np.ones(40), "context": users, "num_arms": 2}
posterior = pb.fit(pb.models.linear_per_arm, **data)
context = {"user": ["user 0", "stranger"]}
values = posterior.predict(100, seed=0, arm=[1, 1], context=context)["value"]
np.testing.assert_allclose(values[:, 0], posterior.sample(100, seed=0)["weights"][:, 1, 0])
"""


def test_a_stranger_takes_no_second_fit_under_the_code_generator_that_users_have():
    plain = {name: x for name, x in os.environ.items() if name != "XLA_FLAGS"}
    subprocess.run([sys.executable, "-c", STRANGER], env=plain, check=True)
