"""Other kinds of cache and of parallelism, in real servers with tiny models of random weights."""

import base64
import contextlib
import io
import json
import random
import secrets

import pytest
from servers import Server, connector, counting

from harness import eventually, start_agents

TINY = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    # Large weights make the answer depend on every cached token.
    "initializer_range": 0.1,
}
LLAMA = {"model_type": "llama", "head_dim": 32}
WINDOWED = {"model_type": "gemma2", "head_dim": 32, "sliding_window": 64}
LATENT = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "first_k_dense_replace": 4,
    "q_lora_rank": 64,
}
RECURRENT = {
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention"] * 2,
    "num_local_experts": 0,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
}
# On a CPU, vLLM sets up pipeline stages only when it warms up a traced model.
STAGES = "--pipeline-parallel-size 2 --no-enforce-eager -cc.mode=2 -cc.backend=eager"
# With its own CPU operators, vLLM's MLA differs from transformers' and between parallel sizes.
PLAIN_TORCH = '-cc.custom_ops=["none"]'
EXTRAS = "--enable-prompt-embeds --enable-lora --lora-modules a={0}/a b={0}/b"
# The model, and the options of its two servers.
PAIRS = {
    "parallel": (LLAMA, "--tensor-parallel-size 2 --block-size 32", STAGES),
    "window": (WINDOWED, "--block-size 64", "--block-size 32"),
    "mla": (LATENT, PLAIN_TORCH, f"--tensor-parallel-size 2 {PLAIN_TORCH}"),
    # vLLM's CPU kernel cannot make the checkpoints that Mamba's prefix cache needs.
    "mamba": (RECURRENT, "--no-enable-prefix-caching", "--no-enable-prefix-caching"),
    "extras": (LLAMA, EXTRAS, EXTRAS),
}


def save_model(folder, config):
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY | config)).save_pretrained(folder)
    for adapter in (folder / "a", folder / "b"):
        adapter.mkdir()
        name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
        weights = {name.format("A"): torch.randn(8, 128), name.format("B"): torch.randn(64, 8)}
        save_file(weights, adapter / "adapter_model.safetensors")
        settings = {"r": 8, "lora_alpha": 1, "target_modules": ["v_proj"]}
        (adapter / "adapter_config.json").write_text(json.dumps(settings))


@pytest.fixture(scope="module")
def servers(request, tmp_path_factory):
    config, *options = PAIRS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    save_model(folder, config)
    with contextlib.ExitStack() as stack:
        started = []
        for side, agent in enumerate(stack.enter_context(start_agents())):
            name, own = f"{request.param}-{side}", options[side].format(folder)
            started.append(stack.enter_context(Server(name, connector(agent), own, model=folder)))
        for server in started:
            server.wait_until_ready()
        yield started


def on(*names):
    return pytest.mark.parametrize("servers", names, indirect=True)


def tokens(length):
    return random.Random(secrets.token_bytes(8)).choices(range(300, 3000), k=length)


def odds(server, prompt, params=None, **options):
    answer = server.complete(prompt, params, logprobs=0, ignore_eos=True, **options)
    return answer["choices"][0]["logprobs"]["token_logprobs"]


def alone(server, prompt, **options):
    return pytest.approx(odds(server, prompt, cache_salt=secrets.token_hex(), **options), abs=2e-3)


@on("parallel", "window", "mla", "mamba")
def test_either_server_decodes_what_the_other_prefilled(servers):
    for prefill, decode in (servers, servers[::-1]):
        for start in map(tokens, [4, 63, 64, 128, 299]):
            # The reference generates the prompt's last token, so that it goes through the kernel
            # that decode uses for it.
            options = {"logprobs": 0, "ignore_eos": True, "return_token_ids": True}
            single = decode.complete(start, max_tokens=9, cache_salt="single", **options)
            (reference,) = single["choices"]
            prompt = [*start, reference["token_ids"][0]]
            with counting(decode) as count:
                answer = odds(decode, prompt, prefill.prefill(prompt))
            assert (count.computed, count.loaded) == (1, len(start))
            assert answer == pytest.approx(reference["logprobs"]["token_logprobs"][1:], abs=2e-3)
            # Were this not so, any cache would pass.
            other = [*prompt[:-3], 7, *prompt[-2:]]
            assert answer != pytest.approx(odds(decode, other, prefill.prefill(other)), abs=2e-3)
        eventually(lambda server=prefill: server.metric("kv_cache_usage_perc") == 0)


@on("window")
def test_what_a_load_leaves_in_the_prefix_cache_is_whole(servers):
    prefill, decode = servers
    for prompt in map(tokens, [150, 257, 285]):
        odds(decode, prompt, prefill.prefill(prompt))
        for later in (prompt[:-20], prompt, prompt + tokens(40)):
            assert odds(decode, later, prefill.prefill(later)) == alone(decode, later)


@on("extras")
def test_an_adapters_cache_serves_that_adapter_only(servers):
    prefill, decode = servers
    for adapter, computed in [("a", 1), ("b", 40), (None, 40)]:
        prompt = tokens(40)
        with counting(decode) as count:
            answer = odds(decode, prompt, prefill.prefill(prompt, model="a"), model=adapter)
        assert answer == alone(decode, prompt, model=adapter)
        assert count.computed == computed


@on("extras")
def test_embeddings_are_told_apart(servers):
    import torch

    def embeddings():
        torch.save(torch.randn(40, 128), buffer := io.BytesIO())
        return {"prompt_embeds": base64.b64encode(buffer.getvalue()).decode()}

    prefill, decode = servers
    offered = embeddings()
    params = prefill.prefill(None, **offered)
    for prompt, computed in [(embeddings(), 40), (offered, 1)]:
        with counting(decode) as count:
            answer = odds(decode, None, params, **prompt)
        assert (count.computed, answer) == (computed, alone(decode, None, **prompt))
