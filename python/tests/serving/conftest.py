import os

import pytest


def pytest_runtest_setup():
    if not os.environ.get("KVFERRY_TEST_VLLM"):
        pytest.skip("needs vLLM: run scripts/test-vllm")
