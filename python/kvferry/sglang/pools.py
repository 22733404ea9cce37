"""Describes SGLang's cache pools as pieces. A pool whose layout is not known here is refused."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..errors import InvalidLayoutError
from .layout import Piece, View

# A recurrent state is cut into at most this many heads. Every usual tensor-parallel size divides
# it, and the heads stay long enough to copy quickly.
_STATE_HEADS = 192
# A quarter of the longest row that kvferry takes.
_STATE_ROW_BYTES = 16 << 10


class Cache(NamedTuple):
    """A model's pool, with the KV heads of all ranks in its full and its window layers."""

    pool: Any
    kv_heads: int
    window_kv_heads: int
    window: int | None = None
    """How many last tokens SGLang hands over in window layers."""


def describe(args: Any, target: Cache, draft: Cache | None, tp_size: int) -> list[Piece]:
    """`args` is SGLang's `KVArgs`, which lists the buffers but not what they hold."""
    types = [kind.value for kind in args.state_types]
    if unknown := [kind for kind in types if kind not in ("swa", "mamba", "dsa")]:
        raise _unsupported(f"state of type {unknown[0]}")
    pieces = list(_attention(args, target))
    if draft is not None:
        pieces += [replace(piece, draft=True) for piece in _attention(args, draft)]

    # Comparing addresses proves that all which SGLang would send is sent, and nothing else.
    listed = _addresses(args.kv_data_ptrs, args.kv_data_lens)
    for component, kind in enumerate(types):
        if kind != "mamba":
            listed |= _addresses(args.state_data_ptrs[component], args.state_data_lens[component])
    pieces = [it for it in pieces if not it.draft or it.views[0].address in listed]
    if {view.address for piece in pieces for view in piece.views} != listed:
        raise _unsupported(f"some of the buffers of this {type(target.pool).__name__}")
    if types.count("mamba") > 1 or types.count("swa") > 1:
        raise _unsupported("a draft model with a recurrent state or a sliding window")
    if "mamba" in types:
        pieces += _recurrent(args, types.index("mamba"), tp_size)
    return pieces


def element_types(pool: Any, requests: Any) -> list[str]:
    """Planes are registered as bytes, so the fingerprint has to tell types of one size apart."""
    parts = [getattr(pool, name, None) or pool for name in ("full_kv_pool", "swa_kv_pool")]
    if getattr(requests, "mamba_pool", None) is not None:
        state = requests.mamba_pool.mamba_cache
        parts += [*state.conv, state.temporal]
    return [str(part.dtype) for part in parts]


def _unsupported(what: str) -> InvalidLayoutError:
    return InvalidLayoutError(
        f"kvferry's SGLang backend cannot move {what}; use another transfer backend for this model"
    )


def _addresses(addresses: Sequence[int], sizes: Sequence[int]) -> set[int]:
    return {address for address, size in zip(addresses, sizes, strict=True) if size}


def _attention(args: Any, cache: Cache) -> Iterator[Piece]:
    pool, name = cache.pool, type(cache.pool).__name__
    if name == "SWAKVPool":
        layers = sorted(pool.layers_mapping, key=pool.layers_mapping.get)
        windowed = [layer for layer in layers if pool.layers_mapping[layer][1]]
        full = [layer for layer in layers if layer not in windowed]
        yield from _paged(pool.full_kv_pool, full, cache.kv_heads)
        types = [kind.value for kind in args.state_types]
        if "swa" not in types or not cache.window:
            raise _unsupported("a sliding window whose length SGLang does not state")
        component = types.index("swa")
        for piece in _paged(pool.swa_kv_pool, windowed, cache.window_kv_heads):
            yield replace(piece, kind="window", component=component, window=cache.window)
    elif name == "HybridLinearKVPool":
        layers = list(pool.full_attention_layer_id_mapping)
        yield from _paged(pool.full_kv_pool, layers, cache.kv_heads)
    else:
        layers = list(range(pool.start_layer, pool.start_layer + pool.layer_num))
        yield from _paged(pool, layers, cache.kv_heads)


