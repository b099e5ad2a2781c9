import copy
import functools
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from coupons import (
    ARMS,
    BY_SEGMENT,
    COUPON,
    RATES,
    best_value,
    coupon,
    emails,
    gift,
    play,
    segments,
    taught,
)
from scipy.special import expit, logit

import ppl_bandits as pb

verify = pytest.mark.verify
EXCEEDED = "No arm is cheap enough"


def codes(agent):
    return [problem.code for problem in agent.health.found]


def paid(played):
    return COUPON[played.arm] * played.sale


def within(cost, limit, share=0.02):
    return abs(np.mean(cost) - limit) <= share * abs(limit)


def has_true_propensities(played):
    """Under true propensities, each arm's inverse weights add up to the number of decisions."""
    for arm in np.unique(played.arm):
        own = played.arm == arm
        if own.mean() > 0.1:
            weights = own / played.propensity
            if abs(weights.mean() - 1) > 4 * weights.std() / len(weights) ** 0.5:
                return False
    return True


@pytest.mark.filterwarnings("ignore::ppl_bandits.ModelWarning")
def test_what_was_paid_keeps_the_limit_across_restarts_and_workers(tmp_path):
    policy = pb.Budgeted(coupon, per_decision=0.3)
    # These rates stay far too low, so only the rewards can tell what was paid.
    agent = taught(policy, 0.7 * RATES)
    parts = [play(agent, RATES, 800, 16, lag=3)]
    agent.save(tmp_path / "agent")
    loaded = pb.Agent.load(tmp_path / "agent", policy)
    decisions = [x.choose_many(count=16)[["arm", "propensity"]] for x in (agent, loaded)]
    assert decisions[0].equals(decisions[1])
    store = tmp_path / "store.db"
    first = pb.Agent.load(tmp_path / "agent", policy, store=store)
    with first, pb.Agent(policy, ARMS, store=store) as second:
        for turn in range(20):
            parts.append(play((first, second)[turn % 2], RATES, 160, 16, seed=turn + 1))
    assert within(np.concatenate([paid(part) for part in parts]), 0.3, 0.03)


def test_a_sharp_posterior_mixes_arms_and_past_rows_are_not_spending():
    agent = taught(pb.Budgeted(coupon, per_decision=0.09))
    played = play(agent, RATES, 3200, 16, answered=0)
    assert within((COUPON * RATES)[played.arm], 0.09)
    assert set(played.arm) == {0, 1}
    assert has_true_propensities(played)


def test_health_says_while_no_arm_is_cheap_enough():
    agent = taught(pb.Budgeted(coupon, per_decision=0.2))
    agent.remove_arm(0)
    with pytest.warns(pb.InferenceWarning, match=EXCEEDED):
        assert set(play(agent, RATES, 64, 16, answered=0).arm) == {1}
    assert codes(agent) == codes(copy.deepcopy(agent)) == ["budget.exceeded"]
    agent.switch(pb.Budgeted(coupon, per_decision=0.6))
    assert agent.health.ok
    # The debt under the old limit is not taken from the new one.
    assert within((COUPON * RATES)[play(agent, RATES, 1600, 16, answered=0).arm], 0.6)


def test_what_was_saved_under_another_limit_is_not_spent_after_a_restart(tmp_path):
    agent = taught(pb.Budgeted(coupon, per_decision=1000))
    play(agent, RATES, 160, 16)
    agent.save(tmp_path / "agent")
    agent = pb.Agent.load(tmp_path / "agent", pb.Budgeted(coupon, per_decision=0.6))
    assert within((COUPON * RATES)[play(agent, RATES, 1600, 16, answered=0).arm], 0.6)


def with_cost(cost):
    def model(arm, num_arms, reward=None):
        rate = numpyro.sample("rate", dist.Beta(1, 1).expand([num_arms]))[arm]
        sale = numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)
        if cost is not None:
            numpyro.deterministic("cost", cost(arm, sale))

    return model


