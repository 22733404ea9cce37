"""The connector's own logic, over real agents. vLLM's part is played by `Server`."""

import pickle
import time
from types import SimpleNamespace

import numpy as np
import pytest

import kvferry
from engine import BLOCKS, request
from harness import eventually, noise, same_bytes, sequence
from kvferry.vllm import fingerprint
from kvferry.vllm.layout import Cache, Table, first_blocks, split_cpu_cache
from kvferry.vllm.messages import Rank
from kvferry.vllm.params import TICKETS, Name
from kvferry.vllm.settings import Settings
from kvferry.vllm.usage import Batch
from toy_servers import LAYERS, arrived, serve

__all__ = ["serve"]


@pytest.mark.parametrize(
    ("source", "target"),
    [({}, {}), ({"tp": 2, "pp": 3}, {"block_size": 32}), ({"tp": 4}, {"tp": 2, "pp": 2})],
)
def test_decode_gets_all_but_the_last_token_and_prefill_frees_its_blocks(serve, source, target):
    prefill, decode = serve(0, **source), serve(1, **target)
    assert decode.load(request("d", prefill.prefill()))
    got, sent = sequence(decode.memory, [4, 5, 6], 41), sequence(prefill.memory, [3, 1, 2], 41)
    assert same_bytes(got[..., :40, :], sent[..., :40, :])
    assert not same_bytes(got[..., 40, :], sent[..., 40, :])
    assert prefill.held() == [1, 2, 3]
    prefill.until_free()


@pytest.mark.parametrize("opaque", [None, "unknown backend"])
def test_a_prefix_hit_is_not_overwritten(serve, opaque):
    prefill, decode = serve(0, opaque=opaque), serve(1, opaque=opaque)
    before = decode.memory.copy()
    assert decode.load(request("d", prefill.prefill()), [[4, 5, 6, 7]], 16)
    assert same_bytes(decode.memory[:, [4, 7]], before[:, [4, 7]])
    assert same_bytes(sequence(decode.memory, [5, 6], 24), sequence(prefill.memory, [1, 2], 24))


def test_opaque_pages_of_another_size_are_refused_by_name(serve, caplog):
    prefill, decode = serve(0, opaque="x"), serve(1, opaque="x", block_size=32)
    assert not decode.load(request("d", prefill.prefill()))
    assert "pool_mismatch" in caplog.text
    prefill.until_free()


def test_hybrid_groups_that_overlay_one_memory_each_get_their_own(serve):
    def model(side):
        memory = noise((BLOCKS, 16, 2, 8), seed=side)
        halves = memory.reshape(2 * BLOCKS, 8, 2, 8).swapaxes(1, 2)
        state = memory.view(np.int8).reshape(BLOCKS, 1, 1, -1)[..., :300]
        caches = [
            Cache("0.attn", Table(0, 16), (halves,), 2),
            Cache("1.attn", Table(1, 16, window=20), (memory.swapaxes(1, 2),), 2),
            Cache("2.mixer", Table(2, 64, state=True, scratch=1), (state,), opaque="mamba"),
        ]
        return memory, state, serve(side, [[caches]])

    (source, source_state, prefill), (target, state, decode) = model(0), model(1)
    params = prefill.prefill(blocks=[[1, 2, 3], [0, 4, 5], [0, 6, 7]])
    assert decode.load(request("d", params), [[7, 8, 9], [0, 10, 11], [2, 3]])
    assert same_bytes(target[7:9], source[1:3])
    assert same_bytes(target[9, :8], source[3, :8])
    assert same_bytes(target[10, 4:], source[4, 4:])
    assert same_bytes(target[11, :8], source[5, :8])
    assert same_bytes(state[2], source_state[6])


@pytest.mark.parametrize(
    ("window", "tokens", "skip_tokens", "unfilled"),
    [(None, 70, 0, 0), (31, 20, 0, 0), (31, 70, 0, 2), (31, 63, 0, 1), (31, 70, 64, 0)],
)
def test_a_block_that_a_window_half_fills_is_known(window, tokens, skip_tokens, unfilled):
    assert Table(0, 32, window).unfilled(tokens, skip_tokens) == unfilled


