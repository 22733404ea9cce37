"""Reads vLLM's configuration and caches, and refuses by name what the connector cannot move."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from .._serving import hashing
from ..errors import IncompatibleError
from . import forms
from .engine import Engine
from .layout import Cache, Table, first_blocks
from .settings import Settings
from .usage import Batch

_FULL = "FullAttention", "MLAAttention"
_WINDOWED = "SlidingWindow", "SlidingWindowMLA", "DFlashSlidingWindow"


def _unsupported(what: str, remedy: str = "") -> IncompatibleError:
    return IncompatibleError(f"KvferryConnector does not support {what}{remedy and '; '}{remedy}")


def check(config: Any, settings: Settings) -> None:
    if config.model_config.enable_sleep_mode:
        raise _unsupported("sleep mode", "leave out --enable-sleep-mode")
    parallel = config.parallel_config
    pcp, dcp = parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size
    if pcp > 1 and dcp > 1 and (dcp != pcp or parallel.tensor_parallel_size > 1):
        raise _unsupported(
            "prefill and decode context parallelism together with tensor parallelism",
            "give both the same size, and a tensor-parallel size of 1",
        )
    loads = config.kv_transfer_config.is_kv_consumer or settings.bidirectional_kv_xfer
    if pcp > 1 and dcp == 1 and loads:
        raise _unsupported(
            "loading into prefill-context-parallel ranks",
            "use the role kv_producer, without bidirectional_kv_xfer",
        )


def place(config: Any, tp_rank: int, pcp_rank: int) -> dict[str, Any]:
    """A worker's place, as arguments of `Client.register`."""
    parallel = config.parallel_config
    tp_size, dcp = parallel.tensor_parallel_size, parallel.decode_context_parallel_size
    if dcp == 1:
        return {"tp_rank": tp_rank, "tp_size": tp_size}
    # Neighbouring ranks that would repeat a head divide its tokens instead.
    rank, size = (tp_rank, tp_size) if tp_size > 1 else (pcp_rank, dcp)
    context = {"cp_rank": rank % dcp, "cp_interleave": parallel.cp_kv_cache_interleave_size}
    return {"tp_rank": rank // dcp, "tp_size": size // dcp, "cp_size": dcp, **context}


def tables(config: Any, cache_config: Any) -> list[tuple[Table, dict[str, Any]]]:
    """Each cache group that is to move, with the spec of each of its layers."""
    groups = cache_config.kv_cache_groups
    moved = [index for index, group in enumerate(groups) if group.enable_kv_transfer]
    if _replays(cache_config):
        moved = list(cache_config.prefix_cacheable_group_ids)
    return [_table(config, index, groups[index]) for index in moved]


def _replays(cache_config: Any) -> bool:
    """Whether vLLM computes the model's windows again after a load, as after a prefix hit."""
    policies = (getattr(it, "kv_cache_spec", it) for it in cache_config.kv_cache_groups)
    return any(getattr(policy, "prefix_replay_tokens", 0) for policy in policies)


def _table(config: Any, index: int, group: Any) -> tuple[Table, dict[str, Any]]:
    if hasattr(group, "manager_config"):
        # Newer versions keep how blocks are used apart from what they hold.
        specs, block_size, sharded = group.kv_cache_specs, group.block_size, group.dcp_sharded
        kind, policy = group.manager_cls.__name__, group.manager_config.params
    else:
        shared = group.kv_cache_spec
        specs = getattr(shared, "kv_cache_specs", dict.fromkeys(group.layer_names, shared))
        policy = next(iter(specs.values()), shared)
        kind, block_size, sharded = type(policy).__name__, shared.block_size, policy.dcp_sharded
    kind = kind.removesuffix("Manager").removesuffix("Spec")

    if group.host_resident:
        raise _unsupported("a host-resident cache group (HiSparse)")
    if kind == "Mamba":
        return Table(index, block_size, state=True, scratch=policy.num_speculative_blocks), specs
    shards = config.parallel_config.decode_context_parallel_size if sharded else None
    if kind == "CircularBuffer":
        if (shards or 1) > 1:
            raise _unsupported("a circular buffer that context-parallel ranks divide")
        return Table(index, block_size, state=True), specs
    if kind in _FULL or kind in _WINDOWED:
        # vLLM's window counts the new token.
        window = max(policy.sliding_window - 1, 1) if kind in _WINDOWED else None
        return Table(index, block_size * (shards or 1), window, shards=shards), specs
    chunked = kind == "ChunkedLocalAttention"
    raise _unsupported(f"{kind} caches", "add --disable-hybrid-kv-cache-manager" if chunked else "")


def engine(config: Any, cache_config: Any, settings: Settings) -> Engine:
    last_tokens = max(config.num_prefill_lookahead_tokens - 1, 1)
    moved = [table for table, _ in tables(config, cache_config)]
    shortens = last_tokens > 1 or not all(table.keeps_all for table in moved)
    parallel, draft = config.parallel_config, config.speculative_config
    named = draft and [draft.method, settings.model_id or draft.model]
    media = config.model_config.multimodal_config
    uncached = media and not (
        media.mm_processor_cache_gb or config.cache_config.enable_prefix_caching
    )
    return Engine(
        model=_model(config, settings) | {"draft": named if settings.legacy_layout else None},
        tables=moved,
        workers=parallel.world_size,
        draft=named,
        pipelined=parallel.pipeline_parallel_size > 1,
        lockstep=parallel.data_parallel_size > 1,
        offers=config.kv_transfer_config.is_kv_producer,
        loads=config.kv_transfer_config.is_kv_consumer,
        last_tokens=last_tokens,
        align=math.lcm(*(it.block_size for it in moved)) if _replays(cache_config) else 1,
        hashes_media=not uncached,
        shorten=partial(_shorten, config, cache_config) if shortens else None,
    )


def batch(output: Any) -> Batch:
    """Reads vLLM's `SchedulerOutput`."""
    copied = (block for copy in output.kv_cache_block_copies or () for block in copy)
    prepared = [*(output.new_block_ids_to_zero or ()), *copied]
    return Batch(output.num_scheduled_tokens, prepared, output.preempted_req_ids or ())


def _model(config: Any, settings: Settings) -> dict[str, Any]:
    model = config.model_config
    hf_config = hashing.portable_config(model.hf_config)
    # A resolved revision is a str that reads "main", whatever commit that was at the start.
    revision = getattr(model.revision, "resolved", None)
    revision = revision or getattr(model.hf_config, "_commit_hash", None) or model.revision
    # For object storage, `model` is a temporary folder and `model_weights` the source.
    weights = [model.model_weights or model.model, revision]
    return {
        "weights": settings.model_id or weights,
        "config": hf_config,
        "types": [model.dtype, model.quantization, config.cache_config.cache_dtype],
        # LongRoPE chooses its factors by the server's length, not the prompt's.
        "length": model.max_model_len if "longrope" in str(hf_config) else None,
        "media": model.multimodal_config and model.multimodal_config.mm_processor_kwargs,
    }


def _shorten(config: Any, cache_config: Any, request: Any, tokens: int) -> None:
    for name in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
        if (whole := getattr(request, name)) is not None:
            setattr(request, name, whole[:tokens])
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    if hasattr(request, "truncate_block_hashes"):
        lookahead = config.num_hash_lookahead_tokens
        request.truncate_block_hashes(cache_config.hash_block_size, lookahead)


def caches(
    config: Any, cache_config: Any, tensors: Mapping[str, Any], legacy: bool = False
) -> Iterator[Cache]:
    # A layer that reads another's cache has no memory of its own.
    owners = {name for tensor in cache_config.kv_cache_tensors for name in tensor.layers}
    # An extensible cache reserves addresses for more blocks than get memory. vLLM cuts its views to
    # size, except in the layouts that scatter a block's heads.
    oversized = (
        getattr(config.cache_config, "enable_extensible_kv_cache", False)
        and not config.cache_config.get_resolved_kv_cache_layout().is_block_compact
    )
    for table, specs in tables(config, cache_config):
        for name, spec in specs.items():
            if name not in owners or name not in tensors:
                continue
            tensor = tensors[name]
            if tensor.device.type not in ("cpu", "cuda"):
                raise _unsupported(f"a cache on {tensor.device.type}")
            if oversized:
                tensor = first_blocks(tensor, table, cache_config.num_blocks, spec.tokens_per_state)
            backend = _layer(config, name).get_attn_backend().get_name()
            draft = not legacy and _is_draft(config, name)
            layer = forms.Layer(config, name, table, spec, tensor, backend, draft, legacy)
            yield from layer.caches()


def _is_draft(config: Any, name: str) -> bool:
    """A mistake here cannot go unnoticed, since the fingerprint names the target's layers."""
    if config.speculative_config is None:
        return False
    layers = config.model_config.get_total_num_hidden_layers()
    return bool(re.search("draft|eagle|mtp", name)) or (forms.layer_index(name) or 0) >= layers


def scales(config: Any, name: str) -> list[list[float]]:
    """A quantized cache's scales lie outside it."""
    if config.cache_config.cache_dtype in forms.UNQUANTIZED:
        return []
    found = (getattr(_layer(config, name), scale, None) for scale in ("_k_scale", "_v_scale"))
    return [scale.flatten().tolist() for scale in found if scale is not None]


def _layer(config: Any, name: str) -> Any:
    return config.compilation_config.static_forward_context[name]
