"""Multicast trees: the subtree of the turn model's spanning tree that connects a group's members.

Unicast may take every turn within that tree too, so both can share a VL without deadlock.
A join adds one branch, and a link failure outside the spanning tree changes nothing.
"""

import math

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.routing.deadlock.switch_order import build_updown_model, compute_layered_order
from ibweave.routing.deadlock.verify import PortMasks
from ibweave.routing.model.result import RoutingResult
from ibweave.util.arrays import Ints
from ibweave.util.jit import kernel

PORTS_PER_MASK = 16


def compute_tree_masks(fabric: Fabric, routes: RoutingResult, receivers: Ints, senders: Ints) -> PortMasks:
    """Return MFT PortMasks that deliver a packet from any of `receivers` and `senders` to each receiver once."""
    graph = routes.graph
    members = np.concatenate([receivers, senders]).astype(np.int64)
    switch_count, port_count = graph.remote_switch.shape
    masks = np.zeros((switch_count, math.ceil(port_count / PORTS_PER_MASK)), np.uint16)
    lids = fabric.lid[members]
    lids[lids >= len(routes.lfts)] = 0
    dest_switches = np.where(routes.destinations.end_port[lids] == members, routes.destinations.switch[lids], NONE)
    counts = np.zeros((3, switch_count), np.int64)
    _mark_tree(
        graph.remote_switch,
        graph.remote_port,
        graph.component,
        _get_uplinks(routes),
        dest_switches,
        routes.destinations.port_number[lids],
        len(receivers),
        counts,
        masks,
    )
    return masks


def has_same_spanning_tree(old: RoutingResult, new: RoutingResult) -> bool:
    """Return whether every group keeps its PortMasks, provided that `find_moved_ports` lists none of its members."""
    if old.graph.remote_switch.shape != new.graph.remote_switch.shape:
        return False
    uplink = _get_uplinks(new)
    if not np.array_equal(uplink, _get_uplinks(old)):
        return False
    links = np.arange(len(uplink)), uplink
    has_same_parent = old.graph.remote_switch[links] == new.graph.remote_switch[links]
    has_same_parent_port = old.graph.remote_port[links] == new.graph.remote_port[links]
    return bool((has_same_parent & has_same_parent_port).all())


def find_moved_ports(old: RoutingResult, new: RoutingResult) -> Ints:
    """Return the end ports that were added, removed, or moved to another switch port."""
    port_count = max(routes.destinations.end_port.max() for routes in (old, new)) + 1
    attachments = np.full((2, port_count + 1), NONE)  # index NONE selects the extra element
    for attachment, destinations in zip(attachments, (old.destinations, new.destinations), strict=True):
        attachment[destinations.end_port] = destinations.switch * 256 + destinations.port_number
    return np.flatnonzero(attachments[0, :-1] != attachments[1, :-1])


def _get_uplinks(routes: RoutingResult) -> Ints:
    """Return the multicast tree. Routes accepted by allow_credit_loops get a plain breadth-first tree."""
    if turn_model := routes.turn_model or routes.multicast_tree:
        return turn_model.uplink
    graph = routes.graph
    return build_updown_model(graph, compute_layered_order(graph, graph.component != NONE)).uplink


@kernel
def _mark_tree(
    remote_switch: Ints,
    remote_port: Ints,
    component: Ints,
    uplink: Ints,
    dest_switches: Ints,
    port_numbers: Ints,
    receiver_count: int,
    counts: Ints,
    masks: PortMasks,
) -> None:
    """Set each tree link with a member upstream and a receiver downstream. `dest_switches` lists receivers first."""
    members_below = counts[0]
    receivers_below = counts[1]
    roots = counts[2]
    for i, switch in enumerate(dest_switches):
        if switch == NONE:
            continue
        if i < receiver_count:
            masks[switch, port_numbers[i] // PORTS_PER_MASK] |= 1 << port_numbers[i] % PORTS_PER_MASK
        while switch != NONE:
            members_below[switch] += 1
            receivers_below[switch] += i < receiver_count
            if uplink[switch] == 0:
                roots[component[switch]] = switch
            switch = remote_switch[switch, uplink[switch]]
    for switch, port_number in enumerate(uplink):
        if members_below[switch] and port_number:
            root = roots[component[switch]]
            in_port = remote_port[switch, port_number]
            if receivers_below[root] > receivers_below[switch]:
                masks[switch, port_number // PORTS_PER_MASK] |= 1 << port_number % PORTS_PER_MASK
            if members_below[root] > members_below[switch] and receivers_below[switch]:
                masks[remote_switch[switch, port_number], in_port // PORTS_PER_MASK] |= 1 << in_port % PORTS_PER_MASK