def test_a_cache_that_forgets_is_offered_only_if_prefill_stopped_where_decode_starts(serve):
    cuts = []
    scheduler = serve(0, shorten=lambda _, tokens: cuts.append(tokens)).scheduler
    for computed, offered in [(39, False), (40, True), (41, False)]:
        prompt = request(f"r{computed}", {"do_remote_decode": True})
        scheduler.add(prompt)
        prompt.num_computed_tokens = computed
        assert (TICKETS in scheduler.finished(prompt, [[1, 2, 3]], [], complete=True)) == offered
    assert cuts == [40] * 3


def test_the_cpu_cache_is_viewed_token_by_token():
    keys, values = noise((2, 3, 2, 32, 8))
    pages = [keys.swapaxes(2, 3).reshape(3, 2, -1), values.reshape(3, 2, -1)]
    cache = np.concatenate(pages, axis=-1).reshape(3, 2, 32, 16)
    for view, expected in zip(split_cpu_cache(cache), (keys, values), strict=True):
        assert same_bytes(view, expected)
        assert np.shares_memory(view, cache)


@pytest.mark.parametrize(
    ("table", "page_tokens", "pages"),
    [(Table(0, 16), 16, 5), (Table(0, 64), 16, 20), (Table(0, 64, state=True), 1, 5)],
)
def test_a_view_of_reserved_addresses_is_cut_to_the_blocks_that_exist(table, page_tokens, pages):
    reserved = noise((2, 50, page_tokens, 8)).swapaxes(0, 1)
    assert same_bytes(first_blocks(reserved, table, 5), reserved[:pages])


def test_samples_share_one_offer_and_one_load(serve):
    prefill, decode = serve(0), serve(1)
    params = prefill.prefill("0_p")
    sibling = request("1_p", {"do_remote_decode": True})
    prefill.scheduler.add(sibling)
    assert prefill.scheduler.finished(sibling, [[7, 8, 9]], [], complete=True) == params
    assert prefill.held() == [1, 2, 3]

    decode.scheduler.add(request("1_d", params))
    assert decode.load(request("0_d", params))
    assert decode.scheduler.tokens_to_load("1_d", 0) is None
    decode.scheduler.running("0_d")
    decode.scheduler.add(request("2_d", params))
    assert [decode.scheduler.tokens_to_load(f"{n}_d", 0) for n in range(3)] == [0, 0, 0]
    prefill.until_free()


@pytest.mark.parametrize("ending", ["full hit", "aborted in the queue", "aborted while loading"])
def test_prefill_is_freed_when_decode_needs_nothing(serve, ending):
    prefill, decode = serve(0, tp=2, lease=600), serve(1)
    prompt = request("d", prefill.prefill(step=False))
    if ending == "full hit":
        assert decode.admit(prompt, local=40) == 0
    elif ending == "aborted in the queue":
        decode.scheduler.add(prompt)
    else:
        decode.admit(prompt)
        decode.step()
    assert decode.scheduler.finished(prompt, [[]], [], complete=False) is None
    decode.step()
    assert len(decode.loads) == (ending == "aborted while loading")
    prefill.until_free()


def test_an_aborted_prefill_holds_nothing(serve):
    scheduler, prompt = serve(0).scheduler, request("p", {"do_remote_decode": True})
    scheduler.add(prompt)
    assert scheduler.finished(prompt, [[1, 2, 3]], [], complete=False) is None
    assert not scheduler.take_step(Batch()).sends


def test_a_queued_request_keeps_its_lease_and_a_late_one_fails(serve, caplog):
    prefill, decode = (serve(side, lease=2) for side in (0, 1))
    queued, late = (
        request("d", prefill.prefill()),
        request("late", prefill.prefill("q", [[7, 8, 9]])),
    )
    decode.scheduler.add(queued)
    prefill.until(lambda: prefill.held() == [1, 2, 3])
    time.sleep(1)
    assert decode.load(queued)
    assert not decode.load(late)
    assert "(expired)" in caplog.text


