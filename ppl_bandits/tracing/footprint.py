"""Refuses work that cannot fit in memory, before any of it is allocated.

Every program is measured twice: by its results once it is traced, which is quick,
and with XLA's own plan of its buffers before it first runs. So no method needs a check of its own.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
from jaxlib import xla_client

from ppl_bandits.system import memory
from ppl_bandits.tracing.boundary import Signature

Shapes = Mapping[str, tuple[int, ...]]

_T = TypeVar("_T")

SURE_TO_FIT = 2**27
"""So many bytes are taken without a look at what is left."""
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
    """Refuse work on latents of these `shapes` that would take more bytes than are left."""
    if needed > SURE_TO_FIT and needed > (room := _room(device)):
        raise _refusal(needed, f"only {memory.gigabytes(room)} are left", shapes)


def check_program(needed: float, signature: Signature, device: xla_client.Device) -> None:
    """Do as `check_fits`, for the latents of any models among a program's arguments."""
    if needed > SURE_TO_FIT:
        check_fits(needed, _latents_of(signature), device)


def run_large(run: Callable[[], _T], needed: float, signature: Signature) -> _T:
    """Run a program that did fit, and explain it if the memory has gone since."""
    try:
        result: _T = jax.block_until_ready(run())
    except jax.errors.JaxRuntimeError as error:
        if "out of memory" not in str(error).lower():
            raise
        raise _refusal(needed, "the system refused that", _latents_of(signature)) from None
    return result


def bytes_of(arrays: object) -> int:
    """Return the size of a pytree of arrays, or of their shapes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def needed_by(code: jax.stages.Compiled) -> int:
    """Return the bytes that a run takes beyond its arguments, or 0 if that is not known."""
    plan: Any = code.memory_analysis()
    if plan is None:
        return 0
    # A result is usually copied once, to NumPy or to another device.
    results = 2 * (plan.output_size_in_bytes - plan.alias_size_in_bytes)
    return int(plan.temp_size_in_bytes + results)


def _refusal(needed: float, obstacle: str, shapes: Shapes) -> TooLargeError:
    advice = f"{largest_latent(shapes)} {_WAYS_OUT}" if shapes else "Use smaller inputs."
    return TooLargeError(
        f"This would take {memory.gigabytes(needed)} of memory, but {obstacle}. {advice}"
    )


def _room(device: xla_client.Device | None) -> float:
    usage = (None if device is None else device.memory_stats()) or {}
    if "bytes_limit" in usage:  # an accelerator has its own memory
        return float(usage["bytes_limit"] - usage["bytes_in_use"])
    return memory.room()


def _latents_of(signature: Signature) -> Shapes:
    return dict(_latents_in(signature.filled([None] * len(signature.inputs))))


def _latents_in(item: object) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Find the models, which lie in a layer above this one, by their `free_shapes`."""
    if isinstance(shapes := getattr(item, "free_shapes", None), dict):
        yield from shapes.items()
    elif isinstance(item, tuple | list):
        for part in item:
            yield from _latents_in(part)
    elif dataclasses.is_dataclass(item):
        yield from _latents_in([getattr(item, x.name, None) for x in dataclasses.fields(item)])
