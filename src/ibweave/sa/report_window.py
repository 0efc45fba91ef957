"""Tracks the unacknowledged Reports, each of which holds kernel memory until its ReportResp or its last timeout."""

from collections.abc import Callable

from ibweave.sa.records.inform_info import SubscriberQp

MAX_REPORTS_IN_FLIGHT = 256
TIMEOUT_MS = 1000
RETRIES = 3
COMPLETION_TIMEOUT_S = 2 * (RETRIES + 1) * TIMEOUT_MS / 1000  # a Report whose write failed never completes
SUBSCRIBER_TIMEOUT_S = 10.0  # between a QP's first and last timeout, with no ReportResp in between
MAX_TRACKED_QPS = 1 << 16


class ReportWindow:
    """Not thread-safe: hold the SA lock."""

    def __init__(self, clock: Callable[[], float], on_subscriber_lost: Callable[[SubscriberQp], None]) -> None:
        self._clock = clock
        self._on_subscriber_lost = on_subscriber_lost
        self._in_flight: dict[int, tuple[SubscriberQp, float]] = {}  # by TID: the destination and the send time
        self._first_timeout_times: dict[SubscriberQp, float] = {}

    def count_free_slots(self) -> int:
        if len(self._in_flight) >= MAX_REPORTS_IN_FLIGHT:
            oldest_time = self._clock() - COMPLETION_TIMEOUT_S
            self._in_flight = {tid: entry for tid, entry in self._in_flight.items() if entry[1] > oldest_time}
        return MAX_REPORTS_IN_FLIGHT - len(self._in_flight)

    def add_report(self, tid: int, qp: SubscriberQp) -> None:
        self._in_flight[tid] = qp, self._clock()

    def complete_report(self, tid: int, is_acknowledged: bool) -> None:
        if tid not in self._in_flight:
            return
        qp, _ = self._in_flight.pop(tid)
        first_timeout_time = self._first_timeout_times.pop(qp, self._clock())
        if is_acknowledged:
            return
        if self._clock() >= first_timeout_time + SUBSCRIBER_TIMEOUT_S:
            self._on_subscriber_lost(qp)
            return
        self._first_timeout_times[qp] = first_timeout_time
        if len(self._first_timeout_times) > MAX_TRACKED_QPS:
            del self._first_timeout_times[next(iter(self._first_timeout_times))]

    def clear(self) -> None:
        self._in_flight.clear()
        self._first_timeout_times.clear()
