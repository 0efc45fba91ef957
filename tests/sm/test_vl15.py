"""Bring-up through bounded relay queues and with slow SMAs."""

import asyncio

import pytest

from ibweave.sim.timing import Timing
from tests.support.subnet import Subnet, simulated


@pytest.mark.parametrize("queue_depth", [1, 2, 4, 8])
@simulated
async def test_relay_queue_overflow_costs_no_timeout(queue_depth):
    subnet = Subnet("fattree2 12", timing=Timing(directed_hop_s=20e-6, service_s=100e-6, relay_queue=queue_depth))
    instance = subnet.start_sm(perfmgr=False)
    await instance.service.wait_for_first_report()
    assert subnet.check_invariants() == []
    assert 0 < instance.sm.smp_counters.losses <= 12
    assert instance.sm.smp_counters.timeouts == 0


@pytest.mark.parametrize("delay_s", [0.25, 0.5])
@pytest.mark.parametrize("node_index", [0, 3, -1])
@simulated
async def test_fabric_with_slow_sma_comes_up(delay_s, node_index):
    subnet = Subnet("fattree2 4")
    subnet.sim.set_smp_delay(node_index % subnet.sim.fabric.node_count, delay_s)
    instance = subnet.start_sm(perfmgr=False)
    await asyncio.sleep(120)
    subnet.raise_internal_errors()
    assert subnet.check_invariants() == []
    assert instance.find_log_lines("SUBNET UP")
