"""The log outputs: a file in OpenSM's format, a JSON Lines file, and syslog.

Each has its own `AsyncWriter`, so none can block the SM or another output.
"""

import json
import logging
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from ibweave.events.async_writer import AsyncWriter, Destination, RotatingFile
from ibweave.events.log_writer import STATE, VERBOSE, LogEntry
from ibweave.util.formatting import escape_control_characters, format_count

FRAMES = 5
DEFAULT_FLAGS = 0x03
DEFAULT_MAX_MB = 100
SYSLOG_SOCKET = Path("/dev/log")

_SYSLOG_USER = 1 << 3
_SYSLOG_ERROR, _SYSLOG_INFO = 3, 6
_SEVERITY_PREFIXES = {logging.ERROR: "ERR ", logging.WARNING: "WARN "}
# By level: its name in JSON, and its bit in OpenSM's -D mask.
_LEVELS = {
    STATE: ("state", 0x80),
    logging.ERROR: ("error", 0x01),
    logging.WARNING: ("warning", 0x02),
    logging.INFO: ("info", 0x02),
    VERBOSE: ("verbose", 0x04),
    logging.DEBUG: ("debug", 0x08),
    FRAMES: ("frame", 0x20),
}


class LogSinks:
    """Provides the `logger` of an `EventLog`. Raises FileError if a file cannot be opened; later errors never raise."""

    def __init__(
        self,
        file: Path | None,
        *,
        flags: int = DEFAULT_FLAGS,
        max_mb: int = DEFAULT_MAX_MB,
        append: bool = True,
        prefix: str | None = None,
        json_file: Path | None = None,
        syslog: Path | None = None,
    ) -> None:
        """`flags` is the -D mask, `max_mb` limits each file's size (0: unlimited), and `syslog` is the socket path."""
        max_bytes = max_mb << 20 or sys.maxsize
        line_prefix = f"{prefix}: " if prefix else ""
        outputs = (file, partial(_format_opensm_lines, line_prefix)), (json_file, _format_json_line)
        self._files = [
            (path, _Sink(RotatingFile(path, max_bytes, append), format_record))
            for path, format_record in outputs
            if path
        ]
        self._sinks = [sink for _, sink in self._files]
        if syslog:
            self._sinks.append(_Sink(_Syslog(syslog), partial(_format_syslog_message, line_prefix), logging.ERROR))
        self.logger = _MaskedLogger("ibweave")
        self.set_flags(flags)
        for handler in (logging.NullHandler(), *self._sinks):
            self.logger.addHandler(handler)

    def set_flags(self, flags: int) -> None:
        self.logger.levels = {level for level, (_, bit) in _LEVELS.items() if bit & flags or level == STATE}

    def get_write_errors(self) -> dict[Path, OSError]:
        """Return the error of each file whose latest write failed."""
        return {path: error for path, sink in self._files if (error := sink.writer.last_error)}

    def reopen(self) -> None:
        """For SIGUSR1, after logrotate has moved the files."""
        for sink in self._sinks:
            sink.writer.reopen()

    def close(self) -> None:
        for sink in self._sinks:
            self.logger.removeHandler(sink)
            sink.writer.close()


def _format_opensm_lines(line_prefix: str, record: logging.LogRecord) -> bytes:
    """Format `Mar 04 09:15:02 123456 [5F3A06C0] 0x80 -> SUBNET UP`. Each traceback line has the same header."""
    timestamp = f"{time.strftime('%b %d %H:%M:%S', time.localtime(record.created))} {int(record.created % 1 * 1e6):06d}"
    header = f"{timestamp} [{(record.thread or 0) & 0xFFFFFFFF:04X}] {_LEVELS[record.levelno][1]:#04x} -> "
    return "".join(
        f"{header}{escape_control_characters(line_prefix + line)}\n"
        for line in (_format_message(record), *_format_traceback(record))
    ).encode()


def _format_json_line(record: logging.LogRecord) -> bytes:
    fields = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="microseconds"),
        "level": _LEVELS[record.levelno][0],
        "text": record.getMessage(),
    }
    entry: LogEntry | None = getattr(record, "entry", None)
    if entry and entry.code:
        fields |= {"text": entry.text, "code": str(entry.code), "title": entry.code.title, "advice": entry.code.advice}
    if lines := _format_traceback(record):
        fields["traceback"] = "\n".join(lines)
    return json.dumps(fields).encode() + b"\n"


def _format_syslog_message(line_prefix: str, record: logging.LogRecord) -> bytes:
    priority = _SYSLOG_USER | (_SYSLOG_ERROR if record.levelno == logging.ERROR else _SYSLOG_INFO)
    message = escape_control_characters(line_prefix + _format_message(record))
    return f"<{priority}>ibweave[{os.getpid()}]: {message}".encode()


def _format_message(record: logging.LogRecord) -> str:
    return _SEVERITY_PREFIXES.get(record.levelno, "") + record.getMessage()


def _format_traceback(record: logging.LogRecord) -> list[str]:
    return "".join(traceback.format_exception(*record.exc_info)).splitlines() if record.exc_info else []


class _MaskedLogger(logging.Logger):
    """Enables an arbitrary set of levels, as the -D mask does; `logging` supports only a threshold."""

    levels: set[int]

    def isEnabledFor(self, level: int) -> bool:
        return level in self.levels


class _Sink(logging.Handler):
    def __init__(
        self, destination: Destination, format_record: Callable[[logging.LogRecord], bytes], level: int = 0
    ) -> None:
        super().__init__(level)
        self._format_record = format_record
        self.writer = AsyncWriter(destination, self._format_loss_record)

    def emit(self, record: logging.LogRecord) -> None:
        self.writer.put(self._format_record(record))

    def _format_loss_record(self, lost_count: int) -> bytes:
        text = f"{format_count(lost_count, 'line')} dropped: the log destination was full or blocked"
        return self._format_record(logging.makeLogRecord({"levelno": logging.ERROR, "msg": text}))


class _Syslog:
    """Uses an unconnected socket, so that logging continues after the syslog daemon restarts."""

    def __init__(self, address: Path) -> None:
        self._address = str(address)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)

    def write(self, records: list[bytes]) -> None:
        for record in records:
            self._socket.sendto(record, self._address)

    def reopen(self) -> None:
        pass

    def close(self) -> None:
        self._socket.close()
