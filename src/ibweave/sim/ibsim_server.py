"""A server for ibsim's socket protocol, so that programs that preload libumad2sim.so can attach to the simulator.

A client requests an ID on the datagram socket `NAME:ctl`, then exchanges MADs between its `NAME:inPID` and the
server's `NAME:outID`. The protocol carries no registrations, timeouts or RMPP, so each client gets a simulated umad
descriptor that supplies the first two, and its MADs are sent as single packets.
"""

import asyncio
import errno
import os
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from itertools import count

from ibweave.sim.agents.smp_attributes import SmpAttributeHandlers
from ibweave.sim.host.mad_dispatcher import CLASS, HIGH_TID, METHOD, is_response, is_rmpp
from ibweave.sim.host.umad import SimChannel, SimPort
from ibweave.sim.simulator import Simulator
from ibweave.transport.port import Registration
from ibweave.util.errors import OperatorError
from ibweave.wire.mad import MAD_SIZE, MadClass, Method
from ibweave.wire.sa import SA_HEADER_SIZE
from ibweave.wire.smp import NodeInfo
from ibweave.wire.umad import HEADER_SIZE, Header

MAX_CLIENTS = 256
MAX_QUEUED_MADS = 4096  # per client, not yet read by it; more are dropped
LIVENESS_INTERVAL_S = 0.25
SMP_TIMEOUT_AND_RETRIES, GMP_TIMEOUT_AND_RETRIES = (100, 3), (5000, 0)  # timeout in ms, retry count

_MAGIC = 0xDEADBEEF
_CONTROL = struct.Struct("=4I64s")  # magic, client, type, length, data
_CLIENT_INFO = struct.Struct("=3I32s")  # process ID (client ID in the reply), QP, IsSM, node name
_VENDOR = struct.Struct("=3I4xQ")  # vendor, part, hardware and firmware versions
_ENVELOPE = struct.Struct(">H2xH2x3I4xQ")  # destination and source LID, destination and source QP, status, length
_CREDENTIALS = struct.Struct("=3i")  # process, user, group
_SMP_CLASSES = (MadClass.LID_ROUTED, MadClass.DIRECTED)
_SMP_METHODS = (Method.GET, Method.SET, Method.TRAP)
_SA_METHODS = (Method.GET, Method.SET, Method.GET_TABLE, Method.GET_TRACE_TABLE, Method.GET_MULTI, Method.DELETE)
_SM_REGISTRATIONS = (
    Registration(MadClass.DIRECTED, 1, _SMP_METHODS),
    Registration(MadClass.LID_ROUTED, 1, _SMP_METHODS),
    Registration(MadClass.ADMINISTRATION, 2, _SA_METHODS),
)


class ControlType(IntEnum):
    """The requests that libumad2sim makes."""

    ERROR = 0
    CONNECT = 1
    DISCONNECT = 2
    GET_VENDOR = 4
    GET_NODE_INFO = 7
    GET_PORT_INFO = 8
    SET_IS_SM = 9
    GET_PKEYS = 10


def _build_abstract_address(name: str) -> bytes:
    return b"\0" + name.encode() + b"\0"


def _bind_socket(name: str) -> socket.socket:
    bound = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    try:
        bound.bind(_build_abstract_address(name))
    except OSError:
        bound.close()
        raise
    return bound


