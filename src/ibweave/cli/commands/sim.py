"""`ibweave sim`: a simulated fabric that unmodified InfiniBand programs can attach to."""

import asyncio
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

import click

from ibweave.util.formatting import format_count
lazy from ibweave.fabric.formats.writer import format_topology
lazy from ibweave.fabric.model import Fabric
lazy from ibweave.fabric.source import load_fabric
lazy from ibweave.sim.clock import run_virtual
lazy from ibweave.sim.console import Console
lazy from ibweave.sim.ibsim_server import IbsimServer
lazy from ibweave.sim.simulator import Simulator

MAX_LINE_BYTES = 4096


@click.command()
@click.argument("fabric", nargs=-1, required=True)
@click.option("--socket", "name", default="sim", envvar="IBSIM_SOCKNAME", help="The clients' IBSIM_SOCKNAME.")
@click.option("--seed", default=0, help="Seed for power-on table contents and packet loss.")
@click.option("--print", "only_print", is_flag=True, help="Print the fabric in ibnetdiscover's format, and exit.")
def sim(fabric: tuple[str, ...], name: str, seed: int, only_print: bool) -> None:
    """Serve a simulated fabric to unmodified InfiniBand tools.

    FABRIC is a topology file, or a topology generator such as "fattree2 8". Run each tool, or an
    SM, with LD_PRELOAD set to ibsim's libumad2sim.so and SIM_HOST to the node that it runs on.
    Type `help` for the fault injection commands.
    """
    topology = load_fabric(" ".join(fabric), warn=_print_warning)
    if only_print:
        click.echo(format_topology(topology), nl=False)
    else:
        run_virtual(_serve_fabric(topology, name, seed), paced=True)


def _print_warning(text: str) -> None:
    click.echo(text, err=True)


async def _serve_fabric(fabric: Fabric, name: str, seed: int) -> None:
    loop = asyncio.get_running_loop()
    stop_event = asyncio.Event()
    simulator = Simulator(fabric, seed)
    server = IbsimServer(simulator, name, _print_warning)
    console = Console(simulator)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signal_number, stop_event.set)

    lines = asyncio.Queue[str]()

    async def execute_lines() -> None:
        while (line := await lines.get()).strip().lower() not in ("quit", "exit"):
            if output := await console.execute_line(line):
                click.echo(output)
        stop_event.set()

    switches = format_count(len(fabric.switches), "switch", "switches")
    host_ports = format_count(len(fabric.get_ca_ports()), "host port")
    click.echo(f"Simulator ready on socket {name!r}: {switches}, {host_ports}. Type `help` for commands.")
    threading.Thread(
        target=_read_lines, args=(lambda line: loop.call_soon_threadsafe(lines.put_nowait, line),), daemon=True
    ).start()
    async with asyncio.TaskGroup() as tasks:
        console_task = tasks.create_task(execute_lines())
        await stop_event.wait()
        console_task.cancel()
    server.close()


def _read_lines(on_line: Callable[[str], object]) -> None:
    """Call `on_line` for each line of stdin. EOF does not stop the simulator, so it can run in the background."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTIN})  # in a background job, read then fails with EIO
    # Unbuffered, because a buffered reader's lock would block interpreter shutdown.
    with suppress(OSError, RuntimeError), open(0, "rb", buffering=0, closefd=False) as stdin:
        while line := stdin.readline(MAX_LINE_BYTES):
            on_line(line.decode(errors="replace"))
