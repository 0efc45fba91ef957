"""Allocate MLIDs, lowest first, to keep the MFTs short.

IPv6 creates one solicited-node group per address, far more than any MFT has entries. These groups share a few
MLIDs; an HCA discards the packets of groups that it has not joined.
"""

from collections.abc import Hashable

from ibweave.wire.mad import FIRST_MULTICAST_LID, PERMISSIVE_LID

MLID_COUNT = PERMISSIVE_LID - FIRST_MULTICAST_LID
MAX_SHARED_MLIDS = 16  # MLIDs for the solicited-node groups of one partition
_SOLICITED_NODE = 0xFF10_601B_0000_0000_0000_0001_FF00_0000
_SOLICITED_NODE_BITS = 0xFFF0_FFFF_0000_FFFF_FFFF_FFFF_FF00_0000
_FREE, _USED, _RESERVED = 0, 1, 2


def is_solicited_node(mgid: int) -> bool:
    return mgid & _SOLICITED_NODE_BITS == _SOLICITED_NODE


class MlidAllocator:
    def __init__(self) -> None:
        self.capacity = MLID_COUNT  # the smallest MulticastFDBCap
        self._states = bytearray(MLID_COUNT)
        self._group_counts: dict[int, int] = {}  # by MLID
        self._pools: dict[Hashable, list[int]] = {}  # shared MLIDs, by sharing key
        self._sharing_keys: dict[int, Hashable] = {}

    def reserve_mlids(self, mlids: frozenset[int]) -> None:
        self._states = bytearray(MLID_COUNT)
        for state, state_mlids in ((_RESERVED, mlids), (_USED, self._group_counts)):
            for mlid in state_mlids:
                if mlid < PERMISSIVE_LID:
                    self._states[mlid - FIRST_MULTICAST_LID] |= state

    @property
    def span(self) -> int:
        """The number of MFT entries needed for the MLIDs in use."""
        return max(self._group_counts, default=FIRST_MULTICAST_LID - 1) + 1 - FIRST_MULTICAST_LID

    def is_in_range(self, mlid: int) -> bool:
        return 0 <= mlid - FIRST_MULTICAST_LID < self.capacity

    def allocate_mlid(self, sharing_key: Hashable, mgid: int) -> int | None:
        """Allocate for a client's group. A shared pool grows only while under a quarter of the MLIDs are in use."""
        pool = self._pools.get(sharing_key, ())
        if not pool or (len(pool) < MAX_SHARED_MLIDS and len(self._group_counts) < self.capacity // 4):
            offset = self._states.find(_FREE, 0, self.capacity)
            # A previous master filled the MFT: misdelivered packets are preferable to a rejected join.
            if offset < 0 and not pool:
                offset = self._states.rfind(_RESERVED, 0, self.capacity)
            if offset >= 0:
                return self._acquire_mlid(FIRST_MULTICAST_LID + offset, sharing_key)
        return self._acquire_mlid(pool[hash((mgid,)) % len(pool)]) if pool else None

    def reclaim_mlid(self, mlid: int, sharing_key: Hashable = None) -> int | None:
        """Allocate a group's previous `mlid`, even if it is reserved. Return None if it is unavailable."""
        if not self.is_in_range(mlid) or (
            mlid in self._group_counts and (sharing_key is None or self._sharing_keys.get(mlid) != sharing_key)
        ):
            return None
        return self._acquire_mlid(mlid, sharing_key)

    def allocate_lowest_mlid(self) -> int | None:
        """Allocate for a configured group. A reserved MLID qualifies: the previous master gave it to the same group."""
        offsets = [self._states.find(state, 0, self.capacity) for state in (_FREE, _RESERVED)]
        lowest = min((offset for offset in offsets if offset >= 0), default=None)
        return None if lowest is None else self._acquire_mlid(FIRST_MULTICAST_LID + lowest)

    def release_mlid(self, mlid: int) -> None:
        self._group_counts[mlid] -= 1
        if not self._group_counts[mlid]:
            del self._group_counts[mlid]
            self._states[mlid - FIRST_MULTICAST_LID] &= ~_USED
            if (sharing_key := self._sharing_keys.pop(mlid, None)) is not None:
                self._pools[sharing_key].remove(mlid)
                if not self._pools[sharing_key]:
                    del self._pools[sharing_key]

    def _acquire_mlid(self, mlid: int, sharing_key: Hashable = None) -> int:
        if sharing_key is not None and mlid not in self._group_counts:
            self._sharing_keys[mlid] = sharing_key
            self._pools.setdefault(sharing_key, []).append(mlid)
        self._group_counts[mlid] = self._group_counts.get(mlid, 0) + 1
        self._states[mlid - FIRST_MULTICAST_LID] |= _USED
        return mlid
