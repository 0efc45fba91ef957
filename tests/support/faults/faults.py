"""The faults that a schedule injects. Each method returns details for the trace."""

import math

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.wire.smp import SmpAttribute
from tests.support.faults.cluster import get_time

ATTRIBUTES = (
    SmpAttribute.NODE_INFO,
    SmpAttribute.SWITCH_INFO,
    SmpAttribute.PORT_INFO,
    SmpAttribute.LINEAR_FORWARDING,
    SmpAttribute.PKEY_TABLE,
)


def choose_subset(random, items):
    return random.sample(items, random.randint(1, len(items)))


class FaultInjector:
    def __init__(self, cluster, random):
        self._cluster = cluster
        self._random = random
        self._sim = cluster.sim
        self._fabric = cluster.fabric
        self._unplugged_cables = []
        self._faulty_nodes = []
        self._has_noise = False
        self._smp_fault_end_time = -math.inf
        self.has_swapped_cables = False

    def get_reliable_duration(self):
        """Return for how many seconds no SMP has been lost or delayed by noise or firmware."""
        return 0 if self._has_noise or self._faulty_nodes else get_time() - self._smp_fault_end_time

    def repair_all(self):
        self._set_noise(0, 0)
        self._sim.drop_traps(False)
        self.repair_firmware()
        for node in sorted(self._sim.hardware.unpowered):
            self._sim.power_on(node)
        self.plug_all_cables()
        for port in self._cluster.running:
            self._cluster.thaw_sm(port)

    # Cables.

    def unplug_port(self, port):
        name = self._fabric.format_link(port)
        self._unplugged_cables.append((port, int(self._fabric.peer[port])))
        self._sim.cut(port)
        return name

    def cut_cable(self):
        links = self._cluster.get_links()
        return self.unplug_port(self._random.choice(links)) if links else None

    def plug_cable(self):
        if not self._unplugged_cables:
            return None
        port, far = self._unplugged_cables.pop(self._random.randrange(len(self._unplugged_cables)))
        self._sim.connect_link(port, far)
        return self._fabric.format_link(port)

    def plug_all_cables(self):
        while self._unplugged_cables:
            self.plug_cable()

    def swap_cables(self):
        """Exchange two cables at one switch, which leaves the fabric connected."""
        fabric = self._fabric
        if not len(fabric.switches):
            return None
        ports = fabric.get_node_ports(np.array([self._random.choice(fabric.switches)]))
        if len(cabled := ports[fabric.peer[ports] != NONE].tolist()) < 2:
            return None
        first, second = self._random.sample(cabled, 2)
        first_peer, second_peer = fabric.peer[[first, second]].tolist()
        self._sim.connect_link(first, second_peer)
        self._sim.connect_link(second, first_peer)
        self.has_swapped_cables = True
        return fabric.format_port(first), fabric.format_port(second)

    def split_fabric(self):
        return self._isolate_nodes(choose_subset(self._random, self._fabric.switches.tolist() or [0]))

    def isolate_master(self):
        """Unplug the ISLs of a master's switch, so that each side of the split can have a master."""
        if not (masters := self._cluster.get_masters()):
            return None
        port = self._random.choice(masters)
        peer = self._fabric.peer[port]
        return self._isolate_nodes([int(self._fabric.port_node[port if peer == NONE else peer])])

    def _isolate_nodes(self, nodes):
        is_inside = np.isin(self._fabric.port_node, nodes)
        for port in self._cluster.get_isls():
            if is_inside[port] != is_inside[self._fabric.peer[port]]:
                self.unplug_port(port)
        return [self._fabric.format_node(node) for node in nodes]

    # Power and processes.

    def power_off_node(self, node=None):
        node = self._random.randrange(self._fabric.node_count) if node is None else node
        for port in [port for port in self._cluster.running if self._fabric.port_node[port] == node]:
            self._cluster.kill_sm(port)
        self._sim.power_off(node)
        return self._fabric.format_node(node)

    def reboot_node(self):
        name = self.power_off_node(node := self._random.randrange(self._fabric.node_count))
        self._sim.power_on(node)
        return name

    def kill_sm(self):
        return self._apply_to_sm(self._cluster.kill_sm)

    def stop_sm(self):
        return self._apply_to_sm(self._cluster.stop_sm)

    def freeze_sm(self):
        return self._apply_to_sm(self._cluster.freeze_sm)

    def start_stopped_sms(self):
        self._cluster.start_stopped_sms()

    def restart_sm(self):
        name = self.kill_sm()
        self.start_stopped_sms()
        return name

    def replace_sms(self):
        """Kill the running SMs and start the others, whose state may be stale."""
        cluster = self._cluster
        stopped = [port for port in cluster.priorities if port not in cluster.running and cluster.is_powered(port)]
        for port in list(cluster.running):
            cluster.kill_sm(port)
        for port in stopped:
            cluster.start_sm(port)

    def _apply_to_sm(self, action):
        if not self._cluster.running:
            return None
        action(port := self._random.choice(list(self._cluster.running)))
        return self._fabric.format_port(port)

    # Packets and firmware.

    def add_noise(self):
        loss = self._random.choice((0, 0.02, 0.1, 0.3))
        delay_s = self._random.choice((0, 0.0005, 0.05, 0.3))
        self._set_noise(loss, delay_s)
        return loss, delay_s

    def _set_noise(self, loss, delay_s):
        if self._has_noise:
            self._smp_fault_end_time = get_time()
        self._has_noise = bool(loss or delay_s)
        self._sim.set_packet_loss(loss)
        self._sim.set_packet_jitter(delay_s)

    def drop_traps(self):
        self._sim.drop_traps()

    def break_firmware(self):
        sim, choose = self._sim, self._random.choice
        node = self._random.randrange(self._fabric.node_count)
        fault, *details = choose(
            [
                (sim.silence,),
                (sim.hang_firmware,),
                (sim.hang_firmware,),
                (sim.pause_sma, choose((1, 3, 8)), choose((False, True))),
                (sim.restrict_blocks_above_top, choose(("reject", "ignore"))),
                (sim.apply_sets_partly, choose((SmpAttribute.LINEAR_FORWARDING, SmpAttribute.MULTICAST_FORWARDING))),
                (sim.ignore_sets,),
                (sim.drop_attribute, choose(ATTRIBUTES)),
                (sim.reject, choose(ATTRIBUTES[:-1])),  # a rejected PKey block is read as the end of the table
                (sim.set_busy, choose((0.01, 0.5, 5))),
                (sim.set_smp_delay, choose((0.01, 0.15, 0.5))),
            ]
        )
        fault(node, *details)
        self._faulty_nodes.append(node)
        return self._fabric.format_node(node), fault.__name__, *details

    def hang_switch(self, node=None):
        node = int(self._random.choice(self._fabric.switches)) if node is None else node
        self._faulty_nodes.append(node)
        self._sim.hang_firmware(node)
        return self._fabric.format_node(node)

    def repair_firmware(self):
        while self._faulty_nodes:
            self._sim.clear_faults(self._faulty_nodes.pop())
            self._smp_fault_end_time = get_time()

    def rename_host(self):
        host = self._random.choice(self._cluster.hosts)
        node = self._fabric.port_node[host]
        rename_count = self._random.choice((1, 30))
        for index in range(rename_count if self._cluster.is_powered(host) else 0):
            self._sim.set_node_description(node, b"host%d take %d" % (node, index))
