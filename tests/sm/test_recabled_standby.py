"""A standby notices that its directed route to the master leads to another SM after recabling."""

from tests.support.subnet import Subnet, simulated


@simulated
async def test_a_reply_from_another_sm_is_not_taken_for_the_masters():
    subnet = Subnet("torus 3 1 1 1")
    for port, priority in (("host1", 5), ("host2", 1), ("sw0-0-0", 0)):
        standby = subnet.start_sm(port, sm_priority=priority, perfmgr=False)
        await subnet.wait_until_idle(1)
    sim = subnet.sim
    first, second = sim.resolve_port("sw0-0-0:2"), sim.resolve_port("sw0-0-0:3")
    first_peer, second_peer = sim.fabric.peer[[first, second]].tolist()
    sim.connect_link(first, second_peer)
    sim.connect_link(second, first_peer)
    await subnet.wait_until_idle(15)

    assert not standby.find_log_lines("IW405")
    assert not subnet.master.event_log.get_active_alarms()


@simulated
async def test_standby_rediscovers_when_its_route_leads_back_to_itself():
    subnet = await Subnet.bring_up("fattree2 4", sm_priority=5, perfmgr=False)
    subnet.start_sm("host7", perfmgr=False)
    await subnet.wait_until_idle(3)
    sim = subnet.sim
    host_link, uplink = sim.resolve_port("leaf3:2"), sim.resolve_port("leaf3:3")
    host_port, spine_port = sim.fabric.peer[[host_link, uplink]].tolist()
    sim.connect_link(host_link, spine_port)
    sim.connect_link(uplink, host_port)
    await subnet.wait_until_idle(15)

    assert not [alarm for instance in subnet.instances for alarm in instance.event_log.get_active_alarms()]
