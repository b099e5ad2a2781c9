import os
import pathlib

import hypothesis
import jax
import matplotlib
import pytest
from compiling import compile_quickly

from ppl_bandits.system import mappings
from ppl_bandits.tracing import sharing

matplotlib.use("Agg")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")

_gauge = mappings.Gauge(0.5)
_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and _compilations.append(1)
)


def pytest_configure(config):
    compile_quickly(os.environ.get("PPL_BANDITS_CACHE") or config.rootpath / ".compiled")


def pytest_collection_modifyitems(items):
    """Run the slow tests first, or they would reuse code that others compiled unoptimised."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


def pytest_runtest_setup(item):
    """Most tests spend their time compiling, which is quicker without LLVM's optimisations."""
    jax.config.update("jax_disable_most_optimizations", item.get_closest_marker("slow") is None)


def pytest_runtest_logfinish():
    """Make room between tests, before the library would do it inside one that counts compiles."""
    sharing.make_room(_gauge)


@pytest.fixture
def compilations():
    """Grows by one item for each XLA compilation."""
    _compilations.clear()
    return _compilations


@pytest.fixture
def real_data():
    if "PPL_BANDITS_DATA" not in os.environ:
        pytest.skip("PPL_BANDITS_DATA does not name a folder of real data")
    return pathlib.Path(os.environ["PPL_BANDITS_DATA"])


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")
