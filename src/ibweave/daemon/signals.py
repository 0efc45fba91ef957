"""Delivers signals to the event loop, with repeats coalesced.

`loop.add_signal_handler` queues a byte for each signal in a socket that holds a few hundred. Once that is full, further
signals are lost, SIGTERM included, and CPython can deadlock when it reports the overflow from the signal handler.
"""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from ibweave.daemon import signal_mask


@contextmanager
def handle_signals(callbacks: Mapping[int, Callable[[], None]]) -> Iterator[None]:
    """Call `callbacks[number]` in the running loop, at least once after each signal. Needs the main thread."""
    loop = asyncio.get_running_loop()
    pending: dict[int, object] = {}
    reader, writer = socket.socketpair()

    def dispatch_pending() -> None:
        reader.recv(4096)
        while pending:
            number, _ = pending.popitem()
            loop.call_soon(callbacks[number])

    with reader, writer:
        writer.setblocking(False)
        loop.add_reader(reader, dispatch_pending)
        previous_fd = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        for number in callbacks:
            signal.signal(number, pending.__setitem__)  # runs no bytecode, so a flood cannot nest handlers
            signal.siginterrupt(number, False)
        signal_mask.unblock_signals()
        try:
            yield
        finally:
            for number in callbacks:  # during the exit, SIGHUP is ignored and a further Ctrl-C ends the process
                signal.signal(number, signal.SIG_IGN if number in signal_mask.SIGNALS else signal.SIG_DFL)
            signal.set_wakeup_fd(previous_fd)
            loop.remove_reader(reader)
