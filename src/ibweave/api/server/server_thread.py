"""Runs the API server in a thread. The web stack is imported at the first connection, or once the subnet is up."""

import asyncio
import os
import selectors
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ibweave.api import error_codes
from ibweave.api.context import ApiContext, SmService
from ibweave.api.credentials import Credentials, read_or_create_token
from ibweave.api.server.listeners import ListeningSocket, TcpListener, listen_unix
from ibweave.api.socket_path import SOCKET_NAME, get_simulated_socket_path, is_socket_in_use
from ibweave.util.errors import FileError
lazy from ibweave.api.server.application import serve_api

IDLE_START_DELAY_S = 2.0  # after bring-up, so that the import does not compete with it for CPU


@dataclass(frozen=True)
class ApiServer:
    tcp: TcpListener | None = None
    token: str | None = None  # by default, read from a file next to the socket
    on_open: Callable[[ApiContext, Path | None], None] = lambda api_context, path: None

    async def run(self, service: SmService) -> None:
        """Run until cancelled. The server thread is a daemon thread, and ends with the process."""
        path = _select_socket_path(service)
        unix_socket = None
        token = self.token
        try:
            unix_socket = listen_unix(path) if path else None
            if path and self.tcp:
                token = token or read_or_create_token(path.with_suffix(".token"))
        except (OSError, FileError) as error:
            service.event_log.log_problem(
                error_codes.API_SOCKET_UNAVAILABLE, f"Cannot open the API socket {path}: {str(error).rstrip('.')}"
            )
        if self.tcp and not (self.tcp.is_loopback or self.tcp.tls_context):
            service.event_log.log_problem(error_codes.API_WITHOUT_TLS, f"The API listens at {self.tcp.url}")
        api_context = ApiContext(service, Credentials(token), self.tcp.url if self.tcp else None)
        self.on_open(api_context, path if unix_socket else None)
        idle_event = threading.Event()
        threading.Thread(
            target=self._run_server_thread, args=(api_context, unix_socket, idle_event), name="api", daemon=True
        ).start()
        try:
            await api_context.status_publisher.wait_until(
                lambda: (
                    api_context.status_publisher.current.unresolved_faults is not None
                    or api_context.status_publisher.current.is_passive
                )
            )
            await asyncio.sleep(IDLE_START_DELAY_S)
            idle_event.set()
            await asyncio.Future()
        finally:
            if path and unix_socket:
                path.unlink(missing_ok=True)

    def _run_server_thread(
        self, api_context: ApiContext, unix_socket: ListeningSocket | None, idle_event: threading.Event
    ) -> None:
        try:
            with selectors.DefaultSelector() as selector:
                for listener in filter(None, (unix_socket, self.tcp.listener if self.tcp else None)):
                    selector.register(listener, selectors.EVENT_READ)
                while not (selector.select(0.5) or idle_event.is_set()):
                    pass
            asyncio.run(serve_api(api_context, unix_socket, self.tcp))
        except Exception as error:
            api_context.event_log.log_internal_error("serving the API", error)


def _select_socket_path(service: SmService) -> Path | None:
    """Return the default path or, if another process is listening there, a path with this PID in its name."""
    if service.simulator:
        default_path = get_simulated_socket_path()
    elif service.store.directory:
        default_path = service.store.directory / SOCKET_NAME
    else:
        return None
    return (
        default_path.with_stem(f"{default_path.stem}-{os.getpid()}") if is_socket_in_use(default_path) else default_path
    )
