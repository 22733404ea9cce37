"""A worker's connection to its agent, and its registered caches."""

import atexit
import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _arguments as check
from . import _native, _streams
from ._planes import planes
from ._transfer import Offer, Pull
from .errors import InvalidArgumentError, InvalidLayoutError

_CLIENTS: "weakref.WeakSet[Client]" = weakref.WeakSet()


@atexit.register
def _close_clients() -> None:
    """No copy may be running when the interpreter tears down array libraries and CUDA."""
    for client in list(_CLIENTS):
        client.close()
    _native.flush_log()


def default_socket_path() -> Path:
    """`$KVFERRY_SOCKET`, else `$XDG_RUNTIME_DIR/kvferry.sock`, else a path under /tmp."""
    return _native.default_socket_path()


def ticket(address: str, key: check.Bytes) -> str:
    """The ticket of the offer that the pool at `address` makes, or will make, under `key`."""
    return _native.ticket(check.text("address", address), check.binary("key", key))


@dataclass(frozen=True)
class Group:
    """Layers of a hybrid model that share a shape and a block table."""

    layers: Sequence[int]
    """Indices into the pool's own list of layers."""
    kv_heads: int | None = None
    """The model's KV heads in these layers, where they differ from the pool's."""
    window: int | None = None
    """Moves only this many last tokens. Table entries before the window may be None."""
    opaque: str | None = None
    """Moves whole pages unread, between pools of equal tag, page shape and `tp_size`."""

    def _fields(self) -> tuple[list[int], int | None, int | None, str | None]:
        if not isinstance(self.layers, Iterable):
            raise InvalidLayoutError("a group's layers must be a list of indices")
        return (
            [check.integer("a group's layer", layer, 1023) for layer in self.layers],
            check.optional("kv_heads", self.kv_heads),
            check.optional("window", self.window),
            None if self.opaque is None else check.text("opaque", self.opaque),
        )


