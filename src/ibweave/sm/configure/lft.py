"""Keeps the switches' LFTs equal to the verified routes."""

import asyncio

import numpy as np

from ibweave.fabric.model import pad_to_length
from ibweave.routing.model.result import RoutingResult
from ibweave.routing.verified_routes import VerifiedRoutes
from ibweave.sm.attributes.switch_info import get_switch_field, set_switch_info, write_switch_info
from ibweave.sm.configure.failure_policy import Criticality, FailurePolicy
from ibweave.sm.configure.forwarding_blocks import set_forwarding_blocks
from ibweave.sm.configure.lid_assignment import get_top_lid
from ibweave.sm.configure.programmer import AuditScope, PassInputs, Phase, Report, TableProgrammer
from ibweave.sm.configure.report import describe_field_change
from ibweave.sm.configure.table_tops import iter_write_steps
from ibweave.sm.context import SmContext
from ibweave.sm.state.fabric_state import PendingWork
from ibweave.transport.requests import Replies
from ibweave.util.arrays import Ints, Mask, Rows, concatenate_ranges
from ibweave.util.formatting import format_count
from ibweave.wire.smp import LIDS_PER_BLOCK, NO_ROUTE, PortState, SmpAttribute, SwitchInfo
lazy from ibweave.routing.deadlock.verify import find_changed_rows
lazy from ibweave.routing.update.write_order import plan_write_phases


