"""One request on one prefill rank.

Its offer is made when the request arrives, with no pages yet, so that either side can tell the
other of an abort from then on. Prefill computes once decode's pull has come, which shows that
decode has memory for the request.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import kvferry

from .manager import PrefillManager
from .peers import key_of
from .transfer import BOOTSTRAPPING, SUCCESS, TRANSFERRING, WAITING, Transfer, step
from .worker import Prompt

# Seconds for which a request waits for an agent that is starting again. If it failed at once, with
# no offer to end, decode would not hear of that.
AGENT_WAIT = 10.0

_ENDINGS: dict[str, tuple[type[kvferry.Error], str]] = {
    "released": (kvferry.CancelledError, "decode aborted the request"),
    "declined": (
        kvferry.UsedUpError,
        "decode gave the request up, and its own error says why: a fingerprint_mismatch, say",
    ),
    "expired": (kvferry.ExpiredError, "decode stopped answering, and the lease ran out"),
    "agent_lost": (kvferry.AgentUnavailableError, "prefill's agent died"),
    "revoked": (kvferry.RevokedError, "prefill is shutting down"),
    "device_failed": (kvferry.AllocationError, "the GPU work that was to fill the cache failed"),
}


@dataclass
class Metric:
    transfer_latency_s: float | None = None
    alloc_latency_s: float | None = None
    transfer_total_bytes: int | None = None


class Sender(Transfer):
    def __init__(
        self,
        mgr: PrefillManager,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        super().__init__(bootstrap_room, mgr)
        self.kv_mgr = mgr
        self._rank_is_named = req_has_disagg_prefill_dp_rank
        self._prompt: Prompt | None = None
        self._offer: kvferry.Offer | None = None
        self._agent_deadline = time.monotonic() + AGENT_WAIT
        self._announcement: Future[None] | None = None
        self._deadline = time.monotonic() + mgr.worker.bootstrap_timeout
        self._tokens = self._sent = self._skip = 0
        self._row = -1
        self._first_send: float | None = None
        self._metric = Metric()

    @step
    def start(self, prompt: Callable[[], Prompt]) -> None:
        self._prompt = prompt()
        self._check_room()
        self._tokens = self._prompt.tokens
        self._key = key_of(self.kv_mgr.secret, self.bootstrap_room)
        self._make_offer(time.monotonic() < self._agent_deadline)

    def _make_offer(self, may_wait: bool) -> None:
        manager, worker, request = self.kv_mgr, self.kv_mgr.worker, self._prompt
        if request is None:
            raise kvferry.InvalidArgumentError("SGLang made a sender without showing its request")
        # It lasts for as long as the request may queue on the two servers.
        lease = worker.bootstrap_timeout + worker.waiting_timeout + worker.lease
        try:
            self._offer = manager.pool.offer(
                manager.layout.tables([]),
                request.tokens,
                request.fingerprint(manager.model),
                lease=lease,
                max_lease=2 * lease,
                ready=False,
                key=self._key,
                request_id=request.label(),
            )
        except kvferry.AgentUnavailableError:
            if may_wait:
                return
            raise
        except kvferry.InvalidArgumentError as error:
            raise kvferry.InvalidArgumentError(
                f"another request may be using this bootstrap_room: {error}"
            ) from error
        if worker.leads and worker.dp_size > 1 and not self._rank_is_named:
            self._announcement = manager.announce(self.bootstrap_room)
        # Decode may need nothing of another rank, but always something of the first. SGLang
        # waits for the slowest rank, so the first waits for all.
        if not worker.leads:
            self._state = WAITING

    def pop_decode_prefix_len(self) -> int:
        """The whole prompt is offered, and the pull skips what decode has, at any page size."""
        return 0

    @step
    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        if self._sent:
            raise kvferry.RevokedError("prefill took back pages that it had offered")
        if self._offer is None:  # SGLang has not polled this pipeline stage.
            self._make_offer(may_wait=False)
        self._row = -1 if aux_index is None else aux_index

    @step
    def send(
        self,
        kv_indices: Any,
        state_indices: Sequence[Any] | None = None,
        num_kv_tokens: int | None = None,
    ) -> None:
        manager, offer = self.kv_mgr, self._offer
        if offer is None or num_kv_tokens is None:
            raise kvferry.InvalidArgumentError("SGLang sent pages without their request or length")
        # SGLang does not poll between chunks, and a cancelled pull releases the offer too. Another
        # rank may be released early because decode needs nothing of it.
        if manager.worker.leads and (end := offer.poll()):
            raise _error_for(end)
        self._first_send = self._first_send or time.monotonic()
        self._sent += num_kv_tokens
        last = self._sent == self._tokens
        try:
            offer.advance(
                self._sent,
                blocks=manager.layout.tables(kv_indices, state_indices, self._tokens),
                stream=manager.worker.event(self),
                attachment=manager.worker.metadata.pack(self._row) if last else b"",
            )
            if last:
                # From now on the pages are held only while decode renews the lease.
                offer.renew(manager.worker.lease)
        except kvferry.Error:
            if not offer.done():  # otherwise the next poll says why it ended
                raise
        if last:
            self._state = TRANSFERRING
            self._alarm = self._rest.until_released(offer)

    def poll_pp_consensus(self) -> int:
        """The first stage decides for all. Its offer ends only when decode is done with all."""
        return self.poll()

    poll_pp_release = poll_pp_consensus

    def get_transfer_metric(self) -> Metric:
        if self._first_send is not None and self._metric.transfer_latency_s is None:
            self._metric.transfer_latency_s = time.monotonic() - self._first_send
            self._metric.transfer_total_bytes = self.kv_mgr.layout.bytes(self._skip, self._tokens)
        return self._metric

    @step
    def _poll(self) -> None:
        if self._offer is None:
            self._make_offer(time.monotonic() < self._agent_deadline)
            return
        if self._announcement is not None and self._announcement.done():
            self._announcement.result()
            self._announcement = None
        if end := self._offer.poll():
            if end != kvferry.OfferEnd.RELEASED or self._state != TRANSFERRING:
                raise _error_for(end)
            self._state = SUCCESS
        elif self._first_send is None and (pulls := self.kv_mgr.pool.waiting(self._key)):
            self._skip, self._state = pulls[0].skip_tokens, WAITING
        elif self._state == BOOTSTRAPPING and time.monotonic() > self._deadline:
            raise kvferry.TimedOutError(
                "decode did not ask for the cache within SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT"
            )

    def _stop(self) -> None:
        if self._offer is not None:
            self._offer.revoke()


def _error_for(end: kvferry.OfferEnd) -> kvferry.Error:
    error, why = _ENDINGS[end.value]
    return error(why)
