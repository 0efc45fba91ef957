"""A raw MAD client for the simulator, and a minimal SM that routes along one spanning tree."""

import asyncio
from itertools import count

from ibweave.fabric.source import load_fabric
from ibweave.sim.simulator import Simulator
from ibweave.transport.port import Registration
from ibweave.wire.mad import PERMISSIVE_LID, MadClass, Method
from ibweave.wire.smp import PortInfo, PortState, Smp, SmpAttribute, SwitchInfo
from ibweave.wire.umad import HEADER_SIZE, Header

SMP_METHODS = (Method.GET, Method.SET, Method.TRAP)


class MadClient:
    def __init__(self, sim, port_name=None, *registrations):
        self.port = sim.attach(port_name)
        self.channel = self.port.open(*registrations or (Registration(MadClass.DIRECTED, 1),))
        self.received = asyncio.Queue()
        self.tids = count(1)
        self.channel.watch(lambda: self.received.put_nowait(self.channel.receive()))

    def build_smp(self, path, attribute, modifier=0, data=None, timeout_ms=100, retries=0, **fields):
        """`path` is a directed route's port numbers, or a LID."""
        directed = not isinstance(path, int)
        mad_class = MadClass.DIRECTED if directed else MadClass.LID_ROUTED
        fields = {"tid": next(self.tids), "method": Method.SET if data else Method.GET, "class_version": 1} | fields
        if directed:
            initial_path = int.from_bytes(bytes([0, *path]).ljust(64, b"\0")[:64])
            fields |= {"hop_count": len(path), "initial_path": initial_path, "dr_slid": 0xFFFF, "dr_dlid": 0xFFFF}
        payload = int.from_bytes((data or b"").ljust(64, b"\0"))
        mad = Smp.pack(
            base_version=1, mad_class=mad_class, attribute=attribute, modifier=modifier, payload=payload, **fields
        )
        lid = PERMISSIVE_LID if directed else path
        return Header(self.channel.get_agent_id(mad_class), 0, timeout_ms, retries, lid=lid).pack() + mad

    async def send_smp(self, *arguments, **options):
        """Send an SMP and return its response, or None after a timeout."""
        self.channel.send(self.build_smp(*arguments, **options))
        packet = await self.received.get()
        return None if Header.from_packet(packet).status else Smp(packet[HEADER_SIZE:])

    async def query_payload(self, *arguments, **options):
        reply = await self.send_smp(*arguments, **options)
        assert reply.status == 0
        return reply.data[Smp.payload.span]

    async def set_port_info(self, path, port_number=0, request_m_key=0, **changes):
        current = PortInfo(await self.query_payload(path, SmpAttribute.PORT_INFO, port_number, m_key=request_m_key))
        data = current.replace(**{"state": 0, "physical_state": 0} | changes)
        return (await self.send_smp(path, SmpAttribute.PORT_INFO, port_number, data, m_key=request_m_key)).status

    async def set_switch_info(self, path, **changes):
        data = SwitchInfo(await self.query_payload(path, SmpAttribute.SWITCH_INFO)).replace(**changes)
        return (await self.send_smp(path, SmpAttribute.SWITCH_INFO, 0, data)).status


class SimFixture(MadClient):
    def __init__(self, fabric, **options):
        self.topology = load_fabric(fabric) if isinstance(fabric, str) else fabric
        self.sim = Simulator(self.topology, **options)
        super().__init__(self.sim, None, Registration(MadClass.DIRECTED, 1), Registration(MadClass.LID_ROUTED, 1))
        self.paths = {self.topology.port_node[self.topology.origin]: ()}
        self.parent_port = {}  # by node
        for node in (queue := list(self.paths)):
            for port in self.sim.hardware.get_node_ports(node):
                if (remote_port := self.topology.peer[port]) >= 0 and (
                    remote_node := self.topology.port_node[remote_port]
                ) not in self.paths:
                    self.paths[remote_node] = (*self.paths[node], int(self.topology.port_number[port]))
                    self.parent_port[remote_node] = remote_port
                    queue.append(remote_node)

    def get_path(self, name):
        return self.paths[self.sim.resolve_node(name)]

    def get_lid(self, name):
        return int(self.topology.lid[self.sim.resolve_port(name)])

    def open_sm_client(self, port_name=None):
        """Attach a second client that is registered for the SMP methods that an SM receives."""
        return MadClient(
            self.sim, port_name, *(Registration(c, 1, SMP_METHODS) for c in (MadClass.DIRECTED, MadClass.LID_ROUTED))
        )

    @classmethod
    async def bring_up(cls, fabric, **options):
        """Return a fixture with an Active subnet. `fabric` must have single-port CAs and fewer than 64 LIDs."""
        fixture = cls(fabric, **options)
        topology = fixture.topology
        for port in topology.get_end_ports():
            await fixture.configure_port(port, lid=int(topology.lid[port]), sm_lid=int(topology.lid[topology.origin]))
        for node, table in fixture.build_spanning_tree_lfts().items():
            await fixture.query_payload(fixture.paths[node], SmpAttribute.LINEAR_FORWARDING, 0, bytes(table))
            await fixture.set_switch_info(fixture.paths[node], linear_top=int(topology.lid.max()), multicast_top=0xBFFF)
        for changes in ({"neighbor_mtu": 4}, {"state": PortState.ARMED}, {"state": PortState.ACTIVE}):
            for port in topology.get_linked_ports():
                await fixture.configure_port(port, **changes)
        return fixture

    async def configure_port(self, port, **changes):
        port = self.sim.resolve_port(port)
        assert (
            await self.set_port_info(
                self.paths[self.topology.port_node[port]], int(self.topology.port_number[port]), **changes
            )
            == 0
        )

    def build_spanning_tree_lfts(self):
        topology = self.topology
        tables = {node: bytearray([255] * 64) for node in topology.switches}
        for end_port in topology.get_end_ports():
            lid = topology.lid[end_port]
            node = topology.port_node[end_port]
            out_port_number = 0
            for switch, table in tables.items():
                table[lid] = topology.port_number[self.parent_port[switch]]
            while node in self.parent_port:
                if node in tables:
                    tables[node][lid] = out_port_number
                parent_side_port = topology.peer[self.parent_port[node]]
                node = topology.port_node[parent_side_port]
                out_port_number = topology.port_number[parent_side_port]
        return tables
