"""Moves a request's KV cache from the workers that prefilled it to the workers that decode it.

A worker is a process of a serving engine, usually one rank. It connects a `Client` to the
`kvferry agent` process on its node, and registers the memory of its KV cache once, which gives it
a `Pool`.

The prefill worker offers a request's blocks and gets a ticket, a short string that says where they
are. Your router passes the ticket on with the request. The decode worker then pulls the tickets of
all prefill ranks into blocks of its own. Both give a fingerprint, such as a hash of the model and
the prompt, and the pull succeeds only if the two are equal::

    pool = kvferry.Client().register([(k, v) for k, v in cache])

    offer = pool.offer(blocks, tokens, fingerprint=digest)  # prefill; send offer.ticket to decode
    pool.pull(tickets, blocks, fingerprint=digest).wait()  # decode

The connector for vLLM is in `kvferry.vllm`.
"""

from ._client import Client, Group, default_socket_path
from ._keys import Key, derive_key, ticket
from ._native import __version__
from ._plan import KvAtCtx, MemoryRequirements, Plan, plan
from ._pool import Pool, WaitingPull
from ._raw import plane
from ._storage import ChunkedPrefillPageMetadata, DeviceStorage, HostStorage, PinnedStorage, Storage
from ._transfer import Offer, OfferEnd, Pull, PullStats
from .errors import (
    AgentUnavailableError,
    AllocationError,
    CancelledError,
    ClosedError,
    CorruptError,
    Error,
    ExpiredError,
    FingerprintMismatchError,
    IncompatibleError,
    InvalidArgumentError,
    InvalidBlocksError,
    InvalidLayoutError,
    InvalidTicketError,
    LimitError,
    PeerRefusedError,
    PeerUnavailableError,
    PoolMismatchError,
    ProtocolError,
    RecomputeError,
    RequestError,
    RetryableError,
    RevokedError,
    SourceLostError,
    TimedOutError,
    TokenMismatchError,
    TransportError,
    UncoveredError,
    UnknownOfferError,
    UsedUpError,
    WaitTimedOutError,
)

__all__ = [
    "AgentUnavailableError",
    "AllocationError",
    "CancelledError",
    "ChunkedPrefillPageMetadata",
    "Client",
    "ClosedError",
    "CorruptError",
    "DeviceStorage",
    "Error",
    "ExpiredError",
    "FingerprintMismatchError",
    "Group",
    "HostStorage",
    "IncompatibleError",
    "InvalidArgumentError",
    "InvalidBlocksError",
    "InvalidLayoutError",
    "InvalidTicketError",
    "Key",
    "KvAtCtx",
    "LimitError",
    "MemoryRequirements",
    "Offer",
    "OfferEnd",
    "PeerRefusedError",
    "PeerUnavailableError",
    "PinnedStorage",
    "Plan",
    "Pool",
    "PoolMismatchError",
    "ProtocolError",
    "Pull",
    "PullStats",
    "RecomputeError",
    "RequestError",
    "RetryableError",
    "RevokedError",
    "SourceLostError",
    "Storage",
    "TimedOutError",
    "TokenMismatchError",
    "TransportError",
    "UncoveredError",
    "UnknownOfferError",
    "UsedUpError",
    "WaitTimedOutError",
    "WaitingPull",
    "__version__",
    "default_socket_path",
    "derive_key",
    "plan",
    "plane",
    "ticket",
]
