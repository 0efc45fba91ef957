"""Repeated replacement of nodes by nodes with new GUIDs."""

import asyncio
from itertools import count

import pytest

from ibweave.api.topology_view import LinkTracker, TopologyView
from ibweave.config.configuration import Configuration
from ibweave.config.partitions import StaticGroup, parse_partitions
from ibweave.ipoib.sa_client import SaQuery, build_join_query
from ibweave.sm.state import fabric_state, node_pool
from ibweave.wire.mad import Method
from ibweave.wire.sa import SaAttribute, ServiceRecord
from ibweave.wire.smp import NodeInfo, SmpAttribute, Trap
from tests.sa.test_events import build_subscription
from tests.sa.test_subnet import Host
from tests.support.subnet import Subnet, simulated

ABSENCE_S = 20.0
BROADCAST = StaticGroup.create_broadcast(0x7FFF).mgid
NEW_GUIDS = count(0xAA00_0000_0000_0000, 0x100)


@pytest.fixture(autouse=True)
def reduce_reuse_margins(monkeypatch):
    monkeypatch.setattr(node_pool, "MIN_ABSENCE_S", ABSENCE_S)
    monkeypatch.setattr(node_pool, "MIN_SPARE_PORTS", 0)
    monkeypatch.setattr(node_pool, "SPARE_FRACTION", 0)


async def replace_node(subnet, name, absence_s=ABSENCE_S + 5):
    """Power the node off, and on again with new GUIDs after `absence_s`."""
    sim = subnet.sim
    guid = next(NEW_GUIDS)
    node = sim.resolve_node(name)
    sim.power_off(node)
    await subnet.wait_until_idle(absence_s)
    sim.fabric.node_guid[node] = guid
    NodeInfo.node_guid.put(sim.fabric.node_info[node].data, guid)
    for number, port in enumerate(sim.hardware.get_node_ports(node)):
        if sim.fabric.port_guid[port]:
            sim.fabric.port_guid[port] = guid + number
    sim.power_on(node)
    await subnet.wait_until_idle(3)


def find_index(subnet, name):
    """Return the SM's index of the end port of the node `name`, or None."""
    fabric = subnet.master.status_publisher.current.snapshot.fabric
    guid = subnet.sim.fabric.port_guid[subnet.sim.resolve_port(name)]
    return next((port for port in fabric.get_end_ports().tolist() if fabric.port_guid[port] == guid), None)


def get_sizes(subnet):
    snapshot = subnet.master.status_publisher.current.snapshot
    files = {name: subnet.master.memory[name].count("\n") for name in ("guid2lid", "guid2mkey")}
    return snapshot.fabric.port_count, snapshot.routes.lfts.shape, snapshot.routes.top_lid, files


@pytest.mark.parametrize("engine", [(), ("updn",), ("dfsssp",)])
@simulated
async def test_replacing_hosts_and_switches_keeps_all_sizes_and_memberships(engine):
    subnet = await Subnet.bring_up("fattree2 4", m_key=0x1234, routing_engine=engine)
    listener = Host(subnet, subnet.sim.resolve_port("host2"))
    assert not (await listener.client.send_query(build_join_query(BROADCAST, listener.gid, 0xFFFF))).status
    for name in ("host5", "spine1"):  # the first replacement of each kind may still append a node
        await replace_node(subnet, name)
    await subnet.wait_until_idle(5)
    expected_sizes = get_sizes(subnet)
    lid = subnet.get_lid("host2")
    for name in ["host5", "spine1", "host7", "leaf3"] * 2:
        await replace_node(subnet, name)
        await subnet.wait_until_idle(5)
        assert find_index(subnet, name) is not None
        assert not subnet.check_invariants()
        assert get_sizes(subnet) == expected_sizes
    assert subnet.get_lid("host2") == lid
    assert [list(group.members) for group in subnet.master.sa.get_groups()] == [[listener.guid]]
    assert not subnet.master.event_log.get_active_alarms()


