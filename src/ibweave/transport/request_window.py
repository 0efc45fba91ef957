"""Keeps a bounded number of requests in flight on a channel, and completes each exactly once.

VL15 has no flow control, so the window does TCP-style congestion control (see `congestion`). Every
directed route starts at the same switch, so the width is that switch's load and bounds every other
relay's. The first attempt of a request is sent without kernel retries, so that the loss is visible;
the kernel makes the remaining attempts. A retry occupies the window until the next stall check, by
when it has left the relays' queues. Only an answered retry proves a loss, so unresponsive devices
neither shrink the window nor occupy it for long.

When replies stall, a read-only request is duplicated under another TID. A route does not reorder, so
a reply to the duplicate proves the loss, and the width is learned without waiting for timeouts.

With a real channel, the channel's thread advances the window on each reply without waking the event
loop, which only submits batches and detects requests that the kernel never completed.
"""

import asyncio
import struct
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ibweave.transport.congestion import DeviceTimeouts, WidthController
from ibweave.transport.port import Channel
from ibweave.transport.requests import NO_REPLY, Replies, Requests
from ibweave.util.arrays import count_prior_occurrences
from ibweave.wire.layout import Field
from ibweave.wire.mad import RESPONSE_BIT, Mad
from ibweave.wire.umad import HEADER_SIZE, Header

MAX_IN_FLIGHT_PER_DEVICE = 2  # 1 for a slow device
STALL_CHECK_INTERVAL_S = 0.002
LATE_REPLY_FRACTION = 0.1  # of the timeout; a retry that is answered later than this shows a slow device, not a loss
MAX_CONSECUTIVE_TIMEOUTS = 3  # per device; its remaining requests in the batch then fail without being sent
LOSSY_HOLD_S = 30.0
READ_BATCH_SIZE = 16  # replies read before the window is refilled, to amortize thread wakeups
BUILD_CHUNK_SIZE = 2048  # packets built at a time

_LOW_TID = Field(Mad.tid.offset + 32, 32).add_byte_offset(HEADER_SIZE)  # the kernel overwrites the upper 32 bits
_REPLY_FIELDS = struct.Struct(f">4xI{HEADER_SIZE - 8}x3xBH6xI")  # umad status, method, MAD status, low TID
_DUPLICATE_BIT = 1 << 31  # of the TID
_SEND_HISTORY_MASK = 0xFFF
_STATUS_MASK = (1 << Mad.status.width) - 1


@dataclass(frozen=True)
class WindowLimits:
    max_in_flight: int = 32
    timeout_ms: int = 200
    retries: int = 3


@dataclass
class MadCounters:
    """Cumulative counts since the window was created."""

    requests: int = 0
    losses: int = 0  # first attempts without a reply
    timeouts: int = 0  # requests without a reply after all retries


class _Batch:
    __slots__ = (
        "consecutive_timeouts",
        "data",
        "future",
        "is_read_only",
        "pending_count",
        "reply_size",
        "reply_span",
        "serial",
        "status",
        "timeout_multiplier",
        "unsent",
    )

    def __init__(self, requests: Requests, future: asyncio.Future[Replies], serial: int) -> None:
        self.future = future
        self.timeout_multiplier = requests.timeout_multiplier
        self.is_read_only = requests.is_read_only
        self.serial = serial
        self.reply_span = slice(HEADER_SIZE + requests.reply_span.start, HEADER_SIZE + requests.reply_span.stop)
        self.reply_size = self.reply_span.stop - self.reply_span.start
        self.pending_count = len(requests.devices)
        self.status = [NO_REPLY] * self.pending_count
        self.data = bytearray(self.pending_count * self.reply_size)
        self.consecutive_timeouts: dict[int, int] = {}  # by device
        self.unsent: Iterator[_Request] = iter(())

    def set_result(self) -> None:
        if not self.future.done():
            data = np.frombuffer(self.data, np.uint8).reshape(len(self.status), self.reply_size)
            self.future.set_result(Replies(np.array(self.status, np.int64), data))

    def set_exception(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)


_Request = tuple[_Batch, int, int, int, bytes]  # batch, index in the batch, device, TID, packet


