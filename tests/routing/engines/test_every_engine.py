"""Invariants of every engine on any topology, after any sequence of changes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ibweave.config import value_parsers
from ibweave.fabric.source import load_fabric
from ibweave.routing.api import import_routes, plan_routes
from ibweave.routing.engines.registry import ENGINES
from ibweave.routing.model.switch_graph import pad_to_shape
from ibweave.routing.multicast import compute_tree_masks
from ibweave.routing.update.write_order import plan_write_phases
from tests.routing.engines.support import (
    build_config,
    build_lft_files,
    build_torus_files,
    can_deadlock,
    get_guid,
    route_with_engines,
)
from tests.routing.support import TOPOLOGIES, FaultGenerator, ReferenceTracer, load_and_route, seeds
from tests.routing.test_random_failures import write_block_by_block

TORI = ["torus 5 1 1 1", "torus 4 3 1 1", "torus 5 4 1 1", "torus 3 3 2 1", "torus 1 5 3 1"]
every_engine = pytest.mark.parametrize("engine", ENGINES)


def draw_fault_generator(engine, data):
    spec = data.draw(st.sampled_from(TORI if engine == "torus-2QoS" else [*TOPOLOGIES, "torus 6 3 1 1"]))
    fabric = load_fabric(spec)
    files = {}
    if engine == "torus-2QoS":
        files = build_torus_files(spec)
    elif engine == "file":
        files = build_lft_files(*load_and_route(spec))
    elif engine in ("updn", "ftree"):
        files = {"roots": data.draw(st.lists(st.sampled_from(fabric.node_guid.tolist()), max_size=4))}
    return FaultGenerator(
        spec, data.draw(seeds), build_config(engine, files, nue_max_num_vls=data.draw(st.integers(0, 2)))
    )


def test_configuration_accepts_exactly_the_registered_engines():
    assert set(ENGINES) == set(value_parsers.ENGINES)


@every_engine
@settings(max_examples=12)
@given(data=st.data())
def test_routes_deliver_and_cannot_deadlock_during_lft_writes(engine, data):
    faults = draw_fault_generator(engine, data)
    for fabric, usable, before, routes in faults.generate_history(3):
        assert not [reason for reason in routes.rejections.values() if "internal error" in reason]
        assert ReferenceTracer(fabric, usable).delivers_all_lids(routes.lfts)
        assert not can_deadlock(fabric, routes)
        current_lfts = pad_to_shape(before.lfts, routes.lfts.shape, 255).copy()
        if routes.turn_model and before.turn_model:
            write_block_by_block(fabric, current_lfts, before, routes, faults.rng)
        elif not routes.turn_model:  # the LFTs are a subset of the old entries, and later of the new entries
            old = current_lfts.copy()
            present = ReferenceTracer(fabric).switches
            for phase in plan_write_phases(fabric, current_lfts, before, routes):
                for switch, block, entries in zip(*phase, strict=True):
                    current_lfts[block * 64 :][:64, switch] = entries
                    assert any(
                        ((current_lfts == version) | (current_lfts == 255))[:, present].all()
                        for version in (old, routes.lfts)
                    )
            assert np.array_equal(current_lfts[:, present], routes.lfts[:, present])


@every_engine
@settings(max_examples=5)
@given(data=st.data())
def test_import_keeps_lfts_and_sls(engine, data):
    faults = draw_fault_generator(engine, data)
    fabric, usable = faults.build_fabric()
    routes = plan_routes(fabric, faults.config, usable)
    imported = import_routes(fabric, faults.config, usable, routes.lfts)
    assert imported.engine in (routes.engine, engine)
    assert not list(plan_write_phases(fabric, routes.lfts, None, imported))
    assert imported.count_sl_changes(routes) == 0


@pytest.mark.parametrize(
    ("engine", "spec"),
    [
        *((engine, "fattree3 4") for engine in ENGINES if engine != "torus-2QoS"),
        *((engine, "fattree3 6 cut=0.03") for engine in ("updn", "dnup", "ftree", "nue", "dfsssp")),
        *((engine, "torus 6 5 1 1") for engine in ("dfsssp", "lash", "torus-2QoS")),
        ("dor", "hyperx 3 3 2 1"),
    ],
)
def test_engine_uses_shortest_paths_on_supported_topology(engine, spec):
    fabric = load_fabric(spec)
    files = (
        build_torus_files(spec)
        if engine == "torus-2QoS"
        else build_lft_files(*load_and_route(spec))
        if engine == "file"
        else {}
    )
    if engine == "updn" and "cut" not in spec:
        files = {"roots": [get_guid(fabric, f"core{i}-{j}") for i in range(2) for j in range(2)]}
    routes = route_with_engines(fabric, engine, files)
    tracer = ReferenceTracer(fabric)
    ca_ports = fabric.get_ca_ports()
    assert (routes.engine, routes.warnings) == (engine, ())
    assert not can_deadlock(fabric, routes)

    dest_switches = {port: switch for (switch, _), port in tracer.end_ports.items() if port in ca_ports}
    for port, dest_switch in dest_switches.items():
        distance = routes.graph.compute_distances(np.array([dest_switch]))
        assert all(
            len(tracer.trace_path(routes.lfts[fabric.lid[port]], switch)[0]) == distance[switch]
            for switch in dest_switches.values()
        )
    reached, _ = tracer.trace_multicast(compute_tree_masks(fabric, routes, ca_ports, ca_ports[:0]), ca_ports[0])
    assert sorted(reached) == ca_ports[1:].tolist()
