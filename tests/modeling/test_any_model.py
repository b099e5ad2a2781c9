"""Discrete latents, parameters, control flow and censoring, against enumeration and formulas."""

import itertools
import pickle
import subprocess
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from checks import final, follows, is_gaussian, ridge
from jax.experimental.ode import odeint
from numpyro import sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.contrib.module import eqx_module, flax_module, random_eqx_module
from numpyro.distributions import constraints
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from scipy import optimize, special, stats

import ppl_bandits as pb
from ppl_bandits.fitting.data import read_data

RNG = np.random.default_rng(0)
ARM, X = RNG.integers(0, 3, 60), RNG.normal(size=(60, 3))
Y = X @ [0.9, 0.3, 0.0] + RNG.normal(size=60)
DOSES = np.array([1.0, 2.0, 4.0])
settings = types.ModuleType("settings")
settings.COSTS = np.array([0.0, 0.1, 0.3])


def per_arm(name, prior, num_arms):
    with numpyro.plate("arm", num_arms):
        return sample(name, prior)


def spike_and_slab(context, reward=None):
    with numpyro.plate("feature", 3):
        included, slab = sample("included", dist.Bernoulli(0.5)), sample("slab", dist.Normal())
        weights = numpyro.deterministic("weights", included * slab)
    sample("reward", dist.Normal(context @ weights), obs=reward)


@pytest.mark.both_stacks
@pytest.mark.verify(but=["Auto"])
@pytest.mark.parametrize("method", [pb.Auto(), pb.NUTS(num_samples=2500)], ids=["Auto", "NUTS"])
def test_inclusion_probabilities_match_enumeration(method):
    cases = np.array(list(itertools.product([0, 1], repeat=3)))
    covariances = (np.eye(60) + (X * case) @ X.T for case in cases)
    chances = special.softmax([stats.multivariate_normal.logpdf(Y, cov=c) for c in covariances])
    posterior = pb.fit(spike_and_slab, method, context=X, reward=Y, progress=False)
    draws = posterior.sample(4000)
    assert draws["included"].dtype == int
    np.testing.assert_allclose(draws["included"].mean(0), chances @ cases, atol=0.05)
    np.testing.assert_array_equal(draws["weights"], draws["included"] * draws["slab"])
    assert posterior.to_arviz().posterior["weights"].dims == ("chain", "draw", "feature")


@pytest.mark.verify
def test_a_long_range_and_an_unbounded_count_match_enumeration():
    def model(context, reward=None):
        change, rise = (
            sample("change", dist.DiscreteUniform(0, 299)),
            sample("rise", dist.Poisson(3)),
        )
        sample("reward", dist.Normal(rise * (context >= change), 4.0), obs=reward)

    day = np.arange(0, 300, 5)
    y = 3.0 * (day >= 200) + 4 * np.random.default_rng(0).normal(size=60)
    change, rise = np.meshgrid(np.arange(300), np.arange(20))
    means = rise[..., None] * (day >= change[..., None])
    chances = special.softmax(
        stats.norm.logpdf(y, means, 4).sum(-1) + stats.poisson.logpmf(rise, 3)
    )
    draws = pb.fit(model, context=day, reward=y, progress=False).sample(4000)
    for name, grid in {"change": change, "rise": rise}.items():
        mean = (chances * grid).sum()
        sd = np.sqrt((chances * (grid - mean) ** 2).sum())
        assert abs(draws[name].mean() - mean) < 0.15 * sd
        assert draws[name].std() == pytest.approx(sd, rel=0.15)


@pytest.mark.parametrize("method", [pb.Laplace(), pb.SVI(), pb.SMC(), pb.Langevin()])
def test_methods_without_gibbs_steps_refuse_a_discrete_latent(method):
    with pytest.raises(ValueError, match=r"'included' is discrete.*Auto"):
        pb.fit(spike_and_slab, method, context=X, reward=Y)


def positive(name):
    return numpyro.param(name, 1.0, constraint=constraints.positive)


