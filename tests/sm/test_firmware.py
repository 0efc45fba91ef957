"""Firmware that hangs, responds slowly or floods traps, in devices that keep forwarding traffic."""

import asyncio
from dataclasses import replace
from pathlib import Path

import pytest

from ibweave.config.configuration import Configuration
from ibweave.config.partitions import parse_partitions
from ibweave.routing.model.result import RoutingError
from ibweave.sim import checks
from ibweave.sm import route_worker
from ibweave.sm.state import fabric_state
from ibweave.wire.mad import Method
from ibweave.wire.smp import PortInfo, PortState, Smp, SmpAttribute, SwitchInfo
from tests.support.subnet import Subnet, simulated


def build_tenant_config(subnet, *hosts):
    guids = "".join(f", {subnet.sim.fabric.port_guid[subnet.sim.resolve_port(host)]:#x}=full" for host in hosts)
    text = f"Default=0x7fff: ALL=full; tenant=0x42: SELF=full{guids};"
    return replace(
        Configuration.from_options(perfmgr=False), partitions=parse_partitions(text, Path("partitions.conf"))
    )


def intercept_sets(subnet, node, attribute, handler):
    """Replace the SMA of `node` with `handler(serve, mad)` for Sets of `attribute`."""
    agent, ports = subnet.sim._sma, subnet.sim.hardware.get_node_ports(subnet.sim.resolve_node(node))
    handle_smp = agent.handle_smp

    def handle_intercepted(arrival, mad, *rest):
        if arrival in ports and (Smp(mad).method, Smp(mad).attribute) == (Method.SET, attribute):
            return handler(lambda mad: handle_smp(arrival, mad, *rest), mad)
        return handle_smp(arrival, mad, *rest)

    agent.handle_smp = handle_intercepted


async def measure_repair_time(subnet, port):
    loop = asyncio.get_running_loop()
    repair_count, start = subnet.master.status_publisher.current.repair_count, loop.time()
    subnet.sim.cut(port)
    async with asyncio.timeout(30):
        await subnet.master.status_publisher.wait_until(
            lambda: subnet.master.status_publisher.current.repair_count > repair_count
        )
    return loop.time() - start


@pytest.mark.parametrize("device", ["host5", "leaf2", "leaf0"])  # the SM is on leaf0
@simulated
async def test_hung_device_keeps_forwarding_and_needs_no_set_after_recovery(device):
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    master, set_count = subnet.master, subnet.count_sets()
    subnet.sim.hang_firmware(device)
    await subnet.wait_until_idle(200)
    assert not subnet.check_invariants()
    assert len(master.status_publisher.current.snapshot.fabric.get_ca_ports()) == 8
    (line,) = master.find_log_lines("IW223")
    assert f'"{device}"' in line
    assert len(master.find_log_lines("SUBNET PARTLY UP")) == 1

    subnet.sim.clear_faults(device)
    await subnet.wait_until_idle(70)
    assert master.status_publisher.current.unresolved_faults == ()
    assert subnet.count_sets() == set_count


@simulated
async def test_hung_spine_is_routed_around():
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    subnet.sim.hang_firmware("spine0")
    await subnet.wait_until_idle(30)
    assert subnet.master.find_log_lines("IW202")
    assert len(subnet.master.status_publisher.current.snapshot.fabric.get_present_switches()) == 5


@simulated
async def test_hung_leaf_is_quarantined_immediately_when_repair_needs_it():
    subnet = await Subnet.bring_up("fattree2 6", perfmgr=False)
    checks.forbid_loops(subnet.sim)
    subnet.sim.hang_firmware("leaf2")
    await subnet.wait_until_idle(25)
    subnet.sim.reboot("host16", 1)  # needs no Set on leaf2
    await subnet.wait_until_idle(10)
    assert not subnet.check_invariants()

    assert await measure_repair_time(subnet, "leaf4:5") < 0.05
    assert len(subnet.master.status_publisher.current.snapshot.fabric.get_ca_ports()) == 15
    assert '"leaf2"' in subnet.master.find_log_lines("IW202")[0]
    subnet.sim.clear_faults("leaf2")
    await subnet.wait_until_idle(70)
    assert not subnet.check_invariants()


@simulated
async def test_no_lft_write_closes_loop_through_hung_switch():
    subnet = await Subnet.bring_up("fattree3 4 2", perfmgr=False)
    checks.forbid_loops(subnet.sim)
    subnet.sim.hang_firmware("spine0-0")
    await subnet.wait_until_idle(30)
    assert subnet.master.find_log_lines("IW202")
    subnet.sim.clear_faults("spine0-0")
    await subnet.wait_until_idle(70)
    assert not subnet.check_invariants()


