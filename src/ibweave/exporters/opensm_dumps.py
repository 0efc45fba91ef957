"""OpenSM's dump files, which ibdmchk, ibdiagnet and the `file` routing engine read.

The two table dumps have a line for every LID at every switch: tens of millions. So they are
streamed a switch at a time, each joined from text chunks that are formatted only once.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ibweave.fabric.graph import UNREACHABLE_HOPS, compute_all_pairs_hops, compute_route_lengths, get_neighbor_switches
from ibweave.fabric.lid_lookup import build_port_by_lid
from ibweave.fabric.model import NONE, Fabric
from ibweave.subnet.snapshot import Snapshot
from ibweave.util.arrays import Ints
from ibweave.util.files import replace_file
from ibweave.util.formatting import format_guid
from ibweave.wire.mad import FIRST_MULTICAST_LID
from ibweave.wire.rates import LANE_GBPS, LANES
from ibweave.wire.smp import NO_ROUTE, NodeInfo, NodeType, PortInfo, PortState

TextChunks = NDArray[np.object_]  # of bytes

_SHORT_KINDS: dict[int, str] = {NodeType.CA: "CA", NodeType.SWITCH: "SW", NodeType.ROUTER: "Rt"}
_LONG_KINDS: dict[int, str] = {NodeType.CA: "Channel Adapter", NodeType.SWITCH: "Switch", NodeType.ROUTER: "Router"}
_STATES: dict[int, str] = {PortState.ACTIVE: "ACT", PortState.ARMED: "ARM", PortState.INIT: "INI"}
_NO_DELIMITERS = str.maketrans("{}'", "()`")


def write_dumps(snapshot: Snapshot, directory: Path) -> None:
    """Takes seconds on a large fabric, so call it in a thread. Raises OSError."""
    for name, format_dump in DUMPS.items():
        replace_file(directory / name, format_dump(snapshot))


def format_subnet_list(snapshot: Snapshot) -> Iterator[bytes]:
    """List every link, once from each end."""
    fabric = snapshot.fabric

    @cache
    def format_end_port(end_port: int) -> str:
        node = fabric.port_node[end_port]
        info = NodeInfo(fabric.node_info[node])
        return (
            f"{_SHORT_KINDS.get(info.node_type, '**')}{'-SM' if end_port == int(snapshot.local_port) else ''} "
            f"Ports:{info.port_count:02X} SystemGUID:{info.system_guid:016x} NodeGUID:{info.node_guid:016x} "
            f"PortGUID:{fabric.port_guid[end_port]:016x} VenID:{info.vendor_id:06X} DevID:{info.device_id:04X} "
            f"Rev:{info.revision:08X} {{{_format_node_name(fabric, node)}}} LID:{fabric.lid[end_port]:04X}"
        )

    ports = fabric.get_linked_ports()
    end_ports, port_numbers, rows = fabric.end_port_of.tolist(), fabric.port_number.tolist(), fabric.port_info[ports]
    links = [
        fabric.peer[ports],
        PortInfo.width_active.get_column(rows),
        PortInfo.state.get_column(rows),
        fabric.get_speed_codes(ports),
    ]
    for local, remote, width, state, speed in np.column_stack([ports, *links]).tolist():
        link_ends = " ".join(
            f"{{ {format_end_port(end_ports[port])} PN:{port_numbers[port]:02X} }}" for port in (local, remote)
        )
        link = f"PHY={LANES.get(width, '?')}x LOG={_STATES.get(state, 'DWN')} SPD={LANE_GBPS.get(speed, '??')}"
        yield f"{link_ends} {link}\n".encode()


def format_lfts(snapshot: Snapshot) -> Iterator[bytes]:
    if not snapshot.routes:
        return
    fabric, top_lid = snapshot.fabric, snapshot.routes.top_lid
    prefixes = _encode_chunks(f"0x{lid:04x} " for lid in range(top_lid + 1))
    outputs = _encode_chunks(f"{port:03d}" for port in range(NO_ROUTE))
    comments = _encode_chunks(
        f" # {_format_lid_owner(fabric, port)}\n" for port in _get_port_by_lid(fabric, top_lid).tolist()
    )
    for switch in fabric.get_present_switches():
        yield (
            f"Unicast lids [0-{top_lid}] of switch Lid {fabric.lid[fabric.first_port[switch]]} "
            f"guid {format_guid(fabric.node_guid[switch])} ('{_format_node_name(fabric, switch)}'):\n"
        ).encode()
        column = snapshot.routes.lfts[: top_lid + 1, fabric.switch_index[switch]]
        lids = np.flatnonzero(column != NO_ROUTE)
        yield _join_chunks(prefixes[lids], outputs[column[lids]], comments[lids])
        yield f"{top_lid} lids dumped\n".encode()


def format_unicast_routes(snapshot: Snapshot) -> Iterator[bytes]:
    """List the LFT entries, each with its hop count and whether a shorter path exists."""
    if not snapshot.routes:
        return
    fabric, top_lid = snapshot.fabric, snapshot.routes.top_lid
    lfts, port_by_lid, neighbors = (
        snapshot.routes.lfts[: top_lid + 1],
        _get_port_by_lid(fabric, top_lid),
        get_neighbor_switches(fabric),
    )
    is_ca_lid = (port_by_lid != NONE) & ~fabric.is_switch_port(port_by_lid)
    attached = np.where(is_ca_lid, fabric.peer[port_by_lid], port_by_lid)
    destination_switches = np.where(attached == NONE, NONE, fabric.switch_index[fabric.port_node[attached]])
    distances, lengths = compute_all_pairs_hops(neighbors), compute_route_lengths(lfts, neighbors, destination_switches)
    prefixes = _encode_chunks(f"0x{lid:04X} : " for lid in range(top_lid + 1))
    for switch in fabric.get_present_switches():
        yield f"dump_ucast_routes: Switch {format_guid(fabric.node_guid[switch])}\n".encode()
        yield b"LID    : Port : Hops : Optimal\n"
        index = fabric.switch_index[switch]
        hops, min_hops = lengths[:, index] + is_ca_lid, distances[index, destination_switches] + is_ca_lid
        better_port = distances[neighbors[index]].argmin(axis=0)[destination_switches] * (hops != min_hops)
        entries = np.column_stack([lfts[:, index], hops, min_hops, better_port]).astype(np.uint8)
        unique_entries, entry_of_lid = np.unique(entries.view(np.uint32)[1:, 0], return_inverse=True)
        yield _join_chunks(
            prefixes[1:], _encode_chunks(map(_format_route_entry, unique_entries.view("V4").tolist()))[entry_of_lid]
        )


def format_multicast_routes(snapshot: Snapshot) -> Iterator[bytes]:
    fabric = snapshot.fabric
    for switch in fabric.get_present_switches():
        masks = snapshot.mft_masks[:, fabric.switch_index[switch] :][:, :1]  # empty, if it came after the last join
        if len(groups := np.flatnonzero(masks.any(axis=(1, 2)))):
            yield f"\nSwitch {format_guid(fabric.node_guid[switch])}\nLID    : Out Port(s)\n".encode()
        for group in groups.tolist():
            port_list = _format_port_mask(masks[group].astype("<u2").tobytes())
            yield f"0x{FIRST_MULTICAST_LID + group:04X} :{port_list}\n".encode()


DUMPS = {
    "opensm-subnet.lst": format_subnet_list,
    "opensm-lfts.dump": format_lfts,
    "opensm.fdbs": format_unicast_routes,
    "opensm.mcfdbs": format_multicast_routes,
}


def _format_node_name(fabric: Fabric, node: int) -> str:
    """These formats have no escapes, so delimiters in a NodeDescription are replaced."""
    return fabric.format_node(node).translate(_NO_DELIMITERS)


def _get_port_by_lid(fabric: Fabric, top_lid: int) -> Ints:
    """Return the end port that has each LID, or NONE."""
    ports = fabric.get_end_ports()
    ports = ports[fabric.lid[ports] > 0]
    return build_port_by_lid(ports, fabric.lid[ports], fabric.lmc[ports])[: top_lid + 1].astype(np.int64)


def _format_lid_owner(fabric: Fabric, port: int) -> str:
    if port == NONE:
        return "unknown node and type"
    node = fabric.port_node[port]
    kind = _LONG_KINDS.get(NodeInfo(fabric.node_info[node]).node_type, "UNKNOWN")
    return f"{kind} portguid {format_guid(fabric.port_guid[port])}: '{_format_node_name(fabric, node)}'"


def _format_port_mask(mask: bytes) -> str:
    ports = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))
    return "".join(f" 0x{port:03X} " for port in ports.tolist())


@cache
def _format_route_entry(entry: bytes) -> str:
    port, hops, min_hops, better_port = entry
    if port == NO_ROUTE or hops >= UNREACHABLE_HOPS:
        return "UNREACHABLE\n"
    optimal = "yes" if hops == min_hops else f"No {min_hops} hop path possible via port {better_port}!"
    return f"{port:03d}  : {hops:02d}   : {optimal}\n"


def _encode_chunks(texts: Iterable[str]) -> TextChunks:
    return np.array([text.encode() for text in texts], object)


def _join_chunks(*columns: TextChunks) -> bytes:
    return b"".join(np.column_stack(columns).ravel().tolist())
