"""A per-port array of large values, for settings that thousands of ports share."""

import copy
from collections.abc import Hashable, Iterator
from typing import Self

import numpy as np

from ibweave.fabric.model import pad_to_length
from ibweave.util.arrays import Ints


class PerPort[Value: Hashable]:
    """Each distinct value is stored once, so ports are compared by comparing `ids`. ID 0 is the default value."""

    def __init__(self, port_count: int, default: Value) -> None:
        self.ids: Ints = np.zeros(port_count, np.int64)
        self.values = [default]
        self._id_by_value = {default: 0}

    def __getitem__(self, port: int) -> Value:
        value: Value = self.values[self.ids[port]]
        return value

    def __setitem__(self, ports: Ints | int, value: Value) -> None:
        self.ids[ports] = self.intern_value(value)

    def intern_value(self, value: Value) -> int:
        if value not in self._id_by_value:
            self._id_by_value[value] = len(self.values)
            self.values.append(value)
        return self._id_by_value[value]

    def group_by_value(self, ports: Ints) -> Iterator[tuple[Value, Ints]]:
        """Yield each distinct value among `ports`, with the ports that have it."""
        sorted_ports = ports[np.argsort(self.ids[ports], kind="stable")]
        ids, starts = np.unique(self.ids[sorted_ports], return_index=True)
        return zip((self.values[i] for i in ids), np.split(sorted_ports, starts[1:]), strict=False)

    def copy_from(self, source: PerPort[Value], ports: Ints) -> None:
        """Copy the values of `ports` from `source`."""
        source_ids, inverse = np.unique(source.ids[ports], return_inverse=True)
        self.ids[ports] = np.array([self.intern_value(source.values[i]) for i in source_ids.tolist()], np.int64)[
            inverse
        ]

    def grow(self, port_count: int) -> None:
        self.ids = pad_to_length(self.ids, port_count)

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone.ids = self.ids.copy()
        clone.values = self.values.copy()
        clone._id_by_value = self._id_by_value.copy()
        return clone

    def remove_unused_values(self) -> None:
        used_ids, ids = np.unique(np.append(self.ids, 0), return_inverse=True)
        self.ids, self.values = ids[:-1], [self.values[i] for i in used_ids]
        self._id_by_value = {value: i for i, value in enumerate(self.values)}
