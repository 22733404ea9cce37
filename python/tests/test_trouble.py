"""Forks, logs that cannot be written, and files that cannot be read."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

import kvferry
from harness import Agent, cache, connect, eventually, start_agents


@contextlib.contextmanager
def worker(script: str, *args: str, stderr: int | None = None) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-W", "ignore", "-c", script, *args]
    here, pipe = Path(__file__).parent, subprocess.PIPE
    with subprocess.Popen(command, cwd=here, stdout=pipe, stderr=stderr, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


FORK = """
import mmap, os, sys, numpy as np, kvferry
MiB = 1 << 20
def planes(memory):
    return [tuple(np.asarray(memory).view(np.uint16).reshape(2, 16, 8, 16, 128))]
kinds = kvferry.HostStorage(MiB), kvferry.HostStorage(MiB, shareable=True)
views = [planes(storage) for storage in kinds]
inherited = np.ones(MiB, np.uint8)
if os.fork() == 0:
    # These would be given the storages' addresses, if those were free.
    own = [np.frombuffer(mmap.mmap(-1, MiB), np.uint8) for _ in range(64)]
    client = kvferry.Client(sys.argv[1])
    for storage, view in zip(kinds, views):
        assert all(abs(array.ctypes.data - storage.addr) >= MiB for array in own)
        for call in (
            lambda: client.register(view),
            lambda: client.register(view, direct=True),
            lambda: np.asarray(storage),
            lambda: storage.read_at(0, 1),
            lambda: storage.write_at(0, b"x"),
            lambda: storage.memset(1, 0, 1),
        ):
            try:
                call()
            except kvferry.AllocationError as error:
                print("parent process" in str(error))
    for memory in (own[0], kvferry.HostStorage(MiB)):
        with client.register(planes(inherited)).offer(list(range(16)), 256) as offer:
            client.register(planes(memory)).pull([offer.ticket], list(range(16))).wait()
        print(np.asarray(memory).all())
    sys.exit()
print(os.wait()[1] == 0)
"""


def test_a_forked_child_is_refused_its_parents_storage_and_can_use_all_other_memory(
    agents: list[Agent],
) -> None:
    with worker(FORK, agents[0].socket) as process:
        assert process.communicate(timeout=60)[0].split() == ["True"] * 15


PAUSE_THE_AGENT = """
import os, signal, sys, kvferry
from harness import cache, eventually
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
pool = kvferry.Client(sys.argv[1]).register(cache(1))
def try_offer():
    try:
        return pool.offer([0], 16, lease=0.01)
    except kvferry.AgentUnavailableError:
        return None
offer = pool.offer([0], 16, lease=600)
os.kill(int(sys.argv[2]), signal.SIGSTOP)
eventually(lambda: try_offer() is None)
offer.revoke()
print(offer.wait(30).name)
os.kill(int(sys.argv[2]), signal.SIGCONT)
print(eventually(try_offer).wait(30).name)
"""


def fill(pipe: int) -> None:
    os.write(pipe, b"." * fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))


def test_a_worker_recovers_and_exits_whatever_becomes_of_its_log() -> None:
    healthy, closed, full = os.pipe(), os.pipe(), os.pipe()
    os.close(closed[0])
    fill(full[1])
    logs = [healthy[1], closed[1], full[1], os.open("/dev/full", os.O_WRONLY)]
    with start_agents(len(logs)) as agents, contextlib.ExitStack() as stack:
        for descriptor in (*logs, healthy[0], full[0]):
            stack.callback(os.close, descriptor)
        processes = [
            stack.enter_context(worker(PAUSE_THE_AGENT, it.socket, str(it.process.pid), stderr=log))
            for it, log in zip(agents, logs, strict=True)
        ]
        for process in processes:
            assert process.communicate(timeout=60)[0].split() == ["REVOKED", "EXPIRED"]
            assert process.returncode == 0
        os.set_blocking(healthy[0], False)
        assert b"does not answer" in os.read(healthy[0], 4096)


def test_transfers_go_on_while_a_read_of_the_identity_hangs() -> None:
    """A lease on a file makes everyone else's `open` wait, as a dead network volume would."""
    with start_agents() as agents, connect(agents) as clients, contextlib.ExitStack() as stack:
        source, target = clients[0].register(cache(1)), clients[1].register(cache(2))
        stack.callback(signal.signal, signal.SIGIO, signal.signal(signal.SIGIO, signal.SIG_IGN))
        file = stack.enter_context(
            Path(agents[0].socket).with_name("identity").joinpath("tls.crt").open()
        )

        def take_lease() -> bool:
            try:
                return fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK) == 0
            except BlockingIOError:
                return False
            except OSError as error:
                pytest.skip(f"this file system has no leases: {error}")

        eventually(take_lease)
        eventually(lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK)
        # Both agents look every 2 s.
        end = time.monotonic() + 2.5
        while time.monotonic() < end:
            with source.offer([0], 16) as offer:
                target.pull([offer.ticket], [1]).wait()
                assert offer.wait() == kvferry.OfferEnd.RELEASED
            time.sleep(0.1)
