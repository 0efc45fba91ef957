"""Waits for an SMA that pauses, so that a timeout of a few seconds does not cost a device its routes.

Firmware stops answering SMPs while it is busy, for example during a flash write. Only a device that this SM has
configured, and whose directed route is Active, is waited for.
"""

import asyncio
from collections.abc import Awaitable, Callable

import numpy as np
from numpy.typing import ArrayLike

from ibweave.fabric.model import NONE
from ibweave.sm.state.fabric_state import FabricState, PendingWork
from ibweave.transport.requests import Replies
from ibweave.util.arrays import Ints, Mask
from ibweave.util.clock import get_loop_time
from ibweave.wire.smp import PortInfo, PortState, SmpAttribute

MAX_PAUSE_S = 10.0
POLL_INTERVAL_S = 0.1
INACTIVE_ROUTE = -2  # in place of a blocker

type SendGets = Callable[[Ints, SmpAttribute, ArrayLike], Awaitable[Replies]]


class SmaPauseMonitor:
    def __init__(self, fabric_state: FabricState, send_gets: SendGets) -> None:
        self._fabric_state = fabric_state
        self._send_gets = send_gets
        self._deadlines: dict[int, float] = {}  # by the end port of a silent device

    def record_replies(self, end_ports: Ints, has_reply: Mask) -> None:
        if self._deadlines:
            for port in np.intersect1d(end_ports[has_reply], list(self._deadlines)).tolist():
                del self._deadlines[port]

    def get_reported_switches(self) -> Ints:
        """Return the switches that wait for discovery, as they do after trap 128."""
        return self._fabric_state.get_pending_ports(PendingWork.READ_SWITCH_INFO)

    async def wait_for_devices(self, end_ports: Ints, reported_switches: Ints) -> Mask:
        """Return which of the timed-out `end_ports` respond again.

        Trap 128 from a switch that is not in `reported_switches` ends the wait, because repairs come first.
        """
        devices = np.unique(end_ports)
        waiting, responsive = devices[self._is_in_service(devices)], devices[:0]
        while len(waiting) and np.isin(self.get_reported_switches(), reported_switches).all():
            blockers = await self._find_blockers(waiting)
            responsive = np.union1d(responsive, waiting[blockers == NONE])
            paused = [port for port in np.unique(blockers[blockers >= 0]).tolist() if self._may_be_paused(port)]
            if len(waiting := waiting[np.isin(blockers, paused)]):
                await asyncio.sleep(POLL_INTERVAL_S)
        return np.isin(end_ports, responsive)

    def _is_in_service(self, end_ports: Ints) -> Mask:
        fabric_state, fabric = self._fabric_state, self._fabric_state.fabric
        entry_ports = fabric_state.directed_routes.get_entry_ports(fabric, end_ports)
        switches = np.where(fabric.is_switch_port(end_ports), end_ports, fabric.end_port_of[entry_ports])
        is_in_service: Mask = np.where(
            end_ports == fabric_state.local_port,
            ~fabric_state.has_pending(end_ports, PendingWork.WRITE_PORT_INFO),
            (fabric_state.get_port_states(entry_ports) == PortState.ACTIVE)
            & ~fabric_state.has_pending(switches, PendingWork.INIT_SWITCH_INFO),
        )
        return is_in_service & fabric.present[end_ports]

    def _may_be_paused(self, end_port: int) -> bool:
        """A silent CA stays in service without a wait (see `unresponsive_nodes.py`), unless it must reregister."""
        fabric_state, ports = self._fabric_state, np.array([end_port])
        is_needed = (
            end_port == fabric_state.local_port
            or fabric_state.fabric.is_switch_port(ports)[0]
            or fabric_state.has_pending(ports, PendingWork.CLIENT_REREGISTER)[0]
        )
        now = get_loop_time()
        return bool(is_needed) and now < self._deadlines.setdefault(end_port, now + MAX_PAUSE_S)

    async def _find_blockers(self, end_ports: Ints) -> Ints:
        """Return the first silent device on the route to each of `end_ports`, INACTIVE_ROUTE, or NONE.

        The route is checked from the local port outwards, so no Get is sent over a link that is down.
        """
        fabric_state, fabric = self._fabric_state, self._fabric_state.fabric
        routes = fabric_state.directed_routes
        blockers = np.where(routes.can_reach(fabric, end_ports), NONE, INACTIVE_ROUTE)
        remote = np.flatnonzero((blockers == NONE) & (end_ports != fabric_state.local_port))
        if len(remote):
            entry_ports = routes.get_entry_ports(fabric, end_ports[remote])
            neighbors, neighbor_indexes = np.unique(fabric.end_port_of[entry_ports], return_inverse=True)
            blockers[remote] = (await self._find_blockers(neighbors))[neighbor_indexes]
            entry_ports, remote = entry_ports[blockers[remote] == NONE], remote[blockers[remote] == NONE]
            replies = await self._send_gets(entry_ports, SmpAttribute.PORT_INFO, fabric.port_number[entry_ports])
            is_active = PortInfo.state.get_column(replies.data) == PortState.ACTIVE
            blockers[remote[~replies.ok | ~is_active]] = INACTIVE_ROUTE
        reached = np.flatnonzero(blockers == NONE)
        silent = reached[~(await self._send_gets(end_ports[reached], SmpAttribute.NODE_INFO, 0)).ok]
        blockers[silent] = end_ports[silent]
        return blockers
