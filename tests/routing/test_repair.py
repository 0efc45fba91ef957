import numpy as np
import pytest

from ibweave.fabric.source import load_fabric
from ibweave.routing.api import import_routes
from ibweave.routing.metrics import compute_metrics
from ibweave.routing.model.switch_graph import get_link_ports
from ibweave.routing.update.write_order import plan_write_phases
from ibweave.wire.smp import PortInfo
from tests.routing.support import (
    DEFAULT_CONFIG,
    ReferenceTracer,
    compute_routes,
    count_blocks_to_write,
    get_isl_ports,
    load_and_route,
)
from tests.routing.test_auto import build_two_level_tree, count_link_routes


def copy_without(fabric, ports=(), nodes=()):
    fabric = fabric.copy()
    removed_ports = fabric.get_node_ports(np.array(nodes, np.int64))
    fabric.disconnect_ports(np.append(removed_ports, np.array(ports, np.int64)))
    fabric.present[removed_ports] = False
    return fabric


def measure_routes(routes):
    return compute_metrics(routes.graph, routes.destinations, routes.lfts)


def test_repair_handles_failure_and_recovery_of_any_link_or_switch():
    fabric, routes = load_and_route("fattree2 6 spine_hosts=1")
    degraded_fabrics = [copy_without(fabric, [port]) for port in get_isl_ports(fabric)] + [
        copy_without(fabric, (), [node]) for node in fabric.switches
    ]
    for degraded in degraded_fabrics:
        repaired = compute_routes(degraded, routes)
        for state, lfts in ((degraded, repaired.lfts), (fabric, compute_routes(fabric, repaired).lfts)):
            assert ReferenceTracer(state).delivers_all_lids(lfts)
            assert not ReferenceTracer(state).has_loop(lfts)


def test_link_failure_changes_no_valid_ca_route():
    fabric, routes = load_and_route("fattree3 6")
    lids = routes.destinations.get_ca_lids()
    for port in get_isl_ports(fabric)[::5]:
        degraded = copy_without(fabric, [port])
        repaired = compute_routes(degraded, routes)
        tracer = ReferenceTracer(degraded)
        for row, leaf in np.argwhere((repaired.lfts != routes.lfts)[lids] & routes.link_load.traffic.is_leaf).tolist():
            assert tracer.trace_path(routes.lfts[lids[row]], leaf)[1] is None


def test_five_link_failures_preserve_bisection_and_balance():
    fabric, routes = load_and_route("fattree3 16")
    intact_metrics = measure_routes(routes)
    for port in np.random.default_rng(1).choice(get_isl_ports(fabric), 5):
        fabric = copy_without(fabric, [port])
        routes = compute_routes(fabric, routes)
    assert measure_routes(routes).bisection >= 0.97 * measure_routes(compute_routes(fabric)).bisection
    assert measure_routes(routes).max_link_routes < 1.5 * intact_metrics.max_link_routes


def test_ca_removal_and_return_write_no_lft_block():
    fabric, routes = load_and_route("fattree3 4")
    smaller = copy_without(fabric, (), fabric.port_node[fabric.get_ca_ports()[-1:]])
    after_removal = compute_routes(smaller, routes)
    assert (
        count_blocks_to_write(smaller, routes, after_removal)
        == count_blocks_to_write(fabric, after_removal, compute_routes(fabric, after_removal))
        == 0
    )


@pytest.mark.parametrize("spec", ["fattree2 12", "fattree3 8"])
def test_added_link_or_switch_receives_load(spec):
    fabric, intact = load_and_route(spec)
    mean_load = count_link_routes(intact, intact.destinations.get_ca_lids())[intact.graph.is_linked].mean()
    for degraded in (
        copy_without(fabric, get_isl_ports(fabric)[[-3]]),
        copy_without(fabric, (), fabric.switches[[-1]]),
    ):
        before = compute_routes(degraded)
        after = compute_routes(fabric, before)
        new_links = after.graph.is_linked & ~before.graph.is_linked
        assert count_link_routes(after, after.destinations.get_ca_lids())[new_links].mean() > 0.5 * mean_load


