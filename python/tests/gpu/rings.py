"""Asks the agents which rings carried a test's bytes, so that no fallback passes unnoticed."""

import contextlib

from harness import eventually


class Rings:
    def __init__(self, agents):
        self._agents = agents
        self._before = self._totals()

    def carried(self, *pulls, source="device", target="device"):
        """Asserts that these are the stats of all pulls so far, and that they took these rings."""
        assert {stats.path for stats in pulls} == {"staged"}
        size = sum(stats.bytes for stats in pulls)
        expected = [{source: size}, {target: size}]
        # An agent may count a transfer just after its worker has seen it end.
        with contextlib.suppress(AssertionError):
            eventually(lambda: self._moved() == expected, 5)
        assert self._moved() == expected

    def _totals(self):
        return [agent.status()["moved_through"] for agent in self._agents]

    def _moved(self):
        return [
            {ring: total - before[ring] for ring, total in now.items() if total != before[ring]}
            for before, now in zip(self._before, self._totals(), strict=True)
        ]
