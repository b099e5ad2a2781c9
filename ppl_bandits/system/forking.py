"""Refuses to compute in a process that was forked after JAX had started, where it would hang."""

import functools
import os

_forks: list[None] = []


@functools.cache
def _watch() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _forks.append(None))


def is_forked() -> bool:
    """Tell whether an ancestor of this process had computed before it forked."""
    return bool(_forks)


def check() -> None:
    """Raise in such a process. Call it before JAX computes."""
    if _forks:
        raise RuntimeError(
            "This process was forked from one in which ppl_bandits had already computed, and JAX "
            "would hang here. Create the agent in each worker after the fork, and none before it: "
            "turn off the server's preloading, or use multiprocessing.get_context('spawn'). With "
            "store=, the workers then share one experiment."
        )
    _watch()
