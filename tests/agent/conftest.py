"""The stores. PostgreSQL is tried where PPL_BANDITS_POSTGRES names the folder of its programs."""

import pytest
from stores import location


@pytest.fixture(params=["memory", "sqlite", "postgresql"])
def store(request):
    return location(request.param, request)


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    return location(request.param, request)
