"""dfsssp, lash and nue: shortest paths, made deadlock-free by distributing them over VLs.

A *layer* is an acyclic set of turns with its own VL and SL. Each pair of switches is assigned to the
first layer that can accept all turns of its paths, in both directions. A layer keeps its links in
topological order, so most turns are accepted by one comparison, and the rest by a search of the links
that lie between the turn's two links in that order.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.routing.deadlock.switch_order import (
    build_updown_model,
    compute_connected_order,
    compute_initial_order,
    invert_permutation,
)
from ibweave.routing.engines.minhop import (
    create_shortest_path_ranker,
    fit_turn_model,
    get_retained_dest_switches,
    has_shortest_paths,
    route_with_ranker,
)
from ibweave.routing.engines.updn import route_in_default_order
from ibweave.routing.model.request import RoutingRequest
from ibweave.routing.model.result import RoutingError, RoutingResult
from ibweave.routing.model.saved_layers import NO_LAYER
from ibweave.routing.model.switch_graph import SwitchGraph, pad_to_shape
from ibweave.routing.model.turn_model import TurnModel
from ibweave.routing.model.vl_assignment import END_PORT_CLASS, VlAssignment
from ibweave.util.arrays import Bytes, Ints, Mask, Rows
from ibweave.util.formatting import format_count
from ibweave.util.jit import kernel
from ibweave.wire.smp import NO_ROUTE, SL_COUNT

TURN_UNUSED, TURN_USED, TURN_PROHIBITED = range(3)
MAX_STRETCH = 1.02  # single-VL paths with at most this mean stretch do not justify more VLs


class Layer(NamedTuple):
    """Links are flat indexes."""

    turns: Rows  # by [link, output port at its remote switch]
    order: Ints  # the links in topological order
    link_index: Ints  # by link: its index in `order`
    visited: Mask
    queue: Ints
    new_turns: Ints  # the flat indexes of the turns that the current pair adds


class Paths(NamedTuple):
    lfts: Rows
    lids: Ints  # grouped by destination switch
    starts: Ints  # by switch: its first index in `lids`


def route_in_layers(request: RoutingRequest, name: str, max_layers: int = SL_COUNT) -> RoutingResult:
    vl_count, limit_reason = request.get_vl_limit()
    first_vl = request.config.options.lash_start_vl if name == "lash" else 0
    if first_vl >= vl_count:
        raise RoutingError(f"lash_start_vl is {first_vl}, which needs {first_vl + 1} VLs, but {limit_reason}")
    layer_limit = min(vl_count - first_vl, max_layers)
    is_repair = request.current_lfts is not None and bool(request.previous or request.saved_layers)
    allow_single_vl = first_vl == 0 and not is_repair  # a repair keeps its SLs
    if allow_single_vl and (traffic := request.estimate_traffic()).is_layered:
        # On a tree, more VLs would shorten little but the routes of switches and of the few CAs on spines.
        updown_routes = route_in_default_order(request, name)
        if has_shortest_paths(updown_routes, traffic.is_leaf, MAX_STRETCH):
            return updown_routes
    for routes in _generate_candidates(request, name):
        if allow_single_vl:
            with suppress(RoutingError):
                return fit_turn_model(request, routes)
        if layered_routes := _assign_vls(request, routes, first_vl, layer_limit):
            return layered_routes
    raise RoutingError(
        f"shortest paths need more than {format_count(first_vl + layer_limit, 'VL')}, but {limit_reason}"
    )


def route_nue(request: RoutingRequest, name: str) -> RoutingResult:
    """Use shortest paths if there are enough VLs, and otherwise longer paths on one VL. This never fails."""
    if (max_layers := request.config.options.nue_max_num_vls or SL_COUNT) > 1:
        with suppress(RoutingError):
            return route_in_layers(request, name, max_layers)
    return route_in_default_order(request, name)


def _generate_candidates(request: RoutingRequest, name: str) -> Iterator[RoutingResult]:
    """Yield shortest-path routes, from the best balanced to those with the fewest distinct turns."""
    rank_links = create_shortest_path_ranker(request)
    if request.current_lfts is not None or not request.estimate_traffic().is_layered:
        yield route_with_ranker(request, name, rank_links)
    if request.current_lfts is None:
        # Starting from the up*/down* routes, only their non-minimal paths change.
        updown_lfts = route_in_default_order(request, name).lfts
        yield route_with_ranker(request._replace(current_lfts=updown_lfts), name, rank_links)
        yield route_with_ranker(request, name, create_shortest_path_ranker(request, by_dimension=True), max_passes=1)


def _assign_vls(
    request: RoutingRequest, routes: RoutingResult, first_vl: int, layer_limit: int
) -> RoutingResult | None:
    graph = request.graph
    previous = request.previous
    dest_switches = get_retained_dest_switches(request)
    vl_assignment = (
        previous.vl_assignment if previous and previous.multicast_tree and previous.engine == routes.engine else None
    )
    unchanged = previous and not request.has_changed_links() and np.array_equal(routes.lfts, previous.lfts)
    if previous and vl_assignment and unchanged and np.array_equal(dest_switches, vl_assignment.dest_switches):
        sl2vl_tables = vl_assignment.build_sl2vl_tables(request.fabric, graph)
        return replace(
            routes,
            vl_assignment=vl_assignment,
            multicast_tree=previous.multicast_tree,
            vl_count=previous.vl_count,
            sl_to_vl=sl2vl_tables,
        )

    tree = _build_multicast_tree(request)
    sl = _assign_layers(
        request, tree, _index_paths(routes.lfts, dest_switches), layer_limit, previous if vl_assignment else None
    )
    if sl is None:
        return None
    layer_count = int(sl.max(initial=0)) + 1
    vl = np.zeros((2, 2, SL_COUNT), np.uint8)  # a CA link is never part of a loop, and needs only VL 0
    all_sls = np.arange(SL_COUNT)
    vl[:, END_PORT_CLASS + 1] = first_vl + np.where(all_sls < layer_limit, all_sls, 0)
    vl_assignment = VlAssignment(sl, graph.is_linked.astype(np.int64), vl, dest_switches)
    return replace(
        routes,
        vl_assignment=vl_assignment,
        multicast_tree=tree,
        vl_count=first_vl + layer_count,
        sl_to_vl=vl_assignment.build_sl2vl_tables(request.fabric, graph),
    )


def _build_multicast_tree(request: RoutingRequest) -> TurnModel:
    """Return the multicast tree, preserving the previous one where possible, since layer 0 contains its turns."""
    graph = request.graph
    previous = request.previous and request.previous.multicast_tree
    if saved := request.saved_layers:
        uplink = np.where(saved.uplink < graph.remote_switch.shape[1], saved.uplink, 0)
        previous = TurnModel(np.zeros_like(graph.remote_switch), uplink, saved.position)
    if previous and previous.position is not None and previous.rank.shape == graph.remote_switch.shape:
        return build_updown_model(
            graph, compute_connected_order(graph, previous.position, np.argsort(previous.position)), previous
        )
    return build_updown_model(graph, compute_initial_order(graph, request.estimate_traffic()))


def _assign_layers(
    request: RoutingRequest, tree: TurnModel, paths: Paths, layer_limit: int, previous: RoutingResult | None
) -> Rows | None:
    """Return each switch pair's layer, or None if `layer_limit` is too low. Pairs keep their layer where possible."""
    graph = request.graph
    pairs = _list_switch_pairs(graph)
    sl = np.zeros((len(graph.remote_switch),) * 2, np.uint8)
    layers = [_create_layer(graph, tree, 0)]
    pair_layer = np.full(len(pairs), NO_LAYER, np.uint8)

    def add_to_layer(index: int, source_paths: Paths, selected: Mask) -> Ints:
        while len(layers) <= index:
            layers.append(_create_layer(graph, tree, len(layers)))
        accepted = np.zeros(int(selected.sum()), np.bool_)
        _add_pairs(graph.remote_switch, layers[index], source_paths, pairs[selected], accepted)
        return np.flatnonzero(selected)[accepted]

    if old_assignment := _get_old_assignment(request, previous):
        old_sl, old_lfts, old_dest_switches = old_assignment
        old_layer = pad_to_shape(old_sl, sl.shape, NO_LAYER)[pairs[:, 0], pairs[:, 1]]
        old_paths = _index_paths(pad_to_shape(old_lfts, paths.lfts.shape, NO_ROUTE), old_dest_switches)
        for index in range(min(layer_limit, int(old_sl[old_sl != NO_LAYER].max(initial=0)) + 1)):
            # Old paths first, so that changed paths cannot displace unchanged ones.
            add_to_layer(index, old_paths, old_layer == index)
            pair_layer[add_to_layer(index, paths, old_layer == index)] = index
    for index in range(layer_limit):
        if (pair_layer == NO_LAYER).any():
            pair_layer[add_to_layer(index, paths, pair_layer == NO_LAYER)] = index
    sl[pairs[:, 0], pairs[:, 1]] = sl[pairs[:, 1], pairs[:, 0]] = pair_layer
    return None if (pair_layer == NO_LAYER).any() else sl


