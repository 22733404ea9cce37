"""Which step's mark each of the connector's transfers waits for."""

import pytest

from kvferry.vllm.layout import Table
from kvferry.vllm.marks import Marks
from kvferry.vllm.messages import Load
from kvferry.vllm.usage import Batch, Usage

FULL, WINDOW, STATE = Table(0, 16), Table(0, 16, window=20), Table(0, 16, state=True)


def after(*batches, table=FULL, drafts=False, pipelined=False):
    usage = Usage([table], drafts, pipelined)
    for batch in batches:
        usage.begin(Batch(batch.split()))
    return usage


def load(*blocks, skip_tokens=0):
    return Load(None, blocks, 40, skip_tokens)


def test_an_offer_follows_the_last_step_that_ran_its_request():
    usage = after("a b", "a b", "b", "")
    assert usage.finish("a", []) == 3
    assert usage.finish("b", []) == 4


def test_an_offer_of_a_request_that_was_never_seen_to_run_follows_every_step():
    assert after("a", "a").finish("b", []) == 3


@pytest.mark.parametrize(("pipelined", "mark"), [(False, 2), (True, 4)])
def test_a_state_in_a_pipeline_is_offered_after_every_step(pipelined, mark):
    assert after("a", "b", "b", table=STATE, pipelined=pipelined).finish("a", []) == mark


def test_a_load_follows_the_last_step_of_each_former_owner_of_its_blocks():
    usage = after("a b c", "b c", "c")
    usage.finish("b", [[2, 3]])
    usage.finish("a", [[1, 2]])
    usage.begin(Batch(["c"]))
    marks = [usage.before_load(load(blocks)) for blocks in ([7, 8], [7, 1], [2], [1, 3])]
    assert marks == [0, 2, 3, 3]


def test_a_load_does_not_wait_for_blocks_that_it_leaves_alone():
    usage = after("a", table=WINDOW)
    usage.finish("a", [[0, 1]])
    usage.begin(Batch())
    assert usage.before_load(load([0, 7, 8])) == 0
    assert usage.before_load(load([1, 7, 8], skip_tokens=16)) == 0
    assert usage.before_load(load([1, 7, 8], skip_tokens=15)) == 2


def test_a_load_follows_the_zeroing_or_copying_of_its_blocks():
    usage = after("a", "a")
    usage.begin(Batch(["a"], prepared=[5]))
    usage.begin(Batch(["a"], prepared=[6]))
    assert [usage.before_load(load([block])) for block in (4, 5, 6)] == [0, 3, 4]


def test_a_load_into_any_block_follows_the_steps_before_a_preemption():
    usage = after("a b", "a b")
    usage.begin(Batch(["a"], preempted=["b"]))
    usage.begin(Batch(["a"]))
    assert usage.before_load(load([9])) == 3


@pytest.mark.parametrize(
    ("table", "drafts", "mark"),
    [(FULL, True, 0), (WINDOW, False, 0), (WINDOW, True, 2), (STATE, False, 2)],
)
def test_a_load_follows_every_step_where_blocks_in_use_are_freed_unseen(table, drafts, mark):
    assert after("a", "a", table=table, drafts=drafts).before_load(load([9])) == mark


def test_a_load_follows_every_step_beside_a_group_that_does_not_move():
    assert after("a", "a").before_load(load([9], [10])) == 2


def test_a_mark_that_is_missing_gives_a_later_one():
    events = iter(range(2, 2000, 2))
    marks = Marks(lambda: next(events))
    for step in range(2, 2000, 2):
        marks.record(step)
    assert [marks.event(mark) for mark in (1990, 1991, 1998)] == [1990, 1992, 1998]
    assert 1800 < marks.event(2) < 1990
