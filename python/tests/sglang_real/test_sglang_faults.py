"""Aborts, bad requests, and dead or frozen processes, around one pair of real servers."""

import contextlib
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sglang_models import tiny
from sglang_servers import LEASE, Deployment, assert_same, parse, prompt, single_server_answers

from harness import eventually

PROMPT = prompt(600)
LONG = 300


@pytest.fixture(scope="module")
def expected():
    return single_server_answers("faults", tiny("llama"), [PROMPT], new=LONG)[0]


@pytest.fixture(scope="module")
def started(expected):
    prefill = "--chunked-prefill-size 32 --disable-radix-cache"
    with Deployment("faults", tiny("llama"), prefill, "--page-size 16") as deployment:
        yield deployment


@pytest.fixture
def pair(started, expected):
    """After each test, nothing is held and the next request is right."""
    yield started
    started.wait_until_idle(LEASE + 15)
    assert_same([started.router.generate(PROMPT)], [[it[:6] for it in expected]])
    for server in (started.prefill, started.decode):
        assert "failed unexpectedly" not in server.log.read_text()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as executor:
        yield executor


def post(pair, threads, tokens=PROMPT, room=None, **fields):
    """To both servers, as the router does, but each answer is kept."""
    fields |= pair.room(room)
    return [threads.submit(it.attempt, tokens, **fields) for it in (pair.prefill, pair.decode)]


def test_health_requests_pass(pair):
    for service in (pair.prefill, pair.decode, pair.router):
        assert service.call("/health_generate")[0] == 200


def test_the_request_id_reaches_the_agents(pair, threads):
    fields = pair.room() | {"rid": "find-me"}
    waiting = threads.submit(pair.decode.attempt, PROMPT, **fields)
    eventually(lambda: all("find-me" in it.transfers() for it in pair.agents))
    assert pair.prefill.attempt(prompt(600, 1), **fields)[0] == 500
    assert "fingerprint_mismatch" in waiting.result()[1]
    eventually(lambda: all("find-me" in it.log.read_text() for it in pair.agents))


def test_a_room_may_be_used_again_but_not_twice_at_once(pair, threads, expected):
    right = [it[:6] for it in expected]
    for _ in range(3):
        prefill, decode = post(pair, threads, room=42)
        assert_same([parse(decode.result())], [right])
        assert prefill.result()[0] == 200

    waiting = threads.submit(pair.decode.attempt, PROMPT, rid="first", **pair.room(42))
    eventually(lambda: "first" in pair.agents[1].transfers())
    assert "using this bootstrap_room" in pair.decode.attempt(prompt(9), **pair.room(42))[1]
    assert pair.prefill.attempt(PROMPT, **pair.room(42))[0] == 200
    assert_same([parse(waiting.result())], [right])


def test_forged_rooms_and_addresses_fail_their_requests(pair, threads):
    for room in (0, -5, 1 << 63):
        for answer in post(pair, threads, room=room):
            assert "bootstrap_room must be" in answer.result()[1]
    for port, kind in ((pair.prefill.port, "incompatible"), (9_999, "peer_unavailable")):
        status, text = pair.decode.attempt(PROMPT, **pair.room() | {"bootstrap_port": port})
        assert status == 500
        assert f"kvferry {kind}" in text


def wait_until_scheduled(rid, agent, answer):
    """No backend hears of an earlier abort, so the other server would wait for its timeout."""
    eventually(lambda: answer.done() or rid in agent.transfers())


def test_a_hundred_aborts_at_random_moments(pair, threads):
    numbers, tokens = random.Random(0), PROMPT[:200]
    right, began = pair.router.generate(tokens), time.monotonic()
    pair.router.generate(tokens, 1)
    span, cut_short = time.monotonic() - began, 0
    for index in range(100):
        rid, delay = f"abort-{index}-", numbers.uniform(0, span)
        if index % 4 == 3:  # The client hangs up on the router.
            with contextlib.suppress(TimeoutError):
                pair.router.attempt(tokens, LONG, timeout=delay + 0.001)
            continue
        answers = post(pair, threads, tokens, rid=rid)
        if index % 4 < 2:
            wait_until_scheduled(rid, pair.agents[index % 4], answers[index % 4])
        time.sleep(delay)
        for server in [[pair.prefill], [pair.decode], [pair.prefill, pair.decode]][index % 4]:
            server.call("/abort_request", {"rid": rid})
        status, text = answers[1].result(60)
        answers[0].result(60)
        if status == 200 and '"abort"' not in text:
            assert_same([parse((status, text))], [right])
        else:
            cut_short += 1
    print(f"{cut_short} of the 75 aborts that were sent to servers came in time")
    assert cut_short >= 20


def test_a_retracted_request_is_computed_again_in_the_same_room(pair, threads, expected):
    before = pair.prefill.metric("kv_transfer_latency_ms_count")
    prefill, decode = post(pair, threads, new=LONG)
    prefill.result()
    time.sleep(0.2)
    assert pair.decode.call("/pause_generation", {"mode": "retract"})[0] == 200
    assert pair.decode.call("/continue_generation", {})[0] == 200
    assert_same([parse(decode.result())], [expected])
    eventually(lambda: pair.prefill.metric("kv_transfer_latency_ms_count") == before + 2)


def interrupt(pair, threads, act):
    """Acts in the middle of a transfer, which takes many chunks."""
    before = len(pair.prefill.log.read_text())
    answers = post(pair, threads, prompt(2000), rid="victim")
    # Prefill computes only once decode's pull has come. Until then, it knows of no decode to lose.
    eventually(lambda: "#new-token: 32," in pair.prefill.log.read_text()[before:])
    act()
    return answers


def process(pair, name):
    names = ("prefill", "decode", "prefill-agent", "decode-agent")
    return (pair.prefill, pair.decode, *pair.agents)[names.index(name)]


def assert_survivors_fail(answers, name):
    for side, answer in zip(("prefill", "decode"), answers, strict=True):
        if side != name:
            status, text = answer.result(60)
            assert status == 500
            assert "kvferry " in text


@pytest.mark.parametrize("name", ["prefill-agent", "decode-agent", "prefill", "decode"])
def test_a_frozen_process_fails_the_request_on_the_others(pair, threads, name):
    victim = process(pair, name)
    answers = interrupt(pair, threads, lambda: victim.signal(signal.SIGSTOP))
    try:
        assert_survivors_fail(answers, name)
    finally:
        victim.signal(signal.SIGCONT)
    for answer in answers:
        answer.result(60)
    pair.wait_until_connected()


@pytest.mark.parametrize("name", ["prefill-agent", "decode-agent", "prefill", "decode"])
def test_a_killed_process_is_started_again(pair, threads, name):
    victim = process(pair, name)
    answers = interrupt(pair, threads, victim.kill)
    try:
        assert_survivors_fail(answers, name)
    finally:
        victim.start()
        victim.wait_until_ready()
    pair.wait_until_connected()
