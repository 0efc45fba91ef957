"""Detects likely cabling errors in a fat tree: switches whose links differ from those of their peers.

Peers are the switches of one level that share most of their parents, such as the leaves of a pod.
No cabling plan is needed, so an error that most peers share is not detected.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from ibweave.cabling.rails import describe_rail_errors
from ibweave.fabric.model import Fabric
from ibweave.routing.model.destinations import estimate_traffic
from ibweave.routing.model.result import RoutingResult
from ibweave.routing.model.switch_graph import SwitchGraph, get_link_ports
from ibweave.util.arrays import Ints
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_count

MIN_PEERS = 3
MIN_AGREEMENT = 0.66  # the fraction of peers that must have the same link count


class CablingAnomaly(NamedTuple):
    kind: str  # misplaced, extra, missing, sideways, slow or rail
    text: str


def find_cabling_anomalies(fabric: Fabric, routes: RoutingResult) -> list[CablingAnomaly]:
    graph = routes.graph
    traffic = estimate_traffic(fabric, graph, routes.destinations)
    if not traffic.is_layered:
        raise OperatorError("FABRIC is not a fat tree: its leaves are linked to each other", "Omit --wiring")
    level = graph.compute_distances(np.flatnonzero(traffic.is_leaf))
    same_level = (graph.remote_switch > np.arange(len(level))[:, None]) & (level[graph.remote_switch] == level[:, None])
    anomalies = [
        CablingAnomaly("sideways", f"{fabric.format_link(port)} links two switches of the same level")
        for port in get_link_ports(fabric, *np.nonzero(same_level)).tolist()
    ]
    for height in range(level.max(initial=0)):
        anomalies += _find_link_count_anomalies(fabric, graph, level, height)
        anomalies += _find_slow_links(fabric, graph, level, height)
    return anomalies + [CablingAnomaly("rail", text) for text in describe_rail_errors(fabric)]


def _find_link_count_anomalies(
    fabric: Fabric, graph: SwitchGraph, level: Ints, height: int
) -> Iterator[CablingAnomaly]:
    switches = np.flatnonzero(level == height)
    rows, port_numbers = np.nonzero(graph.is_linked[switches] & (level[graph.remote_switch[switches]] > height))
    parents, columns = np.unique(graph.remote_switch[switches[rows], port_numbers], return_inverse=True)
    link_counts = np.zeros((len(switches), len(parents)), np.int64)
    np.add.at(link_counts, (rows, columns), 1)
    adjacency = (link_counts > 0).astype(np.float32)
    shared_parents = adjacency @ adjacency.T
    for row, switch in enumerate(switches.tolist()):
        peers = link_counts[shared_parents[row] * 2 > shared_parents[row, row]]
        if len(peers) >= MIN_PEERS:
            typical = np.sort(peers, axis=0)[len(peers) // 2]
            surplus = (link_counts[row] - typical) * ((peers == typical).mean(axis=0) >= MIN_AGREEMENT)
            extra, missing = (parents.repeat(counts.clip(0)).tolist() for counts in (surplus, -surplus))
            for (actual_parent, expected_parent), link_count in Counter(zip_longest(extra, missing)).items():
                yield _build_anomaly(fabric, graph, switch, actual_parent, expected_parent, link_count)


def _build_anomaly(
    fabric: Fabric, graph: SwitchGraph, switch: int, extra: int | None, missing: int | None, link_count: int
) -> CablingAnomaly:
    def format_switch(index: int) -> str:
        return fabric.format_port(fabric.first_port[fabric.switches[index]])

    port_numbers = np.flatnonzero(graph.remote_switch[switch] == extra).tolist()
    location = f"{format_switch(switch)} port {' or '.join(map(str, port_numbers))}"
    if extra is not None and missing is not None:
        return CablingAnomaly(
            "misplaced", f"{location} goes to {format_switch(extra)}, expected {format_switch(missing)}"
        )
    if extra is not None:
        return CablingAnomaly(
            "extra",
            f"{location} has {format_count(len(port_numbers), 'link')} to {format_switch(extra)}, more than its peers",
        )
    assert missing is not None
    return CablingAnomaly(
        "missing",
        f"{format_switch(switch)} has {format_count(link_count, 'link')} fewer to {format_switch(missing)} "
        "than its peers",
    )


def _find_slow_links(fabric: Fabric, graph: SwitchGraph, level: Ints, height: int) -> Iterator[CablingAnomaly]:
    upward = graph.is_linked & (level[:, None] == height) & (level[graph.remote_switch] > height)
    ports = get_link_ports(fabric, *np.nonzero(upward))
    rates = fabric.get_link_gbps(ports)
    typical = np.quantile(rates, 1 - MIN_AGREEMENT, method="higher")
    for port, rate in zip(ports[rates < typical].tolist(), rates[rates < typical].tolist(), strict=True):
        yield CablingAnomaly(
            "slow",
            f"{fabric.format_link(port)} runs at {rate:g} Gb/s, but most links of its level run at {typical:g} Gb/s",
        )
