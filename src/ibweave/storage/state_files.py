"""The SM's state files in $OSM_CACHE_DIR."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from ibweave.events import Alarm, EventLog
from ibweave.storage.error_codes import STATE_FILE_CORRUPT, STATE_WRITE_FAILED
from ibweave.util.clock import wait_for_event
from ibweave.util.files import is_absent, read_text, replace_file

WRITE_RETRY_INTERVAL_S = 10.0


class StateFileStore:
    """Without a `directory`, as on a simulated fabric, files exist only in `memory`."""

    def __init__(self, directory: Path | None, event_log: EventLog, read_only: bool = False) -> None:
        self.directory = directory
        self._event_log = event_log
        self._read_only = read_only
        self.memory: dict[str, str] = {}
        self._pending_writes: dict[str, tuple[Callable[[], str], bool]] = {}
        self._failures: dict[str, Alarm] = {}
        self._changed = asyncio.Event()
        self._lock = asyncio.Lock()

    def read_file(self, name: str) -> str:
        if self.directory and not is_absent(self.directory / name):
            return read_text(self.directory / name)
        return self.memory.get(name, "")

    def read_number_rows(self, name: str, column_count: int) -> Iterator[list[int]]:
        """Yield the rows of a file in OpenSM's database format: lines of numbers, the first a hexadecimal GUID."""
        text = self.read_file(name)
        for line_number, line in enumerate(text.splitlines(), 1):
            if fields := line.partition("#")[0].split():
                row: list[int] = []
                with suppress(ValueError):
                    row = [int(field, 16 if column == 0 else 0) for column, field in enumerate(fields)]
                if len(row) == column_count and all(0 <= number < 1 << 64 for number in row):
                    yield row
                else:
                    cause = (
                        f"expected {column_count} numbers such as 0x1f; the original file is saved as {name}.damaged"
                    )
                    self._event_log.log_problem(
                        STATE_FILE_CORRUPT, f"{self.get_path(name)}:{line_number}: {cause}", name
                    )
                    self.schedule_write(f"{name}.damaged", lambda: text, private=True)

    def schedule_write(self, name: str, get_text: Callable[[], str], private: bool = False) -> None:
        """Mark the file `name` as out of date. The next `flush` calls `get_text` for its content."""
        self._pending_writes[name] = get_text, private
        self._changed.set()

    async def run_writer(self) -> None:
        while True:
            await wait_for_event(self._changed, WRITE_RETRY_INTERVAL_S if self._failures else None)
            await self.flush()

    async def flush(self, name: str | None = None) -> bool:
        """Return whether the file `name`, or every file, is on disk. A failed write raises an alarm and is retried."""
        await asyncio.shield(self._write_pending_files())  # a write in its thread cannot be cancelled
        return name not in self._failures if name else not self._failures

    def get_path(self, name: str) -> Path:
        return (self.directory or Path()) / name

    async def _write_pending_files(self) -> None:
        async with self._lock:
            for name in list(self._pending_writes):
                get_text, private = self._pending_writes.pop(name)
                try:
                    await self._write_file(name, get_text(), private)
                    self._failures.pop(name, None)
                except OSError as error:
                    self._pending_writes.setdefault(name, (get_text, private))
                    self._failures[name] = Alarm(f"Cannot write {self.get_path(name)}: {error.strerror}")
            self._event_log.set_active_alarms(STATE_WRITE_FAILED, self._failures)

    async def _write_file(self, name: str, text: str, private: bool) -> None:
        if self.directory and not self._read_only:
            await asyncio.to_thread(replace_file, self.directory / name, text.encode(), 0o600 if private else 0o644)
        else:
            self.memory[name] = text
