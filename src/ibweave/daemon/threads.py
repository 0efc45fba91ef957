"""File I/O that must not delay the exit. The interpreter joins the default executor's threads, even on a hung disk."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any


class _DaemonExecutor(Executor):
    def submit[Result](self, function: Callable[..., Result], /, *arguments: Any, **options: Any) -> Future[Result]:
        future: Future[Result] = Future()

        def call_function() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments, **options))
                except Exception as error:
                    future.set_exception(error)

        threading.Thread(target=call_function, daemon=True).start()
        return future


async def run_in_daemon_thread[Result](function: Callable[[], Result]) -> Result:
    """Like `asyncio.to_thread`, but the process may exit while `function` is still running."""
    return await asyncio.get_running_loop().run_in_executor(_DaemonExecutor(), function)
