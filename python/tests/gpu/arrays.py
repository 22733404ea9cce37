"""Arrays in GPU memory that export themselves through DLPack."""

import copy
import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p

import numpy as np

HOST, CUDA = 1, 2
_CODES = {"uint8": 1, "float16": 2, "float32": 2, "bfloat16": 4, "float8_e4m3fn": 10}
_CAPSULE_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


class DeviceArray:
    """A copy of a contiguous NumPy array, whose views follow the same views of the original."""

    def __init__(self, gpu, original, address=None):
        self._gpu = gpu
        self._whole = self._view = original
        self.base = address or gpu.allocate(original.nbytes)
        self.place = (CUDA, gpu.index)
        gpu.write(self.base, original.tobytes())

    def __getattr__(self, name):
        if name not in ("shape", "dtype", "ndim", "nbytes"):
            raise AttributeError(name)
        return getattr(self._view, name)

    @property
    def address(self):
        return self.base + self._view.ctypes.data - self._whole.ctypes.data

    def view(self, change):
        view = copy.copy(self)
        view._view = change(self._view)
        return view

    def __getitem__(self, index):
        return self.view(lambda array: array[index])

    def __iter__(self):
        return (self[index] for index in range(self.shape[0]))

    def get(self):
        """What it holds now, without waiting for any stream."""
        data = self._gpu.read(self.base, self._whole.nbytes)
        offset = self.address - self.base
        return np.ndarray(self.shape, self.dtype, data, offset, self._view.strides)

    def __dlpack_device__(self):
        return self.place

    def __dlpack__(self, stream=None):
        size, axes = self.dtype.itemsize, c_int64 * self.ndim
        shape, strides = axes(*self.shape), axes(*(step // size for step in self._view.strides))
        code = _CODES[self.dtype.name]
        self._tensor = _ManagedTensor(
            self.address, self.place, self.ndim, code, size * 8, 1, shape, strides
        )
        return _new_capsule(ctypes.addressof(self._tensor), _CAPSULE_NAME, None)
