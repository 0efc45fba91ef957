"""VL assignment for multi-VL routing: the SL of each path, and the VL of each SL at each hop.

An SL belongs to a pair of switches and is symmetric, because responses on a connection, and
those of the SA, use the SL of the request. Multicast uses SL 0.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ibweave.fabric.model import Fabric
from ibweave.fabric.per_port import PerPort
from ibweave.util.arrays import Bytes, Ints, Rows
from ibweave.wire.smp import NodeInfo

if TYPE_CHECKING:
    from ibweave.routing.model.switch_graph import SwitchGraph

END_PORT_CLASS = 0  # the class of a port that is not an ISL


class VlAssignment(NamedTuple):
    sl: Rows  # by [switch, switch]
    port_class: Ints  # by link: ports of one class share their SL2VL mapping
    vl: Bytes  # by [input port class, output port class, SL]
    dest_switches: Ints  # by LID, including absent LIDs whose LFT entries are retained
    qos_bit: int = 0  # the SL bit, if any, that QoS may set without risk of deadlock
    coordinates: Ints | None = None  # by switch: its flat torus coordinate

    def build_sl2vl_tables(self, fabric: Fabric, graph: SwitchGraph) -> PerPort[bytes]:
        """Return, by output port, one packed SL2VL table, or one per input port where they differ."""
        packed = self.vl[:, :, ::2] << 4 | self.vl[:, :, 1::2]
        tables = PerPort(fabric.port_count, packed[END_PORT_CLASS, END_PORT_CLASS].tobytes())
        port_counts = NodeInfo.port_count.get_column(fabric.node_info[fabric.switches]) + 1
        for switch in np.flatnonzero(graph.is_linked.any(axis=1)).tolist():
            port_classes = self.port_class[switch, : port_counts[switch]]
            first_port = fabric.first_port[fabric.switches[switch]]
            for port_class in set(port_classes.tolist()) - {END_PORT_CLASS}:
                by_input = packed[port_classes, port_class]
                is_uniform = (by_input == by_input[0]).all()
                tables[first_port + np.flatnonzero(port_classes == port_class)] = (
                    by_input[0] if is_uniform else by_input
                ).tobytes()
        return tables