@simulated
async def test_takeover_closes_no_loop_through_hung_switch():
    subnet = await Subnet.bring_up("torus 3 2 1 1", perfmgr=False)
    checks.forbid_loops(subnet.sim)
    for device in ("host3", "sw2-1-0"):
        subnet.sim.hang_firmware(device)
    subnet.sim.cut("sw0-1-0:2")
    subnet.master.kill()
    subnet.start_sm(perfmgr=False)
    await subnet.wait_until_idle(20)
    assert subnet.master.find_log_lines("SUBNET PARTLY UP")
    assert not checks.find_credit_loop(subnet.sim)


@simulated
async def test_takeover_keeps_routes_to_hung_cas():
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    subnet.sim.hang_firmware("host3")
    subnet.sim.hang_firmware("host5")
    subnet.master.kill()
    subnet.start_sm(perfmgr=False)
    await subnet.wait_until_idle(20)
    assert subnet.master.find_log_lines("SUBNET PARTLY UP")
    assert not subnet.check_invariants()


@pytest.mark.parametrize("device", ["host5", "leaf2"])
@simulated
async def test_hung_device_recovers_after_reboot(device):
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    subnet.sim.hang_firmware(device)
    await subnet.wait_until_idle(300)
    subnet.sim.clear_faults(device)
    subnet.sim.reboot(device, 0.5)
    await subnet.wait_until_idle(3)
    assert not subnet.check_invariants()
    assert subnet.master.status_publisher.current.unresolved_faults == ()


@pytest.mark.parametrize("fault", ["silence", "ignore_sets"])
@simulated
async def test_ca_cannot_keep_partition_by_ignoring_sets(fault):
    subnet = Subnet("fattree2 4")
    subnet.start_sm(config=build_tenant_config(subnet, "host5", "host6"))
    await subnet.wait_until_idle()
    switch_port = int(subnet.sim.fabric.peer[subnet.sim.resolve_port("host5")])
    getattr(subnet.sim, fault)("host5")
    await subnet.wait_until_idle(30)
    config = build_tenant_config(subnet, "host5", "host6")
    subnet.master.sm.set_config(replace(config, options=replace(config.options, subnet_timeout=19)))
    await subnet.wait_until_idle(5)
    assert 0x8042 in subnet.sim.get_pkeys(switch_port)

    subnet.master.sm.set_config(build_tenant_config(subnet, "host6"))
    await subnet.wait_until_idle(1)
    assert 0x8042 not in subnet.sim.get_pkeys(switch_port)
    assert subnet.get_port_info(switch_port).enforce_inbound
    subnet.sim.clear_faults("host5")
    await subnet.wait_until_idle(70)
    assert 0x8042 not in subnet.sim.get_pkeys("host5")


@simulated
async def test_busy_switch_is_retried():
    subnet = await Subnet.bring_up("fattree2 6", perfmgr=False)
    subnet.sim.set_busy("leaf2", 0.1)
    subnet.sim.cut("leaf4:5")
    await subnet.wait_until_idle(0.5)
    assert not subnet.check_invariants()
    assert not subnet.master.find_log_lines("PARTLY")


@simulated
async def test_port_state_change_after_response_is_tolerated():
    subnet = Subnet("star 3")

    def delay_state_change(serve, mad):
        request = bytearray(mad)
        if PortInfo.state.add_byte_offset(Smp.payload.span.start).get(mad):
            asyncio.get_running_loop().call_later(0.02, serve, request)
            Smp.method.put(mad, Method.GET)
        return serve(mad)

    intercept_sets(subnet, "host2", SmpAttribute.PORT_INFO, delay_state_change)
    subnet.start_sm()
    await subnet.wait_until_idle(0.2)
    assert subnet.get_port_info("host2").state == PortState.ACTIVE
    assert not subnet.master.find_log_lines("PARTLY")


@simulated
async def test_timed_out_multicast_fdb_top_set_is_retried():
    subnet = Subnet("star 3")
    drops = iter(range(2))  # the first try and its first retry, which is all that is allowed here

    def drop_multicast_top(serve, mad):
        raises_top = SwitchInfo.multicast_top.add_byte_offset(Smp.payload.span.start).get(mad)
        return False if raises_top and next(drops, None) is not None else serve(mad)

    (switch,) = subnet.sim.fabric.switches
    intercept_sets(subnet, switch, SmpAttribute.SWITCH_INFO, drop_multicast_top)
    subnet.start_sm(transaction_retries=1)
    await subnet.wait_until_idle(5)
    assert SwitchInfo(subnet.sim.fabric.switch_info[switch]).multicast_top >= 0xC000
    assert not subnet.check_invariants()


