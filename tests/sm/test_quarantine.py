"""A faulty device is quarantined and logged once, and does not block the rest of the subnet."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibweave.sim import checks
from ibweave.sim.timing import Timing
from ibweave.wire.mad import MadClass, Method
from ibweave.wire.smp import NodeInfo, PortInfo, PortState, Smp, SmpAttribute, SwitchInfo, Trap
from ibweave.wire.umad import Header
from tests.support.subnet import Subnet, simulated


def get_working_hosts(subnet):
    """Return the Active hosts that have routes to and from the SM's port."""
    sim = subnet.sim
    sm_port = subnet.sim.fabric.origin
    unreachable_ports = {
        port for pair in checks.find_unreachable_pairs(sim, limit=10**6) if sm_port in pair for port in pair
    } - {sm_port}
    hosts = [port for port in sim.fabric.get_ca_ports() if subnet.get_port_info(port).state == PortState.ACTIVE]
    return {sim.fabric.format_node(sim.fabric.port_node[port]) for port in hosts if port not in unreachable_ports}


def get_hosts_except(*hosts, count=8):
    return {f"host{number}" for number in range(count)} - set(hosts)


async def start_with_fault(fault, topology="fattree2 4", **options):
    subnet = Subnet(topology)
    fault(subnet.sim)
    subnet.start_sm(perfmgr=False, **options)
    await subnet.wait_until_idle(200)
    return subnet


def get_only_log_line(subnet, code):
    (line,) = [line for line in subnet.master.log if line.startswith(code)]
    return line


@pytest.mark.parametrize(
    ("fault", "code", "names", "unreachable_hosts"),
    [
        (lambda sim: sim.silence("host5"), "IW202", ['"leaf2"', "port 2"], ["host5"]),
        (lambda sim: sim.ignore_sets("host5"), "IW203", ['"host5"', '"leaf2"'], ["host5"]),
        (lambda sim: sim.ignore_sets("spine0"), "IW203", ['"spine0"', '"leaf0"'], []),
        (lambda sim: sim.drop_attribute("spine1", SmpAttribute.LINEAR_FORWARDING), "IW203", ['"spine1"'], []),
        (
            lambda sim: sim.drop_attribute("spine1", SmpAttribute.PORT_INFO),
            "IW202",
            ["0x0002c90200000003", '"leaf'],
            [],
        ),
        (lambda sim: sim.reject("leaf3", SmpAttribute.LINEAR_FORWARDING), "IW204", ['"leaf3"'], ["host6", "host7"]),
        (
            lambda sim: sim.reject("host5", SmpAttribute.PORT_INFO, PortInfo.lid),
            "IW204",
            ['"host5"', '"leaf2"'],
            ["host5"],
        ),
        (lambda sim: sim.preset_m_key("host5", protection=1), "IW206", ['"host5"', '"leaf2"'], ["host5"]),
        (lambda sim: sim.preset_m_key("host5", protection=2), "IW202", ['"leaf2"', "M_Key"], ["host5"]),
        (lambda sim: sim.duplicate_guid("host5", "host2"), "IW207", ['"leaf1"', '"leaf2"'], ["host5"]),
        (lambda sim: sim.duplicate_guid("leaf3", "leaf2"), "IW207", ['"spine0"'], ["host6", "host7"]),
        (lambda sim: sim.duplicate_guid("spine1", "spine0"), "IW207", ['"leaf'], []),
    ],
)
@simulated
async def test_faulty_device_is_quarantined_logged_once_and_released_after_recovery(
    fault, code, names, unreachable_hosts
):
    subnet = await start_with_fault(fault)
    assert get_working_hosts(subnet) == get_hosts_except(*unreachable_hosts)
    line = get_only_log_line(subnet, code)
    assert all(name in line for name in names), line
    assert len(subnet.master.find_log_lines("SUBNET PARTLY UP")) == 1
    assert not subnet.master.find_log_lines("SUBNET UP")
    assert len(subnet.master.log) == 4, subnet.master.log
    assert not checks.find_credit_loop(subnet.sim)

    if subnet.sim._sma.faults:
        for node in list(subnet.sim._sma.faults):
            subnet.sim.clear_faults(node)
        await subnet.wait_until_idle(130)
        assert not subnet.check_invariants()
        assert subnet.master.status_publisher.current.unresolved_faults == ()


