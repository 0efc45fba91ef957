"""RequestWindow against a channel whose replies and timeouts each test controls."""

import asyncio
import errno
from collections import Counter, deque

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ibweave.transport.request_window import RequestWindow, WindowLimits
from ibweave.transport.requests import NO_REPLY, Requests
from ibweave.wire.mad import Mad, Method
from ibweave.wire.umad import HEADER_SIZE, Header

LONG_TIMEOUT_LIMITS = WindowLimits(timeout_ms=60_000)


class ScriptedChannel:
    def __init__(self):
        self.sent = []
        self.in_flight = []
        self.receive_queue = deque()
        self.send_fails = False

    def send(self, packet):
        self.sent.append(packet)
        self.in_flight.append(packet)
        if self.send_fails:
            raise OSError(errno.EIO, "send failed after transmission")

    def receive(self):
        return self.receive_queue.popleft() if self.receive_queue else None

    def watch(self, on_readable):
        self.on_readable = on_readable

    def deliver_packet(self, packet):
        self.receive_queue.append(packet)
        self.on_readable()

    def answer_request(self, index=0):
        mad = parse_mad(self.in_flight.pop(index))
        reply = Header().pack() + mad.replace(method=Method.GET_RESPONSE, direction=1, tid=mad.tid | 0xAB << 32)
        self.deliver_packet(reply)
        return reply

    def expire_request(self, index=0):
        self.deliver_packet(Header(status=errno.ETIMEDOUT).pack() + self.in_flight.pop(index)[HEADER_SIZE:][:24])

    def answer_all_requests(self):
        while self.in_flight:
            self.answer_request()


def parse_mad(packet):
    return Mad(packet[HEADER_SIZE:])


def build_requests(devices):
    """Each request has its device as the AttributeID and its index as the AttributeModifier, which the reply echoes."""
    devices = np.array(devices, np.int64)

    def build(indexes):
        mads = Mad.pack_rows(len(indexes), method=Method.GET, attribute=devices[indexes], modifier=indexes)
        return np.hstack([np.zeros((len(indexes), HEADER_SIZE), np.uint8), mads])

    return Requests(devices, build, Mad.modifier.span)


async def submit_batch(window, devices):
    task = asyncio.create_task(window.exchange(build_requests(devices)))
    await asyncio.sleep(0)
    return task


def with_scripted_channel(test):
    def run_test():
        asyncio.run(asyncio.wait_for(test(ScriptedChannel()), 10))

    return run_test


def get_echoed_indexes(replies):
    return replies.data.view(">u4")[:, 0]


@with_scripted_channel
async def test_width_grows_from_four_to_limit(channel):
    task = await submit_batch(RequestWindow(channel, LONG_TIMEOUT_LIMITS), range(1000))
    widths = []
    while channel.in_flight:
        widths.append(len(channel.in_flight))
        channel.answer_request()
    assert widths[:10] == [4] * 4 + [5] * 5 + [6]
    assert max(widths) == 32
    assert get_echoed_indexes(await task).tolist() == list(range(1000))


@with_scripted_channel
async def test_loss_burst_halves_width_once_and_is_retried(channel):
    task = await submit_batch(window := RequestWindow(channel, LONG_TIMEOUT_LIMITS), range(1000))
    while window.width < 32:
        channel.answer_request()
    lose_and_answer_retries(channel, 5)
    assert (window.width, window.counters.losses) == (16, 5)
    for _ in range(32):
        channel.answer_request()
    width = window.width
    lose_and_answer_retries(channel, 1)
    assert window.width == width // 2
    channel.answer_all_requests()
    assert (await task).ok.all()


def lose_and_answer_retries(channel, count):
    for _ in range(count):
        channel.expire_request()
    for _ in range(count):
        channel.answer_request([Header.from_packet(packet).retries for packet in channel.in_flight].index(2))


@with_scripted_channel
async def test_unresponsive_devices_do_not_shrink_width(channel):
    task = await submit_batch(window := RequestWindow(channel, LONG_TIMEOUT_LIMITS), range(1000))
    while window.width < 32:
        channel.answer_request()
    while channel.in_flight:
        channel.expire_request()
    assert (await task).status[-1] == NO_REPLY
    assert window.width == 32


@with_scripted_channel
async def test_newer_batch_has_priority_at_busy_device(channel):
    window = RequestWindow(channel, LONG_TIMEOUT_LIMITS)
    bulk, urgent = await submit_batch(window, [1] * 200), await submit_batch(window, [1] * 3)
    for _ in range(5):
        channel.answer_request()
    assert (await urgent).ok.all()
    bulk.cancel()


