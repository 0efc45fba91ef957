"""Firmware that starts late, enforces table tops, or applies Sets partly."""

import asyncio

import pytest

from ibweave.wire.smp import PortState, SwitchInfo
from tests.sm.test_election import measure_time_until_up, start_master_and_standby
from tests.support.subnet import Subnet, simulated


@pytest.mark.parametrize("device", ["host0", "leaf0", "spine0", "leaf3", "host7"])
@pytest.mark.parametrize("stops_relaying", [False, True])
@simulated
async def test_standby_does_not_leave_standby_during_sma_pause(device, stops_relaying):
    subnet, _, standby = await start_master_and_standby()
    line_count = len(standby.log)
    subnet.sim.pause_sma(device, 8, stops_relaying)
    await asyncio.sleep(12)
    assert not [line for line in standby.log[line_count:] if "Entering" in line]


@pytest.mark.parametrize("fault", ["kill", "cut", "power_off_leaf"])
@pytest.mark.parametrize("delay_s", [0, 0.08, 0.16])
@simulated
async def test_failover_on_positive_evidence_takes_less_than_one_second(fault, delay_s):
    subnet, master, standby = await start_master_and_standby()
    await asyncio.sleep(delay_s)
    {
        "kill": master.kill,
        "cut": lambda: subnet.sim.cut("host0"),
        "power_off_leaf": lambda: subnet.sim.power_off("leaf0"),
    }[fault]()
    async with asyncio.timeout(1):
        await standby.status_publisher.wait_until(
            lambda: standby.status_publisher.current.unresolved_faults is not None
        )
    assert standby.is_master
    assert subnet.get_port_info("host5").sm_lid == subnet.get_lid("host7")


@simulated
async def test_armed_port_gets_operational_vls_of_its_active_peer():
    subnet = await Subnet.bring_up("star 3", perfmgr=False, max_op_vls=2)
    subnet.master.kill()
    subnet.sim.preset_port_info("host2", state=PortState.ARMED)
    await measure_time_until_up(subnet.start_sm(perfmgr=False, max_op_vls=4))
    ports = ("host2", subnet.sim.fabric.peer[subnet.sim.resolve_port("host2")])
    assert [subnet.get_port_info(port).operational_vls for port in ports] == [2, 2]


@simulated
async def test_enhanced_port0_keeps_its_operational_vls():
    fabric = Subnet("star 3").sim.fabric
    SwitchInfo.enhanced_port0.set_column(fabric.switch_info, 1)
    subnet = Subnet(fabric)
    await measure_time_until_up(subnet.start_sm(perfmgr=False))
    port_info = subnet.get_port_info(fabric.first_port[fabric.switches[0]])
    assert (port_info.state, port_info.operational_vls) == (PortState.ACTIVE, 1)


@pytest.mark.parametrize("delay_s", [70, 100])
@simulated
async def test_late_sma_is_configured_within_seconds(delay_s):
    subnet = Subnet("star 3")
    subnet.sim.pause_sma("host2", delay_s)
    subnet.start_sm(perfmgr=False)
    await asyncio.sleep(delay_s + 6)
    assert subnet.get_port_info("host2").state == PortState.ACTIVE
