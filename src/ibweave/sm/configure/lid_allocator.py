"""Allocates LIDs, and persists them in OpenSM's `guid2lid`.

A port keeps the first of these that is valid and free: the LID that it carries traffic on, its LID
in guid2lid, the LID in its PortInfo. LIDs of absent ports are reused only when no others are left.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ibweave.storage.state_files import StateFileStore
from ibweave.wire.mad import MAX_UNICAST_LID

FREE, RESERVED, TAKEN = 0, 1, 2


class LidRange(NamedTuple):
    base: int
    size: int

    @property
    def span(self) -> slice:
        return slice(self.base, self.base + self.size)


class LidRequest(NamedTuple):
    guid: int
    size: int  # number of LIDs, 2 ** LMC
    current_lid: int  # the base LID in its PortInfo
    in_use: bool  # whether traffic may be flowing to that LID


class LidAllocator:
    def __init__(self, store: StateFileStore) -> None:
        self._store = store
        self.ranges_by_guid = {
            guid: LidRange(first, last - first + 1)
            for guid, first, last in store.read_number_rows("guid2lid", 3)
            if 0 < first <= last <= MAX_UNICAST_LID
        }
        self.revision = 0

    def assign_lids(
        self, requests: list[LidRequest], taken_ranges: list[LidRange], lid_limit: int, prefer_database: bool
    ) -> list[int]:
        """Return a base LID below `lid_limit` and outside `taken_ranges` for each request; 0 if none is left."""
        usage = bytearray(MAX_UNICAST_LID + 1)
        for usage_state, lid_ranges in ((RESERVED, self.ranges_by_guid.values()), (TAKEN, taken_ranges)):
            for lid_range in lid_ranges:
                usage[lid_range.span] = bytes([usage_state]) * lid_range.size
        usage[0] = TAKEN
        usage[lid_limit:] = bytes([TAKEN]) * (len(usage) - lid_limit)
        base_lids = [0] * len(requests)

        def get_stored_lid(request: LidRequest) -> int:
            return lid_range.base if (lid_range := self.ranges_by_guid.get(request.guid)) else 0

        def grant_lids(get_candidate: Callable[[LidRequest], int], max_usage: int) -> None:
            for index, request in enumerate(requests):
                if not base_lids[index] and (base := get_candidate(request)) and base % request.size == 0:
                    span = slice(base, base + request.size)
                    if span.stop <= len(usage) and max(usage[span]) <= max_usage:
                        base_lids[index] = base
                        usage[span] = bytes([TAKEN]) * request.size

        grant_lids(
            lambda request: (
                get_stored_lid(request)
                if prefer_database or (request.in_use and request.current_lid == get_stored_lid(request))
                else 0
            ),
            RESERVED,
        )
        grant_lids(lambda request: request.current_lid if request.in_use else 0, RESERVED)
        grant_lids(get_stored_lid, RESERVED)
        grant_lids(lambda request: request.current_lid, FREE)
        for max_usage in (FREE, RESERVED):
            free_bases = {
                size: _iterate_free_bases(usage, size, max_usage) for size in {request.size for request in requests}
            }
            grant_lids(lambda request, free_bases=free_bases: next(free_bases[request.size], 0), max_usage)  # type: ignore[misc]

        self.update_ranges(
            {
                request.guid: LidRange(base, request.size)
                for request, base in zip(requests, base_lids, strict=True)
                if base
            }
        )
        return base_lids

    def update_ranges(self, lid_ranges: Mapping[int, LidRange]) -> None:
        """Store `lid_ranges`, and remove every other entry that overlaps them."""
        changed_ranges = {
            guid: lid_range for guid, lid_range in lid_ranges.items() if self.ranges_by_guid.get(guid) != lid_range
        }
        if changed_ranges:
            lids = {lid for base, size in changed_ranges.values() for lid in range(base, base + size)}
            kept_ranges = {
                guid: lid_range
                for guid, lid_range in self.ranges_by_guid.items()
                if lids.isdisjoint(range(lid_range.base, lid_range.base + lid_range.size))
            }
            self.ranges_by_guid = kept_ranges | changed_ranges
            self.revision += 1
            self._store.schedule_write("guid2lid", self._format_guid2lid)

    def release_guids(self, guids: set[int]) -> None:
        """Free the LIDs that are reserved for these port GUIDs."""
        if not guids.isdisjoint(self.ranges_by_guid):
            self.ranges_by_guid = {
                guid: lid_range for guid, lid_range in self.ranges_by_guid.items() if guid not in guids
            }
            self.revision += 1
            self._store.schedule_write("guid2lid", self._format_guid2lid)

    def _format_guid2lid(self) -> str:
        return "".join(
            f"0x{guid:016x} 0x{lid_range.base:04x} 0x{lid_range.base + lid_range.size - 1:04x}\n\n"
            for guid, lid_range in self.ranges_by_guid.items()
        )


def _iterate_free_bases(usage: bytearray, size: int, max_usage: int) -> Iterator[int]:
    return (base for base in range(0, len(usage), size) if max(usage[base : base + size]) <= max_usage)
