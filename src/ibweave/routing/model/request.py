"""The input of a routing engine, with the routing configuration files converted to arrays."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.fabric.model import NONE, Fabric
from ibweave.routing.model.destinations import LidDestinations, TrafficModel, estimate_traffic, sort_lids
from ibweave.routing.model.result import RoutingResult
from ibweave.routing.model.saved_layers import SavedLayers
from ibweave.routing.model.switch_graph import SwitchGraph, get_link_ports, pad_to_shape
from ibweave.util.arrays import Ints, Rows
from ibweave.wire.rates import VL_COUNT
from ibweave.wire.smp import PortInfo, PortState


class RoutingRequest(NamedTuple):
    fabric: Fabric
    config: Configuration
    graph: SwitchGraph
    destinations: LidDestinations
    previous: RoutingResult | None = None  # the last result, from any engine
    current_lfts: Rows | None = None  # an engine keeps the entries that it could have computed itself
    saved_layers: SavedLayers | None = None  # those of `current_lfts`, at a restart or takeover

    @property
    def lft_shape(self) -> tuple[int, int]:
        return len(self.destinations.switch), len(self.graph.remote_switch)

    def estimate_traffic(self) -> TrafficModel:
        return estimate_traffic(self.fabric, self.graph, self.destinations)

    def has_new_links(self) -> bool:
        if self.previous is None:
            return bool(self.graph.is_linked.any())
        old = pad_to_shape(self.previous.graph.remote_switch, self.graph.remote_switch.shape, NONE)
        return bool((self.graph.is_linked & (self.graph.remote_switch != old)).any())

    def has_changed_links(self) -> bool:
        old = self.previous and self.previous.graph
        new = self.graph
        return not (
            old
            and np.array_equal(old.remote_switch, new.remote_switch)
            and np.array_equal(old.remote_port, new.remote_port)
        )

    def build_result(self, engine: str, lfts: Rows, lids: Ints, **extra_fields: Any) -> RoutingResult:
        """Return a result for `lfts`. `lids` must be in the order in which they were routed."""
        destinations = self.destinations
        is_ca_base_lid = (destinations.port_number[lids] > 0) & (destinations.lid_offset[lids] == 0)
        ca_ports = destinations.end_port[lids[is_ca_base_lid]]
        return RoutingResult(
            lfts, destinations.top_lid, engine, self.graph, destinations, host_order=ca_ports, **extra_fields
        )

    def sort_lids(self, traffic: TrafficModel, position: Ints) -> Ints:
        """Return the LIDs in routing order: those of guid_routing_order_file first."""
        lids = sort_lids(self.destinations, traffic, position)
        index_by_guid = {guid: index for index, guid in enumerate(self.config.routing.routing_order)}
        guids = self.fabric.port_guid[self.destinations.end_port[lids]].tolist()
        indexes = np.array([index_by_guid.get(guid, len(index_by_guid)) for guid in guids], np.int64)
        return lids[np.lexsort((indexes, self.destinations.lid_offset[lids]))]

    def index_switches_by_guid(self) -> dict[int, int]:
        """Map node and port GUIDs to present switches. A CA's GUIDs map to the switch that it is linked to."""
        lids = np.flatnonzero(self.destinations.switch != NONE)
        ports = self.destinations.end_port[lids]
        dest_switches = self.destinations.switch[lids].tolist()
        guids = self.fabric.node_guid[self.fabric.port_node[ports]], self.fabric.port_guid[ports]
        return {
            guid: dest_switch
            for column in guids
            for guid, dest_switch in zip(column.tolist(), dest_switches, strict=True)
        }

    def build_link_array(self, values_by_port: Mapping[tuple[int, int], int], default: Ints | int) -> Ints:
        """Convert a mapping keyed by (switch GUID, port number) to a per-link array."""
        values = np.zeros_like(self.graph.remote_switch) + default
        switches = {guid: switch for switch, guid in enumerate(self.graph.guid.tolist())}
        for (guid, port_number), value in values_by_port.items():
            if guid in switches and port_number < values.shape[1]:
                values[switches[guid], port_number] = value
        return values

    def format_switch(self, switch: int) -> str:
        return self.fabric.format_port(self.fabric.first_port[self.fabric.switches[switch]])

    def get_vl_limit(self) -> tuple[int, str]:
        """Return the number of data VLs that every ISL supports, and a description of what limits it."""
        fabric = self.fabric
        max_code = min(self.config.options.max_op_vls, max(VL_COUNT))
        ports = get_link_ports(fabric, *np.nonzero(self.graph.is_linked))
        port_info = fabric.port_info[ports]
        is_active = PortInfo.state.get_column(port_info) == PortState.ACTIVE  # an Active link keeps its OperationalVLs
        vl_codes = np.where(
            is_active, PortInfo.operational_vls.get_column(port_info), PortInfo.vl_cap.get_column(port_info)
        ).clip(1)
        if vl_codes.min(initial=max_code) >= max_code:
            return VL_COUNT[max_code], f"max_op_vls allows {VL_COUNT[max_code]}"
        vl_count = VL_COUNT[int(vl_codes.min())]
        return vl_count, f"{fabric.format_link(ports[vl_codes.argmin()])} has {vl_count}"


def split_by_dest_switch(lids: Ints, dest_switches: Ints) -> Iterable[Ints]:
    """Split `lids` wherever the destination switch changes."""
    return np.split(lids, np.flatnonzero(np.diff(dest_switches[lids])) + 1) if len(lids) else ()
