"""P_Key tables: index assignment, reading and writing."""

from collections.abc import Iterable

import numpy as np

from ibweave.fabric.per_port import PerPort
from ibweave.sm.attributes.switch_info import get_switch_field
from ibweave.sm.context import SmContext
from ibweave.transport.requests import NO_REPLY, Replies
from ibweave.util.arrays import Ints, Rows, count_prior_occurrences
from ibweave.wire.smp import (
    DATA_SIZE,
    DEFAULT_PKEY,
    FULL_MEMBER,
    PKEYS_PER_BLOCK,
    Capability,
    NodeInfo,
    PortInfo,
    SmpAttribute,
    SwitchInfo,
)

PKeyTable = tuple[int, ...]  # with no trailing zeros; the empty one also stands for "unknown"


def trim_pkey_table(pkeys: Iterable[int]) -> PKeyTable:
    table = [pkey if pkey & ~FULL_MEMBER else 0 for pkey in pkeys]
    while table and not table[-1]:
        table.pop()
    return tuple(table)


def arrange_pkey_table(old: PKeyTable, pkeys: frozenset[int], index0_pkey: int, capacity: int) -> PKeyTable:
    """Assign indexes to `pkeys`, keeping those in the `old` table, except that `index0_pkey` gets index 0.

    A queue pair refers to its partition by index. So a P_Key keeps its index, and a new P_Key reuses a
    vacated index only when no other is free, because that would move a live connection to another partition.
    Index 0 is the exception, as it is the partition of a host's main interface and must not be empty.
    """
    if _is_arranged(old, pkeys, index0_pkey, capacity):
        return old
    table = [0] * capacity
    unplaced = sorted(pkeys, key=lambda pkey: (pkey & ~FULL_MEMBER != index0_pkey, pkey & ~FULL_MEMBER, -pkey))
    keeps_index0 = old and old[0] and (old[0] in pkeys or old[0] ^ FULL_MEMBER in pkeys)
    if unplaced and unplaced[0] & ~FULL_MEMBER == index0_pkey and (index0_pkey != DEFAULT_PKEY or not keeps_index0):
        table[0] = unplaced.pop(0)
    for membership_flip in (0, FULL_MEMBER):  # a P_Key also keeps its index when its membership bit changes
        for index, pkey in enumerate(old[:capacity]):
            if pkey and not table[index] and pkey ^ membership_flip in unplaced:
                table[index] = pkey ^ membership_flip
                unplaced.remove(pkey ^ membership_flip)
    free_indexes = (index for index in range(capacity) if not table[index])
    by_preference = sorted(free_indexes, key=lambda index: 0 if index >= len(old) else 2 if old[index] else 1)
    for index, pkey in zip(by_preference, unplaced, strict=False):
        table[index] = pkey
    return trim_pkey_table(table)


def _is_arranged(table: PKeyTable, pkeys: frozenset[int], index0_pkey: int, capacity: int) -> bool:
    """Return whether `arrange_pkey_table` would change nothing, as on most ports after a configuration change."""
    if not 0 < len(table) <= capacity or not table[0] or len(table) - table.count(0) != len(pkeys):
        return False
    preferred = index0_pkey | FULL_MEMBER if index0_pkey | FULL_MEMBER in pkeys else index0_pkey
    return (index0_pkey == DEFAULT_PKEY or table[0] == preferred) and not pkeys.difference(table)


def get_pkey_capacities(context: SmContext, ports: Ints) -> Ints:
    fabric = context.fabric
    end_port_caps = NodeInfo.partition_cap.get_column(fabric.node_info[fabric.port_node[ports]])
    enforcement_caps = get_switch_field(context.fabric, ports, SwitchInfo.partition_enforcement_cap)
    return np.where(fabric.end_port_of[ports] == ports, np.maximum(end_port_caps, 1), enforcement_caps)


