"""Load-balanced routing within a turn model.

The routes to one LID are one *row* of the LFT array, and form a tree rooted at the LID's destination
switch. A path costs `hop_cost` per hop plus the load of other LIDs on its links. A LID's own load is
excluded, because its senders contend at the destination anyway: its routes therefore merge early and
leave more links to other LIDs. Traffic that also shares the next link is counted at half, since
contending with a flow twice is hardly worse than contending with it once.

Kernels that call each other must share this file, since Numba invalidates its cache per source file.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibweave.fabric.model import NONE
from ibweave.routing.model.destinations import LidDestinations, LinkLoad
from ibweave.routing.model.switch_graph import SwitchGraph
from ibweave.routing.model.turn_model import TurnModel
from ibweave.util.arrays import Bytes, Ints, Mask, Rows
from ibweave.util.jit import int64, kernel
from ibweave.wire.smp import NO_ROUTE

SHORTEST_PATH_HOP_COST = 1 << 50  # exceeds any load, so only shortest paths are selected
INFINITE_COST = 1 << 62
MAX_SIBLING_LIDS, SIBLING_WEIGHT = 7, 64  # how many lower LIDs of the same port a LID avoids, and their load factor

# Three rows: flat link indexes, remote switches and remote ports. Unsigned indexes are faster.
Candidates = NDArray[np.uint32]


class RoutingWorkspace(NamedTuple):
    """The inputs and outputs of the kernels, and their per-switch scratch arrays."""

    remote_switch: Ints
    remote_port: Ints
    link_cost: Ints
    component: Ints
    rank: Ints
    uplink: Ints
    load: Ints
    turn_load: Ints  # by [switch, out port, in port]: half the load that takes the turn. Empty if not counted
    sender_weight: Ints
    hop_cost: int
    turn_penalty: int  # the cost of a prohibited turn during rank optimization; 0 forbids such turns
    is_open: Mask  # still needs a route
    open_switches: Ints  # the indexes of the open switches
    settled: Ints  # the switches in the order in which they were routed
    cost: Ints
    tentative_cost: Ints  # the lowest cost so far of an open switch, minus any discount
    best_port: Ints
    heap: Ints
    heap_index: Ints
    flow: Ints
    queue: Ints


def create_workspace(
    graph: SwitchGraph, turn_model: TurnModel, link_load: LinkLoad, count_turns: bool = False
) -> RoutingWorkspace:
    switch_count, port_count = graph.remote_switch.shape
    turn_load = np.zeros((switch_count if count_turns else 0, port_count, port_count), np.int64)
    return RoutingWorkspace(
        graph.remote_switch, graph.remote_port, graph.link_cost, graph.component,
        turn_model.get_active_ranks(graph), turn_model.uplink,
        link_load.load, turn_load, link_load.traffic.sender_weight, link_load.hop_cost, 0,
        np.zeros(switch_count, np.bool_), *np.zeros((9, switch_count), np.int64),
    )  # fmt: skip


def route_lids(
    workspace: RoutingWorkspace, lfts: Rows, destinations: LidDestinations, weight: Ints, lids: Ints
) -> None:
    """Route `lids` in order, replacing their existing routes. `lids` should be grouped by destination switch."""
    candidates = np.empty((3, workspace.remote_switch.size), np.uint32)
    starts = np.empty(len(workspace.remote_switch) + 1, np.int64)
    _route_lids(workspace, lfts, destinations, weight, lids, candidates, starts)


def complete_routes(
    workspace: RoutingWorkspace, lfts: Rows, destinations: LidDestinations, weight: Ints, lids: Ints
) -> None:
    """Add the load of precomputed rows, and reroute entries that are missing or violate the turn model."""
    add_load(workspace, lfts, weight, lids)
    switches = np.flatnonzero(workspace.component != NONE)
    no_new_links = np.zeros((0, 2), np.int64)
    reroute_lids(workspace, workspace, lfts, lfts, destinations, weight, lids, switches, no_new_links, 0)


@kernel
def add_load(workspace: RoutingWorkspace, lfts: Rows, weight: Ints, lids: Ints) -> None:
    for lid in lids:
        _add_lid_load(workspace, lfts[lid], weight[lid])


@kernel
def _route_lids(
    workspace: RoutingWorkspace,
    lfts: Rows,
    destinations: LidDestinations,
    weight: Ints,
    lids: Ints,
    candidates: Candidates,
    starts: Ints,
) -> None:
    cached_dest_switch = NONE  # the switch that `candidates` leads to
    reached_count = 0
    for i, lid in enumerate(lids):
        row, dest_switch = lfts[lid], destinations.switch[lid]
        _add_lid_load(workspace, row, -weight[lid])
        _bias_link_load(workspace, lfts, destinations, weight, lid, int64(1))
        row[dest_switch] = destinations.port_number[lid]
        is_cached = dest_switch == cached_dest_switch
        if not (is_cached and _select_candidates(workspace, row, dest_switch, reached_count, candidates, starts)):
            open_count = _open_component(workspace, row, dest_switch)
            reached_count = _route_open_switches(workspace, row, row, dest_switch, open_count, int64(0))
            cached_dest_switch = NONE
            if (
                workspace.hop_cost == SHORTEST_PATH_HOP_COST
                and reached_count
                and i + 1 < len(lids)
                and destinations.switch[lids[i + 1]] == dest_switch
            ):
                _list_candidates(workspace, dest_switch, reached_count, candidates, starts)
                cached_dest_switch = dest_switch
        _bias_link_load(workspace, lfts, destinations, weight, lid, int64(-1))
        _add_lid_load(workspace, row, weight[lid])


@kernel
def _add_lid_load(workspace: RoutingWorkspace, row: Bytes, weight: int) -> None:
    """Add the load of one row. Flows that merge at a switch continue as one."""
    if weight == 0:
        return
    remote_switch = workspace.remote_switch
    remote_port = workspace.remote_port
    turn_load = workspace.turn_load
    flow = workspace.flow
    queue = workspace.queue
    load = workspace.load
    link_cost = workspace.link_cost
    head = 0
    queue_length = 0
    for switch, sender_weight in enumerate(workspace.sender_weight):
        flow[switch] = sender_weight * weight
        queue[queue_length] = switch
        queue_length += sender_weight != 0
    tail = queue_length
    for _ in range(len(row) ** 2):  # bounded, as an unrepaired row may have a forwarding loop
        if queue_length == 0:
            break
        switch = queue[head]
        head = head + 1 if head + 1 < len(queue) else 0
        queue_length -= 1
        flow_weight = flow[switch]
        flow[switch] = 0
        port_number = row[switch]
        if port_number >= remote_switch.shape[1] or remote_switch[switch, port_number] == NONE:
            continue
        neighbor = remote_switch[switch, port_number]
        load[switch, port_number] += flow_weight * link_cost[switch, port_number]
        if len(turn_load) and row[neighbor] < remote_switch.shape[1]:
            half_load = flow_weight * (link_cost[switch, port_number] // 2)
            turn_load[neighbor, row[neighbor], remote_port[switch, port_number]] += half_load
        if flow[neighbor] == 0:
            tail = tail if tail < len(queue) else 0
            queue[tail] = neighbor
            tail += 1
            queue_length += 1
        flow[neighbor] += flow_weight


@kernel
def _bias_link_load(
    workspace: RoutingWorkspace, lfts: Rows, destinations: LidDestinations, weight: Ints, lid: int, sign: int
) -> None:
    """Add (`sign` 1) or remove (-1) temporary load while `lid` is routed.

    It goes on the paths of the port's lower LIDs, and on the last hop, where a slow link costs most.
    """
    for sibling in range(lid - min(destinations.lid_offset[lid], MAX_SIBLING_LIDS), lid):
        _add_lid_load(workspace, lfts[sibling], sign * SIBLING_WEIGHT * weight[lid])
    dest_switch = destinations.switch[lid]
    total_weight = 0
    for switch in range(len(workspace.sender_weight)):
        total_weight += workspace.sender_weight[switch]
    for port_number, switch in enumerate(workspace.remote_switch[dest_switch]):
        if switch != NONE:
            remote_port = workspace.remote_port[dest_switch, port_number]
            workspace.load[switch, remote_port] += (
                sign * (total_weight * weight[lid] // 2) * workspace.link_cost[switch, remote_port]
            )


@kernel
def _list_candidates(
    workspace: RoutingWorkspace, dest_switch: int, reached_count: int, candidates: Candidates, starts: Ints
) -> None:
    """List each switch's links that lead one hop closer to `dest_switch`, for reuse by its other LIDs.

    Reads the costs that the last Dijkstra search left in `workspace`.
    """
    remote_switch = workspace.remote_switch
    cost = workspace.cost
    candidate_count = 0
    cost[dest_switch] = 0
    for i in range(reached_count):
        switch = workspace.settled[i]
        starts[i] = candidate_count
        for port_number in range(remote_switch.shape[1]):
            neighbor = remote_switch[switch, port_number]
            if neighbor != NONE and cost[neighbor] // SHORTEST_PATH_HOP_COST < cost[switch] // SHORTEST_PATH_HOP_COST:
                candidates[0, candidate_count] = switch * remote_switch.shape[1] + port_number
                candidates[1, candidate_count] = neighbor
                candidates[2, candidate_count] = workspace.remote_port[switch, port_number]
                candidate_count += 1
    starts[reached_count] = candidate_count


@kernel
def _select_candidates(
    workspace: RoutingWorkspace, row: Bytes, dest_switch: int, reached_count: int, candidates: Candidates, starts: Ints
) -> bool:
    """Fill `row` from `candidates`. Return False if the turn model leaves a switch with no candidate."""
    load = workspace.load.ravel()
    rank = workspace.rank.ravel()
    cost = workspace.cost
    next_rank = workspace.tentative_cost
    port_count = workspace.remote_switch.shape[1]
    links = candidates[0]
    remote_switches = candidates[1]
    in_ports = candidates[2]
    turn_load = workspace.turn_load.ravel()
    turn_offset = workspace.best_port
    cost[dest_switch] = 0
    next_rank[dest_switch] = INFINITE_COST
    turn_offset[dest_switch] = (dest_switch * port_count + row[dest_switch]) * port_count
    for i in range(reached_count):
        best_cost = INFINITE_COST
        best_link = NONE
        for candidate in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
            link, neighbor = links[candidate], remote_switches[candidate]
            total_cost = load[link] + cost[neighbor]
            if len(turn_load):
                total_cost -= turn_load[np.uint64(turn_offset[neighbor] + in_ports[candidate])]
            if total_cost < best_cost and rank[link] < next_rank[neighbor]:
                best_cost = total_cost
                best_link = link
        if best_link == NONE:
            return False
        switch = workspace.settled[i]
        row[switch] = best_link - switch * port_count
        cost[switch] = best_cost
        next_rank[switch] = rank[best_link]
        turn_offset[switch] = best_link * port_count
    return True


@kernel
def _open_component(workspace: RoutingWorkspace, row: Bytes, dest_switch: int) -> int:
    open_count = 0
    component = workspace.component
    is_open = workspace.is_open
    open_switches = workspace.open_switches
    for switch in range(len(row)):
        if switch != dest_switch and component[switch] == component[dest_switch]:
            is_open[switch] = True
            open_switches[open_count] = switch
            open_count += 1
    return open_count


@kernel
def _open_subtree(workspace: RoutingWorkspace, row: Bytes, root_switch: int, dest_switch: int, open_count: int) -> int:
    """Open `root_switch` and all switches routed through it. Return the new number of open switches."""
    if workspace.is_open[root_switch]:
        return open_count
    remote_switch = workspace.remote_switch
    remote_port = workspace.remote_port
    is_open = workspace.is_open
    open_switches = workspace.open_switches
    is_open[root_switch] = True
    open_switches[open_count] = root_switch
    head = open_count
    open_count += 1
    while head < open_count:
        switch = open_switches[head]
        head += 1
        for port_number, neighbor in enumerate(remote_switch[switch]):
            if (
                neighbor != NONE
                and neighbor != dest_switch
                and not is_open[neighbor]
                and row[neighbor] == remote_port[switch, port_number]
            ):
                is_open[neighbor] = True
                open_switches[open_count] = neighbor
                open_count += 1
    return open_count


@kernel
def _route_open_switches(
    workspace: RoutingWorkspace, row: Bytes, old_row: Bytes, dest_switch: int, open_count: int, discount: int
) -> int:
    """Route the open switches. Return their number, or 0 if any had to fall back to the spanning tree."""
    routed_count = open_count
    while _run_dijkstra(workspace, row, old_row, open_count, discount) < open_count:
        unrouted_count = 0
        for switch in workspace.open_switches[:open_count]:
            if workspace.is_open[switch] and workspace.component[switch] == workspace.component[dest_switch]:
                workspace.open_switches[unrouted_count] = switch
                unrouted_count += 1
            else:
                workspace.is_open[switch] = False
        if unrouted_count == 0:
            break
        routed_count = 0
        open_count = _route_along_tree(workspace, row, dest_switch, unrouted_count)
    return routed_count


@kernel
def _route_along_tree(workspace: RoutingWorkspace, row: Bytes, dest_switch: int, unrouted_count: int) -> int:
    """Route one unrouted switch along the spanning tree, and open the routes that now violate the turn model."""
    remote_switch = workspace.remote_switch
    remote_port = workspace.remote_port
    tree_port = workspace.best_port
    path = workspace.settled
    for switch in range(len(row)):
        tree_port[switch] = workspace.uplink[switch]
    switch = dest_switch
    while workspace.uplink[switch]:
        tree_port[remote_switch[switch, workspace.uplink[switch]]] = remote_port[switch, workspace.uplink[switch]]
        switch = remote_switch[switch, workspace.uplink[switch]]
    switch = workspace.open_switches[0]
    length = 0
    open_count = 0
    while switch != dest_switch:
        row[switch] = tree_port[switch]
        workspace.is_open[switch] = False
        path[length] = switch
        switch = remote_switch[switch, tree_port[switch]]
        length += 1
    for switch in workspace.open_switches[:unrouted_count]:
        if workspace.is_open[switch]:
            workspace.open_switches[open_count] = switch
            open_count += 1
    for switch in path[:length]:
        for port_number, neighbor in enumerate(remote_switch[switch]):
            is_upstream = neighbor != NONE and row[neighbor] == remote_port[switch, port_number]
            if is_upstream and workspace.rank[neighbor, row[neighbor]] >= workspace.rank[switch, row[switch]]:
                open_count = _open_subtree(workspace, row, neighbor, dest_switch, open_count)
    return open_count


@kernel
def _run_dijkstra(workspace: RoutingWorkspace, row: Bytes, old_row: Bytes, open_count: int, discount: int) -> int:
    """Route open switches, subtracting `discount` for keeping the port in `old_row`. Return how many were reached."""
    remote_switch = workspace.remote_switch
    remote_port = workspace.remote_port
    rank = workspace.rank
    load = workspace.load
    is_open = workspace.is_open
    cost = workspace.cost
    tentative_cost = workspace.tentative_cost
    best_port = workspace.best_port
    heap = workspace.heap
    heap_index = workspace.heap_index
    turn_load = workspace.turn_load
    turn_penalty = workspace.turn_penalty
    heap_size = 0
    reached_count = 0
    for switch in workspace.open_switches[:open_count]:
        row[switch] = NO_ROUTE
        tentative_cost[switch] = INFINITE_COST
        heap_index[switch] = NONE
    for switch in workspace.open_switches[:open_count]:
        for port_number in range(remote_switch.shape[1]):
            neighbor = remote_switch[switch, port_number]
            if (
                neighbor != NONE
                and row[neighbor] != NO_ROUTE
                and rank[switch, port_number] < rank[neighbor, row[neighbor]]
            ):
                total_cost = _compute_path_cost(remote_switch, load, workspace.hop_cost, row, switch, port_number)
                discounted_cost = total_cost - (discount if old_row[switch] == port_number else 0)
                if discounted_cost < tentative_cost[switch]:
                    tentative_cost[switch] = discounted_cost
                    cost[switch] = total_cost
                    best_port[switch] = port_number
                    heap_size = _heap_push(heap, heap_index, tentative_cost, heap_size, switch)
    while heap_size:
        switch = _heap_pop(heap, heap_index, tentative_cost, heap_size)
        heap_size -= 1
        row[switch] = best_port[switch]
        is_open[switch] = False
        workspace.settled[reached_count] = switch
        reached_count += 1
        next_rank = rank[switch, best_port[switch]]
        base_cost = cost[switch] + workspace.hop_cost
        for port_number in range(remote_switch.shape[1]):
            neighbor, neighbor_port = remote_switch[switch, port_number], remote_port[switch, port_number]
            if neighbor != NONE and is_open[neighbor]:
                total_cost = base_cost + load[neighbor, neighbor_port]
                if len(turn_load):
                    total_cost -= turn_load[switch, best_port[switch], port_number]
                is_allowed = rank[neighbor, neighbor_port] < next_rank
                total_cost += 0 if is_allowed else turn_penalty
                discounted_cost = total_cost - (discount if old_row[neighbor] == neighbor_port else 0)
                if discounted_cost < tentative_cost[neighbor] and (turn_penalty or is_allowed):
                    tentative_cost[neighbor] = discounted_cost
                    cost[neighbor] = total_cost
                    best_port[neighbor] = neighbor_port
                    heap_size = _heap_push(heap, heap_index, tentative_cost, heap_size, neighbor)
    return reached_count


@kernel
def _compute_path_cost(
    remote_switch: Ints, load: Ints, hop_cost: int, row: Bytes, switch: int, port_number: int
) -> int:
    """Return the cost of leaving `switch` by `port_number` and then following `row`."""
    total_cost = 0
    while remote_switch[switch, port_number] != NONE:
        total_cost += hop_cost + load[switch, port_number]
        switch = remote_switch[switch, port_number]
        port_number = row[switch]
    return total_cost


@kernel
def _heap_push(heap: Ints, heap_index: Ints, key: Ints, size: int, item: int) -> int:
    """Insert `item` into a binary min-heap, or sift it up after its key decreased. Return the heap size."""
    index = heap_index[item]
    if index == NONE:
        index = size
        size += 1
    while index and key[heap[(index - 1) >> 1]] > key[item]:
        heap[index] = heap[(index - 1) >> 1]
        heap_index[heap[index]] = index
        index = (index - 1) >> 1
    heap[index] = item
    heap_index[item] = index
    return size


@kernel
def _heap_pop(heap: Ints, heap_index: Ints, key: Ints, size: int) -> int:
    root: int = heap[0]
    last_item = heap[size - 1]
    index = 0
    child = 1
    while child < size - 1:
        child += key[heap[child + 1]] < key[heap[child]]
        if key[heap[child]] >= key[last_item]:
            break
        heap[index] = heap[child]
        heap_index[heap[index]] = index
        index = child
        child = 2 * child + 1
    heap[index] = last_item
    heap_index[last_item] = index
    return root


@kernel
def reroute_lids(
    workspace: RoutingWorkspace, old_workspace: RoutingWorkspace, lfts: Rows, old_lfts: Rows,
    destinations: LidDestinations, weight: Ints, lids: Ints, affected_switches: Ints, new_links: Ints, min_gain: int,
) -> None:  # fmt: skip
    """Reroute broken entries at `affected_switches`, then move routes to `new_links` where that saves `min_gain`.

    `old_lfts` are the LFTs whose load was counted in `old_workspace`.
    """
    remote_switch, rank, component = workspace.remote_switch, workspace.rank, workspace.component
    for lid in lids:
        row = lfts[lid]
        dest_switch = destinations.switch[lid]
        open_count = int64(0)
        has_moved = row[dest_switch] != destinations.port_number[lid]
        for switch in affected_switches:
            port_number = row[switch]
            if switch == dest_switch or (port_number == NO_ROUTE and component[switch] != component[dest_switch]):
                continue
            if (
                port_number < remote_switch.shape[1]
                and remote_switch[switch, port_number] != NONE
                and component[switch] == component[dest_switch]
            ):
                neighbor = remote_switch[switch, port_number]
                next_port = row[neighbor]
                if (
                    next_port >= remote_switch.shape[1]
                    or neighbor == dest_switch
                    or rank[switch, port_number] < rank[neighbor, next_port]
                ):
                    continue
            open_count = _open_subtree(workspace, row, switch, dest_switch, open_count)
        if open_count == 0 and len(new_links) == 0 and not has_moved:
            continue
        _add_lid_load(old_workspace, old_lfts[lid], -weight[lid])
        row[dest_switch] = destinations.port_number[lid]
        _bias_link_load(workspace, lfts, destinations, weight, lid, int64(1))
        _route_open_switches(workspace, row, old_lfts[lid], dest_switch, open_count, workspace.hop_cost // 2)
        improvable_count = _open_improvable_switches(workspace, row, dest_switch, new_links, min_gain, weight[lid])
        _route_open_switches(workspace, row, old_lfts[lid], dest_switch, improvable_count, min_gain)
        _bias_link_load(workspace, lfts, destinations, weight, lid, int64(-1))
        _add_lid_load(workspace, row, weight[lid])
        if open_count > 1 and weight[lid] and len(new_links) == 0:
            _spread_rerouted_flows(workspace, row, old_lfts[lid], dest_switch, weight[lid])


@kernel
def _spread_rerouted_flows(
    workspace: RoutingWorkspace, row: Bytes, old_row: Bytes, dest_switch: int, weight: int
) -> None:
    """Distribute rerouted flows over the alternative paths. On a single path they would double its load."""
    remote_switch, rank, load = workspace.remote_switch, workspace.rank, workspace.load
    for switch in range(len(row)):
        if row[switch] == old_row[switch] or row[switch] == NO_ROUTE or switch == dest_switch:
            continue
        flow_weight = 0  # of all traffic through this switch
        max_in_rank = -INFINITE_COST  # of the links by which that traffic arrives
        subtree_size = _open_subtree(workspace, row, switch, dest_switch, int64(0))
        for upstream in workspace.open_switches[:subtree_size]:
            workspace.is_open[upstream] = False
            flow_weight += workspace.sender_weight[upstream] * weight
            if upstream != switch:
                max_in_rank = max(max_in_rank, rank[upstream, row[upstream]])
        _add_path_load(remote_switch, load, workspace.link_cost, row, switch, -flow_weight)
        best_cost = INFINITE_COST
        best_port = int64(row[switch])
        for port_number, neighbor in enumerate(remote_switch[switch]):
            if (
                flow_weight
                and neighbor != NONE
                and max_in_rank < rank[switch, port_number] < rank[neighbor, row[neighbor]]
            ):
                total_cost = _compute_path_cost(remote_switch, load, workspace.hop_cost, row, switch, port_number)
                if total_cost < best_cost:
                    best_cost = total_cost
                    best_port = port_number
        row[switch] = best_port
        _add_path_load(remote_switch, load, workspace.link_cost, row, switch, flow_weight)


@kernel
def _add_path_load(remote_switch: Ints, load: Ints, link_cost: Ints, row: Bytes, switch: int, flow_weight: int) -> None:
    while remote_switch[switch, row[switch]] != NONE:
        load[switch, row[switch]] += flow_weight * link_cost[switch, row[switch]]
        switch = remote_switch[switch, row[switch]]


@kernel
def _open_improvable_switches(
    workspace: RoutingWorkspace, row: Bytes, dest_switch: int, new_links: Ints, min_gain: int, weight: int
) -> int:
    """Open the switches whose cost one of `new_links` reduces; all switches if it shortens a path."""
    remote_switch = workspace.remote_switch
    load = workspace.load
    open_count = int64(0)
    for i in range(len(new_links) if weight else 0):
        switch, port_number = new_links[i, 0], new_links[i, 1]
        neighbor = remote_switch[switch, port_number]
        if switch == dest_switch or workspace.component[switch] != workspace.component[dest_switch]:
            continue
        if workspace.rank[switch, port_number] < workspace.rank[neighbor, row[neighbor]]:
            gain = _compute_path_cost(remote_switch, load, workspace.hop_cost, row, switch, int64(row[switch]))
            gain -= _compute_path_cost(remote_switch, load, workspace.hop_cost, row, switch, port_number)
            if gain > workspace.hop_cost // 2:
                return _open_component(workspace, row, dest_switch)
            if gain > min_gain or row[switch] == port_number:
                open_count = _open_subtree(workspace, row, switch, dest_switch, open_count)
    return open_count