class IbsimServer:
    def __init__(self, sim: Simulator, name: str, report_error: Callable[[str], None]) -> None:
        """`name` is the clients' IBSIM_SOCKNAME. `report_error` is called with the reason for each rejected request."""
        self._sim = sim
        self._name = name
        self._report_error = report_error
        self._loop = asyncio.get_running_loop()
        self._attributes = SmpAttributeHandlers(sim.hardware)
        self._clients: dict[int, _Client] = {}
        sim.hardware.counters.supports_extended_errors = False  # libumad2sim delivers only 224 bytes of a MAD
        try:
            self._control = _bind_socket(f"{name}:ctl")
        except OSError as error:
            cause = f"Cannot bind simulator socket {name!r} ({error.strerror or error})"
            raise OperatorError(cause, "Stop the other simulator, or choose another name with --socket") from None
        self._control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._loop.add_reader(self._control, self._read_control)
        self._liveness_timer = self._loop.call_soon(self._remove_dead_clients)

    def close(self) -> None:
        self._liveness_timer.cancel()
        while self._clients:
            self._clients.popitem()[1].close()
        self._loop.remove_reader(self._control)
        self._control.close()

    def _remove_dead_clients(self) -> None:
        """Poll for killed clients: a datagram socket gets no notification, but IsSM must clear as under a kernel."""
        for client_id in [client_id for client_id, client in self._clients.items() if not client.is_alive()]:
            self._clients.pop(client_id).close()
        self._liveness_timer = self._loop.call_later(LIVENESS_INTERVAL_S, self._remove_dead_clients)

    def _read_control(self) -> None:
        with suppress(OSError):
            message, ancillary_data, _, sender = self._control.recvmsg(
                _CONTROL.size + 1, socket.CMSG_SPACE(_CREDENTIALS.size)
            )
            if len(message) != _CONTROL.size or not sender or not ancillary_data:
                return
            magic, client_id, control_type, length, data = _CONTROL.unpack(message)
            try:
                if magic != _MAGIC or _CREDENTIALS.unpack(ancillary_data[0][2])[1] not in (0, os.getuid()):
                    raise OperatorError("Invalid magic number or UID", f"Use libumad2sim as root or UID {os.getuid()}")
                data = (
                    self._connect_client(data, sender)
                    if control_type == ControlType.CONNECT
                    else self._handle_control_request(client_id, sender, control_type, data)
                )
            except (OperatorError, OSError) as error:
                self._report_error(f"Rejected client request: {error}")
                control_type = ControlType.ERROR
            self._control.sendto(_CONTROL.pack(magic, client_id, control_type, length, data), sender)

    def _connect_client(self, data: bytes, sender: bytes) -> bytes:
        process_id, qp, is_sm, requested_name = _CLIENT_INFO.unpack_from(data)
        if len(self._clients) >= MAX_CLIENTS:
            raise OperatorError(f"The limit of {MAX_CLIENTS} clients is reached", "Stop another client")
        name = requested_name.partition(b"\0")[0].decode(errors="replace")
        port_index = self._sim.resolve_port(name) if name else self._sim.fabric.origin
        client_id = next(number for number in count() if number not in self._clients)
        data_socket = _bind_socket(f"{self._name}:out{client_id}")
        try:
            data_socket.connect(_build_abstract_address(f"{self._name}:in{process_id}"))
        except OSError:
            data_socket.close()
            raise
        self._clients[client_id] = _Client(self._sim.attach(port_index), data_socket, sender)
        reply_name = (
            requested_name
            if name
            else self._sim.fabric.format_node(self._sim.hardware.port_node[port_index]).encode()[:31]
        )
        return _CLIENT_INFO.pack(client_id, qp, is_sm, reply_name)

    def _handle_control_request(self, client_id: int, sender: bytes, control_type: int, data: bytes) -> bytes:
        client = self._clients.get(client_id)
        if client is None or client.control_address != sender:
            raise OperatorError(f"Client {client_id} is not connected", "Restart the client")
        port = client.port.index
        match control_type:
            case ControlType.DISCONNECT:
                self._clients.pop(client_id).close()
            case ControlType.SET_IS_SM:
                client.set_is_sm(any(data[:4]))
            case ControlType.GET_VENDOR:
                info = NodeInfo(self._sim.fabric.node_info[self._sim.hardware.port_node[port]])
                return _VENDOR.pack(info.vendor_id, info.device_id, info.revision, 1)
            case ControlType.GET_NODE_INFO:
                return bytes(self._attributes.handle_node_info(port, 0, None) or b"")
            case ControlType.GET_PORT_INFO:
                return bytes(self._attributes.handle_port_info(port, 0, None) or b"")
            case ControlType.GET_PKEYS:
                return bytes(self._attributes.handle_pkey_table(port, 0, None) or b"")
            case _:
                raise OperatorError(
                    f"Control request {control_type} is unknown", "Use libumad2sim from ibsim 0.10 or later"
                )
        return data


