"""Unreliable datagrams on the data VLs: to UD queue pairs, to QP1, and to multicast groups.

Delivery is computed at send time, so the sender can be told at which port and why a packet was dropped.
"""

from collections import deque
from collections.abc import Callable

from ibweave.fabric.model import NONE
from ibweave.sim.agents.cca import handle_congestion_mad
from ibweave.sim.agents.pma import handle_performance_mad
from ibweave.sim.agents.sma import SubnetManagementAgent
from ibweave.sim.devices.hardware import Hardware
from ibweave.sim.network.forwarding import Drop, find_pkey_index, is_pkey_match, trace_route
from ibweave.sim.network.link_model import GSI_QP, Datagram, HostEndpoint, LinkModel, UdReceiver
from ibweave.wire.mad import FIRST_MULTICAST_LID, GSI_Q_KEY, MAD_SIZE, Mad, MadClass, Method
from ibweave.wire.smp import DEFAULT_PKEY, PortInfo

MAX_RECENT_DROPS = 100
_MIN_MAD_SIZE = 36  # an RMPP message is not padded, and its data may be empty
_CLASS = Mad.mad_class.span.start
_METHOD = Mad.method.span.start
_FIRMWARE_AGENTS: dict[int, Callable[[Hardware, int, bytes], bytes]] = {
    MadClass.PERFORMANCE: handle_performance_mad,
    MadClass.CONGESTION: handle_congestion_mad,
}


class DataPlane:
    def __init__(
        self,
        hardware: Hardware,
        sma: SubnetManagementAgent,
        link_model: LinkModel,
        get_host: Callable[[int], HostEndpoint],
    ) -> None:
        self._hardware = hardware
        self._sma = sma
        self._link_model = link_model
        self._get_host = get_host
        self._timing = hardware.timing
        self.drops: deque[Drop] = deque(maxlen=MAX_RECENT_DROPS)

    def send(self, source: int, datagram: Datagram, size: int | None = None) -> list[Drop]:
        """Send on a data VL. Return the port and reason of each drop of the packet or of a multicast copy."""
        hardware = self._hardware
        multicast = datagram.dlid >= FIRST_MULTICAST_LID
        size = len(datagram.payload) if size is None else size
        if not datagram.pkey & DEFAULT_PKEY or datagram.pkey not in hardware.tables.get_pkey_table(source):
            reason = f"P_Key {datagram.pkey:#06x} is not in the sender's P_Key table"
            drops = [Drop(source, reason, "transmit_constraint_errors")]
        else:
            packet_route = trace_route(hardware, source, datagram.dlid, datagram.sl, datagram.pkey, size)
            hardware.counters.record_packet(packet_route.links, len(datagram.payload), multicast)
            drops = packet_route.drops.copy()
            latency_s = len(packet_route.links) * self._timing.hop_s
            if multicast:
                end_ports = [hardware.end_port_of[port] for port in packet_route.arrivals]
                for port in (source, *end_ports):  # an HCA loops multicast back to its own queue pairs
                    drops += self._deliver_multicast(port, datagram, self._timing.hop_s)
            elif packet_route.arrivals and (
                drop := self._deliver_unicast(hardware.end_port_of[packet_route.arrivals[0]], datagram, latency_s)
            ):
                drops.append(drop)
        for drop in drops:
            self.drops.append(drop)
            if drop.counter:
                hardware.counters.increment(drop.port, **{drop.counter: 1})
        return drops

    def _deliver_multicast(self, port: int, datagram: Datagram, latency_s: float) -> list[Drop]:
        group = datagram.dgid, datagram.dlid
        members = [queue_pair for queue_pair in self._get_host(port).queue_pairs.values() if group in queue_pair.groups]
        return [
            drop
            for queue_pair in members
            if (drop := self._deliver_to_queue_pair(port, queue_pair, datagram, latency_s))
        ]

    def _deliver_unicast(self, port: int, datagram: Datagram, latency_s: float) -> Drop | None:
        if datagram.dest_qp != GSI_QP:
            queue_pair = self._get_host(port).queue_pairs.get(datagram.dest_qp)
            if queue_pair is None:
                return Drop(port, f"destination QP {datagram.dest_qp:#x} does not exist")
            return self._deliver_to_queue_pair(port, queue_pair, datagram, latency_s)
        if find_pkey_index(self._hardware.tables.get_pkey_table(port), datagram.pkey) is None:
            return self._record_pkey_violation(port, datagram)
        if datagram.q_key != GSI_Q_KEY:
            return self._record_q_key_violation(port, datagram, GSI_Q_KEY)
        if len(datagram.payload) < _MIN_MAD_SIZE:
            return Drop(port, f"MAD has {len(datagram.payload)} bytes, expected at least {_MIN_MAD_SIZE}")
        return self._schedule_delivery(port, latency_s, self._receive_gmp, (port, datagram))

    def _deliver_to_queue_pair(
        self, port: int, queue_pair: UdReceiver, datagram: Datagram, latency_s: float
    ) -> Drop | None:
        if not is_pkey_match(datagram.pkey, queue_pair.pkey):
            return self._record_pkey_violation(port, datagram)
        if datagram.q_key != queue_pair.q_key:
            return self._record_q_key_violation(port, datagram, queue_pair.q_key)
        return self._schedule_delivery(port, latency_s, queue_pair.deliver, datagram)

    def _schedule_delivery(
        self, port: int, latency_s: float, receive: Callable[..., None], packet: object
    ) -> Drop | None:
        is_delivered = self._link_model.transmit(latency_s, receive, packet)
        return None if is_delivered else Drop(port, "packet corrupted in transit (injected loss)", "receive_errors")

    def _receive_gmp(self, arguments: tuple[int, Datagram]) -> None:
        port, datagram = arguments
        mad = datagram.payload[:MAD_SIZE].ljust(MAD_SIZE, b"\0")
        handle_mad = _FIRMWARE_AGENTS.get(mad[_CLASS])
        if not handle_mad or mad[_METHOD] not in (Method.GET, Method.SET):
            self._get_host(port).receive(datagram)
        elif not self._sma.should_drop(port, mad[_METHOD], NONE):
            pkeys = self._hardware.tables.get_pkey_table(port)
            local_pkey = next((pkey for pkey in pkeys if is_pkey_match(datagram.pkey, pkey)), 0)
            self.send(port, datagram.build_reply(handle_mad(self._hardware, port, mad))._replace(pkey=local_pkey))

    def _record_pkey_violation(self, port: int, datagram: Datagram) -> Drop:
        self._increment_violation_counter(port, "p_key_violations")
        both_limited = datagram.pkey in self._hardware.tables.get_pkey_table(port) and datagram.pkey <= DEFAULT_PKEY
        cause = "sender and receiver are both limited members of" if both_limited else "the destination QP is not in"
        return Drop(port, f"{cause} partition {datagram.pkey & DEFAULT_PKEY:#06x}")

    def _record_q_key_violation(self, port: int, datagram: Datagram, expected: int) -> Drop:
        self._increment_violation_counter(port, "q_key_violations")
        return Drop(port, f"packet has Q_Key {datagram.q_key:#x}, expected {expected:#x}")

    def _increment_violation_counter(self, port: int, name: str) -> None:
        field = PortInfo.fields[name]
        info = self._hardware.get_port_info(port)
        field.put(info, min(field.get(info) + 1, 0xFFFF))
