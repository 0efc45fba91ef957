"""A simulated local port and its umad descriptors, with the semantics of Linux's user_mad.c and mad.c."""

import errno
import math
import os
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from threading import get_ident

from ibweave.sim.devices.port_info_validation import PortRole
from ibweave.sim.host.mad_dispatcher import (
    CLASS,
    HIGH_TID,
    METHOD,
    RMPP_FLAGS,
    TID,
    MadAgent,
    MadDispatcher,
    is_response,
    is_rmpp,
)
from ibweave.sim.network.forwarding import trace_route
from ibweave.sim.network.link_model import GSI_QP
from ibweave.transport.port import Registration
from ibweave.util.errors import OperatorError
from ibweave.wire.mad import MAD_SIZE, MadClass
from ibweave.wire.smp import MAX_HOPS, Smp
from ibweave.wire.umad import HEADER_SIZE, LID, PACKET_SIZE, Header

MAX_AGENTS = 32
MAX_QUEUED_PACKETS = 200_000
RMPP_ACK_TIMEOUT_S = 2.0

_SEND_PARAMETERS = struct.Struct("=I4xII")  # agent, timeout, retries
_MIN_WRITE_SIZE = HEADER_SIZE + 36
_EXPIRED_BYTES = 24  # MAD bytes returned with ETIMEDOUT
_DIRECTED = int(MadClass.DIRECTED)
_LID_ROUTED = int(MadClass.LID_ROUTED)
_HOP_POINTER = Smp.hop_pointer.span.start
_HOP_COUNT = Smp.hop_count.span.start
_INITIAL_PATH = Smp.initial_path.span.start
_RETURN_PATH = Smp.return_path.span.start
_DR_LIDS = slice(Smp.dr_slid.span.start, Smp.dr_dlid.span.stop)
_PERMISSIVE = b"\xff\xff"
_GRH_PRESENT = LID.stop + 2
_SA_HEADER, _SEGMENT_DATA, _SEGMENT_EXTRA = 56, 200, 20
_RMPP_FIRST, _RMPP_LAST = 0x02, 0x04


def _make_os_error(error_number: int) -> OSError:
    return OSError(error_number, os.strerror(error_number))


@dataclass(slots=True)
class _PendingSend:
    """A request that awaits its response, or an RMPP response that awaits its acknowledgement."""

    deadline: float
    timeout_s: float
    retries: int
    header: bytes
    mad: bytes


