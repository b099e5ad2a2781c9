"""Work that cannot fit in memory is refused before it is allocated, with the latent's name."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

import ppl_bandits as pb
from ppl_bandits.system import memory
from ppl_bandits.tracing import footprint
from ppl_bandits.tracing.boundary import Signature

DATA = {"context": [3, 4], "reward": [0, 1]}


def table(context, reward=None, *, size):
    base = sample("base", dist.Normal())
    effects = sample("effects", dist.Normal(jnp.zeros(size)))
    sample("reward", dist.Bernoulli(logits=base + effects[context]), obs=reward)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: pb.explain(model, **DATA),
        lambda model: pb.fit(model, **DATA),
        lambda model: pb.Agent(pb.Thompson(model), range(2)).choose(3),
    ],
)
def test_a_latent_that_could_not_even_be_read_is_refused(use):
    with pytest.raises(ValueError, match=r"GB of memory.*'effects', of shape \(10000000000000,\)"):
        use(functools.partial(table, size=10**13))


@pytest.mark.parametrize("method", [pb.Laplace(), pb.NUTS(), pb.SMC(), pb.Langevin()])
def test_a_methods_own_limit_names_the_latent(method):
    with pytest.raises(ValueError, match=r"limit.*'effects', of shape \(70000,\)"):
        pb.fit(functools.partial(table, size=70_000), method, **DATA)


@pytest.mark.both_stacks
@pytest.mark.usefixtures("on_the_cpu")
def test_work_whose_state_is_small_is_refused_by_its_buffers(monkeypatch):
    def wide(context, reward=None):
        weights = sample("weights", dist.Normal().expand((2**16,)))
        sample("reward", dist.Normal(jnp.tanh(context[:, None] * weights) @ weights), obs=reward)

    monkeypatch.setattr(memory, "room", lambda: 2**28)
    with pytest.raises(ValueError, match=r"only 0.2 GB are left. The largest latent is 'weights'"):
        pb.fit(wide, pb.SVI(guide="meanfield"), context=np.ones(1024), reward=np.ones(1024))


def test_a_refused_agent_goes_on_once_there_is_room(monkeypatch):
    agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm), range(500), propensities=False)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "room", lambda: 2**27)
        with pytest.raises(ValueError, match=r"'weights', of shape \(500, 200\)"):
            agent.choose(np.ones(200))
    assert agent.choose(np.ones(200)).arm in range(500)


def test_memory_that_has_gone_since_the_check_is_explained():
    def run():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    with pytest.raises(ValueError, match=r"2.0 GB of memory, but the system refused"):
        footprint.run_large(run, 2**31, Signature.of(()))


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_limit_counts(name, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CONTROL_GROUPS", tmp_path)
    limit = tmp_path / name
    limit.parent.mkdir(exist_ok=True)
    limit.write_text("max\n")
    assert memory.room() > 2**20
    limit.write_text(f"{2**20}\n")
    assert memory.room() <= 2**20
