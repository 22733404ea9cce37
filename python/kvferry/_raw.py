"""Planes that an engine describes by a raw pointer."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import _arguments as check
from ._view import CODES_BY_KIND, CODES_BY_NAME, View
from .errors import InvalidLayoutError

# Each type's code and size.
_TYPES = {
    **{name: (code, 2 if name == "bfloat16" else 1) for name, code in CODES_BY_NAME.items()},
    **{f"float{8 * size}": (CODES_BY_KIND["f"], size) for size in (2, 4, 8)},
    **{f"int{8 * size}": (CODES_BY_KIND["i"], size) for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": (CODES_BY_KIND["u"], size) for size in (1, 2, 4, 8)},
}


class HostMappings:
    """This process's readable memory, as it is when first asked for."""

    @functools.cached_property
    def _readable(self) -> list[tuple[int, int, bool]]:
        lines = (line.split()[:2] for line in Path("/proc/self/maps").read_bytes().splitlines())
        spans = ((*span.split(b"-"), rights) for span, rights in lines if rights.startswith(b"r"))
        return [(int(start, 16), int(end, 16), b"w" in rights) for start, end, rights in spans]

    def is_writable(self, addr: int, length: int) -> bool:
        """Raises ValueError unless all of the bytes can be read."""
        reached, writable = addr, True
        for start, end, may_write in self._readable:
            if start <= reached < min(end, addr + length):
                reached, writable = end, writable and may_write
        if reached < addr + length:
            raise ValueError(
                f"a plane covers {length} bytes from {addr:#x}, but no host memory is mapped at "
                f"{reached:#x}; check its address, shape and strides, or name its GPU in device"
            )
        return writable


@dataclass(frozen=True)
class RawPlane:
    """Made by `plane`."""

    _view: View

    def checked(self, mappings: HostMappings) -> View:
        """The library itself asks CUDA about a GPU's memory."""
        view = self._view
        if view.device is not None:
            return view
        return view._replace(writable=mappings.is_writable(view.addr, view.length()))


def plane(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: object,
    device: int | None = None,
    owner: object = None,
) -> RawPlane:
    """Describes memory that is known only by its address, for `Client.register`.

    The memory must stay allocated while its pool is registered.

    Args:
        address: Of the first element.
        shape: `[blocks, heads, tokens, dim]`.
        strides: For the same axes, in elements.
        dtype: A name such as "bfloat16", or a type of NumPy or PyTorch.
        device: The CUDA device that the memory is on, or None for the host.
        owner: An object to keep alive for as long as the memory is in use.
    """
    if not check.integer("address", address, check.U64):
        raise InvalidLayoutError("a plane's address is null; allocate its memory first")
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in _TYPES:
        raise InvalidLayoutError(
            f"a plane has type {check.shown(dtype)}; give one of {', '.join(_TYPES)}"
        )
    extents, steps = _axes("shape", shape), _axes("strides", strides)
    if not all(extents):
        raise InvalidLayoutError(f"a plane of shape {extents} has an empty axis")
    device = check.optional("device", device)
    view = View(int(address), device, *_TYPES[name], extents, steps, True, owner)
    if view.addr + view.length() > check.U64:
        raise InvalidLayoutError(
            f"a plane of shape {extents} with strides {steps} runs past the last address"
        )
    return RawPlane(view)


def _axes(name: str, values: object) -> list[int]:
    if not isinstance(values, Sequence) or len(values) != 4:
        raise InvalidLayoutError(
            f"a plane has {name} {check.shown(values)}; give [blocks, heads, tokens, dim]"
        )
    return [check.integer(f"one of a plane's {name}", value, check.U64) for value in values]