async def read_pkey_tables(context: SmContext, ports: Ints, tables: PerPort[PKeyTable]) -> Ints:
    """Read the P_Key tables of `ports` into `tables`, and return the ports that timed out."""
    fabric, capacities = context.fabric, get_pkey_capacities(context, ports)
    # A port that no SM has configured since power-on has only the default P_Key, in its first block.
    rows = fabric.port_info[ports]
    is_unconfigured = (fabric.end_port_of[ports] == ports) & (PortInfo.sm_lid.get_column(rows) == 0)
    is_unconfigured &= ~fabric.has_capability(ports, Capability.NONVOLATILE_PKEYS)
    capacities = np.where(is_unconfigured, np.minimum(capacities, PKEYS_PER_BLOCK), capacities)
    unread = [ports[:0]]
    for capacity in np.unique(capacities).tolist():
        group, block_count = ports[capacities == capacity], -(-capacity // PKEYS_PER_BLOCK)
        block_ports = np.repeat(group, block_count)
        replies = await context.smp_client.get(
            block_ports,
            SmpAttribute.PKEY_TABLE,
            _build_modifiers(context, block_ports, count_prior_occurrences(block_ports)),
        )
        replies.data[~replies.ok] = 0  # some devices implement fewer blocks than they advertise
        responded = (replies.status != NO_REPLY).reshape(-1, block_count).all(axis=1)
        contents = replies.data.reshape(len(group), -1).view(f"V{block_count * DATA_SIZE}")[responded, 0].tolist()
        ids = {
            raw: tables.intern_value(trim_pkey_table(np.frombuffer(raw, ">u2")[:capacity].tolist()))
            for raw in dict.fromkeys(contents)
        }
        tables.ids[group[responded]] = [ids[raw] for raw in contents]
        unread.append(group[~responded])
    return np.concatenate(unread)


async def write_pkey_tables(
    context: SmContext, ports: Ints, current: PerPort[PKeyTable], desired: PerPort[PKeyTable]
) -> tuple[Ints, Replies]:
    """Write the blocks that differ or are unknown. Return the port of each Set, and the replies."""
    pairs = zip(current.ids[ports].tolist(), desired.ids[ports].tolist(), strict=True)
    ports = ports[np.array([not old or current.values[old] != desired.values[new] for old, new in pairs], np.bool_)]
    block_counts = -(-get_pkey_capacities(context, ports) // PKEYS_PER_BLOCK)
    block_ports = np.repeat(ports, block_counts)
    blocks = count_prior_occurrences(block_ports)
    old, new = (_encode_blocks(tables, block_ports, blocks) for tables in (current, desired))
    needs_set = (old != new).any(axis=1) | (current.ids[block_ports] == 0)
    block_ports, blocks = block_ports[needs_set], blocks[needs_set]
    return block_ports, await context.smp_client.set(
        block_ports, SmpAttribute.PKEY_TABLE, _build_modifiers(context, block_ports, blocks), new[needs_set]
    )


def _encode_blocks(tables: PerPort[PKeyTable], ports: Ints, blocks: Ints) -> Rows:
    ids, row_of_port = np.unique(tables.ids[ports], return_inverse=True)
    pkeys = np.zeros((len(ids), (blocks.max(initial=0) + 1) * PKEYS_PER_BLOCK), ">u2")
    for row, table in zip(pkeys, (tables.values[table_id] for table_id in ids), strict=True):
        row[: len(table)] = table[: len(row)]
    return pkeys.view(np.uint8).reshape(len(ids), pkeys.shape[1] // PKEYS_PER_BLOCK, DATA_SIZE)[row_of_port, blocks]


def _build_modifiers(context: SmContext, ports: Ints, blocks: Ints) -> Ints:
    port_numbers = np.where(context.fabric.is_switch_port(ports), context.fabric.port_number[ports], 0)
    modifiers: Ints = port_numbers << 16 | blocks
    return modifiers
