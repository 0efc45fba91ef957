"""Declarative wire layouts, read and written by record or by column.

    class SMInfo(Layout, size=21):
        guid = Field(0, 64)
        priority = Field(160, 4)

    SMInfo(data).priority             # one record
    SMInfo.priority.get_column(rows)  # an array of records
    SMInfo.pack(guid=1, priority=5)   # bytes

Offsets are in bits from the most significant bit of the first byte, as in the specification's tables.
Reserved fields are declared where the SA numbers them, because a component mask has one bit per field.
"""

from collections.abc import Iterator
from typing import Any, ClassVar, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from ibweave.util.arrays import Guids, Ints, Rows

Data = bytes | bytearray | memoryview


class Field:
    """A big-endian unsigned integer of any width, at any bit offset."""

    def __init__(self, offset: int, width: int) -> None:
        self.name = ""
        self.offset, self.width = offset, width
        self.span = slice(offset // 8, (offset + width + 7) // 8)
        self._byte_count = self.span.stop - self.span.start
        self._shift = -(offset + width) % 8
        self._mask = (1 << width) - 1
        # NumPy converts an aligned field in one call. Most batches are small, so the call count dominates their cost.
        self._dtype = np.dtype(f">u{self._byte_count}") if width in (8, 16, 32, 64) and not self._shift else None

    def __set_name__(self, _owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, record: None, owner: type) -> Self: ...
    @overload
    def __get__(self, record: Layout, owner: type) -> int: ...
    @overload
    def __get__(self, record: object, owner: type) -> Self: ...
    def __get__(self, record: Any, owner: type) -> Self | int:
        return self if record is None else self.get(record.data)

    def add_byte_offset(self, byte_offset: int) -> Field:
        """Return this field for a record that starts at `byte_offset` in a larger buffer."""
        field = Field(self.offset + 8 * byte_offset, self.width)
        field.name = self.name
        return field

    def get(self, data: Data) -> int:
        return int.from_bytes(data[self.span]) >> self._shift & self._mask

    def put(self, data: bytearray | memoryview, value: int) -> None:
        if not 0 <= value <= self._mask:
            raise ValueError(f"{value} does not fit the {self.width} bits of {self.name}")
        other_bits = int.from_bytes(data[self.span]) & ~(self._mask << self._shift)
        data[self.span] = (other_bits | value << self._shift).to_bytes(self._byte_count)

    def get_uint64_column(self, rows: Rows) -> Guids:
        """Return the field of every row, for fields of up to 64 bits."""
        if self._dtype is not None:
            return np.ascontiguousarray(rows[:, self.span]).view(self._dtype)[:, 0].astype(np.uint64)
        return self._read_words(rows) >> np.uint64(self._shift) & np.uint64(self._mask)

    def get_column(self, rows: Rows) -> Ints:
        """Return the field of every row, for fields of up to 63 bits."""
        if self._byte_count == 1 and self.width == 8:
            return rows[:, self.span.start].astype(np.int64)
        if self._byte_count == 1:
            return (rows[:, self.span.start] >> self._shift & self._mask).astype(np.int64)
        return self.get_uint64_column(rows).view(np.int64)

    def set_column(self, rows: Rows, values: ArrayLike) -> None:
        """Set the field of every row in place. `values` is a scalar, or has one value per row."""
        if self._dtype is not None:
            rows[:, self.span] = np.asarray(values).astype(self._dtype).reshape(-1, 1).view(np.uint8)
            return
        words = (np.asarray(values).astype(np.uint64) & self._mask) << self._shift
        if self.width % 8 or self._shift:
            words = words | self._read_words(rows) & ~np.uint64(self._mask << self._shift)
        rows[:, self.span] = np.asarray(words, ">u8").reshape(-1, 1).view(np.uint8)[:, 8 - self._byte_count :]

    def _read_words(self, rows: Rows) -> Guids:
        padded = np.zeros((len(rows), 8), np.uint8)
        padded[:, 8 - self._byte_count :] = rows[:, self.span]
        return padded.view(">u8")[:, 0].astype(np.uint64)


class Layout:
    """A read-only view of one record. A subclass inherits the fields of its base layout."""

    __slots__ = ("data",)
    size: ClassVar[int]
    fields: ClassVar[dict[str, Field]] = {}

    def __init_subclass__(cls, size: int) -> None:
        cls.size = size
        cls.fields = cls.fields | {name: field for name, field in vars(cls).items() if isinstance(field, Field)}

    def __init__(self, data: Data | Rows) -> None:
        self.data = bytes(data)

    @classmethod
    def pack(cls, **values: int) -> bytes:
        return cls(bytes(cls.size)).replace(**values)

    @classmethod
    def pack_rows(cls, count: int, /, **values: ArrayLike) -> Rows:
        """Return `count` records. Each of `values` is a scalar, or has one value per record."""
        rows = np.zeros((count, cls.size), np.uint8)
        for name, value in values.items():
            cls.fields[name].set_column(rows, value)
        return rows

    def replace(self, **values: int) -> bytes:
        data = bytearray(self.data)
        for name, value in values.items():
            self.fields[name].put(data, value)
        return bytes(data)

    def items(self) -> Iterator[tuple[str, int]]:
        return ((name, field.get(self.data)) for name, field in self.fields.items() if not name.startswith("reserved"))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value:#x}' for name, value in self.items())})"
