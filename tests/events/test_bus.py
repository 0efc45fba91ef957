import logging
import threading

from ibweave.events import EventLog, bus
from ibweave.events.error_code import INTERNAL_ERROR
from ibweave.events.types import InfoMessage, ProblemOccurred


def create_event_log():
    return EventLog(logging.Logger("test", logging.CRITICAL + 1))


def test_subscribers_receive_the_events_that_the_log_suppresses():
    event_log, events = create_event_log(), []
    subscription = event_log.bus.subscribe(lambda batch: events.extend(batch.events))
    for _ in range(5):
        event_log.log_problem(INTERNAL_ERROR, "text")
    subscription.close()
    assert events == [ProblemOccurred(INTERNAL_ERROR, "text", ())] * 5
    assert len(event_log.get_history()) == 1


def test_a_failing_subscriber_is_logged_and_the_others_still_receive():
    event_log, batches = create_event_log(), []
    event_log.bus.subscribe_inline(lambda batch: 1 / 0)
    event_log.bus.subscribe_inline(batches.append)
    event_log.log_info("text")
    assert [batch.events for batch in batches] == [(InfoMessage("text"),)]
    assert [entry.code for entry in event_log.get_history()] == [None, INTERNAL_ERROR]


def test_a_blocked_subscriber_loses_events_instead_of_blocking_the_publisher(monkeypatch):
    monkeypatch.setattr(bus, "MAX_QUEUED_EVENTS", 3)
    event_log, unblocked = create_event_log(), threading.Event()
    subscription = event_log.bus.subscribe(lambda batch: unblocked.wait())
    for _ in range(10):
        event_log.log_info("text")
    unblocked.set()
    subscription.close()
    assert subscription.dropped_count == 7
    assert [entry.code for entry in event_log.get_history() if entry.code] == [INTERNAL_ERROR]
