"""Describes vLLM's caches and block tables in kvferry's terms."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .._client import Group
from .messages import BlockIds

# vLLM fills the entries of a table that have left the window with this block.
NULL_BLOCK = 0


@dataclass(frozen=True)
class Table:
    """How one of vLLM's cache groups uses its block table."""

    index: int
    block_size: int
    window: int | None = None
    """How many earlier tokens a new one attends to, if not all."""
    state: bool = False
    """Whether it holds one recurrent state, in place of an entry for each token."""
    scratch: int = 0
    """Blocks after the state, which speculative decoding uses."""

    def unfilled(self, tokens: int, skip_tokens: int) -> int:
        """How many first entries a load may leave incomplete, as a window starts inside a block."""
        first = tokens - (self.window or tokens)
        return -(-first // self.block_size) if first > skip_tokens else 0


@dataclass(frozen=True)
class Cache:
    """One layer's cache."""

    name: str
    table: Table
    planes: tuple[Any, ...]
    kv_heads: int | None = None
    opaque: str | None = None
    """Names a layout that is not known token by token."""


def first_blocks(cache: Any, table: Table, num_blocks: int) -> Any:
    """The part of a cache that holds `num_blocks`, which an attention kernel may split in pages."""
    return cache[: num_blocks * (1 if table.state else table.block_size // cache.shape[2])]


def split_cpu_cache(cache: Any) -> tuple[Any, Any]:
    """K and V of the CPU backend, whose heads hold all of K as [dim, token] and then all of V."""
    blocks, heads, tokens, both = cache.shape
    keys = cache.reshape(blocks, heads, 2, both // 2, tokens)[:, :, 0].swapaxes(2, 3)
    return keys, cache.reshape(blocks, heads, 2, tokens, both // 2)[:, :, 1]


@dataclass(frozen=True)
class _Kind:
    """What the layers of one kvferry group share. One of vLLM's groups may have several."""

    table: Table
    pages: int
    """Pages in each of vLLM's blocks: some attention kernels split them."""
    kv_heads: int | None
    opaque: str | None
    forms: tuple[object, ...]

    def entries(self, blocks: Sequence[int], tokens: int, skip_tokens: int) -> list[int | None]:
        if self.table.state:
            return list(blocks[: max(len(blocks) - self.table.scratch, 1)][-1:])
        pages = [
            None if block == NULL_BLOCK else block * self.pages + page
            for block in blocks
            for page in range(self.pages)
        ]
        page_tokens = self.table.block_size // self.pages
        del pages[-(-tokens // page_tokens) :]
        if self.opaque is None:
            return pages
        # A pull overwrites every opaque page that it names, so a shared prefix must not be named.
        first = max(skip_tokens, tokens - (self.table.window or tokens)) // page_tokens
        # A hole among the rest would go unnoticed at either end, so it empties the table.
        whole = None not in pages[first:] and len(pages) * page_tokens >= tokens
        return [None] * first + pages[first:] if whole else []


class Layout:
    """A worker's caches, in an order that does not depend on how the model is divided."""

    def __init__(self, caches: Iterable[Cache], num_blocks: int) -> None:
        self.caches = sorted(caches, key=lambda cache: _model_order(cache.name))
        self._layers: dict[_Kind, list[int]] = {}
        for index, cache in enumerate(self.caches):
            forms = tuple((tuple(plane.shape), str(plane.dtype)) for plane in cache.planes)
            pages = cache.planes[0].shape[0] // num_blocks
            kind = _Kind(cache.table, pages, cache.kv_heads, cache.opaque, forms)
            self._layers.setdefault(kind, []).append(index)

    def groups(self) -> list[Group]:
        return [
            Group(layers, opaque=kind.opaque)
            if kind.opaque
            else Group(layers, kind.kv_heads, kind.table.window)
            for kind, layers in self._layers.items()
        ]

    def tables(self, blocks: BlockIds, tokens: int, skip_tokens: int = 0) -> list[list[int | None]]:
        """A table for each of `groups`."""
        return [
            kind.entries(blocks[kind.table.index], tokens, skip_tokens) for kind in self._layers
        ]


def _model_order(name: str) -> tuple[bool, list[str]]:
    """A draft model's layers come last, as it runs on the last pipeline stage."""
    return "draft" in name, [part.zfill(9) for part in re.split(r"(\d+)", name)]
