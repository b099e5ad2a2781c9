"""`Auto` on posteriors with several modes, ridges and funnels, against quadrature."""

import pathlib
import pickle

import hard
import jax
import jax.numpy as jnp
import more_hard
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import final, follows
from hard import CLOSE
from numpyro import sample
from scipy import stats

import ppl_bandits as pb

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"
CASES = hard.CASES | more_hard.CASES
CHANGE = CASES["change"]
SEEDS = 20
DOSES = jnp.array([1.0, 2.0, 4.0])


@pytest.mark.verify(but=["wave-fit", "change-live", "squared-fit", "equal arms-fit", "far-live"])
@pytest.mark.slow
@pytest.mark.parametrize("use", [hard.fitted, hard.learnt], ids=["fit", "live"])
@pytest.mark.parametrize("name", ["wave", "change", "squared", "equal arms", "far"])
def test_the_modes_and_funnels_of_small_models_have_their_true_weights(name, use):
    gap, warnings = hard.trial(CASES[name], use, seed=0)
    assert gap < CLOSE
    assert not warnings


@pytest.mark.verify
@pytest.mark.slow
@pytest.mark.parametrize("use", [hard.fitted, hard.learnt], ids=["fit", "live"])
@pytest.mark.parametrize("name", CASES)
def test_nineteen_seeds_in_twenty_match_and_the_rest_warn(name, use):
    if name == "trade":
        pytest.xfail("A frame follows one funnel, and this has two. Each run takes minutes.")
    trials = [hard.trial(CASES[name], use, seed) for seed in range(SEEDS)]
    missed = [warnings for gap, warnings in trials if gap >= CLOSE]
    assert len(missed) <= 1
    assert all(missed)


def corners(reward=None):
    w = sample("w", dist.Normal(0, 3).expand([4]).to_event(1))
    near, far = (dist.Normal(centre, 0.3).log_prob(w).sum() for centre in (0, 3))
    numpyro.factor("corners", jnp.logaddexp(near, far + 2))
    sample("reward", dist.Normal(0 * w[0], 1), obs=reward)


@pytest.mark.slow
def test_tempering_finds_a_mode_that_no_step_in_one_latent_reaches():
    log_odds = 2 - 4 * 3**2 / (2 * (3**2 + 0.3**2))
    far = pb.fit(corners, reward=[0.0]).sample(4000)["w"][:, 0] > 1.5
    assert far.mean() == pytest.approx(1 / (1 + np.exp(-log_odds)), abs=CLOSE)


def tuned(arm, reward=None):
    frequency = sample("frequency", dist.Uniform(1, 20))
    sample("reward", dist.Normal(jnp.sin(frequency * jnp.linspace(1, 6, 20)[arm]), 0.3), obs=reward)


@pytest.mark.verify
@pytest.mark.slow
def test_regret_among_many_modes_is_that_of_smc():
    policies = {"auto": pb.Thompson(tuned), "smc": pb.Thompson(tuned, pb.SMC())}
    result = pb.simulate(pb.envs.FromModel(tuned, num_arms=20), policies, horizon=300, runs=40)
    smc = final(result, "smc")
    assert final(result, "auto").mean() < smc.mean() + 2 * stats.sem(smc)


def changed_rows():
    return CHANGE.data(np.random.default_rng(0))


def new_agent(**options):
    return pb.Agent(pb.Thompson(CHANGE.model), [0, 1], **options)


@pytest.mark.slow
def test_a_live_agent_regains_a_lost_mode_after_a_restart(tmp_path):
    arm, _, y = changed_rows()
    agent = new_agent(store=f"sqlite:///{tmp_path}/bandit.db")
    agent.learn(arm[:60], y[:60])
    agent = new_agent(store=f"sqlite:///{tmp_path}/bandit.db")
    for reward in y[60:]:
        agent.observe(agent.choose(eligible=[0]).id, reward)
    assert hard.gap(agent.posterior, CHANGE.truth(arm, None, y)) < CLOSE
    assert agent.health.ok
    assert not agent.health.unchecked


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:SMC's moves barely mixed")  # while both modes are held
def test_live_smc_regains_a_lost_mode():
    arm, _, y = changed_rows()
    agent = pb.Agent(pb.Thompson(CHANGE.model, pb.SMC()), [0, 1])
    for row in range(len(y)):
        agent.learn(arm[[row]], y[[row]])
    assert hard.gap(agent.posterior, CHANGE.truth(arm, None, y)) < 2 * CLOSE  # of 500 particles
    assert agent.health.ok


@pytest.mark.slow
@pytest.mark.both_stacks
@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_a_released_agent_leaves_its_wrong_mode_at_the_next_update(version):
    arm, _, y = changed_rows()
    agent = pb.Agent.load(FIXTURES / version / "wrong_mode.agent", pb.Thompson(CHANGE.model))
    agent.learn([1], [0.0])
    truth = CHANGE.truth(np.append(arm, 1), None, np.append(y, 0.0))
    assert hard.gap(agent.posterior, truth) < CLOSE
    assert hard.gap(pickle.loads(pickle.dumps(agent)).posterior, truth) < CLOSE


