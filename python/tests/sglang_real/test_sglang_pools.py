"""Transfers between SGLang's own pool classes, compared with a reference in every byte.

If there is a GPU, real or emulated, each tensor's bytes are kept on it during the transfer.
"""

import contextlib
import ctypes
import random
import sys
import zlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import kvferry
from harness import noise, start_agents
from kvferry.sglang import internals, pools
from kvferry.sglang.directory import Directory
from kvferry.sglang.manager import DecodeManager, PrefillManager
from kvferry.sglang.receiver import Receiver
from kvferry.sglang.sender import Sender
from kvferry.sglang.transfer import FAILED, SUCCESS, TRANSFERRING, WAITING
from kvferry.sglang.worker import Prompt
from sglang_ranks import launch, reach, why

sys.path.append(str(Path(__file__).parents[1] / "gpu"))
import driver

TOKENS, ROOM = 150, 5
PROMPT = Prompt("request", TOKENS, "prompt")


@pytest.fixture(scope="module")
def gpu():
    device = driver.Gpu(0) if driver.gpu_count() else None
    yield device
    if device:
        device.close()


@pytest.fixture(scope="module")
def agents(gpu):
    with start_agents(transport="tcp" if gpu else "tls") as started:
        yield started


@pytest.fixture(scope="module", autouse=True)
def _sglang_settings():
    from sglang.srt.runtime_context import publish
    from sglang.srt.server_args import ServerArgs

    publish(ServerArgs(model_path="dummy", device="cpu"), role="test")


def memory(tensor):
    assert tensor.is_contiguous()
    found = (ctypes.c_uint8 * tensor.nbytes).from_address(tensor.data_ptr())
    return np.ctypeslib.as_array(found).reshape(*tensor.shape, tensor.element_size())