class SimChannel:
    def __init__(self, port: SimPort, dispatcher: MadDispatcher) -> None:
        self._port = port
        self._dispatcher = dispatcher
        self._loop = dispatcher.hardware.loop
        self._agents: list[MadAgent] = []
        self._pending: dict[bytes, _PendingSend] = {}  # by TID; for a response, by TID and DLID
        self._next_expiry = math.inf
        self._receive_queue: deque[bytes] = deque()
        self._on_readable: Callable[[], None] | None = None
        self._wakeup_scheduled = False
        is_ca = dispatcher.hardware.roles[dispatcher.port] == PortRole.CA
        self._required_egress_port = dispatcher.hardware.port_number[dispatcher.port] if is_ca else None

    def register(self, registration: Registration) -> int:
        if len(self._agents) == MAX_AGENTS:
            raise _make_os_error(errno.ENOMEM)
        self._agents.append(
            self._dispatcher.register(len(self._agents), registration, self._enqueue, self._handle_response)
        )
        return self._agents[-1].id

    def get_agent_id(self, mad_class: int) -> int:
        return {agent.registration.mad_class: agent.id for agent in self._agents}[mad_class]

    def close(self) -> None:
        if self not in self._port.channels:
            return
        for agent in self._agents:
            self._dispatcher.unregister(agent)
        self._agents = []
        self._on_readable = None
        self._port.channels.remove(self)
        self._pending.clear()
        self._receive_queue.clear()

    def send(self, packet: bytes) -> None:
        if get_ident() != self._loop.thread_id:
            self._loop.call_soon_threadsafe(self._send_ignoring_errors, packet)
        elif self._port.deferred_sends is not None:
            self._port.deferred_sends.append(lambda: self._send_ignoring_errors(packet))
        else:
            self._write(packet)
            if self._port.spurious_error_count:
                self._port.spurious_error_count -= 1
                raise _make_os_error(errno.EIO)

    def _send_ignoring_errors(self, packet: bytes) -> None:
        with suppress(OSError):
            self.send(packet)

    def _write(self, packet: bytes) -> None:
        if len(packet) < _MIN_WRITE_SIZE:
            raise _make_os_error(errno.EINVAL)
        agent_id, timeout_ms, retries = _SEND_PARAMETERS.unpack_from(packet)
        if agent_id >= len(self._agents):
            raise _make_os_error(errno.EINVAL if self._agents else errno.EBADF)
        agent = self._agents[agent_id]
        header = packet[:HEADER_SIZE]
        mad = packet[HEADER_SIZE:]
        if len(packet) != PACKET_SIZE or mad[CLASS] != _DIRECTED:
            mad = _frame_mad(agent, mad)
        if mad[CLASS] == _DIRECTED:
            self._check_directed(mad)

        if is_response(mad[METHOD]):
            key = mad[TID] + header[LID]
            timeout_s = RMPP_ACK_TIMEOUT_S if agent.registration.rmpp and is_rmpp(mad) else 0
            timeout_s = min(timeout_s, timeout_ms / 1000 or timeout_s)
        else:
            mad = mad[: HIGH_TID.start] + agent.high_tid + mad[HIGH_TID.stop :]
            key = mad[TID]
            timeout_s = timeout_ms / 1000
        if key in self._pending:
            raise _make_os_error(errno.EINVAL)
        if not self._transmit(header, mad) and timeout_s:
            deadline = self._loop.now + timeout_s
            self._pending[key] = _PendingSend(deadline, timeout_s, retries, header, mad)
            if deadline < self._next_expiry:
                self._schedule_expiry(deadline)

    def _check_directed(self, mad: bytes) -> None:
        """Apply the checks of smi.c to an SMP whose route has no LID-routed part."""
        hop_count = mad[_HOP_COUNT]
        is_returning = mad[Smp.direction.span.start] >> 7
        if hop_count > MAX_HOPS or mad[_HOP_POINTER] != (hop_count + 1 if is_returning else 0):
            raise _make_os_error(errno.EINVAL)
        if (
            hop_count
            and self._required_egress_port
            and self._required_egress_port != mad[_RETURN_PATH + hop_count if is_returning else _INITIAL_PATH + 1]
        ):
            raise _make_os_error(errno.EINVAL)

    def _transmit(self, header: bytes, mad: bytes) -> bool:
        """Transmit `mad`. Return whether it is an RMPP response that the receiver acknowledges."""
        dispatcher = self._dispatcher
        if mad[CLASS] == _DIRECTED:
            if header[LID] == _PERMISSIVE and mad[_DR_LIDS] == _PERMISSIVE * 2:
                if mad[_HOP_POINTER]:
                    dispatcher.management_plane.send_directed_response(dispatcher.port, bytearray(mad))
                elif not mad[METHOD] >> 7:
                    dispatcher.management_plane.send_directed(dispatcher.port, dispatcher, bytearray(mad))
            return False
        if mad[CLASS] == _LID_ROUTED:
            dispatcher.management_plane.send_lid_routed(dispatcher.port, int.from_bytes(header[LID]), mad)
            return False
        datagram = dispatcher.build_datagram(Header.from_packet(header), mad)
        if dispatcher.data_plane.send(dispatcher.port, datagram, MAD_SIZE) or not (
            is_rmpp(mad) and is_response(mad[METHOD])
        ):
            return False
        arrival_port = trace_route(
            dispatcher.hardware, dispatcher.port, datagram.dlid, datagram.sl, datagram.pkey
        ).arrivals[:1]
        receiver = (
            self._port.get_dispatcher(dispatcher.hardware.end_port_of[arrival_port[0]]).find_agent(mad)
            if arrival_port
            else None
        )
        return datagram.dest_qp != GSI_QP or (receiver is not None and receiver.registration.rmpp)

    def _handle_response(self, header: bytes, mad: bytes) -> None:
        """Queue a response, unless it is late, unsolicited, or differs from its request in GRH presence."""
        request = self._pending.get(key := mad[TID])
        if request and request.header[_GRH_PRESENT] == header[_GRH_PRESENT] and request.mad[CLASS] == mad[CLASS]:
            del self._pending[key]
            self._enqueue(header + mad)

    def _schedule_expiry(self, deadline: float) -> None:
        self._next_expiry = deadline
        self._loop.schedule_event(deadline - self._loop.now, self._expire_pending_sends, deadline)

    def _expire_pending_sends(self, deadline: float) -> None:
        if deadline != self._next_expiry:
            return
        expired = []
        for key, pending in [item for item in self._pending.items() if item[1].deadline <= deadline]:
            if not pending.retries:
                header = Header.from_packet(pending.header)._replace(status=errno.ETIMEDOUT)
                expired.append(header.pack() + pending.mad[:_EXPIRED_BYTES])
            if not pending.retries or self._transmit(pending.header, pending.mad):
                del self._pending[key]
            pending.retries -= 1
            pending.deadline += pending.timeout_s
        self._next_expiry = math.inf
        if self._pending:
            self._schedule_expiry(max(self._loop.now, min(pending.deadline for pending in self._pending.values())))
        for packet in expired:
            self._enqueue(packet)

    def receive(self) -> bytes | None:
        return self._receive_queue.popleft() if self._receive_queue else None

    def watch(self, on_readable: Callable[[], None]) -> None:
        self._on_readable = on_readable
        self.schedule_wakeup()

    def _enqueue(self, packet: bytes) -> None:
        if len(self._receive_queue) < MAX_QUEUED_PACKETS:
            self._receive_queue.append(packet)
        if not self._wakeup_scheduled:
            self._notify_reader()

    def schedule_wakeup(self) -> None:
        if self._receive_queue and not self._wakeup_scheduled:
            self._wakeup_scheduled = True
            self._loop.schedule_event(self._dispatcher.hardware.timing.hop_s, self._notify_reader, None)

    def _notify_reader(self, _: None = None) -> None:
        self._wakeup_scheduled = False
        if self._on_readable and self._receive_queue and self._port.deferred_sends is None:
            self._on_readable()
            if self._receive_queue:
                self.schedule_wakeup()


