"""What is taken for the same program, in one process and on disk, and what is not."""

import collections
import dataclasses
import functools
import inspect
import multiprocessing
import types
from concurrent.futures import ProcessPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.infer import autoguide, init_to_median

import ppl_bandits as pb
from ppl_bandits.extend import ConvexSet, Rows
from ppl_bandits.modeling import read as reading
from ppl_bandits.modeling.read import read_model
from ppl_bandits.modeling.reading.isolation import isolated
from ppl_bandits.system import mappings
from ppl_bandits.tracing import sharing
from ppl_bandits.tracing.graph import Traced

pytestmark = pytest.mark.both_stacks

SETTING = {"value": 1.0}
DATA = {"arm": [0, 0, 0], "reward": [2.0, 2.0, 2.0]}


def through(link):
    def model(arm, reward=None):
        w = numpyro.sample("w", dist.Normal())
        numpyro.sample("reward", dist.Normal(link(w) + 0 * arm), obs=reward)

    return model


def read(link):
    return read_model(through(link), Rows(np.zeros(1, int)), np.zeros(1), None, "the test")


def slope(model):
    rows = Rows(jnp.zeros(1, int))
    return jax.jit(jax.grad(lambda w: model.value({"w": w}, rows)[0]))(1.0)


class Shift:
    """Prints alike, whatever it adds."""

    def __init__(self, by):
        self.by = by

    def __call__(self, x):
        return np.asarray(x) + self.by

    def __repr__(self):
        return "Shift"


def called_back(function, x):
    x = jnp.asarray(x, float)
    return jax.pure_callback(function, jax.typeof(x), x, vmap_method="expand_dims")


def test_callbacks_that_print_alike_are_told_apart():
    for by in (0.0, 2.0):
        model = through(lambda w, by=by: w + called_back(Shift(by), 0.0))
        mean, _ = pb.fit(model, **DATA).moments()
        assert mean["w"] == pytest.approx(3 * (2 - by) / 4)


def with_jvp(factor):
    rule = jax.custom_jvp(lambda x: x)
    rule.defjvp(lambda x, t: (rule(x[0]), factor() * t[0]))
    return rule


def with_symbolic_jvp(factor):
    rule = jax.custom_jvp(lambda x, y: x + y)
    zero = jax.custom_derivatives.SymbolicZero
    rule.defjvp(
        lambda x, t: (sum(x), factor() * t[0] if isinstance(t[1], zero) else sum(t)),
        symbolic_zeros=True,
    )
    return lambda x: rule(x, 0.0)


def with_vjp(factor):
    rule = jax.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (rule(x), None), lambda _, g: (factor() * g,))
    return rule


def in_a_loop(factor):
    rule = with_jvp(factor)
    return lambda x: jax.lax.scan(lambda x, _: (rule(x), None), x, length=1)[0]


def from_an_array(factor):
    return with_jvp(lambda: jnp.asarray(np.full(2000, factor())).mean())


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("make", [with_jvp, with_symbolic_jvp, with_vjp, in_a_loop, from_an_array])
def test_a_derivative_rule_is_the_one_that_was_read(make, monkeypatch):
    models = {}
    for value in (2.0, 3.0):
        monkeypatch.setitem(SETTING, "value", value)
        models[value] = read(make(lambda: SETTING["value"]))
    monkeypatch.setitem(SETTING, "value", 4.0)
    assert models[2.0] != models[3.0]
    for value, model in models.items():
        assert slope(model) == pytest.approx(value)


def test_a_fit_follows_its_own_derivative_rule():
    def scaled(factor):
        return through(with_jvp(lambda: factor))

    with pytest.warns(pb.InferenceWarning):
        pb.fit(scaled(0.0), pb.Laplace(), **DATA)
    mean, sd = pb.fit(scaled(1.0), pb.Laplace(), **DATA).moments()
    assert (mean["w"], sd["w"]) == pytest.approx((1.5, 0.5))


def with_vmap(factor):
    rule = jax.custom_batching.custom_vmap(lambda x: x)
    rule.def_vmap(lambda size, batched, x: (factor * x, True))
    return rule


