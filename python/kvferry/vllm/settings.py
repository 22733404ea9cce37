"""The connector's options, from `kv_connector_extra_config`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from .. import _arguments as check
from ..errors import InvalidArgumentError


@dataclass(frozen=True)
class Settings:
    socket: str | None = None
    """The agent's socket, on every node of this server."""
    lease: float = 30.0
    """Seconds for which prefill holds blocks without word from decode."""
    max_lease: float = 900.0
    """Seconds after which prefill frees them although decode still queues the request."""
    timeout: float = 30.0
    """Seconds after which a load fails."""
    model_id: str | None = None
    """Names the weights in the fingerprint, in place of the model's path and revision."""

    @classmethod
    def parse(cls, extra: Mapping[str, Any]) -> "Settings":
        known = [field.name for field in fields(cls)]
        for name, value in extra.items():
            if name not in known:
                raise InvalidArgumentError(
                    f"kv_connector_extra_config has {name!r}, which KvferryConnector does not "
                    f"know; its options are {', '.join(known)}"
                )
            if name in ("socket", "model_id"):
                check.text(name, value)
            elif not check.duration(name, value):
                raise InvalidArgumentError(f"{name} is {value}; give more than 0 seconds")
        return cls(**extra)
