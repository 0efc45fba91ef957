"""Builds a `Fabric` from node names and links, equal to what discovery would find with every link Active.

builder = Builder()
builder.add_ca("storage", ports=2, mtu=2048)
builder.add_switch("leaf")
builder.add_link("storage", "leaf")
builder.add_link("storage", "leaf", rate="1xSDR", remote_port_number=7)
fabric = builder.build()
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ibweave.fabric.device_defaults import build_port_info_rows, build_switch_info_rows
from ibweave.fabric.model import NONE, Fabric
from ibweave.util.arrays import Ints
from ibweave.util.errors import OperatorError
from ibweave.wire.mad import MAX_UNICAST_LID
from ibweave.wire.rates import LANES, MTU_BYTES, SPEED_CODES, VL_COUNT
from ibweave.wire.smp import DATA_SIZE, NodeInfo, NodeType, PortInfo

MAX_NODES = 0xFFFF  # more than a subnet can address, so that LID exhaustion can be simulated
MAX_SWITCHES = 10_000  # LFTs grow with switches times LIDs; a fat tree that uses every LID has about 4,000
MAX_PORTS = 254
MAX_TOTAL_PORTS = 1_000_000  # three times as many as that fat tree has
DEFAULT_LINK_RATE = "4xEDR"
MELLANOX_VENDOR_ID = 0x2C9

_SIZE_REMEDY = "Describe a single subnet within that limit"
_FIRST_GUID = {
    NodeType.SWITCH: 0x0002C902_00000000,
    NodeType.CA: 0x0002C903_00000000,
    NodeType.ROUTER: 0x0002C904_00000000,
}
_WIDTH_CODES = {lanes: code for code, lanes in LANES.items()}
_MTU_CODES = {size: code for code, size in MTU_BYTES.items()}
_VL_CODES = {count: code for code, count in VL_COUNT.items()}


@dataclass(slots=True)
class Node:
    index: int
    node_type: NodeType
    description: str
    guid: int = 0  # 0 assigns the next GUID of a sequence
    ports: int = 0  # NumPorts; increased to the highest linked port number
    system_guid: int = 0
    vendor_id: int = MELLANOX_VENDOR_ID
    device_id: int = 0
    enhanced: bool = False  # whether a switch has an enhanced port 0
    mtu: int = 4096
    vls: int = 8
    port_guids: dict[int, int] = field(default_factory=dict)  # by port number; default: node GUID plus port number
    last_linked_port: int = 0


class Link(NamedTuple):
    local: Node
    local_port_number: int
    remote: Node
    remote_port_number: int
    width: int
    speed: int


@cache
def parse_link_rate(text: str) -> tuple[int, int]:
    """Return the width and speed codes of `text`, such as `4xHDR`. PortInfo reports the vendor speed FDR10 as QDR."""
    lanes, _, speed = re.sub("FDR10$", "QDR", text.upper()).partition("X")
    try:
        return _WIDTH_CODES[int(lanes)], SPEED_CODES[speed]
    except KeyError, ValueError:
        remedy = f"Use 1x, 2x, 4x, 8x or 12x followed by one of {', '.join(SPEED_CODES)}"
        raise OperatorError(f"{text!r} is not a valid link width and speed", remedy) from None


class Builder:
    def __init__(self, default_link_rate: str = DEFAULT_LINK_RATE) -> None:
        self.default_link_rate = default_link_rate
        self.nodes: dict[str, Node] = {}
        self.links: list[Link] = []
        self.origin: tuple[Node, int] | None = None  # default: the first linked CA port
        self._switch_count = 0

    def add_node(self, name: str, node_type: NodeType, **node_fields: Any) -> Node:
        """Return the node called `name`, creating it if necessary. `node_fields` are fields of `Node`."""
        if name not in self.nodes:
            if len(self.nodes) == MAX_NODES:
                raise OperatorError(f"The fabric has over {MAX_NODES:,} nodes", "A subnet has only 49,151 LIDs")
            if node_type == NodeType.SWITCH:
                self._switch_count += 1
            if self._switch_count > MAX_SWITCHES:
                raise OperatorError(f"The fabric has over {MAX_SWITCHES:,} switches", _SIZE_REMEDY)
            self.nodes[name] = Node(len(self.nodes), node_type, **{"description": name, **node_fields})
        return self.nodes[name]

    def add_switch(self, name: str, **node_fields: Any) -> Node:
        return self.add_node(name, NodeType.SWITCH, **node_fields)

    def add_ca(self, name: str, **node_fields: Any) -> Node:
        return self.add_node(name, NodeType.CA, **node_fields)

    def add_router(self, name: str, **node_fields: Any) -> Node:
        return self.add_node(name, NodeType.ROUTER, **node_fields)

    def add_link(
        self, local: str, remote: str, rate: str = "", local_port_number: int = 0, remote_port_number: int = 0
    ) -> None:
        """Link two nodes, by default at the port after each node's last linked port. Unknown names become switches."""
        local_node = self.nodes.get(local) or self.add_switch(local)
        remote_node = self.nodes.get(remote) or self.add_switch(remote)
        port_numbers = _allocate_port(local_node, local_port_number), _allocate_port(remote_node, remote_port_number)
        self.links.append(
            Link(
                local_node,
                port_numbers[0],
                remote_node,
                port_numbers[1],
                *parse_link_rate(rate or self.default_link_rate),
            )
        )
        _check_port_count(2 * len(self.links))

    def build(self) -> Fabric:
        nodes = list(self.nodes.values())
        fabric = Fabric()
        _check_port_count(sum(node.ports for node in nodes))
        _assign_guids(nodes)
        _add_nodes(fabric, nodes)
        link_table = np.array(
            [
                (
                    link.local.index,
                    link.local_port_number,
                    link.remote.index,
                    link.remote_port_number,
                    link.width,
                    link.speed,
                )
                for link in self.links
            ],
            np.int64,
        ).reshape(-1, 6)
        local_ports = fabric.first_port[link_table[:, 0]] + link_table[:, 1]
        remote_ports = fabric.first_port[link_table[:, 2]] + link_table[:, 3]
        fabric.connect_ports(local_ports, remote_ports)
        fabric.present = fabric.is_switch_port(np.arange(fabric.port_count)) | (fabric.peer != NONE)
        assign_sequential_lids(fabric)

        width, speed = (np.full(fabric.port_count, code) for code in parse_link_rate(self.default_link_rate))
        width[local_ports], speed[local_ports] = width[remote_ports], speed[remote_ports] = (
            link_table[:, 4],
            link_table[:, 5],
        )
        mtu = np.array([_MTU_CODES[node.mtu] for node in nodes])[fabric.port_node]
        vls = np.array([_VL_CODES[node.vls] for node in nodes])[fabric.port_node]
        fabric.port_info = build_port_info_rows(fabric, width, speed, mtu, vls)
        PortInfo.lid.set_column(fabric.port_info, fabric.lid)
        fabric.switch_info[fabric.switches] = build_switch_info_rows([nodes[n].enhanced for n in fabric.switches])
        fabric.origin = self._select_origin_port(fabric)
        return fabric

    def _select_origin_port(self, fabric: Fabric) -> int:
        if self.origin and fabric.present[port := fabric.first_port[self.origin[0].index] + self.origin[1]]:
            return int(port)
        # A switch's aggregation node is a CA, but cannot run an SM.
        ca_ports = (
            port for port in fabric.get_ca_ports() if "Aggregation" not in fabric.format_node(fabric.port_node[port])
        )
        return int(next(ca_ports, fabric.get_end_ports()[0]))


