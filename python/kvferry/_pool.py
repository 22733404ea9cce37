"""A registered cache, and the offers and pulls that it makes."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from . import _arguments as check
from . import _native, _streams, _waiting
from ._keys import Key, native_key
from ._transfer import Offer, Pull

_NONE_CAME = "no pull has come for the key yet; wait again, or offer without one"


@dataclass(frozen=True)
class WaitingPull:
    """A pull that has reached a pool, as the offering worker sees it."""

    skip_tokens: int
    """The first token that it needs. An offer may start there, or earlier."""
    tokens: int | None
    """Where it stops, if it has said."""
    reader: str | None
    request_id: str | None


class Pool:
    """A worker's KV cache, made by `Client.register`.

    A `blocks` argument is a sequence's block table, as a list or an integer array. With groups it
    is one table for each, with None for a hole.

    A `stream` argument names the GPU work that a transfer waits for. It is a CUDA stream, for the
    work queued on it so far, or a CUDA event, for the work before its latest record. Those of
    PyTorch, CuPy and cuda.core are accepted, and an integer is a stream's handle. Without one, a
    pool on a GPU waits for all work queued on that GPU, which CUDA forbids during a graph capture.
    """

    def __init__(self, native: _native.Pool, client: object) -> None:
        self._native = native
        self._client = client

    @property
    def address(self) -> str:
        """Where decode finds this pool, for `kvferry.ticket`. It outlasts an agent's restart."""
        return self._native.address()

    def offer(
        self,
        blocks: check.Blocks,
        tokens: int,
        fingerprint: check.Bytes = b"",
        lease: float = 30.0,
        max_lease: float | None = None,
        ready: bool = True,
        key: check.Bytes | Key | None = None,
        stream: object = None,
        *,
        readers: int | None = 1,
        first_token: int = 0,
        attachment: check.Bytes = b"",
        request_id: str | None = None,
        traceparent: str | None = None,
    ) -> Offer:
        """Offers a sequence, and returns at once.

        Args:
            blocks: The sequence's block table.
            tokens: Its final length.
            fingerprint: A hash of all that decides the KV. A pull must give an equal one.
            lease: Seconds for which the offer holds its blocks unless it is renewed.
            max_lease: Seconds after which renewals stop: 900, or `lease` if that is longer.
            ready: With False, nothing is read until `Offer.advance` says so.
            key: An unguessable secret, or a key from `derive_key`, in place of a random one.
            stream: The stream that fills the blocks, or an event recorded after it has.
            readers: The offer ends when this many readers are done with it. With None it serves
                any number, until it is revoked or expires.
            first_token: Offers only the tokens from this one on. The table still counts from the
                sequence's start, and may have None before.
            attachment: Up to 1 MiB for `PullStats.attachment`, such as the first token.
            request_id: What the agents call the request in logs, status and spans.
            traceparent: A W3C trace context, under which the agents put their spans.
        """
        fields: dict[str, object] = {
            "fingerprint": check.binary("fingerprint", fingerprint),
            "lease": check.duration("lease", lease),
            "max_lease": None if max_lease is None else check.duration("max_lease", max_lease),
            "ready": bool(ready),
            "key": None if key is None else native_key(key),
            "readers": check.optional("readers", readers),
            "first_token": check.integer("first_token", first_token),
            "attachment": check.binary("attachment", attachment),
            "request_id": check.label("request_id", request_id),
            "traceparent": check.label("traceparent", traceparent),
            "after": _streams.stream_or_event(stream),
        }
        native = self._native.offer(check.tables(blocks), check.integer("tokens", tokens), fields)
        return Offer(native, self)

    def pull(
        self,
        tickets: check.Tickets,
        blocks: check.Blocks,
        tokens: int | None = None,
        fingerprint: check.Bytes | list[bytes] | list[str] = b"",
        skip_tokens: int = 0,
        timeout: float | None = None,
        stream: object = None,
        priority: int = 0,
        *,
        reader: str | None = None,
        offer_wait: float = 2.0,
        skip_layers: Iterable[int] = (),
        skip_groups: Iterable[int] = (),
        request_id: str | None = None,
        traceparent: str | None = None,
    ) -> Pull:
        """Starts to pull a sequence, and returns at once.

        What can be checked here is refused here, and the rest through `Pull.wait`. A refused pull
        writes nothing.

        Args:
            tickets: Those of all prefill ranks, in any order. Each gives the part held here.
                Offers that start at different tokens are put together into one sequence.
            blocks: Where the sequence goes, the skipped prefix included.
            tokens: Takes only this many first tokens, and refuses a shorter offer.
            fingerprint: Must equal the offer's. For several offers it may be a list, with one for
                each `first_token`, in order.
            skip_tokens: Leaves this many first tokens as they are.
            timeout: Seconds after which the pull fails, its wait for the offer included. The
                default is 30, plus any `offer_wait` beyond 2.
            stream: The stream that last used the blocks, or an event recorded after that use.
            priority: From -128 to 127. A source serves higher ones first, and equal
                ones in order of arrival, except that a much shorter pull passes a long one.
            reader: Names the engine that this rank belongs to. An offer counts the releases of
                each reader apart. Pulls that give no name are one reader together.
            offer_wait: Seconds to wait for an offer that has not been made yet.
            skip_layers: Layers, numbered as in the model, that no rank of this reader will ever
                want. The offer does not wait for them, and either side may lack them.
            skip_groups: Groups of this pool that are not pulled. Their tables may be empty.
            request_id: As in `offer`.
            traceparent: As in `offer`.
        """
        fields: dict[str, object] = {
            "tokens": check.optional("tokens", tokens),
            "fingerprints": check.fingerprints(fingerprint),
            "skip_tokens": check.integer("skip_tokens", skip_tokens),
            "timeout": None if timeout is None else check.duration("timeout", timeout),
            "offer_wait": check.duration("offer_wait", offer_wait),
            "priority": check.integer("priority", priority, 127, -128),
            "reader": check.label("reader", reader),
            "skip_layers": check.indices("skip_layers", skip_layers),
            "skip_groups": check.indices("skip_groups", skip_groups),
            "request_id": check.label("request_id", request_id),
            "traceparent": check.label("traceparent", traceparent),
            "after": _streams.stream_or_event(stream),
        }
        return Pull(self._native.pull(check.tickets(tickets), check.tables(blocks), fields), self)

    def waiting(self, key: check.Bytes | Key) -> list[WaitingPull]:
        """The pulls under `key` that wait for this pool's offer, or are being served by it.

        There is one for each decode rank that needs something of this pool.
        """
        pulls = self._native.waiting(native_key(key), _waiting.NOW)
        return [WaitingPull(*pull) for pull in pulls or []]

    def wait_for_pull(
        self, key: check.Bytes | Key, timeout: float | None = None
    ) -> list[WaitingPull]:
        """Waits until `waiting` has any, or raises `WaitTimedOutError`."""
        attempt = partial(self._native.waiting, native_key(key))
        return [WaitingPull(*pull) for pull in _waiting.wait(attempt, timeout, _NONE_CAME)]

    async def wait_for_pull_async(
        self, key: check.Bytes | Key, timeout: float | None = None
    ) -> list[WaitingPull]:
        """`wait_for_pull` for asyncio."""
        name = native_key(key)
        attempt, watch = partial(self._native.waiting, name), partial(self._native.watch, name)
        pulls = await _waiting.wait_async(attempt, watch, timeout, _NONE_CAME)
        return [WaitingPull(*pull) for pull in pulls]

    def close(self) -> None:
        """Ends the pool's offers and pulls, and lets go of its arrays.

        Each offer and pull reports when its own blocks are free.
        """
        self._native.close()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
