"""Sizes a deployment from a model's Hugging Face config.json."""

import json
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import _arguments as check
from . import _native
from .errors import InvalidArgumentError


@dataclass(frozen=True)
class KvAtCtx:
    """The KV cache of one sequence."""

    ctx: int
    """The sequence's length in tokens."""
    bytes: int
    """One copy of the cache, over all layers and heads."""
    kv_shards: int
    """How many different pieces the tensor-parallel ranks hold."""
    replication: int
    """How many chips hold each piece."""
    per_chip_bytes: int
    """What the fullest chip holds."""


@dataclass(frozen=True)
class MemoryRequirements:
    """The memory of the fullest rank, in bytes."""

    gpu_memory: int
    """`kv_cache_memory`, the rank's weights, and 1,280 MiB for kvferry."""
    cpu_memory: int
    """An estimate: host rings, and the embedding table on its way to the GPU."""
    kv_cache_memory: int
    """`KvAtCtx.per_chip_bytes` times the batch."""
    peak_memory: int
    """An estimate: `gpu_memory`, one layer's activations and the logits."""


@dataclass(frozen=True)
class Plan:
    """A deployment's needs, with the fields of `kvferry plan --json`."""

    model_type: str
    options: dict[str, Any]
    kv: KvAtCtx
    memory: MemoryRequirements
    weight_bytes: int
    weights_estimated: bool
    sequences_that_fit: int
    transfer_seconds: float
    notes: list[str]
    gpu_reserve_bytes: int = 0
    """What to leave free for kvferry on each GPU. `memory.gpu_memory` already covers it."""


def plan(
    config: str | os.PathLike[str] | Mapping[str, Any],
    ctx: int | str,
    *,
    batch: int = 1,
    tp: int = 1,
    pp: int = 1,
    kv_dtype: str = "bf16",
    gpu_capacity: int = 80_000_000_000,
    link_gbps: float = 400.0,
) -> Plan:
    """Plans for sequences of `ctx` tokens.

    Args:
        config: A config.json, the folder that holds one, or its parsed contents. Only a path
            lets the planner find a quantization in a side file, such as hf_quant_config.json.
        ctx: A length such as 4096 or "32k".
        batch: Sequences held at once.
        tp: The tensor-parallel size.
        pp: The pipeline-parallel size.
        kv_dtype: "f32", "bf16", "f16" or "fp8".
        gpu_capacity: The bytes of one GPU.
        link_gbps: The speed of each rank's link.
    """
    if not isinstance(link_gbps, numbers.Real):
        raise InvalidArgumentError(f"link_gbps is {check.shown(link_gbps)}; give a number")
    found = json.loads(
        _native.plan(
            config if isinstance(config, str | os.PathLike) else (_as_json(config),),
            check.text(
                "ctx", ctx if isinstance(ctx, str) else str(check.integer("ctx", ctx, check.U64))
            ),
            check.integer("batch", batch, check.U64),
            check.integer("tp", tp),
            check.integer("pp", pp),
            check.text("kv_dtype", kv_dtype),
            check.integer("gpu_capacity", gpu_capacity, check.U64),
            link_gbps,
        )
    )
    parts = {"kv": KvAtCtx(**found["kv"]), "memory": MemoryRequirements(**found["memory"])}
    return Plan(**found | parts)


def _as_json(config: Mapping[str, Any]) -> str:
    try:
        return json.dumps(dict(config))
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"config must be a path or parsed JSON: {error}") from error
