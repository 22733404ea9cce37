"""Other kinds of cache and of parallelism, in real servers with tiny models of random weights."""

import base64
import contextlib
import io
import json
import math
import secrets

import models
import pytest
from servers import Server, connector, counting, example_router, new_prompt, start

from harness import eventually, start_agents

# On a CPU, vLLM sets up pipeline stages only when it warms up a traced model.
STAGES = "--pipeline-parallel-size 2 --no-enforce-eager -cc.mode=2 -cc.backend=eager"
# With its own CPU operators, vLLM's MLA differs from transformers' and between parallel sizes.
PLAIN_TORCH = '-cc.custom_ops=["none"]'
EXTRAS = "--enable-prompt-embeds --enable-lora --lora-modules a={0}/a b={0}/b"
TWO_RANKS = "--tensor-parallel-size 2"
# vLLM's CPU kernels cannot make the checkpoints that a recurrent state's prefix cache needs.
UNCACHED = "--no-enable-prefix-caching"
BF16 = f"--dtype bfloat16 {UNCACHED}"
DRAFT = "-sc.method=draft_model -sc.model={0} -sc.num_speculative_tokens=2"
NGRAM = "-sc.method=ngram -sc.prompt_lookup_max=3 -sc.num_speculative_tokens=2"
# vLLM then numbers images, where it would otherwise hash them.
NUMBERED = f"--tokenizer {{0}} --mm-processor-cache-gb 0 {UNCACHED}"
DETAILS = {"logprobs": 20, "ignore_eos": True}
DETAILS |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
# The model, and the options of its two servers.
PAIRS = {
    "parallel": (models.LLAMA, f"{TWO_RANKS} --block-size 32", STAGES),
    "window": (models.WINDOWED, "--block-size 64", "--block-size 32"),
    "mla": (models.LATENT, PLAIN_TORCH, f"{TWO_RANKS} {PLAIN_TORCH}"),
    "mamba": (models.MAMBA, UNCACHED, f"{TWO_RANKS} {UNCACHED}"),
    "qwen3_5": (models.QWEN_3_5, BF16, f"{TWO_RANKS} {BF16}"),
    "gemma4": (models.GEMMA_4, "", TWO_RANKS),
    "mimo_v2": (models.MIMO_V2, "", TWO_RANKS),
    "speculation": (models.LLAMA, DRAFT, NGRAM),
    "replicas": (models.LLAMA, TWO_RANKS, "--data-parallel-size 2"),
    "extras": (models.LLAMA, EXTRAS, EXTRAS),
    "images": (None, NUMBERED, NUMBERED),
}


@pytest.fixture(scope="module")
def servers(request, tmp_path_factory):
    config, *options = PAIRS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    if config:
        models.save(folder, config)
        models.save_adapters(folder)
    else:
        models.save_with_eyes(folder)
    with contextlib.ExitStack() as stack:
        started = []
        for side, agent in enumerate(stack.enter_context(start_agents())):
            transfer = connector(agent, stream=True, bidirectional_kv_xfer=True)
            name, own = f"{request.param}-{side}", options[side].format(folder)
            started.append(Server(name, transfer, own, model=folder))
        yield start(stack, *started)


def on(*names):
    return pytest.mark.parametrize("servers", names, indirect=True)


def choice(server, prompt, params=None, **options):
    return server.complete(prompt, params, **DETAILS, **options)["choices"][0]


def odds(server, prompt, params=None, **options):
    return choice(server, prompt, params, **options)["logprobs"]["token_logprobs"]


def alone(server, prompt, **options):
    return pytest.approx(odds(server, prompt, cache_salt=secrets.token_hex(), **options), abs=2e-3)


def agree(answer, reference, tolerance, skip=0):
    """Whether two choices have the same tokens, and nearly the same odds for the likeliest five.

    They may part at two tokens whose odds are that near, which in bfloat16 are often equal.
    """
    steps = (
        list(zip(each["logprobs"]["tokens"], each["logprobs"]["top_logprobs"], strict=True))
        for each in (answer, reference)
    )
    for (token, ours), (expected, theirs) in zip(next(steps), next(steps)[skip:], strict=True):
        likeliest = sorted(theirs, key=theirs.get)[-5:]
        if any(abs(ours.get(it, -math.inf) - theirs[it]) > tolerance for it in likeliest):
            return False
        if token != expected:
            return theirs[expected] - theirs.get(token, -math.inf) <= tolerance
    return True


