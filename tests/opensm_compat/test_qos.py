from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ibweave.config.configuration import Configuration
from ibweave.fabric.builder import Builder
from ibweave.fabric.per_port import PerPort
from ibweave.sim import checks
from ibweave.sim.clock import run_virtual
from ibweave.sm import route_worker
from ibweave.wire.mad import Mad
from ibweave.wire.smp import SmpAttribute, SwitchInfo
from ibweave.wire.umad import HEADER_SIZE, Header
from tests.support.subnet import Subnet, simulated

SL2VL_ATTRIBUTE, VLARB_ATTRIBUTE = SmpAttribute.SL_TO_VL, SmpAttribute.VL_ARBITRATION
SL2VL = (0, 1, 2, 3, 4, 5, 6, 7, 7, 6, 5, 4, 3, 2, 15, 0)
QOS = {"qos": True, "qos_sl2vl": SL2VL, "qos_vlarb_low": ((0, 9), (1, 8), (5, 7)), "qos_vlarb_high": ((2, 6),)}


def build_mixed_fabric(all_ports_sets=True):
    """Build a fabric with every kind of port, and links of eight, two and one VLs."""
    builder = Builder()
    builder.add_switch("left", ports=6, enhanced=True)
    builder.add_switch("right", ports=6)
    for name, vls in (("wide", 8), ("narrow", 2), ("single", 1)):
        builder.add_ca(name, vls=vls)
    builder.add_router("router")
    builder.add_ca("far")
    for local, remote in (("wide", "left"), ("narrow", "left"), ("single", "left"), ("left", "right")):
        builder.add_link(local, remote)
    builder.add_link("router", "right")
    builder.add_link("far", "right")
    fabric = builder.build()
    SwitchInfo.optimized_sl_to_vl.set_column(fabric.switch_info, all_ports_sets)
    return fabric


def get_sl2vl_tables(subnet, port):
    """Return the distinct SL2VL tables of an output port, over all its inputs."""
    sim, port = subnet.sim, subnet.sim.resolve_port(port)
    inputs = len(sim.hardware.get_node_ports(sim.fabric.port_node[port])) if sim.fabric.is_switch_port(port) else 1
    return {sim.tables.get_sl2vl_table(number, port).hex() for number in range(inputs)}


def get_vlarb_entries(subnet, port, block):
    data = subnet.sim.tables.vlarb_tables.get(subnet.sim.resolve_port(port), {}).get(block, b"")
    return [(vl, weight) for vl, weight in zip(data[::2], data[1::2], strict=True) if weight]


async def reload_options(subnet, **options):
    subnet.sim.census.clear()
    subnet.master.service.set_config(Configuration.from_options(**options))
    await subnet.wait_until_idle()


@simulated
async def test_nothing_is_written_while_qos_is_off():
    subnet = await Subnet.bring_up(build_mixed_fabric(), qos_sl2vl=SL2VL, qos_high_limit=9)
    assert (
        subnet.count_sets(SL2VL_ATTRIBUTE)
        == subnet.count_sets(VLARB_ATTRIBUTE)
        == subnet.get_port_info("wide").vl_high_limit
        == 0
    )


