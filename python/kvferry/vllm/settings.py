"""The connector's options, from `kv_connector_extra_config`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from .. import _arguments as check
from ..errors import InvalidArgumentError

_MAY_BE_ZERO = "agent_wait", "retry_window"


@dataclass(frozen=True)
class Settings:
    socket: str | None = None
    """The agent's socket, on every node of this server."""
    agent_wait: float = 600.0
    """Seconds for which a server that starts waits for its agent."""
    lease: float = 30.0
    """Seconds for which prefill holds blocks without word from decode."""
    max_lease: float = 900.0
    """Seconds after which prefill frees them although decode still queues the request."""
    timeout: float = 30.0
    """Seconds after which a load fails."""
    model_id: str | None = None
    """Names the weights in the fingerprint, in place of the model's path and revision."""
    stream: bool = False
    """Offers a prompt while it is computed, and tells routers to post to both servers at once."""
    retry_window: float = 30.0
    """Seconds for which a prompt that one decoder has taken stays on offer for another."""
    keep_fraction: float = 0.5
    """How much of the cache may be on offer for retries and next turns."""
    legacy_layout: bool = False
    """Describes every cache as the first release did, to work with its servers."""

    # These have the names and meanings that they have for NixlConnector.
    bidirectional_kv_xfer: bool = False
    """Decode offers finished conversations, and prefill loads them for their next turn."""
    decoder_kv_blocks_ttl: float = 480.0
    """Seconds for which decode offers them."""
    kv_recompute_threshold: int = 64
    """Prefill computes fewer tokens of history than this, rather than load them."""

    @classmethod
    def parse(cls, extra: Mapping[str, Any]) -> "Settings":
        defaults = {field.name: field.default for field in fields(cls)}
        for name, value in extra.items():
            if name not in defaults:
                raise InvalidArgumentError(
                    f"kv_connector_extra_config has {name!r}, which KvferryConnector does not "
                    f"know; its options are {', '.join(defaults)}"
                )
            _check(name, value, defaults[name])
        return cls(**extra)


def _check(name: str, value: Any, default: object) -> None:
    if default is None:
        check.text(name, value)
    elif isinstance(default, bool):
        if not isinstance(value, bool):
            raise InvalidArgumentError(f"{name} is {check.shown(value)}; give true or false")
    elif isinstance(default, int):
        check.integer(name, value)
    elif name == "keep_fraction":
        if not isinstance(value, int | float) or not 0 <= value <= 1:
            raise InvalidArgumentError(f"{name} is {check.shown(value)}; give a number from 0 to 1")
    elif not check.duration(name, value) and name not in _MAY_BE_ZERO:
        raise InvalidArgumentError(f"{name} is {value}; give more than 0 seconds")
