"""An exception while a batch is built or sent fails that `exchange`, and no other."""

import asyncio
from dataclasses import replace

import pytest

from ibweave.transport.request_window import BUILD_CHUNK_SIZE, RequestWindow
from tests.transport.test_window import LONG_TIMEOUT_LIMITS, build_requests, submit_batch, with_scripted_channel


@with_scripted_channel
async def test_build_exception_in_channel_callback_is_raised_by_exchange(channel):
    window = RequestWindow(channel, LONG_TIMEOUT_LIMITS)
    batch = build_requests(range(BUILD_CHUNK_SIZE + 10))
    other_exchange = await submit_batch(window, range(5000, 5100))

    def build_first_chunk_only(indexes):
        if indexes[0]:
            raise ZeroDivisionError
        return batch.build(indexes)

    failing_exchange = asyncio.create_task(window.exchange(replace(batch, build=build_first_chunk_only)))
    await asyncio.sleep(0)
    channel.answer_all_requests()
    with pytest.raises(ZeroDivisionError):
        await failing_exchange
    assert (await other_exchange).ok.all()


@with_scripted_channel
async def test_send_exception_in_channel_callback_is_raised_by_exchange(channel):
    window = RequestWindow(channel, LONG_TIMEOUT_LIMITS)
    failing_exchange = await submit_batch(window, range(100))
    channel.send = lambda packet: 1 / 0
    channel.answer_request()
    del channel.send
    with pytest.raises(ZeroDivisionError):
        await failing_exchange
    next_exchange = await submit_batch(window, range(100))
    channel.answer_all_requests()
    assert (await next_exchange).ok.all()
