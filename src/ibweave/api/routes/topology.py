"""Endpoints that show the topology. Each handler's docstring is its OpenAPI summary."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from ibweave.api import models
from ibweave.api.context import ApiContext
from ibweave.api.link_status import BATCH_SIZE, LINK_STATES, UP, LinkStatus, build_port_references
from ibweave.api.topology_view import TopologyView
from ibweave.fabric.host_list import MAX_LIST_LENGTH
from ibweave.fabric.model import NONE
from ibweave.subnet.snapshot import Snapshot
from ibweave.util.arrays import Ints
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_gid, format_guid
from ibweave.wire.rates import MTU_BYTES, RATE_GBPS
from ibweave.wire.smp import FULL_MEMBER, MAX_HOPS, NodeInfo, NodeType

NodeOrPortName = Annotated[str, Meta(max_length=200, description="A name, GUID or LID, with `:PORT` to select a port.")]
NodeList = Annotated[
    str, Meta(max_length=MAX_LIST_LENGTH, description="A node, a port, a host, or a list such as `dgx[01-32],login1`.")
]

_KIND_BY_NODE_TYPE: dict[int, models.NodeKind] = {NodeType.SWITCH: "switch", NodeType.ROUTER: "router"}


class MapQuery(Struct, forbid_unknown_fields=True):
    layout: str = ""


class NodeQuery(Struct, forbid_unknown_fields=True):
    node: NodeList | None = None
    kind: models.NodeKind | None = None


class LinkQuery(Struct, forbid_unknown_fields=True):
    node: NodeList | None = None
    problems: bool = False


class PathQuery(Struct, forbid_unknown_fields=True):
    source: NodeOrPortName
    destination: NodeOrPortName


class TopQuery(Struct, forbid_unknown_fields=True):
    count: Annotated[int, Meta(ge=1, le=1000)] = 10


def get_map(api_context: ApiContext, query: MapQuery) -> models.Map:
    """Return the fabric as columns. If `layout` is the current digest, only the volatile columns are sent."""
    link_status = LinkStatus(api_context)
    topology_view = link_status.topology_view
    fabric = topology_view.fabric
    layout = topology_view.layout
    node_columns = link_columns = None
    if query.layout != layout.digest:
        levels = layout.levels.tolist()
        first_ports = fabric.first_port.tolist()
        node_columns = models.MapNodes(layout.names, layout.guids, _get_node_kinds(topology_view), levels, first_ports)
        columns = (
            layout.local_ports,
            layout.remote_ports,
            fabric.port_node[layout.local_ports],
            fabric.port_node[layout.remote_ports],
        )
        link_columns = models.MapCables(*(column.tolist() for column in columns))
    ports_with_lid = np.flatnonzero(fabric.lid)[::-1]
    lids = np.zeros(fabric.node_count, np.int64)
    lids[fabric.port_node[ports_with_lid]] = fabric.lid[ports_with_lid]  # the lowest port's LID is written last
    return models.Map(
        layout.digest,
        node_columns,
        link_columns,
        lids.tolist(),
        topology_view.node_present.tolist(),
        LINK_STATES,
        link_status.state.tolist(),
        link_status.gbps.tolist(),
        link_status.load.tolist(),
    )


def list_nodes(api_context: ApiContext, query: NodeQuery) -> Iterator[models.Node]:
    """List every node that is present or has a known link, or those that `node` selects."""
    topology_view = api_context.get_topology_view()
    node_indexes = (
        topology_view.list_known_nodes() if query.node is None else list(dict(topology_view.resolve_names(query.node)))
    )
    return (
        node for node in build_node_records(topology_view, np.array(node_indexes)) if query.kind in (None, node.kind)
    )


def list_links(api_context: ApiContext, query: LinkQuery) -> Iterator[models.Link]:
    """List every known link, or those that `node` selects. With `problems`, only those whose state is not `up`."""
    link_status = LinkStatus(api_context)
    fabric = link_status.topology_view.fabric
    layout = link_status.topology_view.layout
    ports = np.sort(layout.local_ports)
    if query.node is not None:
        ports = np.array(link_status.topology_view.resolve_ports(query.node))
        is_node = fabric.port_number[ports] == 0
        ports = np.append(ports[~is_node], fabric.get_node_ports(fabric.port_node[ports[is_node]]))
        ports = ports[layout.link_by_port[ports] != NONE]
        ports = ports[np.sort(np.unique(layout.link_by_port[ports], return_index=True)[1])]  # each link once
    return link_status.build_link_records(
        ports[link_status.state[layout.link_by_port[ports]] != UP] if query.problems else ports
    )


def get_path(api_context: ApiContext, query: PathQuery) -> models.Path:
    """Trace the route from the source port to the destination's base LID, hop by hop."""
    link_status = LinkStatus(api_context)
    snapshot = link_status.topology_view.snapshot
    fabric = link_status.topology_view.fabric
    source, destination = (
        int(fabric.end_port_of[link_status.topology_view.find_port(text)]) for text in (query.source, query.destination)
    )
    for port in (source, destination):
        if not (fabric.present[port] and fabric.lid[port]):
            raise OperatorError(f"{fabric.format_port(port)} is not up", "See `ibweave links --problems`")
    egress_ports, is_delivered = _trace_path(snapshot, source, destination)
    source_end, destination_end = build_port_references(link_status.topology_view, np.array([source, destination]))
    source_pkeys = snapshot.pkeys[source]
    destination_pkeys = snapshot.pkeys[destination]
    shared_pkeys = {
        source_pkey & ~FULL_MEMBER
        for source_pkey in source_pkeys
        for destination_pkey in destination_pkeys
        if (source_pkey ^ destination_pkey) & ~FULL_MEMBER == 0 and (source_pkey | destination_pkey) & FULL_MEMBER
    }
    return models.Path(
        source_end,
        destination_end,
        int(fabric.lid[source]),
        int(fabric.lid[destination]),
        list(link_status.build_link_records(np.array(egress_ports, np.int64))),
        is_delivered,
        int(snapshot.routes.get_path_sl(fabric, source, destination)) if snapshot.routes else 0,
        [f"{pkey:#06x}" for pkey in sorted(shared_pkeys - {0})],
    )


