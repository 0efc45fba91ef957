"""Shared by the commands that query a running SM: socket lookup, `--json`, completion and tables."""

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import click

from ibweave.api.client import ApiClient
from ibweave.api.socket_path import SOCKET_NAME, get_simulated_socket_path, is_socket_in_use
from ibweave.util.errors import OperatorError
from ibweave.util.files import get_state_directory
from ibweave.util.formatting import format_guid, format_list

SERVICE_DIRECTORY = Path("/var/lib/ibweave")  # where the systemd unit keeps a directory for each port
COLOURS = {
    **dict.fromkeys(("error", "errors", "down", "gone"), "red"),
    **dict.fromkeys(("warning", "slow", "congested", "starting", "absent"), "yellow"),
    "drained": "blue",
}

Command = Callable[..., None]


def find_sm_client(socket: Path | None, sim: bool, guid: str | None) -> ApiClient:
    """Select a simulated SM only with `sim`: its health must never be mistaken for the real fabric's."""
    if sim:
        return ApiClient(get_simulated_socket_path(), "Start it with `ibweave run --sim FABRIC`")
    if socket:
        return ApiClient(socket)
    roots = [get_state_directory()]
    if not os.environ.get("OSM_CACHE_DIR"):
        roots.append(SERVICE_DIRECTORY)
    default_socket = roots[0] / SOCKET_NAME
    if not guid and is_socket_in_use(default_socket):
        return ApiClient(default_socket)
    try:
        pattern = format_guid(int(guid, 16)) if guid else "0x*"
    except ValueError:
        raise click.BadParameter("Give a port GUID, in hexadecimal.", param_hint="--guid") from None
    # Globbing for the sockets themselves would skip directories that this user cannot read.
    sockets = [
        port_directory / SOCKET_NAME
        for root in roots
        for port_directory in sorted(root.glob(pattern))
        if is_socket_in_use(port_directory / SOCKET_NAME)
    ]
    if len(sockets) > 1:
        return ApiClient(
            default_socket, f"Choose the one on {format_list(path.parent.name for path in sockets)} with -g GUID"
        )
    if sockets:
        return ApiClient(sockets[0])
    if guid and _may_serve_port(default_socket, pattern):  # the first SM to start has no per-port directory
        return ApiClient(default_socket)
    hint = "Start it with `ibweave run`, or name its state directory in OSM_CACHE_DIR"
    hint = "For the simulated fabric, add --sim" if is_socket_in_use(get_simulated_socket_path()) else hint
    return ApiClient(roots[0] / pattern / SOCKET_NAME if guid else default_socket, hint)


def _may_serve_port(socket: Path, guid: str) -> bool:
    try:
        managers = ApiClient(socket).get("/v1/status")["managers"]
    except OperatorError:
        return is_socket_in_use(socket)  # the command then fails with the reason
    return any(manager["is_this"] and manager["guid"] == guid for manager in managers)


def pass_api_client(command: Command) -> Command:
    """Add the options that select an SM, and call `command` with its `client`."""

    @click.option("--sim", is_flag=True, help="Query the SM of `ibweave run --sim`.")
    @click.option("-g", "--guid", metavar="GUID", help="Query the SM on this port, if several run here.")
    @click.option(
        "--socket", type=click.Path(path_type=Path), envvar="IBWEAVE_SOCKET", help="Query the SM at this socket."
    )
    @wraps(command)
    def run_with_client(socket: Path | None, sim: bool, guid: str | None, **arguments: Any) -> None:
        parent_parameters = (
            click.get_current_context().parent or click.get_current_context()
        ).params  # `partitions --sim add`
        socket, sim, guid = (
            socket or parent_parameters.get("socket"),
            sim or parent_parameters.get("sim", False),
            guid or parent_parameters.get("guid"),
        )
        command(find_sm_client(socket, sim, guid), **arguments)

    return run_with_client


json_option = click.option("--json", "as_json", is_flag=True, help="Print the API's response.")


def print_response(response: Any, as_json: bool, format_lines: Callable[[Any], Iterable[str]]) -> None:
    click.echo(json.dumps(response) if as_json else "\n".join(format_lines(response)))


def complete_node(context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    with suppress(OperatorError, click.BadParameter):
        client = find_sm_client(
            context.params.get("socket"), context.params.get("sim", False), context.params.get("guid")
        )
        names = {name.partition(" ")[0] for name in client.get("/v1/map")["nodes"]["name"]}
        # A shell may put a word on the command line unquoted, and hosts choose their own names.
        return sorted(name for name in names if name.startswith(prefix) and re.fullmatch(r"\w[\w.-]*", name, re.ASCII))
    return []


def format_table(headings: Sequence[str], rows: Iterable[Sequence[object]], if_empty: str = "None.") -> list[str]:
    """A heading that starts with `>` is right-aligned. Nothing is wrapped or truncated, so that grep works."""
    cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
    if not cells:
        return [if_empty]
    titles = [heading.lstrip(">") for heading in headings]
    widths = [max(map(len, column)) for column in zip(titles, *cells, strict=True)]
    template = "  ".join(
        f"{{:{'>' if heading[:1] == '>' else '<'}{width}}}" for heading, width in zip(headings, widths, strict=True)
    )
    state_column = titles.index("STATE") if "STATE" in titles else None
    lines = [click.style(template.format(*titles).rstrip(), bold=True)]
    for row in cells:
        line, colour = template.format(*row).rstrip(), state_column is not None and COLOURS.get(row[state_column])
        lines.append(click.style(line, fg=colour) if colour else line)
    return lines
