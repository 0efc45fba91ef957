"""Directed-route and LID-routed SMPs on VL15.

VL15 has no flow control. An SMP for a device's SMA is queued in the small buffer of its arrival port, and is
dropped if that is full. Responses, traps and SMInfo are delivered to the host instead.
"""

import struct
from collections import Counter
from collections.abc import Callable
from functools import partial

from ibweave.fabric.model import NONE
from ibweave.sim.agents.sma import SubnetManagementAgent
from ibweave.sim.devices.hardware import Hardware
from ibweave.sim.devices.port_info_validation import PortRole
from ibweave.sim.network.forwarding import MANAGEMENT_SL, MAX_CACHED_ROUTES, trace_route
from ibweave.sim.network.link_model import SMI_QP, Datagram, HostEndpoint, LinkModel
from ibweave.sim.network.relay_queues import RelayQueues
from ibweave.wire.mad import FIRST_MULTICAST_LID, RESPONSE_BIT, Mad, Method
from ibweave.wire.smp import Smp, SmpAttribute

_METHOD_AND_ATTRIBUTE = struct.Struct(">3xB12xH")  # method, attribute
_HOP_POINTER = Smp.hop_pointer.span.start
_HOP_COUNT = Smp.hop_count.span.start
_FIRST_HOP = Smp.initial_path.span.start + 1
_FIRST_RETURN = Smp.return_path.span.start + 1
_DIRECTION = Mad.direction.span.start
_DIRECTION_RETURN = 0x80
_SM_INFO = int(SmpAttribute.SM_INFO)


