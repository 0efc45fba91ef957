"""Orders the writes of changed LFT blocks so that no mix of old and new entries has a loop.

The new routes only turn into links of higher rank, and each mix must satisfy the same turn model.
An entry therefore waits for its next-hop switch if that switch's old entry has too low a rank, and for
any switch that still forwards to it over a link of too high a rank. These dependencies are acyclic:
entries whose rank increases can go first, downstream before upstream, and then the rest, upstream first.

Old entries that already violate the new turn model are cleared first, unless every mix is safe anyway.
A dropped packet is retransmitted, whereas a deadlock stalls all traffic.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibweave.fabric.model import NONE, Fabric
from ibweave.routing.deadlock.verify import find_changed_rows, find_credit_loop
from ibweave.routing.model.result import RoutingResult
from ibweave.routing.model.switch_graph import SwitchGraph, get_link_ports
from ibweave.routing.model.verification import Turns
from ibweave.util.arrays import Bytes, Ints, Mask, Rows
from ibweave.util.jit import kernel
from ibweave.wire.smp import LIDS_PER_BLOCK, NO_ROUTE

MAX_PHASE_BLOCKS = 1 << 16  # larger phases are split, to bound memory
FILL_PHASE, FIRST_CHANGE_PHASE = 1, 2  # empty blocks are filled before routes move to their switches

Schedule = NDArray[np.int16]


class WritePhase(NamedTuple):
    switches: Ints  # columns of the LFT array
    blocks: Ints
    data: Rows


def plan_write_phases(
    fabric: Fabric, current_lfts: Rows, previous: RoutingResult | None, routes: RoutingResult
) -> Iterator[WritePhase]:
    """Yield the blocks that change `current_lfts` into `routes.lfts` on the present switches.

    Each phase must be acknowledged before the next starts. The caller may update `current_lfts` as blocks are written.
    """
    graph = _include_excluded_links(fabric, routes.graph)
    present = graph.component != NONE
    changed = find_changed_rows(current_lfts, routes.lfts)
    rank = routes.turn_model.get_active_ranks(graph) if routes.turn_model else None
    updates = _schedule_blocks(graph, rank, current_lfts, routes.lfts, changed, present)
    needs_clearing = any(update.clears_entries for update in updates)
    if needs_clearing and _is_any_write_order_safe(graph, current_lfts, routes, changed):
        updates = [_BlockUpdate(update.block, update.switches, {FIRST_CHANGE_PHASE}, None) for update in updates]

    for phase in sorted({phase for update in updates for phase in update.phases}):
        chunks = []
        block_count = 0
        for update in updates:
            if phase in update.phases:
                chunks.append(update.build_phase(phase, current_lfts, routes.lfts))
                block_count += len(chunks[-1].blocks)
            if block_count >= MAX_PHASE_BLOCKS or (block_count and update is updates[-1]):
                yield WritePhase(*map(np.concatenate, zip(*chunks, strict=True)))
                chunks = []
                block_count = 0


class _BlockUpdate(NamedTuple):
    """The writes of one LFT block, on the switches where it changes."""

    block: int
    switches: Ints
    phases: set[int]  # the phases in which it is written; phase 0 only clears entries
    schedule: Schedule | None  # by [LID, switch]; None if all entries are written in one phase

    @property
    def clears_entries(self) -> bool:
        return 0 in self.phases

    def build_phase(self, phase: int, current_lfts: Rows, lfts: Rows) -> WritePhase:
        rows = slice(self.block * LIDS_PER_BLOCK, (self.block + 1) * LIDS_PER_BLOCK)
        switches = self.switches
        if self.schedule is None:
            data = lfts[rows, switches]
        else:
            due = (np.abs(self.schedule) == phase if phase else self.schedule < 0).any(axis=0)
            switches = switches[due]
            schedule = self.schedule[:, due]
            interim = np.where(schedule < 0, np.uint8(NO_ROUTE), current_lfts[rows, switches])
            data = np.where(np.abs(schedule) <= phase, lfts[rows, switches], interim)
            if phase:  # a cleared entry whose new value is NO_ROUTE needs no second write
                needed = ((np.abs(schedule) == phase) & ((schedule > 0) | (data != NO_ROUTE))).any(axis=0)
                switches = switches[needed]
                data = data[:, needed]
        return WritePhase(switches, np.full(len(switches), self.block), np.ascontiguousarray(data.T))


def _schedule_blocks(
    graph: SwitchGraph, rank: Ints | None, current_lfts: Rows, lfts: Rows, changed: Mask, present: Mask
) -> list[_BlockUpdate]:
    """Assign each changed entry a phase number, negated if the entry must be cleared first."""
    updates = []
    for block in np.flatnonzero(changed.reshape(-1, LIDS_PER_BLOCK).any(axis=1)).tolist():
        rows = slice(block * LIDS_PER_BLOCK, (block + 1) * LIDS_PER_BLOCK)
        old_lfts, new_lfts = current_lfts[rows], lfts[rows]
        differs = old_lfts != new_lfts
        switches = np.flatnonzero(differs.any(axis=0) & present)
        if not len(switches):
            continue
        if old_lfts.min() == NO_ROUTE:
            updates.append(_BlockUpdate(block, switches, {FILL_PHASE}, None))
            continue
        schedule = np.zeros(old_lfts.shape, np.int16)
        if rank is None:  # without a turn model, every old entry that changes is cleared first
            schedule[differs] = np.where(old_lfts[differs] == NO_ROUTE, FIRST_CHANGE_PHASE, -FIRST_CHANGE_PHASE)
        else:
            _assign_phases(graph.remote_switch, graph.remote_port, rank, old_lfts.copy(), new_lfts, switches, schedule)
        schedule = schedule[:, switches]
        phases = set((np.flatnonzero(np.bincount(np.abs(schedule).ravel())[1:]) + 1).tolist())
        if schedule.min() < 0:
            phases.add(0)
        updates.append(_BlockUpdate(block, switches, phases, schedule))
    return updates


def _include_excluded_links(fabric: Fabric, graph: SwitchGraph) -> SwitchGraph:
    """Return `graph` with its excluded links, which old entries may still use."""
    remote_switch = graph.remote_switch.copy()
    remote_port = graph.remote_port.copy()
    excluded = np.nonzero(graph.is_excluded)
    peers = fabric.peer[get_link_ports(fabric, *excluded)]
    remote_switch[excluded] = np.where(peers == NONE, NONE, fabric.switch_index[fabric.port_node[peers]])
    remote_switch[excluded] = np.where(graph.component[remote_switch[excluded]] == NONE, NONE, remote_switch[excluded])
    remote_port[excluded] = np.where(remote_switch[excluded] == NONE, 0, fabric.port_number[peers])
    return graph._replace(remote_switch=remote_switch, remote_port=remote_port)


def _is_any_write_order_safe(graph: SwitchGraph, current_lfts: Rows, routes: RoutingResult, changed: Mask) -> bool:
    if routes.verification is None or routes.turn_model is None:
        return False
    turns = routes.verification.turns | routes.turn_model.get_tree_turns(routes.graph)
    _mark_mixed_turns(graph.remote_switch, graph.remote_port, current_lfts, routes.lfts, np.flatnonzero(changed), turns)
    return not len(find_credit_loop(graph, turns))


@kernel
def _mark_mixed_turns(
    remote_switch: Ints, remote_port: Ints, old_lfts: Rows, new_lfts: Rows, lids: Ints, turns: Turns
) -> None:
    for lid in lids:
        for switch in range(len(remote_switch)):
            for port_number in (old_lfts[lid, switch], new_lfts[lid, switch]):
                if port_number < remote_switch.shape[1] and remote_switch[switch, port_number] != NONE:
                    neighbor = remote_switch[switch, port_number]
                    for next_port in (old_lfts[lid, neighbor], new_lfts[lid, neighbor]):
                        if next_port < remote_switch.shape[1]:
                            turns[neighbor, remote_port[switch, port_number], next_port] = 1


@kernel
def _assign_phases(
    remote_switch: Ints, remote_port: Ints, rank: Ints, old_lfts: Rows, new_lfts: Rows, switches: Ints, phases: Schedule
) -> None:
    """Schedule one block. `old_lfts` must be a copy, because entries are cleared in it."""
    for switch in switches:
        first_phase = FILL_PHASE
        for lid in range(LIDS_PER_BLOCK):
            if old_lfts[lid, switch] != NO_ROUTE:
                first_phase = FIRST_CHANGE_PHASE
        for lid in range(LIDS_PER_BLOCK):
            if old_lfts[lid, switch] != new_lfts[lid, switch]:
                phases[lid, switch] = first_phase
    for lid in range(LIDS_PER_BLOCK):
        _clear_violating_entries(remote_switch, remote_port, rank, old_lfts[lid], switches, phases[lid])
    for attempt in range(3):
        if attempt > 0:
            _merge_phases(switches, phases)
        delayed = False
        for lid in range(LIDS_PER_BLOCK):
            while _delay_dependent_entries(remote_switch, rank, old_lfts[lid], new_lfts[lid], switches, phases[lid]):
                delayed = True
        if attempt and not delayed:
            break


@kernel
def _merge_phases(switches: Ints, phases: Schedule) -> None:
    """Move each switch's changed entries to the last of their phases, so that they share one SMP."""
    for switch in switches:
        last_phase = 0
        for lid in range(LIDS_PER_BLOCK):
            last_phase = max(last_phase, abs(phases[lid, switch]))
        for lid in range(LIDS_PER_BLOCK):
            phases[lid, switch] = last_phase * np.sign(phases[lid, switch])


