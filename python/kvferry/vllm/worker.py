"""A worker's half of the connector: it offers and pulls what the scheduler tells it to."""

from .._client import Client
from .._pool import Pool
from ..errors import Error
from .layout import Layout
from .marks import Marks
from .messages import Report, Step
from .receiver import Receiver
from .sender import Sender
from .settings import Settings


class Worker:
    """`alone` says that no other connector shares the cache, and `offers` that no other rank
    offers the same part of it under this rank's name."""

    def __init__(
        self,
        client: Client,
        pool: Pool,
        layout: Layout,
        settings: Settings,
        marks: Marks,
        alone: bool,
        offers: bool = True,
    ) -> None:
        self._pool = pool
        self._address = pool.address
        self._marks = marks
        self._alone = alone
        self._down = False
        self.sender = Sender(client, pool if offers else None, layout, settings, marks, alone)
        self._receiver = Receiver(client, pool, layout, settings)

    def start(self, step: Step) -> None:
        """Call it after the step has prepared its blocks, and before its forward pass."""
        self._marks.record(step.number)
        self.sender.start(step)
        for request, load in step.loads.items():
            # Another connector may still be saving these blocks. All that it owes the engine is to
            # hold up this step's stream until it is done.
            event = self._marks.event(step.marks[request] if self._alone else step.number)
            self._receiver.load(request, load, event)
        for request in step.cancels:
            self._receiver.cancel(request)
        for source, tokens in step.releases:
            self._receiver.release(source, tokens, self._marks.event(0))
        if step.idle:
            self._receiver.pause()

    def report(self) -> Report:
        """The offers and loads whose blocks kvferry no longer touches. Each is reported once."""
        was_down, was_at = self._down, self._address
        try:
            # Unlike `Client.available`, this also fails until a new agent has taken the pool.
            self._pool.waiting(b"any key")
            self._down, self._address = False, self._pool.address
        except Error:
            self._down = True
        moves = [] if was_at == self._address else [(was_at, self._address)]
        offers, loads = self.sender.ended(self._down), self._receiver.ended()
        return Report(offers, loads, self._down - was_down, moves)
