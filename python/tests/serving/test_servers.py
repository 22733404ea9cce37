"""Two real servers and the example's router.

Prefill has blocks of 32 tokens and decode of 128. Both prefill in chunks, and decode has so few
blocks and seats that it queues and preempts. Prefill's failure policy is `fail`, for the tests
that turn the two around. A salt keeps each reference answer out of the prefix caches.
"""

import contextlib
import json
import random
import re
import secrets
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from servers import (
    MODEL,
    ROOT,
    Server,
    connector,
    counting,
    example_router,
    new_prompt,
    start,
    vllm_router,
)

from harness import eventually, start_agents

LEASE = 8
SETTINGS = {"lease": LEASE, "retry_window": 0.2}
WORDS = ["river", "castle", "green", "seven", "winter", "horse", "glass", "market", "king", "stone"]


def story(words):
    """A new prompt, whose answer depends on its first words."""
    chosen = random.Random(secrets.token_bytes(8))
    filler = " ".join(chosen.choices(WORDS, k=words))
    return f"The code is {chosen.randrange(10**6)}. Words: {filler}. As I said, the code is"


@pytest.fixture(scope="module")
def cluster():
    with contextlib.ExitStack() as stack:
        agents = stack.enter_context(start_agents(transport="tcp"))
        chunked = "--max-num-batched-tokens 256"
        prefill = Server(
            "prefill", connector(agents[0], "fail", **SETTINGS), f"{chunked} --block-size 32"
        )
        decode = Server(
            "decode",
            connector(agents[1], **SETTINGS),
            f"{chunked} --block-size 128 --max-num-seqs 4 --num-gpu-blocks-override 17",
        )
        router, *_ = start(stack, example_router(prefill, decode), prefill, decode)
        yield SimpleNamespace(agents=agents, prefill=prefill, decode=decode, router=router)


@pytest.fixture(autouse=True)
def servers_live_and_hold_nothing(cluster):
    yield
    for server in (cluster.prefill, cluster.decode):
        assert server.answers()
        eventually(lambda server=server: server.metric("kv_cache_usage_perc") == 0, 60)
    for agent in cluster.agents:
        eventually(lambda agent=agent: (now := agent.status())["offers"] + now["pulls"] == 0)


def alone(cluster, prompt, **options):
    return cluster.prefill.texts(prompt, cache_salt=secrets.token_hex(), **options)


@pytest.mark.parametrize("length", [2, 12, 33, 128, 129, 130, 1100])
def test_decode_answers_as_one_server_does_and_computes_one_token(cluster, length):
    prompt = random.Random(length).choices(range(300, 3000), k=length)
    with counting(cluster.decode) as count:
        answer = cluster.router.complete(prompt, logprobs=0)["choices"][0]
    assert (count.computed, count.loaded) == (1, length - 1)
    reference = cluster.prefill.complete(prompt, logprobs=0, cache_salt="alone")["choices"][0]
    assert answer["text"] == reference["text"]
    odds = [choice["logprobs"]["token_logprobs"] for choice in (answer, reference)]
    assert odds[0] == pytest.approx(odds[1], abs=1e-3)


def test_a_prompt_of_one_token_needs_no_transfer(cluster):
    assert not cluster.prefill.prefill([504])["do_remote_prefill"]
    assert cluster.router.texts([504]) == alone(cluster, [504])


def test_vllm_router_posts_in_turn_and_each_of_several_prompts_is_loaded(cluster):
    with contextlib.ExitStack() as stack:
        (router,) = start(stack, vllm_router(cluster.prefill, cluster.decode))
        for lengths in ([90], [40, 140, 7], [1, 50]):
            prompts = list(map(new_prompt, lengths))
            with counting(cluster.decode) as count:
                assert router.tokens(prompts) == cluster.prefill.alone(prompts)
            assert (count.computed, count.loaded) == (len(lengths), sum(lengths) - len(lengths))
    # No prompt's blocks wait for the lease.
    eventually(lambda: cluster.prefill.metric("kv_cache_usage_perc") == 0, LEASE / 2)


