"""Waiting, and the ways in which offers, pulls, pools and processes end."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest

import kvferry
from harness import cache, connect, eventually, same_bytes, start_agents


def test_a_wait_that_times_out_frees_nothing(pair):
    offer = pair.prefill.offer([0], 16, ready=False)
    pull = pair.decode.pull([offer.ticket], [1])
    for handle in (offer, pull):
        with pytest.raises(TimeoutError) as caught:
            handle.wait(timeout=0.06)
        assert (caught.value.kind, caught.value.remedy) == ("wait_timed_out", "retry")
        assert (handle.done(), handle.poll()) == (False, None)
    offer.advance()
    assert eventually(pull.poll).tokens == 16


def test_a_wait_lets_other_threads_run(pair):
    offer = pair.prefill.offer([0], 16)
    threading.Timer(0.1, offer.revoke).start()
    assert offer.wait() == "revoked"


def test_a_wait_answers_ctrl_c(pair):
    offer = pair.prefill.offer([0], 16)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        offer.wait()
    signal.signal(signal.SIGINT, previous)
    assert not offer.done()


def test_many_awaits_share_one_loop_and_leave_no_descriptor(pair):
    async def main():
        offers = [pair.prefill.offer([block], 16, ready=False) for block in range(8)]
        pulls = [pair.decode.pull(offer.ticket, [block]) for block, offer in enumerate(offers)]
        with pytest.raises(kvferry.WaitTimedOutError):
            await pulls[0].wait_async(timeout=0.05)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(pulls[0].wait_async(layers=1), 0.05)
        for offer in offers:
            asyncio.get_running_loop().call_later(0.05, offer.advance)
        return await asyncio.gather(*offers, *pulls, pulls[0].wait_async(layers=1))

    def doorbells():
        return sum("eventfd" in str(fd.resolve()) for fd in Path("/proc/self/fd").iterdir())

    before = doorbells()
    assert asyncio.run(main())[:8] == ["released"] * 8
    assert same_bytes(pair.source, pair.target)
    gc.collect()
    assert doorbells() <= before


def test_leaving_a_with_block_cancels_and_revokes(pair):
    with pair.prefill.offer([0], 16, ready=False) as offer:
        with pair.decode.pull([offer.ticket], [1]) as pull:
            pass
        with pytest.raises(kvferry.CancelledError):
            pull.poll()
        assert offer.wait(10) == "released"
    with pair.prefill.offer([0], 16) as offer:
        pass
    with pytest.raises(kvferry.RevokedError) as caught:
        pair.decode.pull([offer.ticket], [1]).wait()
    assert caught.value.remedy == "recompute"


def test_a_scheduler_renews_and_declines_without_a_pool(clients, pair):
    kept, lapsed = (pair.prefill.offer([0], 16, lease=2) for _ in range(2))
    clients[1].renew([kept.ticket], 60)
    assert lapsed.wait(10) == "expired"
    with pytest.raises(kvferry.ExpiredError):
        lapsed.renew(5)
    assert not kept.done()
    clients[1].decline([kept.ticket])
    assert kept.wait(10) == "declined"


def test_arrays_live_while_registered_and_no_longer(clients):
    array = cache(1)
    alive = weakref.ref(array.base)
    pool = clients[0].register(array)
    del array
    gc.collect()
    assert alive() is not None
    pool.close()
    assert alive() is None


def test_use_after_close_raises(clients, pair):
    offer = pair.prefill.offer([0], 16)
    clients[0].close()
    clients[0].close()
    assert offer.wait(0) == "revoked"
    for call in (
        lambda: pair.prefill.offer([0], 16),
        lambda: pair.prefill.pull([offer.ticket], [0]),
        lambda: pair.prefill.address,
        lambda: clients[0].register(pair.source),
        lambda: clients[0].decline([offer.ticket]),
    ):
        with pytest.raises(kvferry.ClosedError):
            call()
    pair.decode.close()
    with pytest.raises(kvferry.ClosedError):
        pair.decode.offer([0], 16)


def test_a_dead_agent_ends_offers_and_crashes_no_worker():
    with start_agents(1) as agents, connect(agents) as (client,):
        pool = client.register(cache(1))
        offer = pool.offer([0], 16)
        agents[0].kill()
        assert offer.wait(10) == "agent_lost"
        with pytest.raises(kvferry.AgentUnavailableError):
            pool.offer([0], 16)


PROLOGUE = """
import os, sys, threading, kvferry
from harness import cache
pool = kvferry.Client(sys.argv[1]).register(cache(1))
offer = pool.offer([0], 16, ready=False)
pull = pool.pull([offer.ticket], [1])
"""


def run(agent, script):
    command = [sys.executable, "-W", "ignore", "-c", PROLOGUE + script, agent.socket]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout.decode().split()


def test_a_forked_child_is_refused_and_the_parent_goes_on(agents):
    script = """
if os.fork() == 0:
    for call in (pull.wait, offer.wait, offer.advance, lambda: pool.offer([0], 16)):
        try:
            call()
        except kvferry.Error as error:
            print(error.kind)
    offer.revoke(), pull.cancel(), pool.close()
    kvferry.Client(sys.argv[1]).register(cache(2))
    sys.exit()
print(os.wait()[1])
offer.advance()
print(pull.wait().tokens)
"""
    assert run(agents[0], script) == ["closed"] * 4 + ["0", "16"]


def test_the_interpreter_exits_with_transfers_and_waiters_open(agents):
    script = """
def forever():
    while True:
        try:
            pool.offer([2], 16).wait(0.001)
        except kvferry.Error:
            pass
for target in (offer.wait, forever, forever):
    threading.Thread(target=target, daemon=True).start()
print(*[name for name in ("torch", "vllm") if name in sys.modules])
"""
    assert run(agents[0], script) == []
