"""Pickles what holds a user's functions, and refuses what would arrive as something else.

A trace cannot be pickled. Its function is sent in its place, traced again and compared.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import jax

from ppl_bandits.tracing.precision import in_float64


@in_float64
def dumps(item: object, gap: Callable[[object], int | None] = lambda part: None) -> bytes:
    """Pickle lambdas and closures too, and leave out each part to which `gap` gives a number."""

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, part: object) -> int | None:
            return gap(part)

        def reducer_override(self, part: object) -> Any:
            if type(part) is jax.custom_vjp:  # whose __new__ needs an argument
                return object.__new__, (jax.custom_vjp,), vars(part)
            return super().reducer_override(part)  # type: ignore[no-untyped-call]

    file = io.BytesIO()
    try:
        Pickler(file).dump(item)  # type: ignore[no-untyped-call]
    except (pickle.PicklingError, TypeError) as error:
        raise ValueError(
            f"The model or the inference method cannot be pickled: {error}. Keep locks, files "
            "and connections out of what they close over."
        ) from error
    return file.getvalue()


@in_float64
def loads(pickled: bytes, fillings: Sequence[object] = ()) -> Any:
    """Undo `dumps`, with `fillings` in the gaps. JAX's arrays keep their 64 bits."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, gap: int) -> object:
            return fillings[gap]

    return Unpickler(io.BytesIO(pickled)).load()


def check_unchanged(same: bool) -> None:
    """Raise unless what was unpickled computes the `same` as its original."""
    if not same:
        raise ValueError(
            "The model or the inference method computes something else here than when it was "
            "fitted, so a copy would be wrong. A global that it reads has changed, or was set "
            "after its module was imported: bind that value with functools.partial. Otherwise "
            "use the same code and library versions on both sides."
        )
