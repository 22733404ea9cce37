"""Decides what a request loads: at decode its prompt, and at prefill its earlier turns."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from .._client import Client
from .._serving import hashing
from ..errors import Error
from . import fingerprint, params
from .engine import Engine, can_shorten, needs_every_logit
from .layout import BlockIds
from .messages import Label, Load, Loaded, Source, Step
from .params import Name, Peer
from .settings import Settings
from .tally import Tally, logger

# A prompt's samples arrive together, so few others can come between them.
_REMEMBERED_CLAIMS = 4096


@dataclass(eq=False)
class _Claim:
    """One prompt's tickets.

    Of several samples, the first to get blocks loads them, and the others wait and then find them
    in the prefix cache.
    """

    key: bytes
    source: Source
    tokens: int
    fewest: int
    """Fewer tokens than this are not worth a load."""
    requests: dict[str, int] = field(default_factory=dict)
    """With the tokens that each found in the prefix cache."""
    loader: str | None = None


class Loading:
    """`restart` makes vLLM compute a request whose load has failed, whatever its policy."""

    def __init__(
        self,
        client: Client,
        settings: Settings,
        engine: Engine,
        model: fingerprint.Model,
        tally: Tally,
        restart: Callable[[str], None],
        step: Callable[[], Step],
    ) -> None:
        self._client = client
        self._lease = settings.lease
        self._engine = engine
        self._model = model
        self._tally = tally
        self._restart = restart
        self._step = step
        self._claims: dict[bytes, _Claim] = {}
        self._claim_of: dict[str, _Claim] = {}
        self._spent: OrderedDict[bytes, None] = OrderedDict()
        # The tokens of each load in flight, and what the workers have said of it.
        self._loads: dict[str, tuple[int, list[Loaded]]] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._claim_of

    def add(self, request: Any, given: dict[str, Any], available: bool) -> None:
        """Bad tickets make a claim too, whose load fails under vLLM's policy like any other."""
        peer, name = Peer.read(given), Name.of(request.request_id)
        tokens = self._engine.prompt_tokens(request, peer.last_tokens if peer else 0)
        suits = tokens and not needs_every_logit(request)
        if reason := self._obstacle(given, peer, name, available):
            if suits:
                self._tally.recomputed(request.request_id, reason)
            return
        named = not peer or (not name.place and (params.TICKETS in given or not peer.streams))
        if peer and not named and not (suits and _offers(peer, request, tokens)):
            return

        model = self._model.offered_by(peer.draft if peer else "")
        digest = fingerprint.of_request(model, request, self._engine.hashes_media)
        source = Source(params.strings(given.get(params.TICKETS)), digest, Label.of(request))
        if peer and named:
            source = replace(source, spare=peer.tickets(params.spare_key(source.tickets)))
        elif peer:
            tickets = _derived(peer, given, request.request_id, digest)
            source = replace(source, tickets=tickets, streamed=_at_once(given))
        if not source.tickets:
            logger.warning(
                "kvferry: request %r has do_remote_prefill but no list of %s; pass on the "
                "kv_transfer_params of a prefill server that uses KvferryConnector",
                *(request.request_id, params.TICKETS),
            )
        self.claim(request, source, peer, tokens if suits else 0)

    def claim(
        self, request: Any, source: Source, peer: Peer | None, tokens: int, fewest: int = 1
    ) -> None:
        # Other requests than samples may repeat tickets, and are refused by the pull if too late.
        family = Name.of(request.request_id).family
        key = hashing.digest([family, source.tickets, source.fingerprint.hex()])
        if key in self._spent and family != request.request_id:
            return
        if key not in self._claims:
            draft, layers = (peer.draft, peer.layers) if peer else ("", 0)
            source = replace(source, skip_layers=self._model.unshared_layers(draft, layers))
            self._claims[key] = _Claim(key, source, tokens, fewest)
            self._renew(source)
        self._claim_of[request.request_id] = self._claims[key]
        self._claims[key].requests[request.request_id] = 0

    def tokens_to_load(self, request_id: str, local_tokens: int) -> int | None:
        """None means "ask again later". vLLM may ask many times."""
        claim = self._claim_of.get(request_id)
        if claim is None or claim.loader == request_id:
            return 0
        if claim.loader:
            return None
        claim.requests[request_id] = local_tokens
        missing = claim.tokens - local_tokens
        return missing if missing >= claim.fewest else 0

    def load(self, request_id: str, blocks: BlockIds, to_load: int) -> Load:
        """The request has blocks for what `tokens_to_load` answered, or for a first part of it."""
        claim = self._claim_of[request_id]
        claim.loader, local = request_id, claim.requests[request_id]
        load = self._step().loads[request_id] = Load(claim.source, blocks, local + to_load, local)
        self._loads[request_id] = to_load, []
        return load

    def ended(self, loaded: Loaded) -> None:
        """One worker no longer writes the request's blocks."""
        tokens, parts = self._loads[loaded.request_id]
        parts.append(loaded)
        if len(parts) < self._engine.workers:
            return
        del self._loads[loaded.request_id]
        failed = [part for part in parts if part.failure]
        if not failed:
            size, seconds = sum(it.bytes for it in parts), max(it.seconds for it in parts)
            self._tally.loaded(tokens, size, seconds)
            return
        self._tally.count("loads", str(failed[0].failure))
        if all(part.excused for part in failed) and loaded.request_id in self._claim_of:
            self._restart(loaded.request_id)

    def running(self, request_id: str) -> None:
        """The request starts to run, after a load or without one."""
        if claim := self._claim_of.get(request_id):
            self._settle(claim)

    def finished(self, request_id: str) -> None:
        if claim := self._claim_of.pop(request_id, None):
            del claim.requests[request_id]
            if claim.loader == request_id:
                self._step().cancels.append(request_id)
            if claim.loader == request_id or not claim.requests:
                self._settle(claim)

    def renew_all(self, stalled: bool) -> None:
        """Any thread may call this. A `stalled` engine has long done nothing but wait for loads.

        Requests that are posted to both servers at once may reach them in different orders. Those
        that decode queues can then fill prefill's cache, while those that fill decode's wait for
        room at prefill. Letting the former expire ends that.
        """
        for claim in self._claims.copy().values():
            if claim.loader or not (stalled and claim.source.streamed):
                self._renew(claim.source)

    def _obstacle(
        self, given: dict[str, Any], peer: Peer | None, name: Name, available: bool
    ) -> str | None:
        """Why there is no use in trying to load, if there is none."""
        if given.get("remote_engine_id") == params.NO_AGENT and params.TICKETS not in given:
            return "prefill_unavailable"
        # The params speak of a request's first prompt, and a peer's keys of the others.
        if (not peer) if name.place else given.get(params.UNAVAILABLE):
            return "not_offered"
        return None if available else "agent_unavailable"

    def _settle(self, claim: _Claim) -> None:
        """Leaves the claim's requests to the prefix cache, now and after any preemption."""
        if claim.loader is None and claim.source.streamed:
            self._step().releases.append((claim.source, claim.tokens))
        elif claim.loader is None:
            with contextlib.suppress(Error):
                self._client.decline(claim.source.tickets)
        for request_id in claim.requests:
            del self._claim_of[request_id]
        del self._claims[claim.key]
        self._spent[claim.key] = None
        if len(self._spent) > _REMEMBERED_CLAIMS:
            self._spent.popitem(last=False)

    def _renew(self, source: Source) -> None:
        # Whatever is wrong, the load reports it.
        with contextlib.suppress(Error):
            self._client.renew(source.tickets, self._lease)


def _offers(peer: Peer, request: Any, tokens: int) -> bool:
    """Whether prefill, which has no way to tell us, offers such a request."""
    return not peer.shortens or can_shorten(request, tokens)


def _derived(peer: Peer, given: dict[str, Any], request_id: str, digest: bytes) -> tuple[str, ...]:
    """The tickets that prefill has made, or will make, from the router's id of the request."""
    name, base = Name.of(request_id), given.get("remote_request_id")
    # A router that posts to both servers at once gives them one id, which they read alike.
    if not isinstance(base, str) or (_at_once(given) and (not name.base or base in request_id)):
        base = name.base
    try:
        return peer.tickets(peer.key(base, name.place, digest))
    except Error:
        return ()


def _at_once(given: dict[str, Any]) -> bool:
    """Whether the router has made the params itself, without waiting for prefill's."""
    return params.TICKETS not in given and params.UNAVAILABLE not in given
