"""Where a plane lies in memory, whoever has described it."""

from typing import NamedTuple

# DLPack's numbers for types. NumPy's types and named ones take the same, so that all can exchange.
CODES_BY_KIND = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
CODES_BY_NAME = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}


class View(NamedTuple):
    addr: int
    device: int | None
    code: int
    itemsize: int
    shape: list[int]
    strides: list[int]
    """In elements."""
    writable: bool
    owner: object

    def length(self) -> int:
        """The bytes from its first to its last."""
        axes = zip(self.shape, self.strides, strict=True)
        return (sum((size - 1) * step for size, step in axes if size > 1) + 1) * self.itemsize
