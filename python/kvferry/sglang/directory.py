"""What answers on prefill's bootstrap port, and how to ask it.

A connection carries one line of JSON each way. Anybody may read the directory, which holds only
where the server keeps its secret and which data-parallel rank has a room. Only members of the
agents' cluster can fetch that secret. Writing takes a token that the server's ranks inherit.
"""

import asyncio
import contextlib
import hmac
import json
import os
import secrets
import socket
import threading
import time
from typing import Any

from ..errors import IncompatibleError, PeerRefusedError, PeerUnavailableError

VERSION = 1
TIMEOUT = 5.0
# A question is at most a token and an address, and an answer an address for each replica.
_QUESTION_BYTES = 4 << 10
_ANSWER_BYTES = 1 << 20
_CONNECTIONS = 256
_ROOMS = 1 << 16
_TOKEN = "KVFERRY_SGLANG_TOKEN"


def token() -> str:
    """The first call makes it, and must come before the server starts its ranks."""
    if not os.environ.get(_TOKEN):
        os.environ[_TOKEN] = secrets.token_hex(16)
    return os.environ[_TOKEN]


class Directory:
    """SGLang makes one in the front process of a prefill server."""

    def __init__(self, host: str, port: int) -> None:
        self._token = token().encode()
        self._keepers: dict[int, str] = {}
        self._rooms: dict[int, int] = {}
        self._connections: dict[asyncio.StreamWriter, None] = {}
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
        self.port = listener.getsockname()[1]
        self._loop = asyncio.new_event_loop()
        self._closed = asyncio.Event()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete,
            args=[self._listen(listener)],
            name="kvferry-directory",
            daemon=True,
        )
        self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closed.set)
            self._thread.join()
            self._loop.close()

    async def _listen(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(
            self._serve, sock=listener, limit=_QUESTION_BYTES, backlog=4 * _CONNECTIONS
        )
        await self._closed.wait()
        server.close()
        for writer in self._connections:
            writer.transport.abort()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The oldest makes room, so that connections which say nothing cannot keep others out.
        if len(self._connections) >= _CONNECTIONS:
            oldest = next(iter(self._connections))
            del self._connections[oldest]
            oldest.transport.abort()
        self._connections[writer] = None
        with contextlib.suppress(Exception):
            question = json.loads(await asyncio.wait_for(reader.readline(), TIMEOUT))
            writer.write(json.dumps({"kvferry": VERSION, **self._answer(question)}).encode())
            writer.write(b"\n")
        self._connections.pop(writer, None)
        writer.close()

    def _answer(self, question: dict[str, Any]) -> dict[str, Any]:
        if question["kvferry"] != VERSION:
            return {}
        if "token" not in question:
            if "room" in question:
                return {"dp_rank": self._rooms.get(question["room"])}
            return {"keepers": list(self._keepers.values())}
        if not hmac.compare_digest(question["token"].encode(), self._token):
            return {"refused": True}
        if "keeper" in question:
            self._keepers[question["dp_rank"]] = question["keeper"]
        else:
            self._rooms.pop(question["room"], None)
            self._rooms[question["room"]] = question["dp_rank"]
            if len(self._rooms) > _ROOMS:
                del self._rooms[next(iter(self._rooms))]
        return {}


def ask(address: tuple[str, int], **question: object) -> dict[str, Any]:
    place = f"the bootstrap port {address[1]} of {address[0]!r}"
    deadline, line = time.monotonic() + TIMEOUT, b""
    try:
        with socket.create_connection(address, TIMEOUT) as connection:
            # The empty line makes another backend's HTTP server answer, and so give itself away.
            connection.sendall(json.dumps({"kvferry": VERSION, **question}).encode() + b"\r\n\r\n")
            while b"\n" not in line and len(line) < _ANSWER_BYTES:
                connection.settimeout(max(deadline - time.monotonic(), 1e-6))
                if not (more := connection.recv(1 << 16)):
                    break
                line += more
    except (OSError, OverflowError, ValueError) as error:
        raise PeerUnavailableError(f"{place} does not answer: {error}") from error
    if not line:
        raise PeerUnavailableError(f"{place} closed the connection without an answer")
    try:
        answer: dict[str, Any] = json.loads(line)
        understood = answer["kvferry"] == VERSION
    except (KeyError, RecursionError, TypeError, ValueError):
        understood = False
    if not understood:
        raise IncompatibleError(
            f"{place} is not served by this version of kvferry's backend; start both servers "
            "with --disaggregation-transfer-backend kvferry"
        )
    if "refused" in answer:
        raise PeerRefusedError(
            f"{place} refuses this rank's token; give each server a port of its own, and if the "
            f"ranks do not inherit their server's environment, set {_TOKEN} to one secret for all"
        )
    return answer
