"""The desired SL2VL and VL arbitration tables of each port (IBA 7.6.6, 7.6.9).

VLs are taken modulo the link's operational VL count, so that no SL is discarded on a link with few VLs.
"""

from collections.abc import Iterator
from typing import get_args

import numpy as np

from ibweave.config.options import Options
from ibweave.config.qos_tables import PortKind, VlSettings, resolve_vl_settings
from ibweave.config.value_parsers import Pairs
from ibweave.fabric.model import NONE, Fabric
from ibweave.fabric.per_port import PerPort
from ibweave.util.arrays import Ints, Mask
from ibweave.wire.smp import DATA_SIZE, Capability, NodeInfo, NodeType, PortInfo, SwitchInfo

SL2VL_SIZE = 8  # bytes: a 4-bit VL for each of 16 SLs
DISCARD_VL = 15  # in an SL2VL table, drops the SL's packets
ENTRIES_PER_BLOCK = DATA_SIZE // 2
PORT_KINDS: tuple[PortKind, ...] = get_args(PortKind)

_VL_COUNTS = np.array([1, 1, 2, 4, 8, *[15] * 11])  # by OperationalVLs


def group_ports_by_row(ports: Ints, *columns: Ints | Mask) -> Iterator[tuple[list[int], Ints]]:
    """Return each distinct row of `columns`, with the ports that have it."""
    order = np.lexsort(columns)
    rows = np.stack(columns, axis=1)[order]
    starts = np.flatnonzero(np.diff(rows, axis=0, prepend=rows[:1] - 1).any(axis=1))
    return zip(rows[starts].tolist(), np.split(ports[order], starts[1:]), strict=False)


def get_qos_ports(fabric: Fabric) -> Ints:
    """Return the ports that have QoS tables: linked ports and enhanced port 0s."""
    is_enhanced = SwitchInfo.enhanced_port0.get_column(fabric.switch_info)[fabric.port_node] == 1
    return np.flatnonzero(fabric.present & ((fabric.peer != NONE) | (is_enhanced & (fabric.port_number == 0))))


def get_settings_by_kind(options: Options) -> tuple[VlSettings, ...]:
    return tuple(resolve_vl_settings(options, kind) if options.qos else VlSettings() for kind in PORT_KINDS)


def get_vl_high_limits(fabric: Fabric, options: Options, ports: Ints) -> Ints:
    """Return the desired PortInfo.VLHighLimit of each port."""
    limits = np.array([settings.high_limit for settings in get_settings_by_kind(options)])
    port_limits: Ints = limits[_get_port_kinds(fabric, ports)] * _has_vl_arbitration(fabric, ports)
    return port_limits


def compute_sl2vl_tables(
    fabric: Fabric, options: Options, routed_sl2vl: PerPort[bytes] | None, ports: Ints, tables: PerPort[bytes]
) -> Ints:
    """Return the id in `tables` of each port's SL2VL table. The routing engine's overrides the configured one."""
    settings, table_ids = get_settings_by_kind(options), np.zeros(fabric.port_count, np.int64)
    routed_sl2vl = routed_sl2vl.copy() if routed_sl2vl else PerPort(0, b"")
    routed_sl2vl.grow(fabric.port_count)
    capable_ports = ports[fabric.has_capability(ports, Capability.SL_MAPPING)]
    for (kind, vl_count, routed_id), group in group_ports_by_row(
        capable_ports,
        _get_port_kinds(fabric, capable_ports),
        _get_vl_counts(fabric, capable_ports),
        routed_sl2vl.ids[capable_ports],
    ):
        if routed_id:
            vl_by_sl = [vl for pair in routed_sl2vl.values[routed_id] for vl in divmod(pair, 16)]
        else:
            vl_by_sl = list(settings[kind].sl2vl)
            vl_count = min(vl_count, settings[kind].max_vls)
        hex_digits = "".join(f"{vl if vl == DISCARD_VL else vl % vl_count:x}" for vl in vl_by_sl)
        table_ids[group] = tables.intern_value(bytes.fromhex(hex_digits))
    return table_ids[ports]


def compute_vlarb_tables(
    fabric: Fabric, options: Options, routed_vl_count: int, ports: Ints, tables: PerPort[bytes]
) -> Ints:
    """Return the id in `tables` of each port's four blocks: two of low priority, then two of high."""
    settings, table_ids = get_settings_by_kind(options), np.zeros(fabric.port_count, np.int64)
    capable_ports = ports[_has_vl_arbitration(fabric, ports)]
    columns = (
        _get_port_kinds(fabric, capable_ports),
        _get_vl_counts(fabric, capable_ports),
        *get_vlarb_capacities(fabric, capable_ports),
    )
    for (kind, vl_count, low_capacity, high_capacity), group in group_ports_by_row(capable_ports, *columns):
        kind_settings = settings[kind]
        vl_count = min(vl_count, max(kind_settings.max_vls, routed_vl_count))
        table_ids[group] = tables.intern_value(
            _encode_vlarb_entries(kind_settings.vlarb_low[:low_capacity], vl_count)
            + _encode_vlarb_entries(kind_settings.vlarb_high[:high_capacity], vl_count)
        )
    return table_ids[ports]


def get_vlarb_capacities(fabric: Fabric, ports: Ints) -> tuple[Ints, Ints]:
    low_capacities = PortInfo.vl_arbitration_low_cap.get_column(fabric.port_info)[ports]
    high_capacities = PortInfo.vl_arbitration_high_cap.get_column(fabric.port_info)[ports]
    return low_capacities, high_capacities


def _encode_vlarb_entries(entries: Pairs, vl_count: int) -> bytes:
    return b"".join(bytes([vl % vl_count, weight]) for vl, weight in entries).ljust(2 * DATA_SIZE, b"\0")


def _get_port_kinds(fabric: Fabric, ports: Ints) -> Ints:
    node_type = NodeInfo.node_type.get_column(fabric.node_info)[fabric.port_node[ports]]
    return np.select(
        [node_type == NodeType.CA, node_type == NodeType.ROUTER, fabric.port_number[ports] == 0],
        [PORT_KINDS.index("ca"), PORT_KINDS.index("rtr"), PORT_KINDS.index("sw0")],
        PORT_KINDS.index("swe"),
    )


def _get_vl_counts(fabric: Fabric, ports: Ints) -> Ints:
    vl_counts: Ints = _VL_COUNTS[PortInfo.operational_vls.get_column(fabric.port_info)[ports]]
    return vl_counts


def _has_vl_arbitration(fabric: Fabric, ports: Ints) -> Mask:
    is_capable: Mask = PortInfo.vl_cap.get_column(fabric.port_info)[ports] > 1
    return is_capable
