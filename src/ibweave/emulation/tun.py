"""A host's IPoIB interfaces as TUN devices in its network namespace.

A TUN device does not report the addresses, routes and groups of its IP stack, so they are read from the namespace
after each rtnetlink notification and each outgoing IGMP or MLD report.
"""

import asyncio
import fcntl
import os
import socket
import struct
from contextlib import suppress
from functools import partial
from ipaddress import ip_address, ip_interface, ip_network
from typing import Any

from ibweave.emulation.namespaces import Namespaces
from ibweave.ipoib.interface import IpoibInterface
from ibweave.ipoib.ip_settings import IpRoute, IpSettings

READ_BATCH_SIZE = 48  # packets read from one device per callback
QUEUE_LENGTH = 4096  # holds a TCP window, so that packets are lost only in the fabric
MAX_PACKET_SIZE = 4096
MIN_IPV6_MTU = 1280

_TUNSETCARRIER = 0x400454E2
_IGMP, _HOP_BY_HOP = 2, 0  # MLD is almost the only user of the hop-by-hop header


class TunHost:
    def __init__(self, namespaces: Namespaces, name: str, interfaces: dict[str, IpoibInterface]) -> None:
        """`interfaces` is keyed by device name. Their settings provide the devices' initial addresses."""
        self._namespaces = namespaces
        self._name = name
        self._interfaces = interfaces
        self._loop = asyncio.get_running_loop()
        self._mtus: dict[str, int] = {}  # by device: the last MTU set
        self._changed = asyncio.Event()

    async def open(self) -> None:
        """Create the namespace and its devices. The descriptors stay open until this process exits."""
        netlink_socket = await self._namespaces.add_host(self._name)
        commands = ["link set lo up"]
        for name, interface in self._interfaces.items():
            device = await self._namespaces.add_device(self._name, name)
            interface.deliver = partial(_write_packet, device)
            interface.on_link_change = partial(self._on_link_change, device, interface)
            self._loop.add_reader(device, self._read_packets, device, interface)
            _set_carrier(device, interface)
            commands += [f"link set {name} addrgenmode none", f"link set {name} txqueuelen {QUEUE_LENGTH} up"]
            commands += [
                f"address add {address} dev {name}"
                for address in interface.settings.addresses
                if address.version == 4 or not 0 < interface.mtu < MIN_IPV6_MTU
            ]
        await self._sync_settings(*commands)
        self._loop.add_reader(netlink_socket, self._read_netlink, netlink_socket)

    async def sync_settings_forever(self) -> None:
        """Synchronize the settings after each change, until cancelled."""
        while await self._changed.wait():
            self._changed.clear()
            await self._sync_settings()

    async def _sync_settings(self, *commands: str) -> None:
        mtus = {name: interface.mtu for name, interface in self._interfaces.items() if interface.mtu}
        mtu_commands = [f"link set {name} mtu {mtu}" for name, mtu in mtus.items() if mtu != self._mtus.get(name)]
        self._mtus |= mtus
        queries = "address", "maddress", "route show table all"
        addresses, groups, routes = await self._namespaces.run_ip(self._name, *commands, *mtu_commands, *queries)
        for name, interface in self._interfaces.items():
            interface.configure(_parse_settings(name, addresses, groups, routes))

    def _read_packets(self, device: int, interface: IpoibInterface) -> None:
        try:
            for _ in range(READ_BATCH_SIZE):
                packet = os.read(device, MAX_PACKET_SIZE)
                is_membership_report = packet[9] == _IGMP if packet[0] >> 4 == 4 else packet[6] == _HOP_BY_HOP
                if is_membership_report:
                    self._changed.set()
                interface.send(packet)
        except BlockingIOError:
            pass
        except OSError:  # the device was deleted
            self._loop.remove_reader(device)
            self._interfaces = {
                name: candidate for name, candidate in self._interfaces.items() if candidate is not interface
            }

    def _read_netlink(self, netlink_socket: socket.socket) -> None:
        with suppress(OSError):  # ENOBUFS (lost notifications) also indicates a change
            netlink_socket.recv(1, socket.MSG_DONTWAIT)
        self._changed.set()

    def _on_link_change(self, device: int, interface: IpoibInterface) -> None:
        with suppress(OSError):
            _set_carrier(device, interface)
        self._changed.set()


def _set_carrier(device: int, interface: IpoibInterface) -> None:
    fcntl.ioctl(device, _TUNSETCARRIER, struct.pack("i", interface.mtu != 0))


def _write_packet(device: int, packet: bytes) -> None:
    try:  # noqa: SIM105 - this runs for every packet
        os.write(device, packet)
    except OSError:  # the device is down, or the packet is not IP
        pass


def _parse_settings(device: str, addresses: list[Any], groups: list[Any], routes: list[Any]) -> IpSettings:
    """Return the settings of `device` from the `ip -json` output for the whole namespace."""
    address_entries = [entry for link in addresses if link["ifname"] == device for entry in link["addr_info"]]
    joined = [entry["address"] for link in groups if link["ifname"] == device for entry in link["maddr"]]
    return IpSettings(
        tuple(ip_interface(f"{entry['local']}/{entry['prefixlen']}") for entry in address_entries),
        frozenset(ip_address(group).packed for group in joined if not group.startswith("ff01:")),  # interface-local
        tuple(
            _parse_route(route["dst"], route.get("gateway"))
            for route in routes
            if route.get("dev") == device and "table" not in route and (route["dst"] != "default" or "gateway" in route)
        ),
    )


def _parse_route(destination: str, gateway: str | None) -> IpRoute:
    default_network = "::/0" if ":" in (gateway or "") else "0.0.0.0/0"
    network = ip_network(default_network if destination == "default" else destination)
    return IpRoute(network, ip_address(gateway).packed if gateway else None)
