"""Runs attached to ibsim: reads a topology's counters once and prints them as JSON, keyed by "LID PORT"."""

import asyncio
import json
import logging
import sys
from pathlib import Path

import numpy as np

from ibweave.events import EventLog
from ibweave.fabric.source import load_fabric
from ibweave.perfmgr.counter_table import COUNTERS
from ibweave.perfmgr.poller import PerfManager
from ibweave.transport.umad import open_local_port
from tests.support.snapshots import build_snapshot


async def main(topology, guid2lid):
    fabric = load_fabric(topology)
    event_log = EventLog(logging.getLogger())
    lids = {int(words[0], 0): int(words[1], 0) for line in guid2lid.splitlines() if (words := line.split())}
    fabric.lid[fabric.get_end_ports()] = [lids[guid] for guid in fabric.port_guid[fabric.get_end_ports()].tolist()]
    port = open_local_port(None, event_log, sys.exit)
    snapshot = build_snapshot(fabric)
    ports = fabric.get_linked_ports()
    perfmgr = PerfManager(port, event_log, lambda: snapshot)
    task = asyncio.create_task(perfmgr.run())
    counter_table = perfmgr.counter_table
    while not len(counter_table.read_times) or np.isnan(counter_table.read_times[ports]).any():
        await asyncio.sleep(0.01)
    task.cancel()
    port.close()
    totals = {
        f"{fabric.lid[fabric.end_port_of[linked_port]]} {fabric.port_number[linked_port]}": dict(
            zip(COUNTERS, counter_table.totals[linked_port].tolist(), strict=True)
        )
        for linked_port in ports
    }
    print(json.dumps({"totals": totals, "alarms": [entry.text for entry in event_log.get_active_alarms()]}))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], Path(sys.argv[2]).read_text()))
