"""`ibweave lab`: real programs over IP on a simulated fabric."""

import os
from pathlib import Path

import click

from ibweave.cli.opensm_flags import GetoptCommand, add_opensm_flags
lazy from ibweave.cli.progress import format_entry
lazy from ibweave.config.loader import load_configuration
lazy from ibweave.daemon.simulated_port import SIMULATION_FLAGS
lazy from ibweave.emulation.hosts import select_host_ports
lazy from ibweave.emulation.session import LabOptions, run_lab
lazy from ibweave.events import LogEntry
lazy from ibweave.fabric.name_lookup import find_port
lazy from ibweave.fabric.source import load_fabric


@click.command(cls=GetoptCommand)
@click.argument("fabric")
@click.argument("command", nargs=-1)
@click.option(
    "--host", "hosts", multiple=True, metavar="HOST", help="Enable IPoIB on this host (repeatable). Default: up to 32."
)
@click.option("--ping", nargs=2, metavar="HOST_A HOST_B", help="Ping; exit 0 on a reply, else report the cause.")
@click.option("--await-manager", is_flag=True, help="Start no SM; wait for one to attach as to `ibweave sim`.")
@add_opensm_flags
def lab(
    config: Path | None,
    flags: dict[str, object],
    fabric: str,
    command: tuple[str, ...],
    hosts: tuple[str, ...],
    ping: tuple[str, str] | None,
    await_manager: bool,
) -> None:
    """Run real programs over IP on a simulated fabric.

    FABRIC is a topology file, or a quoted topology generator such as "fattree2 8". Each host gets a
    network namespace with an interface ib0. COMMAND, given after --, or else a shell, runs on the
    first host. The other flags configure the SM.
    """
    if ping and command:
        raise click.UsageError("Specify either --ping or a command.")
    loaded_config = load_configuration(config, SIMULATION_FLAGS | flags)
    topology = load_fabric(fabric, lambda text: _print_message(f"Warning: {text}"))
    for notice in loaded_config.warnings:
        _print_message(f"warning {notice.code}: {notice.text}")
    ports = select_host_ports(topology, (*(ping or ()), *hosts))
    ping_ports = ping and (find_port(topology, ping[0]), find_port(topology, ping[1]))
    if ping_ports and ping_ports[0] == ping_ports[1]:
        raise click.UsageError("--ping needs two different hosts: a ping to the local address does not use the fabric.")
    socket_name = os.environ.get("IBSIM_SOCKNAME", "sim") if await_manager else None
    raise click.exceptions.Exit(
        run_lab(
            LabOptions(
                topology, loaded_config.config, ports, command, ping_ports, socket_name, _print_message, _show_event
            )
        )
    )


def _print_message(text: str) -> None:
    """Print to stderr, because stdout belongs to the user's command."""
    click.echo(text, err=True)


def _show_event(sm_name: str, entry: LogEntry) -> None:
    _print_message(f"{click.style(f'[{sm_name}]', dim=True)} {format_entry(entry)}")
