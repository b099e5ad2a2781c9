"""Tells whether JAX has started in this process, without loading it."""

import sys


def has_started() -> bool:
    """Tell whether any code has asked JAX for a device, which starts its threads."""
    bridge = sys.modules.get("jax._src.xla_bridge")  # which may be absent, or half imported
    # `backends_are_initialized` takes a lock, which a fork may have copied while it was held.
    return bool(getattr(bridge, "_at_fork_handler_installed", False))
