"""UmadPort over a fake libibumad, whose descriptors are one end of a socket pair."""

import ctypes
import errno
import logging
import os
import queue
import select
import socket
import threading

import pytest

from ibweave.events import EventLog
from ibweave.transport import devices, umad
from ibweave.transport.port import Registration
from ibweave.util.errors import OperatorError
from ibweave.wire.mad import Method
from ibweave.wire.smp import Smp
from ibweave.wire.umad import PACKET_SIZE, Header

SMP_REGISTRATION = Registration(0x81, 1, (Method.GET, Method.SET))
SA_REGISTRATION = Registration(0x03, 2, (Method.GET, Method.GET_TABLE), rmpp=True)
DOWN, INIT, ACTIVE = 1, 2, 4
SM_DISABLED = 0x400


def create_port(number, guid, state=INIT, link_layer=b"InfiniBand", **fields):
    return devices.UmadPort(number=number, guid=guid, state=state, link_layer=link_layer, **fields)


class FakeLibrary:
    def __init__(self, issm):
        self.issm = issm
        self.devices = {}
        self.failures = {}
        self.opened = []
        self.registered = []
        self.kernel_sockets = {}

    def get_injected_failure(self, step):
        result, error_number = self.failures.get(step, (0, 0))
        ctypes.set_errno(error_number)
        return result

    def umad_get_cas_names(self, names, _limit):
        for index, name in enumerate(self.devices or ["mthca0"]):
            names[index].value = name.encode()
        return len(self.devices) or 1

    def umad_get_ca(self, name, device):
        if name.decode() not in self.devices:
            return -errno.ENOENT
        for port in self.devices[name.decode()]:
            port.device = name
            device[0].node_type = 1 if port.number else 2
            device[0].ports[port.number] = ctypes.pointer(port)
        return 0

    def umad_release_ca(self, _device):
        return 0

    def umad_open_port(self, name, number):
        if result := self.get_injected_failure("open"):
            return result
        self.opened.append((name.decode(), number))
        user_socket, kernel_socket = socket.socketpair(type=socket.SOCK_DGRAM)
        user_socket.setblocking(False)
        self.kernel_sockets[user_socket.fileno()] = self.kernel_socket = kernel_socket
        return user_socket.detach()

    def umad_close_port(self, descriptor):
        self.kernel_sockets.pop(descriptor).close()
        os.close(descriptor)

    def umad_register(self, _descriptor, mad_class, version, rmpp, methods):
        self.registered.append((mad_class, version, rmpp, methods[0]))
        return self.get_injected_failure("register") or len(self.registered)

    def umad_get_issm_path(self, name, number, path, _size):
        self.opened.append(("issm", name.decode(), number))
        path.value = bytes(self.issm)
        return 0

    def umad_poll(self, descriptor, timeout_ms):
        return 0 if select.select([descriptor], [], [], timeout_ms / 1000)[0] else -errno.ETIMEDOUT


@pytest.fixture
def library(monkeypatch, tmp_path):
    fake = FakeLibrary(tmp_path / "issm0")
    fake.issm.touch()
    fake.devices = {"mlx5_0": [create_port(1, 0x11)]}
    for module in (devices, umad):
        monkeypatch.setattr(module, "load_libibumad", lambda: fake)
    yield fake
    assert not fake.kernel_sockets, "a descriptor was left open"


def open_port(guid=None, event_log=None, on_lost=print):
    return umad.open_local_port(guid, event_log or EventLog(logging.Logger("test")), on_lost)


def create_failing_call(error_number):
    def call(*_):
        ctypes.set_errno(error_number)
        return -1

    return call


def test_selects_first_usable_port_or_given_guid(library):
    library.devices = {
        "mlx5_0": [create_port(1, 0x10, ACTIVE, b"Ethernet")],
        "mlx5_1": [create_port(1, 0x20, ACTIVE, capabilities=SM_DISABLED)],
        "mlx5_2": [create_port(1, 0x31, DOWN), create_port(2, 0x32)],
        "mlx5_3": [create_port(1, 0x40, ACTIVE)],
        "mlx5_4": [create_port(1, 0x50)],
    }
    assert (open_port().name, open_port().guid) == ("mlx5_2 port 2", 0x32)
    assert open_port(0x40).name == "mlx5_3 port 1"
    assert [port.name for port in devices.list_unmanaged_ports(0x32)] == ["mlx5_4 port 1"]


def test_switch_is_managed_from_port_0(library):
    library.devices = {"switch0": [create_port(0, 0x11, DOWN)]}
    (local_port := open_port()).open(SMP_REGISTRATION)
    local_port.close()
    assert library.opened == [("switch0", 0)]


@pytest.mark.parametrize("guid", [None, 0x11])
def test_split_device_uses_smi_for_smps_and_gsi_for_sa(library, guid):
    library.devices = {
        "mlx5_0": [create_port(1, 0x11, capabilities=SM_DISABLED)],
        "smi0": [create_port(1, 0x11, DOWN), create_port(2, 0x11)],
    }
    local_port = open_port(guid)
    assert (
        local_port.open(SMP_REGISTRATION).get_agent_id(0x81),
        local_port.open(SA_REGISTRATION).get_agent_id(0x03),
    ) == (1, 2)
    local_port.advertise_sm()
    local_port.close()
    assert library.opened == [("smi0", 2), ("mlx5_0", 1), ("issm", "smi0", 2)]
    assert library.registered == [(0x81, 1, False, 0b110), (0x03, 2, True, 1 << 0x12 | 0b10)]


