"""The entry point for an SM's events: it tracks the active alarms, and publishes on the bus. Thread-safe.

Sources name ports by index. They are converted to `PortId`s here, so no index is published.
"""

import logging
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

from ibweave.events.bus import EventBus
from ibweave.events.error_code import ErrorCode
from ibweave.events.log_writer import VERBOSE, LogEntry, LogWriter
from ibweave.events.types import (
    ActiveAlarm,
    AlarmCleared,
    AlarmRaised,
    AlarmWithdrawn,
    Event,
    InfoMessage,
    InternalErrorOccurred,
    PortId,
    ProblemOccurred,
)
from ibweave.util.formatting import escape_control_characters


class Alarm(NamedTuple):
    """A source's report of a condition, from which an `ActiveAlarm` is created."""

    text: str  # identifies the node, the port and the remote port
    ports: tuple[int, ...] = ()  # the ports to highlight on the map
    since: float | None = None  # the start time, where the source knows it; otherwise the time of the first report
    causes: tuple[str, ...] = ()  # the state that the source needs to keep evaluating the alarm after a takeover


class PortDirectory(Protocol):
    def get_port_ids(self, ports: Sequence[int]) -> tuple[PortId, ...]: ...
    def format_port(self, port_id: PortId) -> str: ...


class EventLog:
    def __init__(self, logger: logging.Logger, clock: Callable[[], float] = time.time) -> None:
        self.logger = logger
        self._clock = clock
        self.port_directory: PortDirectory | None = None  # None until there is a fabric
        self.format_recent_mads: Callable[[], list[str]] = list
        # Called in the thread that calls `set_active_alarms`.
        self.on_alarms_changed: Callable[[ErrorCode], None] = lambda code: None
        # Called with all alarms after each change, in order. It must not block.
        self.publish_alarms: Callable[[tuple[ActiveAlarm, ...]], None] = lambda alarms: None
        self._active_alarms: dict[ErrorCode, dict[Hashable, ActiveAlarm]] = {}
        self._restored_alarms: dict[ErrorCode, list[Alarm]] = {}  # from an earlier master, until their code is next set
        self._log_writer = LogWriter(logger, clock, self._format_port, lambda: self.format_recent_mads())
        self.bus = EventBus(clock, lambda error: self._log_writer.write_internal_error("delivering events", error))
        self.bus.subscribe_inline(self._log_writer.write_batch)
        self._lock = self.bus.lock

    def get_time(self) -> float:
        return self._clock()

    def get_port_ids(self, ports: Sequence[int]) -> tuple[PortId, ...]:
        return self.port_directory.get_port_ids(ports) if self.port_directory and ports else ()

    def publish(self, *events: Event) -> None:
        self.bus.publish(events)

    def log_info(self, text: str) -> None:
        self.publish(InfoMessage(text))

    def log_verbose(self, text: str) -> None:
        self.logger.log(VERBOSE, "%s", escape_control_characters(text))

    def log_problem(self, code: ErrorCode, text: str, subject: Hashable = None, ports: tuple[int, ...] = ()) -> None:
        """Publish a transient problem. It is logged once per RATE_LIMIT_INTERVAL_S for each `code` and `subject`."""
        self.publish(ProblemOccurred(code, text, self.get_port_ids(ports), subject))

    def log_internal_error(self, operation: str, error: BaseException) -> None:
        """Publish a bug, which is logged with its traceback and the recent MADs. The caller continues."""
        self.publish(InternalErrorOccurred(operation, error))

    def set_active_alarms(self, code: ErrorCode, alarms: Mapping[Any, Alarm]) -> None:
        """Replace the active alarms of `code` with `alarms`, keyed by subject. Publish those raised or cleared."""
        with self._lock:
            old_alarms = self._active_alarms.pop(code, {})
            had_restored_alarms = bool(self._restored_alarms.get(code))
            start_times = self._confirm_restored_alarms(code, alarms)
            start_times |= {key: alarm.since for key, alarm in old_alarms.items()}
            new_alarms = self._create_active_alarms(code, alarms, start_times)
            if new_alarms:
                self._active_alarms[code] = new_alarms
            if new_alarms == old_alarms and not had_restored_alarms:
                return
            self.publish_alarms(self.get_active_alarms())
            raised = [AlarmRaised(alarm, key) for key, alarm in new_alarms.items() if key not in old_alarms]
            cleared = [AlarmCleared(alarm, key) for key, alarm in old_alarms.items() if key not in new_alarms]
            self.publish(*raised, *cleared)
        self.on_alarms_changed(code)

    def restore_alarms(self, code: ErrorCode, alarms: list[Alarm]) -> None:
        """Show an earlier master's alarms. The next `set_active_alarms` for `code` confirms or clears them."""
        with self._lock:
            if code not in self._active_alarms:
                self._restored_alarms[code] = alarms
                self.publish_alarms(self.get_active_alarms())

    def get_restored_alarms(self) -> dict[ErrorCode, list[Alarm]]:
        with self._lock:
            return dict(self._restored_alarms)

    def withdraw_alarms(self, code_numbers: range) -> None:
        """Drop the alarms of `code_numbers` without logging them as cleared, because they are no longer evaluated."""
        with self._lock:
            withdrawn = [alarm for alarm in self.get_active_alarms() if alarm.code.number in code_numbers]
            for code in [*self._active_alarms, *self._restored_alarms]:
                if code.number in code_numbers:
                    self._active_alarms.pop(code, None)
                    self._restored_alarms.pop(code, None)
            self.publish_alarms(self.get_active_alarms())
            self.publish(*map(AlarmWithdrawn, withdrawn))

    def get_active_alarms(self) -> tuple[ActiveAlarm, ...]:
        with self._lock:
            groups = [
                self._create_active_alarms(code, dict(enumerate(alarms)), {})
                for code, alarms in self._restored_alarms.items()
            ]
            groups += self._active_alarms.values()
            return tuple(alarm for group in groups for alarm in group.values())

    def get_history(self, after_serial: int = 0) -> list[LogEntry]:
        """Return the recent log lines."""
        return self._log_writer.get_history(after_serial)

    def _format_port(self, port_id: PortId) -> str:
        return self.port_directory.format_port(port_id) if self.port_directory else str(port_id)

    def _create_active_alarms(
        self, code: ErrorCode, alarms: Mapping[Any, Alarm], start_times: Mapping[Hashable, float]
    ) -> dict[Hashable, ActiveAlarm]:
        now = self._clock()
        port_ids = iter(self.get_port_ids([port for alarm in alarms.values() for port in alarm.ports]))
        return {
            key: ActiveAlarm(
                code,
                escape_control_characters(alarm.text),
                tuple(islice(port_ids, len(alarm.ports))),
                start_times.get(key, now) if alarm.since is None else alarm.since,
                alarm.causes,
            )
            for key, alarm in alarms.items()
        }

    def _confirm_restored_alarms(self, code: ErrorCode, alarms: Mapping[Any, Alarm]) -> dict[Hashable, float]:
        """Return the start times of the `alarms` that continue a restored alarm, and publish the others as cleared."""
        if not (restored := self._restored_alarms.pop(code, None)):
            return {}
        # Subjects are local to one SM, so alarms are matched by port: preferably the first, which is the faulty one.
        by_port = {port: alarm for alarm in restored for port in alarm.ports}
        by_port |= {alarm.ports[0]: alarm for alarm in restored if alarm.ports}
        by_text = {alarm.text: alarm for alarm in restored}
        matches = {}
        for key, new_alarm in alarms.items():
            candidates = [by_port[port] for port in new_alarm.ports if port in by_port]
            sole_alarm = restored[0] if key is None else None
            if alarm := candidates[0] if candidates else by_text.get(new_alarm.text, sole_alarm):
                matches[key] = alarm
        confirmed = set(matches.values())
        cleared = self._create_active_alarms(code, {alarm: alarm for alarm in restored if alarm not in confirmed}, {})
        self.bus.publish([AlarmCleared(alarm, key) for key, alarm in cleared.items()])
        return {key: alarm.since for key, alarm in matches.items() if alarm.since is not None}
