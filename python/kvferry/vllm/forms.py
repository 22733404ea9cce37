"""Says how the bytes of each layer's cache are laid out, as far as that has been verified.

There are three levels of knowledge, and each allows less to differ between two servers:

- Token by token, or head by head for a recurrent state: tensor-parallel sizes and block sizes.
- That every rank holds the same pages: tensor-parallel sizes.
- None: nothing. Each rank's pages go to the same rank of an equal server.
"""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import vllm
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec

from .._serving.hashing import digest
from . import versions
from .layout import Cache, Table, split_cpu_cache

# Backends whose cache is [blocks, heads, tokens, content] as its shape says, with K then V or MLA's
# latent as the content, in the types below.
_LEGACY_PLAIN = {
    *("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"),
    *("CPU_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"),
}
_PLAIN = _LEGACY_PLAIN | {
    *("FLASH_ATTN_DIFFKV", "TRITON_ATTN_DIFFKV", "FLASHINFER_TS", "TOKENSPEED_MLA"),
    *("FLASHMLA_SPARSE", "FLASHINFER_MLA_SPARSE", "FLASH_ATTN_MLA_SPARSE"),
}
# The most that the library takes for one head of an entry. A larger page counts as several heads.
_HEAD_BYTES = 64 << 10
UNQUANTIZED = {"auto", "float16", "bfloat16"}
_PLAIN_TYPES = UNQUANTIZED | {"fp8", "fp8_e4m3", "fp8_e5m2"}


