"""An index out of range is refused wherever it hides, and a guarded one is not."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax

import ppl_bandits as pb
from ppl_bandits.tracing.graph import Graph, Traced
from ppl_bandits.tracing.primitives.indices import indexes_rightly, stays_in_bounds

pytestmark = pytest.mark.both_stacks

SIZE = 3


def with_jvp(read):
    function = jax.custom_jvp(read)
    function.defjvp(lambda x, tangent: (read(*x), read(tangent[0], x[1])))
    return function


def with_vjp(read):
    function = jax.custom_vjp(read)
    function.defvjp(lambda w, i: (read(w, i), None), lambda _, g: (None, None))
    return function


def each(read):
    return lambda w, index: sum(read(w, index[n]) for n in range(2))


def looped(read):
    def loop(w, index):
        def step(state):
            return state[0] + 1, state[1] + read(w, index[state[0]])

        return lax.while_loop(lambda state: state[0] < 2, step, (0, 0.0))[1]

    return loop


def mapped(read):
    return lambda w, index: jax.vmap(read, (None, 0))(w, index).sum()


def carried(read):
    """Let the index reach its lookup a step later, through the carry."""

    def loop(w, index):
        steps = jnp.append(index, 0)
        return lax.scan(lambda last, i: (i, read(w, last)), steps[-1], steps)[1].sum()

    return loop


# Each turns a function of weights and one index into one of two indices.
WRAPPERS = {
    "vmap": mapped,
    "map": lambda read: lambda w, index: lax.map(lambda i: read(w, i), index).sum(),
    "carry": carried,
    "fori": lambda read: (
        lambda w, index: lax.fori_loop(0, 2, lambda n, x: x + read(w, index[n]), 0.0)
    ),
    "while": looped,
    "checkpoint": lambda read: each(jax.checkpoint(read)),
    "jit": lambda read: mapped(jax.jit(read)),
    "jvp": lambda read: each(with_jvp(read)),
    "vjp": lambda read: each(with_vjp(read)),
    "custom vmap": lambda read: mapped(jax.custom_batching.sequential_vmap(read)),
    "cond": lambda read: each(lambda w, i: lax.cond(i != 1, read, lambda w, i: w[0], w, i)),
    "latent cond": lambda read: each(lambda w, i: lax.cond(w[0] > 0, read, read, w, i)),
    "switch": lambda read: mapped(lambda w, i: lax.switch(i % 2, [read, read], w, i)),
    "nested": lambda read: jax.checkpoint(looped(jax.checkpoint(read))),
    "while under vmap": lambda read: mapped(
        lambda w, i: lax.fori_loop(0, 1 + i % 2, lambda n, x: x + read(w, i), 0.0)
    ),
    "index from a checkpoint": lambda read: mapped(
        lambda w, i: read(*jax.checkpoint(lambda w, i: (2 * w, i))(w, i))
    ),
}
READS = {
    "index": lambda w, i: w[i],
    "take": lambda w, i: jnp.take(w, i, axis=0),
    "take along": lambda w, i: jnp.take_along_axis(w, i[None], 0)[0],
    "slice": lambda w, i: lax.dynamic_slice(w, (i,), (1,))[0],
    "table": lambda w, i: w[jnp.array([2, 0, 1])[i]],
    "set": lambda w, i: jnp.zeros(SIZE).at[i].set(1.0) @ w,
    "add": lambda w, i: jnp.zeros(SIZE).at[i].add(1.0) @ w,
    "multiply": lambda w, i: w.at[i].multiply(2.0).sum(),
    "max": lambda w, i: w.at[i].max(2.0).sum(),
    "update": lambda w, i: lax.dynamic_update_slice(jnp.zeros(SIZE), jnp.ones(1), (i,)) @ w,
}


def valid(i):
    return (i >= 0) & (i < SIZE)


GUARDED = {
    "where": lambda w, i: jnp.where(valid(i), jax.nn.softplus(w[i]), 0.0),
    "factor": lambda w, i: valid(i) * w[i],
    "cond": lambda w, i: lax.cond(valid(i), lambda: w[i], lambda: 0.0),
    "and": lambda w, i: jnp.where(valid(i) & (w[i] > 0), 1.0, 0.0),
    "clipped": lambda w, i: w[jnp.clip(i, 0, SIZE - 1)],
    "told to clip": lambda w, i: jnp.take(w, i, mode="clip"),
    "told to fill": lambda w, i: jnp.take(w, jnp.abs(i), fill_value=0.0),
    "adds nothing": lambda w, i: jnp.zeros(SIZE).at[jnp.abs(i)].add(1.0 * valid(i)) @ w,
    "searchsorted": lambda w, i: w[jnp.searchsorted(jnp.array([0, 2]), i)],
    "interp": lambda w, i: jnp.interp(1.0 * i, jnp.arange(3.0), w),
    "nonzero": lambda w, i: w[jnp.nonzero(jnp.arange(SIZE) < i, size=1)[0][0]],
    "roll": lambda w, i: jnp.roll(w, i)[0],
}
INDICES = np.array([[0, 2], [2, 1], [0, 3], [7, 0], [0, -1], [-9, 0]])


def verdicts(function):
    graph = Graph(function, np.ones(SIZE), INDICES[0])
    index = graph.inputs[1]
    return jax.vmap(lambda x: indexes_rightly(graph, graph.outputs, {index: x}, signed=index))


def check_all(reads, wrapper, expected):
    checks = {name: verdicts(WRAPPERS[wrapper](read)) for name, read in reads.items()}
    found = jax.jit(lambda x: {name: check(x) for name, check in checks.items()})(INDICES)
    assert {name: x.tolist() for name, x in found.items() if x.tolist() != expected} == {}


@pytest.mark.verify(but=["vmap", "carry", "nested"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_index_out_of_range_is_found(wrapper, float64):
    check_all(READS, wrapper, [True, True, False, False, False, False])


@pytest.mark.verify(but=["vmap", "while"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_guarded_index_is_right(wrapper, float64):
    reads = GUARDED
    if wrapper == "jit":  # which adds nothing to `vmap`, so the guard stands outside instead
        reads = {"outside": lambda w, i: jnp.where(valid(i), jax.checkpoint(jnp.take)(w, i), 0.0)}
    check_all(reads, wrapper, [True] * len(INDICES))


def test_a_worth_or_an_environment_is_checked_inside_its_loops(float64):
    function = Traced(WRAPPERS["map"](READS["index"]), np.ones(SIZE), INDICES[0])
    check = jax.jit(jax.vmap(lambda index: stays_in_bounds(function, np.ones(SIZE), index)))
    assert check(INDICES).tolist() == [True, True, False, False, True, False]


def by_group(context, reward=None):
    w = numpyro.sample("w", dist.Normal().expand([SIZE]))
    numpyro.sample("reward", dist.Normal(jax.vmap(lambda i: w[i])(context)), obs=reward)


def test_a_fit_and_an_agent_refuse_such_a_row():
    with pytest.raises(ValueError, match="An index in row 1 is out of range"):
        pb.fit(by_group, context=[2, 3], reward=[0.0, 1.0])
    agent = pb.Agent(pb.Thompson(by_group), range(2))
    agent.choose(2)
    with pytest.raises(ValueError, match="out of range"):
        agent.choose(3)


def weights(*shape):
    return numpyro.sample("w", dist.Normal().expand(shape).to_event())


def coin():
    return numpyro.sample("z", dist.Bernoulli(0.5))


def after_a_change(g):
    return weights(2, SIZE)[(numpyro.sample("t", dist.Normal()) > 0).astype(int), g]


def switched(g):
    branches = [lambda w, n=n: w[n] for n in range(SIZE)]
    return jax.vmap(lambda i, w: lax.switch(i, branches, w), (0, None))(g, weights(SIZE))


def masked_by_a_latent(g):
    z = coin()
    return jnp.where(z == 0, weights(SIZE)[g + z], 0.0)


MEANS = {
    "beside a latent": after_a_change,
    "plus a discrete latent": lambda g: weights(SIZE + 1)[g + coin()],
    "masked by a discrete latent": masked_by_a_latent,
    "switch": switched,
}


@pytest.mark.parametrize("name", MEANS)
def test_an_index_is_checked_beside_a_latent_and_in_a_switch(name, float64):
    def model(context, reward=None):
        numpyro.sample("reward", dist.Normal(MEANS[name](context)), obs=reward)

    with pytest.raises(ValueError, match="An index in row 2 is out of range"):
        pb.fit(model, context=[0, 2, 3], reward=[0.0, 1.0, 0.0])


def test_a_prediction_checks_an_index_that_only_the_noise_reads():
    def model(context, reward=None):
        noise = jnp.array([1.0, 2.0])[context]
        numpyro.sample("reward", dist.Normal(weights(), noise), obs=reward)

    posterior = pb.fit(model, context=[0, 1], reward=[0.0, 1.0])
    with pytest.raises(ValueError, match="An index in row 1 is out of range"):
        posterior.predict(10, context=[1, 2])
