"""Receive SA requests, serve the requesters round-robin and send the responses, all in the channel's thread."""

import errno
import threading
from collections.abc import Callable, Iterable
from itertools import islice

from ibweave.events import ErrorCode, EventLog
from ibweave.fabric.model import NONE
from ibweave.sa import error_codes
from ibweave.sa.db.database import SaDatabase
from ibweave.sa.handler_table import HandlerTable
from ibweave.sa.index.subnet_index import SubnetIndex
from ibweave.sa.records.inform_info import SubscriberQp
from ibweave.sa.report_window import ReportWindow
from ibweave.sa.request import MAX_REPLY_BYTES, RecordChunks, SaError, SaRequest
from ibweave.sa.scheduler import MAX_QUEUED_PER_PORT, ClientQueue, ResponseJob, RoundRobinScheduler
from ibweave.sa.statistics import OTHER_ATTRIBUTE, SaStatistics
from ibweave.transport.port import Channel
from ibweave.util.token_bucket import TokenBuckets
from ibweave.wire.mad import Mad, Method
from ibweave.wire.sa import SaAttribute, SaStatus
from ibweave.wire.umad import HEADER_SIZE, LID, STATUS

METHODS = (Method.GET, Method.SET, Method.GET_TABLE, Method.GET_MULTI, Method.DELETE)
READ_BATCH_SIZE = 1024
TIME_SLICES_PER_READ = 64
PATH_QUERIES_PER_TIME_SLICE = 64  # about the cost of one chunk of a table
MAX_REQUEST_BYTES = 1200  # per packet; fits a MultiPathRecord with 66 GIDs

_LID_OFFSET = LID.start
_METHOD_OFFSET = HEADER_SIZE + Mad.method.span.start
_LOW_TID = slice(HEADER_SIZE + Mad.tid.span.stop - 4, HEADER_SIZE + Mad.tid.span.stop)
_PATH_ATTRIBUTE = int(SaAttribute.PATH)
_REQUEST_METHODS = frozenset(map(int, METHODS))
# The kernel buffers an unacknowledged RMPP response for seconds and reports that only afterwards, so these limits
# bound kernel memory.
MAX_BURST_BYTES = 256 << 20  # of table responses, per port
TABLE_BYTES_PER_S = 32 << 20  # sustained rate, per port

_SA_ATTRIBUTES = frozenset(map(int, SaAttribute))


