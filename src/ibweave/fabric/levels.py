"""Node levels (distance from the CAs), for routing, drawings and job schedulers. Links are given as port pairs."""

import numpy as np

from ibweave.fabric.graph import compute_bfs_hops
from ibweave.fabric.model import NONE, Fabric
from ibweave.util.arrays import Ints, Mask

AGGREGATION_NODE = np.frombuffer(b"Mellanox Technologies Aggregation Node", np.uint8)
SAMPLE_LEAF_COUNT = 5  # full leaves that vote on which switches are cores; a missing link can skew one vote


def is_aggregation_node(fabric: Fabric) -> Mask:
    """Return a mask by node. Aggregation nodes report the CA node type, but are part of their switch."""
    is_match: Mask = (fabric.description[:, : len(AGGREGATION_NODE)] == AGGREGATION_NODE).all(axis=1)
    return is_match


def compute_hop_counts(fabric: Fabric, starts: Ints, local_ports: Ints, remote_ports: Ints) -> Ints:
    """Return each node's hop count from the nearest of `starts` over these links, or NONE. Only switches forward."""
    tails, heads = _get_directed_edges(fabric, local_ports, remote_ports)
    can_forward = (fabric.switch_index[tails] != NONE) | np.isin(tails, starts)
    return compute_bfs_hops(fabric.node_count, starts, tails[can_forward], heads[can_forward])


def compute_node_levels(fabric: Fabric, local_ports: Ints, remote_ports: Ints) -> Ints:
    """Return the level by node: 0 for CAs, 1 for leaves, and so on."""
    is_switch = fabric.switch_index != NONE
    tails, heads = _get_directed_edges(fabric, local_ports, remote_ports)
    is_ca_link = is_switch[tails] & ~(is_switch | is_aggregation_node(fabric))[heads]
    is_isl = is_switch[tails] & is_switch[heads]
    leaves = find_leaves(np.bincount(tails[is_ca_link], minlength=fabric.node_count), tails[is_isl], heads[is_isl])
    return np.where(
        is_switch, np.maximum(compute_hop_counts(fabric, np.flatnonzero(leaves), local_ports, remote_ports) + 1, 1), 0
    )


def find_leaves(ca_counts: Ints, tails: Ints, heads: Ints) -> Mask:
    """Return a leaf mask by switch, from its CA count and the ISLs. A spine with a few CAs is still a spine."""
    max_neighbor_ca_count = np.zeros_like(ca_counts)
    np.maximum.at(max_neighbor_ca_count, tails, ca_counts[heads])
    leaves: Mask = ca_counts * 2 > max_neighbor_ca_count
    if not leaves.any() or not is_layered(leaves, tails, heads):
        return leaves
    full_leaves = np.flatnonzero(leaves & (ca_counts >= np.median(np.repeat(ca_counts[leaves], ca_counts[leaves]))))
    if len(full_leaves) < np.count_nonzero(leaves):
        # A core has no adjacent leaf to compare with. Unlike a leaf with few CAs, it lies between other leaves.
        sample_leaves = [chunk[0] for chunk in np.array_split(full_leaves, min(SAMPLE_LEAF_COUNT, len(full_leaves)))]
        leaves &= np.mean([_find_transit_nodes(start, leaves, tails, heads) for start in sample_leaves], axis=0) <= 0.5
        leaves[full_leaves] = True
    return leaves


def is_layered(leaves: Mask, tails: Ints, heads: Ints) -> bool:
    """Return whether leaves are connected through other switches, as in a fat tree, not directly, as in a torus."""
    is_from_leaf = leaves[tails]
    return bool(np.count_nonzero(is_from_leaf & leaves[heads]) * 4 <= np.count_nonzero(is_from_leaf))


def _get_directed_edges(fabric: Fabric, local_ports: Ints, remote_ports: Ints) -> tuple[Ints, Ints]:
    return fabric.port_node[np.append(local_ports, remote_ports)], fabric.port_node[
        np.append(remote_ports, local_ports)
    ]


def _find_transit_nodes(start: int, targets: Mask, tails: Ints, heads: Ints) -> Mask:
    """Return the `targets` that lie on a shortest path from `start` to another target."""
    hops = compute_bfs_hops(len(targets), start, tails, heads)
    is_transit = np.zeros_like(targets)
    forward_edges = np.flatnonzero(hops[heads] > hops[tails])
    tails, heads = tails[forward_edges], heads[forward_edges]
    for distance in range(hops.max(), 1, -1):
        is_transit[tails[((is_transit | targets) & (hops == distance))[heads]]] = True
    return is_transit & targets
