"""Ranks of SGLang servers, played with NumPy caches around the real backend and real agents."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from harness import eventually, noise
from kvferry.sglang.directory import Directory
from kvferry.sglang.layout import Piece, View
from kvferry.sglang.manager import DecodeManager, PrefillManager
from kvferry.sglang.metadata import Column, Metadata
from kvferry.sglang.receiver import Receiver
from kvferry.sglang.sender import Sender
from kvferry.sglang.transfer import FAILED
from kvferry.sglang.worker import Prompt, Worker

SLOTS, HEADS, DIM = 64, 2, 16


class Gathering:
    """`all_gather_object` among threads."""

    def __init__(self, ranks):
        self.values, self.barrier = [None] * ranks, threading.Barrier(ranks, timeout=20)

    def of(self, rank):
        def gather(value):
            self.values[rank] = value
            self.barrier.wait()
            values = list(self.values)
            self.barrier.wait()
            return values

        return gather


def launch(stack, role, workers):
    """The managers of one server. `workers` has the arguments of each rank's `Worker`."""
    gathering = Gathering(len(workers))

    def start(rank):
        return role(Worker(**workers[rank], gather=gathering.of(rank)))

    with ThreadPoolExecutor(len(workers)) as threads:
        managers = list(threads.map(start, range(len(workers))))
    for manager in managers:
        stack.callback(manager.close)
    return managers


class Server(contextlib.ExitStack):
    """Data-parallel ranks with two layers each. Without `prefill`, it is a prefill server."""

    def __init__(self, agent, prefill=None, port=0, ranks=1, page=1, **options):
        super().__init__()
        seed = 1 if prefill is None else 2
        # [rank, layer, K or V, slot, head, dim]
        self.cache = noise((ranks, 2, 2, SLOTS, HEADS, DIM), np.uint8, seed)
        self.rows = noise((ranks, 4, 64), np.uint8, seed)
        if prefill is None:
            self.directory = Directory("127.0.0.1", port)
            self.callback(self.directory.close)
        self.port = self.directory.port if prefill is None else prefill.port
        shape = (SLOTS // page, HEADS, page, DIM)
        strides = (page * HEADS * DIM, DIM, HEADS * DIM, 1)
        workers = [
            {
                "pieces": [
                    Piece(at, "kv", tuple(View(it.ctypes.data, shape, strides) for it in kv), HEADS)
                    for at, kv in enumerate(self.cache[rank])
                ],
                "page_size": page,
                "metadata": Metadata({"output_ids": Column(self.rows[rank].ctypes.data, 4, 64)}),
                "model": {"dtype": "float16"},
                "directory": ("127.0.0.1", self.port),
                "socket": agent.socket,
                "dp_rank": rank,
                "dp_size": ranks,
            }
            | options
            for rank in range(ranks)
        ]
        self.managers = launch(self, PrefillManager if prefill is None else DecodeManager, workers)

    def sender(self, room, tokens=20, text="a", rank=0, request_id="request"):
        sender = Sender(self.managers[rank], "", room)
        sender.start(lambda: Prompt(request_id, tokens, text))
        return sender

    def receiver(self, room, tokens=20, text="a", address=None, dp_rank=None):
        receiver = Receiver(self.managers[0], address or f"127.0.0.1:{self.port}", room)
        receiver.start(lambda: Prompt("request", tokens, text), dp_rank)
        return receiver


def reach(state, *transfers, beside=()):
    """Polls as SGLang does, until the least of the states is `state`."""

    def reached():
        for other in beside:
            other.poll()
        least = min(transfer.poll() for transfer in transfers)
        assert least != FAILED or state == FAILED, [why(it) for it in transfers]
        return least == state

    eventually(reached)


def why(transfer):
    try:
        transfer.failure_exception()
    except RuntimeError as error:
        return str(error)