def test_what_llm_ds_sidecar_sends_in_turn_is_loaded(cluster):
    prompt, options = new_prompt(40), {"headers": {"X-Request-Id": secrets.token_hex()}}
    unset = ["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]
    params = {"do_remote_decode": True, "do_remote_prefill": False, **dict.fromkeys(unset)}
    params = cluster.prefill.complete(prompt, params, max_tokens=1, **options)["kv_transfer_params"]
    with counting(cluster.decode) as count:
        assert cluster.decode.tokens(prompt, params, **options) == cluster.prefill.alone(prompt)
    assert (count.computed, count.loaded) == (1, 39)


def test_metrics_and_the_log_line_show_loads_and_what_became_of_the_rest(cluster):
    series = [
        ("loads_total", '"ok"'),
        ("load_seconds_count", ""),
        ("loaded_tokens_total", ""),
        ("loaded_bytes_total", ""),
        ("recomputes_total", "no_params"),
    ]

    def read():
        return [cluster.decode.metric(f"kvferry_{name}", label) for name, label in series]

    before, prompt = read(), new_prompt(51)
    params = cluster.prefill.prefill(prompt)
    eventually(lambda: cluster.prefill.metric("kvferry_held_blocks") == 2)
    for other in (params, None, {}):
        cluster.decode.texts(new_prompt(20), other, max_tokens=1)
    cluster.decode.texts(prompt, params)
    # 30 layers hold K and V for 3 heads of 64 floats.
    assert [b - a for a, b in zip(before, read(), strict=True)] == [1, 1, 50, 50 * 46080, 2]
    assert cluster.decode.metric("kvferry_loads_total", "fingerprint_mismatch") >= 1
    eventually(lambda: cluster.prefill.metric("kvferry_held_blocks") == 0)
    assert cluster.prefill.metric("kvferry_offers_total", "released") >= 1
    assert "(no_params)" in cluster.decode.log.read_text()
    eventually(lambda: "KV Transfer metrics: kvferry loads" in cluster.decode.log.read_text(), 30)


def test_the_dashboard_asks_only_for_series_that_exist(cluster):
    asked = set(re.findall(r"vllm:\w+", (ROOT / "deploy/grafana.json").read_text()))
    shown = set(re.findall(r"^vllm:\w+", cluster.decode.call("/metrics")[1], re.M))
    assert "vllm:kvferry_loads_total" in asked
    assert asked <= shown


def test_concurrent_prompts_each_get_their_own_cache(cluster):
    prompts = [story(20 + 9 * index) for index in range(8)]
    with ThreadPoolExecutor(8) as threads:
        with counting(cluster.decode) as count:
            answers = list(threads.map(cluster.router.texts, prompts))
        assert answers == list(threads.map(lambda prompt: alone(cluster, prompt), prompts))
    assert count.computed == 8


def test_only_what_follows_a_shared_prefix_is_loaded(cluster):
    prefix = random.Random(0).choices(range(300, 3000), k=256)
    for tail, loaded in [([7, 8, 9], 258), ([400] * 40, 39), ([500], 0)]:
        with counting(cluster.decode) as count:
            assert cluster.router.texts(prefix + tail) == alone(cluster, prefix + tail)
        assert (count.computed, count.loaded) == (1, loaded)


def test_samples_of_one_prompt_load_it_once(cluster):
    prompt = random.Random(1).choices(range(300, 3000), k=131)
    options = {"n": 3, "temperature": 0.8, "seed": 5}
    with counting(cluster.decode) as count:
        answers = cluster.router.texts(prompt, **options)
    assert (count.computed, count.loaded) == (1 + 3 + 3, 130)
    # No sample's blocks wait for the lease.
    eventually(lambda: cluster.prefill.metric("kv_cache_usage_perc") == 0, LEASE / 2)
    assert answers == alone(cluster, prompt, **options)


def test_preempted_requests_answer_the_same(cluster):
    # Four of these fill decode's 16 blocks, and each soon needs a fifth.
    shared = random.Random(2).choices(range(300, 3000), k=505)
    prompts = [[*shared[:-1], token] for token in range(600, 604)]
    options = {"max_tokens": 24, "ignore_eos": True}
    before = cluster.decode.metric("num_preemptions_total")

    def prefill(prompt):
        return cluster.prefill.prefill(prompt, cache_salt=str(prompt[-1]))

    def decode(prompt, params):
        return cluster.decode.texts(prompt, params, cache_salt=str(prompt[-1]), **options)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda p: cluster.prefill.texts(p, cache_salt=str(p[-1])), prompts))
        answers = list(threads.map(decode, prompts, list(threads.map(prefill, prompts))))
        assert answers == list(threads.map(lambda p: cluster.prefill.texts(p, **options), prompts))
    assert cluster.decode.metric("num_preemptions_total") > before


