"""Pickles and deep copies of what users hold."""

import copy
import functools
import multiprocessing
import operator
import pickle
import threading
import types
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro.infer.autoguide import AutoNormal

import ppl_bandits as pb

pytestmark = pytest.mark.filterwarnings("ignore::ppl_bandits.InferenceWarning")

DATA = {"arm": [0, 0, 1], "reward": [0.3, 1.1, 0.5], "num_arms": 2}
SETTING = {"loc": 0.0}
LOC = 0.0


def centred(loc):
    def model(arm, num_arms, reward=None):
        with numpyro.plate("arm", num_arms):
            mean = numpyro.sample("mean", dist.Normal(loc()))
        numpyro.sample("reward", dist.Normal(mean[arm]), obs=reward)

    return model


def pickled(item):
    return pickle.loads(pickle.dumps(item))


def assert_same(copied, posterior):
    assert (copied.method, copied.health) == (posterior.method, posterior.health)
    draws = copied.sample(5, seed=3)["mean"]
    assert draws.dtype == np.float64
    np.testing.assert_array_equal(draws, posterior.sample(5, seed=3)["mean"])


class Point(pb.Inference):
    def init(self, model, plan, key):
        return jnp.full(model.dim, 0.1)

    def update(self, model, state, batch, fade, key):
        return state, {}

    def sample(self, model, state, key):
        return model.constrain(state + SETTING["loc"])


METHODS = {
    "Conjugate": pb.Conjugate(),
    "Laplace": pb.Laplace(),
    "sparse": pb.Laplace(covariance="diagonal", online=True),
    "SVI": pb.SVI("lowrank"),
    "autoguide": pb.SVI(AutoNormal, num_steps=10),
    "NUTS": pb.NUTS(num_warmup=20, num_samples=20),
    "SMC": pb.SMC(num_particles=100),
    "own": Point(),
}


@pytest.fixture(scope="module")
def pool():
    """A spawned worker that compiles as this process does, so that both round alike."""
    flag = "jax_disable_most_optimizations"
    with (
        pytest.MonkeyPatch.context() as patch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor,
    ):
        patch.setenv(flag.upper(), str(jax.config.values[flag]))
        yield executor


@pytest.mark.verify(but=["own"])
@pytest.mark.parametrize("name", METHODS)
def test_a_posterior_is_copied_here_and_to_another_process(name, pool):
    posterior = pb.fit(centred(lambda: np.array([0.1, 0.2])), METHODS[name], **DATA)
    assert_same(copy.deepcopy(posterior), posterior)
    assert_same(pickled(posterior), posterior)
    if name != "own":  # a worker cannot import this file
        remote = pool.submit(operator.methodcaller("sample", 5, seed=3), posterior).result()
        np.testing.assert_array_equal(remote["mean"], posterior.sample(5, seed=3)["mean"])


@pytest.mark.both_stacks
@pytest.mark.verify
@pytest.mark.parametrize("name", ["Conjugate", "SMC"])
def test_an_agents_posterior_is_copied(name):
    agent = pb.Agent(pb.Thompson(centred(lambda: 0.1), METHODS[name]), ["a", "b"])
    agent.learn(["a", "b"], [0.3, 1.1])
    posterior = agent.posterior
    copies = copy.deepcopy(posterior), pickled(pickled(posterior))
    agent.learn(["a"], [50.0])
    for copied in copies:
        assert_same(copied, posterior)
    assert copies[1].to_arviz().posterior["arm"].values.tolist() == ["a", "b"]


@pytest.mark.verify
def test_what_changes_after_the_fit_does_not_reach_a_copy(monkeypatch):
    array, cell, settings = np.zeros(2), 0.0, types.SimpleNamespace(loc=0.0)
    model = centred(lambda: array + cell + settings.loc + SETTING["loc"] + LOC)
    posterior = pb.fit(model, **DATA)
    array[:] = cell = settings.loc = 5.0
    monkeypatch.setitem(SETTING, "loc", 5.0)
    monkeypatch.setitem(globals(), "LOC", 5.0)
    assert pb.fit(model, **DATA).moments()[0]["mean"][1] == pytest.approx((25 + 0.5) / 2)
    assert pickled(posterior).moments()[0]["mean"] == pytest.approx([1.4 / 3, 0.25])


def test_only_a_posteriors_own_function_must_pickle():
    lock = threading.Lock()
    locked = centred(lambda: 0.7 + lock.locked())
    first, posterior, last = (pb.fit(m, **DATA) for m in (locked, centred(lambda: 0.7), locked))
    assert_same(pickled(posterior), posterior)
    assert_same(copy.deepcopy(first), posterior)
    with pytest.raises(ValueError, match="Keep locks"):
        pickle.dumps(last)


class Settings:
    loc = 0.0


def called_back():
    return jax.pure_callback(lambda: np.float64(Settings.loc), jax.ShapeDtypeStruct((), float))


def through_a_rule():
    rule = jax.custom_vjp(lambda x: x + Settings.loc)
    rule.defvjp(lambda x: (rule(x), None), lambda _, g: (g,))
    return rule


class Shifted(AutoNormal):
    def __call__(self):
        loc = numpyro.param("loc", jnp.zeros(2)) + Settings.loc
        return numpyro.sample("u", dist.Normal(loc).to_event(1))


@pytest.mark.verify(but=["callback"])
@pytest.mark.parametrize(
    ("loc", "method"),
    [
        (lambda: Settings.loc, pb.Auto()),
        (called_back, pb.Auto()),
        (functools.partial(through_a_rule(), 0.0), pb.Auto()),
        (lambda: 0.0, Point()),
        (lambda: 0.0, pb.SVI(Shifted, num_steps=1)),
    ],
    ids=["model", "callback", "custom_vjp", "method", "autoguide"],
)
def test_a_copy_that_would_compute_something_else_is_refused(loc, method, monkeypatch):
    posterior = pb.fit(centred(loc), method, **DATA)
    sent = pickle.dumps(posterior)
    assert_same(pickle.loads(sent), posterior)
    monkeypatch.setattr(Settings, "loc", 1.0)
    monkeypatch.setitem(SETTING, "loc", 1.0)
    with pytest.raises(ValueError, match="computes something else"):
        pickle.loads(sent)


@pytest.mark.verify
@pytest.mark.parametrize("copied", [pickled, copy.deepcopy])
def test_reports_are_copied(copied):
    model = centred(lambda: 0.1)
    comparison = pb.compare_posteriors(model, {"exact": pb.Conjugate()}, **DATA)
    pd.testing.assert_frame_equal(copied(comparison).table, comparison.table)
    assert len(pb.plots.marginals(copied(comparison)).axes) == 2
    coins = pb.envs.Bernoulli([0.5, 0.4])
    result = pb.simulate(coins, pb.Uniform(), 10, 2)
    xr.testing.assert_equal(copied(result).regret, result.regret)
    rows = pd.DataFrame({"arm": [0, 1] * 200, "reward": [1, 0] * 200, "propensity": 0.5})
    for report in (
        pb.calibrate(model, simulations=20, **DATA),
        pb.explain(model, num_arms=2),
        pb.replay(pb.Uniform(), pb.read_log(rows)),
    ):
        assert repr(copied(report)) == repr(report)


@pytest.mark.verify
@pytest.mark.parametrize("copied", [pickled, copy.deepcopy])
def test_policies_and_environments_are_copied(copied):
    sweep = pb.envs.FromModel(pb.models.gaussian, 2), pb.Thompson(pb.models.gaussian), 10, 2
    xr.testing.assert_equal(pb.simulate(*copied(sweep)).regret, pb.simulate(*sweep).regret)
