"""Reads opensm-subnet.lst and ibdiagnet's .lst: one link per line, with hexadecimal numbers."""

from collections.abc import Iterable

from ibweave.fabric.formats.collector import (
    HEX,
    PortId,
    TopologyCollector,
    compile_pattern,
    make_syntax_error,
    normalize_rate,
    parse_port_number,
)
from ibweave.wire.smp import NodeType

RECORD_START = compile_pattern(r"\{\s*(?:SW|CA|Rt|RTR|\*\*)(?:-SM)?(?:\s+P|$)")

_NODE_TYPES = {"sw": NodeType.SWITCH, "ca": NodeType.CA, "rt": NodeType.ROUTER}
_END = (
    rf"\{{\s*(SW|CA|Rt)R?(-SM)?\s+Ports:{HEX}\s+SystemGUID:{HEX}\s+NodeGUID:{HEX}\s+PortGUID:{HEX}\s+"
    rf"VenID:{HEX}\s+DevID:{HEX}\s+Rev:\w+\s+(?:\{{(.*?)\}}\s+)?LID:{HEX}\s+PN:{HEX}\s*\}}"
)
_END_GROUP_COUNT = 11
_LINK = compile_pattern(rf"{_END}\s*{_END}\s*PHY=(\S+)\s+LOG=\S+\s+SPD=(\S+)")


def read_lines(lines: Iterable[str], topology: TopologyCollector) -> None:
    for line in lines:
        if match := _LINK.match(line):
            *ends, width, speed = match.groups("")
            local = _add_port(topology, *ends[:_END_GROUP_COUNT])
            remote = _add_port(topology, *ends[_END_GROUP_COUNT:])
            topology.declare_link(local, remote, normalize_rate(width, speed))
        elif RECORD_START.match(line):
            raise make_syntax_error(line)


def _add_port(topology: TopologyCollector, type_name: str, sm_suffix: str, port_count: str, *fields: str) -> PortId:
    system_guid, node_guid, port_guid, vendor_id, device_id, description, lid, number = fields
    node_id = f"{int(node_guid, 16):#018x}"
    if node_id not in topology.builder.nodes:
        topology.builder.add_node(
            node_id,
            _NODE_TYPES[type_name.lower()],
            description=description,
            guid=int(node_guid, 16),
            ports=parse_port_number(port_count, 16),
            system_guid=int(system_guid, 16),
            vendor_id=int(vendor_id[-6:], 16),
            device_id=_parse_device_id(device_id),
        )
    port = node_id, parse_port_number(number, 16)
    topology.port_guids[port] = int(port_guid, 16)
    topology.lids[port] = int(lid, 16)
    if sm_suffix:
        topology.origin = int(node_guid, 16), int(port_guid, 16)
    return port


def _parse_device_id(text: str) -> int:
    """OpenSM writes the remote end's DeviceID in the upper half of 32 bits."""
    value = int(text[-8:], 16)
    return value >> 16 or value
