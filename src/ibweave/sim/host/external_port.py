"""A simulated HCA port as a driver sees it, for a host whose MAD layer and queue pairs are outside the simulator."""

from ibweave.sim.agents.pma import handle_performance_mad
from ibweave.sim.agents.sma import SubnetManagementAgent
from ibweave.sim.host.mad_dispatcher import MadDispatcher
from ibweave.sim.network.forwarding import Drop
from ibweave.sim.network.link_model import Datagram, HostEndpoint
from ibweave.wire.mad import PERMISSIVE_LID, Mad, MadClass
from ibweave.wire.smp import PortInfo, Smp


class ExternalPort:
    """Returned by `Simulator.attach_external_host`. Hop pointers are as umad shows them, not as on the wire."""

    def __init__(self, host: HostEndpoint, dispatcher: MadDispatcher, sma: SubnetManagementAgent) -> None:
        self.index = dispatcher.port
        self._host = host
        self._dispatcher = dispatcher
        self._hardware = dispatcher.hardware
        self._sma = sma

    def get_node_info(self) -> bytes:
        return bytes(self._sma.attributes.handle_node_info(self.index, 0, None) or b"")

    def get_node_description(self) -> bytes:
        return bytes(self._sma.attributes.handle_node_description(self.index, 0, None) or b"")

    def get_port_info(self) -> PortInfo:
        return PortInfo(bytes(self._hardware.get_port_info(self.index)))

    def get_pkeys(self) -> tuple[int, ...]:
        return self._hardware.tables.get_pkey_table(self.index)

    def get_pkey(self, index: int) -> int:
        return self._dispatcher.get_pkey(index)

    def get_gid(self, index: int) -> int:
        return self._dispatcher.get_gid(index)

    def modify_capabilities(self, set_mask: int, clear_mask: int) -> None:
        """Change the CapabilityMask, such as IsSM. A change raises trap 144."""
        current = self.get_port_info().capability_mask
        if (desired := (current | set_mask) & ~clear_mask) != current:
            self._dispatcher.set_capability_mask(desired)

    def process_local_mad(self, request: bytes, source_lid: int = PERMISSIVE_LID) -> bytes | None:
        """Pass `request` to the port's own SMA or PMA. Return the response, or None if there is none."""
        mad_class = Mad(request).mad_class
        if mad_class == MadClass.PERFORMANCE:
            return handle_performance_mad(self._hardware, self.index, request)
        mad = bytearray(request)
        if not self._sma.handle_smp(self.index, mad, source_lid):
            return None
        Mad.direction.put(mad, mad_class == MadClass.DIRECTED)
        return bytes(mad)

    def send_smp(self, mad: bytes, dlid: int = PERMISSIVE_LID) -> None:
        """Send on QP0. An SMP whose route is partly LID-routed and partly directed is dropped."""
        smp = Smp(mad)
        management_plane = self._dispatcher.management_plane
        if smp.mad_class != MadClass.DIRECTED:
            management_plane.send_lid_routed(self.index, dlid, mad)
        elif dlid == smp.dr_slid == smp.dr_dlid == PERMISSIVE_LID:
            if smp.direction:
                management_plane.send_directed_response(self.index, bytearray(mad))
            else:
                management_plane.send_directed(self.index, self._host, bytearray(mad))

    def send_datagram(self, datagram: Datagram) -> list[Drop]:
        """Send on QP1 or a UD queue pair. Return the port and reason of each drop."""
        return self._dispatcher.data_plane.send(self.index, datagram)
