"""Real agents and caches. It needs only NumPy, so that tests can use it without pytest."""

import contextlib
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import kvferry


def eventually(condition, seconds=20.0):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true in {seconds} s"
        time.sleep(0.01)
    return found


class Agent:
    """A `kvferry agent` process on loopback."""

    def __init__(self, socket, identity, transport, *flags, **process):
        self.socket = str(socket)
        options = ["--socket", socket, "--identity", identity, "--transport", transport]
        self.process = subprocess.Popen(
            ["kvferry", "agent", "--listen", "127.0.0.1:0", *options, *flags], **process
        )

    def status(self, *flags):
        assert self.process.poll() is None, "the agent has exited"
        command = ["kvferry", "status", "--socket", self.socket, "--json", *flags]
        answer = subprocess.run(command, capture_output=True, check=False)
        return json.loads(answer.stdout) if answer.returncode == 0 else None

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def start_agents(count=2, transport="quic"):
    # A socket's path must be short, and pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        identity = Path(folder, "identity")
        subprocess.run(["kvferry", "certs", identity], check=True, capture_output=True)
        agents = []
        for index in range(count):
            agents.append(Agent(Path(folder, f"{index}.sock"), identity, transport))
            stack.callback(agents[-1].kill)
        for agent in agents:
            eventually(agent.status, 60)
        yield agents


@contextlib.contextmanager
def connect(agents):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(kvferry.Client(agent.socket)) for agent in agents]


def noise(shape, dtype=np.float16, seed=0):
    """Random bits, so that no two pages are equal."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


def cache(seed, layers=2, blocks=8, heads=4, tokens=16, dim=8, dtype=np.float16):
    """[layer, K or V, block, head, token, dim]"""
    return noise((layers, 2, blocks, heads, tokens, dim), dtype, seed)


def sequence(array, table, tokens):
    """The bytes of a sequence, as [..., head, token, dim], from [..., block, head, token, dim]."""
    pages = [np.ascontiguousarray(array[..., block, :, :, :]) for block in table]
    return np.concatenate([page.view(np.uint8) for page in pages], axis=-2)[..., :tokens, :]


def same_bytes(one, other):
    return one.shape == other.shape and one.tobytes() == other.tobytes()
