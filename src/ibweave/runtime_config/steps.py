"""Long computations as generators, so that a change of 100,000 entries does not block the SM's event loop.

A thread would not do: pycrdt's objects belong to the thread that created them.
"""

import asyncio
from collections.abc import Generator

type Steps[Result] = Generator[int, None, Result]
"""Yields the cost of each step, in entries processed. Other tasks may run at any yield."""

SLICE_COST = 2000  # some 10 ms. A count, not a time, so that simulations are repeatable.
PAUSE_S = 0.002  # more than one iteration of the loop, since an SMP exchange takes several


async def run_steps[Result](steps: Steps[Result]) -> Result:
    """Pause after each SLICE_COST of work. A cheaper computation never suspends."""
    slice_cost = 0
    try:
        while True:
            slice_cost += next(steps)
            if slice_cost >= SLICE_COST:
                slice_cost = 0
                await asyncio.sleep(PAUSE_S)
    except StopIteration as stop:
        result: Result = stop.value
        return result
    finally:
        steps.close()


def run_steps_blocking(steps: Steps[object]) -> None:
    """For constructors, which run before the SM does."""
    for _ in steps:
        pass
