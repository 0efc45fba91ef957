"""Endpoints that move routes off a link or a switch before maintenance, and restore them afterwards."""

from http import HTTPStatus

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from ibweave.api import models
from ibweave.api.context import ApiContext, ApiError
from ibweave.api.routes.control import apply_change
from ibweave.api.routes.topology import NodeList
from ibweave.api.topology_view import TopologyView
from ibweave.events.types import DrainAdded, DrainsRemoved, PortId
from ibweave.fabric.model import NONE
from ibweave.fabric.name_lookup import get_default_port
from ibweave.runtime_config.drain_safety import find_drained_switches
from ibweave.runtime_config.drains import Drains, format_drain
from ibweave.util.arrays import Ints
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_list


class DrainRequest(Struct, forbid_unknown_fields=True):
    """With `force`, a drain that would disconnect nodes moves only the routes that have an alternative."""

    target: NodeList
    force: bool = False


class UndrainRequest(Struct, forbid_unknown_fields=True):
    target: NodeList


def list_drains(api_context: ApiContext) -> list[models.Drain]:
    """Return the drained links and switches."""
    return build_drain_records(api_context.get_topology_view_or_none(), api_context.runtime_config.drains)


def build_drain_records(topology_view: TopologyView | None, drains: frozenset[tuple[int, int]]) -> list[models.Drain]:
    return [_build_drain_record(topology_view, drain, drains) for drain in sorted(drains)]


async def add_drain(api_context: ApiContext, request: DrainRequest) -> models.Drain:
    """Move routes off switches, or off the links at ports: all or none. Responds once the LFTs are programmed."""
    topology_view = api_context.get_topology_view()
    ports = [_select_drain_port(topology_view, port) for port in _resolve_targets(topology_view, request.target)]
    port_by_drain = {_get_drain_key(topology_view, port): port for port in ports}

    async def commit_change() -> None:
        await api_context.runtime_config.add_drain(*port_by_drain, force=request.force)
        for drain, port in port_by_drain.items():
            api_context.event_log.publish(DrainAdded(PortId(*drain), _format_target(topology_view, port)))

    copies = await apply_change(api_context, commit_change)
    drained_view, drains = api_context.get_topology_view(), api_context.runtime_config.drains
    records = [_build_drain_record(drained_view, drain, drains) for drain in port_by_drain]
    route_counts = [record.routes_left for record in records if record.routes_left is not None]
    return models.Drain(
        ",".join(record.target for record in records),
        format_list(record.name for record in records),
        sum(route_counts) if route_counts else None,
        copies,
        _compute_capacity(drained_view, drains),
    )


def _resolve_targets(topology_view: TopologyView, text: str) -> list[int]:
    return [get_default_port(topology_view.fabric, [match]) for match in topology_view.resolve_names(text)]


def _select_drain_port(topology_view: TopologyView, port: int) -> int:
    """Return the port that identifies the drain of `port`: the same one from either end of a link."""
    fabric = topology_view.fabric
    if not len(links := topology_view.get_links_at(port)):
        raise OperatorError(f"{fabric.format_port(port)} has no link", "See `ibweave links`")
    if fabric.port_number[port]:
        port = int(topology_view.layout.local_ports[links[0]])
        if not fabric.is_switch_port(topology_view.layout.remote_ports[links])[0]:
            cause = f"{topology_view.format_link(links[0])} is the only link of that HCA port"
            raise ApiError(HTTPStatus.CONFLICT, cause, "Stop the host's jobs instead")
    return port