def get_top_usage(api_context: ApiContext, query: TopQuery) -> models.Top:
    """Return the links with the highest load, and the ports that have sent the most SA requests."""
    link_status = LinkStatus(api_context)
    topology_view = link_status.topology_view
    peak_gbps = np.maximum(link_status.sent_gbps, link_status.received_gbps)
    busiest_links = np.lexsort((-peak_gbps, -link_status.load))[: query.count]
    busiest_links = busiest_links[peak_gbps[busiest_links] > 0]
    ports = np.where(
        link_status.sent_gbps >= link_status.received_gbps,
        topology_view.layout.local_ports,
        topology_view.layout.remote_ports,
    )[busiest_links]
    request_count_by_port = api_context.service.sa.get_statistics().requests_by_port
    top_requesters = [
        port
        for port, _ in request_count_by_port.most_common(query.count)
        if 0 <= port < topology_view.fabric.port_count
    ]
    clients = [
        models.SaRequester(end, request_count_by_port[end.index])
        for end in build_port_references(topology_view, np.array(top_requesters, np.int64))
    ]
    return models.Top(list(link_status.build_link_records(ports)), clients, api_context.service.perfmgr.sweep_time_s)


def list_multicast_groups(api_context: ApiContext) -> Iterator[models.Group]:
    """List the multicast groups, with their members' port GUIDs."""
    api_context.get_topology_view()
    return (
        models.Group(
            format_gid(record.mgid),
            f"{record.mlid:#06x}",
            f"{record.pkey & ~FULL_MEMBER:#06x}",
            MTU_BYTES.get(record.mtu),
            RATE_GBPS.get(record.rate),
            record.sl,
            configured,
            [format_guid(guid) for guid in members],
        )
        for record, configured, members in api_context.service.sa.get_groups()
    )


def build_node_records(topology_view: TopologyView, node_indexes: Ints) -> Iterator[models.Node]:
    fabric = topology_view.fabric
    layout = topology_view.layout
    kinds = _get_node_kinds(topology_view)
    port_counts = NodeInfo.port_count.get_column(fabric.node_info).tolist()
    link_counts = np.bincount(fabric.port_node[fabric.get_linked_ports()], minlength=fabric.node_count).tolist()
    levels = layout.levels.tolist()
    present = topology_view.node_present.tolist()
    for batch_start in range(0, len(node_indexes), BATCH_SIZE):
        batch = {
            node: models.Node(
                layout.names[node], layout.guids[node], kinds[node], levels[node], present[node], port_counts[node],
                link_counts[node], []
            )
            for node in node_indexes[batch_start : batch_start + BATCH_SIZE].tolist()
        }  # fmt: skip
        ports = fabric.get_node_ports(node_indexes[batch_start : batch_start + BATCH_SIZE])
        ports = ports[fabric.port_guid[ports] != 0]
        columns = fabric.port_node, fabric.port_number, fabric.port_guid, fabric.lid
        for node, port_number, guid, lid in zip(*(column[ports].tolist() for column in columns), strict=True):
            batch[node].addresses.append(models.NodePort(port_number, format_guid(guid), lid))
        yield from batch.values()


def _get_node_kinds(topology_view: TopologyView) -> list[models.NodeKind]:
    return [
        _KIND_BY_NODE_TYPE.get(node_type, "host")
        for node_type in NodeInfo.node_type.get_column(topology_view.fabric.node_info).tolist()
    ]


def _trace_path(snapshot: Snapshot, source: int, destination: int) -> tuple[list[int], bool]:
    """Return a packet's egress ports, and whether it reaches `destination`."""
    fabric = snapshot.fabric
    routes = snapshot.routes
    lid = snapshot.fabric.lid[destination]
    egress_ports: list[int] = []
    port = source
    while fabric.end_port_of[port] != destination and len(egress_ports) <= MAX_HOPS:
        node = fabric.port_node[port]
        if (switch := fabric.switch_index[node]) != NONE:
            port_number = int(routes.lfts[lid, switch]) if routes and lid < len(routes.lfts) else 0
            if not 0 < port_number <= NodeInfo(fabric.node_info[node]).port_count:
                break
            port = int(fabric.first_port[node]) + port_number
        elif egress_ports:
            break
        if fabric.peer[port] == NONE:
            break
        egress_ports.append(port)
        port = int(fabric.peer[port])
    return egress_ports, bool(fabric.end_port_of[port] == destination)
