"""Keys, and the tickets that name offers by them."""

from . import _arguments as check
from . import _native


class Key:
    """A request's key, made by `derive_key`. A pickle of it holds the secret."""

    def __init__(self, secret: bytes, request_id: bytes) -> None:
        self._parts = (secret, request_id)
        _native.check_key(self._parts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self._parts == other._parts

    def __hash__(self) -> int:
        return hash(self._parts)

    def __repr__(self) -> str:
        return f"<kvferry.Key of request {self._parts[1]!r}>"


def derive_key(secret: check.Bytes, request_id: check.Bytes) -> Key:
    """The key of a request that prefill and decode both know by an id, which may be a client's.

    Nobody can work it out without `secret`, at least 16 random bytes that the cluster shares. The
    key can be used again once its offer has ended, as when a router retries under the same id. Two
    prompts can therefore meet under one key, so its offers must have a fingerprint.
    """
    return Key(check.binary("secret", secret), check.binary("request_id", request_id))


def ticket(address: str, key: check.Bytes | Key, *, first_token: int = 0) -> str:
    """The ticket of the offer that the pool at `address` makes, or will make, under `key`.

    A pull needs the offer's `first_token` only to put a sequence together from several offers.
    """
    first_token = check.integer("first_token", first_token)
    return _native.ticket(check.text("address", address), native_key(key), first_token)


def native_key(key: check.Bytes | Key) -> bytes | tuple[bytes, bytes]:
    return key._parts if isinstance(key, Key) else check.binary("key", key)
