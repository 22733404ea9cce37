"""Servers that stream prompts and keep conversations, behind routers that make use of both."""

import contextlib
import json
import random
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from servers import (
    Server,
    connector,
    counting,
    example_router,
    new_prompt,
    start,
    vllm_router,
)

from harness import eventually, start_agents
from toy_servers import agent_again

BLOCK = 32
# What llm-d's sidecar keeps of prefill's params to post at once, and of decode's for a next turn.
LLM_D_IDENTITY = ["remote_engine_id", "remote_host", "remote_port", "tp_size"]
LLM_D_HISTORY = [*LLM_D_IDENTITY, "remote_request_id", "remote_block_ids", "remote_num_tokens"]


@pytest.fixture(scope="module")
def cluster():
    """Both servers have room for 2,048 tokens. The policy is `fail`, so no failure goes unseen."""
    with contextlib.ExitStack() as stack:
        agents = stack.enter_context(start_agents(transport="tls"))
        settings = {"stream": True, "bidirectional_kv_xfer": True, "keep_fraction": 1}
        options = f"--block-size {BLOCK} --num-gpu-blocks-override 66 --max-num-batched-tokens 512"
        prefill, decode = (
            Server(f"streaming-{side}", connector(agent, "fail", **settings), options)
            for side, agent in enumerate(agents)
        )
        start(stack, prefill, decode)
        routers = start(stack, example_router(prefill, decode), vllm_router(prefill, decode))
        for router in routers:
            # A router learns from its first answer that it may post to both servers at once.
            with counting(decode) as count:
                router.tokens(new_prompt(10))
            assert count.loaded == 9
        routers = dict(zip(["example", "vllm-router"], routers, strict=True))
        yield SimpleNamespace(
            agents=agents, prefill=prefill, decode=decode, routers=routers, stack=stack
        )


@pytest.fixture(params=["example", "vllm-router"])
def router(request, cluster):
    return cluster.routers[request.param]


@pytest.fixture(autouse=True)
def servers_live_and_hold_nothing(cluster):
    yield
    for server in (cluster.prefill, cluster.decode):
        assert server.answers()
        eventually(lambda server=server: server.metric("kv_cache_usage_perc") == 0, 10)


def open_pulls(agent):
    command = ["kvferry", "status", "--socket", agent.socket, "--json", "--transfers"]
    transfers = json.loads(subprocess.check_output(command))["transfers"]
    return [transfer for transfer in transfers if transfer["side"] == "pull"]


