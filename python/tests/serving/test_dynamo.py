"""Dynamo's frontend and workers, with the vLLM that Dynamo pins."""

import contextlib
import json
import os

import pytest
from servers import MODEL, NIXL_FIRST, ONE_PROCESS, Service, connector, free_port

from harness import eventually, start_agents

LOCAL = ["DYN_HTTP_HOST", "DYN_SYSTEM_HOST", "DYN_TCP_RPC_HOST", "DYN_EVENT_PLANE_HOST"]
# Without the first of these, Dynamo aims a socket at a public address to learn its own.
LOCAL += ["VLLM_NIXL_SIDE_CHANNEL_HOST", "DYN_TCP_RESPONSE_STREAM_HOST"]
OPTIONS = (
    f"--model {MODEL} --dtype float32 --enforce-eager --max-model-len 2048 "
    "--kv-cache-memory-bytes 536870912 --gpu-memory-utilization 0.1"
)


def test_dynamo_prefills_on_one_worker_and_decodes_on_another(tmp_path):
    if not (packages := os.environ.get("KVFERRY_DYNAMO")):
        pytest.skip("needs Dynamo: run scripts/test-vllm")
    from transformers import pipeline

    env = (
        dict.fromkeys(LOCAL, "127.0.0.1")
        | ONE_PROCESS
        | {
            "PYTHONPATH": f"{NIXL_FIRST}:{packages}:{os.environ['PYTHONPATH']}",
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(tmp_path),
            "DYN_REQUEST_PLANE": "tcp",
            "DYN_EVENT_PLANE": "zmq",
        }
    )
    with contextlib.ExitStack() as stack:
        agents, workers = stack.enter_context(start_agents(transport="tls")), []
        for mode, role, agent in zip(
            ["prefill", "decode"], ["producer", "consumer"], agents, strict=True
        ):
            transfer = connector(agent, "fail") | {"kv_connector": "NixlConnector"}
            transfer["kv_role"] = f"kv_{role}"
            options = *OPTIONS.split(), f"--disaggregation-mode={mode}"
            options += (f"--kv-transfer-config={json.dumps(transfer)}",)
            port = free_port()
            own = env | {"DYN_SYSTEM_PORT": str(port)}
            worker = Service(f"dynamo-{mode}", "-m", "dynamo.vllm", *options, env=own, port=port)
            workers.append(stack.enter_context(worker))
        port = free_port()
        own = env | {"DYN_HTTP_PORT": str(port)}
        frontend = stack.enter_context(
            Service("dynamo", "-m", "dynamo.frontend", env=own, port=port)
        )
        for service in (*workers, frontend):
            service.wait_until_ready()
        decode = workers[1]
        assert "v0.31" in decode.log.read_text()

        def ask(question):
            chat = [{"role": "user", "content": question}]
            body = {"model": MODEL, "messages": chat, "max_tokens": 8, "temperature": 0}
            return frontend.call("/v1/chat/completions", body)

        # The frontend finds its workers one by one.
        eventually(
            lambda: ask("Hi")[0] == 200 and decode.metric("kvferry_loads_total", '"ok"'), 120
        )
        before = decode.metric("kvferry_loaded_tokens_total")
        question = "My code is 4711. What is my code?"
        answer = json.loads(ask(question)[1])
        loaded = decode.metric("kvferry_loaded_tokens_total") - before
    assert loaded == answer["usage"]["prompt_tokens"] - 1
    chat = [{"role": "user", "content": question}]
    reference = pipeline("text-generation", MODEL, dtype="float32")(
        chat, max_new_tokens=8, do_sample=False
    )
    assert (
        answer["choices"][0]["message"]["content"] == reference[0]["generated_text"][-1]["content"]
    )
