"""A worker's CUDA events, one for each recent engine step. `usage` says what they stand for."""

from collections import deque
from collections.abc import Callable

# Far more steps than vLLM keeps in flight: one for each pipeline stage, and one or two more.
_KEPT = 64


class Marks:
    """`record` returns an event that follows the work queued so far, or None on a CPU."""

    def __init__(self, record: Callable[[], object] = lambda: None) -> None:
        self._record = record
        self._events: deque[tuple[int, object]] = deque(maxlen=_KEPT)

    def record(self, step: int) -> None:
        self._events.append((step, self._record()))

    def now(self) -> object:
        """An event that follows the work queued so far, and is not kept."""
        return self._record()

    def event(self, mark: int) -> object:
        """That mark's event, or else the next that is kept, which follows the same work."""
        return next(event for step, event in self._events if step >= mark)
