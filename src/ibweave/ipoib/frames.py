"""IPoIB frame formats (RFC 4391). IP addresses are packed, as 4 or 16 bytes."""

import struct
from ipaddress import IPv6Address
from typing import NamedTuple

from ibweave.config.partitions import StaticGroup

# The header of every frame: an EtherType and two reserved bytes.
IPV4, ARP, IPV6 = b"\x08\x00\0\0", b"\x08\x06\0\0", b"\x86\xdd\0\0"
FRAME_HEADER_SIZE = 4
IPV4_HEADER_SIZE, IPV6_HEADER_SIZE = 20, 40
IPV4_BROADCAST = b"\xff" * 4
IPV4_ALL_HOSTS = bytes([224, 0, 0, 1])
IPV6_ALL_NODES = IPv6Address("ff02::1").packed

_ARP = struct.Struct(">6sH20s4s20s4s")  # prefix, operation, sender's link and IP address, target's
_ARP_PREFIX = struct.pack(">H2sBB", 32, IPV4[:2], 20, 4)  # InfiniBand, IPv4, and the sizes of their addresses
_ARP_REQUEST, _ARP_REPLY = 1, 2

_IPV6 = struct.Struct(">IHBB16s16s")  # version, length, next header, hop limit, source, destination
_DISCOVERY = struct.Struct(">BxHB3x16s2s2x20s")  # type, checksum, flags, target, option, padding, link address
_ICMPV6, _ND_HOP_LIMIT = 58, 255
_SOLICITATION, _ADVERTISEMENT = 135, 136
_OPTIONS = {_SOLICITATION: b"\x01\x03", _ADVERTISEMENT: b"\x02\x03"}  # source or target link address, 24 bytes
_SOLICITED_OVERRIDE = 0x60
_SOLICITED_NODE = IPv6Address("ff02::1:ff00:0").packed[:13]


class LinkAddress(NamedTuple):
    """The 20-byte link-layer address: flags, QPN and GID. It has no LID, which requires a PathRecord query."""

    qpn: int
    gid: int

    @classmethod
    def from_bytes(cls, data: bytes) -> LinkAddress:
        return cls(int.from_bytes(data[1:4]), int.from_bytes(data[4:]))

    def pack(self) -> bytes:
        return self.qpn.to_bytes(4) + self.gid.to_bytes(16)


class DiscoveryMessage(NamedTuple):
    """An ARP or neighbor discovery message from `sender` at `link_address`: a request for, or reply to, `target`."""

    is_request: bool
    sender: bytes
    link_address: LinkAddress
    target: bytes

    def build_frame(self, target_link_address: LinkAddress | None) -> bytes:
        """Return the frame, addressed to `target_link_address` or, if that is None, to the target's group."""
        if len(self.sender) == 4:
            operation = _ARP_REQUEST if self.is_request else _ARP_REPLY
            packed_target = target_link_address.pack() if target_link_address else b""
            return ARP + _ARP.pack(
                _ARP_PREFIX, operation, self.link_address.pack(), self.sender, packed_target, self.target
            )
        if self.is_request:
            icmp_type, flags, target_field = _SOLICITATION, 0, self.target
        else:
            icmp_type, flags, target_field = _ADVERTISEMENT, _SOLICITED_OVERRIDE, self.sender
        destination = self.target if target_link_address else get_discovery_group(self.target)
        body_fields = flags, target_field, _OPTIONS[icmp_type], self.link_address.pack()
        checksum = _compute_icmpv6_checksum(self.sender + destination, _DISCOVERY.pack(icmp_type, 0, *body_fields))
        header = _IPV6.pack(6 << 28, _DISCOVERY.size, _ICMPV6, _ND_HOP_LIMIT, self.sender, destination)
        return IPV6 + header + _DISCOVERY.pack(icmp_type, checksum, *body_fields)


def parse_arp(packet: bytes) -> DiscoveryMessage | None:
    if len(packet) < _ARP.size:
        return None
    prefix, operation, link_address, sender, _, target = _ARP.unpack_from(packet)
    if prefix != _ARP_PREFIX or operation not in (_ARP_REQUEST, _ARP_REPLY):
        return None
    return DiscoveryMessage(operation == _ARP_REQUEST, sender, LinkAddress.from_bytes(link_address), target)


def parse_neighbor_discovery(packet: bytes) -> DiscoveryMessage | None:
    """Return None unless `packet` is a valid neighbor solicitation or advertisement."""
    if len(packet) != _IPV6.size + _DISCOVERY.size:
        return None
    _, _, protocol, hop_limit, source, destination = _IPV6.unpack_from(packet)
    icmp_type, _, _, target_field, option, link_address = _DISCOVERY.unpack_from(packet, _IPV6.size)
    if (protocol, hop_limit, option) != (_ICMPV6, _ND_HOP_LIMIT, _OPTIONS.get(icmp_type)):
        return None
    if _compute_icmpv6_checksum(source + destination, packet[_IPV6.size :]):
        return None
    if icmp_type == _SOLICITATION:
        return DiscoveryMessage(True, source, LinkAddress.from_bytes(link_address), target_field)
    return DiscoveryMessage(False, target_field, LinkAddress.from_bytes(link_address), destination)


def _compute_icmpv6_checksum(addresses: bytes, message: bytes) -> int:
    """The ones' complement sum of 16-bit words equals the whole integer modulo 0xffff."""
    return -(int.from_bytes(addresses + message) + len(message) + _ICMPV6) % 0xFFFF


def get_discovery_group(address: bytes) -> bytes:
    """Return the broadcast (IPv4) or solicited-node (IPv6) address for resolving `address`."""
    return IPV4_BROADCAST if len(address) == 4 else _SOLICITED_NODE + address[13:]


def compute_mgid(group: bytes, pkey: int) -> int:
    """Return the MGID of an IP multicast address, or of the IPv4 broadcast address."""
    broadcast = StaticGroup.create_broadcast(pkey).mgid.to_bytes(16)
    if group == IPV4_BROADCAST:
        return int.from_bytes(broadcast)
    if len(group) == 4:
        return int.from_bytes(broadcast[:12] + bytes([group[0] & 0xF]) + group[1:])
    return int.from_bytes(broadcast[:2] + b"\x60\x1b" + broadcast[4:6] + group[6:])
