"""Match records against a request: by component mask, and by the MTU, rate and packet lifetime selectors."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ibweave.sa.request import SaError
from ibweave.util.arrays import Bytes, Ints, Mask, Rows
from ibweave.wire.layout import Layout
from ibweave.wire.rates import MTU_BYTES, RATE_GBPS
from ibweave.wire.sa import SaStatus, Selector, cache_by_layout, get_component_names, get_components

# The value of each code, by field name. Rate codes are not ordered by rate.
VALUE_BY_CODE: dict[str, Mapping[int, float]] = {
    "mtu": MTU_BYTES,
    "rate": RATE_GBPS,
    "lifetime": {n: n for n in range(64)},
}
# The selectors of every record in a response.
EXACT_SELECTORS = {f"{name}_selector": Selector.EXACTLY for name in VALUE_BY_CODE}


@cache_by_layout
def _get_compared_bits(layout: type[Layout], mask: int) -> tuple[Ints, Bytes]:
    """Return the offsets of the record bytes that component mask `mask` covers, and the covered bits of each."""
    bits = np.zeros(8 * layout.size, np.bool_)
    for bit, field in enumerate(get_components(layout)):
        if mask >> bit & 1 and not field.name.startswith("reserved"):
            bits[field.offset : field.offset + field.width] = True
    packed = np.packbits(bits)
    return np.flatnonzero(packed), packed[packed != 0]


def match_component_mask(rows: Rows, layout: type[Layout], requested: bytes, mask: int, subset_mask: int = 0) -> Mask:
    """Return which `rows` equal `requested` in the components of `mask`.

    A component that is also in `subset_mask` matches if the row has at least the requested bits set.
    """
    requested_bytes = np.frombuffer(requested, np.uint8)
    offsets, bits = _get_compared_bits(layout, mask & ~subset_mask)
    differs = ((rows[:, offsets] ^ requested_bytes[offsets]) & bits).any(axis=1)
    offsets, bits = _get_compared_bits(layout, mask & subset_mask)
    lacks_bits = (~rows[:, offsets] & requested_bytes[offsets] & bits).any(axis=1)
    return np.asarray(~(differs | lacks_bits))


def stack_records(layout: type[Layout], records: Iterable[bytes]) -> Rows:
    return np.frombuffer(bytearray().join(records), np.uint8).reshape(-1, layout.size)


class SelectorConstraint(NamedTuple):
    """A request's selector and value for the MTU, rate or packet lifetime."""

    name: str
    selector: int
    code: int

    @classmethod
    def from_record(cls, record: Layout, mask: int, name: str) -> SelectorConstraint:
        """Read the constraint on field `name`. It applies only if `mask` includes both the value and its selector."""
        selector = getattr(record, f"{name}_selector")
        code = getattr(record, name)
        if not {name, f"{name}_selector"} <= get_component_names(type(record), mask) or selector == Selector.BEST:
            return cls(name, Selector.BEST, 0)
        if code not in VALUE_BY_CODE[name]:
            raise SaError(SaStatus.INVALID_REQUEST)
        return cls(name, selector, code)

    def __str__(self) -> str:
        return f"{('over ', 'under ', '')[self.selector]}{VALUE_BY_CODE[self.name][self.code]:g}"

    def accepts_code(self, code: int) -> bool:
        if self.selector == Selector.BEST:
            return True
        value = VALUE_BY_CODE[self.name][code]
        requested = VALUE_BY_CODE[self.name][self.code]
        return (value > requested, value < requested, value == requested)[self.selector]

    def select_best_code(self, codes: Iterable[int]) -> int | None:
        return max(filter(self.accepts_code, codes), key=VALUE_BY_CODE[self.name].__getitem__, default=None)
