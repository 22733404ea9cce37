"""The handles of offers and pulls."""

import builtins
import enum
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from . import _arguments as check
from . import _native, _streams, _waiting


class OfferEnd(str, enum.Enum):
    """Why an offer ended. Whatever the reason, its blocks may be reused."""

    RELEASED = "released"
    """Every rank of its readers has pulled it, or cancelled its pull."""
    DECLINED = "declined"
    """Decode said that it will not pull."""
    REVOKED = "revoked"
    """It was revoked, or its pool or client was closed."""
    EXPIRED = "expired"
    """Its lease ran out."""
    AGENT_LOST = "agent_lost"
    """The local agent died."""
    DEVICE_FAILED = "device_failed"
    """The GPU work that was to fill it failed."""

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class PullStats:
    """What a pull has moved."""

    bytes: int
    """Bytes written to the pool."""
    tokens: int
    """The sequence's length, the skipped prefix included."""
    layers: int
    """How many of the pool's first layers are in place."""
    sources: int
    """How many of the tickets were needed."""
    elapsed: float
    """Seconds since the `pull` call."""
    path: str
    """How the bytes travelled: "staged", "direct" or "local"."""
    transport: str
    """What carried the bytes: "rdma", "plain", "tcp", "tls" or "quic". If the sources differ, the
    slowest of them. A local pull needs none, and gives the one that its agent prefers."""
    attachment: builtins.bytes = field(default=b"", repr=False)
    """What prefill attached to its offer, checked like the cache. Empty until the pull ends."""


class Offer:
    """A request's blocks that decode may pull, made by `Pool.offer`.

    The blocks must not change until the offer has ended, which `wait` reports. Usually it ends when
    decode has pulled them. So that a lost request cannot hold blocks forever, an offer also has a
    time limit, its lease.

    Keep a reference to it: the offer is revoked when it is garbage-collected, or when its `with`
    block is left. `await offer` is short for `await offer.wait_async()`.
    """

    def __init__(self, native: _native.Offer, pool: object) -> None:
        self._native = native
        self._pool = pool

    @property
    def ticket(self) -> str:
        """The string that decode passes to `Pool.pull`. It holds the offer's secret key."""
        return self._native.ticket()

    def advance(
        self,
        tokens: int | None = None,
        layers: int | None = None,
        blocks: check.Blocks | None = None,
        stream: object = None,
        *,
        attachment: check.Bytes = b"",
    ) -> None:
        """Reports that prefill has computed more tokens or layers, so that they can be sent.

        This is for an offer made with `ready=False`. Each call restarts the offer's lease.

        Args:
            tokens: How many tokens have been computed so far; by default all.
            layers: How many of the pool's first layers have those tokens; by default all.
            blocks: Newly allocated blocks, to append to the offer's block tables.
            stream: As in `Pool.offer`.
            attachment: As in `Pool.offer`, for what is known only at the end. Only the last step
                takes one.
        """
        self._native.advance(
            check.optional("tokens", tokens),
            check.optional("layers", layers),
            None if blocks is None else check.tables(blocks),
            check.binary("attachment", attachment),
            _streams.stream_or_event(stream),
        )

    def renew(self, lease: float) -> None:
        """Makes the lease end `lease` seconds from now, or at `max_lease` if that is sooner.

        If the offer has ended, this raises an error that says why.
        """
        self._native.renew(check.duration("lease", lease))

    def revoke(self) -> None:
        """Ends the offer, unless it has ended. The blocks may be reused when this returns."""
        self._native.revoke()

    def done(self) -> bool:
        """Whether the offer has ended."""
        return self._native.ended() is not None

    def poll(self) -> OfferEnd | None:
        """Why the offer ended, or None if it has not."""
        end = self._native.ended()
        return None if end is None else OfferEnd(end)

    def wait(self, timeout: float | None = None) -> OfferEnd:
        """Waits until the blocks may be reused, and says why.

        Raises:
            WaitTimedOutError: The offer goes on, and still holds its blocks.
        """
        return OfferEnd(_waiting.wait(self._native.wait, timeout))

    async def wait_async(self, timeout: float | None = None) -> OfferEnd:
        """`wait` for asyncio. Cancelling the task leaves the offer open."""
        return OfferEnd(await _waiting.wait_async(self._native.wait, self._native.watch, timeout))

    def __await__(self) -> Generator[Any, None, OfferEnd]:
        return self.wait_async().__await__()

    def __enter__(self) -> "Offer":
        return self

    def __exit__(self, *_: object) -> None:
        self.revoke()

    def __repr__(self) -> str:
        return f"<kvferry.Offer {self.poll() or 'open'}>"


class Pull:
    """A transfer into a pool's blocks, started by `Pool.pull`.

    Leave the blocks alone until the pull has ended, which `wait` reports.

    Keep a reference to it: the pull is cancelled when it is garbage-collected, or when its `with`
    block is left early. `await pull` is short for `await pull.wait_async()`.
    """

    def __init__(self, native: _native.Pull, pool: object) -> None:
        self._native = native
        self._pool = pool

    def done(self) -> bool:
        """Whether the pull has ended, whether in success or failure."""
        return self._native.done()

    def poll(self, layers: int | None = None) -> PullStats | None:
        """What `wait` would return or raise at once, or None if it would have to wait."""
        stats = self._native.wait(check.optional("layers", layers), _waiting.NOW)
        return None if stats is None else PullStats(*stats)

    def wait(self, layers: int | None = None, timeout: float | None = None) -> PullStats:
        """Waits for the whole pull, or only until the pool's first `layers` are in place.

        Raises:
            WaitTimedOutError: The pull goes on, and still holds its blocks.
            InvalidArgumentError: If `layers` or `timeout` is wrong, the pull goes on too.
            Error: The pull failed. The tokens that it was to write hold undefined values, and
                nothing writes to its blocks again.
        """
        attempt = partial(self._native.wait, check.optional("layers", layers))
        return PullStats(*_waiting.wait(attempt, timeout))

    async def wait_async(
        self, layers: int | None = None, timeout: float | None = None
    ) -> PullStats:
        """`wait` for asyncio. Cancelling the task leaves the pull running."""
        layers = check.optional("layers", layers)
        attempt, watch = partial(self._native.wait, layers), partial(self._native.watch, layers)
        return PullStats(*await _waiting.wait_async(attempt, watch, timeout))

    def cancel(self) -> None:
        """Ends the pull now, unless it has already ended.

        Prefill is told that this rank is done with its tickets. The blocks may be reused when this
        returns.
        """
        self._native.cancel()

    def __await__(self) -> Generator[Any, None, PullStats]:
        return self.wait_async().__await__()

    def __enter__(self) -> "Pull":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __repr__(self) -> str:
        return f"<kvferry.Pull {'ended' if self.done() else 'running'}>"
