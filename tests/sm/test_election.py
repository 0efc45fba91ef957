import asyncio
from dataclasses import replace

import pytest

from ibweave.config.configuration import Configuration
from ibweave.config.partitions import StaticGroup
from ibweave.ipoib.sa_client import SaClient, build_join_query
from ibweave.sim import checks
from ibweave.sim.devices.hardware import PortEvent
from ibweave.sim.network import forwarding
from ibweave.wire.sa import MCMemberRecord
from ibweave.wire.smp import LINK_LOCAL_PREFIX, PortState, SmpAttribute, SMState
from tests.support.subnet import Subnet, simulated

SECRETS = {"m_key": 0xA11CE, "m_key_protection_level": 2, "sm_key": 0x5EC2E7}


async def start_master_and_standby(topology="fattree2 4", standby_options=None, **options):
    subnet = await Subnet.bring_up(topology, sm_priority=5, perfmgr=False, **options)
    standby = subnet.start_sm("host7", perfmgr=False, **options | (standby_options or {}))
    await subnet.wait_until_idle(3)
    assert standby.status_publisher.current.state == SMState.STANDBY
    return subnet, subnet.instances[0], standby


async def measure_time_until_up(instance):
    start = asyncio.get_running_loop().time()
    async with asyncio.timeout(120):
        await instance.status_publisher.wait_until(lambda: instance.status_publisher.current.unresolved_faults == ())
    return asyncio.get_running_loop().time() - start


def get_port_guid(subnet, port):
    return int(subnet.sim.fabric.port_guid[subnet.sim.resolve_port(port)])


@simulated
async def test_new_sm_sends_no_set_under_existing_master():
    subnet = await Subnet.bring_up("fattree2 4", sm_priority=5, perfmgr=False)
    set_count = subnet.count_sets()
    second = subnet.start_sm("host7")
    await subnet.wait_until_idle(60)
    assert second.status_publisher.current.state == SMState.STANDBY
    assert second.status_publisher.current.master_guid == get_port_guid(subnet, "host0")
    assert subnet.count_sets() == set_count


@pytest.mark.parametrize(("priorities", "winner"), [((0, 3), 1), ((3, 0), 0), ((2, 2), 0)])
@pytest.mark.parametrize("head_start_s", [0, 0.001, 5])
@simulated
async def test_the_higher_priority_or_else_the_lower_guid_wins(priorities, winner, head_start_s):
    subnet = Subnet("fattree2 4")
    second = subnet.start_sm("host7", sm_priority=priorities[1])
    await asyncio.sleep(head_start_s)
    first = subnet.start_sm("host0", sm_priority=priorities[0])
    await subnet.wait_until_idle(5)
    assert subnet.master is (first, second)[winner]
    assert not subnet.check_invariants()
    assert subnet.get_port_info("host3").sm_lid == subnet.get_lid(("host0", "host7")[winner])


@pytest.mark.parametrize(
    ("stop_master", "within_s"),
    [
        (lambda subnet, master: asyncio.create_task(master.stop()), 0.1),
        (lambda subnet, master: master.kill(), 1.5),
        (lambda subnet, master: (master.kill(), subnet.sim.power_off("host0")), 2.5),
    ],
)
@pytest.mark.parametrize("keys", [{}, SECRETS])
@simulated
async def test_takeover_is_within_deadline_and_changes_no_lid_or_lft(stop_master, within_s, keys):
    subnet, master, standby = await start_master_and_standby(**keys)
    checks.forbid_loops(subnet.sim)
    events = []
    lft_set_count = subnet.count_sets(SmpAttribute.LINEAR_FORWARDING)
    lid = subnet.get_lid("host3")
    subnet.sim.add_event_listener("host3", events.append)
    stop_master(subnet, master)
    assert await measure_time_until_up(standby) < within_s
    assert not subnet.check_invariants("host7")
    assert (subnet.get_lid("host3"), subnet.count_sets(SmpAttribute.LINEAR_FORWARDING)) == (lid, lft_set_count)
    assert PortEvent.REREGISTER in events
    assert PortEvent.ACTIVE not in events


@simulated
async def test_unresponsive_master_is_replaced_after_polling_timeout():
    subnet, master, standby = await start_master_and_standby()
    master.port.freeze()
    assert 40 < await measure_time_until_up(standby) < 50
    master.port.unfreeze()
    await subnet.wait_until_idle(20)
    assert subnet.master is master
    assert subnet.get_port_info("host3").sm_lid == subnet.get_lid("host0")
    assert not subnet.check_invariants()


@simulated
async def test_standby_with_local_link_down_stays_standby():
    subnet, master, standby = await start_master_and_standby()
    subnet.sim.cut("host7")
    await asyncio.sleep(100)
    assert standby.status_publisher.current.state == SMState.STANDBY
    subnet.sim.connect_link("host7")
    await subnet.wait_until_idle(5)
    assert subnet.master is master
    assert not standby.find_log_lines("MASTER")


@simulated
async def test_link_failure_on_polling_route_causes_no_takeover():
    subnet, _, standby = await start_master_and_standby()
    subnet.sim.cut("leaf3:3")
    await subnet.wait_until_idle(10)
    assert standby.status_publisher.current.state == SMState.STANDBY
    assert not standby.find_log_lines("MASTER")


