import asyncio
import errno
import functools

import pytest

from ibweave.ipoib.sa_client import SaQuery, build_leave_query
from ibweave.sa import error_codes
from ibweave.sa.records import inform_info
from ibweave.wire.mad import Method
from ibweave.wire.sa import InformInfo, InformInfoRecord, SaAttribute, SaMad, SaStatus
from ibweave.wire.smp import Notice, NoticeDetails, Trap
from ibweave.wire.umad import Header
from tests.sa.sa_fixture import GROUP, SaFixture, build_star
from tests.sa.test_paths import TENANTS

WILDCARD_INFORM_INFO = {
    "first_lid": 0xFFFF,
    "is_generic": 1,
    "subscribe": 1,
    "type": 0xFFFF,
    "trap": 0xFFFF,
    "producer": 0xFFFFFF,
}


def in_event_loop(test):
    return functools.wraps(test)(lambda *args, **fixtures: asyncio.run(test(*args, **fixtures)))


def build_subscription(sa_key=0, **values):
    return SaQuery(
        Method.SET, SaAttribute.INFORM_INFO, record=InformInfo.pack(**WILDCARD_INFORM_INFO | values), sa_key=sa_key
    )


def build_trap(number, lid):
    # A new CapabilityMask bit would defer the trap until the next snapshot.
    # A new CapabilityMask bit would defer the trap until the next snapshot.
    details = 0 if number == Trap.PORT_CHANGED else (1 << 432) - 1
    return Notice.pack(is_generic=1, type=1, producer=2, trap=number, issuer_lid=lid, details=details)[:64]


async def collect_reports(fixture):
    await asyncio.sleep(0)
    return fixture.take_reports()


@in_event_loop
async def test_report_is_sent_to_subscriber_qp_with_grh():
    fixture = SaFixture(build_star())
    subscriber, sender = fixture.ca_ports[1:3]
    address = {"qpn": 0x4A, "grh_present": 1, "gid": fixture.get_gid(subscriber).to_bytes(16), "hop_limit": 9, "sl": 2}
    assert fixture.send_query(subscriber, build_subscription(trap=Trap.PORT_CHANGED), **address).status == 0
    for number in (Trap.PORT_CHANGED, Trap.LINK_INTEGRITY):
        fixture.server.report_trap(build_trap(number, fixture.get_lid(sender)), sender)
    ((header, notice),) = await collect_reports(fixture)
    assert header._asdict().items() >= (address | {"lid": fixture.get_lid(subscriber), "q_key": 0x80010000}).items()
    assert header.timeout_ms > 0 and header.retries > 0
    assert (notice.trap, notice.issuer_gid) == (Trap.PORT_CHANGED, fixture.get_gid(sender))

    assert fixture.send_query(sender, build_subscription(trap=Trap.PORT_CHANGED, subscribe=0), **address).status != 0
    assert (
        fixture.send_query(subscriber, build_subscription(trap=Trap.PORT_CHANGED, subscribe=0), **address).status == 0
    )
    fixture.server.report_trap(build_trap(Trap.PORT_CHANGED, fixture.get_lid(sender)), sender)
    assert await collect_reports(fixture) == []


@in_event_loop
async def test_trap_with_unknown_sender_or_removed_subscriber_is_ignored():
    fixture = SaFixture(build_star())
    removed, remaining, sender = fixture.ca_ports[1:4]
    for ca_port in (removed, remaining):
        fixture.send_query(ca_port, build_subscription(trap=Trap.PORT_CHANGED))
    fixture.disconnect_port(removed)
    fixture.server.report_trap(build_trap(Trap.PORT_CHANGED, 999), None)
    fixture.server.report_trap(build_trap(Trap.PORT_CHANGED, 999), fixture.fabric.port_count + 5)
    fixture.server.report_trap(build_trap(Trap.PORT_CHANGED, fixture.get_lid(sender)), sender)
    assert [header.lid for header, _ in await collect_reports(fixture)] == [fixture.get_lid(remaining)]
    assert fixture.get_log_lines() == []


@in_event_loop
async def test_local_trap_with_lid_zero_is_reported_with_sm_lid():
    fixture = SaFixture(build_star())
    sm_port, subscriber = fixture.ca_ports[:2]
    fixture.send_query(subscriber, build_subscription(first_lid=fixture.get_lid(sm_port)))
    fixture.server.report_trap(build_trap(Trap.PORT_CHANGED, 0), sm_port)
    assert [notice.issuer_lid for _, notice in await collect_reports(fixture)] == [fixture.get_lid(sm_port)]
    assert fixture.get_log_lines() == []


