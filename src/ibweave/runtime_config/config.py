"""Reads and changes the run-time configuration in a store, and applies it to an SM."""

import asyncio
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ibweave.config.configuration import Configuration
from ibweave.events import Alarm, EventLog
from ibweave.routing.jobs.job import Job
from ibweave.runtime_config import error_codes
from ibweave.runtime_config.drain_safety import check_connectivity
from ibweave.runtime_config.drains import Drain, Drains, DrainTable, encode_drains
from ibweave.runtime_config.errors import ChangeRejectedError, PartitionNotFoundError
from ibweave.runtime_config.jobs import JobEntry, JobTable
from ibweave.runtime_config.migration import MigratedEntries
from ibweave.runtime_config.steps import Steps, run_steps, run_steps_blocking
from ibweave.runtime_config.store import Changes, ConfigStore, Durability, StoreUnavailableError
from ibweave.runtime_config.table import Conflict, Table
from ibweave.runtime_config.tenant_table import TenantTable
from ibweave.runtime_config.tenants import MemberSettings, Tenant, merge_tenants
from ibweave.sm.error_codes import PARTITIONS_KEPT
from ibweave.sm.subnet_manager import SubnetManager
from ibweave.storage.state_files import StateFileStore
from ibweave.util.clock import wait_for_event

MAX_TENANTS = 4096
MAX_MEMBERSHIPS = 100_000  # in all tenants
MIGRATION_RETRY_S = 10.0
MAX_EXPIRY_WAIT_S = 60.0  # the wall clock may be stepped


class ConfigView:
    """The effective configuration in a store. It writes nothing."""

    def __init__(self, store: ConfigStore, state_files: StateFileStore, event_log: EventLog) -> None:
        self._event_log = event_log
        self._entries = MigratedEntries(store.entries, state_files)
        self._tenant_table, self._drain_table, self._job_table = TenantTable(), DrainTable(), JobTable()
        self._tables: tuple[Table, ...] = self._tenant_table, self._drain_table, self._job_table
        self._unreadable: dict[str, Alarm] = {}
        self.conflicts: list[Conflict] = []
        run_steps_blocking(self._load_entries(self._entries.list_keys()))

    @property
    def tenants(self) -> dict[int, Tenant]:
        """By P_Key. Any thread may read it."""
        return self._tenant_table.tenants

    @property
    def drains(self) -> Drains:
        return self._drain_table.drains

    def list_jobs(self) -> list[JobEntry]:
        """Return the jobs that have not expired, oldest first. Any thread may call it."""
        return self._job_table.list_entries(self._event_log.get_time())

    def has_tenant_entries(self, pkey: int) -> bool:
        return self._tenant_table.has_entries(pkey)

    def group_withheld_guids(self) -> dict[int, list[int]]:
        """Return, by P_Key, the members that do not get it because of a conflict. Any thread may call it."""
        guids_by_pkey: dict[int, list[int]] = {}
        for conflict in self.conflicts:
            if conflict.is_withheld and conflict.pkey is not None and conflict.guid is not None:
                guids_by_pkey.setdefault(conflict.pkey, []).append(conflict.guid)
        return guids_by_pkey

    def extend_configuration(self, config: Configuration) -> Configuration:
        partitions = merge_tenants(config.partitions, self.tenants, self._tenant_table.isolated_guids)
        return replace(config, partitions=partitions)

    def _load_entries(self, keys: Iterable[str]) -> Steps[list[Table]]:
        """Return the tables that changed; they all change in the last step.

        Unknown kinds are from a newer version, and stay in the store.
        """
        table_by_kind = {kind: table for table in self._tables for kind in table.kinds}
        for key in keys:
            if table := table_by_kind.get(key.partition("/")[0]):
                try:
                    table.load_entry(key, self._entries.get_values(key))
                    self._unreadable.pop(key, None)
                except (ValueError, TypeError) as error:
                    self._unreadable[key] = Alarm(f"The entry {key} cannot be read ({error})")
            yield 1
        for table in self._tables:
            yield from table.resolve_entries()
        changed_tables = [table for table in self._tables if table.publish_entries()]
        self.conflicts = [conflict for table in self._tables for conflict in table.get_conflicts()]
        self._event_log.set_active_alarms(error_codes.UNREADABLE_SETTINGS, self._unreadable)
        self._event_log.set_active_alarms(
            error_codes.CONFLICTING_CHANGES, {each.text: Alarm(each.text) for each in self.conflicts}
        )
        return changed_tables