@pytest.mark.parametrize("all_ports_sets", [True, False])
@simulated
async def test_each_port_kind_gets_its_tables_within_its_vl_count(all_ports_sets):
    overrides = {
        "qos_rtr_sl2vl": (3,),
        "qos_sw0_sl2vl": (1, 1),
        "qos_ca_vlarb_high": ((3, 1),),
        "qos_swe_high_limit": 6,
    }
    subnet = Subnet(build_mixed_fabric(all_ports_sets))
    subnet.sim.preset_port_info("left:0", operational_vls=4)  # the SM leaves it unchanged on enhanced port 0
    subnet.start_sm(**QOS, **overrides, qos_high_limit=2)
    await subnet.wait_until_idle()
    assert (
        get_sl2vl_tables(subnet, "wide")
        == get_sl2vl_tables(subnet, "left:1")
        == get_sl2vl_tables(subnet, "right:1")
        == {"01234567765432f0"}
    )
    assert get_sl2vl_tables(subnet, "narrow") == get_sl2vl_tables(subnet, "left:2") == {"01010101101010f0"}
    assert get_sl2vl_tables(subnet, "single") == get_sl2vl_tables(subnet, "left:3") == {"00000000000000f0"}
    assert get_sl2vl_tables(subnet, "router") == {"3000000000000000"}
    assert get_sl2vl_tables(subnet, "left:0") == {"1100000000000000"}
    assert [get_vlarb_entries(subnet, port, 1) for port in ("wide", "narrow", "single")] == [
        [(0, 9), (1, 8), (5, 7)],
        [(0, 9), (1, 8), (1, 7)],
        [],
    ]
    assert [get_vlarb_entries(subnet, port, 3) for port in ("wide", "left:1", "left:0")] == [
        [(3, 1)],
        [(2, 6)],
        [(2, 6)],
    ]
    assert [subnet.get_port_info(port).vl_high_limit for port in ("wide", "left:1", "left:0", "single")] == [2, 6, 2, 0]
    assert not subnet.check_invariants()
    assert not subnet.master.find_log_lines("IW")

    snapshot = subnet.master.status_publisher.current.snapshot
    assert snapshot.sl_to_vl[snapshot.local_port].hex() == "01234567765432f0"
    assert snapshot.vl_arbitration[snapshot.local_port][128:130] == bytes([3, 1])


@pytest.mark.parametrize("options", [QOS, {"routing_engine": ("dfsssp",)}])
@simulated
async def test_audit_restores_drifted_sl2vl_table(options):
    subnet = await Subnet.bring_up("torus 5 5 1 1", perfmgr=False, **options)
    written = get_sl2vl_tables(subnet, "sw1-1-0:2")
    subnet.sim.tables.sl2vl_tables[subnet.sim.resolve_port("sw1-1-0:2")] = bytes.fromhex("7777777777777777")
    await subnet.wait_until_idle(200)
    assert get_sl2vl_tables(subnet, "sw1-1-0:2") == written
    (line,) = subnet.master.find_log_lines("IW218")
    assert '"sw1-1-0"' in line
    assert "port 2" in line
    assert "VL" in line


@simulated
async def test_reload_that_changes_sls_logs_warning():
    subnet = await Subnet.bring_up("torus 5 5 1 1")
    await reload_options(subnet, routing_engine=("dfsssp",))
    assert any("dfsssp" in line and "SL" in line for line in subnet.master.find_log_lines("IW301"))


@pytest.mark.parametrize(("shape", "warnings"), [("torus 5 5 1 1", 1), ("fattree2 4", 0)])
@simulated
async def test_restart_that_may_change_sls_logs_warning(shape, warnings):
    subnet = await Subnet.bring_up(shape, routing_engine=("dfsssp",))
    assert not subnet.master.find_log_lines("IW301")
    await subnet.master.stop()
    restarted = subnet.start_sm(routing_engine=("dfsssp",))
    await subnet.wait_until_idle(1)
    assert sum("dfsssp" in line and "SL" in line for line in restarted.find_log_lines("IW301")) == warnings
    assert restarted.find_log_lines("SUBNET UP")


@simulated
async def test_max_vls_restricts_traffic_to_lowest_vls():
    subnet = await Subnet.bring_up(build_mixed_fabric(), **QOS, qos_max_vls=4, qos_ca_max_vls=2)
    assert get_sl2vl_tables(subnet, "left:1") == {"01230123321032f0"}
    assert get_sl2vl_tables(subnet, "wide") == {"01010101101010f0"}
    assert get_vlarb_entries(subnet, "left:1", 1) == [(0, 9), (1, 8), (1, 7)]


