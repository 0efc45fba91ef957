"""`ibweave jobs`: tune routes for the traffic of running jobs."""

import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ibweave.api.client import ApiClient
from ibweave.cli.api_options import complete_node, format_table, json_option, pass_api_client, print_response
from ibweave.cli.commands.control import format_message
from ibweave.cli.commands.show import describe_missing_copies
from ibweave.cli.flows_file import read_flows_file

_HEADINGS = "NAME", "PATTERN", ">HOSTS", ">PORTS", "STATE", ">SHARE", "EXPIRES", "BOTTLENECK"
_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def _parse_lifetime(_context: click.Context, _parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,9})([smhd])", text.lower())):
        raise click.BadParameter("Give a whole number and a unit, such as 90s, 30m, 12h or 7d.")
    return int(match[1]) * _SECONDS_BY_UNIT[match[2]]


def _check_name(_context: click.Context, _parameter: click.Parameter, name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII):
        raise click.BadParameter("Give up to 64 letters, digits and `_.-`, starting with a letter or a digit.")
    return name


@click.group(invoke_without_command=True)
@pass_api_client
@json_option
def jobs(client: ApiClient, as_json: bool) -> None:
    """List the jobs, with the share of link rate that a flow model predicts for each."""
    if click.get_current_context().invoked_subcommand is None:
        print_response(client.get("/v1/jobs"), as_json, _format_jobs)


@jobs.command()
@pass_api_client
@click.argument("name", callback=_check_name)
@click.argument("hosts", metavar="HOSTLIST...", nargs=-1, required=True, shell_complete=complete_node)
@click.option("--pattern", type=click.Choice(["ring", "all-to-all"]), help="The job's traffic. [default: both]")
@click.option("--flows", type=click.Path(path_type=Path), help="A file of `SOURCE DESTINATION [WEIGHT]` lines.")
@click.option("--lifetime", callback=_parse_lifetime, metavar="TIME", help="Expire after this time. [default: 24h]")
@json_option
def add(client: ApiClient, flows: Path | None, lifetime: int | None, as_json: bool, **fields: object) -> None:
    """Tune routes for job NAME on HOSTLIST, in rank order, such as "dgx[001-032],login1".

    It replaces any job of that name, and exits once the routes are in the switches.
    """
    response = client.post("/v1/jobs", flows=flows and read_flows_file(flows), lifetime_s=lifetime, **fields)
    print_response(response, as_json, lambda job: [*_format_jobs([job]), *describe_missing_copies(job)])


@jobs.command()
@pass_api_client
@click.argument("name", callback=_check_name)
@json_option
def remove(client: ApiClient, name: str, as_json: bool) -> None:
    """Remove job NAME, and release its routes."""
    print_response(json.loads(client.send_request("DELETE", f"/v1/jobs/{name}", {})), as_json, format_message)


def _format_jobs(jobs: Any) -> Iterator[str]:
    rows = (
        (
            job["name"],
            job["pattern"],
            f"{job['host_count']:,}",
            f"{job['port_count']:,}",
            job["state"],
            None if job["share"] is None else f"{job['share']:.2f}",
            time.strftime("%b %d %H:%M", time.localtime(job["expires_at"])),
            job["bottleneck"],
        )
        for job in jobs
    )
    yield from format_table(_HEADINGS, rows, "No jobs.")
    for job in jobs:
        if job["absent_port_count"]:
            yield click.style(
                f"{job['name']}: the share omits ports that are down: {job['absent_port_count']:,}.", "yellow"
            )
    if any(job["state"] == "untuned" for job in jobs):
        yield click.style("The routing engine in use does not support tuning for jobs.", "yellow")
