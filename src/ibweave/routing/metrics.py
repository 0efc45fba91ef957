"""Quality metrics of a set of LFTs, independent of the engine or SM that computed them."""

from typing import NamedTuple

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.routing.deadlock.verify import find_credit_loop
from ibweave.routing.model.destinations import LidDestinations
from ibweave.routing.model.switch_graph import SwitchGraph
from ibweave.routing.model.verification import Turns
from ibweave.util.arrays import Ints, Rows
from ibweave.util.jit import kernel
from ibweave.wire.smp import MAX_HOPS

PAIRING_COUNT, PAIRING_SEED = 50, 7


class RoutingMetrics(NamedTuple):
    switches: int
    hosts: int
    unreachable: int  # (switch with CAs, CA LID) pairs with no route
    switch_unreachable: int  # missing routes from CAs to switch LIDs, and back
    credit_loop: bool  # whether CA-to-CA routes can deadlock on a single VL
    max_link_routes: int  # CA pairs on the most loaded ISL
    bisection: float | None  # the mean fraction of link rate over random CA pairings
    mean_hops: float  # ISLs per CA pair


def compute_metrics(graph: SwitchGraph, destinations: LidDestinations, lfts: Rows) -> RoutingMetrics:
    ca_lids = destinations.get_ca_lids()
    present = graph.component != NONE
    sender_counts = np.bincount(destinations.switch[ca_lids], minlength=len(graph.remote_switch))
    unreachable, load, turns = trace_routes(
        graph, destinations, lfts, sender_counts, np.flatnonzero(destinations.port_number > 0)
    )
    if destinations.lid_offset.any():
        load = trace_routes(graph, destinations, lfts, sender_counts, ca_lids)[1]
    switch_lids = np.flatnonzero(
        (destinations.switch != NONE) & (destinations.port_number == 0) & (destinations.lid_offset == 0)
    )
    missing_to_switches = trace_routes(graph, destinations, lfts, sender_counts, switch_lids)[0]
    missing_from_switches = trace_routes(
        graph, destinations, lfts, (present & (sender_counts == 0)).astype(np.int64), ca_lids
    )[0]
    return RoutingMetrics(
        switches=int(present.sum()),
        hosts=len(ca_lids),
        unreachable=unreachable,
        switch_unreachable=missing_to_switches + missing_from_switches,
        credit_loop=len(find_credit_loop(graph, turns)) > 0,
        max_link_routes=int(load.max(initial=0)),
        bisection=round(estimate_bisection(graph, destinations, lfts), 3) if len(ca_lids) > 1 else None,
        mean_hops=round(int(load.sum()) / max(len(ca_lids) * (len(ca_lids) - 1), 1), 3),
    )


def trace_routes(
    graph: SwitchGraph, destinations: LidDestinations, lfts: Rows, sender_counts: Ints, lids: Ints
) -> tuple[int, Ints, Turns]:
    """Trace from each switch with senders to `lids`. Return the failure count, the senders per link, and the turns."""
    load = np.zeros_like(graph.remote_switch)
    turns = np.zeros((*graph.remote_switch.shape, graph.remote_switch.shape[1]), np.uint16)
    failure_count = _trace_all_routes(
        graph.remote_switch,
        graph.remote_port,
        destinations,
        lfts,
        sender_counts,
        lids,
        load,
        turns,
        np.empty(MAX_HOPS + 1, np.int64),
    )
    return failure_count, load, turns


def estimate_bisection(
    graph: SwitchGraph, destinations: LidDestinations, lfts: Rows, pairing_count: int = PAIRING_COUNT
) -> float:
    """Pair CAs at random with flows both ways. Return the mean of 1 / (flow count on a flow's most loaded link)."""
    ca_lids = destinations.get_ca_lids()
    rng = np.random.default_rng(PAIRING_SEED)
    flow_count = len(ca_lids) // 2 * 2
    links = np.empty((flow_count, MAX_HOPS + 1), np.int64)
    hops = np.empty(flow_count, np.int64)
    total = 0.0
    for _ in range(pairing_count):
        flows = np.zeros(graph.remote_switch.size, np.int64)
        total += _sum_flow_rates(
            graph.remote_switch, destinations, lfts, rng.permutation(ca_lids)[:flow_count], links, hops, flows
        )
    return total / pairing_count / flow_count


@kernel
def _trace_route(
    remote_switch: Ints, lfts: Rows, switch: int, lid: int, dest_switch: int, egress_port: int, links: Ints
) -> int:
    """Fill `links` with the route's flat link indexes. Return the hop count, or NONE if the route fails."""
    for hops in range(len(links)):
        port_number = lfts[lid, switch]
        if switch == dest_switch and port_number == egress_port:
            return hops
        if port_number >= remote_switch.shape[1] or remote_switch[switch, port_number] == NONE:
            break
        links[hops] = switch * remote_switch.shape[1] + port_number
        switch = remote_switch[switch, port_number]
    return NONE


@kernel
def _trace_all_routes(
    remote_switch: Ints,
    remote_port: Ints,
    destinations: LidDestinations,
    lfts: Rows,
    sender_counts: Ints,
    lids: Ints,
    load: Ints,
    turns: Turns,
    links: Ints,
) -> int:
    failure_count = 0
    port_count = remote_switch.shape[1]
    flat_load = load.ravel()
    flat_remote_port = remote_port.ravel()
    for lid in lids:
        for switch in range(len(remote_switch)):
            if sender_counts[switch]:
                hops = _trace_route(
                    remote_switch, lfts, switch, lid, destinations.switch[lid], destinations.port_number[lid], links
                )
                failure_count += hops == NONE
                for i in range(hops):
                    flat_load[links[i]] += sender_counts[switch]
                    if i:
                        turns[links[i] // port_count, flat_remote_port[links[i - 1]], links[i] % port_count] = 1
    return failure_count


@kernel
def _sum_flow_rates(
    remote_switch: Ints, destinations: LidDestinations, lfts: Rows, lids: Ints, links: Ints, hops: Ints, flows: Ints
) -> float:
    for i in range(len(lids)):
        source = destinations.switch[lids[i]]
        lid = lids[i ^ 1]
        hops[i] = _trace_route(
            remote_switch, lfts, source, lid, destinations.switch[lid], destinations.port_number[lid], links[i]
        )
        for hop in range(hops[i]):
            flows[links[i, hop]] += 1
    total = 0.0
    for i in range(len(lids)):
        max_flows = 1
        for hop in range(hops[i]):
            max_flows = max(max_flows, flows[links[i, hop]])
        total += (hops[i] != NONE) / max_flows
    return total
