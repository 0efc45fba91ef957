"""The path of an SM's API socket. A simulated fabric's has a different name, so that the two are never confused."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SOCKET_NAME = "api.sock"
SIMULATED_SOCKET_NAME = "sim.sock"


def get_simulated_socket_path() -> Path:
    if cache_directory := os.environ.get("OSM_CACHE_DIR"):
        return Path(cache_directory).absolute() / SIMULATED_SOCKET_NAME
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ibweave" / SIMULATED_SOCKET_NAME


@contextmanager
def open_short_socket_path(path: Path) -> Iterator[str]:
    """Yield an alias of `path` that fits the 108 bytes of sockaddr_un.sun_path."""
    directory_descriptor = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory_descriptor}/{path.name}"
    finally:
        os.close(directory_descriptor)


def connect_unix_socket(path: Path, timeout_s: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout_s)
        with open_short_socket_path(path) as short_path:
            connection.connect(short_path)
    except OSError:
        connection.close()
        raise
    return connection


def is_socket_in_use(path: Path) -> bool:
    """A socket that denies permission, or whose backlog is full, is still in use."""
    try:
        connect_unix_socket(path, 1).close()
    except OSError as error:
        return isinstance(error, PermissionError | BlockingIOError | TimeoutError)
    return True