@pytest.mark.parametrize(
    "fault",
    [
        lambda sim: sim.reject("host5", SmpAttribute.PORT_INFO, PortInfo.client_reregister),
        lambda sim: sim.reject("spine0", SmpAttribute.PORT_INFO, PortInfo.vl_stall_count),
        lambda sim: sim.reject("spine0", SmpAttribute.SWITCH_INFO, SwitchInfo.multicast_top),
        lambda sim: sim.reject("spine0", SmpAttribute.MULTICAST_FORWARDING),
    ],
)
@simulated
async def test_rejected_optional_feature_does_not_block_bring_up(fault):
    subnet = await start_with_fault(fault)
    assert not checks.inactive_ports(subnet.sim)
    assert get_working_hosts(subnet) == get_hosts_except()
    assert get_only_log_line(subnet, "IW205")
    assert subnet.master.find_log_lines("SUBNET UP")


@simulated
async def test_an_unprotected_foreign_m_key_is_read_and_replaced():
    subnet = await start_with_fault(lambda sim: sim.preset_m_key("host5", protection=0))
    assert not subnet.check_invariants()
    assert subnet.get_port_info("host5").m_key == 0


@simulated
async def test_loopback_plug_excludes_no_host():
    subnet = await start_with_fault(lambda sim: sim.connect_link("leaf1:4", "leaf1:4"))
    assert get_working_hosts(subnet) == get_hosts_except()
    assert '"leaf1"' in get_only_log_line(subnet, "IW208")
    assert subnet.master.find_log_lines("SUBNET UP")


@simulated
async def test_duplicate_lid_is_reassigned_and_both_ports_are_logged():
    subnet = await Subnet.bring_up("fattree2 4")
    await subnet.master.stop()
    subnet.sim.preset_port_info("host6", lid=(lid := subnet.get_lid("host3")))
    subnet.start_sm(memory=subnet.instances[0].memory)
    await subnet.wait_until_idle()
    assert not subnet.check_invariants()
    assert subnet.get_lid("host3") == lid
    assert all(name in get_only_log_line(subnet, "IW213") for name in ('"host3"', '"host6"'))


@simulated
async def test_switch_that_ignores_sets_does_not_block_repair():
    subnet = await Subnet.bring_up("fattree2 6")
    checks.forbid_loops(subnet.sim)
    subnet.sim.ignore_sets("spine0")
    subnet.sim.cut("leaf3:4")
    await subnet.wait_until_idle(1)
    assert get_working_hosts(subnet) == get_hosts_except(count=18)
    assert '"spine0"' in get_only_log_line(subnet, "IW203")


@simulated
async def test_flapping_link_is_dampened():
    subnet = await Subnet.bring_up("fattree2 6")
    for _ in range(40):
        subnet.sim.cut("leaf2:5")
        await asyncio.sleep(0.5)
        subnet.sim.connect_link("leaf2:5")
        await asyncio.sleep(1.5)
        assert not checks.find_unreachable_pairs(subnet.sim)
    assert subnet.master.status_publisher.current.repair_count <= 3
    assert all(name in get_only_log_line(subnet, "IW209") for name in ('"leaf2"', '"spine1"'))
    assert len(subnet.master.log) < 35
    await subnet.wait_until_idle(200)
    assert not [entry for entry in subnet.master.event_log.get_active_alarms() if entry.code.number < 600]


@pytest.mark.parametrize("after_s", [0.0005 * step for step in range(1, 30, 2)])
@simulated
async def test_switch_reboot_during_bring_up(after_s):
    subnet = Subnet("fattree2 4")
    checks.forbid_loops(subnet.sim)
    subnet.start_sm()
    await asyncio.sleep(after_s)
    subnet.sim.reboot("spine0")
    await subnet.wait_until_idle(12)
    assert not subnet.check_invariants()


@simulated
async def test_links_swapped_after_discovery_cause_no_forwarding_loop():
    subnet = Subnet("fattree2 4", timing=Timing(training_s=0))
    sim = subnet.sim
    loops = []

    master = subnet.start_sm()
    while master.status_publisher.current.stage != "Setting ports":
        await asyncio.sleep(1e-5)
    ports = sim.resolve_port("leaf2:2"), sim.resolve_port("leaf2:3")
    for port, remote in zip(ports, sim.fabric.peer[list(ports)].tolist()[::-1], strict=True):
        sim.connect_link(port, remote)
    while master.status_publisher.current.unresolved_faults != ():
        await asyncio.sleep(1e-4)
        loops += checks.find_forwarding_loops(sim)
    assert not loops
    assert not subnet.check_invariants()


@simulated
async def test_trap_storm_does_not_delay_repair():
    subnet = await Subnet.bring_up("fattree2 6", perfmgr=False)
    subnet.sim.start_trap_storm("leaf4", 100, 30)
    await asyncio.sleep(5)
    requests = subnet.master.sm.smp_counters.requests
    subnet.sim.cut("leaf2:5")
    await asyncio.sleep(0.02)
    assert not subnet.check_invariants()
    await asyncio.sleep(30)
    assert '"leaf4"' in get_only_log_line(subnet, "IW215")
    assert subnet.sim.census[Method.TRAP_REPRESS, SmpAttribute.NOTICE] >= 2900
    assert subnet.master.sm.smp_counters.requests - requests < 3000


