"""Verifies one multicast group's PortMasks, independently of the code that computed them.

The marked links must form a tree in each component. In a tree, every member reaches every receiver exactly once
if every member reaches one receiver, and that receiver reaches all others. So one traversal is enough.
"""

from enum import IntEnum
from typing import final

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.routing.deadlock.verify import PortMasks
from ibweave.routing.model.result import RoutingError, RoutingResult
from ibweave.util.arrays import Ints
from ibweave.util.jit import kernel
from ibweave.wire.smp import PORTS_PER_POSITION


class TreeFault(IntEnum):
    NO_FAULT = 0
    LOOP = 1
    LINK_OUTSIDE_SPANNING_TREE = 2
    FORBIDDEN_TURN = 3
    UNREACHED_RECEIVER = 4
    DISCONNECTED_SENDER = 5
    STRAY_PORT = 6


class InvalidTreeError(RoutingError):
    def __init__(self, fault: TreeFault, switch_name: str) -> None:
        super().__init__(f"multicast tree failed verification at {switch_name}: {fault.name}")
        self.fault = fault


@final
class VerifiedTree:
    """Read-only PortMasks that passed verification: the constructor raises InvalidTreeError for any others."""

    def __init__(self, fabric: Fabric, routes: RoutingResult, masks: PortMasks, receivers: Ints, senders: Ints) -> None:
        graph, destinations = routes.graph, routes.destinations
        members = np.concatenate([receivers, senders]).astype(np.int64)
        lids = fabric.lid[members]
        lids[lids >= len(destinations.switch)] = 0
        turn_model = routes.turn_model or routes.multicast_tree
        fault, switch = _find_fault(
            graph.remote_switch,
            graph.remote_port,
            graph.component,
            turn_model.uplink if turn_model else np.zeros(0, np.int64),
            # With a VL assignment, `find_vl_credit_loop` has verified every turn of the spanning tree.
            routes.turn_model.rank if routes.turn_model else np.zeros((0, 0), np.int64),
            np.where(destinations.end_port[lids] == members, destinations.switch[lids], NONE),
            destinations.port_number[lids],
            len(receivers),
            masks,
            masks.copy(),
            np.zeros((5, len(masks)), np.int64),
        )
        if fault != TreeFault.NO_FAULT:
            raise InvalidTreeError(TreeFault(fault), fabric.format_port(fabric.first_port[fabric.switches[switch]]))
        masks.flags.writeable = False
        self._masks = masks

    @property
    def masks(self) -> PortMasks:
        return self._masks


@kernel
def _has_port(masks: PortMasks, switch: int, port_number: int) -> bool:
    return bool(masks[switch, port_number // PORTS_PER_POSITION] >> port_number % PORTS_PER_POSITION & 1)


@kernel
def _clear_port(masks: PortMasks, switch: int, port_number: int) -> None:
    masks[switch, port_number // PORTS_PER_POSITION] &= 0xFFFF ^ 1 << port_number % PORTS_PER_POSITION


@kernel
def _find_fault(
    remote_switch: Ints,
    remote_port: Ints,
    component: Ints,
    uplink: Ints,
    rank: Ints,
    member_switches: Ints,
    member_ports: Ints,
    receiver_count: int,
    masks: PortMasks,
    unexplained: PortMasks,
    buffers: Ints,
) -> tuple[TreeFault, int]:
    """Return the first fault and its switch. Receivers precede senders; an empty `uplink` or `rank` is not checked.

    Each component's root is the switch of its first receiver. `unexplained` starts as a copy of `masks`.
    """
    has_root = buffers[0]  # by component
    parent_port = buffers[1]  # 0 until the switch is visited, NONE at a root
    is_reached_from_root = buffers[2]
    reaches_root = buffers[3]
    queue = buffers[4]
    tail = 0
    for switch in member_switches[:receiver_count]:
        if switch != NONE and not has_root[component[switch]]:
            has_root[component[switch]] = is_reached_from_root[switch] = reaches_root[switch] = 1
            parent_port[switch] = NONE
            queue[tail] = switch
            tail += 1
    head = 0
    while head < tail:
        switch = queue[head]
        head += 1
        for port_number in range(1, remote_switch.shape[1]):
            neighbor = remote_switch[switch, port_number]
            if neighbor == NONE:
                continue
            peer_port = remote_port[switch, port_number]
            is_output = _has_port(masks, switch, port_number)
            is_input = _has_port(masks, neighbor, peer_port)
            if not (is_output or is_input):
                continue
            _clear_port(unexplained, switch, port_number)
            if len(uplink) and uplink[switch] != port_number and uplink[neighbor] != peer_port:
                return TreeFault.LINK_OUTSIDE_SPANNING_TREE, switch
            for next_port in range(remote_switch.shape[1] if is_input and len(rank) else 0):
                is_isl = next_port != port_number and remote_switch[switch, next_port] != NONE
                is_turn = is_isl and _has_port(masks, switch, next_port)
                if is_turn and rank[neighbor, peer_port] >= rank[switch, next_port]:
                    return TreeFault.FORBIDDEN_TURN, switch
            if port_number == parent_port[switch]:
                continue
            if parent_port[neighbor]:
                return TreeFault.LOOP, switch
            parent_port[neighbor] = peer_port
            is_reached_from_root[neighbor] = is_reached_from_root[switch] * is_output
            reaches_root[neighbor] = reaches_root[switch] * is_input
            queue[tail] = neighbor
            tail += 1
    return _find_delivery_fault(component, member_switches, member_ports, receiver_count, masks, unexplained, buffers)


@kernel
def _find_delivery_fault(
    component: Ints,
    member_switches: Ints,
    member_ports: Ints,
    receiver_count: int,
    masks: PortMasks,
    unexplained: PortMasks,
    buffers: Ints,
) -> tuple[TreeFault, int]:
    """Check the members against the `buffers` that the traversal in `_find_fault` has filled."""
    has_root = buffers[0]
    is_reached_from_root = buffers[2]
    reaches_root = buffers[3]
    for index, switch in enumerate(member_switches):
        if switch == NONE or not has_root[component[switch]]:
            continue
        if index < receiver_count:
            if not (is_reached_from_root[switch] and _has_port(masks, switch, member_ports[index])):
                return TreeFault.UNREACHED_RECEIVER, switch
            _clear_port(unexplained, switch, member_ports[index])
        if not reaches_root[switch]:
            return TreeFault.DISCONNECTED_SENDER, switch
    for switch in range(len(unexplained)):
        for mask in unexplained[switch]:
            if mask:
                return TreeFault.STRAY_PORT, switch
    return TreeFault.NO_FAULT, NONE
