"""`ibweave compare`. It runs in the client, so that it delays no repair."""

import json
import os
from collections import Counter
from pathlib import Path

import click

from ibweave.api.client import ApiClient
from ibweave.cabling.model import CablingPlan, Difference
from ibweave.cli.api_options import json_option, pass_api_client
from ibweave.util.files import read_text
from ibweave.util.formatting import escape_control_characters, format_count
lazy from ibweave.cabling.comparison import compare_plan
lazy from ibweave.cabling.parser import find_separator, parse_csv_plan, read_plan
lazy from ibweave.cabling.spreadsheet import format_csv, is_workbook
lazy from ibweave.fabric.compare import diff_topologies
lazy from ibweave.fabric.formats.parser import MAX_FILE_CHARACTERS, parse_topology
lazy from ibweave.fabric.model import Fabric
lazy from ibweave.fabric.source import load_fabric


@click.command()
@pass_api_client
@click.argument("expected", metavar="PLAN", type=click.Path())
@click.argument("actual", type=click.Path(), required=False)
@click.option("--strict", is_flag=True, help="Also fail for links that a cabling plan omits or cannot verify.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the differences as CSV.")
@json_option
def compare(client: ApiClient, expected: str, actual: str | None, strict: bool, as_csv: bool, as_json: bool) -> None:
    """List the differences between PLAN and the fabric, or the topology file ACTUAL. Exit 1 if there is any.

    PLAN is a topology file, or a cabling plan as CSV or xlsx: a row for each cable, with the columns Source, Port,
    Destination and Port, and optionally Label and Rate.
    """
    if as_csv and as_json:
        raise click.UsageError("Give only one of --csv and --json.")
    plan = _load_expected(expected)
    if actual:
        fabric = load_fabric(actual, _print_warning)
    else:
        fabric = parse_topology(client.send_request("GET", "/v1/export/ibnetdiscover", {}).decode(), "the fabric")
    is_plan = isinstance(plan, CablingPlan)
    if isinstance(plan, CablingPlan):
        if not actual:  # the SM's names include those of its node name map
            fabric.names = {int(node["guid"], 16): node["name"] for node in client.get("/v1/export/json")["nodes"]}
        differences, summary = _compare_with_plan(plan, fabric, strict)
    else:
        differences = [Difference(*each) for each in diff_topologies(plan, fabric)]
        cable_count = format_count(len(plan.get_linked_ports()) // 2, "cable")
        summary = "" if differences else f"All {cable_count} are as expected."

    if as_json:
        fields = ("kind", "text", "labels") if is_plan else ("kind", "text")
        click.echo(json.dumps([{field: getattr(each, field) for field in fields} for each in differences]))
    elif as_csv:
        rows = [(each.kind, ", ".join(each.labels), each.text) for each in differences]
        click.echo(format_csv([("Kind", "Labels", "Action"), *rows]), nl=False)
    else:
        for difference in differences:
            click.echo(f"{difference.kind:<8} {difference.text}")
    if summary and (is_plan or not (as_json or as_csv)):
        click.echo(summary, err=as_json or as_csv)
    raise click.exceptions.Exit(int(bool(differences)))


def _load_expected(spec: str) -> CablingPlan | Fabric:
    path = Path(spec)
    if path.suffix.lower() in (".csv", ".tsv") or (os.path.lexists(spec) and is_workbook(path)):
        return read_plan(path)
    if not os.path.lexists(spec):
        return load_fabric(spec, _print_warning)
    text = read_text(path, MAX_FILE_CHARACTERS)  # once, because it may be a pipe
    return parse_csv_plan(text, path) if find_separator(text, path) else parse_topology(text, path, _print_warning)


def _compare_with_plan(plan: CablingPlan, fabric: Fabric, strict: bool) -> tuple[list[Difference], str]:
    """Return the differences that fail the comparison, and a summary."""
    comparison = compare_plan(plan, fabric)
    for warning in plan.warnings:
        _print_warning(warning)
    if comparison.unidentified_hca_count:
        row_count = format_count(comparison.unidentified_hca_count, "row")
        _print_warning(f"any of several HCAs satisfies {row_count}; name the host and its HCA or rail to check which")
    counts = Counter(difference.kind for difference in comparison.differences)
    parts = [f"As planned: {comparison.correct_count:,} of {format_count(comparison.cable_count, 'cable')}."]
    if counts["unverified"]:
        parts.append(f"Unverified, as the HCA has no host name: {counts['unverified']:,}.")
    if counts["extra"]:
        parts.append(f"Not in the plan: {format_count(counts['extra'], 'link')}.")
    ignored_kinds = () if strict else ("unverified", "extra")
    return [each for each in comparison.differences if each.kind not in ignored_kinds], " ".join(parts)


def _print_warning(text: str) -> None:
    click.echo(f"Warning: {escape_control_characters(text)}", err=True)
