"""Exceptions, arranged by what the caller does next.

Catch `RetryableError`, `RecomputeError` or `RequestError`, or read `Error.remedy`.
"""

from typing import ClassVar, Literal

_CLASSES: "dict[str, type[Error]]" = {}


class Error(Exception):
    """Why a call, an offer or a pull failed."""

    kind: ClassVar[str] = "other"
    """The cause: a stable name in snake case, for logs and metric labels."""
    remedy: ClassVar[Literal["retry", "recompute", "fix_request"]] = "recompute"
    """What to do about it."""

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind = kind
            _CLASSES[kind] = cls


class RetryableError(Error):
    """The same call may succeed. A failed pull releases nothing, so its tickets are still good."""

    remedy = "retry"


class RecomputeError(Error):
    """The KV cache cannot be had from these tickets: compute it again."""

    remedy = "recompute"


class RequestError(Error, ValueError):
    """The call or the deployment is wrong, and will fail again until it is changed."""

    remedy = "fix_request"


class InvalidArgumentError(RequestError, kind="invalid_argument"):
    """An argument is out of range, or contradicts another."""


class InvalidTicketError(RequestError, kind="invalid_ticket"):
    """A ticket or pool address is malformed or too long."""


class InvalidBlocksError(RequestError, kind="invalid_blocks"):
    """A block table is too short, is out of range, has a hole or repeats a destination block."""


class InvalidLayoutError(RequestError, kind="invalid_layout"):
    """A pool's planes, groups or sharding do not describe a KV cache."""


class PoolMismatchError(RequestError, kind="pool_mismatch"):
    """The two pools hold different models, element types or opaque layouts."""


class UncoveredError(RequestError, kind="uncovered"):
    """The tickets leave a head, layer or group of the pulling pool without a source."""


class FingerprintMismatchError(RecomputeError, kind="fingerprint_mismatch"):
    """The offer was made under another fingerprint."""


class TokenMismatchError(RecomputeError, kind="token_mismatch"):
    """The offer does not hold the requested tokens, or the tickets' offers differ in length."""


class UnknownOfferError(RecomputeError, kind="unknown_offer"):
    """No offer has the ticket's key."""


class ExpiredError(RecomputeError, kind="expired"):
    """The offer's lease ran out."""


class RevokedError(RecomputeError, kind="revoked"):
    """The offering worker revoked the offer."""


class UsedUpError(RecomputeError, kind="used_up"):
    """Every decode rank has released the offer, or one has declined it."""


class SourceLostError(RecomputeError, kind="source_lost"):
    """The offering worker died, froze or dropped its pool."""


class CancelledError(RecomputeError, kind="cancelled"):
    """The pull was cancelled."""


class TimedOutError(RetryableError, kind="timed_out"):
    """The pull did not finish within its timeout, and has ended."""


class WaitTimedOutError(RetryableError, TimeoutError, kind="wait_timed_out"):
    """A wait ran out of time. The offer or pull goes on, and still holds its blocks."""


class AgentUnavailableError(RetryableError, kind="agent_unavailable"):
    """The local agent is absent, dead, frozen or shutting down."""


class PeerUnavailableError(RetryableError, kind="peer_unavailable"):
    """The offering worker's agent cannot be reached, or stopped answering."""


class PeerRefusedError(RequestError, kind="peer_refused"):
    """The two agents do not accept each other, or the ticket's address may not be dialled."""


class IncompatibleError(RequestError, kind="incompatible"):
    """The two sides have no protocol version or transport in common."""


class TransportError(RetryableError, kind="transport"):
    """The transport failed to move the bytes."""


class CorruptError(RetryableError, kind="corrupt"):
    """The bytes that arrived are not the bytes that were sent."""


class LimitError(RetryableError, kind="limit"):
    """A documented limit was reached."""


class AllocationError(RecomputeError, kind="memory"):
    """Memory could not be allocated or mapped, or CUDA failed."""


class ProtocolError(RecomputeError, kind="protocol"):
    """The other side broke the protocol."""


class ClosedError(RequestError, kind="closed"):
    """The client was closed, or belongs to the parent of a forked process."""


def _make(kind: str, message: str) -> Error:
    """Called by the native module."""
    return _CLASSES.get(kind, RecomputeError)(message)
