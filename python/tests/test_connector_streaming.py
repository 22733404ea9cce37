"""The connector behind a router that posts to both servers at once."""

import base64
import dataclasses
import json

import pytest

from engine import BLOCKS, request
from harness import eventually, noise, same_bytes
from kvferry.vllm.layout import Cache, Table
from kvferry.vllm.params import Peer
from toy_servers import LAYERS, arrived, serve

__all__ = ["serve"]

KEPT_BY_ROUTERS = "remote_engine_id", "remote_host", "remote_port", "tp_size"


def at_once(prefill, name="x"):
    """Decode's params, as a router makes them from an earlier answer of prefill's."""
    answer = prefill.prefill("chatcmpl-earlier", tokens=[1])
    assert answer["transfer_mode"] == "push"
    kept = {field: answer[field] for field in KEPT_BY_ROUTERS}
    return {**kept, "do_remote_prefill": True, "remote_request_id": name}


def arrive(prefill, name="chatcmpl-x-00000000", blocks=([3, 1, 2],), **fields):
    prompt = request(name, {"do_remote_decode": True}, num_computed_tokens=0, **fields)
    prefill.scheduler.add(prompt)
    prefill.tables[name] = blocks
    return prompt


def compute(prefill, prompt, tokens, **batch):
    prefill.step(prompt.request_id, tokens=tokens, **batch)
    prompt.num_computed_tokens += tokens


def wait_at(decode, params, name="chatcmpl-x-11111111", *where, **fields):
    assert decode.admit(request(name, params, **fields), *where)
    decode.step()
    return name


def test_each_layer_and_chunk_arrives_once_it_is_written_and_no_sooner(serve):
    prefill, decode = serve(0, tp=2, stream=True), serve(1, block_size=32)
    name, before = wait_at(decode, at_once(prefill)), decode.memory.copy()
    prompt = arrive(prefill, blocks=[[3, 1]])
    compute(prefill, prompt, 20)
    eventually(lambda: arrived(prefill, decode, 20))
    assert same_bytes(decode.memory[:, 4, :, 20:], before[:, 4, :, 20:])

    prefill.tables[prompt.request_id] = [[3, 1, 2]]
    prefill.begin(prompt.request_id, tokens=21)
    for worker in prefill.workers:
        for layer in (0, 1, 3):
            worker.sender.layer_written(f"layers.{layer}.attn")
    eventually(lambda: arrived(prefill, decode, layers=slice(2)))
    assert same_bytes(decode.memory[2:, 5], before[2:, 5])
    for worker in prefill.workers:
        worker.sender.forward_done()
    assert decode.outcome(name) == "ok"
    assert arrived(prefill, decode)

    prompt.num_computed_tokens = 41
    prefill.finish(prompt)
    prefill.until_free()
    assert prefill.stats["offers"] == {"released": 1}


def test_windows_states_and_draft_layers_follow_when_the_request_has_finished(serve):
    def model(side):
        memory = noise((4, BLOCKS, 2, 16, 8), seed=side)
        caches = [
            Cache("0.attn", Table(1, 16, window=20), (memory[0],), 2),
            Cache("1.attn", Table(0, 16), (memory[1],), 2),
            Cache("2.mixer", Table(2, 64, state=True), (memory[2],), 2),
            Cache("3.attn", Table(0, 16), (memory[3],), 2, draft=True),
        ]
        return memory, serve(side, [[caches]], stream=True, shorten=lambda *_: None)

    (source, prefill), (target, decode) = model(0), model(1)
    before = target.copy()
    name = wait_at(decode, at_once(prefill), "chatcmpl-x", [[4, 5, 6], [0, 7, 8], [9]])
    prompt = arrive(prefill, blocks=[[3, 1, 2], [4, 5, 6], [7]])
    compute(prefill, prompt, 40)
    eventually(lambda: same_bytes(target[1, [4, 5]], source[1, [3, 1]]))
    assert same_bytes(target[[0, 2, 3]], before[[0, 2, 3]])

    prefill.finish(prompt, [[3, 1, 2], [0, 5, 6], [0, 8]])
    prefill.step()
    assert decode.outcome(name) == "ok"
    assert same_bytes(target[0, 7, :, 4:], source[0, 5, :, 4:])
    assert same_bytes(target[1:4:2, 6, :, :8], source[1:4:2, 2, :, :8])
    assert same_bytes(target[2, 9], source[2, 8])


def test_a_preempted_prompt_is_streamed_again_from_its_new_blocks(serve):
    prefill, decode = serve(0, stream=True), serve(1)
    name, prompt = wait_at(decode, at_once(prefill)), arrive(prefill, blocks=[[7, 8]])
    compute(prefill, prompt, 32)
    eventually(lambda: same_bytes(decode.memory[:, [4, 5]], prefill.memory[:, [7, 8]]))
    prefill.step(preempted=[prompt.request_id])
    prompt.num_computed_tokens, prefill.tables[prompt.request_id] = 0, [[3, 1, 2]]
    compute(prefill, prompt, 41)
    assert decode.outcome(name) == "ok"
    assert arrived(prefill, decode)


def test_tokens_that_another_connector_failed_to_load_are_streamed_again(serve):
    prefill, decode = serve(0, stream=True, alone=False), serve(1)
    name, prompt = wait_at(decode, at_once(prefill)), arrive(prefill)
    compute(prefill, prompt, 41)
    eventually(lambda: arrived(prefill, decode, 39))
    prompt.num_computed_tokens, prefill.memory[:, 1] = 16, 0
    compute(prefill, prompt, 25)
    prefill.finish(prompt)
    prefill.step()
    assert decode.outcome(name) == "ok"
    assert arrived(prefill, decode)


