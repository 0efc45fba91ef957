"""What `ibweave run` shows on the terminal: progress, a summary, and then the event log."""

import asyncio
import sys
import time
from pathlib import Path

import click

from ibweave.daemon.service import Service
from ibweave.events import LogEntry
from ibweave.events.async_writer import STREAMS, AsyncWriter, RotatingFile
from ibweave.subnet.snapshot import Snapshot
from ibweave.util.formatting import format_count, format_guid

REFRESH_INTERVAL_S = 0.1
ERASE_LINE = "\r\x1b[K"


class ProgressDisplay:
    """Writes asynchronously, so that a closed or stopped terminal cannot block the SM."""

    def __init__(self) -> None:
        self.footer: list[tuple[str, str]] = []  # further rows for the summary
        self._is_terminal = sys.stdout.isatty()
        self._last_serial = 0

    async def run(self, service: Service) -> None:
        status_publisher, options = service.status_publisher, service.sm.config.options
        self._writer = AsyncWriter(RotatingFile(Path("stdout"), sys.maxsize, append=True))
        self._start_time = time.monotonic()
        self._echoes_log = str(options.log_file) not in STREAMS

        def print_summary() -> None:
            if status_publisher.current.unresolved_faults is not None or status_publisher.current.is_passive:
                status_publisher.listeners.remove(print_summary)
                self._print_new_entries(service)
                rows = (
                    _build_summary(status_publisher.current.snapshot, self._format_cost(service))
                    if status_publisher.current.snapshot
                    else []
                )
                for name, text in rows if options.once else rows + self.footer:
                    self._write(f"  {name:<8} {text}\n")

        status_publisher.listeners.append(print_summary)
        try:
            while True:
                self._print_new_entries(service)
                is_starting = (
                    status_publisher.current.unresolved_faults is None and not status_publisher.current.is_passive
                )
                if is_starting and self._is_terminal and self._echoes_log:
                    self._write(f"{status_publisher.current.stage}... {self._format_cost(service)}")
                await asyncio.sleep(REFRESH_INTERVAL_S if is_starting else 10 * REFRESH_INTERVAL_S)
        finally:
            self._print_new_entries(service)
            self._writer.close()

    def _print_new_entries(self, service: Service) -> None:
        for entry in service.event_log.get_history(self._last_serial) if self._echoes_log else ():
            self._last_serial = entry.serial
            self._write(format_entry(entry) + "\n")

    def _format_cost(self, service: Service) -> str:
        return f"{time.monotonic() - self._start_time:.2f} s, {format_count(service.sm.smp_counters.requests, 'SMP')}"

    def _write(self, text: str) -> None:
        self._writer.put((ERASE_LINE + text if self._is_terminal else click.unstyle(text)).encode())


def format_entry(entry: LogEntry) -> str:
    if entry.code:
        colour = {"error": "red", "warning": "yellow"}.get(entry.code.severity)
        return f"{click.style(str(entry.code), fg=colour)} {entry.text}. {click.style(entry.code.advice, dim=True)}"
    return click.style(entry.text, fg="green", bold=True) if entry.text == "SUBNET UP" else entry.text


def _build_summary(snapshot: Snapshot, cost: str) -> list[tuple[str, str]]:
    fabric, routes = snapshot.fabric, snapshot.routes
    parts = (
        format_count(len(fabric.get_ca_ports()), "host port"),
        format_count(len(fabric.get_present_switches()), "switch", "switches"),
        format_count(len(fabric.get_linked_ports()) // 2, "cable"),
    )
    rows = {
        "Fabric": ", ".join(parts),
        "Manager": f"{fabric.format_node(fabric.port_node[snapshot.local_port])}, port GUID "
        f"{format_guid(fabric.port_guid[snapshot.local_port])}, LID {fabric.lid[snapshot.local_port]}",
        "Routes": f"{routes.engine}, on {format_count(routes.vl_count, 'lane')}, verified" if routes else "none needed",
        "Took": cost,
    }
    return list(rows.items())
