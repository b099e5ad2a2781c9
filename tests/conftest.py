import os
import pathlib

import budget
import hypothesis
import jax
import matplotlib
import pytest
from compiling import compile_quickly
from postgres import Server

from ppl_bandits.system import mappings
from ppl_bandits.tracing import sharing

matplotlib.use("Agg")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")

_gauge = mappings.Gauge(0.5)


def pytest_addoption(parser):
    parser.addoption("--verify", action="store_true", help="run the long sweeps, and not the rest")


def pytest_configure(config):
    compile_quickly(os.environ.get("PPL_BANDITS_CACHE") or config.rootpath / ".compiled")
    config.pluginmanager.register(budget.Budget(config))


def is_long(item):
    """Tell whether a test belongs to `make verify`. Its mark may name cases that do not."""
    mark = item.get_closest_marker("verify")
    case = item.callspec.id if hasattr(item, "callspec") else None
    return mark is not None and case not in mark.kwargs.get("but", ())


def pytest_collection_modifyitems(config, items):
    verifying = config.getoption("verify")
    config.hook.pytest_deselected(items=[item for item in items if is_long(item) != verifying])
    items[:] = [item for item in items if is_long(item) == verifying]
    # The slow tests run first, or they would reuse code that others compiled unoptimised.
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


def pytest_runtest_setup(item):
    """Most tests spend their time compiling, which is quicker without LLVM's optimisations."""
    jax.config.update("jax_disable_most_optimizations", item.get_closest_marker("slow") is None)


def pytest_runtest_logfinish():
    """Make room between tests, before the library would do it inside one that counts compiles."""
    sharing.make_room(_gauge)


class Compilations:
    def __init__(self):
        self.clear()

    def clear(self):
        self.before = budget.so_far()

    def __len__(self):
        return budget.so_far() - self.before


@pytest.fixture
def compilations():
    """Grows by one item for each program that is compiled, or loaded from the cache."""
    return Compilations()


@pytest.fixture
def real_data():
    if "PPL_BANDITS_DATA" not in os.environ:
        pytest.skip("PPL_BANDITS_DATA does not name a folder of real data")
    return pathlib.Path(os.environ["PPL_BANDITS_DATA"])


@pytest.fixture(scope="session")
def server():
    if "PPL_BANDITS_POSTGRES" not in os.environ:
        pytest.skip("PPL_BANDITS_POSTGRES does not name the folder of PostgreSQL's programs")
    running = Server(os.environ["PPL_BANDITS_POSTGRES"])
    yield running
    running.remove()


@pytest.fixture
def on_the_cpu(monkeypatch):
    """Keep a test and its subprocesses off any accelerator."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with jax.default_device(None if jax.default_backend() == "cpu" else "cpu"):
        yield


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