class SaDispatcher:
    def __init__(
        self, channel: Channel, event_log: EventLog, clock: Callable[[], float], lock: threading.RLock
    ) -> None:
        self.database: SaDatabase | None = None  # None unless this SM is master
        self.statistics = SaStatistics()
        self._channel = channel
        self._event_log = event_log
        self._clock = clock
        self._lock = lock
        self._scheduler = RoundRobinScheduler()
        self.report_window = ReportWindow(clock, self._remove_subscriber)
        self._rate_limiter = TokenBuckets[int](MAX_BURST_BYTES, TABLE_BYTES_PER_S)  # by port
        self._handlers: HandlerTable | None = None

    def on_readable(self) -> None:
        while True:
            packets = list(islice(iter(self._channel.receive, None), READ_BATCH_SIZE))
            database = self.database
            handlers = self._handlers
            now = self._clock()
            if database is None:
                self._scheduler = RoundRobinScheduler()
                self._handlers = None
                return
            if handlers is None or handlers.subnet_index is not database.subnet_index:
                handlers = self._handlers = HandlerTable(database)
            # Nothing is queued, so the scheduler can be bypassed.
            if len(packets) <= PATH_QUERIES_PER_TIME_SLICE and not self._scheduler:
                del packets[: self._serve_path_queries(handlers, packets, now)]
                if not packets:
                    return
            self._enqueue_packets(handlers.subnet_index, packets, now)
            for client in self._scheduler.iterate_round(TIME_SLICES_PER_READ):
                self._serve_client(database, handlers, client)
            if not self._scheduler:
                return

    def send_packet(self, packet: bytes) -> None:
        try:
            self._channel.send(packet)
        except OSError as error:
            # EINVAL: the kernel is still sending the response to an earlier copy of the request.
            if error.errno != errno.EINVAL:
                self._log_undelivered(
                    f"Failed to send an SA MAD to LID {int.from_bytes(packet[LID])}: {error.strerror}"
                )

    def _enqueue_packets(self, subnet_index: SubnetIndex, packets: list[bytes], now: float) -> None:
        by_lid = subnet_index.end_ports.by_lid
        enqueue = self._scheduler.enqueue_packet
        for packet in packets:
            if len(packet) <= _METHOD_OFFSET:
                continue
            port = by_lid[packet[_LID_OFFSET] << 8 | packet[_LID_OFFSET + 1]]
            if packet[_METHOD_OFFSET] not in _REQUEST_METHODS:
                if packet[_METHOD_OFFSET] in (Method.REPORT, Method.REPORT_RESPONSE):
                    self._complete_report(packet)
                if any(packet[STATUS]):  # a MAD of this SA that the kernel returned after its last retry
                    port_name = subnet_index.fabric.format_port(port) if port != NONE else "A removed port"
                    self._log_undelivered(f"{port_name} did not acknowledge an RMPP response or a Report")
            elif port == NONE:
                self.statistics.dropped += 1
            elif not enqueue(port, now, packet[:MAX_REQUEST_BYTES]):
                self.statistics.dropped += 1
                if self.statistics.dropped % READ_BATCH_SIZE == 1:  # logging costs more than dropping
                    cause = f"has more than {MAX_QUEUED_PER_PORT:,} queued SA requests"
                    self._log_client_problem(subnet_index, port, error_codes.QUEUE_OVERFLOW, cause)

    def _complete_report(self, packet: bytes) -> None:
        """`packet` is a ReportResp, or a Report that timed out. The kernel owns the upper half of the TID."""
        with self._lock:
            self.report_window.complete_report(int.from_bytes(packet[_LOW_TID]), not any(packet[STATUS]))

    def _remove_subscriber(self, qp: SubscriberQp) -> None:
        if self.database:
            self.database.subscriptions.remove_qp(qp)
            cause = f"no longer acknowledges Reports on QP {qp.qpn:#x}, whose subscriptions are deleted"
            self._log_client_problem(self.database.subnet_index, qp.port, error_codes.UNDELIVERED, cause)

    def _serve_client(self, database: SaDatabase, handlers: HandlerTable, client: ClientQueue) -> None:
        queue = client.requests
        packets = (packet for _, packet in islice(queue, PATH_QUERIES_PER_TIME_SLICE))
        served_count = 0 if client.job else self._serve_path_queries(handlers, packets, queue[0][0])
        for _ in range(served_count):
            queue.popleft()
        if not served_count:
            self._serve_request(database, handlers, client)

    def _serve_path_queries(self, handlers: HandlerTable, packets: Iterable[bytes], receive_time: float) -> int:
        """Serve the leading `packets` that are fast-path PathRecord Gets, without the lock, and return their count."""
        build_fast_reply = handlers.path_resolver.build_fast_reply
        by_lid = handlers.subnet_index.end_ports.by_lid
        requesters = []
        try:
            for packet in packets:
                requester = by_lid[packet[_LID_OFFSET] << 8 | packet[_LID_OFFSET + 1]]
                if requester == NONE or (reply := build_fast_reply(packet, requester)) is None:
                    break
                self.send_packet(reply)
                requesters.append(requester)
        except Exception as error:
            self._event_log.log_internal_error("serving a PathRecord query", error)
        if requesters:
            self.statistics.record_requests(_PATH_ATTRIBUTE, requesters, self._clock() - receive_time)
        return len(requesters)

    def _serve_request(self, database: SaDatabase, handlers: HandlerTable, client: ClientQueue) -> None:
        receive_time, packet = client.requests[0]
        request = SaRequest(packet, client.port)
        if request.sa_key and request.sa_key != handlers.subnet_index.options.sa_key:
            self.statistics.dropped += 1
            cause = "sent an invalid SA_Key; request dropped"
            self._log_client_problem(handlers.subnet_index, client.port, error_codes.INVALID_SA_KEY, cause)
            client.finish_request()
            return
        with self._lock:
            if self.database is not database or database.subnet_index is not handlers.subnet_index:
                return  # the database must not be modified on the basis of an outdated snapshot
            reply = self._advance_request(handlers, client, request)
        if reply is not None:
            client.finish_request()
            self.send_packet(reply)
            if request.is_table_query:
                self._rate_limiter.consume_tokens(client.port, len(reply), self._clock())
            attribute = request.attribute if request.attribute in _SA_ATTRIBUTES else OTHER_ATTRIBUTE
            self.statistics.record_requests(attribute, [client.port], self._clock() - receive_time)

    def _advance_request(self, handlers: HandlerTable, client: ClientQueue, request: SaRequest) -> bytes | None:
        """Run one step of `request`. Return the response, or None if further steps are needed."""
        try:
            if client.job is None:
                layout, handle_request = handlers.find_handler(request)
                if request.is_table_query and self._rate_limiter.get_tokens(client.port, self._clock()) < 0:
                    cause = "exceeded the rate limit for GetTable response bytes"
                    raise SaError(SaStatus.NO_RESOURCES, error_codes.LIMIT_EXCEEDED, cause)
                result = handle_request(request)
                if isinstance(result, bytes):
                    return request.build_response(result, layout.size)
                client.job = _assemble_response(request, result, layout.size)
            return next(client.job)
        except SaError as sa_error:
            self.statistics.error_statuses[sa_error.status] += 1
            if sa_error.code:
                self._log_client_problem(handlers.subnet_index, client.port, sa_error.code, sa_error.cause)
            return request.build_error_response(sa_error.status)
        except Exception as error:
            self._event_log.log_internal_error("serving an SA request", error)
            return request.build_error_response(SaStatus.NO_RESOURCES)

    def _log_undelivered(self, message: str) -> None:
        self.statistics.undelivered += 1
        self._event_log.log_problem(error_codes.UNDELIVERED, message)

    def _log_client_problem(self, subnet_index: SubnetIndex, port: int, code: ErrorCode, cause: str) -> None:
        subject = None if code is error_codes.NON_MEMBER_LEAVE else port  # harmless, so rate-limited across all ports
        self._event_log.log_problem(code, f"{subnet_index.fabric.format_link(port)} {cause}", subject, (port,))


def _assemble_response(request: SaRequest, chunks: RecordChunks, record_size: int) -> ResponseJob:
    records = bytearray()
    for chunk_index, chunk in enumerate(chunks):
        records += chunk
        if len(records) > record_size and not request.is_table_query:
            raise SaError(SaStatus.TOO_MANY_RECORDS)
        if len(records) > MAX_REPLY_BYTES:
            cause = f"requested a table larger than {MAX_REPLY_BYTES >> 20} MiB"
            raise SaError(SaStatus.NO_RESOURCES, error_codes.LIMIT_EXCEEDED, cause)
        if chunk_index:  # most responses have one chunk, and are sent in their first time slice
            yield None
    if not records and not request.is_table_query:
        raise SaError(SaStatus.NO_RECORDS)
    yield request.build_response(records, record_size)
