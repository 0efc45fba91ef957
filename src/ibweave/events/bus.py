"""Delivers events to subscribers, in order and without rate limiting. Thread-safe."""

import threading
from collections.abc import Callable, Sequence
from queue import Queue, ShutDown
from typing import NamedTuple

from ibweave.events.types import Event

MAX_QUEUED_EVENTS = 200_000  # per subscription; further batches are dropped
CLOSE_TIMEOUT_S = 2.0


class EventBatch(NamedTuple):
    """The events of one change, such as all links of a failed switch."""

    time: float
    events: tuple[Event, ...]


type Subscriber = Callable[[EventBatch], None]
type ErrorHandler = Callable[[Exception], None]


class EventBus:
    """A subscriber's exception goes to `on_subscriber_error`, and never to the publisher."""

    def __init__(self, clock: Callable[[], float], on_subscriber_error: ErrorHandler) -> None:
        self._clock = clock
        self._on_subscriber_error = on_subscriber_error
        self._subscribers: list[Subscriber] = []
        self.lock = threading.RLock()  # a publisher holds it to change its state and publish in one step

    def subscribe(self, subscriber: Subscriber) -> Subscription:
        """Call `subscriber` in a thread of its own, where it may block, until the subscription is closed."""
        return Subscription(self, subscriber, self._on_subscriber_error)

    def subscribe_inline(self, subscriber: Subscriber) -> None:
        """Call `subscriber` in the publisher's thread. It must neither block nor publish."""
        with self.lock:
            self._subscribers.append(subscriber)

    def unsubscribe_inline(self, subscriber: Subscriber) -> None:
        with self.lock:
            self._subscribers.remove(subscriber)

    def publish(self, events: Sequence[Event]) -> None:
        if not events:
            return
        with self.lock:
            batch = EventBatch(self._clock(), tuple(events))
            for subscriber in self._subscribers:
                _call_subscriber(subscriber, batch, self._on_subscriber_error)


class Subscription:
    """A bounded queue and the thread that passes its batches to one subscriber."""

    def __init__(self, bus: EventBus, subscriber: Subscriber, on_error: ErrorHandler) -> None:
        self._bus = bus
        self._subscriber = subscriber
        self._on_error = on_error
        self._queue: Queue[EventBatch] = Queue()
        self._queued_count = 0  # updated by the publishers
        self._delivered_count = 0  # updated by the thread
        self.dropped_count = 0
        self._thread = threading.Thread(target=self._deliver_batches, name="event-subscriber", daemon=True)
        self._thread.start()
        bus.subscribe_inline(self._enqueue_batch)

    def close(self) -> None:
        """Unsubscribe, and wait at most CLOSE_TIMEOUT_S for the delivery of the queued batches."""
        self._bus.unsubscribe_inline(self._enqueue_batch)
        self._queue.shutdown()
        self._thread.join(CLOSE_TIMEOUT_S)

    def _enqueue_batch(self, batch: EventBatch) -> None:
        if self._queued_count - self._delivered_count >= MAX_QUEUED_EVENTS:
            self.dropped_count += len(batch.events)
            raise BufferError(f"A subscriber has {MAX_QUEUED_EVENTS} undelivered events; further events are dropped")
        self._queued_count += len(batch.events)
        self._queue.put(batch)

    def _deliver_batches(self) -> None:
        while True:
            try:
                batch = self._queue.get()
            except ShutDown:
                return
            _call_subscriber(self._subscriber, batch, self._on_error)
            self._delivered_count += len(batch.events)


def _call_subscriber(subscriber: Subscriber, batch: EventBatch, on_error: ErrorHandler) -> None:
    try:
        subscriber(batch)
    except Exception as error:
        on_error(error)
