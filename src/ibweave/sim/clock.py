"""An asyncio event loop in virtual time.

Where a real loop would wait for I/O, this one runs the simulated fabric's events and advances the clock. Those
events bypass asyncio's handles and contexts, which would cost more than processing an SMP.

The unpaced loop makes no system calls and runs `asyncio.to_thread` inline, so runs with one seed are identical. The
paced loop skips only short waits, and handles sockets, signals and threads as usual.
"""

import asyncio
import math
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from heapq import heappop, heappush
from itertools import count
from typing import Any

MAX_SKIPPED_WAIT_S = 0.001  # the longest wait that a paced loop skips
MAX_CATCH_UP_S = 0.1  # the most computation time that a paced loop compensates for by not sleeping
EVENTS_PER_POLL = 256

_ReadyKeys = list[tuple[selectors.SelectorKey, int]]


class DeadlockError(RuntimeError):
    """All tasks are blocked, and no timer or simulation event is pending."""


def run_virtual[Result](coroutine: Coroutine[Any, Any, Result], paced: bool = False) -> Result:
    with asyncio.Runner(debug=False, loop_factory=PacedLoop if paced else UnpacedLoop) as runner:
        return runner.run(coroutine)


def get_virtual_loop() -> VirtualLoop:
    loop = asyncio._get_running_loop()
    if not isinstance(loop, VirtualLoop):
        raise RuntimeError("No VirtualLoop is running: create the Simulator inside a coroutine passed to run_virtual()")
    return loop


class _Selector(selectors.DefaultSelector):
    def __init__(self, wait: Callable[[float | None], _ReadyKeys]) -> None:
        super().__init__()
        self._wait = wait
        self.poll = super().select

    def select(self, timeout: float | None = None) -> _ReadyKeys:
        return self._wait(timeout)


class VirtualLoop(asyncio.SelectorEventLoop):
    _ready: deque[asyncio.Handle]  # private to asyncio: the callbacks that are ready to run

    def __init__(self) -> None:
        self.now = 0.0
        self.thread_id = threading.get_ident()
        self._events: list[tuple[float, int, Callable[[Any], object], Any]] = []
        self._sequence = count()
        self._next_timer = math.inf
        self._io_selector = _Selector(self._wait)
        super().__init__(self._io_selector)
        self._clock_resolution = 1e-7  # above a float's rounding error for years of virtual time

    def time(self) -> float:
        return self.now

    def schedule_event(self, delay_s: float, callback: Callable[[Any], object], argument: Any) -> None:
        """A low-overhead `call_later` that cannot be cancelled. Events with equal times run in FIFO order."""
        heappush(self._events, (self.now + float(delay_s), next(self._sequence), callback, argument))

    def call_at(self, when: float, *arguments: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        when = float(when)  # a NumPy scalar would propagate into `now`, and from there into every timestamp
        self._next_timer = min(self._next_timer, when)
        return super().call_at(when, *arguments, **options)

    def _wait(self, timeout: float | None) -> _ReadyKeys:
        raise NotImplementedError

    def _run_events(self, max_step_s: float) -> None:
        """Run events until an asyncio callback or timer is due, or the next event is over `max_step_s` away."""
        events = self._events
        ready = self._ready
        for _ in range(EVENTS_PER_POLL):
            if ready or not events or (when := events[0][0]) > self._next_timer or when - self.now > max_step_s:
                return
            self.now, _, callback, argument = heappop(events)
            callback(argument)

    def _get_next_wakeup_time(self) -> float:
        if self._ready:
            return self.now
        return max(self.now, min(self._next_timer, self._events[0][0] if self._events else math.inf))


class UnpacedLoop(VirtualLoop):
    """An exception in a simulated device, a hook or a channel's callback propagates out of `run_virtual`."""

    def _wait(self, timeout: float | None) -> _ReadyKeys:
        if not self._ready:
            self._next_timer = math.inf if timeout is None else self.now + timeout
            self._run_events(math.inf)
            if (wakeup_time := self._get_next_wakeup_time()) == math.inf:
                raise DeadlockError(DeadlockError.__doc__)
            self.now = wakeup_time
        return []

    call_soon_threadsafe = asyncio.SelectorEventLoop.call_soon

    def run_in_executor[Result](  # type: ignore[override]
        self, executor: Any, function: Callable[..., Result], *arguments: Any
    ) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = self.create_future()

        def run_function() -> None:
            if not future.cancelled():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:
                    future.set_exception(error)

        self.call_soon(run_function)
        return future


class PacedLoop(VirtualLoop):
    _scheduled: list[asyncio.TimerHandle]  # private to asyncio: the timer heap

    def __init__(self) -> None:
        super().__init__()
        self._last_real_time = time.monotonic()
        self._lag_s = 0.0  # how far virtual time is behind real time

    def _wait(self, timeout: float | None) -> _ReadyKeys:
        self._next_timer = math.inf if timeout is None else self.now + timeout
        start_time = self.now
        try:
            self._run_events(MAX_SKIPPED_WAIT_S)
        except Exception as error:
            self.call_exception_handler({"message": "Exception in the simulated fabric", "exception": error})
        self._lag_s = max(
            0, min(self._lag_s + self._measure_elapsed_real_time() - (self.now - start_time), MAX_CATCH_UP_S)
        )

        wait_s = self._get_next_wakeup_time() - self.now
        sleep_s = wait_s - self._lag_s
        readable = self._io_selector.poll(0 if sleep_s <= MAX_SKIPPED_WAIT_S else min(sleep_s, 3600))
        self._lag_s += self._measure_elapsed_real_time()
        skip_wait = sleep_s <= MAX_SKIPPED_WAIT_S and not readable
        step_s = wait_s if skip_wait else min(wait_s, self._lag_s)
        if self._ready:  # count computation time, or a reroute that never waits would measure 0 ms
            until_timer_s = self._scheduled[0].when() - self.now if self._scheduled else math.inf
            until_event_s = self._events[0][0] - self.now if self._events else math.inf
            step_s = max(0, min(self._lag_s, until_timer_s, until_event_s))
        self.now = min(self.now + step_s, self._events[0][0] if self._events else math.inf)
        self._lag_s = max(0, self._lag_s - step_s)
        return readable

    def _measure_elapsed_real_time(self) -> float:
        previous_time = self._last_real_time
        self._last_real_time = time.monotonic()
        return self._last_real_time - previous_time
