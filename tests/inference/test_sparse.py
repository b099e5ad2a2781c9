"""The step "stay sparse", against closed forms, a Kalman filter and plain NUTS."""

import functools
import pathlib
import pickle

import jax
import jax.numpy as jnp
import large
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from large import ARMS, DAYS, amounts, clicks, normals, visits
from scipy import special, stats

import ppl_bandits as pb
from ppl_bandits.inference.sparse.fitting import fit_at

TODAY = {"day": DAYS - 1}


def sparse_plan(model, data):
    return "Sparse:" in str(pb.explain(model, **data))


def assert_exact(posterior, model, data):
    """Compare draws with the closed form, in every latent and along random directions."""
    mean, covariance = large.exact_posterior(model, data)
    draws = posterior.sample(4000, seed=0)
    names = posterior._fitted.model.shapes
    z = np.hstack([draws[name].reshape(4000, -1) for name in names])
    white = np.linalg.solve(np.linalg.cholesky(covariance), (z - mean).T)
    # Five standard errors, for some hundreds of latents.
    assert np.abs(white.mean(1)).max() < 5 / 4000**0.5
    assert np.abs(white.std(1) - 1).max() < 5 / 8000**0.5


def assert_close(found, reference):
    """The limits of `close` in `compare_posteriors`, for each latent."""
    for name, draws in reference.items():
        assert np.max(np.abs(found[name].mean(0) - draws.mean(0)) / draws.std(0)) < 0.25, name
        assert np.max(np.abs(np.log(found[name].std(0) / draws.std(0)))) < np.log(1.25), name


def head(data, rows):
    arm, context, reward = jax.tree.map(
        lambda x: x[rows], (data["arm"], data["context"], data["reward"])
    )
    return {"arm": arm, "reward": reward, "context": context}


def played(model, data, at_once, **options):
    """Return an agent that has learnt some rows together, and the rest in fives."""
    agent = pb.Agent(pb.Thompson(model), range(data["num_arms"]), **options)
    agent.learn(**head(data, slice(at_once)))
    for start in range(at_once, len(data["arm"]), 5):
        agent.learn(**head(data, slice(start, start + 5)))
    return agent


@pytest.mark.both_stacks
@pytest.mark.verify(but=["from_a_start", "sampled_in_a_scan"])
@pytest.mark.parametrize("levels", large.WALKS, ids=lambda levels: levels.__name__)
def test_a_walk_is_exact_however_it_is_written(levels):
    model = large.drifting(levels)
    data = large.drifting_rows()
    assert "is banded" in str(pb.explain(model, **data))
    assert_exact(pb.fit(model, **data), model, data)


def test_a_walk_is_sparse_in_a_fit_that_is_not_told_the_number_of_arms():
    def model(arm, context, reward=None):
        amounts(normals("steps", [ARMS, DAYS]).cumsum(1)[arm, context["day"]], reward)

    assert sparse_plan(model, head(large.drifting_rows(), slice(None)))


def regions_and_users(arm, context, num_arms, reward=None):
    region = normals("region", [12])
    user = normals("user", [150, num_arms], 0.5)
    slope = normals("slope", [num_arms, 2])
    level = region[context["region"]] + user[context["user"], arm]
    amounts(level + (slope[arm] * context["x"]).sum(-1), reward)


def correlated_slopes(arm, context, num_arms, reward=None):
    prior = dist.MultivariateNormal(normals("mean", [2]), np.array([[1.0, 0.6], [0.6, 1.0]]))
    with numpyro.plate("users", 150):
        own = numpyro.sample("own", prior)
    amounts((own[context["user"]] * context["x"]).sum(-1) + 0.1 * arm, reward)


def described_users(arm, context, num_arms, reward=None):
    traits = np.random.default_rng(0).normal(size=(300, 4))
    effect = traits @ normals("weights", [4]) + 0.3 * normals("own", [300])
    known = context["region"] > 0
    amounts(jnp.where(known, effect[2 * context["user"] + arm], 0.0), reward)


def flat_and_lognormal(arm, context, num_arms, reward=None):
    cell = normals("cell", [300]) + normals("mean", [])
    level = jnp.take(cell, arm * 150 + context["user"])
    with numpyro.handlers.scale(scale=1.0 + context["region"]):
        numpyro.sample("reward", dist.LogNormal(level, 0.5), obs=reward)


@pytest.mark.filterwarnings("ignore::ppl_bandits.ModelWarning")  # one table serves every model
@pytest.mark.verify
@pytest.mark.parametrize(
    "model", [regions_and_users, correlated_slopes, described_users, flat_and_lognormal]
)
def test_blocks_that_share_a_few_latents_are_exact(model):
    rng = np.random.default_rng(0)
    context = {
        "region": rng.integers(12, size=500),
        "user": rng.integers(150, size=500),
        "x": rng.normal(size=(500, 2)),
    }
    data = {"arm": rng.integers(2, size=500), "context": context, "num_arms": 2}
    data["reward"] = rng.lognormal(size=500)
    assert sparse_plan(model, data)
    assert_exact(pb.fit(model, **data), model, data)


