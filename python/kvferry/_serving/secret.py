"""Gives decode the secret that prefill derives its keys from, with nothing to configure.

A router that posts a request to both servers at once passes them only an id, which the API's
client may have chosen. Keys are therefore derived from that id and a secret. Prefill keeps its
secret on offer, as an attachment under a key that everybody knows. Agents serve only members of
their cluster, so the address of that offer is of no use to anybody else, and may be published.
"""

import contextlib
import ctypes
import secrets
import threading

import kvferry

SECRET_BYTES = 32
_FINGERPRINT = b"kvferry secret 1"
# It is renewed at every check, so it runs out only in a process that was stopped for this long.
_LEASE = 3600.0
# How soon the secret is on offer again after the agent's restart: well within a pull's wait of 2 s.
_CHECK_EVERY = 0.25


def _key() -> "kvferry.Key":
    """A derived key, since a plain one could not be offered again after the agent's restart."""
    return kvferry.derive_key(b"known to everybody", "secret")


def _tiny_pool(client: kvferry.Client) -> kvferry.Pool:
    """An attachment travels with at least one token, so there must be a pool that holds one."""
    memory = ctypes.create_string_buffer(64)
    size = len(memory)
    plane = kvferry.plane(
        ctypes.addressof(memory), (1, 1, 1, size), (size, size, size, 1), "uint8", owner=memory
    )
    return client.register([(plane,)])


class SecretKeeper:
    """Keeps `secret`, by default a random one, on offer at `address` until it is closed.

    `note` is anything else that members of the cluster should learn with it.
    """

    def __init__(
        self, client: kvferry.Client, secret: bytes | None = None, note: bytes = b""
    ) -> None:
        self.secret = secrets.token_bytes(SECRET_BYTES) if secret is None else secret
        if len(self.secret) != SECRET_BYTES:
            raise kvferry.InvalidArgumentError(f"a secret must have {SECRET_BYTES} bytes")
        self._note = note
        self._pool = _tiny_pool(client)
        self.address = self._pool.address
        self._offer = self._new_offer()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="kvferry-secret", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._pool.close()

    def _new_offer(self) -> kvferry.Offer:
        return self._pool.offer(
            [0],
            1,
            _FINGERPRINT,
            lease=_LEASE,
            max_lease=24 * _LEASE,
            key=_key(),
            readers=None,
            attachment=self.secret + self._note,
        )

    def _keep(self) -> None:
        while not self._closed.wait(_CHECK_EVERY):
            with contextlib.suppress(kvferry.Error):
                if self._offer.done():
                    self._offer = self._new_offer()
                else:
                    self._offer.renew(_LEASE)


class SecretReader:
    """Fetches secrets from keepers. Any number of fetches may run at once."""

    def __init__(self, client: kvferry.Client) -> None:
        self._pool = _tiny_pool(client)

    def start(self, address: str, timeout: float = 5.0) -> kvferry.Pull:
        """Starts a fetch, and returns at once. Give the pull's stats to `unpack`."""
        ticket = kvferry.ticket(address, _key())
        return self._pool.pull(ticket, [0], 1, _FINGERPRINT, timeout=timeout)

    @staticmethod
    def unpack(stats: kvferry.PullStats) -> tuple[bytes, bytes]:
        """The keeper's secret and its note."""
        if len(stats.attachment) < SECRET_BYTES:
            raise kvferry.ProtocolError("the offer that should hold a secret holds none")
        return stats.attachment[:SECRET_BYTES], stats.attachment[SECRET_BYTES:]

    def close(self) -> None:
        self._pool.close()
