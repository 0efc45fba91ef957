from collections import Counter

import numpy as np
import pytest

from ibweave.fabric.builder import Builder
from ibweave.fabric.source import load_fabric
from ibweave.routing.metrics import compute_metrics, trace_routes
from tests.routing.support import ReferenceTracer, compute_routes, load_and_route


def build_two_level_tree(leaf_count, spine_count, cas_per_leaf, parallel_links=1, slow=(), aggregation=False):
    """Build a fat tree with a random uplink order per leaf. The (leaf, spine) links in `slow` are 1x wide."""
    builder = Builder()
    rng = np.random.default_rng(3)
    spines = [builder.add_switch(f"spine{i}").description for i in range(spine_count)]
    leaves = [builder.add_switch(f"leaf{i}").description for i in range(leaf_count)]
    for i, leaf in enumerate(leaves):
        for ca_index in range(cas_per_leaf):
            builder.add_link(leaf, builder.add_ca(f"host{i}-{ca_index}").description)
        for j in rng.permutation(spine_count * parallel_links) % spine_count:
            builder.add_link(leaf, spines[j], rate="1xEDR" if (i, j) in slow else "4xEDR")
    for switch in spines + leaves if aggregation else ():
        builder.add_link(switch, builder.add_ca(f"Mellanox Technologies Aggregation Node {switch}").description)
    return builder.build()


def count_link_routes(routes, lids):
    senders = np.bincount(routes.destinations.switch[lids], minlength=len(routes.graph.remote_switch))
    return trace_routes(routes.graph, routes.destinations, routes.lfts, senders, lids)[1]


@pytest.mark.parametrize(
    "build_fabric",
    [
        lambda: load_fabric("fattree2 8"),
        lambda: load_fabric("fattree3 6"),
        lambda: build_two_level_tree(5, 4, 4),
        lambda: build_two_level_tree(5, 2, 4, parallel_links=2),
    ],
)
def test_shift_permutations_share_no_link_on_complete_fat_tree(build_fabric):
    fabric = build_fabric()
    routes = compute_routes(fabric)
    tracer = ReferenceTracer(fabric)
    lids = fabric.lid[routes.host_order]
    assert sorted(routes.host_order) == fabric.get_ca_ports().tolist()
    for shift in range(1, len(lids)):
        flows = zip(routes.destinations.switch[lids].tolist(), np.roll(lids, shift), strict=True)
        used = Counter(link for switch, lid in flows for link in tracer.trace_path(routes.lfts[lid], switch)[0])
        assert max(used.values(), default=1) == 1


@pytest.mark.parametrize(
    ("spec", "min_bisection"),
    [("fattree3 24 cut=0.02", 0.47), ("torus 8 8 8 4", 0.14), ("random 256 12 8", 0.32), ("dragonfly 12 6 6", 0.40)],
)
def test_bisection_meets_minimum(spec, min_bisection):
    _, routes = load_and_route(spec)
    metrics = compute_metrics(routes.graph, routes.destinations, routes.lfts)
    assert metrics.bisection >= min_bisection
    assert (metrics.unreachable, metrics.switch_unreachable, metrics.credit_loop) == (0, 0, False)


@pytest.mark.parametrize("cut_options", ["", "cut=0.05 seed=3"])
def test_core_switches_with_cas_are_not_classified_as_leaves(cut_options):
    fabric, routes = load_and_route(f"fattree3 10 spine_hosts=1 {cut_options}")
    leaves = {fabric.format_node(node) for node in fabric.switches[routes.link_load.traffic.is_leaf]}
    assert len(leaves) == 50 and all("leaf" in name for name in leaves)
    _, baseline = load_and_route(f"fattree3 10 {cut_options}")
    with_cas, without_cas = (
        compute_metrics(result.graph, result.destinations, result.lfts).bisection for result in (routes, baseline)
    )
    assert with_cas > 0.8 * without_cas


@pytest.mark.parametrize("stride", [2, 3])
def test_load_is_balanced_with_leaves_on_subsets_of_line_cards(stride):
    builder = Builder()
    for card, spine in np.ndindex(6, 4):
        builder.add_link(f"card{card}", f"spine{spine}")
    for leaf, port_number in np.ndindex(12, 6):
        builder.add_link(f"leaf{leaf}", builder.add_ca(f"host{leaf}-{port_number}").description)
        builder.add_link(f"leaf{leaf}", f"card{(leaf * stride + port_number // 2) % 6}")
    routes = compute_routes(builder.build())
    loads = count_link_routes(routes, routes.destinations.get_ca_lids())[routes.graph.is_linked]
    assert loads.max() < 2 * loads.mean()


def test_aggregation_nodes_do_not_unbalance_compute_routes():
    fabric = build_two_level_tree(6, 4, 4, aggregation=True)
    routes = compute_routes(fabric)
    compute = [port for port in fabric.get_ca_ports() if fabric.format_node(fabric.port_node[port]).startswith("host")]
    assert set(count_link_routes(routes, fabric.lid[compute])[routes.graph.is_linked]) == {20}
    assert ReferenceTracer(fabric).delivers_all_lids(routes.lfts)


def test_slow_link_load_is_proportional_to_rate():
    routes = compute_routes(build_two_level_tree(8, 4, 16, slow={(2, 1)}))
    loads = count_link_routes(routes, routes.destinations.get_ca_lids())
    link_cost = routes.graph.link_cost
    slow = loads[link_cost == link_cost.max()]
    assert len(slow) == 2
    assert 0 < slow.sum() / 2 <= 16 * 112 * 0.1  # its proportional share of the leaf's traffic is 1/13


def test_lmc_lids_of_one_port_use_different_paths():
    fabric = load_fabric("fattree2 8")
    ca_ports = fabric.get_ca_ports()
    fabric.lid[ca_ports] = 64 + 4 * np.arange(len(ca_ports))
    fabric.lmc[ca_ports] = 2
    routes = compute_routes(fabric)
    tracer = ReferenceTracer(fabric)
    assert tracer.delivers_all_lids(routes.lfts)
    for lid in fabric.lid[ca_ports]:
        for leaf in set(routes.destinations.switch[fabric.lid[ca_ports]]) - {routes.destinations.switch[lid]}:
            assert len(set(routes.lfts[lid : lid + 4, leaf])) == 4


def test_each_connected_component_is_routed():
    fabric = load_fabric("line 4")
    usable = fabric.present.copy()
    ca_ports = fabric.get_ca_ports()
    usable[fabric.get_node_ports(fabric.switches[[2]])] = False
    routes = compute_routes(fabric, usable=usable)
    assert ReferenceTracer(fabric, usable).delivers_all_lids(routes.lfts)
    dest_switches = fabric.switch_index[fabric.port_node[fabric.peer[ca_ports]]]
    assert routes.unreachable_ports.tolist() == ca_ports[dest_switches == 2].tolist()
    assert set(routes.find_ports_disconnected_from(fabric, ca_ports[0])) == {
        *ca_ports[dest_switches >= 2],
        *fabric.first_port[fabric.switches[2:]],
    }


@pytest.mark.parametrize("spec", ["star 1", "star 5", "fattree3 4 cut=0.2", "torus 4 4 2 1"])
def test_routing_is_deterministic(spec):
    assert np.array_equal(load_and_route(spec)[1].lfts, load_and_route(spec)[1].lfts)