def test_a_load_outwaits_an_offer_that_a_long_step_delays(serve):
    prefill, decode = serve(0), serve(1)
    decode.admit(request("d", prefill.prefill(step=False)))
    deadline = time.monotonic() + 2.5
    eventually(lambda: decode.step() or time.monotonic() > deadline)
    prefill.step()
    assert decode.outcome("d") == "ok"


def test_another_prompts_params_fail_and_leave_its_offer(serve):
    prefill, decode = serve(0), serve(1)
    params = prefill.prefill()
    assert not decode.load(request("other", params, tokens=range(1, 42)))
    assert decode.load(request("d", params))


@pytest.mark.parametrize(
    "tickets",
    [
        None,
        7,
        "text",
        [],
        [None],
        [["x"]],
        {"a": 1},
        ["kvf1_"],
        ["\ud800"],
        ["x" * 10**6],
        [""] * 10**5,
    ],
    ids=lambda tickets: ascii(tickets)[:12],
)
def test_broken_params_fail_that_request(serve, tickets):
    params = {"do_remote_prefill": [1], "do_remote_decode": True, TICKETS: tickets}
    decode, prompt = serve(1), request("d", params)
    assert not decode.load(prompt)
    assert decode.scheduler.finished(prompt, [[4, 5, 6]], [], complete=True) is None


@pytest.mark.parametrize("params", [None, "text", [1], 3, {}, {"do_remote_prefill": False}])
def test_params_that_ask_for_nothing_are_ignored(serve, params):
    prompt = request("d", params)
    assert serve(1).admit(prompt) == 0
    assert isinstance(prompt.kv_transfer_params, dict | None)


def test_params_too_deep_to_pickle_are_dropped_and_the_rest_kept(serve):
    deep = []
    for _ in range(5000):
        deep = [{"a": deep}]
    params = {"do_remote_prefill": True, TICKETS: deep, "other": deep, "block_ids": [[1, 2]]}
    assert not serve(1).load(request("d", params))
    assert pickle.loads(pickle.dumps(params)) == {"do_remote_prefill": True, "block_ids": [[1, 2]]}


def test_the_fingerprint_binds_all_that_decides_the_cache():
    def image(identifier, offset):
        place = SimpleNamespace(offset=offset, length=4)
        return [SimpleNamespace(modality="image", identifier=identifier, mm_position=place)]

    variants = [
        {},
        {"tokens": range(1, 42)},
        {"cache_salt": "tenant"},
        {"prompt_is_token_ids": [True] * 41},
        *({"lora_request": SimpleNamespace(lora_name="a", lora_path=path)} for path in "xy"),
        *({"mm_features": image(*item)} for item in [("cat", 0), ("dog", 0), ("cat", 1)]),
    ]
    found = {fingerprint.of_request(b"m", request("r", **fields)) for fields in variants}
    found.add(fingerprint.of_request(b"another model", request("r")))
    assert len(found) == len(variants) + 1


def test_scales_count_however_the_ranks_divide_them():
    def model(*ranks):
        introductions = {(0, n): Rank("", {"layer": [k, [1.0]]}) for n, k in enumerate(ranks)}
        return fingerprint.of_model({}, introductions)

    assert model([0.5, 2.0]) == model([0.5], [2.0]) == model([0.5], [0.5], [2.0], [2.0])
    assert model([0.5, 2.0]) != model([2.0, 0.5])


@pytest.mark.parametrize(
    "extra",
    [
        {"backends": []},
        {"lease": "30"},
        {"lease": 0},
        {"socket": 1},
        {"stream": "no"},
        {"keep_fraction": 2},
        {"kv_recompute_threshold": -1},
    ],
)
def test_a_bad_setting_is_named(extra):
    with pytest.raises(kvferry.RequestError, match=next(iter(extra))):
        Settings.parse(extra)


def test_the_fingerprint_of_a_plain_model_is_the_first_releases():
    model = fingerprint.of_model({"weights": "m"}, {(0, 0): Rank("", {"layer": [[1.0]]})})
    assert (
        fingerprint.of_request(model.offered_by(""), request("r")).hex()[:16] == "d505b7010733a349"
    )


