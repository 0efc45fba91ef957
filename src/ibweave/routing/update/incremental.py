"""Incremental repair: updates routes after a topology change, changing as few LFT entries as possible.

The turn model is kept, or changed minimally to restore connectivity. Only switches adjacent to a
change are inspected. A broken entry is rerouted together with the entries upstream of it, each of which
keeps its port unless another gives a shorter path. New links are then evaluated for every LID.
"""

from dataclasses import replace

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.routing.deadlock.link_ranking import encode_tree
from ibweave.routing.deadlock.switch_order import (
    build_model_with_tree,
    build_updown_model,
    compute_connected_order,
    compute_layered_order,
    is_rooted_order,
)
from ibweave.routing.load_balancing import RoutingWorkspace, add_load, create_workspace, reroute_lids
from ibweave.routing.model.destinations import LidDestinations, LinkLoad, TrafficModel, estimate_traffic
from ibweave.routing.model.result import RoutingResult
from ibweave.routing.model.switch_graph import SwitchGraph, pad_to_shape
from ibweave.routing.model.turn_model import EXIT_RANK, TurnModel
from ibweave.util.arrays import Ints, Mask, Rows
from ibweave.wire.smp import NO_ROUTE

MAX_SENDER_DRIFT = 0.1  # loads are recounted once this fraction of the sender weight has changed
MAX_CA_GROWTH, MIN_NEW_CAS = 0.2, 16  # a full reroute runs once the CA count has grown by more than both
MAX_UNRANKED_FRACTION = 0.1  # or once more than this fraction of the links has no per-link rank
MIN_GAIN_DIVISOR = 32  # a valid route moves only to gain the mean link load divided by this


def is_up_to_date(routes: RoutingResult, graph: SwitchGraph, destinations: LidDestinations) -> bool:
    """Return whether `routes` were computed for exactly this `graph` and these `destinations`."""
    return all(map(np.array_equal, (*routes.graph, *routes.destinations), (*graph, *destinations), strict=True))


