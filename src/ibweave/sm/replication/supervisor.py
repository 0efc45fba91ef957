"""Assembles replication, decides whether this SM may be stale, and raises the alarms."""

import asyncio
from collections.abc import Callable

from ibweave.events import Alarm
from ibweave.fabric.model import NONE
from ibweave.sm import error_codes
from ibweave.sm.configure.lid_allocator import LidAllocator
from ibweave.sm.configure.pkeys.retention import find_retained_ports
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.remote_sms import RemoteSmTable
from ibweave.sm.replication.known_peers import KnownPeers
from ibweave.sm.replication.replicator import Replicator
from ibweave.sm.replication.session import Compatibility
from ibweave.sm.replication.states import FingerprintState, LidState, MKeyState
from ibweave.sm.state.fabric_state import PendingWork
from ibweave.sm.state.foreign_partitions import are_foreign_tables_explained
from ibweave.sm.state.staleness import Staleness, StalenessRisk, TenantHistory
from ibweave.sm.status import StatusPublisher
from ibweave.storage.state_files import StateFileStore
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_count, format_guid, format_list
from ibweave.wire.smp import PortInfo, SMInfo

CHECK_INTERVAL_S = 0.5
STABLE_CHECK_COUNT = 4  # not a duration, which would also elapse while the event loop is blocked
INCOMPATIBILITIES = {
    Compatibility.WRONG_KEY: "sm_key or sa_key, so that its state cannot be copied",
    Compatibility.LEGACY: "its version of ibweave, so that its state cannot be copied",
}


