"""The commands that show a running SM's state. A node is given by name, GUID or LID."""

import json
import time
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import click

from ibweave.api.client import ApiClient
from ibweave.cli.api_options import COLOURS, complete_node, format_table, json_option, pass_api_client, print_response
from ibweave.util.formatting import format_count, format_list

LONG_POLL_TIMEOUT_S = 20
MAX_ALARMS_PER_CODE = 10


@click.command()
@pass_api_client
@click.option("--all", "show_all", is_flag=True, help="List every alarm, not the first few of each code.")
@json_option
def status(client: ApiClient, show_all: bool, as_json: bool) -> None:
    """Show the master SM, the fabric's health and the active alarms. Exit 1 if it is unhealthy."""
    response = client.get("/v1/status", all=show_all)
    print_response(response, as_json, lambda status: [*_format_status(status), *_format_alarms(status, show_all)])
    raise click.exceptions.Exit(int(not response["healthy"]))


def _format_status(status: Any) -> Iterator[str]:
    if status["stage"]:
        health, colour = f"{status['stage']}...", "yellow"
    elif status["healthy"]:
        health, colour = "Healthy.", "green"
    else:
        health, colour = "Needs attention.", "red"
    suffix = " (simulated)" if status["simulated"] else ""
    yield f"{status['summary']}{suffix}. {click.style(health, colour, bold=True)}"
    rows = [(manager["state"].replace("_", " ").capitalize(), _format_sm(manager)) for manager in status["managers"]]
    if fabric := status["fabric"]:
        sizes = format_count(fabric["hosts"], "host port"), format_count(fabric["switches"], "switch", "switches")
        down = f" ({fabric['cables_down']:,} more down)" if fabric["cables_down"] else ""
        rows.append(("Fabric", f"{', '.join(sizes)}, {format_count(fabric['cables'], 'cable')}{down}"))
        last = f", the last in {status['last_repair_ms'] or 0:.0f} ms" if status["repairs"] else ""
        rows.append(
            ("Routes", f"{fabric['engine'] or 'none needed'}; {format_count(status['repairs'], 'repair')}{last}")
        )
        if quality := status.get("route_quality"):
            rows.append(("Quality", format_route_quality(quality)))
        rows += [("Host down", name) for name in fabric["host_cables_down"]]
    rows += [("Drained", format_drain(drain)) for drain in status["drains"]]
    rows += [("Changes", text) for text in describe_missing_copies(status)]
    alarm_texts = {alarm["text"] for alarm in status["findings"]}
    rows += [("Left out", text) for text in status["left_out"][:MAX_ALARMS_PER_CODE] if text not in alarm_texts]
    yield from (f"  {name:<11} {text}" for name, text in rows)


def _format_sm(manager: Any) -> str:
    name = f'"{manager["name"]}", ' if manager["name"] else ""
    suffix = " (this one)" if manager["is_this"] else ""
    return f"{name}port {manager['guid']}, priority {manager['priority']}{suffix}"


def describe_missing_copies(response: Any) -> list[str]:
    """Return a warning if a known standby or store member lacks the run-time configuration."""
    copies = response.get("copies")
    if not copies or not copies["unreachable"]:
        return []
    count = "one copy" if copies["count"] == 1 else f"{copies['count']} copies"
    return [click.style(f"Saved in only {count}: not yet at {', '.join(copies['unreachable'])}.", "yellow")]


def format_route_quality(quality: Any) -> str:
    state = f"{quality['state']} ({quality['reason']})" if quality["reason"] else quality["state"]
    if quality["bisection_ratio"] is None:
        return f"{state}; not measured since the last change"
    ratios = f"busiest link at {quality['max_link_load_ratio']:.0%} and bisection at {quality['bisection_ratio']:.1%}"
    return f"{state}; {ratios} of fresh routes"


def format_drain(drain: Any) -> str:
    route_count = drain["routes_left"]
    return str(drain["name"]) + (
        f", but {format_count(route_count, 'route')} to hosts can go no other way" if route_count else ""
    )


def _format_alarms(status: Any, show_all: bool) -> Iterator[str]:
    for code, group in groupby(status["findings"], lambda alarm: alarm["code"]):
        alarms = list(group)[: None if show_all else MAX_ALARMS_PER_CODE]
        first = alarms[0]
        yield "\n" + click.style(f"{code} {first['title']}", COLOURS.get(first["severity"]), bold=True)
        yield from (f"  {alarm['text']}, since {_format_time(alarm['time'])}" for alarm in alarms)
        if omitted_count := status["finding_counts"][code] - len(alarms):
            yield f"  and {omitted_count:,} more, which --all lists"
        yield click.style(f"  {first['advice']}", dim=True)


def _format_time(timestamp: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(timestamp))


@click.command()
@pass_api_client
@click.argument("node", required=False, shell_complete=complete_node)
@click.option("--kind", type=click.Choice(["host", "switch", "router"]), help="Only these.")
@json_option
def nodes(client: ApiClient, node: str | None, kind: str | None, as_json: bool) -> None:
    """List the hosts, switches and routers, or one NODE: a name, a GUID or a LID."""

    def format_row(node: Any) -> tuple[object, ...]:
        lids = ",".join(str(address["lid"]) for address in node["addresses"] if address["lid"])
        link_counts, state = f"{node['cables']}/{node['ports']}", "up" if node["present"] else "gone"
        return node["guid"], lids, node["kind"], node["level"], link_counts, state, node["name"]

    headings = "GUID", ">LID", "KIND", ">LEVEL", ">CABLED", "STATE", "NAME"
    print_response(
        client.get("/v1/nodes", node=node, kind=kind),
        as_json,
        lambda nodes: format_table(headings, map(format_row, nodes)),
    )


