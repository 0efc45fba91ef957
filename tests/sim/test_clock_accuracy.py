"""What the virtual clock reports to the code that measures durations with it."""

import asyncio
import time

import numpy as np
import pytest

from ibweave.sim.clock import get_virtual_loop, run_virtual


@pytest.mark.parametrize("paced", [False, True])
def test_numpy_delays_leave_the_time_a_builtin_float(paced):
    async def collect_time_types():
        loop, types = get_virtual_loop(), set()
        loop.schedule_event(np.float64(1e-4), lambda _: types.add(type(loop.time())), None)
        await asyncio.sleep(np.float64(2e-4))
        return types | {type(loop.time())}

    assert run_virtual(collect_time_types(), paced) == {float}


def test_paced_time_includes_computation_while_callbacks_are_ready():
    async def measure_blocking_call():
        start = get_virtual_loop().time()
        time.sleep(0.02)
        await asyncio.sleep(0)
        return get_virtual_loop().time() - start

    assert run_virtual(measure_blocking_call(), paced=True) >= 0.02
