"""Verifies that LFTs deliver every packet and cannot deadlock. It reads only the LFTs, independently of any engine.

Two properties are checked. Every switch connected to a LID's destination switch either delivers the
LID or forwards it to another switch. And the *turns* of the LFTs, from one link into the next, form
no cycle. That excludes credit loops and forwarding loops, so every packet arrives.
Turns are reference-counted, so after a repair only the changed rows are read again.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ibweave.fabric.model import NONE
from ibweave.routing.model.destinations import LidDestinations
from ibweave.routing.model.result import RoutingResult
from ibweave.routing.model.switch_graph import SwitchGraph
from ibweave.routing.model.verification import Turns, VerificationResult
from ibweave.util.arrays import Bytes, Ints, Mask, Rows
from ibweave.util.jit import kernel
from ibweave.wire.smp import LIDS_PER_BLOCK

Adjacency = tuple[Ints, Ints]  # a graph's `remote_switch` and `remote_port`
PortMasks = NDArray[np.uint16]  # one multicast group's MFT PortMasks, by [switch, position]


def verify_lfts(
    graph: SwitchGraph, destinations: LidDestinations, lfts: Rows, previous: RoutingResult | None = None
) -> VerificationResult:
    """Verify `lfts`. If `previous` passed verification, only the rows that differ from it are read."""
    turn_indexes = np.empty((LIDS_PER_BLOCK, len(graph.remote_switch)), np.int64)
    if (
        previous
        and previous.verification
        and previous.verification.is_valid
        and _can_verify_incrementally(graph, lfts, previous)
    ):
        lids = _find_lids_to_reverify(graph, destinations, lfts, previous)
        turns = previous.verification.turns.copy()
        old_links = (previous.graph.remote_switch, previous.graph.remote_port)
        new_links = (graph.remote_switch, graph.remote_port)
        _recount_turns(old_links, previous.lfts, new_links, lfts, lids, turn_indexes, turns.ravel())
    else:
        lids = np.arange(len(lfts))
        turns = np.zeros((*graph.remote_switch.shape, graph.remote_switch.shape[1]), np.uint16)
        _count_turns(graph.remote_switch, graph.remote_port, lfts, turn_indexes, turns.ravel())
    dead_ends = np.full(len(lfts), NONE)
    _find_dead_ends(
        graph.remote_switch, graph.component, destinations.switch, destinations.port_number, lfts, lids, dead_ends
    )
    loop = find_credit_loop(graph, turns)
    if len(loop):
        _mark_forwarding_loops(graph, destinations, lfts, dead_ends)
    return VerificationResult(turns, dead_ends, loop, lfts)


def find_multicast_loop(graph: SwitchGraph, verification: VerificationResult, trees: Iterable[PortMasks]) -> Ints:
    """Return the links of a credit loop formed by `trees` together with the unicast routes; empty if there is none."""
    turns = verification.turns.copy()
    port_count = graph.remote_switch.shape[1]
    for masks in trees:
        out_ports = np.unpackbits(masks.astype("<u2").view(np.uint8), axis=1, count=port_count, bitorder="little") > 0
        in_ports = graph.get_reverse_values(out_ports)
        turns |= in_ports[:, :, None] & out_ports[:, None, :] & ~np.eye(port_count, dtype=np.bool_)
    return find_credit_loop(graph, turns)


def compute_link_ranks(graph: SwitchGraph, turns: Turns) -> Ints:
    """Return link ranks that increase along every turn. Links that lead into a cycle get NONE."""
    rank = np.full(graph.remote_switch.shape, NONE)
    _rank_links(graph.remote_switch, graph.remote_port, turns, rank, np.zeros_like(rank), np.empty(rank.size, np.int64))
    return rank


def find_credit_loop(graph: SwitchGraph, turns: Turns) -> Ints:
    unranked = graph.is_linked & (compute_link_ranks(graph, turns) == NONE)
    if not unranked.any():
        return np.zeros((0, 2), np.int64)
    visited: dict[tuple[int, int], int] = {}
    link = divmod(int(unranked.argmax()), unranked.shape[1])
    while link not in visited:
        visited[link] = len(visited)
        switch = int(graph.remote_switch[link])
        link = switch, int((unranked[switch] & (turns[switch, graph.remote_port[link]] > 0)).argmax())
    return np.array(list(visited)[visited[link] :])


def find_changed_rows(old_lfts: Rows, new_lfts: Rows) -> Mask:
    changed = np.empty(len(new_lfts), np.bool_)
    _compare_rows(old_lfts, new_lfts, changed)
    return changed


def _can_verify_incrementally(graph: SwitchGraph, lfts: Rows, previous: RoutingResult) -> bool:
    if lfts.shape != previous.lfts.shape or graph.remote_switch.shape != previous.graph.remote_switch.shape:
        return False
    return bool(((graph.component == previous.graph.component) | (graph.component == NONE)).all())


def _find_lids_to_reverify(
    graph: SwitchGraph, destinations: LidDestinations, lfts: Rows, previous: RoutingResult
) -> Ints:
    is_changed = find_changed_rows(previous.lfts, lfts)
    is_changed |= destinations.switch != previous.destinations.switch
    is_changed |= destinations.port_number != previous.destinations.port_number
    changed_links = graph.remote_switch != previous.graph.remote_switch
    changed_links |= graph.remote_port != previous.graph.remote_port
    for switch in np.flatnonzero(changed_links.any(axis=1)):
        is_changed |= np.isin(lfts[:, switch], np.flatnonzero(changed_links[switch]), kind="table")
    return np.flatnonzero(is_changed)


def _mark_forwarding_loops(graph: SwitchGraph, destinations: LidDestinations, lfts: Rows, dead_ends: Ints) -> None:
    """Record forwarding loops in `dead_ends`. They can exist only if the turns form a cycle."""
    switches = np.arange(len(graph.remote_switch))
    port_count = graph.remote_switch.shape[1]
    for lid in np.flatnonzero(destinations.switch != NONE):
        successor = np.append(graph.remote_switch[switches, np.where(lfts[lid] < port_count, lfts[lid], 0)], NONE)
        for _ in range(len(switches).bit_length()):
            successor = successor[successor]
        if successor.max() != NONE:
            dead_ends[lid] = successor.max()


@kernel
def _compare_rows(old_lfts: Rows, new_lfts: Rows, changed: Mask) -> None:
    for lid in range(len(new_lfts)):
        difference = np.uint8(0)
        for switch in range(new_lfts.shape[1]):
            difference = np.uint8(difference | (old_lfts[lid, switch] ^ new_lfts[lid, switch]))
        changed[lid] = difference != 0


@kernel
def _count_turns(remote_switch: Ints, remote_port: Ints, lfts: Rows, turn_indexes: Ints, counts: Turns) -> None:
    # One block at a time, to keep each switch's counters in the CPU cache.
    for first_lid in range(0, len(lfts), LIDS_PER_BLOCK):
        for i in range(LIDS_PER_BLOCK):
            _list_turns(remote_switch, remote_port, lfts[first_lid + i], turn_indexes[i])
        for switch in range(len(remote_switch)):
            for i in range(LIDS_PER_BLOCK):
                if turn_indexes[i, switch] != NONE:
                    counts[turn_indexes[i, switch]] += 1


@kernel
def _recount_turns(
    old_links: Adjacency,
    old_lfts: Rows,
    new_links: Adjacency,
    new_lfts: Rows,
    lids: Ints,
    turn_indexes: Ints,
    counts: Turns,
) -> None:
    for lid in lids:
        _list_turns(old_links[0], old_links[1], old_lfts[lid], turn_indexes[0])
        _list_turns(new_links[0], new_links[1], new_lfts[lid], turn_indexes[1])
        for switch in range(turn_indexes.shape[1]):
            if turn_indexes[0, switch] != turn_indexes[1, switch]:
                counts[turn_indexes[0, switch]] -= turn_indexes[0, switch] != NONE
                counts[turn_indexes[1, switch]] += turn_indexes[1, switch] != NONE


@kernel
def _list_turns(remote_switch: Ints, remote_port: Ints, row: Bytes, turn_indexes: Ints) -> None:
    """Store, for each switch, the flat index of the turn that `row` takes at the next switch, or NONE."""
    port_count = remote_switch.shape[1]
    for switch in range(len(row)):
        port_number = row[switch]
        turn = NONE
        if port_number < port_count:
            neighbor = remote_switch[switch, port_number]
            if neighbor != NONE and row[neighbor] < port_count:
                turn = (neighbor * port_count + remote_port[switch, port_number]) * port_count + row[neighbor]
        turn_indexes[switch] = turn


@kernel
def _find_dead_ends(
    remote_switch: Ints,
    component: Ints,
    dest_switches: Ints,
    egress_ports: Ints,
    lfts: Rows,
    lids: Ints,
    dead_ends: Ints,
) -> None:
    for lid in lids:
        row, dest_switch = lfts[lid], dest_switches[lid]
        if dest_switch == NONE:
            continue
        if row[dest_switch] != egress_ports[lid]:
            dead_ends[lid] = dest_switch
        for switch in range(len(remote_switch)):
            is_forwarded = row[switch] < remote_switch.shape[1] and remote_switch[switch, row[switch]] != NONE
            if not is_forwarded and switch != dest_switch and component[switch] == component[dest_switch]:
                dead_ends[lid] = switch


@kernel
def _rank_links(
    remote_switch: Ints, remote_port: Ints, turns: Turns, rank: Ints, out_degree: Ints, queue: Ints
) -> None:
    """Sort the links topologically: repeatedly remove one with no dependencies, assigning descending ranks."""
    port_count = remote_switch.shape[1]
    head = 0
    tail = 0
    for switch in range(len(remote_switch)):
        for port_number in range(port_count):
            neighbor = remote_switch[switch, port_number]
            in_port = remote_port[switch, port_number]
            dependency_count = 0
            if neighbor != NONE:
                for next_port in range(port_count):
                    is_used = turns[neighbor, in_port, next_port] != 0
                    dependency_count += is_used & (remote_switch[neighbor, next_port] != NONE)
                out_degree[switch, port_number] = dependency_count
                queue[tail] = switch * port_count + port_number
                tail += dependency_count == 0
    while head < tail:
        switch = queue[head] // port_count
        port_number = queue[head] % port_count
        rank[switch, port_number] = len(queue) - head
        head += 1
        for in_port in range(port_count):
            neighbor = remote_switch[switch, in_port]
            if turns[switch, in_port, port_number] and neighbor != NONE:
                out_degree[neighbor, remote_port[switch, in_port]] -= 1
                if out_degree[neighbor, remote_port[switch, in_port]] == 0:
                    queue[tail] = neighbor * port_count + remote_port[switch, in_port]
                    tail += 1
