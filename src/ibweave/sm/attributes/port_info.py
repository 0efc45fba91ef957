"""Reads and writes PortInfo, and applies the replies to the fabric state."""

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.sm import error_codes
from ibweave.sm.context import SmContext
from ibweave.sm.state.fabric_state import FabricState, PendingWork
from ibweave.sm.state.port_info_masks import build_field_mask, differ_in_bits
from ibweave.transport.requests import Replies
from ibweave.util.arrays import Ints, Mask, Rows
from ibweave.util.clock import get_loop_time
from ibweave.wire.smp import EXTENDED_SPEEDS_MODIFIER, Capability, PortInfo, PortState, SmpAttribute

# In a Set, zero in these fields means "no change". Echoing them would be an error, or would reset the link.
_NOOP_FIELDS = build_field_mask(
    PortInfo.state,
    PortInfo.physical_state,
    PortInfo.link_down_default,
    PortInfo.client_reregister,
    PortInfo.width_enabled,
    PortInfo.speed_enabled,
    PortInfo.speed_ext_enabled,
    PortInfo.speed_ext2,
)
_ADDRESS_FIELDS = build_field_mask(PortInfo.lid, PortInfo.lmc, PortInfo.sm_lid, PortInfo.gid_prefix)
_ENFORCEMENT_FIELDS = build_field_mask(PortInfo.enforce_inbound, PortInfo.enforce_outbound)


def build_noop_port_info(rows: Rows) -> Rows:
    """Return Set payloads that leave ports with the PortInfo in `rows` unchanged."""
    return rows & ~_NOOP_FIELDS


def is_local_link_down(fabric_state: FabricState) -> bool:
    fabric = fabric_state.fabric
    local_port = fabric_state.local_port
    return bool(fabric.port_number[local_port]) and PortInfo(fabric.port_info[local_port]).state <= PortState.DOWN


async def get_port_info(context: SmContext, ports: Ints) -> Replies:
    """Only ports that advertise extended speeds get SMSupportsExtendedSpeeds, because others may reject it.

    So an end port is first read without it, and before the external ports that share its CapabilityMask.
    """
    fabric = context.fabric
    end_ports = fabric.end_port_of[ports]
    is_new = (end_ports == ports) & (PortInfo.capability_mask.get_column(fabric.port_info[ports]) == 0)
    is_extended = fabric.has_capability(ports, Capability.EXTENDED_SPEEDS)
    is_postponed = np.isin(end_ports, ports[is_new]) & ~is_new
    replies = Replies.create_unanswered(len(ports), PortInfo.size)

    async def send_gets(selected: Mask, extended: Mask | bool) -> None:
        if selected.any():
            modifiers = fabric.port_number[ports] | extended * EXTENDED_SPEEDS_MODIFIER
            result = await context.smp_client.get(ports[selected], SmpAttribute.PORT_INFO, modifiers[selected])
            replies.status[selected] = result.status
            replies.data[selected] = result.data

    await send_gets(~is_postponed, is_extended)
    if is_new.any():
        has_capability = PortInfo.capability_mask.get_column(replies.data) & int(Capability.EXTENDED_SPEEDS) != 0
        is_extended |= np.isin(end_ports, ports[is_new & replies.ok & has_capability])
        may_hide_speed = is_new & is_extended & (PortInfo.speed_ext_active.get_column(replies.data) == 0)
        is_postponed &= np.isin(end_ports, ports[is_new & replies.ok])
        await send_gets(is_postponed | may_hide_speed, is_extended)
    await send_gets(is_extended & (replies.status > 0), False)
    return replies


