"""The bounded queues of switches whose firmware relays directed-route SMPs."""

from collections.abc import Callable
from typing import Any

from ibweave.sim.devices.hardware import Hardware

type _Transit = tuple[list[int], Callable[[Any], None], object]  # remaining ingress ports, receiver, packet


class RelayQueues:
    """Each switch relays one SMP per `directed_hop_s`, requests and responses alike, and holds `relay_queue`."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._busy_until = [0.0] * hardware.fabric.node_count
        self._queue_lengths = [0] * hardware.fabric.node_count

    def list_relay_ports(self, source: int, path: bytes) -> list[int]:
        """Return the ingress port of each switch between `source` and the end of `path`, whose links must be up."""
        hardware = self._hardware
        ports = [source]
        for port_number in path[:-1]:
            ports.append(hardware.link[hardware.first_port[hardware.port_node[ports[-1]]] + port_number])
        return ports[1:]

    def relay_packet(self, ports: list[int], receive: Callable[[Any], None], packet: object) -> None:
        """Pass `packet` through the switches of `ports` in order, then call `receive`, unless a queue is full."""
        if not ports:
            receive(packet)
            return
        hardware = self._hardware
        node = hardware.port_node[ports[0]]
        if self._queue_lengths[node] >= hardware.timing.relay_queue:
            hardware.counters.increment(ports[0], vl15_dropped=1)
            return
        self._queue_lengths[node] += 1
        now = hardware.loop.now
        self._busy_until[node] = max(self._busy_until[node], now) + hardware.timing.directed_hop_s
        hardware.loop.schedule_event(self._busy_until[node] - now, self._dequeue_packet, (ports, receive, packet))

    def _dequeue_packet(self, transit: _Transit) -> None:
        ports, receive, packet = transit
        self._queue_lengths[self._hardware.port_node[ports[0]]] -= 1
        self.relay_packet(ports[1:], receive, packet)
