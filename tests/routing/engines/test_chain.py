"""Engine lists, fallback, and the engines' input files."""

import re

import numpy as np
import pytest

from ibweave.fabric.name_lookup import find_port
from ibweave.fabric.source import load_fabric
from ibweave.routing.analysis.engine_comparison import compute_link_loads
from ibweave.routing.api import import_routes, plan_routes
from ibweave.routing.engines import updn
from ibweave.routing.model.result import RoutingError
from tests.routing.engines.support import (
    build_config,
    build_lft_files,
    copy_without,
    get_guid,
    get_switch_index,
    route_with_engines,
    trace_switch_names,
)
from tests.routing.support import ReferenceTracer, load_and_route

RING = "torus 5 1 1 1"


def test_each_rejecting_engine_reports_reason():
    routes = route_with_engines(load_fabric(RING), "ftree,minhop,dfsssp")
    ftree_warning, minhop_warning = routes.warnings
    assert routes.engine == "dfsssp"
    assert list(routes.rejections) == ["ftree", "minhop"]
    assert all(keyword in ftree_warning for keyword in ("ftree", "dfsssp", "fat tree"))
    assert "credit loop" in minhop_warning
    assert minhop_warning.count(" <-> ") == 5


def test_auto_is_fallback_unless_no_fallback_is_set():
    fabric = load_fabric(RING)
    assert route_with_engines(fabric, "minhop").engine == "auto"
    assert route_with_engines(fabric, "minhop,auto,no_fallback").engine == "auto"
    with pytest.raises(RoutingError, match=r"dnup.*fat tree.*minhop.*credit loop"):
        route_with_engines(fabric, "dnup,minhop,no_fallback")


def test_allow_credit_loops_accepts_loop_with_warning():
    fabric = load_fabric(RING)
    routes = route_with_engines(fabric, "minhop", allow_credit_loops=True)
    assert routes.engine == "minhop"
    assert ReferenceTracer(fabric).has_loop(routes.lfts)
    assert "allow_credit_loops" in routes.warnings[0]
    cut = copy_without(fabric, "sw0-0-0 sw1-0-0")
    repaired = route_with_engines(cut, "minhop", previous=routes, allow_credit_loops=True)
    assert ReferenceTracer(cut).delivers_all_lids(repaired.lfts)
    assert not repaired.warnings


def test_engine_exception_falls_back_to_next_engine(monkeypatch):
    monkeypatch.setattr(updn, "route_fat_tree", lambda request, name: [][0])
    fabric = load_fabric("fattree2 4")
    routes = plan_routes(fabric, build_config("ftree,updn"), fabric.present)
    assert [type(error) for _, error in routes.internal_errors] == [IndexError]
    assert routes.engine == "updn"
    assert "IndexError" in routes.warnings[0]


def test_rejecting_engine_is_retried_when_link_is_restored():
    intact = load_fabric("hyperx 5 5 1 1")
    degraded = copy_without(intact, "sw0-0-0 sw1-0-0", "sw2-2-0 sw2-3-0", "sw0-1-0 sw0-2-0", "sw3-3-0 sw4-3-0")
    fallback = route_with_engines(degraded, "dor")
    assert fallback.engine == "auto"
    assert route_with_engines(copy_without(degraded, "host3"), "dor", previous=fallback).warnings == fallback.warnings
    restored = route_with_engines(intact, "dor", previous=fallback)
    assert (restored.engine, restored.warnings) == ("dor", ())


def test_newly_configured_engine_replaces_imported_lfts():
    fabric, previous = load_and_route("fattree2 8")
    imported = import_routes(fabric, build_config("dor"), fabric.present, previous.lfts)
    assert {trace_switch_names(fabric, imported, "leaf0", f"host{i}")[0] for i in range(4, 32)} == {"spine0"}


def test_root_guids_determine_updown_direction():
    fabric = load_fabric("torus 6 1 1 1")
    for root, bottom in ((0, 3), (2, 5)):
        routes = route_with_engines(fabric, "updn", {"roots": [get_guid(fabric, f"host{root}")]})
        assert f"sw{bottom}-0-0" not in trace_switch_names(
            fabric, routes, f"sw{bottom - 1}-0-0", f"host{(bottom + 1) % 6}"
        )
    assert "root_guid_file" in route_with_engines(fabric, "updn", {"roots": [7]}).rejections["updn"]


