"""The requests of Linux and rdma-core clients, with literal component masks, and the response fields each reads."""

import asyncio

import pytest

from ibweave.ipoib.sa_client import SaQuery, build_join_query, build_leave_query
from ibweave.sa import server
from ibweave.wire.mad import ClassPortInfo, Method
from ibweave.wire.sa import JoinState, MCMemberRecord, PathRecord, PortInfoRecord, SaAttribute, ServiceRecord
from ibweave.wire.smp import Capability2, Notice, NoticeDetails, PortInfo, Trap
from tests.sa.sa_fixture import BROADCAST, GROUP, SaFixture, build_star, create_sa_fixture
from tests.sa.test_events import build_subscription, collect_reports
from tests.sa.test_paths import TENANTS
from tests.sa.test_subnet import create_hosts
from tests.support.subnet import Subnet, simulated

DEVICE_MANAGEMENT = 1 << 19  # the CapabilityMask bit of an SRP target
ALL_HOSTS = BROADCAST ^ 0xFFFFFFFE


def build_path_query(mask, **values):
    return SaQuery(Method.GET, SaAttribute.PATH, mask, PathRecord.pack(**values))


def build_capability_trap(lid, capabilities):
    notice = Notice(NoticeDetails.pack(lid=lid, capability_mask=capabilities).ljust(Notice.size, b"\0"))
    return notice.replace(is_generic=1, type=4, producer=1, trap=Trap.PORT_CHANGED, issuer_lid=lid)[:64]


@pytest.mark.parametrize(
    ("mask", "values"),
    [
        pytest.param(0x340C, {}, id="ipoib"),
        pytest.param(0x780F, {"service_low": 0x1061234, "reversible": 1, "qos_class": 0x68}, id="rdma_cm over IPv4"),
        pytest.param(0x3C0F, {"service_low": 0x1061234, "reversible": 1, "traffic_class": 8}, id="rdma_cm over IPv6"),
        pytest.param(0x300F, {"service_high": 2, "service_low": 7, "rate_selector": 2, "rate": 24}, id="srp"),
    ],
)
def test_limited_member_gets_path_when_querying_with_full_pkey(mask, values):
    fixture = create_sa_fixture(partitions=TENANTS)
    full, limited = fixture.ca_ports[1:3]
    query = build_path_query(
        mask, sgid=fixture.get_gid(limited), dgid=fixture.get_gid(full), pkey=0x8010, path_count=1, **values
    )
    path_record = fixture.query_record(limited, query, PathRecord)
    assert (path_record.slid, path_record.dlid, path_record.pkey) == (
        fixture.get_lid(limited),
        fixture.get_lid(full),
        0x8010,
    )
    assert (path_record.reversible, path_record.hop_limit) == (1, 0)


def test_ibacm_refreshes_path_by_querying_all_returned_fields():
    fixture = create_sa_fixture(partitions=TENANTS)
    ca_port, other = fixture.ca_ports[4:6]
    query = build_path_query(
        0x2038, sgid=fixture.get_gid(ca_port), slid=fixture.get_lid(ca_port), dlid=fixture.get_lid(other), pkey=0x8020
    )
    first = fixture.query_record(ca_port, query, PathRecord)
    assert first.dgid == fixture.get_gid(other)
    assert (
        fixture.query_record(ca_port, query._replace(mask=0x3F283C, record=first.data), PathRecord).data == first.data
    )


@pytest.mark.parametrize(
    ("mask", "mgid", "values"),
    [
        pytest.param(0x130C7, 0xFF12_4001_FFFF << 80 | 5, {"q_key": 0x1234567}, id="rdma_cm"),
        pytest.param(0x130C7, 0, {"q_key": 0x1234567}, id="rdma_cm, any group"),
        pytest.param(0x173F7, ALL_HOSTS, {"join_state": JoinState.SEND_ONLY_FULL}, id="ipoib, to send"),
        pytest.param(0x1B3F7, 0xFF15_4001_FFFF_0003_04 << 56, {"q_key": 0x80010000, "scope": 5}, id="ibacm"),
    ],
)
def test_one_ca_creates_group_and_another_joins(mask, mgid, values):
    fixture = create_sa_fixture()
    mlids = []
    for ca_port in fixture.ca_ports[1:3]:
        broadcast = fixture.query_record(
            ca_port, build_join_query(BROADCAST, fixture.get_gid(ca_port), 0xFFFF), MCMemberRecord
        )
        requested = MCMemberRecord(broadcast.replace(mgid=mgid, **values))
        group = fixture.query_record(
            ca_port, SaQuery(Method.SET, SaAttribute.MEMBER, mask, requested.data), MCMemberRecord
        )
        assert (group.port_gid, group.q_key, group.join_state) == (
            requested.port_gid,
            requested.q_key,
            requested.join_state,
        )
        assert mgid in (0, group.mgid)
        mgid = group.mgid
        mlids.append(group.mlid)
    assert mlids == [0xC001, 0xC001]


