"""Keeps OpenSM's dump files up to date, and restores the SA's database from one."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from ibweave.daemon.error_codes import DUMP_FAILED
from ibweave.daemon.service import Service
from ibweave.daemon.threads import run_in_daemon_thread
from ibweave.events import Alarm, EventLog
from ibweave.subnet.snapshot import Snapshot
from ibweave.util.backoff import compute_backoff
from ibweave.util.errors import FileError
from ibweave.util.files import is_absent, read_text, replace_file
lazy from ibweave.exporters.opensm_dumps import write_dumps

ROUTING_DUMPS = 0x40  # in log_flags
SA_DUMP = "opensm-sa.dump"
DUMP_INTERVAL_S = 1.0
MAX_RETRY_INTERVAL_S = 60.0
FINAL_WRITE_TIMEOUT_S = 30.0


class _DumpWriter:
    """Holds the newest unwritten version of one dump until a write succeeds."""

    def __init__(self, name: str, event_log: EventLog, on_result: Callable[[], None]) -> None:
        self.name = name
        self._event_log = event_log
        self._on_result = on_result
        self.pending: Callable[[], None] | None = None
        self.failure = ""  # the cause, if the last write failed
        self._lock = asyncio.Lock()

    async def write_pending(self) -> None:
        async with self._lock:
            if (write := self.pending) is None:
                return
            try:
                await run_in_daemon_thread(write)
            except OSError as error:
                self.failure = error.strerror or repr(error)
            except Exception as error:
                self._event_log.log_internal_error(f"writing {self.name}", error)
                self.failure = repr(error)
            else:
                self.failure = ""
                if self.pending is write:
                    self.pending = None
            self._on_result()


class DumpScheduler:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._sa_writer = _DumpWriter(SA_DUMP, service.event_log, self._report_failures)
        self._routing_writer = _DumpWriter("the routing dumps", service.event_log, self._report_failures)
        self._writers = self._sa_writer, self._routing_writer
        self._directory: Path | None = None  # with the next two, what was last captured
        self._dumped_snapshot: Snapshot | None = None
        self._sa_revision = -1
        self._restore_path = service.sm.config.options.sa_db_file
        service.status_publisher.listeners.append(self._restore_once)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for writer in self._writers:
                tasks.create_task(self._write_periodically(writer))

    def capture_state(self) -> None:
        """Queue the dumps that are out of date. Their content is fixed here, so a later demotion cannot empty them."""
        service = self._service
        options, snapshot = service.sm.config.options, service.status_publisher.current.snapshot
        if (directory := options.dump_files_dir) != self._directory:
            self._directory, self._dumped_snapshot, self._sa_revision = directory, None, -1
        if directory is None or not options.sa_db_dump:
            self._sa_revision = -1
            self._discard_pending(self._sa_writer)
        elif snapshot and self._sa_revision != service.sa.revision:
            self._sa_revision = service.sa.revision
            format_dump = service.sa.capture_dump()
            self._sa_writer.pending = lambda: replace_file(directory / SA_DUMP, format_dump().encode(), 0o600)
        if directory is None or not options.log_flags & ROUTING_DUMPS:
            self._dumped_snapshot = None
            self._discard_pending(self._routing_writer)
        elif snapshot and snapshot is not self._dumped_snapshot:
            self._dumped_snapshot = snapshot
            self._routing_writer.pending = lambda: write_dumps(snapshot, directory)

    async def write_final_dumps(self) -> None:
        """For the exit: write whatever is out of date, for at most `FINAL_WRITE_TIMEOUT_S`."""
        self.capture_state()
        try:
            async with asyncio.timeout(FINAL_WRITE_TIMEOUT_S):
                await asyncio.gather(*(writer.write_pending() for writer in self._writers))
        except TimeoutError:
            names = " and ".join(writer.name for writer in self._writers if writer.pending)
            text = f"Writing {names} to {self._directory} timed out after {FINAL_WRITE_TIMEOUT_S:.0f} s"
            self._service.event_log.log_problem(DUMP_FAILED, text, "timeout")

    async def _write_periodically(self, writer: _DumpWriter) -> None:
        interval_s = DUMP_INTERVAL_S
        while True:
            await asyncio.sleep(interval_s)
            await self._service.status_publisher.wait_until_idle()
            self.capture_state()
            await writer.write_pending()
            interval_s = compute_backoff(interval_s if writer.failure else 0, DUMP_INTERVAL_S, MAX_RETRY_INTERVAL_S)

    def _discard_pending(self, writer: _DumpWriter) -> None:
        if writer.pending:
            writer.pending, writer.failure = None, ""
            self._report_failures()

    def _report_failures(self) -> None:
        alarms = {
            writer.name: Alarm(f"Cannot write {writer.name} to {self._directory}: {writer.failure}")
            for writer in self._writers
            if writer.failure
        }
        self._service.event_log.set_active_alarms(DUMP_FAILED, alarms)

    def _restore_once(self) -> None:
        if self._restore_path and self._service.status_publisher.current.snapshot:
            path, self._restore_path = self._restore_path, None
            try:
                if not is_absent(path):
                    if self._service.sa.restore_dump(read_text(path), path):
                        return
                    self._service.event_log.log_info(f"Some records in {path} no longer match the subnet")
            except FileError as error:
                self._service.event_log.log_problem(DUMP_FAILED, str(error).rstrip("."))
            self._service.sm.force_client_reregister()
