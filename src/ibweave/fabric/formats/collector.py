"""Collects the nodes and links that a topology file declares, checks their consistency and builds the fabric."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ibweave.fabric.builder import DEFAULT_LINK_RATE, MAX_PORTS, MAX_TOTAL_PORTS, Builder, Node, parse_link_rate
from ibweave.fabric.model import Fabric
from ibweave.util.errors import FileError, OperatorError
from ibweave.util.formatting import escape_control_characters, format_count, format_guid, format_list
from ibweave.wire.mad import MAX_UNICAST_LID
from ibweave.wire.rates import LANE_GBPS, LANES, SPEED_CODES, SPEED_NAMES
from ibweave.wire.smp import NodeInfo, NodeType, PortInfo

HEX = r"(?:0x)?([0-9a-f]{1,16})"
MAX_CA_PORTS = 4
UNKNOWN_RATE = "?"  # the file has a width or speed that is undefined, or that the dumping tool did not know

_SWITCH_DESCRIPTION = re.compile(r"MF0;|(?:Quantum|SwitchIB|Switch-IB|SwitchX|Infiniscale)\b.*Mellanox", re.IGNORECASE)
_LANE_SPEED = re.compile(r"(\d+(?:\.\d+)?) ?(?:G|$)", re.IGNORECASE)
_MAX_SIGNALING_OVERHEAD = 1.07  # HDR's nominal 50 Gb/s is 53.125 Gb/s on the wire

type PortId = tuple[str, int]  # a node's ID in the file, and a port number


@dataclass(slots=True)
class _DeclaredLink:
    """The link that the file declares for a port."""

    remote: PortId
    rate: str
    line: int


class TopologyCollector:
    """Links may refer to nodes that are added later. A node that is never added is reported by `build`."""

    def __init__(self, path: Path | str) -> None:
        self.path = path
        self.line = 0  # the line number that errors refer to
        self.builder = Builder()
        self.port_guids: dict[PortId, int] = {}
        self.port_rates: dict[PortId, str] = {}  # for links that are declared without a rate
        self.lids: dict[PortId, int] = {}  # any port of a switch stands for port 0
        self.origin = (0, 0)  # node GUID, port GUID
        self._links_by_port: dict[PortId, _DeclaredLink] = {}

    def add_port(self, node_type: NodeType, guid: int, number: int, description: str, node_id: str = "") -> PortId:
        """Add a port and its node, for formats that have port GUIDs but no node GUIDs."""
        # A multi-port HCA's port GUIDs are its node GUID plus the port number.
        node_guid = guid if node_type == NodeType.SWITCH else max(guid - number, 0)
        node_id = node_id or f"{node_type.name} {format_guid(node_guid)}"
        node = self.builder.add_node(node_id, node_type, description=description, guid=guid)
        node.ports = max(node.ports, number)
        if number > 1:
            node.guid = node_guid
        if guid:
            self.port_guids[node_id, number] = guid
        return node_id, number

    def declare_link(self, local: PortId, remote: PortId, rate: str = "") -> None:
        if rate and rate != UNKNOWN_RATE:
            parse_link_rate(rate)
        for port, peer in ((local, remote), (remote, local)):
            link = self._links_by_port.get(port)
            if link is None:
                link = self._links_by_port[port] = _DeclaredLink(peer, rate, self.line)
            link.rate = link.rate or rate
            if link.remote != peer:
                cause = f"{_format_port_id(port)} is linked to {_format_port_id(peer)}, but on line {link.line} to"
                raise OperatorError(f"{cause} {_format_port_id(link.remote)}", "Use one complete dump per file")
        check_port_count(len(self._links_by_port))

    def build(self, warn: Callable[[str], None], keep_lids: bool) -> Fabric:
        nodes = self.builder.nodes
        self._check_port_numbers()
        if unknown_rate_count := self._add_links():
            link_count_text = format_count(unknown_rate_count, "link")
            warn(f"{self.path}: assumed {DEFAULT_LINK_RATE} for {link_count_text} with an unknown width or speed")
        if undefined_nodes := sorted({node_id for node_id, _ in self._links_by_port} - nodes.keys()):
            node_count_text = format_count(len(undefined_nodes), "undefined node")
            names = format_list(map(escape_control_characters, undefined_nodes))
            warn(f"{self.path}: omitted the links to {node_count_text} ({names})")
        for (node_id, number), guid in self.port_guids.items():
            node = nodes.get(node_id)
            # For a switch port, ibdiagnet writes the port number in the GUID's position.
            if node and node.node_type != NodeType.SWITCH and 0 < number <= node.ports:
                node.port_guids[number] = guid
        for node in nodes.values():
            if node.guid and node.guid == self.origin[0]:
                self.builder.origin = node, _find_port_number(node, self.origin[1])
        try:
            fabric = self.builder.build()
        except OperatorError as error:
            raise FileError(self.path, None, error.cause, error.remedy) from None
        if keep_lids and any(self.lids.values()):
            self._restore_lids(fabric)
        return fabric

    def _check_port_numbers(self) -> None:
        nodes = self.builder.nodes
        for (node_id, number), link in self._links_by_port.items():
            if node_id in nodes and number > nodes[node_id].ports:
                port_count_text = format_count(nodes[node_id].ports, "port")
                cause = f"{_format_port_id((node_id, number))} does not exist: the node has {port_count_text}"
                raise FileError(self.path, link.line, cause, "Correct the port number or the node's port count")

    def _add_links(self) -> int:
        """Add the links between defined nodes. Return how many of them have an unknown rate."""
        nodes = self.builder.nodes
        unknown_rate_count = 0
        for local, link in self._links_by_port.items():
            if local <= link.remote and local[0] in nodes and link.remote[0] in nodes:
                rate = link.rate or self.port_rates.get(local) or self.port_rates.get(link.remote, "")
                if rate == UNKNOWN_RATE:
                    unknown_rate_count += 1
                    rate = ""
                self.builder.add_link(local[0], link.remote[0], rate, local[1], link.remote[1])
        return unknown_rate_count

    def _restore_lids(self, fabric: Fabric) -> None:
        """Replace the builder's sequential LIDs with the file's. A port for which the file has none gets LID 0."""
        fabric.lid[:] = 0
        port_counts = NodeInfo.port_count.get_column(fabric.node_info)
        for (node_id, number), lid in self.lids.items():
            node = self.builder.nodes.get(node_id)
            if node and number <= port_counts[node.index] and 0 < lid <= MAX_UNICAST_LID:
                fabric.lid[fabric.end_port_of[fabric.first_port[node.index] + number]] = lid
        fabric.lid[~fabric.present] = 0
        PortInfo.lid.set_column(fabric.port_info, fabric.lid)


def check_port_count(port_count: int) -> None:
    if port_count > MAX_TOTAL_PORTS:
        raise OperatorError(f"The file lists over {MAX_TOTAL_PORTS:,} ports", "Use one dump of one subnet per file")


def compile_pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


def make_syntax_error(line: str) -> OperatorError:
    cause = f"cannot parse `{escape_control_characters(' '.join(line[:80].split()))}`"
    return OperatorError(cause, "If the line was truncated or wrapped, save the dump again")


def parse_port_number(text: str, base: int = 10) -> int:
    number = int(text, base)
    if not 1 <= number <= MAX_PORTS:
        raise OperatorError(f"{text[:20]} is not a valid port number or count", f"The range is 1 to {MAX_PORTS}")
    return number


@lru_cache(maxsize=64)
def normalize_rate(width: str, speed: str) -> str:
    """Return a rate such as `4xHDR`, or UNKNOWN_RATE. `speed` is a name, or the Gb/s of one lane."""
    speed_name = "QDR" if "FDR10" in speed.upper() else speed.upper()
    if match := _LANE_SPEED.match(speed):
        for code, nominal_gbps in LANE_GBPS.items():
            if nominal_gbps <= float(match[1]) <= nominal_gbps * _MAX_SIGNALING_OVERHEAD:
                speed_name = SPEED_NAMES[code]
    is_valid = speed_name in SPEED_CODES and width.lower() in {f"{lanes}x" for lanes in LANES.values()}
    return width.lower() + speed_name if is_valid else UNKNOWN_RATE


def is_probable_switch(description: str, port_number: int) -> bool:
    """Classify a node that the file mentions only as the remote end of a link, without its type."""
    return port_number > MAX_CA_PORTS or bool(_SWITCH_DESCRIPTION.match(description))


def _find_port_number(node: Node, port_guid: int) -> int:
    default = 0 if node.node_type == NodeType.SWITCH else 1
    return next((number for number, guid in node.port_guids.items() if guid == port_guid), default)


def _format_port_id(port_id: PortId) -> str:
    return f'"{escape_control_characters(port_id[0])}" port {port_id[1]}'
