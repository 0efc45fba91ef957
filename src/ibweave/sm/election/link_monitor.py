"""A standby's check that the master activates links. It sends only Gets, so it works under any SM.

The load is independent of the fabric's size. Each round reads SwitchInfo from `SWITCHES_PER_ROUND` switches, and
PortInfo from one switch and from at most `MAX_TRACKED_PORTS` ports that were not Active in the previous round.
"""

import asyncio

import numpy as np

from ibweave.events import Alarm
from ibweave.fabric.model import NONE
from ibweave.sm import error_codes
from ibweave.sm.attributes.port_info import get_port_info, read_ports
from ibweave.sm.context import SmContext
from ibweave.util.arrays import Ints, Mask, Rows
from ibweave.util.clock import get_loop_time
from ibweave.wire.smp import PortInfo, PortState, SmpAttribute, SwitchInfo

ROUND_INTERVAL_S = 10.0
ACTIVATION_TIMEOUT_S = 60.0
SWITCHES_PER_ROUND = 64
MAX_TRACKED_PORTS = 16


class LinkMonitor:
    def __init__(self, context: SmContext, master_port: int) -> None:
        self._context = context
        self._master_port = master_port
        self._switch_offset = 0
        self._last_read_at: dict[int, float] = {}  # by a switch's port 0
        self._inactive_since: dict[int, float] = {}  # by port

    async def run(self) -> None:
        """Sample ports until cancelled."""
        fabric = self._context.fabric
        ports = fabric.get_linked_ports()
        self._track_ports(ports[_is_awaiting_activation(fabric.port_info[ports])])
        try:
            while True:
                await asyncio.sleep(ROUND_INTERVAL_S)
                await self._sample_ports(await self._select_switch())
                self._update_alarms()
        finally:
            self._context.event_log.set_active_alarms(error_codes.LINK_NOT_ACTIVATED, {})

    async def _select_switch(self) -> Ints:
        """Return port 0 of the least recently read switch, preferring those with PortStateChange set."""
        context = self._context
        all_switches = context.fabric_state.get_switch_management_ports()
        switches = np.roll(all_switches, -self._switch_offset)[:SWITCHES_PER_ROUND]
        self._switch_offset += SWITCHES_PER_ROUND
        replies = await context.smp_client.get(switches, SmpAttribute.SWITCH_INFO)
        if not replies.ok.all():  # if a link on the directed route is down, reading its port updates the route
            entry_ports = context.fabric_state.directed_routes.get_entry_ports(context.fabric, switches[~replies.ok])
            await read_ports(context, entry_ports[entry_ports != NONE])
        changed = replies.ok & (SwitchInfo.port_state_change.get_column(replies.data) == 1)
        candidates = switches[changed if changed.any() else replies.ok].tolist()
        selected = sorted(candidates, key=lambda switch: self._last_read_at.get(switch, -np.inf))[:1]
        self._last_read_at |= dict.fromkeys(selected, get_loop_time())
        return np.array(selected, np.int64)

    async def _sample_ports(self, switches: Ints) -> None:
        context = self._context
        fabric = self._context.fabric
        tracked = [context.fabric_state.local_port, *self._inactive_since]
        ports = np.union1d(tracked, fabric.get_node_ports(fabric.port_node[switches]))
        ports = ports[fabric.port_number[ports] != 0]
        replies = await get_port_info(context, ports)
        self._track_ports(ports[replies.ok & _is_awaiting_activation(replies.data)])

    def _track_ports(self, inactive_ports: Ints) -> None:
        """Keep the longest-inactive ports, and one end of each link."""
        previous = self._inactive_since
        tracked = dict[int, float]()
        for port in sorted(inactive_ports.tolist(), key=lambda port: previous.get(port, np.inf)):
            if len(tracked) < MAX_TRACKED_PORTS and self._context.fabric.peer[port] not in tracked:
                tracked[port] = previous.get(port, get_loop_time())
        self._inactive_since = tracked

    def _update_alarms(self) -> None:
        fabric = self._context.fabric
        cause = f"the master at {fabric.format_port(self._master_port)} has not made it Active"
        alarms = {
            port: Alarm(f"{fabric.format_link(port)} has had a link for {ACTIVATION_TIMEOUT_S:.0f} s, but {cause}")
            for port, since in self._inactive_since.items()
            if get_loop_time() - since >= ACTIVATION_TIMEOUT_S
        }
        self._context.event_log.set_active_alarms(error_codes.LINK_NOT_ACTIVATED, alarms)


def _is_awaiting_activation(port_info: Rows) -> Mask:
    return np.isin(PortInfo.state.get_column(port_info), (PortState.INIT, PortState.ARMED))
