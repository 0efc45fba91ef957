"""Routes one set of flows around the load of other jobs, by repeatedly rerouting one destination at a time.

A switch may change to a neighbor that is one hop closer to the destination, so no route gets longer. Its new link must
outrank every link that forwards to it, so the switches that the flows do not cross keep their entries.
"""

from typing import NamedTuple

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.routing.jobs.flows import FlowSet
from ibweave.routing.model.turn_model import EXIT_RANK
from ibweave.util.arrays import Bytes, Floats, Ints, Mask, Rows
from ibweave.util.jit import kernel
from ibweave.wire.smp import NO_ROUTE

FULL_UTILIZATION = 1.000001  # allows for rounding
ALL_TO_ALL_PASSES = 5
MAX_PAIR_PASSES = 1000
MAX_REROUTED_FLOWS = 2_000_000  # no further pass starts once this many flows have been routed
MAX_OVERLOAD_COUNT = 10_000  # of overloaded links, summed over the passes for pair flows
PENALTY_STEP = 0.2  # per pass in which a link is overloaded, and above PEAK_FRACTION of the highest utilization
PEAK_FRACTION = 0.7
CURRENT_PORT_DISCOUNT = 0.999  # an entry does not move on a tie


class Links(NamedTuple):
    """Arrays by link."""

    remote_switch: Ints
    rank: Ints
    inverse_gbps: Floats


class _Workspace(NamedTuple):
    """Arrays by switch, for the destination that is being routed."""

    hop_count: Ints
    in_rank: Ints  # the highest rank of the links that forward to the switch
    is_fixed: Mask
    candidates: Ints  # by [switch, index]: the ports that the switch may use
    candidate_count: Ints  # NONE until the candidates are listed
    is_queued: Mask
    queue: Ints
    best_cost: Floats
    best_port: Ints


def trace_flows(links: Links, flows: FlowSet, rows: Rows) -> tuple[Floats, Rows]:
    """Return the utilization by link that `flows` cause, and `rows` with only the entries that they use."""
    utilization = np.zeros(links.rank.shape)
    used_rows = np.full_like(rows, NO_ROUTE)
    _trace_flows(links, flows, rows, utilization, used_rows)
    return utilization, used_rows


