"""Mooncake and iperf3 as movers for `kvferry bench --peer`.

Answers `ToMover` of agent/bench/src/protocol.rs. The memory belongs to a worker of the benchmark,
which fills and checks it exactly as it does for kvferry; this only maps it and moves the bytes.
"""

import ctypes
import json
import mmap
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

Run = tuple[int, int, int]


class Mover:
    """Each method answers the request of its name."""

    def serve(self, setting: str) -> None:
        """Both movers' passive sides run on threads or processes of their own."""

    def rest(self) -> None:
        """See `serve`."""


@dataclass
class Engine:
    engine: Any
    batch: int
    peer: str = ""
    peer_base: int = 0


class Mooncake(Mover):
    """The transfer engine over TCP, timed around batch calls whose lists are made beforehand."""

    def __init__(self) -> None:
        self.engines: dict[str, Engine] = {}
        self.mapping: mmap.mmap | None = None
        self.base = 0

    def hello(self) -> dict[str, Any]:
        os.environ.update(
            MC_FORCE_TCP="1",
            # Otherwise every page opens a connection of its own.
            MC_TCP_ENABLE_CONNECTION_POOL="1",
            # The default queue refuses a batch of more than 2,048 pages.
            MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER="65535",
        )
        os.environ.setdefault("MC_TCP_SLICE_SIZE", str(1 << 20))
        os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
        settings = os.environ.get("MCS", "lanes=4 batch=1024").split(";")
        return {"pid": os.getpid(), "settings": settings, "moves_pages": True}

    def open(self, setting: str, ip: str, memory: str) -> tuple[str, int]:
        from mooncake.engine import TransferEngine  # type: ignore[import-not-found]

        if self.mapping is None:
            with open(memory, "r+b") as file:
                flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
                self.mapping = mmap.mmap(file.fileno(), 0, flags)
            self.base = ctypes.addressof(ctypes.c_char.from_buffer(self.mapping))
        values = dict(word.split("=") for word in setting.split())
        os.environ["MC_TCP_LANES_PER_PEER"] = values["lanes"]
        engine = TransferEngine()
        check("initialize", engine.initialize(ip, "P2PHANDSHAKE", "tcp", ""))
        check("register_memory", engine.register_memory(self.base, len(self.mapping)))
        self.engines[setting] = Engine(engine, int(values["batch"]))
        return f"{ip}:{engine.get_rpc_port()}", self.base

    def connect(self, setting: str, card: tuple[str, int]) -> None:
        self.engines[setting].peer, self.engines[setting].peer_base = card

    def prepare(self, setting: str, write: bool, runs: list[Run]) -> None:
        chosen = self.engines[setting]
        here, there = (0, 1) if write else (1, 0)
        engine = chosen.engine
        self.call = engine.batch_transfer_sync_write if write else engine.batch_transfer_sync_read
        self.batches = [
            (
                chosen.peer,
                [self.base + run[here] for run in batch],
                [chosen.peer_base + run[there] for run in batch],
                [run[2] for run in batch],
            )
            for batch in (runs[at : at + chosen.batch] for at in range(0, len(runs), chosen.batch))
        ]

    def go(self) -> dict[str, float]:
        began = time.perf_counter()
        for batch in self.batches:
            check("the batch transfer", self.call(*batch))
        seconds = time.perf_counter() - began
        moved = sum(sum(batch[3]) for batch in self.batches)
        return {"seconds": seconds, "bytes": moved, "other_cpu": 0.0}


def check(call: str, status: int) -> None:
    if status != 0:
        raise RuntimeError(f"{call} returned {status}")


class Iperf3(Mover):
    """What TCP carries with no pages to find: one buffer, which stays in cache, sent many times."""

    # Enough that a new connection's slow start does not count.
    BYTES = 512 << 20

    def __init__(self) -> None:
        self.server: subprocess.Popen[bytes] | None = None

    def hello(self) -> dict[str, Any]:
        if not shutil.which("iperf3"):
            raise RuntimeError("iperf3 is not installed")
        settings = os.environ.get("IPS", "-l 128K;-l 1M;-l 128K -P 2").split(";")
        return {"pid": os.getpid(), "settings": settings, "moves_pages": False}

    def open(self, setting: str, ip: str, memory: str) -> tuple[str, int]:
        if self.server is None:
            with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe:
                probe.bind((ip, 0))
                self.address = (ip, probe.getsockname()[1])
            server = ["iperf3", "--server", "--bind", ip, "--port", str(self.address[1])]
            self.server = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *server],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )
        return self.address

    def connect(self, setting: str, card: tuple[str, int]) -> None:
        self.peer = card

    def prepare(self, setting: str, write: bool, runs: list[Run]) -> None:
        client = ["iperf3", "--json", "--client", self.peer[0], "--port", str(self.peer[1])]
        self.client = [*client, "--bytes", str(self.BYTES), *setting.split()]

    def serve(self, setting: str) -> None:
        # The server opens its port anew after each test.
        time.sleep(0.02)

    def go(self) -> dict[str, float]:
        output = subprocess.run(self.client, stdin=subprocess.DEVNULL, capture_output=True).stdout
        report = json.loads(output)
        if "error" in report:
            raise RuntimeError(report["error"])
        received, cpu = report["end"]["sum_received"], report["end"]["cpu_utilization_percent"]
        cores = (cpu["host_total"] + cpu["remote_total"]) / 100
        seconds = received["seconds"]
        return {"seconds": seconds, "bytes": received["bytes"], "other_cpu": cores * seconds}


def main() -> None:
    mover = {"mooncake": Mooncake, "iperf3": Iperf3}[sys.argv[1]]()
    # Libraries log to standard output, which must not reach the pipe.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        request = json.loads(line)
        name, arguments = (request, {}) if isinstance(request, str) else request.popitem()
        try:
            reply = {"Ok": getattr(mover, name.lower())(**arguments)}
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            reply = {"Err": str(error)}
        print(json.dumps(reply), file=replies, flush=True)
    # Mooncake's engines take a second each to shut down, and hold nothing that outlives us.
    os._exit(0)


if __name__ == "__main__":
    main()
