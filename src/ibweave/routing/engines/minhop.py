"""minhop, sssp and dor: shortest paths without turn restrictions.

For each destination switch, the links that lead closer to it are ranked as a separate turn model, so
the common load balancing selects among them. Such routes may have a credit loop. If the CA-to-CA
routes have none, the remaining routes are computed so as not to add one.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.routing.deadlock.switch_order import compute_initial_order
from ibweave.routing.deadlock.verify import verify_lfts
from ibweave.routing.engines.updn import route_in_default_order
from ibweave.routing.load_balancing import SHORTEST_PATH_HOP_COST, add_load, create_workspace, reroute_lids, route_lids
from ibweave.routing.metrics import trace_routes
from ibweave.routing.model.destinations import LinkLoad
from ibweave.routing.model.request import RoutingRequest, split_by_dest_switch
from ibweave.routing.model.result import RoutingError, RoutingResult, create_empty_lfts
from ibweave.routing.model.switch_graph import SwitchGraph, pad_to_shape
from ibweave.routing.model.turn_model import EXIT_RANK, TurnModel
from ibweave.routing.update.import_lfts import import_lfts
from ibweave.util.arrays import Ints, Mask, Rows
from ibweave.util.jit import kernel
from ibweave.wire.smp import NO_ROUTE

# Maps a destination switch to link ranks that increase toward it, with EXIT_RANK for the links not to use.
LinkRanker = Callable[[int], Ints]

MAX_PASSES, MAX_LINK_VISITS = 3, 300_000_000  # passes are repeated while total link visits stay below the limit


def route_shortest(request: RoutingRequest, name: str) -> RoutingResult:
    """Route by shortest paths. On most trees the up*/down* paths are shortest, and already have a turn model."""
    traffic = request.estimate_traffic()
    files = request.config.routing
    if traffic.is_layered and not (files.hop_weights or files.ignored_ports):
        updown_routes = route_in_default_order(request, name)
        if has_shortest_paths(updown_routes, traffic.sender_weight > 0):
            return updown_routes
    return fit_single_vl(request, route_with_ranker(request, name, create_shortest_path_ranker(request)))


def route_by_dimension(request: RoutingRequest, name: str) -> RoutingResult:
    rank_links = create_shortest_path_ranker(request, by_dimension=True)
    return fit_single_vl(request, route_with_ranker(request, name, rank_links, max_passes=1))


def has_shortest_paths(routes: RoutingResult, switches: Mask, stretch: float = 1) -> bool:
    """Return whether the mean path length between the CAs of `switches` is within `stretch` of the minimum."""
    graph, destinations = routes.graph, routes.destinations
    lids = np.flatnonzero((destinations.port_number > 0) & switches[destinations.switch])
    ca_counts = np.bincount(destinations.switch[lids], minlength=len(switches))
    min_total_hops = sum(
        ca_counts @ graph.compute_distances(source).clip(0) for source in np.flatnonzero(switches)[:, None]
    )
    load = trace_routes(graph, destinations, routes.lfts, switches.astype(np.int64), lids)[1]
    return bool(load.sum() <= min_total_hops * stretch)


def create_shortest_path_ranker(request: RoutingRequest, by_dimension: bool = False) -> LinkRanker:
    """With `by_dimension`, a switch uses only its first port that leads closer, and the links parallel to it."""
    graph = request.graph
    files = request.config.routing
    linked = graph.is_linked
    switches = np.arange(len(graph.remote_switch))
    port_count = graph.remote_switch.shape[1]
    weights = request.build_link_array(files.hop_weights, 1)
    port_priority = {
        (guid, port_number): i - len(ports)
        for guid, ports in files.port_order.items()
        for i, port_number in enumerate(ports)
    }
    preference = request.build_link_array(port_priority, np.arange(port_count))

    def rank_links(dest_switch: int) -> Ints:
        if files.hop_weights:
            distance = _compute_weighted_distances(graph, weights, dest_switch)
        else:
            distance = graph.compute_distances(np.array([dest_switch]))
        leads_closer = linked & (distance[graph.remote_switch] + weights == distance[:, None])
        if by_dimension:
            first_port = np.where(leads_closer, preference, port_count).argmin(axis=1)
            leads_closer &= graph.remote_switch == graph.remote_switch[switches, first_port][:, None]
        return np.where(leads_closer, -distance[:, None], EXIT_RANK)

    return rank_links


def route_with_ranker(
    request: RoutingRequest, name: str, rank_links: LinkRanker, max_passes: int = MAX_PASSES, lids: Ints | None = None
) -> RoutingResult:
    """Return balanced routes that satisfy `rank_links`, as do the entries kept from `request.current_lfts`."""
    graph = request.graph
    destinations = request.destinations
    traffic = request.estimate_traffic()
    lids = request.sort_lids(traffic, compute_initial_order(graph, traffic)) if lids is None else lids
    ignored = dict.fromkeys(request.config.routing.ignored_ports, 0)
    empty_model = TurnModel(np.zeros_like(graph.remote_switch), np.zeros_like(graph.component), None)
    link_load = LinkLoad(np.zeros_like(graph.remote_switch), traffic, SHORTEST_PATH_HOP_COST)
    workspace = create_workspace(
        graph._replace(link_cost=request.build_link_array(ignored, graph.link_cost)), empty_model, link_load
    )
    lfts = _copy_retained_rows(request)

    is_kept = lfts[lids, destinations.switch[lids]] != NO_ROUTE
    kept_lids, new_lids = lids[is_kept], lids[~is_kept]
    lfts[new_lids] = NO_ROUTE
    add_load(workspace, lfts, traffic.weight, kept_lids)
    all_switches = np.flatnonzero(graph.component != NONE)
    no_new_links = np.zeros((0, 2), np.int64)
    for lid_group in split_by_dest_switch(kept_lids, destinations.switch):
        workspace.rank[:] = rank_links(destinations.switch[lid_group[0]])
        reroute_lids(
            workspace, workspace, lfts, lfts, destinations, traffic.weight, lid_group, all_switches, no_new_links, 0
        )
    for _ in range(np.clip(MAX_LINK_VISITS // (len(new_lids) * int(graph.is_linked.sum()) + 1), 1, max_passes)):
        for lid_group in split_by_dest_switch(new_lids, destinations.switch):
            workspace.rank[:] = rank_links(destinations.switch[lid_group[0]])
            route_lids(workspace, lfts, destinations, traffic.weight, lid_group)
        new_lids = new_lids[traffic.weight[new_lids] > 0]
    return request.build_result(name, lfts, lids)


def fit_single_vl(request: RoutingRequest, routes: RoutingResult) -> RoutingResult:
    """Return `routes` fitted to a turn model, or unchanged if that fails and allow_credit_loops is set."""
    try:
        return fit_turn_model(request, routes)
    except RoutingError:
        if request.config.options.allow_credit_loops:
            return routes
        raise


def fit_turn_model(request: RoutingRequest, routes: RoutingResult) -> RoutingResult:
    """Keep the CA-to-CA routes, and infer a turn model from them for switch LIDs, multicast and repairs."""
    graph, destinations = request.graph, request.destinations
    ca_lfts = create_empty_lfts(*request.lft_shape)
    lids = np.flatnonzero(destinations.switch != NONE)
    ca_lids = np.flatnonzero(destinations.port_number > 0)
    _copy_paths(graph.remote_switch, routes.lfts, ca_lids, np.unique(destinations.switch[ca_lids]), ca_lfts)
    ca_lfts[lids, destinations.switch[lids]] = destinations.port_number[lids]
    verification = verify_lfts(graph, destinations, ca_lfts)
    if len(verification.credit_loop):
        raise RoutingError(verification._replace(dead_ends=verification.dead_ends[:0]).format_errors(request.fabric))
    for lfts in (request.current_lfts, routes.lfts, ca_lfts):
        if lfts is None or not ((lfts == ca_lfts) | (ca_lfts == NO_ROUTE)).all():
            continue
        if imported := import_lfts(request.fabric, graph, destinations, lfts, routes.engine):
            return replace(imported, host_order=routes.host_order)
    raise RoutingError("every candidate multicast tree forms a credit loop with the unicast routes")


def get_retained_dest_switches(request: RoutingRequest) -> Ints:
    """Return each LID's destination switch, including absent LIDs whose rows `route_with_ranker` retains."""
    dest_switches = request.destinations.switch
    vl_assignment = request.previous and request.previous.vl_assignment
    if not vl_assignment or request.current_lfts is None or request.has_changed_links():
        return dest_switches
    return np.where(
        dest_switches == NONE, pad_to_shape(vl_assignment.dest_switches, dest_switches.shape, NONE), dest_switches
    )


