"""The impact of a link or switch failure, and the ranking of links by that impact."""

from typing import NamedTuple

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.fabric.model import NONE, Fabric
from ibweave.routing.analysis.engine_comparison import compute_link_loads
from ibweave.routing.api import plan_routes
from ibweave.routing.model.destinations import estimate_traffic
from ibweave.routing.model.result import RoutingResult
from ibweave.routing.model.switch_graph import SwitchGraph, get_link_ports
from ibweave.util.arrays import Floats, Ints

CANDIDATES_PER_RESULT = 2  # failures simulated per ranked link


class FailureResult(NamedTuple):
    fabric: Fabric
    routes: RoutingResult  # as the SM would repair them
    disconnected_ports: Ints  # CA ports that left the largest connected component


class FailureImpact(NamedTuple):
    port: int  # one end of the link
    hosts_cut_off: int
    pairs_rerouted: int  # CA pairs whose route used the link
    max_link_routes: int  # after the repair


def simulate_failure(
    fabric: Fabric, config: Configuration, routes: RoutingResult, link_ports: Ints, nodes: Ints
) -> FailureResult:
    degraded = fabric.copy()
    removed_ports = fabric.get_node_ports(nodes)
    degraded.disconnect_ports(np.append(link_ports, removed_ports))
    degraded.present[removed_ports] = False
    repaired = plan_routes(degraded, config, degraded.present, routes)
    return FailureResult(
        degraded, repaired, np.setdiff1d(_find_largest_component_cas(routes), _find_largest_component_cas(repaired))
    )


def rank_critical_links(
    fabric: Fabric, config: Configuration, routes: RoutingResult, count: int
) -> list[FailureImpact]:
    """Estimate the impact of every ISL's failure, simulate the worst candidates, and return the top `count`."""
    graph = routes.graph
    load = compute_link_loads(routes)
    load = np.where(graph.is_linked, load + graph.get_reverse_values(load), 0)
    switches, port_numbers = np.nonzero(graph.remote_switch > np.arange(len(load))[:, None])
    disconnected_cas = _count_cas_behind_bridges(routes)
    sibling_load = _estimate_sibling_load(fabric, routes, load)
    keys = (
        np.maximum(values, graph.get_reverse_values(values))[switches, port_numbers]
        for values in (load, sibling_load, disconnected_cas)
    )
    impacts = []
    for i in np.lexsort([-key for key in keys])[: count * CANDIDATES_PER_RESULT]:
        link_port = get_link_ports(fabric, switches[[i]], port_numbers[[i]])
        failure = simulate_failure(fabric, config, routes, link_port, link_port[:0])
        pair_count = load[switches[i], port_numbers[i]]
        max_load = compute_link_loads(failure.routes).max()
        impacts.append(
            FailureImpact(int(link_port[0]), len(failure.disconnected_ports), int(pair_count), int(max_load))
        )
    impacts.sort(key=lambda impact: (-impact.hosts_cut_off, -impact.max_link_routes, -impact.pairs_rerouted))
    return impacts[:count]


def _find_largest_component_cas(routes: RoutingResult) -> Ints:
    """Return the CA ports of the connected component that has the most."""
    lids = routes.destinations.get_ca_lids()
    components = routes.graph.component[routes.destinations.switch[lids]]
    ports: Ints = routes.destinations.end_port[lids[components == np.bincount(components, minlength=1).argmax()]]
    return ports


def _estimate_sibling_load(fabric: Fabric, routes: RoutingResult, load: Ints) -> Floats:
    """Return, by link, the mean load on the switch's other links (in a tree, other uplinks) after it fails."""
    graph = routes.graph
    traffic = estimate_traffic(fabric, graph, routes.destinations)
    siblings = graph.is_linked
    if traffic.is_layered:
        level = graph.compute_distances(np.flatnonzero(traffic.is_leaf))
        siblings &= level[graph.remote_switch] >= level[:, None]
    mean_load: Floats = siblings * ((load * siblings).sum(axis=1) / (siblings.sum(axis=1) - 1).clip(0.5))[:, None]
    return mean_load


def _count_cas_behind_bridges(routes: RoutingResult) -> Ints:
    """Return, by link, the number of CAs that its failure would disconnect.

    Each link outside a spanning tree gets a random tag. The tags within a subtree XOR to zero exactly if
    no such link leaves it, in which case the subtree's uplink is a bridge.
    """
    graph = routes.graph
    dest_switches = routes.destinations.switch[routes.destinations.get_ca_lids()]
    depth = graph.compute_distances(np.unique(graph.component[graph.component != NONE]))
    uplink = (graph.is_linked & (depth[graph.remote_switch] < depth[:, None])).argmax(axis=1)
    tags = _xor_non_tree_tags(graph, uplink)
    ca_counts = np.bincount(dest_switches, minlength=len(depth))
    for height in range(depth.max(initial=0), 0, -1):
        in_level = np.flatnonzero(depth == height)
        np.bitwise_xor.at(tags, graph.remote_switch[in_level, uplink[in_level]], tags[in_level])
        np.add.at(ca_counts, graph.remote_switch[in_level, uplink[in_level]], ca_counts[in_level])
    disconnected_cas = np.zeros_like(graph.remote_switch)
    smaller_side = np.minimum(ca_counts, ca_counts[graph.component] - ca_counts)
    disconnected_cas[np.arange(len(depth)), uplink] = np.where(tags == 0, smaller_side, 0)
    return disconnected_cas


def _xor_non_tree_tags(graph: SwitchGraph, uplink: Ints) -> Ints:
    tags = np.random.default_rng(0).integers(1 << 62, size=graph.remote_switch.shape)
    upward = np.arange(tags.shape[1]) == uplink[:, None]
    non_tree = graph.is_linked & ~upward & ~graph.get_reverse_values(upward)
    switch_tags: Ints = np.bitwise_xor.reduce((tags ^ graph.get_reverse_values(tags)) * non_tree, axis=1)
    return switch_tags
