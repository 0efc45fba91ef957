"""Switch orders and spanning trees, from which turn models are built.

The simplest model is up*/down*: switches are ordered, and routes go up that order and then down.
"""

import heapq

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.routing.model.destinations import TrafficModel
from ibweave.routing.model.switch_graph import SwitchGraph
from ibweave.routing.model.turn_model import EXIT_RANK, TurnModel
from ibweave.util.arrays import Ints, Mask

GUID_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # GUIDs often follow the cabling, and tie-breaking should not


def build_updown_model(graph: SwitchGraph, position: Ints, previous: TurnModel | None = None) -> TurnModel:
    """Return the up*/down* model of an order in which only the first switch of each component has no uplink."""
    switches = np.arange(len(position))
    local_position = position[:, None]
    remote_position = np.where(graph.is_linked, position[graph.remote_switch], EXIT_RANK)
    uplink = np.where(remote_position.min(axis=1) < position, remote_position.argmin(axis=1), 0)
    rank = np.where(remote_position < local_position, -local_position, local_position + 1)
    if previous:
        uplink = np.where(remote_position[switches, previous.uplink] < position, previous.uplink, uplink)
        rank = np.where(graph.is_linked, rank, previous.rank)
    return TurnModel(rank, uplink, position)


def is_rooted_order(graph: SwitchGraph, position: Ints) -> bool:
    """Return whether the order has exactly one switch without an uplink in each component."""
    has_uplink = (graph.is_linked & (position[graph.remote_switch] < position[:, None])).any(axis=1)
    return graph.has_one_root_per_component(np.logical_not(has_uplink))


def compute_connected_order(graph: SwitchGraph, priority: Ints, roots: Ints) -> Ints:
    """Return positions: from the first of `roots` in each component, add the neighbor of lowest `priority` next."""
    keys = priority.tolist()
    neighbors = graph.remote_switch.tolist()
    visited = {NONE}
    order = []
    for root in roots.tolist():
        frontier = [] if root in visited else [(keys[root], root)]
        visited.add(root)
        while frontier:
            _, switch = heapq.heappop(frontier)
            order.append(switch)
            for neighbor in set(neighbors[switch]) - visited:
                visited.add(neighbor)
                heapq.heappush(frontier, (keys[neighbor], neighbor))
    return invert_permutation(np.array(order, np.int64))


def compute_layered_order(
    graph: SwitchGraph, is_leaf: Mask, previous: Ints | None = None, sender_weight: Ints | int = 0
) -> Ints:
    """Order a tree: one root leaf, its ancestors from the bottom up, and then all other switches from the top down.

    A fat tree, even a degraded one, then keeps its shortest paths, and the root leaf connects the
    spines to each other. As it also carries that traffic, a leaf with low `sender_weight` is preferred.
    A `previous` order selects the root and breaks ties.
    """
    level = graph.compute_distances(np.flatnonzero(is_leaf))
    tie_breaker = graph.guid if previous is None else previous
    leaf_load = np.broadcast_to(sender_weight, level.shape)
    upward_paths = _count_upward_paths(graph, level) if previous is None else np.zeros_like(level)
    roots = np.lexsort((tie_breaker, leaf_load, -upward_paths, ~is_leaf, graph.component == NONE))
    distance = graph.compute_distances(roots[:1])
    above_root = distance == level
    distance_key = distance if previous is None else np.zeros_like(distance)
    priority = np.lexsort((tie_breaker, distance_key, np.where(above_root, level, -level), ~above_root))
    return compute_connected_order(graph, invert_permutation(priority), roots)


def compute_mesh_order(graph: SwitchGraph) -> Ints:
    """Order a mesh from the bottom up, taking the switch with the fewest remaining links, which prohibits fewest turns.

    Ties go to a neighbor of the last switch taken, so the order follows a path through a torus, and
    the uplinks do not all converge on one congested root.
    """
    switch_count = len(graph.remote_switch)
    remaining_links = np.append(graph.is_linked.sum(axis=1), 0)
    tie_breaker = np.append(invert_permutation(np.argsort(graph.guid * GUID_HASH_MULTIPLIER)), 0)
    position = np.empty(switch_count, np.int64)
    for step in range(switch_count):
        switch = (remaining_links * 2 * switch_count + tie_breaker)[:-1].argmin()
        position[switch] = switch_count - 1 - step
        remaining_links[switch] = EXIT_RANK // switch_count // 4
        np.subtract.at(remaining_links, graph.remote_switch[switch], 1)
        tie_breaker[graph.remote_switch[switch]] = -1 - step
    return compute_connected_order(graph, position, np.argsort(position))