class Client:
    """A worker's connection to the agent on `socket_path`, by default `default_socket_path()`.

    Any thread may use it, but a forked child must make its own. If the agent dies, every offer
    and pull ends; the client reconnects by itself, and until then calls raise
    `AgentUnavailableError`.
    """

    def __init__(self, socket_path: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(socket_path, str | os.PathLike | None):
            raise InvalidArgumentError(f"socket_path is {check.shown(socket_path)}; give a path")
        self._native = _native.Client(default_socket_path() if socket_path is None else socket_path)
        _CLIENTS.add(self)

    def register(
        self,
        layers: Iterable[Iterable[Any]],
        kv_heads: int | None = None,
        tp_rank: int = 0,
        tp_size: int = 1,
        first_layer: int = 0,
        total_layers: int | None = None,
        groups: Sequence[Group] | None = None,
        direct: bool = False,
    ) -> "Pool":
        """Registers a KV cache. The defaults describe a whole, unsharded model.

        Args:
            layers: `[(k, v), ...]` or `[(latent,), ...]`. Each plane is a NumPy or DLPack array
                `[blocks, heads, tokens, dim]` with any strides. It is never copied, and is kept
                alive while the pool is registered.
            kv_heads: The KV heads of the whole model; 1 for MLA. Required when one of several
                ranks holds a single head.
            tp_rank: This worker's tensor-parallel rank.
            tp_size: The number of tensor-parallel ranks.
            first_layer: The model's index of the pool's first layer.
            total_layers: The layers of the whole model; by default the pool's last is the last.
            groups: The cache groups of a hybrid model. Each layer belongs to exactly one.
            direct: Lets RDMA read straight into the blocks. The planes must view a shareable
                `HostStorage` or a `DeviceStorage`.
        """
        if groups is not None and not (
            isinstance(groups, Sequence) and all(isinstance(group, Group) for group in groups)
        ):
            raise InvalidLayoutError("groups must be a list of kvferry.Group")
        native = self._native.register(
            planes(layers),
            check.optional("kv_heads", kv_heads),
            check.integer("tp_rank", tp_rank),
            check.integer("tp_size", tp_size),
            check.integer("first_layer", first_layer),
            check.optional("total_layers", total_layers),
            None if groups is None else [group._fields() for group in groups],
            bool(direct),
        )
        return Pool(native, self)

    def decline(self, tickets: check.Tickets) -> None:
        """Tells prefill that no rank will pull these tickets. Delivered in the background."""
        self._native.decline(check.tickets(tickets))

    def renew(self, tickets: check.Tickets, lease: float) -> None:
        """Makes these tickets' leases last at least `lease` more seconds, up to their `max_lease`.

        Delivered in the background.
        """
        self._native.renew(check.tickets(tickets), check.duration("lease", lease))

    def close(self) -> None:
        """Ends every offer and pull, and disconnects. No block is touched after this returns."""
        self._native.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Pool:
    """A worker's KV cache, made by `Client.register`.

    A `blocks` argument is a sequence's block table, as a list or an integer array. With groups it
    is one table for each, with None for a hole.

    A `stream` argument names the GPU work that a transfer waits for. It is a CUDA stream, for the
    work queued on it so far, or a CUDA event, for the work before its latest record. Those of
    PyTorch, CuPy and cuda.core are accepted, and an integer is a stream's handle. Without one, a
    pool on a GPU waits for all work queued on that GPU, which CUDA forbids during a graph capture.
    """

    def __init__(self, native: _native.Pool, client: Client) -> None:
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
        key: check.Bytes | None = None,
        stream: object = None,
    ) -> Offer:
        """Offers a sequence, and returns at once.

        Args:
            blocks: The sequence's block table.
            tokens: Its final length.
            fingerprint: A hash of all that decides the KV. A pull must give an equal one.
            lease: Seconds for which the offer holds its blocks unless it is renewed.
            max_lease: Seconds after which renewals stop: 900, or `lease` if that is longer.
            ready: With False, nothing is read until `Offer.advance` says so.
            key: An unguessable secret to use in place of a random one.
            stream: The stream that fills the blocks, or an event recorded after it has.
        """
        native = self._native.offer(
            check.tables(blocks),
            check.integer("tokens", tokens),
            check.binary("fingerprint", fingerprint),
            check.duration("lease", lease),
            None if max_lease is None else check.duration("max_lease", max_lease),
            bool(ready),
            None if key is None else check.binary("key", key),
            *_streams.stream_or_event(stream),
        )
        return Offer(native, self)

    def pull(
        self,
        tickets: check.Tickets,
        blocks: check.Blocks,
        tokens: int | None = None,
        fingerprint: check.Bytes = b"",
        skip_tokens: int = 0,
        timeout: float = 30.0,
        stream: object = None,
        priority: int = 0,
    ) -> Pull:
        """Starts to pull a sequence, and returns at once.

        What can be checked here is refused here, and the rest through `Pull.wait`. A refused pull
        writes nothing.

        Args:
            tickets: Those of all prefill ranks, in any order. Each gives the part held here.
            blocks: Where the sequence goes, the skipped prefix included.
            tokens: Takes only this many first tokens, and refuses a shorter offer.
            fingerprint: Must equal the offer's.
            skip_tokens: Leaves this many first tokens as they are.
            timeout: Seconds after which the pull fails.
            stream: The stream that last used the blocks, or an event recorded after that use.
            priority: From -128 to 127. A source serves higher ones first, and equal
                ones in order of arrival, except that a much shorter pull passes a long one.
        """
        native = self._native.pull(
            check.tickets(tickets),
            check.tables(blocks),
            check.optional("tokens", tokens),
            check.binary("fingerprint", fingerprint),
            check.integer("skip_tokens", skip_tokens),
            check.duration("timeout", timeout),
            check.integer("priority", priority, 127, -128),
            *_streams.stream_or_event(stream),
        )
        return Pull(native, self)

    def close(self) -> None:
        """Ends the pool's offers and pulls, and lets go of its arrays.

        Each offer and pull reports when its own blocks are free.
        """
        self._native.close()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
