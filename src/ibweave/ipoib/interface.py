"""An IPoIB interface: one partition on one port.

    IP address --ARP or neighbor discovery--> QPN and GID --PathRecord query--> LID and SL --> send ring

A TUN device does no address resolution, so it is done here, and the host's IP stack receives only IP packets.
"""

import asyncio
from collections.abc import Callable
from functools import lru_cache, partial
from ipaddress import ip_address

from ibweave.ipoib import frames
from ibweave.ipoib.ca_port import CaPort
from ibweave.ipoib.frames import ARP, FRAME_HEADER_SIZE, IPV4, IPV6, DiscoveryMessage, LinkAddress
from ibweave.ipoib.groups import GroupMemberships
from ibweave.ipoib.ip_settings import IpSettings
from ibweave.ipoib.resolver import MAX_ENTRIES, ResolverCache, UnresolvedError
from ibweave.ipoib.ring import SendRing
from ibweave.ipoib.sa_client import build_path_query
from ibweave.ipoib.statistics import InterfaceStatistics
from ibweave.sim.devices.hardware import PortEvent
from ibweave.sim.host.queue_pair import SendRequest
from ibweave.sim.network.link_model import MULTICAST_QP, Datagram
from ibweave.wire.rates import MTU_BYTES
from ibweave.wire.sa import PathRecord
from ibweave.wire.smp import FULL_MEMBER

REACHABLE_TIME_S = 30.0  # after this time, a neighbor that is still in use is probed again
PROBE_COUNT, PROBE_INTERVAL_S = 3, 1.0


