"""The helper process that owns the lab's namespaces. It is run as a script, and imports nothing from ibweave.

It is PID 1 of a new PID namespace, with an empty network namespace and a private /run. It exits when the lab's end
of its socket closes for any reason; the kernel then kills all remaining processes in the lab and releases every
namespace, device and mount. Nothing is written to disk, so no cleanup is needed.

A request is a connected socket, passed as a file descriptor. It names a function below, and gets one reply.
"""

import ctypes
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

RUNTIME_DIRECTORY = Path("/run/ibweave")
NETNS_DIRECTORY = Path("/run/netns")  # where `ip netns` looks
TUN_PATH = "/dev/net/tun"

_CLONE_NEWNS, _CLONE_NEWUTS, _CLONE_NEWUSER, _CLONE_NEWPID, _CLONE_NEWNET = (
    0x20000,
    0x4000000,
    0x10000000,
    0x20000000,
    0x40000000,
)
_MS_BIND, _MS_REC_PRIVATE = 0x1000, 0x44000
_MS_NODEV_NOSUID = 0x6
_CAP_SYS_ADMIN = 1 << 21
_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001
_RTMGRP_ADDRESS_AND_ROUTE = 0x10 | 0x40 | 0x100 | 0x400  # rtnetlink groups, of IPv4 and IPv6

Reply = tuple[Any, list[int]]  # a JSON-serializable value, and file descriptors

_libc = ctypes.CDLL(None, use_errno=True)


def _call_libc(name: str, *arguments: object) -> None:
    if getattr(_libc, name)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)


def _mount(source: Path | str, target: Path | str, filesystem_type: str = "", flags: int = 0) -> None:
    _call_libc("mount", os.fsencode(source), os.fsencode(target), filesystem_type.encode(), ctypes.c_ulong(flags), None)


def _create_namespaces() -> None:
    """Unshare the namespaces and return as PID 1. Without CAP_SYS_ADMIN, a new user namespace provides it."""
    uid = os.geteuid()
    gid = os.getegid()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    if not int(status["CapEff"], 16) & _CAP_SYS_ADMIN:
        _call_libc("unshare", _CLONE_NEWUSER)
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {uid} 1"), ("gid_map", f"0 {gid} 1")):
            Path("/proc/self", name).write_text(text)
    _call_libc("unshare", _CLONE_NEWNS | _CLONE_NEWPID | _CLONE_NEWNET)
    _mount("none", "/", flags=_MS_REC_PRIVATE)
    if os.fork():
        os.wait()
        os._exit(0)
    _mount("proc", "/proc", "proc", _MS_NODEV_NOSUID)
    _mount("tmpfs", "/run", "tmpfs", _MS_NODEV_NOSUID)
    for directory in (RUNTIME_DIRECTORY, RUNTIME_DIRECTORY / "bin", RUNTIME_DIRECTORY / "uts", NETNS_DIRECTORY):
        directory.mkdir(0o755)


def _get_namespace_paths(host: str) -> dict[str, Path]:
    return {"net": NETNS_DIRECTORY / host, "uts": RUNTIME_DIRECTORY / "uts" / host}


def _enter_host_namespaces(host: str) -> None:
    for path in _get_namespace_paths(host).values():
        with path.open() as namespace:
            _call_libc("setns", namespace.fileno(), 0)


def set_foreground_process_group() -> None:
    handler = signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.tcsetpgrp(0, os.getpgrp())
    signal.signal(signal.SIGTTOU, handler)


def check_support() -> Reply:
    """Raise OSError if namespaces or TUN devices are unavailable."""
    os.close(os.open(TUN_PATH, os.O_RDWR))
    return None, []


def install_files(files: dict[str, str]) -> Reply:
    """Write `files` to RUNTIME_DIRECTORY, mount its `hosts` on /etc/hosts, and return the console socket."""
    for name, text in files.items():
        (RUNTIME_DIRECTORY / name).write_text(text)
        (RUNTIME_DIRECTORY / name).chmod(0o755)
    _mount(RUNTIME_DIRECTORY / "hosts", "/etc/hosts", flags=_MS_BIND)
    console = socket.socket(socket.AF_UNIX)
    console.bind(str(RUNTIME_DIRECTORY / "console"))
    return None, [console.detach()]


def add_host(host: str) -> Reply:
    """Create the host's namespaces. Return a netlink socket that reports its address and route changes."""
    _call_libc("unshare", _CLONE_NEWNET | _CLONE_NEWUTS)
    socket.sethostname(host)
    for kind, path in _get_namespace_paths(host).items():
        path.touch()
        _mount(f"/proc/self/ns/{kind}", path, flags=_MS_BIND)
    netlink_socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
    netlink_socket.bind((0, _RTMGRP_ADDRESS_AND_ROUTE))
    return None, [netlink_socket.detach()]


def add_device(host: str, name: str) -> Reply:
    _enter_host_namespaces(host)
    device = os.open(TUN_PATH, os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN_NO_PI))
    return None, [device]


def run_ip(host: str, commands: list[str]) -> Reply:
    """Run `ip` commands and return their JSON output. They run in a new session, so Ctrl-C does not reach them."""
    _enter_host_namespaces(host)
    result = subprocess.run(
        ["ip", "-json", "-batch", "-"], input="\n".join([*commands, ""]), capture_output=True, text=True,
        start_new_session=True,
    )  # fmt: skip
    if result.returncode:
        raise OSError(0, " ".join(result.stderr.split()), "ip")
    return [json.loads(line) for line in result.stdout.splitlines()], []


def run_command(host: str, command: list[str], take_terminal: bool) -> Reply:
    """Run `command` with the lab's stdin and stdout. Return its exit status, or 128 plus the signal number."""
    _enter_host_namespaces(host)
    if take_terminal:  # a shell restores the previous foreground group, which must be in its PID namespace
        os.setpgid(0, 0)
        set_foreground_process_group()
    status = subprocess.call(command)
    return status if status >= 0 else 128 - status, []


_REQUEST_HANDLERS: dict[str, Callable[..., Reply]] = {
    handler.__name__: handler for handler in (check_support, install_files, add_host, add_device, run_ip, run_command)
}


def _handle_request(connection: socket.socket, setup_error: OSError | None) -> None:
    name, arguments = json.load(connection.makefile())
    try:
        if setup_error:
            raise setup_error
        value, descriptors = _REQUEST_HANDLERS[name](*arguments)
        reply = {"value": value}
    except OSError as error:
        reply = {"error": error.strerror, "subject": str(error.filename or name)}
        descriptors = []
    socket.send_fds(connection, [b" "], descriptors)
    connection.sendall(json.dumps(reply).encode())


def main(lab_socket: socket.socket) -> None:
    for signal_number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(signal_number, lambda *_: None)  # not SIG_IGN, which the lab's programs would inherit
    setup_error = None
    try:
        _create_namespaces()
    except OSError as error:
        setup_error = error
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps orphaned processes
    while descriptors := socket.recv_fds(lab_socket, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if not os.fork():
                try:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _handle_request(connection, setup_error)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
