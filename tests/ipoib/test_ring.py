from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from ibweave.ipoib.ring import MAX_BACKLOG, SLOT_COUNT, SendRing
from ibweave.ipoib.statistics import InterfaceStatistics


class FakeHca:
    """An HCA that completes sends, and a timer that fires, only when the test calls them."""

    def __init__(self):
        self.statistics = InterfaceStatistics()
        self.ring = SendRing(
            self.post_send, lambda: None, lambda _, callback: self.timers.append(callback), self.statistics
        )
        self.queue = deque()
        self.timers = []
        self.posts = []
        self.busy_slots = deque()  # posted, with no completion reported to the ring yet
        self.submitted_count = 0

    def post_send(self, request, slot, signalled):
        assert 0 <= slot < SLOT_COUNT
        assert slot not in self.busy_slots
        self.busy_slots.append(slot)
        self.queue.append((slot, signalled))
        self.posts.append((request, slot, signalled))

    def submit_sends(self, count):
        for _ in range(count):
            self.ring.send(self.submitted_count)
            self.submitted_count += 1

    def complete_sends(self, count, ok=True):
        for _ in range(min(count, len(self.queue))):
            slot, signalled = self.queue.popleft()
            if signalled or not ok:
                while self.busy_slots.popleft() != slot:
                    pass
                self.ring.handle_completion(slot, ok)

    def fail_sends(self, count):
        self.complete_sends(count, ok=False)

    def fire_timers(self, count):
        for _ in range(count):
            assert len(self.timers) <= 1
            if self.timers:
                self.timers.pop()()

    def run_until_idle(self):
        for _ in range(20):
            self.complete_sends(SLOT_COUNT)
            self.fire_timers(1)


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([FakeHca.submit_sends, FakeHca.complete_sends, FakeHca.fail_sends, FakeHca.fire_timers]),
            st.integers(1, 150),
        )
    )
)
def test_ring_never_leaks_stalls_or_reorders(steps):
    hca = FakeHca()
    for step, count in steps:
        step(hca, count)
        assert len(hca.ring) <= SLOT_COUNT + MAX_BACKLOG
    hca.run_until_idle()
    assert (len(hca.ring), hca.timers, list(hca.busy_slots)) == (0, [], [])
    sent = [request for request, _, _ in hca.posts if request is not None]
    assert sent == sorted(set(sent))
    assert len(sent) == hca.statistics.sent == hca.submitted_count - hca.statistics.dropped_from_backlog
    assert hca.statistics.zero_length_sends == len(hca.posts) - len(sent)
    assert all(signalled == (request is None or slot % 16 == 15) for request, slot, signalled in hca.posts)


def test_idle_tail_is_reaped_by_one_zero_length_send():
    hca = FakeHca()
    hca.submit_sends(20)
    hca.complete_sends(20)
    assert len(hca.ring) == 4
    hca.run_until_idle()
    assert hca.posts[20:] == [(None, 20, True)]


def test_no_zero_length_send_during_traffic_or_with_completion_pending():
    hca = FakeHca()
    for _ in range(16):
        hca.submit_sends(2)
        hca.fire_timers(1)
    hca.run_until_idle()
    assert (hca.statistics.zero_length_sends, hca.statistics.send_completions, len(hca.ring)) == (0, 2, 0)


def test_full_ring_stops_and_resumes_when_half_empty():
    hca = FakeHca()
    hca.submit_sends(SLOT_COUNT + MAX_BACKLOG + 5)
    hca.complete_sends(16)
    assert (len(hca.posts), hca.statistics.ring_stops, hca.statistics.dropped_from_backlog) == (SLOT_COUNT, 1, 5)
    hca.complete_sends(16)
    assert len(hca.posts) == SLOT_COUNT + 32
