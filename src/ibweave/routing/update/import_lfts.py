"""Imports LFTs written by another SM: infers a turn model that they satisfy, and fills in missing entries."""

import heapq
from collections.abc import Iterable

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.routing.deadlock.link_ranking import decode_tree
from ibweave.routing.deadlock.switch_order import (
    build_updown_model,
    compute_connected_order,
    compute_initial_order,
    find_spanning_tree,
    invert_permutation,
)
from ibweave.routing.deadlock.verify import compute_link_ranks, verify_lfts
from ibweave.routing.load_balancing import SHORTEST_PATH_HOP_COST, complete_routes, create_workspace
from ibweave.routing.model.destinations import LidDestinations, LinkLoad, estimate_traffic, sort_lids
from ibweave.routing.model.result import RoutingResult
from ibweave.routing.model.switch_graph import SwitchGraph, pad_to_shape
from ibweave.routing.model.turn_model import TurnModel
from ibweave.routing.model.verification import Turns
from ibweave.routing.update.incremental import clear_unsafe_stale_entries
from ibweave.util.arrays import Ints, Rows
from ibweave.wire.smp import NO_ROUTE

MAX_CANDIDATE_TREES = 8


def import_lfts(
    fabric: Fabric, graph: SwitchGraph, destinations: LidDestinations, current_lfts: Rows, engine: str
) -> RoutingResult | None:
    """Return unverified routes that keep the valid entries of `current_lfts`, or None if those cannot be used."""
    old_lfts = pad_to_shape(
        np.ascontiguousarray(current_lfts), (len(destinations.switch), len(graph.remote_switch)), NO_ROUTE
    )
    verification = verify_lfts(graph, destinations, old_lfts)
    if len(verification.credit_loop) or not _delivers_most_lids(graph, destinations, old_lfts):
        return None
    traffic = estimate_traffic(fabric, graph, destinations)
    preferred_order = compute_initial_order(graph, traffic)
    trees = (
        decode_tree(graph, destinations, old_lfts),
        *_extract_route_trees(graph, old_lfts, destinations.get_ca_lids()),
    )
    turn_model = infer_turn_model(graph, verification.turns, preferred_order, trees)
    if turn_model is None:
        return None

    link_load = LinkLoad(
        np.zeros_like(graph.remote_switch), traffic, SHORTEST_PATH_HOP_COST, len(destinations.get_ca_lids())
    )
    workspace = create_workspace(graph, turn_model, link_load)
    lfts = old_lfts.copy()
    lids = sort_lids(destinations, traffic, preferred_order)
    switches = np.flatnonzero(graph.component != NONE)
    complete_routes(workspace, lfts, destinations, traffic.weight, lids)
    clear_unsafe_stale_entries(
        workspace, lfts, np.flatnonzero(destinations.switch == NONE), switches, graph.is_excluded
    )
    ca_lids = lids[(traffic.weight[lids] > 0) & (destinations.lid_offset[lids] == 0)]
    routed_lids = np.flatnonzero(lfts.min(axis=1, initial=NO_ROUTE) != NO_ROUTE)
    top_lid = max(destinations.top_lid, int(routed_lids.max(initial=0)))
    return RoutingResult(
        lfts, top_lid, engine, graph, destinations, turn_model, link_load, host_order=destinations.end_port[ca_lids]
    )


def infer_turn_model(
    graph: SwitchGraph, turns: Turns, preferred_order: Ints, trees: Iterable[Ints] = ()
) -> TurnModel | None:
    """Return a model that allows the acyclic `turns`, or None if no multicast tree is compatible with them.

    `preferred_order` breaks ties between switches, and `trees` are candidate uplink arrays.
    """
    turns = turns * (graph.is_linked[:, :, None] & graph.is_linked[:, None, :])
    position = _infer_switch_order(graph, turns, preferred_order)
    if position is not None:
        return build_updown_model(graph, compute_connected_order(graph, position, np.argsort(position)))
    for uplink in [*trees, build_updown_model(graph, preferred_order).uplink]:
        turn_model = TurnModel(np.zeros_like(graph.remote_switch), uplink, None)
        rank = compute_link_ranks(graph, turns | turn_model.get_tree_turns(graph))
        if graph.has_one_root_per_component(uplink == 0) and (rank != NONE)[graph.is_linked].all():
            return turn_model._replace(rank=rank)
    rank = compute_link_ranks(graph, turns)
    tree_uplink = find_spanning_tree(graph, rank, np.zeros(rank.shape, np.bool_))
    return None if tree_uplink is None else TurnModel(rank, tree_uplink, None)


def _extract_route_trees(graph: SwitchGraph, lfts: Rows, lids: Ints) -> list[Ints]:
    """Return candidate trees: the routes to one LID span the switches, with turns allowed in at least one direction."""
    rows = lfts[lids[:: len(lids) // MAX_CANDIDATE_TREES + 1]].astype(np.int64)
    rows[rows >= graph.remote_switch.shape[1]] = 0
    return list(rows * graph.is_linked[np.arange(len(graph.remote_switch)), rows])


def _delivers_most_lids(graph: SwitchGraph, destinations: LidDestinations, lfts: Rows) -> bool:
    """Return whether `lfts` deliver over half of the assigned LIDs. Otherwise they are not worth importing."""
    lids = np.flatnonzero(destinations.switch != NONE)
    return bool((lfts[lids, destinations.switch[lids]] == destinations.port_number[lids]).sum() * 2 > len(lids))


def _infer_switch_order(graph: SwitchGraph, turns: Turns, preferred_order: Ints) -> Ints | None:
    """Build the order from the bottom: a switch can be last if no route transits it between two remaining switches."""
    remaining = graph.is_linked
    order = []
    has_transit_turn = turns.max(axis=(1, 2)) > 0
    ready = [(-int(preferred_order[switch]), switch) for switch in np.flatnonzero(~has_transit_turn).tolist()]
    heapq.heapify(ready)
    while ready:
        _, switch = heapq.heappop(ready)
        order.append(switch)
        neighbors = graph.remote_switch[switch, remaining[switch]]
        remaining[neighbors, graph.remote_port[switch, remaining[switch]]] = False
        neighbors = np.unique(neighbors[has_transit_turn[neighbors]])
        has_transit_turn[neighbors] = (
            turns[neighbors] * (remaining[neighbors, :, None] & remaining[neighbors, None, :])
        ).any(axis=(1, 2))
        for neighbor in neighbors[~has_transit_turn[neighbors]].tolist():
            heapq.heappush(ready, (-int(preferred_order[neighbor]), neighbor))
    return invert_permutation(np.array(order[::-1], np.int64)) if len(order) == len(preferred_order) else None
