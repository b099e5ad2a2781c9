"""Counter-based random numbers that XLA fuses into the code around them.

Keys are ordinary JAX keys, so user code can hand them to `jax.random`. The functions here
hash a key and a position with the SplitMix64 finaliser (Steele, Lea and Flood, 2014), because
JAX's own generator runs on a CPU as a loop that costs more than the rest of a decision.

A value depends only on its key and position. Drawing a few positions therefore gives the same
numbers as drawing all of them, which is what lets a sampler skip untouched weights.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import NDArray

from ppl_bandits.numerics.batching import flattened
from ppl_bandits.tracing.arrays import define_prng_impl, is_traced
from ppl_bandits.types import Key

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_KEY_STREAM = np.uint64(0xD1B54A32D192ED03)  # keeps derived keys apart from drawn values
_LOW_WORD = np.uint64(0xFFFFFFFF)
_barrier: Callable[[Array], Array] = jax.lax.optimization_barrier


def key_from_seed(seed: int) -> Key:
    """Make a key that does not depend on the user's default generator."""
    return _on_host(np.array(seed, np.uint64))


def _on_host(words: NDArray[np.uint64]) -> Key:
    """Make keys of their 64-bit words, with no program to compile."""
    data = np.stack([words >> np.uint64(32), words & _LOW_WORD], -1).astype(np.uint32)
    return Key(jax.random.wrap_key_data(cast(Array, data), impl="threefry2x32"))


def _word(key: Key) -> Array:
    return _word_of(jax.random.key_data(key))


def _word_of(data: Array) -> Array:
    # Half by half, here and in `_as_data`, so that XLA sees a key's two halves come straight back.
    return (data[0].astype(jnp.uint64) << 32) | data[1].astype(jnp.uint64)


def _counter(word: Array, index: ArrayLike) -> Array:
    return word + (jnp.asarray(index).astype(jnp.uint64) + 1) * _GOLDEN_GAMMA


def counters(key: Key, index: ArrayLike) -> Array:
    """Return the number that `bits_at` hashes for each position in `index`."""
    # Without the barrier, XLA would derive the key anew for each position.
    word = _barrier(_word(key)) if np.ndim(index) else _word(key)
    return _counter(word, index)


def scramble(z: Array, attempt: ArrayLike = 0) -> Array:
    """Hash counters to 64 random bits. Each `attempt` gives independent ones."""
    bits: Array = _mixed(z + (jnp.asarray(attempt).astype(jnp.uint64) << 48) * _GOLDEN_GAMMA)
    return bits


def _mixed(z: Any) -> Any:
    """Apply the finaliser, in JAX or in NumPy."""
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


def fold_in(key: Key, number: ArrayLike) -> Key:
    """Derive an independent key from a key and an integer, or one for each of several."""
    if is_traced(key) or is_traced(number):
        derived: Key = _fold_in(key, number)
        return derived
    with jax.ensure_compile_time_eval():
        high, low = np.asarray(jax.random.key_data(key)).astype(np.uint64)
    with np.errstate(over="ignore"):
        steps = (np.asarray(number).astype(np.uint64) + np.uint64(1)) * _GOLDEN_GAMMA
        return _on_host(_mixed(((high << np.uint64(32) | low) ^ _KEY_STREAM) + steps))


@functools.partial(jax.jit, inline=True)  # so that it is traced once
def _fold_in(key: Key, number: ArrayLike) -> Key:
    word = scramble(_counter(_word(key) ^ _KEY_STREAM, number))
    return Key(jax.random.wrap_key_data(_as_data(word), impl="threefry2x32"))


def split(key: Key, count: int = 2) -> list[Key]:
    """Derive a few independent keys, to unpack into names."""
    return [fold_in(key, number) for number in range(count)]


def key_array(key: Key, count: int) -> Key:
    """Derive many independent keys, to map over."""
    traced = is_traced(key)
    return fold_in(key, jnp.arange(count) if traced else np.arange(count))


def bits_at(key: Key, index: ArrayLike) -> Array:
    """Return 64 random bits for each position in `index`."""
    # Hashing is all that is done with these, and the barrier in `counters` would cost more.
    return bits_after(_word(key), index)


def bits_after(word: Array, index: ArrayLike) -> Array:
    """Do as `bits_at` with 64 random bits for a key, which takes fewer kernels inside a loop."""
    return scramble(_counter(word, index))


def low_uniform(bits: Array) -> Array:
    """Turn the low 23 bits into a float32 strictly between 0 and 1."""
    return ((bits & np.uint64(2**23 - 1)).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23


def high_normal(bits: Array) -> Array:
    """Turn the high 24 bits into a float32 standard normal."""
    centred = (bits >> 40).astype(jnp.int32) - 2**23
    return math.sqrt(2) * jax.lax.erf_inv((centred.astype(jnp.float32) + 0.5) * 2.0**-23)


def normal_at(key: Key, index: ArrayLike) -> Array:
    """Return a standard normal for each position in `index`."""
    return jnp.asarray(_normal(counters(key, index)), jnp.float64)


@flattened
def _normal(counter: Array) -> Array:
    # Without the barriers XLA undoes the flattening, and recomputes a normal for each use.
    return _barrier(high_normal(scramble(_barrier(counter))))


def _positions(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape)).reshape(shape)


def normal(key: Key, shape: tuple[int, ...] = ()) -> Array:
    """Return an array of standard normals."""
    return normal_at(key, _positions(shape))


def as_uniform(bits: Array) -> Array:
    """Turn the high 53 bits into a uniform on [0, 1)."""
    return (bits >> 11).astype(jnp.int64) * 2.0**-53


def uniform(key: Key, shape: tuple[int, ...] = ()) -> Array:
    """Return an array of 53-bit uniforms on [0, 1)."""
    return as_uniform(bits_at(key, _positions(shape)))


def integer(key: Key, bound: ArrayLike) -> Array:
    """Return one integer from 0 to `bound - 1`."""
    return (uniform(key) * bound).astype(jnp.int64)


def _words(data: Array, shape: tuple[int, ...]) -> Array:
    return scramble(_counter(_word_of(data), _positions(shape)))


def _as_data(word: Array) -> Array:
    return jnp.stack([(word >> 32).astype(jnp.uint32), word.astype(jnp.uint32)], -1)


# These have names, by which the cache of compiled code knows them.
def _quick_seed(seed: Array) -> Array:
    return _as_data(seed.astype(jnp.uint64))


def _quick_split(data: Array, shape: Sequence[int | Any]) -> Array:
    return _as_data(scramble(_words(data, tuple(shape)) ^ _KEY_STREAM))


def _quick_bits(data: Array, width: int, shape: Sequence[int | Any]) -> Array:
    return (_words(data, tuple(shape)) >> (64 - width)).astype(f"uint{width}")


def _quick_fold_in(data: Array, number: int) -> Array:
    return _as_data(scramble(_counter(_word_of(data) ^ _KEY_STREAM, number)))


_QUICK = define_prng_impl(
    key_shape=(2,),
    seed=_quick_seed,
    split=_quick_split,
    random_bits=_quick_bits,
    fold_in=_quick_fold_in,
    name="splitmix64",
)


def quick_key(key: Key) -> Key:
    """Return a key with which `jax.random` uses this module's hash, for other libraries' loops."""
    return Key(jax.random.wrap_key_data(jax.random.key_data(key), impl=_QUICK))
