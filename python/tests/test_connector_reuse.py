"""Offers that outlast their first use: for a second decoder, and for a conversation's next turn."""

import time

import pytest

from engine import request
from kvferry.vllm.fingerprint import checkpoints
from toy_servers import arrived, serve

__all__ = ["serve"]

TURNS = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 0}


def kept(server):
    server.step()
    return server.stats["levels"]["kept_blocks"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_second_decoder_loads_what_the_first_has_taken(serve, stream):
    prefill, first, second = serve(0, tp=2, stream=stream), serve(1), serve(1, tp=2)
    params = prefill.prefill()
    assert first.load(request("d", params))
    prefill.until_free()
    assert second.load(request("d", params))
    assert arrived(prefill, second)
    assert (prefill.stats["offers"], kept(prefill)) == ({"released": 1}, 3)


@pytest.mark.parametrize("ending", ["reused", "too late", "over budget"])
def test_a_spare_offer_gives_way(serve, ending):
    options = {"too late": {"retry_window": 0.3}, "over budget": {"keep_fraction": 0.4}}
    prefill, decode = serve(0, **options.get(ending, {})), serve(1)
    params = prefill.prefill()
    assert decode.load(request("d", params))
    prefill.until_free()
    if ending == "reused":
        prefill.block_pool.give_out(1)
    elif ending == "too late":
        time.sleep(0.3)
    else:
        assert decode.load(request("next", prefill.prefill("q", [[7, 8, 9]])))
        prefill.until_free()
    assert kept(prefill) == (3 if ending == "over budget" else 0)
    decode.admit(request("retry", params))
    assert decode.outcome("retry") == "revoked"


def test_a_spare_offer_ends_with_no_step_when_the_cache_is_unmapped(serve):
    prefill, decode = serve(0), serve(1)
    params = prefill.prefill()
    assert decode.load(request("d", params))
    prefill.until_free()
    prefill.workers[0].sender.revoke_all()
    decode.admit(request("retry", params))
    assert (decode.outcome("retry"), kept(prefill)) == ("revoked", 0)


def history(decode, tokens=range(41), **fields):
    """The params for the next turn's prefill, once decode has answered."""
    prompt = request("turn 1", {"do_remote_prefill": False}, tokens, **fields)
    decode.scheduler.add(prompt)
    params = decode.finish(prompt)
    decode.step()
    assert not decode.held()
    return params


@pytest.mark.parametrize(
    ("prompt", "loaded"),
    [
        (range(60), 40),
        ([*range(35), *range(100, 130)], 32),
        ([*range(20), 99, *range(21, 60)], 16),
        (range(33), 32),
    ],
    ids=["continued", "end changed", "middle changed", "cut short"],
)
def test_prefill_loads_as_much_of_the_history_as_its_prompt_shares(serve, prompt, loaded):
    prefill, decode = serve(0, **TURNS), serve(1, tp=2, **TURNS)
    assert prefill.admit(request("turn 2", history(decode), prompt)) == loaded
    assert prefill.outcome("turn 2") == "ok"
    assert arrived(decode, prefill, loaded)
    assert not arrived(decode, prefill, loaded + 1)
    decode.until(lambda: not kept(decode))


@pytest.mark.parametrize("other", [{"tokens": range(1, 61)}, {"cache_salt": "tenant"}])
def test_another_conversation_loads_nothing(serve, other):
    prefill, decode = serve(0, **TURNS), serve(1, **TURNS)
    assert prefill.admit(request("turn 2", history(decode), **{"tokens": range(60)} | other)) == 0


def test_opaque_pages_are_loaded_only_for_the_whole_history(serve):
    prefill, decode = (serve(side, opaque="x", **TURNS) for side in (0, 1))
    assert prefill.admit(request("changed", history(decode), [*range(35), *range(100, 130)])) == 0
    assert prefill.load(request("continued", history(decode), range(60)))


def test_hashes_of_another_history_do_not_open_the_offer(serve):
    prefill, decode = serve(0, **TURNS), serve(1, **TURNS)
    params = history(decode)
    prompt = request("turn 2", params, range(100, 160))
    params["remote_block_ids"] = [list(checkpoints(prompt, 40, params["remote_request_id"], True))]
    prefill.admit(prompt)
    assert (prefill.outcome("turn 2"), prefill.restarted) == ("fingerprint_mismatch", ["turn 2"])


def test_prefill_computes_a_history_that_has_given_way_to_new_work(serve):
    prefill, decode = serve(0, **TURNS), serve(1, **TURNS)
    params = history(decode)
    decode.block_pool.give_out(2)
    decode.step()
    prefill.admit(request("turn 2", params, range(60)))
    assert (prefill.outcome("turn 2"), prefill.restarted) == ("revoked", ["turn 2"])


def test_broken_histories_are_computed(serve):
    prefill, decode = serve(0, **TURNS), serve(1, **TURNS)
    params = history(decode)
    for field in ("remote_engine_id", "remote_request_id", "remote_block_ids", "remote_num_tokens"):
        for value in (None, -1, 2**80, 1.5, "\ud800" * 32, [], [[]], [[None] * 3], {"a": 1}):
            assert prefill.admit(request("turn 2", params | {field: value}, range(60))) == 0