@verify(but=["missing"])
@pytest.mark.parametrize(
    ("cost", "message"),
    [
        pytest.param(None, "has no site 'cost'", id="missing"),
        (lambda arm, sale: jnp.ones((len(arm), 2)), "not one number for each row"),
        (lambda arm, sale: jnp.asarray(COUPON)[arm, None], "not one number for each row"),
        (lambda arm, sale: jnp.asarray(COUPON)[arm] * sale, "depends on an observed site"),
        (lambda arm, sale: jnp.nan * arm, "cost is not finite"),
        (lambda arm, sale: jnp.asarray(COUPON[:3])[arm], "cost is out of range"),
    ],
)
def test_a_bad_cost_is_refused(cost, message):
    with pytest.raises(ValueError, match=message):
        pb.Agent(pb.Budgeted(with_cost(cost), per_decision=0.2), ARMS).choose()


@verify
def test_a_cost_that_is_written_from_the_reward_is_refused_with_the_fix():
    def model(arm, reward=None):
        rate = numpyro.sample("rate", dist.Beta(1, 1).expand([4]))[arm]
        numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)
        numpyro.deterministic("cost", COUPON[arm] * reward)

    with pytest.raises(ValueError, match="Put a probability or a mean in place of the outcome"):
        pb.Agent(pb.Budgeted(model, per_decision=np.float32(0.2)), ARMS)


@pytest.mark.parametrize("limit", [None, "0.2", np.nan, np.inf, True, [0.2]])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="per_decision must be a finite number"):
        pb.Budgeted(gift, per_decision=limit)


@verify
@pytest.mark.slow
@pytest.mark.parametrize("on_a_sale", [False, True])
def test_it_spends_its_limit_and_earns_what_the_linear_programme_allows(on_a_sale):
    limit = 0.4 if on_a_sale else 0.7
    policy = pb.Budgeted(functools.partial(segments, on_a_sale=on_a_sale), limit)
    best = best_value(BY_SEGMENT, COUPON * (BY_SEGMENT if on_a_sale else 1), limit)
    for seed in range(12):
        agent = pb.Agent(policy, ARMS, propensities=False)
        played = play(agent, BY_SEGMENT, 5000, 1 if seed < 2 else 10, seed=seed)
        assert within(paid(played) if on_a_sale else COUPON[played.arm], limit)
        assert BY_SEGMENT[played.segment, played.arm].mean() > 0.95 * best


@verify
@pytest.mark.slow
@pytest.mark.parametrize(("batch", "lag"), [(500, 0), (250, 3), (5000, 0)])
def test_batches_neither_overspend_at_first_nor_swing(batch, lag):
    played = play(pb.Agent(pb.Budgeted(gift, 0.3), ARMS), RATES, 5000, batch, lag=lag)
    assert within(COUPON[played.arm], 0.3)
    assert all(within(part, 0.3, 0.25) for part in COUPON[played.arm].reshape(-1, batch))


@verify
@pytest.mark.slow
def test_a_sorted_batch_has_one_price_and_keeps_its_order():
    agent = pb.Agent(pb.Budgeted(segments, 0.5), ARMS)
    segment, arm = np.indices(BY_SEGMENT.shape).reshape(2, -1)
    agent.learn(arm, np.round(BY_SEGMENT.ravel() * 1e7), segment, trials=10**7)
    context = np.arange(3).repeat(3000)
    arm = agent.choose_many(context)["arm"].to_numpy(int)
    assert within(COUPON[arm], 0.5, 0.005)
    assert BY_SEGMENT[context, arm].mean() > 0.995 * best_value(BY_SEGMENT, COUPON, 0.5)
    np.testing.assert_allclose(
        agent.probabilities(np.arange(3)).loc[2], [0.75, 0, 0.25, 0], atol=0.1
    )


