"""Reads ibdiagnet's .db_csv: tables between START_NAME and END_NAME lines, each with a header row."""

from collections.abc import Callable, Iterable, Iterator

from ibweave.fabric.builder import MELLANOX_VENDOR_ID
from ibweave.fabric.formats.collector import (
    PortId,
    TopologyCollector,
    check_port_count,
    compile_pattern,
    make_syntax_error,
    normalize_rate,
    parse_port_number,
)
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_guid
from ibweave.wire.rates import LANES
from ibweave.wire.smp import NodeType

RECORD_START = compile_pattern(r"START_(NODES|PORTS|SWITCHES|LINKS),*$")

_INTEGER = compile_pattern(r"0x([0-9a-f]+)|(\d+)")
_NODE_TYPES: dict[int, NodeType] = {code: code for code in (NodeType.CA, NodeType.SWITCH, NodeType.ROUTER)}
# LinkSpeedActv has one byte each for the base, extended, vendor and second extended speeds.
_SPEED_NAMES = {
    1: "SDR", 2: "DDR", 4: "QDR", 1 << 8: "FDR", 2 << 8: "EDR", 4 << 8: "HDR", 8 << 8: "NDR", 1 << 16: "FDR10",
    1 << 24: "XDR",
}  # fmt: skip


class _Row(dict[str, str]):
    """Cells by lowercase column name."""

    def __missing__(self, column: str) -> str:
        raise OperatorError(f"the table has no column {column!r}", "Use the file as ibdiagnet wrote it")

    def get_integer(self, column: str, bit_count: int = 64, default: int | None = None) -> int:
        if default is not None and self.get(column, "N/A") == "N/A":
            return default
        match = _INTEGER.fullmatch(self[column].strip('" '))
        if match and (value := int(match[1], 16) if match[1] else int(match[2])).bit_length() <= bit_count:
            return value
        cause = f"{self[column][:30]!r} in column {column!r} is not an integer of at most {bit_count} bits"
        raise OperatorError(cause, "Use the file as ibdiagnet wrote it")

    def get_node_id(self, column: str = "nodeguid") -> str:
        return format_guid(self.get_integer(column))

    def get_port_number(self, column: str) -> int:
        return parse_port_number(str(self.get_integer(column)))


def read_lines(lines: Iterable[str], topology: TopologyCollector) -> None:
    remaining_lines = iter(lines)
    missing_tables = {"NODES", "LINKS"}
    for line in remaining_lines:
        if match := RECORD_START.match(line):
            table = match[1].upper()
            missing_tables.discard(table)
            for row in _generate_rows(remaining_lines, table):
                _ROW_READERS[table](row, topology)
    if missing_tables:
        cause = f"the file ends without a START_{max(missing_tables)} table"
        raise OperatorError(cause, "Use the complete file of an ibdiagnet run")


def _generate_rows(lines: Iterator[str], table: str) -> Iterator[_Row]:
    columns: list[str] = []
    for line in lines:
        if line.upper().rstrip(",") == f"END_{table}":
            return
        if line.startswith("#"):
            continue
        if not columns:
            columns = [column.strip('" ') for column in line.lower().split(",")]
            continue
        # ibdiagnet does not escape commas or quotes in NodeDesc, which is the first column and the only text.
        cells = line.rsplit(",", len(columns) - 1) if table == "NODES" else line.split(",")
        if len(cells) < len(columns):
            raise make_syntax_error(line)
        yield _Row(zip(columns, cells, strict=False))
    raise OperatorError(f"the file ends before END_{table}", "If the file was truncated, save the dump again")


def _read_node(row: _Row, topology: TopologyCollector) -> None:
    node_type = _NODE_TYPES.get(row.get_integer("nodetype"))
    if node_type is None:
        raise OperatorError(f"NodeType {row['nodetype']} is not 1, 2 or 3", "Use the file as ibdiagnet wrote it")
    node_id = row.get_node_id()
    topology.builder.add_node(
        node_id,
        node_type,
        description=row["nodedesc"].removeprefix('"').removesuffix('"'),
        guid=row.get_integer("nodeguid"),
        ports=row.get_port_number("numports"),
        system_guid=row.get_integer("systemimageguid", default=0),
        vendor_id=row.get_integer("vendorid", 24, default=MELLANOX_VENDOR_ID),
        device_id=row.get_integer("deviceid", 16, default=0),
    )
    if port_guid := row.get_integer("portguid", default=0):
        topology.port_guids.setdefault((node_id, row.get_integer("localportnum", default=1)), port_guid)


def _read_port(row: _Row, topology: TopologyCollector) -> None:
    port: PortId = row.get_node_id(), row.get_integer("portnum")
    if port_guid := row.get_integer("portguid", default=0):
        topology.port_guids[port] = port_guid
    node = topology.builder.nodes.get(port[0])
    if port[1] == 0 or not (node and node.node_type == NodeType.SWITCH):  # an external switch port has no LID
        topology.lids[port] = row.get_integer("lid", default=0)
    width = LANES.get(row.get_integer("linkwidthactv", default=0), "?")
    speed = _SPEED_NAMES.get(row.get_integer("linkspeedactv", default=0), "?")
    topology.port_rates[port] = normalize_rate(f"{width}x", speed)
    check_port_count(len(topology.port_rates))


def _read_switch(row: _Row, topology: TopologyCollector) -> None:
    if node := topology.builder.nodes.get(row.get_node_id()):
        node.enhanced = bool(row.get_integer("enp0", default=0))


def _read_link(row: _Row, topology: TopologyCollector) -> None:
    local, remote = ((row.get_node_id(f"nodeguid{end}"), row.get_port_number(f"portnum{end}")) for end in (1, 2))
    topology.declare_link(local, remote)


_ROW_READERS: dict[str, Callable[[_Row, TopologyCollector], None]] = {
    "NODES": _read_node,
    "PORTS": _read_port,
    "SWITCHES": _read_switch,
    "LINKS": _read_link,
}
