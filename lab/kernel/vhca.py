"""The userspace half of vhca.c: one kernel HCA, connected to a port of the simulator."""

import asyncio
import errno
import logging
import os
import struct
from collections.abc import Callable
from enum import IntEnum, auto
from typing import NamedTuple

from ibweave.sim.devices.hardware import PortEvent
from ibweave.sim.network.forwarding import find_pkey_index
from ibweave.sim.network.link_model import GSI_QP, SMI_QP, Datagram
from ibweave.sim.simulator import Simulator
from ibweave.wire.mad import PERMISSIVE_LID
from ibweave.wire.smp import Smp

DEVICE_PATH = "/dev/vhca"
# These match vhca.c.
MAX_PAYLOAD = 4096
PKEY_COUNT = 128
GUID_COUNT = 32
NODE_INFO_SIZE = 40
HEADER = struct.Struct("=5I2H4B16s16s")

IB_EVENT_TYPES = {  # the kernel's enum ib_event_type
    PortEvent.ACTIVE: 9,
    PortEvent.DOWN: 10,
    PortEvent.LID_CHANGED: 11,
    PortEvent.PKEYS_CHANGED: 12,
    PortEvent.SM_CHANGED: 13,
    PortEvent.REREGISTER: 17,
    PortEvent.GIDS_CHANGED: 18,
}


class MessageType(IntEnum):
    """vhca.c's `enum message_type`."""

    SEND = 0
    QP_UP = auto()
    QP_DOWN = auto()
    ATTACH = auto()
    DETACH = auto()
    QUERY_PORT = auto()
    MODIFY_PORT = auto()
    PROCESS_MAD = auto()
    REGISTER = auto()
    RECEIVE = auto()
    EVENT = auto()
    REPLY = auto()


class Header(NamedTuple):
    """vhca.c's `struct header`."""

    type: int
    tag: int = 0
    qpn: int = 0
    remote_qpn: int = 0
    q_key: int = 0
    remote_lid: int = 0
    pkey_index: int = 0
    sl: int = 0
    path_bits: int = 0
    has_grh: int = 0
    sgid_index: int = 0
    sgid: bytes = b""
    dgid: bytes = b""


class KernelQueuePair:
    """A kernel UD queue pair, as the simulator's `UdReceiver`."""

    def __init__(self, hca: VirtualHca, qpn: int) -> None:
        self._hca = hca
        self._qpn = qpn
        self.q_key = 0
        self.pkey_index = 0
        self.groups: set[tuple[int, int]] = set()

    @property
    def pkey(self) -> int:
        return self._hca.port.get_pkey(self.pkey_index)

    def deliver(self, datagram: Datagram) -> None:
        self._hca.receive(datagram._replace(dest_qp=self._qpn))


