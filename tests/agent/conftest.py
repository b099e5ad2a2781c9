"""The stores. PostgreSQL is tried where PPL_BANDITS_POSTGRES names the folder of its programs."""

import os

import pytest
from postgres import Server
from stores import location


@pytest.fixture(scope="session")
def server():
    if "PPL_BANDITS_POSTGRES" not in os.environ:
        pytest.skip("PPL_BANDITS_POSTGRES does not name the folder of PostgreSQL's programs")
    running = Server(os.environ["PPL_BANDITS_POSTGRES"])
    yield running
    running.remove()


@pytest.fixture(params=["memory", "sqlite", "postgresql"])
def store(request):
    return location(request.param, request)


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    return location(request.param, request)
