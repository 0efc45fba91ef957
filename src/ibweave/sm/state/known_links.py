"""Computes `FabricState.known_peer`: the links that the fabric is expected to have, whether up or down.

A link is known from when it is first seen until it is recabled or the operator forgets it. It never expires.
The array is replaced and never modified, so the API's thread may keep a reference.
"""

from collections import Counter

import numpy as np

from ibweave.fabric.levels import compute_hop_counts, is_aggregation_node
from ibweave.fabric.model import NONE, Fabric, pad_to_length
from ibweave.util.arrays import Ints
from ibweave.util.formatting import format_count, format_list


def merge_up_links(fabric: Fabric, known_peer: Ints) -> Ints:
    """Return `known_peer` with the links that are up, and without the known links that they replace."""
    known_peer = pad_to_length(known_peer, fabric.port_count, NONE)
    new_ports = np.flatnonzero((fabric.peer != NONE) & (fabric.peer != known_peer))
    if not len(new_ports):
        return known_peer
    known_peer = known_peer.copy()
    _remove_links(known_peer, _find_moved_links(fabric, known_peer, new_ports))
    _remove_links(known_peer, new_ports)
    known_peer[new_ports] = fabric.peer[new_ports]
    _remove_detached_links(fabric, known_peer)
    return known_peer


def exclude_down_links(fabric: Fabric, known_peer: Ints, port: int) -> Ints:
    """Return `known_peer` without the down link at `port`, or without all of its node's for port number 0."""
    known_peer = pad_to_length(known_peer, fabric.port_count, NONE).copy()
    ports = np.array([port]) if fabric.port_number[port] else fabric.get_node_ports(fabric.port_node[[port]])
    _remove_links(known_peer, ports[fabric.peer[ports] == NONE])
    _remove_detached_links(fabric, known_peer)
    return known_peer


def build_known_peers(fabric: Fabric, local_ports: Ints, remote_ports: Ints) -> Ints:
    """Return the `known_peer` array of the links between `local_ports` and `remote_ports`."""
    known_peer = np.full(fabric.port_count, NONE)
    known_peer[local_ports] = remote_ports
    known_peer[remote_ports] = local_ports
    known_peer[known_peer[known_peer] != np.arange(fabric.port_count)] = NONE  # two links claim one port
    _remove_detached_links(fabric, known_peer)
    return known_peer


def get_down_links(fabric: Fabric, known_peer: Ints) -> tuple[Ints, Ints]:
    """Return the lower and the higher port of each known link that is not up."""
    ports = np.arange(len(known_peer))
    local = np.flatnonzero((known_peer > ports) & (known_peer != fabric.peer[ports]))
    return local, known_peer[local]


def _remove_detached_links(fabric: Fabric, known_peer: Ints) -> None:
    """Drop the links that no chain of known links joins to a present node, such as those of a replaced switch."""
    local, remote = get_down_links(fabric, known_peer)
    if len(local):
        hops = compute_hop_counts(fabric, np.unique(fabric.port_node[fabric.present]), local, remote)
        is_detached = (hops[fabric.port_node[local]] == NONE) | (hops[fabric.port_node[remote]] == NONE)
        _remove_links(known_peer, local[is_detached])


def get_known_remote_ports(fabric: Fabric, known_peer: Ints, switch: int) -> Ints:
    """Return the remote ports of the known links of the switch whose port 0 is `switch`."""
    ports = fabric.get_node_ports(fabric.port_node[[switch]])
    remote = known_peer[ports[ports < len(known_peer)]]
    return remote.compress(remote != NONE)


def describe_unreachable_hosts(fabric: Fabric, known_peer: Ints, switch: int) -> str:
    """Count and name the hosts on the absent switch whose port 0 is `switch`. Return "" if it has none."""
    remote_ports = get_known_remote_ports(fabric, known_peer, switch)
    nodes = np.unique(fabric.port_node[remote_ports[~fabric.is_switch_port(remote_ports)]])
    nodes = nodes[~is_aggregation_node(fabric)[nodes]]
    if not len(nodes):
        return ""
    return f"{format_count(len(nodes), 'host')} ({format_list(map(fabric.format_node, nodes.tolist()))})"


def _find_moved_links(fabric: Fabric, known_peer: Ints, new_ports: Ints) -> Ints:
    """A new link on two unused ports replaces one down link between the same two nodes. Return its lower port."""
    down_local, down_remote = get_down_links(fabric, known_peer)
    if not len(down_local):
        return down_local
    local = new_ports[new_ports < fabric.peer[new_ports]]
    local = local[(known_peer[local] == NONE) & (known_peer[fabric.peer[local]] == NONE)]
    new_link_counts = Counter(_get_node_pairs(fabric, local, fabric.peer[local]))
    moved_ports = []
    for port, nodes in zip(down_local.tolist(), _get_node_pairs(fabric, down_local, down_remote), strict=True):
        if new_link_counts[nodes] and fabric.peer[port] == fabric.peer[known_peer[port]] == NONE:
            new_link_counts[nodes] -= 1
            moved_ports.append(port)
    return np.array(moved_ports, np.int64)


def _get_node_pairs(fabric: Fabric, local: Ints, remote: Ints) -> list[tuple[int, int]]:
    return list(zip(fabric.port_node[local].tolist(), fabric.port_node[remote].tolist(), strict=True))


def _remove_links(known_peer: Ints, ports: Ints) -> None:
    remote = known_peer[ports]
    known_peer[remote[remote != NONE]] = NONE
    known_peer[ports] = NONE
