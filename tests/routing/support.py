"""A plain-Python reference checker for LFTs, and random fabric faults. The checker shares no code with src."""

import graphlib
import itertools

import numpy as np
from hypothesis import strategies as st

from ibweave.config.configuration import Configuration
from ibweave.fabric.model import NONE
from ibweave.fabric.source import load_fabric
from ibweave.routing.api import plan_routes
from ibweave.routing.model.switch_graph import pad_to_shape
from ibweave.routing.update.write_order import plan_write_phases

DEFAULT_CONFIG = Configuration.from_options()
TOPOLOGIES = [
    "fattree2 4",
    "fattree2 6 spine_hosts=1",
    "fattree3 4",
    "fattree3 4 cut=0.15",
    "torus 4 3 1 1",
    "torus 3 3 2 1 cut=0.1",
    "dragonfly 3 1 1",
    "hyperx 3 3 2 2",
    "random 14 4 5",
    "line 4",
]
topologies = st.sampled_from(TOPOLOGIES)
seeds = st.integers(0, 1 << 32)


def compute_routes(fabric, previous=None, usable=None):
    routes = plan_routes(fabric, DEFAULT_CONFIG, fabric.present if usable is None else usable, previous)
    assert not routes.internal_errors
    return routes


def load_and_route(spec):
    fabric = load_fabric(spec)
    return fabric, compute_routes(fabric)


def get_isl_ports(fabric):
    """Return one port of each ISL."""
    ports = fabric.get_linked_ports()
    return ports[
        fabric.is_switch_port(ports) & fabric.is_switch_port(fabric.peer[ports]) & (ports < fabric.peer[ports])
    ]


def count_blocks_to_write(fabric, old, new):
    return sum(
        len(phase.blocks) for phase in plan_write_phases(fabric, pad_to_shape(old.lfts, new.lfts.shape, 255), old, new)
    )


