"""rdma_cm through the kernel ABI of rdma_user_cm.h. librdmacm would need a userspace verbs provider."""

import ctypes
import os
import select
import socket
import struct
from enum import IntEnum

from lab.kernel.guest import Host

RESOLVE_TIMEOUT_MS = 3000
EVENT_TIMEOUT_S = 20
CONNECTION_PARAMETERS = struct.pack("=I267xB", 0x1234, 1)  # a QP number, and `valid`


class Command(IntEnum):
    CREATE_ID = 0
    BIND_IP = 2
    RESOLVE_IP = 3
    RESOLVE_ROUTE = 4
    CONNECT = 6
    LISTEN = 7
    ACCEPT = 8
    GET_EVENT = 12
    JOIN_MCAST = 22


class Event(IntEnum):
    ADDR_RESOLVED = 0
    ROUTE_RESOLVED = 2
    CONNECT_REQUEST = 4
    CONNECT_RESPONSE = 5
    ESTABLISHED = 9
    MULTICAST_JOIN = 12


class PortSpace(IntEnum):
    TCP = 0x106
    UDP = 0x111


def pack_address(ipv4: str, port: int = 0) -> bytes:
    return struct.pack("H", socket.AF_INET) + port.to_bytes(2) + socket.inet_aton(ipv4)


class CmId:
    def __init__(self, host: Host, port_space: PortSpace = PortSpace.TCP) -> None:
        self._descriptor = os.open("/dev/infiniband/rdma_cm", os.O_RDWR)
        self._response = ctypes.create_string_buffer(1024)
        self._response_address = ctypes.addressof(self._response)
        with host.enter_namespace():
            self._write_command(Command.CREATE_ID, "QQH6x", 1, self._response_address, port_space)
        self.id = struct.unpack_from("I", self._response)[0]

    def close(self) -> None:
        os.close(self._descriptor)

    def bind_address(self, ipv4: str, port: int = 0) -> None:
        self._write_command(Command.BIND_IP, "Q28sI", 0, pack_address(ipv4, port), self.id)

    def listen(self) -> None:
        self._write_command(Command.LISTEN, "II", self.id, 1)

    def resolve_route(self, ipv4: str, port: int = 0) -> None:
        """Resolve the address by ARP, and the route by a PathRecord query."""
        self._write_command(Command.RESOLVE_IP, "28s28sII", b"", pack_address(ipv4, port), self.id, RESOLVE_TIMEOUT_MS)
        self.expect_event(Event.ADDR_RESOLVED)
        self._write_command(Command.RESOLVE_ROUTE, "II", self.id, RESOLVE_TIMEOUT_MS)
        self.expect_event(Event.ROUTE_RESOLVED)

    def send_request(self) -> None:
        self._write_command(Command.CONNECT, "272sI12x", CONNECTION_PARAMETERS, self.id)

    def accept_request(self, request_id: int) -> None:
        self._write_command(Command.ACCEPT, "Q272sI12x", 2, CONNECTION_PARAMETERS, request_id)

    def accept_response(self) -> None:
        self._write_command(Command.ACCEPT, "Q272sI12x", 1, b"", self.id)

    def join_group(self, ipv4: str, send_only: bool) -> None:
        arguments = self._response_address, 1, self.id, 16, send_only, pack_address(ipv4)
        self._write_command(Command.JOIN_MCAST, "QQIHH128s", *arguments)

    def expect_event(self, expected: Event) -> int:
        """Fail unless the next event is `expected`, with status 0. Return the ID that it concerns."""
        assert select.select([self._descriptor], [], [], EVENT_TIMEOUT_S)[0], f"timed out waiting for {expected.name}"
        self._write_command(Command.GET_EVENT, "Q", self._response_address)
        cm_id, event, status = struct.unpack_from("=8xIIi", self._response)
        assert (event, status) == (expected, 0), f"got event {event} with status {status}, expected {expected.name}"
        return cm_id

    def _write_command(self, command: Command, layout: str, *values: object) -> None:
        body = struct.pack("=" + layout, *values)
        os.write(self._descriptor, struct.pack("IHH", command, len(body), len(self._response)) + body)
