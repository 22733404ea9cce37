"""One request on one decode rank: finds the prefill server, and pulls once it has pages."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import kvferry

from .manager import DecodeManager
from .peers import Peer, parse_address
from .transfer import BOOTSTRAPPING, FAILED, SUCCESS, TRANSFERRING, WAITING, Transfer, step
from .worker import Prompt

# A named reader comes for the attachment even if it has every token cached.
_READER = "sglang"
# Prefill offers as soon as the request reaches it. After this many seconds without an offer,
# decode checks that it is asking the right server and rank, and waits again.
OFFER_WAIT = 5.0
_LOCATE_EVERY = 0.02
# The client gets the first rank's error, so the others give it this many seconds to fail too.
_FIRST_RANK_WAIT = 2.0
# A pull fails with these only once it has met its offer.
_FROM_AN_OFFER = kvferry.FingerprintMismatchError, kvferry.PoolMismatchError, kvferry.RevokedError


class Receiver(Transfer):
    # SGLang reads these.
    abort_notified = False
    require_staging = False
    supports_host_destination = False

    def __init__(
        self, mgr: DecodeManager, bootstrap_addr: str, bootstrap_room: int | None = None
    ) -> None:
        super().__init__(bootstrap_room, mgr)
        self.kv_mgr = mgr
        self._address_text = bootstrap_addr
        self._deadline = time.monotonic() + mgr.worker.bootstrap_timeout
        self._lookup: Future[Peer] | None = None
        self._location: Future[int | None] | None = None
        self._recomputation: Future[None] | None = None
        self._pull: kvferry.Pull | None = None
        self._tickets: list[str] = []
        self._locate_at = self._renew_at = 0.0
        self._waited = self._retried = self._offer_was_made = False
        # A failure that stands, unless the lookup shows that this server has been replaced.
        self._suspended: tuple[kvferry.Error, Peer] | None = None
        self._fail_at = 0.0

    @property
    def conclude_state(self) -> int | None:
        return self._state if self._state in (FAILED, SUCCESS) else None

    @step
    def start(self, prompt: Callable[[], Prompt], dp_rank: int | None = None) -> None:
        """`dp_rank` is prefill's, if the request names it."""
        manager, self._prompt, self._dp_rank = self.kv_mgr, prompt(), dp_rank
        self._check_room()
        self._fingerprint = self._prompt.fingerprint(manager.model)
        self._address = parse_address(self._address_text)
        self._room = self._address, self.bootstrap_room
        other = manager.rooms.get(self._room)
        if other is not None and other.conclude_state is None:
            raise kvferry.InvalidArgumentError("another request is using this bootstrap_room")
        manager.rooms[self._room] = self
        manager.declines.forget(self._room)
        self._lookup = manager.peers.find(self._address)

    def init(self, prefill_dp_rank: int) -> None:
        """SGLang's rank is a guess, since it was told that every server has one."""

    @step
    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int | None = None,
        state_indices: Sequence[Any] | None = None,
        decode_prefix_len: int | None = None,
        destination: object = None,
    ) -> None:
        manager, tokens, skip = self.kv_mgr, self._prompt.tokens, decode_prefix_len or 0
        if skip % manager.worker.page_size:
            raise kvferry.InvalidBlocksError(f"decode's prefix of {skip} tokens ends inside a page")
        self._tables = manager.layout.tables(kv_indices, state_indices, tokens, skip)
        self._skip, self._skip_groups = manager.layout.extent(skip, tokens)
        self._row = -1 if aux_index is None else aux_index
        self._event = manager.worker.event(self)
        self._deadline = time.monotonic() + manager.worker.waiting_timeout
        self._state = TRANSFERRING
        self._poll()

    @step
    def recompute(self, payload: dict[str, Any]) -> None:
        self._recomputation = self.kv_mgr.post(
            self._address[0], self._peer.terms.http_port, payload
        )

    def ensure_abort_notified(self, *, force_arm: bool = False) -> None:
        """Failing has told prefill already."""

    @step
    def _poll(self) -> None:
        if self._lookup is None:
            raise kvferry.InvalidArgumentError("SGLang made a receiver without showing its request")
        if self._state == WAITING:
            return
        if self._pull is None and time.monotonic() > self._deadline:
            raise kvferry.TimedOutError("prefill did not offer the cache within SGLang's timeout")
        if not self._lookup.done():
            return
        peer = self._peer = self._lookup.result()
        if self._state == BOOTSTRAPPING:
            self._state = WAITING
            return
        if self._suspended is not None:
            error, before = self._suspended
            if peer == before:
                if time.monotonic() < self._fail_at:
                    return
                raise error
            self._suspended = None
        try:
            stats = self._progress(peer)
        except kvferry.Error as error:
            self._recover(error, peer)
            return
        if stats is not None:
            self._offer_was_made = True
            self.kv_mgr.worker.metadata.unpack(stats.attachment, self._row)
            self._state = SUCCESS
        elif self._recomputation is not None and self._recomputation.done():
            self._recomputation.result()

    def _progress(self, peer: Peer) -> kvferry.PullStats | None:
        if self._pull is None:
            if (dp_rank := self._find_rank(peer)) is None:
                return None
            self._pull = self._start_pull(peer, dp_rank)
            self._alarm = self._rest.until_pulled(self._pull)
        stats, now = self._pull.poll(), time.monotonic()
        if stats is None and now > self._renew_at:
            self._renew_at = now + peer.terms.lease / 3
            self.kv_mgr.client.renew(self._tickets, peer.terms.lease)
        return stats

    def _find_rank(self, peer: Peer) -> int | None:
        terms, room = peer.terms, int(self.bootstrap_room)
        if self._dp_rank is not None:
            return self._dp_rank
        if terms.dp_size == 1 or (terms.follows_room and not self._waited):
            return room % terms.dp_size
        if self._location is None and time.monotonic() > self._locate_at:
            self._location = self.kv_mgr.peers.locate(self._address, room)
        if self._location is None or not self._location.done():
            return None
        location, self._location = self._location, None
        self._locate_at = time.monotonic() + _LOCATE_EVERY
        return location.result()

    def _start_pull(self, peer: Peer, dp_rank: int) -> kvferry.Pull:
        manager, now = self.kv_mgr, time.monotonic()
        self._tickets = peer.tickets(dp_rank, self.bootstrap_room)
        if unlike := [it for it in manager.facts if peer.terms.model.get(it) != manager.facts[it]]:
            raise kvferry.FingerprintMismatchError(
                f"the servers' models differ in: {', '.join(unlike)}. If they are the same "
                "weights under two paths, give both servers the same KVFERRY_MODEL_ID"
            )
        self._renew_at = now + peer.terms.lease / 3
        return manager.pool.pull(
            self._tickets,
            self._tables,
            self._prompt.tokens,
            self._fingerprint,
            self._skip,
            timeout=max(self._deadline - now, 0.001),
            stream=self._event,
            reader=_READER,
            offer_wait=OFFER_WAIT,
            request_id=self._prompt.label(),
            # Those of a draft model that only one of the servers has.
            skip_layers=range(*sorted([peer.terms.layers, manager.layers])),
            skip_groups=self._skip_groups,
        )

    def _recover(self, error: kvferry.Error, peer: Peer) -> None:
        """Looks prefill up again, since it may have restarted, and prepares another pull."""
        if self._pull is not None:
            self._pull.cancel()  # It still runs if it was a renewal that failed.
            self._offer_was_made = isinstance(error, _FROM_AN_OFFER)
        self._pull = self._alarm = None
        if _offer_may_come(error):
            self._waited = True
        elif self._retried or isinstance(error, kvferry.TimedOutError):
            raise error
        else:
            self._retried = True
            if not isinstance(error, kvferry.RetryableError | kvferry.SourceLostError):
                self._suspended = error, peer
                if not self.kv_mgr.worker.leads:
                    self._fail_at = time.monotonic() + _FIRST_RANK_WAIT
        self._lookup = self.kv_mgr.peers.find(self._address, stale=self._lookup)

    def _stop(self) -> None:
        if self._recomputation is not None:
            self._recomputation.cancel()
        if self._lookup is None:  # The room is another request's, or no room at all.
            return
        manager = self.kv_mgr
        decline = partial(_decline, manager.client, self._tickets, self._lookup, self._room[1])
        cancelled = self._pull is not None and not self._pull.done()
        if self._pull is not None:
            self._pull.cancel()
        if not self._offer_was_made:
            manager.declines.repeat(self._room, decline)
        # Prefill takes a cancelled pull for an abort, and a decline for a failure.
        if not (cancelled and self.failed_by_requested_abort()):
            decline()


def _offer_may_come(error: kvferry.Error) -> bool:
    """A room's last offer, if it was pulled, was an earlier request's.

    One that was declined is most likely this request's, which another rank has given up.
    """
    if isinstance(error, kvferry.UsedUpError):
        return "declined" not in str(error)
    return isinstance(error, kvferry.UnknownOfferError)


def _decline(client: kvferry.Client, tickets: list[str], lookup: "Future[Peer]", room: int) -> None:
    """Without tickets, it is not known which data-parallel rank has the room, so all are told."""
    if tickets:
        client.decline(tickets)
    elif lookup.done() and not lookup.exception():
        for dp_rank in lookup.result().ranks:
            client.decline(lookup.result().tickets(dp_rank, room))