class Rank:
    def __init__(self, kind, gpu, seed, page, tp, stage, draft):
        import sglang_caches as caches
        from sglang.srt.disaggregation.utils import MetadataBuffers

        (self.tp_rank, self.tp_size), self.page, self.gpu = tp, page, gpu
        count = caches.LAYERS // stage[1]
        self.layers = range(stage[0] * count, (stage[0] + 1) * count)
        pool, self.parts = getattr(caches, kind)(self)
        small = None
        if draft and stage[0] == stage[1] - 1:
            place = SimpleNamespace(**vars(self) | {"layers": range(1)})
            small, parts = getattr(caches, kind if kind in ("mla", "dsa") else "mha")(place)
            self.parts += [part._replace(name=("draft", *part.name)) for part in parts]
        for index, part in enumerate(self.parts):
            bytes_ = memory(part.tensor)
            bytes_[:] = noise(bytes_.shape, np.uint8, seed * 100 + index)

        numbers, pages = random.Random(seed), -(-TOKENS // page)
        self.pages, self.window_pages = (
            np.array(numbers.sample(range(1, caches.SLOTS // page + 1), pages)) for _ in range(2)
        )
        self.state, self.window = numbers.randint(1, caches.STATE_SLOTS), caches.WINDOW
        self.args = caches.kv_args(pool, small)
        self.buffers = MetadataBuffers(2, 16, pool.dtype, 0)
        cache = pools.Cache(pool, caches.KV_HEADS, caches.WINDOW_HEADS, caches.WINDOW)
        pieces = pools.describe(self.args, cache, small and cache._replace(pool=small), tp[1])
        self.worker = {
            "pieces": self._move_to_gpu(pieces) if gpu else pieces,
            "page_size": page,
            "metadata": internals.metadata_of(self.buffers),
            "model": {},
            "tp_rank": self.tp_rank,
            "tp_size": self.tp_size,
            "pp_rank": stage[0],
        }
        if gpu:
            self.stream = gpu.stream()
            self.worker |= {"device": 0, "event": lambda it: internals.event_for(self, it)}

    # As `torch.cuda`, for `event_for`.
    def current_stream(self):
        return self.stream

    def Event(self):
        event = self.gpu.event()
        event.record = lambda stream: stream.record(event)
        return event

    def _move_to_gpu(self, pieces):
        self.on_gpu = [(it.tensor, self.gpu.allocate(it.tensor.nbytes)) for it in self.parts]

        def moved(view):
            offsets = ((view.address - it.data_ptr(), it, at) for it, at in self.on_gpu)
            (address,) = (at + offset for offset, it, at in offsets if 0 <= offset < it.nbytes)
            return view._replace(address=address)

        return [replace(piece, views=tuple(map(moved, piece.views))) for piece in pieces]

    def upload(self):
        for tensor, address in self.on_gpu if self.gpu else ():
            self.gpu.write(address, memory(tensor).tobytes())

    def contents(self):
        if not self.gpu:
            return [memory(part.tensor).copy() for part in self.parts]
        return [
            np.frombuffer(self.gpu.read(at, it.nbytes), np.uint8).reshape(memory(it).shape)
            for it, at in self.on_gpu
        ]

    def state_indices(self, skip):
        lists = {
            "swa": self.window_pages[max(skip, TOKENS - self.window) // self.page :],
            "dsa": self.pages[skip // self.page :],
            "mamba": [np.array(self.state)],
        }
        return [lists[kind.value] for kind in self.args.state_types]

    def write_reference(self, part, array, skip=0):
        """Writes this rank's share of the model's cache for the prompt, from `skip` on."""
        first = max(skip, TOKENS - self.window) if part.kind == "window" else skip
        if part.kind == "states":
            items, rows = np.arange(1), [self.state]
        elif part.kind == "pages":
            items = np.arange(skip // self.page, len(self.pages))
            rows = self.pages[items]
        else:
            items = np.arange(first, TOKENS)
            pages = self.window_pages if part.kind == "window" else self.pages
            rows = pages[items // self.page] * self.page + items % self.page
        shape = [TOKENS if part.kind in ("tokens", "window") else 4, *array.shape[1:]]
        shape[1 + part.axis] = part.whole or shape[1 + part.axis]
        whole = noise(shape, np.uint8, zlib.crc32(repr(part.name).encode()))[items]
        array[rows] = whole.take(part.share, 1 + part.axis) if part.whole else whole


def server(kind, gpu, seed, page=1, tp=1, pp=1, draft=False):
    places = [((rank, tp), (stage, pp)) for stage in range(pp) for rank in range(tp)]
    return [Rank(kind, gpu, seed + at, page, *place, draft) for at, place in enumerate(places)]


@contextlib.contextmanager
def request(agents, prefill, decode, skip=0):
    """A sender and a receiver on each rank, once decode has asked for the cache."""
    with contextlib.ExitStack() as stack:
        directory = Directory("127.0.0.1", 0)
        stack.callback(directory.close)

        def managers(role, ranks, agent):
            common = {"socket": agent.socket, "directory": ("127.0.0.1", directory.port)}
            return launch(stack, role, [rank.worker | common for rank in ranks])

        for rank in prefill:
            rank.buffers.output_ids[1, 0] = 1234
            for part in rank.parts:
                rank.write_reference(part, memory(part.tensor))
        for rank in prefill + decode:
            rank.upload()
        senders = [Sender(it, "", ROOM) for it in managers(PrefillManager, prefill, agents[0])]
        address = f"127.0.0.1:{directory.port}"
        receivers = [
            Receiver(it, address, ROOM) for it in managers(DecodeManager, decode, agents[1])
        ]
        for transfer in senders + receivers:
            transfer.start(lambda: PROMPT)
        reach(WAITING, *receivers)
        for rank, receiver in zip(decode, receivers, strict=True):
            receiver.send_metadata(
                rank.pages[skip // rank.page :], 0, rank.state_indices(skip), skip
            )
        yield senders, receivers


def send(prefill, senders):
    for rank, sender in zip(prefill, senders, strict=True):
        sender.init(len(rank.pages), 1)
        sender.send(rank.pages[: 64 // rank.page], None, 64)
        sender.send(rank.pages[64 // rank.page :], rank.state_indices(0), TOKENS - 64)


CASES = [
    ("mha", {"tp": 4, "page": 16}, {"tp": 1}, 7),
    ("mha", {"tp": 1, "pp": 2}, {"tp": 4, "page": 16}, 32),
    ("mha", {"tp": 2}, {"pp": 2}, TOKENS),
    ("mha", {"pp": 2}, {}, TOKENS),
    ("mla", {"tp": 4, "pp": 2}, {"tp": 2}, TOKENS - 1),
    ("mha", {"pp": 2, "draft": True}, {"tp": 2, "draft": True}, 0),
    ("mha", {}, {"draft": True}, 0),
    ("mha", {"draft": True}, {}, 0),
    ("mla", {"tp": 2, "pp": 2, "draft": True}, {"page": 64, "draft": True}, 64),
    ("mla", {"page": 64}, {"tp": 2}, 0),
    ("dsa", {"page": 64, "pp": 2, "draft": True}, {"page": 64, "tp": 2, "draft": True}, 64),
    ("window", {"tp": 4, "page": 16}, {"tp": 2}, 0),
    ("window", {"pp": 2}, {"tp": 4, "page": 16}, 128),
    ("gated_delta", {"tp": 4, "page": 16}, {"draft": True}, 0),
    ("gated_delta", {"pp": 2}, {"tp": 2}, TOKENS),
    ("kimi", {"tp": 2}, {"tp": 4, "page": 16}, 16),
    ("mamba2", {"tp": 2, "pp": 2}, {"tp": 2, "page": 16}, 16),
    ("mamba2", {}, {}, TOKENS),
    ("mamba2", {"pp": 4}, {}, 0),
]


@pytest.mark.parametrize(("kind", "theirs", "ours", "skip"), CASES, ids=str)
def test_decode_gets_its_share_and_nothing_else_changes(agents, gpu, kind, theirs, ours, skip):
    prefill, decode = server(kind, gpu, 10, **theirs), server(kind, gpu, 50, **ours)
    with request(agents, prefill, decode, skip) as (senders, receivers):
        reach(WAITING, *senders, beside=receivers)
        send(prefill, senders)
        reach(SUCCESS, *senders, *receivers)
    for rank, fresh in zip(decode, server(kind, None, 50, **ours), strict=True):
        assert rank.buffers.output_ids[0, 0] == 1234
        for part, found, array in zip(rank.parts, rank.contents(), fresh.contents(), strict=True):
            if part.name[0] != "draft" or theirs.get("draft"):
                rank.write_reference(part, array, skip)
            assert np.array_equal(found, array), part.name


@pytest.mark.parametrize(
    ("kind", "theirs", "ours"), [("mamba2", {"tp": 2}, {}), ("mamba2", {}, {"tp": 2})], ids=str
)
def test_a_state_that_cannot_be_divided_is_refused(agents, gpu, kind, theirs, ours):
    prefill, decode = server(kind, gpu, 10, **theirs), server(kind, gpu, 50, **ours)
    with request(agents, prefill, decode) as (senders, receivers):
        for transfer in receivers + senders:
            reach(FAILED, transfer, beside=receivers)
        assert why(receivers[0]).startswith("kvferry pool_mismatch")


def test_a_pool_of_an_unknown_class_is_refused():
    import sglang_caches as caches

    pool, _ = caches.mha(SimpleNamespace(page=1, tp_rank=0, tp_size=1, layers=range(2)))
    pool.__class__ = type("OtherPool", (type(pool),), {})
    with pytest.raises(kvferry.InvalidLayoutError, match="cannot move a OtherPool"):
        pools.describe(caches.kv_args(pool, None), pools.Cache(pool, 2, 2), None, 1)


def test_pages_are_read_only_after_sglangs_event(agents, gpu):
    if not gpu:
        pytest.skip("needs a GPU, or scripts/emulate-gpu")
    prefill, decode = server("mla", gpu, 10), server("mla", gpu, 50)
    forward = gpu.stream()
    # A first transfer loads kernels and maps rings, and may wait for the whole GPU.
    with request(agents, prefill, decode) as ((sender,), (receiver,)):
        send(prefill, [sender])
        reach(SUCCESS, sender, receiver)

        sender = Sender(sender.kv_mgr, "", ROOM + 1)
        receiver = Receiver(receiver.kv_mgr, receiver._address_text, ROOM + 1)
        for transfer in (sender, receiver):
            transfer.start(lambda: PROMPT)
        reach(WAITING, receiver)
        receiver.send_metadata(decode[0].pages, 0, [], 0)
        reach(WAITING, sender, beside=[receiver])
        gate = forward.block()
        try:
            tensor, address = prefill[0].on_gpu[0]
            forward.fill(SimpleNamespace(address=address, nbytes=tensor.nbytes), 0x5A)
            sender.init(TOKENS, 1)
            sender._next_send_wait_event = forward.record()
            sender.send(prefill[0].pages, [], TOKENS)
            with pytest.raises(kvferry.WaitTimedOutError):
                receiver._pull.wait(timeout=0.5)
            assert receiver.poll() == TRANSFERRING
        finally:
            gate.open()
        reach(SUCCESS, sender, receiver)
    assert (decode[0].contents()[0][decode[0].pages] == 0x5A).all()
