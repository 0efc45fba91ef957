"""PerfMgr in virtual time, against PMAs with each set of capabilities."""

import asyncio
import dataclasses
import errno
import logging
import re
from collections import Counter, defaultdict, deque

import numpy as np
import pytest

from ibweave.events import EventLog
from ibweave.fabric.source import load_fabric
from ibweave.perfmgr import error_codes
from ibweave.perfmgr.counter_table import COLUMN_BY_COUNTER
from ibweave.perfmgr.link_alarms import LINK_DOWN_TIMEOUT_S
from ibweave.perfmgr.poller import STEADY_MADS_PER_S, PerfManager
from ibweave.sim.clock import run_virtual
from ibweave.wire.mad import ClassPortInfo, Mad, Method, Status
from ibweave.wire.pma import SELECT_ORDER, CounterAttribute, PortCounters, PortCountersExtended
from ibweave.wire.smp import PortInfo
from ibweave.wire.umad import HEADER_SIZE, Header
from tests.support.snapshots import build_snapshot

BASIC_PMA = ClassPortInfo.pack(capability_mask=0x1000)
EXTENDED_TRAFFIC_PMA = ClassPortInfo.pack(capability_mask=0x1200)
FULLY_EXTENDED_PMA = ClassPortInfo.pack(capability_mask=0x1200, capability_mask2=2)


class PerfMgrFixture:
    """A fake port and channel that emulate the PMA of every device."""

    def __init__(self, class_port_info, topology="star 3", **options):
        self.class_port_info = class_port_info
        self.has_extended = class_port_info != BASIC_PMA
        self.times_out = False
        self.busy = False
        self.counts = defaultdict(Counter)
        self.request_counts = Counter()
        self.inbox = deque()
        self.snapshot = build_snapshot(load_fabric(topology), **options)
        self.fabric = self.snapshot.fabric
        self.port = self.snapshot.local_port
        self.sm_port_counts = self.counts[self.fabric.lid[self.port], 1]
        self.get_sa_query_count = lambda: 0
        self.event_log = EventLog(logging.Logger("test", logging.CRITICAL))
        self.perfmgr = PerfManager(
            self, self.event_log, lambda: self.snapshot, lambda: self.busy, lambda: self.get_sa_query_count()
        )
        self.task = asyncio.create_task(self.perfmgr.run())

    def get_total(self, name):
        return self.perfmgr.counter_table.totals[self.port, COLUMN_BY_COUNTER[name]]

    def get_alarm_codes(self):
        assert not any(entry.code and entry.code.number == 100 for entry in self.event_log.get_history())
        return [entry.code for entry in self.event_log.get_active_alarms()]

    def open(self, _registration):
        return self

    def get_agent_id(self, _mad_class):
        return 0

    def watch(self, on_readable):
        self.on_readable = on_readable

    def receive(self):
        return self.inbox.popleft() if self.inbox else None

    def send(self, packet):
        mad = Mad(packet[HEADER_SIZE:])
        self.request_counts[mad.method] += 1
        if self.times_out:
            self.inbox.append(Header(status=errno.ETIMEDOUT).pack() + mad.data[:24])
        else:
            status, payload = self.build_response(Header.from_packet(packet).lid, mad)
            head = mad.replace(method=Method.GET_RESPONSE, status=status)[:64]
            self.inbox.append(Header().pack() + head + payload.ljust(192, b"\0"))
        asyncio.get_running_loop().call_soon(self.on_readable)

    def build_response(self, lid, mad):
        if mad.attribute == CounterAttribute.CLASS_PORT_INFO:
            return 0, self.class_port_info
        layout = PortCounters if mad.attribute == CounterAttribute.PORT_COUNTERS else PortCountersExtended
        if layout is PortCountersExtended and not self.has_extended:
            return Status.UNSUPPORTED_ATTRIBUTE, b""
        request = PortCounters(mad.data[64:])
        counts = self.counts[lid, request.port_select]
        for bit, name in enumerate(SELECT_ORDER if mad.method == Method.SET else ()):
            if (request.counter_select2 << 16 | request.counter_select) >> bit & 1:
                counts[name] = 0
        return 0, layout.pack(
            **{name: min(count, (1 << layout.fields[name].width) - 1) for name, count in counts.items()}
        )


