"""Tracks which engine steps use which blocks, so that a transfer waits for no other step.

vLLM queues steps on the GPU ahead of time, and numbers none of them for its connectors. Here they
are numbered from 1. Each worker records a CUDA event, the step's *mark*, just before it queues a
step's forward pass. Mark N thus follows all work of the steps before N, speculative drafts
included, and step N's own zeroing and copying of blocks. A transfer waits for one mark.

A step's output proves too little, since vLLM sends it before the step's drafter has run.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from .layout import NULL_BLOCK, BlockIds, Table
from .messages import Load


class Batch(NamedTuple):
    """What one step does with the cache."""

    requests: Mapping[str, int] = {}
    """Those that it computes, each with its number of new tokens."""
    prepared: Collection[int] = ()
    """Blocks that it zeroes, or copies from or to, before its forward pass."""
    preempted: Collection[str] = ()
    """The requests that have lost their blocks since the step before."""


class Usage:
    """Holds one number for each request that has run and not finished, and one for each block."""

    def __init__(self, tables: Sequence[Table], drafts: bool, pipelined: bool) -> None:
        self._tables = tables
        state = any(table.state for table in tables)
        # A running request gives up a block that has left its window, or that holds an old state,
        # without a word to connectors. A forward pass is done with it by then, but a drafter or a
        # copy of the state may not be.
        self._frees_unseen = state or (drafts and any(table.window for table in tables))
        # A pipeline's earlier stages settle a state only when the sampled tokens come back to them.
        self._writes_late = state and pipelined

        self.step = 0
        """The number of the newest step, and of the newest mark."""
        self._requests: dict[str, int] = {}
        self._blocks: dict[int, int] = {}
        self._any_block = 0

    def begin(self, batch: Batch) -> None:
        self.step += 1
        self._requests.update(dict.fromkeys(batch.requests, self.step + 1))
        self._blocks.update(dict.fromkeys(batch.prepared, self.step))
        # vLLM does not say which blocks a preempted request had.
        if batch.preempted:
            self._any_block = self.step

    def finish(self, request_id: str, owned: BlockIds) -> int:
        """The mark after which the request's blocks hold all that it has computed."""
        mark = self._requests.pop(request_id, None)
        if mark is not None:
            for block in chain.from_iterable(owned):
                self._blocks[block] = max(mark, self._blocks.get(block, 0))
        return self.step + 1 if mark is None or self._writes_late else mark

    def before_load(self, load: Load) -> int:
        """The mark after which no step touches the blocks that a load in the newest step writes."""
        # All cache groups draw on the same blocks, and one that does not move is of unknown kind.
        if self._frees_unseen or len(load.blocks) != len(self._tables):
            return self.step
        return max([self._any_block, *(self._blocks.get(b, 0) for b in self._written(load))])

    def _written(self, load: Load) -> Iterator[int]:
        for table in self._tables:
            after_prefix = load.blocks[table.index][load.skip_tokens // table.block_size :]
            yield from (block for block in after_prefix if block != NULL_BLOCK)
