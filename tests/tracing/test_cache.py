"""Compiled code that is kept between processes, and all that must keep it from being used."""

import functools
import json
import os
import pathlib
import shutil
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend import core
from jax.interpreters import mlir

import ppl_bandits as pb
from ppl_bandits.numerics import random
from ppl_bandits.tracing import compiling, sharing
from ppl_bandits.tracing.cache import disk, platform
from ppl_bandits.tracing.cache.calls import Call, UnknownError

pytestmark = [pytest.mark.both_stacks, pytest.mark.usefixtures("on_the_cpu")]

KEY = "0" * 64


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(disk.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def afresh(folder, monkeypatch):
    """Runs some work with nothing in memory, and returns its result and the counts."""

    def run(work):
        monkeypatch.setattr(sharing, "_PROOFS", sharing.Memory(256))
        monkeypatch.setattr(sharing, "PROGRAMS", sharing.Memory(256))
        monkeypatch.setattr(compiling, "_by_content", {})
        before = compiling.counts.copy()
        return work(), compiling.counts - before

    return run


def shifted(table, shift):
    def model(arm, reward=None):
        w = numpyro.sample("w", dist.Normal(jnp.sum(table * jnp.ones(2)) + shift))
        numpyro.sample("reward", dist.Normal(w + 0 * arm), obs=reward)

    return model


def posterior_mean(model):
    return pb.fit(model, arm=[0], reward=[2.0]).moments()[0]["w"].item()


def test_a_changed_closure_or_constant_never_gets_an_old_entry(afresh):
    def mean(table, shift):
        return afresh(lambda: posterior_mean(shifted(np.array(table), shift)))

    first, counts = mean([1.0, 2.0], 1.0)
    assert first == pytest.approx(3, rel=1e-12)
    assert counts["compiled"]
    again, counts = mean([1.0, 2.0], 1.0)
    assert again == first
    assert not counts["compiled"]
    assert counts["traced"] < counts["loaded"]
    assert mean([1.0, 4.0], 1.0)[0] == pytest.approx(4, rel=1e-12)
    assert mean([1.0, 2.0], 5.0)[0] == pytest.approx(5, rel=1e-12)


def test_equal_numbers_in_a_closure_are_known_by_their_places(afresh):
    def model(*numbers):
        mean, shift, noise = map(jnp.array, numbers)

        def function(arm, reward=None):
            w = numpyro.sample("w", dist.Normal(mean))
            numpyro.sample("reward", dist.Normal(w + shift + 0 * arm, noise), obs=reward)

        return function

    for noise in (3.0, 5.0):
        found, _ = afresh(functools.partial(posterior_mean, model(3.0, 5.0, noise)))
        assert found == pytest.approx(3 + (2 - 5 - 3) / (1 + noise**2))


def test_a_closure_is_known_by_its_trace(afresh):
    def total(table, power):
        function = functools.partial(compiling.once, lambda x: (x**power * table).sum())
        found, counts = afresh(lambda: function(np.full(3, 2.0)))
        return float(found), counts["compiled"]

    assert total(np.arange(3.0), 2) == (12, 1)
    assert total(np.arange(3.0), 2) == (12, 0)
    assert total(np.arange(1.0, 4), 2) == (24, 1)
    assert total(np.arange(3.0), 3) == (24, 1)


def uniforms():
    """A call that is known by name, so that a hit is not even traced."""
    with jax.enable_x64(True):
        arguments = random.key_from_seed(0), (3,)
        return np.asarray(compiling.program(random.uniform, *arguments)(*arguments))


@pytest.mark.parametrize(
    "change",
    [
        *(f"{name}.__version__" for name in ("jax", "jaxlib", "numpy", "numpyro", "equinox")),
        "installed version",
        "instructions",
        "cores",
        "flags",
    ],
)
def test_another_version_or_processor_never_gets_an_old_entry(change, afresh, monkeypatch):
    first, _ = afresh(uniforms)
    assert afresh(uniforms)[1] == {"loaded": 1}
    for name in ("versions", "processor"):  # each is otherwise read once in a process
        monkeypatch.setattr(platform, name, getattr(platform, name).__wrapped__)
    if change == "installed version":
        monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    elif change == "instructions":
        other = types.SimpleNamespace(__cpu_features__={"AVX2": False})
        monkeypatch.setattr(platform, "_multiarray_umath", other)
    elif change == "cores":
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(999), raising=False)
    elif change == "flags":
        monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"] + " ")
    else:
        monkeypatch.setattr(change, "99")
    again, counts = afresh(uniforms)
    assert counts == {"traced": 1, "compiled": 1}
    np.testing.assert_array_equal(again, first)