def in_virtual_time(test):
    return lambda: run_virtual(test())


@pytest.mark.parametrize(
    "class_port_info",
    [BASIC_PMA, EXTENDED_TRAFFIC_PMA, FULLY_EXTENDED_PMA],
    ids=["basic", "extended traffic", "fully extended"],
)
def test_totals_survive_32_bit_counters_and_external_resets(class_port_info):
    async def run_scenario():
        fixture = PerfMgrFixture(class_port_info)
        await asyncio.sleep(1)
        for _ in range(8):
            fixture.sm_port_counts.update(transmit_words=2_000_000_000, relay_errors=3)
            await asyncio.sleep(10)
        assert fixture.perfmgr.counter_table.rates[fixture.port, COLUMN_BY_COUNTER["transmit_words"]] == pytest.approx(
            2e8, rel=0.05
        )
        assert fixture.sm_port_counts["relay_errors"] == 24, "PerfMgr must not clear error counters"
        assert bool(fixture.request_counts[Method.SET]) == (class_port_info == BASIC_PMA)
        fixture.sm_port_counts["relay_errors"] = 5
        await asyncio.sleep(10)
        assert (fixture.get_total("transmit_words"), fixture.get_total("relay_errors")) == (16_000_000_000, 29)
        assert not fixture.event_log.get_history()

    run_virtual(run_scenario())


@in_virtual_time
async def test_rising_errors_raise_alarm_within_seconds_and_clear_after_decay():
    fixture = PerfMgrFixture(EXTENDED_TRAFFIC_PMA)
    for _ in range(5):
        fixture.sm_port_counts["symbol_errors"] += 5
        await asyncio.sleep(1)
    [alarm] = fixture.event_log.get_active_alarms()
    assert alarm.code is error_codes.ERRORS_RISING
    assert all(
        fixture.fabric.format_port(port) in alarm.text for port in (fixture.port, fixture.fabric.peer[fixture.port])
    )
    await asyncio.sleep(120)
    assert fixture.get_alarm_codes() == [error_codes.ERRORS_RISING]
    await asyncio.sleep(600)
    assert (fixture.get_alarm_codes(), len(fixture.event_log.get_history())) == ([], 2)


@in_virtual_time
async def test_preexisting_and_isolated_errors_raise_no_alarm():
    fixture = PerfMgrFixture(FULLY_EXTENDED_PMA)
    fixture.sm_port_counts.update(symbol_errors=70_000, link_downs=40)
    for _ in range(20):
        await asyncio.sleep(60)
        fixture.sm_port_counts["symbol_errors"] += 1
    assert fixture.get_total("symbol_errors") == 70_019
    assert not fixture.event_log.get_history()


@in_virtual_time
async def test_alarms_clear_after_link_down_timeout():
    fixture = PerfMgrFixture(EXTENDED_TRAFFIC_PMA)
    fixture.sm_port_counts["symbol_errors"] = 70_000
    for _ in range(3):
        await asyncio.sleep(10.5)
        fixture.sm_port_counts.update(transmit_wait=1 << 31, transmit_discards=2000)
    assert set(fixture.get_alarm_codes()) == {error_codes.SATURATED, error_codes.CONGESTION, error_codes.DISCARDS}
    fabric = fixture.fabric.copy()
    fabric.disconnect_ports(np.array([fixture.port]))
    fixture.snapshot = dataclasses.replace(fixture.snapshot, fabric=fabric)
    fixture.perfmgr.wake()
    await asyncio.sleep(LINK_DOWN_TIMEOUT_S - 1)
    assert set(fixture.get_alarm_codes()) == {error_codes.SATURATED, error_codes.CONGESTION, error_codes.DISCARDS}
    await asyncio.sleep(15)
    assert fixture.get_alarm_codes() == []


@in_virtual_time
async def test_port_is_read_after_timeouts_and_rejected_extended_counters():
    fixture = PerfMgrFixture(FULLY_EXTENDED_PMA)
    fixture.times_out = True
    fixture.has_extended = False
    fixture.sm_port_counts["receive_words"] = 99
    await asyncio.sleep(15)
    assert np.isnan(fixture.perfmgr.counter_table.read_times).all()
    fixture.times_out = False
    await asyncio.sleep(20)
    assert (fixture.get_total("receive_words"), fixture.get_alarm_codes()) == (99, [])


