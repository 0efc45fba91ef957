"""A table of JSON records that the master writes, the state directory keeps, and standbys copy by deltas."""

import hashlib
from collections import deque
from collections.abc import Mapping
from compression import zstd
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from ibweave.events import EventLog
from ibweave.sm.error_codes import FAULT_HISTORY_UNREADABLE
from ibweave.storage.state_files import StateFileStore
from ibweave.util.errors import FileError

MAX_HISTORY_LENGTH = 64  # a standby that is more versions behind gets the whole table
MAX_DELTA_BYTES = 64 << 20  # decompressed
VERSION_BYTES = 8


class _File(Struct):
    format: Literal[1]
    version: bytes
    records: dict[str, Raw]


class _Delta(Struct):
    format: Literal[1]
    base_version: bytes | None  # None: `records` is the whole table
    version: bytes
    records: dict[str, Raw]
    deleted_keys: list[str]


class ReplicatedTable[Record]:
    """Implements `ReplicatedState`. Records stay encoded, which takes a fraction of the memory of objects."""

    is_bidirectional = False

    def __init__(self, name: str, record_type: Any, store: StateFileStore, event_log: EventLog) -> None:
        self.name = name
        self._file_name = f"{name}.json"
        self._store = store
        self._decoder: msgspec.json.Decoder[Record] = msgspec.json.Decoder(record_type)
        self._version = b""
        self._records: dict[str, Raw] = {}
        self._history: deque[tuple[bytes, list[str]]] = deque(maxlen=MAX_HISTORY_LENGTH)  # base version, changed keys
        self._load_file(event_log)

    def get_keys(self) -> list[str]:
        return list(self._records)

    def decode_records(self) -> dict[str, Record]:
        return {key: self._decoder.decode(record) for key, record in self._records.items()}

    def update_records(self, changes: Mapping[str, Raw | None]) -> None:
        """Set each key to its encoded record, or delete it for None. The file is written in the background."""
        changes = {key: record for key, record in changes.items() if self._records.get(key) != record}
        if changes:
            digest = hashlib.blake2b(self._version + msgspec.json.encode(changes), digest_size=VERSION_BYTES)
            self._apply_changes(changes, digest.digest())

    async def flush(self) -> bool:
        """Return whether the current version is on disk."""
        return await self._store.flush(self._file_name)

    def get_version(self) -> bytes:
        return self._version

    def export_delta(self, remote_version: bytes) -> bytes:
        if remote_version == self._version:
            return b""
        delta = _Delta(1, None, self._version, self._records, [])
        changed_keys: set[str] = set()
        for base_version, keys in reversed(self._history if remote_version else ()):
            changed_keys.update(keys)
            if base_version == remote_version:
                records = {key: self._records[key] for key in sorted(changed_keys & self._records.keys())}
                delta = _Delta(1, base_version, self._version, records, sorted(changed_keys - records.keys()))
                break
        return zstd.compress(msgspec.json.encode(delta))

    async def import_delta(self, delta: bytes) -> None:
        if not delta:
            return
        try:
            decoded = msgspec.json.decode(zstd.ZstdDecompressor().decompress(delta, MAX_DELTA_BYTES), type=_Delta)
            self._validate_records(decoded.records)
        except (zstd.ZstdError, msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"malformed delta of {self.name}: {error}") from error
        if decoded.base_version not in (None, self._version):
            raise ValueError(f"the delta of {self.name} is not based on the local version {self._version.hex()}")
        deleted_keys = self.get_keys() if decoded.base_version is None else decoded.deleted_keys
        self._apply_changes(dict.fromkeys(deleted_keys) | decoded.records, decoded.version)
        if not await self.flush():
            raise OSError(f"cannot write {self._store.get_path(self._file_name)}")

    def _apply_changes(self, changes: Mapping[str, Raw | None], version: bytes) -> None:
        for key, record in changes.items():
            if record is None:
                self._records.pop(key, None)
            else:
                self._records[key] = record
        if self._version:
            self._history.append((self._version, list(changes)))
        self._version = version
        self._store.schedule_write(self._file_name, self._encode_file)

    def _encode_file(self) -> str:
        return msgspec.json.encode(_File(1, self._version, self._records)).decode()

    def _validate_records(self, records: dict[str, Raw]) -> None:
        for record in records.values():
            self._decoder.decode(record)

    def _load_file(self, event_log: EventLog) -> None:
        try:
            if not (text := self._store.read_file(self._file_name)):
                return
            file = msgspec.json.decode(text.encode(), type=_File)
            self._validate_records(file.records)
        except FileError as error:
            event_log.log_problem(FAULT_HISTORY_UNREADABLE, error.cause, self.name)
        except (msgspec.DecodeError, RecursionError) as error:
            backup_name = f"{self._file_name}.damaged"
            cause = f"{self._store.get_path(self._file_name)}: {error}; the original file is saved as {backup_name}"
            event_log.log_problem(FAULT_HISTORY_UNREADABLE, cause, self.name)
            self._store.schedule_write(backup_name, lambda: text)
        else:
            self._version = file.version
            self._records = file.records


def encode_record(record: Struct) -> Raw:
    return Raw(msgspec.json.encode(record))