def build_topology_view(master, link_tracker, previous=None):
    snapshot = master.status_publisher.current.snapshot
    return TopologyView(snapshot, link_tracker.get_peers(snapshot), previous)


@simulated
async def test_a_reused_index_inherits_no_state():
    subnet = Subnet("fattree2 4")
    old_guid = int(subnet.sim.fabric.port_guid[subnet.sim.resolve_port("host5")])
    partitions = parse_partitions(f"Default=0x7fff, ipoib: ALL=full; t=0x10, indx0: {old_guid:#x}=full;", "p.conf")
    options = Configuration.from_options(drop_event_subscriptions=False).options
    master = subnet.start_sm(config=Configuration(options, partitions))
    link_tracker = LinkTracker(master.status_publisher, master.sm.get_known_peers)
    await subnet.wait_until_idle()
    host = Host(subnet, subnet.sim.resolve_port("host5"))
    host.client.pkey_index = subnet.sim.get_pkeys("host5").index(0xFFFF)
    service = SaQuery.from_fields(
        Method.SET, SaAttribute.SERVICE, ServiceRecord, service_id=7, gid=host.gid, pkey=0xFFFF, lease_s=0xFFFFFFFF
    )
    for query in (service, build_subscription(trap=Trap.GID_IN_SERVICE), build_join_query(BROADCAST, host.gid, 0xFFFF)):
        assert not (await host.client.send_query(query)).status
    await subnet.wait_until_idle(15)
    assert "InformInfo" in master.sa.format_dump()
    index = find_index(subnet, "host5")
    topology_view = build_topology_view(master, link_tracker)
    master.service.perfmgr.counter_table.totals[index] = 10**15

    for _ in range(2):
        await replace_node(subnet, "host5")
    assert find_index(subnet, "host5") == index
    assert subnet.sim.get_pkeys("host5") == (0xFFFF,)
    assert not master.sa.get_services()
    assert "InformInfo" not in master.sa.format_dump()
    assert not any(group.members for group in master.sa.get_groups())
    assert index not in master.sa.get_statistics().requests_by_port
    assert master.service.perfmgr.counter_table.totals[index].max() < 10**15
    assert f"{host.guid - 1:#018x}" in topology_view.layout.guids
    assert f"{host.guid - 1:#018x}" not in build_topology_view(master, link_tracker, topology_view).layout.guids


@simulated
async def test_within_the_margin_an_absent_host_keeps_its_index_and_lid(monkeypatch):
    monkeypatch.setattr(node_pool, "MIN_SPARE_PORTS", 4)
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    expected = find_index(subnet, "host3"), subnet.get_lid("host3")
    subnet.sim.power_off("host3")
    await replace_node(subnet, "host5")
    subnet.sim.power_on("host3")
    await subnet.wait_until_idle(3)
    assert (find_index(subnet, "host3"), subnet.get_lid("host3")) == expected


@simulated
async def test_a_quarantined_host_is_not_replaced():
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    index = find_index(subnet, "host3")
    subnet.sim.drop_attribute("host3", SmpAttribute.PKEY_TABLE)
    subnet.sim.reboot("host3")
    await subnet.wait_until_idle(10)
    assert find_index(subnet, "host3") is None
    await replace_node(subnet, "host5")
    assert find_index(subnet, "host5") not in (None, index)


@simulated
async def test_port_limit_raises_alarm_until_an_index_is_reused(monkeypatch):
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    await replace_node(subnet, "host4", absence_s=1)
    monkeypatch.setattr(fabric_state, "MAX_PORTS", 1)
    monkeypatch.setattr(node_pool, "MIN_SPARE_PORTS", 2048)
    await replace_node(subnet, "host5", absence_s=1)
    assert [alarm.code.number for alarm in subnet.master.event_log.get_active_alarms()] == [232]
    await asyncio.sleep(ABSENCE_S + 60)
    await subnet.wait_until_idle()
    assert find_index(subnet, "host5") is not None
    assert not subnet.master.event_log.get_active_alarms()
    assert not subnet.check_invariants()
