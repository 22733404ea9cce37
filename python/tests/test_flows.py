"""Readers, rendezvous, ranges and today's shapes, as Python passes them to the library."""

import asyncio
import pickle
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import kvferry
from harness import Agent, cache, eventually, noise, same_bytes, sequence

SECRET = b"sixteen or more bytes"


def test_a_reader_that_declines_counts_as_done(pair, clients):
    offer = pair.prefill.offer([0], 16, readers=2, attachment=bytes(range(256)) * 4096)
    stats = pair.decode.pull(offer.ticket, [1], reader="a").wait()
    assert stats.attachment == bytes(range(256)) * 4096
    assert not offer.done()
    clients[1].decline(offer.ticket, reader="b")
    assert offer.wait(10) == "released"


def test_prefill_awaits_a_pull_that_outlasts_the_usual_wait(pair):
    key = pickle.loads(pickle.dumps(kvferry.derive_key(SECRET, "request 1")))
    assert pair.prefill.waiting(key) == []
    assert SECRET.decode() not in repr(key)
    with pytest.raises(kvferry.WaitTimedOutError, match="no pull has come"):
        pair.prefill.wait_for_pull(key, 0.01)

    async def meet():
        arrival = asyncio.create_task(pair.prefill.wait_for_pull_async(key, 20))
        await asyncio.sleep(0.05)
        ticket = kvferry.ticket(pair.prefill.address, key)
        options = {"offer_wait": 60, "reader": "decode", "request_id": "request 1"}
        return pair.decode.pull(ticket, [3, 4], 30, b"prompt", 5, **options), await arrival

    pull, waiting = asyncio.run(meet())
    assert waiting == [kvferry.WaitingPull(5, 30, "decode", "request 1")]
    time.sleep(2.2)
    with pair.prefill.offer([0, 1], 30, b"prompt", key=key):
        assert pull.wait().tokens == 30


def test_pulls_that_wait_for_attachments_do_not_crowd_their_channel(pair):
    offers = [pair.prefill.offer([0], 1, ready=False, lease=100) for _ in range(8400)]
    pulls = [pair.decode.pull(offer.ticket, [0], timeout=100) for offer in offers[:-1]]
    # Its round trips come behind those of all the others.
    offers[-1].advance(attachment=b"last")
    assert pair.decode.pull(offers[-1].ticket, [0]).wait().attachment == b"last"
    assert not any(pull.done() for pull in pulls)


def test_one_sequence_is_put_together_from_two_pools(pair, clients):
    later = cache(3)
    first = pair.prefill.offer([2, 5], 20, b"first")
    second = clients[0].register(later).offer([None, 1, 7], 40, b"second", first_token=20)
    tickets = [second.ticket, first.ticket]
    pair.decode.pull(tickets, [0, 1, 2], fingerprint=[b"first", b"second"]).wait()
    parts = sequence(pair.source, [2, 5], 20), sequence(later, [0, 1, 7], 40)[..., 20:, :]
    assert same_bytes(sequence(pair.target, [0, 1, 2], 40), np.concatenate(parts, axis=-2))