def test_ipoib_creates_group_at_broadcast_rate_code_that_port_does_not_advertise():
    fabric = build_star(h1="4xEDR")
    PortInfo.capability_mask2.set_column(fabric.port_info, Capability2(0))
    fixture = create_sa_fixture(fabric, "Default=0x7fff, ipoib, rate=20: ALL=full;")
    ca_port = fixture.ca_ports[1]
    broadcast = fixture.query_record(
        ca_port, build_join_query(BROADCAST, fixture.get_gid(ca_port), 0xFFFF), MCMemberRecord
    )
    assert (
        fixture.query_record(
            ca_port, build_join_query(ALL_HOSTS, fixture.get_gid(ca_port), 0xFFFF, template=broadcast), MCMemberRecord
        ).rate
        == 20
    )


def test_leave_that_deletes_group_returns_zero_join_state():
    """mlx4 serves its virtual functions' joins locally while the last response shows their JoinState."""
    fixture = create_sa_fixture()
    ca_port, other = fixture.ca_ports[1:3]
    for member in (ca_port, other):
        assert fixture.join_group(member, GROUP, JoinState.FULL | JoinState.SEND_ONLY) == 0
    replies = [
        fixture.query_record(member, build_leave_query(GROUP, fixture.get_gid(member)), MCMemberRecord)
        for member in (ca_port, other)
    ]
    assert [record.join_state for record in replies] == [JoinState.SEND_ONLY, 0]


def test_send_only_full_join_is_advertised_and_services_match_by_name():
    fixture = create_sa_fixture()
    ca_port, other = fixture.ca_ports[1:3]
    assert (
        fixture.query_record(ca_port, SaQuery(Method.GET, SaAttribute.CLASS_PORT_INFO), ClassPortInfo).capability_mask2
        & 1 << 12
    )
    name = int.from_bytes(b"store".ljust(64, b"\0"))
    registration = SaQuery.from_fields(
        Method.SET, SaAttribute.SERVICE, ServiceRecord, service_id=9, gid=fixture.get_gid(other), name=name
    )
    assert fixture.send_query(other, registration).status == 0
    (record,) = fixture.send_query(
        ca_port, SaQuery(Method.GET_TABLE, SaAttribute.SERVICE, 0x40, ServiceRecord.pack(name=name))
    ).records
    assert (len(record), ServiceRecord(record).gid) == (176, fixture.get_gid(other))


def test_srp_daemon_resolves_lid_of_limited_member():
    fixture = create_sa_fixture(partitions=TENANTS)
    _, initiator, target, _, outsider, _ = fixture.ca_ports
    query = build_path_query(
        0x124C, sgid=fixture.get_gid(target), dgid=fixture.get_gid(target), raw_traffic=1, path_count=1
    )
    assert fixture.query_record(initiator, query, PathRecord).dlid == fixture.get_lid(target)
    assert fixture.send_query(outsider, query).status != 0


@simulated
async def test_port_info_record_has_new_capability_when_report_arrives():
    subnet = await Subnet.bring_up("fattree3 4")
    _, initiator, *_, target = create_hosts(subnet)
    assert (
        await initiator.client.send_query(build_subscription(trap=Trap.PORT_CHANGED, type=4, producer=1))
    ).status == 0
    capabilities = subnet.get_port_info(target.port).capability_mask | DEVICE_MANAGEMENT
    subnet.sim.hardware.update_port_info(target.port, capability_mask=capabilities)
    subnet.sim.send_trap(target.port, Trap.PORT_CHANGED)
    async with asyncio.timeout(1):
        notice = NoticeDetails(await initiator.client.reports.get())
    query = SaQuery.from_fields(Method.GET, SaAttribute.PORT_INFO, PortInfoRecord, lid=notice.lid)
    (record,) = (await initiator.client.send_query(query)).records
    assert PortInfo(record[PortInfoRecord.port_info.span]).capability_mask == notice.capability_mask == capabilities


@simulated
async def test_capability_missing_from_snapshot_is_reported_late_and_in_order():
    fixture = SaFixture(build_star())
    initiator, target = fixture.ca_ports[1:3]
    fixture.send_query(initiator, build_subscription(trap=Trap.PORT_CHANGED))

    async def get_reported_masks():
        return [NoticeDetails(notice.data).capability_mask for _, notice in await collect_reports(fixture)]

    for capabilities in (DEVICE_MANAGEMENT, 0, DEVICE_MANAGEMENT):
        fixture.server.report_trap(build_capability_trap(fixture.get_lid(target), capabilities), target)
    fixture.publish_snapshot()
    assert await get_reported_masks() == [DEVICE_MANAGEMENT, 0]
    await asyncio.sleep(server.MAX_TRAP_DELAY_S + 1)
    assert await get_reported_masks() == [DEVICE_MANAGEMENT]
