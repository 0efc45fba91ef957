"""Reads ibdm's .topo, which `ibdiagnet -w` writes and UFM uses as a cabling plan. It has no GUIDs or LIDs.

MQM8700 leaf-1
   P1 -4x-50G-> HCA_1 node01 mlx5_0/P1
"""

from collections.abc import Iterable

from ibweave.fabric.formats.collector import (
    PortId,
    TopologyCollector,
    compile_pattern,
    make_syntax_error,
    normalize_rate,
    parse_port_number,
)
from ibweave.util.errors import OperatorError
from ibweave.wire.smp import NodeType

RECORD_START = compile_pattern(r"(?:[\w/]+/)?P\d[\d/]*\s+-(?:[\w.-]*>|\d)")

_SYSTEM = compile_pattern(r"(\w[\w.-]*)\s+(\S+)(?:\s+CFG\s*:.*)?$")
_LINK = compile_pattern(r"(\S+)\s+-(?:(\d+x)-)?(?:([\w.]+)-)?>\s*(\S+)\s+(\S+)\s+(\S+)(?:\s+CFG\s*:.*)?$")
_PORT_NAME = compile_pattern(r"(?:(.+)/)?P(\d+)")
_CHIP_NAME = compile_pattern(r"U(\d+)")
_DEVICE_NAME = compile_pattern(r"(?:mlx\d|mthca|qib|hfi|ibp)")
_UNNAMED_SYSTEM = compile_pattern(r"S([0-9a-f]{16})")
# ibdiagnet's generated types, and the adapters in ibdm's library of system definitions.
_CA_SYSTEM_TYPE = compile_pattern(
    r"HCA|MCX|ConnectX|MH[EGQX]|MT(?:LP|PB)?(?:2[356]\d{3}|4\d{3})$|Cougar|Cheetah|Lion|Eagle"
)


def read_lines(lines: Iterable[str], topology: TopologyCollector) -> None:
    system = None
    for line in lines:
        record = line.partition("#")[0].rstrip()
        if match := _LINK.match(record):
            if system is None:
                raise OperatorError("port line before the first system line", "Include the start of the file")
            port_name, width, speed, remote_type, remote_name, remote_port_name = match.groups("")
            local = _add_port(topology, system[1], system[2], port_name)
            remote = _add_port(topology, remote_type, remote_name, remote_port_name)
            topology.declare_link(
                local, remote, normalize_rate(width or "4x", speed or "EDR") if width or speed else ""
            )
        elif RECORD_START.match(record):
            raise make_syntax_error(line)
        elif match := _SYSTEM.match(record):
            system = match


def _add_port(topology: TopologyCollector, system_type: str, system_name: str, port_name: str) -> PortId:
    port_match = _PORT_NAME.fullmatch(port_name)
    if not port_match:
        raise OperatorError(f"{port_name!r} is not a port name", "Use the port number, as in P7 or mlx5_0/P1")
    device = port_match[1] or ""
    chip = _CHIP_NAME.fullmatch(device)
    if _CA_SYSTEM_TYPE.match(system_type) or _DEVICE_NAME.match(device):
        # ibdm names the node with the description `host HCA-2` as host/U2.
        description = f"{system_name} {f'HCA-{chip[1]}' if chip else device}".rstrip()
        node = topology.builder.add_node(description, NodeType.CA)
    elif chip or not device:
        description = system_name if device.upper() in {"", "U1"} else f"{system_name}/{device}"
        unnamed = _UNNAMED_SYSTEM.fullmatch(description)
        node = topology.builder.add_switch(description, guid=int(unnamed[1], 16) if unnamed else 0)
    else:
        cause = f"port {port_name!r} is on a modular switch ({system_type!r}), whose internal links the file omits"
        raise OperatorError(cause, "Use the output of ibnetdiscover, or ibdiagnet's .lst or .db_csv")
    number = parse_port_number(port_match[2])
    node.ports = max(node.ports, number)
    return description, number
