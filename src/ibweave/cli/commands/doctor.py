"""`ibweave doctor`: analyze SM logs and report their faults."""

import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import click
import msgspec
from rich.console import Console
from rich.markup import escape
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from ibweave.events import Severity
from ibweave.fabric.source import load_fabric
from ibweave.log_analyzer.display import render_report
from ibweave.log_analyzer.parsing.sources import parse_rotated_name, read_blocks
from ibweave.log_analyzer.reader import LogAnalyzer
from ibweave.log_analyzer.report import build_report
from ibweave.util.errors import FileError
from ibweave.util.formatting import escape_control_characters

STANDARD_INPUT = Path("-")


@click.command()
@click.argument("files", nargs=-1, type=click.Path(path_type=Path, allow_dash=True), metavar="[FILE]...")
@click.option("--fabric", metavar="FILE", help="Resolve switch, port and host names from this topology file.")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON, most severe first.")
def doctor(files: tuple[Path, ...], fabric: str | None, as_json: bool) -> None:
    """Analyze an SM log and explain its faults.

    Reads the logs of OpenSM and ibweave, syslog, the journal, IPoIB's kernel messages and gdb
    backtraces, from FILEs or standard input. They may be compressed, or pasted from mail.
    Exits with 1 if any finding is an error.
    """
    if not files and sys.stdin.isatty():
        raise click.UsageError("Specify a log file, such as /var/log/opensm.log, or pipe one to standard input.")
    notes: list[str] = []
    analyzer = LogAnalyzer(load_fabric(fabric, notes.append) if fabric else None)
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        for path in sorted(set(files or [STANDARD_INPUT]), key=parse_rotated_name):
            _read_file(analyzer, path, progress, notes)
    report = build_report(analyzer, notes)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(report)))
    else:
        Console().print(*render_report(report), sep="\n")
    sys.exit(any(finding.severity is Severity.ERROR for finding in report.findings))


def _read_file(analyzer: LogAnalyzer, path: Path, progress: Progress, notes: list[str]) -> None:
    is_stdin = path == STANDARD_INPUT
    name = "standard input" if is_stdin else str(path)
    try:
        file = cast(io.BufferedReader, sys.stdin.buffer) if is_stdin else path.open("rb")
    except OSError as error:
        raise FileError(
            path, None, f"cannot be read ({error.strerror})", "Check the path and its permissions"
        ) from error
    with file:
        file_status = os.fstat(file.fileno())
        task = progress.add_task(escape(escape_control_characters(name)), total=file_status.st_size or None)

        def read_with_progress() -> Iterator[bytes]:
            for block in read_blocks(file, name, notes.append):
                if file_status.st_size and file.seekable():
                    progress.update(task, completed=file.tell())
                else:
                    progress.advance(task, len(block))
                yield block

        analyzer.read_log(read_with_progress(), name if is_stdin else parse_rotated_name(path)[0], file_status.st_mtime)
