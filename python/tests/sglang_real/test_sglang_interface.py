"""What the backend reads of SGLang, and what it does if SGLang has changed."""

import os
import subprocess
import sys
from array import array
from importlib.metadata import version
from types import SimpleNamespace

import pytest

import kvferry
from kvferry.sglang import internals

CHANGED = """
from sglang.srt.disaggregation.base.conn import BaseKVSender
from sglang.srt.plugins import load_plugins
BaseKVSender.send = lambda self, kv_indices, layer: None
load_plugins()
print("started")
"""


@pytest.mark.parametrize("backend", ["kvferry", "mooncake"])
def test_a_changed_interface_stops_only_a_server_that_uses_the_backend(backend):
    command = [sys.executable, "-c", CHANGED, "--disaggregation-transfer-backend", backend]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (ran.returncode == 0) == ("started" in ran.stdout) == (backend != "kvferry")
    assert (
        f"kvferry {version('kvferry')} was written for SGLang 1.0.1, and cannot work with this "
        f"SGLang {version('sglang')}: BaseKVSender.send(self kv_indices layer)"
    ) in ran.stderr


def test_a_resting_scheduler_is_woken_by_a_request_and_by_a_transfer(monkeypatch):
    import zmq
    from sglang.srt.managers.scheduler_components.idle_sleeper import IdleSleeper

    with zmq.Context() as context, context.socket(zmq.PULL) as requests:
        requests.bind("inproc://requests")
        scheduler = SimpleNamespace(idle_sleeper=IdleSleeper([requests]))
        bell, woken = os.eventfd(1), []
        # A sleep that nothing ended would outlast the test's timeout.
        rest = SimpleNamespace(sleep=lambda poll: woken.append(poll(bell, 10**8)))
        monkeypatch.setattr(internals, "_rests", rest)
        internals._rest(None, scheduler)
        os.eventfd_read(bell)
        with context.socket(zmq.PUSH) as tokenizer:
            tokenizer.connect("inproc://requests")
            tokenizer.send(b"request")
            internals._rest(None, scheduler)
        os.close(bell)
        assert len(woken) == 2
        assert scheduler.idle_sleeper.poller.sockets == [(requests, zmq.POLLIN)]


def test_only_a_decode_server_that_would_store_a_partly_filled_page_is_refused():
    from sglang.srt.runtime_context import publish
    from sglang.srt.server_args import ServerArgs

    def start(mode, has_paged_window):
        options = {"disaggregation_mode": mode, "hicache_storage_backend": "file"}
        publish(ServerArgs(model_path="dummy", device="cpu", **options), role="test")
        internals._refuse_unsupported(has_paged_window)

    start("prefill", True)
    start("decode", False)
    with pytest.raises(kvferry.InvalidArgumentError, match="--hicache-storage-backend on decode"):
        start("decode", True)


def test_the_fingerprint_covers_all_that_decides_a_prompts_cache():
    import torch
    from sglang.srt.managers.embed_types import PositionalEmbeds
    from sglang.srt.managers.req import Req
    from sglang.srt.runtime_context import publish
    from sglang.srt.sampling.sampling_params import SamplingParams
    from sglang.srt.server_args import ServerArgs

    publish(ServerArgs(model_path="dummy", device="cpu"), role="test")
    adapters = {
        key: SimpleNamespace(lora_name=name, lora_path="/adapter")
        for key, name in [("a", "one"), ("b", "one"), ("c", "other")]
    }
    runner = SimpleNamespace(lora_manager=SimpleNamespace(lora_refs=adapters))
    scheduler = SimpleNamespace(tp_worker=SimpleNamespace(model_runner=runner))

    def fingerprint(tokens=(1, 2, 3), rid="id", output=(), image=None, **fields):
        request = Req(rid, "", array("q", tokens), SamplingParams(), **fields)
        request.output_ids = array("q", output)
        if image is not None:
            item = SimpleNamespace(hash=image, offsets=[(0, 1)])
            request.multimodal_inputs = SimpleNamespace(mm_items=[item])
        return internals.prompt_of(request, scheduler).fingerprint(b"model")

    different = [
        {},
        {"tokens": (1, 2, 4)},
        {"cache_salt": "salt"},
        {"lora_id": "a"},
        {"lora_id": "c"},
        {"image": 1},
        {"image": 2},
        {"token_type_ids": [0, 0, 1]},
        {"bidir_prefix_len": 2},
        {"input_embeds": [[0.0], [1.0], [2.0]]},
        {"input_embeds": [[0.0], [1.0], [3.0]]},
        {"positional_embed_overrides": PositionalEmbeds(torch.ones(1, 4), [1])},
    ]
    assert len({fingerprint(**fields) for fields in different}) == len(different)
    assert fingerprint() == fingerprint(rid="other") == fingerprint((1, 2), output=(3, 9))
    assert fingerprint(lora_id="a") == fingerprint(lora_id="b")
