"""Tells prefill, several times, that decode has given a request up.

A busy prefill server may take the request in only after decode has dropped it. A decline that
comes before its offer is ignored, and prefill would then wait for decode until its own timeout.
"""

import contextlib
import threading
import time
from collections.abc import Callable

# The first and the last repetition, in seconds after the failure. Each wait is twice the last.
_FIRST, _LAST = 0.25, 32.0


class Declines:
    def __init__(self) -> None:
        # For each room: what declines it, when it failed, and how long after that it is next due.
        self._pending: dict[object, tuple[Callable[[], None], float, float]] = {}
        self._changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._run, name="kvferry-declines", daemon=True).start()

    def repeat(self, room: object, decline: Callable[[], None]) -> None:
        with self._changed:
            if not self._pending:
                self._changed.notify()
            self._pending[room] = decline, time.monotonic(), _FIRST

    def forget(self, room: object) -> None:
        """For a room that has a new request, whose offer must not be declined."""
        with self._changed:
            self._pending.pop(room, None)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        with self._changed:
            while not self._closed:
                self._send_those_due()
                self._changed.wait(_FIRST if self._pending else None)

    def _send_those_due(self) -> None:
        now = time.monotonic()
        for room, (decline, failed, delay) in list(self._pending.items()):
            if now < failed + delay:
                continue
            with contextlib.suppress(Exception):  # Prefill's own timeout is the fallback.
                decline()
            if delay < _LAST:
                self._pending[room] = decline, failed, 2 * delay
            else:
                del self._pending[room]
