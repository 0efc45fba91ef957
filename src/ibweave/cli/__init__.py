"""The `ibweave` command. A subcommand's module is imported only when it runs, to keep starts quick."""

import errno
import io
import os
import sys
from difflib import get_close_matches
from importlib import import_module
from typing import Any

import click

from ibweave.util.errors import OperatorError

# Name: (module in `commands`, summary). The module has a click command of the same name.
COMMANDS = {
    "run": ("run", "Manage the subnet, on a real port or a simulated fabric."),
    "status": ("show", "Show the master SM and the active alarms; exit 1 on a fault."),
    "nodes": ("show", "List the hosts, switches and routers."),
    "links": ("show", "List the links, with their state, rate and load."),
    "path": ("show", "Follow the route from one node to another, hop by hop."),
    "top": ("show", "Show the busiest links and the heaviest SA clients."),
    "groups": ("show", "List the multicast groups."),
    "events": ("show", "Print recent events, or follow them."),
    "partitions": ("partitions", "List partitions, and create or change them at run time."),
    "jobs": ("jobs", "List jobs, and tune routes for their traffic."),
    "drain": ("control", "Move routes off a cable or switch before it is pulled."),
    "undrain": ("control", "Let routes return to a cable or switch."),
    "forget": ("control", "Forget a cable or switch that was removed on purpose."),
    "rebalance": ("control", "Restore the quality of fresh routes now."),
    "sweep": ("control", "Run a heavy sweep, and repair any configuration drift."),
    "handover": ("control", "Make a standby the master."),
    "forget-peer": ("control", "Continue without an SM that is missing or retired."),
    "page": ("control", "Print a fresh link to the live page."),
    "export": ("topology", "Write the topology for ibsim, Slurm, Graphviz or as JSON."),
    "compare": ("compare", "List the links that differ from a cabling plan or a topology."),
    "check": ("check", "Validate the configuration files, offline."),
    "plan": ("plan", "Route a topology offline and verify the routes."),
    "doctor": ("doctor", "Explain a subnet manager's log in plain words."),
    "sim": ("sim", "Serve a simulated fabric to unmodified InfiniBand tools."),
    "lab": ("lab", "Run real programs over IP on a simulated fabric."),
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if not ctx.resilient_parsing and (matches := get_close_matches(cmd_name, COMMANDS, 1)):
                ctx.fail(f"No such command {cmd_name!r}. Did you mean {matches[0]!r}?")
            return None
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads would only slow the start
        command: click.Command = getattr(
            import_module(f"{__name__}.commands.{COMMANDS[cmd_name][0]}"), cmd_name.replace("-", "_")
        )
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except OperatorError as error:
            raise click.ClickException(str(error)) from error
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise click.ClickException(f"The output is truncated ({error.strerror}). Free some space.") from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="ibweave")
def main() -> None:
    """An InfiniBand subnet manager and subnet administrator."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a character of a node description
