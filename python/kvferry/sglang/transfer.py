"""What a sender and a receiver share: a state that SGLang polls, and failing without raising."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import kvferry

from .manager import Manager, log
from .rest import Alarm

# SGLang's `KVPoll`. It takes the least of a request's states on all ranks.
FAILED, BOOTSTRAPPING, WAITING, TRANSFERRING, SUCCESS = range(5)


class Transfer:
    def __init__(self, room: Any, manager: Manager) -> None:
        self.bootstrap_room = room
        self._rest, self._failure = manager.rest, manager.worker.failure
        # Set while the request only waits for its pull or its offer to end.
        self._alarm: Alarm | None = None
        self._state = BOOTSTRAPPING
        self._error: kvferry.Error | None = None
        self._rest.stir()

    def poll(self) -> int:
        self._poll()
        if self._alarm is None or self._state != TRANSFERRING:
            self._rest.stir()
        return self._state

    def abort(self) -> None:
        self.fail(kvferry.CancelledError("the request was aborted"))

    def clear(self) -> None:
        if self._state != SUCCESS:
            self.abort()

    def failed_by_requested_abort(self) -> bool:
        return isinstance(self._error, kvferry.CancelledError)

    def failure_exception(self) -> NoReturn:
        """SGLang calls it on every rank if any has failed, and then reuses the pages."""
        error = self._error
        self.abort()
        why = "failed on another rank, whose log says why"
        if error is not None:
            why = f"{error.kind}: {error}"
        raise self._failure(self.bootstrap_room, f"kvferry {why}", error)

    def fail(self, error: Exception) -> None:
        """No page is read or written after this returns."""
        if self._state == FAILED:
            return
        if not isinstance(error, kvferry.Error):
            log.error("A transfer failed unexpectedly", exc_info=error)
            error = kvferry.Error(repr(error))
        self._state, self._error = FAILED, error
        try:
            self._stop()
        except kvferry.Error as cause:  # the agent or the client is gone, and the transfer with it
            log.debug("A failed transfer's peer was not told: %s", cause)

    def _check_room(self) -> None:
        # SGLang keeps the room in 63 bits, and takes 0 to mean that no metadata has come.
        if type(self.bootstrap_room) is not int or not 0 < self.bootstrap_room < 1 << 63:
            raise kvferry.InvalidArgumentError("bootstrap_room must be from 1 to 2**63 - 1")

    def _poll(self) -> None:
        raise NotImplementedError

    def _stop(self) -> None:
        raise NotImplementedError


Self = TypeVar("Self", bound=Transfer)
Arguments = ParamSpec("Arguments")


def step(
    method: Callable[Concatenate[Self, Arguments], None],
) -> Callable[Concatenate[Self, Arguments], None]:
    """Runs a method unless the transfer has ended. What it raises fails only the request."""

    @functools.wraps(method)
    def guarded(self: Self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        if self._state not in (FAILED, SUCCESS):
            try:
                method(self, *args, **kwargs)
            except Exception as error:
                self.fail(error)

    return guarded
