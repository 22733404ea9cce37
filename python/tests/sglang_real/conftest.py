import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _needs_sglang():
    if not os.environ.get("KVFERRY_TEST_SGLANG"):
        pytest.skip("needs SGLang: run scripts/test-sglang")
