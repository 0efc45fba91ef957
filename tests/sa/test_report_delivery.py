"""Flow control of Reports, and the expiry of subscriptions whose QP is gone."""

import asyncio
import errno

from ibweave.sa.report_window import MAX_REPORTS_IN_FLIGHT
from ibweave.wire.mad import Mad, Method
from ibweave.wire.sa import InformInfoRecord, SaAttribute
from ibweave.wire.smp import Trap
from ibweave.wire.umad import HEADER_SIZE, Header
from tests.sa.sa_fixture import SaFixture, build_star
from tests.sa.test_events import build_subscription, build_trap
from tests.support.subnet import simulated


async def raise_traps(fixture, trap_count=1):
    sender = fixture.ca_ports[0]
    for _ in range(trap_count):
        fixture.server.report_trap(build_trap(Trap.PORT_CHANGED, fixture.get_lid(sender)), sender)
    return await take_packets(fixture)


async def take_packets(fixture):
    await asyncio.sleep(0.5)
    packets, fixture.sent = fixture.sent, []
    return packets


def build_response(report):
    return report[:HEADER_SIZE] + Mad(report[HEADER_SIZE:]).replace(method=Method.REPORT_RESPONSE)


def build_timeout(report):
    return Header.from_packet(report)._replace(status=errno.ETIMEDOUT).pack() + report[HEADER_SIZE:][:24]


def get_qpns(reports):
    return sorted(Header.from_packet(report).qpn for report in reports)


@simulated
async def test_reports_in_flight_are_limited_and_none_is_lost():
    fixture = SaFixture(build_star())
    fixture.send_query(fixture.ca_ports[1], build_subscription())
    reports = await raise_traps(fixture, 2 * MAX_REPORTS_IN_FLIGHT)
    assert len(reports) == MAX_REPORTS_IN_FLIGHT
    fixture.exchange_packets([*map(build_response, reports[:5] * 2), *map(build_timeout, reports[5:7])])
    assert len(await take_packets(fixture)) == 7
    fixture.now += 60  # the other Reports never complete, as after a failed write
    assert len(await take_packets(fixture)) == MAX_REPORTS_IN_FLIGHT - 7


@simulated
async def test_only_a_qp_that_keeps_timing_out_loses_its_subscriptions():
    fixture = SaFixture(build_star())
    host, closed_qpn, paused_qpn = fixture.ca_ports[1], 8, 9
    for qpn in (closed_qpn, paused_qpn):
        for trap in (Trap.PORT_CHANGED, Trap.GID_IN_SERVICE):
            fixture.send_query(host, build_subscription(trap=trap), qpn=qpn)
    for fixture.now, is_paused in ((0, True), (8, True), (9, False), (30, True)):
        reports = await raise_traps(fixture)
        assert get_qpns(reports) == [closed_qpn, paused_qpn]
        fixture.exchange_packets(
            (build_timeout if is_paused or get_qpns([report]) == [closed_qpn] else build_response)(report)
            for report in reports
        )
    assert get_qpns(await raise_traps(fixture)) == [paused_qpn]
    assert len(fixture.query_table(host, SaAttribute.SUBSCRIPTION, InformInfoRecord)) == 2
