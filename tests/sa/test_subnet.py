"""The SA and the SM together, verified by where the simulator delivers packets."""

import asyncio
import random
from dataclasses import replace

import pytest

from ibweave.config.configuration import Configuration
from ibweave.config.partitions import StaticGroup, parse_partitions
from ibweave.ipoib.sa_client import SaClient, SaQuery, build_join_query, build_leave_query, build_path_query
from ibweave.sim import checks
from ibweave.sim.devices.hardware import PortEvent
from ibweave.sim.timing import Timing
from ibweave.wire.mad import Method
from ibweave.wire.sa import GuidInfoRecord, JoinState, MCMemberRecord, PathRecord, SaAttribute
from ibweave.wire.smp import FULL_MEMBER, LINK_LOCAL_PREFIX, Notice, NoticeDetails, Trap
from tests.sa.sa_fixture import BROADCAST, GROUP_TEMPLATE
from tests.sa.test_events import build_subscription
from tests.support.subnet import Subnet, simulated

PKEYS = (0x8010, 0x8020)
MULTICAST_QP = 0xFFFFFF


class Host:
    def __init__(self, subnet, port):
        self.sim = subnet.sim
        self.port = port
        self.guid = int(subnet.sim.fabric.port_guid[port])
        self.gid = LINK_LOCAL_PREFIX << 64 | self.guid
        self.client = SaClient(subnet.sim.attach(port), subnet.get_port_info(port).sm_lid)

    def create_queue_pair(self, pkey, on_receive=None):
        """Return a QP under `pkey`, or None if the port's PKey table lacks it."""
        table = self.sim.get_pkeys(self.port)
        return (
            self.sim.create_queue_pair(self.port, on_receive, GROUP_TEMPLATE.q_key, table.index(pkey))
            if pkey in table
            else None
        )


def create_hosts(subnet):
    return [Host(subnet, port) for port in subnet.sim.fabric.get_ca_ports().tolist()]


def list_mgids(pkey):
    """Return the MGIDs of the broadcast group, another IPv4 group and two solicited-node groups."""
    broadcast = StaticGroup.create_broadcast(pkey).mgid
    solicited = 0xFF12_601B_0000_0000_0000_0001_FF00_0000 | pkey << 80
    return broadcast, broadcast ^ 0xFFFFFFFE, solicited | 1, solicited | 2


def build_tenant_config(tenants):
    rules = "".join(
        f"p{pkey:x}={pkey & ~FULL_MEMBER:#x}, ipoib, defmember=full: {', '.join(hex(host.guid) for host in hosts)};\n"
        for pkey, hosts in tenants.items()
    )
    return replace(
        Configuration.from_options(), partitions=parse_partitions(f"Default=0x7fff: ALL, SELF=full;\n{rules}", "p.conf")
    )


async def collect_receivers(hosts, sender, pkey, mgid, mlid):
    """Attach every host under each of its PKeys, member or not, and multicast once. Return a port per copy."""
    received = []
    listeners = [
        host.create_queue_pair(key, lambda _, host=host: received.append(host.port)) for host in hosts for key in PKEYS
    ]
    for listener in filter(None, listeners):
        listener.attach_multicast(mgid, mlid)
    send_qp = sender.create_queue_pair(pkey)
    send_qp.send(mlid, MULTICAST_QP, b"hello", dgid=mgid)
    await asyncio.sleep(0.01)
    for queue_pair in filter(None, [*listeners, send_qp]):
        queue_pair.close()
    return sorted(port for port in received if port != sender.port)


