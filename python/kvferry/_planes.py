"""Turns arrays into planes, without copying them."""

import contextlib
import math
import sys
from collections.abc import Iterable
from itertools import islice
from typing import Any

from . import _native
from ._arguments import MAX_LAYERS
from ._raw import HostMappings, RawPlane
from ._storage import storage_holding
from ._view import CODES_BY_KIND, CODES_BY_NAME, View
from .errors import InvalidLayoutError

_MAX_PLANES = 8

# DLPack's numbers for devices.
_HOST_DEVICES = {1, 3}
_CUDA_DEVICES = {2, 13}


def planes(layers: Any) -> list[list[_native.Plane]]:
    """The planes of each layer. An error names the layer."""
    if not isinstance(layers, Iterable):
        raise InvalidLayoutError("layers must be a list, such as [(k, v), ...]")
    found, mappings = [], HostMappings()
    for index, layer in enumerate(islice(layers, MAX_LAYERS + 1)):
        try:
            if getattr(layer, "ndim", 5) != 5 or not isinstance(layer, Iterable):
                raise ValueError("give a tuple of planes, such as (k, v) or (latent,)")
            found.append([_plane(array, mappings) for array in islice(layer, _MAX_PLANES + 1)])
        # Array libraries refuse an export with any of these.
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidLayoutError(f"layer {index}: {error}") from error
    return found


def _plane(array: Any, mappings: HostMappings) -> _native.Plane:
    if isinstance(array, RawPlane):
        view = array.checked(mappings)
    elif hasattr(array, "__array_interface__") and hasattr(array, "strides"):
        view = _from_numpy(array)
    elif hasattr(array, "__dlpack__"):
        view = _from_dlpack(array)
    else:
        raise TypeError(f"a {type(array).__name__} is neither a NumPy array nor one with DLPack")
    if len(view.shape) != 4:
        raise ValueError(f"a plane has shape {view.shape}; give [blocks, heads, tokens, dim]")
    strides = [step if size > 1 else 0 for size, step in zip(view.shape, view.strides, strict=True)]
    if min(strides) < 0:
        raise ValueError(f"a plane has strides {view.strides}; none may be negative")

    length = view.length()
    # The direct path needs to know the storage behind a view.
    if storage := storage_holding(view.addr, length):
        region, offset = storage.region(), view.addr - storage.addr()
    else:
        region, offset = _native.Region(view.addr, length, view.device, view.owner), 0
    if not view.writable:
        region = region.read_only()
    return region.plane(offset, (view.code, view.itemsize), view.shape, strides)


def _from_numpy(array: Any) -> View:
    """Unlike NumPy's DLPack export, this also covers the types that ml_dtypes adds."""
    dtype = array.dtype
    code = CODES_BY_NAME.get(dtype.name, CODES_BY_KIND.get(dtype.kind))
    if code is None or not dtype.isnative:
        raise ValueError(f"a plane has type {dtype}; give numbers in this machine's byte order")
    if any(step % dtype.itemsize for step in array.strides):
        raise ValueError(f"a plane's byte strides {array.strides} are not whole elements")
    addr, read_only = array.__array_interface__["data"]
    strides = [step // dtype.itemsize for step in array.strides]
    return View(addr, None, code, dtype.itemsize, list(array.shape), strides, not read_only, array)


def _from_dlpack(array: Any) -> View:
    place, device = array.__dlpack_device__()
    if place not in _HOST_DEVICES | _CUDA_DEVICES:
        raise ValueError(f"a plane is on DLPack device type {place}; give host or CUDA memory")
    if place in _CUDA_DEVICES:
        with _current_in_torch(device):
            # Offers and pulls order themselves after the caller's work, so the export need not.
            capsule = _export(array, stream=-1)
    else:
        capsule = _export(array)
    addr, (place, device), (code, bits, lanes), shape, strides, writable = _native.describe(capsule)
    if bits * lanes % 8 or bits * lanes > 128:
        raise ValueError(f"a plane has elements of {bits * lanes} bits; view it as uint8")
    if not addr:
        raise ValueError(f"a plane of shape {shape} has no memory")
    if strides is None:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    gpu = device if place in _CUDA_DEVICES else None
    return View(addr, gpu, code, bits * lanes // 8, shape, strides, writable, capsule)


def _export(array: Any, **options: Any) -> object:
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # how the protocol tells a producer that predates versions
        return array.__dlpack__(**options)


def _current_in_torch(device: int) -> contextlib.AbstractContextManager[object]:
    """PyTorch exports only from its current GPU, which it tracks apart from the driver's.

    Any array may wrap a tensor, so this asks whether PyTorch uses CUDA, not what the array is.
    """
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return contextlib.nullcontext()
    switch: contextlib.AbstractContextManager[object] = cuda.device(device)
    return switch