class ManagementPlane:
    def __init__(
        self,
        hardware: Hardware,
        sma: SubnetManagementAgent,
        link_model: LinkModel,
        get_host: Callable[[int], HostEndpoint],
    ) -> None:
        self._hardware = hardware
        self._sma = sma
        self._transmit = link_model.transmit
        self._get_host = get_host
        self._loop = hardware.loop
        self._timing = hardware.timing
        self._relay_queues = RelayQueues(hardware)
        self._busy_until = [0.0] * hardware.fabric.node_count
        self._queue_lengths = [0] * hardware.fabric.port_count  # queued SMPs, by arrival port
        self.zero_trap_slid_ports: set[int] = set()  # ports whose traps reach a local SM with SLID 0
        self.directed_source = NONE  # the source end port of the last directed-route request processed
        self.smp_counts: Counter[tuple[int, int]] = Counter()  # requests and traps sent, by method and attribute

    def send_directed(self, source: int, sender: HostEndpoint, mad: bytearray) -> None:
        """Send a directed-route request. This takes ownership of `mad`, and modifies it in place."""
        self.smp_counts[_METHOD_AND_ATTRIBUTE.unpack_from(mad)] += 1
        key = source, bytes(mad[_FIRST_HOP : _FIRST_HOP + mad[_HOP_COUNT]])
        if resolved := self._hardware.directed_route_cache.get(key) or self._resolve_directed_route(key):
            arguments = resolved, key, sender, mad
            if self._timing.relay_queue:
                enqueue = partial(self._enqueue, resolved[0], self._get_last_hop_s(key), self._process_directed)
                self._relay_queues.relay_packet(self._relay_queues.list_relay_ports(*key), enqueue, arguments)
            else:
                self._enqueue(resolved[0], resolved[2], self._process_directed, arguments)

    def _get_last_hop_s(self, key: tuple[int, bytes]) -> float:
        """Return the latency of the route `key` that is not spent in relay queues."""
        return self._timing.directed_hop_s if key[1] else 0

    def send_directed_response(self, source: int, mad: bytearray) -> None:
        """Send a process's response to a directed-route request along the request's ReturnPath."""
        path = bytes(mad[_FIRST_RETURN : _FIRST_RETURN + mad[_HOP_COUNT]][::-1])
        if resolved := self._resolve_directed_route((source, path)):
            mad[_HOP_POINTER] = 0
            self._transmit(resolved[2], self._get_host(self._hardware.end_port_of[resolved[0]]).receive_directed, mad)

    def _resolve_directed_route(self, key: tuple[int, bytes]) -> tuple[int, bytes, float] | None:
        """Return the arrival port, ReturnPath and latency for `key` (source port, path), or None if it is dropped."""
        hardware = self._hardware
        port, path = key
        return_path = bytearray()
        for port_number in path:
            node = hardware.port_node[port]
            if not 0 < port_number <= hardware.port_counts[node]:
                return None
            if return_path and hardware.roles[port] == PortRole.CA:  # CAs do not forward
                return None
            if return_path and (faults := self._sma.faults.get(node)) and not faults.relays_directed:
                return None
            if (port := hardware.link[hardware.first_port[node] + port_number]) == NONE:
                return None
            return_path.append(hardware.port_number[port])
        if hardware.port_node[port] in hardware.unpowered:
            return None
        if len(hardware.directed_route_cache) >= MAX_CACHED_ROUTES:
            hardware.directed_route_cache.clear()
        resolved = port, bytes(return_path), len(path) * self._timing.directed_hop_s
        hardware.directed_route_cache[key] = resolved
        return resolved

    def _enqueue(self, arrival_port: int, latency_s: float, handler: Callable[..., None], arguments: object) -> None:
        if self._queue_lengths[arrival_port] >= self._timing.vl15_buffer:
            self._hardware.counters.increment(arrival_port, vl15_dropped=1)
            return
        node = self._hardware.port_node[arrival_port]
        now = self._loop.now
        start_time = busy_until if (busy_until := self._busy_until[node]) > now + latency_s else now + latency_s
        faults = self._sma.faults.get(node)
        end_time = self._busy_until[node] = start_time + self._timing.service_s + (faults.delay_s if faults else 0)
        if self._transmit(end_time - now, handler, arguments):
            self._queue_lengths[arrival_port] += 1

    def _process_directed(
        self, arguments: tuple[tuple[int, bytes, float], tuple[int, bytes], HostEndpoint, bytearray]
    ) -> None:
        resolved, key, sender, mad = arguments
        arrival_port, return_path, latency_s = resolved
        self._queue_lengths[arrival_port] -= 1
        if (
            self._hardware.directed_route_cache.get(key) is not resolved
            and self._resolve_directed_route(key) != resolved
        ):
            return  # a link on the route went down after the SMP was sent
        mad[_FIRST_RETURN : _FIRST_RETURN + len(return_path)] = return_path
        self.directed_source = key[0]
        method, attribute = _METHOD_AND_ATTRIBUTE.unpack_from(mad)
        if attribute == _SM_INFO:
            if not self._sma.should_drop(arrival_port, method, attribute):
                mad[_HOP_POINTER] = len(return_path) + 1
                self._get_host(self._hardware.end_port_of[arrival_port]).receive_directed(mad)
        elif self._sma.handle_smp(arrival_port, mad):
            mad[_DIRECTION] |= _DIRECTION_RETURN
            if self._timing.relay_queue:
                relay_ports = self._relay_queues.list_relay_ports(arrival_port, return_path[::-1])
                relay = partial(self._relay_queues.relay_packet, relay_ports, sender.receive_directed)
                self._transmit(self._get_last_hop_s(key), relay, mad)
            else:
                self._transmit(latency_s, sender.receive_directed, mad)

    def send_lid_routed(self, source: int, dlid: int, mad: bytes) -> None:
        """Send a LID-routed SMP of any method."""
        method, attribute = _METHOD_AND_ATTRIBUTE.unpack_from(mad)
        if not method & RESPONSE_BIT:
            self.smp_counts[method, attribute] += 1
        resolved = trace_route(self._hardware, source, dlid, MANAGEMENT_SL, 0)
        if not resolved.arrivals or dlid >= FIRST_MULTICAST_LID:
            return
        arrival_port = resolved.arrivals[0]
        latency_s = len(resolved.links) * self._timing.hop_s
        has_zero_slid = source in self.zero_trap_slid_ports and method == Method.TRAP and not resolved.links
        slid = 0 if has_zero_slid else self._hardware.lid[source]
        datagram = Datagram(slid, dlid, SMI_QP, SMI_QP, mad)
        if method & RESPONSE_BIT or method == Method.TRAP or attribute == SmpAttribute.SM_INFO:
            if method & RESPONSE_BIT or not self._sma.should_drop(arrival_port, method, attribute):
                self._transmit(latency_s, self._get_host(self._hardware.end_port_of[arrival_port]).receive, datagram)
        else:
            self._enqueue(arrival_port, latency_s, self._process_lid_routed, (arrival_port, datagram))

    def _process_lid_routed(self, arguments: tuple[int, Datagram]) -> None:
        arrival_port, datagram = arguments
        self._queue_lengths[arrival_port] -= 1
        mad = bytearray(datagram.payload)
        powered = self._hardware.port_node[arrival_port] not in self._hardware.unpowered
        if powered and self._sma.handle_smp(arrival_port, mad, datagram.slid):
            self.send_lid_routed(self._hardware.end_port_of[arrival_port], datagram.slid, bytes(mad))
