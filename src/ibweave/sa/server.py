"""The SA's interface to the SM and the daemon.

Requests are served in the channel's thread from the latest snapshot, and never wait for a sweep.
One lock protects the SA database. It is held for one request, or one chunk of a table.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

from ibweave.events import EventLog
from ibweave.fabric.reassignments import ReassignmentTracker
from ibweave.sa import error_codes
from ibweave.sa.db import dump
from ibweave.sa.db.database import SaDatabase
from ibweave.sa.db.dump_format import parse_lines
from ibweave.sa.db.multicast_groups import GroupState
from ibweave.sa.dispatcher import METHODS, SaDispatcher
from ibweave.sa.index.subnet_index import SubnetIndex
from ibweave.sa.notice_reporter import NoticeReporter, build_trap_event, is_newer_than_snapshot
from ibweave.sa.records.inform_info import Subscription
from ibweave.sa.records.service_record import Service
from ibweave.sa.statistics import SaStatistics
from ibweave.subnet.sa_interface import SaPendingChanges
from ibweave.subnet.snapshot import Snapshot
from ibweave.transport.port import Port, Registration
from ibweave.util.arrays import Ints
from ibweave.wire.mad import MadClass
from ibweave.wire.sa import CLASS_VERSION, ServiceRecord
from ibweave.wire.smp import Notice, Trap

MAX_TRAP_DELAY_S = 5.0


class SaServer:
    """Implements `subnet.sa_interface.SubnetAdministrator`. Must be created inside the running event loop."""

    def __init__(self, port: Port, event_log: EventLog, wake: Callable[[], None], clock: Callable[[], float]) -> None:
        self.revision = 0  # incremented whenever the result of `format_dump` changes
        self._event_log = event_log
        self._wake = wake
        self._clock = clock
        self._lock = threading.RLock()
        self._reserved_mlids: frozenset[int] = frozenset()
        self._wake_pending = False
        self._reassignments = ReassignmentTracker()
        # Traps that await a newer snapshot, by sender.
        self._deferred_traps: dict[int, tuple[bytes, asyncio.TimerHandle]] = {}
        channel = port.open(Registration(MadClass.ADMINISTRATION, CLASS_VERSION, METHODS, rmpp=True))
        self._dispatcher = SaDispatcher(channel, event_log, clock, self._lock)
        self._reporter = NoticeReporter(
            channel.get_agent_id(MadClass.ADMINISTRATION),
            self._dispatcher.send_packet,
            self._lock,
            self._get_subscribers,
            self._dispatcher.report_window,
        )
        channel.watch(self._dispatcher.on_readable)

    def publish_snapshot(self, snapshot: Snapshot | None) -> None:
        with self._lock:
            for port in self._reassignments.take_ports(snapshot.fabric).tolist() if snapshot else ():
                self._dispatcher.statistics.requests_by_port.pop(port, None)
            if snapshot is None:
                self._discard_database()
            elif self._dispatcher.database:
                self._dispatcher.database.apply_snapshot(snapshot)
            else:
                self._create_database(snapshot)
            for sender, (notice, _) in list(self._deferred_traps.items()):
                if not self._should_defer(notice, sender):
                    self._release_deferred_trap(sender)

    def reserve_mlids(self, mlids: frozenset[int]) -> None:
        with self._lock:
            self._reserved_mlids = mlids
            if self._dispatcher.database:
                self._dispatcher.database.groups.mlids.reserve_mlids(mlids)

    def handle_port_reset(self, ports: Ints) -> None:
        with self._lock:
            if self._dispatcher.database:
                self._dispatcher.database.aliases.remove_ports(ports)

    def report_trap(self, notice: bytes, sender: int | None) -> None:
        """Forward a trap to subscribers. A trap from an unknown port is dropped: its partitions cannot be checked."""
        if sender is None:
            return
        with self._lock:
            if sender in self._deferred_traps and Notice.trap.get(notice) == Trap.PORT_CHANGED:
                self._release_deferred_trap(sender)  # preserves the order of CapabilityMask changes
            if self._should_defer(notice, sender):
                timer = asyncio.get_running_loop().call_later(MAX_TRAP_DELAY_S, self._release_deferred_trap, sender)
                self._deferred_traps[sender] = notice, timer
            else:
                self._forward_trap(notice, sender)

    def take_pending_changes(self) -> SaPendingChanges:
        with self._lock:
            self._wake_pending = False
            database = self._dispatcher.database
            return database.take_pending_changes() if database else SaPendingChanges({}, {})

    def format_dump(self) -> str:
        """Return the SA database in opensm-sa.dump format. It contains ServiceKeys, so the file must be private."""
        return self.capture_dump()()

    def capture_dump(self) -> Callable[[], str]:
        """Copy the records now. The result acts as `format_dump`, in any thread and after any SM state change."""
        with self._lock:
            database = self._dispatcher.database
            iterate_lines = dump.capture_lines(database, self._clock()) if database else lambda: iter(())
        return lambda: "".join(template.format_line(data) for template, data in iterate_lines())

    def restore_dump(self, text: str, path: Path | str) -> bool:
        """Restore `text` directly after the first `publish_snapshot`. Return False if a record is no longer valid.

        Raises FileError, and restores nothing, if `text` is not a valid dump.
        """
        lines = list(parse_lines(text, path))
        with self._lock:
            return self._dispatcher.database is not None and dump.restore_database(self._dispatcher.database, lines)

    def get_groups(self) -> list[GroupState]:
        with self._lock:
            return self._dispatcher.database.groups.get_group_states() if self._dispatcher.database else []

    def get_services(self) -> list[Service]:
        """Return the registered services, with their ServiceKeys zeroed."""
        with self._lock:
            services = self._dispatcher.database.services.get_services() if self._dispatcher.database else ()
        return [service._replace(record=ServiceRecord(service.record.replace(key=0))) for service in services]

    def get_request_count(self) -> int:
        return sum(self._dispatcher.statistics.latencies)

    def get_statistics(self) -> SaStatistics:
        return self._dispatcher.statistics.copy()

    def _should_defer(self, notice: bytes, sender: int) -> bool:
        database = self._dispatcher.database
        return database is not None and is_newer_than_snapshot(database.subnet_index, notice, sender)

    def _release_deferred_trap(self, sender: int) -> None:
        with self._lock:
            notice, timer = self._deferred_traps.pop(sender)
            timer.cancel()
            self._forward_trap(notice, sender)

    def _forward_trap(self, notice: bytes, sender: int) -> None:
        database = self._dispatcher.database
        if database and sender < database.subnet_index.fabric.port_count:
            self._reporter.enqueue_event(build_trap_event(database.subnet_index, notice, sender))

    def _create_database(self, snapshot: Snapshot) -> None:
        database = SaDatabase(snapshot, self._event_log, self._clock, self._on_change, self._reporter.enqueue_event)
        database.groups.mlids.reserve_mlids(self._reserved_mlids)
        self._dispatcher.database = database

    def _discard_database(self) -> None:
        self._reporter.discard_events()
        self._dispatcher.database = None
        self._reserved_mlids = frozenset()
        self._wake_pending = False
        self._event_log.set_active_alarms(error_codes.GROUP_NOT_AS_CONFIGURED, {})

    def _get_subscribers(self, trap: int) -> Iterator[tuple[SubnetIndex, Subscription]]:
        if database := self._dispatcher.database:
            yield from product([database.subnet_index], database.subscriptions.get_subscribers(trap))

    def _on_change(self) -> None:
        self.revision += 1
        if not self._wake_pending:
            self._wake_pending = True
            self._wake()
