"""What the scheduler and its workers tell each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

BlockIds: TypeAlias = Sequence[Sequence[int]]
"""vLLM's block table for each of its cache groups."""


@dataclass(frozen=True)
class Rank:
    """A worker's introduction."""

    address: str
    scales: dict[str, list[list[float]]]
    """Each of its layers, in the pool's order, with its K and V scales if it is quantized."""


@dataclass(frozen=True)
class Send:
    key: bytes = field(repr=False)
    blocks: BlockIds
    tokens: int
    fingerprint: bytes


@dataclass(frozen=True)
class Load:
    tickets: tuple[str, ...] = field(repr=False)
    blocks: BlockIds
    tokens: int
    skip_tokens: int
    fingerprint: bytes


@dataclass
class Step:
    """The work of one engine step, by request id."""

    number: int = 0
    sends: dict[str, Send] = field(default_factory=dict)
    loads: dict[str, Load] = field(default_factory=dict)
    cancels: list[str] = field(default_factory=list)
    marks: dict[str, int] = field(default_factory=dict)
    """For each send and load, the step whose mark it waits for: this one or an earlier one."""
