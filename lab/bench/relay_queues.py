"""Modelled bring-up and repair through bounded relay queues: the default window against each fixed `-n`."""

import asyncio
import random
import statistics
from dataclasses import replace

from ibweave.sim.clock import run_virtual
from lab.bench.results_table import Measurements
from lab.bench.simulated import HARDWARE_TIMING, get_isl_ports
from tests.support.subnet import Subnet

QUEUE_DEPTHS = (1, 2, 4, 8, 32)
FIXED_WIDTHS = (1, 2, 4, 8, 16)


async def measure_times(fabric: str, queue_depth: int, **options) -> tuple[float, float]:
    """Return the bring-up time and the mean of five repair times, in virtual seconds."""
    clock = asyncio.get_running_loop().time
    subnet = Subnet(fabric, timing=replace(HARDWARE_TIMING, relay_queue=queue_depth))
    start_time = clock()
    await subnet.start_sm(perfmgr=False, **options).service.wait_for_first_report()
    bring_up_s = clock() - start_time
    publisher = subnet.master.status_publisher
    repair_times = []
    for port in random.Random(1).sample(get_isl_ports(subnet), 5):
        repair_count = publisher.current.repair_count
        start_time = clock()
        subnet.sim.cut(port)
        await publisher.wait_until(lambda repair_count=repair_count: publisher.current.repair_count > repair_count)
        repair_times.append(clock() - start_time)
    return bring_up_s, statistics.mean(repair_times)


def measure_relay_queues(fabric: str) -> Measurements:
    measurements: Measurements = {}
    for depth in QUEUE_DEPTHS:
        default_times = run_virtual(measure_times(fabric, depth))
        fixed_times = [run_virtual(measure_times(fabric, depth, max_wire_smps=width)) for width in FIXED_WIDTHS]
        for index, name in enumerate(("bring-up", "repair")):
            best_s = min(times[index] for times in fixed_times)
            measurements[f"depth {depth}, {name}, default / best -n, ms"] = (
                f"{default_times[index] * 1000:.1f} / {best_s * 1000:.1f}"
            )
    return measurements
