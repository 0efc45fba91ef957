"""A fabric as arrays of wire records, whether discovered, read from a file or simulated.

A *node* is an index into the node arrays and a *port* an index into the port arrays; the *port number*
is the number on the device. Every node has ports 0 to N, though only a switch uses port 0.
Indexes are stable: a removed node stays in the arrays, with `present` cleared, until the SM reuses its
indexes. Code that keeps state for absent ports detects the reuse with a `ReassignmentTracker`.
"""

import copy
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ibweave.util.arrays import Floats, Guids, Ints, Mask, Rows, concatenate_ranges
from ibweave.util.formatting import decode_node_description, escape_control_characters, format_guid
from ibweave.wire.rates import compute_link_gbps, get_speed_codes
from ibweave.wire.smp import DATA_SIZE, NodeInfo, NodeType, PortInfo, SwitchInfo

NONE = -1

_MUTABLE_ARRAYS = ("node_info", "description", "switch_info", "port_guid", "port_info", "peer", "present", "lid", "lmc")


def pad_to_length[Item: np.generic](array: NDArray[Item], length: int, fill: float = 0) -> NDArray[Item]:
    """Return `array` with its first axis padded to `length`."""
    if len(array) >= length:
        return array
    return np.concatenate([array, np.full((length - len(array), *array.shape[1:]), fill, array.dtype)])


