"""The guest's firmware and fabric: `python -m lab.kernel.firmware FABRIC HOST...`.

The hosts become the kernel's vhca0, vhca1 and so on. Each line on stdin is a command of the simulator's console, and
is answered with a JSON string on stdout. Port events, drops and SA packets are logged to stderr.
"""

import asyncio
import json
import logging
import os
import struct
import sys
from ipaddress import IPv6Address

from ibweave.fabric.source import load_fabric
from ibweave.sim.clock import run_virtual
from ibweave.sim.console import Console
from ibweave.sim.simulator import Simulator
from ibweave.wire.mad import MadClass, Method, Status
from lab.kernel.vhca import VirtualHca

SA_HEADER = struct.Struct(">xBxBH2xQH7xBxxI")  # class, method, status, TID, attribute, RMPP type and segment
MC_MEMBER_RECORD = 0x38
RMPP_DATA = 1
MGID = slice(56, 72)
# Linux itself answers UNSUPPORTED_ATTRIBUTE on a port without an SA, as it does between a kill and the takeover.
NO_REFUSAL = (Status.OK, Status.UNSUPPORTED_ATTRIBUTE)


class SaMonitor:
    """Observes SA packets as they arrive at the hosts, so that it judges any SM alike."""

    def __init__(self) -> None:
        self._pending_joins: dict[int, IPv6Address] = {}  # the MGID, by TID
        self._refused_joins: list[str] = []
        self._segment_to_drop: int | None = None
        self._dropped_count = 0

    def filter_mad(self, host_name: str, mad: bytes) -> bool:
        """Record `mad`, and return whether to deliver it."""
        mad_class, method, status, tid, attribute, rmpp_type, segment = SA_HEADER.unpack_from(mad)
        if mad_class != MadClass.ADMINISTRATION:
            return True
        if (rmpp_type, segment) == (RMPP_DATA, self._segment_to_drop):
            self._segment_to_drop = None
            self._dropped_count += 1
            return False
        if not rmpp_type or segment == 1:
            logger = logging.getLogger(host_name)
            logger.info("SA method %#x attribute %#x status %#x TID %#x", method, attribute, status, tid)
        if attribute == MC_MEMBER_RECORD and method == Method.SET:
            self._pending_joins[tid] = IPv6Address(mad[MGID])
        elif (
            method == Method.GET_RESPONSE and (mgid := self._pending_joins.pop(tid, None)) and status not in NO_REFUSAL
        ):
            self._refused_joins.append(f"{host_name} to {mgid}: status {status:#06x}")
        return True

    def drop_segment(self, number: str) -> None:
        """Drop the next RMPP data segment with this number."""
        self._segment_to_drop = int(number)

    def get_dropped_count(self) -> str:
        """Return the number of segments dropped so far."""
        return str(self._dropped_count)

    def pop_refused_joins(self) -> str:
        """Return the refused joins as JSON, and clear them."""
        refused_joins, self._refused_joins = self._refused_joins, []
        return json.dumps(refused_joins)


async def serve_fabric(specification: str, *host_names: str) -> None:
    sim = Simulator(load_fabric(specification))
    monitor = SaMonitor()
    for host_name in host_names:
        VirtualHca(sim, host_name, monitor.filter_mad)
    console = Console(
        sim, refused=monitor.pop_refused_joins, drop_segment=monitor.drop_segment, dropped=monitor.get_dropped_count
    )
    commands = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(commands), sys.stdin)
    async for line in commands:
        print(json.dumps(await console.execute_line(line.decode())), flush=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s")
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(2))  # hardware does not wait for its host's CPU
    run_virtual(serve_fabric(*sys.argv[1:]), paced=True)
