"""Encodes the known links by GUID and port number, so that the records are independent of an SM's port indexes."""

from collections.abc import Iterable
from typing import Annotated

import numpy as np
from msgspec import Meta, Raw, Struct

from ibweave.fabric.model import NONE, Fabric
from ibweave.sm.health.replicated_table import encode_record
from ibweave.sm.state.fabric_state import FabricState
from ibweave.util.arrays import Guids, Ints, Mask
from ibweave.util.clock import get_loop_time
from ibweave.util.formatting import format_guid
from ibweave.wire.smp import DATA_SIZE, NodeInfo

type Guid = Annotated[str, Meta(pattern="^0x[0-9a-f]{16}$")]
type PortNumber = Annotated[int, Meta(ge=0, le=254)]
type PortId = tuple[str, PortNumber]  # node GUID and port number


class NodeRecord(Struct, array_like=True):
    """The data needed to name an absent node. Each link is in the record of one of its ends."""

    guid: Guid
    node_type: Annotated[int, Meta(ge=1, le=3)]
    port_count: PortNumber
    description: str
    port_guids: list[tuple[PortNumber, Guid]]
    links: list[tuple[PortNumber, str, PortNumber]]  # local port number, remote node GUID, remote port number


class PortIndex:
    """Finds the ports of the nodes that `fabric` has now."""

    def __init__(self, fabric: Fabric) -> None:
        is_present = np.isin(np.arange(fabric.node_count), fabric.port_node[fabric.present])
        nodes = np.argsort(is_present, kind="stable")  # of two nodes with one GUID, the present one wins
        port_counts = NodeInfo.port_count.get_column(fabric.node_info)
        columns = fabric.node_guid[nodes].tolist(), fabric.first_port[nodes].tolist(), port_counts[nodes].tolist()
        self._port_ranges = {format_guid(guid): (first, count) for guid, first, count in zip(*columns, strict=True)}

    def find_port(self, guid: str, number: int) -> int:
        """Return NONE if there is no such port."""
        first_port, port_count = self._port_ranges.get(guid, (NONE, NONE))
        return first_port + number if number <= port_count else NONE


def get_port_id(fabric: Fabric, port: int) -> PortId:
    return format_guid(fabric.node_guid[fabric.port_node[port]]), int(fabric.port_number[port])


def encode_nodes(fabric: Fabric, known_peer: Ints, nodes: Ints) -> dict[str, Raw | None]:
    """Return the record of each of `nodes` by its key, or None for a node without known links."""
    node_info = fabric.node_info[nodes]
    identities = (
        fabric.node_guid[nodes],
        NodeInfo.node_type.get_column(node_info),
        NodeInfo.port_count.get_column(node_info),
    )
    records = {}
    for node, guid, node_type, port_count in zip(
        nodes.tolist(), *(column.tolist() for column in identities), strict=True
    ):
        description = bytes(fabric.description[node]).partition(b"\0")[0].decode(errors="replace")
        records[node] = NodeRecord(format_guid(guid), node_type, port_count, description, [], [])

    ports = fabric.get_node_ports(nodes)
    end_ports = ports[fabric.port_guid[ports] != 0]
    for node, number, guid in _zip_columns(end_ports, fabric.port_node, fabric.port_number, fabric.port_guid):
        records[node].port_guids.append((number, format_guid(guid)))

    ports = ports[known_peer[ports] != NONE]
    local = ports[_owns_link_record(fabric, ports, known_peer[ports])]
    remote = known_peer[local]
    remote_ids = zip(
        fabric.node_guid[fabric.port_node[remote]].tolist(), fabric.port_number[remote].tolist(), strict=True
    )
    local_ids = _zip_columns(local, fabric.port_node, fabric.port_number)
    for (node, number), (remote_guid, remote_number) in zip(local_ids, remote_ids, strict=True):
        records[node].links.append((number, format_guid(remote_guid), remote_number))

    linked_nodes = set(fabric.port_node[ports].tolist())
    return {
        f"{record.guid}/{record.node_type}/{record.port_count}": encode_record(record) if node in linked_nodes else None
        for node, record in records.items()
    }


def restore_links(fabric_state: FabricState, records: list[NodeRecord]) -> PortIndex:
    """Replace `fabric_state.known_peer`, and add the nodes that discovery did not find as absent nodes."""
    fabric = fabric_state.fabric
    index = PortIndex(fabric)
    if absent_records := [record for record in records if index.find_port(record.guid, 0) == NONE]:
        _add_absent_nodes(fabric_state, absent_records)
        fabric_state.update_directed_routes(get_loop_time())
        index = PortIndex(fabric)
    links = [
        (index.find_port(record.guid, number), index.find_port(remote_guid, remote_number))
        for record in records
        for number, remote_guid, remote_number in record.links
        if number and remote_number
    ]
    link_ends = np.array(links, np.int64).reshape(-1, 2)
    local, remote = link_ends[(link_ends != NONE).all(axis=1) & (link_ends[:, 0] != link_ends[:, 1])].T
    fabric_state.restore_known_links(local, remote)
    return index


def _add_absent_nodes(fabric_state: FabricState, records: list[NodeRecord]) -> None:
    node_info = NodeInfo.pack_rows(len(records))
    NodeInfo.node_guid.set_column(node_info, np.array([int(record.guid, 16) for record in records], np.uint64))
    NodeInfo.node_type.set_column(node_info, np.array([record.node_type for record in records]))
    NodeInfo.port_count.set_column(node_info, np.array([record.port_count for record in records]))
    for node, record in zip(fabric_state.add_absent_nodes(node_info).tolist(), records, strict=True):
        description = record.description.encode()[:DATA_SIZE].ljust(DATA_SIZE, b"\0")
        port_guids = {number: int(guid, 16) for number, guid in record.port_guids if number <= record.port_count}
        fabric_state.restore_node_identity(node, description, port_guids)


def _owns_link_record(fabric: Fabric, local: Ints, remote: Ints) -> Mask:
    """Return whether each link is stored with its `local` end: the lower GUID, then the lower port number."""
    local_guid = fabric.node_guid[fabric.port_node[local]]
    remote_guid = fabric.node_guid[fabric.port_node[remote]]
    return np.where(local_guid == remote_guid, local < remote, local_guid < remote_guid)


def _zip_columns(ports: Ints, *columns: Ints | Guids) -> Iterable[tuple[int, ...]]:
    return zip(*(column[ports].tolist() for column in columns), strict=True)