class Fabric:
    def __init__(self) -> None:
        self.names: Mapping[int, str] = {}  # by node GUID, from the operator's node name map
        self.origin = NONE  # for a loaded or generated topology: the end port where an SM would run

        # By node.
        self.node_info: Rows = NodeInfo.pack_rows(0)
        self.description: Rows = np.zeros((0, DATA_SIZE), np.uint8)
        self.switch_info: Rows = SwitchInfo.pack_rows(0)
        self.node_guid: Guids = np.zeros(0, np.uint64)
        self.first_port: Ints = np.zeros(0, np.int64)  # the node's port 0
        self.switch_index: Ints = np.zeros(0, np.int64)  # the index in `switches`, or NONE

        self.switches: Ints = np.zeros(0, np.int64)  # node indexes, in the order of the LFT array's columns

        # By port.
        self.port_node: Ints = np.zeros(0, np.int64)
        self.port_number: Ints = np.zeros(0, np.int64)
        self.end_port_of: Ints = np.zeros(0, np.int64)  # has the GUID, LID and capabilities: itself, or port 0
        self.port_guid: Guids = np.zeros(0, np.uint64)  # of end ports
        self.port_info: Rows = PortInfo.pack_rows(0)
        self.peer: Ints = np.zeros(0, np.int64)  # the remote port of the link, or NONE
        self.present: Mask = np.zeros(0, np.bool_)  # every port of a reachable switch; a CA's linked ports
        self.lid: Ints = np.zeros(0, np.int64)  # of end ports, as assigned; 0 for none
        self.lmc: Ints = np.zeros(0, np.int64)

    def add_nodes(self, node_info: Rows) -> Ints:
        """Append nodes with no links and no present ports, and return their indexes."""
        old_node_count, old_port_count = self.node_count, self.port_count
        nodes = old_node_count + np.arange(len(node_info))
        port_counts = NodeInfo.port_count.get_column(node_info) + 1
        first_ports = old_port_count + np.cumsum(port_counts) - port_counts
        is_switch = NodeInfo.node_type.get_column(node_info) == NodeType.SWITCH
        ports = concatenate_ranges(first_ports, port_counts)
        port_numbers = ports - np.repeat(first_ports, port_counts)

        self.node_info = np.concatenate([self.node_info, node_info[:, : NodeInfo.size]])
        self.description = pad_to_length(self.description, self.node_count)
        self.switch_info = pad_to_length(self.switch_info, self.node_count)
        self.node_guid = np.append(self.node_guid, NodeInfo.node_guid.get_uint64_column(node_info))
        self.first_port = np.append(self.first_port, first_ports)
        self.switch_index = pad_to_length(self.switch_index, self.node_count, NONE)
        self.switches = np.append(self.switches, nodes[is_switch])
        self.switch_index[self.switches] = np.arange(len(self.switches))

        self.port_node = np.append(self.port_node, np.repeat(nodes, port_counts))
        self.port_number = np.append(self.port_number, port_numbers)
        self.end_port_of = np.append(self.end_port_of, ports - port_numbers * np.repeat(is_switch, port_counts))
        self.port_guid = pad_to_length(self.port_guid, self.port_count)
        self.port_info = pad_to_length(self.port_info, self.port_count)
        self.peer = pad_to_length(self.peer, self.port_count, NONE)
        self.present = pad_to_length(self.present, self.port_count)
        self.lid = pad_to_length(self.lid, self.port_count)
        self.lmc = pad_to_length(self.lmc, self.port_count)
        return nodes

    def reassign_nodes(self, nodes: Ints, node_info: Rows) -> None:
        """Reuse the indexes of the absent `nodes` for new nodes of the same type and port count."""
        ports = self.get_node_ports(nodes)
        self.node_guid = self.node_guid.copy()  # copies of the fabric share it
        self.node_guid[nodes] = NodeInfo.node_guid.get_uint64_column(node_info)
        self.node_info[nodes] = node_info[:, : NodeInfo.size]
        self.description[nodes] = self.switch_info[nodes] = 0
        self.port_guid[ports] = self.port_info[ports] = self.lid[ports] = self.lmc[ports] = 0

    def connect_ports(self, local_ports: Ints | int, remote_ports: Ints | int) -> None:
        self.peer[local_ports], self.peer[remote_ports] = remote_ports, local_ports

    def disconnect_ports(self, ports: Ints) -> None:
        peers = self.peer[ports]
        self.peer[peers[peers != NONE]] = NONE
        self.peer[ports] = NONE

    def copy(self) -> Fabric:
        """Return a copy that is isolated from later changes. Arrays that are never modified in place are shared."""
        clone = copy.copy(self)
        for name in _MUTABLE_ARRAYS:
            setattr(clone, name, getattr(self, name).copy())
        return clone

    def freeze_arrays(self) -> None:
        """Make every in-place change raise ValueError. `copy` returns a writable fabric again."""
        for name in _MUTABLE_ARRAYS:
            getattr(self, name).flags.writeable = False

    @property
    def node_count(self) -> int:
        return len(self.node_info)

    @property
    def port_count(self) -> int:
        return len(self.port_node)

    def get_node_ports(self, nodes: Ints) -> Ints:
        return concatenate_ranges(self.first_port[nodes], NodeInfo.port_count.get_column(self.node_info[nodes]) + 1)

    def is_switch_port(self, ports: Ints) -> Mask:
        is_switch: Mask = self.switch_index[self.port_node[ports]] != NONE
        return is_switch

    def get_end_ports(self) -> Ints:
        """Return the present ports that need a LID: CA and router ports, and port 0 of switches."""
        return np.flatnonzero(self.present & (self.end_port_of == np.arange(self.port_count)))

    def get_ca_ports(self) -> Ints:
        end_ports = self.get_end_ports()
        return end_ports[~self.is_switch_port(end_ports)]

    def get_present_switches(self) -> Ints:
        return self.switches[self.present[self.first_port[self.switches]]]

    def get_linked_ports(self) -> Ints:
        return np.flatnonzero(self.present & (self.peer != NONE))

    def has_capability(self, ports: Ints, capability: int) -> Mask:
        is_capable: Mask = (
            PortInfo.capability_mask.get_column(self.port_info[self.end_port_of[ports]]) & int(capability) != 0
        )
        return is_capable

    def get_speed_codes(self, ports: Ints, supported: bool = False) -> Ints:
        return get_speed_codes(self.port_info[ports], self.port_info[self.end_port_of[ports]], supported)

    def get_link_gbps(self, ports: Ints) -> Floats:
        return compute_link_gbps(PortInfo.width_active.get_column(self.port_info[ports]), self.get_speed_codes(ports))

    def format_node(self, node: int) -> str:
        """Return the node's name, with control characters escaped. It is untrusted: escape it for any markup."""
        guid = int(self.node_guid[node])
        return (
            escape_control_characters(self.names.get(guid, ""))
            or decode_node_description(bytes(self.description[node]))
            or format_guid(guid)
        )

    def format_port(self, port: int) -> str:
        """Return `"leaf3" (0x0002c90200000004) port 7`. The GUID is always included, as descriptions are not unique."""
        node, number = self.port_node[port], self.port_number[port]
        name = self.format_node(node)
        guid = format_guid(self.node_guid[node])
        return (guid if name == guid else f'"{name}" ({guid})') + (f" port {number}" if number else "")

    def format_link(self, port: int) -> str:
        peer = self.peer[port]
        return self.format_port(port) + (f" <-> {self.format_port(peer)}" if peer != NONE else "")
