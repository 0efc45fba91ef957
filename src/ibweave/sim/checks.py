"""Verification of the simulated devices' state. It shares no code with `ibweave.routing`, whose output it verifies.

Only links that are Active at both ends are considered, since no other link carries data. `port_mask` is a mask by
port index, such as `get_reachable_ports` returns; the default is all powered ports.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from ibweave.fabric.model import NONE
from ibweave.sim.network.forwarding import get_multicast_ports
from ibweave.sim.simulator import IndexOrName, Simulator
from ibweave.util.arrays import Ints, Mask, concatenate_ranges
from ibweave.util.formatting import format_list
from ibweave.wire.mad import FIRST_MULTICAST_LID, MAX_UNICAST_LID
from ibweave.wire.smp import (
    DATA_SIZE,
    LIDS_PER_BLOCK,
    MLIDS_PER_BLOCK,
    NO_ROUTE,
    PortInfo,
    PortState,
    SmpAttribute,
    SwitchInfo,
)

PathSlFunction = Callable[[Ints, Ints], ArrayLike]  # source ports, destination ports -> each pair's SL, or NONE

_BATCH_ENTRY_COUNT = 1 << 20
_VL_COUNT = 16  # buffer ID = sending port * _VL_COUNT + VL
_EDGE_RADIX = 1 << 32  # dependency edge = held buffer ID * _EDGE_RADIX + requested buffer ID


def find_problems(
    sim: Simulator, origin: IndexOrName | None = None, path_sl: PathSlFunction | None = None
) -> list[str]:
    """Return one message per kind of problem in the subnet reachable from `origin`; empty if there is none."""
    fabric = sim.fabric
    port_mask = get_reachable_ports(sim, origin)
    format_port = fabric.format_port
    items_by_label: dict[str, Iterable[str]] = {
        "not Active": map(format_port, inactive_ports(sim, port_mask)),
        "missing, invalid or duplicate LID": map(format_port, find_invalid_lid_ports(sim, port_mask)),
        "NeighborMTU or OperationalVLs mismatch": map(fabric.format_link, find_mismatched_links(sim, port_mask)),
        "unreachable": (f"{format_port(a)} -> {format_port(b)}" for a, b in find_unreachable_pairs(sim, port_mask)),
        "forwarding loop for LID": map(str, find_forwarding_loops(sim)),
        "credit loop through": map(format_port, find_credit_loop(sim, path_sl)),
    }
    return [f"{label}: {names}" for label, items in items_by_label.items() if (names := format_list(items))]


def forbid_loops(sim: Simulator, path_sl: PathSlFunction | None = None) -> None:
    """Install a hook that raises AssertionError out of `run_virtual` when an LFT or MFT block Set creates a loop."""

    def check_block(node: int, table: SmpAttribute, block: int) -> None:
        ports = find_credit_loop(sim, path_sl)
        # On a single VL a forwarding loop is also a credit loop, so it is searched for only if one was found.
        lids = block * LIDS_PER_BLOCK + np.arange(LIDS_PER_BLOCK)
        if (ports or path_sl) and (looping_lids := find_forwarding_loops(sim, lids)):
            loop = f"a forwarding loop for LIDs {looping_lids}"
        elif ports:
            loop = f"a credit loop through {', '.join(map(sim.fabric.format_port, ports))}"
        else:
            return
        raise AssertionError(f"After {table.name} block {block} of {sim.fabric.format_node(node)} there is {loop}")

    sim.block_write_hooks.append(check_block)


def get_reachable_ports(sim: Simulator, origin: IndexOrName | None = None) -> Mask:
    """Return the mask of ports reachable from `origin` by directed route, including all ports of each switch."""
    fabric = sim.fabric
    link = np.asarray(sim.hardware.link)
    reached = np.zeros(fabric.port_count, np.bool_)
    frontier = np.array([fabric.origin if origin is None else sim.resolve_port(origin)])
    while len(frontier):
        on_switch = fabric.is_switch_port(frontier)
        switches = np.unique(fabric.port_node[frontier[on_switch]])
        frontier = np.append(frontier[~on_switch], fabric.get_node_ports(switches))
        reached[frontier] = True
        remote_ports = link[frontier][link[frontier] != NONE]
        frontier = remote_ports[~reached[remote_ports]]
    return reached


def inactive_ports(sim: Simulator, port_mask: Mask | None = None) -> list[int]:
    state = PortInfo.state.get_column(sim.fabric.port_info)
    return _select_ports(sim, port_mask, (state == PortState.INIT) | (state == PortState.ARMED))


def find_invalid_lid_ports(sim: Simulator, port_mask: Mask | None = None) -> list[int]:
    """Return the end ports whose LIDs are unassigned, misaligned for their LMC, not unicast, or duplicated."""
    end_ports = _select_end_ports(sim, port_mask)
    lids = sim.fabric.lid[end_ports]
    lid_counts = 1 << sim.fabric.lmc[end_ports]
    all_lids = concatenate_ranges(lids, lid_counts)
    duplicate_ports = np.repeat(end_ports, lid_counts)[np.bincount(all_lids)[all_lids] > 1]
    is_invalid = (lids == 0) | (lids > MAX_UNICAST_LID) | (lids % lid_counts > 0)
    return sorted({*duplicate_ports.tolist(), *end_ports[is_invalid].tolist()})


def find_mismatched_links(sim: Simulator, port_mask: Mask | None = None) -> list[int]:
    """Return one port of each link whose ports differ in NeighborMTU or OperationalVLs."""
    link = np.asarray(sim.hardware.link)
    info = sim.fabric.port_info
    settings = PortInfo.neighbor_mtu.get_column(info) << 4 | PortInfo.operational_vls.get_column(info)
    return _select_ports(sim, port_mask, (link > np.arange(len(link))) & (settings != settings[link]))


def find_unreachable_pairs(sim: Simulator, port_mask: Mask | None = None, limit: int = 100) -> list[tuple[int, int]]:
    """Return up to `limit` (source, destination) end port pairs where a LID of the destination is unreachable."""
    return list(islice(_iter_unreachable_pairs(sim, port_mask), limit))


def _iter_unreachable_pairs(sim: Simulator, port_mask: Mask | None) -> Iterator[tuple[int, int]]:
    graph = _ForwardingGraph(sim)
    end_ports = _select_end_ports(sim, port_mask)
    lid_counts = 1 << sim.fabric.lmc[end_ports]
    lids = concatenate_ranges(sim.fabric.lid[end_ports], lid_counts)
    destinations = np.repeat(end_ports, lid_counts)
    start_vertices, start_indices = np.unique(graph.start_vertex[end_ports], return_inverse=True)
    for batch in graph.iter_batches(len(lids)):
        final_vertices = graph.compute_final_vertices(graph.get_egress_ports(lids[batch]), start_vertices)
        missed = (final_vertices != graph.end_port_base + destinations[batch]) | (lids[batch] == 0)
        for start, column in np.argwhere(missed).tolist():
            destination = int(destinations[batch][column])
            sources = end_ports[start_indices == start].tolist()
            yield from ((source, destination) for source in sources if source != destination)


def find_forwarding_loops(sim: Simulator, lids: Ints | None = None) -> list[int]:
    """Return the LIDs, assigned or not, for which a packet from some switch is forwarded indefinitely."""
    graph = _ForwardingGraph(sim)
    lids = graph.lids if lids is None else lids
    all_switches = np.arange(graph.switch_count)
    looping_lids = []
    for batch in graph.iter_batches(len(lids)):
        final_vertices = graph.compute_final_vertices(graph.get_egress_ports(lids[batch]), all_switches)
        is_looping = (final_vertices < graph.switch_count).any(axis=0)
        looping_lids += lids[batch][is_looping].tolist()
    return looping_lids


def find_credit_loop(sim: Simulator, path_sl: PathSlFunction | None = None) -> list[int]:
    """Return the sending ports of one cycle in the buffer dependency graph, or an empty list.

    Without `path_sl`, all traffic shares one VL. Multicast is assumed to use SL 0.
    """
    graph = _ForwardingGraph(sim)
    if not (graph.next_vertex < graph.switch_count).any():
        return []
    unicast = _iter_single_vl_dependencies(graph) if path_sl is None else _iter_per_vl_dependencies(graph, path_sl)
    multicast = np.fromiter(_iter_multicast_dependencies(graph, use_sl2vl=path_sl is not None), np.int64)
    held_buffers, requested_buffers = np.divmod(np.concatenate([*unicast, multicast]), _EDGE_RADIX)
    while len(held_buffers):
        has_dependency = np.zeros(sim.fabric.port_count * _VL_COUNT, np.bool_)
        has_dependency[held_buffers] = True
        if (is_blocked := has_dependency[requested_buffers]).all():
            successor = dict(zip(held_buffers.tolist(), requested_buffers.tolist(), strict=True))
            return [buffer // _VL_COUNT for buffer in _find_cycle(successor)]
        # An edge to a buffer that has no dependency is in no cycle.
        held_buffers = held_buffers[is_blocked]
        requested_buffers = requested_buffers[is_blocked]
    return []


def _find_cycle(successor: dict[int, int]) -> list[int]:
    vertex = next(iter(successor))
    index_by_vertex = dict[int, int]()
    while vertex not in index_by_vertex:
        index_by_vertex[vertex] = len(index_by_vertex)
        vertex = successor[vertex]
    return list(index_by_vertex)[index_by_vertex[vertex] :]


def _select_ports(sim: Simulator, port_mask: Mask | None, selected: Mask) -> list[int]:
    return np.flatnonzero(selected & sim.fabric.present & (True if port_mask is None else port_mask)).tolist()


def _select_end_ports(sim: Simulator, port_mask: Mask | None) -> Ints:
    end_ports = sim.fabric.get_end_ports()
    return end_ports if port_mask is None else end_ports[port_mask[end_ports]]


class _ForwardingGraph:
    """The graph that packets traverse.

    A vertex is a switch index, `drop_vertex`, or `end_port_base` plus the index of an end port.
    """

    def __init__(self, sim: Simulator) -> None:
        self.sim = sim
        fabric = sim.fabric
        self.switch_count = self.drop_vertex = len(fabric.switches)
        self.end_port_base = self.drop_vertex + 1
        self.link = link = np.asarray(sim.hardware.link)
        self.first_ports = fabric.first_port[fabric.switches]
        self.lft_tops = SwitchInfo.linear_top.get_column(fabric.switch_info)
        self.port_counts = np.array(sim.hardware.port_counts)[fabric.switches]
        self.lids = np.arange(1, min(int(self.lft_tops.max()), MAX_UNICAST_LID) + 1)

        active = PortInfo.state.get_column(fabric.port_info) == PortState.ACTIVE
        switch_index = fabric.switch_index[fabric.port_node]
        remote_vertex = np.where(switch_index[link] != NONE, switch_index[link], self.end_port_base + link)
        next_vertex = np.where(active & active[link] & (link != NONE), remote_vertex, self.drop_vertex)
        port0_vertex = np.where(active, switch_index, self.drop_vertex)
        self.start_vertex = np.where(fabric.port_number == 0, port0_vertex, next_vertex)  # by end port
        next_vertex[self.first_ports] = np.where(
            active[self.first_ports], self.end_port_base + self.first_ports, self.drop_vertex
        )
        self.next_vertex = np.append(next_vertex, self.drop_vertex)  # by egress port; index NONE gives drop_vertex

    def iter_batches(self, lid_count: int, rows: int = 0) -> Iterator[slice]:
        step = max(1, _BATCH_ENTRY_COUNT // max(rows, self.switch_count, 1))
        return (slice(start, start + step) for start in range(0, lid_count, step))

    def get_egress_ports(self, lids: Ints) -> Ints:
        """Return the egress port index, or NONE, by switch and LID."""
        nodes = self.sim.fabric.switches
        port_numbers = np.empty((self.switch_count, len(lids)), np.uint8)
        for row, node in zip(port_numbers, nodes.tolist(), strict=True):
            np.frombuffer(self.sim.tables.forwarding[node].lft, np.uint8).take(lids, mode="clip", out=row)
        valid = (
            (port_numbers <= self.port_counts[:, None])
            & (port_numbers != NO_ROUTE)
            & (lids <= self.lft_tops[nodes, None])
            & (lids > 0)
        )
        return np.where(valid, self.first_ports[:, None] + port_numbers, NONE)

    def compute_final_vertices(self, egress_ports: Ints, start_vertices: Ints) -> Ints:
        """Return a packet's final vertex, by start vertex and LID. It is a switch only if the packet loops."""
        vertices = self.next_vertex[egress_ports]
        columns = np.arange(egress_ports.shape[1])
        for _ in range(self.switch_count.bit_length()):  # each iteration doubles the hop count
            is_at_switch = vertices < self.switch_count
            if not is_at_switch.any():
                break
            vertices = np.where(is_at_switch, vertices[vertices * is_at_switch, columns], vertices)
        final_vertices = np.repeat(start_vertices[:, None], len(columns), axis=1)
        final_vertices[start_vertices < self.switch_count] = vertices[
            start_vertices[start_vertices < self.switch_count]
        ]
        return final_vertices