@in_virtual_time
async def test_first_sweep_slows_down_under_sa_load():
    idle = PerfMgrFixture(FULLY_EXTENDED_PMA, "fattree2 36")
    loaded = PerfMgrFixture(FULLY_EXTENDED_PMA, "fattree2 36")
    loaded.get_sa_query_count = lambda: int(asyncio.get_running_loop().time() * 5000)
    await asyncio.sleep(2)
    assert 0 < loaded.request_counts.total() < idle.request_counts.total() / 3
    await asyncio.sleep(10)
    assert np.isfinite(loaded.perfmgr.counter_table.read_times[loaded.fabric.get_linked_ports()]).all()


@in_virtual_time
async def test_polling_pauses_while_busy_honors_poll_now_and_stops_on_standby():
    fixture = PerfMgrFixture(FULLY_EXTENDED_PMA, perfmgr_sweep_time_s=600)
    fixture.busy = True
    await asyncio.sleep(30)
    assert not fixture.request_counts
    fixture.busy = False
    await asyncio.sleep(30)
    fixture.request_counts.clear()
    fixture.perfmgr.poll_now(np.array([fixture.port, 10_000]))
    await asyncio.sleep(0.01)
    assert fixture.request_counts.total() == 1
    for _ in range(50):
        fixture.perfmgr.poll_now(np.array([fixture.port]))
        await asyncio.sleep(0.01)
    fixture.snapshot = None
    fixture.perfmgr.wake()
    await asyncio.sleep(700)
    assert (fixture.request_counts.total(), fixture.get_alarm_codes()) == (1, [])


@in_virtual_time
async def test_sweep_time_scales_with_port_count():
    fixture = PerfMgrFixture(EXTENDED_TRAFFIC_PMA, "fattree2 32")
    await asyncio.sleep(3)
    ports = fixture.fabric.get_linked_ports()
    start_time = asyncio.get_running_loop().time()
    assert not np.isnan(fixture.perfmgr.counter_table.read_times[ports]).any()
    fixture.request_counts.clear()
    await asyncio.sleep(fixture.perfmgr.sweep_time_s)
    assert (fixture.perfmgr.counter_table.read_times[ports] > start_time).all()
    assert fixture.request_counts.total() / fixture.perfmgr.sweep_time_s == pytest.approx(STEADY_MADS_PER_S)


@pytest.mark.parametrize(
    ("local", "remote", "options", "expected_rates"),
    [
        ({"width_active": 1}, {"width_active": 1}, {}, ["1xHDR", "4xHDR"]),
        ({"speed_ext_active": 2}, {"speed_ext_active": 2}, {"perfmgr": False}, ["4xEDR", "4xHDR"]),
        ({"width_active": 1, "width_enabled": 1}, {"width_active": 1}, {}, ["1xHDR", "4xHDR"]),
        ({"width_active": 1, "width_enabled": 1}, {"width_active": 1, "width_enabled": 1}, {}, None),
        ({"width_active": 16, "width_supported": 17}, {"width_active": 16}, {}, None),
        ({"speed_ext_active": 0}, {"speed_ext_active": 0}, {"force_link_speed_ext": 30}, None),
    ],
    ids=["narrow", "slow", "disabled at one end", "disabled at both ends", "unsupported at one end", "forced"],
)
def test_degraded_link_detection(local, remote, options, expected_rates):
    async def run_scenario():
        fixture = PerfMgrFixture(FULLY_EXTENDED_PMA, "star 3 link=4xHDR", **options)
        fixture.fabric.port_info = fixture.fabric.port_info.copy()  # the snapshot's is read-only
        for port, values in ((fixture.port, local), (fixture.fabric.peer[fixture.port], remote)):
            fixture.fabric.port_info[port] = list(PortInfo(fixture.fabric.port_info[port]).replace(**values))
        await asyncio.sleep(0.1)
        assert fixture.get_alarm_codes() == ([error_codes.DEGRADED_LINK] if expected_rates else [])
        for alarm in fixture.event_log.get_active_alarms():
            assert re.findall(r"\dx[A-Z]+", alarm.text) == expected_rates

    run_virtual(run_scenario())