def _get_old_assignment(request: RoutingRequest, previous: RoutingResult | None) -> tuple[Rows, Rows, Ints] | None:
    """Return the SLs in use, the LFTs that they were assigned for, and each LID's destination switch."""
    if previous and previous.vl_assignment:
        return previous.vl_assignment.sl, previous.lfts, previous.vl_assignment.dest_switches
    if request.saved_layers and request.current_lfts is not None:
        return request.saved_layers.sl, request.current_lfts, request.destinations.switch
    return None


def _list_switch_pairs(graph: SwitchGraph) -> Ints:
    """Return connected pairs by increasing distance, which packs best, and then by GUID, so that all SMs agree."""
    switches = np.argsort(graph.guid)
    switches = switches[graph.component[switches] != NONE]
    pairs = switches[np.column_stack(np.triu_indices(len(switches), 1))]
    distance = np.array(
        [graph.compute_distances(source) for source in np.arange(len(graph.remote_switch))[:, None]], np.int16
    )
    pair_distance = distance[pairs[:, 0], pairs[:, 1]]
    ordered: Ints = pairs[pair_distance != NONE][np.argsort(pair_distance[pair_distance != NONE], kind="stable")]
    return ordered


def _index_paths(lfts: Rows, dest_switches: Ints) -> Paths:
    lids = np.argsort(dest_switches, kind="stable")
    return Paths(lfts, lids, np.searchsorted(dest_switches[lids], np.arange(lfts.shape[1] + 1)))


