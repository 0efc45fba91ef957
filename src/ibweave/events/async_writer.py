"""Output that never blocks or raises in the caller: a bounded queue, a writer thread, and a rotating file."""

import atexit
import os
import stat
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Protocol

from ibweave.util.errors import FileError

MAX_QUEUED_RECORDS = 100_000  # further records are dropped
MAX_BATCH_SIZE = 256
CLOSE_TIMEOUT_S = 2.0
RETRY_INTERVAL_S = 5.0
STREAMS = {"stdout": 1, "-": 1, "stderr": 2}


class Destination(Protocol):
    """Used from one thread, where it may block or raise OSError."""

    def write(self, records: list[bytes]) -> None: ...
    def reopen(self) -> None: ...
    def close(self) -> None: ...


class AsyncWriter:
    """Writes records to `destination` in a thread. `format_loss_record` builds the record that counts lost ones."""

    def __init__(self, destination: Destination, format_loss_record: Callable[[int], bytes] | None = None) -> None:
        self._destination = destination
        self._format_loss_record = format_loss_record
        self._queue: SimpleQueue[bytes | Callable[[], None]] = SimpleQueue()
        self._dropped_count = 0  # updated by the producers
        self._failed_count = self._reported_loss_count = 0  # updated by the writer thread
        self.last_error: OSError | None = None  # of the latest write
        self._is_open = True
        self._thread = threading.Thread(target=self._run_write_loop, name="async-writer", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def put(self, record: bytes) -> None:
        if self._queue.qsize() < MAX_QUEUED_RECORDS:
            self._queue.put(record)
        else:
            self._dropped_count += 1

    def reopen(self) -> None:
        self._queue.put(self._destination.reopen)

    def close(self) -> None:
        """Flush the queue and close the destination, waiting at most CLOSE_TIMEOUT_S."""
        atexit.unregister(self.close)
        self._queue.put(self._close_destination)
        self._thread.join(CLOSE_TIMEOUT_S)

    def _close_destination(self) -> None:
        self._is_open = False
        self._destination.close()

    def _run_write_loop(self) -> None:
        records: list[bytes] = []
        while self._is_open:
            try:
                item = self._queue.get(timeout=RETRY_INTERVAL_S if self.last_error else None)
            except Empty:
                self._write_batch([])  # the loss record tests whether the destination is writable again
                continue
            if isinstance(item, bytes):
                records.append(item)
                if len(records) < MAX_BATCH_SIZE and not self._queue.empty():
                    continue
            self._write_batch(records)
            records = []
            if callable(item):
                with suppress(OSError):
                    item()

    def _write_batch(self, records: list[bytes]) -> None:
        lost_count = self._dropped_count + self._failed_count
        loss_records = (
            [self._format_loss_record(lost_count - self._reported_loss_count)]
            if lost_count > self._reported_loss_count and self._format_loss_record
            else []
        )
        try:
            self._destination.write(loss_records + records)
            self._reported_loss_count = lost_count
            self.last_error = None
        except OSError as error:
            self._failed_count += len(records)
            self.last_error = error


class RotatingFile:
    """Renamed to NAME.1 when it reaches `limit` bytes. Pipes and devices have no limit; `stdout` is standard output."""

    def __init__(self, path: Path, limit: int, append: bool, private: bool = False, preamble: bytes = b"") -> None:
        self._path = path
        self._limit = limit
        self._private = private
        self._preamble = preamble
        self._stream = STREAMS.get(str(path))
        try:
            self._descriptor = self._open_descriptor(truncate=not append)
        except OSError as error:
            cause = f"cannot be written ({error.strerror})"
            raise FileError(
                path, None, cause, "Check its directory and permissions, or specify another file"
            ) from error

    def write(self, records: list[bytes]) -> None:
        status = os.fstat(self._descriptor)
        if self._stream or not stat.S_ISREG(status.st_mode):
            self._write_all(b"".join(records))
            return
        if status.st_size > len(self._preamble) and status.st_size + sum(map(len, records)) > self._limit:
            self._rotate_file()
            status = os.fstat(self._descriptor)
        try:
            self._write_all(b"".join(records))
        except OSError:
            os.ftruncate(self._descriptor, status.st_size)  # remove a partial record after ENOSPC
            raise

    def reopen(self, truncate: bool = False) -> None:
        """Reopen the path. If that fails, the old file stays in use."""
        old_descriptor, self._descriptor = self._descriptor, self._open_descriptor(truncate)
        os.close(old_descriptor)

    def close(self) -> None:
        os.close(self._descriptor)

    def _rotate_file(self) -> None:
        with suppress(OSError):  # if the directory is not writable, truncation still enforces the limit
            target = self._path.resolve()
            target.replace(f"{target}.1")
        self.reopen(truncate=True)

    def _open_descriptor(self, truncate: bool) -> int:
        if self._stream:
            descriptor = os.dup(self._stream)
        else:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK  # a pipe with no reader fails at once
            mode = 0o600 if self._private else 0o644
            descriptor = os.open(self._path, flags | (os.O_TRUNC if truncate else 0), mode)
            os.set_blocking(descriptor, True)
            if self._private and stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.fchmod(descriptor, mode)  # the file may have existed with another mode
        if self._preamble and not os.fstat(descriptor).st_size:
            os.write(descriptor, self._preamble)
        return descriptor

    def _write_all(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._descriptor, data) :]