def route_flows(
    links: Links,
    flows: FlowSet,
    other_utilization: Floats,
    base_rows: Rows,
    is_fixed: Mask,
    current_rows: Rows,
    max_stalled_passes: int = 15,
) -> Rows:
    """Return the entries that `flows` should use. Rows are by destination; entries in `is_fixed` keep `base_rows`.

    Flows that have no route in `current_rows` take the lowest free ports, which leaves matching ports for later jobs.
    """
    switch_count = len(links.rank)
    hop_count, in_rank, candidate_count, queue, best_port = np.zeros((5, switch_count), np.int64)
    is_row_fixed, is_queued = np.zeros((2, switch_count), np.bool_)
    candidates, best_cost = np.zeros_like(links.rank), np.zeros(switch_count)
    workspace = _Workspace(
        hop_count, in_rank, is_row_fixed, candidates, candidate_count, is_queued, queue, best_cost, best_port
    )
    rows = current_rows.copy()
    utilization = other_utilization + trace_flows(links, flows, rows)[0]
    penalty = np.ones_like(utilization)
    # Many small flows are spread evenly. Few large ones move only off overloaded links, whose cost keeps growing.
    min_utilization = -1.0 if flows.is_all_to_all else FULL_UTILIZATION
    pass_limit = ALL_TO_ALL_PASSES if flows.is_all_to_all else MAX_PAIR_PASSES
    random = np.random.default_rng(0)
    best_score, best_rows, best_pass = (np.inf, np.inf), rows, 0
    overload_count = 0
    for pass_index in range(min(pass_limit, 1 + MAX_REROUTED_FLOWS // (len(flows.gbps) + 1))):
        order = random.permutation(len(rows))
        _reroute_destinations(
            links, flows, workspace, order, min_utilization, base_rows, is_fixed, penalty, utilization, rows
        )
        own_utilization, used_rows = trace_flows(links, flows, rows)
        peak = utilization[own_utilization > 0].max(initial=0)
        score = round(peak, 6), round(np.square(utilization).sum(), 6)
        if score < best_score:
            best_score, best_rows, best_pass = score, used_rows, pass_index
        if peak <= min_utilization or pass_index - best_pass >= max_stalled_passes:
            break
        if not flows.is_all_to_all:
            penalty[utilization > max(FULL_UTILIZATION, PEAK_FRACTION * peak)] += PENALTY_STEP
            overload_count += int((utilization > FULL_UTILIZATION).sum())
            if overload_count > MAX_OVERLOAD_COUNT:
                break
    return best_rows


@kernel
def _trace_flows(links: Links, flows: FlowSet, rows: Rows, utilization: Floats, used_rows: Rows) -> None:
    for index in range(len(rows)):
        _add_flows(links, flows, index, rows[index], 1.0, utilization, used_rows[index])


@kernel
def _add_flows(
    links: Links, flows: FlowSet, index: int, row: Bytes, factor: float, utilization: Floats, used_row: Bytes
) -> float:
    """Add `factor` times the flows to destination `index`. Return the highest utilization found on their paths."""
    remote_switch, inverse_gbps = links.remote_switch, links.inverse_gbps
    peak = 0.0
    for flow in range(flows.offsets[index], flows.offsets[index + 1]):
        switch, gbps = flows.source_switches[flow], factor * flows.gbps[flow]
        while row[switch] < remote_switch.shape[1] and remote_switch[switch, row[switch]] != NONE:
            port = row[switch]
            peak = max(peak, utilization[switch, port])
            utilization[switch, port] += gbps * inverse_gbps[switch, port]
            used_row[switch] = port
            switch = remote_switch[switch, port]
    return peak


@kernel
def _reroute_destinations(
    links: Links,
    flows: FlowSet,
    workspace: _Workspace,
    order: Ints,
    min_utilization: float,
    base_rows: Rows,
    is_fixed: Mask,
    penalty: Floats,
    utilization: Floats,
    rows: Rows,
) -> None:
    """Reroute each destination in `order` that has a link above `min_utilization` on its paths."""
    old_row = np.empty(rows.shape[1], np.uint8)
    for index in order:
        row = rows[index]
        if 0 < _add_flows(links, flows, index, row, 0.0, utilization, old_row) <= min_utilization:
            continue
        _add_flows(links, flows, index, row, -1.0, utilization, old_row)
        for switch in range(len(row)):
            old_row[switch] = row[switch]
            row[switch] = base_rows[index, switch]
            workspace.is_fixed[switch] = is_fixed[index, switch]
        _prepare_workspace(links, row, workspace)
        first_flow = flows.offsets[index]
        flow_count = flows.offsets[index + 1] - first_flow
        for step in range(flow_count):
            flow = first_flow + (index + step) % flow_count  # the first flow has the most choice, so they take turns
            _route_flow(
                links, workspace, flows.source_switches[flow], flows.gbps[flow], old_row, penalty, utilization, row
            )


@kernel
def _prepare_workspace(links: Links, row: Bytes, workspace: _Workspace) -> None:
    remote_switch, hop_count, in_rank = links.remote_switch, workspace.hop_count, workspace.in_rank
    for switch in range(len(row)):
        in_rank[switch] = -EXIT_RANK
        workspace.candidate_count[switch] = NONE
    for source in range(len(row)):
        switch = source
        hop_count[source] = 0
        while row[switch] < remote_switch.shape[1] and remote_switch[switch, row[switch]] != NONE:
            neighbor = remote_switch[switch, row[switch]]
            in_rank[neighbor] = max(in_rank[neighbor], links.rank[switch, row[switch]])
            hop_count[source] += 1
            switch = neighbor


@kernel
def _queue_switches(links: Links, workspace: _Workspace, source: int, row: Bytes) -> int:
    """Queue the switches that a flow from `source` may cross, list their candidate ports, and return their count."""
    remote_switch, rank, _ = links
    hop_count, in_rank, is_fixed, candidates, candidate_count, is_queued, queue, _, _ = workspace
    queue[0] = source
    head, tail = 0, 1
    while head < tail:  # breadth first, so that each switch precedes its candidate next hops
        switch = queue[head]
        head += 1
        if hop_count[switch] == 0:
            continue
        if is_fixed[switch]:
            candidates[switch, 0] = row[switch]
            candidate_count[switch] = 1
        elif candidate_count[switch] == NONE:
            count = 0
            for port in range(remote_switch.shape[1]):
                neighbor = remote_switch[switch, port]
                is_closer = neighbor != NONE and hop_count[neighbor] == hop_count[switch] - 1
                if is_closer and rank[switch, port] > in_rank[switch]:
                    candidates[switch, count] = port
                    count += 1
            candidate_count[switch] = count
        for index in range(candidate_count[switch]):
            neighbor = remote_switch[switch, candidates[switch, index]]
            if not is_queued[neighbor]:
                is_queued[neighbor] = True
                queue[tail] = neighbor
                tail += 1
    return tail


@kernel
def _route_flow(
    links: Links,
    workspace: _Workspace,
    source: int,
    gbps: float,
    old_row: Bytes,
    penalty: Floats,
    utilization: Floats,
    row: Bytes,
) -> None:
    """Put one flow on its cheapest path in `row`, and fix the entries on that path."""
    remote_switch, rank, inverse_gbps = links
    hop_count, _, is_fixed, candidates, candidate_count, is_queued, queue, best_cost, best_port = workspace
    for position in range(_queue_switches(links, workspace, source, row) - 1, -1, -1):
        switch = queue[position]
        is_queued[switch] = False
        lowest_cost, lowest_port = 0.0, np.int64(row[switch])
        if hop_count[switch] > 0:
            lowest_cost = np.inf
            for index in range(candidate_count[switch]):
                port = candidates[switch, index]
                neighbor = remote_switch[switch, port]
                if hop_count[neighbor] > 0 and rank[switch, port] >= rank[neighbor, best_port[neighbor]]:
                    continue
                before = utilization[switch, port]
                after = before + gbps * inverse_gbps[switch, port]
                cost = (after**6 - before**6) * penalty[switch, port]
                if port == old_row[switch]:
                    cost *= CURRENT_PORT_DISCOUNT
                cost += best_cost[neighbor]
                if cost < lowest_cost:
                    lowest_cost, lowest_port = cost, port
        best_cost[switch] = lowest_cost
        best_port[switch] = lowest_port

    if best_cost[source] == np.inf:
        raise ValueError("the base routes violate their turn model")
    switch = source
    while hop_count[switch] > 0:
        port = best_port[switch]
        row[switch] = port
        is_fixed[switch] = True
        utilization[switch, port] += gbps * inverse_gbps[switch, port]
        switch = remote_switch[switch, port]
