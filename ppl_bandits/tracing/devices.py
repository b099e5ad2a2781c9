"""The devices that programs run on."""

import threading
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jaxlib import xla_client

_T = TypeVar("_T")
_lock = threading.Lock()
_synchronous: list[xla_client.Device] = []


def default_device() -> xla_client.Device:
    """Return the device on which JAX would run a function now."""
    chosen: Any = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def placement(device: xla_client.Device) -> jax.sharding.Sharding:
    """Say that an array lies whole on one device, in the words of the installed JAX."""
    newer = hasattr(jax.sharding, "make_single_device_sharding")
    make = getattr(jax.sharding, "make_single_device_sharding" if newer else "SingleDeviceSharding")
    return cast(jax.sharding.Sharding, make(device))


def live_device() -> xla_client.Device | None:
    """Return a CPU that runs a call on the caller's thread, or None if JAX has an accelerator.

    JAX's own CPU hands each call to another thread, which can cost more than a decision.
    """
    if jax.default_backend() != "cpu":
        return None
    with _lock:  # two clients could not read each other's arrays
        if not _synchronous:
            client: Any = xla_client.make_cpu_client(asynchronous=False)
            _synchronous.append(client.devices()[0])
    return _synchronous[0]


def placed(tree: _T) -> _T:
    """Copy arrays to the `live_device`, one at a time so that few copies are held at once."""
    device = live_device()
    moved: _T = jax.tree.map(lambda x: jax.device_put(np.array(x), device), tree)
    return moved