@verify
@pytest.mark.slow
@pytest.mark.parametrize(
    ("costs", "limit"),
    [
        (1e-6 * COUPON, 3e-7),
        (1e7 * COUPON, 3e6),
        (COUPON - 1.3, -1.0),
        (COUPON + 1000, 1000.3),
        (np.array([0, 1e-3, 1e3, 1e6]), 3e-4),
    ],
)
def test_costs_of_any_size_and_sign(costs, limit):
    agent = taught(pb.Budgeted(functools.partial(gift, costs=costs), limit))
    played = play(agent, RATES, 4000, 16, answered=0)
    assert set(played.arm) == {0, 1}
    assert within(played.arm, 0.3)


@verify
@pytest.mark.slow
def test_a_limit_of_0_is_never_passed_and_the_better_free_arm_is_found():
    model = functools.partial(gift, costs=np.array([0, 0, 1e-3, 4]))
    agent = pb.Agent(pb.Budgeted(model, per_decision=0), ARMS)
    played = play(agent, RATES, 1000)
    assert played.arm.max() == 1
    assert played.arm.mean() > 0.9
    assert agent.health.ok


@verify
@pytest.mark.slow
def test_a_limit_that_does_not_bind_leaves_thompson_sampling(monkeypatch):
    # A budget decides in compiled code, so only there can the very draws be the same.
    monkeypatch.setattr("ppl_bandits.agent.state.program.Program.independent_arms", None)
    agents = [pb.Agent(x, ARMS, seed=1) for x in (pb.Budgeted(gift, 4), pb.Thompson(gift))]
    budgeted, thompson = (play(agent, RATES[::-1], 500) for agent in agents)
    np.testing.assert_array_equal(budgeted.arm, thompson.arm)
    np.testing.assert_array_equal(budgeted.propensity, thompson.propensity)
    assert agents[0].summary().equals(agents[1].summary())
    assert agents[0].should_stop() == agents[1].should_stop()
    assert agents[0].check().ok
    np.testing.assert_array_equal(*(x.posterior.sample(5, seed=0)["rate"] for x in agents))


@verify
@pytest.mark.slow
@pytest.mark.parametrize(
    ("floor", "options"),
    [(0.1, {}), (0, {"holdout": {3: 0.05}}), (0, {"refit_every": 200, "propensities": False})],
)
def test_a_floor_and_a_holdout_are_spending(floor, options):
    agent = pb.Agent(pb.Budgeted(gift, 0.3, floor=floor), ARMS, **options)
    played = play(agent, RATES, 5000, 10)
    assert within(COUPON[played.arm], 0.3)
    assert options.get("propensities") is False or has_true_propensities(played)


@verify
@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 5000])
def test_propensities_and_probabilities_match_frequencies(batch):
    agent = taught(pb.Budgeted(gift, 0.9), trials=40)
    chances = agent.probabilities()
    played = play(agent, RATES, 5000, batch, answered=0)
    assert has_true_propensities(played)
    np.testing.assert_allclose(np.bincount(played.arm, minlength=4) / 5000, chances, atol=0.03)


@verify
@pytest.mark.slow
@pytest.mark.parametrize("delay", [None, [1, 50, 100, 150]])
def test_sales_that_come_late_inside_a_window(delay):
    agent = pb.Agent(pb.Budgeted(coupon, 0.3), ARMS, propensities=False, window=200, delay=delay)
    rng = np.random.default_rng(0)
    sales = {}
    total = 0.0
    for time in range(0, 5000, 10):
        made = agent.choose_many(count=10, time=time)
        arm = made["arm"].to_numpy(int)
        sold = rng.random(10) < RATES[arm]
        total += COUPON[arm] @ sold
        sales.setdefault(time + 10 * rng.integers(1, 16), []).extend(made["id"][sold])
        if due := sales.pop(time, []):
            agent.observe_many(due, np.ones(len(due)), time=time)
    assert within(total / 5000, 0.3)


