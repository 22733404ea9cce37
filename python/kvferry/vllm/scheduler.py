"""The scheduler's half of the connector: it gives each request to the part that deals with it."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from .._client import Client
from . import fingerprint, params
from .engine import Engine
from .holds import Holds
from .layout import BlockIds
from .loading import Loading
from .messages import Load, Rank, Report, Step
from .offering import Offering
from .settings import Settings
from .tally import Tally
from .turns import Turns
from .usage import Batch, Usage

# How often an engine that is otherwise idle steps, to hear from its workers. The first bounds the
# delay before held blocks are free again, and the second that before a drain is noticed.
_POLL_HELD = 0.05
_POLL_KEPT = 1.0
# More empty steps in a row than vLLM puts between the real ones of a pipeline.
_IDLE_STEPS = 16


class Host(Protocol):
    """vLLM's side of the scheduler."""

    @property
    def block_pool(self) -> Any: ...

    def blocks_of(self, request_id: str) -> BlockIds: ...

    def restart(self, request: Any) -> None:
        """Frees the blocks of a request whose load has ended, and has it computed after all."""


class Scheduler:
    """`wake` makes an idle engine ask `wants_step`, and is called from another thread."""

    def __init__(
        self,
        client: Client,
        settings: Settings,
        engine: Engine,
        ranks: Mapping[tuple[int, int], Rank],
        host: Host,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        self._client = client
        self._settings = settings
        self._engine = engine
        self._host = host
        self.model = model = fingerprint.of_model(engine.model, ranks, engine.draft)
        self._step = Step()
        self._stepped = self._computed = time.monotonic()
        self._empty_steps = 0
        self._workers_down = 0
        self._usage = Usage(engine.tables, bool(engine.draft), engine.pipelined)
        self._tally = tally = Tally()
        # The requests that came with params, until they finish.
        self._requests: dict[str, Any] = {}

        def step() -> Step:
            return self._step

        def restart(request_id: str) -> None:
            host.restart(self._requests[request_id])

        # All copies of the `Peer` share this list.
        self._addresses = addresses = [rank.address for _, rank in sorted(ranks.items())]
        shortens = bool(engine.shorten)
        peer = params.Peer(addresses, model.layers, model.draft, engine.last_tokens, shortens)
        holds = Holds(host.block_pool, engine.tables, engine.workers, settings.keep_fraction, step)
        digest = model.offered_by(model.draft)
        grain = math.lcm(*(rank.grain for rank in ranks.values()))
        self._holds = holds
        self._offering = Offering(
            settings, engine, digest, peer, holds, tally, host.blocks_of, step
        )
        self._loading = Loading(client, settings, engine, model, tally, restart, step)
        self._turns = Turns(settings, engine, model, peer, grain, holds, self._loading)

        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=[wake], name="kvferry", daemon=True).start()

    def add(self, request: Any) -> None:
        given = params.clean(request)
        if not given:
            if self._engine.loads and self._engine.prompt_tokens(request):
                self._tally.recomputed(request.request_id, "no_params")
            return
        self._requests[request.request_id] = request
        available = self._available()
        if given.get("do_remote_prefill") or given.get(params.UNAVAILABLE):
            if self._engine.loads:
                self._loading.add(request, given, available)
        elif given.get("do_remote_decode") and self._engine.offers:
            self._offering.add(request, available)
            if self._settings.bidirectional_kv_xfer and available:
                self._turns.claim(request, given)

    def may_load(self, request_id: str) -> bool:
        return request_id in self._loading

    def tokens_to_load(self, request_id: str, local_tokens: int) -> int | None:
        return self._loading.tokens_to_load(request_id, local_tokens)

    def load(self, request_id: str, blocks: BlockIds, to_load: int) -> Load:
        return self._loading.load(request_id, blocks, to_load)

    def running(self, request_id: str) -> None:
        self._loading.running(request_id)

    def finished(
        self, request: Any, blocks: BlockIds, owned: BlockIds, complete: bool
    ) -> dict[str, Any] | None:
        """The response's params.

        `blocks` hold the computed tokens. `owned` has the rest too, which a drafter may write.
        """
        request_id = request.request_id
        mark = self._usage.finish(request_id, owned)
        self._loading.finished(request_id)
        if self._requests.pop(request_id, None) is None:
            return None
        if request_id in self._offering:
            return self._offering.finished(request, blocks, mark, complete, self._available())
        if self._settings.bidirectional_kv_xfer and complete and self._available():
            return self._turns.offer(request, blocks, mark)
        return None

    def take_step(self, batch: Batch) -> Step:
        """The transfers that go to the workers with the step that vLLM has just scheduled."""
        self._offering.advance(batch.requests, batch.preempted)
        self._holds.tidy()
        step, self._step = self._step, Step()
        self._stepped = time.monotonic()
        self._usage.begin(batch)
        step.number = self._usage.step
        for request_id, load in step.loads.items():
            step.marks[request_id] = self._usage.before_load(load)
        self._empty_steps += 1
        if batch.requests:
            self._empty_steps, self._computed = 0, self._stepped
        step.idle = self._empty_steps > _IDLE_STEPS and not self._engine.lockstep
        return step

    def hear(self, report: Report) -> None:
        self._workers_down += report.agents_down
        for old, new in report.moves:
            self._addresses[:] = [new if it == old else it for it in self._addresses]
        for number, end in report.offers:
            self._holds.ended(number, end)
        for loaded in report.loads:
            self._loading.ended(loaded)

    @property
    def holds_blocks(self) -> bool:
        """Whether a decoder has yet to take an offer."""
        return self._holds.awaits_workers

    def wants_step(self) -> bool:
        """Whether an engine that has no requests should step now."""
        waited = time.monotonic() - self._stepped
        if self._step.has_work() or (self.holds_blocks and waited >= _POLL_HELD):
            return True
        if waited < _POLL_KEPT:
            return False
        # The gauge of the agent's state changes only with a step.
        return bool(self._holds.kept_blocks or self._workers_down) or not self._client.available()

    def take_stats(self) -> dict[str, Any]:
        return self._tally.take(
            held_blocks=self._holds.held_blocks,
            kept_blocks=self._holds.kept_blocks,
            agent_available=int(self._available()),
        )

    def close(self) -> None:
        self._closed.set()

    def _available(self) -> bool:
        return self._client.available() and not self._workers_down

    def _watch(self, wake: Callable[[], None]) -> None:
        # One engine step can outlast a lease, so renewals do not wait for steps.
        renewed = time.monotonic()
        while not self._closed.wait(min(_POLL_HELD, self._settings.lease / 4)):
            if self.wants_step():
                wake()
            if time.monotonic() - renewed >= self._settings.lease / 4:
                renewed = time.monotonic()
                rested = renewed - self._computed >= self._settings.lease / 2
                self._loading.renew_all(stalled=rested and self._empty_steps > _IDLE_STEPS)
