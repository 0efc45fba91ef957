"""Directed routes: the spanning tree of known links along which the SM reaches every node."""

from dataclasses import dataclass

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.util.arrays import Ints, Mask, Rows
from ibweave.wire.smp import MAX_HOPS


@dataclass(frozen=True)
class DirectedRoutes:
    """Arrays are indexed by node, and cover the switches and the SM's node. A CA is one hop beyond its switch."""

    local_port: int
    hops: Ints  # NONE if unreachable
    paths: Rows  # InitialPath: the egress port number at each hop, from index 1
    parent_port: Ints  # the port of the preceding switch whose link leads to this node

    @classmethod
    def create_empty(cls, node_count: int = 0, local_port: int = NONE) -> DirectedRoutes:
        paths = np.zeros((node_count, MAX_HOPS + 1), np.uint8)
        return cls(local_port, np.full(node_count, NONE), paths, np.full(node_count, NONE))

    @classmethod
    def compute_routes(cls, fabric: Fabric, local_port: int, is_stable: Mask) -> DirectedRoutes:
        """Search breadth first. A link in hold-down is used only for nodes that no stable link reaches."""
        routes = cls.create_empty(fabric.node_count, local_port)
        frontier = fabric.port_node[[local_port]]
        routes.hops[frontier] = 0
        egress_ports = (
            fabric.get_node_ports(frontier) if fabric.port_number[local_port] == 0 else np.array([local_port])
        )
        deferred_ports = egress_ports[:0]
        while True:
            deferred_ports = np.concatenate([deferred_ports, egress_ports[~is_stable[egress_ports]]])
            frontier = routes._extend_routes(fabric, egress_ports[is_stable[egress_ports]])
            if not len(frontier) and len(deferred_ports):
                frontier = routes._extend_routes(fabric, deferred_ports)
                deferred_ports = deferred_ports[:0]
            if not len(frontier):
                return routes
            egress_ports = fabric.get_node_ports(frontier)

    def _extend_routes(self, fabric: Fabric, egress_ports: Ints) -> Ints:
        egress_ports = egress_ports[fabric.peer[egress_ports] != NONE]
        local_nodes = fabric.port_node[egress_ports]
        remote_nodes = fabric.port_node[fabric.peer[egress_ports]]
        candidates = np.flatnonzero(
            (self.hops[remote_nodes] == NONE)
            & (fabric.switch_index[remote_nodes] != NONE)
            & (self.hops[local_nodes] < MAX_HOPS)
        )
        reached, first = np.unique(remote_nodes[candidates], return_index=True)
        egress_ports = egress_ports[candidates[first]]
        local_nodes = local_nodes[candidates[first]]
        self.hops[reached] = self.hops[local_nodes] + 1
        self.paths[reached] = self.paths[local_nodes]
        self.paths[reached, self.hops[reached]] = fabric.port_number[egress_ports]
        self.parent_port[reached] = egress_ports
        return reached

    def get_gateways(self, fabric: Fabric, ports: Ints) -> tuple[Ints, Mask]:
        """Return the last port on the route to each of `ports`, and whether the SMP must also cross its link."""
        must_cross_link = ~fabric.is_switch_port(ports) & (ports != self.local_port)
        return np.where(must_cross_link, fabric.peer[ports], ports), must_cross_link

    def can_reach(self, fabric: Fabric, ports: Ints) -> Mask:
        gateways, must_cross_link = self.get_gateways(fabric, ports)
        hops = self.hops[fabric.port_node[gateways]]
        result: Mask = (gateways != NONE) & (hops != NONE) & (hops + must_cross_link <= MAX_HOPS)
        return result

    def can_cross_link(self, fabric: Fabric, ports: Ints) -> Mask:
        """Return whether an SMP can travel one hop beyond each of `ports`."""
        hops = self.hops[fabric.port_node[ports]]
        result: Mask = (hops != NONE) & (hops < MAX_HOPS) & (fabric.is_switch_port(ports) | (ports == self.local_port))
        return result

    def include_ancestors(self, fabric: Fabric, nodes: Ints) -> Mask:
        """Return a mask by node of `nodes` and of every node on their directed routes."""
        result = np.zeros(len(self.hops), np.bool_)
        while len(nodes := nodes[~result[nodes]]):
            result[nodes] = True
            parent_ports = self.parent_port[nodes]
            nodes = fabric.port_node[parent_ports[parent_ports != NONE]]
        return result

    def find_first_on_path(self, fabric: Fabric, nodes: Ints) -> Ints:
        """Return, by node, the first of `nodes` on its directed route, or NONE."""
        result = np.full(len(self.hops), NONE)
        result[nodes] = nodes
        for hops in range(1, self.hops.max() + 1):
            level_nodes = np.flatnonzero(self.hops == hops)
            parent_result = result[fabric.port_node[self.parent_port[level_nodes]]]
            result[level_nodes] = np.where(parent_result == NONE, result[level_nodes], parent_result)
        return result

    def get_entry_ports(self, fabric: Fabric, end_ports: Ints) -> Ints:
        """Return the neighbor's port through which SMPs reach each of `end_ports`."""
        return np.where(
            fabric.is_switch_port(end_ports), self.parent_port[fabric.port_node[end_ports]], fabric.peer[end_ports]
        )

    def uses_any_port(self, ports: Ints) -> bool:
        return bool(np.isin(ports, self.parent_port).any())
