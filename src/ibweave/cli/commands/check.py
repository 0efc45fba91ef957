"""`ibweave check`: load every configuration file as at startup, and report all errors and warnings."""

from pathlib import Path

import click

from ibweave.cli.opensm_flags import GetoptCommand, add_opensm_flags
from ibweave.config.configuration import Configuration
from ibweave.config.diagnostics import ConfigWarning
from ibweave.config.fabric_validation import validate_against_fabric
from ibweave.config.loader import ConfigLoader
from ibweave.fabric.model import NONE
from ibweave.fabric.source import load_fabric
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import escape_control_characters, format_count


@click.command(cls=GetoptCommand)
@click.option("--fabric", metavar="FABRIC", help="A topology file or generator spec to validate the files against.")
@add_opensm_flags
def check(config: Path | None, flags: dict[str, object], fabric: str | None) -> None:
    """Validate the configuration files, offline. Takes the flags of `ibweave run`; exits with 1 on any error."""
    loader = ConfigLoader(config, flags)
    configuration = loader.load_files()
    errors: list[OperatorError] = [*loader.errors]
    warnings = loader.warnings
    try:
        warnings += _validate_with_fabric(configuration, fabric) if fabric is not None else []
    except OperatorError as error:
        errors.append(error)

    for line in _format_summary(configuration, is_valid=not loader.errors):
        click.echo(escape_control_characters(line))
    for warning in warnings:
        click.echo(click.style(f"warning {warning.code}: ", fg="yellow") + escape_control_characters(warning.text))
    for code in dict.fromkeys(warning.code for warning in warnings):
        click.echo(click.style(f"{code}: {code.advice}", dim=True))
    for each in errors:
        click.echo(click.style("error: ", fg="red") + escape_control_characters(str(each)))
    click.echo(f"{format_count(len(errors), 'error')}, {format_count(len(warnings), 'warning')}.")
    if errors:
        raise click.exceptions.Exit(1)


def _validate_with_fabric(config: Configuration, fabric_spec: str) -> list[ConfigWarning]:
    fabric = load_fabric(fabric_spec)
    fabric.names = config.names
    sm_ports = [port for port in fabric.get_end_ports() if fabric.port_guid[port] == config.options.guid]
    return validate_against_fabric(config, fabric, int(sm_ports[0]) if sm_ports else NONE)


def _format_summary(config: Configuration, is_valid: bool) -> list[str]:
    lines = [f"Read {path}" for path in config.files.values()]
    partitions = config.partitions
    if is_valid and partitions.from_file:
        ipoib_count = sum(group.is_broadcast for group in partitions.groups)
        lines.append(f"{format_count(len(partitions.names), 'partition')}, {ipoib_count} with IPoIB.")
    elif is_valid:
        lines.append("No partitions file: every port is a full member of the default partition.")
    return lines
