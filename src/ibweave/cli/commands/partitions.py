"""`ibweave partitions`: list them, and create or change them at run time."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import click

from ibweave.api.client import ApiClient
from ibweave.cli.api_options import complete_node, format_table, json_option, pass_api_client, print_response
from ibweave.cli.commands.control import format_message
from ibweave.cli.commands.show import describe_missing_copies

_HEADINGS = "P_KEY", "NAME", "FROM", ">FULL", ">LIMITED"

pkey_argument = click.argument(
    "pkey", callback=lambda _context, _parameter, text: quote(text, safe="", errors="replace")
)


@click.group(invoke_without_command=True)
@pass_api_client
@json_option
def partitions(client: ApiClient, as_json: bool) -> None:
    """List the partitions, with the number of member CA ports.

    Those created here are saved, replicated to the standbys, and programmed before the command exits.
    """
    if click.get_current_context().invoked_subcommand is None:
        print_response(client.get("/v1/partitions"), as_json, _format_partitions)


@partitions.command()
@pass_api_client
@pkey_argument
@json_option
def show(client: ApiClient, pkey: str, as_json: bool) -> None:
    """List the members of a partition."""
    print_response(client.get(f"/v1/partitions/{pkey}"), as_json, _format_members)


@partitions.command()
@pass_api_client
@pkey_argument
@click.argument("members", nargs=-1, shell_complete=complete_node)
@click.option("--limited", is_flag=True, help="These members may communicate only with full members.")
@click.option("--index0", is_flag=True, help="Put the P_Key first in these members' tables.")
@click.option("--name", help="The partition's name.")
@click.option("--isolate/--no-isolate", default=None, help="Limit its members in the default partition. [default: yes]")
@click.option("--ipoib/--no-ipoib", default=None, help="Create its IPoIB broadcast group. [default: yes]")
@click.option("--mtu", type=click.Choice([256, 512, 1024, 2048, 4096]), help="That group's MTU. [default: 2048]")
@json_option
def add(client: ApiClient, pkey: str, limited: bool, as_json: bool, **fields: object) -> None:
    """Add MEMBERS, by name, port GUID or LID, to partition PKEY. It is created if it does not exist."""
    response = client.post(f"/v1/partitions/{pkey}/add", membership="limited" if limited else "full", **fields)
    print_response(response, as_json, lambda partition: _format_partitions([partition]))


@partitions.command()
@pass_api_client
@pkey_argument
@click.argument("members", nargs=-1, required=True, shell_complete=complete_node)
@json_option
def remove(client: ApiClient, pkey: str, members: tuple[str, ...], as_json: bool) -> None:
    """Remove MEMBERS from partition PKEY."""
    print_response(
        client.post(f"/v1/partitions/{pkey}/remove", members=members),
        as_json,
        lambda partition: _format_partitions([partition]),
    )


@partitions.command()
@pass_api_client
@pkey_argument
@json_option
def delete(client: ApiClient, pkey: str, as_json: bool) -> None:
    """Delete partition PKEY."""
    print_response(json.loads(client.send_request("DELETE", f"/v1/partitions/{pkey}", {})), as_json, format_message)


def _format_partitions(partitions: Any) -> Iterator[str]:
    rows = (
        (
            partition["pkey"],
            partition["name"],
            partition["source"],
            f"{partition['full']:,}",
            f"{partition['limited']:,}",
        )
        for partition in partitions
    )
    yield from format_table(_HEADINGS, rows)
    yield from (
        click.style(f"{partition['pkey']}: {text}.", "yellow")
        for partition in partitions
        for text in partition["warnings"]
    )
    yield from (text for partition in partitions for text in describe_missing_copies(partition))


def _format_members(partition: Any) -> Iterator[str]:
    yield from _format_partitions([partition])
    yield ""
    rows = [
        (member["guid"], member["membership"], "held" if member["in_hardware"] else "absent", member["name"])
        for member in partition["members"]
    ]
    rows += [(guid, "none", "withheld", None) for guid in partition["withheld"]]
    yield from format_table(("PORT GUID", "MEMBERSHIP", "STATE", "NAME"), rows, "No members.")