async def read_ports(context: SmContext, ports: Ints) -> Ints:
    """Read and apply the PortInfo of `ports`. Return the ports whose Get failed."""
    fabric_state = context.fabric_state
    fabric = context.fabric
    fabric_state.clear_pending(ports, PendingWork.READ_PORT_INFO)
    replies = await get_port_info(context, ports)
    answered = ports[replies.ok]
    rows = replies.data[replies.ok]

    is_end_port = fabric.end_port_of[answered] == answered
    reported_keys = PortInfo.m_key.get_uint64_column(rows) * is_end_port  # an unprotected port reveals its M_Key
    fabric_state.store_m_keys(answered[reported_keys != 0], reported_keys[reported_keys != 0])
    _detect_configuration_drift(context, answered, rows, is_end_port)
    apply_port_info(context, answered, rows)
    # Some switches have gaps in their port numbers, and reject a Get for those.
    is_port_missing = (replies.status > 0) & (fabric.end_port_of[ports] != ports)
    return ports.compress(~replies.ok & ~is_port_missing)


async def write_ports(context: SmContext, ports: Ints, data: Rows, plain: bool = False) -> Replies:
    """Set the PortInfo of `ports`. With `plain`, the AttributeModifier omits SMSupportsExtendedSpeeds."""
    fabric = context.fabric
    extended = fabric.has_capability(ports, Capability.EXTENDED_SPEEDS) & (not plain)
    modifiers = fabric.port_number[ports] | extended * EXTENDED_SPEEDS_MODIFIER
    replies = await context.smp_client.set(ports, SmpAttribute.PORT_INFO, modifiers, data)
    apply_port_info(context, ports[replies.ok], replies.data[replies.ok])
    return replies


def apply_port_info(context: SmContext, ports: Ints, rows: Rows) -> None:
    fabric_state = context.fabric_state
    fabric = context.fabric
    ports, rows = ports[fabric.present[ports]], rows[fabric.present[ports]]
    previous_rows = fabric.port_info[ports]
    PortInfo.client_reregister.set_column(rows, 0)  # a reply may echo it
    fabric_state.store_port_info(ports, rows)

    is_external = fabric.port_number[ports] != 0
    ports = ports[is_external]
    previous_states = PortInfo.state.get_column(previous_rows)[is_external]
    states = PortInfo.state.get_column(rows)[is_external]
    is_down = states <= PortState.DOWN
    dropped = ports[(is_down | (states < previous_states)) & (fabric.peer[ports] != NONE)]
    if len(dropped):
        fabric_state.record_link_drops(dropped)
        fabric_state.update_directed_routes(get_loop_time())
    context.quarantine.release_ports(ports[is_down | (states < previous_states)])

    unprobed_ports = ports[
        ~is_down & (fabric.peer[ports] == NONE) & (fabric.is_switch_port(ports) | (ports == fabric_state.local_port))
    ]
    fabric_state.set_pending(unprobed_ports[~context.quarantine.is_blocked(unprobed_ports)], PendingWork.PROBE_LINK)


def _detect_configuration_drift(context: SmContext, ports: Ints, rows: Rows, is_end_port: Mask) -> None:
    fabric_state = context.fabric_state
    fabric = context.fabric
    previous_rows = fabric.port_info[ports]
    is_configured = ~fabric_state.has_pending(fabric.end_port_of[ports], PendingWork.WRITE_PORT_INFO)
    is_configured &= ~fabric_state.has_pending(ports, PendingWork.WRITE_PORT_INFO)
    is_still_up = (PortInfo.state.get_column(rows) >= PortInfo.state.get_column(previous_rows)) | (
        fabric.port_number[ports] == 0
    )
    address_drift_ports = ports[
        is_configured & is_still_up & is_end_port & differ_in_bits(previous_rows, rows, _ADDRESS_FIELDS)
    ]
    enforcement_drift_ports = ports[
        is_configured
        & is_still_up
        & ~is_end_port
        & (fabric.peer[ports] != NONE)
        & differ_in_bits(previous_rows, rows, _ENFORCEMENT_FIELDS)
    ]
    for port in (*address_drift_ports.tolist(), *enforcement_drift_ports.tolist()):
        text = f"PortInfo of {fabric.format_port(port)} differs from the last Set"
        context.event_log.log_problem(error_codes.CONFIGURATION_DRIFT, text, ports=(port,))
    fabric_state.set_pending(enforcement_drift_ports, PendingWork.WRITE_PORT_INFO)
    if len(address_drift_ports):
        fabric_state.invalidate_configuration(address_drift_ports)
