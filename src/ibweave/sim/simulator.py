"""A fabric of simulated devices in their power-on state, with ports for processes and fault injection methods.

Create it inside `clock.run_virtual`. A port or node is an index into `fabric`, or a name for `fabric.find`.
"""

from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Literal

from ibweave.fabric.model import NONE, Fabric
from ibweave.fabric.name_lookup import find_node, find_port
from ibweave.sim.agents.sma import FirmwareFaults, SubnetManagementAgent
from ibweave.sim.clock import get_virtual_loop
from ibweave.sim.devices.adaptive_routing import POWER_ON_AR_INFO, QUANTUM_DEVICE_ID, AdaptiveRouting
from ibweave.sim.devices.hardware import Hardware, PortEvent
from ibweave.sim.devices.traps import TrapGenerator
from ibweave.sim.host.external_port import ExternalPort
from ibweave.sim.host.mad_dispatcher import MadDispatcher
from ibweave.sim.host.queue_pair import QueuePair
from ibweave.sim.host.umad import SimPort
from ibweave.sim.network.data_plane import DataPlane
from ibweave.sim.network.link_model import Datagram, HostEndpoint, LinkModel
from ibweave.sim.network.management_plane import ManagementPlane
from ibweave.sim.timing import Timing
from ibweave.util.errors import OperatorError
from ibweave.wire.layout import Field
from ibweave.wire.mad import FIRST_MULTICAST_LID
from ibweave.wire.nvidia import ARInfo
from ibweave.wire.smp import DATA_SIZE, NodeInfo, SmpAttribute, SwitchInfo, Trap

IndexOrName = int | str