def test_ids_order_switches_of_equal_depth():
    fabric = load_fabric(RING)
    for upper, detoured in (("sw2-0-0", 3), ("sw3-0-0", 2)):
        routes = route_with_engines(
            fabric, "updn", {"roots": [get_guid(fabric, "sw0-0-0")], "ids": {get_guid(fabric, upper): 1}}
        )
        assert f"sw{detoured}-0-0" not in trace_switch_names(
            fabric, routes, upper, "host4" if detoured == 3 else "host1"
        )


def test_routes_avoid_link_with_high_hop_weight():
    fabric = load_fabric("fattree2 4")
    routes = route_with_engines(fabric, "minhop", {"hop_weights": {(get_guid(fabric, "leaf0"), 3): 5}})
    assert {trace_switch_names(fabric, routes, "leaf0", f"host{i}")[0] for i in range(2, 8)} == {"spine1"}
    assert {trace_switch_names(fabric, routes, "leaf1", f"host{i}")[0] for i in range(4, 8)} == {"spine0", "spine1"}


def test_ignored_port_is_excluded_from_load_balancing():
    fabric = load_fabric("fattree2 8")
    ignored = [
        (get_guid(fabric, "leaf0"), 5),
        *((get_guid(fabric, "spine0"), port_number) for port_number in range(1, 9)),
    ]
    load = compute_link_loads(route_with_engines(fabric, "minhop", {"ignored_ports": ignored}))[
        get_switch_index(fabric, "leaf0")
    ]
    assert load[5] == load.sum()


def test_port_order_sets_dimension_order():
    fabric = load_fabric("hyperx 2 2 1 1")
    assert trace_switch_names(fabric, route_with_engines(fabric, "dor"), "sw0-0-0", "host3") == ["sw1-0-0", "sw1-1-0"]
    order = dict.fromkeys(fabric.node_guid[fabric.switches].tolist(), (3, 2))
    assert trace_switch_names(fabric, route_with_engines(fabric, "dor", {"port_order": order}), "sw0-0-0", "host3") == [
        "sw0-1-0",
        "sw1-1-0",
    ]


def test_ports_in_routing_order_file_are_routed_first():
    fabric = load_fabric("fattree2 8")
    first = [find_port(fabric, name) for name in ("host30", "host9")]
    routes = route_with_engines(fabric, "updn", {"routing_order": fabric.port_guid[first].tolist()})
    assert routes.host_order[:2].tolist() == first


@pytest.mark.parametrize("file_key", ["compute_nodes", "io_nodes"])
def test_compute_cas_are_routed_before_other_cas(file_key):
    fabric = load_fabric("fattree2 4 spine_hosts=4")
    ca_ports = fabric.get_ca_ports()
    assert route_with_engines(fabric, "ftree").host_order[:8].tolist() != ca_ports[:8].tolist()
    routes = route_with_engines(
        fabric, "ftree", {file_key: fabric.port_guid[ca_ports[8:] if file_key == "io_nodes" else ca_ports[:8]].tolist()}
    )
    assert routes.host_order[:8].tolist() == ca_ports[:8].tolist()


def test_file_engine_remaps_lids_and_restores_lfts_after_link_failure():
    fabric = load_fabric("fattree2 6")
    dumped = route_with_engines(fabric, "dor")
    end_ports = fabric.get_end_ports()
    files = build_lft_files(fabric, dumped)
    renumbered = fabric.copy()
    renumbered.lid[end_ports] = fabric.lid[end_ports][::-1]
    routes = route_with_engines(renumbered, "file", files)
    assert np.array_equal(routes.lfts[renumbered.lid[end_ports]], dumped.lfts[fabric.lid[end_ports]])

    cut = copy_without(renumbered, "leaf1 spine0")
    repaired = route_with_engines(cut, "file", files, routes)
    assert ReferenceTracer(cut).delivers_all_lids(repaired.lfts)
    assert "lfts_file" in repaired.notes[0]
    assert np.array_equal(route_with_engines(renumbered, "file", files, repaired).lfts, routes.lfts)
    assert re.search(r"lfts_file.* 0 ", route_with_engines(fabric, "file").rejections["file"])
