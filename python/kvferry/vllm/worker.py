"""A worker's half of the connector: it offers and pulls what the scheduler tells it to."""

import contextlib
import logging
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from .._client import Client
from .._keys import ticket
from .._pool import Pool
from .._transfer import Offer, Pull
from ..errors import Error, FingerprintMismatchError, UnknownOfferError
from .layout import Layout
from .marks import Marks
from .messages import Load, Send, Step
from .settings import Settings

# Under vLLM's logger, so that it takes vLLM's level and format.
logger = logging.getLogger("vllm.kvferry")


@dataclass
class Results:
    """Requests whose blocks kvferry no longer touches. Each is reported once."""

    sent: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    """Those of `loaded` whose blocks are undefined."""


class _Loading(NamedTuple):
    load: Load
    pull: Pull
    deadline: float
    event: object


class Worker:
    """`alone` says that no other connector shares the cache."""

    def __init__(
        self,
        client: Client,
        pool: Pool,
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
        self._alone = alone
        self._offers: dict[str, Offer] = {}
        self._loading: dict[str, _Loading] = {}
        self._results = Results()

    def start(self, step: Step) -> None:
        """Call it after the step has prepared its blocks, and before its forward pass."""
        self._marks.record(step.number)
        for request, send in step.sends.items():
            self._offer(request, send, self._marks.event(step.marks[request]))
        for request, load in step.loads.items():
            # Another connector may still be saving these blocks. All that it owes the engine is to
            # hold up this step's stream until it is done.
            event = self._marks.event(step.marks[request] if self._alone else step.number)
            self._pull(request, load, time.monotonic() + self._settings.timeout, event)
        for request in step.cancels:
            if loading := self._loading.pop(request, None):
                loading.pull.cancel()
                self._results.loaded.add(request)
                self._results.failed.add(request)

    def results(self) -> Results:
        for request in [request for request, offer in self._offers.items() if offer.done()]:
            end = self._offers.pop(request).poll()
            if end not in ("released", "declined"):
                logger.warning("kvferry: decode did not take request %r: %s", request, end)
            self._results.sent.add(request)
        for request in [request for request, each in self._loading.items() if each.pull.done()]:
            self._finish(request, self._loading.pop(request))
        results, self._results = self._results, Results()
        return results

    def _offer(self, request: str, send: Send, event: object) -> None:
        try:
            self._offers[request] = self._pool.offer(
                self._layout.tables(send.blocks, send.tokens),
                send.tokens,
                send.fingerprint,
                lease=self._settings.lease,
                max_lease=max(self._settings.max_lease, self._settings.lease),
                key=send.key,
                stream=event,
            )
        except Error as error:
            logger.warning("kvferry: cannot offer request %r (%s): %s", request, error.kind, error)
            self._results.sent.add(request)
            # Decode has the ticket, and would wait for an offer that never comes.
            with contextlib.suppress(Error):
                self._client.decline(ticket(self._pool.address, send.key))

    def _pull(self, request: str, load: Load, deadline: float, event: object) -> None:
        try:
            pull = self._pool.pull(
                load.tickets,
                self._layout.tables(load.blocks, load.tokens, load.skip_tokens),
                load.tokens,
                load.fingerprint,
                load.skip_tokens,
                timeout=max(deadline - time.monotonic(), 0.001),
                stream=event,
            )
        except Error as error:
            self._fail(request, load, error)
        else:
            self._loading[request] = _Loading(load, pull, deadline, event)

    def _finish(self, request: str, loading: _Loading) -> None:
        try:
            logger.debug("kvferry: loaded request %r: %s", request, loading.pull.wait())
            self._results.loaded.add(request)
        except Error as error:
            # Prefill answers before its workers have offered, which a long step can delay.
            if isinstance(error, UnknownOfferError) and time.monotonic() < loading.deadline:
                self._pull(request, loading.load, loading.deadline, loading.event)
            else:
                self._fail(request, loading.load, error)

    def _fail(self, request: str, load: Load, error: Error) -> None:
        logger.warning("kvferry: cannot load request %r (%s): %s", request, error.kind, error)
        self._results.loaded.add(request)
        self._results.failed.add(request)
        # Another prompt's offer is left for that prompt.
        if not isinstance(error, FingerprintMismatchError):
            with contextlib.suppress(Error):
                self._client.decline(load.tickets)