@kernel
def _clear_violating_entries(
    remote_switch: Ints, remote_port: Ints, rank: Ints, old_row: Bytes, switches: Ints, phases: Schedule
) -> None:
    port_count = remote_switch.shape[1]
    for switch in switches:
        port_number = old_row[switch]
        if phases[switch] == 0 or port_number >= port_count or remote_switch[switch, port_number] == NONE:
            continue
        next_switch = remote_switch[switch, port_number]
        next_port = old_row[next_switch]
        violates = next_port < port_count and rank[switch, port_number] >= rank[next_switch, next_port]
        for in_port in range(port_count):
            neighbor = remote_switch[switch, in_port]
            if neighbor != NONE and phases[neighbor] == 0 and old_row[neighbor] == remote_port[switch, in_port]:
                violates |= rank[neighbor, old_row[neighbor]] >= rank[switch, port_number]
        if violates:
            old_row[switch] = NO_ROUTE
            phases[switch] = -phases[switch]


@kernel
def _delay_dependent_entries(
    remote_switch: Ints, rank: Ints, old_row: Bytes, new_row: Bytes, switches: Ints, phases: Schedule
) -> bool:
    """Move each entry of one LID to a phase after those that it depends on. Return whether any entry moved."""
    port_count = remote_switch.shape[1]
    delayed = False
    for switch in switches:
        for side in range(2 if phases[switch] else 0):
            local_row, next_row = (new_row, old_row) if side else (old_row, new_row)
            port_number = local_row[switch]
            if port_number >= port_count or remote_switch[switch, port_number] == NONE:
                continue
            neighbor = remote_switch[switch, port_number]
            if (
                phases[neighbor]
                and next_row[neighbor] < port_count
                and rank[switch, port_number] >= rank[neighbor, next_row[neighbor]]
            ):
                first, second = (neighbor, switch) if side else (switch, neighbor)
                if abs(phases[second]) <= abs(phases[first]):
                    phases[second] = (abs(phases[first]) + 1) * np.sign(phases[second])
                    delayed = True
    return delayed