def view_lft_blocks(table: Rows) -> Rows:
    """Return a view indexed by [block, switch, LID in the block]."""
    return table.reshape(len(table) // LIDS_PER_BLOCK, LIDS_PER_BLOCK, table.shape[1]).transpose(0, 2, 1)


class LftProgrammer(TableProgrammer[VerifiedRoutes]):
    """Writes only entries of VerifiedRoutes, entries that a switch already holds, and NO_ROUTE."""

    table_name = "LFT"
    read_phase = Phase.BEFORE_ROUTING
    write_phases = (Phase.BEFORE_FORWARDING, Phase.FORWARDING)

    def __init__(self, context: SmContext) -> None:
        self._context = context
        self._failure_policy = FailurePolicy(context, self.invalidate_ports)
        self.routes: RoutingResult | None = None  # the last that were written in full
        self.current: Rows = np.zeros((0, 0), np.uint8)  # the LFTs in the switches; shared with `routes` while equal
        self.written_block_count = 0
        self.has_read_foreign_lft = False  # the last `read_current` found an LFT that this SM did not write
        self._current_matches_routes = False  # ignoring switches that forward nothing
        self._known_block_counts = np.zeros(0, np.int64)  # by switch; the content of later blocks is unknown

    async def read_current(self, inputs: PassInputs) -> None:
        """Read the LFTs of new switches."""
        self.has_read_foreign_lft = False
        context, fabric_state = self._context, self._context.fabric_state
        switches = fabric_state.get_pending_ports(PendingWork.READ_LFT)
        if not len(switches):
            return
        top_lid = get_top_lid(context)
        self._resize_tables(max(len(self.current), (top_lid // LIDS_PER_BLOCK + 1) * LIDS_PER_BLOCK), copy=True)
        columns = fabric_state.get_lft_columns(switches)
        self.current[:, columns] = NO_ROUTE
        self._known_block_counts[columns] = 0

        linear_fdb_tops = get_switch_field(context.fabric, switches, SwitchInfo.linear_top)
        if (is_uninitialized := fabric_state.has_pending(switches, PendingWork.INIT_SWITCH_INFO)).any():
            linear_fdb_tops[is_uninitialized & ~fabric_state.has_active_link(switches)] = 0  # such an LFT is stale
        block_counts = np.where(
            linear_fdb_tops > 0, np.minimum(linear_fdb_tops, len(self.current) - 1) // LIDS_PER_BLOCK + 1, 0
        )
        block_switches, blocks = (
            np.repeat(switches, block_counts),
            concatenate_ranges(np.zeros_like(block_counts), block_counts),
        )
        replies = await context.smp_client.get(block_switches, SmpAttribute.LINEAR_FORWARDING, blocks)
        replies.data[~replies.ok] = NO_ROUTE
        above_top = (
            np.arange(LIDS_PER_BLOCK) > (np.repeat(linear_fdb_tops, block_counts) - blocks * LIDS_PER_BLOCK)[:, None]
        )
        is_unknown = ~replies.ok | (above_top & (replies.data != NO_ROUTE)).any(axis=1)
        replies.data[above_top] = NO_ROUTE
        view_lft_blocks(self.current)[blocks, fabric_state.get_lft_columns(block_switches)] = replies.data
        self._known_block_counts[columns] = block_counts
        np.minimum.at(
            self._known_block_counts, fabric_state.get_lft_columns(block_switches[is_unknown]), blocks[is_unknown]
        )
        fabric_state.clear_pending(switches, PendingWork.READ_LFT)
        self._current_matches_routes &= not len(block_switches)
        self.has_read_foreign_lft = bool(len(block_switches))

    def compute_changes(self, inputs: PassInputs) -> VerifiedRoutes | None:
        """The blocks and their order are derived when they are written, because a failed Set changes both."""
        return inputs.routes

    async def apply_changes(self, changes: VerifiedRoutes, phase: Phase) -> bool:
        if phase is Phase.BEFORE_FORWARDING:
            return await self._prepare_tables(changes)
        return await self._write_routes(changes)

    async def describe_changes(self, changes: VerifiedRoutes) -> Report:
        context, routes = self._context, changes.result
        switches = context.fabric_state.get_switch_management_ports()
        columns = context.fabric_state.get_lft_columns(switches)
        known_lid_count = len(self.current)
        entry_counts = (self.current != routes.lfts[:known_lid_count]).sum(axis=0)[columns]
        entry_counts += (routes.lfts[known_lid_count:] != NO_ROUTE).sum(axis=0)[columns]
        lines = []
        if entry_counts.any():
            entries = format_count(int(entry_counts.sum()), "forwarding entry", "forwarding entries")
            switch_count = format_count(int(np.count_nonzero(entry_counts)), "switch", "switches")
            lines.append(f"{entries} would change in {switch_count}, to verified routes of engine {routes.engine}")
        old_tops = get_switch_field(context.fabric, switches, SwitchInfo.linear_top)
        new_tops = np.full(len(switches), routes.top_lid)
        settings = describe_field_change(context.fabric, SwitchInfo.linear_top, switches, old_tops, new_tops)
        return {"Routes": lines, "Settings": settings}

    def invalidate_ports(self, ports: Ints) -> None:
        self._context.fabric_state.set_pending(ports, PendingWork.READ_LFT)

    def is_cold(self) -> bool:
        """Return whether no ISL is Active and no LFT block is known."""
        fabric_state = self._context.fabric_state
        has_known_lft = self._known_block_counts[
            fabric_state.get_lft_columns(fabric_state.get_switch_management_ports())
        ].any()
        return (
            not has_known_lft
            and not (fabric_state.get_port_states(fabric_state.get_isl_ports()) == PortState.ACTIVE).any()
        )

    def is_unreferenced(self, ports: Ints) -> Mask:
        """Return which of the switch `ports` no LFT entry names, so that activating them changes nothing."""
        fabric = self._context.fabric
        columns, column_of_port = np.unique(self._context.fabric_state.get_lft_columns(ports), return_inverse=True)
        entry_counts = np.array([np.bincount(self.current[:, column], minlength=256) for column in columns], np.int64)
        is_unreferenced: Mask = entry_counts.reshape(-1, 256)[column_of_port, fabric.port_number[ports]] == 0
        return is_unreferenced

    async def _prepare_tables(self, verified: VerifiedRoutes) -> bool:
        """Set LinearFDBTop and write the unknown blocks below it. Return whether every Set succeeded."""
        context, fabric_state = self._context, self._context.fabric_state
        routes = verified.result
        self._resize_tables(len(routes.lfts), copy=False)
        if self.is_cold():
            self.current = routes.lfts  # with no traffic in flight, the write order does not matter
            self.routes = routes
            self._current_matches_routes = True
        switches = fabric_state.get_switch_management_ports()
        known_counts = self._known_block_counts[fabric_state.get_lft_columns(switches)]
        missing_counts = len(self.current) // LIDS_PER_BLOCK - known_counts
        block_switches, blocks = np.repeat(switches, missing_counts), concatenate_ranges(known_counts, missing_counts)
        old_tops = get_switch_field(context.fabric, switches, SwitchInfo.linear_top)
        is_above_top = blocks > np.repeat(old_tops // LIDS_PER_BLOCK, missing_counts)
        for step in iter_write_steps(fabric_state, switches[old_tops < routes.top_lid], block_switches, is_above_top):
            if not await self._raise_tops_and_write_blocks(
                step.raised_switches, routes.top_lid, block_switches[step.block_mask], blocks[step.block_mask]
            ):
                return False
        lowered_switches = switches[old_tops > routes.top_lid]
        updated_switches = await write_switch_info(context, lowered_switches, "LinearFDBTop", linear_top=routes.top_lid)
        return len(updated_switches) == len(lowered_switches)

    async def _raise_tops_and_write_blocks(self, switches: Ints, top: int, block_switches: Ints, blocks: Ints) -> bool:
        """Raise LinearFDBTop of `switches`, then write unknown `blocks`. Return whether every Set succeeded."""
        context, fabric_state = self._context, self._context.fabric_state
        old_tops = get_switch_field(context.fabric, switches, SwitchInfo.linear_top)
        updated_switches = await write_switch_info(context, switches, "LinearFDBTop", linear_top=top)
        if len(failed_switches := np.setdiff1d(switches, updated_switches)):
            is_writable = ~np.isin(block_switches, failed_switches)
            block_switches, blocks = block_switches[is_writable], blocks[is_writable]
        columns = fabric_state.get_lft_columns(block_switches)
        replies = await self._send_blocks(block_switches, blocks, view_lft_blocks(self.current)[blocks, columns])
        if (is_exposed := np.isin(switches, block_switches[~replies.ok])).any():
            # A quarantined switch still forwards, so the old top must hide its stale entries again.
            await set_switch_info(context, switches[is_exposed], linear_top=old_tops[is_exposed])
        np.maximum.at(self._known_block_counts, columns, blocks + 1)
        np.minimum.at(self._known_block_counts, columns[~replies.ok], blocks[~replies.ok])
        await self._failure_policy.handle_replies(block_switches, replies, "its LFT", Criticality.REQUIRED)
        return not len(failed_switches) and bool(replies.ok.all())

    async def _write_routes(self, verified: VerifiedRoutes) -> bool:
        """Change the LFTs from `current` to `verified`, in the loop-free write order."""
        fabric, routes = verified.fabric, verified.result
        if self.current is not routes.lfts:
            if not await self._clear_routes_to_quarantined(routes):
                return False
            previous = self.routes if self._current_matches_routes else None
            phases = await asyncio.to_thread(lambda: list(plan_write_phases(fabric, self.current, previous, routes)))
            for phase_count, phase in enumerate(phases, 1):
                if len(
                    await self._write_blocks(
                        fabric.first_port[fabric.switches[phase.switches]], phase.blocks, phase.data
                    )
                ):
                    self.current = self.current.copy()
                    self._current_matches_routes = False
                    for written in phases[:phase_count]:
                        view_lft_blocks(self.current)[written.blocks, written.switches] = written.data
                    return False
        self.routes = routes
        self.current = routes.lfts
        self._current_matches_routes = True
        return True

    async def audit(self, scope: AuditScope) -> Ints:
        switches = scope.switches
        current, block_count = self.current, len(self.current) // LIDS_PER_BLOCK
        block_switches, blocks = np.repeat(switches, block_count), np.tile(np.arange(block_count), len(switches))
        replies = await self._context.smp_client.get(block_switches, SmpAttribute.LINEAR_FORWARDING, blocks)
        expected = view_lft_blocks(current)[blocks, self._context.fabric_state.get_lft_columns(block_switches)]
        return np.unique(block_switches[replies.ok & (replies.data != expected).any(axis=1)])

    async def _clear_routes_to_quarantined(self, routes: RoutingResult) -> bool:
        """Clear the old entries that lead to a quarantined device. Return whether every Set succeeded.

        The write order assumes that packets are dropped there, but a quarantined switch still forwards by its old LFT.
        """
        context, fabric = self._context, self._context.fabric
        if not len(ports := context.quarantine.get_active_unmanaged_ports()):
            return True
        lids = np.flatnonzero(find_changed_rows(self.current, routes.lfts))
        columns = context.fabric_state.get_lft_columns(ports)
        old, new = (table[np.ix_(lids, columns)] == fabric.port_number[ports] for table in (self.current, routes.lfts))
        rows, port_indexes = np.nonzero(old & ~new)
        if not len(rows):
            return True
        self.current = self.current.copy()
        self._current_matches_routes = False
        self.current[lids[rows], columns[port_indexes]] = NO_ROUTE
        blocks, columns = np.unique([lids[rows] // LIDS_PER_BLOCK, columns[port_indexes]], axis=1)
        switches = fabric.first_port[fabric.switches[columns]]
        return not len(await self._write_blocks(switches, blocks, view_lft_blocks(self.current)[blocks, columns]))

    async def _write_blocks(self, switches: Ints, blocks: Ints, data: Rows) -> Ints:
        """Return the switches on which a Set failed. Their LFTs are unknown from then on."""
        replies = await self._send_blocks(switches, blocks, data)
        failures = await self._failure_policy.handle_replies(switches, replies, "its LFT", Criticality.REQUIRED)
        return failures.retried_ports

    async def _send_blocks(self, switches: Ints, blocks: Ints, data: Rows) -> Replies:
        replies = await set_forwarding_blocks(self._context, switches, SmpAttribute.LINEAR_FORWARDING, blocks, data)
        self.written_block_count += len(blocks)
        return replies

    def _resize_tables(self, lid_count: int, copy: bool) -> None:
        shape = lid_count, len(self._context.fabric.switches)
        if copy or self.current.shape != shape:
            old, self.current = self.current[:lid_count], np.full(shape, NO_ROUTE, np.uint8)
            self.current[: len(old), : old.shape[1]] = old
            self._known_block_counts = np.minimum(
                pad_to_length(self._known_block_counts, shape[1]), lid_count // LIDS_PER_BLOCK
            )
