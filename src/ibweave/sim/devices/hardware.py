"""The state of every simulated device, and the link state machine.

`fabric` is the authoritative state: its PortInfo and SwitchInfo rows are the devices' registers, `peer` is the
physical cabling, and `present` marks powered ports. The per-packet code reads the same memory through memoryviews,
which return Python ints several times faster than NumPy does.
"""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum, auto
from random import Random
from typing import Any

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.sim.clock import VirtualLoop
from ibweave.sim.devices.counters import SimCounters
from ibweave.sim.devices.port_info_validation import PortRole, build_power_on_port_info, negotiate_link
from ibweave.sim.devices.tables import DeviceTables, ForwardingTables
from ibweave.sim.timing import Timing
from ibweave.wire.rates import LANES
from ibweave.wire.smp import NodeInfo, PhysicalState, PortInfo, PortState, SwitchInfo

MAX_LANE_COUNT = max(LANES.values())
_STATE_BYTE = PortInfo.state.span.start
_STATE_BITS = 0xF


class PortEvent(Enum):
    """Asynchronous events that an HCA reports to the software on its host."""

    ACTIVE = auto()
    DOWN = auto()
    LID_CHANGED = auto()
    SM_CHANGED = auto()
    PKEYS_CHANGED = auto()
    GIDS_CHANGED = auto()  # the subnet prefix or an alias GUID
    REREGISTER = auto()


