"""A worker's offers, and their streaming by layer and by chunk."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from .._client import Client
from .._keys import ticket
from .._pool import Pool
from .._transfer import Offer
from ..errors import Error
from .layout import Layout
from .marks import Marks
from .messages import Chunk, Send, Step
from .settings import Settings
from .tally import logger

# A kept offer rarely ends by itself, and there may be thousands, so few are looked at in a step.
_KEPT_POLLED = 16


@dataclass
class _Stream:
    tokens: int
    given: list[int]
    """The length of each table that the offer has."""
    chunk: Chunk | None = None
    """The latest whose blocks the offer has."""


class Sender:
    """`pool` is None on a rank that only repeats another's cache, and `alone` says that no other
    connector shares it."""

    def __init__(
        self,
        client: Client,
        pool: Pool | None,
        layout: Layout,
        settings: Settings,
        marks: Marks,
        alone: bool,
    ) -> None:
        self._client = client
        self._pool = pool
        self._layout = layout
        self._settings = settings
        self._marks = marks
        # Windows and states may be read once all tokens are in, but settle only at the end. Another
        # connector's load may yet prove to have failed. Either way a last token is held back.
        self._ends_early = alone and layout.streams_wholly
        self._held: dict[int, Offer] = {}
        self._kept: dict[int, Offer] = {}
        self._streams: dict[int, _Stream] = {}
        self._ended: list[tuple[int, str]] = []
        # The chunks of the forward pass in progress, and the layers that it has written.
        self._chunks: dict[int, Chunk] = {}
        self._written: set[str] = set()
        self._layers = 0

    def revoke(self, numbers: Iterable[int]) -> None:
        """Nothing reads these offers' blocks after this."""
        for number in numbers:
            if offer := self._find(number):
                offer.revoke()
                self._end(number, str(offer.poll()))

    def revoke_all(self) -> None:
        self.revoke([*self._held, *self._kept])

    def start(self, step: Step) -> None:
        self.revoke(step.revokes)
        for number, send in step.sends.items():
            self._offer(number, send)
        self._chunks, self._written, self._layers = {}, set(), 0
        for number, chunk in step.chunks.items():
            if chunk.mark is None:
                self._chunks[number] = chunk
            else:
                self._advance(number, chunk, None, self._marks.event(chunk.mark))

    def layer_written(self, name: str) -> None:
        """The forward pass has queued its writes to this layer."""
        if self._chunks:
            self._written.add(name)
            self._reach(self._layout.ready_layers(self._written, self._layers))

    def forward_done(self) -> None:
        """The step's forward pass is queued. A drafter may be yet to run."""
        self._reach(self._layout.target_layers)
        self._chunks = {}

    def ended(self, agent_down: bool) -> list[tuple[int, str]]:
        if agent_down:
            self.revoke(list(self._kept))
        polled = list(self._held.items())
        for _ in range(min(_KEPT_POLLED, len(self._kept))):
            number = next(iter(self._kept))
            self._kept[number] = self._kept.pop(number)
            polled.append((number, self._kept[number]))
        for number, offer in polled:
            if end := offer.poll():
                self._end(number, str(end))
        ended, self._ended = self._ended, []
        return ended

    def _offer(self, number: int, send: Send) -> None:
        if self._pool is None:
            self._end(number, "released")
            return
        if send.blocks is None:
            tables, event = self._layout.no_tables(), self._marks.now()
        else:
            tables = self._layout.tables(send.blocks, send.tokens)
            event = self._marks.event(send.mark)
        try:
            offer = self._pool.offer(
                tables,
                send.tokens,
                send.fingerprint,
                lease=send.lease,
                max_lease=max(self._settings.max_lease, send.lease),
                ready=send.blocks is not None,
                key=send.key,
                stream=event,
                readers=send.readers,
                request_id=send.label.request_id,
                traceparent=send.label.traceparent,
            )
        except Error as error:
            self._end(number, error.kind)
            if not send.optional:
                name = send.label.request_id
                logger.warning("kvferry: cannot offer request %r (%s): %s", name, error.kind, error)
                # Decode has the ticket, and would wait for an offer that never comes.
                with contextlib.suppress(Error):
                    self._client.decline(ticket(self._pool.address, send.key))
            return
        (self._kept if send.optional else self._held)[number] = offer
        if send.blocks is None:
            self._streams[number] = _Stream(send.tokens, [0] * len(tables))

    def _reach(self, layers: int) -> None:
        if self._chunks and layers > self._layers:
            self._layers, event = layers, self._marks.now()
            for number, chunk in self._chunks.items():
                self._advance(number, chunk, layers, event)

    def _advance(self, number: int, chunk: Chunk, layers: int | None, event: object) -> None:
        """`layers` is None once the request has finished."""
        if not (stream := self._streams.get(number)):
            return
        offer, tokens, tails = self._held[number], chunk.tokens, None
        if layers is not None and not self._ends_early:
            tokens = min(tokens, stream.tokens - 1)
        if layers is None or stream.chunk is not chunk:
            tables = self._layout.tables(chunk.blocks, chunk.tokens, streamed=layers is not None)
            tails = [table[given:] for table, given in zip(tables, stream.given, strict=True)]
            stream.given, stream.chunk = [len(table) for table in tables], chunk
        try:
            offer.advance(tokens, layers, tails, event)
            if layers is None and not offer.done():
                offer.renew(self._settings.lease)
        except Error as error:
            if not offer.done():
                logger.warning("kvferry: cannot stream a prompt (%s): %s", error.kind, error)
                offer.revoke()
                self._end(number, error.kind)

    def _find(self, number: int) -> Offer | None:
        return self._held.get(number) or self._kept.get(number)

    def _end(self, number: int, end: str) -> None:
        for table in (self._held, self._kept, self._streams):
            table.pop(number, None)
        self._ended.append((number, end))
