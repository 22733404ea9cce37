"""Reads vLLM's configuration and caches, and refuses by name what the connector cannot move."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import vllm
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec

from ..errors import IncompatibleError
from .fingerprint import digest
from .layout import Cache, Table, first_blocks, split_cpu_cache
from .scheduler import Engine
from .settings import Settings
from .usage import Batch

_VERSIONS = (0, 32), (0, 35)
# Backends whose cache is [blocks, heads, tokens, content] as its shape says, with K then V or MLA's
# latent as the content, in the types below. Any other moves as opaque pages.
_PLAIN_BACKENDS = {
    *("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"),
    *("CPU_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"),
}
_UNQUANTIZED = {"auto", "float16", "bfloat16"}
_PLAIN_TYPES = _UNQUANTIZED | {"fp8", "fp8_e4m3", "fp8_e5m2"}


def _unsupported(what: str, remedy: str = "") -> IncompatibleError:
    return IncompatibleError(f"KvferryConnector does not support {what}{remedy and '; '}{remedy}")


def check(config: Any) -> None:
    if not _VERSIONS[0] <= vllm.__version_tuple__[:2] <= _VERSIONS[1]:
        raise _unsupported(f"vLLM {vllm.__version__}", "use 0.32 to 0.35")
    parallel = config.parallel_config
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        raise _unsupported("context parallelism")
    if config.model_config.enable_sleep_mode:
        raise _unsupported("sleep mode", "leave out --enable-sleep-mode")


def tables(cache_config: Any) -> list[tuple[Table, dict[str, Any]]]:
    """Each cache group that is to move, with the spec of each of its layers."""
    return [
        _table(index, group)
        for index, group in enumerate(cache_config.kv_cache_groups)
        if group.enable_kv_transfer
    ]


def _table(index: int, group: Any) -> tuple[Table, dict[str, Any]]:
    if hasattr(group, "manager_config"):
        # Newer versions keep how blocks are used apart from what they hold.
        specs, block_size = group.kv_cache_specs, group.block_size
        kind, policy = group.manager_cls.__name__, group.manager_config.params
    else:
        shared = group.kv_cache_spec
        specs = getattr(shared, "kv_cache_specs", dict.fromkeys(group.layer_names, shared))
        policy = next(iter(specs.values()), shared)
        kind, block_size = type(policy).__name__, shared.block_size
    kind = kind.removesuffix("Manager").removesuffix("Spec")

    if group.host_resident:
        raise _unsupported("a host-resident cache group (HiSparse)")
    if kind == "Mamba":
        return Table(index, block_size, state=True, scratch=policy.num_speculative_blocks), specs
    if any(getattr(spec, "tokens_per_state", 1) != 1 for spec in specs.values()):
        raise _unsupported("a cache that compresses several tokens into one entry")
    if kind in ("FullAttention", "MLAAttention"):
        return Table(index, block_size), specs
    if kind == "SlidingWindow" and not getattr(policy, "bounded_replay", False):
        # vLLM's window counts the new token.
        return Table(index, block_size, window=max(policy.sliding_window - 1, 1)), specs
    chunked = kind == "ChunkedLocalAttention"
    raise _unsupported(f"{kind} caches", "add --disable-hybrid-kv-cache-manager" if chunked else "")


def engine(config: Any, cache_config: Any, settings: Settings) -> Engine:
    last_tokens = max(config.num_prefill_lookahead_tokens - 1, 1)
    moved = [table for table, _ in tables(cache_config)]
    forgets = any(table.state or table.window for table in moved)
    return Engine(
        model=_model(config, settings),
        tables=moved,
        drafts=config.speculative_config is not None,
        pipelined=config.parallel_config.pipeline_parallel_size > 1,
        offers=config.kv_transfer_config.is_kv_producer,
        loads=config.kv_transfer_config.is_kv_consumer,
        last_tokens=last_tokens,
        shorten=partial(_shorten, config, cache_config) if forgets or last_tokens > 1 else None,
    )


def batch(output: Any) -> Batch:
    """Reads vLLM's `SchedulerOutput`."""
    copied = (block for copy in output.kv_cache_block_copies or () for block in copy)
    prepared = [*(output.new_block_ids_to_zero or ()), *copied]
    return Batch(output.num_scheduled_tokens, prepared, bool(output.preempted_req_ids))


def _model(config: Any, settings: Settings) -> dict[str, Any]:
    model, draft = config.model_config, config.speculative_config
    hf_config = json.loads(model.hf_config.to_json_string(use_diff=False), object_hook=_portable)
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
        "draft": draft and [draft.method, settings.model_id or draft.model],
    }


