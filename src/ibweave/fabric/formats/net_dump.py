"""Reads ibdiagnet's .net_dump: a table of ports for each switch. CAs appear only as neighbors.

A neighbor's port is given by its front panel label, such as `1/16/2`, which only the neighbor's own table maps to a
port number. Links are therefore resolved after the last row.
"""

import sys
from collections.abc import Iterable
from typing import NamedTuple

from ibweave.fabric.formats.collector import (
    HEX,
    PortId,
    TopologyCollector,
    check_port_count,
    compile_pattern,
    is_probable_switch,
    make_syntax_error,
    normalize_rate,
    parse_port_number,
)
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_guid
from ibweave.wire.smp import NodeType

RECORD_START = compile_pattern(
    r'".*",[^,]*,\s*0x[0-9a-f]+,\s*LID\b|[\w/]+\s*:\s*\d+\s*:\s*(?:ACT|ARM|INI|DOWN|DWN)\s*:'
)

_SWITCH = compile_pattern(rf'"(.*)",[^,]*,\s*{HEX},\s*LID\s+(\d+)')
_ROW_START = compile_pattern(r"[\w/]+\s*:\s*\d+\s*:")
# Label : IB# : Sta : PhysSta : MTU : LWA : LSA, then the columns for FEC and retransmission, which older versions lack.
_ROW = compile_pattern(r"([\w/]+)\s*:\s*(\d+)\s*:(?:[^:]*:){3}([^:]*):([^:]*):(.*)")
_NEIGHBOR = compile_pattern(r'(?:[^:"]*:)*?\s*0x([0-9a-f]{1,16})\s*:([^:]*):\s*(\d*)\s*:\s*"(.*)"$')
_NO_NEIGHBOR = compile_pattern(r'.*:\s*(?:N/A)?\s*:\s*(?:N/A)?\s*:\s*(?:N/A|"")?$')


class _Link(NamedTuple):
    line: int
    local: PortId
    rate: str
    guid: int
    label: str
    lid: int
    description: str


def read_lines(lines: Iterable[str], topology: TopologyCollector) -> None:
    ports_by_label: dict[int, dict[str, PortId]] = {}  # by switch GUID
    links: list[_Link] = []
    switch = None
    for line in lines:
        if match := _SWITCH.match(line):
            switch = match
        elif (row := _ROW.match(line)) and ((neighbor := _NEIGHBOR.match(row[5])) or _NO_NEIGHBOR.match(row[5])):
            if switch is None:
                raise OperatorError("port line before the first switch line", "Include the start of the dump")
            if int(row[2]) == 0:  # the management port
                continue
            switch_guid = int(switch[2], 16)
            port = topology.add_port(NodeType.SWITCH, switch_guid, parse_port_number(row[2]), switch[1])
            topology.lids[port[0], 0] = int(switch[3])
            ports_by_label.setdefault(switch_guid, {})[sys.intern(row[1].lower())] = port
            if neighbor:
                guid, label, lid, description = neighbor.groups()
                rate = normalize_rate(row[3].strip(), row[4].strip())
                remote = int(guid, 16), sys.intern(label.strip().lower()), int(lid or 0), sys.intern(description)
                links.append(_Link(topology.line, port, rate, *remote))
                check_port_count(len(links))
        elif _ROW_START.match(line) or RECORD_START.match(line):
            raise make_syntax_error(line)
    for link in links:
        topology.line = link.line
        topology.declare_link(link.local, _resolve_neighbor(link, ports_by_label, topology), link.rate)


def _resolve_neighbor(link: _Link, ports_by_label: dict[int, dict[str, PortId]], topology: TopologyCollector) -> PortId:
    if link.guid in ports_by_label:
        if port := ports_by_label[link.guid].get(link.label):
            return port
        cause = f"the table of switch {format_guid(link.guid)} has no port {link.label!r}"
        raise OperatorError(cause, "If the file was truncated, save the dump again")
    number = parse_port_number(link.label) if link.label.isdecimal() else 1
    if is_probable_switch(link.description, number):
        return f"{format_guid(link.guid)} port {link.label}", number  # undefined, because its table is missing
    port = topology.add_port(NodeType.CA, link.guid, number, link.description)
    topology.lids[port] = link.lid
    return port
