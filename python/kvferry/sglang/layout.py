"""Arranges the pieces of a rank's caches as one kvferry pool, and builds its block tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import kvferry

Label = tuple[bool, int, str]
Table = list[int | None]


class View(NamedTuple):
    """A plane of bytes, `[blocks, heads, tokens, dim]`."""

    address: int
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]


@dataclass(frozen=True)
class Piece:
    """One kind of cache of one layer of the model. To kvferry, each is a layer of its own."""

    layer: int
    name: str
    views: tuple[View, ...]
    kv_heads: int
    """Over all tensor-parallel ranks. With 1, every rank holds the same bytes."""
    kind: Literal["tokens", "window", "state", "opaque"] = "tokens"
    component: int | None = None
    """Which of SGLang's lists of state indices is its table, unless that is the list of pages."""
    window: int | None = None
    tokens_per_entry: int = 1
    draft: bool = False

    @property
    def label(self) -> Label:
        """In this order, pipeline stages follow each other and draft layers come last."""
        return self.draft, self.layer, self.name

    def bytes(self, skip: int, tokens: int) -> int:
        row = sum(view.shape[1] * view.shape[3] for view in self.views)
        if self.kind in ("state", "opaque"):
            return row * self.views[0].shape[2]
        return row * -(-min(tokens - skip, self.window or tokens) // self.tokens_per_entry)


class Layout:
    def __init__(self, pieces: Sequence[Piece], page_size: int) -> None:
        self._pieces = sorted(pieces, key=lambda piece: piece.label)
        self._page_size = page_size
        alike: dict[object, list[int]] = {}
        for index, it in enumerate(self._pieces):
            shapes = tuple(view.shape for view in it.views)
            key = (it.kind, it.component, it.kv_heads, it.tokens_per_entry, shapes)
            alike.setdefault(key, []).append(index)
        self._groups = [(self._pieces[layers[0]], layers) for layers in alike.values()]

    @property
    def labels(self) -> list[Label]:
        return [piece.label for piece in self._pieces]

    def register(
        self, client: kvferry.Client, device: int | None, tp: tuple[int, int], model: list[Label]
    ) -> kvferry.Pool:
        """`tp` is the rank and the size, and `model` has the labels of all stages in order."""
        first = model.index(self.labels[0])
        if model != sorted(set(model)):
            raise kvferry.InvalidLayoutError("the pipeline stages' layers overlap")
        layers = [
            [kvferry.plane(*view, "uint8", device) for view in piece.views]
            for piece in self._pieces
        ]
        groups = [
            kvferry.Group(
                indices,
                None if piece.kind == "opaque" else piece.kv_heads,
                piece.window,
                "SGLang state" if piece.kind == "opaque" else None,
                tokens_per_entry=piece.tokens_per_entry,
                state=piece.kind == "state",
            )
            for piece, indices in self._groups
        ]
        return client.register(layers, None, *tp, first, len(model), groups)

    def tables(
        self, pages: Any, states: Sequence[Any] | None = None, tokens: int = 0, skip: int = 0
    ) -> list[Table]:
        """The tables for `pages`, which follow `skip` tokens, and for SGLang's state indices."""
        holes: Table = [None] * (skip // self._page_size)
        own = holes + _ids(pages)
        tables = []
        for piece, _ in self._groups:
            if piece.component is None:
                tables.append(own)
                continue
            ids = [] if states is None else _ids(states[piece.component])
            if piece.kind == "window" and states is not None:
                # SGLang lists the window's pages only, which end with the sequence.
                holes = [None] * (-(-tokens // self._page_size) - len(ids))
                ids = holes + ids
            tables.append(ids)
        return tables

    def extent(self, skip: int, tokens: int) -> tuple[int, list[int]]:
        """The `skip_tokens` and `skip_groups` of a pull for which decode has `skip` tokens.

        A pull that skips every token takes no opaque pages, but decode always needs its state.
        """
        by_token = [
            at for at, (it, _) in enumerate(self._groups) if it.kind in ("tokens", "window")
        ]
        if skip == tokens and len(by_token) < len(self._groups):
            return tokens - 1, by_token
        return skip, []

    def bytes(self, skip: int, tokens: int) -> int:
        return sum(piece.bytes(skip, tokens) * len(layers) for piece, layers in self._groups)


def _ids(indices: Any) -> Table:
    """SGLang gives an array, or for a recurrent state a list of one array."""
    if isinstance(indices, list):
        return [block for part in indices for block in _ids(part)]
    return list(indices.reshape(-1).tolist()) if hasattr(indices, "reshape") else [indices]