def test_a_live_walk_stays_exact_row_by_row_and_after_a_load_and_a_new_arm(tmp_path):
    model = large.drifting()
    data = large.drifting_rows()
    agent = played(model, data, at_once=400)
    assert_exact(agent.posterior, model, data)
    agent.save(tmp_path / "agent.zip")
    loaded = pb.Agent.load(tmp_path / "agent.zip", pb.Thompson(model))
    assert [loaded.choose(TODAY).arm for _ in range(30)] == [
        agent.choose(TODAY).arm for _ in range(30)
    ]
    loaded.add_arm(ARMS)
    assert_exact(pickle.loads(pickle.dumps(loaded.posterior)), model, data | {"num_arms": ARMS + 1})


def test_a_released_agent_keeps_the_plan_that_it_learnt_under(tmp_path):
    """The release gave these 1,103 latents to diagonal Laplace, which keeps no rows."""
    policy = pb.Thompson(large.catalogue(clicks))
    path = pathlib.Path(__file__).parents[1] / "fixtures" / "format-2" / "catalogue.agent"
    pb.Agent.load(path, policy).save(tmp_path / "again.agent")
    weights = pb.Agent.load(tmp_path / "again.agent", policy).posterior.sample(4000)["weights"]
    # As the release printed them.
    np.testing.assert_allclose(weights.mean(0), [-1.253, -0.737, 0.308], atol=0.015)
    np.testing.assert_allclose(weights.std(0), [0.169, 0.166, 0.166], atol=0.01)


def test_a_released_agent_keeps_its_one_block_where_the_arms_are_now_proved_apart():
    path = pathlib.Path(__file__).parents[1] / "fixtures" / "format-2" / "two_lookups.agent"
    agent = pb.Agent.load(path, pb.Thompson(large.in_two_lookups, pb.Conjugate()))
    weights = agent.posterior.sample(4000)["weights"][:, 1, 7]  # which has had one reward of 2
    assert (weights.mean(), weights.var()) == pytest.approx((1.6, 0.2), abs=0.03)


def test_propensities_follow_the_joint_posterior_of_the_arms():
    model = large.drifting()
    data = large.drifting_rows()
    mean, covariance = large.exact_posterior(model, data)
    first = np.arange(ARMS) * DAYS
    levels = np.random.default_rng(0).multivariate_normal(
        mean[first], covariance[np.ix_(first, first)], 10**5
    )
    agent = played(model, data, at_once=600)
    chosen = agent.choose_many({"day": np.zeros(2000, int)})["arm"]
    shares = np.bincount(chosen, minlength=ARMS) / 2000
    assert np.abs(shares - np.bincount(levels.argmax(1), minlength=ARMS) / 10**5).max() < 0.05


def log_evidence(data, step):
    """The Kalman filter's, for each of some step sizes."""
    total = np.zeros_like(step)
    for arm in range(ARMS):
        own = data["arm"] == arm
        mean = np.zeros_like(step)
        variance = np.zeros_like(step)
        yesterday = -1
        for day, reward in zip(data["context"]["day"][own], data["reward"][own], strict=True):
            variance = variance + (day - yesterday) * step**2
            total += stats.norm.logpdf(reward, mean, np.sqrt(variance + 0.25))
            gain = variance / (variance + 0.25)
            mean = mean + gain * (reward - mean)
            variance = (1 - gain) * variance
            yesterday = day
    return total


@pytest.mark.verify(but=["cumsum-live"])
@pytest.mark.parametrize("live", [False, True], ids=["fit", "live"])
@pytest.mark.parametrize("levels", [large.walk, large.cumsum], ids=["walk", "cumsum"])
def test_a_learnt_step_size_has_the_posterior_of_a_kalman_filter(levels, live):
    model = large.drifting(levels, step=None)
    data = large.drifting_rows()
    posterior = played(model, data, at_once=500).posterior if live else pb.fit(model, **data)
    grid = np.linspace(0.01, 0.5, 400)
    weight = special.softmax(log_evidence(data, grid) + stats.halfnorm.logpdf(grid, scale=0.3))
    mean = weight @ grid
    sd = np.sqrt(weight @ (grid - mean) ** 2)
    step = posterior.sample(4000, seed=0)["step"]
    # Three standard errors, for draws that are worth 25 live and 300 in a fit.
    worth = 25 if live else 300
    assert abs(step.mean() - mean) < 3 * sd / worth**0.5
    assert abs(step.std() / sd - 1) < 3 / (2 * worth) ** 0.5


