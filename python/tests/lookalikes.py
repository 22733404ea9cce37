"""Streams and events with the attributes that each CUDA library gives its own, around a handle."""

import ctypes
from types import SimpleNamespace


def instance(name, *bases, **attributes):
    return type(name, tuple(type(base, (), {}) for base in bases), attributes)()


def binding(name, handle):
    return instance(name, __int__=lambda _: handle, __index__=lambda _: handle)


CUDA = SimpleNamespace(type="cuda")

STREAMS = {
    "integer": lambda handle: handle,
    "torch.cuda": lambda handle: instance("Stream", cuda_stream=handle),
    "torch": lambda handle: instance("Stream", native_handle=handle, device=CUDA),
    "protocol": lambda handle: instance("Queue", __cuda_stream__=lambda _: (0, handle)),
    "cupy": lambda handle: instance("ExternalStream", "_BaseStream", ptr=handle),
    "cuda.bindings": lambda handle: binding("CUstream", handle),
}

EVENTS = {
    # It inherits an `event_id` from torch.Event, which is not its handle.
    "torch.cuda": lambda handle: instance("Event", cuda_event=handle, event_id=0, device=CUDA),
    "torch": lambda handle: instance("Event", event_id=handle, device=CUDA),
    "cupy": lambda handle: instance("Event", ptr=handle),
    "cuda.core": lambda handle: instance("Event", handle=binding("CUevent", handle)),
    "cuda.bindings": lambda handle: binding("CUevent", handle),
    "numba": lambda handle: instance("Event", handle=ctypes.c_void_p(handle)),
}
