"""Quarantines faulty devices, so that none of them blocks the rest of the subnet.

The links of a quarantined device are treated as down. The sweep scheduler probes each of them again, with
exponential backoff.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from ibweave.events import Alarm, ErrorCode, EventLog
from ibweave.fabric.model import NONE
from ibweave.sm import error_codes
from ibweave.sm.smp.client import SmpClient
from ibweave.sm.state.fabric_state import FabricState
from ibweave.sm.state.known_links import describe_unreachable_hosts
from ibweave.transport.requests import NO_REPLY, Replies
from ibweave.util.arrays import Ints, Mask
from ibweave.util.backoff import compute_backoff
from ibweave.util.clock import get_loop_time
from ibweave.util.formatting import format_count, format_list
from ibweave.wire.smp import PortInfo, PortState, SmpAttribute

FIRST_RETRY_DELAY_S = 1.0
MAX_RETRY_DELAY_S = 60.0
MAX_UNRESPONSIVE_RETRY_DELAY_S = 4.0  # short, or a switch that has recovered could be quarantined needlessly
BACKOFF_RESET_S = 600.0

QUARANTINE_CODES = (
    error_codes.SMP_TIMEOUT,
    error_codes.SMA_UNRESPONSIVE,
    error_codes.SET_TIMEOUT,
    error_codes.SET_REJECTED,
    error_codes.FOREIGN_M_KEY,
    error_codes.DUPLICATE_GUID,
    error_codes.LOOPBACK,
    error_codes.HOP_LIMIT_EXCEEDED,
    error_codes.INVALID_NODE_INFO,
    error_codes.LIDS_EXHAUSTED,
    error_codes.LFT_TOO_SMALL,
    error_codes.PORT_LIMIT_REACHED,
)


@dataclass
class QuarantineEntry:
    code: ErrorCode
    text: str
    subject: Hashable  # entries with the same code and subject form one alarm
    remote_port: int  # NONE if unknown
    retry_at: float


class Quarantine:
    def __init__(self, fabric_state: FabricState, smp_client: SmpClient, event_log: EventLog) -> None:
        self._fabric_state = fabric_state
        self._smp_client = smp_client
        self._event_log = event_log
        self.entries: dict[int, QuarantineEntry] = {}  # by the link's local port
        self.duplicate_guid_switches: set[int] = set()  # node indexes
        self._backoffs: dict[int, tuple[float, float]] = {}  # by port: the last retry delay, and its start time

    def block_link(
        self, port: int, code: ErrorCode, text: str, subject: Hashable = None, remote_port: int = NONE
    ) -> None:
        """Suspend discovery across the link at `port` until a retry probe succeeds."""
        self.entries[port] = QuarantineEntry(code, text, port if subject is None else subject, remote_port, 0)
        self.schedule_retry(port)
        self._fabric_state.record_quarantine(port)

    def quarantine_ports(self, ports: Ints, code: ErrorCode, reason: str) -> None:
        """Quarantine CA ports, single switch links, or for port 0 whole switches. `reason` follows each name."""
        fabric_state = self._fabric_state
        fabric = self._fabric_state.fabric
        for port in np.unique(ports).tolist():
            linked_ports = fabric_state.get_linked_ports(np.array([port]))
            neighbors = format_list(fabric.format_port(remote) for remote in fabric.peer[linked_ports])
            text = f"{fabric.format_port(port)} {reason}; quarantined (linked to {neighbors})"
            for local, remote in zip(linked_ports.tolist(), fabric.peer[linked_ports].tolist(), strict=True):
                self.block_link(local, code, text, port, remote)
                self.block_link(remote, code, text, port, local)
        fabric_state.remove_links(fabric_state.get_linked_ports(ports))
        fabric_state.update_directed_routes(get_loop_time())

    async def handle_failed_sets(self, ports: Ints, replies: Replies, setting_name: str) -> None:
        """Quarantine or recheck the `ports` whose Set failed in `replies`. `setting_name` is used in messages."""
        if replies.ok.all():
            return
        fabric = self._fabric_state.fabric
        for status in np.unique(replies.status[replies.status > 0]):
            self.quarantine_ports(
                ports[replies.status == status],
                error_codes.SET_REJECTED,
                f"rejects {setting_name} with status {status:#x}",
            )
        timed_out = self.quarantine_unresponsive_switches(
            np.unique(fabric.end_port_of[ports[replies.status == NO_REPLY]])
        )
        if not len(timed_out):
            return
        port_info = await self._smp_client.get(timed_out, SmpAttribute.PORT_INFO, fabric.port_number[timed_out])
        self._fabric_state.schedule_port_reads(timed_out[~port_info.ok])  # a link on their directed route may be down
        is_locked = PortInfo.m_key_protection.get_column(port_info.data) != 0
        is_locked &= PortInfo.m_key.get_uint64_column(port_info.data) == 0
        self.quarantine_ports(
            timed_out[port_info.ok & is_locked], error_codes.FOREIGN_M_KEY, "is protected by an unknown M_Key"
        )
        self.quarantine_ports(
            timed_out[port_info.ok & ~is_locked],
            error_codes.SET_TIMEOUT,
            f"answers Gets, but a Set of {setting_name} timed out",
        )

    def quarantine_unresponsive_switches(self, end_ports: Ints) -> Ints:
        """Quarantine the unresponsive switches that blocked a Set to `end_ports`. Return the ports not so blocked."""
        blockers = self._fabric_state.get_unresponsive_blockers(end_ports)
        unresponsive = np.unique(blockers[blockers != NONE])
        if len(switches := unresponsive[self._fabric_state.fabric.is_switch_port(unresponsive)]):
            self.quarantine_ports(switches, error_codes.SMP_TIMEOUT, "has an unresponsive SMA and a Set pending")
        return end_ports.compress(blockers == NONE)

    def schedule_next_probe(self, port: int) -> None:
        """Follow a failed probe. Probing a silent SMA disturbs nothing, so it does not extend the backoff."""
        if self.entries[port].code == error_codes.SMP_TIMEOUT:
            self.entries[port].retry_at = get_loop_time() + MAX_UNRESPONSIVE_RETRY_DELAY_S
        else:
            self.schedule_retry(port)

    def schedule_retry(self, port: int) -> None:
        previous_delay_s, started_at = self._backoffs.get(port, (0, 0))
        is_unresponsive = self.entries[port].code == error_codes.SMA_UNRESPONSIVE
        max_delay_s = MAX_UNRESPONSIVE_RETRY_DELAY_S if is_unresponsive else MAX_RETRY_DELAY_S
        if get_loop_time() >= started_at + BACKOFF_RESET_S:
            previous_delay_s = 0
        delay_s = compute_backoff(previous_delay_s, FIRST_RETRY_DELAY_S, max_delay_s)
        self._backoffs[port] = delay_s, get_loop_time()
        self.entries[port].retry_at = get_loop_time() + delay_s

    def release_ports(self, ports: Ints) -> None:
        if not self.entries:
            return
        for port in self.entries.keys() & ports.tolist():
            del self.entries[port]
            self._fabric_state.record_quarantine_release(port)

    def is_blocked(self, ports: Ints) -> Mask:
        return np.isin(ports, list(self.entries)) if self.entries else np.zeros(len(ports), np.bool_)

    def get_remote_ports(self) -> Ints:
        """Return the ports behind blocked links, which are still attached although absent from the fabric state."""
        return np.array([entry.remote_port for entry in self.entries.values() if entry.remote_port != NONE], np.int64)

    def get_active_unmanaged_ports(self) -> Ints:
        """Return the switch ports that are Active although the fabric state has no link for them."""
        fabric_state = self._fabric_state
        fabric = self._fabric_state.fabric
        ports = np.flatnonzero(fabric.present & (fabric.peer == NONE) & (fabric.port_number > 0))
        return ports.compress(fabric.is_switch_port(ports) & (fabric_state.get_port_states(ports) == PortState.ACTIVE))

    def get_active_quarantined_cas(self) -> tuple[Ints, Ints]:
        """Return the quarantined CA ports behind Active unmanaged ports, and those switch ports."""
        return self._find_cas_behind(self.get_active_unmanaged_ports())

    def get_ports_to_unknown_nodes(self) -> Ints:
        """Return the Active unmanaged ports without a known CA, which may lead to an unmanaged switch."""
        ports = self.get_active_unmanaged_ports()
        return np.setdiff1d(ports, self._find_cas_behind(ports)[1])

    def _find_cas_behind(self, ports: Ints) -> tuple[Ints, Ints]:
        fabric = self._fabric_state.fabric
        local = ports[self.is_blocked(ports)]
        remote = np.array([self.entries[port].remote_port for port in local.tolist()], np.int64)
        hosts = (remote != NONE) & ~fabric.is_switch_port(remote) & ~fabric.present[remote]
        return remote[hosts], local[hosts]

    def get_due_ports(self) -> Ints:
        present = self._fabric_state.fabric.present
        return np.array(
            [port for port, entry in self.entries.items() if entry.retry_at <= get_loop_time() and present[port]],
            np.int64,
        )

    def update_alarms(self) -> list[Alarm]:
        """Update the active alarms, and return those that exclude a port from the subnet."""
        present = self._fabric_state.fabric.present
        self.entries = {port: entry for port, entry in self.entries.items() if present[port]}
        duplicates = {entry.subject for entry in self.entries.values() if entry.code == error_codes.DUPLICATE_GUID}
        fabric = self._fabric_state.fabric
        self.duplicate_guid_switches = {
            node for node in self.duplicate_guid_switches if fabric.port_guid[fabric.first_port[node]] in duplicates
        }
        ports: dict[tuple[ErrorCode, Hashable], list[int]] = defaultdict(list)
        for port, entry in self.entries.items():
            switch = self._find_timed_out_switch(port, entry)
            ports[entry.code, entry.subject if switch == NONE else switch].append(port)
        alarms: dict[ErrorCode, dict[Hashable, Alarm]] = {code: {} for code in QUARANTINE_CODES}
        unresolved_alarms = []
        for (code, subject), members in ports.items():
            entry = self.entries[members[0]]
            alarms[code][subject] = alarm = self._create_alarm(members)
            if entry.remote_port == NONE or not present[entry.remote_port]:
                unresolved_alarms.append(alarm)
        for code in QUARANTINE_CODES:
            self._event_log.set_active_alarms(code, alarms[code])
        return unresolved_alarms

    def _find_absent_switch(self, port: int) -> int:
        """Return port 0 of the absent switch that the known link at `port` leads to, or NONE."""
        fabric = self._fabric_state.fabric
        known_peer = self._fabric_state.known_peer
        if port >= len(known_peer) or (remote := known_peer[port]) == NONE or fabric.present[remote]:
            return NONE
        return int(fabric.end_port_of[remote]) if fabric.is_switch_port(remote) else NONE

    def _find_timed_out_switch(self, port: int, entry: QuarantineEntry) -> int:
        """Identify a neighbor that timed out from the known links. Return its port 0, or NONE."""
        return (
            self._find_absent_switch(port)
            if entry.code == error_codes.SMP_TIMEOUT and entry.remote_port == NONE
            else NONE
        )

    def _create_alarm(self, ports: list[int]) -> Alarm:
        fabric = self._fabric_state.fabric
        entry = self.entries[ports[0]]
        text = entry.text
        switch = self._find_absent_switch(ports[0])
        if switch == NONE:
            return Alarm(text, tuple(ports))
        if self._find_timed_out_switch(ports[0], entry) != NONE:
            links = f"{format_count(len(ports), 'link')}, such as the one at {fabric.format_port(ports[0])}"
            text = f"NodeInfo Gets to switch {fabric.format_port(switch)} time out, although it is up on {links}"
        if hosts := describe_unreachable_hosts(self._fabric_state.fabric, self._fabric_state.known_peer, switch):
            text += f". Unreachable: {hosts}"
        return Alarm(text, (switch, *ports))
