"""What the scheduler and its workers tell each other."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._keys import Key
from .layout import BlockIds, Layout

# The library's limit is 256.
_LABEL_BYTES = 200


@dataclass(frozen=True)
class Rank:
    """A worker's introduction."""

    address: str
    scales: dict[str, list[list[float]]]
    """Each of its layers, in the pool's order, with its K and V scales if it is quantized."""
    forms: dict[str, str] = field(default_factory=dict)
    """Names the layout of each layer whose bytes mean more than their shape says."""
    drafts: tuple[str, ...] = ()
    """Its layers that belong to a draft model."""
    total_layers: int = 0
    """The pools' layers in all pipeline stages. One of vLLM's layers may be several of these."""
    draft_layers: int = 0
    """How many of them, at the end, are a draft model's."""
    grain: int = 1
    """A pull may stop early at a multiple of this many tokens, or nowhere if it is 0."""

    @classmethod
    def of(
        cls, layout: Layout, address: str, total_layers: int, scales: dict[str, list[list[float]]]
    ) -> "Rank":
        forms = {cache.name: cache.form for cache in layout.caches if cache.form}
        drafts = [cache.name for cache in layout.caches if cache.draft]
        names = tuple(dict.fromkeys(drafts))
        return cls(address, scales, forms, names, total_layers, len(drafts), layout.grain)


class Label(NamedTuple):
    """What the agents call a request in their logs and spans."""

    request_id: str
    traceparent: str | None = None

    @classmethod
    def of(cls, request: Any) -> "Label":
        # vLLM makes an id unique at its end.
        name = request.request_id.encode(errors="replace")[-_LABEL_BYTES:].decode(errors="ignore")
        trace = (request.trace_headers or {}).get("traceparent")
        fits = isinstance(trace, str) and trace.isascii() and len(trace) <= _LABEL_BYTES
        return cls(name, trace if fits else None)


@dataclass(frozen=True)
class Send:
    key: bytes | Key = field(repr=False)
    tokens: int
    fingerprint: bytes
    label: Label
    lease: float
    blocks: BlockIds | None = None
    """None if they are yet to be computed, and will come in `Chunk`s."""
    mark: int = 0
    """The step whose mark the offer waits for."""
    readers: int | None = 1
    optional: bool = False
    """Whether no request is known to need it, so that it must not hold up an agent's drain."""


@dataclass(frozen=True)
class Chunk:
    """A streamed prompt has this many tokens once the step's forward pass has run."""

    blocks: BlockIds
    tokens: int
    mark: int | None = None
    """Given once the request has finished: all of the cache is then ready after this mark."""


@dataclass(frozen=True)
class Source:
    """Where a load finds its cache."""

    tickets: tuple[str, ...] = field(repr=False)
    fingerprint: bytes
    label: Label
    skip_layers: range = range(0)
    streamed: bool = False
    """Whether prefill may still be queueing or computing the prompt."""
    optional: bool = False
    """Whether the cache only saves work, so that no failure is the request's."""
    spare: tuple[str, ...] = field(default=(), repr=False)
    """The tickets of the offer that follows these once another decoder has used them."""


@dataclass(frozen=True)
class Load:
    source: Source
    blocks: BlockIds
    tokens: int
    skip_tokens: int


@dataclass
class Step:
    """The work of one engine step. Offers go by a number of their own, and loads by request id."""

    number: int = 0
    revokes: list[int] = field(default_factory=list)
    sends: dict[int, Send] = field(default_factory=dict)
    chunks: dict[int, Chunk] = field(default_factory=dict)
    loads: dict[str, Load] = field(default_factory=dict)
    marks: dict[str, int] = field(default_factory=dict)
    """For each load, the step whose mark it waits for: this one or an earlier one."""
    cancels: list[str] = field(default_factory=list)
    releases: list[tuple[Source, int]] = field(default_factory=list)
    """Offers of this many tokens that are not needed, and may not have been made yet."""
    idle: bool = False
    """Whether the engine has nothing to do but wait for loads."""

    def has_work(self) -> bool:
        work = self.revokes, self.sends, self.chunks, self.loads, self.cancels, self.releases
        return any(work)


class Loaded(NamedTuple):
    """How one worker's part of a load ended."""

    request_id: str
    failure: str | None = None
    """The error's kind."""
    bytes: int = 0
    seconds: float = 0.0
    excused: bool = False
    """Whether the request is to be computed whatever `kv_load_failure_policy` says."""


@dataclass
class Report:
    """What has ended in the workers. Each worker names each offer and load once."""

    offers: list[tuple[int, str]] = field(default_factory=list)
    loads: list[Loaded] = field(default_factory=list)
    agents_down: int = 0
    """By how many the workers without an agent have grown, or fallen."""
    moves: list[tuple[str, str]] = field(default_factory=list)
    """The old and new address of each pool whose agent has come back elsewhere."""

    def __add__(self, other: "Report") -> "Report":
        return Report(**{name: own + getattr(other, name) for name, own in vars(self).items()})

    def __bool__(self) -> bool:
        return any(vars(self).values())