@pytest.mark.parametrize(("seed", "fabric"), [*enumerate(["fattree2 6", "fattree3 4", "random 8 3 2", "star 8"])])
@simulated
async def test_each_member_receives_one_copy_under_random_joins_leaves_and_reloads(seed, fabric):
    rng = random.Random(seed)
    subnet = await Subnet.bring_up(fabric)
    hosts = create_hosts(subnet)
    groups = {(pkey, mgid): {} for pkey in PKEYS for mgid in list_mgids(pkey)}
    copy_count = 0
    mlids = {}
    for _ in range(5):
        tenants = {pkey: rng.sample(hosts, len(hosts) * 3 // 4) for pkey in PKEYS}
        subnet.master.service.set_config(build_tenant_config(tenants))
        await subnet.wait_until_idle()
        for (pkey, _), members in groups.items():
            for host in members.keys() - tenants[pkey]:
                del members[host]
        for _ in range(80):
            for (pkey, mgid), members in groups.items():
                if mgid != list_mgids(pkey)[0] and not any(state & 9 for state in members.values()):
                    members.clear()
            host = rng.choice(hosts)
            ((pkey, mgid), members) = rng.choice(list(groups.items()))
            if host in members and rng.random() < 0.6:
                assert (await host.client.send_query(build_leave_query(mgid, host.gid, members.pop(host)))).status == 0
                continue
            state = rng.choice(list(JoinState))
            status, records = await host.client.send_query(
                build_join_query(mgid, host.gid, pkey, state, GROUP_TEMPLATE)
            )
            assert (status == 0) == (
                host in tenants[pkey] and bool(members or state & 9 or mgid == list_mgids(pkey)[0])
            )
            if status == 0:
                members[host] = members.get(host, 0) | state
                mlids[mgid] = MCMemberRecord(records[0]).mlid
        await subnet.wait_until_idle()

        existing_mgids = {group.record.mgid for group in subnet.master.sa.get_groups()}
        active_groups = {key: members for key, members in groups.items() if key[1] in existing_mgids and members}
        for (pkey, mgid), members in active_groups.items():
            on_mlid = [
                group_members for (_, other), group_members in active_groups.items() if mlids[other] == mlids[mgid]
            ]
            receivers = {host.port for group_members in on_mlid for host, state in group_members.items() if state & 3}
            for sender in members:
                assert await collect_receivers(hosts, sender, pkey, mgid, mlids[mgid]) == sorted(
                    receivers - {sender.port}
                )
                copy_count += len(receivers)
        for key in groups.keys() - active_groups.keys():
            groups[key].clear()
        assert not checks.find_credit_loop(subnet.sim)
    assert copy_count > 100


@simulated
async def test_packet_is_delivered_exactly_where_sa_returns_path():
    subnet = await Subnet.bring_up("fattree2 4")
    hosts = create_hosts(subnet)[1:]
    subnet.master.service.set_config(build_tenant_config({PKEYS[0]: hosts[:4], PKEYS[1]: hosts[3:]}))
    await subnet.wait_until_idle()
    for source in hosts:
        for destination in hosts:
            received = []
            for index in range(3):
                receive_qp = subnet.sim.create_queue_pair(destination.port, received.append, 0, index)
                for source_index in range(3):
                    send_qp = subnet.sim.create_queue_pair(source.port, received.append, 0, source_index)
                    send_qp.send(subnet.get_lid(destination.port), receive_qp.qpn, b"hello")
            await asyncio.sleep(0.01)
            responses = {
                pkey: await source.client.send_query(build_path_query(source.gid, destination.gid, pkey))
                for pkey in PKEYS
            }
            shared = {
                pkey
                for pkey, members in zip(PKEYS, (hosts[:4], hosts[3:]), strict=True)
                if {source, destination} <= {*members}
            }
            assert {datagram.pkey for datagram in received} == shared
            assert {pkey for pkey, response in responses.items() if response.status == 0} == shared


@simulated
async def test_subscriber_is_notified_of_link_failure_and_removed_ca():
    subnet = await Subnet.bring_up("fattree2 4")
    subscriber, *_, removed = create_hosts(subnet)[1:]
    assert (await subscriber.client.send_query(build_subscription())).status == 0
    subnet.sim.cut(removed.port)
    await subnet.wait_until_idle(10)
    trap, out_of_service = (Notice(subscriber.client.reports.get_nowait()) for _ in "12")
    assert (trap.trap, out_of_service.trap) == (Trap.LINK_STATE_CHANGED, Trap.GID_OUT_OF_SERVICE)
    assert NoticeDetails(out_of_service.data).gid == removed.gid
    assert subscriber.client.reports.empty()
    assert len((await subscriber.client.send_query(SaQuery(Method.GET_TABLE, SaAttribute.NODE))).records) == 13


@simulated
async def test_path_rate_follows_degraded_link():
    subnet = await Subnet.bring_up("line 2 2")
    first, *_, last = create_hosts(subnet)
    rates = []
    for _ in range(2):
        rates.append(PathRecord((await first.client.send_query(build_path_query(first.gid, last.gid))).records[0]).rate)
        fabric = subnet.sim.fabric
        linked = fabric.get_linked_ports()
        subnet.sim.degrade_link(
            int(linked[fabric.is_switch_port(linked) & fabric.is_switch_port(fabric.peer[linked])][0])
        )
        await subnet.wait_until_idle(60)
    assert rates == [16, 15]  # 100 Gb/s, then 25


@simulated
async def test_new_group_after_failover_avoids_mlids_still_in_mfts():
    subnet = await Subnet.bring_up("fattree2 4")
    _, standby, *hosts = create_hosts(subnet)
    successor = subnet.start_sm(standby.port)
    await subnet.wait_until_idle(1)

    async def join_group(host, mgid):
        return MCMemberRecord(
            (await host.client.send_query(build_join_query(mgid, host.gid, 0xFFFF, template=GROUP_TEMPLATE))).records[0]
        ).mlid

    old_group = BROADCAST ^ 0xFFFFFFFE
    new_group = BROADCAST ^ 0xFFFFFFFD
    before = {mgid: await join_group(host, mgid) for host in hosts for mgid in (BROADCAST, old_group)}
    await subnet.wait_until_idle()
    subnet.master.kill()
    while not successor.find_log_lines("SUBNET UP"):
        await subnet.wait_until_idle(1)
    hosts[0].client.sm_lid = subnet.get_port_info(hosts[0].port).sm_lid
    assert await join_group(hosts[0], BROADCAST) == before[BROADCAST]
    assert await join_group(hosts[0], new_group) not in before.values()


@simulated
async def test_client_times_out_when_sa_does_not_respond():
    subnet = await Subnet.bring_up("pair")
    _, host = create_hosts(subnet)
    subnet.master.sa.publish_snapshot(None)
    clock = asyncio.get_running_loop().time

    async def measure_timeout(delay_s):
        await asyncio.sleep(delay_s)
        start = clock()
        with pytest.raises(TimeoutError):
            await host.client.send_query(build_path_query(host.gid, host.gid))
        return clock() - start

    assert await asyncio.gather(*map(measure_timeout, (0, 0, 1, 5))) == pytest.approx([3] * 4)


@simulated
async def test_alias_guid_set_immediately_after_activation_is_kept():
    subnet = Subnet("fattree2 4", timing=Timing(service_s=1e-3))
    subnet.start_sm()
    await subnet.wait_until_idle()
    _, requester, *_, host = create_hosts(subnet)
    guid = 0xA11A5
    responses = []
    query = SaQuery(Method.SET, SaAttribute.GUID_INFO, 3 | 1 << 5, GuidInfoRecord.pack(lid=subnet.get_lid(host.port)))
    query = query._replace(record=query.record[:16] + guid.to_bytes(8))

    def on_event(event):
        if event == PortEvent.ACTIVE:
            responses.append(asyncio.ensure_future(host.client.send_query(query)))

    subnet.sim.add_event_listener(host.port, on_event)
    subnet.sim.hardware.reset_logical_link(host.port)
    await subnet.wait_until_idle(5)
    assert [response.result().status for response in responses] == [0]
    assert (
        await requester.client.send_query(build_path_query(requester.gid, LINK_LOCAL_PREFIX << 64 | guid))
    ).status == 0
