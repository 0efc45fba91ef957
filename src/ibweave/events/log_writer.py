"""The subscriber that formats events as log lines, with rate limiting. Thread-safe.

Each line is passed to a standard logger, with the `LogEntry` as the record's `entry` attribute, and is
appended to a bounded history for the API.
"""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count

from ibweave.events import types
from ibweave.events.bus import EventBatch
from ibweave.events.error_code import INTERNAL_ERROR, ErrorCode, Severity
from ibweave.events.types import Event, PortId
from ibweave.util.formatting import escape_control_characters, format_count, format_list

STATE = logging.CRITICAL  # OpenSM's 0x80 lines: always written, and sent to syslog
VERBOSE = 15
RATE_LIMIT_INTERVAL_S = 300.0
MAX_FLAPS = 3
MAX_RATE_LIMIT_KEYS = 4096
MAX_LINES_PER_UPDATE = 20  # per code; further lines are only counted
HISTORY_LENGTH = 1000

_LEVELS = {Severity.ERROR: logging.ERROR, Severity.WARNING: logging.WARNING, Severity.INFO: logging.INFO}


@dataclass(frozen=True)
class LogEntry:
    serial: int
    time: float
    level: int
    text: str
    code: ErrorCode | None = None
    ports: tuple[PortId, ...] = ()


