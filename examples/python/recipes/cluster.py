"""What the recipes share: workers with an agent each, and a stand-in for a model."""

import hashlib
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

import kvferry

# The wheel puts the command beside the interpreter.
COMMAND = Path(sys.executable).with_name("kvferry")
COMMAND = COMMAND if COMMAND.exists() else Path("kvferry")
BLOCKS, HEADS, PAGE = 8, 4, 16


class Worker:
    """One rank of an engine, whose cache holds one sequence in `blocks`."""

    def __init__(self, client: kvferry.Client, tp_rank: int, tp_size: int) -> None:
        self.heads = np.split(np.arange(HEADS), tp_size)[tp_rank]
        # Two layers of K and V, each [blocks, heads, tokens, dim].
        self.cache = np.zeros((2, 2, BLOCKS, len(self.heads), PAGE, 8), np.float64)
        self.blocks: list[int] = np.random.default_rng().permutation(BLOCKS).tolist()
        self.pool = client.register(self.cache, HEADS, tp_rank, tp_size)

    def compute(self, tokens: list[int], start: int = 0) -> None:
        """Fills in the KV of `tokens[start:]`."""
        for at in range(start, len(tokens)):
            self._rows(at)[...] = self._value(tokens[: at + 1])

    def holds(self, tokens: list[int]) -> bool:
        values = (self._value(tokens[: at + 1]) for at in range(len(tokens)))
        return all((self._rows(at) == value).all() for at, value in enumerate(values))

    def _rows(self, at: int) -> np.ndarray:
        return self.cache[:, :, self.blocks[at // PAGE], :, at % PAGE]

    def _value(self, prefix: list[int]) -> np.ndarray:
        """As in a real model, a token's KV depends on every token before it."""
        values: np.ndarray = zlib.crc32(fingerprint(prefix)) + self.heads[:, None]
        return values


def fingerprint(tokens: list[int]) -> bytes:
    return hashlib.sha256(repr(("the model", tokens)).encode()).digest()


@contextmanager
def workers(*ranks: tuple[int, int]) -> Iterator[list[Worker]]:
    """Starts a worker for each `(tp_rank, tp_size)`."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        subprocess.run([COMMAND, "certs", folder / "id"], check=True, stdout=subprocess.DEVNULL)
        options = [f"--identity={folder / 'id'}", "--listen=127.0.0.1:0", "--drain-timeout=0s"]
        started = []
        for index, rank in enumerate(ranks):
            socket = folder / f"{index}.sock"
            agent = subprocess.Popen([COMMAND, "agent", f"--socket={socket}", *options])
            stack.enter_context(agent)
            stack.callback(agent.terminate)
            started.append(Worker(stack.enter_context(kvferry.Client(socket, wait=60)), *rank))
        yield started


WHOLE = (0, 1)