def _create_layer(graph: SwitchGraph, tree: TurnModel, index: int) -> Layer:
    """Return an empty layer. Layer 0 starts with the multicast turns, and with its links in up*/down* order."""
    link_count = graph.remote_switch.size
    port_count = graph.remote_switch.shape[1]
    turns = np.zeros((link_count, port_count), np.uint8)
    if index == 0:
        tree_turns = graph.get_reverse_values(tree.get_tree_turns(graph)).reshape(link_count, port_count)
        turns[tree_turns & graph.is_linked.reshape(-1, 1)] = TURN_USED
    order = np.lexsort(((tree.rank if index == 0 else -tree.rank).ravel(), ~graph.is_linked.ravel()))
    scratch = np.zeros(link_count, np.bool_), np.empty(link_count, np.int64), np.empty(turns.size, np.int64)
    return Layer(turns, order, invert_permutation(order), *scratch)


@kernel
def _add_pairs(remote_switch: Ints, layer: Layer, paths: Paths, pairs: Ints, accepted: Mask) -> None:
    """Add each pair whose turns all fit into `layer`. A read-only pass rejects most others without a search."""
    turns = layer.turns.ravel()
    for i in range(len(pairs)):
        turn_count = _list_new_turns(remote_switch, turns, paths, pairs[i], layer.new_turns)
        added_count = 0
        while added_count < turn_count and _add_turn(remote_switch, layer, layer.new_turns[added_count]):
            added_count += 1
        accepted[i] = added_count == turn_count
        if added_count < turn_count:
            for turn in layer.new_turns[:added_count]:
                turns[turn] = TURN_UNUSED
            turns[layer.new_turns[added_count]] = TURN_PROHIBITED


@kernel
def _list_new_turns(remote_switch: Ints, turns: Bytes, paths: Paths, pair: Ints, new_turns: Ints) -> int:
    """List the turns of `pair` that the layer lacks. Return their number, or NONE if one is known not to fit."""
    port_count = remote_switch.shape[1]
    turn_count = 0
    for side in range(2):
        source, dest_switch = pair[side], pair[1 - side]
        for lid in paths.lids[paths.starts[dest_switch] : paths.starts[dest_switch + 1]]:
            row = paths.lfts[lid]
            switch = source
            link = NONE
            for _ in range(len(remote_switch)):
                port_number = row[switch]
                if (
                    port_number >= port_count
                    or remote_switch[switch, port_number] == NONE
                    or turn_count == len(new_turns)
                ):
                    break
                if link != NONE and turns[link * port_count + port_number] != TURN_USED:
                    if turns[link * port_count + port_number] == TURN_PROHIBITED:
                        return NONE
                    new_turns[turn_count] = link * port_count + port_number
                    turn_count += 1
                link = switch * port_count + port_number
                switch = remote_switch[switch, port_number]
    return turn_count if turn_count < len(new_turns) else NONE


@kernel
def _add_turn(remote_switch: Ints, layer: Layer, turn: int) -> bool:
    """Add `turn` unless it closes a cycle, and return whether it was added.

    If it points backward in `layer.order`, the links reachable from it move to just after its source link.
    """
    turns = layer.turns
    order = layer.order
    link_index = layer.link_index
    visited = layer.visited
    queue = layer.queue
    port_count = remote_switch.shape[1]
    remote_switches = remote_switch.ravel()
    from_link = turn // port_count
    to_link = remote_switches[from_link] * port_count + turn % port_count
    low, high = link_index[to_link], link_index[from_link]
    if low < high:
        queue[0] = to_link
        visited[to_link] = True
        head = 0
        tail = 1
        while head < tail and not visited[from_link]:
            link = queue[head]
            head += 1
            for port_number in range(port_count):
                next_link = remote_switches[link] * port_count + port_number
                if turns[link, port_number] == TURN_USED and not visited[next_link] and link_index[next_link] <= high:
                    queue[tail] = next_link
                    visited[next_link] = True
                    tail += 1
        if visited[from_link]:
            for link in queue[:tail]:
                visited[link] = False
            return False
        moved_count = 0
        for index in range(low, high + 1):
            link = order[index]
            if visited[link]:
                queue[moved_count] = link
                visited[link] = False
                moved_count += 1
            else:
                order[index - moved_count] = link
                link_index[link] = index - moved_count
        for i in range(moved_count):
            order[high - moved_count + 1 + i] = queue[i]
            link_index[queue[i]] = high - moved_count + 1 + i
    turns[from_link, turn % port_count] = TURN_USED
    return True
