"""The SM's events, error codes and log outputs."""

from ibweave.events.error_code import ErrorCode, Severity
from ibweave.events.event_log import Alarm, EventLog
from ibweave.events.log_writer import LogEntry

__all__ = ["Alarm", "ErrorCode", "EventLog", "LogEntry", "Severity"]