@in_event_loop
async def test_port_and_group_notices_stay_within_partition():
    fixture = SaFixture(build_star(), TENANTS)
    _, red_server, red, _, blue, _ = fixture.ca_ports
    for ca_port in (red_server, blue):
        fixture.send_query(ca_port, build_subscription())
    fixture.join_group(red, GROUP, pkey=0x8010)
    fixture.send_query(red, build_leave_query(GROUP, fixture.get_gid(red)))
    original_fabric = fixture.fabric.copy()
    received = await collect_reports(fixture)
    fixture.disconnect_port(red)
    fixture.fabric = original_fabric
    fixture.publish_snapshot()
    received += await collect_reports(fixture)
    assert [(header.lid, notice.trap, NoticeDetails(notice.data).gid) for header, notice in received] == [
        (fixture.get_lid(red_server), Trap.GROUP_CREATED, GROUP),
        (fixture.get_lid(red_server), Trap.GROUP_DELETED, GROUP),
        (fixture.get_lid(red_server), Trap.GID_OUT_OF_SERVICE, fixture.get_gid(red)),
        (fixture.get_lid(red_server), Trap.GID_IN_SERVICE, fixture.get_gid(red)),
    ]


@in_event_loop
async def test_security_traps_reach_only_trusted_subscribers_with_m_key_zeroed():
    fixture = SaFixture(build_star())
    trusted, untrusted, sender = fixture.ca_ports[1:4]
    assert fixture.send_query(untrusted, build_subscription(trap=Trap.BAD_M_KEY)).status == SaStatus.INVALID_REQUEST
    assert (
        fixture.send_query(untrusted, build_subscription()).status
        == fixture.send_query(trusted, build_subscription(sa_key=1)).status
        == 0
    )
    fixture.server.report_trap(build_trap(Trap.BAD_M_KEY, fixture.get_lid(sender)), sender)
    ((header, notice),) = await collect_reports(fixture)
    assert (header.lid, notice.data[23:33]) == (fixture.get_lid(trusted), b"\xff" + bytes(8) + b"\xff")


@in_event_loop
async def test_report_burst_is_sent_in_batches_without_loss():
    fixture = SaFixture(build_star(15))
    for ca_port in fixture.ca_ports:
        fixture.send_query(ca_port, build_subscription())
    for ca_port in fixture.ca_ports:
        fixture.server.report_trap(build_trap(Trap.PORT_CHANGED, fixture.get_lid(ca_port)), ca_port)
    assert fixture.sent == []
    await asyncio.sleep(0)
    assert 0 < len(fixture.sent) < 100
    async with asyncio.timeout(30):
        while len(fixture.sent) < 225:
            await asyncio.sleep(0.005)
    assert len({(header.lid, notice.issuer_lid) for header, notice in fixture.take_reports()}) == 225


@in_event_loop
async def test_subscriptions_are_limited_and_qpn_is_hidden_without_sa_key(monkeypatch):
    monkeypatch.setattr(inform_info, "MAX_SUBSCRIPTIONS_PER_PORT", 2)
    fixture = SaFixture(build_star(), drop_event_subscriptions=True)
    ca_port, requester = fixture.ca_ports[1:3]
    statuses = [
        fixture.send_query(ca_port, build_subscription(trap=number), qpn=9).status for number in (64, 65, 65, 66)
    ]
    assert statuses == [0, 0, 0, SaStatus.NO_RESOURCES]
    for key, qpn in ((0, 0), (1, 9)):
        records = fixture.query_table(
            requester, SaAttribute.SUBSCRIPTION, InformInfoRecord, key, subscriber_gid=fixture.get_gid(ca_port)
        )
        assert [InformInfo(record.data[24:]).qpn for record in records] == [qpn, qpn]
    fixture.disconnect_port(ca_port)
    assert fixture.query_table(requester, SaAttribute.SUBSCRIPTION, InformInfoRecord) == []


@in_event_loop
async def test_unacknowledged_responses_log_one_line():
    fixture = SaFixture(build_star())
    timed_out = [
        Header(status=errno.ETIMEDOUT, lid=fixture.get_lid(ca_port)).pack()
        + SaMad.pack(base_version=1, mad_class=3, class_version=2, method=method, tid=tid)[:24]
        for tid in range(50)
        for ca_port in fixture.ca_ports
        for method in (Method.GET_TABLE_RESPONSE, Method.REPORT)
    ]
    assert fixture.exchange_packets(timed_out) == []
    assert len(fixture.get_log_lines()) == len(fixture.get_log_lines(error_codes.UNDELIVERED)) == 1
    assert fixture.server.get_statistics().undelivered == len(timed_out)


@in_event_loop
@pytest.mark.parametrize("creator_subscribes", [False, True])
async def test_group_notices_do_not_delay_port_notices(creator_subscribes):
    fixture = SaFixture(build_star(20))
    group_creator, *storage_clients, removed = fixture.ca_ports[1:]
    for ca_port in storage_clients:
        fixture.send_query(ca_port, build_subscription(trap=Trap.GID_OUT_OF_SERVICE))
    if creator_subscribes:
        fixture.send_query(group_creator, build_subscription(trap=Trap.GROUP_CREATED))
    for number in range(200):
        fixture.join_group(group_creator, GROUP + number)
    fixture.disconnect_port(removed)
    notified_lids = [
        header.lid for header, notice in await collect_reports(fixture) if notice.trap == Trap.GID_OUT_OF_SERVICE
    ]
    assert notified_lids == list(map(fixture.get_lid, storage_clients))
