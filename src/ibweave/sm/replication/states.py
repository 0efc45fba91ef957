"""The SM's built-in replicated states, which flow from the master: LIDs, M_Keys and configuration fingerprints."""

import hashlib
import secrets
import struct

lazy import msgspec

from ibweave.config.configuration import Configuration
from ibweave.sm.configure.lid_allocator import LidAllocator, LidRange
from ibweave.sm.context import SmContext
from ibweave.storage.state_files import StateFileStore
from ibweave.wire.mad import MAX_UNICAST_LID

WELL_KNOWN_KEYS = (0, 1, 1 << 56)
DIGEST_SIZE = 12

_LID_VERSION = struct.Struct(">8sQ")  # the ID of the process that changed guid2lid, and the allocator's revision
_LID_ENTRY = struct.Struct(">QHH")
_M_KEY = struct.Struct(">Q")


def compute_digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_SIZE]


def unpack_records(record: struct.Struct, data: bytes) -> list[tuple[int, ...]]:
    if len(data) % record.size:
        raise ValueError(f"length {len(data)} is not a multiple of the record size {record.size}")
    return list(record.iter_unpack(data))


async def save_file(store: StateFileStore, name: str) -> None:
    if not await store.flush(name):
        raise OSError(f"cannot write {store.get_path(name)}")


class LidState:
    """A delta holds the entries that changed after the remote revision, or all for another process's version."""

    name = "lids"
    is_bidirectional = False

    def __init__(self, lid_allocator: LidAllocator, store: StateFileStore) -> None:
        self._lid_allocator = lid_allocator
        self._store = store
        self._process_id = secrets.token_bytes(8)
        # By GUID: the LID range, and the revision that first exported it.
        self._changes: dict[int, tuple[LidRange, int]] = {}
        self._imported_version = b""
        self._imported_revision = -1

    def get_version(self) -> bytes:
        if self._lid_allocator.revision == self._imported_revision:
            return self._imported_version
        return _LID_VERSION.pack(self._process_id, self._lid_allocator.revision)

    def export_delta(self, remote_version: bytes) -> bytes:
        if remote_version == (version := self.get_version()):
            return b""
        previous = self._changes
        revision = self._lid_allocator.revision
        self._changes = {
            guid: previous[guid] if guid in previous and previous[guid][0] == lid_range else (lid_range, revision)
            for guid, lid_range in self._lid_allocator.ranges_by_guid.items()
        }
        is_local_version = len(remote_version) == _LID_VERSION.size and remote_version.startswith(self._process_id)
        remote_revision = _LID_VERSION.unpack(remote_version)[1] if is_local_version else -1
        entries = (
            _LID_ENTRY.pack(guid, *lid_range)
            for guid, (lid_range, changed_revision) in self._changes.items()
            if changed_revision > remote_revision
        )
        return version + b"".join(entries)

    async def import_delta(self, delta: bytes) -> None:
        lid_ranges = {
            guid: LidRange(*lid_range) for guid, *lid_range in unpack_records(_LID_ENTRY, delta[_LID_VERSION.size :])
        }
        if not all(0 < base < base + size <= MAX_UNICAST_LID + 1 for base, size in lid_ranges.values()):
            raise ValueError("a LID is outside the unicast range")
        self._lid_allocator.update_ranges(lid_ranges)
        revision = self._lid_allocator.revision
        await save_file(self._store, "guid2lid")
        self._imported_version = delta[: _LID_VERSION.size]
        self._imported_revision = revision


class MKeyState:
    """Nothing is exported while sm_key and sa_key are well known, since anybody could then decrypt it."""

    name = "m_keys"
    is_bidirectional = False

    def __init__(self, context: SmContext, store: StateFileStore) -> None:
        self._context = context
        self._store = store
        self.master_key = 0  # the first of the keys last imported

    def get_version(self) -> bytes:
        return compute_digest(self._encode_keys())

    def export_delta(self, remote_version: bytes) -> bytes:
        return self._encode_keys()  # whatever the remote version: at most 32 bytes, and `master_key` stays current

    async def import_delta(self, delta: bytes) -> None:
        keys = [key for (key,) in unpack_records(_M_KEY, delta)]
        self._context.m_key_store.add_candidates(keys)
        self.master_key = keys[0]
        await save_file(self._store, "mkeys")

    def _encode_keys(self) -> bytes:
        options = self._context.options
        is_secret = bool({options.sm_key, options.sa_key}.difference(WELL_KNOWN_KEYS))
        return b"".join(map(_M_KEY.pack, self._context.m_key_store.candidates)) if is_secret else b""


class FingerprintState:
    """A standby only compares the master's fingerprints with its own, and so saves nothing."""

    name = "fingerprints"
    is_bidirectional = False

    def __init__(self, context: SmContext) -> None:
        self._context = context
        self._config: Configuration | None = None
        self._local_fingerprints: dict[str, str] = {}
        self.master_fingerprints: dict[str, str] = {}

    def get_version(self) -> bytes:
        return compute_digest(self.export_delta(b""))

    def export_delta(self, remote_version: bytes) -> bytes:
        return msgspec.msgpack.encode(self._get_local_fingerprints())

    async def import_delta(self, delta: bytes) -> None:
        self.master_fingerprints = msgspec.msgpack.decode(delta, type=dict[str, str])

    def find_differences(self) -> dict[str, tuple[str, str]]:
        """Return the master's and the local fingerprint of each topic in which they differ."""
        local_fingerprints = self._get_local_fingerprints()
        return {
            topic: (digest, local_fingerprints[topic])
            for topic, digest in self.master_fingerprints.items()
            if local_fingerprints.get(topic, digest) != digest
        }

    def _get_local_fingerprints(self) -> dict[str, str]:
        if self._config is not self._context.config:
            self._config = self._context.config
            self._local_fingerprints = self._config.compute_fingerprints()
        return self._local_fingerprints