class VirtualHca:
    """The simulator's `HostEndpoint` for the port `host_name`. It drops a MAD for QP1 unless `filter_gmp` passes it."""

    def __init__(self, sim: Simulator, host_name: str, filter_gmp: Callable[[str, bytes], bool]) -> None:
        self._fabric = sim.fabric
        self._host_name = host_name
        self._filter_gmp = filter_gmp
        self._logger = logging.getLogger(host_name)
        self.queue_pairs: dict[int, KernelQueuePair] = {}  # those in the state RTR or RTS
        self._all_queue_pairs: dict[int, KernelQueuePair] = {}  # multicast attachments survive a reset
        self.port = sim.attach_external_host(host_name, self)
        sim.add_event_listener(host_name, self._dispatch_event)
        self._descriptor = os.open(DEVICE_PATH, os.O_RDWR)
        asyncio.get_running_loop().add_reader(self._descriptor, self._handle_message)
        identity = self.port.get_node_info()[:NODE_INFO_SIZE] + self.port.get_node_description()
        self._write_message(Header(MessageType.REGISTER), identity)

    # From the kernel.

    def _handle_message(self) -> None:
        message = os.read(self._descriptor, HEADER.size + MAX_PAYLOAD)
        header = Header(*HEADER.unpack_from(message))
        payload = message[HEADER.size :]
        reply = Header(MessageType.REPLY, header.tag)
        match header.type:
            case MessageType.SEND if header.qpn == SMI_QP:
                self.port.send_smp(payload, header.remote_lid)
            case MessageType.SEND:
                self._send_datagram(header, payload)
            case MessageType.QUERY_PORT:
                self._write_message(reply, self._pack_port_state())
            case MessageType.MODIFY_PORT:
                self.port.modify_capabilities(*struct.unpack("=2I", payload))
                self._write_message(reply)
            case MessageType.PROCESS_MAD:
                self._write_message(reply, self.port.process_local_mad(payload, header.remote_lid) or b"")
            case _ if header.qpn > GSI_QP:
                self._update_queue_pair(header)

    def _send_datagram(self, header: Header, payload: bytes) -> None:
        port_info = self.port.get_port_info()
        datagram = Datagram(
            slid=port_info.lid | header.path_bits % (1 << port_info.lmc),
            dlid=header.remote_lid,
            source_qp=header.qpn,
            dest_qp=header.remote_qpn,
            payload=payload,
            sl=header.sl,
            pkey=self.port.get_pkey(header.pkey_index),
            q_key=header.q_key,
            sgid=self.port.get_gid(header.sgid_index) if header.has_grh else 0,
            dgid=int.from_bytes(header.dgid) if header.has_grh else 0,
        )
        for drop in self.port.send_datagram(datagram):
            self._logger.info("QP %#x to LID %#x: %s", header.qpn, header.remote_lid, drop.format_message(self._fabric))

    def _pack_port_state(self) -> bytes:
        """Return vhca.c's `struct port_state`."""
        pkeys = b"".join(pkey.to_bytes(2) for pkey in self.port.get_pkeys()[:PKEY_COUNT])
        guids = b"".join(self.port.get_gid(index).to_bytes(16)[8:] for index in range(GUID_COUNT))
        return bytes(self.port.get_port_info().data) + pkeys.ljust(2 * PKEY_COUNT, b"\0") + guids

    def _update_queue_pair(self, header: Header) -> None:
        queue_pair = self._all_queue_pairs.setdefault(header.qpn, KernelQueuePair(self, header.qpn))
        queue_pair.q_key = header.q_key
        queue_pair.pkey_index = header.pkey_index
        group = int.from_bytes(header.dgid), header.remote_lid
        match header.type:
            case MessageType.QP_UP:
                self.queue_pairs[header.qpn] = queue_pair
            case MessageType.QP_DOWN:
                self.queue_pairs.pop(header.qpn, None)
            case MessageType.ATTACH:
                queue_pair.groups.add(group)
            case MessageType.DETACH:
                queue_pair.groups.discard(group)

    # To the kernel.

    def receive_directed(self, mad: bytearray) -> None:
        # The simulator sets the hop pointer as umad shows it. The kernel expects its value on the wire.
        Smp.hop_pointer.put(mad, 1 if Smp.direction.get(mad) else Smp.hop_count.get(mad))
        self._write_message(Header(MessageType.RECEIVE, remote_lid=PERMISSIVE_LID), bytes(mad))

    def receive(self, datagram: Datagram) -> None:
        if datagram.dest_qp == GSI_QP and not self._filter_gmp(self._host_name, datagram.payload):
            return
        header = Header(
            MessageType.RECEIVE,
            qpn=datagram.dest_qp,
            remote_qpn=datagram.source_qp,
            remote_lid=datagram.slid,
            pkey_index=find_pkey_index(self.port.get_pkeys(), datagram.pkey) or 0,
            sl=datagram.sl,
            path_bits=datagram.dlid % (1 << self.port.get_port_info().lmc),
            has_grh=bool(datagram.dgid),
            sgid=datagram.sgid.to_bytes(16),
            dgid=datagram.dgid.to_bytes(16),
        )
        self._write_message(header, datagram.payload)

    def _dispatch_event(self, event: PortEvent) -> None:
        self._logger.info("event %s", event.name)
        self._write_message(Header(MessageType.EVENT, IB_EVENT_TYPES[event]))

    def _write_message(self, header: Header, payload: bytes = b"") -> None:
        try:
            os.write(self._descriptor, HEADER.pack(*header) + payload)
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            self._logger.info("dropped a packet: QP %#x has no receive buffer", header.qpn)