def _sort_unique(edges: Ints) -> Ints:
    """Sort `edges` in place and return the unique values: several times faster than np.unique, which hashes."""
    edges.sort()
    distinct: Ints = edges[np.diff(edges, prepend=NONE) != 0]
    return distinct


def _iter_single_vl_dependencies(graph: _ForwardingGraph) -> Iterator[Ints]:
    """Yield the dependency edges of all LFT entries, since every switch can be a source."""
    for batch in graph.iter_batches(len(graph.lids)):
        egress_ports = graph.get_egress_ports(graph.lids[batch])
        next_vertices = graph.next_vertex[egress_ports]
        rows, columns = np.nonzero(next_vertices < graph.switch_count)
        held_buffers = egress_ports[rows, columns]
        requested_buffers = egress_ports[next_vertices[rows, columns], columns]
        continues_on_isl = graph.next_vertex[requested_buffers] < graph.switch_count
        edges = held_buffers[continues_on_isl] * _EDGE_RADIX + requested_buffers[continues_on_isl]
        yield _sort_unique(edges * _VL_COUNT)  # converts both port indices to their VL 0 buffer IDs


def _iter_per_vl_dependencies(graph: _ForwardingGraph, path_sl: PathSlFunction) -> Iterator[Ints]:
    """Yield dependency edges by tracing all end port pairs hop by hop, since the VL depends on the source."""
    fabric = graph.sim.fabric
    end_ports = fabric.get_end_ports()
    end_ports = end_ports[(graph.start_vertex[end_ports] < graph.switch_count) & (fabric.lid[end_ports] > 0)]
    lid_counts = 1 << fabric.lmc[end_ports]
    lids = concatenate_ranges(fabric.lid[end_ports], lid_counts)
    destinations = np.repeat(end_ports, lid_counts)
    for batch in graph.iter_batches(len(lids), len(end_ports)):
        egress_ports = graph.get_egress_ports(lids[batch])
        sources = np.repeat(end_ports, egress_ports.shape[1])
        columns = np.tile(np.arange(egress_ports.shape[1]), len(end_ports))
        sls = np.broadcast_to(path_sl(sources, destinations[batch][columns]), sources.shape).astype(np.int64)
        vertices = graph.start_vertex[sources]
        held_buffers = np.full(len(sources), NONE)
        in_port_numbers = np.where(fabric.port_number[sources] == 0, 0, fabric.port_number[graph.link[sources]])
        for _ in range(graph.switch_count + 1):
            out_ports = egress_ports[vertices, columns]
            in_transit = (graph.next_vertex[out_ports] < graph.switch_count) & (sls != NONE)
            if not in_transit.any():
                break
            out_ports = out_ports[in_transit]
            columns = columns[in_transit]
            sls = sls[in_transit]
            held_buffers = held_buffers[in_transit]
            turn_keys = (out_ports << 8 | in_port_numbers[in_transit]) << 4 | sls
            turns, turn_indices = np.unique(turn_keys, return_inverse=True)
            vls = np.array([graph.sim.tables.get_vl(key >> 4 & 0xFF, key >> 12, key & 0xF) for key in turns.tolist()])
            requested_buffers = out_ports * _VL_COUNT + vls[turn_indices]
            yield _sort_unique((held_buffers * _EDGE_RADIX + requested_buffers)[held_buffers != NONE])
            vertices = graph.next_vertex[out_ports]
            held_buffers = requested_buffers
            in_port_numbers = fabric.port_number[graph.link[out_ports]]


