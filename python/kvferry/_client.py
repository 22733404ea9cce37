"""A worker's connection to its agent, and the description of its cache."""

import atexit
import os
import time
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from . import _arguments as check
from . import _native
from ._planes import planes
from ._pool import Pool
from .errors import AgentUnavailableError, InvalidArgumentError, InvalidLayoutError

_CLIENTS: "weakref.WeakSet[Client]" = weakref.WeakSet()
# A wait for the agent answers Ctrl-C this often.
_SLICE = 0.25


@atexit.register
def _close_clients() -> None:
    """No copy may be running when the interpreter tears down array libraries and CUDA."""
    for client in list(_CLIENTS):
        client.close()
    _native.flush_log()


def default_socket_path() -> Path:
    """`$KVFERRY_SOCKET`, else `$XDG_RUNTIME_DIR/kvferry.sock`, else a path under /tmp."""
    return _native.default_socket_path()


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
    _: KW_ONLY
    tokens_per_entry: int = 1
    """For a compressed cache. The planes' token axis counts entries; calls still count tokens."""
    circular: int | None = None
    """For a buffer that keeps token `t` in row `t % circular` of its table's blocks."""
    state: bool = False
    """For a recurrent state `[blocks, heads, rows, dim]`, whose table names one block."""
    replicated: bool = False
    """Every rank holds all of the heads, as for the index of sparse attention."""
    cp_divides: Literal["tokens", "heads", "nothing"] | None = None
    """What context-parallel ranks divide: by default tokens, and of a state or buffer nothing."""

    def _fields(self) -> dict[str, object]:
        if not isinstance(self.layers, Iterable):
            raise InvalidLayoutError("a group's layers must be a list of indices")
        return {
            "layers": [check.integer("a group's layer", layer, 1023) for layer in self.layers],
            "kv_heads": check.optional("kv_heads", self.kv_heads),
            "window": check.optional("window", self.window),
            "opaque": check.label("opaque", self.opaque),
            "tokens_per_entry": check.integer("tokens_per_entry", self.tokens_per_entry),
            "circular": check.optional("circular", self.circular),
            "state": bool(self.state),
            "replicated": bool(self.replicated),
            "cp_divides": check.label("cp_divides", self.cp_divides),
        }


class Client:
    """A worker's connection to the `kvferry agent` on its node.

    Connect once, and then `register` the KV cache to get a `Pool`. Any thread may use the client,
    but a forked child must make its own.

    If the agent dies, every offer and pull ends. The client reconnects by itself, and until it
    has, calls raise `AgentUnavailableError`.

    Args:
        socket_path: The agent's Unix socket; by default `default_socket_path()`.
        wait: Seconds to wait for an agent that has not started yet.
    """

    def __init__(
        self, socket_path: str | os.PathLike[str] | None = None, *, wait: float = 0.0
    ) -> None:
        if not isinstance(socket_path, str | os.PathLike | None):
            raise InvalidArgumentError(f"socket_path is {check.shown(socket_path)}; give a path")
        path = default_socket_path() if socket_path is None else socket_path
        self._native = _connect(path, check.duration("wait", wait).total_seconds())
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
        *,
        cp_rank: int = 0,
        cp_size: int = 1,
        cp_interleave: int | Literal["split"] | None = None,
    ) -> Pool:
        """Registers the memory of a KV cache, so that its blocks can be offered or pulled into.

        The other arguments say which part of the model this worker holds. Their defaults describe
        a whole, unsharded model.

        Args:
            layers: The arrays of each layer, which are called planes: `[(k, v), ...]`, or
                `[(latent,), ...]` for MLA. Each plane is a NumPy or DLPack array, or a
                `kvferry.plane`, of shape `[blocks, heads, tokens, dim]` with any strides. It is
                never copied, and is kept alive while the pool is registered.
            kv_heads: The KV heads of the whole model; 1 for MLA. Required when one of several
                ranks holds a single head.
            tp_rank: This worker's tensor-parallel rank.
            tp_size: The number of tensor-parallel ranks.
            first_layer: The model's index of the pool's first layer.
            total_layers: The number of layers in the whole model. By default, the model ends
                with this pool's last layer.
            groups: The cache groups of a hybrid model. Each layer belongs to exactly one.
            direct: Lets RDMA read straight into the blocks. The planes must view a shareable
                `HostStorage` or a `DeviceStorage`.
            cp_rank: This worker's rank among the context-parallel ones that have its `tp_rank`.
            cp_size: The number of context-parallel ranks. A rank's blocks hold only its own
                tokens, in order.
            cp_interleave: How many consecutive tokens a context-parallel rank gets before the
                next rank's turn, or "split" if each holds one stretch of the sequence. Required
                with several such ranks.
        """
        if groups is not None and not (
            isinstance(groups, Sequence) and all(isinstance(group, Group) for group in groups)
        ):
            raise InvalidLayoutError("groups must be a list of kvferry.Group")
        if check.integer("cp_size", cp_size) > 1 and cp_interleave is None:
            raise InvalidLayoutError(
                f"say how the {cp_size} context-parallel ranks divide a sequence: give "
                'cp_interleave the tokens that each gets in its turn, or "split"'
            )
        turn = None if cp_interleave == "split" else check.optional("cp_interleave", cp_interleave)
        fields: dict[str, object] = {
            "kv_heads": check.optional("kv_heads", kv_heads),
            "tp_rank": check.integer("tp_rank", tp_rank),
            "tp_size": check.integer("tp_size", tp_size),
            "cp_rank": check.integer("cp_rank", cp_rank),
            "cp_size": cp_size,
            "cp_interleave": turn,
            "first_layer": check.integer("first_layer", first_layer),
            "total_layers": check.optional("total_layers", total_layers),
            "groups": None if groups is None else [group._fields() for group in groups],
            "direct": bool(direct),
        }
        return Pool(self._native.register(planes(layers), fields), self)

    def available(self) -> bool:
        """Whether offers and pulls can start now.

        It is False while the agent is absent, frozen or shutting down. This does no I/O, so a
        scheduler can call it at every step.
        """
        return self._native.available()

    def decline(self, tickets: check.Tickets, *, reader: str | None = None) -> None:
        """Tells prefill that decode will not pull these tickets, so it need not hold their blocks.

        If several decode engines share an offer, `reader` names the one that declines, as in
        `Pool.pull`. This returns at once, and the message is delivered in the background.
        """
        self._native.decline(check.tickets(tickets), check.label("reader", reader))

    def renew(self, tickets: check.Tickets, lease: float) -> None:
        """Asks prefill to hold these tickets' blocks for at least `lease` seconds from now.

        Use it while a request waits in decode's queue. No offer is held beyond its `max_lease`.
        This returns at once, and the message is delivered in the background.
        """
        self._native.renew(check.tickets(tickets), check.duration("lease", lease))

    def close(self) -> None:
        """Ends every offer and pull, and disconnects. No block is touched after this returns."""
        self._native.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _connect(path: str | os.PathLike[str], wait: float) -> _native.Client:
    deadline = time.monotonic() + wait
    while True:
        left = max(0.0, deadline - time.monotonic())
        try:
            return _native.Client(path, timedelta(seconds=min(left, _SLICE)))
        except AgentUnavailableError:
            if time.monotonic() >= deadline:
                raise
