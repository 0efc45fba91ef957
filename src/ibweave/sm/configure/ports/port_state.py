"""Takes links from Init through Armed to Active."""

import asyncio

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.sm import error_codes
from ibweave.sm.attributes.port_info import build_noop_port_info, read_ports, write_ports
from ibweave.sm.attributes.switch_info import find_changed_switches, get_switch_field
from ibweave.sm.context import SmContext
from ibweave.sm.state.fabric_state import NEW_LINK_WORK, PendingWork
from ibweave.transport.requests import Replies
from ibweave.util.arrays import Ints
from ibweave.wire.mad import Status
from ibweave.wire.smp import PortInfo, PortState, SwitchInfo

STATE_CHANGE_DELAY_S = 0.05  # for firmware that responds first and changes PortState afterwards


def get_inactive_ports(context: SmContext) -> Ints:
    """Return the linked ports and enhanced port 0s that are not yet Active."""
    fabric = context.fabric
    ports = np.flatnonzero(fabric.present & (PortInfo.state.get_column(fabric.port_info) < PortState.ACTIVE))
    is_enhanced_port0 = (fabric.port_number[ports] == 0) & (
        get_switch_field(context.fabric, ports, SwitchInfo.enhanced_port0) == 1
    )
    return ports.compress((fabric.peer[ports] != NONE) | is_enhanced_port0)


async def arm_ports(context: SmContext) -> None:
    """An Armed link carries no data, so this need not wait for the routes."""
    fabric_state = context.fabric_state
    ports = _filter_ready_ports(
        context, get_inactive_ports(context), PendingWork.WRITE_PKEYS | PendingWork.WRITE_PORT_INFO
    )
    if len(ports := ports[fabric_state.get_port_states(ports) == PortState.INIT]):
        await _advance_port_state(context, ports, PortState.ARMED)
        suspect_ports = await _find_possibly_bounced_ports(context, ports)
        # This defers them to the next pass, after discovery.
        fabric_state.set_pending(suspect_ports, PendingWork.WRITE_PORT_INFO)
        fabric_state.set_pending(fabric_state.filter_ca_ports(suspect_ports), PendingWork.WRITE_PKEYS)


async def activate_ports(context: SmContext, ports: Ints) -> None:
    fabric_state, fabric = context.fabric_state, context.fabric
    if len(ports := _filter_ready_ports(context, ports, NEW_LINK_WORK)):
        await _advance_port_state(context, ports, PortState.ACTIVE)
        # Until now these switches could send no trap, because they had no Active path to the SM.
        fabric_state.set_pending(fabric.end_port_of[ports[fabric.is_switch_port(ports)]], PendingWork.READ_SWITCH_INFO)


def _filter_ready_ports(context: SmContext, ports: Ints, work: PendingWork) -> Ints:
    """Exclude each link with any of `work` pending, at either end or on either end's switch."""
    remote_ports, end_port_of = _get_remote_ports(context, ports), context.fabric.end_port_of
    has_work = [
        context.fabric_state.has_pending(related_ports, work)
        for related_ports in (ports, remote_ports, end_port_of[ports], end_port_of[remote_ports])
    ]
    return ports.compress(~np.any(has_work, axis=0))


async def _find_possibly_bounced_ports(context: SmContext, ports: Ints) -> Ints:
    """Return both ends of the newly Armed links whose switch has changed since discovery.

    A link in Init that is recabled, or whose device reboots, comes back in Init, and would carry
    traffic by the wrong tables. Once it is Armed, a bounce is visible in PortState.
    """
    fabric = context.fabric
    switches = np.unique(fabric.end_port_of[ports[fabric.is_switch_port(ports)]])
    changed_switches = await find_changed_switches(context, switches)
    suspect_ports = ports[np.isin(fabric.end_port_of[ports], changed_switches)]
    return np.union1d(suspect_ports, _get_remote_ports(context, suspect_ports))


def _get_remote_ports(context: SmContext, ports: Ints) -> Ints:
    remote_ports = context.fabric.peer[ports]
    return np.where(remote_ports == NONE, ports, remote_ports)


def _filter_eligible_ports(context: SmContext, ports: Ints, state: PortState) -> Ints:
    fabric_state, fabric = context.fabric_state, context.fabric
    is_linked = fabric.present[ports] & ((fabric.peer[ports] != NONE) | (fabric.port_number[ports] == 0))
    is_remote_ready = fabric_state.get_port_states(_get_remote_ports(context, ports)) >= state - 1
    return ports.compress(is_linked & is_remote_ready & (fabric_state.get_port_states(ports) == state - 1))


async def _advance_port_state(context: SmContext, ports: Ints, state: PortState) -> None:
    """Try twice, then quarantine the link; if the directed route was at fault, defer it to the next pass."""
    fabric = context.fabric
    ports, _ = await _set_port_state(context, _filter_eligible_ports(context, ports, state), state)
    if len(ports):
        if fabric.port_number[ports].any():  # no delay for port 0: one that rejects the Set is retried on every pass
            await asyncio.sleep(STATE_CHANGE_DELAY_S)
        context.fabric_state.schedule_port_reads(await read_ports(context, ports))
        ports, replies = await _set_port_state(context, _filter_eligible_ports(context, ports, state), state)
        is_port0 = fabric.port_number[ports] == 0
        for port in ports[is_port0].tolist():
            text = f"{fabric.format_port(port)} rejects PortState {state.name.title()} for port 0"
            context.event_log.log_problem(error_codes.OPTIONAL_SET_REJECTED, text, port, (port,))
        replies.status[is_port0] = Status.OK
        await context.quarantine.handle_failed_sets(ports, replies, f"PortState {state.name.title()}")
        context.fabric_state.set_pending(ports[fabric.peer[ports] != NONE], PendingWork.WRITE_PORT_INFO)


async def _set_port_state(context: SmContext, ports: Ints, state: PortState) -> tuple[Ints, Replies]:
    """Return the ports that did not enter `state`, and their replies."""
    fabric_state, fabric = context.fabric_state, context.fabric
    if not len(ports):
        return ports, Replies.create_unanswered(0, PortInfo.size)
    data = build_noop_port_info(fabric.port_info[ports])
    PortInfo.m_key.set_column(data, fabric_state.m_key[ports] * (fabric.end_port_of[ports] == ports))
    PortInfo.state.set_column(data, state)
    replies = await write_ports(context, ports, data)
    if not replies.ok.all():  # a retransmitted Set is rejected if the first one succeeded; only a Get can tell
        fabric_state.schedule_port_reads(await read_ports(context, ports[~replies.ok]))
    is_unchanged = np.isin(ports, _filter_eligible_ports(context, ports, state))
    replies.status[replies.ok & is_unchanged] = Status.INVALID_FIELD  # status OK, but PortState did not change
    return ports[is_unchanged], Replies(replies.status[is_unchanged], replies.data[is_unchanged])
