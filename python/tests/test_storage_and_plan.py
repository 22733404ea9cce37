import dataclasses
import gc
import json
import pathlib
import subprocess
import sys

import numpy as np
import pytest

import kvferry
from manual import FENCE

LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


@pytest.mark.parametrize("kind", [kvferry.HostStorage, kvferry.PinnedStorage])
def test_an_array_views_storage_and_keeps_it_alive(kind):
    storage = kind(4096)
    array = np.asarray(storage)
    storage.memset(7, 1, 2)
    storage.write_at(3, b"\x09")
    array[4] = 5
    assert storage.read_at(0, 6) == bytes([0, 7, 7, 9, 5, 0])
    del storage
    gc.collect()
    assert array.sum() == 28


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: kvferry.HostStorage(0), "0 bytes"),
        (lambda: kvferry.HostStorage(8, page_size="3MB"), "choices"),
        (lambda: kvferry.HostStorage(8).memset(1, 4, 5), "do not fit"),
        (lambda: kvferry.HostStorage(8).read_at(0, 2**62), "do not fit"),
        (lambda: kvferry.plan(LLAMA_70B, 0), "context length"),
        (lambda: kvferry.plan(LLAMA_70B, 1, kv_dtype="int3"), "KV type"),
        (lambda: kvferry.plan(None, 1), "config must be"),
    ],
)
def test_a_mistake_is_the_callers_to_fix(call, cause):
    with pytest.raises(kvferry.RequestError, match=cause):
        call()


def test_an_absent_gpu_is_an_error():
    with pytest.raises(kvferry.AllocationError):
        kvferry.DeviceStorage(4096, device=4000)


def test_the_planner_agrees_with_the_command(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    command = ["kvferry", "plan", tmp_path, "--ctx", "32k", "--tp", "16", "--json"]
    plan = kvferry.plan(tmp_path, "32k", tp=16)
    assert dataclasses.asdict(plan) == json.loads(subprocess.check_output(command))
    assert plan == kvferry.plan(LLAMA_70B, 32768, tp=16)
    assert (plan.kv.bytes, plan.kv.kv_shards, plan.kv.replication) == (327_680 * 32768, 8, 2)


def test_the_planning_page_shows_what_its_commands_print(tmp_path):
    page = (pathlib.Path(__file__).parents[2] / "docs/planning.md").read_text()
    blocks = dict(FENCE.findall(page))
    (tmp_path / "llama-70b").mkdir()
    (tmp_path / "llama-70b/config.json").write_text(blocks["json"])
    command, shown = blocks["console"].removeprefix("$ ").split("\n", 1)
    assert subprocess.check_output(command.split(), cwd=tmp_path, text=True) == shown
    printed = subprocess.check_output([sys.executable, "-c", blocks["python"]], cwd=tmp_path)
    assert printed.decode().strip() == blocks["python"].rsplit("# ", 1)[1].strip()


def test_the_planner_reads_a_side_file_and_names_one_that_is_broken(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    side_file = tmp_path / "hf_quant_config.json"
    side_file.write_text('{"quantization": {"quant_algo": "FP8"}}')
    inline = LLAMA_70B | {"quantization_config": {"quant_method": "fp8"}}
    weights = kvferry.plan(tmp_path, 1).weight_bytes
    assert weights == kvferry.plan(inline, 1).weight_bytes < kvferry.plan(LLAMA_70B, 1).weight_bytes
    side_file.write_text("{")
    with pytest.raises(kvferry.RequestError, match="hf_quant_config"):
        kvferry.plan(tmp_path, 1)
