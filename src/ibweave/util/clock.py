"""The SM's only time source: the event loop's clock, which may be virtual."""

import asyncio
from contextlib import suppress


def get_loop_time() -> float:
    return asyncio.get_running_loop().time()


async def wait_for_event(event: asyncio.Event, timeout_s: float | None) -> bool:
    """Wait up to `timeout_s` for `event`, then clear it. Return whether it was set."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    was_set = event.is_set()
    event.clear()
    return was_set