def _portable(config: dict[str, Any]) -> dict[str, Any]:
    local = ("_name_or_path", "transformers_version")
    return {name: value for name, value in config.items() if name not in local}


def _shorten(config: Any, cache_config: Any, request: Any, tokens: int) -> bool:
    media = (item.mm_position for item in request.mm_features)
    if (
        request.resumable
        or request.sampling_params.prompt_logprobs is not None
        or any(place.offset + place.length > tokens for place in media)
    ):
        return False
    for name in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
        if (whole := getattr(request, name)) is not None:
            setattr(request, name, whole[:tokens])
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    if hasattr(request, "truncate_block_hashes"):
        lookahead = config.num_hash_lookahead_tokens
        request.truncate_block_hashes(cache_config.hash_block_size, lookahead)
    return True


def caches(config: Any, cache_config: Any, tensors: Mapping[str, Any]) -> Iterator[Cache]:
    # A layer that reads another's cache has no memory of its own.
    owners = {name for tensor in cache_config.kv_cache_tensors for name in tensor.layers}
    # An extensible cache reserves addresses for more blocks than get memory. vLLM cuts its views to
    # size, except in the layouts that scatter a block's heads.
    oversized = (
        getattr(config.cache_config, "enable_extensible_kv_cache", False)
        and not config.cache_config.get_resolved_kv_cache_layout().is_block_compact
    )
    for table, specs in tables(cache_config):
        for name, spec in specs.items():
            if name in owners and name in tensors:
                tensor = tensors[name]
                if oversized:
                    tensor = first_blocks(tensor, table, cache_config.num_blocks)
                yield _cache(config, name, table, spec, tensor)


def _cache(config: Any, name: str, table: Table, spec: Any, tensor: Any) -> Cache:
    if tensor.device.type not in ("cpu", "cuda"):
        raise _unsupported(f"a cache on {tensor.device.type}")
    backend = _layer(config, name).get_attn_backend().get_name()
    cache_type = config.cache_config.cache_dtype
    if isinstance(spec, MambaSpec):
        form = digest([spec.shapes, spec.dtypes, get_conv_state_layout()]).hex()[:16]
        return Cache(name, table, (tensor,), opaque=f"{backend} on {tensor.device.type}, {form}")

    kv_heads = _kv_heads(config, spec)
    packed = spec.num_head_slots is not None or spec.state_content_bytes is not None
    if backend in _PLAIN_BACKENDS and cache_type in _PLAIN_TYPES and not packed:
        return Cache(name, table, (tensor,), kv_heads)
    if backend == "CPU_ATTN":
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        isa = _get_attn_isa(config.model_config.dtype, tensor.shape[2], spec.head_size, cache_type)
        if isa == "vec" and cache_type in _UNQUANTIZED and tensor.is_contiguous():
            return Cache(name, table, split_cpu_cache(tensor), kv_heads)
        backend = f"{backend} {isa}"
    tag = f"vLLM {vllm.__version__} {backend} on {tensor.device.type}, {cache_type}"
    return Cache(name, table, (tensor,), opaque=tag)


def _kv_heads(config: Any, spec: Any) -> int:
    """The whole model's KV heads in a layer, of which this rank has `spec.num_kv_heads`."""
    tp_size: int = config.parallel_config.tensor_parallel_size
    if isinstance(spec, MLAAttentionSpec):
        return 1
    if spec.num_kv_heads > 1:
        return int(spec.num_kv_heads * tp_size)
    # One head may be a replica, and the spec does not say. Guessing too many heads only takes
    # replicas for distinct, whereas too few would mix them up, so take the most of any layer.
    draft = config.speculative_config and config.speculative_config.draft_model_config
    counts = []
    for model in filter(None, (config.model_config, draft)):
        counts.append(model.get_total_num_kv_heads())
        for name, value in model.hf_text_config.to_dict().items():
            if "key_value_heads" in name or "kv_heads" in name:
                counts += value if isinstance(value, list) else [value]
    return min(tp_size, max(count for count in counts if isinstance(count, int)))


def scales(config: Any, name: str) -> list[list[float]]:
    """A quantized cache's scales lie outside it."""
    if config.cache_config.cache_dtype in _UNQUANTIZED:
        return []
    found = (getattr(_layer(config, name), scale, None) for scale in ("_k_scale", "_v_scale"))
    return [scale.flatten().tolist() for scale in found if scale is not None]


def _layer(config: Any, name: str) -> Any:
    return config.compilation_config.static_forward_context[name]
