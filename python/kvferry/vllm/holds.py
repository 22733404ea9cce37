"""Keeps the blocks of open offers from being overwritten.

vLLM can delay the freeing of a request's blocks, but then steps its engine without pause. So the
connector lets each request go, and takes references of its own in vLLM's block pool:

- A *held* offer is one that a decoder is expected to take. Its blocks are not free.
- A *kept* offer is one that may save work later. Its blocks count as free, and are the last to be
  given out. When vLLM gives one out, the workers revoke the offer before that step writes to it.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .layout import NULL_BLOCK, BlockIds, Table
from .messages import Send, Step

# A quarter of the transfers that the library lets a worker have open.
_MOST_KEPT = 4096
# The scheduler ends a kept offer on time, so that the agent does not count it as one that expired.
_GRACE = 60.0


@dataclass(eq=False)
class Hold:
    """One offer, which every worker makes."""

    number: int
    send: Send
    on_end: Callable[["Hold"], None]
    blocks: list[Any] = field(default_factory=list)
    """vLLM's own objects."""
    pinned: bool = False
    revoked: bool = False
    deadline: float = 0.0
    ends: list[str] = field(default_factory=list)
    """Why it has ended in each worker that has reported."""

    @property
    def outcome(self) -> str:
        """The first trouble, if there was any."""
        return min(self.ends, key=lambda end: (end == "released", end == "declined"))


class Holds:
    """`pool` is vLLM's `BlockPool`, and `step` gives the step that is being put together."""

    def __init__(
        self,
        pool: Any,
        tables: Sequence[Table],
        workers: int,
        keep_fraction: float,
        step: Callable[[], Step],
    ) -> None:
        self._pool = pool
        self._tables = tables
        self._workers = workers
        self._budget = int(keep_fraction * len(pool.blocks))
        self._step = step
        self._numbers = itertools.count()
        self._open: dict[int, Hold] = {}
        self._pins: Counter[int] = Counter()
        # Oldest first.
        self._kept: dict[int, Hold] = {}
        self._to_loosen: list[Hold] = []
        self._keepers: dict[int, set[Hold]] = {}

    @property
    def held_blocks(self) -> int:
        return len(self._pins)

    @property
    def kept_blocks(self) -> int:
        return len(self._keepers)

    @property
    def awaits_workers(self) -> bool:
        """Whether any offer is open that is not merely kept."""
        return len(self._open) > len(self._kept) or bool(self._to_loosen)

    def offer(self, send: Send, on_end: Callable[[Hold], None] = lambda _: None) -> Hold:
        hold = Hold(next(self._numbers), send, on_end)
        self._open[hold.number] = hold
        self._step().sends[hold.number] = send
        if send.blocks is not None:
            self.pin(hold, send.blocks)
        return hold

    def keep(self, send: Send, on_end: Callable[[Hold], None] = lambda _: None) -> Hold | None:
        """Offers blocks that give way to new work, unless they alone are past the budget."""
        if len(self._ids(send.blocks or ())) > self._budget:
            return None
        hold = self.offer(replace(send, lease=send.lease + _GRACE, optional=True), on_end)
        hold.deadline = time.monotonic() + send.lease
        self._kept[hold.number] = hold
        self._to_loosen.append(hold)
        for block in hold.blocks:
            self._keepers.setdefault(block.block_id, set()).add(hold)
        while len(self._keepers) > self._budget or len(self._kept) > _MOST_KEPT:
            self.revoke(next(iter(self._kept.values())))
        return hold

    def pin(self, hold: Hold, blocks: BlockIds) -> None:
        """Until this, a streamed offer relies on its running request to hold the blocks."""
        ids = self._ids(blocks)
        hold.blocks, hold.pinned = [self._pool.blocks[block] for block in ids], True
        self._pool.touch(hold.blocks)
        self._pins.update(ids)

    def is_open(self, hold: Hold) -> bool:
        return hold.number in self._open and not hold.revoked

    def revoke(self, hold: Hold) -> None:
        """The workers revoke it before the next step touches any block."""
        if not self.is_open(hold):
            return
        hold.revoked = True
        self._forget(hold)
        step = self._step()
        step.chunks.pop(hold.number, None)
        if step.sends.pop(hold.number, None):
            hold.ends.append("revoked")
            self._end(hold)
        else:
            step.revokes.append(hold.number)

    def ended(self, number: int, end: str) -> None:
        """One worker no longer reads the offer's blocks."""
        hold = self._open[number]
        hold.ends.append(end)
        if len(hold.ends) == self._workers:
            self._end(hold)

    def tidy(self) -> None:
        """Call it once a step, after vLLM has scheduled it."""
        now = time.monotonic()
        # Offers of two lifetimes may be mixed, so one may outlive its time by the grace.
        while self._kept and (oldest := next(iter(self._kept.values()))).deadline <= now:
            self.revoke(oldest)
        waiting, self._to_loosen = self._to_loosen, []
        for hold in filter(self.is_open, waiting):
            # If the request let go of a block after us, vLLM would give it out first of all.
            if any(block.block_hash is None and block.ref_cnt > 1 for block in hold.blocks):
                self._to_loosen.append(hold)
            else:
                self._pool.unpin_blocks(self._unpin(hold), self._reused)

    def _reused(self, block: Any) -> None:
        for hold in list(self._keepers.get(block.block_id, ())):
            self.revoke(hold)

    def _end(self, hold: Hold) -> None:
        del self._open[hold.number]
        self._forget(hold)
        # This may offer the blocks again, so it comes before they are freed.
        hold.on_end(hold)
        if hold.pinned:
            self._pool.free_blocks(self._unpin(hold))

    def _unpin(self, hold: Hold) -> list[Any]:
        """The blocks from last to first, as a prompt's start is the likeliest to be used again."""
        hold.pinned = False
        for block in hold.blocks:
            self._pins[block.block_id] -= 1
            if not self._pins[block.block_id]:
                del self._pins[block.block_id]
        return hold.blocks[::-1]

    def _forget(self, hold: Hold) -> None:
        if self._kept.pop(hold.number, None):
            for block in hold.blocks:
                self._keepers[block.block_id].remove(hold)
                if not self._keepers[block.block_id]:
                    del self._keepers[block.block_id]

    def _ids(self, blocks: BlockIds) -> list[int]:
        moved = (table.moved(blocks[table.index]) for table in self._tables)
        return list(dict.fromkeys(it for table in moved for it in table if it != NULL_BLOCK))
