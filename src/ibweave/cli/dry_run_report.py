"""What `ibweave run --dry-run` prints."""

from pathlib import Path

import click

from ibweave.daemon.dry_run import build_dry_run_report
from ibweave.fabric.model import Fabric
from ibweave.util.formatting import escape_control_characters

TOPIC_WIDTH = 10


def show_dry_run(config_path: Path | None, flags: dict[str, object], simulated_fabric: Fabric | None) -> None:
    for topic, lines in build_dry_run_report(config_path, flags, simulated_fabric).items():
        first, *rest = map(escape_control_characters, lines or ["None" if topic == "Problems" else "No change"])
        click.echo(click.style(topic.ljust(TOPIC_WIDTH), bold=True) + first)
        for line in rest:
            click.echo(" " * TOPIC_WIDTH + line)
    click.echo("This was a dry run: it sent only Gets, and saved no state and no log.")