def with_second_derivative(factor):
    inner, rule = with_jvp(lambda: factor), jax.custom_jvp(lambda x: x**2 / 2)
    rule.defjvp(lambda x, t: (rule(x[0]), inner(x[0]) * t[0]))
    return rule


def with_nested_constant(factor):
    table = np.where(np.arange(2000) == 1000, factor, 0.0)
    return jax.jit(lambda x: jax.lax.cond(x > 0, lambda x: (x * table).sum(), jnp.negative, x))


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("make", "measure"),
    [
        (with_vmap, lambda f: jax.vmap(f)(jnp.ones(1))[0]),
        (with_second_derivative, lambda f: jax.hessian(f)(1.0)),
        (with_nested_constant, lambda f: f(1.0)),
        (lambda by: functools.partial(called_back, Shift(by - 1)), lambda f: f(1.0)),
    ],
    ids=["batching", "second derivative", "constant", "callback"],
)
def test_environments_schedules_and_worths_are_traced_whole(make, measure):
    compiled = eqx.filter_jit(measure)
    for factor in (2.0, 3.0):
        assert compiled(Traced(make(factor), jnp.ones(()))) == factor


@pytest.mark.usefixtures("float64")
def test_equal_models_with_derivative_rules_compile_nothing_until_cleared(compilations):
    def make():
        own, special = with_jvp(lambda: 2.0), jax.scipy.special
        return read(
            lambda w: (
                (jax.nn.relu(w) + jax.nn.softplus(w) + special.xlogy(w, 2.0) + own(w))
                * jnp.zeros((2, 2)).at[jnp.tril_indices(2)].set(w).sum()
            )
        )

    first = make()
    compilations.clear()
    assert make() == first
    assert not compilations
    sharing.clear()
    again = make()
    assert again != first
    assert again.proved is not first.proved
    assert compilations


def test_a_ready_made_model_is_traced_again_only_if_something_differs(monkeypatch):
    traces, trace = [], reading.trace_program
    monkeypatch.setattr(reading, "trace_program", lambda *x: traces.append(1) or trace(*x))
    prior_mean = np.array([17.0, 0.0])

    def mean(noise):
        model = functools.partial(pb.models.gaussian, prior_mean=prior_mean, noise=noise)
        return pb.fit(model, num_arms=2, **DATA).moments()[0]["mean"][0]

    with numpyro.handlers.scale(scale=2.0):
        pb.explain(
            functools.partial(pb.models.gaussian, prior_mean=prior_mean, noise=1.0),
            num_arms=2,
            **DATA,
        )
    traces.clear()
    assert [mean(1.0), mean(1.0)] == pytest.approx([(17 + 6) / 4] * 2)
    assert len(traces) == 1
    assert mean(0.5) == pytest.approx((17 + 24) / 13)
    prior_mean[0] = 2.0
    assert mean(1.0) == pytest.approx(2)


def test_the_settings_of_a_ready_made_model_are_known_by_their_names():
    for names, wanted in [(("alpha", "beta"), 0.3), (("beta", "alpha"), 0.8)]:
        settings = dict(zip(names, np.array([[2.0], [7.0]]), strict=True))
        model = functools.partial(pb.models.bernoulli, **settings)
        means = pb.fit(model, arm=[0], reward=[1], num_arms=1).moments()[0]
        assert means["rate"] == pytest.approx([wanted], abs=0.01)  # 4.5 standard errors


class Offset(autoguide.AutoNormal):
    def __call__(self):
        u = numpyro.param("u_loc", jnp.zeros(1)) * 0 + SETTING["value"]
        return {"u": numpyro.sample("u", dist.Normal(u, 1e-3).to_event(1))}


@pytest.mark.filterwarnings("ignore::ppl_bandits.InferenceWarning")
def test_a_global_that_an_autoguide_reads_is_the_one_at_its_fit(monkeypatch):
    fits = {}
    for value in (1.0, 2.0):
        monkeypatch.setitem(SETTING, "value", value)
        fits[value] = pb.fit(through(lambda w: w), pb.SVI(Offset, num_steps=1), **DATA)
    for value, posterior in fits.items():
        assert posterior.sample(1)["w"] == pytest.approx(value, abs=0.01)


