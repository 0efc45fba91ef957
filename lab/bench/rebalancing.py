"""On the built-in simulator: the cost and the result of rebalancing after links have failed and returned."""

import asyncio
import random
import time

from ibweave.sim.clock import run_virtual
from ibweave.wire.smp import SmpAttribute
from lab.bench.results_table import Measurements
from lab.bench.simulated import HARDWARE_TIMING, _start_subnet, get_isl_ports
from tests.support.route_quality import compare_with_fresh_routes

FAILED_LINK_COUNT = 8
HOLD_DOWN_MARGIN_S = 2
SAMPLE_INTERVAL_S = 0.01


def measure_rebalancing(fabric: str) -> Measurements:
    async def run_measurement() -> Measurements:
        clock = asyncio.get_running_loop().time
        subnet = await _start_subnet(fabric, timing=HARDWARE_TIMING)
        status_publisher = subnet.master.status_publisher
        ports = [port for port in get_isl_ports(subnet) if port < subnet.sim.fabric.peer[port]]
        ports = random.Random(1).sample(ports, FAILED_LINK_COUNT)
        for change_link in (subnet.sim.cut, subnet.sim.connect_link):
            for port in ports:
                change_link(port)
            change_time = clock()
            await subnet.wait_until_idle(HOLD_DOWN_MARGIN_S)
        before = compare_with_fresh_routes(subnet)
        set_count, cpu_start = subnet.count_sets(SmpAttribute.LINEAR_FORWARDING), time.process_time()
        busy_s = longest_busy_s = 0.0
        while status_publisher.current.route_quality.state in ("pending", "rebalancing"):
            await asyncio.sleep(SAMPLE_INTERVAL_S)
            busy_s = busy_s + SAMPLE_INTERVAL_S if status_publisher.is_busy else 0.0
            longest_busy_s = max(longest_busy_s, busy_s)
        cpu_s = time.process_time() - cpu_start
        after = compare_with_fresh_routes(subnet)
        return {
            "busiest link / fresh, before": before.max_link_load_ratio,
            "busiest link / fresh, after": after.max_link_load_ratio,
            "bisection / fresh, before": before.bisection_ratio,
            "bisection / fresh, after": after.bisection_ratio,
            "LFT Sets": subnet.count_sets(SmpAttribute.LINEAR_FORWARDING) - set_count,
            "last change to balanced, modelled s": clock() - change_time,
            "longest step, modelled s": longest_busy_s,
            "CPU s with the simulator": cpu_s,
        }

    return run_virtual(run_measurement())
