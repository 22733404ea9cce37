"""Checks arguments, and puts them in the forms that the native module takes."""

import numbers
import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from datetime import timedelta
from itertools import islice
from typing import Any, Protocol, TypeAlias

from .errors import InvalidArgumentError, InvalidBlocksError, InvalidTicketError


class IntegerArray(Protocol):
    """A NumPy array or a tensor of block ids."""

    def tolist(self) -> Any: ...


Table: TypeAlias = Sequence[int | None] | IntegerArray
Blocks: TypeAlias = Table | Sequence[Table]
Tickets: TypeAlias = str | Iterable[str]
Bytes: TypeAlias = bytes | bytearray | memoryview | str

U32 = 2**32 - 1
U64 = 2**64 - 1
LONGEST_WAIT = timedelta(days=7).total_seconds()
# The library's own limits. Checking them here refuses an endless argument before it is copied.
MAX_LAYERS = 1024
MAX_TICKETS = 4096
MAX_TABLE_ENTRIES = 1 << 24


def shown(value: object) -> str:
    """A short form of a value, for a message."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    return reprlib.repr(value)


def integer(name: str, value: Any, high: int = U32, low: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or not low <= number <= high:
        raise InvalidArgumentError(
            f"{name} is {shown(value)}; give a whole number from {low} to {high}"
        )
    return number


def optional(name: str, value: Any, high: int = U32) -> int | None:
    return None if value is None else integer(name, value, high)


def duration(name: str, value: Any) -> timedelta:
    if not isinstance(value, numbers.Real) or value < 0 or not value <= LONGEST_WAIT:
        raise InvalidArgumentError(
            f"{name} is {shown(value)}; give seconds, from 0 to {LONGEST_WAIT:.0f}"
        )
    return timedelta(seconds=float(value))


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidArgumentError(f"{name} has type {type(value).__name__}; give a str")
    return value.encode(errors="backslashreplace").decode()


def label(name: str, value: object) -> str | None:
    return None if value is None else text(name, value)


def indices(name: str, value: object) -> list[int]:
    if not isinstance(value, Iterable):
        raise InvalidArgumentError(f"{name} is {shown(value)}; give a list of indices")
    return [integer(f"one of {name}", index) for index in islice(value, MAX_LAYERS + 1)]


def fingerprints(value: object) -> list[bytes]:
    several = value if isinstance(value, list | tuple) and value else [value]
    return [binary("fingerprint", one) for one in several[: MAX_TICKETS + 1]]


def binary(name: str, value: object) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if not isinstance(value, bytes | bytearray | memoryview):
        raise InvalidArgumentError(f"{name} has type {type(value).__name__}; give bytes or a str")
    return bytes(value)


def tickets(value: object) -> list[str]:
    """Messages never quote a ticket, which holds a secret."""
    several = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    found = list(islice(several, MAX_TICKETS + 1))
    if not all(isinstance(ticket, str) for ticket in found):
        raise InvalidTicketError("tickets must be a str, or several")
    return [text("a ticket", ticket) for ticket in found]


def tables(blocks: Any) -> list[Sequence[Any]]:
    """One table for each group, from either that or a bare table."""
    outer = table(blocks)
    first = outer[0] if outer else None
    nested = isinstance(first, Sequence) or getattr(first, "ndim", 0) > 0
    return [table(inner) for inner in outer] if nested else [outer]


def table(entries: Any) -> Sequence[Any]:
    if hasattr(entries, "tolist"):
        entries = entries.tolist()
    if not isinstance(entries, Iterable) or isinstance(entries, str | bytes | Set | Mapping):
        raise InvalidBlocksError(
            f"a block table has type {type(entries).__name__}; give block ids in token order"
        )
    found = list(islice(entries, MAX_TABLE_ENTRIES + 1))
    if len(found) > MAX_TABLE_ENTRIES:
        raise InvalidBlocksError(f"a block table is past the limit of {MAX_TABLE_ENTRIES} entries")
    return found
