"""Reports the service's state to systemd (sd_notify). Outside systemd it does nothing."""

import asyncio
import os
import socket
from contextlib import suppress

from ibweave.util.formatting import escape_control_characters

PINGS_PER_TIMEOUT = 3


def notify_ready() -> None:
    _send_notification("READY=1")


def notify_status(text: str) -> None:
    """Set the line that `systemctl status` shows."""
    _send_notification(f"STATUS={escape_control_characters(text)}")


def notify_stopping() -> None:
    _send_notification("STOPPING=1")


async def feed_watchdog() -> None:
    """Run this as a task: if the event loop hangs, the pings stop and systemd restarts the service."""
    timeout_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6
    while timeout_s and int(os.environ.get("WATCHDOG_PID", os.getpid())) == os.getpid():
        _send_notification("WATCHDOG=1")
        await asyncio.sleep(timeout_s / PINGS_PER_TIMEOUT)


def _send_notification(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(message.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)
