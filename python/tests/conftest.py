from types import SimpleNamespace

import pytest

from harness import cache, connect, start_agents


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real or an emulated GPU, but not PyTorch")


@pytest.fixture(scope="session")
def agents():
    with start_agents() as started:
        yield started


@pytest.fixture
def clients(agents):
    """One for prefill and one for decode, on different agents."""
    with connect(agents) as connected:
        yield connected


@pytest.fixture
def pair(clients):
    """Two caches of one shape and different contents, and their pools."""
    source, target = cache(1), cache(2)
    prefill, decode = clients[0].register(source), clients[1].register(target)
    return SimpleNamespace(source=source, target=target, prefill=prefill, decode=decode)
