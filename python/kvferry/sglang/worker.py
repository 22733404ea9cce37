"""What the backend knows of the SGLang rank that it runs in, and of a request."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._serving import hashing
from ..errors import Error, InvalidArgumentError
from .layout import Piece
from .metadata import Metadata

_REQUEST_ID_BYTES = 256


def _lease() -> float:
    text = os.environ.get("KVFERRY_SGLANG_LEASE", "30")
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 1 <= seconds <= 3600:
        raise InvalidArgumentError(f"KVFERRY_SGLANG_LEASE is {text!r}; give 1 to 3600 seconds")
    return seconds


@dataclass(frozen=True)
class Worker:
    """One scheduler process. The defaults describe a server that has no other."""

    pieces: Sequence[Piece]
    page_size: int
    metadata: Metadata
    model: Mapping[str, object]
    """All that decides the cache apart from the prompt, under names that errors show."""
    directory: tuple[str, int]
    """The host and port at which a prefill rank reaches its server's bootstrap port."""
    http_port: int = 0
    socket: str | None = None
    device: int | None = None
    tp_rank: int = 0
    """Among the ranks that share attention. With data-parallel attention, they are not all."""
    tp_size: int = 1
    pp_rank: int = 0
    dp_rank: int = 0
    dp_size: int = 1
    follows_room: bool = True
    """Whether a request normally goes to the data-parallel rank `room % dp_size`."""
    bootstrap_timeout: float = 300.0
    waiting_timeout: float = 300.0
    lease: float = field(default_factory=_lease)
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    """Every rank that was launched with this one gives a value, and gets them all in order."""
    event: Callable[[object], object] = lambda _: None
    """The GPU event after which this sender or receiver may touch its pages."""
    failure: Callable[[Any, str, Error | None], Exception] = lambda _, why, __: RuntimeError(why)
    """Makes SGLang's exception from a room, a reason, and this rank's own error if it has one."""

    @property
    def leads(self) -> bool:
        return self.tp_rank == self.pp_rank == 0


@dataclass(frozen=True)
class Prompt:
    request_id: str
    tokens: int
    facts: object
    """All of the request that decides its cache."""

    def fingerprint(self, model: bytes) -> bytes:
        return hashing.of_prompt(model, self.facts)

    def label(self) -> str | None:
        """As much of the request's id as agents take. A client may have chosen any text."""
        start = self.request_id.encode(errors="backslashreplace")[:_REQUEST_ID_BYTES]
        return start.decode(errors="ignore") or None
