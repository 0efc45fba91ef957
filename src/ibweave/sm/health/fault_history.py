"""Persists the known links and the active alarms across restarts and takeovers.

The master saves them in the background while it is idle, and restores them at the start of a master epoch.
They are two tables, so that a link that goes down rewrites a small file and not the list of all links.
"""

import asyncio
from contextlib import suppress
from itertools import batched
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Raw, Struct

from ibweave.events import Alarm, ErrorCode, EventLog
from ibweave.events.error_code import CODES_BY_NUMBER
from ibweave.fabric.model import NONE, Fabric, pad_to_length
from ibweave.sm import error_codes
from ibweave.sm.health.link_history import LinkDrops, LinkHistory
from ibweave.sm.health.link_records import NodeRecord, PortId, PortIndex, encode_nodes, get_port_id, restore_links
from ibweave.sm.health.replicated_table import ReplicatedTable, encode_record
from ibweave.sm.state.fabric_state import FabricState
from ibweave.sm.status import StatusPublisher
from ibweave.storage.state_files import StateFileStore
from ibweave.util.arrays import Guids, Ints, Rows
from ibweave.util.clock import get_loop_time, wait_for_event
from ibweave.util.formatting import format_guid

SAVE_INTERVAL_S = 0.5  # the minimum
REPAIR_TIMEOUT_S = 1.0  # a master that is never idle still saves
CONFIRMATION_TIMEOUT_S = 30.0  # after the first report; a restored alarm that is still unconfirmed is then cleared
NODES_PER_BATCH = 256
SAVED_CODES = frozenset((*error_codes.FABRIC_CODE_NUMBERS, *range(600, 700))) - {error_codes.LOCAL_PORT_DOWN.number}

type Time = Annotated[float, Meta(ge=0, le=1e11)]  # seconds since the epoch


class AlarmRecord(Struct, tag="alarm"):
    code: int
    since: Time
    text: str
    ports: list[PortId]
    causes: tuple[str, ...]


class DownLinkRecord(Struct, tag="down"):
    ports: tuple[PortId, PortId]
    since: Time


class FlappingLinkRecord(Struct, tag="flapping"):
    ports: tuple[PortId, PortId]
    drop_times: list[Time]


type FaultRecord = AlarmRecord | DownLinkRecord | FlappingLinkRecord


class _NodeColumns(NamedTuple):
    known_peer: Ints
    port_guid: Guids
    description: Rows


