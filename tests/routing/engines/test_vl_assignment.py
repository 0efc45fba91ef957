"""Multi-VL engines, VL verification, and its comparison with ibdmchk."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibweave.config.options import Options
from ibweave.config.partitions import parse_partitions
from ibweave.exporters.opensm_dumps import write_dumps
from ibweave.fabric.name_lookup import find_port
from ibweave.fabric.source import load_fabric
from ibweave.ipoib.sa_client import SaClient, build_path_query
from ibweave.routing.api import plan_routes
from ibweave.routing.deadlock.verify_vls import find_vl_credit_loop
from ibweave.routing.metrics import compute_metrics
from ibweave.sim import checks
from ibweave.wire.sa import PathRecord
from ibweave.wire.smp import PortInfo
from tests.routing.engines.support import (
    build_config,
    build_torus_files,
    can_deadlock,
    copy_without,
    route_with_engines,
    trace_switch_names,
)
from tests.routing.support import ReferenceTracer, count_blocks_to_write, seeds
from tests.support.snapshots import build_snapshot
from tests.support.subnet import Subnet, simulated

TORUS = "torus 6 5 1 1"


def build_engine_files(engine, spec=TORUS):
    return build_torus_files(spec) if engine == "torus-2QoS" else {}


@given(st.sampled_from(["dfsssp", "torus-2QoS"]), seeds, st.integers(0, 30))
def test_verifier_matches_reference_checker_for_corrupted_sls(engine, seed, corrupted_count):
    fabric = load_fabric("torus 5 3 1 1")
    rng = np.random.default_rng(seed)
    routes = route_with_engines(fabric, engine, build_engine_files(engine, "torus 5 3 1 1"))
    sl = routes.vl_assignment.sl.copy()
    sources, others = rng.integers(len(sl), size=(2, corrupted_count))
    sl[sources, others] = sl[others, sources] = 0
    plan = routes.vl_assignment._replace(sl=np.minimum(sl, sl.T))
    loop = find_vl_credit_loop(routes.graph, routes.lfts, plan, routes.multicast_tree)
    assert bool(len(loop)) == can_deadlock(fabric, replace(routes, vl_assignment=plan))


@pytest.mark.parametrize("engine", ["dfsssp", "torus-2QoS"])
def test_isl_operational_vls_or_max_op_vls_limit_vl_count(engine):
    fabric = load_fabric(TORUS)
    files = build_engine_files(engine)
    assert re.search(r"max_op_vls.* 1$", route_with_engines(fabric, engine, files, max_op_vls=1).rejections[engine])
    port_info = fabric.port_info[fabric.get_ca_ports()]
    PortInfo.operational_vls.set_column(port_info, 1)
    fabric.port_info[fabric.get_ca_ports()] = port_info
    assert route_with_engines(fabric, engine, files).engine == engine
    port = find_port(fabric, "sw2-2-0:3")
    PortInfo.operational_vls.set_column(fabric.port_info[port : port + 1], 1)
    reason = route_with_engines(fabric, engine, files).rejections[engine]
    assert fabric.format_link(port) in reason
    assert reason.endswith(" 1")


def test_nue_succeeds_with_any_vl_limit():
    fabric = load_fabric(TORUS)
    routes = [
        route_with_engines(fabric, "nue", nue_max_num_vls=max_vls, max_op_vls=code)
        for max_vls, code in ((1, 5), (0, 5), (8, 1))
    ]
    assert [(result.engine, result.vl_count > 1) for result in routes] == [
        ("nue", False),
        ("nue", True),
        ("nue", False),
    ]


def test_lash_uses_no_vl_below_lash_start_vl():
    fabric = load_fabric("torus 5 1 1 1")
    routes = route_with_engines(fabric, "lash", lash_start_vl=3)
    assert set(routes.sl_to_vl[find_port(fabric, "sw0-0-0:2")].hex()) <= set("34567")
    assert not can_deadlock(fabric, routes)
    assert re.search(r"lash_start_vl\D*8", route_with_engines(fabric, "lash", lash_start_vl=8).rejections["lash"])


@pytest.mark.parametrize("engine", ["dfsssp", "torus-2QoS"])
def test_host_reboot_changes_no_lft_block_or_sl(engine):
    fabric = load_fabric(TORUS)
    files = build_engine_files(engine)
    routes = route_with_engines(fabric, engine, files)
    after_removal = route_with_engines(copy_without(fabric, "host7"), engine, files, routes)
    restored = route_with_engines(fabric, engine, files, after_removal)
    assert (
        count_blocks_to_write(fabric, routes, after_removal)
        == count_blocks_to_write(fabric, after_removal, restored)
        == 0
    )
    assert restored.count_sl_changes(routes) == 0


def test_link_failure_changes_only_sls_of_rerouted_paths_and_warns():
    fabric = load_fabric("random 30 4 1")
    routes = route_with_engines(fabric, "dfsssp")
    cut = copy_without(fabric, f"sw0 {trace_switch_names(fabric, routes, 'sw0', 'host9')[0]}")
    repaired = route_with_engines(cut, "dfsssp", previous=routes)
    tracer = ReferenceTracer(fabric)
    changed = np.argwhere(routes.vl_assignment.sl != repaired.vl_assignment.sl).tolist()
    assert re.search(rf"SL.* {len(changed) // 2} pairs", repaired.notes[0])
    for pair in changed:
        paths = [
            (lid, local)
            for local, remote in (pair, pair[::-1])
            for lid in np.flatnonzero(routes.destinations.switch == remote)
        ]
        assert any(
            tracer.trace_path(routes.lfts[lid], local) != tracer.trace_path(repaired.lfts[lid], local)
            for lid, local in paths
        )


@pytest.mark.parametrize("spec", [TORUS, "torus 4 4 1 1", "torus 1 4 5 1", "torus 3 3 4 1"])
def test_torus_keeps_sls_after_any_switch_or_link_failure(spec):
    fabric = load_fabric(spec)
    files = build_torus_files(spec)
    routes = route_with_engines(fabric, "torus-2QoS", files)
    names = list(map(fabric.format_node, fabric.switches))
    links = [
        f"{names[switch]} {names[remote]}"
        for switch, row in enumerate(routes.graph.remote_switch)
        for remote in row
        if remote > switch
    ]
    for i, failed in enumerate(names + links[::3]):
        degraded = copy_without(fabric, failed)
        repaired = route_with_engines(degraded, "torus-2QoS,no_fallback", files, routes)
        assert repaired.count_sl_changes(routes) == 0
        if i % 9 == 0:
            assert ReferenceTracer(degraded).delivers_all_lids(repaired.lfts)
            assert not can_deadlock(degraded, repaired)


def test_path_turns_early_before_missing_corner_switch():
    fabric = copy_without(load_fabric(TORUS), "sw3-1-0")
    routes = route_with_engines(fabric, "torus-2QoS", build_torus_files(TORUS))
    assert trace_switch_names(fabric, routes, "sw1-1-0", "host18") == ["sw2-1-0", "sw2-2-0", "sw3-2-0", "sw3-3-0"]


@pytest.mark.parametrize("origin", list(itertools.product((0, 4), (1, 3), (0,))))
def test_seeds_with_equivalent_datelines_give_same_sls(origin):
    fabric = load_fabric(TORUS)
    routes = route_with_engines(
        copy_without(fabric, "sw0-0-0", "sw2-2-0 sw3-2-0"), "torus-2QoS,no_fallback", build_torus_files(TORUS, origin)
    )
    assert routes.count_sl_changes(route_with_engines(fabric, "torus-2QoS", build_torus_files(TORUS))) == 0


def test_mesh_needs_one_vl_and_invalid_torus_config_is_reported():
    mesh = copy_without(load_fabric("torus 3 3 1 1"), *(f"sw0-{i}-0 sw2-{i}-0" for i in range(3)))
    mesh = copy_without(mesh, *(f"sw{i}-0-0 sw{i}-2-0" for i in range(3)))
    routes = route_with_engines(
        mesh, "torus-2QoS,no_fallback", build_torus_files("torus 3 3 1 1", kind="mesh"), max_op_vls=1
    )
    assert not ReferenceTracer(mesh).has_loop(routes.lfts)
    fabric = load_fabric(TORUS)
    assert "6 x 5 x 1" in route_with_engines(fabric, "torus-2QoS", build_torus_files(TORUS, kind="mesh")).warnings[0]
    assert "torus_config" in route_with_engines(fabric, "torus-2QoS").rejections["torus-2QoS"]


def test_fallback_to_auto_preserves_torus_sls():
    fabric = load_fabric(TORUS)
    files = build_torus_files(TORUS)
    routes = route_with_engines(fabric, "torus-2QoS", files)
    broken = copy_without(fabric, "sw1-1-0 sw2-1-0", "sw3-1-0 sw4-1-0")
    fallback = route_with_engines(broken, "torus-2QoS", files, routes)
    assert fallback.engine == "auto"
    assert "partitioned" in fallback.rejections["torus-2QoS"]
    assert not can_deadlock(broken, fallback)
    restored = route_with_engines(fabric, "torus-2QoS", files, fallback)
    assert (restored.engine, restored.warnings, fallback.count_sl_changes(routes)) == ("torus-2QoS", (), 0)


def test_multicast_group_on_unsafe_sl_causes_warning():
    fabric = load_fabric(TORUS)
    partitions = parse_partitions("Default=0x7fff, ipoib, sl=1 : ALL=full ;", "p", Options(qos=True))
    routes = plan_routes(fabric, replace(build_config("lash"), partitions=partitions), fabric.present)
    assert re.search(r"Multicast.*SL 1\b", routes.notes[0])


@pytest.mark.parametrize("engine", ["dfsssp", "torus-2QoS"])
@simulated
async def test_programmed_tables_with_path_record_sls_cannot_deadlock(engine):
    spec = "torus 5 3 1 1"
    subnet = await Subnet.bring_up(spec, build_config(engine, build_engine_files(engine, spec)))
    sim = subnet.sim
    fabric = subnet.sim.fabric
    client = SaClient(sim.attach("host1"), subnet.get_lid(fabric.origin))

    async def check_invariants():
        end_ports = [port for port in fabric.get_end_ports().tolist() if checks.get_reachable_ports(sim)[port]]
        sls = np.zeros((fabric.port_count,) * 2, np.int64)
        for pair in itertools.combinations(end_ports, 2):
            response = await client.send_query(
                build_path_query(*(0xFE80 << 112 | int(fabric.port_guid[port]) for port in pair))
            )
            sls[pair] = sls[pair[::-1]] = PathRecord(response.records[0]).sl
        assert subnet.master.status_publisher.current.snapshot.routes.engine == engine
        assert checks.find_problems(sim, path_sl=lambda sources, targets: sls[sources, targets]) == []

    await check_invariants()
    assert checks.find_credit_loop(sim)
    sim.power_off("sw3-1-0")
    await subnet.wait_until_idle(1.5)
    await check_invariants()


@pytest.mark.parametrize(
    ("engine", "spec", "has_loop"),
    [
        ("minhop", "torus 5 5 1 1", True),
        ("dor", "torus 6 1 1 1", True),
        ("sssp", "random 20 4 2", True),
        ("minhop", "fattree3 4", False),
        ("dor", "hyperx 3 3 1 1", False),
        ("updn", "fattree3 6 cut=0.1", False),
        ("nue", "dragonfly 4 1 2", False),
    ],
)
def test_ibdmchk_agrees_with_the_verifier(reference_tools, tmp_path, engine, spec, has_loop):
    fabric = load_fabric(spec)
    routes = route_with_engines(fabric, f"{engine},no_fallback", allow_credit_loops=True)
    write_dumps(build_snapshot(fabric, routes), tmp_path)
    files = [tmp_path / name for name in ("opensm-subnet.lst", "opensm.fdbs", "opensm.mcfdbs")]
    report = reference_tools.run("ibdmchk", "-a", "-s", files[0], "-f", files[1], "-m", files[2]).stdout
    assert ("-E- credit loops in routing" in report, "no credit loops found" in report) == (has_loop, not has_loop)
    assert (
        bool(len(routes.verification.credit_loop))
        == compute_metrics(routes.graph, routes.destinations, routes.lfts).credit_loop
        == has_loop
    )
