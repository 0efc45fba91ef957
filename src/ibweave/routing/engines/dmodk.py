"""Zahavi's D-mod-K routing for complete fat trees.

CAs are numbered leaf by leaf. Going up, each level selects its uplink by the next digit of the
destination's index. Shift permutations are then contention-free.
"""

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.routing.deadlock.switch_order import invert_permutation
from ibweave.routing.model.destinations import COMPUTE_WEIGHT, LidDestinations, TrafficModel
from ibweave.routing.model.switch_graph import SwitchGraph
from ibweave.routing.model.turn_model import EXIT_RANK
from ibweave.util.arrays import Ints, Mask, Rows, count_prior_occurrences
from ibweave.util.jit import kernel
from ibweave.wire.smp import NO_ROUTE

MIN_LEAF_OCCUPANCY = 0.95  # with more unused CA ports on the leaves, load balancing gives better routes


def route_dmodk(graph: SwitchGraph, destinations: LidDestinations, traffic: TrafficModel, lfts: Rows) -> Ints:
    """Fill the rows of the compute CAs and return their LIDs in order; no LIDs unless this is a complete fat tree."""
    level = graph.compute_distances(np.flatnonzero(traffic.is_leaf))
    upward = graph.is_linked & (level[graph.remote_switch] > level[:, None])
    lids = np.flatnonzero((traffic.weight == COMPUTE_WEIGHT) & (destinations.lid_offset == 0))
    ca_counts = np.bincount(destinations.switch[lids], minlength=len(level))[traffic.is_leaf]
    if not _is_regular_tree(graph, level, upward) or ca_counts.mean() < MIN_LEAF_OCCUPANCY * ca_counts.max():
        return lids[:0]

    ancestors = [_find_first_ancestors(graph, level, upward, height) for height in range(level.max() + 1)]
    if len(np.unique(ancestors[-1][traffic.is_leaf])) > 1 or not _has_pod_structure(graph, level, upward, ancestors):
        return lids[:0]
    leaf_index = invert_permutation(np.lexsort((*ancestors, ~traffic.is_leaf)))
    lids = lids[np.lexsort((destinations.port_number[lids], leaf_index[destinations.switch[lids]]))]
    dest_switches = destinations.switch[lids]
    ca_indexes = leaf_index[dest_switches] * ca_counts.max() + count_prior_occurrences(dest_switches)

    # Order the uplinks consistently across each level: the first link to each parent, then the parallel ones.
    parallel_index = np.where(upward, 0, EXIT_RANK)
    parallel_index[upward] = count_prior_occurrences(np.nonzero(upward)[0] * len(level) + graph.remote_switch[upward])
    uplinks = np.lexsort((ancestors[-1][graph.remote_switch], parallel_index))
    parent_counts = [int((parallel_index[level.tolist().index(height)] == 0).sum()) for height in range(level.max())]
    divisor = np.cumprod([1, *parent_counts])
    if divisor[-1] != (level == level.max()).sum():  # a root has several paths to a leaf, as in a director switch
        return lids[:0]
    lfts[lids, dest_switches] = destinations.port_number[lids]
    uplink_counts = np.array([upward[level == height].sum(axis=1).max() for height in range(len(divisor))])
    _fill_lfts(
        graph.remote_switch,
        graph.remote_port,
        level,
        uplinks,
        uplink_counts,
        divisor,
        lfts,
        lids,
        ca_indexes,
        dest_switches,
        np.empty_like(level),
    )
    return lids


def _is_regular_tree(graph: SwitchGraph, level: Ints, upward: Mask) -> bool:
    """Return whether all links join adjacent levels, and each level is uniform in link counts and rates."""
    if level.max(initial=0) < 1 or (level[graph.component != NONE] == NONE).any():
        return False
    if upward.sum() * 2 != graph.is_linked.sum():
        return False
    for height in range(level.max() + 1):
        in_level = level == height
        link_properties = (
            upward[in_level].sum(axis=1),
            graph.is_linked[in_level].sum(axis=1),
            graph.link_cost[in_level][upward[in_level]],
        )
        if any(len(values) and values.min() != values.max() for values in link_properties):
            return False
    return True


def _has_pod_structure(graph: SwitchGraph, level: Ints, upward: Mask, ancestors: list[Ints]) -> bool:
    """Return whether switches that share one parent share all, unlike leaves on subsets of a director's line cards."""
    children = np.nonzero(upward)[0]
    parents = graph.remote_switch[upward]
    first_parent = np.array(ancestors)[level[parents], children]
    return len(np.unique(parents * len(level) + first_parent)) == len(np.unique(parents))


def _find_first_ancestors(graph: SwitchGraph, level: Ints, upward: Mask, height: int) -> Ints:
    """Return, for each switch up to level `height`, the GUID order of its first ancestor on that level."""
    first_ancestor = invert_permutation(np.argsort(graph.guid))
    for lower_level in range(height - 1, -1, -1):
        in_level = level == lower_level
        first_ancestor[in_level] = np.where(
            upward[in_level], first_ancestor[graph.remote_switch[in_level]], EXIT_RANK
        ).min(axis=1)
    return first_ancestor


@kernel
def _fill_lfts(
    remote_switch: Ints, remote_port: Ints, level: Ints, uplinks: Ints, uplink_counts: Ints, divisor: Ints,
    lfts: Rows, lids: Ints, ca_indexes: Ints, dest_switches: Ints, queue: Ints,
) -> None:  # fmt: skip
    digits = uplink_counts.copy()
    for i, lid in enumerate(lids):
        row = lfts[lid]
        queue[0] = dest_switches[i]
        head = 0
        tail = 1
        for height in range(len(uplink_counts) - 1):
            digits[height] = ca_indexes[i] // divisor[height] % uplink_counts[height]
        while head < tail:  # ancestors of the destination switch route down
            switch = queue[head]
            head += 1
            for uplink_index in range(uplink_counts[level[switch]]):
                port_number = uplinks[switch, uplink_index]
                parent = remote_switch[switch, port_number]
                if row[parent] == NO_ROUTE:
                    row[parent] = remote_port[switch, port_number]
                    queue[tail] = parent
                    tail += 1
                elif uplink_index == digits[level[switch]]:
                    row[parent] = remote_port[switch, port_number]
        for switch in range(len(row)):  # all other switches route up
            if row[switch] == NO_ROUTE and level[switch] != NONE and uplink_counts[level[switch]]:
                row[switch] = uplinks[switch, digits[level[switch]]]
