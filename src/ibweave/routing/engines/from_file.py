"""The `file` engine: LFTs from a dump, with missing entries filled in."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ibweave.config.parsers.routing_files import DumpedLft
from ibweave.fabric.model import NONE, Fabric
from ibweave.routing.deadlock.switch_order import compute_initial_order
from ibweave.routing.engines.minhop import fit_single_vl
from ibweave.routing.model.request import RoutingRequest
from ibweave.routing.model.result import RoutingError, RoutingResult, create_empty_lfts
from ibweave.util.arrays import Rows
from ibweave.wire.smp import NO_ROUTE


def route_from_file(request: RoutingRequest, name: str) -> RoutingResult:
    lfts = build_lfts_from_dump(request.fabric, request.config.routing.tables, request.lft_shape)
    traffic = request.estimate_traffic()
    lids = request.sort_lids(traffic, compute_initial_order(request.graph, traffic))
    delivered_count = int(
        (lfts[lids, request.destinations.switch[lids]] == request.destinations.port_number[lids]).sum()
    )
    if delivered_count * 2 <= len(lids):
        raise RoutingError(f"lfts_file delivers only {delivered_count:,} of its {len(lids):,} LIDs")
    lfts[:, request.graph.component == NONE] = NO_ROUTE
    lfts[request.destinations.switch == NONE] = NO_ROUTE
    routes = fit_single_vl(request._replace(current_lfts=None), request.build_result(name, lfts, lids))
    if changed_count := int((routes.lfts[lids] != lfts[lids]).sum()):
        note = f"{changed_count:,} entries of lfts_file were missing, invalid or unsafe, and were rerouted"
        return replace(routes, notes=(note,))
    return routes


def build_lfts_from_dump(fabric: Fabric, dumps: Mapping[int, DumpedLft], shape: tuple[int, int]) -> Rows:
    """Return the dumped LFTs. An entry with a port GUID is moved to that port's current LID."""
    lfts = create_empty_lfts(*shape)
    end_ports = fabric.get_end_ports()
    end_ports = end_ports[np.argsort(fabric.port_guid[end_ports])]
    guids = fabric.port_guid[end_ports]
    for switch, guid in enumerate(fabric.node_guid[fabric.switches].tolist()):
        if (dump := dumps.get(guid)) is not None:
            ports = end_ports[np.searchsorted(guids, dump.port_guids).clip(max=len(end_ports) - 1)]
            current_lids = fabric.lid[ports] + dump.lids % (1 << fabric.lmc[ports])
            is_matched = (fabric.port_guid[ports] == dump.port_guids) & (fabric.lid[ports] > 0)
            for lids, is_valid in (
                (dump.lids, (dump.port_guids == 0) & (dump.lids < len(lfts))),
                (current_lids, is_matched),
            ):
                lfts[lids[is_valid], switch] = dump.ports[is_valid]
    return lfts
