"""Running in the background (-B), and the process id file."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from ibweave.util.errors import FileError


def daemonize_process() -> Callable[[], None]:
    """Fork, and return in the child. The parent waits until the child calls the result, or fails.

    A startup error therefore still reaches the terminal and the exit status.
    """
    read_fd, write_fd = os.pipe()
    if child_pid := os.fork():
        os.close(write_fd)
        os._exit(0 if os.read(read_fd, 1) else os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
    os.close(read_fd)
    os.setsid()

    def release_parent() -> None:
        with Path(os.devnull).open("r+b") as null:
            for stream in (sys.stdin, sys.stdout, sys.stderr):
                os.dup2(null.fileno(), stream.fileno())
        os.write(write_fd, b"\0")
        os.close(write_fd)

    return release_parent


def write_pidfile(path: Path, cleanup: ExitStack) -> None:
    try:
        path.write_text(f"{os.getpid()}\n")
    except OSError as error:
        raise FileError(path, None, f"cannot be written ({error.strerror})", "Check its directory") from error
    cleanup.callback(path.unlink, missing_ok=True)