@pytest.mark.parametrize(
    ("interleave", "owner"), [(4, lambda at: at // 4 % 2), ("split", lambda at: at // 15)]
)
def test_context_parallel_ranks_each_get_their_tokens(pair, clients, interleave, owner):
    offer, whole = pair.prefill.offer([4, 2], 30), sequence(pair.source, [4, 2], 30)
    for rank in range(2):
        target, own = cache(5), [at for at in range(30) if owner(at) == rank]
        pool = clients[1].register(target, cp_rank=rank, cp_size=2, cp_interleave=interleave)
        pool.pull(offer.ticket, [6]).wait()
        assert same_bytes(sequence(target, [6], len(own)), whole[..., own, :])
    assert offer.wait(10) == "released"


def test_a_hybrid_models_groups_go_from_one_rank_to_two(clients):
    groups = [
        kvferry.Group([0], tokens_per_entry=4),
        kvferry.Group([1], circular=16, window=3),
        kvferry.Group([2], state=True),
        kvferry.Group([3], replicated=True),
    ]
    source = cache(1, layers=4)
    offer = (
        clients[0].register(source, groups=groups).offer([[1], [1], [], [1, 2]], 18, ready=False)
    )
    offer.advance(blocks=[[], [], [5], []])
    for rank in range(2):
        heads = slice(2 * rank, 2 * rank + 2)
        target = [*cache(2, layers=3, heads=2), cache(2)[0]]
        expected = [layer.copy() for layer in target]
        expected[0][:, 0, :, :5] = source[0, :, 1, heads, :5]
        expected[1][:, 0][..., [15, 0, 1], :] = source[1, :, 1, heads][..., [15, 0, 1], :]
        expected[2][:, 0] = source[2, :, 5, heads]
        expected[3][:, 0], expected[3][:, 1, :, :2] = source[3, :, 1], source[3, :, 2, :, :2]
        pool = clients[1].register(target, tp_rank=rank, tp_size=2, groups=groups)
        pool.pull(offer.ticket, [[0], [0], [0], [0, 1]]).wait()
        assert all(map(same_bytes, target, expected))


def test_a_draft_layer_and_a_group_can_be_left_out(clients):
    groups = [kvferry.Group([0]), kvferry.Group([1])]
    source, target = cache(1, layers=3), cache(2)
    offer = clients[0].register(source).offer([0], 16)
    pool = clients[1].register(target, groups=groups)
    pool.pull(offer.ticket, [[0], []], skip_layers=[2], skip_groups=[1]).wait()
    assert same_bytes(target[0, :, 0], source[0, :, 0])
    assert same_bytes(target[1], cache(2)[1])
    assert offer.wait(10) == "released"


def test_a_client_waits_for_an_agent_that_starts_later_and_says_when_it_is_gone():
    with tempfile.TemporaryDirectory() as folder:
        socket, identity, started = Path(folder, "agent.sock"), Path(folder, "identity"), []
        subprocess.run(["kvferry", "certs", identity], check=True, capture_output=True)
        with pytest.raises(kvferry.AgentUnavailableError):
            kvferry.Client(socket, wait=0.3)
        timer = threading.Timer(0.6, lambda: started.append(Agent(socket, identity, "quic")))
        timer.start()
        try:
            with kvferry.Client(socket, wait=60) as client:
                offer = client.register(noise((1, 1, 1, 1, 1, 8))).offer([0], 1)
                assert client.available()
                started[0].process.terminate()
                eventually(lambda: not client.available())
                assert not offer.done(), "it should be draining, not dead"
        finally:
            timer.join()
            started[0].kill()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda pool: pool.offer([0], 1, readers=0), "readers is 0"),
        (lambda pool: pool.offer([0], 1, attachment=bytes(2**20 + 1)), "attachment of 1048577"),
        (lambda pool: pool.offer([0], 1, attachment=5), "attachment has type int"),
        (lambda pool: pool.offer([0], 1, request_id="x" * 257), "request_id of 257"),
        (lambda pool: pool.offer([0], 1, request_id=5), "request_id has type int"),
        (lambda pool: pool.offer([0], 1, key=kvferry.derive_key(SECRET, "a")), "fingerprint"),
        (lambda pool: pool.pull("", [0], offer_wait=-1), "offer_wait is -1"),
        (lambda pool: pool.pull("", [0], skip_layers=3), "skip_layers is 3"),
        (lambda pool: kvferry.derive_key(b"short", "a"), "could be guessed"),
        (lambda pool: kvferry.derive_key(SECRET, ""), "request_id of 0 bytes"),
        (lambda pool: kvferry.Client(wait="soon"), "wait is 'soon'"),
    ],
)
def test_a_bad_argument_is_named(pair, call, words):
    with pytest.raises(kvferry.InvalidArgumentError, match=words):
        call(pair.prefill)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cp_size": 2}, "give cp_interleave"),
        ({"cp_size": 2, "cp_interleave": "turns"}, "cp_interleave is 'turns'"),
        ({"cp_rank": 2, "cp_size": 2, "cp_interleave": 1}, "cp_rank"),
        ({"groups": [kvferry.Group([0, 1], cp_divides="layers")]}, "cp_divides is"),
    ],
)
def test_a_bad_pool_is_named(clients, options, words):
    with pytest.raises(kvferry.RequestError, match=words):
        clients[0].register(cache(1), **options)
