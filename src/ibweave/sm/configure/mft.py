"""Keeps the switches' MFTs equal to the multicast groups' spanning trees.

Old tree links are pruned before the unicast routes move and new ones grafted afterwards, so that
trees and routes never mix two rankings of the switches. Ports in the previous master's MFTs count as
receivers for INHERITANCE_TIMEOUT_S, so that its groups keep forwarding while the clients reregister.
"""

import numpy as np
from numpy.typing import NDArray

from ibweave.fabric.model import NONE, pad_to_length
from ibweave.routing.model.result import RoutingResult
from ibweave.sm.attributes.switch_info import get_switch_field, set_switch_info
from ibweave.sm.configure.failure_policy import Criticality, FailurePolicy
from ibweave.sm.configure.forwarding_blocks import POSITION_SHIFT, set_forwarding_blocks
from ibweave.sm.configure.programmer import AuditScope, PassInputs, Phase, Report, TableProgrammer
from ibweave.sm.configure.report import describe_field_change
from ibweave.sm.configure.table_tops import iter_write_steps
from ibweave.sm.context import SmContext
from ibweave.sm.state.fabric_state import PendingWork
from ibweave.subnet.sa_interface import MlidMembers
from ibweave.util.arrays import Ints, Mask, Rows, concatenate_ranges
from ibweave.util.clock import get_loop_time
from ibweave.util.formatting import format_count
from ibweave.wire.mad import FIRST_MULTICAST_LID
from ibweave.wire.smp import MLIDS_PER_BLOCK, PORTS_PER_POSITION, Capability, NodeInfo, SmpAttribute, SwitchInfo
lazy from ibweave.routing.deadlock.verify_mfts import InvalidTreeError, VerifiedTree
lazy from ibweave.routing.multicast import compute_tree_masks, find_moved_ports, has_same_spanning_tree

PortMasks = NDArray[np.uint16]  # by [MLID - 0xC000, switch, position]

INHERITANCE_TIMEOUT_S = 60.0
NO_MEMBERS = MlidMembers(np.zeros(0, np.int64), np.zeros(0, np.int64))