def compute_initial_order(graph: SwitchGraph, traffic: TrafficModel) -> Ints:
    if traffic.is_layered:
        return compute_layered_order(graph, traffic.is_leaf, sender_weight=traffic.sender_weight)
    return compute_mesh_order(graph)


def invert_permutation(order: Ints) -> Ints:
    """Return the index in `order` of each of 0, 1, 2..."""
    return np.argsort(order)


def find_spanning_tree(graph: SwitchGraph, rank: Ints, preferred: Mask) -> Ints | None:
    """Return the uplinks of a tree whose turns `rank` allows, keeping `preferred` links, or None if none is found."""
    turn_model = build_model_with_tree(graph, rank, preferred)
    return turn_model.uplink if np.array_equal(turn_model.rank, rank) else None


def build_model_with_tree(graph: SwitchGraph, rank: Ints, preferred: Mask) -> TurnModel:
    """Return a model whose tree keeps `preferred` links. Ranks are raised only if they allow no tree that is found."""
    tree = _build_spanning_tree(graph, rank, preferred)
    rank = rank.copy()
    while True:  # terminates, because the turns within a tree are acyclic
        in_rank = np.where(tree, graph.get_reverse_values(rank), -EXIT_RANK)
        sorted_in_rank = np.sort(np.pad(in_rank, ((0, 0), (1, 0)), constant_values=-EXIT_RANK))
        max_in_rank = np.where(in_rank == sorted_in_rank[:, -1:], sorted_in_rank[:, -2:-1], sorted_in_rank[:, -1:])
        if not (prohibited := tree & (rank <= max_in_rank)).any():
            roots = np.unique(graph.component[graph.component != NONE])
            return TurnModel(rank, compute_uplinks(graph, tree, roots), None)
        rank[prohibited] = max_in_rank[prohibited] + 1


def compute_uplinks(graph: SwitchGraph, tree: Mask, roots: Ints) -> Ints:
    """Return, by switch, the port that leads along `tree` toward one of `roots`, or 0."""
    depth = graph._replace(remote_switch=np.where(tree, graph.remote_switch, NONE)).compute_distances(roots)
    uplink: Ints = (tree & (depth[graph.remote_switch] < depth[:, None])).argmax(axis=1)
    return uplink


def _build_spanning_tree(graph: SwitchGraph, rank: Ints, preferred: Mask) -> Mask:
    """Join switches by links whose turns `rank` allows, and then join the remaining subtrees by any link."""
    in_rank = graph.get_reverse_values(rank)
    switches, port_numbers = np.nonzero(graph.remote_switch > np.arange(len(rank))[:, None])
    # A link with similar ranks in both directions is the least likely to exclude a later one.
    order = np.lexsort((np.abs(rank - in_rank)[switches, port_numbers], ~preferred[switches, port_numbers]))
    links = np.column_stack(
        [switches, port_numbers, graph.remote_switch[switches, port_numbers], graph.remote_port[switches, port_numbers]]
    )[order]
    tree = np.zeros(rank.shape, np.bool_)
    subtree_id = np.arange(len(rank))
    max_tree_in_rank, min_tree_out_rank = np.full(len(rank), -EXIT_RANK), np.full(len(rank), EXIT_RANK)
    for forced in (False, True):
        joins_subtrees = subtree_id[links[:, 0]] != subtree_id[links[:, 2]]
        for switch, port_number, neighbor, in_port in links[joins_subtrees].tolist():
            if subtree_id[switch] == subtree_id[neighbor]:
                continue
            link_ends = (switch, port_number), (neighbor, in_port)
            if forced or all(
                max_tree_in_rank[end[0]] < rank[end] and in_rank[end] < min_tree_out_rank[end[0]] for end in link_ends
            ):
                subtree_id[subtree_id == subtree_id[neighbor]] = subtree_id[switch]
                for end in link_ends:
                    tree[end] = True
                    max_tree_in_rank[end[0]] = max(max_tree_in_rank[end[0]], in_rank[end])
                    min_tree_out_rank[end[0]] = min(min_tree_out_rank[end[0]], rank[end])
    return tree


def _count_upward_paths(graph: SwitchGraph, level: Ints) -> Ints:
    """Return the number of upward paths from each switch."""
    path_counts = np.ones(len(level), np.int64)
    upward = graph.is_linked & (level[graph.remote_switch] > level[:, None])
    for height in range(level.max(initial=0) - 1, -1, -1):
        in_level = level == height
        path_counts[in_level] += (path_counts[graph.remote_switch[in_level]] * upward[in_level]).sum(axis=1)
    return path_counts