async def remove_drains(api_context: ApiContext, request: UndrainRequest) -> models.ActionResult:
    """Allow routes through a switch and its links again, or over the link at a port."""
    topology_view = api_context.get_topology_view()

    def matches_target(drain: tuple[int, int]) -> bool:
        port = topology_view.find_switch_port(*drain)
        return port != NONE and (
            port in target_ports or (drain[1] != 0 and topology_view.layout.link_by_port[port] in links)
        )

    # An exact key matches even if the switch has not been discovered.
    keys = set(request.target.split(","))
    matching_drains = {drain for drain in api_context.runtime_config.drains if format_drain(drain) in keys}
    if len(matching_drains) < len(keys):
        target_ports = _resolve_targets(topology_view, request.target)
        links = np.concatenate([topology_view.get_links_at(port) for port in target_ports])
        if not (matching_drains := set(filter(matches_target, api_context.runtime_config.drains))):
            raise ApiError(
                HTTPStatus.NOT_FOUND,
                f"{format_list(_format_target(topology_view, port) for port in target_ports)} is not drained",
                "See `ibweave status`",
            )
    names = [_build_drain_record(topology_view, drain, frozenset()).name for drain in sorted(matching_drains)]
    message = f"Undrained {format_list(names)}"

    async def commit_change() -> None:
        await api_context.runtime_config.remove_drains(matching_drains)
        api_context.event_log.publish(DrainsRemoved(tuple(map(PortId._make, sorted(matching_drains))), tuple(names)))

    return models.ActionResult(message, await apply_change(api_context, commit_change))


def _compute_capacity(topology_view: TopologyView, drains: Drains) -> models.Capacity | UnsetType:
    """A link that a drain could not take out of use, because nothing else reaches a node, counts as drained too."""
    fabric = topology_view.fabric
    ports = fabric.get_linked_ports()
    ports = ports[fabric.is_switch_port(ports) & fabric.is_switch_port(fabric.peer[ports])]
    nodes, drained_switches = fabric.port_node[ports], find_drained_switches(fabric, drains)
    is_drained = np.zeros(fabric.port_count, np.bool_)
    is_drained[[port for drain in drains if (port := topology_view.find_switch_port(*drain)) != NONE]] = True
    is_drained[ports] |= np.isin(nodes, drained_switches)
    rates = fabric.get_link_gbps(ports)
    total_gbps = np.bincount(nodes, rates)
    remaining_gbps = np.bincount(nodes, rates * ~(is_drained[ports] | is_drained[fabric.peer[ports]]))
    if not len(switches := np.setdiff1d(nodes, drained_switches)):
        return UNSET
    fractions = remaining_gbps[switches] / total_gbps[switches]
    return models.Capacity(
        round(float(remaining_gbps.sum() / total_gbps.sum()), 4),
        fabric.format_node(int(switches[fractions.argmin()])),
        round(float(fractions.min()), 4),
    )


def _get_drain_key(topology_view: TopologyView, port: int) -> tuple[int, int]:
    fabric = topology_view.fabric
    return int(fabric.node_guid[fabric.port_node[port]]), int(fabric.port_number[port])


def _format_target(topology_view: TopologyView, port: int) -> str:
    link = topology_view.layout.link_by_port[port]
    return topology_view.fabric.format_port(port) if link == NONE else topology_view.format_link(link)


def _build_drain_record(topology_view: TopologyView | None, drain: tuple[int, int], drains: Drains) -> models.Drain:
    if topology_view is None or (port := topology_view.find_switch_port(*drain)) == NONE:
        return models.Drain(format_drain(drain), format_drain(drain), None)
    return models.Drain(
        format_drain(drain),
        _format_target(topology_view, port),
        _count_remaining_routes(topology_view, port, find_drained_switches(topology_view.fabric, drains)),
    )


def _count_remaining_routes(topology_view: TopologyView, port: int, drained_switches: Ints) -> int | None:
    """A drained switch keeps one link for its own LID and its aggregation node. Those routes are not counted."""
    fabric = topology_view.fabric
    layout = topology_view.layout
    routes = topology_view.snapshot.routes
    if routes is None:
        return None
    links = topology_view.get_links_at(port)
    links = links[topology_view.connected[links]]
    egress_ports = np.append(layout.local_ports[links], layout.remote_ports[links])
    egress_ports = egress_ports[
        fabric.is_switch_port(egress_ports) & ~np.isin(fabric.port_node[egress_ports], drained_switches)
    ]
    lids = topology_view.ca_lids[topology_view.ca_lids < len(routes.lfts)]
    lft_entries = routes.lfts[np.ix_(lids, fabric.switch_index[fabric.port_node[egress_ports]])]
    return int((lft_entries == fabric.port_number[egress_ports].astype(np.uint8)).sum())
