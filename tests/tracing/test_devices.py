"""Work runs on the device that was asked for, and a live agent on a CPU unless told otherwise."""

import json
import os
import subprocess
import sys

import jax
import pytest

pytestmark = pytest.mark.both_stacks

USES = """
import json
import jax
import ppl_bandits as pb
from ppl_bandits.tracing import compiling

ran_on = set()
run = compiling.Program.run

def noting(program, *arrays):
    result = run(program, *arrays)
    ran_on.update(x.device for x in jax.tree.leaves(result) if isinstance(x, jax.Array))
    return result

compiling.Program.run = noting
policy = pb.Thompson(pb.models.bernoulli)
"""

SIMULATE = """
chosen = jax.devices("cpu")[1]
with jax.default_device(chosen):
    pb.simulate(pb.envs.Bernoulli([0.5, 0.4]), {"a": policy, "b": pb.Uniform()}, 10, 4, workers=2)
print(json.dumps([x == chosen for x in ran_on]))
"""

SERVE = """
agent = pb.Agent(policy, ["a", "b"], seed=0)
agent.observe(agent.choose().id, 1)
ran_on.clear()
agent.observe(agent.choose().id, 1)
print(json.dumps([x.platform for x in ran_on]))
"""


def printed_by(code, **variables):
    command = [sys.executable, "-c", USES + code]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def test_a_simulations_threads_keep_to_the_callers_device():
    assert printed_by(SIMULATE, JAX_NUM_CPU_DEVICES="2") == [True]


def test_an_agent_takes_a_gpu_only_when_the_process_names_it():
    if "cuda" not in jax.devices()[0].client.platform_version:
        pytest.skip("JAX has no NVIDIA GPU")
    assert printed_by(SERVE) == ["cpu"]
    assert printed_by(SERVE, JAX_DEFAULT_DEVICE="gpu") == ["gpu"]
    assert printed_by(SERVE, JAX_PLATFORMS="cuda") == ["gpu"]
