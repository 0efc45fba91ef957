"""Rejects a drain whose target cannot be unplugged without disconnecting other nodes."""

import numpy as np

from ibweave.fabric.levels import compute_hop_counts, is_aggregation_node
from ibweave.fabric.model import NONE, Fabric
from ibweave.runtime_config.drains import Drains
from ibweave.runtime_config.errors import ChangeRejectedError
from ibweave.util.arrays import Ints
from ibweave.util.formatting import format_count, format_list


def find_drained_switches(fabric: Fabric, drains: Drains) -> Ints:
    """Return the nodes that are drained as a whole."""
    switch_guids = np.array([guid for guid, port_number in drains if not port_number], np.uint64)
    return np.flatnonzero(np.isin(fabric.node_guid, switch_guids))


def check_connectivity(fabric: Fabric, sm_port: int, current_drains: Drains, new_drains: Drains) -> None:
    """Raise ChangeRejectedError if `sm_port` reaches a node under `current_drains` but not under `new_drains`."""
    nodes = np.setdiff1d(
        _find_reachable_nodes(fabric, sm_port, current_drains), _find_reachable_nodes(fabric, sm_port, new_drains)
    )
    nodes = np.setdiff1d(nodes[~is_aggregation_node(fabric)[nodes]], find_drained_switches(fabric, new_drains))
    if len(nodes):
        names = format_list(map(fabric.format_node, nodes.tolist()))
        cause = f"Removing the target would disconnect {format_count(len(nodes), 'node')} from the SM: {names}"
        raise ChangeRejectedError(cause, "Nothing was changed; --force moves the routes that have an alternative")


def _find_reachable_nodes(fabric: Fabric, sm_port: int, drains: Drains) -> Ints:
    """Return the nodes that `sm_port` could reach if everything in `drains` were disconnected."""
    is_drained = np.zeros(fabric.port_count, bool)
    for switch_guid, port_number in drains:
        ports = fabric.get_node_ports(np.flatnonzero(fabric.node_guid == switch_guid))
        is_drained[ports[fabric.port_number[ports] == port_number] if port_number else ports] = True
    local_ports = np.flatnonzero(fabric.peer > np.arange(fabric.port_count))  # each link once
    local_ports = local_ports[~is_drained[local_ports] & ~is_drained[fabric.peer[local_ports]]]
    hops = compute_hop_counts(fabric, fabric.port_node[[sm_port]], local_ports, fabric.peer[local_ports])
    return np.flatnonzero(hops != NONE)
