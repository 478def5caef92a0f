import pytest

from lmshard.storage import backoff
from tests.inputs.servers import Server


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(backoff, "_FIRST_WAIT", 0.001)
    with Server() as server:
        yield server
