"""The SGLang backend's flow and faults, with real agents but without SGLang."""

import contextlib
import select
import subprocess
import sys
import time
from concurrent.futures import Future

import numpy as np
import pytest

import kvferry
from harness import eventually, same_bytes, start_agents
from kvferry.sglang import receiver as receiving
from kvferry.sglang import sender as sending
from kvferry.sglang.transfer import BOOTSTRAPPING, FAILED, SUCCESS, TRANSFERRING, WAITING
from sglang_ranks import Server, reach, why

ROOM = 77


@pytest.fixture
def servers(agents):
    with contextlib.ExitStack() as stack:

        def start(prefill=None, decode=None):
            first = stack.enter_context(Server(agents[0], **prefill or {}))
            return first, stack.enter_context(Server(agents[1], first, **decode or {}))

        yield start


def allocate(receiver, skip=0):
    """Decode keeps token `t` in slot `32 + t`, and prefill in slot `t`."""
    reach(WAITING, receiver)
    page = receiver.kv_mgr.worker.page_size
    receiver.send_metadata(np.arange(32 + skip, 52, page) // page, 1, [], skip)


def meet(sender, receiver, skip=0):
    allocate(receiver, skip)
    reach(WAITING, sender, beside=[receiver])
    sender.init(0, 2)


def send(sender, start=0, stop=20):
    page = sender.kv_mgr.worker.page_size
    sender.send(np.arange(start, stop, page) // page, [] if stop == 20 else None, stop - start)


def assert_moves(prefill, decode, sender, receiver, skip=0, rank=0):
    decode.cache[:], decode.rows[:] = 0, 0
    expected = decode.cache[0].copy()
    expected[:, :, 32 + skip : 52] = prefill.cache[rank, :, :, skip:20]
    meet(sender, receiver, skip)
    send(sender, 0, 16)
    send(sender, 16)
    reach(SUCCESS, sender, receiver)
    assert same_bytes(decode.cache[0], expected)
    assert same_bytes(decode.rows[0, 1], prefill.rows[rank, 2])
    assert sender.get_transfer_metric().transfer_total_bytes == expected[:, :, skip:20].nbytes
    sender.clear()
    receiver.clear()


@pytest.mark.parametrize(("pages", "skip"), [((1, 16), 16), ((16, 1), 3), ((4, 1), 20)])
def test_decode_takes_what_it_lacks_at_any_page_size(servers, pages, skip):
    prefill, decode = servers({"page": pages[0]}, {"page": pages[1]})
    assert_moves(prefill, decode, prefill.sender(ROOM), decode.receiver(ROOM), skip)


def test_prefill_waits_for_decodes_pages_and_chunks_arrive_before_the_last(servers):
    prefill, decode = servers()
    sender, receiver = prefill.sender(ROOM), decode.receiver(ROOM)
    reach(WAITING, receiver)
    assert sender.poll() == BOOTSTRAPPING
    meet(sender, receiver)
    send(sender, 0, 16)
    eventually(lambda: same_bytes(decode.cache[0, :, :, 32:48], prefill.cache[0, :, :, :16]))
    assert (sender.poll(), receiver.poll()) == (WAITING, TRANSFERRING)


def test_a_room_serves_one_request_after_another(servers):
    prefill, decode = servers()
    for text in "aab":
        sender, receiver = prefill.sender(ROOM, text=text), decode.receiver(ROOM, text=text)
        assert_moves(prefill, decode, sender, receiver)


def test_a_room_in_use_fails_only_the_second_request(servers):
    prefill, decode = servers()
    sender, receiver = prefill.sender(ROOM), decode.receiver(ROOM)
    for second in (prefill.sender(ROOM, text="b"), decode.receiver(ROOM, text="b")):
        assert second.poll() == FAILED
        assert "using this bootstrap_room" in why(second)
    assert_moves(prefill, decode, sender, receiver)


@pytest.mark.parametrize(
    ("text", "model", "cause"),
    [("b", "float16", "fingerprint"), ("a", "bfloat16", "models differ in: dtype")],
)
def test_another_prompt_or_model_is_refused_and_prefill_hears_of_it(servers, text, model, cause):
    prefill, decode = servers({}, {"model": {"dtype": model}})
    sender, receiver = prefill.sender(ROOM), decode.receiver(ROOM, text=text)
    before = decode.cache.copy()
    allocate(receiver)
    reach(FAILED, receiver)
    assert why(receiver).startswith("kvferry fingerprint_mismatch")
    assert cause in why(receiver)
    reach(FAILED, sender)
    assert same_bytes(decode.cache, before)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("steps", range(3))
def test_an_abort_on_either_side_ends_the_other(servers, side, steps, monkeypatch):
    monkeypatch.setattr(receiving, "OFFER_WAIT", 0.2)
    prefill, decode = servers()
    both = sender, receiver = prefill.sender(ROOM), decode.receiver(ROOM)
    if steps:
        meet(sender, receiver)
    if steps == 2:
        send(sender, 0, 16)
    both[side].abort()
    if not steps and side == 0:
        allocate(receiver)
    reach(FAILED, both[1 - side])
    assert both[side].failed_by_requested_abort()
    assert_moves(prefill, decode, prefill.sender(ROOM + 1), decode.receiver(ROOM + 1))


@pytest.mark.parametrize("allocated", [False, True])
def test_prefill_hears_of_an_abort_that_came_before_its_request(servers, allocated):
    prefill, decode = servers()
    receiver = decode.receiver(ROOM)
    if allocated:
        allocate(receiver)
    receiver.abort()
    time.sleep(0.1)
    sender = prefill.sender(ROOM)
    reach(FAILED, sender)
    assert "decode gave the request up" in why(sender)

    receiver = decode.receiver(ROOM)
    sender = prefill.sender(ROOM)
    time.sleep(1)  # The old request would have been declined again by now.
    assert_moves(prefill, decode, sender, receiver)


def test_a_late_rank_fails_if_another_has_given_the_request_up(servers, agents, monkeypatch):
    monkeypatch.setattr(receiving, "OFFER_WAIT", 0.2)
    prefill, decode = servers()
    sender = prefill.sender(ROOM)
    with Server(agents[1], prefill) as other:
        other.receiver(ROOM).abort()
        reach(FAILED, sender)
    receiver = decode.receiver(ROOM)
    allocate(receiver)
    reach(FAILED, receiver)
    assert why(receiver).startswith("kvferry used_up")


def test_decode_waits_for_a_late_prefill_in_a_room_that_was_used(servers, monkeypatch):
    monkeypatch.setattr(receiving, "OFFER_WAIT", 0.05)
    prefill, decode = servers()
    assert_moves(prefill, decode, prefill.sender(ROOM), decode.receiver(ROOM))
    receiver = decode.receiver(ROOM)
    allocate(receiver)
    for _ in range(50):
        assert receiver.poll() == TRANSFERRING
        time.sleep(0.01)
    sender = prefill.sender(ROOM)
    reach(WAITING, sender, beside=[receiver])
    sender.init(0, 2)
    send(sender)
    reach(SUCCESS, sender, receiver)


def test_either_side_may_queue_for_longer_than_the_lease(servers, monkeypatch):
    monkeypatch.setattr(receiving, "OFFER_WAIT", 0.2)
    prefill, decode = servers({"lease": 1})
    receiver = decode.receiver(ROOM)
    allocate(receiver)

    def wait(seconds, *transfers):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            assert FAILED not in [transfer.poll() for transfer in transfers]
            time.sleep(0.01)

    wait(0.5, receiver)
    sender = prefill.sender(ROOM)
    wait(1.2)
    reach(WAITING, sender, beside=[receiver])
    sender.init(0, 2)
    wait(1.2)
    send(sender)
    reach(SUCCESS, sender, receiver)


def test_pages_come_back_after_the_lease_if_decode_vanishes(servers):
    prefill, _ = servers({"lease": 0.2})
    sender = prefill.sender(ROOM)
    sender.init(0, 2)
    send(sender)
    reach(FAILED, sender)
    assert why(sender).startswith("kvferry expired")


def test_a_request_that_only_one_server_gets_times_out(servers):
    prefill, decode = servers({"bootstrap_timeout": 0.2}, {"waiting_timeout": 0.2})
    sender, receiver = prefill.sender(ROOM), decode.receiver(ROOM + 1)
    allocate(receiver)
    for transfer in (sender, receiver):
        reach(FAILED, transfer)
        assert why(transfer).startswith("kvferry timed_out")


def test_the_first_request_after_prefills_restart_succeeds(servers, agents):
    prefill, decode = servers()
    assert_moves(prefill, decode, prefill.sender(ROOM), decode.receiver(ROOM))
    prefill.close()
    with Server(agents[0], port=prefill.port) as again:
        assert_moves(again, decode, again.sender(ROOM), decode.receiver(ROOM))


@pytest.mark.parametrize(
    ("follows", "rank", "named"), [(True, 1, None), (True, 0, None), (False, 0, None), (True, 0, 0)]
)
def test_decode_finds_the_data_parallel_rank(servers, follows, rank, named, monkeypatch):
    monkeypatch.setattr(receiving, "OFFER_WAIT", 0.2)
    prefill, decode = servers({"ranks": 2, "follows_room": follows})
    sender, receiver = prefill.sender(ROOM, rank=rank), decode.receiver(ROOM, dp_rank=named)
    assert_moves(prefill, decode, sender, receiver, rank=rank)


@pytest.mark.parametrize("room", [0, -1, 1 << 63, None, "7", [7]])
def test_a_room_that_sglang_cannot_hold_fails_the_request(servers, room):
    prefill, decode = servers()
    for transfer in (prefill.sender(room), decode.receiver(room)):
        assert transfer.poll() == FAILED
        assert "bootstrap_room must be" in why(transfer)


def test_bad_arguments_fail_the_request_and_raise_nothing(servers):
    prefill, decode = servers()
    assert "bootstrap port" in why(decode.receiver(ROOM, address="127.0.0.1:None"))
    sender, receiver = prefill.sender(ROOM, request_id="é\n\ud800" * 500), decode.receiver(ROOM)
    meet(sender, receiver)
    sender.send(np.arange(1000, 1020), [], 20)
    assert why(sender).startswith("kvferry invalid_blocks")
    reach(FAILED, receiver)
    receiver = decode.receiver(ROOM, dp_rank=5)
    allocate(receiver)
    reach(FAILED, receiver)
    assert "rank 5" in why(receiver)


def test_a_dead_agent_fails_requests_and_raises_nothing(monkeypatch):
    monkeypatch.setattr(sending, "AGENT_WAIT", 0.2)
    with (
        start_agents() as agents,
        Server(agents[0]) as prefill,
        Server(agents[1], prefill) as decode,
    ):
        sender, receiver = prefill.sender(ROOM), decode.receiver(ROOM)
        meet(sender, receiver)
        agents[0].kill()
        reach(FAILED, sender)
        assert why(sender).startswith("kvferry agent_unavailable")
        sender = prefill.sender(ROOM + 1)
        reach(FAILED, sender)
        assert why(sender).startswith("kvferry agent_unavailable")


def test_a_request_waits_for_an_agent_that_is_starting_again(servers, monkeypatch):
    def unavailable(*_, **__):
        raise kvferry.AgentUnavailableError("the pool is being registered with a new agent")

    prefill, decode = servers()
    with monkeypatch.context() as patch:
        patch.setattr(prefill.managers[0].pool, "offer", unavailable)
        sender = prefill.sender(ROOM)
        assert sender.poll() == BOOTSTRAPPING
    assert_moves(prefill, decode, sender, decode.receiver(ROOM))


def test_the_package_imports_no_engine():
    program = (
        "import sys, kvferry.sglang.internals;"
        "assert not {'sglang', 'torch', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def naps(manager, seconds=0):
    """Empty if an idle scheduler would not sleep now, and otherwise whether it was woken."""
    woken = []
    manager.rest.sleep(lambda fd, _: woken.append(select.select([fd], [], [], seconds)[0] == [fd]))
    return woken


def test_an_idle_scheduler_sleeps_only_while_all_its_requests_wait_for_their_caches(servers):
    prefill, decode = servers()
    manager = decode.managers[0]
    sender, receiver = prefill.sender(ROOM), decode.receiver(ROOM)
    assert naps(manager) == naps(manager) == []
    meet(sender, receiver)
    naps(manager)
    assert (receiver.poll(), naps(manager)) == (TRANSFERRING, [False])

    newcomer = decode.receiver(ROOM + 1)
    for _ in range(3):
        assert (newcomer.poll() != TRANSFERRING, naps(manager)) == (True, [])
    newcomer.abort()

    assert naps(prefill.managers[0]) == []
    send(sender)
    for transfer in (receiver, sender):
        assert naps(transfer.kv_mgr, 20) == [True]
        assert transfer.poll() == SUCCESS
        assert naps(transfer.kv_mgr) == naps(transfer.kv_mgr) == []


def test_a_request_that_sglang_loses_stops_pulling(servers):
    prefill, decode = servers()
    sender, receiver = prefill.sender(ROOM), decode.receiver(ROOM)
    meet(sender, receiver)
    del receiver
    reach(FAILED, sender)
    assert "cancelled" in why(sender)


def test_an_abort_between_chunks_is_no_success_on_prefill(servers):
    prefill, decode = servers()
    sender, receiver = prefill.sender(ROOM), decode.receiver(ROOM)
    meet(sender, receiver)
    send(sender, 0, 16)
    receiver.abort()
    sender._offer.wait(20)
    send(sender, 16)
    assert sender.poll() == FAILED
    assert sender.failed_by_requested_abort()


def test_an_aborted_request_is_not_computed_again(servers, monkeypatch):
    _, decode = servers()
    receiver, queued = decode.receiver(ROOM), Future()
    monkeypatch.setattr(decode.managers[0], "post", lambda *_: queued)
    reach(WAITING, receiver)
    receiver.recompute({})
    receiver.abort()
    assert queued.cancelled()