class Simulator:
    def __init__(self, fabric: Fabric, seed: int = 0, timing: Timing | None = None, stale_tables: bool = True) -> None:
        self._loop = get_virtual_loop()
        rng = Random(seed)
        self.hardware = hardware = Hardware(fabric, self._loop, timing or Timing(), rng if stale_tables else None)
        self.fabric = hardware.fabric
        self.tables = hardware.tables
        self.counters = hardware.counters
        self.traps = TrapGenerator(hardware)
        self._link_model = LinkModel(self._loop, rng)
        self._sma = SubnetManagementAgent(hardware, self.traps)
        self._management_plane = ManagementPlane(hardware, self._sma, self._link_model, self._get_host)
        self._data_plane = DataPlane(hardware, self._sma, self._link_model, self._get_host)
        self.census = self._management_plane.smp_counts
        self.drops = self._data_plane.drops
        self.block_write_hooks = self._sma.attributes.block_write_hooks
        self.pkey_change_hooks = self._sma.attributes.pkey_change_hooks
        self._dispatchers: dict[int, MadDispatcher] = {}
        self._external_hosts: dict[int, HostEndpoint] = {}
        self.previous_peers: dict[int, int] = {}  # by port: its remote port before `cut`
        self.traps.send_smp = self._management_plane.send_lid_routed
        hardware.on_link_change = lambda port: self.traps.raise_trap(port, Trap.LINK_STATE_CHANGED)

    @property
    def smp_source(self) -> int:
        """Inside a hook, the source end port of the directed-route SMP being processed."""
        return self._management_plane.directed_source

    def resolve_port(self, port: IndexOrName) -> int:
        return find_port(self.fabric, port) if isinstance(port, str) else int(port)

    def resolve_node(self, node: IndexOrName) -> int:
        return find_node(self.fabric, node) if isinstance(node, str) else int(node)

    def _resolve_end_port(self, port: IndexOrName) -> int:
        return self.hardware.end_port_of[self.resolve_port(port)]

    def _get_dispatcher(self, port: int) -> MadDispatcher:
        if port not in self._dispatchers:
            self._dispatchers[port] = MadDispatcher(
                port, self.hardware, self._management_plane, self._data_plane, self.traps
            )
        return self._dispatchers[port]

    def _get_host(self, port: int) -> HostEndpoint:
        return self._external_hosts.get(port) or self._get_dispatcher(port)

    # Host software.

    def attach(self, port: IndexOrName | None = None) -> SimPort:
        """Open a CA port or a switch's port 0. The default is `fabric.origin`."""
        return SimPort(self._resolve_end_port(self.fabric.origin if port is None else port), self._get_dispatcher)

    def attach_external_host(self, port: IndexOrName, host: HostEndpoint) -> ExternalPort:
        """Deliver the port's packets to `host`, such as a real kernel, instead of the simulated MAD layer."""
        port = self._resolve_end_port(port)
        if port in self._external_hosts:
            raise OperatorError(f"{self.fabric.format_port(port)} already has an external host", "Specify another port")
        self._external_hosts[port] = host
        return ExternalPort(host, self._get_dispatcher(port), self._sma)

    def create_queue_pair(
        self, port: IndexOrName, on_receive: Callable[[Datagram], None], q_key: int = 0, pkey_index: int = 0
    ) -> QueuePair:
        return QueuePair(self._get_dispatcher(self._resolve_end_port(port)), on_receive, q_key, pkey_index)

    def add_event_listener(self, port: IndexOrName, on_event: Callable[[PortEvent], None]) -> None:
        """Call `on_event` for each asynchronous event of the port, such as ClientReregister."""
        self.hardware.event_listeners[self._resolve_end_port(port)].append(on_event)

    def get_pkeys(self, port: IndexOrName) -> tuple[int, ...]:
        return self.tables.get_pkey_table(self.resolve_port(port))

    # Link and power faults.

    def cut(self, port: IndexOrName) -> None:
        port = self.resolve_port(port)
        if (remote_port := int(self.fabric.peer[port])) != NONE:
            self.hardware.set_link_down(port)
            self.fabric.peer[[port, remote_port]] = NONE
            self.previous_peers |= {port: remote_port, remote_port: port}

    def connect_link(self, port: IndexOrName, remote_port: IndexOrName | None = None) -> None:
        """Reconnect the link that `cut` removed, or link to `remote_port`. A self-link is a loopback plug."""
        port = self.resolve_port(port)
        if remote_port is None and self.fabric.peer[port] != NONE:
            return
        remote_port = self.previous_peers.get(port, NONE) if remote_port is None else self.resolve_port(remote_port)
        if remote_port == NONE or not self.fabric.port_number[[port, remote_port]].all():
            raise OperatorError(
                f"Cannot connect {self.fabric.format_port(port)}", "Specify two ports with nonzero port numbers"
            )
        for link_end in (port, remote_port):
            self.cut(link_end)
            self.fabric.present[link_end] = self.hardware.port_node[link_end] not in self.hardware.unpowered
        self.fabric.connect_ports(port, remote_port)
        self.hardware.retrain_link(port)

    def degrade_link(self, port: IndexOrName, lanes: int = 1) -> None:
        """Retrain the link with at most `lanes` lanes."""
        port = self.resolve_port(port)
        self.hardware.lane_limits |= dict.fromkeys({port, int(self.fabric.peer[port])} - {NONE}, lanes)
        self.hardware.retrain_link(port)

    def power_off(self, node: IndexOrName) -> None:
        """Reset the node's configuration, and close the ports of the processes attached to it."""
        node = self.resolve_node(node)
        self.hardware.power_off(node)
        for port in self.hardware.get_node_ports(node):
            self.traps.unrepressed.pop(port, None)
            self._sma.lease_expiry_times.pop(port, None)
            if dispatcher := self._dispatchers.get(port):
                dispatcher.queue_pairs.clear()
                for close_port in dispatcher.close_callbacks.copy():
                    close_port()

    def power_on(self, node: IndexOrName) -> None:
        self.hardware.power_on(self.resolve_node(node))

    def reboot(self, node: IndexOrName, down_s: float = 0.0) -> None:
        node = self.resolve_node(node)
        self.power_off(node)
        self._loop.schedule_event(down_s, self.hardware.power_on, node)

    # Packet and trap faults.

    def set_packet_loss(self, probability: float) -> None:
        """Drop each packet, request or response, with `probability`."""
        self._link_model.loss_probability = probability

    def set_packet_jitter(self, max_delay_s: float) -> None:
        """Delay each packet by up to `max_delay_s`, which also reorders packets."""
        self._link_model.jitter_s = max_delay_s

    def drop_traps(self, enabled: bool = True) -> None:
        self.traps.drop_all = enabled

    def send_trap(self, port: IndexOrName, trap: int, **details: int) -> None:
        """`details` are fields of NoticeDetails."""
        self.traps.raise_trap(self.resolve_port(port), trap, **details)

    def zero_local_trap_lid(self, port: IndexOrName) -> None:
        """Deliver this port's traps to an SM on the same port with SLID 0, as some HCAs do."""
        self._management_plane.zero_trap_slid_ports.add(self._resolve_end_port(port))

    def start_trap_storm(
        self, port: IndexOrName, rate_per_s: float, duration_s: float, trap: int = Trap.LINK_STATE_CHANGED
    ) -> None:
        port = self.resolve_port(port)
        for index in range(int(rate_per_s * duration_s)):
            self._loop.schedule_event(index / rate_per_s, lambda source: self.send_trap(source, trap), port)

    # Firmware faults. They persist across reboots, until `clear_faults`.

    def _get_faults(self, node: IndexOrName) -> FirmwareFaults:
        return self._sma.faults.setdefault(self.resolve_node(node), FirmwareFaults())

    def silence(self, node: IndexOrName) -> None:
        self._get_faults(node).unresponsive = True

    def hang_firmware(self, node: IndexOrName) -> None:
        """Like `silence`, and a switch also stops forwarding directed-route SMPs."""
        self.silence(node)
        self._get_faults(node).forwards_directed = False
        self.hardware.directed_route_cache.clear()

    def pause_sma(self, node: IndexOrName, duration_s: float, stops_relaying: bool = False) -> None:
        """Like `silence`, or with `stops_relaying` like `hang_firmware`, for `duration_s`."""
        faults = self._get_faults(node)

        def add_pauses(count: int) -> None:
            faults.pause_count += count
            faults.relay_pause_count += count * stops_relaying
            self.hardware.directed_route_cache.clear()

        add_pauses(1)
        self._loop.schedule_event(duration_s, add_pauses, -1)

    def restrict_blocks_above_top(self, node: IndexOrName, action: Literal["reject", "ignore"]) -> None:
        """Reject, or acknowledge without applying, Sets of blocks above LinearFDBTop or MulticastFDBTop."""
        self._get_faults(node).blocks_above_top = action

    def apply_sets_partly(self, node: IndexOrName, attribute: int, set_count: int = 1) -> None:
        """Acknowledge the next `set_count` Sets, but keep the LID of a PortInfo, or all but 6 bytes of another."""
        self._get_faults(node).partial_set_counts[attribute] = set_count

    def ignore_sets(self, node: IndexOrName) -> None:
        self._get_faults(node).ignores_sets = True

    def set_busy(self, node: IndexOrName, duration_s: float) -> None:
        """Respond to every SMP with status Busy for `duration_s`."""
        self._get_faults(node).busy_until = self._loop.now + duration_s

    def set_smp_delay(self, node: IndexOrName, seconds_per_smp: float) -> None:
        self._get_faults(node).delay_s = seconds_per_smp

    def drop_attribute(self, node: IndexOrName, attribute: int) -> None:
        self._get_faults(node).dropped_attributes.add(attribute)

    def reject(self, node: IndexOrName, attribute: int, *fields: Field) -> None:
        """Reject all SMPs for `attribute` or, with `fields`, each Set that changes one of them to a nonzero value."""
        if fields:
            self._get_faults(node).fixed_fields += [(attribute, field) for field in fields]
        else:
            self._get_faults(node).rejected_attributes.add(attribute)

    def clear_faults(self, node: IndexOrName) -> None:
        self._sma.faults.pop(self.resolve_node(node), None)

    # Preexisting or corrupted device state.

    def preset_port_info(self, port: IndexOrName, **fields: int) -> None:
        """Overwrite PortInfo fields without validation: `preset_port_info("host1", lid=7)`."""
        self.hardware.update_port_info(self.resolve_port(port), **fields)

    def preset_m_key(self, port: IndexOrName, m_key: int = 0xBAD_4E7, protection: int = 2, lease_s: int = 0) -> None:
        self.preset_port_info(
            self._resolve_end_port(port), m_key=m_key, m_key_protection=protection, m_key_lease_s=lease_s
        )

    def preset_lft_top(self, switch: IndexOrName, top: int = FIRST_MULTICAST_LID) -> None:
        switch = self.resolve_node(switch)
        SwitchInfo.linear_top.put(self.hardware.get_switch_info(switch), top)
        self.tables.forwarding[switch].extend_lft(top)
        self.hardware.lid_route_cache.clear()

    def preset_adaptive_routing(
        self, switch: IndexOrName, groups: Mapping[int, Sequence[int]] | None = None, **fields: int
    ) -> None:
        """Make `switch` a Quantum with these ARInfo `fields`, and with `groups` of port numbers by DLID."""
        switch = self.resolve_node(switch)
        NodeInfo.device_id.put(self.fabric.node_info[switch].data, QUANTUM_DEVICE_ID)
        info = ARInfo(ARInfo(POWER_ON_AR_INFO).replace(**fields))
        self.tables.adaptive_routing[switch] = AdaptiveRouting(info, groups or {})
        self.hardware.lid_route_cache.clear()

    def corrupt_lft_entry(self, switch: IndexOrName, lid: int, port_number: int) -> None:
        """Change one LFT entry without notifying the SM."""
        tables = self.tables.forwarding[self.resolve_node(switch)]
        tables.extend_lft(lid)
        tables.lft[lid] = port_number
        self.hardware.lid_route_cache.clear()

    def duplicate_guid(self, node: IndexOrName, original: IndexOrName) -> None:
        """Give `node` the node and port GUIDs of `original`, which must have the same node type."""
        node = self.resolve_node(node)
        original = self.resolve_node(original)
        fabric = self.fabric
        fabric.node_guid[node] = fabric.node_guid[original]
        NodeInfo.node_guid.put(fabric.node_info[node].data, int(fabric.node_guid[original]))
        for port, original_port in zip(
            self.hardware.get_node_ports(node), self.hardware.get_node_ports(original), strict=False
        ):
            fabric.port_guid[port] = fabric.port_guid[original_port]

    def add_unresponsive_sm(self, port: IndexOrName) -> None:
        """Make the port advertise IsSM but never respond to SMInfo."""
        port = self._resolve_end_port(port)
        self.drop_attribute(self.hardware.port_node[port], SmpAttribute.SM_INFO)
        self._get_dispatcher(port).set_is_sm(True)

    def set_node_description(self, node: IndexOrName, description: bytes) -> None:
        node = self.resolve_node(node)
        self.fabric.description[node].data[:] = description[:DATA_SIZE].ljust(DATA_SIZE, b"\0")
        for port in {self.hardware.end_port_of[port] for port in self.hardware.get_node_ports(node)}:
            self.send_trap(port, Trap.PORT_CHANGED, other_local_changes=1, description_changed=1)
