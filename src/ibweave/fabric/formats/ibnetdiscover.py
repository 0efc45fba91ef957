"""Reads the output of `ibnetdiscover` and `ibnetdiscover -p`, ibdiagnet's .ibnetdiscover, and ibsim's files."""

from collections.abc import Iterable

from ibweave.fabric.builder import MELLANOX_VENDOR_ID
from ibweave.fabric.formats.collector import (
    HEX,
    PortId,
    TopologyCollector,
    compile_pattern,
    make_syntax_error,
    parse_port_number,
)
from ibweave.util.errors import OperatorError
from ibweave.wire.smp import NodeType

RECORD_START = compile_pattern(
    r'\[\d+\]\s*(?:$|["(\[])|(?:Switch|Ca|Hca|Rt)\s*\d+\s*(?:$|")|(?:SW|CA|RT)\s+\d+\s+\d+\s+0x'
)

_NODE_TYPES = {"sw": NodeType.SWITCH, "ca": NodeType.CA, "hc": NodeType.CA, "rt": NodeType.ROUTER}
_END = rf"\[(\d+)\](?: ?\[ext \d+\])? ?(?:\({HEX}\))?"  # [1][ext 4](guid)
_ROW_END = rf"(SW|CA|RT)\s+(\d+)\s+(\d+)\s+{HEX}"
_PORT = compile_pattern(rf'{_END}\s*"([^"]+)"\s*{_END}(?!\()(.*)')
_LINK_RATE = compile_pattern(r"\b\d+x\w+")
_LOCAL_LID = compile_pattern(r'[^"]*?\blid (\d+)')  # the remote LID follows the remote description
_NODE = compile_pattern(r'(Switch|Ca|Hca|Rt)\s*(\d+)\s*"([^"]+)"(?:\s*#\s*"(.*)")?(.*)')
_NODE_ID = compile_pattern(rf"[SHR]-(?=\w{{16}}){HEX}")
_PROPERTY = compile_pattern(rf"(vendid|devid|sysimgguid|switchguid|caguid|rtguid)\s*=\s*{HEX}\b(?:\({HEX}\))?")
_ORIGIN = compile_pattern(rf"#\s*Initiated from node {HEX} port {HEX}")
_ROW = compile_pattern(rf"{_ROW_END}\s+(\S+)\s+(\S+)\s+(?:-\s+{_ROW_END}\s+\(\s*'(.*)'\s+-\s+'(.*)'\s*\)|'(.*)')")


def read_lines(lines: Iterable[str], topology: TopologyCollector) -> None:
    reader = _Reader(topology)
    for line in lines:
        reader.parse_line(line)


class _Reader:
    def __init__(self, topology: TopologyCollector) -> None:
        self._topology = topology
        self._properties: dict[str, int] = {}  # of the next node
        self._current_node_id = ""

    def parse_line(self, line: str) -> None:
        if match := _PORT.match(line):
            self._parse_port(*match.groups(""))
        elif match := _PROPERTY.match(line):  # ibdiagnet writes switchguid=CHASSIS(NODE)
            self._properties[match[1].lower()] = int(match[3] or match[2], 16)
        elif match := _NODE.match(line):
            self._parse_node(*match.groups(""))
        elif match := _ROW.match(line):
            self._parse_row(*match.groups(""))
        elif match := _ORIGIN.match(line):
            self._topology.origin = int(match[1], 16), int(match[2], 16)
        elif RECORD_START.match(line):
            raise make_syntax_error(line)

    def _parse_node(self, type_name: str, ports: str, name: str, description: str, rest: str) -> None:
        properties, self._properties = self._properties, {}
        id_match = _NODE_ID.fullmatch(name)
        guid = (
            int(id_match[1], 16)
            if id_match
            else properties.get("switchguid") or properties.get("caguid") or properties.get("rtguid", 0)
        )
        self._current_node_id = _normalize_node_id(name)
        self._topology.builder.add_node(
            self._current_node_id,
            _NODE_TYPES[type_name[:2].lower()],
            description=description or ("" if id_match else name),
            guid=guid,
            ports=parse_port_number(ports),
            system_guid=properties.get("sysimgguid", 0),
            vendor_id=properties.get("vendid", MELLANOX_VENDOR_ID),
            device_id=properties.get("devid", 0),
            enhanced="enhanced port 0" in rest.lower(),
        )
        if lid := _LOCAL_LID.match(rest):
            self._topology.lids[self._current_node_id, 0] = int(lid[1])

    def _parse_port(
        self, number: str, guid: str, remote_name: str, remote_number: str, remote_guid: str, rest: str
    ) -> None:
        if not self._current_node_id:
            raise OperatorError("port line before the first Switch or Ca line", "Include the start of the dump")
        local = (self._current_node_id, parse_port_number(number))
        remote = (_normalize_node_id(remote_name), parse_port_number(remote_number))
        if guid:
            self._topology.port_guids[local] = int(guid, 16)
            if lid := _LOCAL_LID.match(rest):
                self._topology.lids[local] = int(lid[1])
        if remote_guid:
            self._topology.port_guids.setdefault(remote, int(remote_guid, 16))
        rate = _LINK_RATE.search(rest, rest.rfind('"') + 1)
        self._topology.declare_link(local, remote, rate[0] if rate else "")

    def _parse_row(self, *columns: str) -> None:
        """Parse a line of `ibnetdiscover -p`: one port, and the remote port if it is linked."""
        local, remote = columns[:4], columns[6:10]
        rate = "".join(columns[4:6])
        local_name, remote_name, unlinked_name = columns[10:]
        local_port = self._add_row_port(local_name or unlinked_name, *local)
        if remote[0]:
            remote_port = self._add_row_port(remote_name, *remote)
            self._topology.declare_link(local_port, remote_port, "" if "?" in rate else rate)

    def _add_row_port(self, description: str, type_name: str, lid: str, number: str, guid: str) -> PortId:
        node_type = _NODE_TYPES[type_name.lower()]
        port = self._topology.add_port(node_type, int(guid, 16), parse_port_number(number), description)
        self._topology.lids[port] = int(lid)
        return port


def _normalize_node_id(name: str) -> str:
    return name[0].upper() + name[1:].lower() if _NODE_ID.fullmatch(name) else name