def _check_port_count(port_count: int) -> None:
    if port_count > MAX_TOTAL_PORTS:
        raise OperatorError(f"The fabric has over {MAX_TOTAL_PORTS:,} ports", _SIZE_REMEDY)


def _allocate_port(node: Node, port_number: int) -> int:
    port_number = node.last_linked_port = port_number or node.last_linked_port + 1
    if port_number > MAX_PORTS:
        raise OperatorError(f"{node.description} would need more than {MAX_PORTS} ports", "Reduce its number of links")
    node.ports = max(node.ports, port_number)
    return port_number


def _assign_guids(nodes: list[Node]) -> None:
    used_guid_counts: Counter[NodeType] = Counter()
    for node in nodes:
        node.ports = max(node.ports, 1)
        if node.node_type == NodeType.SWITCH:
            used_guid_counts[node.node_type] += 1
            node.guid = node.guid or _FIRST_GUID[node.node_type] + used_guid_counts[node.node_type]
        else:
            node.guid = node.guid or _FIRST_GUID[node.node_type] + used_guid_counts[node.node_type] + 2
            used_guid_counts[node.node_type] += node.ports + 1


def _add_nodes(fabric: Fabric, nodes: list[Node]) -> None:
    guids = np.array([node.guid for node in nodes], np.uint64)
    is_switch = np.array([node.node_type == NodeType.SWITCH for node in nodes])
    rows = NodeInfo.pack_rows(
        len(nodes),
        base_version=1,
        class_version=1,
        node_type=[node.node_type for node in nodes],
        port_count=[node.ports for node in nodes],
        system_guid=np.array([node.system_guid or node.guid for node in nodes], np.uint64),
        node_guid=guids,
        partition_cap=np.where(is_switch, 8, 128),
        device_id=[node.device_id for node in nodes],
        local_port=~is_switch,
        vendor_id=[node.vendor_id for node in nodes],
    )
    fabric.add_nodes(rows)
    descriptions = np.array([node.description.encode() for node in nodes], f"S{DATA_SIZE}")
    fabric.description = descriptions.view(np.uint8).reshape(-1, DATA_SIZE)

    has_guid = is_switch[fabric.port_node] == (fabric.port_number == 0)
    fabric.port_guid = (guids[fabric.port_node] + fabric.port_number.astype(np.uint64)) * has_guid
    for node in nodes:
        for port_number, guid in node.port_guids.items():
            fabric.port_guid[fabric.first_port[node.index] + port_number] = guid
    NodeInfo.port_guid.set_column(fabric.node_info, fabric.port_guid[fabric.first_port + ~is_switch])


def assign_sequential_lids(fabric: Fabric) -> None:
    end_ports: Ints = fabric.get_end_ports()
    if not len(end_ports):
        raise OperatorError("The fabric has no switch and no link", "Add a switch or a link")
    end_ports = end_ports[:MAX_UNICAST_LID]
    fabric.lid[:] = 0
    fabric.lid[end_ports] = 1 + np.arange(len(end_ports))
    PortInfo.lid.set_column(fabric.port_info, fabric.lid)
