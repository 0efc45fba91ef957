"""Selection, names, interfaces and addresses of the lab's hosts.

The Nth CA port of the fabric has host number N in the IP network of each of its partitions. The default partition
has 10.0.0.0/16, and the others 10.1.0.0/16 and up; in IPv6 each has fd00:PKEY::/64.
"""

import re
from collections.abc import Iterable, Sequence
from ipaddress import IPv4Address, IPv4Interface, IPv6Interface

import numpy as np

from ibweave.fabric.model import Fabric
from ibweave.fabric.name_lookup import NodeNameIndex, find_port, get_short_name, split_names
from ibweave.ipoib.ca_port import CaPort
from ibweave.ipoib.connectivity_diagnosis import get_shared_partitions
from ibweave.ipoib.interface import IpoibInterface
from ibweave.ipoib.ip_settings import IpSettings
from ibweave.sim.simulator import Simulator
from ibweave.util.errors import OperatorError
from ibweave.wire.smp import DEFAULT_PKEY, FULL_MEMBER

DEFAULT_HOST_COUNT, MAX_HOSTS = 32, 256
MAX_PARTITIONS = 256
_UNIVERSAL_BIT = 2 << 56  # of an IPv6 interface identifier


class LabHost:
    def __init__(self, name: str, ca_port: CaPort, networks: list[int]) -> None:
        """`networks` are the partitions, in the order of their IPv4 networks."""
        self.name = name
        self.ca_port = ca_port
        self.interfaces: dict[str, IpoibInterface] = {}  # by device name
        fabric = ca_port.sim.fabric
        host_number = int(np.searchsorted(fabric.get_ca_ports(), ca_port.port)) + 1
        for partition in ca_port.partitions:
            interface = IpoibInterface(ca_port, partition)
            addresses = (
                IPv4Interface((int(IPv4Address(f"10.{networks.index(partition)}.0.0")) + host_number, 16)),
                IPv6Interface(f"fd00:{partition:x}::{host_number:x}/64"),
                IPv6Interface((0xFE80 << 112 | int(fabric.port_guid[ca_port.port]) | _UNIVERSAL_BIT, 64)),
            )
            interface.configure(IpSettings(addresses))
            self.interfaces[f"ib0.{partition | FULL_MEMBER:04x}" if self.interfaces else "ib0"] = interface

    def find_interface(self, partition: int) -> IpoibInterface | None:
        return next((interface for interface in self.interfaces.values() if interface.partition == partition), None)


def select_host_ports(fabric: Fabric, names: Iterable[str]) -> list[int]:
    """Return the ports in `names` or, if it is empty, up to DEFAULT_HOST_COUNT evenly spaced CA ports."""
    name_index = NodeNameIndex(fabric)
    host_names = [name for host_list in names for name in split_names(fabric, host_list, name_index)]
    ports = list(dict.fromkeys(find_port(fabric, name, name_index) for name in host_names))
    ca_ports = fabric.get_ca_ports()
    if invalid_ports := [port for port in ports if port not in ca_ports]:
        raise OperatorError(f"{fabric.format_port(invalid_ports[0])} is not a linked CA port", "Specify a host")
    if len(ports) > MAX_HOSTS:
        raise OperatorError(f"Host count {len(ports):,} exceeds the lab's limit", f"Specify at most {MAX_HOSTS}")
    if not len(ca_ports):
        raise OperatorError("The fabric has no CA ports", "Specify a fabric with at least one host")
    return (
        ports
        or ca_ports[np.linspace(0, len(ca_ports) - 1, min(len(ca_ports), DEFAULT_HOST_COUNT)).astype(int)].tolist()
    )


def start_hosts(sim: Simulator, ports: Sequence[int]) -> list[LabHost]:
    """Create a host for each of `ports`, with one interface per partition in the port's current PKey table."""
    ca_ports = [CaPort(sim, port) for port in ports]
    networks = [DEFAULT_PKEY, *sorted({pkey for ca_port in ca_ports for pkey in ca_port.partitions} - {DEFAULT_PKEY})]
    if len(networks) > MAX_PARTITIONS:
        raise OperatorError(f"The hosts are in more than {MAX_PARTITIONS} partitions", "Choose fewer with --host")
    hosts: dict[str, LabHost] = {}
    for ca_port in ca_ports:
        name = _make_host_name(sim.fabric, ca_port.port)
        while name in hosts or name == "localhost":
            name += f"-{ca_port.port}"
        hosts[name] = LabHost(name, ca_port, networks)
    return list(hosts.values())


def _make_host_name(fabric: Fabric, port: int) -> str:
    """Return a name derived from the NodeDescription that is safe in a path, in /etc/hosts and in a script."""
    words = re.findall(r"[a-z0-9]+", get_short_name(fabric.format_node(fabric.port_node[port])).lower())
    name = "-".join(words)[:40]
    return name if name[:1].isalpha() else f"host{name}"


def format_hosts_file(hosts: Iterable[LabHost]) -> str:
    """Return the lab's /etc/hosts. `host3` is that host's ib0, and `host3.8010` its interface in partition 0x0010."""
    lines = ["127.0.0.1 localhost", "::1 localhost"]
    for host in hosts:
        for device, interface in host.interfaces.items():
            qualified_name = f"{host.name}.{interface.partition | FULL_MEMBER:04x}"
            names = [host.name, qualified_name] if device == "ib0" else [qualified_name]
            lines += [
                f"{address.ip} {' '.join(names)}"
                for address in interface.settings.addresses
                if not address.is_link_local
            ]
    return "\n".join([*lines, ""])


def select_interface_pair(source: LabHost, destination: LabHost) -> tuple[IpoibInterface, IpoibInterface]:
    """Return an interface of each host in one partition, preferring matching PKeys, then a carrier on both."""
    permitted = get_shared_partitions(source.ca_port, destination.ca_port)
    pairs = [
        (local, remote)
        for local in source.interfaces.values()
        if (remote := destination.find_interface(local.partition))
    ]
    if not pairs:
        raise OperatorError(f"{source.name} and {destination.name} share no partition", "Add both to one partition")
    return max(
        pairs,
        key=lambda interface_pair: (
            interface_pair[0].partition in permitted,
            all(interface.mtu for interface in interface_pair),
        ),
    )
