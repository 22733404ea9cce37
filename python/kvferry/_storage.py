"""kvferry's own memory. A pool may lie in any memory; only a direct pool needs this."""

import weakref
from collections.abc import Sequence
from typing import Any

from . import _arguments as check
from . import _native, _streams

# By first address. Arrays that view a storage keep it here by keeping it alive.
_LIVE: "weakref.WeakValueDictionary[int, Storage]" = weakref.WeakValueDictionary()


def storage_holding(addr: int, length: int) -> _native.Storage | None:
    """The storage that these bytes lie in, if any."""
    for reference in _LIVE.valuerefs():
        storage = reference()
        if storage is not None and storage.addr <= addr <= storage.addr + storage.size - length:
            return storage._native
    return None


def _interface(addr: int, count: int, typestr: str) -> dict[str, Any]:
    return {"version": 3, "data": (addr, False), "shape": (count,), "typestr": typestr}


class Storage:
    """Memory that starts zeroed, and is freed when no array or pool uses it any more.

    A forked child does not inherit it, and gets `AllocationError` from any use.
    """

    def __init__(self, native: _native.Storage) -> None:
        self._native = native
        _LIVE[self.addr] = self

    @property
    def addr(self) -> int:
        """The address of the first byte."""
        return self._native.addr()

    @property
    def size(self) -> int:
        """The length in bytes."""
        return self._native.size()

    def memset(self, value: int, offset: int, size: int) -> None:
        """Sets `size` bytes from `offset` to `value`. A range that does not fit changes nothing."""
        self._native.memset(
            check.integer("value", value, 255),
            check.integer("offset", offset, check.U64),
            check.integer("size", size, check.U64),
        )

    def read_at(self, offset: int, size: int) -> bytes:
        """Copies out `size` bytes from `offset`."""
        offset = check.integer("offset", offset, check.U64)
        return self._native.read_at(offset, check.integer("size", size, check.U64))

    def write_at(self, offset: int, data: bytes | bytearray | memoryview) -> None:
        """Copies `data` to `offset`."""
        offset = check.integer("offset", offset, check.U64)
        self._native.write_at(offset, check.binary("data", data))

    def _as_bytes(self) -> dict[str, Any]:
        # This raises in a forked child, where using the view would crash.
        self._native.check_process()
        return _interface(self.addr, self.size, "|u1")

    def __repr__(self) -> str:
        return f"<kvferry.{type(self).__name__} of {self.size} bytes>"


class _OnHost(Storage):
    @property
    def numa_node(self) -> int | None:
        """The NUMA node that holds most of the pages, or None if the kernel will not say."""
        return self._native.numa_node()

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._as_bytes()


class HostStorage(_OnHost):
    """Host memory. `numpy.asarray(storage)` views it as bytes.

    Args:
        size: Bytes.
        page_size: "none", "thp", "2MiB" or "1GiB". Reserved huge pages that cannot be had are an
            error, never replaced by ordinary ones.
        numa_node: The node to take pages from; by default the calling thread's.
        shareable: Whether the agent can map it, as a direct pool needs.
    """

    def __init__(
        self,
        size: int,
        *,
        page_size: str = "none",
        numa_node: int | None = None,
        shareable: bool = False,
    ) -> None:
        native = _native.Storage.host(
            check.integer("size", size, check.U64),
            check.text("page_size", page_size),
            check.optional("numa_node", numa_node),
            bool(shareable),
        )
        super().__init__(native)

    def lock(self) -> None:
        """Keeps the pages out of swap."""
        self._native.lock()


class PinnedStorage(_OnHost):
    """Host memory that is pinned for a GPU and placed near it, or locked if there is no GPU.

    `numpy.asarray(storage)` views it as bytes. With `page_size` or `numa_node`, it is placed as
    `HostStorage` would be.
    """

    def __init__(
        self,
        size: int,
        device: int | None = None,
        *,
        page_size: str | None = None,
        numa_node: int | None = None,
    ) -> None:
        native = _native.Storage.pinned(
            check.integer("size", size, check.U64),
            check.optional("device", device),
            None if page_size is None else check.text("page_size", page_size),
            check.optional("numa_node", numa_node),
        )
        super().__init__(native)

    @property
    def is_cuda_pinned(self) -> bool:
        """True if CUDA pinned the memory, and False if it is only locked."""
        return self._native.is_cuda_pinned()


class DeviceStorage(Storage):
    """Memory on the GPU `device`. `torch.as_tensor(storage, device="cuda")` views it as bytes."""

    def __init__(self, size: int, device: int = 0) -> None:
        self.device = check.integer("device", device)
        super().__init__(
            _native.Storage.device(check.integer("size", size, check.U64), self.device)
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._as_bytes()


class _DeviceIntegers:
    def __init__(self, owner: object, addr: int, count: int) -> None:
        self._owner = owner
        self.__cuda_array_interface__ = _interface(addr, count, "<i4")


class ChunkedPrefillPageMetadata:
    """One sequence's block table and length, kept on a GPU across the chunks of a prefill.

    `block_table` and `seq_len` keep their addresses, and `torch.as_tensor(..., device="cuda")`
    views them as int32.
    """

    def __init__(self, device: int, block_capacity: int) -> None:
        self.block_capacity = check.integer("block_capacity", block_capacity)
        self._native = _native.PageMetadata(check.integer("device", device), self.block_capacity)
        table, length = self._native.addresses()
        self.block_table = _DeviceIntegers(self._native, table, self.block_capacity)
        self.seq_len = _DeviceIntegers(self._native, length, 1)

    @property
    def uploaded_blocks(self) -> int:
        """The entries that are on the device."""
        return self._native.uploaded_blocks()

    def update(self, blocks: Sequence[int], seq_len: int, stream: object = None) -> range:
        """Makes the device's table equal to `blocks`, and returns the entries that it uploaded.

        With a `stream` the upload is queued on it; with none it has finished on return.
        """
        table = [check.integer("a block id", block) for block in check.table(blocks)]
        length = check.integer("seq_len", seq_len)
        return range(*self._native.update(table, length, _streams.stream(stream)))