def _iter_multicast_dependencies(graph: _ForwardingGraph, use_sl2vl: bool) -> Iterator[int]:
    sim = graph.sim
    hardware = graph.sim.hardware
    if not sim.tables.written_mft_blocks:
        return
    isl_ports = set(np.flatnonzero(graph.next_vertex < graph.switch_count).tolist())

    def get_buffer_id(port: int) -> int:
        return port * _VL_COUNT + (sim.tables.get_vl(0, port, 0) if use_sl2vl else 0)

    for mlid in _iter_active_mlids(sim):
        egress_by_switch = {
            node: isl_ports.intersection(
                hardware.first_port[node] + number for number in get_multicast_ports(hardware, node, mlid)
            )
            for node in sim.tables.forwarding
        }
        for port in set().union(*egress_by_switch.values()):
            in_port = hardware.link[port]
            yield from (
                get_buffer_id(port) * _EDGE_RADIX + get_buffer_id(out_port)
                for out_port in egress_by_switch[hardware.port_node[in_port]]
                if out_port != in_port
            )


def _iter_active_mlids(sim: Simulator) -> Iterator[int]:
    """Yield the MLIDs with MFT entries. Blocks that no SM has written on any switch hold only power-on data."""
    merged_by_block = dict.fromkeys(sim.tables.written_mft_blocks, 0)
    for tables in sim.tables.forwarding.values():
        for (block, _), masks in tables.mft.items():
            if block in merged_by_block:
                merged_by_block[block] |= int.from_bytes(masks)
    for block, merged in merged_by_block.items():
        entries = np.flatnonzero(np.frombuffer(merged.to_bytes(DATA_SIZE), np.uint16))
        yield from (FIRST_MULTICAST_LID + block * MLIDS_PER_BLOCK + entries).tolist()