def maximum(log_evidence, size):
    found = optimize.minimize(
        lambda x: -log_evidence(*np.exp(x)), np.zeros(size), method="Nelder-Mead", tol=1e-8
    )
    return np.exp(found.x)


@pytest.mark.verify
def test_kernel_scales_maximise_the_exact_evidence():
    def kernel(length, xp):
        return xp.exp(-((np.arange(12)[:, None] - np.arange(12)) ** 2) / length**2) + 1e-3 * np.eye(
            12
        )

    def model(arm, reward=None):
        f = sample("f", dist.MultivariateNormal(0.0, kernel(positive("length"), jnp)))
        sample("reward", dist.Normal(f[arm], positive("noise")), obs=reward)

    arm = np.arange(60) % 12
    y = np.sin(arm / 2) + 0.3 * np.random.default_rng(0).normal(size=60)

    def log_evidence(length, noise):
        covariance = kernel(length, np)[np.ix_(arm, arm)] + noise**2 * np.eye(60)
        return stats.multivariate_normal.logpdf(y, cov=covariance)

    length, noise = maximum(log_evidence, 2)
    posterior = pickle.loads(pickle.dumps(pb.fit(model, arm=arm, reward=y)))
    assert posterior.params == pytest.approx({"length": length, "noise": noise}, rel=1e-3)
    exact = ridge(np.eye(12)[arm], y, noise, kernel(length, np))
    assert is_gaussian(posterior.sample(4000)["f"], *exact)
    predicted = posterior.predict(4000, arm=[3])
    assert follows((predicted["reward"] - predicted["value"])[:, 0], stats.norm(0, noise))


def test_a_scale_beside_a_conjugate_variance_maximises_the_exact_evidence():
    def model(context, reward=None):
        sd = jnp.sqrt(sample("variance", dist.InverseGamma(2.0, 1.0)))
        w = sample("w", dist.Normal(0.0, positive("scale") * sd).expand([3]))
        sample("reward", dist.Normal(context @ w, sd), obs=reward)

    def log_evidence(scale):
        return stats.multivariate_t.logpdf(Y, shape=(np.eye(60) + scale**2 * X @ X.T) / 2, df=4)

    found = pb.fit(model, pb.Conjugate(), context=X, reward=Y).params["scale"]
    assert found == pytest.approx(maximum(log_evidence, 1)[0], rel=1e-3)


def test_empirical_bayes_on_counts_with_a_learnt_exposure():
    def model(arm, context, num_arms, reward=None):
        rate = per_arm("rate", dist.Gamma(positive("shape"), positive("inverse")), num_arms)
        sample("reward", dist.Poisson(rate[arm] * positive("lift") ** context), obs=reward)

    rng = np.random.default_rng(0)
    arm, x = np.arange(60) // 4, np.arange(60) % 2
    y = rng.poisson(rng.gamma(3, 1, 15)[arm] * 2.0**x)

    def log_evidence(shape, inverse, lift):
        totals = stats.nbinom.logpmf(np.bincount(arm, y), shape, inverse / (inverse + 2 + 2 * lift))
        return totals.sum() + stats.binom.logpmf(y @ x, y.sum(), lift / (1 + lift))

    found = pb.fit(model, arm=arm, context=x, reward=y, num_arms=15).params
    expected = dict(zip(("shape", "inverse", "lift"), maximum(log_evidence, 3), strict=True))
    assert found == pytest.approx(expected, rel=1e-3)


def test_a_parameter_of_an_inexact_model_nearly_maximises_the_evidence():
    def model(arm, num_arms, reward=None):
        logit = per_arm("logit", dist.Normal(0.0, positive("spread")), num_arms)
        sample("reward", dist.Binomial(30, logits=logit[arm]), obs=reward)

    rng, grid = np.random.default_rng(0), np.linspace(-8, 8, 2001)
    y = rng.binomial(30, special.expit(0.6 * rng.normal(size=20)))
    likelihood = stats.binom.pmf(y[:, None], 30, special.expit(grid))
    (spread,) = maximum(lambda sd: np.log(likelihood @ stats.norm.pdf(grid, 0, sd)).sum(), 1)
    posterior = pb.fit(model, arm=np.arange(20), reward=y, num_arms=20)
    assert posterior.params["spread"] == pytest.approx(spread, rel=0.02)