class Hardware:
    def __init__(self, fabric: Fabric, loop: VirtualLoop, timing: Timing, stale_data_rng: Random | None) -> None:
        self.loop = loop
        self.timing = timing
        self.fabric = fabric = fabric.copy()
        fabric.node_guid = fabric.node_guid.copy()
        self.port_node = fabric.port_node.data
        self.port_number = fabric.port_number.data
        self.first_port = fabric.first_port.data
        self.end_port_of = fabric.end_port_of.data
        self.lid = fabric.lid.data
        self.lmc = fabric.lmc.data
        self.port_counts: list[int] = NodeInfo.port_count.get_column(fabric.node_info).tolist()
        self.tables = DeviceTables(fabric, stale_data_rng)
        self.counters = SimCounters(loop.time)
        self.forwarding = self.tables.forwarding
        self.forwarding.update(
            {n: ForwardingTables(self.port_counts[n], stale_data_rng) for n in fabric.switches.tolist()}
        )
        self.link = fabric.peer.copy().data  # by port: the remote port while the link is up, else NONE
        self.lane_limits: dict[int, int] = {}  # by port: the number of working lanes, for degraded links
        self.unpowered: set[int] = set()
        self.m_keys: dict[int, bytes] = {}  # by end port, where the M_Key is not 0

        # Filled by the network modules, and cleared on every change that can affect a route.
        self.directed_route_cache: dict[tuple[int, bytes], tuple[int, bytes, float]] = {}
        self.lid_route_cache: dict[tuple[int, int, int, int], Any] = {}

        self.event_listeners: defaultdict[int, list[Callable[[PortEvent], None]]] = defaultdict(list)  # by end port
        self.on_link_change: Callable[[int], None] = lambda switch_port: None
        self._training_end_times: dict[int, float] = {}  # by port
        self._power_on_all()

    def _power_on_all(self) -> None:
        fabric = self.fabric
        linked_ports = fabric.get_linked_ports()
        widths = PortInfo.width_active.get_column(fabric.port_info[linked_ports])
        narrow = (widths == 1) | (widths == 16)  # 1x and 2x links of 4x-capable ports
        self.lane_limits = {
            int(port): LANES[int(width)] for port, width in zip(linked_ports[narrow], widths[narrow], strict=True)
        }

        roles = np.where(fabric.is_switch_port(np.arange(fabric.port_count)), PortRole.EXTERNAL, PortRole.CA)
        enhanced = SwitchInfo.enhanced_port0.get_column(fabric.switch_info[fabric.switches])
        roles[fabric.first_port[fabric.switches]] = np.where(enhanced, PortRole.ENHANCED_PORT0, PortRole.BASE_PORT0)
        self.roles = roles.astype(np.uint8).tobytes()
        self._initial_port_info = build_power_on_port_info(
            fabric.port_info, roles, linked=np.zeros(len(roles), np.bool_)
        )
        fabric.port_info = build_power_on_port_info(fabric.port_info, roles, linked=fabric.peer != NONE)
        SwitchInfo.linear_top.set_column(fabric.switch_info, 0)
        SwitchInfo.multicast_top.set_column(fabric.switch_info, 0)
        SwitchInfo.port_state_change.set_column(fabric.switch_info, fabric.switch_index != NONE)
        self._initial_switch_info = fabric.switch_info.copy()
        self._port_bytes = fabric.port_info.reshape(-1).data
        self._switch_bytes = fabric.switch_info.reshape(-1).data
        fabric.lid[:] = 0
        fabric.lmc[:] = 0

    def get_port_info(self, port: int) -> memoryview:
        """Return a writable view of the port's PortInfo, for `Field.get` and `Field.put`."""
        return self._port_bytes[port * 64 : port * 64 + 64]

    def get_switch_info(self, node: int) -> memoryview:
        return self._switch_bytes[node * SwitchInfo.size : (node + 1) * SwitchInfo.size]

    def get_port_state(self, port: int) -> int:
        return self._port_bytes[port * 64 + _STATE_BYTE] & _STATE_BITS

    def set_port_state(self, port: int, state: int) -> None:
        self._port_bytes[port * 64 + _STATE_BYTE] += state - self.get_port_state(port)
        self.lid_route_cache.clear()

    def get_node_ports(self, node: int) -> range:
        return range(self.first_port[node], self.first_port[node] + self.port_counts[node] + 1)

    def has_lid(self, port: int, lid: int) -> bool:
        return lid != 0 and lid >> self.lmc[port] == self.lid[port] >> self.lmc[port]

    def store_port_info(self, port: int, info: bytes) -> None:
        """Replace the port's PortInfo, and update the LID, LMC and M_Key derived from it."""
        self._port_bytes[port * 64 : port * 64 + 64] = info
        self.lid_route_cache.clear()
        if self.roles[port] != PortRole.EXTERNAL:
            self.lid[port] = PortInfo.lid.get(info)
            self.lmc[port] = PortInfo.lmc.get(info)
            if any(key := info[PortInfo.m_key.span]):
                self.m_keys[port] = key
            else:
                self.m_keys.pop(port, None)

    def update_port_info(self, port: int, **fields: int) -> None:
        self.store_port_info(port, PortInfo(self.get_port_info(port)).replace(**fields))

    def emit_port_event(self, port: int, event: PortEvent) -> None:
        for listener in self.event_listeners.get(port, ()):
            self.loop.schedule_event(0, listener, event)

    def reset_logical_link(self, port: int) -> None:
        """Move both ports of the link through Down to Init, without retraining."""
        for link_end in self._get_link_ends(port):
            if self.get_port_state(link_end) != PortState.DOWN:
                self._set_link_state(link_end, state=PortState.INIT)

    def set_link_down(self, port: int) -> None:
        if self.link[port] == NONE:
            return
        link_ends = self._get_link_ends(port)
        for link_end in link_ends:
            self.link[link_end] = NONE
        self.directed_route_cache.clear()
        for link_end in link_ends:
            self.counters.increment(link_end, link_downs=1)
            self._set_link_state(link_end, state=PortState.DOWN, physical_state=PhysicalState.POLLING)

    def retrain_link(self, port: int) -> None:
        """Set the link down. It comes up after `Timing.training_s` if width and speed negotiation succeeds."""
        self.set_link_down(port)
        self._training_end_times[port] = self.loop.now + self.timing.training_s
        self.loop.schedule_event(self.timing.training_s, self._finish_training, port)

    def _finish_training(self, port: int) -> None:
        if self._training_end_times.get(port) != self.loop.now:
            return
        del self._training_end_times[port]
        remote_port = int(self.fabric.peer[port])
        if (
            remote_port == NONE
            or self.link[port] != NONE
            or not (self._is_polling(port) and self._is_polling(remote_port))
        ):
            return
        lane_count = min(self.lane_limits.get(link_end, MAX_LANE_COUNT) for link_end in (port, remote_port))
        if negotiated := negotiate_link(self.get_port_info(port), self.get_port_info(remote_port), lane_count):
            self.link[port] = remote_port
            self.link[remote_port] = port
            for link_end in self._get_link_ends(port):
                for field, value in negotiated.items():
                    field.put(self.get_port_info(link_end), value)
                self._set_link_state(link_end, state=PortState.INIT, physical_state=PhysicalState.LINK_UP)

    def _is_polling(self, port: int) -> bool:
        physical = PortInfo.physical_state.get(self.get_port_info(port))
        return physical == PhysicalState.POLLING and self.port_node[port] not in self.unpowered

    def _get_link_ends(self, port: int) -> tuple[int, ...]:
        return (port,) if self.link[port] in (NONE, port) else (port, self.link[port])

    def _set_link_state(self, port: int, **fields: int) -> None:
        if self.get_port_state(port) == PortState.ACTIVE:
            self.emit_port_event(port, PortEvent.DOWN)
        self.update_port_info(port, **fields)
        if self.roles[port] == PortRole.EXTERNAL:
            SwitchInfo.port_state_change.put(self.get_switch_info(self.port_node[port]), 1)
            self.on_link_change(port)

    def power_off(self, node: int) -> None:
        """Take the node's links down, and reset its configuration and counters to their power-on values."""
        self.unpowered.add(node)
        ports = self.get_node_ports(node)
        for port in ports:
            self.set_link_down(port)
        for port in ports:
            self.store_port_info(port, bytes(self._initial_port_info[port]))
            self.counters.reset(port)
        self.tables.reset_node(node, ports)
        self.fabric.switch_info[node] = self._initial_switch_info[node]
        self.fabric.present[ports] = False
        self.directed_route_cache.clear()

    def power_on(self, node: int) -> None:
        if node not in self.unpowered:
            return
        self.unpowered.remove(node)
        for port in self.get_node_ports(node):
            is_linked = self.fabric.peer[port] != NONE
            self.fabric.present[port] = is_linked or node in self.forwarding
            if is_linked:
                self.retrain_link(port)
