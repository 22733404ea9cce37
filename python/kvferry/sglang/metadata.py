"""Packs a request's first token, and what goes with it, into an attachment."""

import ctypes
import json
from collections.abc import Mapping
from typing import NamedTuple

from ..errors import InvalidLayoutError, PoolMismatchError, ProtocolError

# kvferry's limit for an attachment.
_MOST_BYTES = 1 << 20
# Its size depends on speculative decoding, which only one server may use. Only drafts read it.
_OPTIONAL = "output_hidden_states"


class Column(NamedTuple):
    """One of SGLang's metadata buffers: host memory with a row for each request."""

    address: int
    rows: int
    row_bytes: int


class Metadata:
    def __init__(self, columns: Mapping[str, Column]) -> None:
        self._columns = dict(columns)
        sizes = {name: column.row_bytes for name, column in columns.items()}
        self._header = json.dumps(sizes, separators=(",", ":")).encode() + b"\n"
        if (size := len(self._header) + sum(sizes.values())) > _MOST_BYTES:
            raise InvalidLayoutError(
                f"a request's metadata takes {size} bytes, and kvferry carries {_MOST_BYTES}; "
                "lower SGLang's limits for sampling masks or customized info"
            )

    def pack(self, row: int) -> bytes:
        cells = (ctypes.string_at(_cell(it, row), it.row_bytes) for it in self._columns.values())
        return b"".join([self._header, *cells])

    def unpack(self, attachment: bytes, row: int) -> None:
        """Fills the row, or raises and leaves it as it was."""
        cells = _split(attachment)
        for name, column in self._columns.items():
            if len(cells.get(name, b"")) == column.row_bytes:
                continue
            if name != _OPTIONAL:
                raise PoolMismatchError(
                    f"SGLang's metadata buffer {name} has {len(cells.get(name, b''))} bytes on "
                    f"prefill and {column.row_bytes} on decode; give both the same settings"
                )
            cells[name] = bytes(column.row_bytes)
        for name, column in self._columns.items():
            ctypes.memmove(_cell(column, row), cells[name], column.row_bytes)


def _cell(column: Column, row: int) -> int:
    if not 0 <= row < column.rows:
        raise InvalidLayoutError(f"SGLang named metadata row {row} of {column.rows}")
    return column.address + row * column.row_bytes


def _split(attachment: bytes) -> dict[str, bytes]:
    header, _, body = attachment.partition(b"\n")
    cells, at = {}, 0
    try:
        for name, size in json.loads(header).items():
            cells[name] = body[at : at + size]
            at += size
    except (AttributeError, TypeError, ValueError):
        at = -1
    if at != len(body):
        raise ProtocolError("the offer's attachment is not SGLang's metadata")
    return cells
