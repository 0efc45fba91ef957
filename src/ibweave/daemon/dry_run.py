"""`ibweave run --dry-run`: it opens no log, takes no lock and saves no state, so it can run beside any SM."""

import asyncio
import logging
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

from ibweave.config.configuration import LoadResult
from ibweave.config.fabric_validation import validate_against_fabric
from ibweave.config.loader import load_configuration
from ibweave.events import EventLog
from ibweave.fabric.model import Fabric
from ibweave.runtime_config.config import ConfigView
from ibweave.runtime_config.factory import read_config_store
from ibweave.sm.dry_run.diff import describe_changes
from ibweave.sm.dry_run.runner import DryRunResult, run_dry_run
from ibweave.storage.state_files import StateFileStore
from ibweave.transport.port import Port
from ibweave.util.files import get_state_directory
from ibweave.util.formatting import format_count, format_guid
lazy from ibweave.daemon.simulated_port import open_simulated_port
lazy from ibweave.sim.clock import run_virtual
lazy from ibweave.transport.umad import open_local_port


def build_dry_run_report(
    config_path: Path | None, flags: Mapping[str, object], simulated_fabric: Fabric | None
) -> dict[str, list[str]]:
    """Return the report, as lines by topic."""
    loaded = load_configuration(config_path, flags)
    guid = loaded.config.options.guid
    event_log = EventLog(logging.Logger("dry run", logging.CRITICAL + 1))

    async def run_on_simulator(fabric: Fabric) -> dict[str, list[str]]:
        return await build_report_on_port(open_simulated_port(fabric, guid)[1], loaded, event_log, None)

    async def run_on_hardware() -> dict[str, list[str]]:
        port_errors: list[Exception] = []
        with closing(open_local_port(guid or None, event_log, port_errors.append)) as port:
            port_directory = get_state_directory() / format_guid(port.guid)
            topics = await build_report_on_port(
                port, loaded, event_log, port_directory if port_directory.is_dir() else port_directory.parent
            )
        if port_errors:
            raise port_errors[0]
        return topics

    if simulated_fabric:
        return run_virtual(run_on_simulator(simulated_fabric))
    return asyncio.run(run_on_hardware())


async def build_report_on_port(
    port: Port, loaded: LoadResult, event_log: EventLog, directory: Path | None
) -> dict[str, list[str]]:
    store = StateFileStore(directory, event_log, read_only=True)
    config_store = await read_config_store(store, port.guid, loaded.config.options, event_log)
    config = ConfigView(config_store, store, event_log).extend_configuration(loaded.config)
    result = await run_dry_run(port, config, event_log, store)
    fabric = result.discovered_fabric
    sizes = (
        format_count(len(fabric.get_ca_ports()), "host port"),
        format_count(len(fabric.get_present_switches()), "switch", "switches"),
        format_count(len(fabric.get_linked_ports()) // 2, "cable"),
    )
    summary = f"{', '.join(sizes)}, seen from {fabric.format_port(result.context.fabric_state.local_port)}"
    return {"Fabric": [summary], **await describe_changes(result), "Problems": list(_format_problems(result, loaded))}


def _format_problems(result: DryRunResult, loaded: LoadResult) -> Iterator[str]:
    context = result.context
    notices = [
        *loaded.warnings,
        *validate_against_fabric(loaded.config, context.fabric, context.fabric_state.local_port),
    ]
    problems = [(notice.code, notice.text) for notice in notices]
    problems += [(entry.code, entry.text) for entry in context.event_log.get_history() if entry.code]
    for code in dict.fromkeys(code for code, _ in problems):
        yield from (f"{code} {text}" for problem_code, text in problems if problem_code == code)
        yield f"  {code.advice}"
