"""Pools and page tables in GPU memory."""

import contextlib
import sys
from types import SimpleNamespace

import driver
import ml_dtypes
import numpy as np
import pytest
from arrays import CUDA, HOST, DeviceArray
from numpy.lib.stride_tricks import as_strided
from rings import Rings

import kvferry
from harness import cache, connect, noise, same_bytes, sequence, start_agents

pytestmark = pytest.mark.gpu


def move(clients, source, target, into=(5, 0, 2), **options):
    with clients[0].register(source).offer([3, 1, 6], 41) as offer:
        return clients[1].register(target, **options).pull([offer.ticket], into).wait()


def arrived(source, target, into=(5, 0, 2)):
    return same_bytes(sequence(source, [3, 1, 6], 41), sequence(target, into, 41))


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "float8_e4m3fn", "uint8"])
def test_each_type_arrives_and_no_other_byte_changes(gpu, clients, rings, name):
    source, expected = (cache(seed, dtype=getattr(ml_dtypes, name, name)) for seed in (1, 2))
    target = DeviceArray(gpu, expected.copy())
    rings.carried(move(clients, DeviceArray(gpu, source), target))
    expected[:, :, [5, 0]] = source[:, :, [3, 1]]
    expected[:, :, 2, :, :9] = source[:, :, 6, :, :9]
    assert same_bytes(target.get(), expected)


LAYOUTS = {
    "token-major": ((2, 2, 8, 16, 4, 8), lambda memory: memory.swapaxes(3, 4)),
    "block-major": ((8, 2, 2, 4, 16, 8), lambda memory: memory.transpose(1, 2, 0, 3, 4, 5)),
    "K beside V": ((2, 8, 4, 16, 2, 8), lambda memory: memory.transpose(0, 4, 1, 2, 3, 5)),
    "transposed pages": ((2, 2, 8, 4, 8, 16), lambda memory: memory.swapaxes(4, 5)),
    "unaligned rows": ((2, 2, 8, 4, 16, 11), lambda memory: memory[..., 1:9]),
    "larger blocks": ((2, 2, 8, 4, 20, 8), lambda memory: memory),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_written_and_read(gpu, clients, rings, layout):
    shape, view = LAYOUTS[layout]
    source, target = cache(1), DeviceArray(gpu, cache(2))
    middle = DeviceArray(gpu, noise(shape, seed=3)).view(view)
    there = move(clients, DeviceArray(gpu, source), middle, into=(3, 1, 6))
    assert arrived(source, middle.get(), into=(3, 1, 6))
    rings.carried(there, move(clients, middle, target))
    assert arrived(source, target.get())


def test_a_gpu_sends_to_a_host_pool_through_its_pinned_ring(gpu, clients, rings):
    source, target = cache(1), cache(2)
    stats = move(clients, DeviceArray(gpu, source), target)
    assert arrived(source, target)
    rings.carried(stats, source="pinned_host", target="host")


def test_a_gpu_receives_from_a_host_pool_through_its_pinned_ring(gpu, clients, rings):
    source, target = cache(1), DeviceArray(gpu, cache(2))
    stats = move(clients, source, target)
    assert arrived(source, target.get())
    rings.carried(stats, source="host", target="pinned_host")


def test_quic_uses_pinned_rings(gpu):
    source, target = cache(1), DeviceArray(gpu, cache(2))
    with start_agents(transport="quic") as agents, connect(agents) as clients:
        rings = Rings(agents)
        stats = move(clients, DeviceArray(gpu, source), target)
        rings.carried(stats, source="pinned_host", target="pinned_host")
    assert arrived(source, target.get())


def test_views_of_device_storage_are_a_pool(gpu, clients, rings):
    source = cache(1)
    storage = kvferry.DeviceStorage(source.nbytes)
    target = DeviceArray(gpu, cache(2), storage.__cuda_array_interface__["data"][0])
    rings.carried(move(clients, DeviceArray(gpu, source), target))
    written = np.frombuffer(storage.read_at(0, storage.size), np.float16).reshape(source.shape)
    assert arrived(source, written)


def test_a_tensor_off_the_current_gpu_registers_and_leaves_that_gpu_current(
    gpus, clients, rings, monkeypatch
):
    if len(gpus) < 2:
        pytest.skip("needs two GPUs")
    current = [0]

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        try:
            yield
        finally:
            current.pop()

    class Tensor(DeviceArray):
        """Refuses as PyTorch's does."""

        def __dlpack__(self, stream=None):
            if self.place != (CUDA, current[-1]):
                raise BufferError("it is not on the current device")
            return super().__dlpack__(stream)

    cuda = SimpleNamespace(is_initialized=lambda: True, device=device)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    source, target = cache(1), Tensor(gpus[1], cache(2))
    with gpus[0].current():
        context = driver.current_context()
        stats = move(clients, Tensor(gpus[0], source), target)
        assert (current, driver.current_context()) == ([0], context)
    assert arrived(source, target.get())
    rings.carried(stats)


@pytest.mark.parametrize("fault", ["host as GPU", "GPU as host", "another GPU", "past the end"])
def test_a_bad_pointer_is_refused_and_the_client_goes_on(gpus, clients, rings, fault):
    source, target = cache(1), DeviceArray(gpus[0], cache(2))
    plane = target[1, 1]
    if fault == "host as GPU":
        plane.base = source.ctypes.data
    elif fault == "GPU as host":
        plane.place = (HOST, 0)
    elif fault == "another GPU":
        plane.place = (CUDA, 1)
    else:
        plane = plane.view(lambda array: as_strided(array, strides=(1 << 24, *array.strides[1:])))
    if fault == "another GPU" and len(gpus) < 2:
        pytest.skip("needs two GPUs")
    with pytest.raises(kvferry.InvalidLayoutError, match="layer 0"):
        clients[1].register([(plane,)])
    rings.carried(move(clients, DeviceArray(gpus[0], source), target))
    assert arrived(source, target.get())


def integers(gpu, array, count):
    address = array.__cuda_array_interface__["data"][0]
    return np.frombuffer(gpu.read(address, 4 * count), np.int32).tolist()


def test_page_metadata_uploads_only_the_tail(gpu):
    metadata = kvferry.ChunkedPrefillPageMetadata(0, 8)
    assert metadata.update([7, 3], 32) == range(2)
    assert metadata.update([7, 3, 9], 40) == range(2, 3)
    assert integers(gpu, metadata.block_table, 3) == [7, 3, 9]
    assert integers(gpu, metadata.seq_len, 1) == [40]


def test_page_metadata_is_uploaded_in_its_streams_order_and_refuses_an_event(gpu):
    metadata, stream = kvferry.ChunkedPrefillPageMetadata(0, 8), gpu.stream()
    metadata.update([7], 16)
    with pytest.raises(kvferry.InvalidArgumentError, match="is an event; give the stream"):
        metadata.update([7, 3], 32, stream.record())
    gate = stream.block()
    assert metadata.update([7, 3], 32, stream) == range(1, 2)
    assert integers(gpu, metadata.seq_len, 1) == [16]
    gate.open()
    stream.synchronize()
    assert integers(gpu, metadata.block_table, 2) == [7, 3]
    assert integers(gpu, metadata.seq_len, 1) == [32]