def test_a_request_that_decode_queues_keeps_its_lease(cluster):
    prompt, failures = story(40), cluster.decode.log.read_text().count("cannot load")
    long = {"max_tokens": 2000, "ignore_eos": True, "timeout": 2 * LEASE + 4}
    with ThreadPoolExecutor(4) as threads:
        for index in range(4):
            threads.submit(cluster.decode.attempt, [index + 500], **long)
        eventually(lambda: cluster.decode.metric("num_requests_running") == 4)
        began = time.monotonic()
        with counting(cluster.decode) as count:
            answer = cluster.router.texts(prompt)
    assert time.monotonic() - began > LEASE
    assert count.loaded > 40
    assert cluster.decode.log.read_text().count("cannot load") == failures
    assert answer == alone(cluster, prompt)


def test_a_late_decode_recomputes(cluster):
    prompt = story(60)
    params = cluster.prefill.prefill(prompt)
    eventually(lambda: cluster.prefill.metric("kv_cache_usage_perc") == 0, 60)
    reference = alone(cluster, prompt)
    assert cluster.decode.texts(prompt, params) == reference
    assert "(expired)" in cluster.decode.log.read_text()


@pytest.mark.parametrize("difference", ["prompt", "salt"])
def test_another_requests_params_are_recomputed_and_stay_good(cluster, difference):
    prompt = random.Random(difference).choices(range(300, 3000), k=20)
    other, options = (prompt[::-1], {}) if difference == "prompt" else (prompt, {"cache_salt": "b"})
    params = cluster.prefill.prefill(prompt)
    refusals = cluster.decode.log.read_text().count("(fingerprint_mismatch)")
    answer = cluster.decode.texts(other, params, max_tokens=2, **options)
    assert cluster.decode.log.read_text().count("(fingerprint_mismatch)") == refusals + 1
    with counting(cluster.decode) as count:
        cluster.decode.texts(prompt, params, max_tokens=1)
    assert (count.computed, answer) == (1, alone(cluster, other, max_tokens=2))


def test_the_fingerprint_names_the_commit_of_the_weights(cluster):
    assert re.search(rf"weights \['{MODEL}', '[0-9a-f]{{40}}'\]", cluster.decode.log.read_text())


BROKEN = [
    {"do_remote_prefill": True},
    {"do_remote_prefill": True, "remote_block_ids": [[1]], "remote_host": "127.0.0.1"},
    {"do_remote_prefill": "yes", "do_remote_decode": 1, "kvferry_tickets": {"a": None}},
    {"do_remote_prefill": True, "kvferry_tickets": ["kvf1_AAAA", 7]},
    {"do_remote_prefill": True, "kvferry_tickets": ["kvf1_AAAA"]},
    {"do_remote_prefill": True, "kvferry_tickets": ["x" * 5_000_000]},
    {"do_remote_prefill": True, "kvferry_tickets": ["x"] * 200_000},
]


def test_broken_params_recompute_or_fail_as_the_policy_says(cluster):
    prompt = story(4)
    reference = alone(cluster, prompt)
    for params in BROKEN:
        assert cluster.decode.texts(prompt, params) == reference
        assert cluster.prefill.attempt(prompt, params)[0] == 500
    for params in ("text", [1], 7):
        assert cluster.decode.attempt(prompt, params)[0] == 400
        status, text = cluster.decode.attempt(prompt, vllm_xargs={"kv_transfer_params": params})
        assert status != 200 or reference[0] in text
    assert cluster.router.texts(prompt) == reference


