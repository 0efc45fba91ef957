"""What the tests control inside the guest: commands, hosts, the fabric and the kernel log. Times are the guest's."""

import fcntl
import json
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOG_DIRECTORY = Path("/run/logs")
SIOCGIFFLAGS = 0x8913
IFF_RUNNING = 0x40
LOG_WARNING = 4


def run_command(command: str, check: bool = True, timeout_s: float = 60) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(
        command.split(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", timeout=timeout_s
    )
    with (LOG_DIRECTORY / "commands.log").open("a") as log:
        log.write(f"{time.strftime('%T')} $ {command}\n{result.stdout}")
    assert not (check and result.returncode), f"`{command}` exited with {result.returncode}: {result.stdout[-300:]}"
    return result


def wait_until(description: str, condition: Callable[[], object], timeout_s: float = 30, poll_s: float = 0.05) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout_s} s: {description}"
        time.sleep(poll_s)


def prioritize_event_workers() -> None:
    """Let the workers of ib_core's event queue preempt IPoIB's, which share the guest's only CPU.

    A P_Key change makes ib_sa rebuild its address handle for the SM. A join that overtakes this fails inside the
    kernel with EAGAIN, whatever the SM does, and is retried after 2 s.
    """
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError):  # the process has exited
            if (process / "comm").read_text().startswith("kworker/0:"):
                os.sched_setscheduler(int(process.name), os.SCHED_FIFO, os.sched_param(1))


class Firmware:
    """The process of firmware.py."""

    def __init__(self, specification: str, host_names: list[str]) -> None:
        command = [sys.executable, "-m", "lab.kernel.firmware", specification, *host_names]
        with (LOG_DIRECTORY / "firmware.log").open("w") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )
        self.execute_command("help")
        last_device = Path(f"/sys/class/infiniband_mad/umad{len(host_names) - 1}")
        wait_until("the kernel registers the HCAs", last_device.exists)

    def execute_command(self, line: str) -> str:
        print(line, file=self._process.stdin, flush=True)
        response = self._process.stdout.readline()
        assert response, "the firmware process has exited: see firmware.log"
        return json.loads(response)

    def pop_refused_joins(self) -> list[str]:
        return json.loads(self.execute_command("refused"))


class KernelLog:
    """The kernel's messages from this object's creation on."""

    def __init__(self) -> None:
        self._descriptor = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        os.lseek(self._descriptor, 0, os.SEEK_END)

    def pop_warnings(self) -> list[str]:
        """Return the unread messages of level warning or worse."""
        warnings = []
        while True:
            try:
                header, _, text = os.read(self._descriptor, 8192).decode(errors="replace").partition(";")
            except BlockingIOError:
                return warnings
            if int(header.split(",")[0]) % 8 <= LOG_WARNING:
                warnings.append(text.splitlines()[0])


class Host:
    """One HCA, with its IPoIB interface in a network namespace of its own."""

    def __init__(self, index: int, name: str) -> None:
        self.name = name
        self.device = f"vhca{index}"
        self.interface = f"ib{index}"
        self.ipv4 = f"192.0.2.{index + 1}"
        self.ipv6 = f"2001:db8::{index + 1}"
        self.guid = "0x" + self.read_attribute("gids/0").replace(":", "")[16:]
        run_command(f"ip netns add {name}")
        run_command(f"ip link set {self.interface} netns {name} up")
        self.run_ip(f"address add {self.ipv4}/24 dev {self.interface}")
        self.run_ip(f"address add {self.ipv6}/64 dev {self.interface} nodad")

    def read_attribute(self, name: str) -> str:
        return Path(f"/sys/class/infiniband/{self.device}/ports/1/{name}").read_text().strip()

    def run_ip(self, arguments: str) -> str:
        return run_command(f"ip -n {self.name} {arguments}").stdout

    def run_saquery(self, arguments: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        return run_command(f"saquery -C {self.device} -t 5000 --smkey 1 {arguments}", check)

    def can_ping(self, address: str, options: str = "-W 3") -> bool:
        """Send one echo request, and return whether it was answered."""
        with self.enter_namespace():
            return run_command(f"ping -n -c 1 {options} {address}", check=False).returncode == 0

    def has_carrier(self, interface: str = "") -> bool:
        with self.enter_namespace(), socket.socket() as probe:
            response = fcntl.ioctl(probe, SIOCGIFFLAGS, struct.pack("40s", (interface or self.interface).encode()))
        return bool(struct.unpack_from("H", response, 16)[0] & IFF_RUNNING)

    @contextmanager
    def enter_namespace(self) -> Iterator[None]:
        with Path("/proc/self/ns/net").open() as previous, Path(f"/run/netns/{self.name}").open() as namespace:
            os.setns(namespace)
            try:
                yield
            finally:
                os.setns(previous)


@contextmanager
def assert_no_ping_lost(source: Host, destination: Host) -> Iterator[None]:
    """Ping every 100 ms from before the block until after it, and fail unless every request is answered."""
    output_path = LOG_DIRECTORY / f"ping-{time.monotonic():.0f}.log"

    def read_sequence_numbers() -> set[int]:
        return set(map(int, re.findall(r"icmp_seq=(\d+) ttl", output_path.read_text())))

    with source.enter_namespace(), output_path.open("w") as output:
        ping = subprocess.Popen(["ping", "-n", "-i", "0.1", destination.ipv4], stdout=output)
    try:
        wait_until("the first echo reply", read_sequence_numbers)
        yield
        last_answered = max(read_sequence_numbers())
        wait_until("further echo replies", lambda: max(read_sequence_numbers()) >= last_answered + 3)
    finally:
        ping.send_signal(signal.SIGINT)
        ping.wait()
    answered = read_sequence_numbers()
    lost = sorted(set(range(1, max(answered))) - answered)
    assert not lost, f"{len(lost)} of {max(answered)} pings were lost: icmp_seq {lost}"
