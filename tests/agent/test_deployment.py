"""Faults that an agent meets in service, and learning in the background."""

import multiprocessing
import threading
import time

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from checks import follows
from scipy import integrate, stats

import ppl_bandits as pb
from ppl_bandits.agent.state.snapshot import Snapshot

COINS, ARMS = pb.Thompson(pb.models.bernoulli), ["a", "b"]


def test_a_decision_that_a_load_has_lost_is_refused(tmp_path):
    agent = pb.Agent(COINS, ARMS)
    kept = agent.choose()
    agent.save(tmp_path / "agent")
    lives = [agent, *(pb.Agent.load(tmp_path / "agent", COINS, seed) for seed in (None, None, 7))]
    made = [[life.choose() for _ in range(20)] for life in lives]
    choices = [[decision[1:] for decision in own] for own in made]
    assert choices[0] == choices[1] == choices[2] != choices[3]
    for decision in made[0] + made[1]:
        assert type(decision.id) is int
        with pytest.raises(ValueError, match="made after the save"):
            lives[2].observe(decision.id, 1)
    lives[2].observe(kept.id, 1)


def test_default_ids_stay_integers_beside_a_callers_own():
    agent = pb.Agent(COINS, ARMS)
    ids = [agent.choose(id=2).id, agent.choose().id, agent.choose().id]
    assert (len(set(ids)), set(map(type, ids))) == (3, {int})


def rewarded_rounds(agent, times):
    for now in times:
        agent.observe(agent.choose(time=now).id, 1, time=now)


@pytest.mark.parametrize(
    "stray", [lambda a: rewarded_rounds(a, [1e9]), lambda a: a.observe("last", 1, time=1e9)]
)
def test_a_stray_time_closes_no_window(stray):
    agent = pb.Agent(COINS, ARMS, window=10)
    rewarded_rounds(agent, range(20))
    waiting = agent.choose(id="last", time=20).id
    with pytest.warns(pb.InferenceWarning, match="not trusted"):
        stray(agent)
    agent.observe(waiting, 1, time=21)
    rewarded_rounds(agent, range(22, 40))
    agent.update(60)
    assert agent.log().to_frame()["reward"].tolist() == [1] * 39


@pytest.mark.parametrize("ahead", [50, 1e9])
def test_a_stray_time_that_was_trusted_harms_no_later_decision(ahead):
    agent = pb.Agent(COINS, ARMS, window=10)
    agent.choose(time=0)
    agent.update(ahead)
    rewarded_rounds(agent, range(1, 30))
    agent.update(40)
    assert agent.log().to_frame()["reward"].tolist() == [0] + [1] * 29


@pytest.mark.filterwarnings("ignore:A time was so far ahead")
def test_a_true_gap_is_confirmed_by_the_next_call_of_any_worker(tmp_path):
    for now, closed in [("2026-01-01", 0), ("2027-01-01", 0), ("2027-01-01 00:01", 1)]:
        with pb.Agent(COINS, ARMS, window="14D", store=tmp_path / "a.db") as agent:
            agent.choose(time=now)
            assert agent.summary()["count"].sum() == closed


@pytest.mark.parametrize("days", [("2026-01-01", "2026-02-01"), (1.7e9, 1.7e9 + 31 * 86_400)])
def test_an_ordinary_pause_needs_no_confirmation(days):
    agent = pb.Agent(COINS, ARMS, window="1min")
    rewarded_rounds(agent, days)
    assert agent.summary()["count"].sum() == 1


def test_a_full_agent_serves_again_after_a_true_gap():
    agent = pb.Agent(COINS, ARMS, window=10, max_pending=1)
    agent.choose(time=0)
    with pytest.raises(ValueError, match=r"update\(time=\)"):
        agent.choose(time=1e6)
    agent.choose(time=1e6 + 1)
    assert agent.summary()["count"].sum() == 1


def test_a_switch_never_relearns_only_the_unanswered_decisions():
    agent = pb.Agent(COINS, ARMS, window=10, keep_log=False)
    agent.choose(time=0)
    rewarded_rounds(agent, [1])
    agent.update(20)
    agent.switch(COINS, drop_missing=True)
    assert agent.summary()["count"].sum() == 0