def test_params_that_vllm_cannot_carry_cost_one_request_at_most(cluster):
    prompt = story(4)
    reference = alone(cluster, prompt)
    nested = [json.loads("[" * depth + "]" * depth) for depth in (200, 800)]
    for value in (2**80, -1, float("nan"), ["\ud800"], {"\0": ""}, *nested):
        for name in ("kvferry_tickets", "remote_prefill_cached_tokens"):
            status, text = cluster.decode.attempt(prompt, {"do_remote_prefill": True, name: value})
            assert status != 200 or json.loads(text)["choices"][0]["text"] == reference[0]
    assert cluster.router.texts(prompt) == reference


def test_a_request_for_prompt_logprobs_gets_them_all(cluster):
    answer = cluster.router.complete([504, 505, 506, 507], prompt_logprobs=0)["choices"][0]
    assert len(list(filter(None, answer["prompt_logprobs"]))) == 3
    eventually(lambda: cluster.prefill.metric("kv_cache_usage_perc") == 0, LEASE / 2)


def test_a_streamed_chat_is_loaded(cluster):
    chat = {"messages": [{"role": "user", "content": story(10)}], "max_tokens": 8, "temperature": 0}
    with counting(cluster.decode) as count:
        events = cluster.router.call("/v1/chat/completions", chat | {"stream": True})[1]
    chunks = map(json.loads, re.findall(r"^data: ({.*)$", events, re.M))
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    reference = json.loads(cluster.prefill.call("/v1/chat/completions", chat)[1])
    assert (count.computed, text) == (1, reference["choices"][0]["message"]["content"])


def test_large_blocks_move_into_small_ones(cluster):
    prompt = story(150)
    params = cluster.decode.prefill(prompt)
    with counting(cluster.prefill) as count:
        answer = cluster.prefill.texts(prompt, params)
    assert (count.computed, answer) == (1, alone(cluster, prompt))


def test_a_frozen_prefill_is_recomputed_and_serves_again_when_it_thaws(cluster):
    prompt = story(30)
    reference = alone(cluster, prompt)
    params = cluster.prefill.prefill(prompt)
    cluster.prefill.signal(signal.SIGSTOP)
    try:
        assert cluster.decode.texts(prompt, params, timeout=45) == reference
    finally:
        cluster.prefill.signal(signal.SIGCONT)
    assert "(source_lost)" in cluster.decode.log.read_text()

    def loads():
        with counting(cluster.decode) as count:
            cluster.router.texts(story(10), max_tokens=1)
        return count.computed == 1

    eventually(loads, 60)


def test_after_100_aborted_requests_no_block_is_held(cluster):
    """Clients leave during prefill, in decode's queue, during the load and while decoding."""
    chosen = random.Random(3)
    long = {"max_tokens": 1000, "ignore_eos": True}

    def abort(index):
        prompt, patience = story(8), 0.002 * 1000 ** chosen.random()
        params = cluster.prefill.prefill(prompt) if index % 2 else None
        with pytest.raises(OSError, match="timed out"):
            (cluster.decode if params else cluster.router).attempt(prompt, params, patience, **long)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(abort, range(100)))
    prompt = story(20)
    assert cluster.router.texts(prompt) == alone(cluster, prompt)


def test_a_request_that_decode_rejects_frees_prefill_before_the_lease(cluster):
    prompt = story(10)
    expiries = cluster.prefill.metric("kvferry_offers_total", "expired")
    assert (
        cluster.decode.attempt(prompt, cluster.prefill.prefill(prompt), max_tokens=9999)[0] == 400
    )
    eventually(lambda: cluster.prefill.metric("kv_cache_usage_perc") == 0, 60)
    assert cluster.prefill.metric("kvferry_offers_total", "expired") == expiries