@pytest.mark.both_stacks
@pytest.mark.verify
def test_the_default_reparameterisation_keeps_the_authors_latent():
    @numpyro.handlers.reparam(config={"mean": LocScaleReparam()})
    def model(arm, num_arms, reward=None):
        sample(
            "reward", dist.Normal(per_arm("mean", dist.Normal(1.0, 2.0), num_arms)[arm]), obs=reward
        )

    posterior = pb.fit(model, arm=ARM, reward=Y, num_arms=3)
    assert list(posterior.params) == ["mean_centered"]
    exact = ridge(np.eye(3)[ARM], Y, 1.0, 4 * np.eye(3), 1.0)
    assert is_gaussian(posterior.sample(4000)["mean"], *exact)
    assert posterior.to_arviz().posterior["mean"].dims == ("chain", "draw", "arm")


def test_an_evidence_with_no_finite_value_is_reported():
    def model(arm, reward=None):
        sample(
            "reward",
            dist.Normal(sample("w", dist.Normal()) * jnp.sqrt(positive("p") - arm)),
            obs=reward,
        )

    with pytest.warns(pb.InferenceWarning):
        problems = pb.fit(model, arm=ARM, reward=Y).health.problems
    assert any("not finite" in problem for problem in problems)


@pytest.mark.verify
def test_a_flax_layer_learns_features():
    linen = pytest.importorskip("flax.linen", exc_type=ImportError)

    def model(context, reward=None):
        hidden = jnp.tanh(flax_module("net", linen.Dense(1), input_shape=(3,))(context))
        sample("reward", dist.Normal(sample("w", dist.Normal()) * hidden[:, 0], 0.05), obs=reward)

    posterior = pb.fit(model, context=X, reward=np.tanh(X @ [1.0, -2.0, 0.0]))
    kernel = posterior.params["net$params"]["kernel"][:, 0]
    np.testing.assert_allclose(kernel * np.sign(kernel[0]), [1, -2, 0], atol=0.05)


def test_a_module_with_priors_leaves_no_parameter():
    layer = eqx.nn.Linear(3, 1, use_bias=False, key=jax.random.key(0))

    def model(context, reward=None):
        mean = jax.vmap(random_eqx_module("net", layer, dist.Normal()))(context)
        sample("reward", dist.Normal(mean[:, 0]), obs=reward)

    posterior = pb.fit(model, pb.Conjugate(), context=X, reward=Y)
    assert posterior.params == {}
    assert is_gaussian(posterior.sample(4000)["net/weight"][:, 0], *ridge(X, Y, 1.0, np.eye(3)))


def autoregression(step):
    def one_day(before, _):
        level = sample("level", dist.Normal(step(before), 0.5))
        return level, level

    return scan(one_day, 0.0, None, length=5)[1]


def test_a_linear_autoregression_is_exact():
    def model(context, reward=None):
        sample("reward", dist.Normal(autoregression(lambda x: 0.8 * x)[context]), obs=reward)

    day, root = np.arange(60) % 4, np.linalg.inv(2 * (np.eye(5) - 0.8 * np.eye(5, k=-1)))
    draws = pb.fit(model, pb.Conjugate(), context=day, reward=Y).sample(4000)["level"]
    assert is_gaussian(draws, *ridge(np.eye(5)[day], Y, 1.0, root @ root.T))


def carried_on(bend):
    """A loop that bends a latent only after it has passed through two carries."""
    w = sample("w", dist.Normal())
    return jax.lax.scan(lambda c, _: ((c[0], c[0], bend(c[1])), c[2]), (w, 0.0, 0.0), length=5)[1]


def branching():
    scale = sample("scale", dist.HalfNormal())
    wide, narrow = (
        lambda _, s=s: sample("x", dist.Uniform(-s, s).expand([5])) for s in (scale, 1 / scale)
    )
    return cond(scale > 1, wide, narrow, None)


