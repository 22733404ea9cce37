"""The connector in toy servers, whose caches are NumPy arrays of two heads."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

from engine import BLOCKS, Server
from harness import Agent, noise, same_bytes, sequence
from kvferry.vllm.layout import Cache, Table
from kvferry.vllm.settings import Settings

LAYERS = 12


@pytest.fixture
def serve(clients):
    servers = []

    def start(
        side, stages=None, tp=1, pp=1, block_size=16, opaque=None, drafts=0, client=None, **options
    ):
        memory = noise((LAYERS + drafts, BLOCKS, 2, block_size, 8), seed=len(servers))

        def cache(layer, rank):
            heads = slice(None) if tp == 1 else slice(rank * 2 // tp, rank * 2 // tp + 1)
            planes, table = (memory[layer, :, heads],), Table(0, block_size)
            return Cache(f"layers.{layer}.attn", table, planes, 2, opaque, draft=layer >= LAYERS)

        stages = stages or [
            [[cache(int(layer), rank) for layer in reversed(part)] for rank in range(tp)]
            for part in np.array_split(range(len(memory)), pp)
        ]
        known = options.keys() & Settings.__dataclass_fields__
        settings = Settings(**{name: options.pop(name) for name in known})
        servers.append(Server(client or clients[side], stages, settings, **options))
        servers[-1].memory = memory
        return servers[-1]

    yield start
    for server in servers:
        server.scheduler.close()


def arrived(prefill, decode, tokens=40, layers=slice(LAYERS)):
    """Whether decode's usual blocks hold what prefill's do."""
    sent = sequence(prefill.memory[layers], [3, 1, 2], tokens)
    return same_bytes(sequence(decode.memory[layers], [4, 5, 6], tokens), sent)


@contextlib.contextmanager
def agent_again(agent, transport="quic"):
    """Another agent on the same socket, but at another port."""
    path = Path(agent.socket)
    successor = Agent(path, path.with_name("identity"), transport)
    try:
        yield successor
    finally:
        successor.kill()