def test_edited_source_is_traced_again(afresh, monkeypatch):
    afresh(uniforms)
    monkeypatch.setattr(platform, "SOURCE", "as it was imported")
    for _ in range(2):  # the files now differ from what was imported, so nothing is written
        assert afresh(uniforms)[1] == {"traced": 1, "loaded": 1}


def test_each_precision_has_its_own_entry(afresh):
    def third():
        return compiling.once(lambda x: x / 3, np.ones(())).item()

    for _ in range(2):
        assert afresh(third)[0] == np.float32(1 / 3)
        with jax.enable_x64(True):
            assert afresh(third)[0] == 1 / 3


def test_a_users_own_primitive_or_callback_is_never_kept(afresh, folder):
    def by_primitive(factor):
        primitive = core.Primitive("scaled")
        primitive.def_abstract_eval(lambda x: x)
        mlir.register_lowering(primitive, mlir.lower_fun(lambda x: factor * x, False))
        return primitive.bind

    def by_callback(factor):
        return lambda x: jax.pure_callback(lambda x: factor * np.asarray(x), jax.typeof(x), x)

    for make in (by_primitive, by_callback):
        for factor in (2, 3):
            run = functools.partial(compiling.once, make(factor), np.ones(()))
            assert afresh(run)[0] == factor
    assert not list(folder.iterdir())


_values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1) | st.sampled_from([0.0, -0.0, 1.0, "", "1"]),
    lambda parts: st.lists(parts, max_size=2) | st.tuples(parts) | st.tuples(parts, parts),
    max_leaves=4,
)


@given(st.lists(_values, min_size=2, max_size=30))
def test_calls_have_one_key_only_if_they_are_the_same(values):
    assert len({Call(value).key for value in values}) == len(set(map(repr, values)))


@pytest.mark.parametrize("part", [lambda: 0, shifted, types.SimpleNamespace(), object()])
def test_a_call_with_a_users_code_has_no_key(part):
    with pytest.raises(UnknownError):
        Call([{"deep": part}])


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty", "swapped"])
def test_a_damaged_entry_is_a_miss_and_is_mended(damage, afresh, folder):
    first, _ = afresh(uniforms)
    contents = {path: path.read_bytes() for path in folder.iterdir()}
    for (path, whole), other in zip(contents.items(), reversed(contents.values()), strict=True):
        flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
        path.write_bytes(
            {"cut": whole[:-9], "flipped": flipped, "empty": b"", "swapped": other}[damage]
        )
    again, counts = afresh(uniforms)
    np.testing.assert_array_equal(again, first)
    assert counts["compiled"] == 1
    assert afresh(uniforms)[1] == {"loaded": 1}


posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")


@posix
def test_the_folder_and_its_entries_are_private(afresh, folder):
    before = os.umask(0)
    try:
        afresh(uniforms)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())} == {0o700, 0o600}


@posix
@pytest.mark.parametrize(
    ("opened", "mode"), [("folder", 0o770), ("folder", 0o707), ("parent", 0o777), ("files", 0o666)]
)
def test_what_others_can_write_to_is_not_used(opened, mode, afresh, folder):
    afresh(uniforms)
    paths = {"folder": [folder], "parent": [folder.parent], "files": list(folder.iterdir())}
    for path in paths[opened]:
        path.chmod(mode)
    assert afresh(uniforms)[1] == {"traced": 1, "compiled": 1}


@posix
def test_another_users_folder_is_not_used(folder, monkeypatch):
    assert disk.folder() == folder.resolve()
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert disk.folder() is None