@pytest.mark.both_stacks
@pytest.mark.verify
@pytest.mark.parametrize(
    ("series", "exact"),
    [
        (lambda: autoregression(jnp.tanh), False),
        (lambda: carried_on(jnp.negative), True),
        (lambda: carried_on(jnp.square), False),
        (branching, False),
    ],
)
def test_control_flow_has_the_density_that_numpyro_gives_it(series, exact, float64):
    def model(context, reward=None):
        sample("reward", dist.Normal(series()[context]), obs=reward)

    data = {"context": np.arange(60) % 5, "reward": Y}
    assert pb.explain(model, **data).exact == exact
    read, batch, *_ = read_data(model, data)
    ours = jax.jit(
        lambda z: (
            x := read.constrain(z),
            read.log_density(read.shapes, x) + read.log_likelihood(z, batch),
        )
    )
    theirs = jax.jit(lambda latents: log_density(model, (), data, latents)[0])
    for sign in (-1, 1):
        latents, density = ours(sign * np.linspace(0.5, 1, read.dim))
        assert density == pytest.approx(theirs(latents))


def test_an_ode_over_a_numpy_grid_has_a_gradient(float64):
    def model(arm, reward=None):
        path = odeint(lambda x, t, k: -k * x, 1.0, jnp.asarray(DOSES), sample("k", dist.Normal()))
        sample("reward", dist.Normal(path[arm]), obs=reward)

    read, batch, *_ = read_data(model, {"arm": [2], "reward": [0.0]})
    assert jax.jit(jax.grad(read.log_likelihood))(jnp.zeros(1), batch)[0] == pytest.approx(
        3, rel=1e-5
    )
    with pytest.raises(ValueError, match="second derivatives"):
        pb.fit(model, pb.Laplace(), arm=[2], reward=[0.0])


def by_distribution(rate, reward):
    if reward is not None:
        waiting = dist.RightCensoredDistribution(dist.Exponential(rate), ~reward["event"])
        sample("wait", waiting, obs=reward["time"])


def by_factor(rate, reward):
    numpyro.factor("wait", reward["event"] * jnp.log(rate) - rate * reward["time"])


def by_mask(rate, reward):
    sample("time", dist.Exponential(rate), obs=reward["time"], obs_mask=reward["event"])
    if reward["time"] is not None:
        numpyro.factor("survival", -rate * reward["time"] * ~reward["event"])


def censored(likelihood):
    def model(arm, num_arms, reward=None):
        rate = per_arm("rate", dist.Gamma(2.0, 1.0), num_arms)
        numpyro.deterministic("value", rate[arm])
        likelihood(rate[arm], reward)

    return model


@pytest.mark.verify
@pytest.mark.parametrize("likelihood", [by_distribution, by_factor, by_mask])
def test_an_agent_learns_censored_times(likelihood):
    time = np.random.default_rng(0).exponential(size=200).clip(max=1)
    reward, model = {"time": time, "event": time < 1}, censored(likelihood)
    assert "not played" not in repr(pb.explain(model, reward=reward, num_arms=1))
    agent = pb.Agent(pb.Thompson(model, pb.Laplace()), ["a"])
    agent.learn(["a"] * 200, reward)
    exact = stats.gamma(2 + (time < 1).sum(), scale=1 / (1 + time.sum()))
    assert agent.summary()["mean"]["a"] == pytest.approx(exact.mean(), abs=0.1 * exact.std())
    if likelihood is not by_factor:
        with pytest.raises(ValueError, match=r"reward\['event'\] as a flag"):
            agent.observe(agent.choose().id, {"time": 1.0, "event": 0.5})


def test_a_flag_cannot_be_drawn():
    with pytest.raises(ValueError, match=r"pb\.Environment"):
        pb.envs.FromModel(censored(by_factor), 2)