@simulated
async def test_vlarb_tables_are_truncated_to_port_capacity():
    subnet, table = Subnet(build_mixed_fabric()), tuple((index % 8, index + 1) for index in range(64))
    subnet.sim.preset_port_info("far", vl_arbitration_low_cap=64, vl_arbitration_high_cap=0)
    subnet.start_sm(qos=True, qos_vlarb_low=table)
    await subnet.wait_until_idle()
    assert get_vlarb_entries(subnet, "far", 1) + get_vlarb_entries(subnet, "far", 2) == list(table)
    assert get_vlarb_entries(subnet, "wide", 1) == list(table[:8])
    assert not subnet.master.find_log_lines("IW")


@simulated
async def test_switch_gets_sl2vl_tables_in_one_set():
    subnet = await Subnet.bring_up("fattree2 8", **QOS)
    assert subnet.count_sets(SL2VL_ATTRIBUTE) == len(subnet.sim.fabric.get_end_ports())


@simulated
async def test_reload_writes_only_changes():
    subnet = await Subnet.bring_up(build_mixed_fabric(), **QOS)
    await reload_options(subnet, **QOS, sweep_interval=20)
    assert (subnet.count_sets(SL2VL_ATTRIBUTE), subnet.count_sets(VLARB_ATTRIBUTE)) == (0, 0)
    await reload_options(subnet, **QOS, qos_rtr_vlarb_high=((1, 1),))
    assert (subnet.count_sets(SL2VL_ATTRIBUTE), subnet.count_sets(VLARB_ATTRIBUTE)) == (0, 1)
    await reload_options(subnet, **QOS, qos_rtr_vlarb_high=((1, 1),), qos_swe_sl2vl=(5,))
    assert subnet.count_sets(SL2VL_ATTRIBUTE) == 4 + 1, "the ports in use on `left` differ, so each gets its own Set"
    assert get_sl2vl_tables(subnet, "left:1") == get_sl2vl_tables(subnet, "right:2") == {"5000000000000000"}
    assert get_sl2vl_tables(subnet, "left:2") == {"1000000000000000"}

    await reload_options(subnet)
    assert get_sl2vl_tables(subnet, "wide") == get_sl2vl_tables(subnet, "right:2") == {"0123456701234567"}


@simulated
async def test_rebooted_devices_get_their_tables_again():
    subnet = await Subnet.bring_up(build_mixed_fabric(), **QOS)
    for node in ("right", "narrow"):
        subnet.sim.reboot(node)
    await subnet.wait_until_idle(3)
    assert get_sl2vl_tables(subnet, "right:3") == {"01234567765432f0"}
    assert get_vlarb_entries(subnet, "narrow", 3) == [(0, 6)]


@pytest.mark.parametrize("fault", ["reject", "drop_attribute"])
@simulated
async def test_device_that_rejects_qos_tables_is_reported_once_and_stays_in_subnet(fault):
    subnet = Subnet(build_mixed_fabric())
    for attribute in (SL2VL_ATTRIBUTE, VLARB_ATTRIBUTE):
        getattr(subnet.sim, fault)("right", attribute)
    master = subnet.start_sm(**QOS)
    await subnet.wait_until_idle()
    subnet.sim.reboot("far")
    await subnet.wait_until_idle(60)
    (line,) = master.find_log_lines("IW230")
    assert '"right"' in line
    assert "SL2VL" in line
    assert "VL arbitration" in line
    assert get_sl2vl_tables(subnet, "far") == {"01234567765432f0"}
    assert not subnet.check_invariants()
    assert master.status_publisher.current.unresolved_faults == ()


@pytest.mark.parametrize("long_timeout", [200, 1000])
@simulated
async def test_an_all_ports_set_gets_the_long_timeout(long_timeout):
    subnet = await Subnet.bring_up("star 4", long_transaction_timeout=long_timeout)
    sent, send = [], subnet.master.sm._channel.send
    subnet.master.sm._channel.send = lambda packet: (sent.append(packet), send(packet))
    await reload_options(subnet, **QOS, long_transaction_timeout=long_timeout)
    timeouts = {
        Mad(packet[HEADER_SIZE:]).modifier: Header.from_packet(packet).timeout_ms
        for packet in sent
        if Mad(packet[HEADER_SIZE:]).attribute == SL2VL_ATTRIBUTE
    }
    assert timeouts == {0x30000: long_timeout, 0: 200}