@with_scripted_channel
async def test_at_most_two_requests_per_device_across_batches(channel):
    window = RequestWindow(channel, LONG_TIMEOUT_LIMITS)
    tasks = [await submit_batch(window, [1] * 50 + [2] * 50), await submit_batch(window, [1] * 50)]
    while channel.in_flight:
        assert max(Counter(parse_mad(packet).attribute for packet in channel.in_flight).values()) <= 2
        channel.answer_request()
    assert all(replies.ok.all() for replies in await asyncio.gather(*tasks))


@with_scripted_channel
async def test_newer_batch_has_priority(channel):
    window = RequestWindow(channel, LONG_TIMEOUT_LIMITS)
    bulk, urgent = await submit_batch(window, range(1000)), await submit_batch(window, [5000])
    for _ in range(5):
        channel.answer_request()
    assert (await urgent).ok.all()
    bulk.cancel()


@with_scripted_channel
async def test_failed_send_with_reply_completes_once(channel):
    channel.send_fails = True
    task = await submit_batch(window := RequestWindow(channel, LONG_TIMEOUT_LIMITS), range(3))
    channel.deliver_packet(channel.answer_request())
    channel.deliver_packet(channel.answer_request())
    await asyncio.sleep(0.001)
    assert not task.done()
    channel.answer_request()
    assert (await task).ok.all()
    assert (len(channel.sent), window.counters.losses) == (3, 0)


@with_scripted_channel
async def test_watchdog_retries_then_times_out_uncompleted_requests(channel):
    window = RequestWindow(channel, WindowLimits(timeout_ms=1))
    assert (await window.exchange(build_requests(range(10)))).status.tolist() == [NO_REPLY] * 10
    assert (len(channel.sent), window.counters.timeouts) == (20, 10)
    channel.answer_all_requests()  # after the final timeout
    assert len(channel.sent) == 20


@with_scripted_channel
async def test_consecutive_timeouts_skip_remaining_requests_of_device(channel):
    task = await submit_batch(RequestWindow(channel, LONG_TIMEOUT_LIMITS), [1] * 500 + [2] * 20)
    while channel.in_flight:
        channel.expire_request() if parse_mad(channel.in_flight[0]).attribute == 1 else channel.answer_request()
    assert (await task).ok.tolist() == [False] * 500 + [True] * 20
    assert len(channel.sent) <= 30


@with_scripted_channel
async def test_cancelled_batch_stops_sending_and_releases_device_slots(channel):
    task = await submit_batch(window := RequestWindow(channel, LONG_TIMEOUT_LIMITS), [1] * 100)
    task.cancel()
    await asyncio.sleep(0)
    channel.expire_request()
    channel.answer_all_requests()
    assert len(channel.sent) == 2
    task = await submit_batch(window, [1] * 5)
    assert len(channel.in_flight) == 2
    channel.answer_all_requests()
    assert (await task).ok.all()


@with_scripted_channel
async def test_non_replies_with_matching_tid_do_not_complete_request(channel):
    unsolicited = []
    task = await submit_batch(RequestWindow(channel, LONG_TIMEOUT_LIMITS, unsolicited.append), [1])
    request_mad = parse_mad(channel.in_flight[0])
    channel.deliver_packet(trap := Header().pack() + request_mad.replace(method=Method.TRAP))
    channel.deliver_packet(Header(status=errno.ETIMEDOUT).pack() + request_mad.replace(method=Method.GET_RESPONSE))
    channel.deliver_packet(b"truncated")
    await asyncio.sleep(0.001)
    assert (unsolicited, task.done(), len(channel.sent)) == ([trap], False, 1)
    channel.answer_request()
    assert (await task).ok.all()


@given(st.lists(st.integers(0, 6), max_size=60), st.randoms(use_true_random=True))
def test_each_request_gets_its_own_reply_or_none_in_any_order(devices, random):
    async def run_test(channel):
        task = await submit_batch(RequestWindow(channel, LONG_TIMEOUT_LIMITS), devices)
        answered = set()
        while channel.in_flight:
            index = random.randrange(len(channel.in_flight))
            if random.random() < 0.3:
                channel.expire_request(index)
            else:
                answered.add(parse_mad(reply := channel.answer_request(index)).modifier)
                channel.deliver_packet(reply)
        replies = await task
        assert (
            np.flatnonzero(replies.ok).tolist() == get_echoed_indexes(replies)[replies.ok].tolist() == sorted(answered)
        )

    with_scripted_channel(run_test)()


@with_scripted_channel
async def test_new_batch_does_not_wait_for_timeouts_of_cancelled_batch(channel):
    task = await submit_batch(window := RequestWindow(channel, LONG_TIMEOUT_LIMITS), [1, 1])
    channel.expire_request()  # so that one is a retry, and the other a first attempt
    task.cancel()
    await asyncio.sleep(0)
    sent_count = len(channel.sent)
    task = await submit_batch(window, [1, 1])
    assert len(channel.sent) == sent_count + 2
    channel.answer_all_requests()
    assert (await task).ok.all()
    assert not window.is_lossy()
