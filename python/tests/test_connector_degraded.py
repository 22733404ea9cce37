"""The connector without an agent, at rest, and in its statistics."""

import signal
import time

import pytest

from engine import request
from harness import connect, eventually, start_agents
from kvferry.vllm.params import NO_AGENT, TICKETS, UNAVAILABLE
from kvferry.vllm.tally import summary
from toy_servers import agent_again, arrived, serve

__all__ = ["serve"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["draining", "dead"])
def test_without_its_agent_prefill_says_so_and_no_server_tries_to_load(serve, number, caplog):
    with start_agents(1) as agents, connect(agents) as (client,):
        prefill, decode = serve(0, client=client, stream=True), serve(1)
        # An open offer keeps a draining agent alive.
        earlier = prefill.prefill("chatcmpl-earlier", [[7, 8, 9]])
        agents[0].process.send_signal(number)
        eventually(lambda: not client.available())
        params = prefill.prefill()
        assert (params[UNAVAILABLE], TICKETS in params) == (NO_AGENT, False)
        assert prefill.stats["levels"]["agent_available"] == 0
        assert prefill.admit(request("at prefill", earlier)) == 0

    from_router = {"do_remote_prefill": True, "remote_engine_id": params["remote_engine_id"]}
    assert [decode.admit(request("d", given)) for given in (params, from_router)] == [0, 0]
    decode.step()
    assert decode.stats["recomputes"] == {"prefill_unavailable": 2}
    assert caplog.text.count("(prefill_unavailable)") == 1


def test_a_load_does_not_wait_for_an_offer_that_a_draining_agent_will_never_have(serve):
    with start_agents() as agents, connect(agents) as (client, other):
        prefill, decode = serve(0, client=client, stream=True), serve(1, client=other, timeout=600)
        # The offer keeps the agent alive, and the router still has the identity from before.
        engine_id = prefill.prefill("chatcmpl-earlier")["remote_engine_id"]
        agents[0].process.terminate()
        eventually(lambda: not client.available())
        decode.admit(request("d", {"do_remote_prefill": True, "remote_engine_id": engine_id}))
        assert (decode.outcome("d"), decode.restarted) == ("unknown_offer", ["d"])


def test_tickets_follow_an_agent_that_comes_back_at_another_address(serve):
    with start_agents() as agents, connect(agents) as (client, other):
        prefill, decode = serve(0, client=client, tp=2), serve(1, client=other)
        agents[0].kill()
        prefill.until(lambda: prefill.stats["levels"]["agent_available"] == 0)
        with agent_again(agents[0]):
            prefill.until(lambda: prefill.stats["levels"]["agent_available"] == 1)
            assert decode.load(request("d", prefill.prefill()))
            assert arrived(prefill, decode)


def test_a_spare_offer_does_not_hold_up_a_drain(serve):
    with start_agents(1) as agents, connect(agents) as (client,):
        prefill, decode = serve(0, client=client), serve(1, client=client)
        assert decode.load(request("d", prefill.prefill()))
        prefill.until_free()
        agents[0].process.terminate()
        prefill.until(lambda: agents[0].process.poll() == 0)


def test_an_engine_steps_for_its_offers_now_and_then_and_for_nothing_else(serve):
    prefill = serve(0, retry_window=0)
    params = prefill.prefill(step=False)
    assert prefill.scheduler.wants_step()
    steps, end = 0, time.monotonic() + 0.5
    while time.monotonic() < end:
        if prefill.scheduler.wants_step():
            prefill.step()
            steps += 1
    assert 2 <= steps <= 11
    assert serve(1).load(request("d", params))
    prefill.until_free()
    time.sleep(1.1)
    assert not prefill.scheduler.wants_step()


def test_a_request_counts_once_however_many_ranks_load_it(serve, caplog):
    prefill, decode = serve(0), serve(1, tp=2)
    params = prefill.prefill()
    assert not decode.load(request("other", params, range(1, 42)))
    assert decode.load(request("d", params))
    assert [decode.admit(request("plain", given)) for given in (None, {})] == [0, 0]
    decode.step()
    assert decode.stats["loads"] == {"ok": 1, "fingerprint_mismatch": 1}
    assert decode.stats["loaded"] == {"tokens": 40, "bytes": 40 * decode.memory[:, 0, :, 0].nbytes}
    assert summary(decode.stats)["kvferry recomputes no_params"] == 2
    assert "(no_params)" in caplog.text
