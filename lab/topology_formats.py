"""Writes a fabric in the format of each tool whose output ibweave reads, for tests and benchmarks."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from ibweave.fabric.formats.writer import generate_topology_lines
from ibweave.fabric.model import NONE, Fabric
from ibweave.wire.rates import LANE_GBPS, LANES, SPEED_NAMES
from ibweave.wire.smp import PortInfo

_SIGNALING_GBPS = {
    "SDR": 2.5, "DDR": 5.0, "QDR": 10.0, "FDR": 14.0625, "EDR": 25.78125, "HDR": 53.125, "NDR": 106.25, "XDR": 212.5,
}  # fmt: skip
_IBDM_SPEED_CODES = {"SDR": 1, "DDR": 2, "QDR": 4, "FDR": 256, "EDR": 512, "HDR": 1024, "NDR": 2048, "XDR": 1 << 24}


class Node(NamedTuple):
    guid: int
    description: str
    is_switch: bool
    port_count: int


class Port(NamedTuple):
    node: Node
    number: int
    guid: int
    lid: int
    width: int
    speed: int

    @property
    def label(self) -> str:
        """The front panel label, as on a switch with two ports in each cage."""
        return f"1/{(self.number + 1) // 2}/{2 - self.number % 2}" if self.node.is_switch else str(self.number)


type PortTable = list[tuple[Port, Port | None]]


def generate_nodes(fabric: Fabric) -> Iterator[tuple[Node, PortTable]]:
    """Yield each node with its present external ports and their remote ports."""
    port_counts = np.bincount(fabric.port_node) - 1
    nodes = [
        Node(int(guid), fabric.format_node(index), bool(fabric.switch_index[index] != NONE), int(port_counts[index]))
        for index, guid in enumerate(fabric.node_guid)
    ]
    columns = (
        fabric.port_number,
        fabric.port_guid[fabric.end_port_of],
        fabric.lid[fabric.end_port_of],
        PortInfo.width_active.get_column(fabric.port_info),
        fabric.get_speed_codes(np.arange(fabric.port_count)),
    )
    port_nodes = (nodes[index] for index in fabric.port_node)
    ports = list(map(Port, port_nodes, *(column.tolist() for column in columns), strict=True))
    peers = fabric.peer.tolist()
    for node, first_port in zip(nodes, fabric.first_port.tolist(), strict=True):
        indexes = [index for index in range(first_port + 1, first_port + 1 + node.port_count) if fabric.present[index]]
        yield node, [(ports[index], None if peers[index] == NONE else ports[peers[index]]) for index in indexes]


def generate_iblinkinfo_lines(fabric: Fabric, line_mode: bool = False) -> Iterator[str]:
    for node, table in generate_nodes(fabric):
        if not line_mode:
            yield f"Switch: {node.guid:#018x} {node.description}:" if node.is_switch else f"CA: {node.description}:"
        for port, remote in table:
            prefix = " " * 6 + ("" if node.is_switch else f"{port.guid:#018x} ")
            if line_mode:
                prefix = f'{port.guid:#018x} "{node.description:>30}" '
            link = '(                Down/ Polling)==>             [  ] "" ( )'
            if remote:
                remote_guid = f"{remote.guid:#018x} " if line_mode else ""
                link = (
                    f"({LANES[port.width]:2}X {_SIGNALING_GBPS[SPEED_NAMES[port.speed]]:13} Gbps Active/  LinkUp)==>  "
                    f'{remote_guid}{remote.lid:6} {remote.number:4}[  ] "{remote.node.description}" ( )'
                )
            yield f"{prefix}{port.lid:6} {port.number:4}[  ] =={link}"


def generate_lst_lines(fabric: Fabric) -> Iterator[str]:
    @cache
    def format_node(node: Node) -> str:
        return (
            f"{'SW' if node.is_switch else 'CA'} Ports:{node.port_count:02x} "
            f"SystemGUID:{node.guid:016x} NodeGUID:{node.guid:016x}"
        )

    def format_end(port: Port) -> str:
        return (
            f"{{ {format_node(port.node)} PortGUID:{port.guid:016x} VenID:000002c9 DevID:101b Rev:000000a1 "
            f"{{{port.node.description}}} LID:{port.lid:04x} PN:{port.number:02x} }}"
        )

    for _, table in generate_nodes(fabric):
        for port, remote in table:
            if remote:
                rate = f"PHY={LANES[port.width]}x LOG=ACT SPD={LANE_GBPS[port.speed]}"
                yield f"{format_end(port)} {format_end(remote)} {rate}"


def generate_net_dump_lines(fabric: Fabric) -> Iterator[str]:
    for node, table in generate_nodes(fabric):
        if not node.is_switch:
            continue
        yield f'\n"{node.description}", Mellanox, {node.guid:#x}, LID {table[0][0].lid}'
        yield "  # : IB# : Sta : PhysSta : MTU : LWA : LSA : FEC mode : Retran : Neighbor Guid : N# : NLID : Neighbor"
        for port, remote in table:
            link = "DOWN : POLL : N/A : N/A : N/A : N/A : N/A :  :  :  :"
            if remote:
                link = (
                    f"ACT : LINK UP : 5 : {LANES[port.width]}x : {LANE_GBPS[port.speed]} : STD-RS : NO-RTR : "
                    f'{remote.guid:#x} : {remote.label} : {remote.lid} : "{remote.node.description}"'
                )
            yield f"  {port.label:10} : {port.number:<3} : {link}"


def generate_db_csv_lines(fabric: Fabric) -> Iterator[str]:
    nodes = list(generate_nodes(fabric))
    ports = [row for _, table in nodes for row in table]
    yield "START_NODES\nNodeDesc,NumPorts,NodeType,SystemImageGUID,NodeGUID,DeviceID,VendorID"
    for node, _ in nodes:
        yield f'"{node.description}",{node.port_count},{1 + node.is_switch},{node.guid:#x},{node.guid:#x},4123,713'
    yield "END_NODES\n\nSTART_PORTS\nNodeGuid,PortGuid,PortNum,LID,LinkWidthActv,LinkSpeedActv"
    for port, _ in ports:
        prefix = f"{port.node.guid:#x},{port.guid:#x}"
        if port.node.is_switch and port.number == 1:
            yield f"{prefix},0,{port.lid},0,0"
        lid = 0 if port.node.is_switch else port.lid
        yield f"{prefix},{port.number},{lid},{port.width},{_IBDM_SPEED_CODES.get(SPEED_NAMES.get(port.speed, ''), 0)}"
    yield "END_PORTS\n\nSTART_LINKS\nNodeGuid1,PortNum1,NodeGuid2,PortNum2"
    for port, remote in ports:
        if remote and port < remote:
            yield f"{port.node.guid:#x},{port.number},{remote.node.guid:#x},{remote.number}"
    yield "END_LINKS"


def generate_ibdm_lines(fabric: Fabric) -> Iterator[str]:
    """A description must be one word or, for a CA, a host name and a device name."""

    def format_end(port: Port) -> tuple[str, str]:
        name, _, device = port.node.description.partition(" ")
        system = f"{'MQM8700' if port.node.is_switch else 'HCA_1'} {name}"
        return system, f"{device}/P{port.number}".lstrip("/")

    for _, table in generate_nodes(fabric):
        if table:
            yield f"\n{format_end(table[0][0])[0]}"
        for port, remote in table:
            if remote:
                rate = f"{LANES[port.width]}x-{LANE_GBPS[port.speed]}G"
                yield f"   {format_end(port)[1]} -{rate}-> {' '.join(format_end(remote))}"


LINE_GENERATORS: dict[str, Callable[[Fabric], Iterator[str]]] = {
    "ibnetdiscover": generate_topology_lines,
    "iblinkinfo": generate_iblinkinfo_lines,
    "iblinkinfo -l": lambda fabric: generate_iblinkinfo_lines(fabric, line_mode=True),
    "lst": generate_lst_lines,
    "net_dump": generate_net_dump_lines,
    "db_csv": generate_db_csv_lines,
    "topo": generate_ibdm_lines,
}


def format_fabric(fabric: Fabric, format_name: str) -> str:
    return "\n".join(LINE_GENERATORS[format_name](fabric)) + "\n"
