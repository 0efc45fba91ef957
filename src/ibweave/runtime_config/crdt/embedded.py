"""The default store: a CRDT in the state directory, which SMs synchronise in both directions."""

import asyncio
import hashlib
import heapq
from collections import deque
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

lazy import pycrdt

from ibweave.runtime_config.crdt.document import Document, Edit, parse_line
from ibweave.runtime_config.crdt.log_file import LogFile
from ibweave.runtime_config.crdt.versions import (
    Version,
    decode_delta,
    decode_version,
    encode_delta,
    encode_version,
    includes_version,
    subtract_version,
)
from ibweave.runtime_config.steps import Steps, run_steps, run_steps_blocking
from ibweave.runtime_config.store import Changes, Durability, Listener, Values
from ibweave.sm.replication.status import ReplicationStatus
from ibweave.sm.subnet_manager import SubnetManager
from ibweave.storage.state_files import StateFileStore
from ibweave.util.formatting import format_guid

MAX_TOMBSTONES = 200_000  # a deletion conflicts with a concurrent write until this many others have followed it
MAX_RECENT_UPDATES = 256
MAX_RECENT_UPDATE_BYTES = 64 << 10
MAX_WRITER_CLOCK = 1 << 30  # Yjs clocks have 32 bits


class _RecentUpdate(NamedTuple):
    previous_version: Version
    end_clocks: Version
    update: bytes


