"""`ibweave run`: manage a subnet."""

import os
from pathlib import Path
from typing import Any

import click

from ibweave.cli.api_flags import add_listen_flags, build_api_server
from ibweave.cli.opensm_flags import GetoptCommand, add_opensm_flags
from ibweave.cli.sigint import exit_on_sigint
from ibweave.daemon import signal_mask
lazy from ibweave.cli.dry_run_report import show_dry_run
lazy from ibweave.cli.progress import ProgressDisplay
lazy from ibweave.daemon.process import DaemonOptions, run_process
lazy from ibweave.daemon.simulated_port import SIMULATION_FLAGS
lazy from ibweave.fabric.source import load_fabric


@click.command(cls=GetoptCommand)
@click.option("--sim", metavar="FABRIC", help='Simulate a topology file, or a shape such as "fattree2 36".')
@click.option("--dry-run", is_flag=True, help="Only read the fabric, and print what would change.")
@add_listen_flags
@add_opensm_flags
def run(config: Path | None, flags: dict[str, object], sim: str | None, dry_run: bool, **listen_options: Any) -> None:
    """Bring the subnet up, and keep it up. The flags and files are OpenSM's."""
    if not dry_run:
        click.get_current_context().with_resource(signal_mask.block_signals())

    fabric = None
    if sim is not None:  # an unset shell variable must not select the real fabric
        fabric = load_fabric(sim, warn=lambda text: click.echo(f"Warning: {text}", err=True))
        flags = SIMULATION_FLAGS | flags
    if dry_run:
        exit_on_sigint()
        show_dry_run(config, flags, fabric)
        return
    if os.environ.get("NOTIFY_SOCKET"):  # systemd would treat the parent's exit as the end of the service
        flags = flags | {"daemon": False}
    display = ProgressDisplay()
    background_tasks = display.run, build_api_server(display.footer, **listen_options).run
    raise click.exceptions.Exit(run_process(DaemonOptions(config, flags, fabric, background_tasks)))
