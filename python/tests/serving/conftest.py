import os
from pathlib import Path

import pytest


def pytest_runtest_setup():
    if not os.environ.get("KVFERRY_TEST_VLLM"):
        pytest.skip("needs vLLM: run scripts/test-vllm")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Runs together all tests of one pair of servers, which take a minute or more to start."""
    own = [at for at, item in enumerate(items) if item.path.parent == Path(__file__).parent]
    places = [at for at in own if "servers" in items[at].fixturenames]
    ordered = sorted((items[at] for at in places), key=lambda item: item.callspec.params["servers"])
    for at, item in zip(places, ordered, strict=True):
        items[at] = item