def test_decode_computes_a_prompt_that_prefill_gives_up(serve):
    prefill, decode = serve(0, stream=True), serve(1)
    name, prompt = wait_at(decode, at_once(prefill)), arrive(prefill)
    compute(prefill, prompt, 16)
    eventually(lambda: arrived(prefill, decode, 16))
    assert prefill.finish(prompt, complete=False) is None
    prefill.step()
    assert (decode.outcome(name), decode.restarted) == ("revoked", [name])


def test_decode_computes_at_once_if_its_router_remembers_an_earlier_prefill(serve):
    prefill, decode = serve(0, stream=True), serve(1)
    params = at_once(prefill)
    prefill.pools[0].close()
    name = wait_at(decode, params)
    assert (decode.outcome(name), decode.restarted) == ("source_lost", [name])


def test_requests_that_reach_the_servers_in_different_orders_do_not_wait_for_each_other(serve):
    prefill, decode = serve(0, stream=True, lease=1), serve(1, lease=1, timeout=0.5)
    params = at_once(prefill)
    decode.scheduler.add(request(queued := "chatcmpl-x", params))
    prefill.prefill(queued)
    # Prefill has no room for the request that has decode's blocks.
    wait_at(decode, params, "chatcmpl-y", [[7, 8, 9]], tokens=range(1, 42))
    decode.until(lambda: prefill.step() or not prefill.held())
    decode.scheduler.load(queued, [[4, 5, 6]], decode.scheduler.tokens_to_load(queued, 0))
    assert decode.outcome(queued) == "expired"
    assert queued in decode.restarted


@pytest.mark.parametrize(
    "second",
    [{}, {"state": True}, {"window": 20}, None],
    ids=["attention", "state", "window", "opaque"],
)
def test_a_prefix_hit_at_decode_frees_an_offer_that_is_yet_to_be_made(serve, second):
    def model(side):
        memory, opaque = noise((2, BLOCKS, 2, 16, 8), seed=side), "x" if second is None else None
        full = Cache("0.attn", Table(0, 16), (memory[0],), 2)
        return [[[full, Cache("1.attn", Table(0, 16, **second or {}), (memory[1],), 2, opaque)]]]

    prefill, decode = serve(0, model(0), stream=True, lease=600), serve(1, model(1))
    assert decode.admit(request("chatcmpl-x", at_once(prefill)), local=40) == 0
    decode.step()
    prompt = arrive(prefill)
    compute(prefill, prompt, 41)
    prefill.finish(prompt)
    prefill.until(lambda: prefill.stats.get("offers") and not prefill.held())
    assert prefill.stats["offers"] == {"released": 1}


@pytest.mark.parametrize("other", [{"tokens": range(1, 42)}, {"cache_salt": "tenant"}])
def test_a_reused_id_gives_each_prompt_its_own_cache(serve, other):
    prefill, decode = serve(0, stream=True), serve(1)
    name = wait_at(decode, at_once(prefill))
    compute(prefill, arrive(prefill, "chatcmpl-x-22222222", [[7, 8, 9]], **other), 41)
    compute(prefill, arrive(prefill), 41)
    assert decode.outcome(name) == "ok"
    assert arrived(prefill, decode)


def test_a_router_that_posts_in_turn_may_use_a_prefill_that_streams(serve):
    prefill, decode = serve(0, stream=True, drafts=1, draft="eagle"), serve(1)
    prompt = arrive(prefill)
    compute(prefill, prompt, 41)
    params = prefill.finish(prompt)
    prefill.step()
    assert decode.load(request("another id", params))
    assert arrived(prefill, decode, layers=slice(LAYERS))
    prefill.until_free()


@pytest.mark.parametrize("engine_id", [7, "kvferry1_", "kvferry1_W10=", "kvferry1_\u00e9", "x"])
def test_a_broken_identity_fails_that_request(serve, engine_id):
    decode = serve(1)
    name = wait_at(decode, {"do_remote_prefill": True, "remote_engine_id": engine_id})
    assert decode.outcome(name) == "invalid_ticket"


@pytest.mark.parametrize("field", [each.name for each in dataclasses.fields(Peer)])
def test_an_altered_identity_loads_the_right_bytes_or_fails_that_request(serve, field):
    prefill, decode = serve(0, stream=True), serve(1, timeout=0.2, max_lease=0.1)
    params = at_once(prefill)
    prefill.prefill("chatcmpl-x")
    values = [None, -1, 5, 2**80, False, "", "\ud800" * 32, "x" * 5000, [], ["\ud800"], ["x"]]
    for index, value in enumerate(values):
        peer = dataclasses.replace(Peer.read(params), **{field: value})
        altered = params | {"remote_engine_id": described(peer)}
        decode.memory[:] = 0
        tokens = decode.admit(prompt := request(f"chatcmpl-x-{index:08}", altered))
        if tokens and decode.outcome(prompt.request_id) == "ok":
            assert arrived(prefill, decode, tokens)
        decode.finish(prompt)


def described(peer):
    return "kvferry1_" + base64.urlsafe_b64encode(json.dumps(vars(peer)).encode()).decode()
