"""Transfers wait for the stream or event that they are given, and for nothing else."""

import numpy as np
import pytest
from arrays import DeviceArray

import kvferry
from harness import cache, same_bytes
from lookalikes import EVENTS, STREAMS

pytestmark = pytest.mark.gpu

FILLED = 0x5A


class Pair:
    """Two pools. Tests move block 1 to block 2, while their GPU work writes one plane of those."""

    def __init__(self, gpu, clients, rings):
        self.source, self.target = DeviceArray(gpu, cache(1)), DeviceArray(gpu, cache(2))
        self.prefill = clients[0].register(self.source)
        self.decode = clients[1].register(self.target)
        self.idle = gpu.stream()
        self._rings, self._pulls = rings, []
        # A first transfer loads kernels and maps rings, and may wait for the whole GPU.
        self._overtake()

    def assert_waits(self, pull):
        """Later transfers of other blocks end first. One alone may pass a pull that is free."""
        for _ in range(5):
            self._overtake()
        assert not pull.done()

    def _overtake(self):
        with self.prefill.offer([7], 16, stream=self.idle) as offer:
            self._pulls.append(self.decode.pull([offer.ticket], [7], stream=self.idle).wait())

    def offer(self, **options):
        return self.prefill.offer([1], 16, **options)

    def pull(self, offer, stream):
        return self.decode.pull([offer.ticket], [2], stream=stream)

    def finish(self, pull):
        self._pulls.append(pull.wait(timeout=20))
        assert same_bytes(self.target.get()[:, :, 2], self.source.get()[:, :, 1])
        self._rings.carried(*self._pulls)


@pytest.fixture
def pair(gpu, clients, rings):
    return Pair(gpu, clients, rings)


WAITS = {
    "nothing": lambda _: None,
    "stream": lambda stream: stream,
    "event": lambda stream: stream.record(),
}


@pytest.mark.parametrize("given", WAITS)
@pytest.mark.parametrize("call", ["offer", "advance"])
def test_an_offer_is_read_after_the_work_that_fills_it(gpu, pair, call, given):
    stream = gpu.stream()
    gate = stream.block()
    stream.fill(pair.source[0, 0, 1], FILLED)
    if call == "offer":
        offer = pair.offer(stream=WAITS[given](stream))
    else:
        offer = pair.offer(ready=False)
        offer.advance(stream=WAITS[given](stream))
    pull = pair.pull(offer, pair.idle)
    pair.assert_waits(pull)
    gate.open()
    pair.finish(pull)
    assert (pair.target.get()[0, 0, 2].view(np.uint8) == FILLED).all()


@pytest.mark.parametrize("given", WAITS)
def test_a_pull_writes_after_the_work_that_last_used_its_blocks(gpu, pair, given):
    stream, offer = gpu.stream(), pair.offer(stream=pair.idle)
    gate = stream.block()
    stream.fill(pair.target[0, 0, 2], FILLED)
    pull = pair.pull(offer, WAITS[given](stream))
    pair.assert_waits(pull)
    gate.open()
    stream.synchronize()
    pair.finish(pull)


@pytest.mark.parametrize("library", EVENTS)
def test_work_queued_after_an_event_is_not_waited_for(gpu, pair, library):
    stream = gpu.stream()
    event = EVENTS[library](stream.record().cuda_event)
    stream.block()
    offer = pair.offer(stream=event)
    pair.finish(pair.pull(offer, event))


@pytest.mark.parametrize("library", STREAMS)
def test_other_streams_are_not_waited_for(gpu, pair, library):
    gpu.stream().block()
    stream = STREAMS[library](pair.idle.cuda_stream)
    offer = pair.offer(stream=stream)
    pair.finish(pair.pull(offer, stream))


def test_an_event_that_is_recorded_again_keeps_its_meaning_at_the_call(gpu, pair):
    stream = gpu.stream()
    gate = stream.block()
    stream.fill(pair.source[0, 0, 1], FILLED)
    event = stream.record()
    offer = pair.offer(stream=event)
    pull = pair.pull(offer, pair.idle)
    pair.idle.record(event)
    pair.assert_waits(pull)
    stream.block()
    stream.record(event)
    gate.open()
    pair.finish(pull)


def test_an_event_that_was_never_recorded_means_no_wait(gpu, pair):
    created, without_handle = gpu.event(), EVENTS["torch.cuda"](0)
    gpu.stream().block()
    offer = pair.offer(stream=created)
    pair.finish(pair.pull(offer, without_handle))


def test_a_transfer_leaves_a_graph_capture_valid(gpu, pair):
    stream = gpu.stream()
    event = stream.record()
    with stream.capture():
        stream.fill(pair.source[0, 0, 4], FILLED)
        with pytest.raises(kvferry.InvalidArgumentError, match="captur"):
            pair.offer(stream=stream)
        offer = pair.offer(stream=event)
        pull = pair.pull(offer, pair.idle)
        pull.wait(timeout=20)
    pair.finish(pull)