@simulated
async def test_issm_ports_with_sminfo_timeout_do_not_delay_master():
    subnet = Subnet("fattree2 4")
    for host in ("host3", "host6"):
        subnet.sim.add_unresponsive_sm(host)
    master = subnet.start_sm()
    assert await measure_time_until_up(master) < 1
    await asyncio.sleep(100)
    assert len(master.find_log_lines("IW401")) == 2
    subnet.sim.cut("leaf2:3")
    await asyncio.sleep(0.02)
    assert not subnet.check_invariants()


@pytest.mark.parametrize(
    ("master_options", "keyword"), [({"sm_key": 9}, "SM_Key"), ({"allowed_sm_guids": (1,)}, "allowed_sm_guids")]
)
@simulated
async def test_untrusted_sm_is_reported_and_receives_no_handover(master_options, keyword):
    subnet = await Subnet.bring_up("fattree2 4", **master_options)
    master = subnet.master
    untrusted = subnet.start_sm("host7", sm_priority=15)
    await subnet.wait_until_idle(30)
    assert subnet.master is master
    (line,) = master.find_log_lines("IW402")
    assert keyword in line
    assert '"host7"' in line
    await master.sm.step_down()
    assert untrusted.status_publisher.current.state == SMState.STANDBY


@simulated
async def test_manual_handover_to_lower_priority_sm_is_not_preempted():
    subnet, master, standby = await start_master_and_standby()
    assert await master.sm.hand_over() == get_port_guid(subnet, "host7")
    await subnet.wait_until_idle(60)
    assert subnet.master is standby
    standby.kill()
    assert await measure_time_until_up(master) < 2


@simulated
async def test_successor_has_lids_of_absent_hosts_and_drains():
    subnet = await Subnet.bring_up("fattree2 4", sm_priority=5)
    master = subnet.master
    lids = {host: subnet.get_lid(host) for host in ("host2", "host3")}
    for host in lids:
        subnet.sim.power_off(host)
    standby = subnet.start_sm("host7")
    await subnet.wait_until_idle(2)
    await master.service.runtime_config.add_drain(drain := (get_port_guid(subnet, "spine0"), 1))
    await master.sm.wait_until_replicated()
    master.kill()
    await measure_time_until_up(standby)
    for host in reversed(lids):
        subnet.sim.power_on(host)
        await subnet.wait_until_idle()
    assert {host: subnet.get_lid(host) for host in lids} == lids
    assert set(standby.service.runtime_config.drains) == {drain}


@simulated
async def test_new_m_key_is_replicated_before_it_locks_out_standby():
    subnet, master, standby = await start_master_and_standby(**SECRETS)
    config = master.sm.config
    master.sm.set_config(replace(config, options=replace(config.options, m_key=0xB0B)))
    await subnet.wait_until_idle(10)
    assert subnet.get_port_info("host3").m_key == 0xB0B
    assert standby.status_publisher.current.state == SMState.STANDBY
    assert any("m_key" in line for line in standby.find_log_lines("IW405"))
    master.kill()
    await measure_time_until_up(standby)
    assert not subnet.check_invariants("host7")


@simulated
async def test_state_is_not_replicated_to_standby_with_different_sa_key():
    subnet, master, standby = await start_master_and_standby(standby_options={"sa_key": 7})
    await master.service.runtime_config.add_drain((get_port_guid(subnet, "spine0"), 1))
    await subnet.wait_until_idle(2)
    assert not standby.service.runtime_config.drains
    assert any("sa_key" in line for line in standby.find_log_lines("IW405"))


@simulated
async def test_differing_configurations_are_reported():
    _, _, standby = await start_master_and_standby(standby_options={"subnet_timeout": 20})
    (line,) = standby.find_log_lines("IW405")
    assert "links" in line


@simulated
async def test_multicast_survives_takeover_and_stale_members_expire():
    subnet, master, standby = await start_master_and_standby()
    sim = subnet.sim
    group = StaticGroup.create_broadcast(0x7FFF)
    for host in ("host1", "host2", "host5"):
        client = SaClient(sim.attach(host), subnet.get_lid("host0"))
        response = await client.send_query(
            build_join_query(group.mgid, LINK_LOCAL_PREFIX << 64 | get_port_guid(subnet, host), group.pkey)
        )
    await subnet.wait_until_idle()

    def count_receivers():
        mlid = MCMemberRecord(response.records[0]).mlid
        return len(forwarding.trace_route(sim.hardware, sim.resolve_port("host1"), mlid, 0, 0xFFFF).arrivals)

    receiver_counts = {count_receivers()}
    sim.block_write_hooks.append(lambda *_: receiver_counts.add(count_receivers()))
    master.kill()
    await measure_time_until_up(standby)
    assert receiver_counts | {count_receivers()} == {2}
    await subnet.wait_until_idle(62)
    assert count_receivers() == 0


@simulated
async def test_sm_inactive_sends_no_set():
    subnet = Subnet("star 2")
    subnet.start_sm(config=Configuration.from_options(sm_inactive=True))
    await subnet.wait_until_idle(30)
    assert subnet.count_sets() == 0
    assert subnet.get_port_info("host1").state == PortState.INIT
