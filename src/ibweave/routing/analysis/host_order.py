"""The host order for MPI ranks that minimizes link sharing between adjacent ranks."""

from typing import NamedTuple

from ibweave.fabric.hosts import parse_host_name
from ibweave.fabric.model import Fabric
from ibweave.routing.model.destinations import COMPUTE_WEIGHT, estimate_traffic
from ibweave.routing.model.result import RoutingResult
from ibweave.util.formatting import format_guid


class HostEntry(NamedTuple):
    host: str | None  # the first word of the NodeDescription, unless that is a placeholder
    description: str
    port_guid: str


def list_hosts_in_rank_order(fabric: Fabric, routes: RoutingResult) -> list[HostEntry]:
    """Return one entry per compute CA port."""
    weight = estimate_traffic(fabric, routes.graph, routes.destinations).weight
    ports = routes.host_order
    entries = []
    for port in ports[weight[fabric.lid[ports]] == COMPUTE_WEIGHT].tolist():
        description = fabric.format_node(fabric.port_node[port])
        entries.append(HostEntry(parse_host_name(description), description, format_guid(fabric.port_guid[port])))
    return entries
