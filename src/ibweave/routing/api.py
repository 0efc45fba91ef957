"""Entry points for computing, repairing and importing routes. Every result has been verified."""

from contextlib import suppress
from functools import cache

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.fabric.model import Fabric
from ibweave.fabric.source import load_fabric
from ibweave.routing.deadlock.verify_mfts import VerifiedTree
from ibweave.routing.engine_chain import import_and_verify, route_by_chain
from ibweave.routing.model.destinations import find_destinations
from ibweave.routing.model.request import RoutingRequest
from ibweave.routing.model.result import RoutingError, RoutingResult
from ibweave.routing.model.saved_layers import SavedLayers
from ibweave.routing.model.switch_graph import build_switch_graph
from ibweave.routing.multicast import compute_tree_masks
from ibweave.routing.update.incremental import is_up_to_date
from ibweave.routing.update.write_order import plan_write_phases
from ibweave.util.arrays import Mask, Rows
from ibweave.wire.smp import LIDS_PER_BLOCK

PRELOAD_TOPOLOGIES = ("fattree2 4", "torus 5 3 1 1")  # trees and meshes use different kernels


def plan_routes(
    fabric: Fabric, config: Configuration, usable: Mask, previous: RoutingResult | None = None
) -> RoutingResult:
    """Route every end port with a LID. `previous` is repaired, or returned as is if the fabric has not changed."""
    graph = build_switch_graph(fabric, usable)
    destinations = find_destinations(fabric, usable, len(previous.lfts) if previous else LIDS_PER_BLOCK, config.routing)
    if previous and is_up_to_date(previous, graph, destinations):
        return previous
    return route_by_chain(RoutingRequest(fabric, config, graph, destinations, previous))


def import_routes(
    fabric: Fabric, config: Configuration, usable: Mask, lfts: Rows, saved_layers: SavedLayers | None = None
) -> RoutingResult | None:
    """Import LFTs read from the switches and fill in missing entries. Return None if they are unsafe.

    An engine named in routing_engine keeps only the entries that it could have computed itself.
    """
    graph = build_switch_graph(fabric, usable)
    destinations = find_destinations(fabric, usable, len(lfts), config.routing)
    saved_layers = saved_layers and saved_layers.reindex(graph.guid)
    request = RoutingRequest(fabric, config, graph, destinations, current_lfts=lfts, saved_layers=saved_layers)
    return route_by_chain(request) if config.options.routing_engine else import_and_verify(request)


@cache
def preload_kernels(engines: tuple[str, ...] = ()) -> None:
    """Load or compile the kernels that a takeover or a repair needs, with routing_engine set to `engines`."""
    for config in (Configuration.from_options(routing_engine=names) for names in dict.fromkeys([(), engines])):
        for topology in PRELOAD_TOPOLOGIES:
            with suppress(RoutingError):  # an engine may need another topology, or a file
                _route_import_and_repair(load_fabric(topology), config)


def _route_import_and_repair(fabric: Fabric, config: Configuration) -> None:
    usable = np.ones(fabric.port_count, np.bool_)
    ca_ports = fabric.get_ca_ports()
    routes = plan_routes(fabric, config, usable)
    VerifiedTree(fabric, routes, compute_tree_masks(fabric, routes, ca_ports, ca_ports[:0]), ca_ports, ca_ports[:0])
    list(plan_write_phases(fabric, np.roll(routes.lfts, 1, axis=1), None, routes))
    plan_routes(fabric, config, usable, import_routes(fabric, config, usable, routes.lfts))
    usable[ca_ports[0]] = False
    plan_routes(fabric, config, usable, routes)