@verify
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl_bandits.ModelWarning")
def test_sales_that_are_delivered_after_their_windows_were_learnt_are_spending():
    agent = taught(pb.Budgeted(coupon, 0.3), window=1)
    made = agent.choose_many(count=1000, time=0)
    agent.update(time=2)  # as far as the agent knows, nothing was paid
    agent.observe_many(made["id"], np.ones(1000), time=0.5)
    agent.update(time=2)
    later = agent.choose_many(count=3000, time=2)["arm"].to_numpy(int)
    later = np.append(later, agent.choose_many(count=3000, time=2)["arm"].to_numpy(int))
    total = COUPON[made["arm"].to_numpy(int)].sum() + (COUPON * RATES)[later].sum()
    assert within(total / 7000, 0.3, 0.03)


@verify
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl_bandits.ModelWarning")
@pytest.mark.parametrize("discount", [1.0, 0.998])
@pytest.mark.parametrize("factor", [0.5, 1.6])
def test_a_world_that_drifts(discount, factor):
    # The first coupon alone costs more than the limit in either world, so the limit always binds.
    agent = pb.Agent(pb.Budgeted(coupon, 0.2, discount=discount), ARMS, propensities=False)
    parts = [play(agent, x * RATES, 2500, 10, seed=n) for n, x in enumerate((1, factor))]
    assert within(np.concatenate([paid(part) for part in parts]), 0.2)


@verify
@pytest.mark.slow
def test_health_follows_the_arms_on_offer():
    agent = pb.Agent(
        pb.Budgeted(functools.partial(gift, costs=np.array([1, 1, 2, 0])), 0.5), ARMS[:3]
    )
    with pytest.warns(pb.InferenceWarning, match=EXCEEDED):
        before = play(agent, RATES, 400)
    assert before.arm.max() == 1
    assert before.arm.mean() > 0.8
    assert codes(agent) == ["budget.exceeded"]
    agent.add_arm(3)
    assert agent.health.ok
    after = play(agent, [*RATES[:3], 0.05], 2000, 10)
    assert within(np.append(before.arm, after.arm) != 3, 0.5)
    agent.choose_many(count=500, eligible=[0, 1, 2])
    assert codes(agent) == ["budget.exceeded"]
    agent.choose_many(count=200)
    assert agent.health.ok


@verify
@pytest.mark.slow
def test_a_switch_keeps_a_debt_and_takes_on_no_earlier_spending():
    agent = taught(pb.Thompson(gift))
    play(agent, RATES, 500, 100, answered=0)
    agent.switch(pb.Budgeted(gift, 0.3))
    with pytest.warns(pb.InferenceWarning, match=EXCEEDED):
        agent.choose_many(count=100, eligible=[3])
    agent.switch(pb.Budgeted(gift, 0.3, floor=0.01))
    assert within(np.append([4] * 100, COUPON[play(agent, RATES, 4000, 100).arm]), 0.3)


@verify
@pytest.mark.slow
def test_changing_eligibility_with_costs_from_features_and_context():
    def model(context, features, reward=None):
        weights = numpyro.sample("weights", dist.Normal(0, 1).expand([2]).to_event(1))
        numpyro.deterministic("cost", 100 * features["size"] ** 2 * context["distance"])
        mean = 1e4 * (weights[0] + weights[1] * features["size"])
        numpyro.sample("reward", dist.Normal(mean, 5e3), obs=reward)

    size = np.linspace(0, 1, 5)
    arms = pd.DataFrame({"size": size})
    agent = pb.Agent(pb.Budgeted(model, 20), arms, propensities=False)
    rng = np.random.default_rng(0)
    distance = rng.uniform(0.2, 2, 500)
    eligible = rng.random((500, 5)) < 0.6
    eligible[np.arange(500), rng.integers(2, size=500)] = True
    met = rng.permutation(5000) % 500
    arm = []
    for row in met:
        made = agent.choose({"distance": distance[row]}, eligible=np.flatnonzero(eligible[row]))
        agent.observe(made.id, rng.normal(1e4 * size[made.arm], 5e3))
        arm.append(made.arm)
    cost = 100 * size**2 * distance[:, None]
    assert within(cost[met, arm], 20)
    assert size[arm].mean() > 0.97 * best_value(size, cost, 20, eligible)