@pytest.mark.skipif(sys.platform != "linux", reason="the folder is named as on Linux")
def test_the_cache_is_on_by_default_and_can_be_off_or_have_no_place(afresh, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(disk.VARIABLE, "off")
    first, _ = afresh(uniforms)
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv(disk.VARIABLE)
    afresh(uniforms)
    assert list((tmp_path / "home" / "ppl_bandits" / "compiled").iterdir())
    (tmp_path / "a file").touch()  # under which not even root can make a folder
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a file" / "home"))
    np.testing.assert_array_equal(afresh(uniforms)[0], first)


def test_the_entries_used_longest_ago_go_first_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(disk, "MAX_BYTES", 10_000)
    rng = np.random.default_rng(0)
    disk.write(KEY, b"in use")
    (folder / "notes.program").write_bytes(bytes(20_000))
    for number in range(1, 40):
        key = f"{number:064}"
        disk.write(key, rng.bytes(1000))
        os.utime(folder / f"{key}.program", (number, number))
        assert sum(path.stat().st_size for path in folder.glob("0*")) <= 10_000
        assert disk.read(KEY) == b"in use"
    assert disk.read(key)
    assert disk.read(f"{1:064}") is None
    assert (folder / "notes.program").exists()


LIVE = """
import json, sys
import jax, numpy as np
settings = dict(jax.config.values)
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
import ppl_bandits as pb
rng, played = np.random.default_rng(0), []
agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm), ["a", "b"], seed=0)
for _ in range(20):
    decision = agent.choose(rng.normal(size=2))
    agent.observe(decision.id, rng.normal())
    played.append([decision.arm, decision.propensity])
try:
    agent.learn("a", 1.0, context=[1.0, 2.0, 3.0])
except ValueError as error:
    played.append(str(error))
lowered = sum("mlir" in name or "backend_compile" in name for name in events)
# This insists on JAX's own generator, and fails once a stored copy of it has been loaded.
jax.jit(lambda key: jax.random.poisson(key, 2.0)).trace(jax.random.key(0))
print(json.dumps({
    "played": played,
    "lowered": lowered,
    "settings": [name for name, x in settings.items() if jax.config.values[name] != x],
}))
"""


def in_a_new_process(code, **variables):
    env = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def test_a_second_process_lowers_nothing_and_plays_the_same(folder, tmp_path):
    """JAX's own cache is on too, since what is loaded from there cannot be written again."""
    of_jax = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    off = in_a_new_process(LIVE, PPL_BANDITS_CACHE="off", **of_jax)
    first = in_a_new_process(LIVE, PYTHONHASHSEED=1, **of_jax)
    second = in_a_new_process(LIVE, PYTHONHASHSEED=2, **of_jax)
    assert off["played"] == first["played"] == second["played"]
    assert first["lowered"] > second["lowered"] == 0
    assert first["settings"] == second["settings"] == []


def test_code_from_a_cleared_cache_is_whole_beside_that_of_jax(afresh, folder, tmp_path):
    code = (
        "import numpy as np, jax.numpy as jnp\n"
        "from ppl_bandits.tracing.compiling import once\n"
        "print(once(lambda x: jnp.linalg.cholesky(x + x).sum(), 2 * np.eye(5)))"
    )
    of_jax = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    assert in_a_new_process(code, **of_jax) == 10
    shutil.rmtree(folder)
    assert [in_a_new_process(code, **of_jax) for _ in range(2)] == [10, 10]


def test_the_import_loads_no_slow_library_and_writes_nothing(folder):
    slow = "arviz matplotlib narwhals optax pandas scipy.optimize scipy.stats sqlalchemy xarray"
    code = "import json, sys; from ppl_bandits import Agent; print(json.dumps(list(sys.modules)))"
    assert set(in_a_new_process(code)).isdisjoint(slow.split())
    assert not folder.exists()


def test_nothing_compiles_outside_the_one_module():
    """The other two hold a jit that is inlined, and one that is only lowered to be hashed."""
    root = pathlib.Path(pb.__file__).parent
    users = {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        if any(word in path.read_text("utf-8") for word in ("jax.jit", "filter_jit"))
    }
    only_names_it = {"modeling/reading/isolation.py", "tracing/rewrites/lapack.py"}
    assert users - only_names_it == {
        "tracing/compiling.py",
        "numerics/random.py",
        "tracing/sameness.py",
    }


def test_a_calls_key_covers_the_source_of_the_whole_package():
    assert pathlib.Path(pb.__file__).parent == platform._PACKAGE