def test_a_prompt_arrives_layer_by_layer_while_it_is_computed(cluster, router):
    # It fits in one chunk, so that only its layers can arrive apart.
    prompt, seen = new_prompt(500), []
    with counting(cluster.decode) as count, ThreadPoolExecutor(1) as thread:
        answer = thread.submit(router.tokens, prompt)
        while not answer.done():
            seen += open_pulls(cluster.agents[1])
    assert (count.computed, count.loaded) == (1, 499)
    assert answer.result() == cluster.prefill.alone(prompt)
    layer_bytes = 499 * 2 * 3 * 64 * 4
    assert len({pull["bytes"] // layer_bytes for pull in seen} - {0, 30}) >= 3
    assert all("cmpl-" in pull["request_id"] for pull in seen)


def test_chunked_and_concurrent_prompts_each_get_their_own_cache(cluster, router):
    prompts = list(map(new_prompt, [1100, 2, 33, 200, 65]))
    with ThreadPoolExecutor(len(prompts)) as threads, counting(cluster.decode) as count:
        answers = list(threads.map(router.tokens, prompts))
    assert count.computed == len(prompts)
    assert answers == list(map(cluster.prefill.alone, prompts))


def test_several_prompts_and_samples_are_streamed(cluster, router):
    prompts, options = [new_prompt(33), new_prompt(65)], {"n": 2, "temperature": 0.8, "seed": 5}
    with counting(cluster.decode) as count:
        answers = router.tokens(prompts, **options)
    assert (count.computed, count.loaded) == (4, 96)
    assert answers == cluster.prefill.alone(prompts, **options)


def test_a_streamed_chat_is_loaded(cluster, router):
    question = {"role": "user", "content": f"Repeat this: {uuid.uuid4()}"}
    chat = {
        "messages": [question],
        "max_tokens": 8,
        "temperature": 0,
        "cache_salt": uuid.uuid4().hex,
    }
    with counting(cluster.decode) as count:
        answer = json.loads(router.call("/v1/chat/completions", chat)[1])
    reference = json.loads(cluster.prefill.call("/v1/chat/completions", chat)[1])
    assert count.computed == 1
    assert (
        answer["choices"][0]["message"]["content"] == reference["choices"][0]["message"]["content"]
    )


def test_a_prompt_that_decode_has_already_frees_prefill(cluster, router):
    prompt = new_prompt(65)
    reference = cluster.decode.tokens(prompt)
    with counting(cluster.decode) as count:
        assert router.tokens(prompt) == reference
    assert (count.computed, count.loaded) == (1, 0)


def test_a_request_that_both_servers_refuse_is_refused_at_once(router):
    assert router.attempt(new_prompt(3000), timeout=10)[0] == 400


def test_streams_that_clients_abandon_spoil_no_other(cluster):
    """They leave before prefill starts, while it streams, and while decode answers."""
    router, chosen = cluster.routers["example"], random.Random(0)
    prompts, long = [new_prompt(40) for _ in range(6)], {"max_tokens": 1000, "ignore_eos": True}

    def abandon(patience):
        with pytest.raises(OSError, match="timed out"):
            router.attempt(new_prompt(40), timeout=patience, **long)

    before = cluster.decode.metric("kvferry_loads_total", '"ok"')
    with ThreadPoolExecutor(4) as threads:
        left = threads.map(abandon, [0.005 * 400 ** chosen.random() for _ in range(40)])
        answers = list(map(router.tokens, prompts))
        list(left)
    assert cluster.decode.metric("kvferry_loads_total", '"ok"') >= before + len(prompts)
    assert cluster.decode.metric("kvferry_loads_total", "cancelled") > 0
    assert answers == list(map(cluster.prefill.alone, prompts))
    # A prompt whose request never reached decode waits for its lease.
    eventually(lambda: cluster.prefill.metric("kvferry_held_blocks") == 0, 60)


def test_prefill_loads_1000_tokens_of_history_that_only_decode_has(cluster):
    history = new_prompt(990)
    first = cluster.decode.complete(
        history, {"do_remote_prefill": False}, max_tokens=10, return_token_ids=True, ignore_eos=True
    )
    prompt = history + first["choices"][0]["token_ids"] + new_prompt(40)
    with counting(cluster.prefill) as at_prefill:
        params = cluster.prefill.complete(prompt, first["kv_transfer_params"], max_tokens=1)
    assert (at_prefill.computed, at_prefill.loaded) == (41, 999)
    with counting(cluster.decode) as at_decode:
        answer = cluster.decode.tokens(prompt, params["kv_transfer_params"])
    assert at_decode.computed == 1
    assert answer == cluster.prefill.alone(prompt)


def test_the_example_router_carries_a_chat_to_its_next_turn(cluster):
    def say(server, messages, **options):
        body = {"messages": messages, "max_tokens": 100, "temperature": 0, **options}
        answer = json.loads(server.call("/v1/chat/completions", body)[1])
        return {"role": "assistant", "content": answer["choices"][0]["message"]["content"]}

    router, chat = cluster.routers["example"], [{"role": "user", "content": "Tell a long story."}]
    chat += [say(router, chat, conversation_id="c"), {"role": "user", "content": "Who was in it?"}]
    with counting(cluster.prefill) as count:
        answer = say(router, chat, conversation_id="c", max_tokens=8)
    assert count.loaded > 100 - BLOCK
    assert answer == say(cluster.prefill, chat, max_tokens=8, cache_salt="alone")


def test_a_history_gives_way_to_new_work_and_is_then_computed(cluster):
    history = new_prompt(200)
    first = cluster.decode.complete(history, {"do_remote_prefill": False}, max_tokens=1)
    assert cluster.decode.metric("kvferry_kept_blocks") >= 7
    # This needs all but two of decode's blocks.
    cluster.routers["example"].tokens(new_prompt(2000), max_tokens=1)
    prompt = history + new_prompt(10)
    with counting(cluster.prefill) as count:
        params = cluster.prefill.complete(prompt, first["kv_transfer_params"], max_tokens=1)
    assert (count.computed, count.loaded) == (210, 0)
    assert cluster.prefill.metric("kvferry_loads_total", "revoked") == 1
    assert cluster.decode.tokens(prompt, params["kv_transfer_params"]) == cluster.prefill.alone(
        prompt
    )


def test_the_fields_that_llm_d_keeps_are_enough(cluster):
    """This sends what the sidecar would, which is a Go program that the script does not build."""

    def through_sidecar(params, names):
        # Go reads every JSON number as a double.
        params = json.loads(json.dumps(params), parse_int=lambda text: int(float(text)))
        assert all(params[name] for name in names)
        return {name: params[name] for name in names}

    probe = new_prompt(5)
    offered = cluster.prefill.prefill(probe)
    identity = through_sidecar(offered, LLM_D_IDENTITY)
    # Otherwise prefill would hold the probe's blocks for a whole lease.
    cluster.decode.complete(probe, offered, max_tokens=1)
    prompt, history = new_prompt(40), {}
    for loaded_by_prefill in (0, 139 - BLOCK):
        name = str(uuid.uuid4())
        options = {"headers": {"X-Request-Id": name}, "return_token_ids": True, "ignore_eos": True}
        to_prefill = {"do_remote_decode": True, "do_remote_prefill": False, **history}
        to_decode = {"do_remote_prefill": True, "remote_request_id": name, **identity}
        with (
            counting(cluster.prefill) as at_prefill,
            counting(cluster.decode) as at_decode,
            ThreadPoolExecutor(1) as thread,
        ):
            thread.submit(cluster.prefill.complete, prompt, to_prefill, max_tokens=1, **options)
            answer = cluster.decode.complete(prompt, to_decode, max_tokens=100, **options)
        assert (at_prefill.loaded, at_decode.computed) == (loaded_by_prefill, 1)
        tokens = answer["choices"][0]["token_ids"]
        assert [tokens[:8]] == cluster.prefill.alone(prompt)
        history = through_sidecar(answer["kv_transfer_params"], LLM_D_HISTORY)
        prompt += tokens + new_prompt(10)


def test_a_router_that_posts_at_once_outlasts_a_drain_of_prefills_agent(cluster, router):
    prefill, decode, agents = cluster.prefill, cluster.decode, cluster.agents

    def loaded():
        prompt = new_prompt(20)
        with counting(decode) as count:
            assert router.tokens(prompt) == prefill.alone(prompt)
        return count.loaded

    agents[0].process.terminate()
    agents[0].process.wait(20)
    eventually(lambda: prefill.metric("kvferry_agent_available") == 0)
    # The router learns of each change from an answer, so one request goes by what it knew.
    assert loaded() == 0
    tried = decode.metric("kvferry_loads_total")
    assert (loaded(), decode.metric("kvferry_loads_total")) == (0, tried)

    agents[0] = cluster.stack.enter_context(agent_again(agents[0], "tls"))
    eventually(lambda: prefill.metric("kvferry_agent_available") == 1)
    loaded()
    assert loaded() == 19
    # Decode knew nothing of the first offer, so that one waits for its lease.
    eventually(lambda: prefill.metric("kvferry_held_blocks") == 0, 60)