def test_incrementally_added_cas_get_balanced_routes():
    fabric, intact = load_and_route("fattree3 8")
    nodes = fabric.port_node[fabric.get_ca_ports()]
    routes = None
    nodes = np.random.default_rng(2).permutation(nodes)
    for booted in [*range(1, len(nodes), 3), len(nodes)]:
        routes = compute_routes(copy_without(fabric, (), nodes[booted:]), routes)
    assert measure_routes(routes).mean_hops == measure_routes(intact).mean_hops
    assert measure_routes(routes).bisection >= 0.9 * measure_routes(intact).bisection


def test_routes_move_off_link_with_reduced_width():
    fabric = build_two_level_tree(8, 4, 16)
    routes = compute_routes(fabric)
    port = get_isl_ports(fabric)[9]
    for end in (port, fabric.peer[port]):
        PortInfo.width_active.set_column(fabric.port_info[end : end + 1], 1)
    routes = compute_routes(fabric, routes)
    loads = count_link_routes(routes, routes.destinations.get_ca_lids())
    assert loads[routes.graph.link_cost == routes.graph.link_cost.max()].max() < 0.5 * loads.max()


def test_repair_handles_added_nodes():
    small, large = load_fabric("line 3"), load_fabric("line 5")
    assert ReferenceTracer(large).delivers_all_lids(compute_routes(large, compute_routes(small)).lfts)


def test_switch_reboot_writes_only_its_lft_in_one_phase():
    fabric, routes = load_and_route("fattree3 8")
    current_lfts = routes.lfts.copy()
    current_lfts[:, 7] = 255
    (phase,) = plan_write_phases(fabric, current_lfts, routes, routes)
    assert set(phase.switches) == {7}
    assert np.array_equal(phase.data.ravel(), routes.lfts[:, 7])


def test_moving_routes_to_restored_link_clears_no_entry():
    fabric = load_fabric("fattree3 6")
    before = compute_routes(copy_without(fabric, get_isl_ports(fabric)[[40]]))
    phases = list(plan_write_phases(fabric, before.lfts, before, compute_routes(fabric, before)))
    assert phases
    for phase in phases:
        current_lfts = before.lfts.reshape(-1, 64, len(fabric.switches))[phase.blocks, :, phase.switches]
        assert not (phase.data == 255)[current_lfts != 255].any()


@pytest.mark.parametrize("spec", ["torus 4 4 3 2", "dragonfly 4 2 2"])
def test_link_ranks_persist_across_tree_link_failures_and_imports(spec):
    intact, routes = load_and_route(spec)
    fabric = intact
    rng = np.random.default_rng(4)
    for _ in range(25):
        assert routes.turn_model.position is None
        tree = get_link_ports(fabric, *np.nonzero(routes.turn_model.get_tree_links(routes.graph)))
        fabric = copy_without(fabric, [rng.choice(tree)])
        before = routes
        routes = compute_routes(fabric, before)
        assert (routes.lfts != before.lfts).mean() < 0.25
        tracer = ReferenceTracer(fabric)
        assert tracer.delivers_all_lids(routes.lfts)
        turns = np.argwhere(routes.turn_model.get_tree_turns(routes.graph)).tolist()
        assert not tracer.has_loop(
            routes.lfts, [(tracer.links[switch, in_port], (switch, out_port)) for switch, in_port, out_port in turns]
        )
        assert np.array_equal(import_routes(fabric, DEFAULT_CONFIG, fabric.present, routes.lfts).lfts, routes.lfts)


def test_new_link_gets_rank_and_changes_few_routes():
    intact = load_fabric("torus 4 4 3 2")
    before = compute_routes(copy_without(intact, get_isl_ports(intact)[[7]]))
    after = compute_routes(intact, before)
    assert before.turn_model.position is None
    assert 0 < (after.lfts != before.lfts).mean() < 0.1
    assert ReferenceTracer(intact).delivers_all_lids(after.lfts)
