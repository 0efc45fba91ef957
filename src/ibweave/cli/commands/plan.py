"""`ibweave plan`: route a topology offline and evaluate the routes."""

import json
import os
from pathlib import Path

import click

from ibweave.cli.opensm_flags import GetoptCommand, add_opensm_flags
from ibweave.cli.sigint import exit_on_sigint
from ibweave.config.diagnostics import FileErrors
from ibweave.config.loader import ConfigLoader
lazy from ibweave.cli.plan_reports import OfflinePlanner, print_warning
lazy from ibweave.fabric.source import load_fabric

_FILE = click.Path(path_type=Path, readable=False)


@click.command(cls=GetoptCommand)
@click.argument("spec", metavar="FABRIC")
@click.option("--compare", is_flag=True, help="Compare all engines, or those of -R, with auto.")
@click.option("--cut", multiple=True, metavar="NODE[:PORT]", help="Remove this link or node first. Repeatable.")
@click.option("--rank", type=click.IntRange(1, 1000), metavar="N", help="List the N most critical ISLs.")
@click.option("--wiring", is_flag=True, help="Report likely cabling errors in a fat tree.")
@click.option("--tables", type=_FILE, help="Compare this LFT dump (opensm-lfts.dump) with the computed routes.")
@click.option("--host-order", is_flag=True, help="Print the compute hosts in the best order for MPI ranks.")
@click.option("--jobs", type=_FILE, help="Score the jobs in this JSON file, before and after tuning routes for them.")
@click.option("--svg", type=_FILE, help="Also write the load of each ISL to this SVG file.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@add_opensm_flags
def plan(
    config: Path | None, flags: dict[str, object], spec: str, compare: bool, cut: tuple[str, ...], rank: int | None,
    wiring: bool, tables: Path | None, host_order: bool, jobs: Path | None, svg: Path | None, as_json: bool,
) -> None:  # fmt: skip
    """Route FABRIC offline and evaluate the routes.

    FABRIC is a topology file, or a topology generator such as "fattree3 24 cut=0.02". The routing flags of
    `ibweave run` apply, and an opensm.conf is read only if -F names one.
    """
    if sum(map(bool, (compare, rank, wiring, tables, host_order, jobs))) > 1:
        raise click.UsageError("Give only one of --compare, --rank, --wiring, --tables, --host-order and --jobs.")
    exit_on_sigint()
    loader = ConfigLoader(config or Path(os.devnull), flags)
    configuration = loader.load_files()
    unused_paths = configuration.options.partition_config_file, configuration.options.qos_policy_file
    if errors := [error for error in loader.errors if error.path not in unused_paths]:
        raise FileErrors(errors)
    for notice in loader.warnings:
        print_warning(notice.text)
    planner = OfflinePlanner(load_fabric(spec, print_warning, keep_lids=True), configuration, cut)
    if compare:
        report = planner.report_comparison()
    elif rank:
        report = planner.report_critical_links(rank)
    elif wiring:
        report = planner.report_cabling()
    elif jobs:
        report = planner.report_jobs(jobs)
    elif tables:
        report = planner.report_dump(tables)
    else:
        report = planner.report_host_order() if host_order else planner.report_summary()
    if svg:
        planner.write_svg(svg)
    click.echo(json.dumps(report.data) if as_json else "\n".join(report.lines))
