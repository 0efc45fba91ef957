"""updn, dnup and ftree: up*/down* routing. The engines differ only in the order of the switches."""

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.routing.deadlock.switch_order import (
    build_updown_model,
    compute_connected_order,
    compute_initial_order,
    compute_layered_order,
    invert_permutation,
)
from ibweave.routing.engines.auto import compute_balanced_lfts
from ibweave.routing.engines.dmodk import route_dmodk
from ibweave.routing.load_balancing import SHORTEST_PATH_HOP_COST
from ibweave.routing.model.destinations import LidDestinations, TrafficModel
from ibweave.routing.model.request import RoutingRequest
from ibweave.routing.model.result import RoutingError, RoutingResult, create_empty_lfts
from ibweave.routing.model.switch_graph import SwitchGraph
from ibweave.util.arrays import Ints, Mask, Rows
from ibweave.wire.smp import NO_ROUTE

_NOT_A_TREE = "not a fat tree: switches with CAs are linked to each other"


def route_from_roots(request: RoutingRequest, name: str) -> RoutingResult:
    traffic = request.estimate_traffic()
    if request.config.routing.roots:
        return route_in_order(request, name, traffic, _order_from_roots(request, traffic))
    if not traffic.is_layered:
        raise RoutingError(f"{_NOT_A_TREE}. List the root switches in root_guid_file")
    return route_in_order(request, name, traffic, _order_from_leaves(request, traffic))


def route_from_leaves(request: RoutingRequest, name: str) -> RoutingResult:
    traffic = request.estimate_traffic()
    if not traffic.is_layered:
        raise RoutingError(_NOT_A_TREE)
    return route_in_order(request, name, traffic, _order_from_leaves(request, traffic))


def route_fat_tree(request: RoutingRequest, name: str) -> RoutingResult:
    """Route a complete fat tree by D-mod-K, and a degraded or irregular one by load balancing."""
    traffic = request.estimate_traffic()
    if not traffic.is_layered:
        raise RoutingError(_NOT_A_TREE)
    position = (
        _order_from_roots(request, traffic) if request.config.routing.roots else _order_from_leaves(request, traffic)
    )
    return route_in_order(request, name, traffic, position, use_dmodk=True)


def route_in_default_order(request: RoutingRequest, name: str) -> RoutingResult:
    """Route in the switch order that `auto` uses, which exists for any fabric."""
    traffic = request.estimate_traffic()
    return route_in_order(
        request, name, traffic, compute_initial_order(request.graph, traffic), use_dmodk=traffic.is_layered
    )


def route_in_order(
    request: RoutingRequest, name: str, traffic: TrafficModel, position: Ints, use_dmodk: bool = False
) -> RoutingResult:
    graph = request.graph
    destinations = request.destinations
    turn_model = build_updown_model(request.graph, position)
    lids = request.sort_lids(traffic, position)
    lfts = create_empty_lfts(*request.lft_shape)
    if use_dmodk and traffic.is_leaf.any():
        dmodk_lids = route_dmodk(graph, destinations, traffic, lfts)
        lids = np.append(dmodk_lids, lids[~np.isin(lids, dmodk_lids)])
    if request.current_lfts is not None:
        lfts = _merge_current_rows(request.destinations, request.current_lfts, lfts)
    unrouted = lids[lfts[lids, destinations.switch[lids]] == NO_ROUTE]
    lfts, link_load = compute_balanced_lfts(
        graph, turn_model, destinations, traffic, unrouted, SHORTEST_PATH_HOP_COST, lfts
    )
    return request.build_result(name, lfts, lids, turn_model=turn_model, link_load=link_load)


def _merge_current_rows(destinations: LidDestinations, current_lfts: Rows, computed: Rows) -> Rows:
    """Copy into `computed` the rows of `current_lfts` that deliver their LID, unless D-mod-K has filled them."""
    lids = np.flatnonzero(destinations.switch != NONE)
    egress_entries = lids, destinations.switch[lids]
    kept_lids = lids[
        (current_lfts[egress_entries] == destinations.port_number[lids]) & (computed[egress_entries] == NO_ROUTE)
    ]
    computed[kept_lids] = current_lfts[kept_lids]
    return computed


def _order_from_leaves(request: RoutingRequest, traffic: TrafficModel) -> Ints:
    if not request.config.routing.ids:
        return compute_layered_order(request.graph, traffic.is_leaf)
    return _order_by_depth(request, traffic, -request.graph.compute_distances(np.flatnonzero(traffic.is_leaf)))


def _order_from_roots(request: RoutingRequest, traffic: TrafficModel) -> Ints:
    switches = request.index_switches_by_guid()
    roots = [switches[guid] for guid in request.config.routing.roots if guid in switches]
    if not roots:
        raise RoutingError("no GUID in root_guid_file matches a node or port")
    return _order_by_depth(request, traffic, request.graph.compute_distances(np.array(roots)))


def _order_by_depth(request: RoutingRequest, traffic: TrafficModel, depth: Ints) -> Ints:
    """Order the switches by `depth`, then by their id in ids_guid_file, then by GUID.

    Several roots could not reach each other by up*/down* routes. The leaf with the most ancestors is
    therefore ordered above them, with its paths to them reversed. A tree loses no shortest path.
    """
    graph = request.graph
    ids = request.config.routing.ids
    switch_ids = np.array([ids.get(guid, guid) for guid in graph.guid.tolist()], np.uint64)
    position = invert_permutation(np.lexsort((switch_ids, depth)))
    upward = graph._replace(
        remote_switch=np.where(position[graph.remote_switch] < position[:, None], graph.remote_switch, NONE)
    )
    if not graph.has_one_root_per_component(upward.is_linked.sum(axis=1) == 0):
        ancestors = _find_largest_ancestor_set(upward, traffic.is_leaf, position)
        position = np.where(ancestors, -position - 1, position)
    return compute_connected_order(graph, position, np.lexsort((position, graph.component == NONE)))


def _find_largest_ancestor_set(upward: SwitchGraph, is_leaf: Mask, position: Ints) -> Mask:
    """Return a mask of the leaf with the most ancestors, and those ancestors."""
    starts = np.flatnonzero(is_leaf if is_leaf.any() else upward.component != NONE)
    ancestor_sets = (upward.compute_distances(starts[[i]]) != NONE for i in np.argsort(position[starts]))
    largest: Mask = max(ancestor_sets, key=np.count_nonzero)
    return largest
