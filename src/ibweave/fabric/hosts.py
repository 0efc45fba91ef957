"""Hosts and their rails. The CAs whose descriptions start with the same host name are one host."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.util.arrays import Ints
from ibweave.util.formatting import pad_numbers
from ibweave.wire.smp import NodeInfo, NodeType

# A NodeDescription is untrusted input, and these names become arguments of ssh.
_HOST_NAME = re.compile(r"([A-Za-z0-9][A-Za-z0-9._-]*)(?: .*)?")
_VENDOR_DEFAULT = re.compile(r"Mellanox Technologies|^QLogic Infiniband|^Intel Infiniband", re.IGNORECASE)
# Default names of operating systems, a device name that follows an empty host name, and a GUID.
_PLACEHOLDER = re.compile(
    r"(?:localhost\d*|none|unknown|linux|ubuntu|debian|fedora)(?:\..*)?|mlx\d_\w+|hca-\d+|0x[0-9a-f]+", re.IGNORECASE
)


def parse_host_name(description: str) -> str | None:
    """Return the first word of `description`, or None if that is a placeholder that many machines may share."""
    match = _HOST_NAME.fullmatch(description)
    if not match or _PLACEHOLDER.fullmatch(match[1]) or _VENDOR_DEFAULT.search(description):
        return None
    return match[1]


def group_nodes_by_host(fabric: Fabric) -> dict[str, list[int]]:
    """Return each host's CAs, sorted by description, by lowercase host name."""
    nodes = np.flatnonzero(NodeInfo.node_type.get_column(fabric.node_info) == NodeType.CA).tolist()
    nodes_by_host = defaultdict(list)
    for node in sorted(nodes, key=lambda node: pad_numbers(fabric.format_node(node))):
        if name := parse_host_name(fabric.format_node(node)):
            nodes_by_host[name.lower()].append(node)
    return dict(nodes_by_host)


def get_rails(fabric: Fabric, nodes: Sequence[int]) -> Ints:
    """Return the ports of a host's `nodes` that have been discovered, whether or not they are up."""
    ports = fabric.get_node_ports(np.array(nodes, np.int64))
    return np.extract(fabric.port_guid[ports] != 0, ports)


def align_rails(fabric: Fabric, hosts: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return the ports of `hosts` with NONE for each missing rail, so that equal indexes are the same rail.

    Rails are matched by device name and port number. A host whose devices are named differently keeps its order.
    """
    port_by_device = [{_get_device(fabric, port): port for port in ports} for ports in hosts]
    devices = max(port_by_device, key=len, default={}).keys()
    return [
        [host.get(device, NONE) for device in devices]
        if len(host) == len(ports) and host.keys() <= devices
        else [*ports, *[NONE] * (len(devices) - len(ports))]
        for host, ports in zip(port_by_device, hosts, strict=True)
    ]


def _get_device(fabric: Fabric, port: int) -> tuple[str, int]:
    return fabric.format_node(fabric.port_node[port]).partition(" ")[2], int(fabric.port_number[port])