@pytest.mark.verify
def test_rounding_does_not_favour_a_step_size_near_zero():
    agent = played(large.drifting(large.walk, step=None), large.drifting_rows(rows=2), at_once=2)
    snapshot = agent._worker.store.snapshot

    @jax.jit
    def densities(state, log_steps):
        origin = 0.01 * jnp.sin(jnp.arange(ARMS * DAYS))
        at = functools.partial(fit_at, snapshot.bound.policy.model, state.history, None)
        return jax.vmap(lambda scales: at(scales, origin).log_density)(log_steps[:, None])

    with jax.enable_x64():
        found = np.asarray(densities(snapshot.state.posterior, np.arange(-6.0, -60, -1)))
    # Two rows cannot tell such steps apart, so the density is the prior's, of slope 1 in the log.
    np.testing.assert_allclose(np.diff(found[:3]), -1, atol=0.1)
    assert (np.diff(found) < -0.9).all()


def rates_then_lookup(arm, context, num_arms, reward=None):
    rate = numpyro.deterministic("rate", jax.nn.sigmoid(large.cumsum(num_arms, DAYS, 0.15)))
    numpyro.sample("reward", dist.Bernoulli(rate[arm, context["day"]]), obs=reward)


def own_steps_and_noise(arm, context, num_arms, reward=None):
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))
    with numpyro.plate("arm", num_arms):
        step = numpyro.sample("step", dist.LogNormal(-2.0, 0.5))
        level = step[:, None] * jnp.cumsum(
            numpyro.sample("z", dist.Normal().expand([DAYS]).to_event()), 1
        )
    numpyro.sample("reward", dist.Normal(level[arm, context["day"]], noise), obs=reward)


NOT_GAUSSIAN = {
    "clicks": (rates_then_lookup, large.drifting_rows(clicks)),
    "visits": (large.drifting(large.walk, visits), large.drifting_rows(visits)),
    "catalogue": (large.catalogue(clicks), large.catalogue_rows(clicks)),
    "step": (large.drifting(large.cumsum, clicks, step=None), large.drifting_rows(clicks, 1500)),
    "scales": (own_steps_and_noise, large.drifting_rows()),
}