class FaultHistory:
    def __init__(
        self, fabric_state: FabricState, event_log: EventLog, status_publisher: StatusPublisher, store: StateFileStore
    ) -> None:
        self._fabric_state = fabric_state
        self._event_log = event_log
        self._status_publisher = status_publisher
        self.links: ReplicatedTable[NodeRecord] = ReplicatedTable("links", NodeRecord, store, self._event_log)
        self.alarms: ReplicatedTable[FaultRecord] = ReplicatedTable("alarms", FaultRecord, store, self._event_log)
        self._master_epoch = 0
        self._link_history = LinkHistory()
        self._clock_offset_s = 0.0  # the event log's time minus the event loop's
        self._confirmation_deadline: float | None = None
        self._saved_columns: _NodeColumns | None = None  # None: not yet saved in this master epoch
        self._changed = asyncio.Event()
        self._lock = asyncio.Lock()
        status_publisher.listeners.append(self._wake_if_reporting)
        self._event_log.on_alarms_changed = self._wake_for_code

    def restore(self) -> LinkHistory:
        """Restore and return the saved history. Call it at the start of a master epoch, after discovery."""
        self._master_epoch += 1
        self._saved_columns = self._confirmation_deadline = None
        self._clock_offset_s = self._event_log.get_time() - get_loop_time()
        self._link_history = LinkHistory()
        self._fabric_state.clear_known_links()
        if records := list(self.links.decode_records().values()):
            self._restore_faults(restore_links(self._fabric_state, records))
        return self._link_history

    async def run(self) -> None:
        """Save changes until cancelled."""
        while True:
            has_restored_alarms = self._is_reporting() and self._event_log.get_restored_alarms()
            await wait_for_event(self._changed, SAVE_INTERVAL_S if has_restored_alarms else None)
            try:
                await self._wait_for_repair()
                self._clear_unconfirmed_alarms()
                await self.save()
            except Exception as error:
                self._event_log.log_internal_error("saving the known links and alarms", error)
            await asyncio.sleep(SAVE_INTERVAL_S)

    async def save(self) -> None:
        """Bring both tables up to date. Does nothing unless this SM is master and has reported on the fabric."""
        async with self._lock:
            if self._is_reporting():
                self._save_faults()
                await self._save_links()

    def _is_reporting(self) -> bool:
        return self._status_publisher.current.unresolved_faults is not None

    def _wake_if_reporting(self) -> None:
        if self._is_reporting():
            self._changed.set()

    def _wake_for_code(self, code: ErrorCode) -> None:
        if code.number in SAVED_CODES:  # these are only raised from the event loop
            self._wake_if_reporting()

    async def _wait_for_repair(self) -> None:
        await asyncio.sleep(0)
        with suppress(TimeoutError):
            async with asyncio.timeout(REPAIR_TIMEOUT_S):
                await self._status_publisher.wait_until_idle()

    def _clear_unconfirmed_alarms(self) -> None:
        if not self._is_reporting():
            return
        if self._confirmation_deadline is None:
            self._confirmation_deadline = get_loop_time() + CONFIRMATION_TIMEOUT_S
        if get_loop_time() >= self._confirmation_deadline:
            for code in self._event_log.get_restored_alarms():
                self._event_log.set_active_alarms(code, {})

    async def _save_links(self) -> None:
        fabric = self._fabric_state.fabric
        master_epoch = self._master_epoch
        known_peer = pad_to_length(self._fabric_state.known_peer, fabric.port_count, NONE)
        columns = _NodeColumns(known_peer, fabric.port_guid.copy(), fabric.description.copy())
        changes: dict[str, Raw | None] = {}
        if self._saved_columns is None:
            changes = dict.fromkeys(self.links.get_keys())
            nodes = np.arange(fabric.node_count)
        else:
            nodes = _find_changed_nodes(fabric, self._saved_columns, columns)
        for batch in batched(nodes.tolist(), NODES_PER_BATCH, strict=False):
            changes |= encode_nodes(fabric, known_peer, np.array(batch))
            await self._wait_for_repair()
            if master_epoch != self._master_epoch or not self._is_reporting():
                return
        self.links.update_records(changes)
        self._saved_columns = columns

    def _save_faults(self) -> None:
        history = self._link_history
        fabric = self._fabric_state.fabric
        known_peer = self._fabric_state.known_peer
        records: dict[str, FaultRecord] = {}
        for port, since in history.down_since.items():
            if known_peer[port] != NONE:
                port_ids = get_port_id(fabric, port), get_port_id(fabric, known_peer[port])
                records[_format_key("down", min(port_ids))] = DownLinkRecord(port_ids, since)
        for port in history.drops.keys() & history.flapping_ports:
            remote, times = history.drops[port]
            port_ids = get_port_id(fabric, port), get_port_id(fabric, remote)
            drop_times = [time + self._clock_offset_s for time in times]
            records[_format_key("flapping", min(port_ids))] = FlappingLinkRecord(port_ids, drop_times)
        for alarm in self._event_log.get_active_alarms():
            if alarm.code.number in SAVED_CODES:
                ports = [(format_guid(guid), port_number) for guid, port_number in alarm.ports]
                key = _format_key(str(alarm.code), ports[0]) if ports else f"{alarm.code} {alarm.text}"
                records[key] = AlarmRecord(alarm.code.number, alarm.since, alarm.text, ports, alarm.causes)
        changes = {key: encode_record(record) for key, record in records.items()}
        self.alarms.update_records(dict.fromkeys(self.alarms.get_keys()) | changes)

    def _restore_faults(self, index: PortIndex) -> None:
        history = self._link_history
        alarms: dict[ErrorCode, list[Alarm]] = {}
        for record in self.alarms.decode_records().values():
            ports = tuple(index.find_port(*port_id) for port_id in record.ports)
            if NONE in ports:
                continue
            match record:
                case DownLinkRecord():
                    history.down_since[min(ports)] = record.since
                case FlappingLinkRecord():
                    times = [min(time - self._clock_offset_s, get_loop_time()) for time in record.drop_times]
                    history.drops[min(ports)] = LinkDrops(max(ports), times)
                case AlarmRecord() if record.code in SAVED_CODES and record.code in CODES_BY_NUMBER:
                    alarm = Alarm(record.text, ports, record.since, record.causes)
                    alarms.setdefault(CODES_BY_NUMBER[record.code], []).append(alarm)
        for code, restored in alarms.items():
            self._event_log.restore_alarms(code, restored)


def _format_key(prefix: str, port_id: PortId) -> str:
    return f"{prefix} {port_id[0]}:{port_id[1]}"


def _find_changed_nodes(fabric: Fabric, before: _NodeColumns, after: _NodeColumns) -> Ints:
    has_new_link = pad_to_length(before.known_peer, fabric.port_count, NONE) != after.known_peer
    has_new_guid = pad_to_length(before.port_guid, fabric.port_count) != after.port_guid
    has_new_description = (pad_to_length(before.description, fabric.node_count) != after.description).any(axis=1)
    return np.union1d(fabric.port_node[has_new_link | has_new_guid], np.flatnonzero(has_new_description))
