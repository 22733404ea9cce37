"""Lets a scheduler that only waits for caches to arrive or leave sleep until one has.

SGLang polls its transfers in a loop that takes a whole core, even with `--sleep-on-idle`. Where
cores are few, that core is taken from the threads that move the cache.
"""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import kvferry

from .. import _native

# Work that SGLang does on other threads, such as compiling a grammar, does not wake the scheduler,
# and so is noticed up to this many milliseconds late.
_LONGEST_MS = 10


@dataclass
class Alarm:
    """Its request owns it, since it keeps alive a transfer that must end if the request is lost."""

    watch: _native.Watch


class Rest:
    def __init__(self) -> None:
        self._doorbell = _native.Doorbell()
        self._tokens = itertools.count()
        self._alarms: weakref.WeakValueDictionary[int, Alarm] = weakref.WeakValueDictionary()
        self._stirred = False

    def until_pulled(self, pull: kvferry.Pull) -> Alarm:
        return self._set(partial(pull._native.watch, None))

    def until_released(self, offer: kvferry.Offer) -> Alarm:
        return self._set(offer._native.watch)

    def stir(self) -> None:
        """Skips the next sleep, for a request that no alarm would wake the scheduler for."""
        self._stirred = True

    def sleep(self, poll: Callable[[int, int], object]) -> None:
        """`poll` waits for a descriptor or a new request, for at most some milliseconds."""
        if self._alarms and not self._stirred:
            poll(self._doorbell.fileno(), _LONGEST_MS)
        self._stirred = False
        self._forget_ended()

    def _set(self, watch: Callable[[_native.Doorbell, int], _native.Watch]) -> Alarm:
        self._forget_ended()  # Most schedulers never sleep.
        token = next(self._tokens)
        alarm = self._alarms[token] = Alarm(watch(self._doorbell, token))
        return alarm

    def _forget_ended(self) -> None:
        for token in self._doorbell.drain():
            self._alarms.pop(token, None)
            self._stirred = True
