"""Finds the CUDA handle in a stream or an event of another library, without importing it."""

from typing import Any, NamedTuple

from . import _arguments as check
from .errors import InvalidArgumentError

# CUDA has a protocol for streams but none for events, and libraries keep both kinds of handle under
# the same attributes. Taking one for the other would crash the driver, so the class decides.
_EVENT_CLASSES = {"Event", "CUevent", "cudaEvent_t"}
_STREAM_CLASSES = {"Stream", "_BaseStream", "CUstream", "cudaStream_t"}


class Handles(NamedTuple):
    """At most one is set. The event 0 is one that its library has yet to create and record."""

    stream: int | None = None
    event: int | None = None


def stream_or_event(value: Any) -> Handles:
    if value is None:
        return Handles()
    found = _handles(value)
    if found == Handles():
        raise InvalidArgumentError(
            f"stream is {check.shown(value)}; give a CUDA stream or event, such as a "
            "torch.cuda.Stream or torch.cuda.Event, or a stream's handle as an integer"
        )
    return Handles(*(check.optional("stream", handle, check.U64) for handle in found))


def stream(value: Any) -> int | None:
    """For work that is queued on a stream, which an event cannot stand for."""
    found = stream_or_event(value)
    if found.event is not None:
        raise InvalidArgumentError("stream is an event; give the stream to queue the upload on")
    return found.stream


def _handles(value: Any) -> Handles:
    if hasattr(value, "cuda_stream"):
        return Handles(stream=value.cuda_stream)
    if hasattr(value, "cuda_event"):
        return Handles(event=value.cuda_event)
    if hasattr(value, "__cuda_stream__"):
        return Handles(stream=value.__cuda_stream__()[1])
    classes = {base.__name__ for base in type(value).__mro__}
    if classes & _EVENT_CLASSES:
        return Handles(event=_handle(value, "event_id"))
    if classes & _STREAM_CLASSES:
        return Handles(stream=_handle(value, "native_handle"))
    return Handles(stream=value if hasattr(value, "__index__") else None)


def _handle(value: Any, torch_name: str) -> int | None:
    if hasattr(value, torch_name):
        # torch.Event and torch.Stream serve every kind of device.
        on_cuda = getattr(getattr(value, "device", None), "type", None) == "cuda"
        return getattr(value, torch_name) if on_cuda else None
    # CuPy has `ptr`, cuda.core and Numba have `handle`, and cuda.bindings' objects are handles.
    handle = getattr(value, "ptr", getattr(value, "handle", value))
    handle = getattr(handle, "value", handle)  # a ctypes pointer
    return int(handle) if hasattr(handle, "__int__") else None
