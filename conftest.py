"""What the tests share with the examples in the library's docstrings."""

import sys

import pytest


@pytest.fixture(autouse=True, scope="session")
def _repeatable_default_seed():
    """Give every agent without a seed the same one, so that no test depends on luck."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ppl_bandits.agent.state.settings.new_seed", lambda: 0)
        yield


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