def test_reporting_only_conversions_is_noticed():
    rng = np.random.default_rng(0)
    careless, slow = pb.Agent(COINS, ARMS), pb.Agent(COINS, ARMS)
    with pytest.warns(pb.InferenceWarning, match="If only conversions are reported"):
        [
            careless.observe(d.id, 1)
            for d in (careless.choose() for _ in range(1500))
            if rng.random() < 0.03
        ]
    assert not careless.health.ok
    careless.prune(keep=10)
    assert not careless.should_stop(expected_loss=1)
    for id in rng.permutation(slow.choose_many(count=2000)["id"])[:300]:
        slow.observe(id, rng.random() < 0.03)
    assert slow.health.ok


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_at_once():
    agent = pb.Agent(COINS, ARMS)
    calls = [(pb.Agent.choose, [agent]), (pb.Agent, [pb.Uniform(), ARMS]), (pb.fit, [COINS.model])]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for call in calls:
            with pytest.raises(RuntimeError, match="after the fork"):
                pool.apply_async(*call).get(60)
    assert agent.choose().arm in ARMS


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("on_disk", [False, True])
def test_choosing_goes_on_while_the_thread_learns(on_disk, tmp_path, monkeypatch):
    began, release, refitted = threading.Event(), threading.Event(), Snapshot.refitted
    with pb.Agent(
        COINS, ["a"], learning="background", store=tmp_path / "db" if on_disk else None
    ) as agent:
        monkeypatch.setattr(
            Snapshot, "refitted", lambda *x: (began.set(), release.wait(120), refitted(*x))[2]
        )
        agent.observe(agent.choose().id, 1)
        assert began.wait(120)
        for _ in range(7):
            agent.observe(agent.choose().id, 1)
        assert agent.summary().loc["a", ["count", "mean"]].tolist() == pytest.approx(
            [8, 0.5], abs=0.01
        )
        release.set()
        until(lambda: agent.summary()["mean"]["a"] == pytest.approx(0.9, abs=0.005))
    assert "ppl_bandits updater" not in [thread.name for thread in threading.enumerate()]


def test_a_failure_on_the_thread_reaches_health_and_the_next_update(monkeypatch):
    with pb.Agent(COINS, ["a"], learning="background") as agent:
        with monkeypatch.context() as patch:
            patch.setattr(Snapshot, "updated", lambda *_, **__: 1 / 0)
            agent.observe(agent.choose().id, 1)
            until(lambda: not agent.health.ok)
        assert "ZeroDivisionError" in agent.health.problems[0]
        with pytest.raises(ZeroDivisionError):
            agent.update()
        agent.update()
        assert agent.health.ok
        assert agent.summary()["mean"]["a"] == pytest.approx(2 / 3, abs=0.01)


def test_a_history_that_outgrows_its_arrays_makes_no_chooser_compile(compilations):
    with pb.Agent(
        pb.Thompson(pb.models.gaussian, pb.Laplace()), ["a"], learning="background"
    ) as agent:
        agent.choose()
        agent.learn(["a"] * 3000, np.random.default_rng(0).normal(size=3000))
        agent.update()
        compilations.clear()
        agent.choose()
        assert not compilations


def test_with_learning_off_only_update_learns():
    agent = pb.Agent(COINS, ["a"], learning="off")
    agent.observe(agent.choose().id, 1)
    agent.learn(["a"], [1])
    assert agent.summary()["mean"]["a"] == pytest.approx(1 / 2, abs=0.01)
    agent.update()
    assert agent.summary()["mean"]["a"] == pytest.approx(3 / 4, abs=0.01)