def test_missing_libibumad_error_names_package(monkeypatch):
    monkeypatch.setattr(devices, "LIBRARY", "libibumad.so.absent")
    with pytest.raises(OperatorError, match=r"libibumad\.so\.absent.*libibumad3"):
        devices.load_libibumad.__wrapped__()


@pytest.mark.parametrize(
    ("ports", "guid", "message"),
    [
        ([], None, "ibstat"),
        ([create_port(1, 0x11)], 0x99, r"0x0+99.*-g.*mlx5_0 port 1 \(0x0+11\)"),
        ([create_port(1, 0x11, ACTIVE, b"Ethernet")], None, "Ethernet.*mlx5_0 port 1"),
        ([create_port(1, 0x11, ACTIVE, b"Ethernet"), create_port(2, 0x12)], 0x11, "Ethernet.*mlx5_0 port 1"),
        ([create_port(1, 0x11, capabilities=SM_DISABLED)], None, "mlx5_0 port 1.*SMI"),
        ([create_port(1, 0x11, DOWN), create_port(2, 0x12)], 0x11, "down.*mlx5_0 port 1"),
        ([create_port(1, 0x11, DOWN, physical_state=3)], None, "disabled.*ibportstate"),
    ],
)
def test_unusable_port_error_names_cause(library, ports, guid, message):
    library.devices = {"mlx5_0": ports} if ports else {}
    with pytest.raises(OperatorError, match=message):
        open_port(guid)


@pytest.mark.parametrize(
    ("step", "result", "error_number", "message"),
    [
        ("open", -errno.EOPNOTSUPP, errno.ENOENT, "modprobe ib_umad"),
        ("open", -errno.EIO, errno.EACCES, "umad device .*mlx5_0 port 1.*root"),
        ("open", -errno.EIO, errno.ENOENT, "umad device .*mlx5_0 port 1.*udev"),
        ("register", -errno.EPERM, errno.EINVAL, "mlx5_0 port 1.*fuser"),
        ("register", -errno.EPERM, errno.EACCES, "0x81.*mlx5_0 port 1"),
    ],
)
def test_open_or_register_error_names_cause(library, step, result, error_number, message):
    library.failures[step] = result, error_number
    with pytest.raises(OperatorError, match=message):
        open_port().open(SMP_REGISTRATION)


def test_issm_missing_or_busy_raises(library, monkeypatch):
    library.issm.unlink()
    with pytest.raises(OperatorError, match=r"issm device .*issm0.*udev"):
        open_port().advertise_sm()
    monkeypatch.setattr(umad._libc, "open", create_failing_call(errno.EAGAIN))
    with pytest.raises(OperatorError, match=r"mlx5_0 port 1.*fuser"):
        open_port().advertise_sm()


def test_thread_survives_callback_exception_and_exits_on_close(library):
    event_log = EventLog(logging.Logger("test"))
    received = queue.SimpleQueue()
    channel = (local_port := open_port(event_log=event_log)).open(SMP_REGISTRATION)

    def on_readable():
        for packet in iter(channel.receive, None):
            received.put((packet, 1 / packet[0], threading.current_thread()))

    channel.watch(on_readable)
    library.kernel_socket.send(bytes(PACKET_SIZE))
    library.kernel_socket.send(b"\1" * 88)
    packet, _, thread = received.get(timeout=10)
    assert packet == b"\1" * 88
    assert "ZeroDivisionError" in event_log.get_history()[0].text
    assert len(local_port.format_recent_mads()) == 2
    local_port.close()
    assert not thread.is_alive()
    with pytest.raises(OSError, match="Bad file descriptor"):
        channel.send(packet)


def test_device_removal_is_reported_once_and_stops_threads(library, monkeypatch):
    loss_errors = queue.SimpleQueue()
    local_port = open_port(on_lost=loss_errors.put)
    monkeypatch.setattr(umad, "_read", create_failing_call(errno.EIO))
    library.umad_poll = lambda *_: 0  # POLLERR counts as ready
    channels = [local_port.open(SMP_REGISTRATION), local_port.open(SA_REGISTRATION)]
    for channel in channels:
        channel.watch(channel.receive)
        channel._thread.join(10)
        assert not channel._thread.is_alive()
    local_port.close()
    assert os.strerror(errno.EIO) in str(loss_errors.get_nowait())
    assert loss_errors.empty()


def test_message_larger_than_buffer_is_read_completely(library, monkeypatch):
    message = Header(length=5000).pack().ljust(5000, b"x")

    def fake_read(_descriptor, buffer, size):
        ctypes.memmove(buffer, message, min(size, len(message)))
        return len(message) if size >= len(message) else create_failing_call(errno.ENOSPC)()

    monkeypatch.setattr(umad, "_read", fake_read)
    local_port = open_port()
    assert local_port.open(SA_REGISTRATION).receive() == message
    local_port.close()


def test_blocked_zero_hop_write_blocks_no_caller_and_keeps_send_order(library, monkeypatch):
    firmware_replied = threading.Event()

    def write_slowly(descriptor, packet, _size):
        assert firmware_replied.wait(10)
        return os.write(descriptor, packet)

    monkeypatch.setattr(umad, "_write_without_gil", write_slowly)
    port = open_port()
    channel = port.open(SMP_REGISTRATION)
    packets = [Header().pack() + Smp.pack(mad_class=0x81, hop_count=hop_count) for hop_count in (0, 1)]
    for packet in packets:
        channel.send(packet)
    assert select.select([library.kernel_socket], [], [], 0)[0] == []
    firmware_replied.set()
    assert [library.kernel_socket.recv(PACKET_SIZE) for _ in packets] == packets
    port.close()
