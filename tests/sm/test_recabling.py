"""Cables that are swapped while in use, so that directed routes end at other devices."""

import asyncio

import pytest

from ibweave.sim import checks
from ibweave.sim.timing import Timing
from tests.sm.test_election import start_master_and_standby
from tests.support.subnet import Subnet, simulated


def swap_cables_at_lft_set(subnet, switch_name, port_numbers):
    """Swap the cables as soon as any switch receives an LFT block. Return the list that records the swap."""
    sim = subnet.sim
    first, second = (sim.resolve_port(f"{switch_name}:{number}") for number in port_numbers)
    swaps = []

    def swap_cables():
        first_peer, second_peer = sim.fabric.peer[[first, second]].tolist()
        sim.connect_link(first, second_peer)
        sim.connect_link(second, first_peer)

    def schedule_swap(*_):
        if not swaps:
            swaps.append(asyncio.get_running_loop().call_soon(swap_cables))

    sim.block_write_hooks.append(schedule_swap)
    return swaps


@pytest.mark.parametrize("port_numbers", [(1, 2), (1, 4), (2, 3)])
@simulated
async def test_swap_during_bring_up_leaves_no_loop_and_needs_no_audit(port_numbers):
    subnet = Subnet("fattree2 4")
    checks.forbid_loops(subnet.sim)
    swaps = swap_cables_at_lft_set(subnet, "spine0", port_numbers)
    subnet.start_sm(perfmgr=False, sweep_interval=0, max_wire_smps=1)
    await subnet.wait_until_idle(10)
    assert swaps
    assert subnet.check_invariants() == []


@pytest.mark.parametrize("port_numbers", [(1, 4), (2, 4)])
@simulated
async def test_swap_during_repair_needs_no_audit(port_numbers):
    """With LMC 6 each host has its own LFT block, so leaf3's new blocks overwrite another leaf's local routes."""
    subnet = Subnet("fattree2 4", timing=Timing(training_s=1e-6))
    subnet.start_sm(perfmgr=False, sweep_interval=0, max_wire_smps=1, lmc=6)
    await subnet.wait_until_idle(1)
    swaps = swap_cables_at_lft_set(subnet, "spine0", port_numbers)
    subnet.sim.cut("spine1:4")
    await subnet.wait_until_idle(10)
    assert swaps
    assert subnet.check_invariants() == []


@simulated
async def test_standby_finds_new_route_after_swap_between_polls():
    subnet, master, standby = await start_master_and_standby()
    fabric = subnet.sim.fabric
    first, second = subnet.sim.resolve_port("leaf3:1"), subnet.sim.resolve_port("leaf3:3")
    first_peer, second_peer = fabric.peer[[first, second]].tolist()
    subnet.sim.connect_link(first, second_peer)
    subnet.sim.connect_link(second, first_peer)
    await subnet.wait_until_idle(15)
    assert subnet.master is master
    assert not standby.find_log_lines("Entering MASTER") + standby.find_log_lines("IW401")