class EmbeddedStore:
    """Implements ConfigStore and ReplicatedState.

    Yjs cannot roll back. So an edit is made in a draft document, which is discarded if the edit is not saved.
    """

    name = "runtime-config"
    is_bidirectional = True

    def __init__(self, state_files: StateFileStore, port_guid: int) -> None:
        self.entries: dict[str, Values] = {}
        self._file, self._port_guid = LogFile(state_files), port_guid
        self._sm: SubnetManager | None = None
        self._listeners: list[Listener] = []
        self._tombstones: dict[str, int] = {}  # by deleted key, the serial number of the deletion
        self._deletion_serial = 0  # the highest that was seen
        self._version: Version = {}
        self._recent_updates: deque[_RecentUpdate] = deque(maxlen=MAX_RECENT_UPDATES)
        self._draft: Document | None = None
        self._draft_count = 0
        self._prepared: tuple[bytes, Edit] | None = None  # a delta that is in the draft and not yet saved
        self._lock = asyncio.Lock()
        if records := self._file.read_records():
            try:
                self._saved.apply_updates(records)
                run_steps_blocking(self._index_lines((), self._saved.get_lines()))
            except ValueError:
                raise self._file.describe_damage(None) from None
            self._version = self._saved.get_version()

    def attach(self, sm: SubnetManager) -> None:
        """Replicate this store to the peers of `sm`."""
        self._sm = sm
        sm.add_replicated_state(self)

    def add_listener(self, listener: Listener) -> None:
        self._listeners.append(listener)

    async def commit(self, changes: Changes) -> None:
        if changes:
            await asyncio.shield(self._commit_changes(changes))  # a write in its thread cannot be cancelled

    def get_durability(self) -> Durability:
        return _convert_status(self._sm.get_replication_status()) if self._sm else Durability(1)

    async def wait_for_copies(self) -> Durability:
        return _convert_status(await self._sm.wait_until_replicated()) if self._sm else Durability(1)

    async def run(self) -> None:
        """Replication is a task of the SM, so there is no background work."""

    def get_version(self) -> bytes:
        return encode_version(self._version) if self._version else b""

    def export_delta(self, remote_version: bytes) -> bytes:
        remote = decode_version(remote_version)
        if not (end_clocks := subtract_version(self._version, remote)):
            return b""
        updates = []
        for recent in reversed(self._recent_updates):
            if not includes_version(remote, recent.end_clocks):
                updates.append(recent.update)
            if includes_version(remote, recent.previous_version):
                return encode_delta(end_clocks, pycrdt.merge_updates(*reversed(updates)))
        return encode_delta(end_clocks, self._saved.export_update(remote))

    async def import_delta(self, delta: bytes) -> None:
        if delta:
            await asyncio.shield(self._import_delta(delta))

    async def prepare_delta(self, changes: Changes) -> bytes:
        """Return `changes` as a delta, which takes effect only in the stores that import it."""
        async with self._lock:
            return await self._write_draft(changes)

    async def _write_draft(self, changes: Changes) -> bytes:
        draft = self._take_draft()
        excess_count = len(self._tombstones) - MAX_TOMBSTONES
        expired = heapq.nsmallest(excess_count, zip(self._tombstones.values(), self._tombstones, strict=True))
        obsolete_keys = {key for key in changes if key in self.entries} | {key for _, key in expired}
        edit = await run_steps(draft.write_changes(changes, obsolete_keys, self._deletion_serial + 1))
        delta = encode_delta(subtract_version(draft.get_version(), self._version), edit.update)
        self._draft, self._prepared = draft, (delta, edit)
        return delta

    @cached_property
    def _saved(self) -> Document:
        """The content that is on disk. An SM with no entries never imports pycrdt."""
        return Document()

    async def _commit_changes(self, changes: Changes) -> None:
        async with self._lock:
            await self._save_delta(await self._write_draft(changes))

    async def _import_delta(self, delta: bytes) -> None:
        async with self._lock:
            await self._save_delta(delta)

    async def _save_delta(self, delta: bytes) -> None:
        end_clocks, update = decode_delta(delta)
        if includes_version(self._version, end_clocks):
            return
        if self._draft and self._prepared and self._prepared[0] == delta:
            draft, edit = self._draft, self._prepared[1]
            self._draft = self._prepared = None
        else:
            draft = self._take_draft()
            edit = await run_steps(draft.merge_update(update, end_clocks))
        await self._file.append_record(edit.update, lambda: draft.export_update({}))
        self._draft, self._prepared = draft, None
        keys = await run_steps(self._index_lines(edit.removed_lines, edit.added_lines))
        try:
            for listener in self._listeners:
                await listener(keys)
        finally:
            self._advance_version(edit)

    def _take_draft(self) -> Document:
        """Return a document with the saved content. The caller puts it back if it remains valid."""
        draft = None if self._prepared else self._draft
        self._draft = self._prepared = None
        if draft and self._version.get(draft.writer_id, 0) < MAX_WRITER_CLOCK:
            return draft
        return Document(self._create_writer_id(), [self._saved.export_update({})])

    def _create_writer_id(self) -> int:
        """A saved ID would be reused by a copied or restored file. The loop's time keeps simulations repeatable."""
        while True:
            self._draft_count += 1
            seed = f"{self._port_guid} {asyncio.get_running_loop().time()} {self._draft_count}"
            writer_id = int.from_bytes(hashlib.blake2s(seed.encode() + self.get_version(), digest_size=4).digest())
            if writer_id and writer_id not in self._version:
                return writer_id

    def _advance_version(self, edit: Edit) -> None:
        """Call it after the listeners: peers take the version as proof that the edit is in effect here."""
        self._saved.apply_updates([edit.update])
        previous_version, self._version = self._version, self._saved.get_version()
        if len(edit.update) <= MAX_RECENT_UPDATE_BYTES:
            end_clocks = subtract_version(self._version, previous_version)
            self._recent_updates.append(_RecentUpdate(previous_version, end_clocks, edit.update))
        else:
            self._recent_updates.clear()

    def _index_lines(self, removed_lines: Iterable[str], added_lines: Iterable[str]) -> Steps[list[str]]:
        """Update `entries` and the tombstones, and return the affected keys."""
        changed: dict[str, list[str | None]] = {}
        serials: dict[str, int] = {}
        for lines, apply_value in (removed_lines, list.remove), (added_lines, list.append):
            for key, value, serial in map(parse_line, lines):
                if key not in changed:
                    changed[key] = list(self.entries.get(key, ()))
                    serials[key] = self._tombstones.pop(key, 0)
                serials[key] = max(serials[key], serial)
                apply_value(changed[key], value)
                yield 1
        self._deletion_serial = max(self._deletion_serial, max(serials.values(), default=0))
        keys = sorted(changed)  # the order of a merge's pages is not repeatable
        for key in keys:
            self.entries.pop(key, None)
            if values := changed[key]:
                self.entries[key] = tuple(values)
                if values.count(None) == len(values):
                    self._tombstones[key] = serials[key]
            yield 1
        return keys


def _convert_status(status: ReplicationStatus) -> Durability:
    return Durability(status.copy_count, tuple(map(format_guid, status.lagging_guids)))