class LogWriter:
    def __init__(
        self,
        logger: logging.Logger,
        clock: Callable[[], float],
        format_port: Callable[[PortId], str],
        format_recent_mads: Callable[[], list[str]],
    ) -> None:
        self._logger = logger
        self._clock = clock
        self._format_port = format_port
        self._format_recent_mads = format_recent_mads
        self._history: deque[LogEntry] = deque(maxlen=HISTORY_LENGTH)
        self._rate_limits: dict[tuple[ErrorCode, Hashable], tuple[float, int]] = {}  # last write time, suppressed count
        self._flap_counts: dict[tuple[ErrorCode, Hashable], tuple[float, int]] = {}  # interval start time, raise count
        self._serials = count(1)
        self._lock = threading.RLock()

    def get_history(self, after_serial: int = 0) -> list[LogEntry]:
        with self._lock:
            return [entry for entry in self._history if entry.serial > after_serial]

    def write_batch(self, batch: EventBatch) -> None:
        """Write the lines of `batch`. Its alarms have one code, and its links one direction."""
        raised: list[types.ActiveAlarm] = []
        cleared: list[types.ActiveAlarm] = []
        links: list[types.LinkChanged] = []
        with self._lock:
            for event in batch.events:
                match event:
                    case types.LinkChanged():
                        if not event.is_covered:
                            links.append(event)
                    case types.AlarmRaised(alarm, key):
                        if not self._is_flapping(alarm.code, key, count_raise=True):
                            raised.append(alarm)
                    case types.AlarmCleared(alarm, key):
                        if not self._is_flapping(alarm.code, key):
                            cleared.append(alarm)
                    case _:
                        self._write_event(event)
            self._write_links(links)
            self._write_alarms(raised, cleared)

    def write_internal_error(self, operation: str, error: BaseException) -> None:
        with self._lock:
            if self._apply_rate_limit(INTERNAL_ERROR, (operation, type(error).__name__)) is None:
                return
            text = f"Internal error while {operation}: {error!r}"
            self._write_entry(logging.ERROR, text, INTERNAL_ERROR, error=error)
            for line in self._format_recent_mads():
                self._logger.error("Recent MAD: %s", escape_control_characters(line))

    def _write_event(self, event: Event) -> None:
        match event:
            case types.SmStateChanged(state):
                self._write_entry(STATE, f"Entering {state.name.replace('_', '')} state")
            case types.SmExiting():
                self._write_entry(STATE, "Exiting SM")
            case types.SubnetUp(was_up):
                self._write_entry(logging.INFO if was_up else STATE, "SUBNET UP")
            case types.SubnetPartlyUp(faults):
                count_text = format_count(len(faults), "fault")
                self._write_entry(STATE, f"SUBNET PARTLY UP, with {count_text}: {format_list(list(faults))}")
            case types.DrainAdded(port, target_name):
                self._write_entry(logging.INFO, f"Draining {target_name}", ports=(port,))
            case types.ProblemOccurred():
                self._write_problem(event)
            case types.InternalErrorOccurred(operation, error):
                self.write_internal_error(operation, error)
            case _ if text := self._format_info_line(event):
                self._write_entry(logging.INFO, text)

    def _format_info_line(self, event: Event) -> str | None:
        """Return None for an event that is not logged."""
        match event:
            case types.Rerouted(duration_s, block_count):
                return f"Rerouted in {duration_s * 1000:.0f} ms: {format_count(block_count, 'block')} written"
            case types.Rebalanced(duration_s, block_count, max_link_load_ratio, bisection_ratio):
                return (
                    f"Rebalanced in {duration_s:.1f} s: {format_count(block_count, 'block')} changed. Against fresh "
                    f"routes, the busiest link was at {max_link_load_ratio:.0%} and bisection at {bisection_ratio:.1%}"
                )
            case types.HandedOver(successor):
                return f"Handed over to the SM at {self._format_port(successor)}"
            case types.StandingBy(master):
                return f"Standing by for the SM at {self._format_port(master)}"
            case types.ConfigReloaded(changes):
                return f"Reloaded; changed: {', '.join(changes) or 'nothing'}"
            case types.DrainsRemoved(_, target_names):
                return f"Undrained {format_list(list(target_names))}"
            case types.PartitionChanged(pkey, outcome):
                return f"Partition {pkey:#06x} {outcome}, through the API"
            case types.InfoMessage(text):
                return text
        return None

    def _write_problem(self, problem: types.ProblemOccurred) -> None:
        if (suppressed_count := self._apply_rate_limit(problem.code, problem.rate_limit_key)) is None:
            return
        text = problem.text
        if suppressed_count:
            text += f" ({format_count(suppressed_count, 'more time')} since this was last logged)"
        self._write_entry(_LEVELS[problem.code.severity], text, problem.code, problem.ports)

    def _write_links(self, links: list[types.LinkChanged]) -> None:
        prefix = "Link up" if links and links[0].is_up else "Link down"
        for link in links[:MAX_LINES_PER_UPDATE]:
            ports = link.port, link.remote_port
            self._write_entry(logging.INFO, f"{prefix}: {' <-> '.join(map(self._format_port, ports))}", ports=ports)
        if len(links) > MAX_LINES_PER_UPDATE:
            self._write_entry(logging.INFO, f"{prefix}: {len(links) - MAX_LINES_PER_UPDATE:,} more")

    def _write_alarms(self, raised: list[types.ActiveAlarm], cleared: list[types.ActiveAlarm]) -> None:
        for alarm in raised[:MAX_LINES_PER_UPDATE]:
            self._write_entry(_LEVELS[alarm.code.severity], alarm.text, alarm.code, alarm.ports)
        if len(raised) > MAX_LINES_PER_UPDATE:
            code = raised[0].code
            summary = f"{len(raised) - MAX_LINES_PER_UPDATE:,} more alarms with this code; `ibweave status` lists them"
            self._write_entry(_LEVELS[code.severity], summary, code)
        for alarm in cleared[:MAX_LINES_PER_UPDATE]:
            self._write_entry(logging.INFO, f"Cleared {alarm.code}: {alarm.text}", ports=alarm.ports)

    def _is_flapping(self, code: ErrorCode, subject: Hashable, count_raise: bool = False) -> bool:
        """Return whether this alarm was raised more than MAX_FLAPS times in the interval, so is no longer logged."""
        now = self._clock()
        while self._flap_counts and now - next(iter(self._flap_counts.values()))[0] >= RATE_LIMIT_INTERVAL_S:
            del self._flap_counts[next(iter(self._flap_counts))]
        since, raise_count = self._flap_counts.get((code, subject), (now, 0))
        if count_raise:
            raise_count += 1
            self._flap_counts[code, subject] = since, raise_count
        return raise_count > MAX_FLAPS

    def _apply_rate_limit(self, code: ErrorCode, subject: Hashable) -> int | None:
        """Return the number of suppressed repeats since the last line, or None if this one is suppressed too."""
        now = self._clock()
        if len(self._rate_limits) >= MAX_RATE_LIMIT_KEYS and (code, subject) not in self._rate_limits:
            oldest = next(iter(self._rate_limits))
            if now - self._rate_limits[oldest][0] >= RATE_LIMIT_INTERVAL_S:
                del self._rate_limits[oldest]
            else:
                subject = None
        last_write_time, suppressed_count = self._rate_limits.get((code, subject), (-math.inf, 0))
        if now < last_write_time + RATE_LIMIT_INTERVAL_S:
            self._rate_limits[code, subject] = last_write_time, suppressed_count + 1
            return None
        self._rate_limits.pop((code, subject), None)
        self._rate_limits[code, subject] = now, 0
        return suppressed_count

    def _write_entry(
        self,
        level: int,
        text: str,
        code: ErrorCode | None = None,
        ports: tuple[PortId, ...] = (),
        error: BaseException | None = None,
    ) -> None:
        with self._lock:
            entry = LogEntry(next(self._serials), self._clock(), level, escape_control_characters(text), code, ports)
            self._history.append(entry)
        line = f"{code}: {entry.text}. {code.advice}" if code else entry.text
        self._logger.log(level, "%s", line, exc_info=error, extra={"entry": entry})
