"""Blocks SIGHUP and SIGUSR1 until their handlers are installed: they would terminate a starting process."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = signal.SIGHUP, signal.SIGUSR1


@contextmanager
def block_signals() -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
