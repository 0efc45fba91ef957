"""The commands that control a running SM."""

from typing import Any

import click

from ibweave.api.client import ApiClient
from ibweave.cli.api_options import complete_node, json_option, pass_api_client, print_response
from ibweave.cli.commands.show import describe_missing_copies, format_drain, format_route_quality
from ibweave.util.formatting import format_count


def format_message(response: Any) -> list[str]:
    return [f"{response['message']}.", *describe_missing_copies(response)]


@click.command()
@pass_api_client
@click.argument("target", shell_complete=complete_node)
@click.option("--force", is_flag=True, help="Move what can be moved, even if removing it would disconnect nodes.")
@json_option
def drain(client: ApiClient, target: str, force: bool, as_json: bool) -> None:
    """Move routes off TARGET: a switch, or the cable at NODE:PORT. Exit 1 if any are left."""
    response = client.post("/v1/drain", target=target, force=force)
    advice = "" if response["routes_left"] else " It carries no routes to hosts."
    lines = [f"Drained {format_drain(response)}.{advice}"]
    if capacity := response.get("capacity"):
        lines.append(
            f"{capacity['fabric']:.1%} of the ISL bandwidth is left, "
            f"and {capacity['at_worst_switch']:.1%} at the most affected switch, {capacity['worst_switch']}."
        )
    print_response(response, as_json, lambda drain: [*lines, *describe_missing_copies(drain)])
    raise click.exceptions.Exit(int(bool(response["routes_left"])))


@click.command()
@pass_api_client
@click.argument("target", shell_complete=complete_node)
@json_option
def undrain(client: ApiClient, target: str, as_json: bool) -> None:
    """Let routes return to TARGET: a switch with all its cables, or the cable at NODE:PORT."""
    print_response(client.post("/v1/undrain", target=target), as_json, format_message)


@click.command()
@pass_api_client
@click.argument("target", shell_complete=complete_node)
@json_option
def forget(client: ApiClient, target: str, as_json: bool) -> None:
    """Forget what was removed on purpose: the down cable at NODE:PORT, or all the down cables of a node."""
    print_response(client.post("/v1/forget", target=target), as_json, format_message)


@click.command()
@pass_api_client
@json_option
def rebalance(client: ApiClient, as_json: bool) -> None:
    """Restore the quality of fresh routes now, even if rebalance_routes is FALSE. Exit 1 if they stay degraded."""
    response = client.post("/v1/rebalance")
    quality = response["route_quality"]
    lines = [f"Changed {format_count(response['blocks_changed'], 'LFT block')}."]
    if quality:
        lines.append(f"Quality: {format_route_quality(quality)}.")
    print_response(response, as_json, lambda _: lines)
    raise click.exceptions.Exit(int(bool(quality) and quality["state"] == "degraded"))


@click.command()
@pass_api_client
@json_option
def sweep(client: ApiClient, as_json: bool) -> None:
    """Run a heavy sweep, tables included, and repair any configuration drift."""
    print_response(client.post("/v1/sweep"), as_json, format_message)


@click.command()
@pass_api_client
@click.argument("standby", required=False, shell_complete=complete_node)
@json_option
def handover(client: ApiClient, standby: str | None, as_json: bool) -> None:
    """Hand over to the SM at STANDBY, or the highest-ranked standby. This SM becomes a standby."""
    print_response(client.post("/v1/handover", to=standby), as_json, format_message)


@click.command()
@pass_api_client
@click.argument("peer", required=False)
@json_option
def forget_peer(client: ApiClient, peer: str | None, as_json: bool) -> None:
    """Continue without the missing SM of port GUID PEER, or all missing SMs. P_Keys they set are overwritten."""
    print_response(client.post("/v1/peers/forget", guid=peer), as_json, format_message)


@click.command()
@pass_api_client
@json_option
def page(client: ApiClient, as_json: bool) -> None:
    """Print a link to the live page. It works once, within an hour."""
    print_response(client.post("/v1/invitation"), as_json, lambda response: [response["url"]])