def _copy_retained_rows(request: RoutingRequest) -> Rows:
    """Copy the current LFTs. Rows of absent LIDs are retained until an ISL changes, so a host reboot needs no SMPs."""
    if request.current_lfts is None:
        return create_empty_lfts(*request.lft_shape)
    lfts = request.current_lfts.copy()
    if request.has_changed_links():
        lfts[request.destinations.switch == NONE] = NO_ROUTE
    return lfts


def _compute_weighted_distances(graph: SwitchGraph, weights: Ints, dest_switch: int) -> Ints:
    distance = np.full(len(graph.remote_switch), EXIT_RANK)
    link_weights = np.where(graph.is_linked, weights, EXIT_RANK)
    distance[dest_switch] = 0
    while True:
        relaxed = (distance[graph.remote_switch] + link_weights).min(axis=1)
        shorter: Mask = relaxed < distance
        if not shorter.any():
            return distance
        distance[shorter] = relaxed[shorter]


@kernel
def _copy_paths(remote_switch: Ints, lfts: Rows, lids: Ints, sources: Ints, output_lfts: Rows) -> None:
    """Copy only the entries that packets from `sources` use."""
    for lid in lids:
        for switch in sources:
            while (
                switch != NONE and output_lfts[lid, switch] == NO_ROUTE and lfts[lid, switch] < remote_switch.shape[1]
            ):
                output_lfts[lid, switch] = lfts[lid, switch]
                switch = remote_switch[switch, lfts[lid, switch]]