@pytest.mark.both_stacks
@pytest.mark.parametrize(
    "table",
    [
        lambda arm: DOSES[arm] - settings.COSTS[arm],
        lambda arm: (np.exp(np.log(DOSES / DOSES.max())) * 4 - settings.COSTS).take(arm, 0),
        lambda arm: np.array([[1.0, 0], [1.9, 0], [3.7, 0]])[:, :1][arm, 0],
    ],
)
def test_a_numpy_table_can_be_indexed_by_the_arm(table):
    def model(arm, reward=None):
        sample("reward", dist.Normal(sample("w", dist.Normal()) * table(arm)), obs=reward)

    mean, covariance = ridge(np.array([[1.0], [1.9], [3.7]])[ARM], Y, 1.0, np.eye(1))
    means, sds = pb.fit(model, arm=ARM, reward=Y).moments()
    assert (means["w"], sds["w"] ** 2) == pytest.approx((mean[0], covariance[0, 0]))
    with pytest.raises(ValueError, match="out of range"):
        pb.fit(model, arm=[3], reward=[0.0])


def test_predictions_read_new_rows_as_the_fit_read_its_own():
    def model(arm, context, num_arms, reward=None):
        mean = per_arm("mean", dist.Normal(), num_arms)[arm] + DOSES[context["size"]] * context["x"]
        numpyro.deterministic("value", mean)
        first = reward["first"]
        sample("first", dist.Normal(mean), obs=first)
        sample("second", dist.Normal(mean if first is None else first, 0.01), obs=reward["second"])

    context = pd.DataFrame({"size": ["s", "l"], "x": [1, 2]})
    posterior = pb.fit(
        model,
        arm=["b", "a"],
        context=context,
        reward={"first": [1.0, 2.0], "second": [1.0, 2.0]},
        arms=["a", "b"],
        categories={"size": ["s", "m", "l"]},
    )
    new = pd.DataFrame({"x": [0.5, 1.0, 0.0], "size": ["l", "m", "s"]})
    found = posterior.predict(2000, 3, arm=["b", "b", "a"], context=new)
    np.testing.assert_allclose(
        found["value"], posterior.sample(2000, 3)["mean"][:, [1, 1, 0]] + [2, 2, 0]
    )
    assert follows((found["first"] - found["value"]).ravel(), stats.norm())
    assert follows((found["second"] - found["first"]).ravel(), stats.norm(0, 0.01))
    for given, message in [
        ({"arm": ["a"] * 3}, "needs 'context'"),
        ({"arm": ["c"] * 3, "context": new}, "unknown"),
        ({"arm": ["a"] * 3, "context": new[["x"]]}, "lacks the column 'size'"),
        ({"arm": ["a"] * 3, "context": new, "features": X[:3]}, "leave features out"),
    ]:
        with pytest.raises(ValueError, match=message):
            posterior.predict(**given)


def test_a_history_serves_a_users_method():
    class Mean(pb.Inference):
        def init(self, model, plan, key):
            return pb.extend.History.empty(plan)

        def update(self, model, state, batch, fade, key):
            return state.extend(batch, fade), {}

        def sample(self, model, state, key):
            slope = jax.grad(lambda z: state.log_posterior(model, z))
            zero = jnp.zeros(model.dim)
            return model.constrain(slope(zero) / (slope(zero) - slope(zero + 1)))

    agent = pb.Agent(pb.Thompson(pb.models.gaussian, Mean()), ["a"])
    agent.learn(["a"] * 3000, np.ones(3000))
    assert agent.summary()["mean"]["a"] == pytest.approx(3000 / 3001)


def test_refusals_name_their_own_cause():
    def marginal(context, reward=None):
        kernel = jnp.exp(-((context[:, None] - context) ** 2) / sample("length", dist.LogNormal()))
        sample("reward", dist.MultivariateNormal(0.0, kernel + jnp.eye(len(context))), obs=reward)

    def correlated(context, reward=None):
        w = sample("w", dist.MultivariateNormal(0.0, scale_tril=sample("L", dist.LKJCholesky(3))))
        sample("reward", dist.Normal(context @ w), obs=reward)

    def flat(context, reward=None):
        sample(
            "reward",
            dist.Normal(context * sample("w", dist.ImproperUniform(constraints.real, (), ()))),
            obs=reward,
        )

    with pytest.raises(ValueError, match=r"marginal Gaussian process.*Normal\(f\[arm\]"):
        pb.explain(marginal, context=X[:, 0], reward=Y)
    text = repr(pb.explain(correlated, context=X))
    assert "covariance is learnt through the matrix 'L'" in text
    assert "unknown scale" not in text
    assert "not played. The model has an improper prior" in repr(pb.explain(flat, context=X[:, 0]))
    with pytest.warns(pb.InferenceWarning) as caught:
        pb.fit(pb.models.hierarchical_bernoulli, pb.Laplace(), arm=ARM, reward=Y > 0, num_arms=3)
    assert not any("full covariance" in str(warning.message) for warning in caught)