@pytest.mark.both_stacks
def test_arms_are_added_without_compiling_until_their_places_run_out(compilations, tmp_path):
    agent = pb.Agent(COINS, [0])
    for arm in range(1, 16):
        if arm == 3:
            compilations.clear()
        agent.add_arm(arm)
        agent.observe(agent.choose(eligible=[arm]).id, arm % 2)
        assert agent.choose().arm <= arm
    assert not compilations
    agent.add_arm(16)
    agent.save(tmp_path / "agent")
    posterior = pb.Agent.load(tmp_path / "agent", COINS).posterior
    rates = posterior.sample(5000)["rate"]
    assert rates.shape[1] == posterior.to_arviz().posterior.sizes["arm"] == 17
    for arm, shapes in {13: (2, 1), 14: (1, 2), 16: (1, 1)}.items():
        assert follows(rates[:, arm], stats.beta(*shapes))


def normal_means(prior, mean=lambda mu, arm: mu[arm]):
    def model(arm, num_arms, reward=None):
        mu = prior(num_arms)
        numpyro.sample("reward", dist.Normal(mean(mu, arm)), obs=reward)

    return model


def in_plate(loc, scale):
    def prior(num_arms):
        with numpyro.plate("arm", num_arms):
            return numpyro.sample("mu", dist.Normal(loc(num_arms), scale(num_arms)))

    return prior


@pytest.mark.verify(but=["scale"])
@pytest.mark.parametrize(
    "model",
    [
        normal_means(in_plate(lambda n: 0.0, lambda n: 3 / n)),
        normal_means(in_plate(lambda n: jnp.linspace(0, 1, n), lambda n: 1.0)),
        normal_means(in_plate(lambda n: np.array([1.0, 2, 3])[:n], lambda n: 1.0)),
        normal_means(in_plate(lambda n: 0.0, lambda n: 1.0), lambda mu, arm: mu[arm] - mu.mean()),
    ],
    ids=["scale", "location", "table", "centred"],
)
def test_a_model_that_reads_the_number_of_arms_gets_no_spare_places(model):
    agent = pb.Agent(pb.Thompson(model, pb.Laplace()), ARMS)
    agent.add_arm("c")
    assert agent._worker.store.snapshot.program.task.num_arms == 3


@pytest.mark.verify
def test_equal_requests_share_a_tally_unless_the_step_matters():
    agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm), ARMS)
    agent.learn(["a"], [2.0], [1.0])
    context = np.random.default_rng(0).choice([-1.0, 1.0], 600, p=[0.9, 0.1])
    made = agent.choose_many(context).assign(context=context).query("arm == 'a'")
    chance = stats.norm.cdf(1 / 1.5**0.5)
    for sign, own in made.groupby("context"):
        expected = chance if sign > 0 else 1 - chance
        assert own["propensity"].unique() == pytest.approx([expected], abs=0.05)
        assert stats.binomtest(len(own), (context == sign).sum(), expected).pvalue > 1e-4

    class InTurn(pb.Policy):
        def choose(self, state, offer, step, key):
            return offer.maximise(lambda rows: 1.0 * (rows.arm == step % 2), key)

    assert list(pb.Agent(InTurn(), ARMS).choose_many(count=6)["arm"]) == ["b", "a"] * 3


@pytest.mark.verify(but=["0"])
@pytest.mark.parametrize("rivals", [0, 100, 2000])
def test_propensities_among_many_arms_match_quadrature(rivals):
    """Arm 2047 leads. The rivals are each unlikely to win, and the rest cannot."""
    wins = np.r_[
        np.full(rivals, {100: 440, 2000: 425}.get(rivals, 0)),
        np.full(2045 - rivals, 100),
        480,
        490,
        500,
    ]
    agent = pb.Agent(COINS, range(2048))
    agent.learn(np.arange(2048), wins, trials=1000)
    x = np.linspace(0.3, 0.7, 2001)
    values, counts = np.unique(wins[:-1], return_counts=True)
    others = (stats.beta.cdf(x[:, None], 1 + values, 1001 - values) ** counts).prod(1)
    exact = integrate.trapezoid(stats.beta.pdf(x, 501, 501) * others, x)
    made = pd.DataFrame([agent.choose() for _ in range(12)])
    assert made.query("arm == 2047")["propensity"].mean() == pytest.approx(exact, abs=0.03)