def _frame_mad(agent: MadAgent, mad: bytes) -> bytes:
    """Return the MAD as received: padded to MAD_SIZE, or reassembled with its first segment's RMPP header."""
    if not (agent.registration.rmpp and is_rmpp(mad)):
        if len(mad) > MAD_SIZE:
            raise _make_os_error(errno.EINVAL)
        return mad.ljust(MAD_SIZE, b"\0")
    if len(mad) < _SA_HEADER:
        raise _make_os_error(errno.EINVAL)
    size = len(mad) - _SA_HEADER
    segment_count = max(1, math.ceil(size / _SEGMENT_DATA))
    flags = mad[RMPP_FLAGS] & 0xF9 | _RMPP_FIRST
    if segment_count == 1:
        flags |= _RMPP_LAST
    rmpp = struct.pack(">4B2I", 1, 1, flags, 0, 1, size + segment_count * _SEGMENT_EXTRA)
    return mad[: RMPP_FLAGS - 2] + rmpp + mad[RMPP_FLAGS - 2 + len(rmpp) :]


class SimPort:
    """One process's handle on an end port: a `transport.port.Port` with process fault injection."""

    def __init__(self, index: int, get_dispatcher: Callable[[int], MadDispatcher]) -> None:
        self.index = index
        self.get_dispatcher = get_dispatcher
        self._dispatcher = get_dispatcher(index)
        self.spurious_error_count = 0  # the next sends that raise OSError although they are transmitted
        self.deferred_sends: list[Callable[[], None]] | None = None  # None unless frozen
        self.channels: list[SimChannel] = []
        self._dispatcher.close_callbacks.append(self.close)

    @property
    def guid(self) -> int:
        return int(self._dispatcher.hardware.fabric.port_guid[self.index])

    @property
    def name(self) -> str:
        return self._dispatcher.name

    def open(self, *registrations: Registration) -> SimChannel:
        channel = SimChannel(self, self._dispatcher)
        self.channels.append(channel)
        for registration in registrations:
            channel.register(registration)
        return channel

    def advertise_sm(self, is_sm: bool = True) -> None:
        dispatcher = self._dispatcher
        if is_sm and dispatcher.issm_owner not in (None, self):
            raise OperatorError(f"Another subnet manager is running on {self.name}", "Stop it, or use another port")
        if is_sm != (dispatcher.issm_owner is self):
            dispatcher.issm_owner = self if is_sm else None
            dispatcher.set_is_sm(is_sm)

    def close(self) -> None:
        self.advertise_sm(False)
        while self.channels:
            self.channels[-1].close()
        with suppress(ValueError):
            self._dispatcher.close_callbacks.remove(self.close)

    def kill(self) -> None:
        """Simulate SIGKILL: the descriptors are closed, and later sends are not transmitted."""
        self.close()

    def freeze(self) -> None:
        """Simulate SIGSTOP: IsSM stays set, requests queue unread, and sends are deferred until `unfreeze`."""
        self.deferred_sends = self.deferred_sends or []

    def unfreeze(self) -> None:
        sends = self.deferred_sends or []
        self.deferred_sends = None
        for send in sends:
            send()
        for channel in self.channels:
            channel.schedule_wakeup()
