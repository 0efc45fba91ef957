"""The kernel MAD layer of one simulated end port: it dispatches each received MAD to its registered agent."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from ibweave.sim.devices.hardware import Hardware
from ibweave.sim.devices.traps import TrapGenerator
from ibweave.sim.network.data_plane import DataPlane
from ibweave.sim.network.forwarding import find_pkey_index
from ibweave.sim.network.link_model import GSI_QP, SMI_QP, Datagram, UdReceiver
from ibweave.sim.network.management_plane import ManagementPlane
from ibweave.transport.port import Registration
from ibweave.util.errors import OperatorError
from ibweave.wire.layout import Data
from ibweave.wire.mad import GSI_Q_KEY, MAD_SIZE, PERMISSIVE_LID, RESPONSE_BIT, Mad, MadClass, Method, Status
from ibweave.wire.smp import Capability, PortInfo, Trap
from ibweave.wire.umad import HEADER_SIZE, PACKET_SIZE, Header

CLASS, VERSION, METHOD = (field.span.start for field in (Mad.mad_class, Mad.class_version, Mad.method))
TID = Mad.tid.span
HIGH_TID = slice(Mad.tid.span.start, Mad.tid.span.start + 4)
RMPP_FLAGS, RMPP_ACTIVE = 26, 0x01
_TRAP_REPRESS = int(Method.TRAP_REPRESS)
_ADMINISTRATION = int(MadClass.ADMINISTRATION)


def is_response(method: int) -> bool:
    return method >= RESPONSE_BIT or method == _TRAP_REPRESS


def is_rmpp(mad: Data) -> bool:
    return mad[CLASS] == _ADMINISTRATION and bool(mad[RMPP_FLAGS] & RMPP_ACTIVE)


@dataclass(slots=True)
class MadAgent:
    id: int  # unique within its umad descriptor
    registration: Registration
    high_tid: bytes
    directed_header: bytes
    on_request: Callable[[bytes], None]
    on_response: Callable[[bytes, bytes], None]  # the umad header, and the MAD


class MadDispatcher:
    def __init__(
        self,
        port: int,
        hardware: Hardware,
        management_plane: ManagementPlane,
        data_plane: DataPlane,
        traps: TrapGenerator,
    ) -> None:
        self.port = port
        self.hardware = hardware
        self.management_plane = management_plane
        self.data_plane = data_plane
        self._traps = traps
        self.queue_pairs: dict[int, UdReceiver] = {}
        self.close_callbacks: list[Callable[[], None]] = []  # one per attached process, called at power-off
        self.issm_owner: object = None
        self._agents: dict[bytes, MadAgent] = {}  # by the upper half of their TIDs
        self._agent_by_method: dict[tuple[int, int, int], MadAgent] = {}  # by class, version and method
        self._serial_numbers = count(2)

    def allocate_qpn(self) -> int:
        return next(self._serial_numbers)

    def register(
        self,
        agent_id: int,
        registration: Registration,
        on_request: Callable[[bytes], None],
        on_response: Callable[[bytes, bytes], None],
    ) -> MadAgent:
        method_keys = [(registration.mad_class, registration.version, method) for method in registration.methods]
        if any(key in self._agent_by_method for key in method_keys):
            raise OperatorError(
                f"Another process has registered for MAD class {registration.mad_class:#04x} on {self.name}",
                "Stop the other subnet manager, or use another port",
            )
        header = Header(agent_id, length=PACKET_SIZE, lid=PERMISSIVE_LID).pack()
        agent = MadAgent(
            agent_id, registration, next(self._serial_numbers).to_bytes(4), header, on_request, on_response
        )
        self._agents[agent.high_tid] = agent
        self._agent_by_method.update(dict.fromkeys(method_keys, agent))
        return agent

    def unregister(self, agent: MadAgent) -> None:
        del self._agents[agent.high_tid]
        self._agent_by_method = {key: owner for key, owner in self._agent_by_method.items() if owner is not agent}

    @property
    def name(self) -> str:
        return self.hardware.fabric.format_port(self.port)

    def set_is_sm(self, is_sm: bool) -> None:
        capability_mask = PortInfo.capability_mask.get(self.hardware.get_port_info(self.port)) & ~int(Capability.IS_SM)
        if is_sm:
            capability_mask |= int(Capability.IS_SM)
        self.set_capability_mask(capability_mask)

    def set_capability_mask(self, capability_mask: int) -> None:
        self.hardware.update_port_info(self.port, capability_mask=capability_mask)
        self._traps.raise_trap(self.port, Trap.PORT_CHANGED)

    def find_agent(self, mad: bytes) -> MadAgent | None:
        if is_response(mad[METHOD]):
            return self._agents.get(mad[HIGH_TID])
        return self._agent_by_method.get((mad[CLASS], mad[VERSION], mad[METHOD]))

    def receive_directed(self, received_mad: bytearray) -> None:
        mad = bytes(received_mad)
        if mad[METHOD] >= RESPONSE_BIT:
            if agent := self._agents.get(mad[HIGH_TID]):
                agent.on_response(agent.directed_header, mad)
        elif agent := self.find_agent(mad):
            agent.on_request(agent.directed_header + mad)
        elif response := _build_unsupported_response(mad):
            self.management_plane.send_directed_response(self.port, bytearray(Mad(response).replace(direction=1)))

    def receive(self, datagram: Datagram) -> None:
        mad = datagram.payload
        if agent := self.find_agent(mad):
            if not (agent.registration.rmpp and is_rmpp(mad)):
                mad = mad[:MAD_SIZE].ljust(MAD_SIZE, b"\0")  # only the first segment of an RMPP message
            header = self._build_umad_header(agent, datagram, len(mad))
            if is_response(mad[METHOD]):
                agent.on_response(header, mad)
            else:
                agent.on_request(header + mad)
        elif response := _build_unsupported_response(mad):
            if datagram.dest_qp == SMI_QP:
                self.management_plane.send_lid_routed(self.port, datagram.slid, response)
            else:
                pkey = self.get_pkey(self._get_pkey_index(datagram))
                self.data_plane.send(self.port, datagram.build_reply(response)._replace(pkey=pkey))

    def get_pkey(self, index: int) -> int:
        table = self.hardware.tables.get_pkey_table(self.port)
        return table[index] if index < len(table) else 0

    def get_gid(self, index: int = 0) -> int:
        """Return the GID at `index`: 0 is built from the port GUID, the others from alias GUIDs in GUIDInfo."""
        block, entry_index = divmod(index, 8)
        aliases = self.hardware.tables.guids.get(self.port, {}).get(block, b"")
        guid = (
            int.from_bytes(aliases[8 * entry_index : 8 * entry_index + 8])
            if index
            else int(self.hardware.fabric.port_guid[self.port])
        )
        return PortInfo.gid_prefix.get(self.hardware.get_port_info(self.port)) << 64 | guid

    def build_datagram(self, header: Header, mad: bytes) -> Datagram:
        """Return the datagram that QP1 sends for a umad write. The Q_Key in `header` is ignored."""
        lmc_bits = (1 << self.hardware.lmc[self.port]) - 1
        slid = self.hardware.lid[self.port] | header.path_bits & lmc_bits
        gids = (self.get_gid(header.gid_index), int.from_bytes(header.gid)) if header.grh_present else (0, 0)
        return Datagram(
            slid,
            header.lid,
            GSI_QP,
            header.qpn,
            mad,
            header.sl & 0xF,
            self.get_pkey(header.pkey_index),
            GSI_Q_KEY,
            *gids,
        )

    def _get_pkey_index(self, datagram: Datagram) -> int:
        return find_pkey_index(self.hardware.tables.get_pkey_table(self.port), datagram.pkey) or 0

    def _build_umad_header(self, agent: MadAgent, datagram: Datagram, size: int) -> bytes:
        has_grh = bool(datagram.dgid)
        return Header(
            agent.id,
            length=HEADER_SIZE + size,
            qpn=datagram.source_qp,
            lid=datagram.slid,
            sl=datagram.sl,
            path_bits=datagram.dlid & (1 << self.hardware.lmc[self.port]) - 1,
            grh_present=has_grh,
            hop_limit=0xFF if has_grh else 0,
            gid=datagram.sgid.to_bytes(16),
            pkey_index=self._get_pkey_index(datagram),
        ).pack()


def _build_unsupported_response(mad: bytes) -> bytes | None:
    """Return the kernel's response to a Get or Set with no registered agent, or None for other methods."""
    if mad[METHOD] not in (Method.GET, Method.SET):
        return None
    return Mad(mad[:MAD_SIZE].ljust(MAD_SIZE, b"\0")).replace(
        method=Method.GET_RESPONSE, status=Status.UNSUPPORTED_ATTRIBUTE
    )
