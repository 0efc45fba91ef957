"""Assigns LIDs to every new end port."""

import numpy as np

from ibweave.sm import error_codes
from ibweave.sm.attributes.switch_info import get_max_linear_fdb_top, get_switch_field
from ibweave.sm.configure.lid_allocator import LidAllocator, LidRange, LidRequest
from ibweave.sm.context import SmContext
from ibweave.sm.state.fabric_state import PendingWork
from ibweave.util.arrays import Ints
from ibweave.wire.mad import MAX_UNICAST_LID
from ibweave.wire.smp import PortInfo, PortState, SwitchInfo


def get_top_lid(context: SmContext) -> int:
    end_ports = context.fabric.get_end_ports()
    return int((context.fabric.lid[end_ports] + (1 << context.fabric.lmc[end_ports]) - 1).max())


def assign_lids(context: SmContext, allocator: LidAllocator, reassign: bool = False) -> None:
    """With `reassign`, ignore both PortInfo.LID and guid2lid."""
    fabric_state, fabric, options = context.fabric_state, context.fabric, context.options
    _release_retired_guids(context, allocator)
    end_ports = fabric.get_end_ports()
    assigned_ports, ports = end_ports[fabric.lid[end_ports] != 0], end_ports[fabric.lid[end_ports] == 0]
    if not len(ports):
        return
    if reassign:
        allocator.ranges_by_guid.clear()
    # If LIDs run out, the SM port and the switches have priority.
    ports = ports[np.lexsort((~fabric.is_switch_port(ports), ports != fabric_state.local_port))]
    is_switch = fabric.is_switch_port(ports)
    is_enhanced_port0 = get_switch_field(context.fabric, ports, SwitchInfo.enhanced_port0) == 1
    fabric_state.store_lmcs(ports, np.where(~is_switch | (is_enhanced_port0 & options.lmc_esp0), options.lmc, 0))
    current_lids = np.zeros_like(ports) if reassign else PortInfo.lid.get_column(fabric.port_info[ports])
    in_use = np.where(
        is_switch, fabric_state.has_active_link(ports), fabric_state.get_port_states(ports) == PortState.ACTIVE
    )

    columns = (fabric.port_guid[ports], 1 << fabric.lmc[ports], current_lids, in_use)
    requests = list(map(LidRequest, *(column.tolist() for column in columns), strict=True))
    taken_ranges = list(
        map(LidRange, fabric.lid[assigned_ports].tolist(), (1 << fabric.lmc[assigned_ports]).tolist(), strict=True)
    )
    lid_limit = _get_lid_limit(context, int((1 << fabric.lmc[end_ports]).sum()))
    fabric_state.store_lids(
        ports, allocator.assign_lids(requests, taken_ranges, lid_limit, options.honor_guid2lid_file)
    )

    _report_changed_lids(
        context, ports[in_use & (current_lids != 0) & (current_lids != fabric.lid[ports]) & (fabric.lid[ports] != 0)]
    )
    reason = f"gets no LID, because all {lid_limit - 1:,} are in use"
    context.quarantine.quarantine_ports(ports[fabric.lid[ports] == 0], error_codes.LIDS_EXHAUSTED, reason)
    switches, top_lid = fabric_state.get_switch_management_ports(), get_top_lid(context)
    undersized_switches = switches[get_max_linear_fdb_top(context.fabric, switches) < top_lid]
    context.quarantine.quarantine_ports(
        undersized_switches, error_codes.LFT_TOO_SMALL, f"has a LinearFDBCap too small for LID {top_lid}"
    )
    if fabric_state.local_port in ports:
        fabric_state.set_pending(fabric.get_end_ports(), PendingWork.WRITE_PORT_INFO)


def _release_retired_guids(context: SmContext, allocator: LidAllocator) -> None:
    """Without this, GUID churn would push the top LID, and every LFT with it, to the end of the LID range."""
    if retired := context.fabric_state.pop_retired_port_guids():
        allocator.release_guids(retired)
        context.m_key_store.forget_guids(retired)


def _get_lid_limit(context: SmContext, lid_count: int) -> int:
    """Return the smallest LFT capacity, ignoring switches whose LFT cannot hold `lid_count` LIDs at all."""
    limits = get_max_linear_fdb_top(context.fabric, context.fabric_state.get_switch_management_ports()) + 1
    sufficient_limits = limits[limits > lid_count]
    return int(
        sufficient_limits.min() if len(sufficient_limits) else limits.max() if len(limits) else MAX_UNICAST_LID + 1
    )


def _report_changed_lids(context: SmContext, ports: Ints) -> None:
    fabric = context.fabric
    end_ports = fabric.get_end_ports()
    for port in ports.tolist():
        old_lid = PortInfo(fabric.port_info[port]).lid
        for other_port in end_ports[fabric.lid[end_ports] == old_lid].tolist():
            text = f"{fabric.format_link(port)} had LID {old_lid}, as does {fabric.format_port(other_port)}"
            text += f"; it now has {fabric.lid[port]}"
            context.event_log.log_problem(error_codes.DUPLICATE_LID, text, port, (port,))
