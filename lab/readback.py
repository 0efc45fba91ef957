"""Reads a fabric's state through SMPs. It shares no code with ibweave, so that it shares no bugs."""

import ctypes
import os
import struct
import time
from dataclasses import dataclass, field

import numpy as np

NODE_INFO, SWITCH_INFO, PORT_INFO, LFT = 0x11, 0x12, 0x15, 0x19
SWITCH, DOWN, ACTIVE, HEADER, WINDOW = 2, 1, 4, 64, 8
SMP = struct.Struct(">4B3xB8xH2xI8x2H92xx127s")
Route = tuple[int, ...]


class Port:
    """A libibumad port that sends SA or directed-route requests in a window."""

    def __init__(self, mgmt_class: int = 0x81, version: int = 1) -> None:
        umad = ctypes.CDLL("libibumad.so.3")
        umad.umad_init()
        self.fd = umad.umad_open_port(None, 0)
        self.agent = umad.umad_register(self.fd, mgmt_class, version, int(mgmt_class == 3), None)
        if self.fd < 0 or self.agent < 0:
            raise SystemExit("cannot open an InfiniBand port")
        self.unanswered = 0
        self._poll = umad.umad_poll  # `select.poll` calls ppoll, which ibsim's preload does not intercept

    def wait_readable(self, timeout_ms: int) -> bool:
        return self._poll(self.fd, timeout_ms) == 0

    def build_umad_header(self, lid: int, qp: int) -> bytes:
        return struct.pack("=5I", self.agent, 0, 2000, 0, 0) + struct.pack(">IIH34x", qp, qp and 0x80010000, lid)

    def send(self, address: bytes, mad: bytes, tid: int) -> None:
        os.write(self.fd, address + mad[:12] + tid.to_bytes(4, "big") + mad[16:])

    def receive(self) -> tuple[int, bytes | None]:
        """Return a TID and its reply, which is None if the request failed."""
        packet = os.read(self.fd, HEADER + 256)
        return int.from_bytes(packet[HEADER + 12 : HEADER + 16]), None if any(packet[4:8]) else packet[HEADER:]

    def exchange(self, mads: list[bytes], lid: int = 0xFFFF, qp: int = 0, window: int = WINDOW) -> list[bytes | None]:
        address = self.build_umad_header(lid, qp)
        replies: list[bytes | None] = [None] * len(mads)
        sent_count = 0
        for completed_count in range(len(mads)):
            while sent_count < len(mads) and sent_count - completed_count < window:
                self.send(address, mads[sent_count], sent_count)
                sent_count += 1
            if not self.wait_readable(5000):
                break
            tid, reply = self.receive()
            if reply:
                replies[tid] = reply
        return replies

    def measure_smp_rate(self, count: int = 100_000) -> float:
        """Return the SMPs per second achieved when the replies are not processed."""
        start = time.perf_counter()
        mad = SMP.pack(1, 0x81, 1, 1, 1, NODE_INFO, 0, 0xFFFF, 0xFFFF, b"\1")
        self.exchange([mad] * count, window=32)
        return count / (time.perf_counter() - start)

    def get_attributes(self, requests: list[tuple[Route, int, int]]) -> list[bytes]:
        """Get each (route, attribute, modifier). An unanswered request is counted, and its result is all zeros."""
        mads = [
            SMP.pack(1, 0x81, 1, 1, len(route), attribute, modifier, 0xFFFF, 0xFFFF, bytes(route))
            for route, attribute, modifier in requests
        ]
        replies = self.exchange(mads)
        self.unanswered += replies.count(None)
        return [reply[64:128] if reply else bytes(64) for reply in replies]


@dataclass
class Readback:
    """Switches are numbered in discovery order. An address is (switch, port number, LID)."""

    routes: list[Route] = field(default_factory=list)  # to each switch
    isls: dict[tuple[int, int], int] = field(default_factory=dict)  # (switch, port number): the remote switch
    hosts: list[tuple[int, int, int]] = field(default_factory=list)  # addresses, by base LID
    host_guids: list[bytes] = field(default_factory=list)
    targets: list[tuple[int, int, int]] = field(default_factory=list)  # addresses of every LID of every host
    switch_targets: list[tuple[int, int, int]] = field(default_factory=list)
    inactive_ports: int = 0

    def get_lids(self) -> list[int]:
        return [lid for *_, lid in self.switch_targets + self.targets]

    def add_host(self, switch: int, number: int, port_info: bytes) -> None:
        lid = int.from_bytes(port_info[16:18])
        self.hosts.append((switch, number, lid))
        self.targets += [(switch, number, min(lid + offset, 0xFFFF)) for offset in range(1 << (port_info[34] & 7))]
        self.inactive_ports += port_info[32] & 15 != ACTIVE


def read_fabric(port: Port) -> Readback:
    """Discover the fabric breadth-first from the local CA port."""
    fabric = Readback()
    switch_of: dict[bytes, int] = {}
    frontier = [(-1, 0, (port.get_attributes([((), NODE_INFO, 0)])[0][36],))]
    if port.get_attributes([(frontier[0][2], NODE_INFO, 0)])[0][2] != SWITCH:  # two CAs back to back
        frontier.append((-1, 0, ()))
    while frontier:
        new_switch_ports, ca_ports = [], []
        nodes = port.get_attributes([(route, NODE_INFO, 0) for *_, route in frontier])
        for (origin, out_port, route), node in zip(frontier, nodes, strict=True):
            if node[2] == SWITCH:
                if (guid := node[12:20]) not in switch_of:
                    switch_of[guid] = len(fabric.routes)
                    fabric.routes.append(route)
                    new_switch_ports += [(switch_of[guid], number, route) for number in range(node[3] + 1)]
                if origin >= 0:
                    fabric.isls[origin, out_port] = switch_of[guid]
            elif node[2]:
                ca_ports.append((origin, out_port, route, node[36]))
                fabric.host_guids.append(node[20:28])
        port_infos = port.get_attributes([(route, PORT_INFO, number) for *_, route, number in ca_ports])
        for (origin, out_port, *_), info in zip(ca_ports, port_infos, strict=True):
            fabric.add_host(origin, out_port, info)
        frontier = []
        port_infos = port.get_attributes([(route, PORT_INFO, number) for _, number, route in new_switch_ports])
        for (switch, number, route), info in zip(new_switch_ports, port_infos, strict=True):
            if number == 0:
                fabric.switch_targets.append((switch, 0, int.from_bytes(info[16:18])))
            elif info[32] & 15 > DOWN:
                fabric.inactive_ports += info[32] & 15 != ACTIVE
                frontier.append((switch, number, (*route, number)))
    return fabric


def read_lfts(port: Port, fabric: Readback) -> np.ndarray:
    """Return the effective LFTs as uint8[switch, LID]: entries above LinearFDBTop are 255."""
    blocks = sorted({lid // 64 for lid in fabric.get_lids() if lid < 0xC000})
    lfts = np.full((len(fabric.routes), 0x10000 // 64, 64), 255, np.uint8)
    for lft, route in zip(lfts, fabric.routes, strict=True):
        info, *rows = port.get_attributes([(route, SWITCH_INFO, 0), *((route, LFT, block) for block in blocks)])
        lft[blocks] = np.frombuffer(b"".join(rows), np.uint8).reshape(-1, 64)
        lft.reshape(-1)[int.from_bytes(info[6:8]) + 1 :] = 255
    return lfts.reshape(len(lfts), 0x10000)
