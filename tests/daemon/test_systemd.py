import asyncio
import os
import socket
import uuid

import pytest

from ibweave.daemon import systemd


@pytest.fixture(params=["path", "abstract"])
def notify_socket(request, tmp_path_factory, monkeypatch):
    """A mock of systemd's notification socket."""
    name = str(tmp_path_factory.mktemp("s") / "n") if request.param == "path" else f"@test-{uuid.uuid4()}"
    monkeypatch.setenv("NOTIFY_SOCKET", name)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(name.replace("@", "\0"))
        listener.settimeout(10)
        yield listener


def test_status_text_cannot_inject_a_command(notify_socket):
    systemd.notify_ready()
    systemd.notify_status("leaf\nSTOPPING=1")
    systemd.notify_stopping()
    assert [notify_socket.recv(99) for _ in range(3)] == [b"READY=1", rb"STATUS=leaf\nSTOPPING=1", b"STOPPING=1"]


def test_full_notify_socket_does_not_block(notify_socket):
    for _ in range(2000):
        systemd.notify_status("busy")
    assert notify_socket.recv(99) == b"STATUS=busy"


def test_watchdog_is_pinged_only_if_watchdog_pid_matches(notify_socket, monkeypatch):
    async def receive_two_pings():
        watchdog_task = asyncio.create_task(systemd.feed_watchdog())
        return [await asyncio.to_thread(notify_socket.recv, 99) for _ in range(2)], watchdog_task.done()

    monkeypatch.setenv("WATCHDOG_USEC", "3000")
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid()))
    assert asyncio.run(receive_two_pings()) == ([b"WATCHDOG=1"] * 2, False)
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid() + 1))
    asyncio.run(asyncio.wait_for(systemd.feed_watchdog(), 10))
