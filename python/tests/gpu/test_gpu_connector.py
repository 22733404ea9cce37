"""The vLLM connector beside an engine that queues steps ahead, as asynchronous scheduling does."""

import logging

import numpy as np
import pytest
from arrays import DeviceArray

from engine import BLOCKS, Server, request
from harness import eventually, noise, same_bytes, sequence
from kvferry.vllm.layout import Cache, Table
from kvferry.vllm.params import TICKETS
from kvferry.vllm.settings import Settings

pytestmark = pytest.mark.gpu

FILLED = 0x5A


class GpuServer(Server):
    def __init__(self, gpu, client, seed, stream=False, **options):
        self.memory = DeviceArray(gpu, noise((BLOCKS, 2, 16, 8), seed=seed))
        self.stream = gpu.stream()
        caches = [Cache("0.attn", Table(0, 16), (self.memory,), 2)]
        super().__init__(client, [[caches]], Settings(stream=stream), self.stream.record, **options)

    def forward(self, *requests, writes=(), **batch):
        """Queues a step, which runs when the returned gate is opened."""
        self.step(*requests, **batch)
        gate = self.stream.block()
        for block in writes:
            self.stream.fill(self.memory[block], FILLED)
        return gate

    def has_loaded(self, name):
        """Whether the load has ended. vLLM also asks between steps."""
        self.poll()
        assert not any(load.failure for load in self.loads)
        return bool(self.ended(name))


class Servers:
    def __init__(self, gpu, clients, rings, caplog, **options):
        self.prefill, self.decode = (
            GpuServer(gpu, client, seed, **options) for seed, client in enumerate(clients)
        )
        self._idle, self._rings, self._caplog = gpu.stream(), rings, caplog
        self._pools = [server.pools[0] for server in (self.prefill, self.decode)]
        self._others = []
        # A first transfer loads kernels and maps rings, and may wait for the whole GPU.
        self._overtake()

    def _overtake(self):
        with self._pools[0].offer([11], 16, stream=self._idle) as offer:
            pull = self._pools[1].pull([offer.ticket], [11], stream=self._idle)
            self._others.append(pull.wait())

    def assert_load_waits(self):
        """Later transfers of other blocks end first. One alone may pass a load that is free."""
        for _ in range(5):
            self._overtake()
        assert not self.decode.has_loaded("d")

    def assert_load_ends(self):
        eventually(lambda: self.decode.has_loaded("d"), 2)
        got = sequence(self.decode.memory.get(), [4, 5, 6], 40)
        assert same_bytes(got, sequence(self.prefill.memory.get(), [3, 1, 2], 40))
        (loaded,) = (record for record in self._caplog.records if "loaded" in record.msg)
        self._rings.carried(*self._others, loaded.args[1])


@pytest.fixture
def serve(gpu, clients, rings, caplog):
    caplog.set_level(logging.DEBUG, "vllm.kvferry")
    started = []

    def start(**options):
        started.append(Servers(gpu, clients, rings, caplog, **options))
        return started[0], started[0].prefill, started[0].decode

    yield start
    for servers in started:
        servers.prefill.scheduler.close()
        servers.decode.scheduler.close()


def test_an_offer_waits_for_its_own_step_and_not_for_the_next(serve):
    servers, prefill, decode = serve()
    # vLLM can finish a request while the end of its step, such as a drafter, is still to run.
    own = prefill.forward("p", writes=[1])
    prefill.forward("next", writes=[9])
    decode.admit(request("d", prefill.prefill("p")))
    decode.step()
    servers.assert_load_waits()
    own.open()
    servers.assert_load_ends()
    assert (decode.memory.get()[5].view(np.uint8) == FILLED).all()


def test_a_load_into_unused_blocks_does_not_wait_for_the_step_in_flight(serve):
    servers, prefill, decode = serve()
    decode.forward("other", writes=[9])
    decode.admit(request("d", prefill.prefill()))
    decode.forward("other", writes=[9])
    servers.assert_load_ends()


@pytest.mark.parametrize("ending", ["finished", "preempted"])
def test_a_load_waits_for_its_blocks_last_owner_and_not_for_the_next_step(serve, ending):
    servers, prefill, decode = serve()
    last = decode.forward("old", "other", writes=[5])
    written = decode.stream.record()
    if ending == "finished":
        # Block 5 is past its computed tokens, where a drafter writes.
        decode.scheduler.finished(request("old"), [[8]], [[8, 5]], complete=True)
    decode.forward("other", writes=[9], preempted=["old"] * (ending == "preempted"))
    decode.admit(request("d", prefill.prefill()))
    decode.step("other")
    servers.assert_load_waits()
    last.open()
    decode.stream.wait_for(written)
    servers.assert_load_ends()


@pytest.mark.parametrize("cause", ["zeroing", "another connector"])
def test_a_load_waits_for_what_its_step_does_to_its_blocks_and_not_for_the_forward(serve, cause):
    servers, prefill, decode = serve(alone=cause != "another connector")
    decode.step("other")
    decode.admit(request("d", prefill.prefill()))
    before_forward = decode.stream.block()
    decode.stream.fill(decode.memory[5], 0)
    written = decode.stream.record()
    decode.forward("other", writes=[9], prepared=[5] if cause == "zeroing" else [])
    servers.assert_load_waits()
    before_forward.open()
    decode.stream.wait_for(written)
    servers.assert_load_ends()


def test_a_streamed_layer_waits_for_the_work_that_writes_it(serve):
    servers, prefill, decode = serve(stream=True)
    params = prefill.prefill("chatcmpl-first", [[7, 8, 9]], tokens=range(100, 141))
    del params[TICKETS], params["remote_request_id"]
    prefill.scheduler.add(request("p", {"do_remote_decode": True}, num_computed_tokens=0))
    prefill.tables["p"] = [[3, 1, 2]]
    decode.admit(request("d", params))
    decode.step()
    prefill.begin("p", tokens=41)
    layer = prefill.stream.block()
    prefill.stream.fill(prefill.memory[1], FILLED)
    prefill.workers[0].sender.layer_written("0.attn")
    # The rest of the forward pass never runs.
    prefill.stream.block()
    servers.assert_load_waits()
    layer.open()
    servers.assert_load_ends()
    assert (decode.memory.get()[5].view(np.uint8) == FILLED).all()
