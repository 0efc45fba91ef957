"""Reads and writes SwitchInfo."""

import numpy as np
from numpy.typing import ArrayLike

from ibweave.fabric.model import Fabric
from ibweave.sm import error_codes
from ibweave.sm.context import SmContext
from ibweave.sm.state.fabric_state import PendingWork
from ibweave.transport.requests import Replies
from ibweave.util.arrays import Ints, Mask, Rows
from ibweave.wire.layout import Field
from ibweave.wire.mad import MAX_UNICAST_LID
from ibweave.wire.smp import PortState, SmpAttribute, SwitchInfo


def get_switch_field(fabric: Fabric, switches: Ints, field: Field) -> Ints:
    return field.get_column(fabric.switch_info[fabric.port_node[switches]])


def get_max_linear_fdb_top(fabric: Fabric, switches: Ints) -> Ints:
    tops: Ints = np.clip(get_switch_field(fabric, switches, SwitchInfo.linear_cap) - 1, 0, MAX_UNICAST_LID)
    return tops


def has_switch_info_drifted(fabric: Fabric, switches: Ints, rows: Rows) -> Mask:
    """Return whether each SwitchInfo in `rows` differs from the last Set, as it does after a reboot."""
    fields = (SwitchInfo.linear_top, SwitchInfo.multicast_top, SwitchInfo.lifetime)
    has_drifted: Mask = np.any(
        [field.get_column(rows) != get_switch_field(fabric, switches, field) for field in fields], axis=0
    )
    return has_drifted


async def find_changed_switches(context: SmContext, switches: Ints) -> Ints:
    """Return the switches that time out, were reset or report PortStateChange, and flag them for discovery."""
    replies = await context.smp_client.get(switches, SmpAttribute.SWITCH_INFO)
    has_port_state_change = SwitchInfo.port_state_change.get_column(replies.data) == 1
    changed_switches = switches.compress(
        ~replies.ok | has_port_state_change | has_switch_info_drifted(context.fabric, switches, replies.data)
    )
    context.fabric_state.set_pending(changed_switches, PendingWork.READ_SWITCH_INFO)
    return changed_switches


def apply_switch_info(context: SmContext, switches: Ints, rows: Rows) -> None:
    reset_switches = switches[
        has_switch_info_drifted(context.fabric, switches, rows)
        & ~context.fabric_state.has_pending(switches, PendingWork.INIT_SWITCH_INFO)
    ]
    context.fabric_state.store_switch_info(switches, rows)
    for switch in reset_switches.tolist():
        if context.fabric_state.has_active_link(np.array([switch]))[0]:
            text = f"SwitchInfo of {context.fabric.format_port(switch)} differs from the last Set"
            context.event_log.log_problem(error_codes.CONFIGURATION_DRIFT, text, ports=(switch,))
    if len(reset_switches):
        context.fabric_state.invalidate_configuration(reset_switches)


async def set_switch_info(context: SmContext, switches: Ints, **values: ArrayLike) -> Replies:
    fabric = context.fabric
    rows = fabric.switch_info[fabric.port_node[switches]]
    SwitchInfo.port_state_change.set_column(rows, 0)  # writing 1 clears it
    SwitchInfo.linear_top.set_column(
        rows, np.minimum(SwitchInfo.linear_top.get_column(rows), get_max_linear_fdb_top(context.fabric, switches))
    )
    for name, value in values.items():
        SwitchInfo.fields[name].set_column(rows, value)
    replies = await context.smp_client.set(switches, SmpAttribute.SWITCH_INFO, 0, rows)
    context.fabric_state.store_switch_info(switches[replies.ok], replies.data[replies.ok])
    return replies


async def write_switch_info(context: SmContext, switches: Ints, setting_name: str, **values: ArrayLike) -> Ints:
    """Set mandatory SwitchInfo fields. Return the switches that accepted them."""
    if not len(switches):
        return switches
    replies = await set_switch_info(context, switches, **values)
    await context.quarantine.handle_failed_sets(switches, replies, setting_name)
    return switches[replies.ok]


async def initialize_switches(context: SmContext) -> Ints:
    """Send the first Set to each new switch. Call it once no other master can own the switch.

    Return the switches whose replies show no PortStateChange, which the next discovery need not check again.
    """
    fabric_state = context.fabric_state
    fabric = context.fabric
    switches = fabric_state.get_pending_ports(PendingWork.INIT_SWITCH_INFO)
    tops = get_switch_field(context.fabric, switches, SwitchInfo.linear_top)
    max_tops = get_max_linear_fdb_top(context.fabric, switches)
    for switch, top in zip(switches[tops > max_tops].tolist(), tops[tops > max_tops], strict=True):
        context.event_log.log_problem(
            error_codes.INVALID_LINEAR_FDB_TOP, f"{fabric.format_port(switch)} reports LinearFDBTop {top:#x}", switch
        )

    has_port_state_change = get_switch_field(context.fabric, switches, SwitchInfo.port_state_change) == 1
    # Without an Active link the LFT is stale, and LinearFDBTop 0 keeps it from forwarding.
    has_active_link = fabric_state.has_active_link(switches)
    initialized = await write_switch_info(
        context,
        switches,
        "SwitchInfo",
        port_state_change=has_port_state_change,
        lifetime=context.options.packet_life_time,
        linear_top=np.where(has_active_link, np.minimum(tops, max_tops), 0),
    )
    fabric_state.clear_pending(initialized, PendingWork.INIT_SWITCH_INFO)
    has_new_change = get_switch_field(context.fabric, initialized, SwitchInfo.port_state_change) == 1
    fabric_state.set_pending(initialized[has_new_change], PendingWork.READ_SWITCH_INFO)
    # The PortStateChange just cleared may indicate a change since the ports were read. A link in Init may have
    # been recabled, which only a probe detects; the replies to its Sets reveal any other change.
    ports = fabric.get_node_ports(fabric.port_node[np.intersect1d(initialized, switches[has_port_state_change])])
    ports = ports[fabric.port_number[ports] != 0]
    states = fabric_state.get_port_states(ports)
    fabric_state.set_pending(ports[states != PortState.INIT], PendingWork.READ_PORT_INFO)
    fabric_state.set_pending(ports[states == PortState.INIT], PendingWork.PROBE_LINK)
    return initialized.compress(~has_new_change & ~fabric_state.has_pending(initialized, PendingWork.READ_SWITCH_INFO))