def _view_mft_blocks(masks: PortMasks) -> PortMasks:
    """Return a view indexed by [block, switch, position, MLID in the block]."""
    return masks.reshape(len(masks) // MLIDS_PER_BLOCK, MLIDS_PER_BLOCK, *masks.shape[1:]).transpose(0, 2, 3, 1)


def _pad_masks(masks: PortMasks, shape: tuple[int, int, int]) -> PortMasks:
    return np.pad(masks, [(0, new - old) for new, old in zip(shape, masks.shape, strict=True)])


class MftChanges:
    """Not a dataclass, which would evaluate the annotations and so import Numba."""

    def __init__(self, routes: RoutingResult | None) -> None:
        self.routes = routes
        self.trees: dict[int, VerifiedTree | None] = {}  # by MLID; None clears the MLID
        self.errors: dict[int, InvalidTreeError] = {}  # by MLID; such an MLID is cleared

    @property
    def mlid_count(self) -> int:
        return max(self.trees, default=FIRST_MULTICAST_LID) + 1 - FIRST_MULTICAST_LID

    def store_trees(self, masks: PortMasks) -> None:
        for mlid, tree in self.trees.items():
            row = masks[mlid - FIRST_MULTICAST_LID]
            row[:] = 0
            if tree:
                row[:, : tree.masks.shape[1]] = tree.masks


class MftProgrammer(TableProgrammer[MftChanges]):
    """Sets only ports of a VerifiedTree, and ports that a switch already holds."""

    table_name = "MFT"
    read_phase = Phase.BEFORE_ROUTING
    write_phases = (Phase.BEFORE_FORWARDING, Phase.FORWARDING)  # prune, then graft

    def __init__(self, context: SmContext, groups: dict[int, MlidMembers]) -> None:
        """`groups`, keyed by MLID, persists for as long as the SA keeps its clients' registrations."""
        self._context = context
        self._failure_policy = FailurePolicy(context, self.invalidate_ports)
        self.current: PortMasks = np.zeros((0, 0, 0), np.uint16)  # copy-on-write, because snapshots share it
        self.inherited_receivers: dict[int, Ints] = {}  # receivers, by MLID
        self.inheritance_end_time = np.inf
        self._desired = self.current
        self._known_block_counts = np.zeros(0, np.int64)  # by switch
        self._groups = groups
        self._stale_mlids = set(groups)  # MLIDs whose trees must be recomputed
        self._tree_routes: RoutingResult | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._stale_mlids)

    def update_groups(self, groups: dict[int, MlidMembers]) -> None:
        """Record the SA's changed `groups`, and drop the inherited receivers once they have expired."""
        self._groups |= groups
        self._stale_mlids.update(groups)
        if get_loop_time() >= self.inheritance_end_time:
            self._stale_mlids.update(self.inherited_receivers)
            self.inherited_receivers = {}
            self.inheritance_end_time = np.inf

    async def read_current(self, inputs: PassInputs) -> None:
        """Read the MFTs of new switches that carry traffic. The others are overwritten without a read."""
        context, fabric_state = self._context, self._context.fabric_state
        switches = fabric_state.get_pending_ports(PendingWork.READ_MFT)
        if not len(switches):
            return
        fabric_state.clear_pending(switches, PendingWork.READ_MFT)
        self._grow_tables(MLIDS_PER_BLOCK)
        self.current = self.current.copy()
        columns = fabric_state.get_lft_columns(switches)
        self.current[:, columns] = 0
        self._known_block_counts[columns] = 0

        switches = switches[fabric_state.has_active_link(switches)]
        tops = get_switch_field(context.fabric, switches, SwitchInfo.multicast_top)
        has_top = context.fabric.has_capability(switches, Capability.MULTICAST_TOP) & (tops != 0)
        mlid_counts = np.where(
            has_top,
            tops + 1 - FIRST_MULTICAST_LID,
            get_switch_field(context.fabric, switches, SwitchInfo.multicast_cap),
        )
        block = 0
        while len(unread_switches := switches[mlid_counts > block * MLIDS_PER_BLOCK]):
            self._grow_tables((block + 1) * MLIDS_PER_BLOCK)
            block_switches, positions = self._list_positions(unread_switches)
            replies = await context.smp_client.get(
                block_switches, SmpAttribute.MULTICAST_FORWARDING, positions << POSITION_SHIFT | block
            )
            masks = replies.data.view(">u2") * replies.ok[:, None]
            _view_mft_blocks(self.current)[block, fabric_state.get_lft_columns(block_switches), positions] = masks
            complete_columns = fabric_state.get_lft_columns(np.setdiff1d(unread_switches, block_switches[~replies.ok]))
            self._known_block_counts[complete_columns[self._known_block_counts[complete_columns] == block]] += 1
            block += 1
            if not masks.any():  # MLIDs are allocated in ascending order
                mlid_counts = np.where(has_top, mlid_counts, 0)
        self._inherit_receivers(switches[has_top], mlid_counts[has_top], switches)

    def is_unreferenced(self, ports: Ints) -> Mask:
        """Return which of the switch `ports` are in no tree, so that activating them changes nothing."""
        port_numbers = self._context.fabric.port_number[ports]
        words = np.bitwise_or.reduce(self.current)[
            self._context.fabric_state.get_lft_columns(ports), port_numbers // PORTS_PER_POSITION
        ]
        is_unreferenced: Mask = words >> port_numbers % PORTS_PER_POSITION & 1 == 0
        return is_unreferenced

    def compute_changes(self, inputs: PassInputs) -> MftChanges:
        """Compute and verify only the trees whose members or spanning tree have changed."""
        if inputs.routes is None:
            return MftChanges(None)
        fabric, routes = inputs.routes.fabric, inputs.routes.result
        changes = MftChanges(routes)
        for mlid in self._stale_mlids.union(self._find_affected_mlids(routes)):
            receivers, senders = self._groups.get(mlid, NO_MEMBERS)
            if mlid in self.inherited_receivers:
                receivers = np.union1d(receivers, self.inherited_receivers[mlid])
            receivers = receivers[fabric.present[receivers]]
            senders = senders[fabric.present[senders]]
            changes.trees[mlid] = None
            if len(receivers):
                masks = compute_tree_masks(fabric, routes, receivers, senders)
                try:
                    changes.trees[mlid] = VerifiedTree(fabric, routes, masks, receivers, senders)
                except InvalidTreeError as error:
                    changes.errors[mlid] = error
        return changes

    async def apply_changes(self, changes: MftChanges, phase: Phase) -> bool:
        if phase is Phase.BEFORE_FORWARDING:
            self._update_desired(changes)
        switches, old_tops, new_tops = self._compute_multicast_fdb_tops(len(self.current))
        is_lowered = (new_tops != 0) & (new_tops < old_tops)  # 0 means no limit
        if phase is Phase.BEFORE_FORWARDING:
            return await self._write_masks(self.current & self._desired, switches[(old_tops != new_tops) & ~is_lowered])
        all_responded = await self._write_masks(self._desired, raised_switches=switches[:0])
        await self._set_multicast_fdb_tops(switches[is_lowered])
        return all_responded

    async def describe_changes(self, changes: MftChanges) -> Report:
        if changes.routes is None:
            return {}
        shape = self._compute_shape(changes.mlid_count)
        desired = _pad_masks(self._desired, shape)
        changes.store_trees(desired)
        lines = [f"MLID {mlid:#x} would not be forwarded: {error}" for mlid, error in changes.errors.items()]
        if switch_count := int(np.count_nonzero((desired != _pad_masks(self.current, shape)).any(axis=(0, 2)))):
            lines.append(f"Multicast tables would change in {format_count(switch_count, 'switch', 'switches')}")
        tops = self._compute_multicast_fdb_tops(len(desired))
        return {
            "Routes": lines,
            "Settings": describe_field_change(self._context.fabric, SwitchInfo.multicast_top, *tops),
        }

    def invalidate_ports(self, ports: Ints) -> None:
        self._context.fabric_state.set_pending(ports, PendingWork.READ_MFT)

    async def audit(self, scope: AuditScope) -> Ints:
        switches = scope.switches
        current = self.current
        block_switches, blocks, positions = self._list_blocks(switches, np.zeros_like(switches))
        replies = await self._context.smp_client.get(
            block_switches, SmpAttribute.MULTICAST_FORWARDING, positions << POSITION_SHIFT | blocks
        )
        expected = _view_mft_blocks(current)[
            blocks, self._context.fabric_state.get_lft_columns(block_switches), positions
        ]
        return np.unique(block_switches[replies.ok & (replies.data.view(">u2") != expected).any(axis=1)])

    def _update_desired(self, changes: MftChanges) -> None:
        self._stale_mlids = set()
        self._tree_routes = changes.routes
        if changes.routes is None:
            return
        self._grow_tables(changes.mlid_count)
        changes.store_trees(self._desired)
        for mlid in changes.trees:
            if not any(map(len, self._groups.get(mlid, NO_MEMBERS))):
                self._groups.pop(mlid, None)
        for mlid, error in changes.errors.items():
            self._context.event_log.log_internal_error(f"routing MLID {mlid:#x}, which is not forwarded", error)

    def _find_affected_mlids(self, routes: RoutingResult) -> list[int]:
        """Return the MLIDs whose trees may be inconsistent with `routes`."""
        old = self._tree_routes
        if old is routes:
            return []
        if old is None or not has_same_spanning_tree(old, routes):
            return [*self._groups, *self.inherited_receivers]
        moved = np.zeros(self._context.fabric.port_count, np.bool_)
        moved[find_moved_ports(old, routes)] = True
        if not moved.any():
            return []
        return [
            *self.inherited_receivers,
            *(
                mlid
                for mlid, (receivers, senders) in self._groups.items()
                if moved[receivers].any() or moved[senders].any()
            ),
        ]

    def _compute_shape(self, mlid_count: int) -> tuple[int, int, int]:
        fabric = self._context.fabric
        max_port_count = int(NodeInfo.port_count.get_column(fabric.node_info)[fabric.switches].max())
        padded_count = -(-mlid_count // MLIDS_PER_BLOCK) * MLIDS_PER_BLOCK
        return max(padded_count, len(self.current)), len(fabric.switches), max_port_count // PORTS_PER_POSITION + 1

    def _grow_tables(self, mlid_count: int) -> None:
        shape = self._compute_shape(mlid_count)
        if shape != self.current.shape:
            self.current, self._desired = _pad_masks(self.current, shape), _pad_masks(self._desired, shape)
            self._known_block_counts = pad_to_length(self._known_block_counts, shape[1])

    def _list_positions(self, switches: Ints) -> tuple[Ints, Ints]:
        fabric = self._context.fabric
        counts = NodeInfo.port_count.get_column(fabric.node_info)[fabric.port_node[switches]] // PORTS_PER_POSITION + 1
        return np.repeat(switches, counts), concatenate_ranges(np.zeros_like(counts), counts)

    def _list_blocks(self, switches: Ints, first_blocks: Ints) -> tuple[Ints, Ints, Ints]:
        """Return (switch, block, position) for each MFT block from `first_blocks` on."""
        counts = np.maximum(self._get_block_counts(switches) - first_blocks, 0)
        block_switches, positions = self._list_positions(np.repeat(switches, counts))
        return block_switches, concatenate_ranges(first_blocks, counts)[np.cumsum(positions == 0) - 1], positions

    def _get_block_counts(self, switches: Ints) -> Ints:
        capacities = get_switch_field(self._context.fabric, switches, SwitchInfo.multicast_cap)
        counts: Ints = -(-np.minimum(capacities, len(self.current)) // MLIDS_PER_BLOCK)
        return counts

    def _inherit_receivers(self, switches_with_top: Ints, mlid_counts: Ints, switches: Ints) -> None:
        fabric_state, fabric = self._context.fabric_state, self._context.fabric
        effective_masks = self.current.copy()
        for column, count in zip(
            fabric_state.get_lft_columns(switches_with_top).tolist(), mlid_counts.tolist(), strict=True
        ):
            effective_masks[max(count, 0) :, column] = 0
        end_ports = fabric.get_end_ports()
        egress_ports = np.where(fabric.is_switch_port(end_ports), end_ports, fabric.peer[end_ports])
        is_attached = (egress_ports != NONE) & np.isin(fabric.end_port_of[egress_ports], switches)
        end_ports = end_ports[is_attached]
        columns = fabric_state.get_lft_columns(egress_ports[is_attached])
        port_numbers = fabric.port_number[egress_ports[is_attached]]
        for index in np.flatnonzero(effective_masks.any(axis=(1, 2))).tolist():
            bits = (
                effective_masks[index, columns, port_numbers // PORTS_PER_POSITION] >> port_numbers % PORTS_PER_POSITION
                & 1
            )
            mlid = FIRST_MULTICAST_LID + index
            receivers = np.setdiff1d(end_ports[bits == 1], self._groups.get(mlid, NO_MEMBERS).receivers)
            if len(receivers) and self._tree_routes is None:
                self.inherited_receivers[mlid] = receivers
                self.inheritance_end_time = get_loop_time() + INHERITANCE_TIMEOUT_S

    async def _write_masks(self, target: PortMasks, raised_switches: Ints) -> bool:
        """Write the blocks that differ from `target`, and raise MulticastFDBTop of `raised_switches`."""
        fabric_state, fabric = self._context.fabric_state, self._context.fabric
        switches = fabric_state.get_switch_management_ports()
        if not len(switches) or not len(target):
            return True
        changed = np.asarray(_view_mft_blocks(target ^ self.current).any(axis=3))
        block_switches, blocks, positions = self._list_blocks(
            switches, self._known_block_counts[fabric_state.get_lft_columns(switches)]
        )
        changed[blocks, fabric_state.get_lft_columns(block_switches), positions] = True
        blocks, columns, positions = np.nonzero(changed)
        block_switches = fabric.first_port[fabric.switches[columns]]
        is_writable = fabric.present[block_switches] & (blocks < self._get_block_counts(block_switches))
        block_switches, blocks, columns, positions = (
            block_switches[is_writable],
            blocks[is_writable],
            columns[is_writable],
            positions[is_writable],
        )
        if not len(block_switches) and not len(raised_switches):
            return True

        data: Rows = _view_mft_blocks(target)[blocks, columns, positions].astype(">u2").view(np.uint8)
        modifiers = positions << POSITION_SHIFT | blocks
        old_tops = get_switch_field(fabric, block_switches, SwitchInfo.multicast_top)
        is_above_top = (old_tops != 0) & (FIRST_MULTICAST_LID + blocks * MLIDS_PER_BLOCK > old_tops)
        is_unsent = np.ones(len(blocks), np.bool_)
        all_responded = True
        for step in iter_write_steps(fabric_state, raised_switches, block_switches, is_above_top):
            timed_out_switches = await self._set_multicast_fdb_tops(step.raised_switches)
            is_sent = step.block_mask & ~np.isin(block_switches, timed_out_switches)
            is_unsent &= ~is_sent
            retried_switches = await self._write_blocks(block_switches[is_sent], modifiers[is_sent], data[is_sent])
            if len(timed_out_switches) or len(retried_switches):
                all_responded = False
                self.invalidate_ports(np.unique(block_switches[is_unsent]))
                break
        self.current = target.copy()
        self._known_block_counts[fabric_state.get_lft_columns(switches)] = len(target) // MLIDS_PER_BLOCK
        return all_responded

    async def _write_blocks(self, switches: Ints, modifiers: Ints, data: Rows) -> Ints:
        """Return the switches on which a Set timed out. Their MFTs are read again."""
        replies = await set_forwarding_blocks(
            self._context, switches, SmpAttribute.MULTICAST_FORWARDING, modifiers, data
        )
        failures = await self._failure_policy.handle_replies(switches, replies, "its MFT", Criticality.REJECTABLE)
        return failures.retried_ports

    def _compute_multicast_fdb_tops(self, mlid_count: int) -> tuple[Ints, Ints, Ints]:
        """Return the switches that have a MulticastFDBTop, its current values, and its desired values."""
        context, switches = self._context, self._context.fabric_state.get_switch_management_ports()
        switches = switches[context.fabric.has_capability(switches, Capability.MULTICAST_TOP)]
        old_tops = get_switch_field(context.fabric, switches, SwitchInfo.multicast_top)
        return switches, old_tops, self._compute_desired_tops(switches, mlid_count)

    def _compute_desired_tops(self, switches: Ints, mlid_count: int) -> Ints:
        context = self._context
        capacities = get_switch_field(context.fabric, switches, SwitchInfo.multicast_cap)
        return np.where(context.options.use_mfttop, FIRST_MULTICAST_LID - 1 + np.minimum(capacities, mlid_count), 0)

    async def _set_multicast_fdb_tops(self, switches: Ints) -> Ints:
        """Return the switches on which the Set timed out."""
        if not len(switches):
            return switches
        tops = self._compute_desired_tops(switches, len(self.current))
        replies = await set_switch_info(self._context, switches, multicast_top=tops)
        policy = self._failure_policy
        return (await policy.handle_replies(switches, replies, "MulticastFDBTop", Criticality.REJECTABLE)).retried_ports
