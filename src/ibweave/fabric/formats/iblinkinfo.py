"""Reads the output of `iblinkinfo`, with or without `-l`.

Without `-l`, a row identifies the remote port only by LID, port number and description. With it, rows have both
port GUIDs but no node types. Links are therefore resolved after the last row.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ibweave.fabric.formats.collector import (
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

RECORD_START = compile_pattern(r'0x[0-9a-f]{16}\s+"|(?:0x[0-9a-f]{16}\s+)?\d+\s+\d+\[[ \d]*\]')

_NODE_TYPES = {"switch": NodeType.SWITCH, "ca": NodeType.CA, "router": NodeType.ROUTER}
_HEADER = compile_pattern(r"(Switch(?=:?\s+0x)|CA(?=:)|Router(?=:)):?\s*(?:(?<=\s)0x([0-9a-f]{16})\s)?(.*):$")
_PORT = r"(?P<{0}lid>\d+)\s+(?P<{0}number>\d+)\[[ \d]*\]"
_ROW = compile_pattern(
    rf'(?:0x(?P<guid>[0-9a-f]{{16}})\s+(?:"(?P<description>.*?)"\s+)?)?{_PORT.format("")}\s*==\((?P<link>.*?)\)==>\s*'
    rf'(?:(?:0x(?P<remote_guid>[0-9a-f]{{16}})\s+)?{_PORT.format("remote_")}\s*"(?P<remote_description>.*)"\s*\('
    r'|\[\s*\]|"Port not available")'
)
_LINK_RATE = compile_pattern(r"\s*(\d+X)\s+(\S+)")


class _Port(NamedTuple):
    lid: int
    number: int
    description: str
    guid: int = 0  # only with -l


class _Row(NamedTuple):
    line: int
    port_id: PortId | None  # None with -l
    local: _Port
    remote: _Port | None
    rate: str


class _Header(NamedTuple):
    node_type: NodeType
    guid: int  # of a switch
    description: str
    node_id: str = ""  # set by the first row


def read_lines(lines: Iterable[str], topology: TopologyCollector) -> None:
    rows: list[_Row] = []
    header = None
    for line in lines:
        if match := _ROW.match(line):
            row = _parse_row(match, topology.line)
            if match["description"] is None:
                if header is None:
                    raise OperatorError("port line before the first Switch or CA line", "Include the start of the dump")
                guid = row.local.guid or header.guid
                port_id = topology.add_port(
                    header.node_type, guid, row.local.number, header.description, header.node_id
                )
                header = header._replace(node_id=port_id[0])
                local = _Port(row.local.lid, row.local.number, header.description)
                row = _Row(row.line, port_id, local, row.remote, row.rate)
            rows.append(row)
            check_port_count(len(rows))
        elif match := _HEADER.match(line):
            header = _Header(_NODE_TYPES[match[1].lower()], int(match[2] or "0", 16), match[3].strip())
        elif RECORD_START.match(line):
            raise make_syntax_error(line)
    _link_by_lid([row for row in rows if row.port_id], topology)
    _link_by_guid([row for row in rows if not row.port_id], topology)


def _parse_row(match: re.Match[str], line_number: int) -> _Row:
    def parse_port(prefix: str) -> _Port:
        lid, number, description, guid = (match[prefix + name] or "" for name in _Port._fields)
        return _Port(int(lid), parse_port_number(number), sys.intern(description.strip()), int(guid or "0", 16))

    rate = _LINK_RATE.match(match["link"])
    remote = parse_port("remote_") if match["remote_number"] else None
    return _Row(line_number, None, parse_port(""), remote, normalize_rate(*rate.groups() if rate else ("", "")))


def _link_by_lid(rows: list[_Row], topology: TopologyCollector) -> None:
    """Pair each row with the row that has the same two ends in reverse, which also works if all LIDs are 0."""
    port_ids: dict[tuple[_Port, _Port], PortId] = {}
    for row in rows:
        topology.line = row.line
        if row.port_id and row.remote and port_ids.setdefault((row.local, row.remote), row.port_id) != row.port_id:
            cause = "another link has the same LIDs, port numbers and descriptions, so the remote port is ambiguous"
            raise OperatorError(cause, "Use `iblinkinfo -l`, which prints the GUIDs of both ports")
    lists_cas = any(node.node_type != NodeType.SWITCH for node in topology.builder.nodes.values())
    listed_nodes = {(row.local.lid, row.local.description) for row in rows if row.local.lid}
    for row in rows:
        assert row.port_id
        topology.line = row.line
        topology.lids[row.port_id] = row.local.lid
        if not row.remote:
            continue
        lid, number, description, _ = row.remote
        remote_id = port_ids.get((row.remote, row.local))
        if remote_id is None:
            remote_id = f"{description} (on {row.port_id[0]} port {row.local.number})", number
            if not (lists_cas or (lid, description) in listed_nodes or is_probable_switch(description, number)):
                topology.builder.add_ca(remote_id[0], description=description, ports=number)  # --switches-only
                topology.lids[remote_id] = lid
        topology.declare_link(row.port_id, remote_id, row.rate)


def _link_by_guid(rows: list[_Row], topology: TopologyCollector) -> None:
    """A GUID that several ports share is a switch's."""
    ports = {(port.guid, port.number) for row in rows for port in (row.local, row.remote) if port}
    port_counts = Counter(guid for guid, _ in ports)
    listed_guids = {row.local.guid for row in rows}

    def add_port(port: _Port) -> PortId:
        is_switch = port_counts[port.guid] > 1 or is_probable_switch(port.description, port.number)
        if is_switch and port.guid not in listed_guids:
            return format_guid(port.guid), port.number
        node_type = NodeType.SWITCH if is_switch else NodeType.CA
        port_id = topology.add_port(node_type, port.guid, port.number, port.description)
        topology.lids[port_id] = port.lid
        return port_id

    for row in rows:
        topology.line = row.line
        local_id = add_port(row.local)
        if row.remote:
            topology.declare_link(local_id, add_port(row.remote), row.rate)
