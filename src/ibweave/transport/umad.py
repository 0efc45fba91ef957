"""A real InfiniBand port.

libibumad finds and opens the device and registers the agents. Packets are then passed directly to
libc's `read` and `write`, without releasing the GIL: neither call blocks on the fabric, and a thread
that releases the GIL waits a full switch interval to reacquire it from a CPU-bound thread. `umad_poll`
releases the GIL. It polls one descriptor, so each channel has its own thread.

A zero-hop SMP is the exception: the local firmware processes it inside `write`, which holds the
descriptor's mutex meanwhile. A writer thread sends it without the GIL, later sends queue behind it,
and reads wait for it.
"""

import ctypes
import errno
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ibweave.events import EventLog
from ibweave.transport.devices import LocalPort, list_local_ports, load_libibumad, select_port
from ibweave.transport.port import Registration
from ibweave.util.errors import OperatorError
from ibweave.wire.mad import MadClass
from ibweave.wire.mad_formatter import format_packet
from ibweave.wire.smp import Smp
from ibweave.wire.umad import HEADER_SIZE, PACKET_SIZE, Header

POLL_MS = 100  # the maximum delay before an idle thread detects `close`
DRAIN_POLL_MS = 10
MAX_LINGER_S = 0.2
ERROR_BACKOFF_S = 0.001
RECENT_PACKETS = 8
SMP_CLASSES = {MadClass.LID_ROUTED, MadClass.DIRECTED}

_libc = ctypes.PyDLL(None, use_errno=True)
_read, _write = _libc.read, _libc.write
_write_without_gil = ctypes.CDLL(None).write
_CLASS_OFFSET = HEADER_SIZE + Smp.mad_class.span.start
_HOP_COUNT_OFFSET = HEADER_SIZE + Smp.hop_count.span.start
_LONG_BITS = 8 * ctypes.sizeof(ctypes.c_ulong)
_MethodMask = ctypes.c_ulong * (128 // _LONG_BITS)


def open_local_port(guid: int | None, event_log: EventLog, on_lost: Callable[[OperatorError], None]) -> UmadPort:
    """Open the port with `guid`, or by default the first InfiniBand port whose link is up.

    `on_lost` is called once, from a channel's thread, if the device is removed.
    """
    return UmadPort(*select_port(list_local_ports(), guid), event_log, on_lost)


class UmadPort:
    def __init__(
        self, smi: LocalPort, gsi: LocalPort, event_log: EventLog, on_lost: Callable[[OperatorError], None]
    ) -> None:
        self.guid = smi.guid
        self.name = gsi.name
        self._smi, self._gsi = smi, gsi
        self._event_log = event_log
        self._on_lost = on_lost
        self._channels: list[UmadChannel] = []
        self._issm_descriptor: int | None = None
        self._loss_reported = threading.Lock()

    def open(self, *registrations: Registration) -> UmadChannel:
        """Open a channel. On a split SMI/GSI device, SMP classes cannot share a channel with other classes."""
        local_port = self._smi if registrations[0].mad_class in SMP_CLASSES else self._gsi
        descriptor = _open_device(local_port)
        try:
            agent_ids = {
                registration.mad_class: _register_agent(local_port, descriptor, registration)
                for registration in registrations
            }
        except OperatorError:
            load_libibumad().umad_close_port(descriptor)
            raise
        self._channels.append(UmadChannel(descriptor, agent_ids, self._event_log, self._report_device_loss))
        return self._channels[-1]

    def advertise_sm(self) -> None:
        if self._issm_descriptor is None:
            self._issm_descriptor = _open_issm(self._smi)

    def close(self) -> None:
        if self._issm_descriptor is not None:
            _libc.close(self._issm_descriptor)
            self._issm_descriptor = None
        channels, self._channels = self._channels, []
        for channel in channels:
            channel.stop()
        for channel in channels:
            channel.close()

    def format_recent_mads(self) -> list[str]:
        """Return the last RECENT_PACKETS packets of each channel, decoded; for `EventLog.format_recent_mads`."""
        return [format_packet(packet) for channel in self._channels for packet in channel.recent_packets.copy()]

    def _report_device_loss(self, error_number: int) -> None:
        if self._loss_reported.acquire(blocking=False):
            self._on_lost(
                OperatorError(
                    f"{self._gsi} was removed ({os.strerror(error_number)})",
                    "Its driver was unloaded or the HCA was reset: see `dmesg`, and restart once the device exists",
                )
            )


class UmadChannel:
    def __init__(
        self, descriptor: int, agent_ids: dict[int, int], event_log: EventLog, on_lost: Callable[[int], None]
    ) -> None:
        self.recent_packets: deque[bytes] = deque(maxlen=RECENT_PACKETS)
        self._descriptor = descriptor
        self._agent_ids = agent_ids
        self._event_log = event_log
        self._on_lost = on_lost
        self._buffer = ctypes.create_string_buffer(PACKET_SIZE)
        self._running = True
        self._thread: threading.Thread | None = None
        self._writer = ThreadPoolExecutor(1, "umad-writer")
        self._queued_packets: deque[bytes] = deque()  # for `_writer`, including the one that it is writing
        self._write_lock = threading.Lock()  # held during a write that may block

    def get_agent_id(self, mad_class: int) -> int:
        return self._agent_ids[mad_class]

    def send(self, packet: bytes) -> None:
        if self._running and (self._queued_packets or _is_zero_hop(packet)):
            self._queued_packets.append(packet)
            self._writer.submit(self._write_queued_packet)
        elif _write(self._descriptor, packet, len(packet)) < 0:
            error_number = ctypes.get_errno()
            raise OSError(error_number, os.strerror(error_number))

    def _write_queued_packet(self) -> None:
        """A failed write is not reported: the request times out, as a lost one does."""
        packet = self._queued_packets[0]
        with self._write_lock:
            _write_without_gil(self._descriptor, packet, len(packet))
        self._queued_packets.popleft()

    def receive(self) -> bytes | None:
        if not self._running:
            return None
        with self._write_lock:
            size = _read(self._descriptor, self._buffer, PACKET_SIZE)
        if size == PACKET_SIZE:
            packet = self._buffer.raw
        elif size > 0:
            packet = self._buffer.raw[:size]
        else:
            return self._handle_failed_read(size)
        self.recent_packets.append(packet)
        return packet

    def _handle_failed_read(self, result: int) -> bytes | None:
        error_number = ctypes.get_errno() if result == -1 else -result  # umad_recv also accepts both forms
        if error_number == errno.ENOSPC:  # the buffer is too small: the message stays queued, with its length
            message_buffer = ctypes.create_string_buffer(Header.from_packet(self._buffer.raw).length)
            size = _read(self._descriptor, message_buffer, len(message_buffer))
            return message_buffer.raw[:size] if size > 0 else None
        if error_number not in (errno.EAGAIN, errno.EINTR):
            self._running = False
            self._on_lost(error_number)
        return None

    def watch(self, on_readable: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=self._run_poll_loop, args=(on_readable,), name="umad", daemon=True)
        self._thread.start()

    def _run_poll_loop(self, on_readable: Callable[[], None]) -> None:
        poll = load_libibumad().umad_poll
        descriptor = self._descriptor
        while self._running:
            if poll(descriptor, POLL_MS) == 0 and self._running:
                try:
                    on_readable()
                except Exception as error:
                    self._event_log.log_internal_error("handling a MAD", error)
                    time.sleep(ERROR_BACKOFF_S)  # limits the spin if the callback failed before reading

    def stop(self) -> None:
        self._running = False

    def close(self) -> None:
        """Join the thread, and wait up to MAX_LINGER_S for MADs in flight: closing cancels the kernel's sends."""
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
        self._writer.shutdown()
        descriptor, self._descriptor = self._descriptor, -1
        deadline = time.monotonic() + MAX_LINGER_S
        while time.monotonic() < deadline and load_libibumad().umad_poll(descriptor, DRAIN_POLL_MS) == 0:
            if _read(descriptor, self._buffer, PACKET_SIZE) < 0:
                break
        load_libibumad().umad_close_port(descriptor)


def _is_zero_hop(packet: bytes) -> bool:
    return len(packet) == PACKET_SIZE and not packet[_HOP_COUNT_OFFSET] and packet[_CLASS_OFFSET] == MadClass.DIRECTED


def _open_device(local_port: LocalPort) -> int:
    descriptor: int = load_libibumad().umad_open_port(local_port.device.encode(), local_port.number)
    if descriptor >= 0:
        return descriptor
    if descriptor != -errno.EIO:  # libibumad returns EIO for any failure of open(2)
        raise OperatorError(
            f"The kernel provides no umad device for {local_port}", "Load its module: `modprobe ib_umad`"
        )
    raise _create_open_error(f"The umad device of {local_port}", ctypes.get_errno())


def _open_issm(local_port: LocalPort) -> int:
    path = ctypes.create_string_buffer(256)
    if load_libibumad().umad_get_issm_path(local_port.device.encode(), local_port.number, path, len(path)) < 0:
        raise _create_open_error(f"The issm device of {local_port}", errno.ENOENT)
    descriptor: int = _libc.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_CLOEXEC)
    if descriptor >= 0:
        return descriptor
    if (error_number := ctypes.get_errno()) == errno.EAGAIN:
        raise _create_sm_conflict_error(local_port)
    raise _create_open_error(f"The issm device of {local_port}, {path.value.decode()},", error_number)


