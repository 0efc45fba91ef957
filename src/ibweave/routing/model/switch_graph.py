"""The graph of switches and usable ISLs.

A *switch* is a column index of the LFT array. A *link* is one direction of an ISL, identified by its
source switch and output port, so per-link arrays are indexed [switch, port_number].
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibweave.fabric.model import NONE, Fabric
from ibweave.util.arrays import Guids, Ints, Mask
from ibweave.util.jit import int64, kernel

REFERENCE_GBPS = 3200  # the rate at which link_cost would be 1


class SwitchGraph(NamedTuple):
    remote_switch: Ints  # by link: the switch at the remote end, or NONE
    remote_port: Ints  # by link: the port number at the remote end
    link_cost: Ints  # by link: inversely proportional to the link rate
    is_excluded: Mask  # by link: connected to a switch, but not usable for routing
    component: Ints  # by switch: the lowest switch index in its connected component, or NONE if absent
    guid: Guids  # by switch

    @property
    def is_linked(self) -> Mask:
        mask: Mask = self.remote_switch != NONE
        return mask

    def get_reverse_values[Item: np.generic](self, values: NDArray[Item]) -> NDArray[Item]:
        """Return, for each link, the element of `values` that belongs to the opposite direction."""
        return values[self.remote_switch, self.remote_port]

    def compute_distances(self, sources: Ints) -> Ints:
        """Return the hop count from each switch to the nearest of `sources`, or NONE."""
        hops = np.full(len(self.remote_switch), NONE)
        _label_breadth_first(self.remote_switch, np.ascontiguousarray(sources), hops, 0, 1, np.empty_like(hops))
        return hops

    def has_one_root_per_component(self, roots: Mask) -> bool:
        """Return whether `roots` has exactly one switch per component, given that it has at least one in each."""
        return int((roots & (self.component != NONE)).sum()) == int((self.component == np.arange(len(roots))).sum())

    def pad_to_match(self, larger: SwitchGraph) -> SwitchGraph:
        """Return this graph in the shape of `larger`, with the added switches and ports marked absent."""
        shape = larger.remote_switch.shape
        return SwitchGraph(
            pad_to_shape(self.remote_switch, shape, NONE),
            pad_to_shape(self.remote_port, shape, 0),
            pad_to_shape(self.link_cost, shape, 0),
            pad_to_shape(self.is_excluded, shape, False),
            pad_to_shape(self.component, shape[:1], NONE),
            larger.guid,
        )


def build_switch_graph(fabric: Fabric, usable: Mask) -> SwitchGraph:
    port_switch = fabric.switch_index[fabric.port_node]
    shape = len(fabric.switches), int(fabric.port_number[port_switch != NONE].max(initial=0)) + 1
    remote_switch = np.full(shape, NONE)
    remote_port = np.zeros(shape, np.int64)
    link_cost = np.zeros(shape, np.int64)
    is_excluded = np.zeros(shape, np.bool_)

    ports = fabric.get_linked_ports()
    ports = ports[(port_switch[ports] != NONE) & (port_switch[fabric.peer[ports]] != NONE)]
    peers = fabric.peer[ports]
    is_usable = usable[ports] & usable[peers] & fabric.present[peers] & (port_switch[ports] != port_switch[peers])
    is_excluded[port_switch[ports], fabric.port_number[ports]] = ~is_usable
    ports, peers = ports[is_usable], peers[is_usable]
    links = port_switch[ports], fabric.port_number[ports]
    remote_switch[links], remote_port[links] = port_switch[peers], fabric.port_number[peers]
    link_cost[links] = np.ceil(REFERENCE_GBPS / fabric.get_link_gbps(ports))

    component = np.full(len(remote_switch), NONE)
    _label_components(
        remote_switch, fabric.switch_index[fabric.get_present_switches()], component, np.empty_like(component)
    )
    return SwitchGraph(remote_switch, remote_port, link_cost, is_excluded, component, fabric.node_guid[fabric.switches])


def get_link_ports(fabric: Fabric, switches: Ints, port_numbers: Ints) -> Ints:
    """Return the fabric port index of each link's output port."""
    ports: Ints = fabric.first_port[fabric.switches[switches]] + port_numbers
    return ports


def pad_to_shape[Item: np.generic](array: NDArray[Item], shape: tuple[int, ...], fill_value: int) -> NDArray[Item]:
    """Return `array` itself if it has `shape`, or else a copy padded with `fill_value` at the end of each axis."""
    if array.shape == shape:
        return array
    result = np.full(shape, fill_value, array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result


@kernel
def _label_breadth_first(
    remote_switch: Ints, sources: Ints, labels: Ints, source_label: int, step: int, queue: Ints
) -> None:
    """Label `sources` with `source_label`, and each other unlabeled switch with its BFS parent's label plus `step`."""
    head = tail = 0
    for source in sources:
        if labels[source] == NONE:
            labels[source] = source_label
            queue[tail] = source
            tail += 1
    while head < tail:
        switch = queue[head]
        head += 1
        for neighbor in remote_switch[switch]:
            if neighbor != NONE and labels[neighbor] == NONE:
                labels[neighbor] = labels[switch] + step
                queue[tail] = neighbor
                tail += 1


@kernel
def _label_components(remote_switch: Ints, present: Ints, component: Ints, queue: Ints) -> None:
    for i in range(len(present)):
        _label_breadth_first(remote_switch, present[i : i + 1], component, present[i], int64(0), queue)
