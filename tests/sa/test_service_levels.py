"""SLs under a routing engine that needs several VLs to be deadlock-free."""

from dataclasses import replace
from itertools import product

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.config.partitions import parse_partitions
from ibweave.ipoib.sa_client import build_join_query, build_path_query
from ibweave.sa import error_codes
from ibweave.sim import checks
from ibweave.sim.devices.hardware import PortEvent
from ibweave.wire.sa import MCMemberRecord, PathRecord, SaStatus
from ibweave.wire.smp import Trap
from tests.sa.sa_fixture import BROADCAST, GROUP, GROUP_TEMPLATE, SaFixture, create_sa_fixture
from tests.sa.test_events import build_subscription, build_trap, collect_reports, in_event_loop
from tests.sa.test_paths import query_path
from tests.sa.test_subnet import create_hosts
from tests.support.subnet import Subnet, simulated

RING = "torus 6 1 1 1"
ON_SL_3 = "Default=0x7fff, ipoib, sl=3: ALL=full;"
LASH = {"routing_engine": ("lash",)}


def build_config(**options):
    base_config = Configuration.from_options(qos=True, **options)
    return replace(base_config, partitions=parse_partitions(ON_SL_3, "partitions.conf", base_config.options))


@simulated
async def test_path_record_sls_have_no_credit_loop():
    subnet = Subnet(RING)
    subnet.start_sm(config=build_config(**LASH))
    await subnet.wait_until_idle()
    hosts = create_hosts(subnet)
    fabric = subnet.sim.fabric
    end_ports = fabric.get_end_ports().tolist()
    sls = np.zeros((fabric.port_count,) * 2, np.int64)
    for pair in product(end_ports, end_ports):
        gids = (hosts[0].gid >> 64 << 64 | int(fabric.port_guid[port]) for port in pair)
        (record,) = (await hosts[0].client.send_query(build_path_query(*gids))).records
        sls[pair] = PathRecord(record).sl
    assert checks.find_problems(subnet.sim, path_sl=lambda source, target: sls[source, target]) == []
    assert checks.find_credit_loop(subnet.sim)  # with a single SL, the same LFTs do have a credit loop


def test_path_query_with_sl_other_than_route_sl_is_rejected():
    fixture = create_sa_fixture(RING, **LASH)
    for end_ports in product(fixture.ca_ports, repeat=2):
        sl = fixture.snapshot.routes.get_path_sl(fixture.fabric, *end_ports)
        assert (query_path(fixture, *end_ports, sl=sl).sl, query_path(fixture, *end_ports, sl=sl ^ 1)) == (
            sl,
            SaStatus.NO_RECORDS,
        )


def test_groups_use_only_sl_verified_for_multicast_tree():
    fixture = create_sa_fixture(RING)
    fixture.config = build_config(**LASH)
    fixture.publish_snapshot()
    host = fixture.ca_ports[1]
    assert (
        fixture.query_record(host, build_join_query(BROADCAST, fixture.get_gid(host), 0xFFFF), MCMemberRecord).sl == 0
    )
    query = build_join_query(
        GROUP, fixture.get_gid(host), 0xFFFF, template=MCMemberRecord(GROUP_TEMPLATE.replace(sl=1))
    )
    assert fixture.send_query(host, query).status == SaStatus.INVALID_REQUEST
    assert "SL 1" in fixture.get_log_lines(error_codes.JOIN_REJECTED)[0]


def test_dumped_group_on_reserved_sl_is_not_restored():
    before = create_sa_fixture(RING)
    after = create_sa_fixture(RING, **LASH)
    host = before.ca_ports[1]
    before.query_record(
        host,
        build_join_query(GROUP, before.get_gid(host), 0xFFFF, template=MCMemberRecord(GROUP_TEMPLATE.replace(sl=1))),
        MCMemberRecord,
    )
    assert not after.server.restore_dump(before.server.format_dump(), "dump")
    assert GROUP not in after.get_members()


@simulated
async def test_members_of_group_on_newly_reserved_sl_get_client_reregister():
    subnet = Subnet(RING)
    subnet.start_sm(config=build_config())
    await subnet.wait_until_idle()
    *_, member, non_member = create_hosts(subnet)
    events = {member: [], non_member: []}
    for host, received in events.items():
        subnet.sim.add_event_listener(host.port, received.append)

    async def join_broadcast():
        group = MCMemberRecord(
            (await member.client.send_query(build_join_query(BROADCAST, member.gid, 0xFFFF))).records[0]
        )
        return group.mlid, group.sl

    assert await join_broadcast() == (0xC000, 3)
    subnet.master.service.set_config(build_config(**LASH))
    await subnet.wait_until_idle()
    assert [received.count(PortEvent.REREGISTER) for received in events.values()] == [1, 0]
    assert await join_broadcast() == (0xC000, 0)
    (entry,) = [entry for entry in subnet.master.event_log.get_history() if entry.code is error_codes.GROUP_SL_CONFLICT]
    assert "SL 3" in entry.text


@in_event_loop
async def test_report_uses_sl_of_its_route():
    fixture = SaFixture(RING, **LASH)
    for host in fixture.ca_ports:
        fixture.send_query(host, build_subscription(), sl=5)
    sm_port = fixture.ca_ports[0]
    fixture.server.report_trap(build_trap(Trap.PORT_CHANGED, fixture.get_lid(sm_port)), sm_port)
    sls = [fixture.snapshot.routes.get_path_sl(fixture.fabric, sm_port, host) for host in fixture.ca_ports]
    assert [header.sl for header, _ in await collect_reports(fixture)] == sls