class ReplicationSupervisor:
    def __init__(
        self,
        context: SmContext,
        status_publisher: StatusPublisher,
        remote_sms: RemoteSmTable,
        lid_allocator: LidAllocator,
        store: StateFileStore,
        get_local_sm_info: Callable[[], SMInfo],
        staleness: Staleness,
    ) -> None:
        self._staleness = staleness
        self._context = context
        self._status_publisher = status_publisher
        self._remote_sms = remote_sms
        self._get_local_sm_info = get_local_sm_info
        self._known_peers = KnownPeers(store)
        self._m_keys = MKeyState(context, store)
        self._fingerprints = FingerprintState(context)
        self._check_counts: dict[tuple[str, object], int] = {}  # consecutive checks that found each difference
        self._reported_topics: set[str] = set()
        # For an external store: True once it has been read, False until then, None if the peers decide.
        self.is_confirmed_by_store: Callable[[], bool | None] = lambda: None
        self.on_stale_state_accepted: Callable[[], None] = lambda: None
        self.replicator = Replicator(
            context, status_publisher, remote_sms, self._known_peers, get_local_sm_info, staleness
        )
        for state in (self._m_keys, LidState(lid_allocator, store), self._fingerprints):
            self.replicator.add_state(state)
        self._staleness.assess_risk = self._assess_risk

    async def run_replication(self) -> None:
        """Run until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.replicator.run_sessions())
            while True:
                await asyncio.sleep(CHECK_INTERVAL_S)
                try:
                    self._release_ports()
                    self.update_alarms()
                except Exception as error:
                    self._context.event_log.log_internal_error("checking replication", error)

    async def forget_peers(self, guid: int | None) -> list[int]:
        """Forget the peer `guid`, or with None all that are not synchronised. Returns their GUIDs."""
        if not self.replicator.is_master:
            raise OperatorError("This SM is not the master", "Run the command on the master; see `ibweave status`")
        missing = self._find_unsynchronized_guids()
        if guid is not None and guid not in missing:
            remedy = f"Missing SMs: {format_list(map(format_guid, sorted(missing))) or 'none'}"
            raise OperatorError(f"{format_guid(guid)} is not a known SM that is missing", remedy)
        forgotten = sorted(missing) if guid is None else [guid]
        for peer_guid in forgotten:
            self._known_peers.set_known(peer_guid, False)
            self._context.event_log.log_info(f"Forgot the SM {format_guid(peer_guid)}")
        is_accepted = guid is None and self.is_confirmed_by_store() is False
        if is_accepted:
            self.on_stale_state_accepted()
        is_confirmed = is_accepted or bool(forgotten)
        self._staleness.is_release_confirmed = is_confirmed and not self._assess_risk().is_present
        self._release_ports()
        try:
            await self._known_peers.save_peers()
        except OSError as error:
            raise OperatorError(f"The SM is forgotten only until a restart: {error}", "See IW406") from None
        await self._status_publisher.wait_until_idle()
        self.update_alarms()
        return forgotten

    def set_tenant_history(self, history: TenantHistory) -> None:
        """The caller keeps `history` up to date."""
        self._staleness.tenant_history = history

    def find_unmerged_guids(self) -> set[int]:
        """Return the known peers whose state has not been merged since the start."""
        return self.get_known_guids() - self.replicator.merged_guids

    def update_alarms(self) -> None:
        event_log = self._context.event_log
        is_serving = self.replicator.is_master and self._status_publisher.current.snapshot is not None
        event_log.set_active_alarms(error_codes.REPLICA_MISSING, self._find_missing_copies() if is_serving else {})
        event_log.set_active_alarms(error_codes.POSSIBLY_STALE, self._find_unread_sources() if is_serving else {})
        event_log.set_active_alarms(error_codes.PKEYS_RETAINED, self._find_retained_pkeys() if is_serving else {})
        import_failures = {
            guid: Alarm(f"The state of the SM {format_guid(guid)} is not imported ({session.import_error})")
            for guid, session in self.replicator.sessions.items()
            if session.import_error and session.is_reachable
        }
        event_log.set_active_alarms(error_codes.IMPORT_FAILED, import_failures)
        self._report_differences()

    def get_known_guids(self) -> set[int]:
        return self._known_peers.get_guids() - {self._get_local_sm_info().guid}

    def _find_unsynchronized_guids(self) -> set[int]:
        synchronized = {guid for guid, session in self.replicator.sessions.items() if session.is_synchronized}
        return self.get_known_guids() - synchronized

    def _assess_risk(self) -> StalenessRisk:
        if (is_confirmed := self.is_confirmed_by_store()) is not None:
            return StalenessRisk(is_stale_since_start=not is_confirmed)
        fabric = self._context.fabric
        missing = self._find_unsynchronized_guids()
        synchronized = self.get_known_guids() - missing
        ports = [port for port in self._remote_sms.sm_info_by_port if int(fabric.port_guid[port]) in synchronized]
        lids = tuple(PortInfo(fabric.port_info[port]).lid for port in ports)
        return StalenessRisk(bool(missing - self.replicator.merged_guids), bool(missing), lids)

    def _release_ports(self) -> None:
        """Request a P_Key pass once the reason for retaining P_Keys, or for IW220, no longer applies."""
        context, staleness = self._context, self._staleness
        if not self.replicator.is_master or not self._status_publisher.current.snapshot:
            return
        if (staleness.retained and not self._assess_risk().is_present) or are_foreign_tables_explained(staleness):
            context.fabric_state.set_pending(context.fabric_state.local_port, PendingWork.WRITE_PKEYS)
            self._status_publisher.set_busy()
            context.wakeup_event.set()

    def _find_missing_copies(self) -> dict[int, Alarm]:
        replicator = self.replicator
        if not (guids := replicator.get_peer_guids()):
            return {}
        position = replicator.get_position()
        sessions = replicator.sessions
        failures = {
            guid: sessions[guid].describe_failure(position) if guid in sessions else "is unreachable"
            for guid in sorted(guids)
        }
        copy_count = 1 + sum(not failure for failure in failures.values())
        copies = "one copy" if copy_count == 1 else f"{copy_count} copies"
        consequence = "" if self.is_confirmed_by_store() is not None else f", so the state has {copies}"
        return {
            guid: Alarm(f"The SM {format_guid(guid)} {failure}{consequence}")
            for guid, failure in failures.items()
            if failure
        }

    def _find_unread_sources(self) -> dict[int | None, Alarm]:
        if (is_confirmed := self.is_confirmed_by_store()) is not None:
            return {} if is_confirmed else {None: Alarm("The external store has not confirmed this master's state")}
        return {
            guid: Alarm(f"This master has not synchronised with the SM {format_guid(guid)} since it started")
            for guid in sorted(self.find_unmerged_guids())
        }

    def _find_retained_pkeys(self) -> dict[None, Alarm]:
        context = self._context
        if not self._staleness.retained or not (ports := find_retained_ports(context, self._staleness).tolist()):
            return {}
        names = format_list(context.fabric.format_port(port) for port in ports)
        return {
            None: Alarm(f"Existing P_Keys are retained on {format_count(len(ports), 'port')}: {names}", tuple(ports))
        }

    def _report_differences(self) -> None:
        """Report a difference once it is stable. Configurations differ until both SMs have applied a change."""
        context = self._context
        port = self.replicator.master_port
        session = None if port == NONE else self.replicator.sessions.get(int(context.fabric.port_guid[port]))
        differences: dict[str, object] = {}  # by topic: the values that differ
        is_importing = False
        if session and session.compatibility in INCOMPATIBILITIES:
            differences[INCOMPATIBILITIES[session.compatibility]] = None
        elif session and session.is_synchronized:
            is_importing = not session.imported.includes(session.beacon.offered)
            differences |= self._fingerprints.find_differences()
            if self._m_keys.master_key and context.options.m_key not in (0, self._m_keys.master_key):
                differences["m_key"] = None
        self._check_counts = {
            difference: 0 if is_importing else self._check_counts.get(difference, 0) + 1
            for difference in differences.items()
        }
        self._reported_topics &= differences.keys()
        self._reported_topics |= {
            topic for (topic, _), count in self._check_counts.items() if count >= STABLE_CHECK_COUNT
        }
        alarms = {
            topic: Alarm(f"The master at {context.fabric.format_port(port)} differs from this SM in {topic}")
            for topic in differences
            if topic in self._reported_topics
        }
        context.event_log.set_active_alarms(error_codes.CONFIGURATIONS_DIFFER, alarms)
