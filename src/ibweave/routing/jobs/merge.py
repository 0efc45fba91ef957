"""Merges pinned entries into LFTs. This is the only job kernel that a repair runs."""

from ibweave.fabric.model import NONE
from ibweave.util.arrays import Bytes, Ints, Rows
from ibweave.util.jit import kernel


@kernel
def merge_pins(remote_switch: Ints, rank: Ints, base_lfts: Rows, lids: Ints, pinned_rows: Rows, lfts: Rows) -> None:
    """Write to `lfts` those entries of `pinned_rows` that replace one ISL by another and keep to `rank`."""
    switch_count, port_count = remote_switch.shape
    for index, lid in enumerate(lids):
        if lid >= len(lfts):
            continue
        row, base_row = lfts[lid], base_lfts[lid]
        is_changed = False
        for switch in range(min(switch_count, pinned_rows.shape[1])):
            pinned_port, base_port = pinned_rows[index, switch], base_row[switch]
            if pinned_port >= port_count or base_port >= port_count or pinned_port == row[switch]:
                continue
            if remote_switch[switch, pinned_port] != NONE and remote_switch[switch, base_port] != NONE:
                row[switch] = pinned_port
                is_changed = True
        while is_changed:
            is_changed = _revert_prohibited_turns(remote_switch, rank, base_row, row)


@kernel
def _revert_prohibited_turns(remote_switch: Ints, rank: Ints, base_row: Bytes, row: Bytes) -> bool:
    """Return whether an entry was reverted to `base_row`, which may in turn make another turn prohibited."""
    port_count = remote_switch.shape[1]
    has_reverted = False
    for switch in range(len(row)):
        if row[switch] >= port_count:
            continue
        neighbor = remote_switch[switch, row[switch]]
        if neighbor == NONE or row[neighbor] >= port_count or rank[switch, row[switch]] < rank[neighbor, row[neighbor]]:
            continue
        reverted = switch if row[switch] != base_row[switch] else neighbor
        has_reverted |= row[reverted] != base_row[reverted]
        row[reverted] = base_row[reverted]
    return has_reverted