def test_an_image_that_vllm_only_numbers_counts_by_its_content():
    def image(identifier, pixels):
        data = pixels and {"pixel_values": SimpleNamespace(data=[np.array(pixels)])}
        place = SimpleNamespace(offset=0, length=4)
        item = SimpleNamespace(
            modality="image", identifier=identifier, mm_position=place, data=data
        )
        return fingerprint.of_request(b"m", request("r", mm_features=[item]), hashes_media=False)

    assert image("1", [1, 2]) == image("2", [1, 2]) != image("2", [1, 3])
    assert image("1", None) != image("1", None)


@pytest.mark.parametrize(
    ("request_id", "base", "place"),
    [
        ("cmpl-a-b-7-12345678", "a-b", 7),
        ("2_cmpl-a-0-0badcafe", "a", 0),
        ("chatcmpl-a-1-0badcafe", "a-1", 0),
        ("cmpl-\n-" + "9" * 5000, "", 0),
        ("resp_77-0badcafe", "", 0),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_request_id_gives_the_routers_id_and_the_prompts_place(request_id, base, place):
    assert Name.of(request_id)[1:] == (base, place)


@pytest.mark.parametrize("name", ["x" * 10_000, "\ud800\0\n", "\u00e9" * 300], ids=len)
def test_any_request_id_loads(serve, name):
    prefill, decode = serve(0), serve(1)
    trace = {"trace_headers": {"traceparent": name}}
    assert decode.load(request(name, prefill.prefill(name, **trace), **trace))


def test_each_prompt_of_a_request_loads_with_the_params_of_the_first(serve):
    prefill, decode = serve(0), serve(1)
    params = prefill.prefill("cmpl-p-0-00000000", [[7, 8, 9]], tokens=range(100, 141))
    prefill.prefill("cmpl-p-1-11111111")
    assert decode.load(request("cmpl-d-1-22222222", params))
    assert arrived(prefill, decode)
    assert decode.load(request("cmpl-d-0-33333333", params, range(100, 141)))
    prefill.until_free()


def test_later_prompts_are_computed_if_prefill_is_of_the_first_release(serve):
    old = {"do_remote_prefill": True, TICKETS: serve(0).prefill()[TICKETS]}
    decode = serve(1)
    assert decode.admit(request("cmpl-d-1-22222222", old, range(100, 141))) == 0
    assert decode.load(request("cmpl-d-0-33333333", old))


@pytest.mark.parametrize("drafts", [(1, 0), (0, 2), (1, 1)])
def test_a_draft_models_layers_move_only_if_both_servers_have_them(serve, drafts):
    prefill, decode = (
        serve(side, pp=2, drafts=count, draft=count and "eagle", lease=600)
        for side, count in enumerate(drafts)
    )
    before = decode.memory[LAYERS:].copy()
    assert decode.load(request("d", prefill.prefill()))
    assert arrived(prefill, decode, layers=slice(LAYERS + min(drafts)))
    assert same_bytes(decode.memory[LAYERS:], before) == (drafts != (1, 1))
    prefill.until_free()


def test_two_different_draft_models_do_not_agree(serve):
    prefill, decode = serve(0, drafts=1, draft="eagle"), serve(1, drafts=1, draft="mtp")
    decode.admit(request("d", prefill.prefill()))
    assert decode.outcome("d") == "fingerprint_mismatch"


def test_a_load_that_vllm_cuts_short_starts_where_the_prefix_hit_ends(serve):
    prefill, decode = serve(0), serve(1)
    decode.scheduler.add(request("d", prefill.prefill()))
    assert decode.scheduler.tokens_to_load("d", 16) == 24
    load = decode.scheduler.load("d", [[4, 5]], 16)
    assert (load.skip_tokens, load.tokens, decode.outcome("d")) == (16, 32, "ok")


@pytest.mark.parametrize("field", ["prompt_logprobs", "prompt_logprob_token_ids"])
def test_a_prompt_that_is_scored_is_neither_shortened_nor_loaded(serve, field):
    scored = {"sampling_params": SimpleNamespace(**{field: 0})}
    prefill, decode = serve(0, shorten=lambda *_: pytest.fail("shortened")), serve(1)
    assert decode.admit(request("d", prefill.prefill(**scored), **scored)) == 0
    assert not prefill.held()
