"""Reads and writes `kv_transfer_params` and request ids.

Both come from API clients, and may hold anything. Nothing here is trusted: a load succeeds only if
the offer's fingerprint equals the one that the loading server works out from its own request.

Routers that do not copy the params whole keep only NixlConnector's fields, so all that another
server must know of this one travels in `remote_engine_id`.
"""

import base64
import json
import re
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from .._arguments import MAX_LAYERS, MAX_TICKETS
from .._keys import Key, derive_key, ticket
from .._serving import hashing
from ..errors import Error

TICKETS = "kvferry_tickets"
UNAVAILABLE = "kvferry_unavailable"
"""Says why prefill offers nothing."""
NO_AGENT = "agent_unavailable"
"""Also stands for the engine's id then, which is all that reaches decode through some routers."""

_TICKET_LENGTH = 512
_PEER_PREFIX = "kvferry1_"
_PEER_LENGTH = 1 << 18
# Connectors' params nest a few levels, and pickle fails at some hundreds.
_DEPTH = 32


@dataclass(frozen=True)
class Peer:
    """A server that offers, as it describes itself."""

    addresses: list[str]
    layers: int
    draft: str = ""
    last_tokens: int = 1
    shortens: bool = False
    streams: bool = False
    secret: str = field(default="", repr=False)

    def identity(self) -> dict[str, Any]:
        text = base64.urlsafe_b64encode(json.dumps(vars(self)).encode()).decode()
        return identity(_PEER_PREFIX + text, len(self.addresses))

    @classmethod
    def read(cls, params: dict[str, Any]) -> "Peer | None":
        text = params.get("remote_engine_id")
        if not (isinstance(text, str) and text.startswith(_PEER_PREFIX)):
            return None
        try:
            found = json.loads(base64.urlsafe_b64decode(text[len(_PEER_PREFIX) : _PEER_LENGTH]))
            peer = cls(**{each.name: found[each.name] for each in fields(cls)})
        except (KeyError, RecursionError, TypeError, ValueError):
            return None
        types = [type(value) for value in vars(peer).values()]
        sound = types == [list, int, str, int, bool, bool, str] and strings(peer.addresses)
        return peer if sound and 0 <= peer.layers <= MAX_LAYERS else None

    def key(self, base: str, place: int, fingerprint: bytes) -> Key:
        """The key of a prompt whose ticket cannot be passed on. Two prompts never share one."""
        return derive_key(self.secret, hashing.digest([base, place, fingerprint.hex()]))

    def tickets(self, key: bytes | Key) -> tuple[str, ...]:
        """None at all if an address is malformed."""
        try:
            return tuple(ticket(address, key) for address in self.addresses)
        except Error:
            return ()


def identity(engine_id: str, ranks: int) -> dict[str, Any]:
    """Routers ask for a host and a port too, but only pass them on."""
    where = {"remote_host": "kvferry.invalid", "remote_port": 1}
    return {"remote_engine_id": engine_id, **where, "tp_size": ranks}


def spare_key(tickets: tuple[str, ...]) -> bytes:
    """The key under which a prompt is offered again once these tickets are used up."""
    return hashing.digest(["spare", tickets])


class Name(NamedTuple):
    """The parts of one of vLLM's request ids."""

    family: str
    """The same for all samples of one prompt, and for no other request."""
    base: str
    """What a router sent as `X-Request-Id`. It is empty for an API that does not use that."""
    place: int
    """The prompt's index in a completion request that has several."""

    @classmethod
    def of(cls, request_id: str) -> "Name":
        family = re.sub(r"^\d+_", "", request_id)
        stem = re.sub(r"-[0-9a-f]{8}\Z", "", family)
        if found := re.fullmatch(r"cmpl-(.*)-([0-9]{1,7})", stem, re.DOTALL):
            return cls(family, found[1], int(found[2]))
        found = re.fullmatch(r"(?:chatcmpl|generate-tokens)-(.*)", stem, re.DOTALL)
        return cls(family, found[1] if found else "", 0)


def clean(request: Any) -> dict[str, Any]:
    """The request's params, less what would end the engine."""
    params = request.kv_transfer_params
    if not isinstance(params, dict):
        # vLLM's scheduler goes on to read it as a dict.
        request.kv_transfer_params = None
        return {}
    # vLLM pickles this same dict for its workers.
    for name in [name for name, value in params.items() if _too_deep(value)]:
        del params[name]
    return params


def strings(value: object) -> tuple[str, ...]:
    """Nothing, unless the value is of a type and size that tickets or addresses could have."""
    if not isinstance(value, list) or len(value) > MAX_TICKETS:
        return ()
    plausible = (isinstance(item, str) and len(item) <= _TICKET_LENGTH for item in value)
    return tuple(value) if all(plausible) else ()


def _too_deep(value: object, levels: int = _DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_too_deep(item, levels - 1) for item in items)