@simulated
async def test_local_link_failure_and_recovery():
    subnet = await Subnet.bring_up("fattree2 4")
    master = subnet.master
    lids = subnet.sim.fabric.lid.copy()
    await asyncio.sleep(3)  # between two sweeps, so that only the heartbeat can notice
    subnet.sim.cut("host0")
    for delay_s in (1.5, 30):
        await asyncio.sleep(delay_s)
        assert len(master.find_log_lines("IW222")) == 1
    subnet.sim.connect_link("host0")
    await subnet.wait_until_idle(2)
    assert not subnet.check_invariants()
    assert (subnet.sim.fabric.lid == lids).all()
    assert not master.event_log.get_active_alarms()


@simulated
async def test_deep_fabric_with_node_info_timeout_and_invalid_linear_fdb_top():
    def inject_faults(sim):
        sim.drop_attribute("host8", SmpAttribute.NODE_INFO)
        for switch in ("sw3", "sw9"):
            sim.preset_lft_top(switch, 0xC000)

    subnet = await start_with_fault(inject_faults, "line 10")
    assert get_working_hosts(subnet) == get_hosts_except("host8", count=10)
    assert '"sw8"' in get_only_log_line(subnet, "IW202")
    assert ["0xc000" in line for line in subnet.master.find_log_lines("IW219")] == [True, True]
    assert set(SwitchInfo.linear_top.get_column(subnet.sim.fabric.switch_info[subnet.sim.fabric.switches])) == {19}


@simulated
async def test_spurious_send_errors_during_host_reboot_count_as_no_loss():
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    subnet.master.port.spurious_error_count = 1000
    subnet.sim.reboot("host5", 0.01)
    await subnet.wait_until_idle(0.1)
    assert subnet.master.port.spurious_error_count < 1000
    assert subnet.master.sm.smp_counters.losses == 0
    assert not subnet.check_invariants()


@simulated
async def test_trap_from_local_port_with_source_lid_0_is_repressed():
    subnet = await Subnet.bring_up("fattree2 4")
    trap = Smp.pack(
        base_version=1, mad_class=1, class_version=1, method=Method.TRAP, attribute=SmpAttribute.NOTICE, tid=77
    )
    repress_count = subnet.sim.census[Method.TRAP_REPRESS, SmpAttribute.NOTICE]
    line_count = len(subnet.master.log)
    subnet.master.sm._handle_request(Header(agent=1, lid=0).pack() + trap)
    await subnet.wait_until_idle()
    assert subnet.sim.census[Method.TRAP_REPRESS, SmpAttribute.NOTICE] == repress_count + 1
    assert len(subnet.master.log) == line_count


@pytest.mark.parametrize("field", [NodeInfo.node_type, NodeInfo.port_count, NodeInfo.node_guid])
@simulated
async def test_invalid_node_info_is_quarantined(field):
    subnet = await start_with_fault(lambda sim: field.put(sim.fabric.node_info[sim.resolve_node("host5")].data, 0))
    assert '"leaf2"' in get_only_log_line(subnet, "IW211")
    assert subnet.get_port_info("host6").state == PortState.ACTIVE


@given(
    st.lists(
        st.tuples(
            st.sampled_from([Method.GET, Method.SET, Method.TRAP, Method.TRAP_REPRESS]),
            st.sampled_from([SmpAttribute.NOTICE, SmpAttribute.SM_INFO, 0xFFFF]),
            st.sampled_from([0, 1, 2, 0x69000000, 0x69000001, 0xFFFFFFFF]),
            st.sampled_from([0, 1, 3, 8, 0xFFFF]),
            st.sampled_from(Trap),
            st.binary(min_size=58, max_size=58),
            st.sampled_from([24, 70, 256]),
        ),
        max_size=20,
    )
)
def test_arbitrary_incoming_smps_leave_subnet_up(requests):
    @simulated
    async def send_requests():
        subnet = await Subnet.bring_up("star 3", perfmgr=False, sm_key=0x51DE_F00D)
        for method, attribute, modifier, lid, trap, details, length in requests:
            payload = int.from_bytes(b"\x81\0\0\1" + trap.to_bytes(2) + details)
            smp = Smp.pack(base_version=1, mad_class=MadClass.LID_ROUTED, class_version=1, method=method)
            smp = Smp(smp).replace(attribute=attribute, modifier=modifier, payload=payload)
            subnet.master.sm._handle_request(Header(agent=1, lid=lid).pack() + smp[:length])
        await subnet.wait_until_idle()
        assert subnet.master.status_publisher.current.unresolved_faults == ()

    send_requests()
