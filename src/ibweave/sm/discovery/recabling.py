"""Detects that a cable on a directed route has moved, and recovers.

A directed route names port numbers, not a device, so the Sets that crossed the cable configured other devices.
"""

from typing import NamedTuple

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.sm.attributes.route_check import get_egress_ports
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.link_probe import is_node_info_from_port
from ibweave.sm.state.fabric_state import NEW_LINK_WORK, FabricState, PendingWork
from ibweave.util.arrays import Ints
from ibweave.wire.smp import PortState, SmpAttribute


class RouteLinks(NamedTuple):
    """The links by which the directed routes reach the switches."""

    egress_ports: Ints
    remote_ports: Ints


def get_route_links(fabric_state: FabricState) -> RouteLinks:
    ports = fabric_state.directed_routes.parent_port
    ports = ports[ports != NONE]
    ports = ports[fabric_state.fabric.peer[ports] != NONE]
    return RouteLinks(ports, fabric_state.fabric.peer[ports])


async def verify_inactive_route_links(context: SmContext) -> bool:
    """Probe the route links that are not Active, whose changes raise no trap. Return False if one has moved."""
    fabric_state = context.fabric_state
    ports, remote_ports = get_route_links(fabric_state)
    is_probed = (fabric_state.get_port_states(ports) != PortState.ACTIVE) & ~fabric_state.is_unreachable_by_smp(
        remote_ports
    )
    if not is_probed.any():
        return True
    replies, _ = await context.smp_client.query_neighbor(ports[is_probed], SmpAttribute.NODE_INFO)
    has_moved = replies.ok & ~is_node_info_from_port(context.fabric, remote_ports[is_probed], replies.data)
    fabric_state.set_pending(ports[is_probed][has_moved], PendingWork.READ_PORT_INFO | PendingWork.PROBE_LINK)
    return not has_moved.any()


async def has_route_moved(context: SmContext, port: int) -> bool:
    """Return whether an ISL on the route to `port` now leads elsewhere. PortInfo does not show that."""
    fabric = context.fabric
    egress_ports = np.array(get_egress_ports(context, port), np.int64)
    remote_ports = fabric.peer[egress_ports]
    replies, _ = await context.smp_client.query_neighbor(egress_ports, SmpAttribute.NODE_INFO)
    return bool((replies.ok & ~is_node_info_from_port(fabric, remote_ports, replies.data)).any())


def invalidate_if_recabled(fabric_state: FabricState, links: RouteLinks) -> bool:
    """If one of `links` now leads elsewhere, distrust every device's configuration and return True."""
    fabric = fabric_state.fabric
    remote_ports = fabric.peer[links.egress_ports]
    if not ((remote_ports != NONE) & (remote_ports != links.remote_ports)).any():
        return False
    fabric_state.set_pending(np.flatnonzero(fabric.present), PendingWork.READ_PORT_INFO)
    fabric_state.set_pending(np.union1d(fabric.get_end_ports(), fabric.get_linked_ports()), NEW_LINK_WORK)
    fabric_state.set_pending(
        fabric_state.get_switch_management_ports(),
        PendingWork.READ_SWITCH_INFO | PendingWork.READ_LFT | PendingWork.READ_MFT,
    )
    return True
