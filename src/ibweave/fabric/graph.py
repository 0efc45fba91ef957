"""Graph algorithms in NumPy, for callers that must not wait for Numba to load."""

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.util.arrays import Bytes, Ints
from ibweave.wire.smp import MAX_HOPS

UNREACHABLE_HOPS = MAX_HOPS + 1
LID_BATCH_SIZE = 128


def compute_bfs_hops(node_count: int, starts: Ints | int, tails: Ints, heads: Ints) -> Ints:
    """Return each node's hop count from the nearest of `starts` over the edges `tails` to `heads`, or NONE."""
    hops = np.full(node_count, NONE)
    hops[starts] = distance = 0
    while (frontier := hops == distance).any():
        reached = heads[frontier[tails]]
        hops[reached[hops[reached] == NONE]] = (distance := distance + 1)
    return hops


def label_components(labels: Ints, local: Ints, remote: Ints) -> Ints:
    """Label each node with the lowest node of its connected component. Links are given in both directions."""
    while (labels[local] != labels[remote]).any():
        labels = labels.copy()
        np.minimum.at(labels, labels[local], labels[remote])
        while (labels != labels[labels]).any():
            labels = labels[labels]
    return labels


def get_neighbor_switches(fabric: Fabric) -> Ints:
    """Return the remote switch by [switch, port number], or NONE. The last port number is always unlinked."""
    ports = fabric.get_linked_ports()
    ports = ports[fabric.is_switch_port(ports)]
    neighbors = np.full((len(fabric.switches), fabric.port_number.max() + 2), NONE)
    local, remote = (fabric.switch_index[fabric.port_node[link_ends]] for link_ends in (ports, fabric.peer[ports]))
    neighbors[local, fabric.port_number[ports]] = remote
    return neighbors


def compute_all_pairs_hops(neighbors: Ints) -> Bytes:
    """Return the minimum hop count between all switches. The last row and column, for NONE, are unreachable."""
    count = len(neighbors)
    distances = np.full((count + 1, count + 1), UNREACHABLE_HOPS, np.uint8)
    np.fill_diagonal(distances[:count, :count], 0)
    total = None
    while total != (total := int(distances.sum())):
        for next_switches in neighbors.T:
            np.minimum(distances[:count], distances[next_switches] + 1, out=distances[:count])
    return distances


def compute_route_lengths(lfts: Bytes, neighbors: Ints, destination_switches: Ints) -> Bytes:
    """Return the hop count from each [LID, switch] to the LID's destination switch, or UNREACHABLE_HOPS."""
    count = len(neighbors)
    lengths = np.empty((len(lfts), count), np.uint8)
    for start in range(0, len(lfts), LID_BATCH_SIZE):
        rows = slice(start, start + LID_BATCH_SIZE)
        next_switches = neighbors[np.arange(count), np.minimum(lfts[rows, :count], neighbors.shape[1] - 1)]
        cells = np.arange(next_switches.size).reshape(next_switches.shape)
        next_cells = np.where(next_switches == NONE, cells, cells[:, :1] + next_switches)
        batch_lengths = np.where(np.arange(count) == destination_switches[rows, None], 0, UNREACHABLE_HOPS).astype(
            np.uint8
        )
        while ((shorter := batch_lengths.take(next_cells) + 1) < batch_lengths).any():
            np.minimum(batch_lengths, shorter, out=batch_lengths)
        lengths[rows] = batch_lengths
    return lengths
