"""The listening sockets. They are bound before the web stack is imported; clients wait in the backlog meanwhile."""

import re
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from ibweave.api.socket_path import open_short_socket_path
from ibweave.util.errors import FileError, OperatorError

MAX_CONNECTIONS = 128  # on each listener


class ListeningSocket(socket.socket):
    """Closes its oldest connection beyond MAX_CONNECTIONS, so that idle or slow clients cannot block new ones."""

    def __init__(self, family: socket.AddressFamily) -> None:
        super().__init__(family, socket.SOCK_STREAM, 0 if family == socket.AF_UNIX else socket.IPPROTO_TCP)
        self._connections: list[socket.socket] = []

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self._connections = [*(other for other in self._connections if other.fileno() >= 0), connection]
        if len(self._connections) > MAX_CONNECTIONS:
            with suppress(OSError):
                self._connections.pop(0).shutdown(socket.SHUT_RDWR)
        return connection, address


@dataclass(frozen=True)
class TcpListener:
    listener: ListeningSocket
    tls_context: ssl.SSLContext | None

    @property
    def is_loopback(self) -> bool:
        return ip_address(self.listener.getsockname()[0]).is_loopback

    @property
    def url(self) -> str:
        host, port, *_ = self.listener.getsockname()
        if ip_address(host).is_unspecified:
            host = socket.gethostname()
        elif ":" in host:
            host = f"[{host}]"
        return f"{'https' if self.tls_context else 'http'}://{host}:{port}/"


def listen_unix(path: Path) -> ListeningSocket:
    """Listen at `path` with mode 0660. No client can connect before `listen`, which follows the chmod."""
    path.parent.mkdir(0o750, parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    listener = ListeningSocket(socket.AF_UNIX)
    with open_short_socket_path(path) as short_path:
        listener.bind(short_path)
    path.chmod(0o660)
    listener.listen(MAX_CONNECTIONS)
    return listener


def listen_tcp(text: str, certificate: Path | None = None, key: Path | None = None) -> TcpListener:
    """`text` is PORT or ADDRESS:PORT. Port 0 selects a free port."""
    match = re.fullmatch(r"(?:\[(.+)\]:|([^:]*):)?([0-9]{1,5})", text.strip())
    if not match or int(match[3]) > 0xFFFF:
        raise OperatorError(f"Invalid listen address {text!r}", "Give a port, such as 8080, or ADDRESS:PORT")
    tls_context = _load_tls_context(certificate, key) if certificate else None
    try:
        family, *_, address = socket.getaddrinfo(match[1] or match[2] or "127.0.0.1", int(match[3]))[0]
        listener = ListeningSocket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(MAX_CONNECTIONS)
    except (OSError, UnicodeError) as error:
        raise OperatorError(f"Cannot listen on {text} ({error})", "Choose another address or port") from error
    return TcpListener(listener, tls_context)


def _load_tls_context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        remedy = "Give a PEM certificate, and its unencrypted key in the same file or in --tls-key"
        raise FileError(certificate, None, f"cannot be used for TLS ({error.strerror})", remedy) from error
    return context