class IpoibInterface:
    def __init__(self, ca_port: CaPort, partition: int) -> None:
        self.ca_port = ca_port
        self.partition = partition
        self.deliver: Callable[[bytes], None] = lambda packet: None
        self.on_link_change: Callable[[], None] = lambda: None  # called when `mtu` has changed
        self.mtu = 0  # 0 without a carrier
        self.statistics = statistics = InterfaceStatistics()
        self.queue_pair = ca_port.sim.create_queue_pair(ca_port.port, self._receive_datagram)
        self.ring = SendRing(
            self.queue_pair.post_send, self._build_zero_length_send, asyncio.get_running_loop().call_later, statistics
        )
        self.queue_pair.on_completion = lambda completion: self.ring.handle_completion(*completion)
        self.groups = GroupMemberships(ca_port, self.queue_pair, partition, statistics, self._apply_link_parameters)
        self.neighbors = ResolverCache(self._solicit_neighbor, statistics, REACHABLE_TIME_S)
        self.paths = ResolverCache(self._query_path, statistics)
        self.configure(IpSettings())
        ca_port.listeners.append(self._on_event)
        self._on_event(PortEvent.ACTIVE)

    @property
    def link_address(self) -> LinkAddress:
        return LinkAddress(self.queue_pair.qpn, self.queue_pair.gid)

    def configure(self, settings: IpSettings) -> None:
        self.settings = settings
        self._get_next_hop = lru_cache(MAX_ENTRIES)(partial(settings.get_next_hop, partition=self.partition))
        self.groups.set_desired_groups(settings.get_mgids(self.partition))

    def send(self, packet: bytes) -> None:
        if len(packet) > self.mtu:
            if self.mtu:
                self.statistics.dropped_as_too_long += 1
            else:
                self.statistics.dropped_without_carrier += 1
        elif len(packet) >= frames.IPV4_HEADER_SIZE and packet[0] >> 4 == 4:
            self._send_to_next_hop(packet[16:20], IPV4 + packet)
        elif len(packet) >= frames.IPV6_HEADER_SIZE and packet[0] >> 4 == 6:
            self._send_to_next_hop(packet[24:40], IPV6 + packet)
        else:
            self.statistics.malformed += 1

    def _send_to_next_hop(self, destination: bytes, frame: bytes) -> None:
        next_hop = self._get_next_hop(destination)
        if isinstance(next_hop, int):
            self.groups.resolve_and_send(
                next_hop, lambda group: self.ring.send(SendRequest(group.mlid, MULTICAST_QP, frame, group.sl, next_hop))
            )
        else:
            self.neighbors.resolve_and_send(next_hop, partial(self._send_unicast, frame))

    def _send_unicast(self, frame: bytes, neighbor: LinkAddress) -> None:
        self.paths.resolve_and_send(
            neighbor.gid, lambda path: self.ring.send(SendRequest(path[0], neighbor.qpn, frame, path[1]))
        )

    def _build_zero_length_send(self) -> SendRequest:
        """Return a zero-length send to the local queue pair, so that it uses no link."""
        return SendRequest(self.ca_port.port_info.lid, self.queue_pair.qpn, b"")

    async def _query_path(self, gid: int) -> tuple[int, int]:
        """Return the DLID and SL of the path to `gid`."""
        path = PathRecord(
            await self.ca_port.query_sa(build_path_query(self.queue_pair.gid, gid, self.partition | FULL_MEMBER))
        )
        return path.dlid, path.sl

    async def _solicit_neighbor(self, neighbor: bytes) -> LinkAddress:
        """Probe the cached address by unicast, then probe by multicast. A reply cancels this via `set_value`."""
        cached_address = self.neighbors.get_cached(neighbor)
        for link_address in ([cached_address] * PROBE_COUNT if cached_address else []) + [None] * PROBE_COUNT:
            if source := self.settings.select_source_address(neighbor):
                self._send_discovery(DiscoveryMessage(True, source, self.link_address, neighbor), link_address)
            await asyncio.sleep(PROBE_INTERVAL_S)
        raise UnresolvedError(f"no ARP or neighbor discovery reply from {ip_address(neighbor)}")

    def _send_discovery(self, message: DiscoveryMessage, link_address: LinkAddress | None) -> None:
        if link_address:
            self._send_unicast(message.build_frame(link_address), link_address)
        else:
            self._send_to_next_hop(frames.get_discovery_group(message.target), message.build_frame(None))

    def _receive_datagram(self, datagram: Datagram) -> None:
        frame = datagram.payload
        if not frame or (datagram.dgid and (datagram.source_qp, datagram.sgid) == self.link_address):
            return  # a looped-back zero-length send or multicast
        self.statistics.received += 1
        frame_type = frame[:2] + b"\0\0"
        packet = frame[FRAME_HEADER_SIZE:]
        if frame_type == IPV4:
            self.deliver(packet)
        elif frame_type == IPV6:
            if message := frames.parse_neighbor_discovery(packet):
                self._handle_discovery(message)
            else:
                self.deliver(packet)
        elif frame_type == ARP and (message := frames.parse_arp(packet)):
            self._handle_discovery(message)
        else:
            self.statistics.malformed += 1

    def _handle_discovery(self, message: DiscoveryMessage) -> None:
        is_local_target = message.target in self.settings.packed_addresses
        if is_local_target or self.neighbors.get_cached(message.sender):
            self.neighbors.set_value(message.sender, message.link_address)
        if is_local_target and message.is_request:
            self._send_discovery(
                DiscoveryMessage(False, message.target, self.link_address, message.sender), message.link_address
            )

    def _on_event(self, event: PortEvent) -> None:
        pkey_index = self.ca_port.get_pkey_index(self.partition)
        if pkey_index is None or not self.ca_port.is_active:
            self.groups.stop()
            self.neighbors.clear()
            self.paths.clear()
        elif event != PortEvent.SM_CHANGED:  # a new master SM requests rejoins with ClientReregister
            self.queue_pair.pkey_index = pkey_index
            self.queue_pair.open()
            self.groups.start()
            self.paths.mark_all_stale()

    def _apply_link_parameters(self) -> None:
        previous_mtu = self.mtu
        self.mtu = 0
        if group := self.groups.broadcast:
            self.mtu = MTU_BYTES[group.mtu] - FRAME_HEADER_SIZE
            self.queue_pair.q_key = group.q_key
        if self.mtu != previous_mtu:
            self.on_link_change()
