"""Assembles records into events. An event is the sequence of lines that one thread logs about one fault.

An event stays open until its thread starts another. A record is added to it if it is the next part of a chained
message or one of its continuations, has no different TID, and follows within MAX_RECORD_INTERVAL_S.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from ibweave.events.error_code import INTERNAL_ERROR
from ibweave.log_analyzer.parsing.field_extractors import TID, DirectedRoute, EventContext, EventFields
from ibweave.log_analyzer.parsing.message_patterns import MessagePattern
from ibweave.log_analyzer.parsing.records import LogRecord
from ibweave.log_analyzer.rules import RULES_BY_MESSAGE
from ibweave.log_analyzer.rules.mad_errors import SEND_FAILED, TIMED_OUT
from ibweave.log_analyzer.rules.state_changes import NOTICE, ROUTE, SIGNAL, SMP_DUMP, STACK_FRAME
from ibweave.wire.mad import RESPONSE_BIT

MAX_RECORD_INTERVAL_S = 2
MAX_EVENT_RECORDS = 60
MAX_THREADS = 1000
MAX_RESPONSE_TIDS = 1000

# Also logged in normal operation, so they are added to an event only if they follow it directly.
_DETAIL_MESSAGES = (ROUTE, SMP_DUMP, NOTICE)


@dataclass(eq=False)
class Event:
    records: list[LogRecord]
    context: EventContext
    tid: int | None = None
    request_dump: str = ""  # the normalized dump of the failed SMP, if it was logged before the event
    interrupted: bool = False  # the thread has since logged an unrelated record
    record_keys: set[object] = field(default_factory=set)

    @property
    def message(self) -> MessagePattern | None:
        return self.records[0].content.message

    def accepts_record(self, record: LogRecord) -> bool:
        first = self.records[0]
        message = record.content.message
        if self.message in (STACK_FRAME, SIGNAL):
            return message is STACK_FRAME and (
                self.records[-1].content.message is SIGNAL or not record.body.startswith("#0")
            )
        if record.timestamp.seconds - self.records[-1].timestamp.seconds > MAX_RECORD_INTERVAL_S:
            return False
        if first.code == str(INTERNAL_ERROR):
            return record.is_error and not record.code  # a line of the traceback
        if message is None:
            return _is_dump(record)
        if self.tid is not None and TID.extract_value(record.content.text) not in (None, self.tid):
            return False
        if message in _DETAIL_MESSAGES and (self.interrupted or (self.message is TIMED_OUT and not first.code)):
            return False  # versions without codes logged no details
        if message is NOTICE and EventFields(record.content.text).lid != EventFields(first.content.text).lid:
            return False
        if self.message is None:
            return message in (ROUTE, SMP_DUMP)
        if message is self.message:
            return message.chained and _get_record_key(record) not in self.record_keys
        return message in self.message.continuations and (
            message in _DETAIL_MESSAGES or _get_record_key(record) not in self.record_keys
        )

    def add_record(self, record: LogRecord) -> None:
        if len(self.records) < MAX_EVENT_RECORDS:
            self.records.append(record)
            self.record_keys.add(_get_record_key(record))
        if self.tid is None and self.message and self.message.continuations:
            self.tid = TID.extract_value(record.content.text)


def _get_record_key(record: LogRecord) -> object:
    return record.code or record.content.text[:12]


def _is_dump(record: LogRecord) -> bool:
    return not record.code and (
        "dump:" in record.content.text[:40] or record.content.text.startswith("capabilitiesmask")
    )


class EventAssembler:
    def __init__(self, on_event: Callable[[Event], None]) -> None:
        self._on_event = on_event
        self._open_events: dict[str, Event] = {}  # by thread
        self._request_dumps: dict[str, str] = {}  # the last request SMP dump, by thread
        self._response_tids: dict[int | None, None] = {}  # an ordered set of the most recent TIDs
        self._last_response_route: DirectedRoute | None = None

    def add_record(self, record: LogRecord, is_standby: bool) -> None:
        thread = record.host + record.thread
        message = record.content.message
        event = self._open_events.get(thread)
        if message is SMP_DUMP:
            self._record_smp_dump(thread, record.content.text)
        if event and event.accepts_record(record):
            event.add_record(record)
        elif self._starts_event(record):
            self._open_event(thread, record, is_standby)
        else:
            if event:
                event.interrupted = True
            if message is ROUTE and (fields := EventFields(record.content.text)).return_route:
                self._last_response_route = fields.route

    def flush_events(self) -> None:
        for thread in list(self._open_events):
            self._close_event(thread)

    def _starts_event(self, record: LogRecord) -> bool:
        message = record.content.message
        if message is None:
            return record.is_error and not _is_dump(record)
        return message in RULES_BY_MESSAGE or message in (STACK_FRAME, SIGNAL)

    def _open_event(self, thread: str, record: LogRecord, is_standby: bool) -> None:
        self._close_event(
            thread
            if len(self._open_events) < MAX_THREADS or thread in self._open_events
            else next(iter(self._open_events))
        )
        interface = f"{record.interface} of {record.host}" if record.interface and record.host else record.interface
        self._open_events[thread] = event = Event(
            [], EventContext(is_standby, False, self._last_response_route, interface)
        )
        event.add_record(record)
        if event.message is SEND_FAILED and event.tid is None:
            event.request_dump = self._request_dumps.get(thread, "")
            event.tid = TID.extract_value(event.request_dump)

    def _close_event(self, thread: str) -> None:
        if event := self._open_events.pop(thread, None):
            if event.message is SEND_FAILED and event.tid is not None and event.tid in self._response_tids:
                event.context = event.context._replace(has_response=True)
            self._on_event(event)

    def _record_smp_dump(self, thread: str, dump: str) -> None:
        if (EventFields(dump).method or 0) & RESPONSE_BIT:
            self._response_tids[TID.extract_value(dump)] = None
            if len(self._response_tids) > MAX_RESPONSE_TIDS:
                del self._response_tids[next(iter(self._response_tids))]
        elif thread in self._request_dumps or len(self._request_dumps) < MAX_THREADS:
            self._request_dumps[thread] = dump
