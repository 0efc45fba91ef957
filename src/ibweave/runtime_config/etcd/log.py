"""An append-only log of opaque records in etcd. A record of any size is committed atomically.

    PREFIX/head                                the last committed record, as JSON
    PREFIX/log/SEQUENCE/COMMIT_ID/INDEX-COUNT  the chunks of a record

Every write is conditional on the head that the writer last read. All chunks but the last are staged above the head,
where no reader looks. One transaction then writes the last chunk and the head, and deletes what other writers staged.
"""

import secrets
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from ibweave.runtime_config.etcd.client import (
    EtcdClient,
    EtcdError,
    RevisionUnavailableError,
    compare_value,
    count_key,
    delete_range,
    put_value,
)

CHUNK_BYTES = 256 << 10  # etcd's default limit on a request is 1.5 MiB
READ_ATTEMPT_COUNT = 3
_AFTER_ALL_KEYS = "~"  # sorts after the hexadecimal digits and "/"


class HeadMovedError(Exception):
    """Another writer changed the head after it was read. The record was not committed."""


class OutcomeUnknownError(EtcdError):
    """The commit was sent and not answered. It is committed whole or not at all, and never after a later record."""


class Head(msgspec.Struct, frozen=True):
    format: Literal[1]
    sequence: Annotated[int, msgspec.Meta(ge=1)]
    snapshot_sequence: Annotated[int, msgspec.Meta(ge=1)]  # the first record, which replaces all earlier ones
    commit_id: str
    version: bytes  # of the state that the records add up to
    is_authoritative: bool  # False while the log was rebuilt from a cache that may be stale


@dataclass(frozen=True)
class LogUpdate:
    head: Head | None  # None if there is no log under the prefix
    records: list[bytes]


class EtcdLog:
    def __init__(self, client: EtcdClient, prefix: str) -> None:
        self._client = client
        self._head_key = f"{prefix}/head"
        self._log_prefix = f"{prefix}/log/"

    async def read_after(self, known: Head | None) -> LogUpdate:
        """Return the records after `known`, or all records if `known` is not in this log's history."""
        for _ in range(READ_ATTEMPT_COUNT - 1):
            try:
                return await self._read_after(known)
            except RevisionUnavailableError:
                continue
        return await self._read_after(known)

    async def append(
        self, previous: Head | None, record: bytes, version: bytes, *, is_authoritative: bool, is_snapshot: bool = False
    ) -> Head:
        """Commit `record` if the head is still `previous`. A snapshot deletes all earlier records."""
        sequence = previous.sequence + 1 if previous else 1
        snapshot_sequence = previous.snapshot_sequence if previous and not is_snapshot else sequence
        head = Head(1, sequence, snapshot_sequence, secrets.token_hex(8), version, is_authoritative)
        condition = compare_value(self._head_key, msgspec.json.encode(previous) if previous else None)
        *staged_chunks, (last_key, last_chunk) = self._split_record(head, record)
        for key, chunk in staged_chunks:
            if not (await self._client.run_transaction(condition, [put_value(key, chunk)])).is_committed:
                raise HeadMovedError
        record_prefix = self._get_record_prefix(head)
        operations = [
            delete_range(self._get_sequence_prefix(0 if snapshot_sequence == sequence else sequence), record_prefix),
            delete_range(record_prefix + _AFTER_ALL_KEYS, self._log_prefix + _AFTER_ALL_KEYS),
            put_value(last_key, last_chunk),
            put_value(self._head_key, msgspec.json.encode(head)),
        ]
        try:
            result = await self._client.run_transaction(condition, operations, [count_key(last_key)])
        except EtcdError as error:
            raise OutcomeUnknownError(str(error)) from error
        # If only a reply was lost, the retry fails its condition, but finds the last chunk.
        if not result.is_committed and not result.matched_key_count:
            raise HeadMovedError
        return head

    async def _read_after(self, known: Head | None) -> LogUpdate:
        value, revision = await self._client.get_value(self._head_key)
        head = None if value is None else self._decode_head(value)
        if head is None or head == known:
            return LogUpdate(head, [])
        if known and head.snapshot_sequence <= known.sequence < head.sequence:
            records = await self._read_records(known.sequence, head.sequence, revision)
            if next(iter(records)) == self._get_record_prefix(known):
                return LogUpdate(head, list(records.values())[1:])
        records = await self._read_records(head.snapshot_sequence, head.sequence, revision)
        return LogUpdate(head, list(records.values()))

    async def _read_records(self, first_sequence: int, last_sequence: int, revision: int) -> dict[str, bytes]:
        """Return the records by key prefix."""
        start, end = self._get_sequence_prefix(first_sequence), self._get_sequence_prefix(last_sequence + 1)
        chunks_by_record: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        for key, chunk in (await self._client.get_range(start, end, revision)).items():
            record_prefix, _, name = key.rpartition("/")
            chunks_by_record[f"{record_prefix}/"][name] = chunk
        has_all_chunks = all(list(chunks) == _list_chunk_names(len(chunks)) for chunks in chunks_by_record.values())
        if not has_all_chunks or len(chunks_by_record) != last_sequence - first_sequence + 1:
            raise EtcdError(f"keys under {self._log_prefix} were deleted or added by another program")
        return {record_prefix: b"".join(chunks.values()) for record_prefix, chunks in chunks_by_record.items()}

    def _decode_head(self, value: bytes) -> Head:
        try:
            head = msgspec.json.decode(value, type=Head)
        except msgspec.DecodeError as error:
            raise EtcdError(f"{self._head_key} is damaged, or is from a newer ibweave ({error})") from None
        if msgspec.json.encode(head) != value:  # no conditional write could ever match it
            raise EtcdError(f"{self._head_key} was edited by another program")
        return head

    def _split_record(self, head: Head, record: bytes) -> list[tuple[str, bytes]]:
        chunks = [record[offset : offset + CHUNK_BYTES] for offset in range(0, len(record), CHUNK_BYTES)] or [b""]
        keys = [self._get_record_prefix(head) + name for name in _list_chunk_names(len(chunks))]
        return list(zip(keys, chunks, strict=True))

    def _get_sequence_prefix(self, sequence: int) -> str:
        return f"{self._log_prefix}{sequence:016x}/"

    def _get_record_prefix(self, head: Head) -> str:
        return f"{self._get_sequence_prefix(head.sequence)}{head.commit_id}/"


def _list_chunk_names(chunk_count: int) -> list[str]:
    return [f"{index:04x}-{chunk_count:04x}" for index in range(chunk_count)]
