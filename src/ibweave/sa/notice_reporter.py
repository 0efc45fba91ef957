"""Send notices to subscribers as SA Reports.

One switch reboot can generate dozens of Reports for every host. Events are therefore queued, and the event loop
sends them in small batches between its other work. The kernel retransmits a Report until it is acknowledged.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import NamedTuple

from ibweave.sa.index.subnet_index import PKeyTable, SubnetIndex, get_usable_pkeys
from ibweave.sa.records.inform_info import Subscription
from ibweave.sa.report_window import RETRIES, TIMEOUT_MS, ReportWindow
from ibweave.wire.layout import Field
from ibweave.wire.mad import GSI_Q_KEY, MadClass, Method
from ibweave.wire.sa import CLASS_VERSION, SA_HEADER_SIZE, SaAttribute, SaMad
from ibweave.wire.smp import DATA_SIZE, Notice, NoticeDetails, PortInfo, Trap

MAX_QUEUED_EVENTS = 1 << 16  # more than a fabric has ports
REPORT_BATCH_SIZE = 64
BATCH_INTERVAL_S = 0.001
FULL_WINDOW_POLL_INTERVAL_S = 0.01
_SUBNET_MANAGEMENT, _CLASS_MANAGER = 3, 4  # Notice.Type and Notice.ProducerType
_GROUP_TRAPS = (Trap.GROUP_CREATED, Trap.GROUP_DELETED)
_OFFENDING_M_KEY = Field(192, 64)  # in the DataDetails of trap 256


class NoticeEvent(NamedTuple):
    notice: Notice
    pkeys: PKeyTable  # only ports that can communicate under one of these receive the notice


def build_sm_event(subnet_index: SubnetIndex, trap: Trap, gid: int, pkeys: PKeyTable) -> NoticeEvent:
    """Build one of the notices 64 to 67, which the SM itself issues."""
    sm_port = subnet_index.snapshot.local_port
    notice = Notice(NoticeDetails.pack(gid=gid).ljust(Notice.size, b"\0")).replace(
        is_generic=1,
        type=_SUBNET_MANAGEMENT,
        producer=_CLASS_MANAGER,
        trap=trap,
        issuer_lid=int(subnet_index.fabric.lid[sm_port]),
        issuer_gid=subnet_index.get_gid(sm_port),
    )
    return NoticeEvent(Notice(notice), pkeys)


def build_trap_event(subnet_index: SubnetIndex, trap: bytes, sender: int) -> NoticeEvent:
    notice = bytearray(trap[:DATA_SIZE].ljust(Notice.size, b"\0"))
    Notice.issuer_gid.put(notice, subnet_index.get_gid(sender))
    # A trap from the SM's local port has IssuerLID 0.
    Notice.issuer_lid.put(notice, int(subnet_index.fabric.lid[sender]))
    if Notice.is_generic.get(notice) and Notice.trap.get(notice) == Trap.BAD_M_KEY:
        _OFFENDING_M_KEY.put(notice, 0)  # invalid for this port, but possibly valid for others
    return NoticeEvent(Notice(notice), subnet_index.snapshot.pkeys[sender])


def is_newer_than_snapshot(subnet_index: SubnetIndex, trap: bytes, sender: int) -> bool:
    """Return whether `trap` announces a CapabilityMask bit that the current snapshot lacks.

    srp_daemon reads the PortInfoRecord as soon as it is notified of a new target, and relies on that record.
    """
    if not Notice.is_generic.get(trap) or Notice.trap.get(trap) != Trap.PORT_CHANGED:
        return False
    fabric = subnet_index.fabric
    known_mask = PortInfo(fabric.port_info[sender]).capability_mask if sender < fabric.port_count else 0
    return bool(NoticeDetails.capability_mask.get(trap) & ~known_mask)


class NoticeReporter:
    def __init__(
        self,
        agent: int,
        send_packet: Callable[[bytes], None],
        lock: threading.RLock,
        get_subscribers: Callable[[int], Iterator[tuple[SubnetIndex, Subscription]]],
        window: ReportWindow,
    ) -> None:
        self._window = window
        self._agent = agent
        self._send_packet = send_packet
        self._lock = lock
        self._get_subscribers = get_subscribers
        self._loop = asyncio.get_running_loop()
        self._events: deque[NoticeEvent] = deque(maxlen=MAX_QUEUED_EVENTS)
        # Lower priority, because any host can trigger them.
        self._group_events: deque[NoticeEvent] = deque(maxlen=MAX_QUEUED_EVENTS)
        self._pending_reports: Iterator[bytes | None] | None = None
        self._tids = count(1)

    def enqueue_event(self, event: NoticeEvent) -> None:
        """Queue `event`. Callable from any thread, with the SA lock held."""
        (self._group_events if event.notice.trap in _GROUP_TRAPS else self._events).append(event)
        if self._pending_reports is None:
            self._pending_reports = self._generate_reports()
            self._loop.call_soon_threadsafe(self._send_batch)

    def discard_events(self) -> None:
        self._events.clear()
        self._group_events.clear()
        self._window.clear()
        if self._pending_reports is not None:
            self._pending_reports = iter(())

    def _send_batch(self) -> None:
        with self._lock:
            batch_size = min(REPORT_BATCH_SIZE, self._window.count_free_slots())
            reports = list(islice(self._pending_reports or (), batch_size))
            if len(reports) < batch_size:
                self._pending_reports = None
            else:
                self._loop.call_later(BATCH_INTERVAL_S if batch_size else FULL_WINDOW_POLL_INTERVAL_S, self._send_batch)
        for report in filter(None, reports):
            self._send_packet(report)

    def _generate_reports(self) -> Iterator[bytes | None]:
        """Yield a Report for each matching subscription, and None for each other one."""
        while events := self._events or self._group_events:
            event = events.popleft()
            yield None  # an event with no subscribers also counts against the batch size
            for subnet_index, subscription in self._get_subscribers(event.notice.trap):
                is_match = subscription.matches_notice(subnet_index, event.notice)
                if is_match and _is_visible_to(subnet_index, subscription.port, event):
                    yield self._build_report(subnet_index, subscription, event.notice)
                else:
                    yield None

    def _build_report(self, subnet_index: SubnetIndex, subscription: Subscription, notice: Notice) -> bytes:
        routing_sl = subnet_index.get_routing_sl(subnet_index.snapshot.local_port, subscription.port)
        address = subscription.address._replace(
            agent=self._agent,
            status=0,
            timeout_ms=TIMEOUT_MS,
            retries=RETRIES,
            q_key=GSI_Q_KEY,
            lid=int(subnet_index.fabric.lid[subscription.port]),
            sl=routing_sl | subscription.address.sl & subnet_index.free_sl_bits,
        )
        tid = next(self._tids) & 0xFFFFFFFF
        self._window.add_report(tid, subscription.qp)
        header = SaMad.pack(
            base_version=1,
            mad_class=MadClass.ADMINISTRATION,
            class_version=CLASS_VERSION,
            method=Method.REPORT,
            tid=tid,
            attribute=SaAttribute.NOTICE,
            record_words=Notice.size // 8,
        )
        return address.pack() + (header[:SA_HEADER_SIZE] + notice.data).ljust(SaMad.size, b"\0")


def _is_visible_to(subnet_index: SubnetIndex, port: int, event: NoticeEvent) -> bool:
    return subnet_index.has_end_port(port) and bool(get_usable_pkeys(subnet_index.snapshot.pkeys[port], event.pkeys))
