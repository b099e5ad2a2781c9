"""Settings that shorten compiling, which takes most of the tests' time."""

import contextlib
import gc
import math
import os
from unittest import mock

import jax
import scipy.linalg  # noqa: F401
from threadpoolctl import threadpool_limits


def compile_quickly(cache):
    """Set up this process and its children. Call it before JAX computes anything."""
    os.environ["PPL_BANDITS_CACHE"] = str(cache)
    flags = [
        "--xla_cpu_parallel_codegen_split_count=1",
        "--xla_backend_optimization_level=1",  # for the slow tests; the others use none
        "--xla_disable_hlo_passes=tree_reduction_rewriter",  # which makes one sum several kernels
        "--xla_llvm_disable_expensive_passes=true",
    ]
    if jax.__version_info__ < (0, 11):  # later versions have only the slower code generator
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
    for name, value in {
        "jax_disable_most_optimizations": True,
        "jax_traceback_in_locations_limit": 0,
    }.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its threads spin while other workers hold the cores
    threadpool_limits(1, "blas")
    gc.set_threshold(100_000)  # tracing makes many objects, and few are garbage


@contextlib.contextmanager
def without_default_checks():
    """Leave out the spot checks, the exact moves of a posterior's draws, and the test of misfit."""
    with (
        mock.patch("ppl_bandits.health.spot_checks._MOST", 0),
        mock.patch("ppl_bandits.health.fitted.why_unchecked", return_value="Switched off."),
        mock.patch("ppl_bandits.fitting.fit.ENOUGH", math.inf),
        mock.patch("ppl_bandits.simulation.misfit.ENOUGH", math.inf),
    ):
        yield
