"""Counts what the connector does, for vLLM's metrics and its periodic log line."""

import logging
import statistics
import time
from collections import Counter
from typing import Any

# Under vLLM's logger, so that it takes vLLM's level and format.
logger = logging.getLogger("vllm.kvferry")

RECOMPUTES = {
    "no_params": "it came with no kv_transfer_params; the router should pass on prefill's",
    "prefill_unavailable": "prefill's agent is down or draining",
    "agent_unavailable": "this server's agent is down or draining",
    "not_offered": "prefill has not offered its prompt",
}
"""Why a decode server computes a prompt without trying to load it."""
_WARN_EVERY = 60.0


class Tally:
    """Its data are plain values, since vLLM sends them to another process."""

    def __init__(self) -> None:
        self._data: dict[str, Any] = {}
        self._levels: dict[str, int] = {}
        self._warned: dict[str, float] = {}

    def count(self, name: str, label: str, amount: int = 1) -> None:
        self._data.setdefault(name, Counter())[label] += amount

    def loaded(self, tokens: int, size: int, seconds: float) -> None:
        self.count("loads", "ok")
        self.count("loaded", "tokens", tokens)
        self.count("loaded", "bytes", size)
        self._data.setdefault("seconds", []).append(seconds)

    def recomputed(self, request_id: str, reason: str) -> None:
        self.count("recomputes", reason)
        now = time.monotonic()
        if now >= self._warned.get(reason, now):
            self._warned[reason] = now + _WARN_EVERY
            logger.warning(
                "kvferry: computing request %r here (%s), as %s. This is logged once a minute",
                *(request_id, reason, RECOMPUTES[reason]),
            )

    def take(self, **levels: int) -> dict[str, Any]:
        """What has happened since the last call, and the `levels` if any has changed."""
        data, self._data = self._data, {}
        if levels != self._levels:
            data["levels"] = self._levels = levels
        return {name: it if isinstance(it, list) else dict(it) for name, it in data.items()}


def merge(earlier: dict[str, Any], later: dict[str, Any]) -> None:
    """Adds to `earlier`, and leaves `later` for vLLM's other loggers."""
    for name, value in later.items():
        if name == "seconds":
            earlier.setdefault(name, []).extend(value)
        elif name == "levels":
            earlier[name] = value
        else:
            earlier[name] = dict(Counter(earlier.get(name, {})) + Counter(value))


def summary(data: dict[str, Any]) -> dict[str, int | float]:
    loaded, seconds = data.get("loaded", {}), data.get("seconds")
    line: dict[str, int | float] = {}
    for name in ("loads", "offers", "recomputes"):
        line |= {f"kvferry {name} {label}": n for label, n in sorted(data.get(name, {}).items())}
    if seconds:
        line["loaded tokens"] = loaded.get("tokens", 0)
        line["loaded MB"] = round(loaded.get("bytes", 0) / 1e6, 1)
        line["median load ms"] = round(statistics.median(seconds) * 1e3, 1)
        line["longest load ms"] = round(max(seconds) * 1e3, 1)
    levels = data.get("levels", {})
    return line | {f"kvferry {name.replace('_', ' ')}": level for name, level in levels.items()}
