"""Waits that answer Ctrl-C, and waits for asyncio."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

from . import _arguments as check
from . import _native
from .errors import WaitTimedOutError

T = TypeVar("T")

NOW = timedelta(0)
# Python runs signal handlers only between native calls. An ending still wakes a wait at once.
_SLICE = 0.05
_STILL_HELD = "the wait timed out, and the blocks are still held; wait again, or cancel or revoke"


def _deadline(timeout: float | None) -> float:
    if timeout is None or timeout == math.inf:
        return math.inf
    return time.monotonic() + check.duration("timeout", timeout).total_seconds()


def _time_left(deadline: float, late: str) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise WaitTimedOutError(late)
    return left


def wait(
    attempt: Callable[[timedelta], T | None], timeout: float | None, late: str = _STILL_HELD
) -> T:
    """Repeats `attempt`, which waits for at most the time that it is given, until it answers."""
    deadline = _deadline(timeout)
    found = attempt(NOW)
    while found is None:
        found = attempt(timedelta(seconds=min(_SLICE, _time_left(deadline, late))))
    return found


async def wait_async(
    attempt: Callable[[timedelta], T | None],
    watch: Callable[[_native.Doorbell, int], _native.Watch],
    timeout: float | None,
    late: str = _STILL_HELD,
) -> T:
    """Repeats `attempt` whenever `watch` rings. It uses no thread, and does not poll."""
    deadline = _deadline(timeout)
    loop = asyncio.get_running_loop()
    while (found := attempt(NOW)) is None:
        left = _time_left(deadline, late)
        porter = _PORTERS.get(loop) or _Porter(loop)
        await porter.sleep(watch, None if left == math.inf else left)
    return found


class _Porter:
    """Answers one loop's doorbell, for as long as any task waits on it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._doorbell = _native.Doorbell()
        self._tokens = itertools.count()
        self._sleepers: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._doorbell.fileno(), self._answer)
        _PORTERS[loop] = self

    async def sleep(
        self, watch: Callable[[_native.Doorbell, int], _native.Watch], timeout: float | None
    ) -> None:
        token = next(self._tokens)
        rung = self._sleepers[token] = self._loop.create_future()
        try:
            _registration = watch(self._doorbell, token)
            await asyncio.wait([rung], timeout=timeout)
        finally:
            del self._sleepers[token]
            if not self._sleepers:
                del _PORTERS[self._loop]
                self._loop.remove_reader(self._doorbell.fileno())

    def _answer(self) -> None:
        for token in self._doorbell.drain():
            if token in self._sleepers:
                self._sleepers[token].set_result(None)


_PORTERS: dict[asyncio.AbstractEventLoop, _Porter] = {}