@dataclass(frozen=True)
class Layer:
    """One of vLLM's layers that has a cache."""

    config: Any
    name: str
    table: Table
    spec: Any
    tensor: Any
    backend: str
    draft: bool = False
    legacy: bool = False

    def caches(self) -> list[Cache]:
        if isinstance(self.spec, MambaSpec):
            return self._recurrent()
        return [self._by_token() or self._replicated() or self._cache(opaque=self._tag())]

    def _cache(self, *planes: Any, **what: Any) -> Cache:
        return Cache(self.name, self.table, planes or (self.tensor,), draft=self.draft, **what)

    @property
    def _tp_size(self) -> int:
        return int(self.config.parallel_config.tensor_parallel_size)

    @property
    def _type(self) -> str:
        return str(self.config.cache_config.cache_dtype)

    def _tag(self) -> str:
        backend = self.backend
        if backend == "CPU_ATTN":
            backend = f"{backend} {self._cpu_kernel()}"
        return f"vLLM {vllm.__version__} {backend} on {self.tensor.device.type}, {self._type}"

    # Attention.

    def _by_token(self) -> Cache | None:
        spec, tensor = self.spec, self.tensor
        packed = spec.num_head_slots is not None or spec.state_content_bytes is not None
        if packed or spec.tokens_per_state != 1 or self.table.state or not versions.is_known():
            return None
        if (
            self.backend in (_LEGACY_PLAIN if self.legacy else _PLAIN)
            and self._type in _PLAIN_TYPES
        ):
            return self._cache(kv_heads=self._kv_heads())
        cpu = self.backend == "CPU_ATTN" and self._cpu_kernel() == "vec"
        if cpu and self._type in UNQUANTIZED and tensor.is_contiguous():
            return self._cache(*split_cpu_cache(tensor), kv_heads=self._kv_heads())
        return None

    def _replicated(self) -> Cache | None:
        """vLLM says which caches all ranks hold whole. Each page then moves as one entry."""
        blocks, heads, rows, _ = self.tensor.shape
        if self.legacy or self.spec.max_tp_shards != 1 or heads != 1:
            return None
        if type(self.spec).__module__ != MambaSpec.__module__ or not self.tensor[0].is_contiguous():
            return None
        form = f"{self._tag()}, pages of {rows}"
        if self.table.state:
            return self._cache(replicated=True, form=form)
        tokens = rows * self.spec.tokens_per_state
        turn = self.config.parallel_config.cp_kv_cache_interleave_size
        if tokens != int(tokens) or ((self.table.shards or 1) > 1 and turn % tokens):
            return None
        size, most = self.tensor[0].numel(), _HEAD_BYTES // self.tensor.element_size()
        pieces = next(count for count in itertools.count(-(-size // most)) if size % count == 0)
        pages = self.tensor.view(blocks, pieces, 1, -1)
        return self._cache(pages, replicated=True, form=form, tokens_per_entry=int(tokens))

    def _cpu_kernel(self) -> str:
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        dtype, rows = self.config.model_config.dtype, self.tensor.shape[2]
        return str(_get_attn_isa(dtype, rows, self.spec.head_size, self._type))

    def _kv_heads(self) -> int:
        """The whole model's KV heads in the layer, of which this rank has `spec.num_kv_heads`."""
        if isinstance(self.spec, MLAAttentionSpec) or self.spec.max_tp_shards == 1:
            return int(self.spec.num_kv_heads)
        if self.spec.num_kv_heads > 1:
            return int(self.spec.num_kv_heads * self._tp_size)
        # One head may be a replica, and the spec does not say. Guessing too many heads only takes
        # replicas for distinct, whereas too few would mix them up.
        stated = None if self.legacy or self.draft else self._stated_heads()
        return min(self._tp_size, stated or max(self._all_head_counts()))

    def _stated_heads(self) -> int | None:
        """For the models whose layers differ, and which say how."""
        model, index = self.config.model_config, layer_index(self.name)
        text, layers = model.hf_text_config, model.model_arch_config
        if index is None:
            return None
        if getattr(text, "swa_num_key_value_heads", None) and text.model_type.startswith("mimo_v2"):
            windowed = text.hybrid_layer_pattern[index] == 1
            return int(text.swa_num_key_value_heads if windowed else text.num_key_value_heads)
        if index < len(layers.per_layer_overrides or ()):
            return int(layers[index].total_num_kv_heads)
        return None

    def _all_head_counts(self) -> Iterator[int]:
        spec = self.config.speculative_config
        # The other server may have no draft model, so that one must not count for the target.
        draft = spec.draft_model_config if spec and (self.draft or self.legacy) else None
        for model in filter(None, (self.config.model_config, draft)):
            yield model.get_total_num_kv_heads()
            for name, value in model.hf_text_config.to_dict().items():
                if "key_value_heads" in name or "kv_heads" in name:
                    counts = value if isinstance(value, list) else [value]
                    yield from (count for count in counts if isinstance(count, int))

    # Recurrent state.

    def _recurrent(self) -> list[Cache]:
        spec, order, device = self.spec, get_conv_state_layout(), self.tensor.device.type
        parts = None if self.legacy or not versions.is_known() else self._conv_parts(order)
        if not parts:
            shapes = digest([spec.shapes, spec.dtypes, order]).hex()[:16]
            return [self._cache(opaque=f"{self.backend} on {device}, {shapes}")]
        conv, temporal = self._states()
        conv = conv.transpose(1, 2) if order == "DS" else conv
        # Speculation lengthens the convolution's state, by rows that a prompt leaves unused.
        conv = conv[:, : conv.shape[1] - self.config.num_speculative_tokens]
        pieces = conv.split([heads * dim for heads, dim, _ in parts], dim=2)
        planes = [
            (piece.unflatten(2, (heads, dim)).transpose(1, 2), total)
            for piece, (heads, dim, total) in zip(pieces, parts, strict=True)
        ]
        planes.append((temporal, temporal.shape[1] * self._tp_size))
        form = f"{self.backend} on {device}, {order}"
        return [self._cache(plane, kv_heads=total, form=form) for plane, total in planes]

    def _states(self) -> Iterator[Any]:
        """They lie one after the other in each page."""
        pages, start = self.tensor[:, 0, 0], 0
        for shape, dtype in zip(self.spec.shapes, self.spec.dtypes, strict=True):
            end = start + math.prod(shape) * dtype.itemsize
            yield pages[:, start:end].view(dtype).unflatten(1, shape)
            start = end

    def _conv_parts(self, order: str) -> list[tuple[int, int, int]] | None:
        """The convolution's channels, as this rank's heads, their size, and the model's heads."""
        spec, kind = self.spec, self.spec.mamba_type.name
        if spec.tp_replicated or [len(shape) for shape in spec.shapes] != [2, 3]:
            return None
        channels = spec.shapes[0][0 if order == "DS" else 1]
        heads, value_size, key_size = spec.shapes[1]
        key_heads, rest = divmod(channels - heads * value_size, 2 * key_size)
        if kind not in ("GDN_ATTN", "MAMBA2") or rest or key_heads < 1:
            return None
        values = heads, value_size, heads * self._tp_size
        if kind == "GDN_ATTN":
            keys = key_heads, key_size, key_heads * self._tp_size
            return [keys, keys, values]
        # Every rank repeats a Mamba model's only group.
        text = self.config.model_config.hf_text_config
        only = getattr(text, "mamba_n_groups", None) or getattr(text, "n_groups", None)
        groups = key_heads, key_size, 1 if only == key_heads == 1 else key_heads * self._tp_size
        return [values, groups, groups]


def layer_index(name: str) -> int | None:
    found = re.search(r"\.(\d+)(\.|$)", name)
    return int(found[1]) if found else None
