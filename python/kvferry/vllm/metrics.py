"""Puts a `Tally`'s data on vLLM's `/metrics` and in its periodic log line."""

import copy
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from . import tally

_SECONDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120
# Each has its label, its help, and the values that are shown from the start.
_LABELLED = {
    "loads": ("outcome", "Loads that have ended: ok, or the kind of error.", ["ok"]),
    "offers": ("outcome", "Offers of prompts that have ended.", ["released", "expired"]),
    "recomputes": ("reason", "Prompts computed here with no attempt to load.", tally.RECOMPUTES),
}
_LEVELS = {
    "held_blocks": "Blocks that are held until decode has taken them.",
    "kept_blocks": "Free blocks that are on offer for retries and next turns.",
    "agent_available": "1 unless one of this server's agents is down or draining.",
}


@dataclass
class Stats(KVConnectorStats):  # type: ignore[misc]
    def reset(self) -> None:
        self.data: dict[str, Any] = {}

    def aggregate(self, other: "Stats") -> "Stats":
        tally.merge(self.data, other.data)
        return self

    def reduce(self) -> dict[str, int | float]:
        return tally.summary(self.data)

    def is_empty(self) -> bool:
        return not self.data

    @classmethod
    def of(cls, data: dict[str, Any] | None) -> "Stats":
        stats = cls()
        stats.data = copy.deepcopy(data or {})
        return stats


class Metrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)

        def make(kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
            return kind(f"vllm:kvferry_{name}", text, [*self._labelnames, *labels], **options)

        self._counts = {
            name: make(self._counter_cls, name, text, label)
            for name, (label, text, _) in _LABELLED.items()
        }
        self._loaded = {
            unit: make(self._counter_cls, f"loaded_{unit}", f"The {unit} of successful loads.")
            for unit in ("tokens", "bytes")
        }
        self._levels = {
            name: make(self._gauge_cls, name, text, multiprocess_mode="mostrecent")
            for name, text in _LEVELS.items()
        }
        text = "Time of a successful load, including any wait for prefill."
        self._seconds = make(self._histogram_cls, "load_seconds", text, buckets=_SECONDS)

        # A series that first appears with its first event has no rate for that event.
        start = {name: dict.fromkeys(shown, 0) for name, (_, _, shown) in _LABELLED.items()}
        start["loaded"] = dict.fromkeys(self._loaded, 0)
        start["levels"] = dict.fromkeys(_LEVELS, 0) | {"agent_available": 1}
        for engine, labels in self.per_engine_labelvalues.items():
            self._seconds.labels(*labels)
            self.observe(start, engine)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        data, labels = transfer_stats_data, self.per_engine_labelvalues[engine_idx]
        for name, counter in self._counts.items():
            for label, count in data.get(name, {}).items():
                counter.labels(*labels, label).inc(count)
        for unit, amount in data.get("loaded", {}).items():
            self._loaded[unit].labels(*labels).inc(amount)
        for name, level in data.get("levels", {}).items():
            self._levels[name].labels(*labels).set(level)
        for seconds in data.get("seconds", ()):
            self._seconds.labels(*labels).observe(seconds)