@pytest.mark.verify
@pytest.mark.filterwarnings("ignore::ppl_bandits.InferenceWarning")
def test_an_equal_autoguide_compiles_nothing(compilations):
    for _ in range(2):
        compilations.clear()
        guide = functools.partial(autoguide.AutoMultivariateNormal, init_loc_fn=init_to_median())
        pb.fit(through(lambda w: w), pb.SVI(guide, num_steps=1), **DATA)
    assert not compilations


class Point(pb.Inference):
    def init(self, model, plan, key):
        return jnp.full(model.dim, SETTING["value"])

    def update(self, model, state, batch, fade, key):
        return state, {}

    def sample(self, model, state, key):
        return model.constrain(state)


@pytest.mark.verify
def test_calibration_sees_a_changed_global(monkeypatch):
    for value, rank in ((-100.0, 199), (100.0, 0)):
        monkeypatch.setitem(SETTING, "value", value)
        report = pb.calibrate(through(lambda w: w), Point(), 20, arm=[0])
        assert (report.ranks["w"] == rank).all()


class Segment(ConvexSet):
    @property
    def center(self):
        return jnp.zeros(1)

    def furthest(self, direction):
        return SETTING["value"] * jnp.sign(direction)

    def sample(self, key):
        return SETTING["value"] * jax.random.uniform(key, (1,), minval=-1)


def test_a_new_agent_sees_a_global_that_its_set_reads(monkeypatch):
    for value in (1.0, 2.0):
        monkeypatch.setitem(SETTING, "value", value)
        agent = pb.Agent(pb.Thompson(pb.models.linear), ["only"])
        assert abs(agent.choose_point(Segment()).features[0]) == value


class Paying(pb.Environment):
    """Pays what a function makes of the arm's number."""

    pay: object = eqx.field(static=True)
    num_arms: int = 1

    def value(self, world, rows):
        return self.pay(rows.arm + 2.0)

    def reward(self, world, rows, key):
        return self.value(world, rows)


def test_a_sweep_with_a_callback_is_never_resumed_from_another(tmp_path):
    for by in (1.0, 2.0):
        env = Paying(functools.partial(called_back, Shift(by)))
        with pytest.warns(UserWarning, match="cannot be resumed"):
            result = pb.simulate(env, pb.Uniform(), 10, 1, folder=tmp_path)
        assert result.reward[0, 0, -1] == 10 * (2 + by)


@pytest.mark.filterwarnings("ignore::ppl_bandits.InferenceWarning")
def test_a_sweep_is_resumed_only_under_the_same_reference(tmp_path, monkeypatch):
    class Wide(Point):
        def sample(self, model, state, key):
            return model.constrain(state + jax.random.normal(key, state.shape))

    sweep = Paying(jnp.sqrt), pb.Thompson(through(lambda w: w)), 10, 1
    errors = []
    for value in (100.0, 200.0, 100.0):
        monkeypatch.setitem(SETTING, "value", value)
        result = pb.simulate(*sweep, checkpoints=[10], reference=Wide(), folder=tmp_path)
        errors.append(result.fidelity["mean_error"].item())
    assert errors == pytest.approx([100, 200, 100], rel=0.1)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.verify
