"""Synchronises the replicated states with peers: a master with every trusted SM, a standby with its master.

State is transferred only by pulls. A beacon carries the position that the sender offers, which triggers a pull,
and the position of the receiver's state on the sender's disk, which is the acknowledgement.
"""

import asyncio
import math
import secrets
from collections.abc import Callable

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.sm.attributes.route_check import resend_on_route_change
from ibweave.sm.configure.pkeys.retention import record_tenant_pkeys
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.remote_sms import REQUESTER_STATE, RemoteSmTable
from ibweave.sm.replication.known_peers import KnownPeers
from ibweave.sm.replication.protocol import (
    ARGUMENT_MASK,
    EPOCH_SIZE,
    EXTENSION,
    LEGACY_MAGIC,
    MAGIC,
    Beacon,
    Cipher,
    Operation,
    Position,
    PullRequest,
    PullResponse,
)
from ibweave.sm.replication.session import Compatibility, Session
from ibweave.sm.replication.status import ReplicationStatus
from ibweave.sm.replication.transfer import HEADER_SIZE, IncomingTransfer, TransferError, pull_state
from ibweave.sm.state.foreign_partitions import get_wrongly_limited_guids
from ibweave.sm.state.staleness import Staleness
from ibweave.sm.status import StatusPublisher
from ibweave.subnet.replicated_state import ReplicatedState
from ibweave.util.clock import get_loop_time, wait_for_event
from ibweave.wire.smp import SMInfo, SmpAttribute, SMState

PROBE_INTERVAL_S = 1.0
FOREIGN_PROBE_INTERVAL_S = 10.0
TRANSFER_RETRY_INTERVAL_S = 0.25
IMPORT_RETRY_INTERVAL_S = 5.0
RECHECK_INTERVAL_S = 0.1  # of a waiter, for conditions that time alone changes
CATCH_UP_TIMEOUT_S = 10.0
ACKNOWLEDGEMENT_TIMEOUT_S = 60.0
SESSION_TIMEOUT_S = 30.0
MAX_SESSION_COUNT = 64  # beyond it, a beacon from a new peer is ignored


