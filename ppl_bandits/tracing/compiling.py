"""Turns the library's functions into compiled programs. Every program goes through here.

Arrays among the arguments are a program's inputs. All else is fixed in it. A program is sought in
three places before XLA is asked for it:

1. In memory, by its function and its fixed arguments.
2. On disk by the same, which spares tracing, if `calls` can describe them.
3. In memory and on disk by the content of its trace, which spares lowering and compiling.
"""

import collections
import contextlib
import functools
import hashlib
import math
import pickle
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import jax
from jax._src import config, core
from jax.experimental import serialize_executable
from jax.extend.core import jaxpr_as_fun
from jax.tree_util import PyTreeDef
from jaxlib import xla_client
from jaxlib.cpu import _lapack

from ppl_bandits.tracing import footprint, sharing
from ppl_bandits.tracing.arrays import is_key
from ppl_bandits.tracing.boundary import Signature, arrays_of, incoming, outgoing
from ppl_bandits.tracing.cache import disk, platform
from ppl_bandits.tracing.cache.calls import Call, UnknownError
from ppl_bandits.tracing.content import program_digest
from ppl_bandits.tracing.devices import default_device, placement, tracing_for
from ppl_bandits.tracing.rewrites.lapack import never_blocking

_P = ParamSpec("_P")
_R = TypeVar("_R")

counts: collections.Counter[str] = collections.Counter()
"""How many programs this process has "traced", "compiled", and "loaded" from disk."""


class Options(NamedTuple):
    """How a function is compiled."""

    donate: int | None = None
    """The place of an argument whose arrays the program may write into."""
    optimise: bool = True
    """False suits a program that does so little work that optimising costs more than it saves."""
    device: xla_client.Device | None = None
    """Where it runs, if not on JAX's default device."""
    short_sums: bool = False
    """Whether it sums along short axes, which XLA's own loops do quicker than a library's."""
    brief: bool = False
    """Whether it is over so soon that handing its kernels to other threads would only delay it."""


class _Executable:
    """Machine code, which is made when it is first needed, by one thread alone."""

    def __init__(self, make: Callable[[], jax.stages.Compiled]) -> None:
        self._make: Callable[[], jax.stages.Compiled] | None = make
        self._lock = threading.Lock()

    def get(self) -> jax.stages.Compiled:
        with self._lock:
            if self._make is not None:
                self._code = self._make()
                self._make = None
        return self._code


_by_content: "weakref.WeakValueDictionary[str, _Executable]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Program(Generic[_R]):
    """A function that is compiled for arguments of certain shapes and fixed values."""

    def __init__(
        self,
        executable: _Executable,
        signature: Signature,
        structure: PyTreeDef,
        device: xla_client.Device,
    ) -> None:
        self._keys = {place for place, x in enumerate(signature.inputs) if is_key(x)}
        self._executable = executable
        self._signature = signature
        self._structure = structure
        self._device = device
        self.memory = 0
        """The bytes that a run takes beyond its arguments, once it is `ready`."""
        self._code: jax.stages.Compiled | None = None

    def ready(self) -> "Program[_R]":
        """Finish compiling now, in place of at the first call. Refuse it if it cannot fit."""
        if self._code is None:
            code = self._executable.get()
            self.memory = footprint.needed_by(code)
            footprint.check_program(self.memory, self._signature, self._device)
            self._code = code
        return self

    def begin(self) -> None:
        """Compile on another thread, so that this one can trace what comes next."""

        def finish() -> None:
            with contextlib.suppress(Exception):  # the first call meets it again, and raises it
                self.ready()

        if self._code is None:
            threading.Thread(target=finish, name="ppl_bandits compiler").start()

    def outline(self) -> _R:
        """Return the result with None for each array. That takes no run, and no compiling."""
        result: _R = self._structure.unflatten([None] * self._structure.num_leaves)
        return result

    def run(self, *arrays: Any) -> _R:
        """Run on the arrays of the arguments, in the order in which they are flattened."""
        code = self._code or self.ready()._code
        assert code is not None
        if config.disable_jit.value:  # under which JAX refuses to run compiled code
            with jax.disable_jit(False):
                return self.run(*arrays)
        if keys := self._keys:
            # `jax.random.key_data` gives the same array, but takes as long as a small program.
            arrays = tuple(x._base_array if i in keys else x for i, x in enumerate(arrays))
        if self.memory > footprint.SURE_TO_FIT:
            run = functools.partial(code, *arrays)
            leaves = footprint.run_large(run, self.memory, self._signature)
        else:
            leaves = code(*arrays)
        result: _R = self._structure.unflatten(leaves)
        return result

    def __call__(self, *args: object) -> _R:
        """Run on arguments like those that it was made for."""
        return self.run(*arrays_of(args))


def compiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compile a function for each set of shapes and fixed arguments that it is called with.

    The function must read nothing but its arguments, which go by position. A user's own class
    among them counts as unchanged, so some other argument has to tell one use from the next.
    """
    return _compiled(function, Options())


def compiled_quickly(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Do as `compiled`, for a function that does too little work to be worth optimising."""
    return _compiled(function, Options(optimise=False))


def _compiled(function: Callable[_P, _R], options: Options) -> Callable[_P, _R]:
    @functools.wraps(function)
    def wrapper(*args: _P.args, **named: _P.kwargs) -> _R:
        if not core.trace_state_clean() or config.disable_jit.value:
            return function(*args, **named)
        assert not named
        found = remembered(wrapper, *args, options=options)
        # Waiting raises a program's failure in this call, and not where its result is first read.
        result: _R = jax.block_until_ready(found(*args))
        return result

    return wrapper


_DEFAULTS = Options()


def remembered(
    function: Callable[..., _R], *args: object, options: Options = _DEFAULTS
) -> Program[_R]:
    """Return the program that `compiled` would run on these arguments."""
    signature = Signature.of(args)
    key = function, signature, options, config.trace_context()
    return sharing.PROGRAMS.get(key, lambda: _program(function, signature, options))


def program(
    function: Callable[..., _R], *args: object, options: Options = _DEFAULTS, uses: object = None
) -> Program[_R]:
    """Return a program for the code as it is now. Arrays may be given by their shapes.

    A user's methods, or a closure, may read what has changed, so those are traced every time.
    `uses` holds any modules besides the arguments whose methods the function runs.
    """
    if list(sharing.unknown_code((function, args, uses))):
        return _program(function, Signature.of(args), options)
    return remembered(function, *args, options=options)


def once(function: Callable[..., _R], *args: object) -> _R:
    """Run any function, a closure too, that does little work and is not called again."""
    return program(function, *args, options=Options(optimise=False))(*args)


def _program(function: Callable[..., _R], signature: Signature, options: Options) -> Program[_R]:
    sharing.make_room()
    device = options.device or default_device()
    # Other devices' code has not been tried in the cache.
    kept = device.platform == "cpu" and disk.folder() is not None
    setting = platform.description(), _flags(options), options.device is None
    call = _call(function, signature, options.donate, setting) if kept else None
    if call is not None and (found := _recalled(call, signature, device)) is not None:
        return found
    traced, structure = _trace(function, signature, options.donate, device)
    # A result may take the place of an argument.
    at_least = footprint.bytes_of(traced.out_info) - footprint.bytes_of(traced.in_avals)
    footprint.check_program(at_least, signature, device)
    content = program_digest(traced.jaxpr)
    if content is None:
        return Program(_Executable(_compiler(traced, options, None)), signature, structure, device)
    whole = repr((content, signature.places_in(options.donate), str(device), setting))
    key = hashlib.sha256(whole.encode()).hexdigest()
    executable = _existing(key, device)
    if executable is None:
        executable = _shared(key, _compiler(traced, options, key if kept else None))
    # Code that was edited since the import may be partly old and partly new.
    if call is not None and platform.read_source() == platform.SOURCE:
        with contextlib.suppress(UnknownError):
            disk.write(call.key, pickle.dumps((key, call.dumps(structure))))
    return Program(executable, signature, structure, device)


def _call(
    function: Callable[..., object], signature: Signature, donate: int | None, setting: object
) -> Call | None:
    if platform.SOURCE is None:
        return None
    try:
        return Call(platform.SOURCE, setting, function, signature.described(), donate)
    except UnknownError:
        return None


def _recalled(call: Call, signature: Signature, device: xla_client.Device) -> Program[Any] | None:
    entry = disk.read(call.key)
    if entry is None:
        return None
    key, structure = pickle.loads(entry)
    executable = _existing(key, device)
    if executable is None:
        return None
    return Program(executable, signature, call.loads(structure), device)