def emails_outcome(rng, arm):
    leave = rng.random(len(arm)) < np.array([0.03, 0.2, 0.3, 0.5])[arm]
    return {"click": rng.random(len(arm)) < RATES[arm], "leave": leave}, leave


def classes(arm, num_arms, reward=None):
    chances = numpyro.sample("chances", dist.Dirichlet(jnp.ones(3)).expand([num_arms]))[arm]
    numpyro.deterministic("value", chances[:, 1])
    numpyro.deterministic("cost", chances[:, 2])
    numpyro.sample("reward", dist.Categorical(chances), obs=reward)


def classes_outcome(rng, arm):
    reward, leave = emails_outcome(rng, arm)
    return np.where(leave, 2, reward["click"]), leave


def billed(arm, num_arms, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand([num_arms]))[arm]
    bill = numpyro.sample("bill", dist.Normal(0, 10).expand([num_arms]))[arm]
    numpyro.sample("reward", dist.Bernoulli(rate), obs=reward["reward"])
    numpyro.sample("cost", dist.Normal(bill, 0.2), obs=reward["cost"])


def billed_outcome(rng, arm):
    cost = rng.normal(COUPON[arm] / 4, 0.2)
    return {"reward": rng.random(len(arm)) < RATES[arm], "cost": cost}, cost


def baskets(arm, num_arms, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand([num_arms]))[arm]
    typical = numpyro.sample("typical", dist.Normal(2, 3).expand([num_arms]))[arm]
    revenue = rate * jnp.exp(typical + 0.5**2 / 2)
    numpyro.deterministic("value", revenue)
    numpyro.deterministic("cost", 0.05 * COUPON[arm] * revenue)
    sold = reward["sold"]
    numpyro.sample("sold", dist.Bernoulli(rate), obs=sold)
    with numpyro.handlers.mask(mask=True if sold is None else sold > 0):
        numpyro.sample("basket", dist.LogNormal(typical, 0.5), obs=reward["basket"])


def baskets_outcome(rng, arm):
    sold = rng.random(len(arm)) < RATES[arm]
    basket = np.where(sold, rng.lognormal(2, 0.5, len(arm)), 1.0)
    return {"sold": sold, "basket": basket}, 0.05 * COUPON[arm] * sold * basket


def logits(arm, num_arms, reward=None):
    logit = numpyro.sample("logit", dist.Normal(0, 2).expand([num_arms]))[arm]
    numpyro.deterministic("cost", 0.5 * COUPON[arm] * jax.nn.sigmoid(logit))
    numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)


def pooled(arm, num_arms, reward=None):
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    logit = spread * numpyro.sample("own", dist.Normal(0, 1).expand([num_arms]))[arm]
    numpyro.deterministic("cost", 0.5 * COUPON[arm] * jax.nn.sigmoid(logit))
    numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)


def sales_outcome(rng, arm):
    sale = rng.random(len(arm)) < RATES[arm]
    return sale, 0.5 * COUPON[arm] * sale


@verify
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "outcome", "inference"),
    [
        (emails, emails_outcome, pb.Auto()),
        (classes, classes_outcome, pb.Auto()),
        (billed, billed_outcome, pb.Auto()),
        (baskets, baskets_outcome, pb.Auto()),
        (logits, sales_outcome, pb.Laplace()),
        (pooled, sales_outcome, pb.Auto()),
    ],
)
def test_what_was_paid_keeps_the_limit_under_any_model(model, outcome, inference):
    agent = pb.Agent(pb.Budgeted(model, 0.15, inference), ARMS, propensities=False)
    rng = np.random.default_rng(0)
    costs = []
    for turn in range(320):
        made = agent.choose_many(count=16)
        reward, cost = outcome(rng, made["arm"].to_numpy(int))
        agent.observe_many(made["id"], reward)
        costs.append(cost)
        if turn == 100 and model is emails:
            agent = pickle.loads(pickle.dumps(agent))
    assert within(costs, 0.15)


