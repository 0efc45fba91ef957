"""Sets LFT and MFT blocks, and compares each reply with the block that was sent."""

from collections.abc import Callable

import numpy as np

from ibweave.fabric.model import Fabric
from ibweave.sm.attributes.switch_info import get_switch_field
from ibweave.sm.context import SmContext
from ibweave.transport.requests import Replies
from ibweave.util.arrays import Ints, Rows
from ibweave.wire.mad import Status
from ibweave.wire.smp import LIDS_PER_BLOCK, MLIDS_PER_BLOCK, PORTS_PER_POSITION, NodeInfo, SmpAttribute, SwitchInfo

MAX_RESENDS = 2
POSITION_SHIFT = 28  # in the attribute modifier of an MFT block


def _compute_lft_bit_masks(fabric: Fabric, switches: Ints, blocks: Ints) -> Rows:
    """Return, for each block, the bits of the entries below LinearFDBCap."""
    entry_counts = get_switch_field(fabric, switches, SwitchInfo.linear_cap) - blocks * LIDS_PER_BLOCK
    return np.where(np.arange(LIDS_PER_BLOCK) < entry_counts[:, None], 0xFF, 0).astype(np.uint8)


def _compute_mft_bit_masks(fabric: Fabric, switches: Ints, modifiers: Ints) -> Rows:
    """Return, for each block, the bits of existing ports in the entries below MulticastFDBCap."""
    positions, blocks = np.divmod(modifiers, 1 << POSITION_SHIFT)
    port_counts = NodeInfo.port_count.get_column(fabric.node_info[fabric.port_node[switches]]) + 1  # with port 0
    port_masks = (1 << np.clip(port_counts - positions * PORTS_PER_POSITION, 0, PORTS_PER_POSITION)) - 1
    entry_counts = get_switch_field(fabric, switches, SwitchInfo.multicast_cap) - blocks * MLIDS_PER_BLOCK
    masks = np.where(np.arange(MLIDS_PER_BLOCK) < entry_counts[:, None], port_masks[:, None], 0)
    return masks.astype(">u2").view(np.uint8)


_BIT_MASK_FUNCTIONS: dict[SmpAttribute, Callable[[Fabric, Ints, Ints], Rows]] = {
    SmpAttribute.LINEAR_FORWARDING: _compute_lft_bit_masks,
    SmpAttribute.MULTICAST_FORWARDING: _compute_mft_bit_masks,
}


async def set_forwarding_blocks(
    context: SmContext, switches: Ints, attribute: SmpAttribute, modifiers: Ints, data: Rows
) -> Replies:
    """Set one block on each of `switches`. One whose reply differs after MAX_RESENDS gets status INVALID_FIELD."""
    replies = await context.smp_client.set(switches, attribute, modifiers, data)

    def select_mismatches(indexes: Ints) -> Ints:
        indexes = indexes[replies.ok[indexes]]
        bit_masks = _BIT_MASK_FUNCTIONS[attribute](context.fabric, switches[indexes], modifiers[indexes])
        return indexes.compress(((replies.data[indexes] ^ data[indexes]) & bit_masks).any(axis=1))

    indexes = np.flatnonzero((replies.data != data).any(axis=1))
    for _ in range(MAX_RESENDS):
        if not len(indexes) or not len(indexes := select_mismatches(indexes)):
            return replies
        resent = await context.smp_client.set(switches[indexes], attribute, modifiers[indexes], data[indexes])
        replies.status[indexes] = resent.status
        replies.data[indexes] = resent.data
    replies.status[select_mismatches(indexes)] = Status.INVALID_FIELD
    return replies
