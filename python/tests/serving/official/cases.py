"""Caches of models and backends that need a GPU, built from vLLM's own classes."""

import contextlib
import json
from functools import partial

import pytest
import torch
import vllm
from stage import Layer, Stage, own_heads, reference
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec

import kvferry
from harness import eventually
from kvferry.vllm import versions

FULL, WINDOW = managers.FullAttentionManager, managers.SlidingWindowManager
LONGEST = 1024


def by_token(heads, place):
    """A cache that is laid out as its shape says, in a model with this many KV heads."""
    cache, parallel = place.cache.view(torch.uint8), place.parallel
    ranks, turn = parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size
    whole = reference(place.name, heads, LONGEST, cache.shape[3])
    own = whole[own_heads(heads, place.rank, parallel.tensor_parallel_size)]
    for token in place.tokens:
        if token // turn % ranks == place.rank % ranks:
            block, row = divmod(token // (turn * ranks) * turn + token % turn, cache.shape[2])
            yield cache[place.table[block], :, row], own[:, token]


def by_page(place):
    """A cache whose pages mix their tokens, and are the same on every rank."""
    cache, size = place.cache.view(torch.uint8), place.spec.block_size
    ranks = place.parallel.decode_context_parallel_size
    for page in range(place.tokens.start // size, -(-place.tokens.stop // size)):
        if page % ranks == place.rank % ranks:
            expected = reference(f"{place.name} {page}", *cache.shape[1:])
            yield cache[place.table[page // ranks]], expected


def ring(place):
    page = place.cache.view(torch.uint8)[place.table[0]]
    yield page, reference(f"{place.name} {place.tokens.stop}", *page.shape)


def gated_delta_net(place):
    conv, temporal = (state[place.table[-1]] for state in place.spec.split_states(place.cache))
    size, name = place.parallel.tensor_parallel_size, f"{place.name} {place.tokens.stop}"
    conv = conv.T if mamba_utils.is_conv_state_dim_first() else conv
    for part, heads, view in zip(
        "qkv", (4, 4, 8), conv.split([64 // size] * 2 + [256 // size], 1), strict=True
    ):
        whole = reference(name + part, 3, heads, view.shape[1] * size // heads).to(view.dtype)
        yield view, whole[:, own_heads(heads, place.rank, size)].flatten(1)
    whole = reference(name, 8, 32, 16).to(temporal.dtype)
    yield temporal, whole[own_heads(8, place.rank, size)]


def attention(config, backend, heads, manager=FULL, head_size_v=64, **policy):
    spec = AttentionSpec(
        block_size=config.cache_config.block_size,
        num_kv_heads=max(heads // config.parallel_config.tensor_parallel_size, 1),
        head_size=64,
        head_size_v=head_size_v,
        dtype=torch.bfloat16,
    )
    return Layer(manager.layer_config(spec, **policy), backend, partial(by_token, heads))


def latent(config, backend, packed=None, **fields):
    sizes = {"num_kv_heads": 1, "max_tp_shards": 1, "head_size": 576}
    dtype, block_size = torch.uint8 if packed else torch.bfloat16, config.cache_config.block_size
    spec = MLAAttentionSpec(block_size, **sizes, dtype=dtype, state_content_bytes=packed, **fields)
    return Layer(FULL.layer_config(spec), backend, by_page if packed else partial(by_token, 1))


def built(config, module, contents=by_page):
    """A layer that one of vLLM's modules describes."""
    return Layer(module.get_kv_cache_config(config), module.get_attn_backend().get_name(), contents)


def plain(backend):
    return lambda config: {f"layers.{n}.attn": attention(config, backend, 2) for n in range(2)}


def mla(backend):
    return lambda config: {f"layers.{n}.attn": latent(config, backend) for n in range(2)}


def deepseek_v32(config):
    """GLM-5 has the same caches."""
    from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache

    packed = 656 if config.cache_config.cache_dtype == "fp8_ds_mla" else None
    layers = {}
    for n in range(2):
        index = DeepseekV32IndexerCache(132, torch.uint8, f"layers.{n}.index", config.cache_config)
        layers[index.prefix] = built(config, index)
        layers[f"layers.{n}.attn"] = latent(config, "FLASHMLA_SPARSE", packed)
    return layers


def deepseek_v4(config):
    from vllm.models.deepseek_v4.attention import DeepseekV4IndexerCache
    from vllm.models.deepseek_v4.compressor import CompressorStateCache
    from vllm.v1.attention.backends.mla.sparse_swa import DeepseekV4SWACache

    cache, layers = config.cache_config, {}
    for n, ratio in enumerate([4, 128]):
        compressed = {"tokens_per_state": ratio, "alignment": 576, "model_version": "deepseek_v4"}
        layers[f"layers.{n}.attn"] = latent(config, "FLASHMLA_SPARSE_DSV4", 584, **compressed)
        window = DeepseekV4SWACache(512, 128, torch.uint8, f"layers.{n}.window", cache)
        state = CompressorStateCache(2048 // (n + 1), torch.float32, ratio, f"layers.{n}.state")
        layers |= {module.prefix: built(config, module) for module in (window, state)}
    index = DeepseekV4IndexerCache(132, torch.uint8, "layers.0.index", cache, 4)
    return layers | {index.prefix: built(config, index)}


def deepseek_v41(config, replay=False):
    """Qwen4Exp, Glm5Next and HYV4Flash have compressed caches and rings too."""
    from vllm.models.deepseek_v41.compressor import CompressorStateCache
    from vllm.v1.attention.backends.mla.sparse_swa import DeepseekV4SWACache

    window = DeepseekV4SWACache(
        512, 128, torch.uint8, "layers.0.window", config.cache_config, bounded_replay=replay
    )
    state = CompressorStateCache(1024, torch.float32, "layers.0.state")
    layers = {window.prefix: built(config, window), state.prefix: built(config, state, ring)}
    if replay:
        # vLLM computes these again.
        for layer in layers.values():
            layer.contents = lambda _: ()
    compressed = latent(config, "FLASHMLA_SPARSE_DSV41", 584, tokens_per_state=2, alignment=576)
    return layers | {"layers.0.attn": compressed}


def qwen3_5(config):
    size = config.parallel_config.tensor_parallel_size
    shapes = mamba_utils.MambaStateShapeCalculator.gated_delta_net_state_shape(
        size, 4, 8, 16, 32, 4
    )
    full = attention(config, "FLASHINFER", 2)
    spec = MambaSpec(
        2048,
        shapes,
        (torch.bfloat16, torch.float32),
        MambaAttentionBackendEnum.GDN_ATTN,
        page_size_padded=full.config.spec.page_size_bytes,
    )
    parts = {"q": 64 // size, "k": 64 // size, "v": 256 // size}
    spec = mamba_utils.create_conv_temporal_state_spec(spec, parts)
    state = managers.MambaManager.layer_config(spec, enable_prefix_caching=False)
    config.cache_config.enable_prefix_caching = False
    return {"layers.0.mixer": Layer(state, "GDN_ATTN", gated_delta_net), "layers.1.attn": full}


def mimo_v2(config):
    text = config.model_config.hf_text_config
    text.model_type, text.hybrid_layer_pattern = "mimo_v2_flash", [0, 1]
    text.num_key_value_heads, text.swa_num_key_value_heads = 4, 8
    layer = partial(attention, config, "FLASH_ATTN_DIFFKV", head_size_v=32)
    return {"layers.0.attn": layer(4), "layers.1.attn": layer(8, WINDOW, sliding_window=128)}


def dflash(config):
    drafter = managers.DFlashSlidingWindowManager
    draft = attention(config, "FLASH_ATTN", 2, drafter, sliding_window=128)
    return plain("FLASH_ATTN")(config) | {"layers.2.attn": draft}


PACKED, V4 = {"kv": "fp8_ds_mla"}, {"kv": "fp8_ds_mla", "block_size": 256}
OTHER_LAYOUT = {"tp": 4, "block_size": 16, "layout": "LBNHC"}
# The model, and the options of prefill and of decode.
CASES = {
    **{
        backend: (plain(backend), {}, OTHER_LAYOUT)
        for backend in ("FLASH_ATTN", "FLASHINFER", "FLASHINFER_TS", "TRITON_ATTN")
    },
    "TOKENSPEED_MLA": (mla("TOKENSPEED_MLA"), {}, OTHER_LAYOUT),
    "unknown backend": (plain("UNKNOWN"), {"tp": 2}, {"tp": 2}),
    "DeepSeek V3.2": (deepseek_v32, {"tp": 8}, {}),
    "DeepSeek V3.2 in fp8": (deepseek_v32, PACKED | {"tp": 8}, PACKED),
    "DeepSeek V3.2 with DCP": (deepseek_v32, {"tp": 2}, {"tp": 4, "dcp": 4, "interleave": 64}),
    "DeepSeek V4": (deepseek_v4, V4 | {"tp": 4}, V4),
    "DeepSeek V4.1": (deepseek_v41, V4 | {"tp": 4}, V4 | {"tp": 2}),
    "DeepSeek V4.1 with replay": (partial(deepseek_v41, replay=True), V4 | {"tp": 2}, V4),
    "Qwen3.5": (qwen3_5, {"tp": 4}, {"tp": 2, "block_size": 128}),
    "MiMo-V2": (mimo_v2, {"tp": 4}, {"tp": 8}),
    "DFlash": (dflash, {}, {"tp": 2}),
    "MLA with DCP": (mla("FLASHMLA"), {"tp": 2, "dcp": 2, "interleave": 16}, {"tp": 4, "dcp": 4}),
    "GQA with DCP": (plain("FLASH_ATTN"), {"tp": 2}, {"tp": 4, "dcp": 2}),
}


@pytest.fixture
def stage(agents, tmp_path):
    llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_key_value_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(llama))
    with contextlib.ExitStack() as stack:
        yield lambda side, *model, **options: stack.enter_context(
            contextlib.closing(Stage(agents[side], tmp_path, *model, **options))
        )


@pytest.mark.parametrize("stream", [False, True], ids=["back, whole", "there, streamed"])
@pytest.mark.parametrize("case", CASES)
def test_decode_gets_the_bytes_that_prefill_wrote(stage, case, stream):
    model, *options = CASES[case]
    options = options if stream else options[::-1]
    prefill, decode = stage(0, model, **options[0], stream=stream), stage(1, model, **options[1])
    tokens, compared = 512 if "replay" in case else 698, set()

    def compare():
        for name, view, expected in decode.pieces(tokens):
            assert torch.equal(view, expected), name
            compared.add(name)

    decode.add("d", 699, prefill.prefill(699))
    eventually(lambda: decode.step(compare))
    assert len(compared) == (1 if "replay" in case else len(decode.layers))
    eventually(lambda: prefill.step() or prefill.scheduler.get_kv_cache_usage() == 0)


@pytest.mark.parametrize(
    ("source", "target", "kind"),
    [
        ((plain("UNKNOWN"), {}), (plain("UNKNOWN"), {"tp": 2}), "pool_mismatch"),
        ((plain("UNKNOWN"), {}), (plain("ANOTHER"), {}), "pool_mismatch"),
        ((mla("UNKNOWN"), {}), (mla("ANOTHER"), {}), "fingerprint_mismatch"),
        ((mla("UNKNOWN"), {}), (mla("UNKNOWN"), {"block_size": 32}), "fingerprint_mismatch"),
    ],
)
def test_a_layout_that_is_not_verified_moves_only_to_an_equal_one(
    stage, caplog, source, target, kind
):
    prefill, decode = stage(0, source[0], **source[1]), stage(1, target[0], **target[1])
    decode.add("d", 100, prefill.prefill(100))
    answer = eventually(lambda: decode.step(lambda: pytest.fail("it ran")))
    assert str(answer.finish_reason) == "error"
    assert f"({kind})" in caplog.text


def test_an_offer_ends_before_the_step_that_reuses_its_blocks_zeroes_them(stage, caplog):
    prefill, decode = stage(0, plain("FLASH_ATTN")), stage(1, plain("FLASH_ATTN"))
    params, pool = prefill.prefill(100), prefill.scheduler.kv_cache_manager.block_pool
    decode.add("first", 100, params)
    eventually(decode.step)
    eventually(lambda: prefill.step() or prefill.scheduler.get_kv_cache_usage() == 0)
    assert decode.scheduler.reset_prefix_cache()
    pool.get_new_blocks(pool.get_num_free_blocks())

    def zero_while_a_retry_loads():
        for cache in prefill.caches[0].values():
            cache.zero_()
        decode.add("retry", 100, params)
        eventually(lambda: decode.step(lambda: pytest.fail("it loaded zeros")))

    prefill.runners[0].prepare_blocks = zero_while_a_retry_loads
    prefill.step()
    assert "(revoked)" in caplog.text


def test_a_newer_vllm_gets_a_warning_unless_it_lacks_what_the_connector_needs(monkeypatch, caplog):
    assert versions.is_known()
    monkeypatch.setattr(vllm, "__version_tuple__", (9, 0, 0))
    versions.check()
    assert "is newer than" in caplog.text
    monkeypatch.delattr(BlockPool, "unpin_blocks")
    with pytest.raises(kvferry.IncompatibleError, match=r"lacks BlockPool\.unpin_blocks"):
        versions.check()