@pytest.fixture
def multi_vl_engine(monkeypatch):
    """Routes whose VL, out of any switch port, is the input port number modulo 2."""
    compute_routes = route_worker._compute_routes

    def compute_multi_vl_routes(fabric, *arguments):
        by_input = PerPort(fabric.port_count, b"")
        ports = np.arange(fabric.port_count)
        by_input[ports[fabric.end_port_of != ports]] = b"".join(bytes([0x11 * (number % 2)]) * 8 for number in range(7))
        routes = compute_routes(fabric, *arguments).result
        return route_worker.VerifiedRoutes(fabric, replace(routes, vl_count=2, sl_to_vl=by_input))

    monkeypatch.setattr(route_worker, "_compute_routes", compute_multi_vl_routes)


@pytest.mark.parametrize("options", [{}, QOS])
@simulated
async def test_routing_engine_vls_take_precedence_and_need_no_qos(multi_vl_engine, options):
    subnet = await Subnet.bring_up(build_mixed_fabric(), **options)
    isl_port = subnet.sim.resolve_port("left:4")
    assert [subnet.sim.tables.get_vl(number, isl_port, 14) for number in range(7)] == [0, 1, 0, 1, 0, 1, 0]
    assert {0, 1} <= {vl for block in (1, 3) for vl, _ in get_vlarb_entries(subnet, isl_port, block)}


@simulated
async def test_switch_that_rejects_routed_sl2vl_table_carries_no_traffic(multi_vl_engine):
    subnet = Subnet(build_mixed_fabric())
    subnet.sim.reject("right", SL2VL_ATTRIBUTE)
    master = subnet.start_sm()
    await subnet.wait_until_idle()
    assert any("SL2VL" in line for line in master.find_log_lines("IW204"))
    assert [subnet.get_port_info(port).state for port in ("narrow", "right:1")] == [4, 3]  # Armed passes no data


@simulated
async def test_master_sm_sl_follows_route_sl_with_multiple_vls():
    subnet = await Subnet.bring_up("torus 5 5 1 1", routing_engine=("lash",), sm_sl=9)
    fabric, snapshot = subnet.sim.fabric, subnet.master.status_publisher.current.snapshot
    port_by_guid = dict(zip(snapshot.fabric.port_guid.tolist(), range(snapshot.fabric.port_count), strict=True))

    def get_path_sl(source, target):
        ports = (port_by_guid[int(fabric.port_guid[port])] for port in (source, target))
        return snapshot.routes.get_path_sl(snapshot.fabric, *ports)

    sm_sls = [subnet.get_port_info(port).sm_sl for port in fabric.get_end_ports()]
    assert sm_sls == [get_path_sl(port, fabric.origin) for port in fabric.get_end_ports()]
    assert len(set(sm_sls)) > 1
    assert checks.find_problems(subnet.sim, path_sl=np.vectorize(get_path_sl)) == []

    await reload_options(subnet, sm_sl=9)
    assert {subnet.get_port_info(port).sm_sl for port in fabric.get_end_ports()} == {9}
    assert not subnet.check_invariants()


SL2VL_TABLES = st.tuples(*[st.integers(0, 14)] * 16)


@settings(max_examples=12)
@given(st.lists(st.tuples(SL2VL_TABLES, SL2VL_TABLES), min_size=2, max_size=3), st.booleans())
def test_reloads_converge_to_same_tables_as_fresh_start(steps, all_ports_sets):
    async def apply_and_read_tables(steps):
        configs = [
            {"qos": True, "qos_sl2vl": default_table, "qos_sw0_sl2vl": overrides} for default_table, overrides in steps
        ]
        subnet = await Subnet.bring_up(build_mixed_fabric(all_ports_sets), **configs[0])
        for options in configs[1:]:
            await reload_options(subnet, **options)
        return [get_sl2vl_tables(subnet, port) for port in (*subnet.sim.fabric.get_linked_ports(), "left:0")]

    assert run_virtual(apply_and_read_tables(steps)) == run_virtual(apply_and_read_tables(steps[-1:]))
