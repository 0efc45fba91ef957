"""The run-time configuration in etcd, as a log of the embedded store's deltas.

The embedded store is the local cache, and receives a delta only after etcd has committed it. Whatever the cache has
and etcd lacks is appended to the log. That one rule migrates a site to etcd, and refills a wiped or restored cluster.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

lazy import pycrdt

from ibweave.events import Alarm, EventLog
from ibweave.runtime_config import error_codes
from ibweave.runtime_config.crdt.embedded import EmbeddedStore
from ibweave.runtime_config.crdt.versions import (
    decode_delta,
    decode_version,
    encode_delta,
    encode_version,
    includes_version,
    subtract_version,
)
from ibweave.runtime_config.etcd.client import EtcdClient, EtcdError
from ibweave.runtime_config.etcd.log import EtcdLog, Head, HeadMovedError, OutcomeUnknownError
from ibweave.runtime_config.store import Changes, Durability, Listener, StoreUnavailableError, Values
from ibweave.util.clock import wait_for_event

POLL_INTERVAL_S = 0.5
SNAPSHOT_RECORD_COUNT = 500
WRITE_ATTEMPT_COUNT = 5


class EtcdStore:
    """Implements ConfigStore."""

    def __init__(self, cache: EmbeddedStore, client: EtcdClient, prefix: str, event_log: EventLog) -> None:
        self._cache, self._client, self._prefix, self._event_log = cache, client, prefix, event_log
        self._log = EtcdLog(client, prefix)
        self.head: Head | None = None  # the cache includes every record up to it
        self.is_synchronized = False  # the latest poll succeeded, and began after the latest `request_poll`
        self.can_certify_log: Callable[[], bool] = lambda: False  # whether the cache is known to lack nothing
        self.on_synchronized: Callable[[], None] = lambda: None
        self._failure = ""  # of the latest poll
        self._has_appended = False  # whether this SM wrote the head
        self._poll_requested = asyncio.Event()
        self._lock = asyncio.Lock()

    @property
    def entries(self) -> Mapping[str, Values]:
        return self._cache.entries

    @property
    def has_created_log(self) -> bool:
        """Whether the log is one record, which this SM wrote."""
        return self._has_appended and self.head is not None and self.head.sequence == 1

    def add_listener(self, listener: Listener) -> None:
        self._cache.add_listener(listener)

    def get_durability(self) -> Durability:
        """etcd counts as one copy, since the endpoints need not name all of its members."""
        durability = self._cache.get_durability()
        return durability._replace(copy_count=durability.copy_count + (self.head is not None))

    async def wait_for_copies(self) -> Durability:
        await self._cache.wait_for_copies()  # so that a standby can take over during an outage of etcd
        return self.get_durability()

    def request_poll(self) -> None:
        self.is_synchronized = False
        self._poll_requested.set()

    async def run(self) -> None:
        try:
            while True:
                await self.poll_log()
                await wait_for_event(self._poll_requested, POLL_INTERVAL_S)
        finally:
            await self._client.close()

    async def poll_log(self) -> None:
        """Synchronise the cache and the log, and raise or clear the alarm."""
        async with self._lock:
            try:
                with suppress(HeadMovedError):  # the next poll reads the other writer's record
                    await self._synchronize()
                    self.is_synchronized = not self._poll_requested.is_set()
                    self.on_synchronized()
                    await self._maintain_log()
                self._set_failure("")
            except (EtcdError, OSError) as error:
                self._set_failure(_describe_failure(error))
            except Exception as error:  # must not end the task group that also runs routing and the SA
                self._event_log.log_internal_error("polling etcd", error)
                self._set_failure(f"Cannot use etcd: {error!r}")

    async def commit(self, changes: Changes) -> None:
        """Reject `changes` if they were computed from entries that another SM has changed since."""
        base_version = self._cache.get_version()
        self._require_availability()  # without waiting for a poll to time out
        async with self._lock:
            self._require_availability()
            try:
                delta = await self._append_changes(changes, base_version)
            except OutcomeUnknownError as error:
                self._set_failure(_describe_failure(error))
                cause = f"etcd did not confirm the change, which may or may not be committed ({error})"
                raise StoreUnavailableError(cause, "Repeat it when etcd is back") from None
            except (EtcdError, OSError) as error:
                self._set_failure(_describe_failure(error))
                raise self._create_unavailable_error() from None
            try:
                await self._cache.import_delta(delta)
            except OSError as error:
                self._set_failure(_describe_failure(error))
                cause = f"The change is committed in etcd, but not yet in effect. {self._failure}"
                raise StoreUnavailableError(cause, "Check the disk of the state directory") from None

    async def _append_changes(self, changes: Changes, base_version: bytes) -> bytes:
        """Return the delta that was committed."""
        for _ in range(WRITE_ATTEMPT_COUNT):
            with suppress(HeadMovedError):
                await self._synchronize()
                if self._cache.get_version() != base_version:
                    break
                if not changes:
                    return b""
                delta = await self._cache.prepare_delta(changes)
                if self._cache.get_version() != base_version:  # a peer's delta arrived meanwhile
                    break
                await self._append_delta(delta, is_authoritative=self._is_log_authoritative())
                return delta
        cause = "Another SM has just changed the configuration in etcd, so this change was not made"
        raise StoreUnavailableError(cause, "Check the current state, and repeat the change")

    async def _synchronize(self) -> None:
        update = await self._log.read_after(self.head)
        if update.head:
            await import_records(self._cache, update.head, update.records)
        self._has_appended &= update.head == self.head
        self.head = update.head
        if missing_delta := self._cache.export_delta(self.head.version if self.head else b""):
            await self._append_delta(missing_delta, is_authoritative=False)
            text = f"etcd lacked changes under {self._prefix}, which were written from this SM's copy"
            self._event_log.log_problem(error_codes.ETCD_RESTORED, text)

    async def _maintain_log(self) -> None:
        if not self._is_log_authoritative() and self.can_certify_log():
            await self._append_delta(b"", is_authoritative=True)
        head = self.head
        if head and self._has_appended and head.sequence - head.snapshot_sequence >= SNAPSHOT_RECORD_COUNT:
            snapshot = self._cache.export_delta(b"")
            await self._append_delta(snapshot, is_authoritative=head.is_authoritative, is_snapshot=True)

    async def _append_delta(self, delta: bytes, *, is_authoritative: bool, is_snapshot: bool = False) -> None:
        version = decode_version(self.head.version if self.head else b"")
        end_clocks = decode_delta(delta)[0] if delta else {}
        new_version = encode_version({**version, **subtract_version(end_clocks, version)})
        self.head = await self._log.append(
            self.head, delta, new_version, is_authoritative=is_authoritative, is_snapshot=is_snapshot
        )
        self._has_appended = True

    def _is_log_authoritative(self) -> bool:
        return self.head is not None and self.head.is_authoritative

    def _set_failure(self, failure: str) -> None:
        self._failure = failure
        if failure:
            self.head, self.is_synchronized = None, False  # the cache may lack a record that we appended
        self._event_log.set_active_alarms(error_codes.ETCD_UNAVAILABLE, {None: Alarm(failure)} if failure else {})

    def _require_availability(self) -> None:
        if self._failure:
            raise self._create_unavailable_error()

    def _create_unavailable_error(self) -> StoreUnavailableError:
        return StoreUnavailableError(f"The change was not made. {self._failure}", "Repeat it when IW715 has cleared")


async def import_records(cache: EmbeddedStore, head: Head, records: list[bytes]) -> None:
    """Import the records as one delta, so that no intermediate state reaches the fabric."""
    try:
        cached_version, log_version = decode_version(cache.get_version()), decode_version(head.version)
        if not includes_version(cached_version, log_version):
            deltas = [decode_delta(record) for record in records if record]
            updates = [update for end_clocks, update in deltas if not includes_version(cached_version, end_clocks)]
            await cache.import_delta(encode_delta(log_version, pycrdt.merge_updates(*updates)))
    except ValueError as error:
        raise EtcdError(f"the records up to {head.sequence} are damaged ({error})") from None


def _describe_failure(error: EtcdError | OSError) -> str:
    if isinstance(error, OSError):
        return f"Cannot write {error.filename}, the local copy of etcd's data: {error.strerror}"
    return f"Cannot use etcd: {error}"
