"""The IPoIB send ring.

Completions are expensive, so only every SIGNAL_INTERVAL-th send is signalled, and its completion also frees all
earlier slots. That would leave the last sends of a burst in the ring indefinitely, so a signalled zero-length send
is posted after the ring has been idle for IDLE_CHECK_INTERVAL_S.
"""

from collections import deque
from collections.abc import Callable

from ibweave.ipoib.statistics import InterfaceStatistics

SLOT_COUNT = 64
SIGNAL_INTERVAL = 16
MAX_BACKLOG = 256  # while the ring is stopped
IDLE_CHECK_INTERVAL_S = 0.25


class SendRing[Request]:
    def __init__(
        self,
        post_send: Callable[[Request, int, bool], None],
        build_zero_length_send: Callable[[], Request],
        call_later: Callable[[float, Callable[[], None]], object],
        statistics: InterfaceStatistics,
    ) -> None:
        """`post_send` takes the request, its slot, and whether it is signalled."""
        self._post_send = post_send
        self._build_zero_length_send = build_zero_length_send
        self._call_later = call_later
        self._statistics = statistics
        self._in_flight: deque[Request] = deque()  # the HCA may read these until they are reaped
        self._backlog: deque[Request] = deque()
        self._head = 0  # the total number of posted sends
        self._signalled_head = 0  # `_head` after the last signalled send
        self._head_at_timer_start: int | None = None  # None while the timer is not running
        self._stopped = False

    def __len__(self) -> int:
        return len(self._in_flight) + len(self._backlog)

    def send(self, request: Request) -> None:
        if not self._stopped:
            self._statistics.sent += 1
            self._post_to_slot(request, self._head % SIGNAL_INTERVAL == SIGNAL_INTERVAL - 1)
        elif len(self._backlog) < MAX_BACKLOG:
            self._backlog.append(request)
        else:
            self._statistics.dropped_from_backlog += 1

    def handle_completion(self, slot: int, ok: bool) -> None:
        """Free all slots up to `slot`. A failed send completes even if it was not signalled."""
        self._statistics.send_completions += 1
        if not ok:
            self._statistics.send_errors += 1
        tail = self._head - len(self._in_flight)
        for _ in range((slot - tail) % SLOT_COUNT + 1):
            self._in_flight.popleft()
        if len(self._in_flight) <= SLOT_COUNT // 2:
            self._stopped = False
        while self._backlog and not self._stopped:
            self.send(self._backlog.popleft())

    def _post_to_slot(self, request: Request, signalled: bool) -> None:
        slot = self._head % SLOT_COUNT
        self._in_flight.append(request)
        self._head += 1
        if signalled:
            self._signalled_head = self._head
        elif self._head_at_timer_start is None:
            self._start_timer()
        if len(self._in_flight) == SLOT_COUNT:
            self._stopped = True
            self._statistics.ring_stops += 1
        self._post_send(request, slot, signalled)

    def _start_timer(self) -> None:
        self._head_at_timer_start = self._head
        self._call_later(IDLE_CHECK_INTERVAL_S, self._on_timer)

    def _on_timer(self) -> None:
        idle = self._head_at_timer_start == self._head
        self._head_at_timer_start = None
        if not self._in_flight or self._signalled_head == self._head:
            return
        if idle and not self._stopped:
            self._statistics.zero_length_sends += 1
            self._post_to_slot(self._build_zero_length_send(), signalled=True)
        else:
            self._start_timer()