class ReferenceTracer:
    """Traces LFTs. `links` maps an ISL's (switch, port number) to its remote end, `end_ports` maps the others."""

    def __init__(self, fabric, usable=None):
        self.fabric = fabric
        self.links = {}
        self.end_ports = {}
        self.switches = fabric.switch_index[fabric.get_present_switches()].tolist()
        for switch in self.switches:
            for port_number, port in enumerate(fabric.get_node_ports(fabric.switches[[switch]]).tolist()):
                peer = int(fabric.peer[port])
                if port_number == 0:
                    self.end_ports[switch, 0] = port
                elif peer != NONE and (usable is None or (usable[port] and usable[peer])):
                    neighbor = int(fabric.switch_index[fabric.port_node[peer]])
                    if neighbor == NONE:
                        self.end_ports[switch, port_number] = peer
                    else:
                        self.links[switch, port_number] = neighbor, int(fabric.port_number[peer])

    def find_component(self, switch):
        component = {switch}
        while frontier := {remote[0] for local, remote in self.links.items() if local[0] in component} - component:
            component |= frontier
        return component

    def trace_path(self, row, switch):
        """Return the links traversed, and the end port reached or None."""
        links = []
        while (link := (switch, int(row[switch]))) in self.links and link not in links:
            links.append(link)
            switch = self.links[link][0]
        return links, self.end_ports.get(link)

    def collect_turns(self, lfts):
        turns = set()
        for row in lfts[lfts.min(axis=1) < 255].tolist():
            for switch in self.switches:
                if remote := self.links.get((switch, row[switch])):
                    turns.add(((switch, row[switch]), (remote[0], row[remote[0]])))
        return turns

    def has_loop(self, lfts, extra_turns=()):
        """Return whether the turns form a cycle: a credit loop or a forwarding loop."""
        sorter = graphlib.TopologicalSorter()
        for turn in itertools.chain(self.collect_turns(lfts), extra_turns):
            sorter.add(*turn)
        try:
            sorter.prepare()
        except graphlib.CycleError:
            return True
        return False

    def delivers_all_lids(self, lfts):
        components = {switch: self.find_component(switch) for switch in self.switches}
        return all(
            self.trace_path(lfts[self.fabric.lid[port] + offset], switch)[1] == port
            for (dest_switch, _), port in self.end_ports.items()
            for offset in range(1 << self.fabric.lmc[port])
            for switch in components[dest_switch]
        )

    def trace_multicast(self, masks, sender):
        """Return the end ports that receive a multicast packet, and the turns that it takes."""
        queue = [(None, location) for location, port in self.end_ports.items() if port == sender]
        reached = []
        turns = set()
        for in_link, (switch, in_port) in queue:
            assert len(queue) <= len(self.switches), "multicast packet visited a switch twice"
            for port_number in range(16 * masks.shape[1]):
                if port_number != in_port and masks[switch, port_number // 16] >> port_number % 16 & 1:
                    if (switch, port_number) in self.links:
                        queue.append(((switch, port_number), self.links[switch, port_number]))
                        turns.add((in_link, (switch, port_number)))
                    else:
                        reached.append(self.end_ports[switch, port_number])
        return reached, turns


class FaultGenerator:
    """Applies random changes of every type that incremental repair must handle."""

    def __init__(self, spec, seed, config=DEFAULT_CONFIG):
        self.config = config
        self.intact = load_fabric(spec)
        self.rng = np.random.default_rng(seed)
        self.failed_links = set()
        self.failed_nodes = set()
        self.excluded_ports = set()
        self.intact.lid *= 2  # leaves LIDs free for LMC 1
        for _ in range(self.rng.integers(3)):
            self.apply_random_change()

    def apply_random_change(self):
        intact = self.intact
        choose = self.rng.choice
        match self.rng.integers(10):
            case 0 | 1:
                self.failed_links.add(choose(get_isl_ports(intact)))
            case 2:
                self.failed_nodes ^= {choose(intact.switches[1:])}
            case 3:
                self.failed_nodes ^= {intact.port_node[choose(intact.get_ca_ports())]}
            case 4:
                self.excluded_ports ^= {choose(intact.get_linked_ports())}
            case 5:
                ports = choose(intact.get_end_ports(), 2, replace=False)
                intact.lid[ports] = intact.lid[ports[1]], choose([intact.lid[ports[0]], intact.lid.max() + 20])
            case 6:
                linked_ports = intact.get_linked_ports()
                ports = choose(linked_ports[intact.is_switch_port(linked_ports)], 2, replace=False)
                if intact.peer[ports[0]] != ports[1]:
                    intact.connect_ports(ports, intact.peer[ports[::-1]])
            case 7:
                self.failed_nodes = {intact.switches[0]} - self.failed_nodes
            case 8:
                intact.lmc[intact.get_ca_ports()] ^= 1
            case _:
                self.failed_links, self.failed_nodes = set(), set()

    def build_fabric(self):
        """Return the fabric with the current faults, and its usable ports."""
        fabric = self.intact.copy()
        removed_ports = fabric.get_node_ports(np.array(list(self.failed_nodes), np.int64))
        fabric.disconnect_ports(np.append(removed_ports, np.array(list(self.failed_links), np.int64)))
        fabric.present[removed_ports] = False
        usable = fabric.present.copy()
        usable[list(self.excluded_ports)] = False
        return fabric, usable

    def generate_history(self, step_count):
        """Yield (fabric, usable, previous routes, new routes) after each of `step_count` batches of changes."""
        fabric, usable = self.build_fabric()
        routes = plan_routes(fabric, self.config, usable)
        for _ in range(step_count):
            for _ in range(self.rng.integers(1, 4)):
                self.apply_random_change()
            fabric, usable = self.build_fabric()
            before = routes
            routes = plan_routes(fabric, self.config, usable, routes)
            assert not routes.internal_errors
            yield fabric, usable, before, routes
