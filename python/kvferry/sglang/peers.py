"""Decode's knowledge of prefill servers. Lookups run in threads, so the scheduler never waits."""

import json
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import kvferry

from .._serving.secret import SecretReader
from . import directory

Address = tuple[str, int]

# Requests name the servers, so their number needs a limit.
_REMEMBERED = 1024
_THREADS = 32
_RETRY_AFTER = 0.2


@dataclass(frozen=True)
class Terms:
    """What a prefill server tells members of its cluster, together with its secret."""

    model: dict[str, str]
    """A hash of each fact about the model."""
    layers: int
    lease: float
    dp_size: int
    follows_room: bool
    http_port: int


@dataclass(frozen=True)
class Peer:
    terms: Terms
    ranks: dict[int, tuple[bytes, list[str]]] = field(repr=False)
    """For each data-parallel rank, its secret and the addresses of its pools."""

    def tickets(self, dp_rank: int, room: int) -> list[str]:
        if dp_rank not in self.ranks:
            raise kvferry.InvalidArgumentError(
                f"the request names data-parallel rank {dp_rank} of a prefill server that has "
                f"{self.terms.dp_size}"
            )
        secret, pools = self.ranks[dp_rank]
        key = key_of(secret, room)
        return [kvferry.ticket(pool, key) for pool in pools]


def key_of(secret: bytes, room: int) -> kvferry.Key:
    return kvferry.derive_key(secret, f"sglang room {room}")


def note(terms: Terms, pools: dict[int, list[str]]) -> bytes:
    return json.dumps({"terms": vars(terms), "pools": pools}).encode()


def parse_address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise kvferry.InvalidArgumentError(
            f"the request's bootstrap address is {text[:300]!r}; give the router each prefill "
            "server's bootstrap port"
        )
    return host.strip("[]"), int(port)


class Peers:
    """Only the scheduler's thread may call it."""

    def __init__(self, client: kvferry.Client) -> None:
        self._secrets = SecretReader(client)
        self._threads = ThreadPoolExecutor(_THREADS, "kvferry-lookup")
        self._known: dict[Address, Future[Peer]] = {}

    def find(self, address: Address, stale: "Future[Peer] | None" = None) -> "Future[Peer]":
        """What is known of the server, unless that is `stale` or its lookup has failed."""
        found = self._known.pop(address, None)
        if found is None or found is stale or (found.done() and found.exception()):
            found = self._threads.submit(self._look_up, address)
        self._known[address] = found
        if len(self._known) > _REMEMBERED:
            del self._known[next(iter(self._known))]
        return found

    def locate(self, address: Address, room: int) -> "Future[int | None]":
        """The data-parallel rank that has the room, if one has yet."""
        return self._threads.submit(lambda: directory.ask(address, room=room).get("dp_rank"))

    def _look_up(self, address: Address) -> Peer:
        """Waits a little for a server or an agent that is starting again."""
        deadline = time.monotonic() + directory.TIMEOUT
        while True:
            try:
                return self._fetch(address)
            except (kvferry.RetryableError, kvferry.SourceLostError):
                if time.monotonic() > deadline:
                    raise
            time.sleep(_RETRY_AFTER)

    def _fetch(self, address: Address) -> Peer:
        terms = None
        ranks: dict[int, tuple[bytes, list[str]]] = {}
        for keeper in directory.ask(address).get("keepers", ()):
            secret, text = SecretReader.unpack(self._secrets.start(keeper).wait())
            told = json.loads(text)
            terms = Terms(**told["terms"])
            ranks |= {int(rank): (secret, pools) for rank, pools in told["pools"].items()}
        if terms is None or len(ranks) < terms.dp_size:
            raise kvferry.PeerUnavailableError("the prefill server has not finished starting")
        return Peer(terms, ranks)
