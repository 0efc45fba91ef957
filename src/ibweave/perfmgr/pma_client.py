"""Reads port counters from the PMAs, each at the greatest bit width that the device supports.

Error counters are never cleared: operators and other tools rely on them for diagnosis.
A 32-bit traffic counter is cleared at half its range, because it would soon saturate.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ibweave.fabric.model import pad_to_length
from ibweave.perfmgr.counter_table import COLUMN_BY_COUNTER, COUNTERS, Counts
from ibweave.subnet.gmp import build_gmp_packets
from ibweave.subnet.snapshot import Snapshot
from ibweave.transport.port import Port, Registration
from ibweave.transport.request_window import RequestWindow, WindowLimits
from ibweave.transport.requests import NO_REPLY, Replies, Requests
from ibweave.util.arrays import Ints, Mask
from ibweave.wire.layout import Layout
from ibweave.wire.mad import ClassPortInfo, MadClass, Method, Status
from ibweave.wire.pma import (
    CLASS_VERSION,
    CounterAttribute,
    CounterCapability,
    CounterCapability2,
    PerformanceMad,
    PortCounters,
    PortCountersExtended,
)
from ibweave.wire.umad import HEADER_SIZE

LIMITS = WindowLimits(max_in_flight=16, timeout_ms=500, retries=1)
UNKNOWN = -1
EXTENDED_ERRORS = 1 << 16  # an internal flag, above the 16 bits of ClassPortInfo.CapabilityMask
EXTENDED_TRAFFIC = int(CounterCapability.EXTENDED | CounterCapability.EXTENDED_WITHOUT_CASTS)

_PAYLOAD_OFFSET = PerformanceMad.payload.span.start
_IS_TRAFFIC = np.array([name.endswith(("_words", "_packets")) for name in COUNTERS])
_IS_CLEARABLE = _IS_TRAFFIC | (np.array(COUNTERS) == "transmit_wait")
_PORT_COUNTERS_MAXIMA = np.array([(1 << PortCounters.fields[name].width) - 1 for name in COUNTERS], np.uint64)
_CAPABILITY_BY_OPTIONAL_COUNTER = {
    "transmit_wait": CounterCapability.XMIT_WAIT,
    "qp1_dropped": CounterCapability.QP1_DROPPED,
}


class CounterReading(NamedTuple):
    ports: Ints  # the ports that responded
    values: Counts  # by [index in `ports`, column]
    saturated: Mask
    to_clear: Mask


class PmaClient:
    def __init__(self, port: Port) -> None:
        channel = port.open(Registration(MadClass.PERFORMANCE, CLASS_VERSION))
        self.window = RequestWindow(channel, LIMITS)
        self._agent = channel.get_agent_id(MadClass.PERFORMANCE)
        self._capabilities: Ints = np.zeros(0, np.int64)  # by end port

    def count_mads(self, end_ports: Ints) -> int:
        """Return the number of MADs needed to read one port for each entry of `end_ports`."""
        capabilities = pad_to_length(self._capabilities, int(end_ports.max(initial=0)) + 1, UNKNOWN)[end_ports]
        return len(end_ports) + int(np.count_nonzero((capabilities == UNKNOWN) | (capabilities & EXTENDED_ERRORS == 0)))

    def invalidate_capabilities(self, ports: Ints) -> None:
        self._capabilities[ports[ports < len(self._capabilities)]] = UNKNOWN

    async def read_counters(self, snapshot: Snapshot, ports: Ints) -> CounterReading:
        capabilities = await self._fetch_capabilities(snapshot, ports)
        ports = ports[capabilities != UNKNOWN]
        capabilities = capabilities[capabilities != UNKNOWN]
        has_extended_traffic = capabilities & EXTENDED_TRAFFIC != 0
        has_extended_errors = capabilities & EXTENDED_ERRORS != 0
        is_extended = (has_extended_traffic[:, None] & _IS_TRAFFIC) | has_extended_errors[:, None]
        values = np.zeros(is_extended.shape, np.uint64)
        has_replied = np.ones(len(ports), np.bool_)
        for attribute, layout, is_needed in (
            (CounterAttribute.PORT_COUNTERS_EXTENDED, PortCountersExtended, is_extended),
            (CounterAttribute.PORT_COUNTERS, PortCounters, ~is_extended),
        ):
            rows = np.flatnonzero(is_needed.any(axis=1))
            replies = await self._exchange_mads(snapshot, ports[rows], Method.GET, attribute, layout)
            has_replied[rows] &= replies.ok
            for column in np.flatnonzero(is_needed.any(axis=0)):
                counts = layout.fields[COUNTERS[column]].get_uint64_column(replies.data)
                values[rows, column] += counts * is_needed[rows, column]
            if layout is PortCountersExtended:  # a device may advertise PortCountersExtended and still reject it
                unsupported_ports = ports[rows[replies.status == Status.UNSUPPORTED_ATTRIBUTE]]
                end_ports = snapshot.fabric.end_port_of[unsupported_ports]
                self._capabilities[end_ports] &= ~(EXTENDED_TRAFFIC | EXTENDED_ERRORS)
        for name, capability in _CAPABILITY_BY_OPTIONAL_COUNTER.items():
            values[capabilities & (int(capability) | EXTENDED_ERRORS) == 0, COLUMN_BY_COUNTER[name]] = 0
        saturated = values == np.where(is_extended, np.iinfo(np.uint64).max, _PORT_COUNTERS_MAXIMA)
        to_clear = ~is_extended & _IS_CLEARABLE & (values > _PORT_COUNTERS_MAXIMA // 2)
        return CounterReading(ports[has_replied], values[has_replied], saturated[has_replied], to_clear[has_replied])

    async def clear_counters(self, snapshot: Snapshot, ports: Ints, columns: Mask) -> Mask:
        """Clear the PortCounters selected by `columns`. Return which of `ports` confirmed the Set."""
        counter_select = columns @ (1 << np.arange(len(COUNTERS)))
        replies = await self._exchange_mads(
            snapshot,
            ports,
            Method.SET,
            CounterAttribute.PORT_COUNTERS,
            PortCounters,
            counter_select=counter_select & 0xFFFF,
            counter_select2=counter_select >> 16,
        )
        return replies.ok

    async def _fetch_capabilities(self, snapshot: Snapshot, ports: Ints) -> Ints:
        self._capabilities = pad_to_length(self._capabilities, snapshot.fabric.port_count, UNKNOWN)
        end_ports = snapshot.fabric.end_port_of[ports]
        if len(unknown_ports := np.unique(end_ports[self._capabilities[end_ports] == UNKNOWN])):
            replies = await self._exchange_mads(
                snapshot, unknown_ports, Method.GET, CounterAttribute.CLASS_PORT_INFO, ClassPortInfo
            )
            has_extended_errors = (
                ClassPortInfo.capability_mask2.get_column(replies.data) & CounterCapability2.EXTENDED_ERRORS != 0
            )
            advertised = ClassPortInfo.capability_mask.get_column(replies.data)
            advertised = np.where(has_extended_errors, advertised | EXTENDED_ERRORS, advertised)
            needs_retry = np.isin(replies.status, (NO_REPLY, Status.BUSY))
            self._capabilities[unknown_ports] = np.where(needs_retry, UNKNOWN, np.where(replies.ok, advertised, 0))
        return self._capabilities[end_ports]

    async def _exchange_mads(
        self, snapshot: Snapshot, ports: Ints, method: Method, attribute: int, layout: type[Layout], **fields: ArrayLike
    ) -> Replies:
        fabric = snapshot.fabric
        mad = PerformanceMad.pack(
            base_version=1,
            mad_class=MadClass.PERFORMANCE,
            class_version=CLASS_VERSION,
            method=method,
            attribute=attribute,
        )
        end_ports = fabric.end_port_of[ports]
        packets = build_gmp_packets(snapshot, self._agent, mad, end_ports)
        if layout is not ClassPortInfo:
            payload = layout.pack_rows(len(ports), port_select=fabric.port_number[ports], **fields)
            packets[:, HEADER_SIZE + _PAYLOAD_OFFSET :][:, : layout.size] = payload
        return await self.window.exchange(
            Requests(end_ports, packets.__getitem__, slice(_PAYLOAD_OFFSET, _PAYLOAD_OFFSET + layout.size))
        )
