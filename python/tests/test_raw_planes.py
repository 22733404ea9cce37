"""Planes that are given by their addresses."""

import ctypes
import gc
import mmap
import weakref

import ml_dtypes
import numpy as np
import pytest

import kvferry
from harness import noise, same_bytes

SHAPE, STRIDES = (3, 2, 16, 128), (4096, 2048, 128, 1)
BLOCK = mmap.PAGESIZE


@pytest.mark.parametrize("dtype", ["bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_a_raw_plane_exchanges_with_an_array_and_keeps_its_owner(clients, dtype):
    source, target = noise((3, 16, 2, 128), ml_dtypes.bfloat16), np.zeros(SHAPE, ml_dtypes.bfloat16)
    expected, owner = source.swapaxes(1, 2).copy(), weakref.ref(source)
    plane = kvferry.plane(source.ctypes.data, SHAPE, (4096, 128, 256, 1), dtype, owner=source)
    offer = clients[0].register([(plane,)]).offer(range(3), 48)
    del source, plane
    gc.collect()
    assert owner() is not None
    clients[1].register([(target,)]).pull(offer.ticket, range(3)).wait()
    assert same_bytes(target, expected)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((0, SHAPE, STRIDES, "uint8"), "null"),
        ((4096, SHAPE[1:], STRIDES, "uint8"), "has shape"),
        ((4096, (0, 1, 1, 1), STRIDES, "uint8"), "empty axis"),
        ((4096, SHAPE, (-1, 1, 1, 1), "uint8"), "strides is -1"),
        ((4096, SHAPE, (2**63, 1, 1, 1), "uint8"), "past the last address"),
        ((4096, SHAPE, STRIDES, "float17"), "give one of"),
        ((4096, SHAPE, STRIDES, "uint8"), "no host memory is mapped at 0x1000"),
    ],
)
def test_a_plane_that_cannot_be_is_refused(clients, arguments, words):
    with pytest.raises(kvferry.RequestError, match=words):
        clients[0].register([(kvferry.plane(*arguments),)])


def three_pages(middle_rights):
    memory = mmap.mmap(-1, 3 * BLOCK)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    middle = ctypes.c_void_p(address + BLOCK)
    assert ctypes.CDLL(None).mprotect(middle, ctypes.c_size_t(BLOCK), middle_rights) == 0
    return [(kvferry.plane(address, (3, 1, 1, BLOCK), (BLOCK, 0, 0, 1), "uint8", owner=memory),)]


def test_a_hole_in_the_middle_is_found(clients):
    with pytest.raises(kvferry.InvalidLayoutError, match=r"layer 0: .* no host memory is mapped"):
        clients[0].register(three_pages(0))


def test_read_only_memory_can_be_offered_and_not_pulled_into(clients):
    pool = clients[0].register(three_pages(mmap.PROT_READ))
    offer = pool.offer([1], 1)
    with pytest.raises(kvferry.InvalidLayoutError, match="read-only"):
        pool.pull(offer.ticket, [0])