@click.command()
@pass_api_client
@click.argument("node", required=False, shell_complete=complete_node)
@click.option("--problems", is_flag=True, help="Only links whose state is not up.")
@json_option
def links(client: ApiClient, node: str | None, problems: bool, as_json: bool) -> None:
    """List the links, or those of one NODE or NODE:PORT."""
    print_response(client.get("/v1/links", node=node, problems=problems), as_json, _format_links)


def _format_links(links: Any, if_empty: str = "None.") -> list[str]:
    rows = (
        (
            *(f"{link[end]['name']}:{link[end]['port']}" for end in ("near", "far")),
            *(link["state"], link["rate"], f"{link['load']}%"),
            *(f"{link['sent_gbps']:.1f}", f"{link['received_gbps']:.1f}", f"{link['errors']:,}"),
        )
        for link in links
    )
    return format_table(("FROM", "TO", "STATE", "RATE", ">LOAD", ">OUT Gb/s", ">IN Gb/s", ">ERRORS"), rows, if_empty)


@click.command()
@pass_api_client
@click.argument("source", shell_complete=complete_node)
@click.argument("destination", shell_complete=complete_node)
@json_option
def path(client: ApiClient, source: str, destination: str, as_json: bool) -> None:
    """Follow the route from SOURCE to DESTINATION, hop by hop. Exit 1 if they cannot communicate."""

    def format_lines(path: Any) -> Iterator[str]:
        hops, lids = path["hops"], f"LID {path['source_lid']} to LID {path['destination_lid']}"
        yield from _format_links(hops, "No cable is used.")
        if not path["arrives"]:
            yield click.style(f"{lids}: the route ends there, and does not arrive.", "red")
        elif not path["pkeys"]:
            yield click.style(f"{lids}: they share no partition in which one is a full member.", "red")
        else:
            bottleneck = f", {min(hop['gbps'] for hop in hops):g} Gb/s at the narrowest" if hops else ""
            pkeys = format_list(path["pkeys"])
            yield f"{lids}: {format_count(len(hops), 'cable')}{bottleneck}, SL {path['sl']}, P_Key {pkeys}"

    response = client.get("/v1/path", source=source, destination=destination)
    print_response(response, as_json, format_lines)
    raise click.exceptions.Exit(int(not (response["arrives"] and response["pkeys"])))


@click.command()
@pass_api_client
@click.option("-n", "--count", type=click.IntRange(1, 1000), default=10, show_default=True, help="How many of each.")
@json_option
def top(client: ApiClient, count: int, as_json: bool) -> None:
    """Show the busiest links, and the ports that have sent the most SA requests."""

    def format_lines(top: Any) -> Iterator[str]:
        yield f"Busiest cables, each read every {top['round_s']:.0f} s"
        yield from _format_links(top["links"], "No traffic has been measured.")
        yield "\nHeaviest SA clients, since the start"
        rows = (
            (
                f"{sa_client['requests']:,}",
                sa_client["port"]["guid"],
                f"{sa_client['port']['name']}:{sa_client['port']['port']}",
            )
            for sa_client in top["clients"]
        )
        yield from format_table((">REQUESTS", "GUID", "PORT"), rows)

    print_response(client.get("/v1/top", count=count), as_json, format_lines)


@click.command()
@pass_api_client
@json_option
def groups(client: ApiClient, as_json: bool) -> None:
    """List the multicast groups. With --json, their members too."""

    def format_row(group: Any) -> tuple[object, ...]:
        parameters = (group[key] for key in ("mgid", "mlid", "pkey", "mtu", "gbps", "sl"))
        return *parameters, f"{len(group['members']):,}", "configuration" if group["configured"] else "a member"

    headings = "MGID", "MLID", "P_KEY", ">MTU", ">Gb/s", ">SL", ">MEMBERS", "MADE BY"
    print_response(client.get("/v1/groups"), as_json, lambda groups: format_table(headings, map(format_row, groups)))


@click.command()
@pass_api_client
@click.option("-f", "--follow", is_flag=True, help="Keep printing new events.")
@json_option
def events(client: ApiClient, follow: bool, as_json: bool) -> None:
    """Print recent events. With --json, one object per line."""
    last_serial = 0
    while True:
        response = client.get("/v1/events", after=last_serial, wait=LONG_POLL_TIMEOUT_S if follow else 0)
        if response["missed"]:
            click.echo(f"{format_count(response['missed'], 'event')} went by too fast; the log has them", err=True)
        for event in response["events"]:
            code = click.style(f"{event['code']} ", COLOURS.get(event["severity"])) if event["code"] else ""
            click.echo(json.dumps(event) if as_json else f"{_format_time(event['time'])}  {code}{event['text']}")
        if not follow:
            return
        last_serial = response["last"]