@simulated
async def test_many_unresponsive_cas_delay_no_repair():
    subnet = Subnet("fattree2 16")
    for number in range(8, 120):
        subnet.sim.silence(f"host{number}")
    subnet.start_sm(perfmgr=False)
    await subnet.wait_until_idle(8)
    assert subnet.get_port_info("host127").state == PortState.ACTIVE
    for leaf in range(1, 9):
        assert await measure_repair_time(subnet, f"leaf{leaf}:16") < 0.05
        await asyncio.sleep(1.3)


@simulated
async def test_audit_of_slow_switch_does_not_block_master_loop():
    subnet = await Subnet.bring_up("fattree2 6", perfmgr=False, sweep_interval=2)
    subnet.sim.set_smp_delay("leaf2", 0.05)
    busy_count = 0
    for _ in range(2000):
        await asyncio.sleep(0.01)
        busy_count += subnet.master.status_publisher.is_busy
    assert busy_count < 10


@simulated
async def test_slow_cas_with_changing_node_descriptions_cannot_starve_repair():
    subnet = await Subnet.bring_up("fattree2 6", perfmgr=False)
    hosts = [subnet.sim.resolve_node(f"host{number}") for number in range(3, 9)]

    async def change_descriptions():
        for count in range(10_000):
            subnet.sim.set_smp_delay(host := hosts[count % len(hosts)], 0.15)
            subnet.sim.set_node_description(host, b"take %d" % count)
            await asyncio.sleep(0.02)

    change_task = asyncio.create_task(change_descriptions())
    await asyncio.sleep(3)
    subnet.sim.cut("leaf4:5")
    await asyncio.sleep(1.5)
    assert not subnet.check_invariants()
    change_task.cancel()
    await subnet.wait_until_idle(3)
    discovered = subnet.master.status_publisher.current.snapshot.fabric
    assert {subnet.sim.fabric.format_node(host) for host in hosts} <= set(
        map(discovered.format_node, range(discovered.node_count))
    )


@simulated
async def test_unresponsive_sm_that_toggles_is_sm_costs_one_timeout():
    subnet = await Subnet.bring_up("fattree2 6", perfmgr=False)
    subnet.sim.add_unresponsive_sm("host7")
    for leaf in (1, 3, 4):
        await asyncio.sleep(2)
        subnet.sim._get_dispatcher(subnet.sim.resolve_port("host7")).set_is_sm(False)
        await asyncio.sleep(2)
        subnet.sim.add_unresponsive_sm("host7")
        await asyncio.sleep(0.01)
        assert await measure_repair_time(subnet, f"leaf{leaf}:6") < 0.05
    assert subnet.master.find_log_lines("IW401")


@simulated
async def test_known_devices_are_managed_after_port_limit_is_reached(monkeypatch):
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    monkeypatch.setattr(fabric_state, "MAX_PORTS", 1)
    subnet.sim.reboot("leaf2")
    await subnet.wait_until_idle(30)
    assert not subnet.check_invariants()


@simulated
async def test_duplicate_guid_switch_is_rediscovered_after_accepted_one_reboots():
    subnet = Subnet("fattree2 4")
    subnet.sim.duplicate_guid("leaf3", "leaf2")
    subnet.start_sm(perfmgr=False)
    await subnet.wait_until_idle(5)
    subnet.sim.reboot("leaf2", 1)
    await subnet.wait_until_idle(130)
    assert len(subnet.master.status_publisher.current.snapshot.fabric.get_ca_ports()) == 6


@simulated
async def test_isl_moved_to_ca_port_without_trap_is_not_a_duplicate_guid():
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    subnet.sim.drop_traps()
    subnet.sim.connect_link("leaf2:1", subnet.sim.fabric.peer[subnet.sim.resolve_port("leaf2:4")])
    subnet.sim.cut("leaf2:4")
    await subnet.wait_until_idle(15)
    assert not subnet.master.find_log_lines("IW207")
    assert not subnet.check_invariants()


@simulated
async def test_work_deferred_by_routing_failure_completes_once_routing_succeeds(monkeypatch):
    def raise_routing_error(*_):
        raise RoutingError("not this fabric")

    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    await subnet.master.stop()
    with monkeypatch.context() as patch:
        patch.setattr(route_worker, "_compute_routes", raise_routing_error)
        successor = subnet.start_sm("host7", perfmgr=False)
        await subnet.wait_until_idle(5)
    assert successor.find_log_lines("IW302")
    subnet.sim.cut("leaf1:4")
    await subnet.wait_until_idle(15)
    assert {subnet.get_port_info(host).sm_lid for host in subnet.sim.fabric.get_ca_ports()} == {subnet.get_lid("host7")}
