"""A worker's loads."""

import contextlib
import time
from dataclasses import dataclass

from .._client import Client
from .._pool import Pool
from .._transfer import Pull
from ..errors import Error
from .layout import Layout
from .messages import Load, Loaded, Source
from .settings import Settings
from .tally import logger

# How long a pull waits for its offer unless it is told otherwise. The first release knows no other.
_OFFER_WAIT = 2.0
# vLLM steps an idle engine every millisecond while a request loads. A wait of this length in each
# step saves most of that core, and delays a new request by as much at most.
_IDLE_WAIT = 0.005
# A router that posts to both servers at once cannot know that prefill is gone or has given up.
_PREFILL_GONE = {"unknown_offer", "peer_unavailable", "source_lost", "revoked", "expired"}


@dataclass
class _Loading:
    load: Load
    event: object
    tickets: tuple[str, ...]
    began: float
    deadline: float
    tried: float = 0.0
    may_fall_back: bool = True
    pull: Pull | None = None


class Receiver:
    def __init__(self, client: Client, pool: Pool, layout: Layout, settings: Settings) -> None:
        self._client = client
        self._pool = pool
        self._layout = layout
        self._settings = settings
        self._loading: dict[str, _Loading] = {}
        self._ended: list[Loaded] = []

    def load(self, request: str, load: Load, event: object) -> None:
        now, settings = time.monotonic(), self._settings
        patience = settings.timeout + (settings.max_lease if load.source.streamed else 0)
        self._pull(request, _Loading(load, event, load.source.tickets, now, now + patience))

    def cancel(self, request: str) -> None:
        if (loading := self._loading.pop(request, None)) and loading.pull:
            loading.pull.cancel()
            self._ended.append(Loaded(request, "cancelled"))

    def release(self, source: Source, tokens: int, event: object) -> None:
        """A pull of nothing frees an offer even if that is made later, which a decline may not."""
        with contextlib.suppress(Error):
            self._pool.pull(
                source.tickets,
                self._layout.no_tables(),
                tokens,
                source.fingerprint,
                tokens,
                stream=event,
                offer_wait=0,
                skip_layers=source.skip_layers,
                # A state would move although every token is skipped.
                skip_groups=self._layout.state_groups(),
            ).wait(timeout=_IDLE_WAIT)

    def pause(self) -> None:
        """Waits a moment, or until the oldest load ends."""
        if (oldest := next(iter(self._loading.values()), None)) and oldest.pull:
            with contextlib.suppress(Error):
                oldest.pull.wait(timeout=_IDLE_WAIT)

    def ended(self) -> list[Loaded]:
        for request, loading in list(self._loading.items()):
            if loading.pull and loading.pull.done():
                del self._loading[request]
                try:
                    stats = loading.pull.wait()
                except Error as error:
                    self._failed(request, loading, error)
                else:
                    logger.debug("kvferry: loaded request %r: %s", request, stats)
                    seconds = loading.tried - loading.began + stats.elapsed
                    self._ended.append(Loaded(request, None, stats.bytes, seconds))
        ended, self._ended = self._ended, []
        return ended

    def _pull(self, request: str, loading: _Loading) -> None:
        load, source, loading.tried = loading.load, loading.load.source, time.monotonic()
        # Prefill offers a streamed prompt in its first step after the request has reached it.
        early = source.streamed and loading.may_fall_back
        try:
            loading.pull = self._pool.pull(
                loading.tickets,
                self._layout.tables(load.blocks, load.tokens, load.skip_tokens),
                load.tokens,
                source.fingerprint,
                load.skip_tokens,
                timeout=max(loading.deadline - loading.tried, 0.001),
                stream=loading.event,
                offer_wait=self._settings.timeout if early else _OFFER_WAIT,
                request_id=source.label.request_id,
                traceparent=source.label.traceparent,
                skip_layers=source.skip_layers,
            )
        except Error as error:
            self._give_up(request, loading, error)
        else:
            self._loading[request] = loading

    def _failed(self, request: str, loading: _Loading, error: Error) -> None:
        source, now = loading.load.source, time.monotonic()
        if source.optional or now >= loading.deadline:
            return self._give_up(request, loading, error)
        if error.kind == "used_up" and source.spare and loading.may_fall_back:
            # Another decoder has had the request. It may have died before it told every rank.
            self._decline(source)
            loading.tickets, loading.may_fall_back = source.spare, False
        elif error.kind == "revoked" and source.streamed and loading.may_fall_back:
            # Prefill starts over when it preempts a request.
            loading.may_fall_back = False
        elif not self._may_come_yet(loading, error, now):
            return self._give_up(request, loading, error)
        return self._pull(request, loading)

    def _may_come_yet(self, loading: _Loading, error: Error, now: float) -> bool:
        """Prefill answers before its workers have offered, which a long step can delay.

        A worker that can make no offer any more says so without waiting.
        """
        in_turn = loading.may_fall_back and not loading.load.source.streamed
        return in_turn and error.kind == "unknown_offer" and now - loading.tried > _OFFER_WAIT / 2

    def _give_up(self, request: str, loading: _Loading, error: Error) -> None:
        source = loading.load.source
        log = logger.info if source.optional else logger.warning
        log("kvferry: cannot load request %r (%s): %s", request, error.kind, error)
        excused = source.optional or (source.streamed and error.kind in _PREFILL_GONE)
        self._ended.append(Loaded(request, error.kind, excused=excused))
        # Another prompt's offer is left for that prompt.
        if error.kind != "fingerprint_mismatch":
            self._decline(source)

    def _decline(self, source: Source) -> None:
        with contextlib.suppress(Error):
            self._client.decline(source.tickets)
