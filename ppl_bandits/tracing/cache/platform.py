"""All that compiled code depends on besides its program: versions, settings and the processor."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import pathlib
import platform
import sys

import jax
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

_PACKAGE = pathlib.Path(__file__).parents[2]
_LIBRARIES = ("jax", "jaxlib", "numpy", "scipy", "numpyro", "equinox", "optax", "ppl_bandits")
# The other lines of /proc/cpuinfo, such as the clock rate, change while a machine runs.
_PROCESSOR_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU ")
# These say where JAX's own cache lies and what is logged, and change no program.
_IDLE_SETTINGS = ("compilation_cache", "persistent_cache", "log_compiles", "explain_cache")
_FIRST_FLAGS = os.environ.get("XLA_FLAGS", "")  # XLA reads them once, and misses a later change


def description() -> str:
    """Describe the versions, the processor, and the settings that hold on this thread."""
    # `jax.config.values` fails if another thread imports a module that adds a setting.
    holders = jax.config._value_holders.copy()
    settings = sorted(
        (name, str(holder.value))
        for name, holder in holders.items()
        if not any(idle in name for idle in _IDLE_SETTINGS)
    )
    flags = _FIRST_FLAGS, os.environ.get("XLA_FLAGS", "")
    return repr((versions(), processor(), settings, flags))


@functools.cache
def versions() -> tuple[str, ...]:
    """Return the version of Python, and of each library whose code goes into a program."""
    return sys.version, *map(_version, _LIBRARIES)


def _version(library: str) -> str:
    # After an upgrade, a running process still has the old module. Both versions then count.
    loaded = "" if library == "optax" else getattr(sys.modules.get(library), "__version__", "")
    try:
        return f"{library} {loaded} {importlib.metadata.version(library)}"
    except importlib.metadata.PackageNotFoundError:
        return f"{library} {loaded}"


@functools.cache
def processor() -> tuple[object, ...]:
    """Return the processor's kind and instructions, and how many cores XLA splits work among."""
    lines: set[str] = set()
    with contextlib.suppress(OSError):
        lines = set(pathlib.Path("/proc/cpuinfo").read_text().splitlines())
    kind = sorted(line for line in lines if line.startswith(_PROCESSOR_FIELDS))
    instructions = sorted(_multiarray_umath.__cpu_features__.items())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return sys.platform, platform.machine(), kind, instructions, cores


def read_source() -> str | None:
    """Hash this package's code as it is on disk now. None means that it has no source there."""
    hasher = hashlib.sha256()
    paths = sorted(_PACKAGE.rglob("*.py"))
    try:
        for path in paths:
            hasher.update(path.read_bytes())
    except OSError:
        return None
    return hasher.hexdigest() if paths else None


SOURCE = read_source()
"""The hash of the code that this process runs, so it is taken on import."""
