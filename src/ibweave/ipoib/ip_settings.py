"""The addresses, groups and routes of one interface, and next-hop and source address selection."""

from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Interface, IPv6Network, ip_address
from typing import NamedTuple

from ibweave.ipoib.frames import IPV4_ALL_HOSTS, IPV4_BROADCAST, IPV6_ALL_NODES, compute_mgid, get_discovery_group

Address = IPv4Interface | IPv6Interface


class IpRoute(NamedTuple):
    network: IPv4Network | IPv6Network
    gateway: bytes | None


@dataclass(frozen=True)
class IpSettings:
    addresses: tuple[Address, ...] = ()
    groups: frozenset[bytes] = frozenset()
    routes: tuple[IpRoute, ...] = ()

    @cached_property
    def packed_addresses(self) -> frozenset[bytes]:
        return frozenset(address.packed for address in self.addresses)

    def get_mgids(self, partition: int) -> frozenset[int]:
        """Return the MGIDs to join, other than the broadcast group's."""
        groups = {IPV4_ALL_HOSTS if len(address) == 4 else IPV6_ALL_NODES for address in self.packed_addresses}
        groups |= self.groups | {
            get_discovery_group(address) for address in self.packed_addresses if len(address) == 16
        }
        return frozenset(compute_mgid(group, partition) for group in groups)

    def get_next_hop(self, destination: bytes, partition: int) -> bytes | int:
        """Return the next hop for `destination`: a neighbor's IP address, or a group's MGID."""
        target = ip_address(destination)
        if target.is_multicast or destination == IPV4_BROADCAST:
            return compute_mgid(destination, partition)
        networks = [address.network for address in self.addresses if address.network.num_addresses > 2]
        if isinstance(target, IPv4Address) and any(target == network.broadcast_address for network in networks):
            return compute_mgid(IPV4_BROADCAST, partition)
        matches = [route for route in self.routes if target in route.network]
        best_route = max(matches, key=lambda route: route.network.prefixlen, default=None)
        return (best_route and best_route.gateway) or destination

    def select_source_address(self, neighbor: bytes) -> bytes | None:
        """Return a local address on the network of `neighbor`, else any of the same IP version, else None."""
        target = ip_address(neighbor)
        candidates = [address for address in self.addresses if address.version == target.version]
        return max(candidates, key=lambda address: target in address.network).packed if candidates else None
