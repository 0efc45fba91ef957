"""The ibsim socket server with invalid client messages."""

import asyncio
import os
import socket
import struct
import uuid

import pytest

from ibweave.sim.clock import run_virtual
from ibweave.sim.ibsim_server import ControlType, IbsimServer
from ibweave.util.errors import OperatorError
from tests.sim.sim_fixture import SimFixture


def test_invalid_control_messages_are_rejected_and_server_continues():
    name = f"test-{uuid.uuid4().hex}"
    errors = []

    async def main():
        sim = SimFixture("star 2").sim
        loop = asyncio.get_running_loop()
        server = IbsimServer(sim, name, errors.append)
        with pytest.raises(OperatorError, match=name):
            IbsimServer(sim, name, errors.append)
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as control,
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as data,
        ):
            control.bind(f"\0{name}:ctl1\0")
            control.connect(f"\0{name}:ctl\0")
            control.setblocking(False)

            async def send_control(control_type, magic=0xDEADBEEF):
                control.send(struct.pack("=4I64s", magic, 0, control_type, 0, struct.pack("=I", os.getpid())))
                return struct.unpack_from("=I", await loop.sock_recv(control, 80), 8)[0]

            control.send(b"short")
            assert await send_control(ControlType.CONNECT, magic=1) == ControlType.ERROR
            assert await send_control(ControlType.GET_NODE_INFO) == ControlType.ERROR  # before connecting
            assert await send_control(ControlType.CONNECT) == ControlType.ERROR  # with no socket for MADs
            data.bind(f"\0{name}:in{os.getpid()}\0")
            assert await send_control(ControlType.CONNECT) == ControlType.CONNECT
            for malformed in (b"", bytes(288), b"\xff" * 288, bytes(1000)):
                data.sendto(malformed, f"\0{name}:out0\0")
            assert await send_control(99) == ControlType.ERROR
            assert await send_control(ControlType.GET_NODE_INFO) == ControlType.GET_NODE_INFO
        server.close()

    failures = []

    async def run_with_exception_handler():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: failures.append(context))
        await main()

    run_virtual(run_with_exception_handler(), paced=True)
    assert (len(errors), failures) == (4, [])