def test_a_worker_whose_callback_or_power_differs_is_refused(tmp_path, monkeypatch):
    (tmp_path / "tariff.py").write_text(
        "import jax, numpy as np, ppl_bandits as pb\n"
        "FEE, POWER = 1.0, 3\n"
        "def charge(x):\n"
        "    return np.asarray(x) - FEE\n"
        "class Shop(pb.Environment):\n"
        "    num_arms: int = 1\n"
        "    def value(self, world, rows):\n"
        "        x = (rows.arm + 2.0) ** POWER\n"
        "        return jax.pure_callback(charge, jax.typeof(x), x, vmap_method='expand_dims')\n"
        "    def reward(self, world, rows, key):\n"
        "        return self.value(world, rows)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    tariff = __import__("tariff")
    sweep = tariff.Shop(), pb.Uniform(), 10, 1
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        remote = pb.simulate(*sweep, executor=pool)
        xr.testing.assert_allclose(remote.reward, pb.simulate(*sweep).reward)
        for name, value in (("FEE", 2.0), ("POWER", 4)):
            with monkeypatch.context() as patch:
                patch.setattr(tariff, name, value)
                with pytest.raises(ValueError, match="import modules afresh"):
                    pb.simulate(*sweep, executor=pool)


def located(locs, arm, reward=None):
    w = numpyro.sample("w", dist.Normal(jnp.sum(locs * jnp.ones(2))))
    numpyro.sample("reward", dist.Normal(w + 0 * arm), obs=reward)


def by_attribute(locs):
    def model(arm, reward=None):
        located(model.locs, arm, reward)

    model.locs = locs
    return model


def by_helpers_attribute(locs):
    def helper():
        pass

    helper.locs = locs
    return lambda arm, reward=None: located(helper.locs, arm, reward)


def by_jitted_helper(locs):
    helper = jax.jit(lambda: locs * jnp.ones(2))
    helper.factor = 1.0
    return lambda arm, reward=None: located(helper.factor * helper(), arm, reward)


def by_signature(locs):
    @functools.wraps(functools.partial(located, locs))
    def wrapper(*args, **named):
        return wrapper.__wrapped__(*args, **named)

    def model(arm, reward=None):
        wrapper(**dict(zip(inspect.signature(wrapper).parameters, (arm, reward), strict=True)))

    return model


def by_partial_argument(locs):
    link = jax.tree_util.Partial(functools.partial(jnp.multiply, locs))
    return lambda arm, reward=None: located(jax.jit(lambda f: f(1.0))(link), arm, reward)


class Scaled(functools.partial):
    def __new__(cls, locs):
        self = super().__new__(cls, located)
        self.locs = locs
        return self

    def __call__(self, arm, reward=None):
        return super().__call__(self.locs, arm, reward)


def by_partial_subclass(locs):
    inner = Scaled(locs)
    return lambda arm, reward=None: inner(arm, reward)


class Holder:
    def __init__(self, locs):
        self.locs = locs

    def __call__(self, arm, reward=None):
        located(self.locs, arm, reward)

    def model(self, arm, reward=None):
        self(arm, reward)


class Module(eqx.Module):
    locs: np.ndarray

    def __call__(self, arm, reward=None):
        located(self.locs, arm, reward)

    def model(self, arm, reward=None):
        self(arm, reward)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    locs: np.ndarray


def by_field_of(kind):
    def make(locs):
        settings = kind(locs=locs)
        return lambda arm, reward=None: located(settings.locs, arm, reward)

    return make


SHAPES_OF_MODEL = {
    "attribute": by_attribute,
    "helper's attribute": by_helpers_attribute,
    "jitted helper": by_jitted_helper,
    "wraps": by_signature,
    "Partial": lambda locs: jax.tree_util.Partial(located, locs),
    "Partial of a partial": lambda locs: jax.tree_util.Partial(functools.partial(located, locs)),
    "Equinox's Partial": lambda locs: eqx.Partial(located, locs),
    "Partial as an argument": by_partial_argument,
    "partial subclass": by_partial_subclass,
    "callable": Holder,
    "method": lambda locs: Holder(locs).model,
    "Module": Module,
    "Module's method": lambda locs: Module(locs).model,
    "namedtuple": by_field_of(collections.namedtuple("Settings", "locs")),
    "slots": by_field_of(Slotted),
    "namespace": by_field_of(types.SimpleNamespace),
}


@pytest.mark.parametrize("make", SHAPES_OF_MODEL.values(), ids=list(SHAPES_OF_MODEL))
def test_any_callable_is_read_in_float64_and_still_runs_in_float32(make, monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: pytest.fail("An array was out of reach."))
    model = make(np.array([0.1, 0.2]))
    own = jax.jit(lambda: numpyro.infer.util.log_density(model, (0, 2.0), {}, {"w": 0.0})[0])
    before = own()
    mean, _ = pb.fit(model, **DATA).moments()
    assert mean["w"] == pytest.approx((0.3 + 6) / 4, rel=1e-12)
    assert jax.jit(functools.partial(own.__wrapped__))() == before


class Table:
    shared = np.array([0.1, 0.2], np.float32)

    def __init__(self):
        self.locs = np.array([0.1, 0.2], np.float32)
        self.places = np.array([1, 0], np.int32)

    def __call__(self, arm, reward=None):
        made_here = jnp.array([0.1, 0.2], jnp.float32)
        own = jnp.asarray(self.locs)[self.places]
        located(own + self.locs[::-1] + jnp.asarray(self.shared) + made_here, arm, reward)


def test_float32_arrays_in_a_model_leave_the_users_compiled_functions_alone(compilations):
    model, own = Table(), jax.jit(lambda x: x * Table.shared)
    own(1.0)
    assert pb.fit(model, **DATA).moments()[0]["w"] == pytest.approx((1.2 + 6) / 4)
    compilations.clear()
    own(1.0)
    assert not compilations


@pytest.mark.parametrize("convert", [jnp.asarray, jnp.array, lambda x: x])
def test_an_array_out_of_reach_is_read_in_float64_after_a_float32_trace(convert):
    class Settings:
        locs = np.array([0.1, 0.2])

    def model(arm, reward=None):
        located(convert(Settings.locs), arm, reward)

    own = jax.jit(lambda: numpyro.infer.util.log_density(model, (0, 2.0), {}, {"w": 0.0})[0])
    own()
    assert pb.fit(model, **DATA).moments()[0]["w"] == pytest.approx((0.3 + 6) / 4, rel=1e-12)


def test_a_function_still_writes_to_what_holds_no_array():
    calls, counter, count = [], Holder(0), 0

    def function():
        nonlocal count
        count += 1
        calls.append(1)
        counter.locs += 1

    isolated(function)()
    assert (calls, counter.locs, count) == ([1], 1, 1)


@pytest.mark.skipif(not mappings.in_use(), reason="only Linux shows a process's mappings")
def test_compiled_code_is_dropped_before_the_mappings_run_out(monkeypatch):
    pb.fit(pb.models.gaussian, **DATA, num_arms=1)
    before = mappings.in_use()
    monkeypatch.setattr(mappings, "allowed", lambda: before)
    monkeypatch.setattr(sharing, "_gauge", mappings.Gauge(0.75))
    sharing.shared(object, "anything")
    assert mappings.in_use() < before


def test_mappings_that_cannot_be_freed_do_not_keep_the_gauge_high(monkeypatch):
    monkeypatch.setattr(mappings, "_SECONDS_APART", 0)
    monkeypatch.setattr(mappings, "allowed", lambda: 1000)
    monkeypatch.setattr(mappings, "in_use", iter([700, 800, 800, 900, 960]).__next__)
    gauge = mappings.Gauge(0.75)
    assert [gauge.is_high(), gauge.is_high()] == [False, True]
    gauge.reset()
    assert [gauge.is_high(), gauge.is_high()] == [False, True]


class Cube(ConvexSet):
    center: jax.Array
    radius: float

    def furthest(self, direction):
        return self.center + self.radius * jnp.sign(direction)

    def sample(self, key):
        return self.furthest(jax.random.normal(key, self.center.shape))


def test_a_sets_plain_numbers_are_inputs_of_one_program(compilations):
    agent = pb.Agent(pb.Thompson(pb.models.linear), ["only"])
    for radius in (2.0, 3.0):
        compilations.clear()
        assert abs(agent.choose_point(Cube(np.zeros(1), radius)).features[0]) == radius
    assert not compilations


class Second(pb.Policy):
    def init(self, task, key):
        return 1.0

    def choose(self, state, offer, step, key):
        return offer.maximise(lambda rows: state * rows.arm, key)


def test_a_state_may_be_a_plain_number_and_jit_may_be_disabled():
    arm = np.arange(400) % 2
    log = pb.read_log({"arm": arm, "reward": arm}, propensity=0.5)
    assert pb.replay(Second(), log).runs["reward"].item() == 1
    with jax.disable_jit():
        assert pb.Agent(Second(), ["a", "b"]).choose().arm == "b"


def test_a_live_agents_programs_are_dropped_with_the_rest(compilations):
    agent = pb.Agent(Second(), ["a", "b", "c"])
    agent.choose()
    sharing.clear()
    compilations.clear()
    assert agent.choose().arm == "c"
    assert compilations