@pytest.mark.verify
@pytest.mark.slow
def test_a_mode_returns_as_the_rows_against_it_fade():
    agent = pb.Agent(pb.Thompson(CHANGE.model, discount=0.97), [0, 1])
    y = np.random.default_rng(1).normal(size=240) + 12 * (np.arange(240) >= 200)
    for reward in y:
        agent.observe(agent.choose(eligible=[0]).id, reward)
    grid = np.linspace(-10, 25, 7000)
    rows = 0.97 ** np.arange(240)[::-1] @ stats.t.logpdf(y[:, None] - grid, 3)
    truth = {("mean", (0,)): (grid, rows + stats.norm.logpdf(grid, 0, 10))}
    assert hard.gap(agent.posterior, truth) < CLOSE


@pytest.mark.verify
@pytest.mark.slow
def test_an_agent_that_outgrows_the_search_keeps_its_mode_and_says_so():
    arm, _, y = changed_rows()
    agent = pb.Agent(pb.Thompson(CHANGE.model), range(32))
    agent.learn(arm, y)
    assert not agent.health.unchecked
    agent.add_arm(32)
    assert hard.gap(agent.posterior, CHANGE.truth(arm, None, y)) < CLOSE
    assert "modes were not looked for" in agent.health.unchecked[0]


def test_a_space_too_large_to_search_is_named_in_the_health():
    arm = np.arange(200) % 40
    y = np.random.default_rng(2).normal(size=200)
    health = pb.fit(CHANGE.model, arm=arm, reward=y, num_arms=40).health
    assert health.ok
    assert "modes were not looked for, since 40 latents" in health.unchecked[0]


def with_mean(mean, likelihood=dist.Normal, prior=dist.Normal):
    def model(context, reward=None):
        a = sample("a", prior(0, 1))
        b = sample("b", dist.Laplace(0, 1))
        sample("reward", likelihood(mean(a, b, context), 1), obs=reward)

    return model


def scaled(by):
    def model(arm, num_arms, reward=None):
        a = sample("a", dist.Normal())
        with numpyro.plate("arm", num_arms):
            mean = sample("mean", dist.Normal())
        sample("reward", dist.Normal(mean[arm], by(a)), obs=reward)

    return model


def over_doses(curve, prior=dist.Normal):
    def model(arm, reward=None):
        a = sample("a", prior())
        height = sample("height", dist.Normal())
        sample("reward", dist.Normal(height * curve(jnp.exp(a), arm), 1), obs=reward)

    return model


def two_bumps():
    return dist.MixtureSameFamily(
        dist.Categorical(logits=jnp.zeros(2)), dist.Normal(DOSES[:2], 0.1)
    )


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (with_mean(lambda a, b, x: a + b * x), "Proved to have one mode"),
        (with_mean(lambda a, b, x: a + b * jnp.sin(x), dist.Logistic), "Proved to have one mode"),
        (with_mean(lambda a, b, x: a + b * x, dist.Cauchy), "Searched"),
        (with_mean(lambda a, b, x: a + b * x, prior=dist.Cauchy), "Searched"),
        (with_mean(lambda a, b, x: a * b * x), "Searched"),
        (with_mean(lambda a, b, x: a + jnp.abs(b) * x), "Searched"),
        (with_mean(lambda a, b, x: a + jnp.cos(b) * x), "Searched"),
        (with_mean(lambda a, b, x: a + (x > b)), "Searched"),
        (scaled(lambda a: a**2 + 1), "Searched"),
        (scaled(jnp.exp), "Sampled: a.\n'a' is not collapsed"),
        (over_doses(lambda a, arm: a * DOSES[arm]), "Sampled: a.\n'a' is not collapsed"),
        (over_doses(lambda a, arm: a * DOSES[arm], two_bumps), "Searched"),
        (over_doses(lambda a, arm: jnp.exp(-a * DOSES[arm])), "Searched"),
        (over_doses(lambda a, arm: jnp.tanh(a * DOSES)[arm]), "Searched"),
        (over_doses(lambda a, arm: 1 / (a + DOSES[arm])), "Searched"),
        (over_doses(lambda a, arm: DOSES[arm] ** a), "Searched"),
        (over_doses(lambda a, arm: jax.checkpoint(jnp.sin)(a)), "Searched"),
        (hard.centred, "Non-centred, as far as their data is weak: log_rate[3]"),
    ],
)
def test_only_a_proof_or_a_plain_hierarchy_spares_the_search(model, said):
    inputs = {"context": 1.0} if "context" in model.__code__.co_varnames else {}
    assert said in str(pb.explain(model, num_arms=3, **inputs))


@pytest.mark.verify
@pytest.mark.slow
def test_an_arm_with_no_rows_keeps_a_uniform_prior():
    x = np.linspace(0, 6, 30)
    posterior = hard.fitted(CASES["waves"], np.zeros(30, int), x, np.sin(13 * x), seed=0)
    assert follows(posterior.sample(2000, seed=0)["frequency"][:, 2], stats.uniform(1, 19))