def _register_agent(local_port: LocalPort, descriptor: int, registration: Registration) -> int:
    methods = _MethodMask()
    for method in registration.methods:
        methods[method // _LONG_BITS] |= 1 << method % _LONG_BITS
    agent_id: int = load_libibumad().umad_register(
        descriptor, int(registration.mad_class), registration.version, registration.rmpp, methods
    )
    if agent_id >= 0:
        return agent_id
    if (error_number := ctypes.get_errno()) == errno.EINVAL and registration.methods:  # one agent per method and port
        raise _create_sm_conflict_error(local_port)
    raise OperatorError(
        f"Cannot register MAD class {registration.mad_class:#04x} on {local_port} ({os.strerror(error_number)})",
        "See `dmesg`; under SELinux, allow this service to manage the subnet",
    )


def _create_open_error(device: str, error_number: int) -> OperatorError:
    if error_number in (errno.EACCES, errno.EPERM):
        return OperatorError(
            f"{device} may not be opened by this user",
            "Run as root, or give this user access to /dev/infiniband/umad* and /dev/infiniband/issm*",
        )
    if error_number == errno.ENOENT:
        return OperatorError(
            f"{device} does not exist", "Check that udev created it; a container needs all of /dev/infiniband passed in"
        )
    return OperatorError(f"{device} cannot be opened ({os.strerror(error_number)})", "See `dmesg` for the reason")


def _create_sm_conflict_error(local_port: LocalPort) -> OperatorError:
    return OperatorError(
        f"Another subnet manager is running on {local_port}",
        "Stop it (`fuser -v /dev/infiniband/issm*` shows its process), or choose another port with -g",
    )
