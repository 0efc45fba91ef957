"""Verification, routing metrics and LFT import, on handwritten LFTs."""

import numpy as np

from ibweave.fabric.builder import Builder
from ibweave.routing.api import import_routes
from ibweave.routing.deadlock.verify import find_multicast_loop, verify_lfts
from ibweave.routing.metrics import compute_metrics
from ibweave.routing.multicast import compute_tree_masks
from tests.routing.support import DEFAULT_CONFIG, ReferenceTracer, compute_routes, get_isl_ports, load_and_route


def build_lfts(routes, next_switch):
    """Return LFTs in which each switch forwards to `next_switch(switch, dest_switch)`."""
    lfts = routes.lfts.copy()
    for lid in np.flatnonzero(routes.destinations.switch >= 0):
        dest_switch = routes.destinations.switch[lid]
        for switch in set(range(lfts.shape[1])) - {dest_switch}:
            lfts[lid, switch] = routes.graph.remote_switch[switch].tolist().index(next_switch(switch, dest_switch))
    return lfts


def test_credit_loop_error_lists_its_links():
    fabric, routes = load_and_route("torus 4 1 1 1")
    clockwise = build_lfts(routes, lambda switch, dest_switch: (switch + 1) % 4)
    verification = verify_lfts(routes.graph, routes.destinations, clockwise)
    assert verification.delivers_all_lids
    assert len(verification.credit_loop) == 4
    assert all(fabric.format_port(port) in verification.format_errors(fabric) for port in get_isl_ports(fabric))
    assert import_routes(fabric, DEFAULT_CONFIG, fabric.present, clockwise) is None
    metrics = compute_metrics(routes.graph, routes.destinations, clockwise)
    assert (metrics.credit_loop, metrics.max_link_routes, metrics.mean_hops, metrics.unreachable) == (True, 6, 2, 0)


def test_credit_loop_among_switch_lids_fails_verification():
    _, routes = load_and_route("torus 4 1 1 1")
    lfts = build_lfts(routes, lambda switch, dest_switch: (switch + 1) % 4)
    lfts[routes.destinations.get_ca_lids()] = routes.lfts[routes.destinations.get_ca_lids()]
    assert not verify_lfts(routes.graph, routes.destinations, lfts).is_valid
    assert not compute_metrics(routes.graph, routes.destinations, lfts).credit_loop


def test_verifier_matches_reference_tracer_for_corrupted_entries():
    fabric, routes = load_and_route("fattree2 4")
    tracer = ReferenceTracer(fabric)
    for lid in fabric.lid[fabric.get_end_ports()[::4]]:
        for switch in tracer.switches:
            for port_number in (0, 1, 3, 4, 9, 255):
                lfts = routes.lfts.copy()
                lfts[lid, switch] = port_number
                verification = verify_lfts(routes.graph, routes.destinations, lfts)
                assert verification.delivers_all_lids == tracer.delivers_all_lids(lfts)
                assert (len(verification.credit_loop) > 0) == tracer.has_loop(lfts)
                assert verification.delivers_all_lids or f"LID {lid}" in verification.format_errors(fabric)


def test_multicast_tree_with_different_root_creates_credit_loop():
    fabric, routes = load_and_route("torus 6 1 1 1")
    ca_ports = fabric.get_ca_ports()
    other = fabric.copy()
    loops = []
    for shift in range(len(fabric.switches)):
        other.node_guid = fabric.node_guid.copy()
        other.node_guid[fabric.switches] = np.roll(fabric.node_guid[fabric.switches], shift)
        loops.append(
            len(
                find_multicast_loop(
                    routes.graph,
                    routes.verification,
                    [compute_tree_masks(other, compute_routes(other), ca_ports, ca_ports[:0])],
                )
            )
        )
    assert loops[0] == 0
    assert max(loops) == 6


def test_import_fills_missing_entries_and_keeps_others():
    fabric, routes = load_and_route("fattree3 4")
    current_lfts = routes.lfts.copy()
    spines = ~routes.link_load.traffic.is_leaf
    current_lfts[np.ix_(fabric.lid[fabric.first_port[fabric.switches[spines]]], spines)] = 255
    imported = import_routes(fabric, DEFAULT_CONFIG, fabric.present, current_lfts)
    assert ReferenceTracer(fabric).delivers_all_lids(imported.lfts)
    assert np.array_equal(
        imported.lfts[routes.destinations.get_ca_lids()], current_lfts[routes.destinations.get_ca_lids()]
    )
    assert import_routes(fabric, DEFAULT_CONFIG, fabric.present, np.full_like(current_lfts, 255)) is None


def test_dimension_order_lfts_are_imported_without_updown_order():
    builder = Builder()
    grid = [builder.add_switch(f"sw{i}").description for i in range(16)]
    for i, switch in enumerate(grid):
        builder.add_link(switch, builder.add_ca(f"host{i}").description)
        for other in [i - 1] * (i % 4 > 0) + [i - 4] * (i >= 4):
            builder.add_link(switch, grid[other])
    fabric = builder.build()
    current_lfts = build_lfts(
        compute_routes(fabric),
        lambda switch, dest_switch: (
            switch + (np.sign(dest_switch % 4 - switch % 4) or 4 * np.sign(dest_switch - switch))
        ),
    )
    imported = import_routes(fabric, DEFAULT_CONFIG, fabric.present, current_lfts)
    ca_ports = fabric.get_ca_ports()
    assert np.array_equal(imported.lfts, current_lfts)
    for cut in [[], *get_isl_ports(fabric)[:, None]]:
        degraded = fabric.copy()
        degraded.disconnect_ports(np.array(cut, np.int64))
        routes = compute_routes(degraded, imported)
        assert ReferenceTracer(degraded).delivers_all_lids(routes.lfts)
        assert not len(
            find_multicast_loop(
                routes.graph, routes.verification, [compute_tree_masks(degraded, routes, ca_ports, ca_ports[:0])]
            )
        )
