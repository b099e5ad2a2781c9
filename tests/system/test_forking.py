"""A child that was forked after JAX had started is told so, whoever started it."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.both_stacks, pytest.mark.usefixtures("on_the_cpu")]

FORKS = """
import os, signal
import jax, numpyro

def in_a_child(work, *arguments):
    if not (child := os.fork()):
        signal.alarm(120)  # so that one which hangs says nothing, and ends
        work(*arguments)
        os._exit(0)
    os.waitpid(child, 0)

def serve(case):
    import ppl_bandits as pb
    try:
        pb.Agent(pb.Thompson(pb.models.bernoulli), ["a", "b"]).choose()
        print(f"{case}: served", flush=True)
    except RuntimeError as error:
        print(f"{case}: refused" if "after the fork" in str(error) else error, flush=True)

def preload():
    import ppl_bandits as pb
    pb.Thompson(pb.models.bernoulli)
    in_a_child(serve, "import, fork")
    jax.devices()
    in_a_child(serve, "import, JAX, fork")

def start_and_serve():
    jax.devices()
    serve("fork, JAX, import")

def import_and_start():
    from ppl_bandits.system import forking
    forking._lost_its_threads = lambda: False  # as on a system other than Linux
    jax.devices()
    in_a_child(serve, "bare import, JAX, fork")

in_a_child(preload)
in_a_child(import_and_start)
in_a_child(start_and_serve)
jax.devices()
in_a_child(serve, "JAX, fork, import")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a fork before the import")
def test_only_a_fork_after_jax_has_started_is_refused():
    done = subprocess.run([sys.executable, "-c", FORKS], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == [
        "import, fork: served",
        "import, JAX, fork: refused",
        "bare import, JAX, fork: refused",
        "fork, JAX, import: served",
        "JAX, fork, import: refused",
    ]
