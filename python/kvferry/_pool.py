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

    A prefill worker calls `offer` to make a request's blocks available. A decode worker calls
    `pull` to copy them into blocks of its own pool.

    A `blocks` argument is a sequence's block table, as a list or an integer array. For a pool that
    was registered with `groups`, it is one table for each group, with None for an absent block.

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
        """This pool's address, from which `kvferry.ticket` can build a ticket for a known key.

        It stays valid if the agent restarts on the same network address.
        """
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
        """Makes a sequence's cache available for decode to pull, and returns at once.

        Send the offer's `ticket` to decode, and leave the blocks unchanged until it has ended.

        Args:
            blocks: The sequence's block table.
            tokens: The sequence's length, once all of it has been computed.
            fingerprint: A hash of everything that determines the cache, such as the model and the
                tokens. A pull succeeds only if it gives an equal one.
            lease: Seconds for which the offer holds its blocks unless it is renewed.
            max_lease: The most seconds that the offer can last, however often it is renewed. The
                default is 900, or `lease` if that is longer.
            ready: Pass False to offer blocks that are still being computed. Nothing is then read
                until `Offer.advance` reports it ready.
            key: The secret that names the offer in its ticket; by default a random one. Give one
                that cannot be guessed, or a key from `derive_key`.
            stream: The stream that fills the blocks, or an event recorded after it has.
            readers: How many decode engines will pull the offer, which ends when all of them are
                done. With None it serves any number, until it is revoked or expires.
            first_token: Offers only the tokens from this one on. `blocks` still begins at the
                sequence's start, and may have None for the earlier blocks.
            attachment: Up to 1 MiB to send with the cache, such as the first generated token.
                Decode gets it as `PullStats.attachment`.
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
        """Starts to copy an offered sequence into `blocks`, and returns at once.

        A mistake that can be found without asking prefill is raised here. Any other error is
        raised by `Pull.wait`. A pull that is refused writes nothing.

        Args:
            tickets: The tickets of all prefill ranks, in any order. The pull takes from each rank
                the heads and layers that this pool holds. Offers that start at different tokens
                are joined into one sequence.
            blocks: The block table to fill, including the blocks of any skipped tokens.
            tokens: Pulls only up to this length, and fails if the offer is shorter.
            fingerprint: Must equal the offer's. For several offers it may be a list, with one for
                each `first_token`, in order.
            skip_tokens: Leaves this many tokens at the start untouched, as when decode already has
                them in its prefix cache.
            timeout: Seconds after which the pull fails, its wait for the offer included. The
                default is 30, plus any `offer_wait` beyond 2.
            stream: The stream that last used the blocks, or an event recorded after that use.
            priority: From -128 to 127. Prefill serves higher priorities first, and equal ones in
                order of arrival, except that a much shorter pull may overtake a long one.
            reader: The name of the decode engine that this rank belongs to, for an offer that
                several engines pull. All pulls that give no name count as one engine.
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
        """Lists the pulls that have asked this pool for the offer with `key`.

        They may still be waiting for that offer, or be served by it already. There is one for each
        decode rank that needs something from this pool.
        """
        pulls = self._native.waiting(native_key(key), _waiting.NOW)
        return [WaitingPull(*pull) for pull in pulls or []]

    def wait_for_pull(
        self, key: check.Bytes | Key, timeout: float | None = None
    ) -> list[WaitingPull]:
        """Waits until `waiting` lists at least one pull, or raises `WaitTimedOutError`."""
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

        A copy may still be running when this returns. Wait on each offer and pull to learn when
        its blocks are free.
        """
        self._native.close()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