@on("parallel", "window", "mla", "mamba", "qwen3_5", "gemma4", "mimo_v2")
def test_either_server_decodes_what_the_other_prefilled(servers, request):
    # Ranks round their sums apart.
    count, tolerance = 8, 0.1 if "qwen" in request.node.name else 2e-3
    for prefill, decode in (servers, servers[::-1]):
        with contextlib.ExitStack() as stack:
            # Its first request goes to the servers in turn, and the others are streamed.
            (router,) = start(stack, example_router(prefill, decode))
            for length in [63, 4, 64, 128, 299]:
                beginning = new_prompt(length, f"{length} {prefill is servers[0]}")
                # The reference generates the prompt's last token, so that it goes through the
                # kernel that decode uses for it.
                reference = choice(decode, beginning, max_tokens=count + 1, cache_salt="single")
                prompt = [*beginning, reference["token_ids"][0]]
                with counting(decode) as counted:
                    answer = choice(router, prompt, max_tokens=count)
                assert (counted.computed, counted.loaded) == (1, length)
                assert agree(answer, reference, tolerance, skip=1), (answer, reference)
                # Were this not so, any cache would pass.
                other = [*prompt[:-3], 7, *prompt[-2:]]
                assert not agree(choice(router, other, max_tokens=count), answer, tolerance)
        eventually(lambda server=prefill: server.metric("kv_cache_usage_perc") == 0)


@on("parallel", "window", "mamba", "gemma4")
def test_prefill_loads_the_turn_that_decode_has_answered(servers):
    for prefill, decode in (servers, servers[::-1]):
        prompt = new_prompt(150)
        first = decode.complete(prompt, {"do_remote_prefill": False}, **DETAILS)
        prompt += first["choices"][0]["token_ids"] + new_prompt(20)
        with counting(prefill) as counted:
            params = prefill.complete(prompt, first["kv_transfer_params"], max_tokens=1)
        assert counted.loaded == 150 + 7
        answer = choice(decode, prompt, params["kv_transfer_params"])
        assert agree(answer, choice(decode, prompt, cache_salt="single"), 5e-3)


@on("speculation")
def test_a_draft_model_on_one_server_and_ngrams_on_the_other_change_no_token(servers):
    for prefill, decode in (servers, servers[::-1]):
        prompt = new_prompt(100)
        with counting(decode) as counted:
            assert decode.tokens(prompt, prefill.prefill(prompt)) == prefill.alone(prompt)
        assert (counted.computed, counted.loaded) == (1, 99)
        eventually(lambda server=prefill: server.metric("kvferry_offers_total", "released") == 1)


@on("replicas")
def test_each_data_parallel_engine_loads_from_tensor_parallel_ranks(servers):
    prefill, decode = servers
    for rank in "01":
        prompt, headers = new_prompt(200), {"X-data-parallel-rank": rank}
        answer = decode.tokens(prompt, prefill.prefill(prompt), headers=headers)
        assert answer == prefill.alone(prompt)
        assert decode.metric("kvferry_loaded_tokens_total", f'engine="{rank}"') == 199


@on("images")
def test_an_image_is_known_by_its_content(servers):
    from PIL import Image

    def ask(server, colour, params=None, **options):
        Image.new("RGB", (32, 32), colour).save(buffer := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        parts = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "Well?"},
        ]
        body = {"messages": [{"role": "user", "content": parts}], "kv_transfer_params": params}
        body |= {"max_tokens": 8, "temperature": 0, "return_token_ids": True, **options}
        status, text = server.call("/v1/chat/completions", body)
        assert status == 200, text
        return json.loads(text)

    prefill, decode = servers
    params = ask(prefill, "red", {"do_remote_decode": True}, max_tokens=1)["kv_transfer_params"]
    # The first has the number that prefill gave the red one, and the second has another.
    answers = {}
    for colour, loads in [("blue", 0), ("red", 1)]:
        answers[colour] = ask(decode, colour, params)["choices"][0]["token_ids"]
        assert decode.metric("kvferry_loads_total", '"ok"') == loads
        assert answers[colour] == ask(prefill, colour)["choices"][0]["token_ids"]
    assert answers["blue"] != answers["red"]


@on("window")
def test_a_prompt_whose_tokens_are_scored_is_not_shortened(servers):
    prefill, decode = servers
    prompt, scored = new_prompt(20), {"prompt_logprobs": 0}
    answer = prefill.complete(prompt, {"do_remote_decode": True}, max_tokens=1, **scored)
    assert len(answer["choices"][0]["prompt_logprobs"]) == 20
    assert decode.tokens(prompt, answer["kv_transfer_params"], **scored) == decode.alone(prompt)


@on("window")
def test_what_a_load_leaves_in_the_prefix_cache_is_whole(servers):
    prefill, decode = servers
    for prompt in map(new_prompt, [150, 257, 285]):
        odds(decode, prompt, prefill.prefill(prompt))
        for later in (prompt[:-20], prompt, prompt + new_prompt(40)):
            assert odds(decode, later, prefill.prefill(later)) == alone(decode, later)


@on("extras")
def test_an_adapters_cache_serves_that_adapter_only(servers):
    prefill, decode = servers
    for adapter, computed in [("a", 1), ("b", 40), (None, 40)]:
        prompt = new_prompt(40)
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
