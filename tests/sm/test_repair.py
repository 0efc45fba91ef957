import asyncio

import numpy as np
import pytest

from ibweave.sim import checks
from ibweave.wire.smp import PortState, SmpAttribute
from tests.support.subnet import Subnet, simulated

SMALL_TREE = "fattree2 6 spine_hosts=1"


def count_routes_through(subnet, port):
    port = subnet.sim.resolve_port(port)
    lft = subnet.sim.tables.forwarding[int(subnet.sim.fabric.port_node[port])].lft
    end_ports = subnet.sim.fabric.get_end_ports()
    return sum(lft[lid] == subnet.sim.fabric.port_number[port] for lid in subnet.sim.fabric.lid[end_ports])


@simulated
async def test_each_link_failure_is_repaired():
    subnet = await Subnet.bring_up(SMALL_TREE, perfmgr=False)
    sim, fabric = subnet.sim, subnet.sim.fabric
    checks.forbid_loops(sim)
    for port in np.flatnonzero(fabric.peer > np.arange(fabric.port_count)):
        if fabric.origin not in (port, fabric.peer[port]):
            sim.cut(port)
            await subnet.wait_until_idle(1.1)  # a trap that is lost on the cut cable itself is sent again
            assert not subnet.check_invariants(), fabric.format_port(port)
            sim.connect_link(port)
            await subnet.wait_until_idle(2)
            assert not subnet.check_invariants(), fabric.format_port(port)


@simulated
async def test_each_switch_failure_is_repaired():
    subnet = await Subnet.bring_up(SMALL_TREE, perfmgr=False)
    checks.forbid_loops(subnet.sim)
    for switch in subnet.sim.fabric.switches:
        subnet.sim.power_off(switch)
        await asyncio.sleep(1.5)
        if switch != subnet.sim.resolve_node("leaf0"):  # the SM's switch
            assert not subnet.check_invariants()
        subnet.sim.power_on(switch)
        await subnet.wait_until_idle(70)
        assert not subnet.check_invariants()
    assert len(subnet.master.find_log_lines("IW201: Switch")) + len(subnet.master.find_log_lines("IW224:")) >= 8


@simulated
async def test_link_failure_costs_few_smps_and_names_both_ends():
    subnet = await Subnet.bring_up("fattree3 8", perfmgr=False)
    traffic = subnet.master.sm.smp_counters
    bring_up_smp_count = traffic.requests
    subnet.sim.cut("leaf3-1:6")
    await subnet.wait_until_idle(0.01)
    assert not subnet.check_invariants()
    assert traffic.requests - bring_up_smp_count < bring_up_smp_count / 30
    assert traffic.losses == 0
    (line,) = subnet.master.find_log_lines("IW201")
    assert '"leaf3-1"' in line
    assert '"spine3-1"' in line


@simulated
async def test_restored_link_gets_routes_only_when_active_and_stable():
    subnet = await Subnet.bring_up("fattree2 8")
    original_count = count_routes_through(subnet, "leaf2:6")
    subnet.sim.cut("leaf2:6")
    await subnet.wait_until_idle()
    subnet.sim.connect_link("leaf2:6")
    await subnet.wait_until_idle(0.5)
    assert subnet.get_port_info("leaf2:6").state == PortState.ACTIVE
    assert count_routes_through(subnet, "leaf2:6") == 0
    await subnet.wait_until_idle(1)
    assert count_routes_through(subnet, "leaf2:6") >= original_count - 2
    assert not subnet.master.event_log.get_active_alarms()


@simulated
async def test_new_ca_is_configured_and_reboot_costs_no_lft_set():
    subnet = Subnet("fattree2 4")
    subnet.sim.power_off("host5")
    subnet.start_sm()
    await subnet.wait_until_idle()
    subnet.sim.power_on("host5")
    await subnet.wait_until_idle()
    assert not subnet.check_invariants()
    lid, block_count = subnet.get_lid("host5"), subnet.count_sets(SmpAttribute.LINEAR_FORWARDING)
    subnet.sim.reboot("host5", 1)
    await subnet.wait_until_idle(2)
    assert not subnet.check_invariants()
    assert (subnet.get_lid("host5"), subnet.count_sets(SmpAttribute.LINEAR_FORWARDING)) == (lid, block_count)


@simulated
async def test_burst_of_link_failures_is_one_repair():
    subnet = await Subnet.bring_up("fattree2 8")
    for leaf in range(1, 7):
        subnet.sim.cut(f"leaf{leaf}:{5 + leaf % 4}")
    await subnet.wait_until_idle(2)
    assert not subnet.check_invariants()
    assert subnet.master.status_publisher.current.repair_count == 1


@simulated
async def test_light_sweep_compensates_for_lost_trap():
    subnet = await Subnet.bring_up("fattree2 4")
    subnet.sim.drop_traps()
    subnet.sim.cut("leaf2:3")
    await subnet.wait_until_idle(5)
    assert subnet.check_invariants()
    await subnet.wait_until_idle(10)
    assert not subnet.check_invariants()


@pytest.mark.parametrize(
    "tamper",
    [
        lambda subnet: subnet.sim.corrupt_lft_entry("leaf3", subnet.get_lid("host0"), 1),
        lambda subnet: subnet.sim.preset_port_info("host6", lid=999),
        lambda subnet: subnet.sim.preset_lft_top("spine1", 2),
    ],
)
@simulated
async def test_audit_repairs_configuration_drift(tamper):
    subnet = await Subnet.bring_up("fattree2 4")
    lid = subnet.get_lid("host6")
    tamper(subnet)
    assert subnet.check_invariants()
    await subnet.wait_until_idle(35)
    assert not subnet.check_invariants()
    assert subnet.get_lid("host6") == lid
    assert len(subnet.master.find_log_lines("IW218")) == 1


@simulated
async def test_back_to_back_hosts_recover_with_no_trap():
    subnet = await Subnet.bring_up("pair")
    subnet.sim.reboot("host1", 0.2)
    await subnet.wait_until_idle(3)
    assert not subnet.check_invariants()


@simulated
async def test_drained_link_carries_no_routes_unless_it_is_the_only_path():
    subnet = await Subnet.bring_up("fattree2 4")
    leaf = int(subnet.sim.fabric.node_guid[subnet.sim.resolve_node("leaf1")])
    subnet.master.sm.set_drained_ports(frozenset({(leaf, 3)}))
    await subnet.master.sm.wait_until_idle()
    assert count_routes_through(subnet, "leaf1:3") == 0
    subnet.sim.cut("leaf1:4")
    await subnet.wait_until_idle(1.5)
    assert not subnet.check_invariants()