NET = eqx.nn.Linear(1, 2, key=jax.random.key(0))


def with_row_latents(arm, context, num_arms, reward=None):
    mean = per_arm("mean", dist.Normal(), num_arms)[arm]
    loud = sample("loud", dist.Bernoulli(0.2 + 0 * mean))
    sample("reward", dist.Normal(sample("effect", dist.Normal(mean, 0.2 + loud)), 0.3), obs=reward)


def with_shared_class(arm, context, num_arms, reward=None):
    best = sample("best", dist.Categorical(logits=jnp.zeros(num_arms)))
    level = autoregression(lambda x: 0.5 * x)[0] + sample("lift", dist.HalfNormal(2.0)) * (
        arm == best
    )
    sample("reward", dist.Normal(level, 0.5), obs=reward)


def with_network(arm, context, num_arms, reward=None):
    hidden = jnp.tanh(1 + jax.vmap(eqx_module("net", NET))(context[:, None]))
    w = per_arm("w", dist.Normal().expand([2]).to_event(1), num_arms)
    sample("reward", dist.Normal((hidden * w[arm]).sum(-1), positive("noise")), obs=reward)


def with_factor(arm, context, num_arms, reward=None):
    mean = numpyro.deterministic("value", per_arm("mean", dist.Normal(), num_arms)[arm])
    numpyro.factor("fit", -2 * (reward - mean) ** 2)


def truth(arm, context, reward=None):
    sample("reward", dist.Normal(sample("gap", dist.Normal()) * (arm == 1), 0.5), obs=reward)


@pytest.mark.verify
@pytest.mark.parametrize("model", [with_row_latents, with_shared_class, with_network, with_factor])
def test_each_kind_is_served_saved_and_simulated(model, tmp_path):
    policy, rng = pb.Thompson(model), np.random.default_rng(0)
    agent = pb.Agent(policy, ["a", "b", "c"], propensities=False)
    for _ in range(60):
        decision = agent.choose(context=rng.normal())
        agent.observe(decision.id, rng.normal(2 * (decision.arm == "b"), 0.5))
    agent.save(tmp_path / "saved")
    loaded = pb.Agent.load(tmp_path / "saved", policy)
    choices = [[x.choose(context=0.0).arm for _ in range(30)] for x in (agent, loaded)]
    assert choices[0] == choices[1]
    assert choices[0].count("b") > 20
    if model is with_network:
        assert 0.3 < loaded.posterior.params["noise"] < 0.7
        loaded.add_arm("d")
        assert loaded.summary(context=0.0)["mean"].idxmax() == "b"
    world = pb.envs.FromModel(truth, 3, {"gap": 2.0}, dist.Normal())
    assert final(pb.simulate(world, policy, 100, 2, progress=False), "Thompson").mean() < 40


@pytest.mark.both_stacks
def test_batches_of_matrices_do_not_hang_two_cores():
    """jaxlib's routines wait on the pool that they run on, so as many as it has threads hang it."""
    script = """
import os
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jax, jax.numpy as jnp, numpy as np
from ppl_bandits.tracing.compiling import program
def inverses(stacks):
    return jax.lax.fori_loop(0, 100, lambda _, each: [jnp.linalg.inv(x) for x in each], stacks)
stacks = [np.eye(48) + np.random.default_rng(n).random((9, 48, 48)) / 99 for n in range(6)]
np.testing.assert_allclose(program(inverses, stacks)(stacks), stacks, atol=1e-3)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200)
