"""The other SMs of the subnet, and their last SMInfo."""

from collections.abc import Callable

import numpy as np

from ibweave.events import Alarm
from ibweave.sm import error_codes
from ibweave.sm.context import SmContext
from ibweave.util.arrays import Ints
from ibweave.wire.smp import Capability, SMControl, SMInfo, SmpAttribute, SMState

# OpenSM before 3.3.21 returns SM_Key 0 unless the payload of the Get has this SMState. Later releases ignore it.
REQUESTER_STATE = SMState.MASTER
_REQUEST = np.frombuffer(SMInfo.pack(state=REQUESTER_STATE), np.uint8)[None]


def get_election_rank(info: SMInfo) -> tuple[int, int]:
    """Return the sort key of an SM. The highest wins: the higher priority, then the lower GUID."""
    return info.priority, -info.guid


def get_required_sender_state(control: int) -> SMState:
    """Return the SMState that the sender of an SMInfo Set with the AttributeModifier `control` must have."""
    return SMState.STANDBY if control == SMControl.ACKNOWLEDGE else SMState.MASTER


class RemoteSmTable:
    def __init__(self, context: SmContext, get_local_sm_info: Callable[[], SMInfo]) -> None:
        self._context = context
        self._get_local_sm_info = get_local_sm_info
        self.sm_info_by_port: dict[int, SMInfo | None] = {}  # None for an SM that does not respond
        self.is_complete = False  # the master has read every SMInfo since the last full discovery
        self._timed_out_ports: set[int] = set()  # present ports whose last Get failed, even if IsSM is now clear
        self._stale_ports: set[int] = set()  # whose SMInfo the next `refresh_sm_info` must read again

    async def refresh_sm_info(self, ports: Ints | None = None) -> bool:
        """Read the SMInfo of `ports`, by default those that newly set IsSM. Return whether any entry changed.

        A port that timed out is read again only if it is in `ports`, or each toggle of IsSM would cost a timeout.
        """
        context = self._context
        fabric = self._context.fabric
        end_ports = fabric.get_end_ports()
        sm_ports = end_ports[
            fabric.has_capability(end_ports, Capability.IS_SM) & (end_ports != context.fabric_state.local_port)
        ]
        if context.options.ignore_other_sm:
            sm_ports = sm_ports[:0]
        previous_summary = self._summarize_entries()
        self._timed_out_ports = {port for port in self._timed_out_ports if fabric.present[port]}
        previous_entries = dict.fromkeys(self._timed_out_ports) | self.sm_info_by_port
        self.sm_info_by_port = {port: previous_entries[port] for port in sm_ports.tolist() if port in previous_entries}
        current = list(self.sm_info_by_port.keys() - self._stale_ports)
        query_ports = sm_ports[~np.isin(sm_ports, current) if ports is None else np.isin(sm_ports, ports)]
        self._stale_ports.difference_update(query_ports.tolist())
        replies = await context.smp_client.get(
            query_ports, SmpAttribute.SM_INFO, 0, np.repeat(_REQUEST, len(query_ports), axis=0)
        )
        for port, ok, row in zip(query_ports.tolist(), replies.ok, replies.data, strict=True):
            info = SMInfo(row[: SMInfo.size])
            self.sm_info_by_port[port] = info if ok and info.guid == fabric.port_guid[port] else None
        self._timed_out_ports = self._timed_out_ports - set(query_ports.tolist()) | set(
            query_ports[~replies.ok].tolist()
        )
        if changed := self._summarize_entries() != previous_summary:
            self.update_alarms()
        return changed

    def clear_entries(self) -> None:
        self.is_complete = False
        self.sm_info_by_port.clear()
        self._timed_out_ports.clear()
        self._stale_ports.clear()

    def invalidate_entry(self, port: int) -> None:
        """Make the next `refresh_sm_info` read `port` again, whose priority or state may have changed."""
        if self.sm_info_by_port.get(port):
            self._stale_ports.add(port)

    def get_all_sm_info(self) -> dict[int, SMInfo]:
        responding = {port: info for port, info in self.sm_info_by_port.items() if info}
        return responding | {self._context.fabric_state.local_port: self._get_local_sm_info()}

    def get_ports_in_state(self, *states: SMState, trusted_only: bool = True) -> list[int]:
        """Return the ports of the SMs in any of `states`, highest rank first."""
        matches = {port: info for port, info in self.sm_info_by_port.items() if info and info.state in states}
        ports = [port for port, info in matches.items() if not trusted_only or not self.get_authentication_error(info)]
        return sorted(ports, key=lambda port: get_election_rank(matches[port]), reverse=True)

    def has_higher_priority(self, port: int) -> bool:
        info = self.sm_info_by_port.get(port)
        return info is not None and get_election_rank(info) > get_election_rank(self._get_local_sm_info())

    def get_authentication_error(self, info: SMInfo) -> str:
        """Return why the SM with `info` is untrusted for handovers and SMInfo Sets, or "" if it is trusted."""
        options = self._context.options
        if options.allowed_sm_guids and info.guid not in options.allowed_sm_guids:
            return "is not in allowed_sm_guids"
        return "has a different SM_Key" if options.sm_key and info.sm_key != options.sm_key else ""

    def update_alarms(self) -> None:
        fabric = self._context.fabric
        event_log = self._context.event_log
        timeouts = {}
        untrusted = {}
        masters = {}
        for port, info in self.sm_info_by_port.items():
            name = fabric.format_link(port)
            if info is None:
                timeouts[port] = Alarm(f"{name} advertises IsSM, but returns no valid SMInfo", (port,))
            elif (
                reason := self.get_authentication_error(info)
            ) and info.state == self._get_local_sm_info().state == SMState.MASTER:
                masters[port] = Alarm(f"The SM at {name} is also master, and {reason}", (port,))
            elif reason:
                untrusted[port] = Alarm(f"The SM at {name}, with priority {info.priority}, {reason}", (port,))
        event_log.set_active_alarms(error_codes.REMOTE_SM_TIMEOUT, timeouts)
        event_log.set_active_alarms(error_codes.UNTRUSTED_SM, untrusted)
        event_log.set_active_alarms(error_codes.MULTIPLE_MASTERS, masters)

    def _summarize_entries(self) -> dict[int, tuple[int, int, int] | None]:
        return {
            port: (info.state, info.priority, info.sm_key) if info else None
            for port, info in self.sm_info_by_port.items()
        }