@verify
@pytest.mark.slow
def test_workers_that_decide_at_the_same_time_do_not_swing(tmp_path, monkeypatch):
    policy = pb.Budgeted(gift, 0.3)
    workers = [taught(policy, store=tmp_path / "store.db")]
    workers += [pb.Agent(policy, ARMS, store=tmp_path / "store.db") for _ in range(5)]
    rounds = []
    for turn in range(12):
        workers[0]._worker.store.refresh()
        books = workers[0]._worker.store.books()
        for worker in workers:  # each reads the books before any has written
            monkeypatch.setattr(worker._worker.store, "books", lambda books=books: books)
        eligible = [0, 3] if turn != 2 else [1]  # which leaves a debt
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", EXCEEDED)
            made = [worker.choose_many(count=100, eligible=eligible) for worker in workers]
        rounds.append(np.mean([COUPON[x["arm"].to_numpy(int)] for x in made]))
        monkeypatch.undo()
    assert within(rounds, 0.3)
    assert all(within(x, 0.3, 0.25) for x in rounds[-4:])
    for worker in workers:
        worker.close()


def ranked(arm, position, num_arms, reward=None):
    logit = numpyro.sample("logit", dist.Normal(0, 2).expand([num_arms]))[arm] - position
    numpyro.deterministic("cost", COUPON[arm] * jax.nn.sigmoid(logit))
    numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)


def duel(slate, num_arms, reward=None):
    logit = numpyro.sample("logit", dist.Normal(0, 2).expand([num_arms]))[slate].sum(-1)
    numpyro.deterministic("cost", COUPON[slate].sum(-1) * jax.nn.sigmoid(logit))
    numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)


@verify
@pytest.mark.slow
@pytest.mark.parametrize(("model", "limit"), [(gift, 1.8), (ranked, 0.7), (duel, 0.9)])
def test_a_slate_costs_the_sum_of_its_rows(model, limit):
    agent = pb.Agent(pb.Budgeted(model, limit), ARMS, propensities=False, holdout={3: 0.05})
    rng = np.random.default_rng(0)
    costs = []
    for _ in range(3000):
        slate = agent.choose_slate(2)
        arms = list(slate.arms)
        logits = logit(RATES[arms])
        if model is duel:
            sale = rng.random() < expit(logits.sum())
        else:
            sale = rng.random(2) < expit(logits - np.arange(2) * (model is ranked))
        agent.observe(slate.id, sale)
        costs.append((COUPON[arms] * (1 if model is gift else sale)).sum())
    assert within(costs, limit)


@verify
@pytest.mark.slow
def test_slates_in_batches_with_rows_that_were_not_seen():
    agent = taught(pb.Budgeted(coupon, 1.0), propensities=False)
    rng = np.random.default_rng(0)
    charged = 0.0
    for _ in range(100):
        made = agent.choose_many(count=40, size=2)
        arms = made["arm"].to_numpy(int).reshape(-1, 2)
        sale = rng.random(40) < RATES[arms[:, 0]]
        agent.observe_many(made["id"].iloc[::2], [[int(first), None] for first in sale])
        charged += COUPON[arms[:, 0]] @ sale + (COUPON * RATES)[arms[:, 1]].sum()
    assert within(charged / 4000, 1.0)
    for options in ({"size": 2, "worth": lambda values, rows: values.max()}, {"solve": np.argsort}):
        with pytest.raises(ValueError, match="cannot serve a worth, a solver"):
            agent.choose_slate(**options)
