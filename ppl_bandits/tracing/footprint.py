"""Refuses work that cannot fit in memory, before any of it is allocated.

Every program is measured twice: by its arguments and results once it is traced, which is quick,
and with XLA's own plan of its buffers before it first runs. So no method needs a check of its own.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jaxlib import xla_client

from ppl_bandits.system import memory
from ppl_bandits.tracing.boundary import Signature

Shapes = Mapping[str, tuple[int, ...]]

_SURE_TO_FIT = 2**27  # bytes, for which the limits are not even read
_WAYS_OUT = (
    "Make it smaller, keep fewer draws, or pass fewer rows at a time. The methods that need least "
    "are Laplace(covariance='diagonal', online=True) and SVI(guide='meanfield')."
)


class TooLargeError(ValueError):
    """Work that would need more memory than the process can have."""


def largest_latent(shapes: Shapes) -> str:
    """Return the sentence that names the largest of some latents."""
    name = max(shapes, key=lambda name: math.prod(shapes[name]))
    return f"The largest latent is {name!r}, of shape {tuple(shapes[name])}."


def check_fits(needed: float, shapes: Shapes, device: xla_client.Device | None = None) -> None:
    """Refuse work on latents of these `shapes` that needs more bytes than there are."""
    if needed > _SURE_TO_FIT and needed > (room := _room(device)):
        advice = f"{largest_latent(shapes)} {_WAYS_OUT}" if shapes else "Use smaller inputs."
        raise TooLargeError(
            f"This would need {memory.gigabytes(needed)} of memory, but the process can have "
            f"{memory.gigabytes(room)}. {advice}"
        )


def check_program(needed: float, signature: Signature, device: xla_client.Device) -> None:
    """Do as `check_fits`, for the latents of any models among a program's arguments."""
    if needed > _SURE_TO_FIT:
        arguments = signature.filled([None] * len(signature.inputs))
        check_fits(needed, dict(_latents_in(arguments)), device)


def bytes_of(arrays: object) -> int:
    """Return the size of a pytree of arrays, or of their shapes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def needed_by(code: jax.stages.Compiled) -> int:
    """Return the bytes that one run takes, or 0 where the backend does not tell."""
    plan: Any = code.memory_analysis()
    if plan is None:
        return 0
    # A result is usually copied once, to NumPy or to another device.
    results = 2 * (plan.output_size_in_bytes - plan.alias_size_in_bytes)
    return int(plan.argument_size_in_bytes + plan.temp_size_in_bytes + results)


def _room(device: xla_client.Device | None) -> float:
    of_accelerator = None if device is None else (device.memory_stats() or {}).get("bytes_limit")
    return of_accelerator or memory.room()


def _latents_in(item: object) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Find the models, which lie in a layer above this one, by their `free_shapes`."""
    if isinstance(shapes := getattr(item, "free_shapes", None), dict):
        yield from shapes.items()
    elif isinstance(item, tuple | list):
        for part in item:
            yield from _latents_in(part)
    elif dataclasses.is_dataclass(item):
        yield from _latents_in([getattr(item, x.name, None) for x in dataclasses.fields(item)])
