"""Runs official/cases.py against vLLM's newest official wheel, which needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_caches_that_only_a_gpu_fills_move_between_the_newest_vllms_schedulers():
    if not (wheel := os.environ.get("KVFERRY_OFFICIAL_VLLM")):
        pytest.skip("needs vLLM's official wheel: run scripts/test-vllm")
    env = os.environ | {"PYTHONPATH": f"{wheel}:{os.environ['PYTHONPATH']}"}
    # vLLM then leaves its loggers to pytest.
    env["VLLM_CONFIGURE_LOGGING"] = "0"
    cases = Path(__file__).parent / "official/cases.py"
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--timeout=1800", cases], env=env, check=True
    )
