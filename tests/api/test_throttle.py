import asyncio

import pytest

from ibweave.api.server.throttle import MAX_OPEN_STREAMS, MAX_TOTAL_WAIT_S, ResponseThrottle
from tests.api.support import start_subnet_with_api
from tests.support.subnet import simulated


@simulated
async def test_longest_stalled_response_is_aborted():
    _, api = await start_subnet_with_api("pair")
    open_streams = []
    streams = [
        ResponseThrottle(api.api_context, open_streams).stream_chunks([b"chunk"]) for _ in range(MAX_OPEN_STREAMS + 1)
    ]
    assert [await anext(stream) for stream in streams] == [b"chunk"] * len(streams)
    with pytest.raises(ConnectionAbortedError):
        await anext(streams[0])
    assert [chunk for stream in streams[1:] async for chunk in stream] == [] == open_streams


@simulated
async def test_cpu_intensive_response_waits_for_a_reroute_but_status_does_not():
    subnet, api = await start_subnet_with_api()
    get_time, status_publisher = asyncio.get_running_loop().time, subnet.master.status_publisher
    subnet.sim.set_packet_jitter(0.02)
    subnet.sim.cut("leaf1:3")
    while not status_publisher.is_busy:
        await asyncio.sleep(0.001)
    start_time = get_time()
    assert await api.get("/v1/status") and status_publisher.is_busy
    assert await api.get("/v1/links") and not status_publisher.is_busy
    assert get_time() < start_time + MAX_TOTAL_WAIT_S