class _Client:
    def __init__(self, port: SimPort, data_socket: socket.socket, control_address: bytes) -> None:
        self.port = port
        self.control_address = control_address
        self._data_socket = data_socket
        self._peer = data_socket.getpeername()
        self._loop = asyncio.get_running_loop()
        self._sm_channel: SimChannel | None = None  # receives the requests addressed to an SM
        self._channels: dict[tuple[int, bytes], SimChannel] = {}  # by class, and the client's upper half of the TID
        self._send_queue: deque[bytes] = deque()
        self._loop.add_reader(data_socket, self._read_mad)

    def is_alive(self) -> bool:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            return probe.connect_ex(self._peer) != errno.ECONNREFUSED

    def close(self) -> None:
        self._loop.remove_reader(self._data_socket)
        self._loop.remove_writer(self._data_socket)
        self._data_socket.close()
        self.port.close()

    def set_is_sm(self, is_sm: bool) -> None:
        self.port.advertise_sm(is_sm)
        if self._sm_channel:
            self._sm_channel.close()
        self._sm_channel = self._open_channel(*_SM_REGISTRATIONS) if is_sm else None

    def _open_channel(self, *registrations: Registration, high_tid: bytes = b"") -> SimChannel:
        channel = self.port.open(*registrations)
        channel.watch(lambda: self._send_to_client(channel.receive() or b"", high_tid))
        return channel

    def _read_mad(self) -> None:
        """Read one MAD per call: a socket backlog results from this process's scheduling, not the client's rate."""
        with suppress(OSError):  # no data, or a write that the kernel would reject; the client then times out
            if len(message := self._data_socket.recv(2 * MAD_SIZE)) == _ENVELOPE.size + MAD_SIZE:
                self._send_to_fabric(message)

    def _send_to_fabric(self, message: bytes) -> None:
        dlid, _, qpn, _, _, length = _ENVELOPE.unpack_from(message)
        mad = message[_ENVELOPE.size :][:length]
        if not (len(mad) >= SA_HEADER_SIZE and is_rmpp(mad)):  # the length of an SA table gives its record count
            mad = mad.ljust(MAD_SIZE, b"\0")
        # libumad2sim finds its agent by the TID's upper half, which the dispatcher overwrites; responses restore it.
        key = mad[CLASS], b"" if is_response(mad[METHOD]) else mad[HIGH_TID]
        if key not in self._channels:
            if len(self._channels) >= MAX_CLIENTS:
                self._channels.pop(next(iter(self._channels))).close()
            registration = Registration(mad[CLASS], 1, rmpp=mad[CLASS] == MadClass.ADMINISTRATION)
            self._channels[key] = self._open_channel(registration, high_tid=key[1])
        timeout_ms, retries = SMP_TIMEOUT_AND_RETRIES if mad[CLASS] in _SMP_CLASSES else GMP_TIMEOUT_AND_RETRIES
        self._channels[key].send(Header(timeout_ms=timeout_ms, retries=retries, qpn=qpn, lid=dlid).pack() + mad)

    def _send_to_client(self, packet: bytes, high_tid: bytes) -> None:
        header = Header.from_packet(packet)
        mad = packet[HEADER_SIZE:]
        if high_tid:
            mad = mad[: HIGH_TID.start] + high_tid + mad[HIGH_TID.stop :]
        envelope = _ENVELOPE.pack(0, header.lid, header.qpn, header.qpn, header.status, min(len(mad), MAD_SIZE))
        if len(self._send_queue) < MAX_QUEUED_MADS:
            self._send_queue.append(envelope + mad[:MAD_SIZE].ljust(MAD_SIZE, b"\0"))
        if len(self._send_queue) == 1 and not self._flush_send_queue():
            self._loop.add_writer(self._data_socket, self._on_writable)

    def _on_writable(self) -> None:
        if self._flush_send_queue():
            self._loop.remove_writer(self._data_socket)

    def _flush_send_queue(self) -> bool:
        while self._send_queue:
            try:
                self._data_socket.send(self._send_queue[0])
            except BlockingIOError:
                return False
            except OSError:
                pass  # the client has exited; the next liveness check removes it
            self._send_queue.popleft()
        return True
