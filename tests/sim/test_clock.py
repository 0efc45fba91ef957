import asyncio
import socket
import threading

import pytest

from ibweave.sim.clock import DeadlockError, get_virtual_loop, run_virtual


def test_events_and_timers_interleave_in_time_order():
    async def main():
        loop, order = get_virtual_loop(), []
        loop.schedule_event(3, order.append, "event 3")
        loop.schedule_event(1, lambda _: loop.call_later(1, order.append, "timer 2"), None)
        loop.call_later(4, order.append, "timer 4")
        await asyncio.sleep(365 * 86400)
        return order, loop.time()

    assert run_virtual(main()) == (["timer 2", "event 3", "timer 4"], 365 * 86400)


@pytest.mark.parametrize(("paced", "inline"), [(False, True), (True, False)])
def test_worker_threads_are_real_only_when_paced(paced, inline):
    async def main():
        with pytest.raises(ZeroDivisionError):
            await asyncio.to_thread(divmod, 1, 0)
        return await asyncio.to_thread(threading.get_ident)

    assert (run_virtual(main(), paced) == threading.get_ident()) == inline


def test_wait_without_pending_events_raises_deadlock_error():
    with pytest.raises(DeadlockError):
        run_virtual(asyncio.Event().wait())


def test_paced_loop_polls_sockets_under_continuous_events():
    async def main():
        loop = get_virtual_loop()

        def reschedule_event(_):
            loop.schedule_event(1e-6, reschedule_event, None)

        reschedule_event(None)
        reader, writer = socket.socketpair()
        with reader, writer:
            reader.setblocking(False)
            loop.call_later(0.001, writer.send, b"hello")
            return await loop.sock_recv(reader, 10)

    assert run_virtual(main(), paced=True) == b"hello"


def test_paced_loop_does_not_skip_long_wait():
    async def main():
        done, loop = asyncio.Event(), get_virtual_loop()
        threading.Timer(0.02, loop.call_soon_threadsafe, [done.set]).start()
        await asyncio.wait_for(done.wait(), 600)
        return loop.time()

    assert 0 < run_virtual(main(), paced=True) < 600
