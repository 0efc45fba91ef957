"""The flags of `ibweave run` that concern the API, and what it prints about it."""

import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from ibweave.api.context import ApiContext
from ibweave.api.credentials import read_token
from ibweave.api.server.listeners import listen_tcp
from ibweave.api.server.server_thread import ApiServer
from ibweave.api.socket_path import SIMULATED_SOCKET_NAME


def add_listen_flags(command: Callable[..., None]) -> Callable[..., None]:
    file_type = click.Path(path_type=Path, dir_okay=False)
    options = (
        click.option("--listen", metavar="[ADDRESS:]PORT", help="Serve the page and the API; by default on loopback."),
        click.option("--tls-cert", type=file_type, help="Serve HTTPS, with this PEM certificate."),
        click.option("--tls-key", type=file_type, help="Its key, if that is in another file."),
        click.option("--token-file", type=file_type, help="The API's token, if not the one in the state directory."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def build_api_server(
    footer: list[tuple[str, str]],
    listen: str | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    token_file: Path | None,
) -> ApiServer:
    """Bind the TCP port immediately, so that an error stops the SM before it touches the fabric."""
    if listen is None and (tls_cert or token_file):
        raise click.UsageError("--tls-cert and --token-file need --listen.")
    if tls_key and not tls_cert:
        raise click.UsageError("--tls-key needs --tls-cert.")
    token = read_token(token_file) if token_file else None
    return ApiServer(
        None if listen is None else listen_tcp(listen, tls_cert, tls_key), token, partial(_add_footer_links, footer)
    )


def _add_footer_links(footer: list[tuple[str, str]], api_context: ApiContext, socket: Path | None) -> None:
    """A real fabric's ticket is shown only on a terminal: a service's output is kept in a log."""
    is_simulated = api_context.service.simulator is not None
    if api_context.url:
        link = api_context.create_page_link() if is_simulated or sys.stdout.isatty() else api_context.url
        footer.append(("Page", link))
    if socket and is_simulated:
        target_option = "--sim" if socket.name == SIMULATED_SOCKET_NAME else f"--socket {shlex.quote(str(socket))}"
        footer.append(("Ask it", f"ibweave status {target_option}"))