class Replicator:
    def __init__(
        self,
        context: SmContext,
        status_publisher: StatusPublisher,
        remote_sms: RemoteSmTable,
        known_peers: KnownPeers,
        get_local_sm_info: Callable[[], SMInfo],
        staleness: Staleness,
    ) -> None:
        self._staleness = staleness
        self._context = context
        self._status_publisher = status_publisher
        self._remote_sms = remote_sms
        self._get_local_sm_info = get_local_sm_info
        self._known_peers = known_peers
        self._states: dict[str, ReplicatedState] = {known_peers.name: known_peers}
        self._position = Position(secrets.token_bytes(EPOCH_SIZE))
        self._offered_versions: dict[str, bytes] = {}
        self._import_lock = asyncio.Lock()
        self._waiters: set[asyncio.Event] = set()
        self.sessions: dict[int, Session] = {}  # by port GUID
        self.merged_guids: set[int] = set()  # SMs whose state was merged since startup, directly or through a peer
        self.master_port = NONE

    @property
    def is_master(self) -> bool:
        return self._status_publisher.current.state == SMState.MASTER

    def add_state(self, state: ReplicatedState) -> None:
        self._states[state.name] = state

    async def run_sessions(self) -> None:
        """Start and expire sessions until cancelled."""
        try:
            while True:
                self._start_sessions()
                for session in list(self.sessions.values()):
                    if get_loop_time() > session.last_progress_at + SESSION_TIMEOUT_S:
                        session.incoming = None
                    if not session.task and get_loop_time() > session.last_beacon_at + SESSION_TIMEOUT_S:
                        del self.sessions[session.guid]
                await asyncio.sleep(PROBE_INTERVAL_S)
        finally:
            for session in self.sessions.values():
                if session.task:
                    session.task.cancel()

    def start_epoch(self) -> None:
        """Call at each change of role, which changes the states that this SM offers and accepts."""
        self._position = Position(secrets.token_bytes(EPOCH_SIZE))
        self.master_port = NONE
        for session in self.sessions.values():
            session.imported = Position()
            session.is_catch_up_pending = True
            session.last_progress_at = get_loop_time()
            session.retry_at = -math.inf
            session.wakeup.set()

    def announce_change(self) -> None:
        """Send a beacon to each ibweave peer now, so that it need not wait for its next poll."""
        self._start_sessions()
        for session in self.sessions.values():
            if session.compatibility is Compatibility.COMPATIBLE:
                session.wakeup.set()

    async def wait_for_acknowledgements(self, guid: int | None = None) -> ReplicationStatus:
        """Wait until the peer `guid`, or every reachable one, has the current state on disk or cannot save it."""
        await self.catch_up()
        if not self.sessions:
            return self.get_status()
        position = self.get_position()
        self.announce_change()

        def is_finished() -> bool:
            sessions = [session for session in self.sessions.values() if guid in (None, session.guid)]
            is_decided = all(each.has_acknowledged(position) or each.describe_failure(position) for each in sessions)
            return is_decided or position.epoch != self._position.epoch

        await self._wait_until(is_finished, ACKNOWLEDGEMENT_TIMEOUT_S)
        return self.get_status(position)

    async def catch_up(self) -> None:
        """Wait for the first pull from each new peer, and from each peer after a role change on either side."""
        self._start_sessions()
        sessions = [session for session in self.sessions.values() if session.task and session.is_catch_up_pending]
        for session in sessions:
            session.wakeup.set()
        await self._wait_until(
            lambda: not any(session.task and session.is_catch_up_pending for session in sessions), CATCH_UP_TIMEOUT_S
        )
        for session in sessions:
            session.is_catch_up_pending = False

    def get_status(self, position: Position | None = None) -> ReplicationStatus:
        """Return which SMs have `position`, by default the current state. A standby knows only of its master."""
        if not (guids := self.get_peer_guids() if self.is_master else set(self._find_targets())):
            return ReplicationStatus(1)
        position = position or self.get_position()
        current = {guid for guid in guids & self.sessions.keys() if self.sessions[guid].has_acknowledged(position)}
        return ReplicationStatus(1 + len(current), tuple(sorted(guids - current)))

    def get_peer_guids(self) -> set[int]:
        """Return the known peers, and the running ibweave SMs that are not yet known or cannot be."""
        running = {
            guid
            for guid, session in self.sessions.items()
            if session.is_reachable or (session.task and session.compatibility is not Compatibility.FOREIGN)
        }
        return (self._known_peers.get_guids() | running) - {self._get_local_sm_info().guid}

    def has_replica(self, port: int) -> bool:
        """Return whether the SM at `port` has saved state from this SM's current role, and still can."""
        session = self._find_session(port)
        return session.has_acknowledged(Position(self._position.epoch)) and not session.beacon.has_import_failed

    def cannot_replicate(self, port: int) -> bool:
        """Return whether the SM at `port` is an ibweave that cannot read, decrypt or save this SM's state."""
        session = self._find_session(port)
        is_incompatible = session.compatibility in (Compatibility.LEGACY, Compatibility.WRONG_KEY)
        return is_incompatible or (session.is_reachable and session.beacon.has_import_failed)

    def is_ibweave(self, port: int) -> bool:
        return self._find_session(port).compatibility is not Compatibility.FOREIGN

    def get_position(self) -> Position:
        versions = {name: state.get_version() for name, state in self._get_offered_states().items()}
        if versions != self._offered_versions:
            for session in self.sessions.values():
                if session.beacon.imported.includes(self._position):  # its progress timeout starts now
                    session.last_progress_at = get_loop_time()
            self._offered_versions = versions
            self._position = Position(self._position.epoch, self._position.revision + 1)
        return self._position

    async def poll_master(self, port: int) -> SMInfo | None:
        """Return the SMInfo of the master at `port`. Its state is pulled in the background."""
        self.master_port = port
        guid = int(self._context.fabric.port_guid[port])
        self._start_sessions()
        session = self.sessions.setdefault(guid, Session(guid))
        info = await self._exchange_beacons(session, port)
        if info and info.state == SMState.MASTER:
            self._staleness.master_synchronized_at = get_loop_time() if session.is_synchronized else -math.inf
            if session.compatibility is not Compatibility.FOREIGN and not self._remote_sms.get_authentication_error(
                info
            ):
                # Even if pulls fail: this SM is then stale when it succeeds that master.
                self._known_peers.set_known(guid, True)
            if session.is_synchronized:
                self._staleness.retained.clear()
        return info

    def handle_get(self, modifier: int, payload: bytes) -> bytes:
        """Return the extension bytes of the reply to an SMInfo Get."""
        guid = SMInfo(payload).guid
        session = self.sessions.get(guid)
        if modifier == Operation.BEACON:
            return self._answer_beacon(guid, payload[EXTENSION])
        is_transfer = modifier & ~ARGUMENT_MASK in (Operation.WRITE, Operation.COMMIT, Operation.READ)
        if not is_transfer or not session or self._context.fabric_state.local_port == NONE:
            return b""
        header = payload[:HEADER_SIZE]
        if not session.incoming or session.incoming.header != header:
            if modifier & ~ARGUMENT_MASK != Operation.WRITE:  # a late retransmission from an earlier transfer
                return b""
            session.incoming = IncomingTransfer(header)
        session.last_progress_at = get_loop_time()
        return session.incoming.handle_get(modifier, payload, self._context, self._build_response)

    def _find_session(self, port: int) -> Session:
        guid = int(self._context.fabric.port_guid[port])
        return self.sessions.get(guid) or Session(guid)

    def _answer_beacon(self, guid: int, data: bytes) -> bytes:
        session = self.sessions.get(guid)
        if beacon := Cipher(self._context.options).decode_beacon(guid, data):
            if not session and guid != self._get_local_sm_info().guid and len(self.sessions) < MAX_SESSION_COUNT:
                session = self.sessions[guid] = Session(guid)
            if session:
                self._record_beacon(session, beacon)
        elif session and session.compatibility is Compatibility.FOREIGN and not data.startswith(MAGIC):
            session.compatibility = Compatibility.LEGACY
        return self._encode_beacon(session or Session(guid))

    def _encode_beacon(self, session: Session) -> bytes:
        beacon = Beacon(self.get_position(), session.imported, bool(session.import_error))
        return Cipher(self._context.options).encode_beacon(self._get_local_sm_info().guid, beacon)

    def _record_beacon(self, session: Session, beacon: Beacon) -> None:
        session.record_beacon(beacon)
        if session.is_pull_due:
            session.wakeup.set()
        self._notify_waiters()

    def _build_response(self, request: PullRequest) -> PullResponse:
        states = self._get_offered_states()
        deltas = {
            name: states[name].export_delta(version) for name, version in request.versions.items() if name in states
        }
        record_tenant_pkeys(self._context, self._staleness)
        tenant_pkeys = sorted(self._staleness.tenant_pkeys)
        limited_guids = sorted(get_wrongly_limited_guids(self._staleness))
        return PullResponse(self.get_position(), deltas, sorted(self.merged_guids), tenant_pkeys, limited_guids)

    def _get_offered_states(self) -> dict[str, ReplicatedState]:
        return {name: state for name, state in self._states.items() if state.is_bidirectional or self.is_master}

    def _is_accepted(self, state: ReplicatedState) -> bool:
        return state.is_bidirectional or not self.is_master

    def _find_targets(self) -> dict[int, int]:
        """Return the ports of the SMs to pull from, by GUID."""
        fabric = self._context.fabric
        ports = self._remote_sms.get_ports_in_state(*SMState) if self.is_master else [self.master_port]
        return {int(fabric.port_guid[port]): port for port in ports if port != NONE and fabric.present[port]}

    def _start_sessions(self) -> None:
        for guid in self._find_targets():
            session = self.sessions.setdefault(guid, Session(guid))
            if not session.task:
                session.is_catch_up_pending = True
                session.task = asyncio.create_task(self._run_session(session))

    async def _run_session(self, session: Session) -> None:
        try:
            while (port := self._find_targets().get(session.guid)) is not None:
                epoch = self._position.epoch
                session.wakeup.clear()
                try:
                    await self._synchronize_peer(session, port)
                except Exception as error:
                    session.import_error = repr(error)
                    session.retry_at = get_loop_time() + IMPORT_RETRY_INTERVAL_S
                    self._context.event_log.log_internal_error("replicating state", error)
                has_new_epoch = session.is_pull_due and not session.is_synchronized
                session.is_catch_up_pending = epoch != self._position.epoch or has_new_epoch
                self._notify_waiters()
                is_foreign = session.compatibility is Compatibility.FOREIGN
                await wait_for_event(session.wakeup, FOREIGN_PROBE_INTERVAL_S if is_foreign else PROBE_INTERVAL_S)
        finally:
            session.task = None
            self._notify_waiters()

    async def _synchronize_peer(self, session: Session, port: int) -> None:
        await self._exchange_beacons(session, port)
        if not session.is_pull_due:
            return
        epoch = self._position.epoch
        versions = {name: state.get_version() for name, state in self._states.items() if self._is_accepted(state)}
        try:
            response = await pull_state(self._context, port, PullRequest(versions))
        except TransferError as error:
            self._context.event_log.log_verbose(f"Cannot pull from {self._context.fabric.format_port(port)}: {error}")
            session.retry_at = get_loop_time() + TRANSFER_RETRY_INTERVAL_S
            return
        session.import_error = await self._import_deltas(response.deltas)
        if session.import_error:
            session.retry_at = get_loop_time() + IMPORT_RETRY_INTERVAL_S
        else:
            self.merged_guids.update([session.guid, *response.merged_guids])
            self._staleness.tenant_pkeys.update(response.tenant_pkeys)
            self._staleness.wrongly_limited_guids_by_peer[session.guid] = response.wrongly_limited_guids
            self._known_peers.set_known(session.guid, True)
            if not self.is_master:
                self._staleness.master_synchronized_at = get_loop_time()
            if epoch == self._position.epoch:
                session.imported = response.position
        if self._context.fabric.present[port]:
            await self._exchange_beacons(session, port)

    async def _import_deltas(self, deltas: dict[str, bytes]) -> str:
        """Import every delta that can be imported. Returns the errors, or an empty string."""
        errors = []
        async with self._import_lock:
            for name, state in self._states.items():
                if deltas.get(name) and self._is_accepted(state):
                    try:
                        await state.import_delta(deltas[name])
                    except (OSError, ValueError) as error:
                        errors.append(f"{name}: {error}")
        return "; ".join(errors)

    async def _exchange_beacons(self, session: Session, port: int) -> SMInfo | None:
        if self.is_master:  # its discovery keeps the directed routes current
            return await self._send_beacon(session, port)
        return await resend_on_route_change(self._context, port, lambda: self._send_beacon(session, port))

    async def _send_beacon(self, session: Session, port: int) -> SMInfo | None:
        smp_client = self._context.smp_client
        ports = np.array([port])
        started_at = get_loop_time()
        local_info = self._get_local_sm_info().replace(sm_key=0, state=REQUESTER_STATE)
        request = local_info.ljust(EXTENSION.start, b"\0") + self._encode_beacon(session)
        replies = await smp_client.get(
            ports, SmpAttribute.SM_INFO, Operation.BEACON, np.frombuffer(request, np.uint8)[None]
        )
        if replies.status[0] > 0:  # an SM that rejects a nonzero modifier
            replies = await smp_client.get(ports, SmpAttribute.SM_INFO)
        # After recabling, the directed route may lead to another SM.
        if not replies.ok[0] or SMInfo(replies.data[0]).guid != session.guid:
            if session.last_beacon_at <= started_at:
                session.last_beacon_at = -math.inf
            return None
        data = bytes(replies.data[0, EXTENSION])
        if beacon := Cipher(self._context.options).decode_beacon(session.guid, data):
            self._record_beacon(session, beacon)
        elif data.startswith(MAGIC):
            session.compatibility = Compatibility.WRONG_KEY
        elif data.startswith(LEGACY_MAGIC):
            session.compatibility = Compatibility.LEGACY
        elif session.compatibility is not Compatibility.LEGACY:  # an older ibweave answers with zeros as a standby
            session.compatibility = Compatibility.FOREIGN
        return SMInfo(replies.data[0, : SMInfo.size])

    async def _wait_until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        deadline = get_loop_time() + timeout_s
        event = asyncio.Event()
        self._waiters.add(event)
        try:
            while not condition() and get_loop_time() < deadline:
                await wait_for_event(event, RECHECK_INTERVAL_S)
        finally:
            self._waiters.remove(event)

    def _notify_waiters(self) -> None:
        for event in self._waiters:
            event.set()
