"""What the tests share with the examples in the library's docstrings."""

import itertools
import sys

import pytest

from ppl_bandits.agent.state import settings


def _restart_seeds():
    """Count the default seeds, so that each agent has its own stream and no test needs luck."""
    settings.new_seed = itertools.count().__next__


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Restart the seeds for the fixtures."""
    _restart_seeds()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    """Restart them again, since a shared fixture takes seeds only in the first test that asks."""
    _restart_seeds()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
