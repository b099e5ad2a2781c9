"""The devices that programs run on."""

import contextlib
import threading
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jaxlib import xla_client

_T = TypeVar("_T")
_lock = threading.Lock()
_live: list[xla_client.Device] = []


def default_device() -> xla_client.Device:
    """Return the device on which JAX would run a function now."""
    return _resolved(jax.default_device.value)


def _resolved(chosen: xla_client.Device | str | None) -> xla_client.Device:
    """Return the device that a value of JAX's setting stands for."""
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def on_cpu() -> bool:
    """Tell whether what is traced or run now, on this thread, is for a CPU."""
    return bool(default_device().platform == "cpu")


def tracing_for(device: xla_client.Device) -> contextlib.AbstractContextManager[object]:
    """Return a context in which `on_cpu` answers for this device, whatever JAX's default is."""
    if device.platform == default_device().platform:
        return contextlib.nullcontext()
    return cast(contextlib.AbstractContextManager[object], jax.default_device(device.platform))


def placement(device: xla_client.Device) -> jax.sharding.Sharding:
    """Say that an array lies whole on one device, in the words of the installed JAX."""
    newer = hasattr(jax.sharding, "make_single_device_sharding")
    make = getattr(jax.sharding, "make_single_device_sharding" if newer else "SingleDeviceSharding")
    return cast(jax.sharding.Sharding, make(device))


def live_device() -> xla_client.Device:
    """Return the device of every agent's compiled calls. It is fixed at the first use."""
    with _lock:  # two clients could not read each other's arrays
        if not _live:
            _live.append(_device_for_agents())
    return _live[0]


def _device_for_agents() -> xla_client.Device:
    """Return a CPU that runs a call on the caller's thread, unless the user named an accelerator.

    JAX's own CPU hands each call to another thread, which can cost more than a decision. A trip
    to an accelerator costs more still, so having one is not enough.
    """
    # An agent outlives any `with jax.default_device(...)`, so only the process's setting counts.
    named = jax.default_device.get_global()
    usual = _resolved(named)
    if usual.platform != "cpu" and (named is not None or not _has_cpu()):
        return usual
    client: Any = xla_client.make_cpu_client(asynchronous=False)
    return client.devices()[0]


def _has_cpu() -> bool:
    """Tell whether JAX may use the CPU, which `JAX_PLATFORMS` can leave out."""
    try:
        return bool(jax.local_devices(backend="cpu"))
    except RuntimeError:
        return False


def placed(tree: _T) -> _T:
    """Copy arrays to the `live_device`, one at a time so that few copies are held at once."""
    device = live_device()
    moved: _T = jax.tree.map(lambda x: jax.device_put(np.array(x), device), tree)
    return moved
