"""Prefill's part: it offers each prompt, once it is computed or while it is."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .._keys import Key
from . import fingerprint, params
from .engine import Engine, can_shorten, needs_every_logit
from .holds import Hold, Holds
from .layout import BlockIds
from .messages import Chunk, Label, Send, Step
from .params import Name, Peer
from .settings import Settings
from .tally import Tally, logger

_TAKEN = "released", "declined"


@dataclass(eq=False)
class _Prompt:
    """A prompt's offers: one for its decoder, and after that a spare one for a retry."""

    name: object
    """Requests of one name share these offers."""
    send: Send
    """It has blocks once the request has finished."""
    tickets: tuple[str, ...]
    hold: Hold | None = None
    streamed: BlockIds = ()
    """The tables that the workers have had so far."""
    reached: int = 0
    """The tokens that they have been told of."""


@dataclass(eq=False)
class _Prefill:
    """A request that has not finished."""

    request: Any
    name: Name
    send: Send | None = None
    """None if its prompt cannot be offered."""
    stream: _Prompt | None = None


class Offering:
    """`blocks_of` gives a running request's tables, and `step` the step being put together."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        model: bytes,
        peer: Peer,
        holds: Holds,
        tally: Tally,
        blocks_of: Callable[[str], BlockIds],
        step: Callable[[], Step],
    ) -> None:
        self._settings = settings
        self._engine = engine
        self._model = model
        self._peer = replace(peer, streams=settings.stream, secret=secrets.token_hex(16))
        self._holds = holds
        self._tally = tally
        self._blocks_of = blocks_of
        self._step = step
        self._running: dict[str, _Prefill] = {}
        self._offered: dict[object, _Prompt] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._running

    def add(self, request: Any, available: bool) -> None:
        prefill = self._running[request.request_id] = _Prefill(request, Name.of(request.request_id))
        tokens, shorten = self._engine.prompt_tokens(request), self._engine.shorten
        if not tokens or needs_every_logit(request):
            return
        if shorten and not can_shorten(request, tokens):
            return
        digest = fingerprint.of_request(self._model, request, self._engine.hashes_media)
        if shorten:
            shorten(request, tokens)
        key: bytes | Key = secrets.token_bytes(16)
        # A response has room for the tickets of its first prompt only, and a streamed one is late.
        if self._settings.stream or prefill.name.place:
            key = self._peer.key(prefill.name.base, prefill.name.place, digest)
        prefill.send = Send(key, tokens, digest, Label.of(request), self._settings.lease)
        if self._settings.stream and available and not self._shared(prefill):
            self._stream(prefill)

    def advance(self, scheduled: Mapping[str, int], preempted: Iterable[str]) -> None:
        """Tells the workers what this step will add to each streamed offer."""
        for request_id in preempted:
            prefill = self._running.get(request_id)
            if prefill and self._is_streaming(prefill):
                self._stream(prefill)
        for request_id, count in scheduled.items():
            prefill = self._running.get(request_id)
            if not (prefill and prefill.stream and self._is_streaming(prefill)):
                continue
            blocks = self._blocks_of(request_id)
            # vLLM computes tokens again if another connector has failed to load them.
            computed = prefill.request.num_computed_tokens
            if computed < prefill.stream.reached or not self._continues(prefill.stream, blocks):
                self._stream(prefill)
            prompt = prefill.stream
            assert prompt.hold
            prompt.streamed, prompt.reached = blocks, min(computed + count, prompt.send.tokens)
            self._step().chunks[prompt.hold.number] = Chunk(blocks, prompt.reached)

    def finished(
        self, request: Any, blocks: BlockIds, mark: int, complete: bool, available: bool
    ) -> dict[str, Any] | None:
        """The response's params."""
        prefill = self._running.pop(request.request_id)
        send, stream, computed = prefill.send, prefill.stream, request.num_computed_tokens
        overshot = send and self._engine.shorten and computed > send.tokens
        if not complete or not send or computed < send.tokens or overshot:
            if stream and stream.hold:
                self._holds.revoke(stream.hold)
            return self._params(prefill, available) if complete else None

        send = replace(send, blocks=blocks, mark=mark)
        if stream and self._finish_stream(stream, send, blocks):
            return self._params(prefill, available, stream)
        if not available:
            self._tally.count("offers", params.NO_AGENT)
            return self._params(prefill, available)
        return self._params(prefill, available, self._shared(prefill) or self._offer(prefill, send))

    def _finish_stream(self, prompt: _Prompt, send: Send, blocks: BlockIds) -> bool:
        """False if the prompt needs a new offer."""
        assert prompt.hold
        hold, prompt.send = prompt.hold, send
        if self._holds.is_open(hold) and self._continues(prompt, blocks):
            self._holds.pin(hold, blocks)
            self._step().chunks[hold.number] = Chunk(blocks, send.tokens, send.mark)
            return True
        self._holds.revoke(hold)
        if hold.revoked or hold.outcome not in _TAKEN:
            return False
        self._keep_spare(prompt)
        return True

    def _params(
        self, prefill: _Prefill, available: bool, prompt: _Prompt | None = None
    ) -> dict[str, Any]:
        found: dict[str, Any] = {"do_remote_prefill": bool(prompt), "do_remote_decode": False}
        found |= self._peer.identity() | {"remote_request_id": prefill.name.base}
        if self._settings.stream:
            # What makes a router post to both servers at once, from its next request on.
            found["transfer_mode"] = "push"
        if not available:
            found["remote_engine_id"] = params.NO_AGENT
        if prompt:
            return found | {params.TICKETS: list(prompt.tickets)}
        return found | {params.UNAVAILABLE: "not_offered" if available else params.NO_AGENT}

    def _name(self, prefill: _Prefill) -> object:
        assert prefill.send
        key = prefill.send.key
        return key if isinstance(key, Key) else (prefill.name.family, prefill.send.fingerprint)

    def _shared(self, prefill: _Prefill) -> _Prompt | None:
        """The offer of another sample of the prompt, or of a request that repeats its id."""
        prompt = self._offered.get(self._name(prefill))
        if not (prompt and prompt.hold and self._holds.is_open(prompt.hold)):
            return None
        is_sample = prefill.name.family != prefill.request.request_id
        return prompt if is_sample or not prompt.hold.send.optional else None

    def _is_streaming(self, prefill: _Prefill) -> bool:
        hold = prefill.stream and prefill.stream.hold
        return isinstance(hold, Hold) and self._holds.is_open(hold)

    def _stream(self, prefill: _Prefill) -> None:
        """Offers the prompt before it is computed, in place of any earlier offer of it."""
        assert prefill.send
        # The lease proper starts when the request finishes.
        lease = max(self._settings.max_lease, self._settings.lease)
        prefill.stream = self._offer(prefill, replace(prefill.send, lease=lease))

    def _offer(self, prefill: _Prefill, send: Send) -> _Prompt:
        prompt = _Prompt(self._name(prefill), send, self._peer.tickets(send.key))
        if (earlier := self._offered.get(prompt.name)) and earlier.hold:
            self._holds.revoke(earlier.hold)
        prompt.hold = self._holds.offer(send, partial(self._ended, prompt))
        self._offered[prompt.name] = prompt
        return prompt

    def _ended(self, prompt: _Prompt, hold: Hold) -> None:
        if self._offered.get(prompt.name) is prompt:
            del self._offered[prompt.name]
        if hold.send.optional:
            return
        self._tally.count("offers", hold.outcome)
        if hold.outcome in _TAKEN and prompt.send.blocks is not None and not hold.revoked:
            self._keep_spare(prompt)
        elif hold.outcome not in _TAKEN and not hold.revoked:
            request_id = hold.send.label.request_id
            logger.warning("kvferry: decode did not take request %r: %s", request_id, hold.outcome)

    def _keep_spare(self, prompt: _Prompt) -> None:
        """The decoder may die yet, and its router send the same params to another."""
        other = self._offered.get(prompt.name)
        if not self._settings.retry_window or (other and other is not prompt):
            return
        key = prompt.send.key
        key = key if isinstance(key, Key) else params.spare_key(prompt.tickets)
        spare = replace(prompt.send, key=key, lease=self._settings.retry_window, readers=None)
        if hold := self._holds.keep(spare, partial(self._ended, prompt)):
            prompt.hold, self._offered[prompt.name] = hold, prompt

    def _continues(self, prompt: _Prompt, blocks: BlockIds) -> bool:
        """Whether the blocks that have been streamed from are still the request's."""
        if not prompt.streamed:
            return True
        for table in self._engine.tables:
            count = -(-prompt.send.tokens // table.block_size)
            given = list(prompt.streamed[table.index][:count])
            if table.keeps_all and list(blocks[table.index][: len(given)]) != given:
                return False
        return True
