"""Decides whether an SM that uses etcd has the current configuration, or must retain the P_Keys that it finds."""

from ibweave.events import Alarm, EventLog
from ibweave.runtime_config import error_codes
from ibweave.sm.subnet_manager import SubnetManager
from ibweave.storage.state_files import StateFileStore
from ibweave.wire.smp import SMState
lazy from ibweave.runtime_config.etcd.store import EtcdStore

MARKER_FILE = "etcd-prefix"  # distinguishes a wiped cluster from one that this SM has never used


class EtcdStaleness:
    """A log that is absent or was rebuilt from a cache is not authoritative until an up-to-date master certifies it."""

    def __init__(
        self, store: EtcdStore, prefix: str, state_files: StateFileStore, sm: SubnetManager, event_log: EventLog
    ) -> None:
        self._store, self._prefix, self._state_files, self._event_log = store, prefix, state_files, event_log
        self._status_publisher, self._replication = sm.status_publisher, sm.replication
        self._is_first_use = state_files.read_file(MARKER_FILE).strip() != prefix
        self._is_cache_complete = False
        self._is_confirmed_by_operator = False
        self._was_passive = False

    def install_hooks(self) -> None:
        self._store.on_synchronized = self._assess_cache
        self._store.can_certify_log = lambda: (
            self._is_cache_complete and self._status_publisher.current.state == SMState.MASTER
        )
        self._replication.is_confirmed_by_store = self.is_current
        self._replication.on_stale_state_accepted = self._accept_cache
        self._status_publisher.listeners.append(self._poll_at_takeover)

    def is_current(self) -> bool:
        return self._is_confirmed_by_operator or (self._store.is_synchronized and self._is_cache_complete)

    def _accept_cache(self) -> None:
        self._is_confirmed_by_operator = True

    def _poll_at_takeover(self) -> None:
        if self._was_passive and not self._status_publisher.current.is_passive:
            self._store.request_poll()
        self._was_passive = self._status_publisher.current.is_passive

    def _assess_cache(self) -> None:
        if not self._is_cache_complete and (self._is_confirmed_by_operator or self._has_proof_of_completeness()):
            self._is_cache_complete = True
            self._state_files.schedule_write(MARKER_FILE, lambda: f"{self._prefix}\n")
        self._is_confirmed_by_operator = False
        is_suspect = not self._is_cache_complete and not self._is_first_use
        alarm = Alarm(f"The configuration under {self._prefix} in etcd was lost or rolled back")
        self._event_log.set_active_alarms(error_codes.ETCD_INCOMPLETE, {None: alarm} if is_suspect else {})

    def _has_proof_of_completeness(self) -> bool:
        head, known_guids = self._store.head, self._replication.get_known_guids()
        if known_guids and not self._replication.find_unmerged_guids():
            return True
        is_authoritative = head is not None and head.is_authoritative
        if not self._is_first_use:
            return is_authoritative
        # A peer that has not responded may have newer changes in its embedded store.
        return not known_guids and (is_authoritative or head is None or self._store.has_created_log)


def clear_marker(state_files: StateFileStore) -> None:
    """Record that the embedded store is in use, so that etcd no longer has every change."""
    if state_files.read_file(MARKER_FILE):
        state_files.schedule_write(MARKER_FILE, lambda: "")