@pytest.mark.slow
@pytest.mark.verify
@pytest.mark.parametrize("name", NOT_GAUSSIAN)
def test_a_fit_agrees_with_plain_nuts_and_so_does_an_agent(name):
    model, data = NOT_GAUSSIAN[name]
    assert sparse_plan(model, data)
    reference = pb.fit(model, pb.NUTS(), **data).sample(4000, seed=0)
    assert_close(pb.fit(model, **data).sample(4000, seed=0), reference)
    live = played(model, data, at_once=len(data["arm"]) * 5 // 6).posterior.sample(4000, seed=0)
    # An agent keeps few draws of the scales, which have a test of their own.
    assert_close(live, {name: x for name, x in reference.items() if name not in ("step", "noise")})


@pytest.mark.verify
def test_a_weight_that_thousands_of_skewed_latents_share_is_not_biased():
    """Laplace puts it several sd off. Each arm has two rows, so quadrature gives the truth."""
    rng = np.random.default_rng(0)
    arms = 3000
    wins = rng.binomial(2, special.expit(rng.normal(-1.5, 1.0, arms)))
    reward = (np.arange(2) < wins[:, None]).ravel()
    agent = pb.Agent(pb.Thompson(large.catalogue(clicks)), range(arms))
    agent.learn(np.repeat(np.arange(arms), 2), reward, np.ones((2 * arms, 1)))
    grid = np.linspace(-2, -1, 401)
    points, weights = np.polynomial.hermite_e.hermegauss(40)
    rate = special.expit(grid[:, None] + points)
    each = np.log([stats.binom.pmf(count, 2, rate) @ weights for count in range(3)])
    weight = special.softmax(np.bincount(wins) @ each + stats.norm.logpdf(grid))
    mean = weight @ grid
    sd = np.sqrt(weight @ (grid - mean) ** 2)
    drawn = agent.posterior.sample(2000, seed=0)["weights"]
    assert abs(drawn.mean() - mean) < 0.25 * sd
    assert 0.8 < drawn.std() / sd < 1.25


def _wide_priors(likelihood, arm, num_arms, reward=None):
    likelihood(normals("level", [num_arms], 10.0)[arm] + normals("shared", [], 1e-3), reward)


@pytest.mark.verify
@pytest.mark.filterwarnings("ignore::ppl_bandits.ModelWarning")
@pytest.mark.parametrize("likelihood", [clicks, visits], ids=["clicks", "visits"])
def test_levels_with_no_event_under_a_wide_prior_have_their_skew(likelihood):
    events = np.tile([0, 0, 1, 30], 75)
    trials = np.tile([1, 100, 100, 100], 75)
    model = functools.partial(_wide_priors, likelihood)
    posterior = pb.fit(model, arm=np.arange(300), reward=events, trials=trials, num_arms=300)
    levels = posterior.sample(1000, seed=0)["level"]
    grid = np.linspace(-60, 60, 24001)
    total = np.logaddexp(0, grid) if likelihood is clicks else np.exp(grid)
    for kind in range(4):
        density = special.softmax(events[kind] * grid - trials[kind] * total - grid**2 / 200)
        shares = np.array([0.05, 0.5, 0.9, 0.99])
        edges = np.interp(shares, density.cumsum(), grid)
        below = (levels[:, kind::4, None] < edges).mean((0, 1))
        # As errors in the normal quantile, so that the tails count as much as the middle.
        assert np.abs(special.ndtri(below) - special.ndtri(shares)).max() < 0.2


@pytest.mark.parametrize("how", ["trials", "sorted", "clicks first"])
def test_a_day_of_counts_gives_the_posterior_of_a_fit_in_any_order(how):
    rng = np.random.default_rng(0)
    arm = np.tile(np.arange(ARMS), 31)
    day = np.repeat(np.arange(31), ARMS)
    wins = rng.binomial(1000, 0.2 + 0.1 * arm)
    agent = pb.Agent(pb.Thompson(rates_then_lookup), range(ARMS))
    agent.learn(arm[:-ARMS], wins[:-ARMS], {"day": day[:-ARMS]}, trials=1000)
    today = {"day": day[-ARMS:]}
    if how == "trials":
        agent.learn(arm[-ARMS:], wins[-ARMS:], today, trials=1000)
    elif how == "sorted":
        reward = (np.arange(1000) < wins[-ARMS:, None]).ravel()
        agent.learn(np.repeat(arm[-ARMS:], 1000), reward, {"day": np.full(len(reward), 30)})
    else:
        agent.learn(arm[-ARMS:], [1] * ARMS, today, weight=wins[-ARMS:])
        agent.learn(arm[-ARMS:], [0] * ARMS, today, weight=1000 - wins[-ARMS:])
    # With so many views the likelihood is Gaussian in the log odds, so a Kalman filter is exact.
    mean = np.zeros(ARMS)
    variance = np.zeros(ARMS)
    for share in wins.reshape(-1, ARMS) / 1000:
        variance += 0.15**2
        gain = variance / (variance + 1 / (1000 * share * (1 - share)))
        mean += gain * (special.logit(share) - mean)
        variance *= 1 - gain
    drawn = special.logit(agent.posterior.sample(4000, seed=0)["rate"][:, :, 30])
    assert np.abs((drawn.mean(0) - mean) / variance**0.5).max() < 0.25
    assert np.abs(drawn.std(0) / variance**0.5 - 1).max() < 0.1


def _look_alike(level, arm, context, num_arms, reward=None):
    amounts(level(normals("z", [num_arms, DAYS]), arm, context["day"]), reward)


@pytest.mark.parametrize(
    "level",
    [
        lambda z, arm, day: (z - z.mean())[arm, day],
        lambda z, arm, day: jnp.tanh(z.cumsum(1))[arm, day],
        lambda z, arm, day: z.cumsum(1)[arm, day] * z[arm, 0],
        lambda z, arm, day: (z * (jnp.arange(DAYS) <= day[:, None])[:, None]).sum((1, 2)),
    ],
    ids=["centred", "bent", "product", "all-days"],
)
def test_a_look_alike_is_not_called_sparse(level):
    assert not sparse_plan(functools.partial(_look_alike, level), large.drifting_rows())


@pytest.mark.verify
@pytest.mark.parametrize("name", ["clicks", "visits", "catalogue", "step"])
def test_calibration(name):
    learnt = large.drifting(step=None), large.drifting_rows(rows=200)
    model, data = (NOT_GAUSSIAN | {"step": learnt})[name]
    rows = {key: x for key, x in data.items() if key != "reward"}
    check = pb.calibrate(model, simulations=60 if name == "step" else 300, **rows)
    assert check.ok
    assert check.unhealthy == 0


@pytest.mark.verify
def test_regret_is_no_worse_than_under_nuts():
    model, data = NOT_GAUSSIAN["clicks"]
    env = pb.envs.FromModel(model, data["num_arms"], context=data["context"])
    policies = {"auto": pb.Thompson(model), "nuts": pb.Thompson(model, pb.NUTS())}
    result = pb.simulate(env, policies, horizon=600, runs=16, update_every=10)
    auto, nuts = result.regret.isel(step=-1).values
    gap = auto - nuts
    assert gap.mean() < 2 * gap.std(ddof=1) / 4
