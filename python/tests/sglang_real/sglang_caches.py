"""SGLang's own pool classes for one rank, and what their tensors hold, by SGLang's accessors.

Each function gives a pool and its parts. A part is one tensor, with the rank's share of it.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from sglang.srt.configs import mamba_utils
from sglang.srt.disaggregation.base.conn import KVArgs
from sglang.srt.disaggregation.utils import get_kv_transfer_buf_infos, setup_state_kv_args
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.static_kv_storage import StaticKVStorage
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

LAYERS, SLOTS, STATE_SLOTS, WINDOW = 4, 256, 4, 21
KV_HEADS, WINDOW_HEADS = 2, 4
_COMMON = {"device": "cpu", "enable_memory_saver": False}


class Part(NamedTuple):
    name: tuple
    """The same on every rank that holds some of it."""
    kind: str
    """What its first axis counts: tokens, window (tokens too), pages or states."""
    tensor: Any
    axis: int = 0
    """Of one token or state, the axis that ranks divide."""
    whole: int | None = None
    """That axis's length in the model. With None, every rank holds all."""
    share: list[int] | None = None


def _share(sections, rank):
    """A rank holds its slice of each section. Ranks that outnumber the heads repeat them."""
    found, start = [], 0
    for length in sections:
        first = start + rank.tp_rank * length // rank.tp_size
        found += range(first, first + max(1, length // rank.tp_size))
        start += length
    return found


def _heads(pool, layers, rank, heads=KV_HEADS, kind="tokens"):
    for layer in layers:
        for name, get in (("k", pool.get_key_buffer), ("v", pool.get_value_buffer)):
            yield Part((layer, name), kind, get(layer), 0, heads, _share([heads], rank))


def _local(heads, rank):
    return max(1, heads // rank.tp_size)


def mha(rank):
    pool = memory_pool.MHATokenToKVPool(
        SLOTS,
        rank.page,
        torch.bfloat16,
        _local(KV_HEADS, rank),
        head_dim=24,
        v_head_dim=16,
        layer_num=len(rank.layers),
        start_layer=rank.layers[0],
        enable_alt_stream=False,
        **_COMMON,
    )
    return pool, list(_heads(pool, rank.layers, rank))


def _latent(kind, rank, **options):
    pool = kind(
        size=SLOTS,
        page_size=rank.page,
        dtype=torch.bfloat16,
        kv_lora_rank=128,
        qk_rope_head_dim=16,
        layer_num=len(rank.layers),
        start_layer=rank.layers[0],
        **options | _COMMON,
    )
    return pool, [Part((it, "latent"), "tokens", pool.get_key_buffer(it)) for it in rank.layers]


def mla(rank):
    return _latent(memory_pool.MLATokenToKVPool, rank)


def dsa(rank):
    pool, parts = _latent(memory_pool.DSATokenToKVPool, rank, index_head_dim=128, kv_cache_dim=144)
    index = pool.get_index_k_with_scale_buffer
    return pool, parts + [Part((it, "index"), "pages", index(it)) for it in rank.layers]


def window(rank):
    windowed, full = rank.layers[::2], rank.layers[1::2]
    pool = SWAKVPool(
        SLOTS,
        SLOTS,
        rank.page,
        torch.bfloat16,
        _local(KV_HEADS, rank),
        16,
        list(windowed),
        list(full),
        swa_head_num=_local(WINDOW_HEADS, rank),
        enable_alt_stream=False,
        **_COMMON,
    )
    return pool, [*_heads(pool, full, rank), *_heads(pool, windowed, rank, WINDOW_HEADS, "window")]


def _recurrent(rank, params, shape, conv_axis, sections):
    full = [layer for layer in rank.layers if layer == LAYERS - 1]
    linear = [layer for layer in rank.layers if layer not in full]
    types = mamba_utils.Mamba2StateDType(conv=torch.bfloat16, temporal=torch.float32)
    states = memory_pool.MambaPool(
        size=STATE_SLOTS,
        spec_state_size=0,
        cache_params=params(shape=shape, layers=linear, dtype=types),
        mamba_layer_ids=linear,
        **_COMMON,
    )
    pool = memory_pool.HybridLinearKVPool(
        SLOTS, torch.bfloat16, rank.page, _local(KV_HEADS, rank), 16, full, "cpu", states
    )
    parts, cache = list(_heads(pool, full, rank)), states.mamba_cache
    for at, layer in enumerate(linear):
        conv = cache.conv[0][at], conv_axis, sum(sections), _share(sections, rank)
        parts.append(Part((layer, "conv"), "states", *conv))
        parts.append(Part((layer, "ssm"), "states", cache.temporal[at], 0, 8, _share([8], rank)))
    return pool, parts


def _mamba2_shape(rank, sections):
    return mamba_utils.Mamba2StateShape.create(
        tp_world_size=rank.tp_size,
        intermediate_size=8 * 128,
        n_groups=4,
        num_heads=8,
        head_dim=128,
        state_size=160,
        conv_kernel=4,
        conv_shard_groups=sections,
    )


def gated_delta(rank):
    sections = [640, 640, 1024]
    shape = _mamba2_shape(rank, sections)
    return _recurrent(rank, mamba_utils.Mamba2CacheParams, shape, 0, sections)


def mamba2(rank):
    shape = _mamba2_shape(rank, None)
    return _recurrent(rank, mamba_utils.Mamba2CacheParams, shape, 0, [1024, 640, 640])


def kimi(rank):
    shape = mamba_utils.KimiLinearStateShape.create(
        tp_world_size=rank.tp_size, num_heads=8, head_dim=32
    )
    return _recurrent(rank, mamba_utils.KimiLinearCacheParams, shape, 1, [256] * 3)


def kv_args(pool, draft):
    """As SGLang's queues make them, by the functions that they call."""
    allocator = SimpleNamespace(get_kvcache=lambda: pool, state=None, page_size=pool.page_size)
    storage = StaticKVStorage(
        None, allocator, draft_token_to_kv_pool=draft, num_hidden_layers=LAYERS
    )
    args, lists = KVArgs(), get_kv_transfer_buf_infos(storage)
    if draft is not None:
        lists = [a + b for a, b in zip(lists, draft.get_contiguous_buf_infos(), strict=True)]
    args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens = lists
    setup_state_kv_args(args, storage, draft, LAYERS)
    return args
