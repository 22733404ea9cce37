"""The little of CUDA's driver API that the tests need, for a real GPU or an emulated one."""

import contextlib
import ctypes
import threading
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

_NON_BLOCKING = 1
_DISABLE_TIMING = 2
_GLOBAL_CAPTURE = 0
_HostFunction = ctypes.CFUNCTYPE(None, c_void_p)

try:
    _library = ctypes.CDLL("libcuda.so.1")
except OSError:
    _library = None


def call(name, *arguments):
    status = getattr(_library, name)(*arguments)
    assert status == 0, f"{name} gave CUDA error {status}"


def made(kind, name, *arguments):
    """The result of a call that writes it to its first argument."""
    result = kind()
    call(name, byref(result), *arguments)
    return result


def gpu_count():
    usable = _library is not None and _library.cuInit(0) == 0
    return made(c_int, "cuDeviceGetCount").value if usable else 0


def current_context():
    return made(c_void_p, "cuCtxGetCurrent").value


class Gpu:
    """One device. All that it makes lasts until `close`."""

    def __init__(self, index):
        self.index = index
        self._context = made(c_void_p, "cuDevicePrimaryCtxRetain", index)
        self._gates = []
        self._owned = []

    @contextlib.contextmanager
    def current(self):
        call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            made(c_void_p, "cuCtxPopCurrent_v2")

    def call(self, name, *arguments):
        with self.current():
            call(name, *arguments)

    def own(self, kind, create, destroy, *arguments):
        with self.current():
            handle = made(kind, create, *arguments)
        self._owned.append((destroy, handle))
        return handle.value

    def allocate(self, size):
        return self.own(c_uint64, "cuMemAlloc_v2", "cuMemFree_v2", c_size_t(size))

    def write(self, address, data):
        self.call("cuMemcpyHtoD_v2", c_uint64(address), data, c_size_t(len(data)))
        # The copy may return before its last bytes have landed.
        self.call("cuStreamSynchronize", None)

    def read(self, address, size):
        data = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoH_v2", data, c_uint64(address), c_size_t(size))
        return data.raw

    def stream(self):
        handle = self.own(c_void_p, "cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING)
        return Stream(self, handle)

    def event(self):
        return Event(self.own(c_void_p, "cuEventCreate", "cuEventDestroy_v2", _DISABLE_TIMING))

    def gate(self):
        self._gates.append(Gate())
        return self._gates[-1]

    def open_gates(self):
        for gate in self._gates:
            gate.open()

    def close(self):
        self.call("cuCtxSynchronize")
        for destroy, handle in reversed(self._owned):
            self.call(destroy, handle)


class Gate:
    """A host function that holds up its stream, as a long kernel would, until it is opened."""

    def __init__(self):
        opened = threading.Event()
        self.open = opened.set
        self.function = _HostFunction(lambda _: opened.wait())


class Event:
    def __init__(self, handle):
        self.cuda_event = handle


class Stream:
    def __init__(self, gpu, handle):
        self._gpu = gpu
        self._handle = c_void_p(handle)
        self.cuda_stream = handle

    def block(self):
        gate = self._gpu.gate()
        self._gpu.call("cuLaunchHostFunc", self._handle, gate.function, None)
        return gate

    def fill(self, array, byte):
        """Queues a write of `byte` over a contiguous array."""
        address, size = c_uint64(array.address), c_size_t(array.nbytes)
        self._gpu.call("cuMemsetD8Async", address, byte, size, self._handle)

    def record(self, event=None):
        event = event or self._gpu.event()
        self._gpu.call("cuEventRecord", c_void_p(event.cuda_event), self._handle)
        return event

    def wait_for(self, event):
        self._gpu.call("cuEventSynchronize", c_void_p(event.cuda_event))

    def synchronize(self):
        self._gpu.call("cuStreamSynchronize", self._handle)

    @contextlib.contextmanager
    def capture(self):
        """Fails at the end if anything, on any thread, has invalidated the capture."""
        self._gpu.call("cuStreamBeginCapture_v2", self._handle, _GLOBAL_CAPTURE)
        try:
            yield
        finally:
            graph = c_void_p()
            self._gpu.call("cuStreamEndCapture", self._handle, byref(graph))
            self._gpu.call("cuGraphDestroy", graph)
