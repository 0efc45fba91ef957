"""Keeps a device in service when its SMA stops responding but its links stay Active.

Switch ASICs and HCAs carry traffic independently of the firmware that answers SMPs. A link that has stayed Active
proves that the device was not reset, so its configuration and the verified routes remain valid. An unresponsive
switch is quarantined only when it must receive a Set. An unresponsive CA never is, since every setting that
affects other nodes can be enforced on its switch port.
"""

import asyncio

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.sm import error_codes
from ibweave.sm.attributes.port_info import read_ports
from ibweave.sm.context import SmContext
from ibweave.sm.state.fabric_state import DISCOVERY_WORK, PendingWork
from ibweave.util.arrays import Ints, Mask
from ibweave.util.clock import get_loop_time
from ibweave.wire.smp import PortState, SmpAttribute


async def keep_unresponsive_in_service(context: SmContext, end_ports: Ints) -> Ints:
    """Return the timed-out `end_ports` that stay in service. They receive only retry probes until one succeeds."""
    fabric_state = context.fabric_state
    fabric = context.fabric
    end_ports = end_ports[_can_stay_in_service(context, end_ports)]
    if not len(end_ports):
        return end_ports
    entry_ports = fabric_state.directed_routes.get_entry_ports(fabric, end_ports)
    neighbor_ports = fabric.peer[fabric_state.get_linked_ports(end_ports)]
    probed_end_ports = fabric.end_port_of[fabric.peer[neighbor_ports]]
    (replies, _), unread = await asyncio.gather(
        context.smp_client.query_neighbor(neighbor_ports, SmpAttribute.NODE_INFO), read_ports(context, entry_ports)
    )
    is_link_active = (
        ~np.isin(entry_ports, unread)
        & (fabric.peer[entry_ports] != NONE)
        & (fabric_state.get_port_states(entry_ports) == PortState.ACTIVE)
    )
    # If the device responds over any link, the fault is elsewhere.
    is_unresponsive = is_link_active & ~np.isin(end_ports, probed_end_ports[replies.ok])
    for end_port, entry_port in zip(
        end_ports[is_unresponsive].tolist(), entry_ports[is_unresponsive].tolist(), strict=True
    ):
        neighbor = fabric.format_port(entry_port)
        text = f"SMA of {fabric.format_port(end_port)} is unresponsive, although its link to {neighbor} is Active"
        context.quarantine.block_link(entry_port, error_codes.SMA_UNRESPONSIVE, text, end_port)
        fabric_state.mark_unresponsive(entry_port)
    fabric_state.update_directed_routes(get_loop_time())
    fabric_state.set_pending(end_ports[is_unresponsive], PendingWork.READ_PORT_INFO)
    fabric_state.set_pending(
        end_ports[is_unresponsive & fabric.is_switch_port(end_ports)], PendingWork.READ_SWITCH_INFO
    )
    return end_ports.compress(is_unresponsive)


def _can_stay_in_service(context: SmContext, end_ports: Ints) -> Mask:
    """Return which `end_ports` are configured CAs, or switches with attached CAs and no pending writes."""
    fabric_state = context.fabric_state
    fabric = context.fabric
    is_configured = (
        fabric.present[end_ports]
        & ~fabric_state.has_pending(end_ports, PendingWork.CLIENT_REREGISTER)
        & (end_ports != fabric_state.local_port)
    )
    linked_ports = fabric_state.get_linked_ports(end_ports)
    has_cas = np.isin(end_ports, fabric.end_port_of[linked_ports[~fabric.is_switch_port(fabric.peer[linked_ports])]])
    has_pending_writes = np.isin(end_ports, fabric.end_port_of[fabric_state.get_pending_ports(~DISCOVERY_WORK)])
    mask: Mask = is_configured & (~fabric.is_switch_port(end_ports) | (has_cas & ~has_pending_writes))
    return mask
