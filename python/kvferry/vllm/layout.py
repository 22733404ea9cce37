"""Describes vLLM's caches and block tables in kvferry's terms."""

import math
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from .._client import Group

BlockIds: TypeAlias = Sequence[Sequence[int]]
"""vLLM's block table for each of its cache groups."""

# vLLM fills the entries of a table that have left the window with this block.
NULL_BLOCK = 0


@dataclass(frozen=True)
class Table:
    """How one of vLLM's cache groups uses its block table."""

    index: int
    block_size: int
    """The tokens of the sequence that one entry stands for, on all context-parallel ranks."""
    window: int | None = None
    """How many earlier tokens a new one attends to, if not all."""
    state: bool = False
    """Whether one block holds a recurrent state or a ring, in place of an entry for each token."""
    scratch: int = 0
    """Blocks after the state, which speculative decoding uses."""
    shards: int | None = 1
    """How many context-parallel ranks divide the tokens. None if they never do in this group."""

    @property
    def keeps_all(self) -> bool:
        return not (self.state or self.window)

    def moved(self, blocks: Sequence[int]) -> Sequence[int]:
        """The part of a request's table that can move."""
        return blocks[: max(len(blocks) - self.scratch, 1)][-1:] if self.state else blocks

    def unfilled(self, tokens: int, skip_tokens: int) -> int:
        """How many first entries a load may leave incomplete, as a window starts inside a block."""
        first = tokens - (self.window or tokens)
        return -(-first // self.block_size) if first > skip_tokens else 0


@dataclass(frozen=True)
class Cache:
    """One layer's cache, or one part of it if its parts are divided among ranks differently."""

    name: str
    table: Table
    planes: tuple[Any, ...]
    kv_heads: int | None = None
    opaque: str | None = None
    """Names a layout that is not known at all, and so moves only between equal ranks."""
    form: str | None = None
    """Names a layout of which only the division among ranks is known."""
    tokens_per_entry: int = 1
    replicated: bool = False
    draft: bool = False


def first_blocks(cache: Any, table: Table, num_blocks: int, tokens_per_row: int = 1) -> Any:
    """The part of a cache that holds `num_blocks`, which an attention kernel may split in pages."""
    page_tokens = cache.shape[2] * tokens_per_row * (table.shards or 1)
    return cache[: num_blocks * (1 if table.state else int(table.block_size // page_tokens))]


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
    tokens_per_entry: int
    replicated: bool
    shapes: tuple[object, ...]

    @property
    def streams(self) -> bool:
        """Whether its tokens may move before the sequence is complete."""
        return self.table.keeps_all and not self.opaque

    def group(self, layers: list[int]) -> Group:
        if self.opaque:
            return Group(layers, opaque=self.opaque)
        undivided: Literal["nothing", "heads"] = "nothing" if self.replicated else "heads"
        return Group(
            layers,
            self.kv_heads,
            self.table.window,
            tokens_per_entry=self.tokens_per_entry,
            state=self.table.state,
            replicated=self.replicated,
            cp_divides="tokens" if self.table.shards and not self.table.state else undivided,
        )

    def entries(self, blocks: Sequence[int], tokens: int, skip_tokens: int) -> list[int | None]:
        if self.table.state:
            return list(self.table.moved(blocks))
        pages = [
            None if block == NULL_BLOCK else block * self.pages + page
            for block in blocks
            for page in range(self.pages)
        ]
        # Context-parallel ranks fill a block's pages at different times, so whole blocks count.
        unit = self.pages if (self.table.shards or 1) > 1 else 1
        unit_tokens = self.table.block_size * unit // self.pages
        count = -(-tokens // unit_tokens) * unit
        del pages[count:]
        if self.opaque is None:
            return pages
        # A pull overwrites every opaque page that it names, so a shared prefix must not be named.
        first = max(skip_tokens, tokens - (self.table.window or tokens)) // unit_tokens * unit
        # A hole among the rest would go unnoticed at either end, so it empties the table.
        whole = None not in pages[first:] and len(pages) == count
        return [None] * first + pages[first:] if whole else []


class Layout:
    """A worker's caches, in an order that does not depend on how the model is divided."""

    def __init__(self, caches: Iterable[Cache], num_blocks: int) -> None:
        self.caches = sorted(caches, key=_model_order)
        self._layers: dict[_Kind, list[int]] = {}
        self._streams: list[bool] = []
        for index, cache in enumerate(self.caches):
            shapes = tuple((tuple(plane.shape), str(plane.dtype)) for plane in cache.planes)
            pages = cache.planes[0].shape[0] // num_blocks
            what = cache.kv_heads, cache.opaque, cache.tokens_per_entry, cache.replicated
            kind = _Kind(cache.table, pages, *what, shapes)
            self._layers.setdefault(kind, []).append(index)
            self._streams.append(kind.streams)
        self.target_layers = sum(not cache.draft for cache in self.caches)
        self.streams_wholly = all(self._streams)

    @property
    def grain(self) -> int:
        """As `Rank.grain`."""
        return math.lcm(*(0 if it.opaque else it.tokens_per_entry for it in self.caches))

    def groups(self) -> list[Group]:
        return [kind.group(layers) for kind, layers in self._layers.items()]

    def tables(
        self, blocks: BlockIds, tokens: int, skip_tokens: int = 0, streamed: bool = False
    ) -> list[list[int | None]]:
        """A table for each of `groups`. While they are `streamed`, some are not settled yet."""
        return [
            kind.entries(blocks[kind.table.index], tokens, skip_tokens)
            if kind.streams or not streamed
            else []
            for kind in self._layers
        ]

    def state_groups(self) -> list[int]:
        return [index for index, kind in enumerate(self._layers) if kind.table.state]

    def no_tables(self) -> list[list[int | None]]:
        return [[] for _ in self._layers]

    def ready_layers(self, written: Container[str], at_least: int) -> int:
        """How many first layers may stream, once a forward pass has `written` these."""
        count = at_least
        while count < self.target_layers and (
            not self._streams[count] or self.caches[count].name in written
        ):
            count += 1
        return count


def _model_order(cache: Cache) -> tuple[bool, list[str]]:
    """A draft model's layers come last, as it runs on the last pipeline stage."""
    parts = [part.zfill(9) for part in re.split(r"(\d+)", cache.name)]
    return cache.draft or "draft" in cache.name, parts