def _paged(pool: Any, layers: list[int], kv_heads: int) -> Iterator[Piece]:
    """Subclasses lay out their pages in ways of their own, so only the exact classes will do."""
    name, page = type(pool).__name__, pool.page_size
    if name == "MHATokenToKVPool":
        if pool.kv_cache_layout != "nhd":
            raise _unsupported(f"a cache in the layout {pool.kv_cache_layout}")
        heads, planes = pool.head_num, 2
    elif name in ("MLATokenToKVPool", "DSATokenToKVPool"):
        heads = planes = kv_heads = 1
    else:
        raise _unsupported(f"a {name}")
    if not layers:
        return

    views = [
        View(at, (size // step, heads, page, dim), (step, dim, heads * dim, 1))
        for at, size, step in zip(*pool.get_contiguous_buf_infos(), strict=True)
        for dim in [step // (page * heads)]
    ]
    if len(views) != planes * len(layers):
        raise _unsupported(f"a {name} with {len(views)} buffers for {len(layers)} layers")
    for index, layer in enumerate(layers):
        if views[index].shape[0]:  # A layer that reads another's cache has none.
            yield Piece(layer, "kv", tuple(views[index :: len(layers)]), kv_heads)

    if name == "DSATokenToKVPool":
        # A page of the index holds all its keys and then all their scales, so it moves whole.
        for layer, at, size, step in zip(layers, *pool.get_state_buf_infos(), strict=True):
            if size:
                view = View(at, (size // step, 1, 1, step), (step, step, step, 1))
                yield Piece(layer, "index", (view,), 1, tokens_per_entry=page)


def _recurrent(args: Any, component: int, tp_size: int) -> Iterator[Piece]:
    """A slot of each buffer is `[outer, channels, inner]`, and ranks divide the channels.

    A convolution's channels are several sections, such as queries, keys and values, each divided
    by itself. Unless SGLang names them, the state can only go to a rank of the same place.
    """
    channels_of, sections_of = (
        args.state_dim_per_tensor[component],
        args.state_conv_shard_groups[component],
    )
    buffers = zip(
        args.state_layer_ids[component],
        args.state_data_ptrs[component],
        args.state_data_lens[component],
        args.state_item_lens[component],
        args.state_slice_outer_counts[component],
        channels_of,
        sections_of,
        strict=True,
    )
    divisible = any(sections_of) and all(
        sum(sections) == channels * tp_size and not any(it % tp_size for it in sections)
        for channels, sections in zip(channels_of, sections_of, strict=True)
        if sections
    )
    seen: Counter[int] = Counter()
    for layer, at, size, step, outer, channels, sections in buffers:
        name, slots = f"state {seen[layer]}", size // step
        seen[layer] += 1
        if not divisible:
            view = View(at, (slots, 1, 1, step), (step, step, step, 1))
            yield Piece(layer, name, (view,), tp_size, "opaque", component)
            continue
        if not channels:  # every rank holds all of it
            yield Piece(layer, name, (_state(at, slots, step, 1, 1, step),), 1, "state", component)
            continue
        inner = step // (outer * channels)
        for index, section in enumerate(sections or [channels * tp_size]):
            heads = math.gcd(section, _STATE_HEADS)
            heads = section if heads % tp_size else heads
            view = _state(at, slots, step, outer, heads // tp_size, section // heads * inner)
            yield Piece(layer, f"{name}.{index}", (view,), heads, "state", component)
            at += section // tp_size * inner


def _state(at: int, slots: int, step: int, outer: int, heads: int, head_bytes: int) -> View:
    if outer > 1:
        return View(at, (slots, heads, outer, head_bytes), (step, head_bytes, step // outer, 1))
    row = next(size for size in range(_STATE_ROW_BYTES, 0, -1) if head_bytes % size == 0)
    return View(at, (slots, heads, head_bytes // row, row), (step, head_bytes, row, 1))