def repair_routes(
    fabric: Fabric, graph: SwitchGraph, destinations: LidDestinations, previous: RoutingResult
) -> RoutingResult | None:
    """Return unverified routes, or None if the fabric has grown enough to need a full reroute."""
    if (
        previous.turn_model is None
        or previous.link_load is None
        or _has_too_many_new_cas(previous.link_load, destinations)
    ):
        return None
    old_graph, old_model, old_load = _pad_previous_state(
        previous.graph, previous.turn_model, previous.link_load, graph, destinations
    )
    traffic = estimate_traffic(fabric, graph, destinations)
    has_merged = _has_merged_components(old_graph, graph)
    recompute_order = has_merged or bool((traffic.is_leaf & ~old_load.traffic.is_leaf).any())
    is_leaf = traffic.is_leaf | old_load.traffic.is_leaf  # a leaf whose CAs are down is still a leaf
    turn_model = _repair_turn_model(old_graph, graph, old_model, is_leaf, recompute_order and traffic.is_layered)
    if turn_model is None:
        return None

    old_lfts = pad_to_shape(previous.lfts, (len(destinations.switch), len(graph.remote_switch)), NO_ROUTE)
    link_load, old_workspace = _update_link_load(
        old_graph, graph, old_model, old_load, traffic._replace(is_leaf=is_leaf), old_lfts
    )
    workspace = create_workspace(graph, turn_model, link_load)
    affected_switches, new_links = _find_changes(
        old_graph, graph, old_model.get_active_ranks(old_graph), workspace.rank
    )
    all_switches = np.flatnonzero(graph.component != NONE)
    if has_merged:
        affected_switches = all_switches

    moved = destinations.switch != pad_to_shape(previous.destinations.switch, destinations.switch.shape, NONE)
    moved |= destinations.port_number != pad_to_shape(previous.destinations.port_number, destinations.switch.shape, 0)
    is_assigned = destinations.switch != NONE
    lfts = old_lfts.copy()
    min_gain = int(link_load.load.sum() // (graph.is_linked.sum() + 1)) // MIN_GAIN_DIVISOR
    weight = link_load.traffic.weight
    for selected, switches in ((is_assigned & ~moved, affected_switches), (is_assigned & moved, all_switches)):
        lids = np.flatnonzero(selected)
        reroute_lids(
            workspace, old_workspace, lfts, old_lfts, destinations, weight, lids, switches, new_links, min_gain
        )
    clear_unsafe_stale_entries(
        workspace,
        lfts,
        np.flatnonzero(~is_assigned),
        affected_switches,
        graph.is_excluded | (old_graph.is_linked & ~graph.is_linked),
    )
    if turn_model.position is None:
        encode_tree(graph, turn_model, destinations, lfts)

    top_lid = max(previous.top_lid, destinations.top_lid)  # lowering LinearFDBTop would cost one SMP per switch
    order = _update_host_order(previous.host_order, destinations)
    return replace(
        previous,
        lfts=lfts,
        top_lid=top_lid,
        graph=graph,
        destinations=destinations,
        turn_model=turn_model,
        link_load=link_load,
        host_order=order,
    )


def clear_unsafe_stale_entries(
    workspace: RoutingWorkspace, lfts: Rows, lids: Ints, switches: Ints, prohibited: Mask
) -> None:
    """Clear only those entries of the unassigned `lids` that could be part of a loop."""
    port_count = workspace.remote_switch.shape[1]
    for switch in switches.tolist() if len(lids) else ():
        routed_lids = lids[lfts[lids, switch] < port_count]
        port_numbers = lfts[routed_lids, switch]
        neighbors = workspace.remote_switch[switch, port_numbers]
        next_port = lfts[routed_lids, neighbors]
        next_rank = workspace.rank[neighbors, np.where(next_port < port_count, next_port, 0)]
        violates = workspace.rank[switch, port_numbers] >= next_rank
        lfts[routed_lids[prohibited[switch, port_numbers] | (violates & (neighbors != NONE))], switch] = NO_ROUTE


def clear_routes_to_unmanaged_ports(routes: RoutingResult, switches: Ints, port_numbers: Ints) -> RoutingResult:
    """Clear the entries that forward to these ports, since undiscovered switches may connect them by any turn.

    A port that appears to lead to a CA is skipped: it has one end port's LIDs, and every switch routes them to it.
    """
    graph, lfts = routes.graph, routes.lfts
    if len(switches) < 2:
        return routes
    is_isl = np.pad(graph.is_linked, ((0, 0), (0, NO_ROUTE + 1 - graph.remote_switch.shape[1])))
    for switch, port_number in zip(switches.tolist(), port_numbers.tolist(), strict=True):
        lids = np.flatnonzero(lfts[:, switch] == port_number)
        component_switches = np.flatnonzero(graph.component == graph.component[switch])
        max_lids_per_port = routes.destinations.lid_offset.max() + 1
        non_isl_entry_count = (~is_isl[component_switches, lfts[np.ix_(lids, component_switches)]]).sum()
        if len(lids) > max_lids_per_port or non_isl_entry_count > len(lids):
            lfts = lfts.copy() if lfts is routes.lfts else lfts
            lfts[lids, switch] = NO_ROUTE
    return routes if lfts is routes.lfts else replace(routes, lfts=lfts)


def _has_too_many_new_cas(link_load: LinkLoad, destinations: LidDestinations) -> bool:
    """Return whether to reroute fully: routes computed while most CAs were down are unbalanced once they are up."""
    initial_count = link_load.initial_ca_count
    new_count = len(destinations.get_ca_lids()) - initial_count
    return initial_count > 0 and new_count > max(MAX_CA_GROWTH * initial_count, MIN_NEW_CAS)


def _pad_previous_state(
    old_graph: SwitchGraph,
    turn_model: TurnModel,
    link_load: LinkLoad,
    graph: SwitchGraph,
    destinations: LidDestinations,
) -> tuple[SwitchGraph, TurnModel, LinkLoad]:
    """Return the previous state with its arrays padded to the current shapes."""
    link_shape = graph.remote_switch.shape
    switch_shape = graph.component.shape
    traffic = link_load.traffic
    position = turn_model.position
    if position is not None:
        position = np.append(position, np.arange(len(position), *switch_shape))
    traffic = traffic._replace(
        weight=pad_to_shape(traffic.weight, destinations.switch.shape, 0),
        sender_weight=pad_to_shape(traffic.sender_weight, switch_shape, 0),
        is_leaf=pad_to_shape(traffic.is_leaf, switch_shape, False),
    )
    return (
        old_graph.pad_to_match(graph),
        TurnModel(
            pad_to_shape(turn_model.rank, link_shape, NONE), pad_to_shape(turn_model.uplink, switch_shape, 0), position
        ),
        link_load._replace(load=pad_to_shape(link_load.load, link_shape, 0), traffic=traffic),
    )


def _has_merged_components(old_graph: SwitchGraph, graph: SwitchGraph) -> bool:
    """Return whether any switch is new, or is connected to a switch that was in another component."""
    present = graph.component != NONE
    has_merged = (old_graph.component == NONE) | (old_graph.component != old_graph.component[graph.component])
    return bool(has_merged[present].any())


def _repair_turn_model(
    old_graph: SwitchGraph, graph: SwitchGraph, turn_model: TurnModel, is_leaf: Mask, recompute_order: bool
) -> TurnModel | None:
    position = turn_model.position
    if position is None:
        unranked = graph.is_linked & (turn_model.rank == NONE)
        if unranked.sum() > MAX_UNRANKED_FRACTION * graph.is_linked.sum():
            return None
        if unranked.any():  # the median rank allows turns from half of the other links, and into the rest
            median_rank = int(np.median(turn_model.rank[turn_model.rank != NONE]))
            turn_model = turn_model._replace(rank=np.where(unranked, median_rank, turn_model.rank))
        tree = turn_model.get_tree_links(old_graph)
        if (
            (graph.remote_switch == old_graph.remote_switch)[tree].all()
            and (graph.remote_port == old_graph.remote_port)[tree].all()
            and not _has_merged_components(old_graph, graph)
        ):
            return turn_model
        return build_model_with_tree(graph, turn_model.rank, tree)
    if recompute_order:
        position = compute_layered_order(graph, is_leaf, position)
    elif not is_rooted_order(graph, position):
        position = compute_connected_order(graph, position, np.lexsort((position, ~is_leaf)))
    return build_updown_model(graph, position, turn_model)


def _update_link_load(
    old_graph: SwitchGraph,
    graph: SwitchGraph,
    turn_model: TurnModel,
    link_load: LinkLoad,
    traffic: TrafficModel,
    lfts: Rows,
) -> tuple[LinkLoad, RoutingWorkspace]:
    """Return the load of `lfts` under the new `traffic`, and the workspace in which it was counted."""
    old_traffic = link_load.traffic
    if (
        np.abs(traffic.sender_weight - old_traffic.sender_weight).sum()
        > MAX_SENDER_DRIFT * old_traffic.sender_weight.sum()
        or (traffic.sender_weight[old_traffic.sender_weight == 0]).any()
    ):
        link_load = link_load._replace(load=np.zeros_like(link_load.load), traffic=traffic)
        weight_delta = traffic.weight
    else:
        link_load = link_load._replace(
            load=link_load.load.copy(), traffic=traffic._replace(sender_weight=old_traffic.sender_weight)
        )
        weight_delta = traffic.weight - old_traffic.weight
    workspace = create_workspace(old_graph, turn_model, link_load)
    add_load(workspace, lfts, weight_delta, np.flatnonzero(weight_delta))
    return link_load, workspace


def _find_changes(old_graph: SwitchGraph, graph: SwitchGraph, old_rank: Ints, rank: Ints) -> tuple[Ints, Ints]:
    """Return the switches whose entries may be invalid, and the links whose share of routes should be reevaluated."""
    changed_links = (graph.remote_switch != old_graph.remote_switch) | (graph.remote_port != old_graph.remote_port)
    is_affected = (changed_links | (graph.is_excluded != old_graph.is_excluded)).any(axis=1)
    is_candidate = graph.is_linked & (changed_links | (graph.link_cost != old_graph.link_cost))

    old_in_rank, in_rank = (
        np.where(graph.is_linked, graph.get_reverse_values(ranks), -EXIT_RANK) for ranks in (old_rank, rank)
    )
    touched = np.flatnonzero(((rank != old_rank) | (in_rank != old_in_rank)).any(axis=1))
    was_allowed = old_in_rank[touched, :, None] < old_rank[touched, None, :]
    is_allowed = in_rank[touched, :, None] < rank[touched, None, :]
    is_affected[graph.remote_switch[touched][(was_allowed & ~is_allowed).any(axis=2)]] = True
    newly_allowed = (
        is_allowed & ~was_allowed & ~np.eye(rank.shape[1], dtype=np.bool_) & graph.is_linked[touched, None, :]
    ).any(axis=2)
    if is_candidate.any():
        is_candidate[graph.remote_switch[touched][newly_allowed], graph.remote_port[touched][newly_allowed]] = True
    return np.flatnonzero(is_affected & (graph.component != NONE)), np.ascontiguousarray(np.argwhere(is_candidate))


def _update_host_order(previous: Ints, destinations: LidDestinations) -> Ints:
    ca_ports = destinations.end_port[destinations.get_ca_lids()]
    return np.append(
        previous[np.isin(previous, ca_ports, kind="table")], ca_ports[~np.isin(ca_ports, previous, kind="table")]
    )
