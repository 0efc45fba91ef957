"""Changes to one tenant of about 100,000 members: the CPU time of each, and the longest stall of the SM's event loop.

Run it with `python -m lab.bench.bulk_changes`. The stall is in CPU time, so other processes do not inflate it.
"""

import asyncio
import time
from collections.abc import Awaitable

from ibweave.config.partitions import Membership
from tests.runtime_config.support import start_sides
from tests.support.subnet import simulated

PKEY = 0x10
GUIDS = range(0x0002_C903_0100_0000, 0x0002_C903_0100_0000 + 99_000)


async def measure_change(label: str, change: Awaitable[object]) -> None:
    task = asyncio.ensure_future(change)
    start_time = previous_time = time.process_time()
    longest_stall_s = 0.0
    while not task.done():
        await asyncio.sleep(0.0005)
        now = time.process_time()
        longest_stall_s = max(longest_stall_s, now - previous_time)
        previous_time = now
    task.result()
    print(f"{label:32} CPU {previous_time - start_time:5.2f} s, longest stall {longest_stall_s:5.2f} s")


@simulated
async def main() -> None:
    master, peer = await start_sides()

    async def measure_commit_and_import(label: str, change: Awaitable[object]) -> None:
        await measure_change(label, change)
        await master.subnet.wait_until_idle()
        delta = master.config.store.export_delta(peer.config.store.get_version())
        await measure_change("  the same, at a peer", peer.config.store.import_delta(delta))
        await peer.subnet.wait_until_idle()

    members = dict.fromkeys(GUIDS, (Membership.FULL, False))
    await measure_commit_and_import("add 99,000", master.config.add_members(PKEY, members))
    await measure_commit_and_import("add 1, through the API", master.add_members(hex(PKEY), "host3"))
    await measure_commit_and_import("remove 49,500 alternating", master.config.remove_members(PKEY, GUIDS[::2]))


if __name__ == "__main__":
    main()
