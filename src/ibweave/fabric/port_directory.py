"""Converts between a fabric's port indexes and the `PortId`s of events."""

from collections.abc import Callable, Sequence

import numpy as np

from ibweave.events.types import PortId
from ibweave.fabric.model import Fabric


class FabricPortDirectory:
    def __init__(self, get_fabric: Callable[[], Fabric]) -> None:
        self._get_fabric = get_fabric

    def get_port_ids(self, ports: Sequence[int]) -> tuple[PortId, ...]:
        fabric = self._get_fabric()
        indexes = np.array(ports, np.int64)
        guids = fabric.node_guid[fabric.port_node[indexes]]
        return tuple(map(PortId, guids.tolist(), fabric.port_number[indexes].tolist(), strict=True))

    def format_port(self, port_id: PortId) -> str:
        fabric = self._get_fabric()
        ports = fabric.get_node_ports(np.flatnonzero(fabric.node_guid == port_id.node_guid))
        ports = ports[fabric.port_number[ports] == port_id.port_number]
        return fabric.format_port(ports[np.argmax(fabric.present[ports])])  # a present node wins a duplicate GUID