class RuntimeConfig(ConfigView):
    """Construct it before the SM runs, so that the hardware is never programmed without the tenants.

    A change returns once it is committed and in the SM's configuration. It raises ChangeRejectedError,
    NotFoundError, or what `ConfigStore.commit` raises.
    """

    def __init__(self, store: ConfigStore, state_files: StateFileStore, sm: SubnetManager, event_log: EventLog) -> None:
        super().__init__(store, state_files, event_log)
        self.store, self._sm = store, sm
        self.configured = sm.config  # from the configuration files, without the tenants
        self._lock = asyncio.Lock()  # from encoding a change until it is committed
        self._table_lock = asyncio.Lock()  # held while the tables are partly loaded
        self._drain_lock = asyncio.Lock()  # two drains that are each safe may not be safe together
        self._jobs_changed = asyncio.Event()
        sm.replication.set_tenant_history(self._tenant_table.history)
        if self.tenants or self.conflicts:
            self._apply_tenants()
        sm.set_drained_ports(self.drains)
        self._apply_jobs()
        store.add_listener(self._handle_store_update)

    async def run(self) -> None:
        """Run the store, expire jobs, and save what was read from documents.json."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.store.run())
            tasks.create_task(self._expire_jobs())
            while self._entries.get_unsaved_changes():
                with suppress(OSError, StoreUnavailableError):  # both have an alarm
                    await self._commit_change(dict)
                    break
                await asyncio.sleep(MIGRATION_RETRY_S)

    def set_configuration(self, config: Configuration) -> None:
        self.configured = config
        self._apply_tenants()

    async def add_members(self, pkey: int, members: Mapping[int, MemberSettings], **settings: Any) -> None:
        """Create the tenant if it is new. `settings` are fields of Tenant; omitted ones keep their values."""

        def encode_change() -> Changes:
            self._check_editable(pkey)
            self._check_limits(pkey, members)
            seed = f"{self._sm.get_local_sm_info().guid} {asyncio.get_running_loop().time()}"
            creation_id = f"{zlib.crc32(seed.encode()):x}"
            return self._tenant_table.encode_addition(pkey, members, settings, creation_id)

        await self._commit_change(encode_change)

    async def remove_members(self, pkey: int, guids: Iterable[int]) -> None:
        def encode_change() -> Changes:
            self._check_existing_tenant(pkey)
            return self._tenant_table.encode_removal(pkey, guids)

        await self._commit_change(encode_change)

    async def delete_tenant(self, pkey: int) -> None:
        def encode_change() -> Changes:
            self._check_existing_tenant(pkey)
            return self._tenant_table.encode_deletion(pkey)

        await self._commit_change(encode_change)

    async def add_drain(self, *drains: Drain, force: bool = False) -> None:
        """Add all of `drains` or none. Without `force`, reject them if they would disconnect nodes from the SM."""
        async with self._drain_lock:
            if not force and (snapshot := self._sm.status_publisher.current.snapshot):
                await asyncio.to_thread(
                    check_connectivity, snapshot.fabric, snapshot.local_port, self.drains, self.drains | {*drains}
                )
            await self._commit_change(lambda: encode_drains(drains))

    async def remove_drains(self, drains: Iterable[Drain]) -> None:
        await self._commit_change(lambda: dict.fromkeys(encode_drains(drains)))

    async def add_job(self, job: Job, host_list: str, lifetime_s: float) -> None:
        await self._commit_change(
            lambda: self._job_table.encode_addition(job, host_list, lifetime_s, self._event_log.get_time())
        )

    async def remove_job(self, name: str) -> None:
        await self._commit_change(lambda: self._job_table.encode_removal(name, self._event_log.get_time()))

    async def wait_for_copies(self) -> Durability:
        return await self.store.wait_for_copies()

    def _check_editable(self, pkey: int) -> None:
        name = self.configured.partitions.names.get(pkey)
        if name is not None and not self.has_tenant_entries(pkey):
            cause = f"P_Key {pkey:#06x} belongs to the configured partition {name!r}"
            raise ChangeRejectedError(cause, "Change partitions.conf, or choose another P_Key")
        if any(alarm.code is PARTITIONS_KEPT for alarm in self._event_log.get_active_alarms()):
            raise ChangeRejectedError(PARTITIONS_KEPT.title, PARTITIONS_KEPT.advice.rstrip("."))

    def _check_existing_tenant(self, pkey: int) -> None:
        self._check_editable(pkey)
        if not self.has_tenant_entries(pkey):
            raise PartitionNotFoundError(pkey)

    def _check_limits(self, pkey: int, members: Mapping[int, MemberSettings]) -> None:
        """A merge may exceed the limits, so only growth is rejected."""
        tenant = self.tenants.get(pkey)
        added_count = sum(guid not in tenant.members for guid in members) if tenant else len(members)
        member_count = added_count + sum(len(each.members) for each in self.tenants.values())
        if (not tenant and len(self.tenants) >= MAX_TENANTS) or (added_count and member_count > MAX_MEMBERSHIPS):
            cause = f"The API supports at most {MAX_TENANTS:,} partitions and {MAX_MEMBERSHIPS:,} memberships"
            raise ChangeRejectedError(cause, "Delete some, or move them to partitions.conf")

    async def _commit_change(self, encode_change: Callable[[], Changes]) -> None:
        async with self._lock:
            async with self._table_lock:
                changes = self._entries.extend_changes(encode_change())
            await self._save_changes(changes)

    async def _save_changes(self, changes: Changes) -> None:
        try:
            await self.store.commit(changes)
        except OSError as error:
            alarm = Alarm(f"Cannot write {error.filename}: {error.strerror}")
            self._event_log.set_active_alarms(error_codes.UNSAVED_CONFIG, {None: alarm})
            raise

    async def _handle_store_update(self, store_keys: Collection[str]) -> None:
        self._event_log.set_active_alarms(error_codes.UNSAVED_CONFIG, {})
        async with self._table_lock:
            changed_tables = await run_steps(self._load_entries(self._entries.translate_keys(store_keys)))
        if self._tenant_table in changed_tables:
            self._apply_tenants()
        self._sm.set_drained_ports(self.drains)
        if self._job_table in changed_tables:
            self._apply_jobs()
            self._jobs_changed.set()

    async def _expire_jobs(self) -> None:
        """Each SM ignores expired jobs by its own clock. Their entries are deleted with the next change of a job."""
        while True:
            now = self._event_log.get_time()
            entries = self._job_table.list_entries(now)
            self._apply_jobs()
            wait_s = min((min(entry.expires_at - now, MAX_EXPIRY_WAIT_S) for entry in entries), default=None)
            if not await wait_for_event(self._jobs_changed, wait_s):
                for entry in entries:
                    if entry.expires_at <= self._event_log.get_time():
                        self._event_log.log_info(f"Job {entry.job.name} expired")

    def _apply_jobs(self) -> None:
        self._sm.set_jobs(tuple(entry.job for entry in self.list_jobs()))

    def _apply_tenants(self) -> None:
        pkey_conflicts = {
            pkey: Alarm(f"The file's partition {name!r} has P_Key {pkey:#06x}, as {self.tenants[pkey].name!r} does")
            for pkey, name in self.configured.partitions.names.items()
            if pkey in self.tenants
        }
        self._event_log.set_active_alarms(error_codes.PKEY_CONFLICT, pkey_conflicts)
        self._sm.set_config(self.extend_configuration(self.configured))