class RequestWindow:
    def __init__(
        self, channel: Channel, limits: WindowLimits, on_request: Callable[[bytes], None] | None = None
    ) -> None:
        """`on_request` is called in the event loop with each unsolicited packet."""
        self.limits = limits
        self.counters = MadCounters()
        self._controller = WidthController(limits.max_in_flight)
        self._device_timeouts = DeviceTimeouts(limits.timeout_ms)
        self._channel = channel
        self._on_request = on_request
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._batches: list[_Batch] = []  # served newest first, so that a poll or a repair precedes bulk work
        self._first_attempts: dict[int, _Request] = {}
        self._retries: dict[int, _Request] = {}
        self._in_flight_counts: dict[int, int] = {}  # requests in flight, by device
        self._deferred: dict[int, deque[_Request]] = {}  # by device at its in-flight limit; newest batch first
        self._ready: deque[_Request] = deque()
        self._ages: Counter[int] = Counter()  # by TID: timeout intervals in flight
        self._loss_event_tids: set[int] = set()  # in flight at the last halving, so part of the same loss event
        self._in_flight_at_send = [0] * (_SEND_HISTORY_MASK + 1)  # by the low bits of the TID
        self._timed_attempts: dict[int, tuple[float, int]] = {}  # by TID, unless routine: start time, multiplier
        self._recent_retries: set[int] = set()  # TIDs of the retries that still occupy the window
        self._no_duplicate_devices: set[int] = set()  # a reply took longer than a stall check, without being lost
        self._tids_at_stall_check: set[int] = set()
        self._stall_timer: asyncio.TimerHandle | None = None
        self._next_tid = 1
        self._recovered_count = 0
        self._lossy_until = 0.0
        self._watchdog: asyncio.TimerHandle | None = None
        channel.watch(self._read_packets)

    @property
    def width(self) -> int:
        return self._controller.width

    async def exchange(self, requests: Requests) -> Replies:
        """Send all `requests`, in any order, and wait until each is answered or has timed out.

        Raises any exception of `requests.build`, in whichever thread it ran. Some requests may have been sent by then.
        """
        batch = _Batch(requests, self._loop.create_future(), self.counters.requests)
        if not batch.pending_count:
            batch.set_result()
            return await batch.future
        batch.unsent = self._generate_requests(batch, requests)
        with self._lock:
            self.counters.requests += batch.pending_count
            self._controller.relax_ceiling(self._loop.time())
            self._batches.append(batch)
            self._fill_window()
        if batch.is_read_only:
            self._schedule_stall_check()
        self._watchdog = self._watchdog or self._loop.call_later(self.limits.timeout_ms / 1000, self._check_overdue)
        try:
            return await batch.future
        finally:
            with self._lock:
                batch.unsent = iter(())  # a cancelled batch sends no more
                if batch.pending_count:
                    self._abandon_requests(batch)

    def _abandon_requests(self, batch: _Batch) -> None:
        """Free the slots of a cancelled `batch`, or a resend over another route would wait for its timeouts."""
        retry_count = len(self._retries)
        for requests in (self._first_attempts, self._retries):
            for tid in [tid for tid, request in requests.items() if request[0] is batch]:
                self._timed_attempts.pop(tid, None)
                self._recent_retries.discard(tid)
                self._complete_request(requests.pop(tid))
        self._recovered_count += retry_count - len(self._retries)  # an abandoned retry proves no loss
        self._fill_window()

    def is_lossy(self) -> bool:
        """Return whether a retry succeeded in the last LOSSY_HOLD_S. Unresponsive devices never cause that."""
        if self._recovered_count != (
            recovered_count := self.counters.losses - self.counters.timeouts - len(self._retries)
        ):
            self._recovered_count = recovered_count
            self._lossy_until = self._loop.time() + LOSSY_HOLD_S
        return self._loop.time() < self._lossy_until

    def _generate_requests(self, batch: _Batch, requests: Requests) -> Iterator[_Request]:
        order = np.argsort(count_prior_occurrences(requests.devices), kind="stable")  # round-robin over the devices
        timeout_header = np.frombuffer(
            Header(timeout_ms=self.limits.timeout_ms * batch.timeout_multiplier).pack(), np.uint8
        )
        try:
            for start in range(0, len(order), BUILD_CHUNK_SIZE):
                indexes = order[start : start + BUILD_CHUNK_SIZE]
                tids = (self._next_tid + np.arange(len(indexes))) % _DUPLICATE_BIT
                self._next_tid += len(indexes)
                rows = requests.build(indexes)
                rows[:, : len(timeout_header)] |= timeout_header
                _LOW_TID.set_column(rows, tids)
                packets = rows.view(f"V{rows.shape[1]}")[:, 0].tolist()
                devices = requests.devices[indexes].tolist()
                yield from zip([batch] * len(indexes), indexes.tolist(), devices, tids.tolist(), packets, strict=True)
        except Exception as error:
            self._fail_batch(batch, error)

    def _fail_batch(self, batch: _Batch, error: Exception) -> None:
        """Raise `error` in the batch's `exchange`. Raised in the channel's thread, it would reach no caller."""
        batch.unsent = iter(())
        self._loop.call_soon_threadsafe(batch.set_exception, error)

    def _fill_window(self) -> None:
        first_attempts, in_flight_counts = self._first_attempts, self._in_flight_counts
        slow_devices = self._device_timeouts.multipliers
        width = self._controller.width - len(self._recent_retries)
        while (in_flight_count := len(first_attempts)) < width:
            if self._ready:
                request = self._ready.popleft()
            elif not self._batches:
                return
            elif (next_request := next(self._batches[-1].unsent, None)) is None:
                self._batches.pop()
                continue
            else:
                request = next_request
                in_flight = in_flight_counts.get(request[2], 0)
                if in_flight and (in_flight >= MAX_IN_FLIGHT_PER_DEVICE or request[2] in slow_devices):
                    self._defer_request(request)
                    continue
                in_flight_counts[request[2]] = in_flight + 1
            batch, _, device, tid, packet = request
            if batch.future.done() or (
                batch.consecutive_timeouts and batch.consecutive_timeouts.get(device, 0) >= MAX_CONSECUTIVE_TIMEOUTS
            ):
                self._complete_request(request)
                continue
            first_attempts[tid] = request
            self._in_flight_at_send[tid & _SEND_HISTORY_MASK] = in_flight_count
            if device in slow_devices:
                self._timed_attempts[tid] = self._loop.time(), self._get_timeout_multiplier(request)
                packet = self._build_attempt(request, 0)
            try:
                self._channel.send(packet)
            except OSError:
                pass  # a reply may still arrive; otherwise the watchdog times the request out
            except Exception as error:
                self._fail_batch(batch, error)

    def _get_timeout_multiplier(self, request: _Request) -> int:
        return max(request[0].timeout_multiplier, self._device_timeouts.multipliers.get(request[2], 1))

    def _build_attempt(self, request: _Request, retries: int) -> bytes:
        timeout_ms = self.limits.timeout_ms * self._get_timeout_multiplier(request)
        header = Header.from_packet(request[4])._replace(timeout_ms=timeout_ms, retries=retries)
        return header.pack() + request[4][HEADER_SIZE:]

    def _defer_request(self, request: _Request) -> None:
        batch, _, device, _, _ = request
        device_queue = self._deferred.setdefault(device, deque())
        if device_queue and batch.serial > device_queue[-1][0].serial:
            device_queue.appendleft(request)
        else:
            device_queue.append(request)

    def _read_packets(self) -> None:
        while packets := list(islice(iter(self._channel.receive, None), READ_BATCH_SIZE)):
            with self._lock:
                for packet in packets:
                    if len(packet) < _REPLY_FIELDS.size:
                        continue
                    umad_status, method, status, tid = _REPLY_FIELDS.unpack_from(packet)
                    if method & RESPONSE_BIT:
                        if not umad_status:  # a failed send of a local response has the requester's TID
                            self._handle_reply(tid, status & _STATUS_MASK, packet)
                    elif umad_status:
                        self._handle_timeout(tid)
                    elif self._on_request:
                        self._loop.call_soon_threadsafe(self._on_request, packet)
                self._fill_window()

    def _handle_reply(self, tid: int, status: int, packet: bytes) -> None:
        if (request := self._first_attempts.pop(tid, None)) is None:
            if (request := self._recover_request(tid)) is None:
                return
        elif self._timed_attempts and (attempt := self._timed_attempts.pop(tid, None)):
            self._device_timeouts.record_reply(request[2], self._loop.time() - attempt[0])
            self._no_duplicate_devices.add(request[2])
        batch, index, device, _, _ = request
        if len(data := packet[batch.reply_span]) == batch.reply_size:
            batch.status[index] = status
            batch.data[index * batch.reply_size : (index + 1) * batch.reply_size] = data
        if batch.consecutive_timeouts:
            batch.consecutive_timeouts.pop(device, None)
        if self._controller.width < self._controller.ceiling:
            self._controller.record_reply()
        self._complete_request(request)

    def _recover_request(self, tid: int) -> _Request | None:
        """Return the request whose duplicate or retry has `tid`, if it is in flight, and record the loss or delay."""
        if tid & _DUPLICATE_BIT:
            if request := self._first_attempts.pop(tid ^ _DUPLICATE_BIT, None):
                self._timed_attempts.pop(request[3], None)
                self.counters.losses += 1
                self._record_loss(request[3])
        elif request := self._retries.pop(tid, None):
            self._recent_retries.discard(tid)
            self._no_duplicate_devices.discard(request[2])
            retry_time, multiplier = self._timed_attempts.pop(tid)
            timeout_s = multiplier * self.limits.timeout_ms / 1000
            if (delay_s := self._loop.time() - retry_time) <= LATE_REPLY_FRACTION * timeout_s:
                self._record_loss(tid)
            else:  # the device has yet to process each retry, which delays the next request
                self._device_timeouts.record_reply(request[2], (timeout_s + delay_s) * (2 + delay_s // timeout_s))
        return request

    def _record_loss(self, tid: int) -> None:
        if is_new_event := tid not in self._loss_event_tids:
            self._loss_event_tids = {*self._first_attempts, *self._retries}
        in_flight_count = self._in_flight_at_send[tid & _SEND_HISTORY_MASK]
        self._controller.record_loss(in_flight_count, is_new_event, self._loop.time())

    def _handle_timeout(self, tid: int) -> None:
        self._ages.pop(tid, None)
        attempt = self._timed_attempts.pop(tid, None)
        if request := self._first_attempts.pop(tid, None):
            self.counters.losses += 1
            if not self.limits.retries:
                self._record_loss(tid)
            elif not request[0].future.done():
                self._send_retry(request)
                return
        elif not (request := self._retries.pop(tid, None)):
            return
        elif attempt and attempt[1] < self._get_timeout_multiplier(request):  # the device has since proved slow
            self._send_retry(request)
            return
        batch, _, device, _, _ = request
        self._recent_retries.discard(tid)
        self._device_timeouts.record_timeout(device)
        self.counters.timeouts += 1
        batch.consecutive_timeouts[device] = batch.consecutive_timeouts.get(device, 0) + 1
        self._complete_request(request)

    def _send_retry(self, request: _Request) -> None:
        tid = request[3]
        self._retries[tid] = request
        self._recent_retries.add(tid)
        self._timed_attempts[tid] = self._loop.time(), self._get_timeout_multiplier(request)
        self._loop.call_soon_threadsafe(self._schedule_stall_check)
        with suppress(OSError):
            self._channel.send(self._build_attempt(request, self.limits.retries - 1))

    def _complete_request(self, request: _Request) -> None:
        batch, _, device, _, _ = request
        device_queue = self._deferred.get(device)
        if device_queue and (device not in self._device_timeouts.multipliers or self._in_flight_counts[device] == 1):
            self._ready.append(device_queue.popleft())  # it inherits the device's slot
            if not device_queue:
                del self._deferred[device]
        elif (in_flight := self._in_flight_counts.pop(device)) > 1:
            self._in_flight_counts[device] = in_flight - 1
        batch.pending_count -= 1
        if not batch.pending_count:
            self._loop.call_soon_threadsafe(batch.set_result)

    def _schedule_stall_check(self) -> None:
        self._stall_timer = self._stall_timer or self._loop.call_later(STALL_CHECK_INTERVAL_S, self._check_stall)

    def _check_stall(self) -> None:
        """Release the retries' slots. If no request was sent since the last check, duplicate the oldest read."""
        self._stall_timer = None
        with self._lock:
            tids = set(self._first_attempts)
            if tids <= self._tids_at_stall_check and (request := self._find_request_to_duplicate()):
                self._send_duplicate(request)
            self._tids_at_stall_check = tids
            self._recent_retries.clear()
            self._fill_window()
            if self._find_request_to_duplicate():
                self._schedule_stall_check()

    def _find_request_to_duplicate(self) -> _Request | None:
        for tid, request in self._first_attempts.items():
            if (
                request[0].is_read_only
                and tid not in self._timed_attempts
                and request[2] not in self._no_duplicate_devices
            ):
                return request
        return None

    def _send_duplicate(self, request: _Request) -> None:
        self._timed_attempts[request[3]] = self._loop.time(), request[0].timeout_multiplier
        packet = bytearray(request[4])
        packet[_LOW_TID.span] = (request[3] | _DUPLICATE_BIT).to_bytes(4)
        with suppress(OSError):
            self._channel.send(bytes(packet))

    def _check_overdue(self) -> None:
        """Time out overdue requests. The kernel reports timeouts, but not every kind of send failure."""
        with self._lock:
            self._ages = Counter({tid: self._ages[tid] + 1 for tid in (*self._first_attempts, *self._retries)})
            for attempt_count, requests in ((self.limits.retries, self._retries), (1, self._first_attempts)):
                for tid in [
                    tid
                    for tid, request in requests.items()
                    if self._ages[tid]
                    > attempt_count * self._timed_attempts.get(tid, (0, request[0].timeout_multiplier))[1] + 1
                ]:
                    self._handle_timeout(tid)
            self._fill_window()
            in_flight = self._first_attempts or self._retries
        self._watchdog = (
            self._loop.call_later(self.limits.timeout_ms / 1000, self._check_overdue) if in_flight else None
        )