def _trace(
    function: Callable[..., object],
    signature: Signature,
    donate: int | None,
    device: xla_client.Device,
) -> tuple[jax.stages.Traced, PyTreeDef]:
    """Trace a function as one from arrays to arrays, and return the structure of its result."""
    structures = []

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        typed = [
            jax.random.wrap_key_data(x, impl=like.dtype._impl) if is_key(like) else x
            for x, like in zip(arrays, signature.inputs, strict=True)
        ]
        result = jax.tree.map(outgoing, function(*signature.filled(typed)))
        leaves, structure = jax.tree.flatten(result)
        structures.append(structure)
        return leaves

    place = placement(device)
    inputs = list(map(incoming, signature.inputs))

    def traced_by_jit(run: Callable[..., object]) -> jax.stages.Traced:
        run.__name__ = _name(function)
        donated = signature.places_in(donate)
        jitted = jax.jit(run, in_shardings=place, out_shardings=place, donate_argnums=donated)
        with jax.disable_jit(False), tracing_for(device):
            return jitted.trace(*inputs)

    counts["traced"] += 1
    traced = traced_by_jit(flat)
    safe = never_blocking(traced.jaxpr) if device.platform == "cpu" else traced.jaxpr
    if safe is not traced.jaxpr:
        traced = traced_by_jit(functools.partial(jaxpr_as_fun(safe)))
    return traced, structures[0]


def _name(function: object) -> str:
    """Name a program. The name is part of JAX's key too, and `_compiler` says why that matters."""
    name = getattr(function, "__name__", "program").strip("_<>")
    return name if disk.folder() is None else f"{name}_kept"


def _flags(options: Options) -> dict[str, Any]:
    """Return the settings of XLA for one program. They change no other."""
    flags: dict[str, Any] = {} if options.optimise else {"xla_backend_optimization_level": 0}
    if options.device is None and not options.short_sums:
        return flags
    # An agent's sums are short. Cutting each into a tree adds kernels to compile, and a call into
    # YNNPACK costs more than the sum.
    flags["xla_disable_hlo_passes"] = "tree_reduction_rewriter"
    if jax.__version_info__ < (0, 13):  # a later XLA may refuse the name of an experimental flag
        flags["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
        if options.brief:  # kernels that share their buffers run in turn
            flags["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    return flags


def _compiler(
    traced: jax.stages.Traced, options: Options, key: str | None
) -> Callable[[], jax.stages.Compiled]:
    """Lower a trace, under this thread's settings. Return what compiles it, on any thread."""
    # The lines of source behind each operation are slow to add.
    with config.traceback_in_locations_limit(0), jax.disable_jit(False):
        lowered = traced.lower()
    flags = _flags(options)
    compile_it: Callable[[], jax.stages.Compiled] = functools.partial(lowered.compile, flags)

    def compile_and_keep() -> jax.stages.Compiled:
        counts["compiled"] += 1
        if key is None:
            return compile_it()
        # Code that came from JAX's own persistent cache serialises without its kernels, and fails
        # when it is run. So that cache is never given a program of this name.
        with config.persistent_cache_min_compile_time_secs(math.inf):
            code = compile_it()
        with contextlib.suppress(ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
            disk.write(key, pickle.dumps(serialize_executable.serialize(code)))
        return code

    return compile_and_keep


def _existing(key: str, device: xla_client.Device) -> _Executable | None:
    """Return the code with this key from memory, or else from disk."""
    if (executable := _by_content.get(key)) is not None:
        return executable
    entry = disk.read(key)
    if entry is None:
        return None
    # Lowering does this otherwise, and without it the first factorisation ends the process.
    _lapack.initialize()
    machine_code, inputs, outputs = pickle.loads(entry)
    try:
        code = serialize_executable.deserialize_and_load(
            machine_code, inputs, outputs, backend=device.client, execution_devices=[device]
        )
    except (ValueError, jax.errors.JaxRuntimeError):
        return None
    counts["loaded"] += 1
    return _shared(key, lambda: code)


def _shared(key: str, make: Callable[[], jax.stages.Compiled]) -> _Executable:
    with _lock:
        return _by_content.setdefault(key, _Executable(make))
