"""Threads that leave the user's warnings switched on.

ArviZ and NumPyro ignore all warnings during some calls, by `warnings.catch_warnings`, which acts on
the whole process. Where two threads overlap in it, the last to leave puts back the other's
"ignore", and no `InferenceWarning` is ever shown again.
"""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
from threadpoolctl import threadpool_limits

WARNING_FILTERS = threading.RLock()
"""Held around any call that is known to change the filters for a while."""


@contextlib.contextmanager
def thread_pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool, and afterwards put the warning filters back as they were.

    Meanwhile BLAS starts no threads of its own. They would spin while they wait for a busy core,
    which made two runs of a neural-linear model ten times slower.
    """
    with contextlib.ExitStack() as stack:
        if workers > 1:
            # This loads the BLAS that JAX calls, so that the limit finds it.
            import scipy.linalg  # noqa: F401

            stack.enter_context(threadpool_limits(1, "blas"))
        with WARNING_FILTERS:
            stack.enter_context(warnings.catch_warnings())
        pool = ThreadPoolExecutor(workers, initializer=_use, initargs=(jax.default_device.value,))
        yield stack.enter_context(pool)


def _use(device: object) -> None:
    """Give a new thread its caller's `jax.default_device` for life, since it inherits none."""
    jax.default_device(device).__enter__()
