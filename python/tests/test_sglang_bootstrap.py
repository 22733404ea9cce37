"""What a stranger can do with the bootstrap port, and the secret and metadata behind it."""

import contextlib
import json
import socket

import numpy as np
import pytest

import kvferry
from harness import start_agents
from kvferry._serving.secret import SecretKeeper, SecretReader
from kvferry.sglang.directory import ask
from kvferry.sglang.metadata import Column, Metadata
from sglang_ranks import Server

GARBAGE = [
    b"\n",
    b"\xff\x00" * 50 + b"\n",
    b"GET /route HTTP/1.1\r\n\r\n",
    b"[" * 4000 + b"\n",
    b"x" * (1 << 20),
    b'{"kvferry": 1, "room": []}\n',
    b'{"kvferry": 1, "token": 5, "keeper": "x", "dp_rank": 0}\n',
]


@pytest.fixture
def prefill(agents):
    with Server(agents[0]) as server:
        server.address = "127.0.0.1", server.port
        yield server


def test_garbage_and_idle_connections_keep_nobody_out(prefill):
    before = ask(prefill.address)
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection(prefill.address))
        for garbage in GARBAGE:
            with socket.create_connection(prefill.address, 10) as connection:  # noqa: SIM117
                with contextlib.suppress(ConnectionError):
                    connection.sendall(garbage)
                    assert connection.recv(100) == b""
        assert ask(prefill.address) == before


def test_only_the_servers_own_ranks_can_write(prefill):
    before = ask(prefill.address)
    with pytest.raises(kvferry.PeerRefusedError):
        ask(prefill.address, token="guess", dp_rank=0, keeper="forged")
    ask(prefill.address, dp_rank=0, keeper="forged")
    assert ask(prefill.address) == before


def test_the_port_tells_nothing_that_lets_another_cluster_pull(prefill, clients):
    answer, manager = ask(prefill.address), prefill.managers[0]
    assert set(answer) == {"kvferry", "keepers"}
    assert manager.pool.address not in json.dumps(answer)
    (keeper,) = answer["keepers"]
    assert SecretReader.unpack(SecretReader(clients[1]).start(keeper).wait())[0] == manager.secret
    with start_agents(1) as (agent,), kvferry.Client(agent.socket) as stranger:  # noqa: SIM117
        with pytest.raises(kvferry.PeerRefusedError):
            SecretReader(stranger).start(keeper).wait()


def test_a_secret_serves_any_number_of_readers_at_once(clients):
    keeper, reader = SecretKeeper(clients[0], note=b"n" * 10_000), SecretReader(clients[1])
    pulls = [reader.start(keeper.address) for _ in range(8)]
    assert {reader.unpack(pull.wait()) for pull in pulls} == {(keeper.secret, b"n" * 10_000)}
    keeper.close()


def metadata(**sizes):
    rows = {name: np.full((2, size), size, np.uint8) for name, size in sizes.items()}
    return rows, Metadata({name: Column(it.ctypes.data, *it.shape) for name, it in rows.items()})


def test_only_the_hidden_states_may_differ_in_size():
    theirs, prefill = metadata(output_ids=8, output_hidden_states=4)
    theirs["output_ids"][0] = 5
    ours, decode = metadata(output_ids=8, output_hidden_states=16)
    decode.unpack(prefill.pack(0), 1)
    assert ours["output_ids"].tolist() == [[8] * 8, [5] * 8]
    assert ours["output_hidden_states"].tolist() == [[16] * 16, [0] * 16]

    ours, decode = metadata(output_ids=8, masks=3)
    with pytest.raises(kvferry.PoolMismatchError, match="masks"):
        decode.unpack(prefill.pack(0), 1)
    for garbage in (b"", b"[]\n", prefill.pack(0)[:-1]):
        with pytest.raises(kvferry.ProtocolError):
            decode.unpack(garbage, 1)
    assert (ours["output_ids"] == 8).all()
