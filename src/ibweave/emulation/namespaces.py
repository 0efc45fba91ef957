"""The client of `namespace_helper`. It requests namespaces, devices and processes, and enters no namespace itself."""

import asyncio
import json
import os
import resource
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

from ibweave.emulation import namespace_helper
from ibweave.util.errors import OperatorError

_REMEDIES = {
    namespace_helper.TUN_PATH: "Load the tun module and give this user access (usually mode 0666), or run as root",
    "ip": "Install iproute2",
    "ping": "Install iputils-ping",
}
_NAMESPACE_REMEDY = (
    "Allow unprivileged user namespaces, or run as root; a container needs CAP_SYS_ADMIN and CAP_NET_ADMIN"
)


class Namespaces:
    def __init__(self) -> None:
        self._socket, helper_socket = socket.socketpair()
        path = os.pathsep.join(
            [str(namespace_helper.RUNTIME_DIRECTORY / "bin"), os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"]
        )
        with helper_socket:
            self._helper_process = subprocess.Popen(
                [sys.executable, "-I", "-S", namespace_helper.__file__, str(helper_socket.fileno())],
                pass_fds=[helper_socket.fileno()],
                env=os.environ | {"PATH": path},
            )
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # one descriptor per TUN device

    def close(self) -> None:
        """Return when every process in the lab has exited."""
        self._socket.close()
        self._helper_process.wait()

    async def check_support(self) -> None:
        await self._send_request("check_support")

    async def install_files(self, files: dict[str, str]) -> socket.socket:
        return socket.socket(fileno=(await self._send_request("install_files", files))[1][0])

    async def add_host(self, host: str) -> socket.socket:
        return socket.socket(fileno=(await self._send_request("add_host", host))[1][0])

    async def add_device(self, host: str, name: str) -> int:
        return (await self._send_request("add_device", host, name))[1][0]

    async def run_ip(self, host: str, *commands: str) -> list[Any]:
        return list((await self._send_request("run_ip", host, commands))[0])

    async def run_command(self, host: str, *command: str) -> int:
        return int((await self._send_request("run_command", host, command, False))[0])

    async def run_shell(self, host: str) -> int:
        """Run a shell on `host`. If this process is in the terminal's foreground, the shell is until it exits."""
        is_foreground = False
        with suppress(OSError):
            is_foreground = os.tcgetpgrp(0) == os.getpgrp()
        try:
            return int(
                (await self._send_request("run_command", host, [os.environ.get("SHELL") or "sh"], is_foreground))[0]
            )
        finally:
            if is_foreground:
                with suppress(OSError):  # the terminal may have hung up
                    namespace_helper.set_foreground_process_group()

    async def _send_request(self, request: str, *arguments: object) -> namespace_helper.Reply:
        loop = asyncio.get_running_loop()
        local_socket, helper_socket = socket.socketpair()
        with local_socket:
            try:
                with helper_socket:
                    socket.send_fds(self._socket, [b" "], [helper_socket.fileno()])
                local_socket.sendall(json.dumps([request, arguments]).encode())
                local_socket.shutdown(socket.SHUT_WR)
                readable = asyncio.Event()
                loop.add_reader(local_socket, readable.set)
                await readable.wait()
                descriptors = socket.recv_fds(local_socket, 1, 1)[1]
                reply = json.load(local_socket.makefile())
            except OSError, ValueError:
                raise OperatorError("The lab's namespace helper has exited", "Restart the lab") from None
            finally:
                loop.remove_reader(local_socket)
        if "error" not in reply:
            return reply["value"], descriptors
        subject = reply["subject"]
        error = reply["error"]
        if request == "run_command":
            raise OperatorError(f"Cannot run {subject!r} ({error})", _REMEDIES.get(subject, "Check the command"))
        raise OperatorError(f"Cannot set up the lab ({subject}: {error})", _REMEDIES.get(subject, _NAMESPACE_REMEDY))
