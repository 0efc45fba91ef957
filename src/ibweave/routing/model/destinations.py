"""The destination switch and port of each LID, and the traffic model used for load balancing."""

from typing import NamedTuple

import numpy as np

from ibweave.config.parsers.routing_files import RoutingFiles
from ibweave.fabric.levels import find_leaves, is_aggregation_node, is_layered
from ibweave.fabric.model import NONE, Fabric
from ibweave.routing.model.switch_graph import SwitchGraph
from ibweave.util.arrays import Ints, Mask, concatenate_ranges
from ibweave.wire.smp import LIDS_PER_BLOCK

COMPUTE_WEIGHT, SERVICE_WEIGHT = 2, 1


class LidDestinations(NamedTuple):
    """Arrays indexed by LID, padded to whole LFT blocks."""

    switch: Ints  # the destination switch, or NONE for an unassigned LID
    port_number: Ints  # the egress port on the destination switch
    lid_offset: Ints  # from the port's base LID
    end_port: Ints
    is_compute: Mask  # false if cn_guid_file or io_guid_file excludes the port from the compute nodes
    unreachable_ports: Ints  # not by LID: end ports with no usable link to a switch

    @property
    def top_lid(self) -> int:
        return int(np.flatnonzero(self.switch != NONE).max(initial=0))

    def get_ca_lids(self) -> Ints:
        """Return the base LIDs of all end ports other than switch port 0."""
        return np.flatnonzero((self.port_number > 0) & (self.lid_offset == 0))


class TrafficModel(NamedTuple):
    """All-to-all traffic between CAs, in proportion to the product of their weights."""

    weight: Ints  # by LID
    sender_weight: Ints  # by switch: the total weight of its CAs
    is_leaf: Mask  # by switch: is a leaf with compute CAs
    is_layered: bool  # true for a tree, false for a mesh


class LinkLoad(NamedTuple):
    load: Ints  # by link: the expected traffic times link_cost
    traffic: TrafficModel
    hop_cost: int
    initial_ca_count: int = 0  # the CA count at the last full reroute, or 0 if unknown


def find_destinations(
    fabric: Fabric, usable: Mask, min_lid_count: int = LIDS_PER_BLOCK, files: RoutingFiles | None = None
) -> LidDestinations:
    end_ports = fabric.get_end_ports()
    end_ports = end_ports[fabric.lid[end_ports] > 0]
    lid_count = max(min_lid_count, int((fabric.lid[end_ports] + (1 << fabric.lmc[end_ports])).max(initial=0)))
    lid_count += -lid_count % LIDS_PER_BLOCK
    is_switch_port = fabric.is_switch_port(end_ports)
    egress_ports = np.where(is_switch_port, end_ports, fabric.peer[end_ports])
    is_reachable = is_switch_port | (
        (egress_ports != NONE)
        & usable[end_ports]
        & usable[egress_ports]
        & fabric.present[egress_ports]
        & fabric.is_switch_port(egress_ports)
    )

    destinations = LidDestinations(
        np.full(lid_count, NONE),
        np.zeros(lid_count, np.int64),
        np.zeros(lid_count, np.int64),
        np.full(lid_count, NONE),
        np.ones(lid_count, np.bool_),
        end_ports[~is_reachable],
    )
    end_ports, egress_ports = end_ports[is_reachable], egress_ports[is_reachable]
    lid_counts = 1 << fabric.lmc[end_ports]
    lids = concatenate_ranges(fabric.lid[end_ports], lid_counts)
    end_ports, egress_ports = np.repeat(end_ports, lid_counts), np.repeat(egress_ports, lid_counts)
    destinations.switch[lids] = fabric.switch_index[fabric.port_node[egress_ports]]
    destinations.port_number[lids] = fabric.port_number[egress_ports]
    destinations.lid_offset[lids] = lids - fabric.lid[end_ports]
    destinations.end_port[lids] = end_ports
    if files and (files.compute_nodes or files.io_nodes):
        guids = fabric.port_guid[end_ports]
        is_compute, is_io = (
            np.isin(guids, np.array(listed, np.uint64)) for listed in (files.compute_nodes, files.io_nodes)
        )
        destinations.is_compute[lids] = (is_compute if is_compute.any() else True) & ~is_io
    return destinations


def estimate_traffic(fabric: Fabric, graph: SwitchGraph, destinations: LidDestinations) -> TrafficModel:
    """Return the traffic model. Aggregation nodes and CAs on a tree's spines weigh less than compute CAs."""
    lids = destinations.get_ca_lids()
    dest_switches = destinations.switch[lids]
    switch_count = len(graph.remote_switch)
    is_compute = (
        ~is_aggregation_node(fabric)[fabric.port_node[destinations.end_port[lids]]] & destinations.is_compute[lids]
    )

    links = np.nonzero(graph.is_linked)[0], graph.remote_switch[graph.is_linked]
    is_leaf = find_leaves(np.bincount(dest_switches[is_compute], minlength=switch_count), *links)
    is_tree = is_layered(is_leaf, *links)
    if is_tree:
        is_compute &= is_leaf[dest_switches]

    weight = np.zeros(len(destinations.switch), np.int64)
    weight[lids] = np.where(is_compute, COMPUTE_WEIGHT, SERVICE_WEIGHT)
    sender_weight = np.bincount(dest_switches, weight[lids], switch_count).astype(np.int64)
    return TrafficModel(weight[np.arange(len(weight)) - destinations.lid_offset], sender_weight, is_leaf, is_tree)


def sort_lids(destinations: LidDestinations, traffic: TrafficModel, position: Ints) -> Ints:
    """Return the assigned LIDs by LMC offset, then grouped by switch, then by descending weight."""
    lids = np.flatnonzero(destinations.switch != NONE)
    dest_switches = destinations.switch[lids]
    sort_keys = (
        destinations.port_number[lids],
        -traffic.weight[lids],
        position[dest_switches],
        ~traffic.is_leaf[dest_switches],
        destinations.lid_offset[lids],
    )
    return lids[np.lexsort(sort_keys)]
