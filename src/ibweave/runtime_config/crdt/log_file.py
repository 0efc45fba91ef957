"""An append-only file of checksummed binary records, one per line, in the SM's state directory."""

import asyncio
import os
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress

from ibweave.storage.state_files import StateFileStore
from ibweave.util.errors import FileError
from ibweave.util.files import is_absent, replace_file

FILE_NAME = "runtime-config.log"
HEADER = b"ibweave runtime-config format 2\n"
MIN_COMPACTION_BYTES = 64 << 10


class LogFile:
    """The first record is a snapshot. The file is rewritten when the records after it outgrow it."""

    def __init__(self, state_files: StateFileStore) -> None:
        self._state_files = state_files
        self.path = state_files.get_path(FILE_NAME)
        self._size = 0  # of the valid content, in bytes
        self._compaction_size = 0  # the next write past this size rewrites the file

    def read_records(self) -> list[bytes]:
        """Return the records. An unterminated last line is an interrupted append, which was never acknowledged."""
        content = self._read_content()
        if content is None:
            return []
        lines = content.removeprefix(HEADER).split(b"\n")[:-1]
        if not content.startswith(HEADER) or not lines:
            raise self.describe_damage(1)
        self._size = content.rindex(b"\n") + 1
        self._compaction_size = 2 * len(lines[0]) + MIN_COMPACTION_BYTES
        return [self._decode_line(line, line_number) for line_number, line in enumerate(lines, 2)]

    async def append_record(self, record: bytes, create_snapshot: Callable[[], bytes]) -> None:
        """Return once `record` is on disk. `create_snapshot` returns one record that replaces all, this one too."""
        line = _encode_line(record)
        try:
            if self._size + len(line) <= self._compaction_size:
                await self._write_content(line, self._size)
            else:
                line = _encode_line(create_snapshot())
                await self._write_content(HEADER + line, 0)
                self._compaction_size = 2 * len(line) + MIN_COMPACTION_BYTES
        except OSError as error:
            self._compaction_size = 0
            raise OSError(error.errno, error.strerror, str(self.path)) from error

    def describe_damage(self, line_number: int | None) -> FileError:
        remedy = "Copy it from another SM, or remove it to lose what was set through the API"
        return FileError(self.path, line_number, "is damaged, or is from a newer ibweave", remedy)

    def _read_content(self) -> bytes | None:
        if not self._state_files.directory:
            return self._state_files.memory.get(FILE_NAME, "").encode() or None
        try:
            return None if is_absent(self.path) else self.path.read_bytes()
        except OSError as error:
            cause = f"cannot be read ({error.strerror})"
            raise FileError(self.path, None, cause, "Check the path and its mode") from error

    def _decode_line(self, line: bytes, line_number: int) -> bytes:
        try:
            return zlib.decompress(b64decode(line, validate=True))
        except ValueError, zlib.error:
            raise self.describe_damage(line_number) from None

    async def _write_content(self, content: bytes, offset: int) -> None:
        if not self._state_files.directory:
            self._state_files.memory[FILE_NAME] = (
                self._state_files.memory.get(FILE_NAME, "")[:offset] + content.decode()
            )
        elif offset:
            await asyncio.to_thread(self._write_at_offset, content, offset)
        else:
            await asyncio.to_thread(replace_file, self.path, content, 0o600)
        self._size = offset + len(content)

    def _write_at_offset(self, content: bytes, offset: int) -> None:
        try:
            with self.path.open("r+b") as file:
                file.truncate(offset)
                file.seek(offset)
                file.write(content)
                file.flush()
                os.fdatasync(file.fileno())
        except OSError:
            with suppress(OSError):  # a rejected change must not take effect after a restart
                os.truncate(self.path, offset)
            raise


def _encode_line(record: bytes) -> bytes:
    """zlib's trailer is the checksum."""
    return b64encode(zlib.compress(record, 1)) + b"\n"
