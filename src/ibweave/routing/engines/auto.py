"""The default engine: deadlock-free on one VL, for any topology."""

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.routing.deadlock.link_ranking import TURN_PENALTIES, encode_tree, optimize_ranks
from ibweave.routing.deadlock.switch_order import build_updown_model, compute_initial_order
from ibweave.routing.engines.dmodk import route_dmodk
from ibweave.routing.load_balancing import SHORTEST_PATH_HOP_COST, complete_routes, create_workspace, route_lids
from ibweave.routing.model.destinations import LidDestinations, LinkLoad, TrafficModel, sort_lids
from ibweave.routing.model.request import RoutingRequest
from ibweave.routing.model.result import RoutingError, RoutingResult, create_empty_lfts
from ibweave.routing.model.switch_graph import SwitchGraph
from ibweave.routing.model.turn_model import TurnModel
from ibweave.routing.update.import_lfts import import_lfts
from ibweave.util.arrays import Ints, Rows
from ibweave.wire.smp import NO_ROUTE

MAX_FINE_BALANCING_VISITS = 100_000_000  # link visits per pass, up to which finer balancing is affordable
MAX_RANKING_VISITS = 500_000_000  # link visits over all rounds, up to which a mesh's link ranks are optimized
MIN_GAIN = 0.01  # optimized ranks are used only if they reduce contention by this fraction
MAX_PEAK_RATIO = 1.25  # and raise the peak link load by no more than this factor


def route_auto(request: RoutingRequest, name: str) -> RoutingResult:
    """Complete `request.current_lfts` if it is set, or else route every LID."""
    graph, destinations = request.graph, request.destinations
    if request.current_lfts is not None:
        if imported := import_lfts(request.fabric, graph, destinations, request.current_lfts, name):
            return imported
        raise RoutingError("the current LFTs are unsafe or deliver too few LIDs")
    traffic = request.estimate_traffic()
    position = compute_initial_order(graph, traffic)
    turn_model = build_updown_model(graph, position)
    lids = sort_lids(destinations, traffic, position)
    lfts = create_empty_lfts(len(destinations.switch), len(graph.remote_switch))
    is_tree = traffic.is_layered and traffic.is_leaf.any()
    dmodk_lids = route_dmodk(graph, destinations, traffic, lfts) if is_tree else lids[:0]
    lids = lids[~np.isin(lids, dmodk_lids, kind="table")]
    lfts, link_load = compute_balanced_lfts(
        graph, turn_model, destinations, traffic, lids, SHORTEST_PATH_HOP_COST, lfts
    )
    if (
        not traffic.is_layered
        and link_load.load.any()
        and _count_link_visits(graph, len(TURN_PENALTIES) * len(graph.remote_switch)) <= MAX_RANKING_VISITS
    ):
        ranked_model = optimize_ranks(graph, turn_model, destinations, link_load)
        ranked_lfts, ranked_load = compute_balanced_lfts(
            graph, ranked_model, destinations, traffic, lids, SHORTEST_PATH_HOP_COST
        )
        if _is_better_balanced(graph, ranked_load.load, link_load.load):
            turn_model = ranked_model
            lfts = ranked_lfts
            link_load = ranked_load
            encode_tree(graph, turn_model, destinations, lfts)
    ca_lids = np.append(dmodk_lids, lids[(traffic.weight[lids] > 0) & (destinations.lid_offset[lids] == 0)])
    return RoutingResult(
        lfts,
        destinations.top_lid,
        name,
        graph,
        destinations,
        turn_model,
        link_load,
        host_order=destinations.end_port[ca_lids],
    )


def compute_balanced_lfts(
    graph: SwitchGraph,
    turn_model: TurnModel,
    destinations: LidDestinations,
    traffic: TrafficModel,
    lids: Ints,
    hop_cost: int,
    lfts: Rows | None = None,
) -> tuple[Rows, LinkLoad]:
    """Route the base LIDs, route each again against the load of all others, and then route the LMC LIDs.

    `lfts` may hold precomputed rows for LIDs that are not in `lids`.
    """
    lfts = create_empty_lfts(len(destinations.switch), len(graph.remote_switch)) if lfts is None else lfts
    link_load = LinkLoad(np.zeros_like(graph.remote_switch), traffic, hop_cost, len(destinations.get_ca_lids()))
    base_lids = lids[destinations.lid_offset[lids] == 0]
    ca_lids = base_lids[traffic.weight[base_lids] > 0]
    is_small = _count_link_visits(graph, len(ca_lids)) <= MAX_FINE_BALANCING_VISITS
    workspace = create_workspace(
        graph, turn_model, link_load, count_turns=is_small and 0 < len(ca_lids) * 2 >= len(destinations.get_ca_lids())
    )
    assigned_lids = np.flatnonzero(destinations.switch != NONE)
    precomputed_lids = assigned_lids[lfts[assigned_lids, destinations.switch[assigned_lids]] != NO_ROUTE]
    complete_routes(workspace, lfts, destinations, traffic.weight, precomputed_lids)
    route_lids(workspace, lfts, destinations, traffic.weight, base_lids)
    for _ in range(2 if is_small else 1):
        route_lids(workspace, lfts, destinations, traffic.weight, ca_lids)
    route_lids(workspace, lfts, destinations, traffic.weight, lids[destinations.lid_offset[lids] > 0])
    return lfts, link_load


def _count_link_visits(graph: SwitchGraph, lid_count: int) -> int:
    return lid_count * int(graph.is_linked.sum())


def _is_better_balanced(graph: SwitchGraph, load: Ints, baseline: Ints) -> bool:
    """Return whether `load` has less contention than `baseline`, and a peak within MAX_PEAK_RATIO of its peak."""
    contention, baseline_contention = (
        (loads[graph.is_linked] ** 2.0 / graph.link_cost[graph.is_linked]).sum() for loads in (load, baseline)
    )
    return bool(contention < (1 - MIN_GAIN) * baseline_contention and load.max() <= MAX_PEAK_RATIO * baseline.max())
