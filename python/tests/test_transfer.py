"""What arrives, and what is left alone."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import kvferry
from harness import cache, connect, noise, same_bytes, sequence, start_agents


def test_a_pull_writes_the_requested_tokens_and_no_other_byte(pair):
    expected = pair.target.copy()
    expected[:, :, 6, :, 4:] = pair.source[:, :, 5, :, 4:]
    expected[:, :, 0, :, :7] = pair.source[:, :, 2, :, :7]

    offer = pair.prefill.offer([5, 2], 30, fingerprint=b"prompt")
    stats = pair.decode.pull(offer.ticket, [6, 0], 23, b"prompt", skip_tokens=4).wait()

    assert same_bytes(pair.target, expected)
    assert (stats.bytes, stats.tokens, stats.layers) == (2 * 2 * 4 * 19 * 8 * 2, 23, 2)
    assert (stats.path, stats.transport) == ("staged", "quic")
    assert offer.wait(10) == kvferry.OfferEnd.RELEASED == "released"


def test_nixl_moves_the_bytes_and_is_never_loaded_into_the_worker():
    source, target = cache(1), cache(2)
    with start_agents(transport="tcp") as agents, connect(agents) as (prefill, decode):
        offer = prefill.register(source).offer(range(8), 128)
        assert decode.register(target).pull([offer.ticket], np.arange(8)).wait().transport == "tcp"
        with open("/proc/self/maps") as maps:
            loaded = maps.read()
    assert same_bytes(source, target)
    assert not [name for name in ("libnixl", "libucp", "libhwloc") if name in loaded]


def test_two_ranks_fill_one_token_major_pool_of_another_block_size(clients):
    source = cache(1)
    ranks = [
        clients[0].register(source[:, :, :, 2 * rank : 2 * rank + 2], tp_rank=rank, tp_size=2)
        for rank in range(2)
    ]
    offers = [pool.offer([7, 1, 4], 40, key=b"secret") for pool in ranks]
    tickets = [kvferry.ticket(pool.address, b"secret") for pool in ranks]
    assert tickets == [offer.ticket for offer in offers]

    target = np.zeros((2, 2, 3, 32, 4, 8), np.float16).swapaxes(3, 4)
    assert clients[1].register(target).pull(tickets, [2, 0]).wait().sources == 2
    assert same_bytes(sequence(target, [2, 0], 40), sequence(source, [7, 1, 4], 40))


def test_a_pipeline_stage_takes_its_own_layers(clients):
    source, target = cache(1, layers=4), cache(2)
    offer = clients[0].register(source).offer(range(8), 128)
    stage = clients[1].register(target, first_layer=1, total_layers=4)
    stage.pull([offer.ticket], range(8)).wait()
    assert same_bytes(target, source[1:3])


def test_a_hybrid_model_moves_its_window_and_its_state(clients):
    def model(client, seed):
        attention, state = cache(seed), noise((4, 1, 1, 100), np.uint8, seed)
        groups = [
            kvferry.Group([0]),
            kvferry.Group([1], window=16),
            kvferry.Group([2], opaque="ssm"),
        ]
        return attention, state, client.register([*attention, (state,)], groups=groups)

    (source, source_state, prefill), (target, state, decode) = map(model, clients, (1, 2))
    offer = prefill.offer([[0, 1, 2], [None, None, 3], [2]], 48)
    decode.pull([offer.ticket], [[5, 6, 7], [None, None, 4], [1]]).wait()
    assert same_bytes(target[0, :, 5:], source[0, :, :3])
    assert same_bytes(target[1, :, 4], source[1, :, 3])
    assert same_bytes(state[1], source_state[2])


def test_a_streamed_offer_delivers_layer_by_layer(pair):
    offer = pair.prefill.offer([3], 32, ready=False)
    pull = pair.decode.pull([offer.ticket], [0, 1])
    offer.advance(layers=1, blocks=[4])
    assert pull.wait(layers=1, timeout=20).layers == 1
    assert same_bytes(pair.target[0, :, :2], pair.source[0, :, 3:5])
    assert pull.poll() is None

    pair.source[1] = noise(pair.source[1].shape, seed=9)
    offer.advance()
    pull.wait()
    assert same_bytes(pair.target[:, :, :2], pair.source[:, :, 3:5])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float32])
def test_a_type_moves_only_into_the_same_type(clients, dtype):
    source, target = cache(1, dtype=dtype), cache(2, dtype=dtype)
    offer = clients[0].register(source).offer(range(8), 128)
    other = clients[1].register(target.view(f"u{target.itemsize}"))
    with pytest.raises(kvferry.PoolMismatchError, match="element type"):
        other.pull([offer.ticket], range(8)).wait()
    clients[1].register(target).pull([offer.ticket], range(8)).wait()
    assert same_bytes(source, target)


class Exporter:
    """An array that has DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldExporter(Exporter):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@pytest.mark.parametrize("exporter", [Exporter, OldExporter])
def test_dlpack_planes_are_written_in_place(clients, pair, exporter):
    target = np.zeros((2, 2, 8, 16, 4, 8), np.float16).swapaxes(3, 4)
    pool = clients[1].register([(exporter(k), exporter(v)) for k, v in target])
    with pair.prefill.offer(range(8), 128) as offer:
        pool.pull([offer.ticket], range(8)).wait()
    assert same_bytes(target, pair.source)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16"])
def test_torch_tensors_exchange_with_arrays_of_their_type(clients, name):
    torch = pytest.importorskip("torch")
    source = cache(1, dtype=getattr(ml_dtypes, name, name))
    target = torch.zeros(source.shape, dtype=getattr(torch, name))
    with clients[0].register(source).offer(range(8), 128) as offer:
        clients[1].register(target).pull([offer.ticket], torch.arange(8)).wait()
    assert target.view(torch.uint8).numpy().tobytes() == source.tobytes()


def test_views_of_shareable_storage_make_a_direct_pool(clients, pair):
    storage = kvferry.HostStorage(pair.source.nbytes, shareable=True)
    target = np.asarray(storage).view(np.float16).reshape(pair.source.shape)
    with pair.prefill.offer(range(8), 128) as offer:
        clients[1].register(target, direct=True).pull([offer.ticket], range(8)).wait()
    assert storage.read_at(0, storage.size) == pair.source.tobytes()
    with pytest.raises(kvferry.InvalidLayoutError, match="shareable"):
        clients[1].register(pair.target, direct=True)


def test_the_example_runs():
    example = Path(__file__).parents[2] / "examples/python/transfer.py"
    assert b"arrived intact over quic" in subprocess.check_output([sys.executable, example])
